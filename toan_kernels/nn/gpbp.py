"""GPBP with its projections and their batch norms (Eq. 7–11)."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from toan_kernels.backends.select import Backend
from toan_kernels.nn.batch_norm import call_norm, fold_batch, fold_running
from toan_kernels.nn.plain import foldable
from toan_kernels.ops.common.checks import expect_channels, expect_shape
from toan_kernels.ops.gpbp import gpbp
from toan_kernels.private import has_forward_pre_hooks


class GPBP(nn.Module):
    """Group pair-wise bilinear pooling (Eq. 7–11): U and V, each with batch norm and ReLU.

    Args:
        channels: c, of the prototypes and the query.
        bilinear_dim: M.
        groups: N, which divides c and M.
        backend: as in `gpbp`.
    """

    def __init__(
        self, channels: int, bilinear_dim: int = 1024, groups: int = 4, *, backend: Backend = "auto"
    ) -> None:
        super().__init__()
        if min(channels, bilinear_dim, groups) < 1 or channels % groups or bilinear_dim % groups:
            raise ValueError(
                f"groups ({groups}) must divide channels ({channels}) and bilinear_dim "
                f"({bilinear_dim}), and all three must be positive"
            )
        self.channels, self.backend = channels, backend
        self.u = nn.Conv2d(channels, bilinear_dim, 1, groups=groups, bias=False)
        self.v = nn.Conv2d(channels, bilinear_dim, 1, groups=groups, bias=False)
        self.u_norm = nn.BatchNorm2d(bilinear_dim)
        self.v_norm = nn.BatchNorm2d(bilinear_dim)

    def fusible(self) -> bool:
        return (
            foldable(self.u, self.u_norm, 1)
            and foldable(self.v, self.v_norm, 1)
            and self.u.weight.shape == self.v.weight.shape
            and self.u.bias is None
            and self.v.bias is None
        )

    def folded(self) -> dict[str, Tensor]:
        """`u`, `v`, `u_bias` and `v_bias` with the running statistics folded in, for the ops.

        It reads the layers' tensors, so their hooks don't run.
        """
        for name in ("u", "v", "u_norm", "v_norm"):
            layer, kind = getattr(self, name), nn.BatchNorm2d if "norm" in name else nn.Conv2d
            # The older weight and spectral norms set the weight in a pre-hook.
            stale = has_forward_pre_hooks(layer) and not isinstance(layer.weight, nn.Parameter)
            if type_before_parametrizations(layer) is not kind or stale:
                raise ValueError(
                    f"folded() needs {name} to be a plain nn.{kind.__name__}: call the module"
                )
        u, u_bias = fold_running(self.u, self.u_norm, self.backend)
        v, v_bias = fold_running(self.v, self.v_norm, self.backend)
        return {"u": u, "v": v, "u_bias": u_bias, "v_bias": v_bias}

    def _fold(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, maps: Tensor) -> tuple[Tensor, ...]:
        if norm.training and maps.numel():
            return fold_batch(conv, norm, maps, self.backend)
        return *fold_running(conv, norm, self.backend), maps

    def forward(
        self,
        prototypes: Tensor,
        query: Tensor,
        conv_weight: Tensor | None = None,
        conv_bias: Tensor | None = None,
        conv_padding: int = 0,
    ) -> Tensor:
        """[…, P, C, c, h, w] and […, P, c, h, w] → Z […, P, C, M, h, w], or its 3×3 conv."""
        expect_channels("prototypes", prototypes, self.channels)
        expect_channels("query", query, self.channels)
        # Before any running statistic changes.
        shape = *query.shape[:-3], "C", *query.shape[-3:]
        expect_shape("prototypes", prototypes, "[…, P, C, c, h, w]", *shape)
        if not GPBP.fusible(self):  # not a subclass's, which may answer for other layers
            left = F.relu(call_norm(self.u_norm, self.u(prototypes.flatten(0, -4))))
            right = F.relu(call_norm(self.v_norm, self.v(query.flatten(0, -4))))
            left = left.unflatten(0, (right.shape[0], prototypes.shape[-4]))
            z = (left * right[:, None]).flatten(0, 1)
            if conv_weight is not None:
                z = F.conv2d(z, conv_weight, conv_bias, padding=conv_padding)
            return z.unflatten(0, prototypes.shape[:-3])
        u, u_bias, prototypes = self._fold(self.u, self.u_norm, prototypes)
        v, v_bias, query = self._fold(self.v, self.v_norm, query)
        return gpbp(
            prototypes,
            query,
            u=u,
            v=v,
            u_bias=u_bias,
            v_bias=v_bias,
            conv_weight=conv_weight,
            conv_bias=conv_bias,
            conv_padding=conv_padding,
            backend=self.backend,
        )
