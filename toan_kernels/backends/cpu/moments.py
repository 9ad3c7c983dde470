"""The moments of GPBP's inputs on the CPU. Rows are [n, c], in groups of `width` channels."""

from torch import Tensor

from toan_kernels.backends.cpu.layout import CpuPlan
from toan_kernels.backends.cpu.runtime import (
    LANES,
    empty_padded,
    gradient_of,
    padded,
    round_up,
    run,
    zeros,
)
from toan_kernels.backends.plan import Saved
from toan_kernels.inputs import MomentsGradient, Rows

PARTS = 64  # partial sums: enough to keep the threads busy and the float32 sums short
SAMPLE = 256  # rows


def _span(channels: int, width: int) -> int:
    """The side of the diagonal blocks to compute: a group, if groups are whole vectors."""
    return width if width % LANES == 0 else round_up(channels)


class MomentsPlan(CpuPlan[Rows]):
    def forward(self, x: Rows) -> tuple[tuple[Tensor, Tensor], Saved]:
        (count, channels), width = x.rows.shape, x.width
        rows = padded(x.rows)
        # Subtracting a sample's mean is enough to keep the sums of products from cancelling. The
        # step is odd, so that the sample doesn't take one position of every map whose area is even.
        step = 2 * (count // (2 * SAMPLE)) + 1
        centre = rows[::step].mean(0)
        sums = zeros(min(PARTS, count // channels + 1), rows.shape[1] + 1, rows.shape[1])
        run("group_moments", rows, centre, _span(channels, width), sums)
        products = sums.sum(0)[:, :channels] / count
        offset = products[-1]
        return (centre[:channels] + offset, products[:channels] - offset.outer(offset)), ()


class MomentsGradientPlan(CpuPlan[MomentsGradient]):
    def forward(self, x: MomentsGradient) -> tuple[Tensor, Saved]:
        rows, width = x.inputs
        out = empty_padded(*rows.shape)
        affine = padded(padded(x.slope.T).T), padded(x.offset)
        inputs = padded(rows), padded(x.mean), _span(rows.shape[1], width)
        run("group_moments_backward", *inputs, *affine, padded(x.carried), out)
        return gradient_of(rows, out), ()
