"""Choices on disk, one JSON file each, in Triton's cache. Trouble with it costs only a check."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from triton.runtime.cache import FileCacheManager

from toan_kernels.backends.first_use.blocks import BlockKey
from toan_kernels.backends.first_use.check import Choice
from toan_kernels.backends.first_use.cuda_kernel import CudaKey
from toan_kernels.backends.first_use.inference import StepsKey
from toan_kernels.backends.first_use.key import CacheKey
from toan_kernels.backends.triton.tables import cache_folder, digest

Key = CacheKey | BlockKey | CudaKey | StepsKey


def read(key: Key) -> Choice | None:
    found = _parse(cache_folder(key.device) / _name(key))
    return found[1] if found else None


def read_all(device: torch.device) -> list[tuple[str, Choice]]:
    """Each stored class of calls, in words, with its choice."""
    found = filter(None, map(_parse, cache_folder(device).glob("*.json")))
    return sorted(found, key=lambda entry: entry[0])


def write(key: Key, choice: Choice) -> None:
    """Triton renames a whole file into place, so processes need no lock."""
    text = json.dumps({"calls": str(key), **choice._asdict()}, indent=1)
    with suppress(OSError):
        FileCacheManager(cache_folder(key.device).name).put(text, _name(key))


def forget(device: torch.device) -> None:
    for path in cache_folder(device).glob("*.json"):
        path.unlink(missing_ok=True)


def _parse(path: Path) -> tuple[str, Choice] | None:
    with suppress(OSError, ValueError):
        match json.loads(path.read_bytes()):
            case {
                "calls": str(calls),
                "backend": "torch" | "triton" | "cuda" as backend,
                "microseconds": dict(times),
                "fault": str(fault),
            }:
                return calls, Choice(backend, times, fault)
    return None


def _name(key: Key) -> str:
    anywhere = key._replace(device=torch.device("meta"))  # GPUs of one model share their choices
    return f"{key.op}-{digest(repr(anywhere).encode())}.json"
