"""An accuracy with what it was measured on, and the paired difference of two."""

from dataclasses import dataclass, field

import torch

from toan.errors import InputError
from toan.evaluation.accuracy import Accuracy


@dataclass(frozen=True)
class Comparison:
    """One accuracy less another on the same episodes, in points, with its 95% interval."""

    difference: float
    ci95: float
    episodes: int

    def __str__(self) -> str:
        return (
            f"{self.difference:+.2f} ± {self.ci95:.2f} points "
            f"(95% interval, paired over {self.episodes:,} episodes)"
        )


@dataclass(frozen=True)
class Result:
    """An accuracy, and what it was measured on. The fields are the keys of `--json`."""

    accuracy: float  # in percent
    ci95: float
    ways: int
    shots: int
    queries: int
    episodes: int
    statistics: str
    seed: int
    cropped: bool
    image_size: int
    resize: int  # the side at which images were read; the model saw the central `image_size`
    data: str
    split: str | None
    part: str
    classes: int
    training_classes: list[str]
    model: str
    trained_episodes: int | None
    photos_digest: str  # of the classes' sizes and first photos, whatever size they are read at
    pixels_digest: str  # of all the images, as they were read
    accuracies: list[float] = field(repr=False)  # of each episode, in percent

    def versus(self, other: "Result") -> Comparison:
        """This accuracy less `other`'s, episode by episode. Both must be of the same episodes.

        Much of an episode's luck is the same for both models, and pairing takes that part out.
        """
        self.check_same_episodes(other)
        ours, theirs = (torch.tensor(r.accuracies, dtype=torch.float64) for r in (self, other))
        return Comparison(*Accuracy.of((ours - theirs) / 100), self.episodes)

    def check_same_episodes(self, other: "Result") -> None:
        if not isinstance(other, Result):
            raise InputError(f"expected a result of toan.evaluate, got {type(other).__name__}")
        for key in ("ways", "shots", "queries", "episodes", "seed", "cropped", "classes"):
            if getattr(self, key) != getattr(other, key):
                raise InputError(
                    f"the results are of different episodes: {key} is {getattr(self, key)} in one "
                    f"and {getattr(other, key)} in the other"
                )
        other_pixels = self.resize == other.resize and self.pixels_digest != other.pixels_digest
        if self.photos_digest != other.photos_digest or other_pixels:
            raise InputError(
                "the results are of different episodes: their classes or images differ. One is on "
                f"{self.describe_classes()}, and the other on {other.describe_classes()}"
            )

    def describe_classes(self) -> str:
        if self.part == "all":
            return f"all {self.classes} classes of {self.data}"
        return f"{self.classes} {self.part} classes of {self.data} (split: {self.split})"

    def __str__(self) -> str:
        setting = [self.describe_classes()]
        if self.training_classes:
            setting.append(f"{len(self.training_classes)} of them seen in training")
        if self.resize != self.image_size:
            setting.append(f"the central {self.image_size} of {self.resize} pixels")
        setting.append("cropped to their boxes" if self.cropped else "uncropped")
        return (
            f"{self.ways}-way {self.shots}-shot accuracy: {self.accuracy:.2f} ± {self.ci95:.2f}% "
            f"(95% interval, {self.episodes:,} episodes of {self.queries} queries a class)\n"
            f"{', '.join(setting)}, {self.statistics} statistics"
        )
