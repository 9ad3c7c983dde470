"""`toan reproduce`, and its published figures against the papers' text."""

import json
import re
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.data.samples import catalog_of
from tests.training.helpers import SIZE, snapshot, write_classes
from toan.cli import reproduce
from toan.data.published import DOGS
from toan.models import create_model
from toan.reproduce import experiment
from toan.reproduce.results import Results, read_results
from toan.reproduce.tables import read_tables

TABLES = read_tables()
SHORT = ["--episodes", 2, "--queries", 1, "--device", "cpu"]


def printed_rows(text, heading):
    """The figures of each row under a heading, as the paper's text has them."""
    lines = text[text.index(f"\n{heading}") :].split("\n\n")[1].splitlines()
    rows = []
    for label, *cells in (line.split("\t") for line in lines):
        cells = [re.sub(r"[ %]", "", cell).replace("$\\pm$", "±") for cell in cells]
        cells = cells[:2] if "IX" in heading else cells  # then come sizes and times
        figures = [cell for cell in cells if re.fullmatch(r"\d\d\.\d\d(±\d\.\d\d)?", cell)]
        if label and figures and figures not in rows:  # Table V has RelationNet twice
            rows.append(figures)
    return rows


@pytest.mark.parametrize("name", TABLES)
def test_figures_are_the_papers(shared, name):
    table = TABLES[name]
    text = (shared.parent / "papers" / f"{table.paper}.txt").read_text()
    heading = f"Table {name[-1]}. " if table.paper == "pabn" else f"TABLE {name}:"
    ours = [[f for pair in row.published.values() for f in pair] for row in table.rows]
    assert ours == printed_rows(text, heading)
    columns = list(table.rows[-1].published)
    assert columns in (["cub", "cars", "dogs", "nabirds"], ["cub"], ["miniimagenet"])


def test_every_row_can_be_built_and_is_written_one_way():
    written = {json.dumps(row.model) for table in TABLES.values() for row in table.rows}
    with torch.device("meta"):
        built = {json.dumps(create_model(**json.loads(model)).config) for model in written}
    assert len(built) == len(written)


def test_rows_are_one_model_exactly_when_they_have_one_figure():
    mixed = TABLES["IX"].rows[0]  # this ProtoNet has one backbone's size, and another's accuracy
    figures, models = defaultdict(set), defaultdict(set)
    for table in TABLES.values():
        for row in table.rows:
            if (table.paper, table.ways) == ("toan", 5) and row is not mixed:
                means = tuple(figure.split("±")[0] for figure in row.published["cub"])
                figures[json.dumps(row.model)].add(means)
                models[means].add(json.dumps(row.model))
    assert {len(group) for group in [*figures.values(), *models.values()]} == {1}


@pytest.fixture
def command(toan, tmp_path, monkeypatch):
    """`toan reproduce`, with every model on small images."""

    def shrink(row):
        return replace(row, model=row.model | {"image_size": SIZE})

    small = {k: replace(table, rows=list(map(shrink, table.rows))) for k, table in TABLES.items()}
    monkeypatch.setattr(reproduce, "read_tables", lambda: small)
    return lambda *args: toan("reproduce", *args, "--out", tmp_path / "runs")


def test_a_table_is_printed_beside_the_published_figures(command, data, tmp_path):
    out = command("pabn-2", data, *SHORT, "--rows", "pabn loss1").ok().out
    (one,), (five,) = (list(tmp_path.glob(f"runs/*/*{k}shot*/test-*.json")) for k in (1, 5))
    ours = ["{accuracy:.2f}±{ci95:.2f}".format(**json.loads(f.read_text())) for f in (one, five)]
    assert [re.split(r"\s{3,}", line) for line in out.splitlines()[3:4]] == [
        ["PABN loss1", ours[0], "65.04±0.44", ours[1], "76.46±0.22"],
    ]
    for words in ("SHORTENED: 2 training and 2 test", "NOT COMPARABLE", "uncropped", "running"):
        assert words in out
    assert "The paper has 15 queries at 1-shot and 15 at 5-shot" in out


def test_a_row_that_tables_share_is_trained_and_tested_once(command, data, tmp_path, monkeypatch):
    first = command("III", data, *SHORT, "--shots", 1, "--rows", "TOAN").ok()
    before = snapshot(tmp_path)
    monkeypatch.delattr(experiment, "evaluate")
    second = command("VIII", data, *SHORT, "--shots", 1, "--rows", "ConvNet-64").ok()
    assert snapshot(tmp_path) == before
    assert first.out.splitlines()[3].split()[1:] == second.out.splitlines()[3].split()[1:]


def test_the_data_set_decides_the_split_and_the_column(command, tmp_path):
    birds = write_classes(tmp_path / "birds", [f"b{i}" for i in range(555)], images=2, size=4)
    out = command("III", birds, *SHORT, "--shots", 1, "--rows", "PCM", "SoSN").ok().out
    assert "nabirds_toan (350/66/139" in out
    assert "not given" in out.splitlines()[3]
    assert "69.53±0.77" in out.splitlines()[4]
    assert "NOT COMPARABLE" not in out


