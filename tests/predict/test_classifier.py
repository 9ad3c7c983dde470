import itertools
import shutil
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from tests.predict.conftest import Nearest
from tests.training.helpers import SIZE
from toan import Classifier, InputError, create_model, load
from toan.data import as_float, read_image
from toan.models import MODELS
from toan.prediction import photos

LABELS = list("abbccc")


def floats(paths, size=SIZE):
    return torch.stack([as_float(read_image(path, size)) for path in paths])


def pil(path):
    with Image.open(path) as image:
        return image.copy()


def uint8(path):
    return torch.from_numpy(np.array(pil(path))).movedim(-1, 0)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-6)


@pytest.fixture(scope="module")
def shots(support):
    return sorted(support.glob("*/*.png"))


@pytest.fixture(scope="module")
def classifier(trained, support):
    return Classifier(trained, support)


@pytest.fixture(scope="module")
def expected(trained, shots, queries):
    model = load(trained, backend="reference")
    with torch.no_grad():
        scores = model(floats(shots), torch.tensor([0, 1, 1, 2, 2, 2]), floats(queries)).sigmoid()
    assert min(scores.std(0).min(), scores.std(1).min()) > 1e-4  # or any answer would pass
    return scores


def test_scores_and_predictions_are_the_models(classifier, queries, expected):
    assert classifier.classes == ("a", "b", "c")
    assert_same(classifier.scores(queries), expected)
    predictions = classifier.predict(queries, top=99)
    for path, row, prediction in zip(queries, expected, predictions, strict=True):
        assert prediction.path == path
        assert [label for label, _ in prediction.top] == ["abc"[i] for i in (-row).argsort()]
        assert (prediction.label, prediction.score) == prediction.top[0]
        assert prediction.score == pytest.approx(row.max().item(), abs=2e-6)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_scores_a_query_without_the_others(name, shots, queries):
    torch.manual_seed(0)
    model = create_model(name, image_size=SIZE)  # in training mode, as a user may leave it
    even = shots[1:5]
    scores = Classifier(model, even, "bbcc").scores(queries[:3])
    assert model.training
    with torch.no_grad():
        alone = model.eval()(floats(even), torch.tensor([0, 0, 1, 1]), floats(queries[1:2]))
    torch.testing.assert_close(scores[1:2], model.scores(alone), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("toan", "bitomm")])
def test_uneven_shots_are_scored_in_equal_groups(name, shots, queries):
    torch.manual_seed(0)
    model = create_model(name, image_size=SIZE).eval()
    with torch.no_grad():
        each = model(floats(shots), torch.arange(6), floats(queries[:2]))
    means = torch.stack([part.mean(1) for part in each.split([1, 2, 3], 1)], 1)
    scores = Classifier(model, shots, LABELS).scores(queries[:2])
    torch.testing.assert_close(scores, model.scores(means), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["dn4", "frn", "protonet"])
def test_the_class_with_most_shots_is_not_favoured(name):
    torch.manual_seed(0)
    model, noise = create_model(name, image_size=SIZE).eval(), torch.rand(66, 3, SIZE, SIZE)
    examples, queries = noise[:26], noise[26:]
    labels = torch.tensor([0] * 17 + [1, 2, 3] * 3)
    with torch.no_grad():
        assert (model(examples, labels, queries).argmax(1) == 0).sum() > 30
    assert (Classifier(model, examples, labels).scores(queries).argmax(1) == 0).sum() < 20


