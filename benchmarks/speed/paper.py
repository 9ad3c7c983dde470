"""Tables IX and X of TOAN (arXiv 2005.13820), which name neither hardware nor episode size.

We time 1-shot episodes with the paper's 15 queries a class.
"""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.speed.cells import Data, eager_race, lead, level_times, number, table, versus_best
from benchmarks.speed.episodes import FLOAT32_INFERENCE, Inference


class Row(NamedTuple):
    name: str
    work: Inference
    parameters: int
    milliseconds: float  # a query


TIE = 1.05  # times closer than this are not said to be in any order
IN_TURN = (
    "The fused models were timed in turn, and a baseline's time is the fused one times the ratio "
    "that its row measured."
)
APART = "Each row was timed on its own, so a drift in the machine's speed may show between rows."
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
TITLE_IX = "Table IX: 5-way"
TABLES = {TITLE_IX: TABLE_IX, "Table X: 10-way": TABLE_X}
FLOAT32_NAME = "TOAN-1024, float32"


def took_turns(title: str, results: Data) -> bool:
    """Whether all of a table's raced rows were also timed in turn."""
    raced = {str(row.work) for row in TABLES[title]} & results["races"].keys()
    return raced <= results.get("in_turn", {}).get(title, {}).keys()


def comparable_races(title: str, results: Data) -> dict[str, Data]:
    """A table's races by model. If the rows took turns, the fused time is that of those turns, and
    each baseline's is that time multiplied by the ratio that the row's own race measured."""
    turns = results.get("in_turn", {}).get(title)
    levels = level_times(turns) if turns and took_turns(title, results) else {}
    races = {}
    for row in TABLES[title]:
        if race := results["races"].get(str(row.work)):
            races[row.name] = dict(race)
            if fused := levels.get(str(row.work)):
                best, plain = fused * lead(race), fused * lead(race, "plain")
                races[row.name] |= {"fused": fused, "best": best, "plain": plain}
    return races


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


def _episodes_on_a_gpu(races: dict[str, Data]) -> str:
    rows = []
    for name, race in races.items():
        cells = {"Model": name, "Plain, eager": number(1e6 * race["plain"])}
        cells |= {f"{who.title()}, graph": number(1e6 * race[who]) for who in ("best", "fused")}
        cells["vs best, graph"] = versus_best(race)
        if eager := eager_race(race):
            cells |= {"Best, eager": number(1e6 * eager.best)}
            cells |= {"Fused, eager": number(1e6 * eager.fused), "vs best, eager": eager.versus}
        rows.append(cells)
    return table(rows)


def published_table(title: str, results: Data) -> Iterator[str]:
    races = comparable_races(title, results)
    float32 = results["races"].get(str(FLOAT32_INFERENCE)) if title == TITLE_IX else None
    if races or float32:
        yield f"### {title}, 1-shot"
    if "gpu" in results["machine"] and (races or float32):
        yield "Microseconds an episode, as a CUDA graph's replay and as an eager call." + (
            " The float32 row has PyTorch's defaults, so its convs run in TF32." if float32 else ""
        )
        yield _episodes_on_a_gpu(races | ({FLOAT32_NAME: float32} if float32 else {}))
    if not races:
        return
    published = [row for row in TABLES[title] if row.name in races]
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
    how = "" if len(races) == 1 else IN_TURN if took_turns(title, results) else APART
    yield f"Milliseconds a query, and in brackets the ratio to ProtoNet. {how}".strip()
    yield table(rows)


def orders_in_words(title: str, results: Data) -> Iterator[str]:
    """How a table's models rank in the paper and here."""
    races = comparable_races(title, results)
    if not races:
        return
    times = {
        "paper": {row.name: row.milliseconds for row in TABLES[title] if row.name in races},
        "fused": {name: race["fused"] for name, race in races.items()},
    }
    orders = {who: sorted(each, key=each.__getitem__) for who, each in times.items()}
    lines = [
        f"The paper's order, fastest first: {', '.join(orders['paper'])}.",
        f"Ours, fused: {', '.join(orders['fused'])}.",
    ]
    agreement = f"The two agree, but for times within {TIE - 1:.0%} of each other."
    lines += order_differences(times["paper"], times["fused"]) or [agreement]
    yield "\n".join(f"- {line}" for line in lines)
