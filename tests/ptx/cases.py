"""The calls that run as compiled PTX. Each costs a second or two of compiling for each kernel."""

from dataclasses import replace

from ..kernels.cases import STANDARD, Case
from ..triton_kernels import blocks
from ..triton_kernels.outliers import Outliers

# 3 × 25 rows and 2 × 25 keys: more than one tile of each, and a remainder.
SMALL = dict(queries=3, ways=2, shots=2, size=(5, 5))
OPTIONS = dict(mask=True, dropout=0.25)
PAPER = dict(size=(19, 19), key_channels=64, channels=64, groups=4, queries=1, ways=2, shots=1)

# Between them, these launch every kernel, on sm_90 and in some type.
QUICK = {
    "tomm": Case("tomm", **SMALL, softmax="joint"),
    "distance": Case("tomm_distance", **SMALL, **OPTIONS, channels=144),  # with cuBLAS's products
    "outliers": Outliers(Case("tomm", **SMALL, softmax="joint")),  # the binaries of "tomm"
    "fused": Case("tomm_gpbp", **SMALL, conv=16),
    "standard": Case("gpbp", size=(3, 4), groups=1, bilinear_dim=128, conv=64),
    "nearest": Case("nearest", **SMALL, k=3, metric="euclidean", mask=True),
    "dot": Case("nearest", **SMALL | dict(key_size=(6, 6)), key_channels=48, k=2),
    **blocks.QUICK,
}

SLOW = {
    "shots": Case("tomm", **SMALL),
    "options": Case("tomm", **SMALL, **OPTIONS, softmax="joint"),
    "outliers-in-shots": Outliers(Case("tomm", **SMALL)),
    "wide-outliers": Outliers(Case("tomm", **SMALL, key_channels=136)),
    "one-key-left": Case("tomm", **OPTIONS, queries=5, shots=1),
    "joint-labels": Case("tomm", **OPTIONS, labels=(1, 0, 1), softmax="joint"),
    "wide-joint-labels": Case("tomm", labels=(1, 0, 1), softmax="joint", channels=136),
    "narrow-distance": Case("tomm_distance", **SMALL, weights=False),
    "windows": Case("tomm_distance", **PAPER | dict(ways=4, key_size=(3, 3))),
    "wide-keys": Case("tomm", **SMALL, key_channels=264, scale=-0.1),
    "labels": Case("tomm", lead=(2,), labels=(1, 0, 1), key_size=(3, 4), value=False),
    "wide-dot": Case("nearest", **SMALL, key_channels=150, k=5, mask=True),
    "labelled-dot": Case("nearest", lead=(2,), labels=(1, 0, 1), key_size=(1, 2), k=3),
    "bank": Case("nearest", queries=1, ways=1, shots=1, size=(1, 3), key_size=(65, 65), k=2),
    "standard-lines": STANDARD,
    "standard-fused": replace(STANDARD, op="tomm_gpbp", queries=9, ways=2, size=(6, 7)),
    "no-conv": Case("tomm_gpbp"),
    "odd": Case(
        "tomm_gpbp", key_channels=3, channels=15, groups=3, bilinear_dim=21, conv=5, padding=1
    ),
    "paper": Case("tomm_gpbp", **PAPER, bilinear_dim=256, conv=64),
    "wide": Case(
        "tomm_gpbp", key_channels=640, channels=640, groups=4, bilinear_dim=256, conv=64, padding=1
    ),
    **blocks.SLOW,
}

CASES = QUICK | SLOW
