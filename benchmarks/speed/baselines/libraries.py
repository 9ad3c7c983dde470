"""Other libraries' searches, for the rows that they can do. Neither has a backward pass, and
neither is needed: `pip install faiss-cpu maxsim-cpu` adds them to the races.

Each takes float32 CPU tensors, query [P, n, d] and key [C, m, d].
"""

import numpy as np
import torch
from torch import Tensor

MAXSIM_TOKENS = 32  # ColBERT's queries. With 64 or more, version 0.1.0 gave wrong sums or crashed


def faiss(query: Tensor, key: Tensor, k: int, euclidean: bool) -> tuple[Tensor, Tensor]:
    """Its exact search, which needs no index -> values and indices [P, C, n, k]."""
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    rows = query.flatten(0, 1).numpy()
    metric = faiss.METRIC_L2 if euclidean else faiss.METRIC_INNER_PRODUCT
    found = [faiss.knn(rows, keys, k, metric) for keys in key.numpy()]
    values, indices = (
        torch.from_numpy(np.stack(each)).unflatten(1, query.shape[:2]).transpose(0, 1)
        for each in zip(*found, strict=True)
    )
    return -values if euclidean else values, indices


def maxsim(query: Tensor, key: Tensor) -> Tensor:
    """The sum of a query's best dot products in each class, and no indices -> [P, C]."""
    import maxsim_cpu

    parts = query.split(MAXSIM_TOKENS, 1)
    sums = [[maxsim_cpu.maxsim_scores(x, key.numpy()) for x in part.numpy()] for part in parts]
    return torch.from_numpy(np.sum(sums, 0))
