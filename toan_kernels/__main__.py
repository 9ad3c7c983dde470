"""`python -m toan_kernels`: lists the back ends, and checks each against the reference."""

import sys
from typing import Any

import torch
from torch import Tensor

from toan_kernels import tomm_gpbp
from toan_kernels.backends import Backend, why_not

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


def _results(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """One call's output and gradients, which takes the forward and backward of every op."""
    generator = torch.Generator().manual_seed(0)
    inputs: dict[str, Any] = {
        name: torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()
        for name, shape in SHAPES.items()
    }
    out = tomm_gpbp(**inputs, backend=backend)
    grads = torch.autograd.grad(out.square().sum(), list(inputs.values()))
    return [tensor.detach().cpu().double() for tensor in (out, *grads)]


def main() -> int:
    cpu = torch.device("cpu")
    gpu = torch.device("cuda") if torch.cuda.is_available() else cpu
    devices: dict[Backend, torch.device] = {"reference": cpu, "cpu": cpu, "triton": gpu}
    expected = _results("reference", cpu, torch.float64)
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    failed = False
    for backend, device in devices.items():
        if backend != "reference" and (reason := why_not(backend, device, torch.float32)):
            print(f"{backend:<10} unavailable: {reason}")
            continue
        actual = _results(backend, device, torch.float32)
        errors = torch.stack(
            [(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
        )
        output, gradients = errors[0], errors[1:].max()
        passed = bool(output <= OUTPUT_BOUND and gradients <= GRADIENT_BOUND)
        failed |= not passed
        print(
            f"{backend:<10} {'ok' if passed else 'WRONG'} on {_hardware(backend, device)}: "
            f"error {output:.1e} in the output, {gradients:.1e} in the gradients"
        )
    return int(failed)


def _hardware(backend: Backend, device: torch.device) -> str:
    if backend == "cpu":
        from toan_kernels.cpu.runtime import instruction_set

        return f"the CPU ({instruction_set()})"
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "the interpreter" if backend == "triton" else "the CPU"


if __name__ == "__main__":
    sys.exit(main())
