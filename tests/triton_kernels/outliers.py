"""Inputs of attention with huge logits, or with one position far larger than the others.

Where a softmax picks one key the logits' true gradient is 0, and a huge key or query magnifies any
rounding that a kernel leaves there.
"""

from dataclasses import dataclass

import torch

from ..kernels.accuracy import check, random_loss
from ..kernels.cases import Case

KINDS = ("large", "small", "mixed", "sharp", "query", "key", "value", "grad")


@dataclass(frozen=True)
class Outliers:
    case: Case
    kinds: tuple = KINDS

    def check(self, target):
        for kind in self.kinds:
            tensors, loss = self.inputs(kind, 30.0 if target.dtype == torch.float16 else 1e6)
            try:
                check(target, self.case, tensors, extreme=True, loss=loss)
            except AssertionError as error:
                raise AssertionError(f"{kind}: {error}") from error

    def inputs(self, kind, size):
        factors = {
            "large": dict(query=size, key=size, value=size),
            "small": dict(query=1 / size, key=1 / size, value=1 / size),
            "mixed": dict(query=size, key=1 / size, value=size),
            "sharp": dict(query=5, key=5),  # each row's logits reach from about -60 to 60
        }.get(kind, {})
        tensors = {name: x * factors.get(name, 1) for name, x in self.case.tensors().items()}
        if kind in tensors:
            tensors[kind].flatten(0, -4)[1, :, 1, 2] *= size

        def loss(out):
            factor = torch.ones_like(out)
            if kind == "grad":
                factor[1, 1, :, 1, 2] = 2.0 ** torch.tensor(size).log2().round()
            return random_loss(out * factor)

        return tensors, loss
