"""Files that releases wrote. Stores 1 and 2 hold what their checkpoints made of ``revisits(3, 6, 7)``.

Stores "2-overviews" and 3 hold the first date of ``RAMP``, packed and with overviews.
Checkpoint 3 is checkpoint 2 with a pixel size of 10 m.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import TARGET, as_cube, revisits

from cubesr import models
from cubesr.errors import InputError
from cubesr.io.writers.layout import open_overviews

FOLDER = Path(__file__).parents[2] / "formats"
RAMP = as_cube(np.broadcast_to(np.linspace(0, 0.6, 300, dtype="f4"), (2, 4, 2, 300)))[["red"]]


@pytest.mark.parametrize(("version", "store"), [(1, 1), (2, 2), (3, 2)])
def test_old_checkpoints_give_what_old_stores_hold(version, store, tmp_path):
    shutil.unpack_archive(FOLDER / f"store-{store}.zip", tmp_path)
    stored, checkpoint = xr.open_zarr(tmp_path), models.find(FOLDER / f"checkpoint-{version}.safetensors")
    assert (checkpoint.spec.format_version, stored.attrs["cubesr_format"]) == (version, store)
    assert stored.rio.crs == "EPSG:32631"
    fine = as_cube(revisits(3, 6, 7)).sr.upscale(checkpoint, target=[TARGET], precision="float32")
    xr.testing.assert_allclose(stored, fine, rtol=0, atol=1e-5)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("target", ["2023-06-20", "2023-06-20T10:30"])
def test_old_results_are_extended(version, target, tmp_path):
    shutil.unpack_archive(FOLDER / f"store-{version}.zip", tmp_path)
    old = xr.open_zarr(tmp_path).compute()
    new = as_cube(revisits(3, 6, 7)).sr.upscale(FOLDER / f"checkpoint-{version}.safetensors", target=[target])
    new.sr.to_zarr(tmp_path, append=True)
    xr.testing.assert_equal(xr.open_zarr(tmp_path), xr.concat([old, new], "time"))


@pytest.mark.parametrize(("name", "version"), [("2-overviews", 2), ("3", 3)])
def test_packed_series_with_overviews_are_extended(name, version, tmp_path):
    shutil.unpack_archive(FOLDER / f"store-{name}.zip", tmp_path)
    RAMP.isel(time=1).sr.to_zarr(tmp_path, append=True)
    stored, (overview,) = xr.open_zarr(tmp_path), open_overviews(tmp_path)
    assert stored.attrs["cubesr_format"] == version
    xr.testing.assert_allclose(stored, RAMP, rtol=0, atol=6e-5)
    xr.testing.assert_allclose(overview.red, RAMP.red.coarsen(y=2, x=2).mean(), rtol=0, atol=2e-4)


def test_checkpoint_3_keeps_its_pixel_size():
    cube = as_cube(revisits(3, 6, 7))
    coarse = cube.assign_coords(x=3 * cube.x, y=3 * cube.y)
    coarse.sr.upscale(FOLDER / "checkpoint-2.safetensors", target=TARGET)
    with pytest.raises(InputError, match="10 m"):
        coarse.sr.upscale(FOLDER / "checkpoint-3.safetensors", target=TARGET)
