"""Reprojecting and clipping a result, against rioxarray on its bands."""

import numpy as np
import pytest
import shapely
import xarray as xr
from helpers import TARGET, as_cube, clear_scl, cover, no_computing, revisits
from odc.geo import Geometry

from cubesr import clip, reproject
from cubesr.errors import InputError


@pytest.fixture(scope="module")
def fine():
    frames = revisits(2, 30, 30)
    scl = clear_scl(frames)
    cover(frames, scl, np.s_[0, 12:18, 12:18])
    return as_cube(frames, scl=scl).sr.upscale("bicubic", target=TARGET).compute()


def check_layers(result, fine):
    outside = result.red.isnull()
    assert outside.any()
    assert result.dtypes == fine.dtypes
    assert np.array_equal(result.clear_revisits == 0, outside)
    assert np.array_equal(result.target_hidden, (result.days_from_target > 0) | outside)
    assert result.target_hidden.where(~outside, False).any()


@pytest.mark.parametrize("crs", [3857, "EPSG:4326"])
def test_reproject(fine, crs):
    with no_computing():
        result = reproject(fine.chunk(64), crs)
    check_layers(result := result.compute(), fine)
    assert result.rio.crs == crs
    assert np.isclose(result.red, fine.red.rio.reproject_match(result), equal_nan=True).mean() > 0.99
    smooth = reproject(fine, crs, resampling="bilinear")
    assert not smooth.red.equals(result.red)
    assert set(np.unique(smooth.days_from_target.fillna(0))) == {0, 5}


@pytest.mark.parametrize("chunks", [None, 50])
def test_clip(fine, chunks, tmp_path):
    circle = shapely.Point(400_151, 4_999_852).buffer(120)
    result = clip(fine.chunk(chunks) if chunks else fine, Geometry(circle, 32631).to_crs(4326).geom)
    assert bool(result.chunks) == bool(chunks)
    check_layers(result, fine)
    expected = fine.red.rio.clip([circle], all_touched=True)
    assert np.array_equal(result.red, expected, equal_nan=True)
    assert result.rio.transform() == expected.rio.transform()
    result.sr.to_zarr(tmp_path, progress=False)
    check_layers(xr.open_zarr(tmp_path)[list(fine)], fine)


def test_a_series_as_a_data_array_keeps_its_layers():
    array = as_cube(revisits(2, 8, 8)).to_dataarray("band").sr.upscale("bicubic", target=[TARGET, "2023-06-20"])
    for result in (reproject(array, 3857, resolution=5), clip(array, array.rio.transform_bounds(4326))):
        assert (result.dims, result.target_hidden.dtype) == (array.dims, bool)
        assert np.allclose(result.mean(["y", "x"]), array.mean(["y", "x"]), atol=0.003)


def test_an_unknown_crs_or_method(fine):
    with pytest.raises(InputError, match="bilinear"):
        reproject(fine, 3857, resampling="linear")
    with pytest.raises(InputError, match="EPSG code"):
        reproject(fine, "mercator-ish")
