"""The notebook and the benchmarks keep running."""

import json
import tempfile
from pathlib import Path

import jobs
import matplotlib
import pytest
import scenes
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


@pytest.mark.parametrize(("what", "unit"), [("models", "of the ceiling"), ("graph", "tasks")])
def test_speed_benchmark(what, unit, capsys, monkeypatch):
    monkeypatch.setattr(speed, "ceiling", lambda: 1e12)  # minutes of work where bfloat16 is slow
    speed.main([what, "--side", "32"])
    assert unit in capsys.readouterr().out


def test_job_benchmark(tmp_path):
    result = jobs.job(str(scenes.catalog(tmp_path, 64, 20, overcast=0.9)))
    assert result["cloud left"] == 0
    assert result["clear revisits"] >= 2
