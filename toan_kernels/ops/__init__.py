"""One file for each op, written as PyTorch's tutorial on `torch.library` writes one.

A file reads from top to bottom: the public function, which checks the arguments; the forward and
the backward custom op, which call a back end's kernels; their fakes; and the autograd glue.

The `reference` and `torch` back ends are plain PyTorch, which autograd differentiates, so the
public function calls them itself. A custom op runs `torch` only in a traced graph, where "auto" is
settled when the graph runs (see `choice.py`).

P queries, C classes, K shots, S supports, M bilinear channels, N groups. `…` is any number of
leading axes, equal on all arguments.
"""
