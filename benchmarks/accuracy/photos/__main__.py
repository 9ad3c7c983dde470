"""Measure `toan predict` on groceries, birds and cars, and add the figures to a results file."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.accuracy.photos import draws
from benchmarks.accuracy.photos.features import EXAMPLES, QUERIES, SUBJECTS, Store, opened
from toan.prediction import encoding
from toan.prediction.encoded import Encoded, directions
from toan.prediction.loading import DEFAULT
from toan.prediction.scorer import Method, Scorer
from toan.prediction.trained import trained_method
from toan.runs import PACKAGED

RESULTS = Path(__file__).parents[2] / "results" / "photos.json"
RESNET, DINOV2_BASE = "timm:resnet18.a1_in1k", "timm:vit_base_patch14_reg4_dinov2.lvd142m"
WAYS, DRAWS, FEW_DRAWS = 20, 20, 10
WITH_COPIES = 2  # the first photos of each class, of which changed copies are encoded too
LABELLED = 5  # queries of each class on which a classifier is calibrated

Task = tuple[Scorer, Encoded, Tensor]


def tasks(
    encoded: Encoded,
    subject: str,
    count: int,
    ways: int = WAYS,
    shots: tuple[int, int] = (1, 5),
    model: str | None = None,
) -> Iterator[Task]:
    """`model` names a trained model. Without one, the features are a pretrained backbone's."""
    # The groceries' examples and queries must stay in their own photo sets.
    shuffled = EXAMPLES if subject == "groceries" else EXAMPLES + QUERIES
    photos = draws.flattened(encoded)
    for seed in range(count):
        drawn = draws.draw(encoded.features.shape[:2], seed, ways, shots, shuffled)
        method = trained_method(opened(model), ways, len(drawn.labels)) if model else Method()
        scorer = Scorer(method, photos.rows(drawn.support), drawn.labels)
        yield scorer, photos.rows(drawn.query), drawn.truth


def votes(store: Store) -> dict[str, Any]:
    """All classes at once: the pooled score alone, and the blend that the examples choose."""
    result: dict[str, Any] = {}
    for subject in SUBJECTS:
        encoded = store.encoded(subject)
        for shots in (1, 2, 3):
            pooled, blended, weights = [], [], []
            for scorer, query, truth in tasks(
                encoded, subject, DRAWS, len(encoded[0]), (shots, shots)
            ):
                pooled.append(draws.percent(scorer.pooled(query.features).argmax(1) == truth))
                blended.append(draws.percent(scorer(query).logits.argmax(1) == truth))
                weights.append(scorer.vote_weight)
            gains = [after - before for before, after in zip(pooled, blended, strict=True)]
            result[f"{subject}, {shots}"] = {
                "draws": DRAWS,
                **draws.mean_and_interval("pooled", pooled),
                **draws.mean_and_interval("blended", blended),
                **draws.mean_and_interval("gain", gains),
                "errors_removed": 100 * sum(gains) / (100 * DRAWS - sum(pooled)),
                "draws_that_vote": draws.percent(torch.tensor(weights) > 0),
            }
    return result


def trust(store: Store) -> dict[str, Any]:
    """Calibration and strangers."""
    result = {}
    for subject in SUBJECTS:
        encoded = store.encoded(subject)
        result[f"{subject}, 1 to 5"] = draws.trust(tasks(encoded, subject, DRAWS))
        result[f"{subject}, 2"] = draws.trust(tasks(encoded, subject, DRAWS, shots=(2, 2)))
    return result


def one_shot(store: Store) -> dict[str, Any]:
    """Calibration by altered copies."""
    result = {}
    for subject in SUBJECTS:
        features = store.encoded(subject).features
        copies = store.encoded(subject, count=WITH_COPIES, change=encoding.altered).features
        distances = torch.zeros(features.shape[:2])
        distances[:, :WITH_COPIES] = 1 - F.cosine_similarity(
            features[:, :WITH_COPIES].flatten(2), copies.flatten(2), dim=2
        )
        result[subject] = draws.trust(_one_shot_tasks(features, distances.flatten()))
    return result


def _one_shot_tasks(features: Tensor, distances: Tensor) -> Iterator[Task]:
    photos = Encoded(features.flatten(0, 1))
    for seed in range(3 * DRAWS):
        drawn = draws.draw(features.shape[:2], seed, WAYS, (1, 1), WITH_COPIES)
        scorer = Scorer(Method(), photos.rows(drawn.support), drawn.labels)
        scorer.spread = distances[drawn.support[: encoding.ALTERED_COPIES]].mean().item()
        yield scorer, photos.rows(drawn.query), drawn.truth


