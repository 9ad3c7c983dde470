"""Pictures of what a model does. Each function returns a matplotlib Figure."""

from toan.pictures.attention import plot_alignment, plot_attention
from toan.pictures.curves import plot_curves
from toan.pictures.sheet import plot_predictions
from toan.pictures.tsne import plot_tsne

__all__ = ["plot_alignment", "plot_attention", "plot_curves", "plot_predictions", "plot_tsne"]
