"""notebooks/try-toan.ipynb, cell by cell. Its cells are plain Python, so no Jupyter is needed."""

import json
import sys
from pathlib import Path

from benchmarks.speed.paper import TABLE_IX

ROOT = Path(__file__).resolve().parents[2]


def test_the_notebook_runs(tmp_path, monkeypatch, capsys):
    cells = json.loads((ROOT / "notebooks" / "try-toan.ipynb").read_bytes())["cells"]
    settings, *rest = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    # pip reads the project and resolves its requirements, offline, and then changes nothing.
    monkeypatch.setenv("PIP_DRY_RUN", "1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip takes this as the value of isolation
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    names = {}
    exec(settings, names)
    assert (ROOT / "notebooks" / names["CHECKOUT"]).resolve() == ROOT
    names.update(CHECKOUT=ROOT, REHEARSE=True)
    for cell in rest:
        exec(cell, names)

    printed = capsys.readouterr().out
    assert "[15, 5, 64, 19, 19] [15, 5] [15, 5, 3, 19, 19] [15, 64, 19, 19]" in printed
    assert [row.name for row in TABLE_IX if f"\n| {row.name} |" not in printed] == []
    report = json.loads((tmp_path / "gpu-report.json").read_bytes())
    assert report["training"] and not report["failures"]
