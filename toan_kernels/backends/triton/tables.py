"""Each kernel's tiles, warps and stages, by GPU and precision.

`configs/sm_XX.json` holds one configuration for each precision and kernel, and for some kernels a
second: `_wide` for more channels than the first one's tile covers, or `_narrow` for GPBP's small
groups. TF32 has none: GPBP then runs in float16, and the other ops in full float32.
`python -m toan_kernels tune` leaves a table of the same form in Triton's cache, which is then read
in its place.
"""

import functools
import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
import triton

PACKAGE = Path(__file__).parents[2]
CONFIGS = Path(__file__).with_name("configs")
TUNED = "tuned.table"  # a file's name in `cache_folder`


@dataclass(frozen=True)
class Config:
    """Tile sizes are upper limits: a kernel takes smaller ones for narrow tensors."""

    rows: int  # query positions in a tile
    width: int  # feature channels, or the conv's output channels, in a tile
    warps: int
    stages: int
    keys: int = 0  # support positions in a tile
    relations: int = 0  # channels of Z in a tile
    per_sm: int = 1  # programs to launch for each SM, where programs share out the rows
    registers: int = 0  # a cap for each thread, where it lets one more program onto an SM
    products: str = "ieee"  # tl.dot's input_precision in full float32

    def with_warps(self, warps: int) -> "Config":
        """Programs of another size, in such a number that an SM has as many warps as before."""
        return replace(self, warps=warps, per_sm=max(1, self.per_sm * self.warps // warps))


Table = dict[str, dict[str, Config]]  # by precision, then by kernel


def kernel_of(entry: str) -> str:
    return entry.removesuffix("_wide").removesuffix("_narrow")


def shipped(arch: int) -> Path:
    """sm_86 has the least shared memory of all supported GPUs, so its table runs on any of them."""
    own = CONFIGS / f"sm_{arch}.json"
    return own if own.exists() else CONFIGS / "sm_86.json"


@functools.cache
def read_table(path: Path) -> Table:
    return {
        precision: {kernel: Config(**fields) for kernel, fields in kernels.items()}
        for precision, kernels in json.loads(path.read_bytes()).items()
    }


def table_text(table: Table) -> str:
    """The table as JSON, with a line for each kernel and without the fields at their defaults."""
    defaults = asdict(Config(rows=0, width=0, warps=0, stages=0))
    sections = []
    for precision, configs in table.items():
        lines = []
        for kernel, config in configs.items():
            fields = {name: v for name, v in asdict(config).items() if v != defaults[name]}
            lines.append(f'    "{kernel}": {json.dumps(fields)}')
        sections.append(f'  "{precision}": {{\n' + ",\n".join(lines) + "\n  }")
    return "{\n" + ",\n".join(sections) + "\n}\n"


@functools.cache
def setting(device: torch.device) -> str:
    """The GPU and the software, which all that is measured there depends on."""
    gpu = "the interpreter"
    if device.type == "cuda":
        facts = torch.cuda.get_device_properties(device)
        gpu = f"{facts.name} (sm_{facts.major}{facts.minor}, {facts.multi_processor_count} SMs)"
    sources = sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.json")])
    source = digest(b"".join(path.read_bytes() for path in sources))
    return f"{gpu}, PyTorch {torch.__version__}, Triton {triton.__version__}, source {source}"


def cache_folder(device: torch.device) -> Path:
    """Where the tuned table and `auto`'s choices are kept."""
    return Path(triton.knobs.cache.dir, f"toan-{digest(setting(device).encode())}")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
