"""Files that an exporter warped open as Sentinel-2's own pixels."""

import numpy as np
import pytest
import rasterio
from exporters import DEGREE, MUNICH, export_grid, label, measure_error, native_grid, observe, warp
from helpers import TARGET, no_computing, pixels

import cubesr
from cubesr.core.cube import INTERPOLATED, NEAREST
from cubesr.core.grid import Grid


def open_export(folder, native, epsg, resolution, kernel="nearest", **options):
    grid = export_grid(native, epsg, resolution)
    for day, image in zip((15, 20), warp(observe(), native, grid, kernel), strict=True):
        profile = {"crs": grid.crs, "transform": grid.transform, "dtype": "uint16", "nodata": 0}
        with rasterio.open(folder / f"S2_2023-06-{day}.tif", "w", "GTiff", *grid.shape[::-1], 4, **profile) as file:
            file.write(np.nan_to_num(image * 10_000).round())
            file.descriptions = "B4", "B3", "B2", "B8"
    with no_computing():
        return cubesr.open_sentinel2(folder, has_offset=False, **options)


@pytest.mark.parametrize(
    ("place", "epsg", "resolution"),
    [(MUNICH, 4326, DEGREE), ((19.0, 69.6, 32634), 3857, 10), ((-70.7, -33.4, 32719), 32719, 8)],
)
def test_files_open_with_the_original_values_in_their_cells(tmp_path, place, epsg, resolution):
    cube = open_export(tmp_path, native := native_grid(place), epsg, resolution, chunks=50)
    inner = label(observe(), native).isel(y=slice(2, -2), x=slice(2, -2))
    assert np.isclose(pixels(cube.sel(y=inner.y, x=inner.x)), pixels(inner), atol=1e-6).mean() > 0.995
    assert (cube.export_kernel == NEAREST).all()
    assert list(cube) == ["red", "green", "blue", "nir"]


@pytest.mark.parametrize(("epsg", "resolution"), [(4326, DEGREE), (32633, 10)])
def test_a_tile_of_the_next_zone_gives_its_own_picture(tmp_path, epsg, resolution):
    cube = open_export(tmp_path, native := native_grid((12.6, 47.5, 32632)), epsg, resolution)
    result, expected = (
        each.sr.upscale("bicubic", target=TARGET).compute() for each in (cube, label(observe(), native))
    )
    assert measure_error(result, expected) < 0.025
    assert result.export_kernel[200, 200] == NEAREST


def test_interpolated_files_are_interpolated_back(tmp_path):
    cube = open_export(tmp_path, native := native_grid(), 4326, DEGREE, "cubic")
    assert (cube.export_kernel == INTERPOLATED).all()
    assert np.nanstd(warp(pixels(cube), Grid.of(cube), native) - observe().swapaxes(0, 1)) < 0.1 * observe()[0, 0].std()


def test_upscale_follows_what_the_user_said_of_the_files(tmp_path):
    cube = open_export(tmp_path, native_grid(), 32632, 10, export_resampling="none")
    told, restored = (each.sr.upscale("bicubic", target=TARGET) for each in (cube, cube.drop_attrs(deep=False)))
    assert "export_kernel" not in told
    assert not np.allclose(pixels(told), pixels(restored), equal_nan=True)
