"""`toan table`: several runs and seeds on the same episodes."""

import csv
import io
import shutil
import statistics

import pytest

from tests.training.helpers import EPISODE, TINY
from toan import runs
from toan.cli import main
from toan.cli.table import group_runs
from toan.errors import InputError
from toan.evaluation.api import evaluate

TEST = dict(ways=3, queries=2, episodes=10, device="cpu")


@pytest.fixture(scope="module")
def folder(data, trained, tmp_path_factory):
    """Two seeds of one model, and a run with another rate."""
    folder = tmp_path_factory.mktemp("table")
    shutil.copytree(trained, folder / "ours-seed0")
    for name, flags in {"ours-seed1": ["--seed", "1"], "lr=0.1": ["--lr", "0.1"]}.items():
        out = ["--out", str(folder / name), "--split-seed", "0"]
        assert main(["train", str(data), *out, *TINY, *flags]) == 0
    return folder


@pytest.fixture
def table(toan, data, folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda *args: toan("table", data, *args, *EPISODE, "--episodes", 10)


def test_seeds_share_a_row_and_differences_are_paired(table, data):
    words = ["ours-seed0", "lr=0.1", "ours-seed1", "--shots", 1, 2, "--versus", "lr=0.1"]
    rows = list(csv.DictReader(io.StringIO(table(*words, "--format", "csv").ok().out)))
    assert [(row["model"], row["seeds"], row["shots"]) for row in rows] == [
        ("ours", "2", "1"),
        ("ours", "2", "2"),
        ("lr=0.1", "1", "1"),
        ("lr=0.1", "1", "2"),
    ]
    first, other, second = (evaluate(run, data, shots=2, **TEST) for run in words[:3])
    means = list(map(statistics.mean, zip(first.accuracies, second.accuracies, strict=True)))
    gains = [ours - theirs for ours, theirs in zip(means, other.accuracies, strict=True)]
    expected = {
        "accuracy": statistics.mean(means),
        "ci95": 1.96 * statistics.stdev(means) / 10**0.5,
        "seed_sd": statistics.stdev([first.accuracy, second.accuracy]),
        "difference": statistics.mean(gains),
        "difference_ci95": 1.96 * statistics.stdev(gains) / 10**0.5,
    }
    assert {key: float(rows[1][key]) for key in expected} == pytest.approx(expected, abs=1e-4)
    assert (rows[3]["seed_sd"], rows[3]["difference"]) == ("", "")

    header, _, ours, *_ = table(*words).ok().out.splitlines()
    assert header.startswith("| Model | Seeds | 1-shot | SD of seeds | vs lr=0.1 | 2-shot |")
    assert ours.endswith(
        "| {accuracy:.2f} ± {ci95:.2f} | {seed_sd:.2f} | "
        "{difference:+.2f} ± {difference_ci95:.2f} |".format(**expected)
    )


@pytest.mark.parametrize(
    ("form", "name", "written"),
    [
        ("markdown", "a|b <i>*c*\n", r"| a\|b \<i\>\*c\*\\n | "),
        ("latex", r"[x]_1 & 5% \input", r"{[}x]\_1 \& 5\% \textbackslash{}input & "),
        ("csv", '=SUM(1,"a")', '"\'=SUM(1,""a"")",1,'),
    ],
)
def test_a_name_stays_text(table, form, name, written):
    lines = table(f"{name}=lr=0.1", "--shots", 1, "--format", form).ok().out.splitlines()
    assert sum(line.startswith(written) for line in lines) == 1


def test_a_row_shows_the_training_classes_among_its_tested_ones(table):
    out = table("ours-seed0", "--shots", 1, "--classes", "all").ok().out
    assert "| Classes seen in training |" in out
    assert "| ours-seed0 | 6 | " in out


def test_runs_with_other_test_classes_share_no_table(table, folder, tmp_path):
    other = shutil.copytree(folder / "lr=0.1", tmp_path / "other")
    config = runs.read_config(other)
    config["split"]["test"].pop()
    runs.write_json(other / runs.CONFIG, config)
    table("ours-seed0", other, "--shots", 1).fails("can't share a table", "classes is 5 in one")


def test_rows_are_told_apart(folder, tmp_path):
    first, second, other = (folder / name for name in ("ours-seed0", "ours-seed1", "lr=0.1"))
    twin = shutil.copytree(first, tmp_path / first.name)
    assert group_runs([str(first), str(twin)]) == {str(first): [first], str(twin): [twin]}
    assert group_runs([f"A={first}", f"B={second}"]) == {"A": [first], "B": [second]}
    assert group_runs([f"A={first}", f"A={second}"]) == {"A": [first, second]}
    with pytest.raises(InputError, match="row A is for one model's seeds"):
        group_runs([f"A={first}", f"A={other}"])
    with pytest.raises(InputError, match="given twice"):
        group_runs([str(first), f"{first}/"])


def test_bad_input_is_named(table):
    table("absent").fails("absent is not a run")
    table("ours-seed0", "--versus", "theirs").fails("one of ['ours-seed0']")
