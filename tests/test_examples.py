"""The notebook and the benchmarks keep running."""

import json
import tempfile
from pathlib import Path

import matplotlib
import pytest
import speed


def test_quickstart_notebook(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    notebook = json.loads((Path(__file__).parents[1] / "notebooks/quickstart.ipynb").read_text())
    names = {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert 0.3 < names["ndvi"].mean() < 0.8


@pytest.mark.parametrize(("what", "unit"), [("memory", "km2/s"), ("job", "GiB"), ("graph", "tasks")])
def test_speed_benchmark(what, unit, capsys):
    speed.main([what, "--side", "32", "--dates", "3"])
    assert unit in capsys.readouterr().out
