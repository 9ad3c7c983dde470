"""What prediction imports until it has moved to `labelled_images`."""

from typing import Any, NamedTuple

from torch.utils.data import Subset


class Item(NamedTuple):
    dataset: Any
    position: int

    def pair(self) -> tuple[Any, Any]:
        return self.dataset[self.position][:2]


def class_names(dataset: Any) -> dict[int, str]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dict(enumerate(map(str, getattr(dataset, "classes", ()))))
