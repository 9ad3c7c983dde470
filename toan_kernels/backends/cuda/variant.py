"""The sizes and switches that are compiled into the kernel."""

import math
from typing import NamedTuple

import torch

CHANNELS = 64  # of the keys, the maps and the conv's output
GROUPS = 4
KEY_TILE = 128
WIDEST_PRODUCT = 256  # columns of one wgmma
SHARED_BYTES = 216_320
CONV_SHARES = 32  # programs that measure the conv's float32 weights, each about as much as a map


def can_pool(side: int) -> bool:
    """The kernel pools only where a line of the conv's outputs is whole groups of 8."""
    return (side - 2) // 2 * 2 % 8 == 0


class Variant(NamedTuple):
    dtype: torch.dtype  # float32 runs in scaled float16, and never attends
    side: int  # of the query's maps
    m: int  # channels of Z
    pool: bool
    keys: int = 0  # a support's positions; 0 where the prototypes are given
    one_shot: bool = True
    episodes: bool = False  # whether there are several, each with its own supports

    @property
    def conv_side(self) -> int:
        """The pool drops an odd last row and column, so they are never made."""
        return (self.side - 2) // 2 * 2 if self.pool else self.side - 2

    @property
    def key_tiles(self) -> int:
        return math.ceil(self.keys / KEY_TILE)

    def defines(self) -> dict[str, int]:
        """As csrc/cuda/layout.cuh explains them."""
        out = self.conv_side
        columns = out * out if out % 8 == 0 else (out - 1) * self.side + out
        parts = math.ceil(columns / WIDEST_PRODUCT)
        return {
            "H": self.side,
            "W": self.side,
            "OUT_H": out,
            "OUT_W": out,
            "KEYS": max(self.keys, 1),
            "STEP": 128 if self.one_shot else 64,  # the mean over shots needs the other registers
            "M": self.m,
            "BLOCK": min(32, self.m // GROUPS),
            "PARTS": parts,
            "N": math.ceil(columns / parts / 8) * 8,
            "SHARED_BYTES": SHARED_BYTES,
            "CONV_SHARES": CONV_SHARES,
            "ATTEND": int(self.keys > 0),
            "ONE_SHOT": int(self.one_shot),
            "EPISODES": int(self.episodes),
            "POOL": int(self.pool),
            "FLOAT32": int(self.dtype == torch.float32),
        }
