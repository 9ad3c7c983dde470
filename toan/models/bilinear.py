"""GPBP as a model's `relate`, and its variant with learned groups."""

from torch import Tensor, nn

from toan.errors import InputError
from toan.models.backbones import init_convs
from toan.models.blocks import has_kernels, row_by_row
from toan.models.comparator import Comparator
from toan.models.layout import on_maps
from toan.models.options import check_options
from toan_kernels import GPBP
from toan_kernels.nn import is_plain


def make_gpbp(channels: int, bilinear_dim: int, groups: int, grouping: str) -> GPBP:
    check_options(bilinear_dim=bilinear_dim, groups=groups, grouping=grouping)
    if channels % groups or bilinear_dim % groups:
        raise InputError(
            f"groups={groups} must divide both bilinear_dim={bilinear_dim} "
            f"and the backbone's {channels} channels"
        )
    if grouping == "learned":
        return init_convs(LearnedGroupGPBP(channels, bilinear_dim, groups))
    return init_convs(GPBP(channels, bilinear_dim, groups))


class Relation:
    """Z [P, C, M, h, w] of prototypes and queries, before it is computed.

    The prototypes are [P, C, c, h, w], or [C, c, h, w] if all queries share them.
    """

    def __init__(self, relate: nn.Module, prototypes: Tensor, query: Tensor) -> None:
        self.relate, self.query = relate, query
        self.prototypes = prototypes.expand(query.shape[0], *prototypes.shape[-4:])

    def written(self) -> Tensor:
        return self.relate(self.prototypes, self.query)

    def scored_by(self, score: Comparator) -> Tensor:
        """`score(Z)`. GPBP's kernel takes in a plain comparator's first conv, and writes no Z."""
        if not can_fuse_conv(self.relate, score):
            return score(self.written())
        return score.finish(self.relate(self.prototypes, self.query, **score.first_conv()))


def can_fuse_conv(relate: nn.Module, score: nn.Module) -> bool:
    """Whether GPBP may take in the comparator's first conv, so that no relation is written."""
    return is_plain(relate, GPBP, LearnedGroupGPBP) and is_plain(score, Comparator)


def relation_size(relate: GPBP, score: nn.Module, bilinear_dim: int, query: Tensor) -> int:
    """Elements of one pair's relation that are written."""
    if can_fuse_conv(relate, score) and has_kernels(relate.backend, query):
        return 0
    return bilinear_dim * query.shape[-2:].numel()


@row_by_row
class LearnedGroupGPBP(GPBP):
    """TOAN-GP*: GPBP whose Group (Eq. 7) is a learned grouped 1x1 conv, not a plain split."""

    def __init__(self, channels: int, bilinear_dim: int, groups: int) -> None:
        super().__init__(channels, bilinear_dim, groups)
        self.group = nn.Conv2d(channels, channels, 1, groups=groups, bias=False)

    def fusible(self) -> bool:
        group = self.group
        if not (super().fusible() and is_plain(group, nn.Conv2d)):
            return False
        shape = self.channels, *self.u.weight.shape[1:]
        return group.weight.shape == shape and group.bias is None and group.padding == (0, 0)

    def forward(
        self,
        prototypes: Tensor,
        query: Tensor,
        conv_weight: Tensor | None = None,
        conv_bias: Tensor | None = None,
        conv_padding: int = 0,
    ) -> Tensor:
        grouped = on_maps(self.group, prototypes), self.group(query)
        return super().forward(*grouped, conv_weight, conv_bias, conv_padding)

    def folded(self) -> dict[str, Tensor]:
        """As `GPBP.folded`, with the grouping conv multiplied into U and V."""
        folded = super().folded()
        by_group = (self.group.groups, -1, self.group.weight.shape[1])
        for name in ("u", "v"):
            product = folded[name].reshape(by_group) @ self.group.weight.reshape(by_group)
            folded[name] = product.flatten(0, 1).to(folded[name].dtype)
        return folded
