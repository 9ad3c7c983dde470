"""Race chosen cells of the sweep, and print a line for each as it ends. It is meant for tuning.

python -m benchmarks.sweep --op tomm --map 5x5x640 7x7x512 --type float32 --pass forward
"""

import argparse
from pathlib import Path

from benchmarks.speed import tables
from benchmarks.speed.ops import ATTENTION_OPS, SWEEP, sweep
from benchmarks.speed.suite import Suite
from benchmarks.speed.timing import Setup, type_name, use_huge_pages
from toan_kernels.backends.select import BACKENDS

MAPS = {shape.map.replace("×", "x"): shape for shape in SWEEP}
TYPES = ("float32", "bfloat16")
PASSES = ("forward", "backward")


def main() -> None:
    parser = argparse.ArgumentParser(description="Race cells of the sweep; by default, all.")
    add = parser.add_argument
    add("--op", nargs="+", choices=ATTENTION_OPS, default=ATTENTION_OPS)
    add("--map", nargs="+", choices=MAPS, default=MAPS)
    add("--type", nargs="+", choices=TYPES, default=TYPES)
    add("--pass", nargs="+", choices=PASSES, default=PASSES, dest="passes")
    add("--backend", choices=BACKENDS, default="auto")
    add("--no-search", action="store_true", help="race the torch back end only: the quickest")
    add("--compile", action="store_true", help="let best PyTorch try torch.compile")
    add("--memory", action="store_true", help="also measure peak memory with backward")
    add("--tiny", action="store_true", help="rehearse at tiny sizes")
    add("--record", type=Path, metavar="FILE", help="write results as JSON")
    args = parser.parse_args()
    use_huge_pages()

    options = dict(backend=args.backend, compile=args.compile, tiny=args.tiny)
    setup = Setup.best_device(**options, quick=not args.memory)
    suite = Suite(setup, args.record)
    cells = [
        cell
        for cell in sweep(setup)
        if cell.op in args.op
        and cell.shape in map(MAPS.get, args.map)
        and type_name(cell.dtype or setup.dtype) in args.type
        and PASSES[cell.backward] in args.passes
    ]
    if not cells:
        parser.error("this device has no bfloat16 products, so the sweep has no such cells")
    for cell in cells:
        print(tables.line(cell, suite.race(cell, [] if args.no_search else None)), flush=True)
    print(f"\n{tables.markdown(suite.results)}")


if __name__ == "__main__":
    main()
