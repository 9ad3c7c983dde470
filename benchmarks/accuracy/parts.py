"""What TOMM and GPBP each buy: heads trained over several seeds on one run's frozen encoder.

It can be stopped, and goes on from the runs and results that OUT already has.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch

import toan
from toan import runs
from toan.data.splits import PARTS
from toan.training.recipes.short import SCRATCH_LR

# RelationNet has GPBP's comparator and no product, so it shows which of the two helps.
HEADS = {
    "Cosine prototypes, pooled": "cosine",
    "Cosine of whole maps": "matchingnet",
    "Cosine + TOMM": "matchingnet+tomm",
    "Comparator": "relationnet",
    "Comparator + GPBP": "relationnet+gpbp",
    "Comparator + TOMM": "relationnet+tomm",
    "Comparator + TOMM + GPBP (TOAN)": "toan",
}
SHOTS, QUERIES = (1, 5), 3


def measure(name: str, seed: int, args: argparse.Namespace) -> list[float] | None:
    """The test accuracy for each of SHOTS. A head with nothing to learn needs only one seed."""
    parent, split = toan.load(args.run), runs.read_config(args.run)["split"]
    split = {part: split[part] for part in PARTS}
    options = {"backbone": parent.encoder, "image_size": parent.image_size, "freeze_backbone": True}
    torch.manual_seed(seed)
    if name in ("toan", "relationnet+gpbp"):
        options["bilinear_dim"] = 128
    model = toan.create_model(name, **options)
    if any(p.requires_grad for p in model.parameters()):
        settings = {"recipe": "fast", "episodes": args.episodes, "seed": seed, "val_episodes": 0}
        out = args.out / f"{name}-{seed}"
        toan.train(model, args.data, out=out, split=split, resume=True, lr=SCRATCH_LR, **settings)
    elif seed:
        return None
    test = {"split": split, "queries": QUERIES, "episodes": args.test_episodes}
    return [toan.evaluate(model, args.data, shots=shots, **test).accuracy for shots in SHOTS]


def cell(values: tuple[float, ...]) -> str:
    spread = f" ({min(values):.1f}–{max(values):.1f})" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "data", "out"):
        parser.add_argument(name, metavar=name.upper(), type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=1000, help="of training")
    parser.add_argument("--test-episodes", type=int, default=500)
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    file = args.out / "parts.json"
    results = json.loads(file.read_text()) if file.exists() else {n: [] for n in HEADS.values()}
    for seed in range(args.seeds):
        for name, found in results.items():
            if len(found) == seed and (accuracies := measure(name, seed, args)):
                found.append(accuracies)
                file.write_text(json.dumps(results))
    print("| Head | 1-shot | 5-shot |\n|---|---|---|")
    for label, name in HEADS.items():
        print(f"| {label} | {' | '.join(map(cell, zip(*results[name], strict=True)))} |")


if __name__ == "__main__":
    main()
