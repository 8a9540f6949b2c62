import numpy as np
import pytest
import rasterio
import xarray as xr
from helpers import TARGET, pixels, write_raster
from matplotlib.image import imread
from safetensors.numpy import load_file

import cubesr
from cubesr.cli import main
from cubesr.demo.town import draw_town
from cubesr.training.harmonise import coarsen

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


@pytest.fixture
def own_files(tmp_path):
    """Arguments for an orthophoto, and for Sentinel-2 in files that tell neither bands, scale nor offset."""
    town = draw_town(np.random.default_rng(4))[:, :256, :384]
    seen = coarsen(town, 4)
    write_raster(tmp_path / "s2/20230615.tif", np.round(5000 * (seen[[2, 1, 0, 3]] + 0.1)).astype("uint16"), 10)
    photo = write_raster(tmp_path / "ortho_20230617.tif", (500 * town).clip(1, 255).astype("uint8"), 2.5)
    told = ["--sentinel2-bands", "B02", "B03", "B04", "B08", "--reflectance-scale", "2e-4", "--has-offset"]
    return [str(photo), "--sentinel2", str(tmp_path / "s2"), "--quiet", *told], town.mean((1, 2))


def test_train_is_told_how_to_read_sentinel2(own_files, tmp_path):
    arguments, levels = own_files
    assert main(["train", *arguments, "--model", "sen4x-lite", "--steps", "1", "--out", str(tmp_path / "run")]) == 0
    frames = [load_file(tile)["frames"].mean((0, 2, 3)) for tile in (tmp_path / "run/tiles").glob("*.safetensors")]
    assert np.mean(frames, 0) == pytest.approx(levels, abs=0.005)


def test_fill_gaps_is_told_how_to_read_sentinel2(own_files, tmp_path):
    arguments, levels = own_files
    assert main(["fill-gaps", *arguments, "--model", "none", "--out", str(tmp_path / "a.zarr")]) == 0
    assert np.nanmean(pixels(xr.open_zarr(tmp_path / "a.zarr")), (1, 2, 3)) == pytest.approx(levels, abs=0.005)


def test_a_model_for_other_pixels_runs_only_when_asked(own_files, town, tmp_path, capsys):
    model = cubesr.models.save(cubesr.models.build("bicubic"), tmp_path / "model.safetensors", pixel_m=20)
    for command in (["upscale", str(town), "--quiet"], ["fill-gaps", *own_files[0], "--out"]):
        arguments = [*command, str(tmp_path / f"{command[0]}.zarr"), "--model", str(model)]
        assert main(arguments) == 1
        assert "--no-check-resolution" in capsys.readouterr().err
        assert main([*arguments, "--no-check-resolution"]) == 0


@pytest.mark.parametrize("options", [["--model", "nope"], ["--datetime", "1999"], ["--target", "soon"]])
def test_errors_are_one_line_and_leave_nothing(town, tmp_path, capsys, options):
    assert main(["upscale", str(town), str(tmp_path / "a.zarr"), *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert options[1] in line
    assert not any(tmp_path.iterdir())
