"""The moments of GPBP's inputs on the CPU. Rows are [n, c], in groups of `width` channels."""

from torch import Tensor

from toan_kernels.cpu.runtime import LANES, empty, gradient_of, padded, round_up, run, zeros

PARTS = 64  # partial sums: enough to keep the threads busy and the float32 sums short


def _span(channels: int, width: int) -> int:
    return width if width % LANES == 0 else round_up(channels)


def moments(rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
    count, channels = rows.shape
    rows = padded(rows)
    centre = rows[:: count // 256 | 1].mean(0)  # near the mean is near enough
    sums = zeros(min(PARTS, count // channels + 1), rows.shape[1] + 1, rows.shape[1])
    run("group_moments", rows, centre, _span(channels, width), sums)
    products = sums.sum(0)[:, :channels] / count
    offset = products[-1]
    return centre[:channels] + offset, products[:channels] - offset.outer(offset)


def moments_backward(
    grad: Tensor, rows: Tensor, mean: Tensor, slope: Tensor, offset: Tensor, width: int
) -> Tensor:
    count, channels = rows.shape
    out = empty(count, round_up(channels))
    affine = padded(padded(slope.T).T), padded(offset)
    inputs = padded(rows), padded(mean), _span(channels, width)
    run("group_moments_backward", *inputs, *affine, padded(grad), out)
    return gradient_of(rows, out)
