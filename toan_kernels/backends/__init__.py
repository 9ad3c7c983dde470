"""The back ends, a package for each, and the choice among them in `select.py`."""

from toan_kernels.backends.select import BACKENDS, Backend, choose, why_not

__all__ = ["BACKENDS", "Backend", "choose", "why_not"]
