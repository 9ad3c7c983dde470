"""A table's measured cells as text, beside the published figures and with what differs."""

from collections.abc import Mapping, Sequence
from typing import Any

from toan.evaluation.protocol import Protocol
from toan.reproduce.experiment import PAPER
from toan.reproduce.results import Results
from toan.reproduce.tables import SHOTS, Row, Table
from toan.training.settings import Settings


def report(table: Table, rows: Sequence[Row], shots: Sequence[int], results: Results) -> str:
    setting = results.setting
    available = list(table.rows[-1].published)
    dataset = setting["dataset"] if setting["dataset"] in available else available[0]

    header = ["", *(f"{k}-shot {who}" for k in shots for who in ("ours", "paper"))]
    if any(row.parameters for row in rows):
        header += ["size ours", "size paper"]
    cells = [header, *(_line(row, shots, dataset, results) for row in rows)]
    widths = [max(map(len, texts)) for texts in zip(*cells, strict=True)]
    lines = ["   ".join(map(str.ljust, line, widths)).rstrip() for line in cells]

    queries = dict(zip(SHOTS, setting["queries"], strict=False))
    notes = [
        f"{table.ways}-way accuracy in %, with 95% intervals. The paper's is on {dataset}.",
        f"Ours is on {setting['data']}, {'cropped' if setting['cropped'] else 'uncropped'}, with "
        f"{setting['statistics']} statistics; "
        f"{', '.join(f'{queries.get(k)} queries at {k}-shot' for k in shots)}; "
        f"split: {setting['split']}.",
    ]
    if dataset != setting["dataset"]:
        notes.append("NOT COMPARABLE: this table has no figures for this data set.")
    notes += _differences(setting)
    if any(queries.get(k) != table.queries[SHOTS.index(k)] for k in shots):
        one, five = table.queries
        notes.append(f"The paper has {one} queries at 1-shot and {five} at 5-shot.")
    return "\n".join([table.title, "", *lines, "", *notes, *table.notes])


def _line(row: Row, shots: Sequence[int], dataset: str, results: Results) -> list[str]:
    line, size = [row.name], "-"
    for k in shots:
        cell, figures = results.cell(row.name, k), row.published.get(dataset)
        line.append(f"{cell['accuracy']:.2f}±{cell['ci95']:.2f}" if cell else "-")
        line.append(figures[SHOTS.index(k)] if figures else "not given")
        if cell:
            size = f"{cell['parameters']:,}"
    return [*line, size, f"{row.parameters:,}"] if row.parameters else line


def _differences(setting: Mapping[str, Any]) -> list[str]:
    """How the training and the length of the test differ from the papers' protocol."""
    episodes, tested, notes = setting["episodes"], setting["test_episodes"], []
    if setting["recipe"] != PAPER:
        length = "its own length" if episodes is None else f"{episodes:,} episodes"
        if setting["pretrain"]:
            length += f", of which {setting['pretrain']:,} pre-train the encoder"
        notes.append(
            f"ANOTHER RECIPE: ours is --recipe {setting['recipe']} for {length}, tested on "
            f"{tested:,}. The paper trains {Settings.episodes:,} episodes without augmentation, "
            f"and tests on {Protocol.episodes:,}."
        )
    elif (episodes, tested) != (Settings.episodes, Protocol.episodes):
        short = episodes < Settings.episodes or tested < Protocol.episodes
        notes.append(
            f"{'SHORTENED' if short else 'LENGTHENED'}: {episodes:,} training and {tested:,} test "
            f"episodes, where the protocol has {Settings.episodes:,} and {Protocol.episodes:,}."
        )
    if setting["train_shots"]:
        notes.append(
            f"Ours are trained with {setting['train_shots']}-shot episodes for both columns; "
            "the paper trains a model for each."
        )
    return notes
