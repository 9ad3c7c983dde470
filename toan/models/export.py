"""A model as an ONNX file, through the reference ops."""

import copy
import importlib
import numbers
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from toan.errors import InputError
from toan.files import replacing, user_path
from toan.models import FewShotModel, set_backend


class _Episode(nn.Module):
    """The exported signature: no labels, and scores beside the logits."""

    def __init__(self, model: FewShotModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(support, None, query)
        return logits, self.model.scores(logits)


def check_path(path: Path) -> None:
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise InputError(f"cannot write {path}: it must be a file in a folder that exists")


def export_onnx(model: FewShotModel, path: str | os.PathLike[str], ways: int, shots: int) -> None:
    """Write `model`, in eval mode and float32, to one ONNX file. The model itself is untouched.

    Inputs: `support` [ways, shots, 3, H, W] and `query` [queries, 3, H, W], in [0, 1], for any
    number of queries. Outputs: `logits` and `scores`, both [queries, ways].
    """
    path = user_path(path)
    for name, value in (("ways", ways), ("shots", shots)):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
            raise InputError(f"{name} must be a positive integer, got {value!r}")
    check_path(path)
    try:
        importlib.import_module("onnxscript")
    except ImportError as error:
        raise InputError(f"ONNX export needs: pip install onnx onnxscript ({error})") from error

    episode = _Episode(copy.deepcopy(model)).to("cpu", torch.float32).eval()
    set_backend(episode, "reference")
    image = (3, model.image_size, model.image_size)
    # Two queries: the tracer takes a size of 1 for a constant.
    example = torch.zeros(ways, shots, *image).float(), torch.zeros(2, *image).float()
    program: Any = torch.onnx.export(
        episode,
        example,
        input_names=["support", "query"],
        output_names=["logits", "scores"],
        dynamic_shapes={"support": None, "query": {0: "queries"}},
        verbose=False,
    )
    # The exporter notes where each node came from, with the paths of this machine.
    for graph in (program.model.graph, *program.model.functions.values()):
        for node in graph.all_nodes():
            node.metadata_props.clear()
    with replacing(path) as file:
        file.write(program.model_proto.SerializeToString())
