"""What each notebook's text says of its results. ``make docs`` runs a notebook, then its check in the same kernel."""

import contextlib
import io

import numpy as np
import pytest
import rasterio

from cubesr.demo.town import draw_year


def check_quickstart(cloudy, fine, ndvi, month, folder, **_):
    assert 0.3 < ndvi.mean() < 0.8
    assert 0.02 < cloudy.mean() < 0.5
    assert fine.target_hidden.any()
    assert not month.target_hidden.any()
    with rasterio.open(folder / "june.tif") as file:
        assert file.res == (2.5, 2.5)


def check_city(city, cube, options, store, folder, **_):
    assert city.attrs["cubesr_complete"]
    assert 0.1 < city.red.isnull().mean() < 0.5
    assert (folder / "town.stac.json").exists()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cube.sr.upscale(**options).sr.to_zarr(store, pack=True, overviews=True)
    assert "holds this result already" in printed.getvalue()


def check_gap_filling(series, **_):
    assert series.time.dt.year.values.tolist() == list(range(2009, 2024))
    assert series.preferred_sensor.values.tolist() == [2] * 10 + [1] * 5
    assert (series.source > 0).all()
    observed = (series.source == 1).mean(["y", "x"])
    assert observed.values.tolist() == pytest.approx([0] * 10 + [1, 0, 0.5, 0, 1], abs=0.02)
    truths = np.array([draw_year(year)[0] for year in range(2009, 2024)])
    for changed in (truths[11] != truths[10], truths[4] != truths[3]):  # the depot, and the works
        assert changed.any()
        np.testing.assert_allclose(series.red.values[:, changed].mean(1), truths[:, changed].mean(1), atol=0.02)


def check_train_and_evaluate(rows, folder, labels, east, report, **_):
    assert rows["tuned"]["psnr"] > rows["bicubic"]["psnr"] + 2
    assert "tuned" in (folder / "report.html").read_text("utf-8")
    assert 0.95 < report.scores.attrs["test_pixels"] / (labels.isel(east) != 255).sum() <= 1
