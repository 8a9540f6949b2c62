"""The notebooks, run as they are, and what their text says of their results."""

import json
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
import pytest

from cubesr.demo.town import draw_year

FOLDER = Path(__file__).parents[1] / "notebooks"


def code_cells(name):
    cells = json.loads((FOLDER / f"{name}.ipynb").read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def run(name):
        names = {}
        for number, cell in enumerate(code_cells(name)):
            exec(compile("".join(cell["source"]), f"{name}, code cell {number}", "exec"), names)
        return names

    return run


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.ipynb")))
def test_each_is_tested_has_no_outputs_and_is_one_line_from_a_provider(name):
    assert f"test_{name.replace('-', '_')}" in globals()
    cells = code_cells(name)
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    demo, real = cells[1]["source"][:2]
    assigned, _, values = real.removeprefix("# ").partition(" = ")
    assert demo.startswith(f"{assigned} = ")
    assert len(eval(values)) == len(assigned.split(", "))


def test_quickstart(run):
    assert 0.3 < run("quickstart")["ndvi"].mean() < 0.8


def test_city(run, capsys):
    city = run("city")["city"]
    assert city.attrs["cubesr_complete"]
    assert 0.1 < city.red.isnull().mean() < 0.5
    assert "holds this result already" in "".join(capsys.readouterr())


def test_gap_filling(run):
    series = run("gap-filling")["series"]
    assert series.time.dt.year.values.tolist() == [2019, 2020, 2021, 2022, 2023]
    assert (series.source == 1).mean(["y", "x"]).values.tolist() == pytest.approx([1, 0, 0.5, 0, 1], abs=0.02)
    truths = np.array([draw_year(year)[0] for year in range(2019, 2024)])
    for changed in (truths[1] != truths[0], truths[3] != truths[2]):  # the depot, and the works
        assert changed.any()
        np.testing.assert_allclose(series.red.values[:, changed].mean(1), truths[:, changed].mean(1), atol=0.02)


def test_train_and_evaluate(run):
    names = run("train-and-evaluate")
    assert names["rows"]["tuned"]["psnr"] > names["rows"]["bicubic"]["psnr"] + 2
    assert "tuned" in (names["folder"] / "report.html").read_text("utf-8")
    east = names["labels"].isel(names["east"]) != 255
    assert 0.95 < names["report"].scores.attrs["test_pixels"] / east.sum() <= 1