def on_white(images: Tensor) -> Tensor:
    """What a catalogue might show: the middle of each photo, smaller, on white."""
    middle = F.interpolate(images[..., 32:-32, 48:-48], (150, 100), mode="bilinear", antialias=True)
    return F.pad(middle, (62, 62, 37, 37), value=1.0)


def calibrated(store: Store) -> dict[str, Any]:
    """Groceries, before and after calibrating on 5 queries of each class. The other 3 test it."""
    encoded = store.encoded("groceries")
    photos, size = draws.flattened(encoded), encoded.features.shape[:2]
    pictures = draws.flattened(store.encoded("groceries", count=1, change=on_white))
    result = {}
    for name in ("1 to 5", "1 on white"):
        before, after = [], []
        for seed in range(DRAWS):
            if name == "1 to 5":
                drawn = draws.draw(size, seed, WAYS, (1, 5), EXAMPLES)
                support = photos.rows(drawn.support)
            else:
                drawn = draws.draw(size, seed, WAYS, (1, 1), EXAMPLES)
                support = pictures.rows(drawn.support // size[1])
            plain, fitted = (Scorer(Method(), support, drawn.labels) for _ in range(2))
            plain.has_enough_tests = True  # with one shot, the prior alone then decides
            labelled, rest = draws.divided(drawn.truth, LABELLED, seed)
            query = photos.rows(drawn.query)
            fitted.confidence = fitted.confidence_from(query.rows(labelled), drawn.truth[labelled])
            before.append((plain, query.rows(rest), drawn.truth[rest]))
            after.append((fitted, query.rows(rest), drawn.truth[rest]))
        result |= {f"{name}, before": draws.trust(before), f"{name}, after": draws.trust(after)}
    return result


def rounding(store: Store) -> dict[str, Any]:
    """bfloat16 against float32, on a CPU that has both: all groceries, with three examples each."""
    if not encoding.has_native_bfloat16(torch.device("cpu")):
        raise SystemExit("rounding needs a CPU with native bfloat16")
    encodings = [store.encoded("groceries", half=half) for half in (False, True)]
    answers, accuracies = [], []
    for encoded in encodings:
        drawn = list(tasks(encoded, "groceries", FEW_DRAWS, len(encoded.features), (3, 3)))
        answers.append(torch.cat([scorer(query).logits.argmax(1) for scorer, query, _ in drawn]))
        accuracies.append(draws.percent(answers[-1] == torch.cat([truth for *_, truth in drawn])))
    exact, rounded = (directions(encoded.features.flatten(0, 1)) for encoded in encodings)
    return {
        "least_cosine": (exact * rounded).sum(1).min().item(),
        "labels_changed": draws.percent(answers[0] != answers[1]),
        "float32_accuracy": accuracies[0],
        "bfloat16_accuracy": accuracies[1],
    }


def resnet(store: Store) -> dict[str, Any]:
    return {s: draws.trust(tasks(store.encoded(s, RESNET), s, DRAWS)) for s in SUBJECTS}


def base(store: Store) -> dict[str, Any]:
    """The next larger DINOv2, on birds."""
    return {"birds": draws.trust(tasks(store.encoded("birds", DINOV2_BASE), "birds", DRAWS))}


def trained(store: Store) -> dict[str, Any]:
    """The packaged models, on the first of the same draws of birds."""
    result = {}
    for name in PACKAGED:
        encoded = store.encoded("birds", name)
        result[name] = draws.trust(tasks(encoded, "birds", FEW_DRAWS, model=name))
    return result


PARTS: dict[str, Callable[[Store], dict[str, Any]]] = {
    part.__name__: part
    for part in (votes, trust, one_shot, calibrated, rounding, resnet, base, trained)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Unless named, the model is {DEFAULT}.")
    parser.add_argument("data", type=Path, help="holds groceries224, cub224, cub84 and cars84")
    parser.add_argument("cache", type=Path, help="for features; a stopped run goes on from it")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--choose",
        action="store_true",
        help="use the classes on which constants are chosen, and only print the figures",
    )
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    store = Store(args.data, args.cache, "choose" if args.choose else "test")
    for name in args.parts:
        text = json.dumps(PARTS[name](store))
        figures = json.loads(text, parse_float=lambda number: round(float(number), 4))
        print(name, json.dumps(figures), flush=True)
        if not args.choose:
            results = json.loads(args.out.read_text()) if args.out.exists() else {}
            args.out.write_text(json.dumps(results | {name: figures}, indent=2) + "\n")


if __name__ == "__main__":
    main()
