"""`python -m toan_kernels` checks each back end, and shows what `auto` has chosen and why.

`python -m toan_kernels tune` searches for the Triton kernels' fastest tiles on this GPU.
"""

import argparse
import os
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from toan_kernels import tomm_distance, tomm_gpbp
from toan_kernels.backends.select import FAST, Backend, why_not

OUTPUT_BOUND, GRADIENT_BOUND = 1e-5, 1e-4  # relative L2 error of float32 against float64
SHAPES = {
    "query": (2, 16, 7, 6),
    "key": (2, 2, 16, 5, 5),
    "value": (2, 2, 32, 5, 5),
    "query_features": (2, 32, 7, 6),
    "u": (32, 16),
    "v": (32, 16),
    "conv_weight": (16, 32, 3, 3),
}
CUDA_BOUND = 4 * torch.finfo(torch.float16).eps
CUDA_SHAPES = {  # that back end's kernel has only the paper's widths
    **dict.fromkeys(("query", "query_features"), (3, 64, 19, 19)),
    **dict.fromkeys(("key", "value"), (2, 1, 64, 19, 19)),
    **dict.fromkeys(("u", "v"), (128, 16)),
    "conv_weight": (64, 128, 3, 3),
}


def _results(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[list[Tensor]]:
    """Outputs and gradients that take the forward and backward pass of every op."""
    generator = torch.Generator().manual_seed(0)
    inputs: dict[str, Any] = {
        name: torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()
        for name, shape in SHAPES.items()
    }
    query, key, value, target, *_ = inputs.values()
    outputs = [
        tomm_gpbp(**inputs, backend=backend),
        tomm_distance(query, key, value, target=target, backend=backend),
    ]
    loss = outputs[0].square().sum() + outputs[1].sum()
    gradients = torch.autograd.grad(loss, list(inputs.values()))
    with torch.no_grad():
        outputs.append(tomm_gpbp(**inputs, backend=backend))
    return [[t.detach().cpu().double() for t in tensors] for tensors in (outputs, gradients)]


def _check(backend: Backend, device: torch.device, expected: list[list[Tensor]]) -> bool:
    if reason := why_not(backend, device, torch.float32):
        print(f"{backend:<10} unavailable: {reason}")
        return True
    try:
        actual = _results(backend, device, torch.float32)
    except Exception as error:  # the rest of the output is then what a report needs
        print(f"{backend:<10} FAILED: {error!r}")
        return False
    output, gradients = (
        torch.stack([(a - e).norm() / e.norm() for a, e in zip(*pair, strict=True)]).max()
        for pair in zip(actual, expected, strict=True)
    )
    passed = bool(output <= OUTPUT_BOUND and gradients <= GRADIENT_BOUND)
    print(
        f"{backend:<10} {'ok' if passed else 'WRONG'} on {_hardware(backend, device)}: "
        f"error {output:.1e} in the outputs, {gradients:.1e} in the gradients"
    )
    return passed


def _check_cuda(device: torch.device) -> bool:
    if reason := why_not("cuda", device, torch.float16):
        print(f"{'cuda':<10} unavailable: {reason}")
        return True
    generator = torch.Generator().manual_seed(0)
    inputs = {n: torch.randn(shape, generator=generator).half() for n, shape in CUDA_SHAPES.items()}

    def result(backend: Backend, device: torch.device, dtype: torch.dtype) -> Tensor:
        placed: dict[str, Any] = {name: t.to(device, dtype) for name, t in inputs.items()}
        return tomm_gpbp(**placed, conv_pool=True, backend=backend).cpu().double()

    expected = result("reference", torch.device("cpu"), torch.float64)
    try:
        error = (result("cuda", device, torch.float16) - expected).norm() / expected.norm()
    except Exception as failure:
        print(f"{'cuda':<10} FAILED: {failure!r}")
        return False
    passed = bool(error <= CUDA_BOUND)
    verdict = "ok" if passed else "WRONG"
    print(f"{'cuda':<10} {verdict} on {_hardware('cuda', device)}: error {error:.1e} in float16")
    return passed


def _hardware(backend: Backend, device: torch.device) -> str:
    if backend == "cpu":
        from toan_kernels.backends import cpu

        return f"the CPU ({cpu.instruction_set()})"
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "the interpreter" if backend == "triton" else f"the {device.type.upper()}"


def _show_choices(device: torch.device) -> None:
    fast = FAST.get(device.type)
    reason = why_not(fast, device, torch.float32) if fast else "no fast back end runs there"
    if reason:
        print(f"\nOn {device}, auto takes torch: {reason}.")
    elif fast == "cpu":
        print(f"\nOn {device}, auto takes cpu, except where PyTorch is known to be faster.")
    else:
        from toan_kernels.backends.first_use import store
        from toan_kernels.backends.triton import launch, tables

        print(f"\nOn {device}, auto checks and times each class of shapes when it first meets it.")
        print(f"The tiles are those of {launch.describe(device).table}.")
        print(f"Choices for {tables.setting(device)}")
        print(f"are in {tables.cache_folder(device)}; delete that folder to try again.")
        for calls, choice in store.read_all(device):
            print(f"\n{choice.backend} for {calls}\n{textwrap.indent(choice.reason, '  ')}")


def _tune(precisions: list[str], kernels: list[str] | None, rounds: int, workers: int) -> int:
    if not torch.cuda.is_available():
        sys.exit("there is nothing to tune: PyTorch sees no GPU")
    device = torch.device("cuda", torch.cuda.current_device())
    if reason := why_not("triton", device, torch.float32):
        sys.exit(f"there is nothing to tune, as the triton back end can't run: {reason}")
    from triton.runtime.cache import FileCacheManager

    from toan_kernels.backends.first_use import store
    from toan_kernels.backends.triton import launch, tables, tune

    start = tables.read_table(launch.describe(device).table)
    if unknown := set(kernels or ()) - {name for configs in start.values() for name in configs}:
        sys.exit(f"--kernel takes entries of the table, such as tomm_fwd; got {sorted(unknown)}")
    entries = [(p, name) for p in precisions for name in start[p] if not kernels or name in kernels]
    print(f"Compiling the neighbours of {len(entries)} entries in {workers} processes.", flush=True)
    cache = FileCacheManager(tables.cache_folder(device).name)
    for table in tune.tune(device, start, entries, rounds, workers):
        path = cache.put(tables.table_text(table), tables.TUNED)
        store.forget(device)  # those choices were made with other tiles
        print(f"The table is in {path}.", flush=True)
    return 0


def _check_all() -> int:
    cpu = torch.device("cpu")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        gpus.append(torch.device("mps"))
    first = [*gpus, cpu][0]
    torch.backends.cudnn.allow_tf32 = False  # the bounds are those of full float32
    devices: dict[Backend, torch.device] = {"reference": cpu, "torch": first, "cpu": cpu}
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    expected = _results("reference", cpu, torch.float64)
    passed = [_check(*pair, expected) for pair in [*devices.items(), ("triton", first)]]
    passed.append(_check_cuda(first))
    for device in [cpu, *gpus]:
        _show_choices(device)
    return int(not all(passed))


def main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(prog="python -m toan_kernels", description=__doc__)
    tune = parser.add_subparsers(dest="command").add_parser("tune", help="search for faster tiles")
    precisions = ["half", "float32"]
    tune.add_argument("--precision", nargs="+", choices=precisions, default=precisions)
    tune.add_argument("--kernel", nargs="+", help="these entries of the table only")
    tune.add_argument("--rounds", type=int, default=2, help="steps from the present table (2)")
    workers = min(8, os.cpu_count() or 1)
    tune.add_argument("--workers", type=int, default=workers, help="processes that compile")
    args = parser.parse_args(arguments)
    if args.command == "tune":
        return _tune(args.precision, args.kernel, args.rounds, args.workers)
    return _check_all()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
