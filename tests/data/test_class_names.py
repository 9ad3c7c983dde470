"""Integer labels get the names that their Dataset gives them, and no two classes become one."""

import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, random_split

from tests.data.samples import noise
from toan.data import labelled_images
from toan.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


class Rows(Dataset):
    def __init__(self, labels, **attributes):
        self.labels = list(labels)
        vars(self).update(attributes)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return noise(0, 2, 2), self.labels[index]


def names(data):
    return [label for _, label in labelled_images(data)]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (Rows([1, 0], classes=["a", "b"]), ["b", "a"]),
        (Rows([1, 0], classes=["a", "b"], class_to_idx={"a": 1, "b": 0}), ["a", "b"]),
        (Rows([5, 9], class_to_idx={"a": 9, "b": 5}), ["b", "a"]),
        (Rows([1, 0], classes=["ant", "bee"], class_to_idx={"n1": 0, "n2": 1}), ["bee", "ant"]),
        (Rows([1, 2, 3], classes=[1, 2, 3]), [1, 2, 3]),
        (Rows([0, 2, 4], classes=torch.tensor([0, 2, 4])), [0, 2, 4]),
        (Rows([0, 1, 2], classes=[1, 2, 3]), ["1", "2", "3"]),
        (Subset(Rows([1, 2, 3], classes=["1", "2", "3"]), [0, 1]), [1, 2]),
        (Subset(Rows([0, 1, 2], classes=["1", "2", "3"]), [1, 2]), ["2", "3"]),
        (Rows([0, 1, 2], classes=["crane", "crane", "crow"]), [0, 1, 2]),
        (Rows([0, 1], class_to_idx={"ant": 0, "bee": 0, "crow": 1}), [0, 1]),
        (Rows([0, 1], classes=["a", "b"], target_transform=abs), [0, 1]),
    ],
)
def test_names_are_used_where_they_are_certain(data, expected):
    assert names(data) == expected


@pytest.mark.parametrize("places", [[0, 1, 2], [0, 1]])
def test_labels_from_one_are_not_shifted_onto_other_names(places):
    data = Subset(Rows([1, 2, 3], classes=["a", "b", "c"]), places)
    with pytest.warns(UserWarning, match="classes has no name for the labels 3"):
        assert names(data) == [place + 1 for place in places]


def test_names_survive_nested_wrappers():
    birds = Rows([0, 1, 1], classes=["crow", "wren"])
    more = Rows([0, 1, 2], class_to_idx={"wren": 0, "tit": 2, "jay": 1})
    joined = ConcatDataset([Subset(birds, [-1, 0]), ConcatDataset([more, birds])])
    expected = ["wren", "crow", "wren", "jay", "tit", "crow", "wren", "wren"]
    assert names(joined) == expected
    part, _ = random_split(joined, [6, 2], torch.Generator().manual_seed(0))
    assert names(Subset(part, torch.tensor([4, 1]))) == [expected[part.indices[i]] for i in (4, 1)]


def test_a_stack_takes_the_names_of_its_label_column():
    class Column(list):
        classes = ("crow", "wren")

    images = [noise(0), noise(1)]
    assert names(StackDataset(images, Column([1, 0]))) == ["wren", "crow"]
    assert names(StackDataset(label=Column([1, 0]), image=images)) == ["wren", "crow"]


@pytest.mark.parametrize(("relabel", "expected"), [(int, ["a", "b"]), (lambda n: 1 - n, [1, 0])])
def test_a_wrapper_that_relabels_loses_the_names(relabel, expected):
    class Changed(ConcatDataset):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, relabel(label)

    assert names(Changed([Rows([0, 1], classes=["a", "b"])])) == expected


def test_a_number_that_only_one_part_names_is_refused():
    named = Rows([0, 1], classes=["a", "b"])
    assert names(ConcatDataset([named, Rows([2])])) == ["a", "b", 2]
    with pytest.raises(InputError, match="names the labels 1 and another does not"):
        names(ConcatDataset([named, Rows([1])]))
