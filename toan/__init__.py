"""Few-shot, fine-grained image recognition on the ops of `toan_kernels`.

The names in `__all__` are the public interface; the submodules are not.
"""

from toan.errors import InputError
from toan.models import create_model
from toan.runs import load

__all__ = ["InputError", "create_model", "load"]
