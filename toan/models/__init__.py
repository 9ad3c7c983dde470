"""Every model is a subclass of `FewShotModel`. `toan.py` is the place to start reading."""

from toan.models.adapter import as_few_shot, methods_of, module_of
from toan.models.align import class_means
from toan.models.base import FewShotModel
from toan.models.create import MODELS, create_model, find_model, set_backend
from toan.models.options import ENCODER_OPTIONS, default_backbone, model_options
from toan.models.toan import TOAN

__all__ = [
    "ENCODER_OPTIONS",
    "MODELS",
    "TOAN",
    "FewShotModel",
    "as_few_shot",
    "class_means",
    "create_model",
    "default_backbone",
    "find_model",
    "methods_of",
    "model_options",
    "module_of",
    "set_backend",
]
