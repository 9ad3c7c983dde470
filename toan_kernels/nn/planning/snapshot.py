"""One look that tells whether a module is still as it was."""

from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from toan_kernels import private

_form = attrgetter("shape", "dtype")


class Snapshot:
    """Notices any change of a layer, hook, mode or attribute, and of where or how a tensor lies.

    It doesn't read the tensors' values. Every loop runs in C, so no module is visited in Python.
    It doesn't refer to the module itself, which may therefore keep it.
    """

    def __init__(self, module: nn.Module) -> None:
        layers = list(module.modules())
        self.root = type(module), vars(module)
        # Attributes need only be equal. Layers, hooks and tensors must be the very same.
        self.attributes = [vars(layer) for layer in layers]
        self.copies = [dict(attributes) for attributes in self.attributes]
        self.dicts = private.global_hooks()
        for layer in layers:
            self.dicts += private.registries(layer)
            if any(isinstance(value, Tensor) for value in vars(layer).values()):
                self.dicts.append(vars(layer))
        self.values = self._values()
        self.tensors = [value for value in self.values if isinstance(value, Tensor)]
        self.typed = [*self.tensors, *layers[1:]]
        self.types = list(map(type, self.typed))
        self.dense = [t for t in self.tensors if is_ordinary(t)]  # the others have no address
        self.layouts = self._layouts()

    def holds(self, module: nn.Module) -> bool:
        values = self._values()
        try:
            return (
                type(module) is self.root[0]
                and module.__dict__ is self.root[1]
                and len(values) == len(self.values)
                and all(map(is_, values, self.values))
                and self.attributes == self.copies
                and list(map(type, self.typed)) == self.types
                and self._layouts() == self.layouts
            )
        except (RuntimeError, ValueError):  # a new attribute is an array, whose `==` is no bool
            return False

    def requires_grad(self) -> bool:
        return any(map(attrgetter("requires_grad"), self.tensors))

    def _values(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, filter(None, self.dicts))))

    def _layouts(self) -> list[Any]:
        """Assigning to `.data` keeps the tensor, and may even keep its address."""
        dense = self.dense
        return [*map(Tensor.data_ptr, dense), *map(Tensor.stride, dense), *map(_form, dense)]


def is_ordinary(tensor: Tensor) -> bool:
    """Not quantised, sharded, sparse or lazy."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