def test_the_first_answer_takes_time_in_line_with_the_examples():
    pairs = []

    class Counting(Nearest):
        def forward(self, support, labels, query):
            pairs[-1] += len(support) * len(query)
            return super().forward(support, labels, query)

    torch.manual_seed(0)
    for count in (200, 1000):
        pairs.append(0)
        images = torch.rand(count, 3, 4, 4)
        classifier = Classifier(Counting(), images, [0, 1] * (count // 2), image_size=4)
        assert classifier.predict(images[0])[0].probability is not None
    assert pairs[0] < 11_000 and pairs[1] < 22_000


FORMS = {
    "strings": lambda paths: [str(path) for path in paths],
    "a generator": lambda paths: (path for path in paths),
    "an array of paths": lambda paths: np.array([str(path) for path in paths]),
    "PIL images": lambda paths: [pil(path) for path in paths],
    "uint8 tensors": lambda paths: [uint8(path) for path in paths],
    "a float64 batch": lambda paths: torch.stack([uint8(path) for path in paths]).double() / 255,
    "NumPy images": lambda paths: [np.array(pil(path)) for path in paths],
    "a NumPy batch": lambda paths: np.stack([np.array(pil(path)) for path in paths]),
    "a batch with gradients": lambda paths: floats(paths).requires_grad_(),
    "a mixture": lambda paths: [pil(paths[0]), uint8(paths[1]), *paths[2:]],
}


@pytest.mark.parametrize("form", FORMS)
def test_images_score_the_same_in_every_form(form, trained, shots, queries, expected):
    classifier = Classifier(trained, FORMS[form](shots), LABELS)
    assert_same(classifier.scores(FORMS[form](queries)), expected)


def test_one_image_a_folder_and_nothing(classifier, queries, expected):
    for one in (queries[0], str(queries[0]), pil(queries[0]), uint8(queries[0])):
        assert_same(classifier.scores(one), expected[:1])
    assert_same(classifier.scores(queries[0].parents[1]), expected)
    assert classifier.predict(pil(queries[0]))[0].path is None
    assert classifier.predict([]) == []
    assert classifier.scores([]).shape == (0, 3)


def test_a_grey_tensor_is_a_grey_photo(classifier, queries):
    grey = pil(queries[0]).convert("L")
    assert_same(classifier.scores(torch.from_numpy(np.array(grey))[None]), classifier.scores(grey))


@pytest.mark.parametrize(
    "classes", [(700, -3, 5), ("7", 7, None), ((1, 2), (2, 1), ()), ([1], {"a": 1}, 0.5)], ids=str
)
def test_labels_of_any_kind_in_any_order(classes, trained, shots, queries, expected):
    order = [0, 1, 3, 2, 5, 4]
    labels = [classes["abc".index(LABELS[i])] for i in order]
    classifier = Classifier(trained, [shots[i] for i in order], labels)
    assert classifier.classes == classes
    assert_same(classifier.scores(queries), expected)
    assert classifier.predict(queries[0])[0].label == classes[expected[0].argmax()]


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, lambda x: list(torch.tensor(x))])
def test_labels_in_arrays_come_back_as_python_values(wrap, trained, shots):
    classes = Classifier(trained, shots, wrap([9, 4, 4, 6, 6, 6])).classes
    assert classes == (9, 4, 6)
    assert {type(label) for label in classes} == {int}


def test_a_mapping_and_a_single_class(trained, support, shots, queries, expected):
    classifier = Classifier(trained, {1: shots[0], 2: shots[1:3], 3: support / "c"})
    assert_same(classifier.scores(queries), expected)
    assert_same(Classifier(trained, {"b": support / "b"}).scores(queries), expected[:, 1:2])


def test_datasets_as_support_and_queries(trained, shots, queries, expected):
    support = TensorDataset(floats(shots), torch.tensor([2, 0, 0, 1, 1, 1]))
    assert Classifier(trained, support).classes == (2, 0, 1)
    assert Classifier(trained, support, list("xyyzzz")).classes == ("x", "y", "z")
    support.classes = ["b", "c", "a"]
    classifier = Classifier(trained, Subset(support, range(6)))
    assert classifier.classes == ("a", "b", "c")
    labelled = TensorDataset(floats(queries), torch.zeros(len(queries)))
    assert_same(classifier.scores(labelled), expected)
    assert_same(classifier.scores([Subset(labelled, [1]), queries[2]]), expected[1:3])


def test_names_come_from_class_to_idx_through_any_wrapper(trained, shots, queries, expected):
    support = TensorDataset(floats(shots), torch.tensor([7, 1, 1, 4, 4, 4]))
    support.classes, support.class_to_idx = ["a", "b", "c"], {"a": 7, "b": 1, "c": 4}
    wrapped = ConcatDataset([Subset(support, range(2)), Subset(support, range(2, 6))])
    classifier = Classifier(trained, wrapped)
    assert classifier.classes == ("a", "b", "c")
    assert_same(classifier.scores(queries), expected)


def test_dict_rows_as_support_and_queries(trained, shots, queries, expected):
    class Rows(list, torch.utils.data.Dataset):
        pass

    rows = [{"image": pil(path), "label": label} for path, label in zip(shots, LABELS, strict=True)]
    unlabelled = Rows({"image": pil(path)} for path in queries)
    assert_same(Classifier(trained, rows).scores(unlabelled), expected)


def test_a_recycle_bin_is_no_class(trained, support, queries, tmp_path):
    drive = shutil.copytree(support, tmp_path / "drive")
    for name in ("#recycle/a", "$RECYCLE.BIN/S-1-5"):
        shutil.copytree(queries[0].parent, drive / name)
    classifier = Classifier(trained, drive)
    assert classifier.classes == ("a", "b", "c")
    assert len(classifier.predict(drive)) == 6


