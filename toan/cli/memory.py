"""Running out of memory, told in terms of the command's own flags."""

import argparse
import errno
import re

import torch

# Only CUDA's caching allocator has an error type. The others raise RuntimeError.
ON_HOST = r"DefaultCPUAllocator|bad_alloc|Cannot allocate memory|size calculation overflowed"
ON_DEVICE = r"out of memory|_ALLOC_FAILED"
SIZES = ("queries", "ways", "shots", "image_size", "bilinear_dim")


def out_of_memory(error: Exception, args: argparse.Namespace) -> str | None:
    """What to tell the user, if `error` says that memory ran out."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    refused = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    if refused or re.search(ON_HOST, text):
        where, otherwise = "the host", ""
    elif isinstance(error, torch.OutOfMemoryError) or re.search(ON_DEVICE, text):
        where, otherwise = "the GPU", ", or use --device cpu"
    else:
        return None
    flags = [f"--{name.replace('_', '-')}" for name in SIZES if name in args]
    advice = f"lower one of {', '.join(flags)}" if flags else "use fewer or smaller images"
    message = f"out of memory on {where}: {advice}{otherwise}"
    if "resume" in args:  # the command trains
        message += ". A run keeps its last checkpoint, which resumes only with the same sizes"
    return message
