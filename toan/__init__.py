"""Few-shot, fine-grained image recognition on the ops of `toan_kernels`.

The names in `__all__` are the public interface; the submodules are not.
"""

from toan.errors import InputError
from toan.evaluation.api import evaluate
from toan.models import TOAN, FewShotModel, class_means, create_model
from toan.pictures import plot_alignment, plot_attention, plot_curves, plot_predictions, plot_tsne
from toan.prediction.classifier import Classifier, Prediction
from toan.runs import load
from toan.training.api import train

__version__ = "0.3.0"

__all__ = [
    "TOAN",
    "Classifier",
    "FewShotModel",
    "InputError",
    "Prediction",
    "class_means",
    "create_model",
    "evaluate",
    "load",
    "plot_alignment",
    "plot_attention",
    "plot_curves",
    "plot_predictions",
    "plot_tsne",
    "train",
]
