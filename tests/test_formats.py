"""Files that earlier releases wrote. Each store holds what its checkpoint made of ``revisits(3, 6, 7)``."""

import shutil
from pathlib import Path

import pytest
import xarray as xr
from helpers import TARGET, as_cube, revisits

from cubesr import models

FOLDER = Path(__file__).parent / "formats"


@pytest.mark.parametrize("version", [1, 2])
def test_old_checkpoints_give_what_old_stores_hold(version, tmp_path):
    shutil.unpack_archive(FOLDER / f"store-{version}.zip", tmp_path)
    stored, checkpoint = xr.open_zarr(tmp_path), models.find(FOLDER / f"checkpoint-{version}.safetensors")
    assert stored.attrs["cubesr_format"] == checkpoint.spec.format_version == version
    assert stored.rio.crs == "EPSG:32631"
    fine = as_cube(revisits(3, 6, 7)).sr.upscale(checkpoint, target=[TARGET], precision="float32")
    xr.testing.assert_allclose(stored, fine, rtol=0, atol=1e-5)
