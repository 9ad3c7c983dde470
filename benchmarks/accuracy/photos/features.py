"""Real photos of three subjects, encoded as `toan predict` encodes them and kept on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from toan.data import list_images, open_dataset, resolve_split
from toan.models import FewShotModel
from toan.prediction import encoding, photos
from toan.prediction.encoded import Encoded, concatenated
from toan.prediction.loading import DEFAULT, is_pretrained, open_model

SUBJECTS = ("groceries", "birds", "cars")
EXAMPLES, QUERIES = 5, 8  # photos of a class
CHOOSING_CLASSES = 40  # of birds and of cars: the validation classes, then training classes


@dataclass(frozen=True)
class Store:
    data: Path  # holds groceries224, cub224, cub84 and cars84
    cache: Path
    part: str = "test"  # or "choose": the classes on which the constants were chosen

    def files(self, subject: str) -> list[list[Path]]:
        """EXAMPLES + QUERIES photos of each class. Groceries' queries are from another set."""
        if subject == "groceries":
            root = self.data / "groceries224"
            names = sorted(folder.name for folder in (root / "examples").iterdir())
            half = names[1::2] if self.part == "test" else names[::2]
            return [
                list_images(root / "examples" / name)[:EXAMPLES]
                + list_images(root / "queries" / name)[:QUERIES]
                for name in half
            ]
        folder, split_name = ("cub84", "cub_dn4") if subject == "birds" else ("cars84", "cars_dn4")
        split = resolve_split(open_dataset(self.data / folder), split_name)
        names = [*split.val, *split.train][:CHOOSING_CLASSES]
        if self.part == "test":  # cub224 has the test classes alone, under the same names
            names, folder = list(split.test), folder.replace("cub84", "cub224")
        return [list_images(self.data / folder / name)[: EXAMPLES + QUERIES] for name in names]

    def encoded(
        self,
        subject: str,
        model: str = DEFAULT,
        *,
        half: bool = True,
        count: int = EXAMPLES + QUERIES,
        change: Callable[[Tensor], Tensor] | None = None,
    ) -> Encoded:
        """The first `count` photos of each class, as [classes, count, ...], after any `change`."""
        changed = "" if change is None else f"-{change.__name__}"
        name = f"{model.removeprefix('timm:')}-{subject}-{self.part}-{count}{changed}"
        file = self.cache / f"{name}{'' if half else '-float32'}.safetensors"
        if not file.exists():
            paths = [path for files in self.files(subject) for path in files[:count]]
            tensors = _encode(model, paths, half, change)
            self.cache.mkdir(parents=True, exist_ok=True)
            save_file({k: v.unflatten(0, (-1, count)) for k, v in tensors.items()}, file)
        return Encoded(**load_file(file))


@cache
def opened(name: str) -> FewShotModel:
    return open_model(name, image_size=224 if is_pretrained(name) else None)


def _encode(
    name: str, paths: list[Path], half: bool, change: Callable[[Tensor], Tensor] | None
) -> dict[str, Tensor]:
    model, pretrained, parts = opened(name), is_pretrained(name), []
    for start in range(0, len(paths), encoding.ALTERED_COPIES):
        batch = paths[start : start + encoding.ALTERED_COPIES]
        pixels = torch.stack([photos.read(path, model.image_size) for path in batch])
        pixels = pixels if change is None else change(pixels)
        parts.append(encoding.encode(model, pixels, tokens=pretrained, half=half and pretrained))
    fields = concatenated(parts)._asdict()
    return {name: tensor.contiguous() for name, tensor in fields.items() if tensor is not None}
