"""Check and time the ops on this GPU, and write one results file.

    python -m benchmarks.gpu.report [--out gpu-report.json] [--minutes 7.5] [--all-checks]

The file is rewritten as results come. A failure is recorded and the rest goes on; whatever the time
didn't reach is listed as not run. It needs no network and no C++ extension. Where Triton
can't run, as on a T4, it checks and races the torch back end.
"""

import argparse
import importlib
import importlib.util
import json
import os
import platform
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch

from toan_kernels.backends.select import why_not

from . import checks, jobs, steps

PARTS = ("checks", "training", "races")
CHECKS_SHARE = 0.5  # of the time, when races follow
MAX_SHARDS = 16
BYTES_FOR_A_SHARD = 2 << 30  # a CUDA context, and the reference in float64


def machine(rehearse: str | None) -> dict[str, Any]:
    """`rehearse` is the back end of a rehearsal on the CPU."""
    facts: dict[str, Any] = {
        "date": time.strftime("%Y-%m-%d"),
        "rehearsal": bool(rehearse),
        "backend": rehearse,
        "system": f"{platform.system()} {platform.machine()}",
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if importlib.util.find_spec("triton"):
        facts["triton"] = importlib.import_module("triton").__version__
    if not rehearse:
        gpu = torch.cuda.get_device_properties(0)
        facts |= {"gpu": gpu.name, "architecture": f"sm_{gpu.major}{gpu.minor}"}
        facts |= {"sms": gpu.multi_processor_count, "memory_bytes": gpu.total_memory}
        facts |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        reason = why_not("triton", torch.device("cuda", 0), torch.float32)
        facts |= {"backend": "torch" if reason else "triton", "why_not_triton": reason}
    return facts


class Report:
    def __init__(self, path: Path, rehearse: str | None) -> None:
        self.path, self.rehearse = path, rehearse
        self.data: dict[str, Any] = {"machine": machine(rehearse), "failures": {}, "not_run": []}
        self.save()

    def save(self) -> None:
        draft = self.path.with_name(self.path.name + ".part")
        draft.write_text(json.dumps(self.data, indent=1) + "\n")
        draft.replace(self.path)

    def fail(self, name: str, why: str) -> None:
        print(f"\nFAILED {name}: {why.strip().splitlines()[-1]}", file=sys.stderr)
        self.data["failures"].setdefault(name, why)

    def check_and_train(self, parts: list[str], scope: str, deadline: float) -> None:
        """Neither is timed, so they share the GPU, and all cores compile at once."""
        facts = self.data["machine"]
        room = 1 if self.rehearse else facts["memory_bytes"] // BYTES_FOR_A_SHARD - 3  # 3 to train
        shards = max(1, min(MAX_SHARDS, facts["cores"] - 1, room)) if "checks" in parts else 0
        backend, shares = facts["backend"], [slice(i, None, shards) for i in range(shards)]
        work = [partial(checks.run, backend, scope, share) for share in shares]
        if "training" in parts:
            work.append(partial(steps.training, backend, bool(self.rehearse)))
        outcomes = self.data["checks"] = {}
        trained = self.data["training"] = {}
        for errors, (kind, value) in enumerate(jobs.run(work, deadline)):
            if kind == "collected":
                outcomes |= dict.fromkeys(value, "not run")
            elif kind == "test":
                name, outcomes[value[0]], why = value
                if outcomes[name] == "failed":
                    self.fail(name, why)
            elif kind == "training":
                trained |= value
            elif kind == "error":
                self.fail(f"a process of the checks or the training ({errors})", value)
            self.save()
        if shards and (not outcomes or "not run" in outcomes.values()):
            self.data["not_run"].append("some kernel checks")
        if "training" in parts and len(trained) < 2:
            self.data["not_run"].append("the training run")
        self.save()

    def race(self, title: str, deadline: float) -> None:
        """A CUDA fault spoils its process, so after a failure a new one takes the rows left."""
        rows: dict[str, Any] = {}
        started: list[str] = []
        planned, failed = ["all"], []
        while time.monotonic() < deadline:
            before = len(started)
            job = partial(steps.races, title, list(started), self.rehearse)
            for kind, value in jobs.run([job], deadline):
                if kind == "planned":
                    planned = value
                elif kind == "started":
                    print(f"{title}: {value}", file=sys.stderr)
                    started.append(value)
                elif kind == "raced":
                    rows |= value["races"]
                    self.data[title] = value | {"races": rows}
                elif kind == "error":
                    failed.append(started[-1] if len(started) > before else "set-up")
                    self.fail(f"{title}: {failed[-1]}", value)
                self.save()
            if len(started) in (before, len(planned)):
                break
        self.data["not_run"] += [
            f"{title}: {row}" for row in planned if row not in (*rows, *failed)
        ]
        self.save()

    def summary(self) -> str:
        counts = Counter(self.data.get("checks", {}).values())
        lines = [
            "Kernel checks: " + (", ".join(f"{n} {what}" for what, n in counts.items()) or "none")
        ]
        for backend, run in self.data.get("training", {}).items():
            losses = f"loss {run['losses'][0]:.4f} to {run['losses'][-1]:.4f}"
            lines.append(f"Training on {backend}: {losses}, accuracy {run['accuracy']:.1f}%")
        for title in [title for title in steps.RACES if title in self.data]:
            tables = importlib.import_module("benchmarks.speed.tables")
            lines += [
                "",
                f"# {title[0].upper()}{title[1:]}",
                "",
                tables.markdown(self.data[title]),
                "",
            ]
        lines += [f"Failed: {name}" for name in self.data["failures"]]
        missed = Counter(name.partition(": ")[0] for name in self.data["not_run"])
        lines += [
            f"Not run: {part}" + (f", {n} rows" if n > 1 else "") for part, n in missed.items()
        ]
        if reason := self.data["machine"].get("why_not_triton"):
            lines.append(f"This is the torch back end. Triton's can't run here: {reason}.")
        if self.rehearse:
            lines.append("This was a rehearsal on the CPU: its times mean nothing.")
        return "\n".join([*lines, f"Results are in {self.path}."])


def main() -> None:
    parser = argparse.ArgumentParser(description="Check and time the ops on this GPU.")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--minutes", type=float, default=7.5, help="the time budget (7.5)")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--all-checks", action="store_true", help="every kernel test: give it 16 cores or an hour"
    )
    parser.add_argument(
        "--rehearse",
        nargs="?",
        const="triton",
        choices=("triton", "torch"),
        help="a sample of each part on the CPU, in Triton's interpreter or on the torch back end",
    )
    args = parser.parse_args()
    if args.rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --rehearse runs the same steps in Triton's interpreter")
    else:
        os.environ.pop("TRITON_INTERPRET", None)
    if not os.access(args.out.parent, os.W_OK) or args.out.is_dir():
        parser.error(f"--out must name a file in a folder that can be written, got {args.out}")

    start, budget = time.monotonic(), 60 * args.minutes
    report = Report(args.out, args.rehearse)
    racing = "races" in args.only
    scope = "rehearsal" if args.rehearse else "all" if args.all_checks else "essential"
    report.check_and_train(args.only, scope, start + budget * (CHECKS_SHARE if racing else 1))
    if racing:
        for title in steps.RACES:
            report.race(title, start + budget)
    print(report.summary())
    sys.exit(1 if report.data["failures"] else 0)


if __name__ == "__main__":
    main()
