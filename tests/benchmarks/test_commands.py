"""`python -m benchmarks.speed` and `pytest benchmarks/`, at tiny sizes or on recorded results."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.speed import __main__ as commands
from benchmarks.speed import page, winners
from benchmarks.speed.baselines.variant import TORCH_BACKEND, Variant
from benchmarks.speed.nearest import NEAREST
from benchmarks.speed.rows import select, works
from benchmarks.speed.suite import machine
from benchmarks.speed.timing import Setup

ROOT = Path(__file__).resolve().parents[2]
RECORDED = ROOT / "benchmarks" / "results" / "epyc-zen4.json"
TINY = "--tiny", "--no-compile"
SHORT = select(Setup(), ["short"])


def run(*arguments):
    commands.main([str(argument) for argument in arguments])


def read(path):
    return json.loads(path.read_bytes())


def test_rows_race_alone_and_are_merged(tmp_path, capsys):
    first, second, both = (tmp_path / f"{name}.json" for name in ("first", "second", "both"))
    names = "nearest, memory bank, forward", "tomm, 1-shot, forward"
    run("race", *names, *TINY, "--record", first)
    run("race", names[0], *TINY, "--from", first, "--record", second)
    run("merge", both, first, second)
    races = read(both)["races"]
    assert {name: race["searched"] for name, race in races.items()} == dict(
        zip(names, (False, True), strict=True)
    )
    assert len(races[names[0]]["trials"]) == 3, "two finalists, and the torch back end"
    capsys.readouterr()
    run("tables", both)
    assert "In 1 of 2 rows, best PyTorch was sought among" in capsys.readouterr().out

    with pytest.raises(SystemExit):
        run("merge", both, first, RECORDED)
    assert read(both)["races"] == races


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["race", "no such row"], "no group or row matches 'no such row'"),
        (["race", "ops", "--resume"], "--resume needs --record"),
        (["tables", winners.FILE], "is not a results file"),
        (["publish"], "needs --full FILE, --short FILE or both"),
        (["tables", "absent.json"], "absent.json"),
    ],
)
def test_bad_input_names_its_cause(capsys, arguments, cause):
    with pytest.raises(SystemExit):
        run(*arguments)
    assert cause in capsys.readouterr().err


def test_the_mission_command_prints_rows_first_and_the_chart_last(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # a worker runs no benchmark
    command = [sys.executable, "-m", "pytest", ROOT / "benchmarks", "--benchmark-only", *TINY]
    command += ["-k", "protonet or matchingnet or memory or in_turn", "-p", "no:cacheprovider"]
    printed = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    marks = "\nTable IX, ProtoNet", "\nnearest, memory bank", "\n### Table IX", "in turn", "█"
    places = [printed.index(mark) for mark in marks]
    assert places == sorted(places)
    picture = Path(printed.splitlines()[-2].removeprefix("As a picture: "))
    assert picture.is_relative_to(tmp_path) and Image.open(picture).format == "PNG"


def test_publishing_rewrites_only_the_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "PAGE", Path(shutil.copy(commands.PAGE, tmp_path)))
    monkeypatch.setattr(commands, "CHART", tmp_path / "chart.png")
    published = commands.PAGE.read_text(encoding="utf-8")
    commands.PAGE.write_text(page.filled(published, "results", "stale"), encoding="utf-8")
    run("publish", "--full", RECORDED)
    assert commands.PAGE.read_text(encoding="utf-8") == published, "the page is not its record's"
    assert not commands.CHART.exists()

    run("publish", "--short", RECORDED.with_name("h100-0.2.0.json"))
    after = commands.PAGE.read_text(encoding="utf-8")
    assert "\n| TOAN-1024 | 5,062 | 999 | 846 | 1.18×" in after
    assert page.filled(after, "table ix", "") == page.filled(published, "table ix", "")
    assert Image.open(commands.CHART).format == "PNG"


def raced(variant, best, searched=True, **trials):
    samples = {variant: [best] * 3, "fused": [1.0] * 3}
    return dict(variant=variant, samples=samples, searched=searched, trials=trials)


def test_a_comparison_shows_a_short_run_that_flatters():
    short = {"races": {"a": raced("chunk 1", 4.0), "b": raced("eager", 2.0)}}
    full = {"races": {"a": raced("chunk 5", 1.0), "b": raced("eager", 2.0)}}
    text = page.comparison(short, full)
    assert "| a | 4.00× | 1.00× | 4.00 | no |" in text
    assert "is 2.00 of that with the wide search" in text
    with pytest.raises(ValueError, match="didn't have the wide search"):
        page.comparison(short, {"races": {"a": raced("eager", 1.0, searched=False)}})


@pytest.mark.parametrize(
    "compiled, kept", [(0.9, ["compiled", "eager"]), (0.99, ["eager", "dense"])]
)
def test_a_compiled_winner_is_kept_if_it_gained(compiled, kept):
    row = raced("compiled", 1.0, compiled=compiled, eager=1.0, dense=1.1)
    assert [str(variant) for variant in winners.finalists(row)] == kept


def test_an_unknown_cpu_tries_the_winner_of_each_known_one(tmp_path, monkeypatch):
    setup, work = Setup(), NEAREST[0]
    known = {"CPU a": ["rows 1", "rows 2"], "CPU b": ["rows 3"], "GPU c": ["rows 4"]}
    monkeypatch.setattr(winners, "FILE", tmp_path / "winners.json")

    def tried():
        winners.FILE.write_text(json.dumps({name: {str(work): v} for name, v in known.items()}))
        return [variant.rows for variant in winners.recorded(setup, work)]

    assert tried() == [1, 3]
    known[winners.label(machine(setup))] = ["rows 5", "rows 6"]
    assert tried() == [5, 6]
    assert winners.recorded(setup, NEAREST[1]) is None


def test_the_recorded_winners_cover_the_short_run():
    assert [work for work in SHORT if not winners.recorded(Setup(), work)] == []
    names = {text for rows in read(winners.FILE).values() for row in rows.values() for text in row}
    assert {str(Variant.parse(text)) for text in names} == names
    assert Variant.parse(str(TORCH_BACKEND)) == TORCH_BACKEND


def test_a_full_run_starts_with_table_ix():
    assert works(Setup())[: len(SHORT)] == SHORT
    assert str(SHORT[0]).startswith("Inference, protonet, 5-way")
