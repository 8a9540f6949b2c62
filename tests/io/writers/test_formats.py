"""Files that releases wrote. Each store holds what its checkpoint made of ``revisits(3, 6, 7)``.

Checkpoint 3 is checkpoint 2 with a pixel size of 10 m.
"""

import shutil
from pathlib import Path

import pytest
import xarray as xr
from helpers import TARGET, as_cube, revisits

from cubesr import models
from cubesr.errors import InputError

FOLDER = Path(__file__).parents[2] / "formats"


@pytest.mark.parametrize(("version", "store"), [(1, 1), (2, 2), (3, 2)])
def test_old_checkpoints_give_what_old_stores_hold(version, store, tmp_path):
    shutil.unpack_archive(FOLDER / f"store-{store}.zip", tmp_path)
    stored, checkpoint = xr.open_zarr(tmp_path), models.find(FOLDER / f"checkpoint-{version}.safetensors")
    assert (checkpoint.spec.format_version, stored.attrs["cubesr_format"]) == (version, store)
    assert stored.rio.crs == "EPSG:32631"
    fine = as_cube(revisits(3, 6, 7)).sr.upscale(checkpoint, target=[TARGET], precision="float32")
    xr.testing.assert_allclose(stored, fine, rtol=0, atol=1e-5)


def test_format_3_keeps_its_pixel_size():
    cube = as_cube(revisits(3, 6, 7))
    coarse = cube.assign_coords(x=3 * cube.x, y=3 * cube.y)
    coarse.sr.upscale(FOLDER / "checkpoint-2.safetensors", target=TARGET)
    with pytest.raises(InputError, match="10 m"):
        coarse.sr.upscale(FOLDER / "checkpoint-3.safetensors", target=TARGET)