def test_a_no_break_space_makes_no_second_class(trained, shots):
    classifier = Classifier(trained, shots[:3], ["blue tit", "blue\u00a0tit", "wren"])
    assert classifier.classes == ("blue tit", "wren")


def test_a_copy_counts_once_however_it_arrives(trained, shots, queries, expected, tmp_path):
    copy = shutil.copy(shots[1], tmp_path / "copy.png")
    with pytest.warns(UserWarning, match="count once.*copy.png"):
        classifier = Classifier(trained, [*shots, copy, pil(shots[3])], [*LABELS, "b", "c"])
    assert_same(classifier.scores(queries), expected)
    classifier.save(tmp_path / "mine.toan")
    loaded = Classifier.load(tmp_path / "mine.toan")
    with pytest.warns(UserWarning, match="count once"):
        loaded.add([uint8(shots[0]), floats(shots[2:3])[0]], "ab")
    assert_same(loaded.scores(queries), expected)
    assert [tested for *_, tested in loaded.check().classes] == [0, 2, 3]


def test_an_image_under_two_labels_is_named_and_left_out(trained, shots, queries, expected):
    with pytest.warns(UserWarning, match=rf"two labels.*{queries[0].name} \('a'\).*\('c'\)"):
        classifier = Classifier(trained, [*shots, queries[0], queries[0]], [*LABELS, "a", "c"])
    assert_same(classifier.scores(queries), expected)
    with pytest.raises(InputError, match="every image of 'a' also has another label"):
        classifier.add({"b": shots[0]})


def test_a_correction_moves_an_example(trained, shots, queries, expected):
    classifier = Classifier(trained, shots, "zbcccc")
    classifier.add(shots[2], "b", relabel=True)
    with pytest.warns(UserWarning, match="removed 'z', which has no example left"):
        classifier.add(shots[0], "a", relabel=True)
    assert classifier.classes == ("b", "c", "a")
    assert_same(classifier.scores(queries), expected[:, [1, 2, 0]])