@pytest.mark.parametrize(
    ("dataset", "names"),
    [
        ("cub", [f"{n:03}.Bird" for n in range(1, 201)]),
        ("cars", [f"{n:03}" for n in range(1, 197)]),
        ("dogs", [f"n{n:08}-dog" for n in DOGS.numbers]),
    ],
)
def test_toans_tables_take_dn4s_lists_where_the_names_allow(dataset, names):
    assert TABLES["III"].default_split(dataset, catalog_of(names)) == f"{dataset}_dn4"
    assert TABLES["PABN-2"].default_split(dataset, catalog_of(names)) == f"{dataset}_pabn"
    renamed = catalog_of(f"class {name}" for name in names)
    with pytest.warns(UserWarning, match=f"drawn instead, because split {dataset}_dn4 needs"):
        assert TABLES["III"].default_split(dataset, renamed) == f"{dataset}_toan"


def test_a_sweep_over_seeds_keeps_the_classes_of_its_split_seed(command, data, tmp_path):
    for seed in (0, 1):
        row = ("--shots", 1, "--rows", "ProtoNet")
        out = command("IV", data, *SHORT, *row, "--seed", seed, "--split-seed", 1).ok().out
        assert "drawn with seed 1" in out
    configs = sorted(tmp_path.glob("runs/*/*/config.json"))
    settings = ["spots-default-seed0-splitseed1-2ep", "spots-default-seed1-2ep"]
    assert [config.parents[1].name for config in configs] == settings
    assert len({str(json.loads(config.read_text())["split"]) for config in configs}) == 1


def test_what_cannot_be_tested_is_refused_before_training(command, data, tmp_path):
    command("X", data, *SHORT).fails("10 test classes")
    command("V", data, "--episodes", 2, "--queries", 2).fails("5 shots", "lower --queries")
    command("V", data, "--rows", "DN4").fails("no row 'dn4'", "RelationNet+GPBP")
    command("II", data).fails("invalid choice")
    assert not any(tmp_path.iterdir())


def test_table_ix_has_the_published_sizes(shared):
    text = (shared.parent / "papers" / "toan.txt").read_text()
    lines = text[text.index("\nTABLE IX:") :].split("\n\n")[1].splitlines()[2:]
    assert [f"{row.parameters:,}" for row in TABLES["IX"].rows] == [
        line.split("\t")[3] for line in lines
    ]


@pytest.mark.parametrize("row", TABLES["IX"].rows, ids=lambda row: row.name)
def test_table_ix_trains_models_of_its_sizes(row):
    with torch.device("meta"):
        size = sum(p.numel() for p in create_model(**row.model).parameters())
    assert size == (228_689 if row.name == "RelationNet" else row.parameters)  # printed as 228,686


def test_rows_fill_one_file_of_results_which_prints_without_data(command, data, tmp_path):
    file = tmp_path / "ix.json"
    fast = [*SHORT, "--recipe", "fast", "--pretrain", 1, "--train-shots", 1, "--results", file]
    command("IX", data, *fast, "--rows", "TOAN M=1024").ok()
    command("IX", data, *fast, "--rows", "DN4", "--shots", 5).ok()
    configs = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/*/config.json")]
    assert sorted(config["model"].get("bilinear_dim", 0) for config in configs) == [0, 1024]
    assert {config["training"]["recipe"] for config in configs} == {"fast"}

    out = command("IX", "--results", file).ok().out
    cell = json.loads(file.read_text())["rows"]["DN4"]["5-shot"]
    ours = f"{cell['accuracy']:.2f}±{cell['ci95']:.2f}"
    assert out.splitlines()[6].split() == ["DN4", "-", "55.60", ours, "77.64", "112,832", "112,832"]
    assert "-" not in out.splitlines()[13]
    assert "ANOTHER RECIPE: ours is --recipe fast for 2 episodes, of which 1 pre-train" in out

    shutil.rmtree(tmp_path / "runs")
    assert ours in command("IX", data, *fast, "--rows", "DN4", "--shots", 5).ok().out
    command("IX", data, *fast, "--seed", 1).fails("results with seed 0", "another --results")
    command("X", "--results", file).fails("holds table IX")
    assert not (tmp_path / "runs").exists()
    file.write_text('{"table": "IX", "setting": {}}')
    command("IX", "--results", file).fails("damaged")
    command("IX").fails("give DATA")


def test_results_that_are_saved_at_once_are_all_kept(data, tmp_path):
    plan = experiment.Experiment(TABLES["IX"], data, None, tmp_path, experiment.Options())

    def save(row):
        cell = {"accuracy": 50.0, "ci95": 1.0, "parameters": 1}
        Results("IX", plan.setting()).add_to_file(tmp_path / "ix.json", row.name, 1, cell)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, TABLES["IX"].rows))
    assert len(read_results(tmp_path / "ix.json", "IX").rows) == 11


def test_a_running_command_leaves_other_cells_as_the_file_has_them(
    command, data, tmp_path, monkeypatch
):
    file = tmp_path / "ix.json"

    def measure(self, row, shots, compute):
        if row.name == "DN4":  # meanwhile, one row is deleted and another is measured anew
            stored = json.loads(file.read_text())
            del stored["rows"]["ProtoNet"]
            stored["rows"]["MatchingNet"]["1-shot"]["accuracy"] = 60.0
            file.write_text(json.dumps(stored))
        return {"accuracy": 50.0, "ci95": 1.0, "parameters": 1}

    monkeypatch.setattr(experiment.Experiment, "measure", measure)
    rows = ["--rows", "ProtoNet", "MatchingNet", "DN4"]
    command("IX", data, *SHORT, "--shots", 1, "--results", file, *rows).ok()
    kept = read_results(file, "IX").rows
    assert {name: cells["1-shot"]["accuracy"] for name, cells in kept.items()} == {
        "DN4": 50.0,
        "MatchingNet": 60.0,
    }
