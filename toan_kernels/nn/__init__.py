"""The ops with the convs and batch norms that the paper gives them.

A module fuses its layers when `is_plain` holds for them, and otherwise calls them.
"""

from toan_kernels.inputs import at_least_float32
from toan_kernels.nn.batch_norm import conv_norm
from toan_kernels.nn.conv_block import ConvBlock, conv3x3
from toan_kernels.nn.gpbp import GPBP
from toan_kernels.nn.plain import is_plain
from toan_kernels.nn.tomm import TOMM, Embedding

__all__ = [
    "GPBP",
    "TOMM",
    "ConvBlock",
    "Embedding",
    "at_least_float32",
    "conv3x3",
    "conv_norm",
    "is_plain",
]
