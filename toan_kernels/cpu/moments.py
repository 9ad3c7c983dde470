"""The moments of GPBP's inputs on the CPU. Rows are [n, c], in groups of `width` channels."""

from torch import Tensor

from toan_kernels.cpu.runtime import LANES, empty_padded, gradient_of, padded, round_up, run, zeros
from toan_kernels.inputs import MomentsGradient, Rows

PARTS = 64  # partial sums: enough to keep the threads busy and the float32 sums short


def _span(channels: int, width: int) -> int:
    return width if width % LANES == 0 else round_up(channels)


def moments_forward(x: Rows) -> tuple[Tensor, Tensor]:
    (count, channels), width = x.rows.shape, x.width
    rows = padded(x.rows)
    centre = rows[:: count // 256 | 1].mean(0)  # near the mean is near enough
    sums = zeros(min(PARTS, count // channels + 1), rows.shape[1] + 1, rows.shape[1])
    run("group_moments", rows, centre, _span(channels, width), sums)
    products = sums.sum(0)[:, :channels] / count
    offset = products[-1]
    return centre[:channels] + offset, products[:channels] - offset.outer(offset)


def moments_backward(x: MomentsGradient) -> Tensor:
    rows, width = x.inputs
    out = empty_padded(*rows.shape)
    affine = padded(padded(x.slope.T).T), padded(x.offset)
    inputs = padded(rows), padded(x.mean), _span(rows.shape[1], width)
    run("group_moments_backward", *inputs, *affine, padded(x.carried), out)
    return gradient_of(rows, out)
