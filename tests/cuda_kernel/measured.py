"""Runs measure.py's Triton kernel as compiled PTX, in a process without the interpreter."""

import torch

from tests.ptx.simulator import Driver
from toan_kernels.backends.cuda import measure

M, MAP, PAIRS = 384, 100 * 64, 2


def unit_for(largest):
    return 2 ** (largest.log2().floor() - 14)


def main():
    torch.manual_seed(0)
    shapes = (PAIRS, MAP), (1, MAP), (M, 16), (M, 16), (M,), (M,), (64 * M * 9,)
    tensors = [torch.randn(shape) * 10.0**i for i, shape in enumerate(shapes)]
    for tensor in tensors:
        tensor.view(-1)[:2] = torch.tensor([torch.nan, -torch.inf])
        tensor.view(-1)[-1] *= 100
    sizes = torch.zeros(measure.PAIRS_AT.value + PAIRS + 1)
    with Driver(90, 227 * 1024).active():
        programs = measure.WEIGHT_PROGRAMS.value + PAIRS + 1
        measure.measure_kernel[(programs,)](*tensors, sizes, PAIRS, MAP, M, num_warps=4)

    prototypes, features, u, v, u_bias, v_bias, conv = (
        t.nan_to_num(0, 0, 0).abs() for t in tensors
    )
    weights, shares, maps = sizes.tensor_split([measure.SHARES_AT.value, measure.PAIRS_AT.value])
    weights[2] = shares.max()
    expected = [unit_for(t.max()) for t in (u, v, conv)]
    expected += u.sum(1).max(), v.sum(1).max(), u_bias.max(), v_bias.max()
    torch.testing.assert_close(weights, torch.stack(expected), rtol=1e-6, atol=0)
    assert torch.equal(maps, torch.cat([prototypes, features]).amax(1))


if __name__ == "__main__":
    main()
