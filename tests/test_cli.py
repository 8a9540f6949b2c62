import numpy as np
import pytest
import rasterio
import xarray as xr
from helpers import TARGET, pixels
from matplotlib.image import imread

import cubesr
from cubesr.cli import main

BBOX = (3.002, 55.04, 3.008, 55.043)


def test_demo(tmp_path, capsys):
    assert main(["demo", str(tmp_path)]) == 0
    store = xr.open_zarr(tmp_path / "town.zarr")
    assert store.red.shape == (512, 512)
    assert "Synthetic" in store.attrs["comment"]
    assert "Synthetic" in (tmp_path / "catalog/catalog.json").read_text()
    assert 0.02 < store.target_hidden.mean() < 0.2
    assert store.blue.max() < 0.55  # the clouds were 0.72
    assert imread(tmp_path / "before-after.png").std() > 0.1
    assert main(["demo", str(tmp_path)]) == 1
    assert "--overwrite" in capsys.readouterr().err


def test_upscale_does_what_the_accessor_does(town, tmp_path):
    options = ["--bbox", *map(str, BBOX), "--datetime", "2023-06", "--target", TARGET]
    expected = pixels(cubesr.open_sentinel2(town, bbox=BBOX, datetime="2023-06").sr.upscale(target=TARGET))
    assert main(["upscale", str(town), str(tmp_path / "a.zarr"), *options]) == 0
    assert np.array_equal(pixels(xr.open_zarr(tmp_path / "a.zarr")), expected)
    assert main(["upscale", str(town), str(tmp_path / "a.tif"), *options]) == 0
    with rasterio.open(tmp_path / "a.tif") as file:
        assert np.array_equal(file.read(), expected)
    assert (
        main(["upscale", str(town), str(tmp_path / "a.zarr"), *options, "--target", "2023-06-20", "--overwrite"]) == 0
    )
    assert xr.open_zarr(tmp_path / "a.zarr").sizes["time"] == 2


@pytest.mark.parametrize("options", [["--model", "nope"], ["--datetime", "1999"], ["--target", "soon"]])
def test_errors_are_one_line_and_leave_nothing(town, tmp_path, capsys, options):
    assert main(["upscale", str(town), str(tmp_path / "a.zarr"), *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert options[1] in line
    assert not any(tmp_path.iterdir())
