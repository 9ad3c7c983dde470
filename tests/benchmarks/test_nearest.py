"""The forms of best PyTorch's search that only a GPU's race tries."""

import pytest
import torch

from benchmarks.speed.baselines import best_nearest, plain
from benchmarks.speed.baselines.variant import Variant


@pytest.mark.parametrize("euclidean", [False, True])
@pytest.mark.parametrize("select", ["rounds", "blocks", "topk"])
@pytest.mark.parametrize("tile", [{}, dict(rows=7, keys=12)], ids=["whole", "tiles"])
def test_aligned_rows_change_no_result(euclidean, select, tile):
    torch.manual_seed(0)
    query, key = torch.randn(3, 7, 16), torch.randn(2, 2, 12, 16)
    search = best_nearest.nearest(
        Variant(select=select, product="aligned", **tile), 24, 3, euclidean
    )
    torch.testing.assert_close(search(query, key), plain.nearest(query, key, 3, euclidean))
