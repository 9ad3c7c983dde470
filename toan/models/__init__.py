"""Every model of the TOAN and PABN papers, as one pipeline: encode, align, relate, score."""

from toan.models.create import MODELS, create_model
from toan.models.pipeline import FewShotModel

__all__ = ["MODELS", "FewShotModel", "create_model"]
