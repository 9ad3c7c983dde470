import importlib.util

import torch

from ..kernels.conftest import new_plans  # noqa: F401
from .interpreter import speed_up

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]
if not collect_ignore_glob and not torch.cuda.is_available():
    speed_up()
