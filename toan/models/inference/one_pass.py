"""TOAN's head in eval mode: Eq. 4 in one pass, which writes neither a prototype nor Z."""

from typing import Any

from torch import Tensor

from toan.models.bilinear import can_fuse_conv
from toan.models.inference.head import Head, plan_tail
from toan_kernels import GPBP, TOMM, tomm_gpbp
from toan_kernels.nn import is_plain
from toan_kernels.nn.planning import (
    EMBEDDING_SLOPE,
    Job,
    Planner,
    Weights,
    embed,
    has_cuda_kernel,
    run_block,
)


def plan_one_pass(align: Any, relate: Any, score: Any, side: int, planner: Planner) -> Head | None:
    """For TOAN's three parts, on maps of this side."""
    if not (is_plain(align, TOMM) and can_fuse_conv(relate, score)):
        return None
    if planner.on_gpu and not planner.can_read(align, relate, score):
        return None
    head = OnePass(align, relate, score, side, planner)
    steps = [] if head.tail is None else [head.tail]
    shared = None if head.d is None or head.d is not head.d_query else (head.d, EMBEDDING_SLOPE)
    return Head(head.logits, steps, head.jobs, casts=True, embedding=shared)


class OnePass:
    def __init__(self, align: Any, relate: Any, score: Any, side: int, planner: Planner) -> None:
        self.jobs: list[Job] = []

        def job(conv: Any, norm: Any, rounded: bool = False) -> Job:
            self.jobs.append(Job(planner.folding(conv, norm), rounded=rounded))
            return self.jobs[-1]

        self.d = self.d_query = None
        if align.d is not None:
            self.d = self.d_query = job(align.d.conv, align.d.norm, planner.has_gpu_convs)
        if align.d_query is not None:
            self.d_query = job(align.d_query.conv, align.d_query.norm)
        self.relate, self.projections = relate, None
        if type(relate) is GPBP:  # learned groups fold themselves into U and V
            self.projections = job(relate.u, relate.u_norm), job(relate.v, relate.v_norm)
        self.first_conv = job(score.block1.conv, score.block1.norm)
        self.options = {
            "conv_padding": score.padding,
            "conv_pool": True,
            "conv_slope": float(score.block1.slope),
            "softmax": align.softmax,
            "backend": align.backend,
        }
        # The other positions never reach the logit. The CUDA kernel skips them without a copy.
        self.used_side = score.used_side
        self.crops = score.used_side < side and not has_cuda_kernel(
            align.backend,
            planner.device,
            planner.dtype,
            side=side,
            channels=relate.channels,
            key_channels=align.channels if align.d is None else align.d.conv.out_channels,
            groups=relate.u.groups,
            bilinear_dim=relate.u.out_channels,
            outputs=score.block1.conv.out_channels,
            padding=score.padding,
        )

        self.tail = plan_tail(score, side, planner)
        self.score, self.block = score, planner.block(score.block2)
        self.second_conv = None if self.tail else job(score.block2.conv, score.block2.norm)

    def logits(
        self,
        weights: Weights,
        support: Tensor,
        labels: Tensor | None,
        query: Tensor,
        ways: int,
        embedded: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        query = self._crop(query)
        if embedded is not None:
            key, embedded_query = embedded[0], self._crop(embedded[1])
        else:  # Eq. 5
            key = support if self.d is None else embed(support, *weights[self.d])
            embedded_query = query if self.d_query is None else embed(query, *weights[self.d_query])

        if self.projections is None:
            bilinear = self.relate.folded()
        else:
            (u, u_bias), (v, v_bias) = weights[self.projections[0]], weights[self.projections[1]]
            bilinear = {"u": u, "v": v, "u_bias": u_bias, "v_bias": v_bias}
        conv_weight, conv_bias = weights[self.first_conv]
        pooled = tomm_gpbp(  # Eq. 6 to 11, and the comparator's first block
            embedded_query.movedim(-1, -3),
            key.movedim(-1, -3),
            support.movedim(-1, -3),
            query_features=query.movedim(-1, -3),
            conv_weight=conv_weight,
            conv_bias=conv_bias,
            labels=labels,
            ways=ways,
            **bilinear,
            **self.options,
        ).movedim(-3, -1)

        if self.tail is not None:  # the rest of Eq. 12
            return self.tail(weights, pooled)
        assert self.second_conv is not None
        backend = self.score.block2.backend
        maps = run_block(self.block, pooled.flatten(0, 1), *weights[self.second_conv], backend)
        return self.score.regress(maps.movedim(-1, 1).reshape(pooled.shape[0], ways, -1))

    def _crop(self, maps: Tensor) -> Tensor:
        return maps[:, : self.used_side, : self.used_side].contiguous() if self.crops else maps
