import pytest
import torch
import torch.nn.functional as F

from toan_kernels.inputs import Activation, Normalisation
from toan_kernels.ops.conv import activation

from ..kernels.accuracy import assert_within_bounds, differentiate


@pytest.mark.parametrize("channels", [16, 40, 64])
@pytest.mark.parametrize("pool", [False, True])
def test_batch_norm_in_each_type(target, channels, pool):
    def normalise(backend, maps, weight, bias):
        if backend == "cpu":
            x = Normalisation(Activation(maps, 0.2, pool), weight.float(), bias.float(), 1e-5)
            return activation.normalise(x, backend)[0]
        out = F.batch_norm(maps.movedim(-1, 1), None, None, weight, bias, training=True)
        return F.leaky_relu(F.max_pool2d(out, 2) if pool else out, 0.2).movedim(1, -1)

    weight, bias = torch.randn(2, channels)
    tensors = target.place(dict(maps=torch.randn(3, 7, 5, channels), weight=weight, bias=bias))
    truth = differentiate(normalise, "plain", {name: x.double() for name, x in tensors.items()})
    plain = None if target.full_precision else differentiate(normalise, "plain", tensors)
    assert_within_bounds(differentiate(normalise, "cpu", tensors), truth, plain)