def test_numbering_compares_each_label_with_few_others():
    class Counted(int):
        comparisons = 0
        __hash__ = int.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return int(self) == int(other)

    numbers, _ = photos.numbered("labels", [[Counted(i // 2)] for i in range(2000)])
    assert numbers == [i // 2 for i in range(2000)]
    assert Counted.comparisons < 4000
    assert photos.numbered("labels", [{1}, {2}, {1}, [1], (1,)])[0] == [0, 1, 0, 2, 3]


def test_a_hook_on_the_model_is_not_skipped(trained, support, queries, expected):
    model = load(trained)
    model.register_forward_hook(lambda module, inputs, logits: -logits)
    assert_same(Classifier(model, support).scores(queries), 1 - expected)


def test_an_error_of_the_users_dataset_comes_through(trained):
    class Flaky(TensorDataset):
        def __getitem__(self, index):
            raise FileNotFoundError(2, "No such file", "attributes.npy")

    with pytest.raises(FileNotFoundError, match=r"attributes\.npy"):
        Classifier(trained, Flaky(torch.zeros(2)), "ab")


def test_files_are_decoded_ahead_but_a_generator_is_not_run_ahead(classifier, queries, monkeypatch):
    read, last_was_read = photos.read_image, threading.Event()

    def watched(image, size):
        if image == queries[-1]:
            last_was_read.set()
        return read(image, size)

    monkeypatch.setattr(photos, "read_image", watched)
    stream = classifier.stream(queries)
    next(stream)
    assert last_was_read.wait(10)  # it is in the second batch
    generator = iter(queries)
    next(classifier.stream(generator))
    assert next(generator) == queries[8]


def test_a_generator_may_reuse_its_buffer(classifier, queries, expected):
    buffer = uint8(queries[0])
    assert_same(classifier.scores(buffer.copy_(uint8(path)) for path in queries), expected)


def test_a_module_of_ones_own(support, shots, queries):
    module = Nearest()
    classifier = Classifier(module, support, image_size=8)
    logits = module(floats(shots, 8), torch.tensor([0, 1, 1, 2, 2, 2]), floats(queries, 8))
    assert_same(classifier.scores(queries), logits.softmax(1).detach())
    assert [p.label for p in classifier.predict(shots[0])] == ["a"]
    assert classifier.check().classes[2][2] == 3


def test_adding_and_removing_equal_starting_afresh(trained, shots, queries, expected):
    classifier = Classifier(trained, {"z": queries[0], "a": shots[0], "b": shots[1]})
    classifier.predict(queries[0])  # which calibrates it
    classifier.add({"c": shots[3:], "b": shots[2]})
    classifier.remove("z")
    assert classifier.classes == ("a", "b", "c")
    assert_same(classifier.scores(queries), expected)
    got, fresh = (c.predict(queries) for c in (classifier, Classifier(trained, shots, LABELS)))
    for field in ("probability", "known"):
        wanted = pytest.approx([getattr(p, field) for p in fresh], abs=1e-4)
        assert [getattr(p, field) for p in got] == wanted


def test_a_failed_change_changes_nothing(trained, support, shots, queries, expected, tmp_path):
    classifier = Classifier(trained, support)
    changes = {
        "gone.png": lambda: classifier.add({"d": [shots[0], tmp_path / "gone.png"]}),
        "no class 'd'": lambda: classifier.remove("a", "d"),
        "needs a class": lambda: classifier.remove(*"abc"),
    }
    for message, change in changes.items():
        with pytest.raises(InputError, match=message):
            change()
    assert_same(classifier.scores(queries), expected)


def test_accents_are_one_class_however_they_are_encoded(trained, shots):
    classifier = Classifier(trained, shots[:2], ["caf\u00e9", "tea"])
    classifier.add({"cafe\u0301": shots[2]})
    assert classifier.classes == ("caf\u00e9", "tea")
    classifier.remove("cafe\u0301")
    assert classifier.classes == ("tea",)


def test_changing_the_model_later_changes_nothing(trained, support, queries, expected):
    model = load(trained)
    classifier = Classifier(model, support)
    torch.nn.init.zeros_(model.score.output.weight)
    assert_same(classifier.scores(queries), expected)


def test_scores_that_round_to_one_keep_their_order(trained, support, queries, expected):
    model = load(trained)
    model.score.output.bias.data += 30
    predictions = Classifier(model, support).predict(queries)
    assert {p.score for p in predictions} == {1}
    assert [p.label for p in predictions] == ["abc"[i] for i in expected.argmax(1)]
    assert any(p.label != "a" for p in predictions)


def test_a_stream_may_be_endless_and_have_gaps(classifier, queries, tmp_path):
    errors = []
    endless = itertools.cycle([queries[0], tmp_path / "gone.png"])
    stream = classifier.stream(endless, on_error=errors.append)
    assert next(stream).path == queries[0]
    assert torch.is_grad_enabled()
    assert "gone.png" in str(errors[0])
    with pytest.raises(InputError, match=r"gone\.png"):
        classifier.predict([queries[0], tmp_path / "gone.png"])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.full((3, 8, 8), -2.0), r"\[0, 1\].*-2"),
        (torch.full((3, 8, 8), 255.0), r"\[0, 1\].*255"),
        (torch.full((3, 8, 8), torch.nan), "nan"),
        (torch.zeros(8, 8, 5), r"\[3, H, W\].*\[8, 8, 5\]"),
        (torch.zeros(3, 0, 8), r"\[3, 0, 8\]"),
        (torch.zeros(3, 8, 8, dtype=torch.int64), "int64"),
        (b"\x89PNG", "bytes"),
        (None, "NoneType"),
    ],
)
def test_a_bad_image_is_explained(classifier, image, message):
    with pytest.raises(InputError, match=message):
        classifier.predict(image)


def test_bad_arguments_are_explained(trained, classifier, shots):
    cases = {
        "6 images, but 2 labels": lambda: Classifier(trained, shots, [0, 1]),
        r"image 0 of the support set.*\[0, 1\]": lambda: Classifier(
            trained, 4 * floats(shots) - 2, LABELS
        ),
        "labels beside the images": lambda: Classifier(trained, shots),
        "has no images": lambda: Classifier(trained, [], []),
        "label 1 .* is nan": lambda: Classifier(trained, shots[:2], [1.0, np.nan]),
        "model must be .* int": lambda: Classifier(7, shots, LABELS),
        "image_size is 48": lambda: Classifier(trained, shots, LABELS, image_size=48),
        "top must be at least 1": lambda: classifier.predict(shots, top=0),
    }
    for message, call in cases.items():
        with pytest.raises(InputError, match=message):
            call()


def test_broken_weights_give_no_prediction(trained, support, queries):
    model = load(trained)
    model.score.output.bias.data.fill_(torch.nan)
    with pytest.raises(InputError, match="NaN"):
        Classifier(model, support).predict(queries)
