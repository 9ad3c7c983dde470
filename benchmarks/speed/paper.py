"""Tables IX and X of TOAN (arXiv 2005.13820), which name neither hardware nor episode size.

We time 1-shot episodes with the paper's 15 queries a class.
"""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.speed.cells import Data, number, table, versus_best
from benchmarks.speed.episodes import Inference


class Row(NamedTuple):
    name: str
    work: Inference
    parameters: int
    milliseconds: float  # a query


TIE = 1.05  # times closer than this are not said to be in any order
TEN_WAYS = dict(ways=10, queries=150)

# Each table starts with ProtoNet, to which the other rows are compared.
TABLE_IX = [
    Row("ProtoNet", Inference("protonet"), 113_088, 0.69),
    Row("MatchingNet", Inference("matchingnet"), 113_088, 0.68),
    Row("RelationNet", Inference("relationnet"), 228_686, 1.14),
    Row("DN4", Inference("dn4"), 112_832, 15.20),
    Row("PABN", Inference("pabn"), 375_361, 8.65),
    Row("LRPABN", Inference("lrpabn"), 344_251, 2.53),
    Row("TOAN-64", Inference("toan", 64), 198_417, 0.66),
    Row("TOAN-128", Inference("toan", 128), 237_585, 0.87),
    Row("TOAN-256", Inference("toan", 256), 315_921, 1.04),
    Row("TOAN-512", Inference("toan", 512), 472_593, 1.23),
    Row("TOAN-1024", Inference("toan", 1024), 785_937, 2.34),
]
TABLE_X = [
    Row("ProtoNet", Inference("protonet", **TEN_WAYS), 113_088, 0.74),
    Row("MatchingNet", Inference("matchingnet", **TEN_WAYS), 113_088, 0.76),
    Row("RelationNet", Inference("relationnet", **TEN_WAYS), 228_686, 1.52),
    Row("TOAN-64", Inference("toan", 64, **TEN_WAYS), 198_417, 1.05),
]
TABLES = {"Table IX: 5-way": TABLE_IX, "Table X: 10-way": TABLE_X}


def order_differences(paper: dict[str, float], ours: dict[str, float]) -> list[str]:
    """A sentence for each model that the paper has ahead of others that here are ahead of it."""
    sentences = []
    for name in sorted(paper, key=paper.__getitem__):
        passed = [o for o in paper if paper[name] < paper[o] and ours[name] > TIE * ours[o]]
        if passed:
            sentences.append(
                f"{name} is slower here than {', '.join(passed)}; in the paper, faster."
            )
    return sentences


def published_table(title: str, published: list[Row], results: Data, brief: bool) -> Iterator[str]:
    races = {row.name: race for row in published if (race := results["races"].get(str(row.work)))}
    if not races:
        return
    published = [row for row in published if row.name in races]
    times = {"paper": {row.name: row.milliseconds for row in published}} | {
        who: {name: 1e3 * race[who] / race["queries"] for name, race in races.items()}
        for who in ("plain", "best", "fused")
    }
    rows = []
    for row in published:
        count = races[row.name]["parameters"]
        cells = {"Model": row.name, "Parameters": f"{count:,}"}
        if count != row.parameters:
            cells["Parameters"] += f" (paper: {row.parameters:,})"
        for who, ms in times.items():
            cells[who.title()] = f"{ms[row.name]:.2f}" if who == "paper" else number(ms[row.name])
            if "ProtoNet" in ms:
                cells[who.title()] += f" ({ms[row.name] / ms['ProtoNet']:.2f})"
        rows.append(cells | {"vs best": versus_best(races[row.name])})
    yield f"### {title}, 1-shot"
    yield "Milliseconds a query, and in brackets the ratio to ProtoNet."
    yield table(rows)
    orders = {who: sorted(times[who], key=times[who].__getitem__) for who in ("paper", "fused")}
    lines = [
        f"The paper's order, fastest first: {', '.join(orders['paper'])}.",
        f"Ours, fused: {', '.join(orders['fused'])}.",
    ]
    if not brief:
        agreement = f"The two agree, but for times within {TIE - 1:.0%} of each other."
        lines += order_differences(times["paper"], times["fused"]) or [agreement]
    yield "\n".join(f"- {line}" for line in lines)
