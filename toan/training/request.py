"""What the user asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from toan.data import Data, SplitChoice
from toan.training.settings import Functions


@dataclass(frozen=True)
class Request:
    """None, or a key left out, stands for the resumed run's value, or else for the default."""

    model: nn.Module | type[nn.Module] | None  # a module that is built already, or its class
    options: Mapping[str, Any]  # for the class
    data: Data
    crop: bool | None
    split: SplitChoice
    split_seed: int | None
    init: Path | None  # the run whose model and weights to start from
    settings: Mapping[str, Any]  # fields of Settings
    functions: Functions
