"""The steps of a model's inference on a GPU. See `backends/steps.py`.

Offsets in these kernels have 32 bits, so their callers cut large episodes into blocks.
"""
