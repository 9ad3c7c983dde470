"""What decides a run's result: its settings, which are stored, and the user's functions."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from toan.errors import InputError
from toan.evaluation.protocol import QUERIES, SHOTS, WAYS
from toan.runtime.options import ABOVE_ZERO, Checked, Option

RECIPE = Option("paper", "each has its own defaults", ("paper", "fast", "pairs"))
LARGEST_RATE = 3.4e38  # the rate is a float32 tensor
# These change no weight, so they are not a run's, and may change when it is resumed.
INTERVALS = {
    "save_every": Option(1000, "episodes between checkpoints"),
    "log_every": Option(25, "episodes in a line of metrics"),
}


@dataclass(frozen=True)
class Settings(Checked):
    """Stored under "training" in a run's configuration. Intervals are counted in episodes.

    The defaults are the papers' protocol. They also stand in for keys that an older run lacks,
    so a new setting's default must be the behaviour before it; recipes set their own defaults.
    """

    recipe: str = RECIPE.field()
    ways: int = WAYS.field()
    shots: int = SHOTS.field()
    queries: int = QUERIES.field()
    episodes: int = Option(300_000, "in all, over all processes").field()
    pretrain: int = Option(0, "of --episodes, those that pre-train the encoder", least=0).field()
    episodes_per_step: int = Option(1, "in one update; the default is for each process").field()
    lr: float = Option(1e-3, "the largest rate", least=ABOVE_ZERO, below=LARGEST_RATE).field()
    halve_every: int = Option(100_000, "episodes at each rate").field()
    clip: float = Option(0.5, "largest gradient norm, 0 for any").field()
    multi_shot_weight: float = Option(
        0.0, "of the loss on episodes of --shots shots, which is 1 in --recipe pairs"
    ).field()
    augment: bool | None = Option(
        None, "random crops, flips and colours (the recipe decides)", optional=bool
    ).field()
    resize: int | None = Option(
        None, "read images at this side; train on random crops, and test on the centre"
    ).field()
    precision: str = Option("float32", "bfloat16 is mixed", ("float32", "bfloat16")).field()
    val_every: int = Option(2_000, "episodes between validations").field()
    val_episodes: int = Option(
        500, "in a validation, 0 for none; by default fewer in short runs", least=0
    ).field()
    val_ways: int | None = Option(None, "classes in a validation episode (--ways)", least=2).field()
    val_shots: int | None = Option(None, "its support images a class (--shots)").field()
    val_queries: int | None = Option(None, "its query images a class (--queries)").field()
    seed: int = Option(0, "of the weights and the episodes", least=0).field()

    def check(self, processes: int) -> None:
        """Refuse settings that don't fit each other, or the number of processes."""
        step = self.episodes_per_step
        if step % processes:
            raise InputError(
                f"--episodes-per-step is {step}, which {processes} processes can't share equally"
            )
        for name, count in (("episodes", self.episodes), ("pretrain", self.pretrain)):
            if count % step:
                raise InputError(
                    f"--{name} must be a multiple of the {step} episodes in a step, such as "
                    f"{(count // step + 1) * step}; got {count}"
                )
        if self.pretrain >= self.episodes:
            raise InputError(
                f"--pretrain is a part of --episodes, so must be below {self.episodes}; "
                f"got {self.pretrain}"
            )
        if self.val_episodes == 1:
            raise InputError("--val-episodes must be 0, or at least 2 to give an interval; got 1")

    def due(self, done: int, every: int) -> bool:
        """Whether the step that ended at episode `done` passed a multiple of `every`.

        The last steps of pre-training and of the run are always due.
        """
        return done in (self.pretrain, self.episodes) or done % every < self.episodes_per_step


@dataclass(frozen=True)
class Functions:
    """The user's replacements for parts of a recipe. A run records only which were given."""

    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None
    scheduler: Callable[[Optimizer], LRScheduler] | None = None
    augment: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        examples = {
            "optimizer": "lambda parameters: torch.optim.SGD(parameters, lr=0.1)",
            "scheduler": "lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1000)",
            "augment": "lambda images: images.flip(-1), or else True or False",
        }
        for name in self.given():
            if not callable(value := getattr(self, name)):
                raise InputError(
                    f"{name} must be a function, such as {examples[name]}; "
                    f"got {type(value).__name__}"
                )

    def given(self) -> list[str]:
        return [name for name, function in vars(self).items() if function is not None]


def flag(name: str) -> str:
    """A setting's name on the command line."""
    return "--" + name.replace("_", "-")
