"""Cubes that an exporter warped off Sentinel-2's grid give the picture of its own pixels."""

from functools import cache

import dask.array as da
import numpy as np
import pytest
import rasterio
import shapely
import xarray as xr
from affine import Affine
from exporters import DEGREE, MUNICH, export_grid, label, measure_error, native_grid, observe, quantise, warp
from helpers import TARGET, clear_scl, no_computing, pixels, revisits

from cubesr.core.cube import AS_GIVEN, INTERPOLATED, NEAREST, NEAREST_ASSUMED
from cubesr.core.grid import Grid, full_window
from cubesr.errors import InputError
from cubesr.inference import upscale as upscaling
from cubesr.io.exports import Export, Patch


def upscale(cube, model="bicubic", **options):
    return cube.sr.upscale(model, **{"target": TARGET} | options).compute()


@cache
def upscale_native(place=MUNICH, model="bicubic"):
    return upscale(label(observe(), native_grid(place)), model)


def make_export(epsg, resolution, kernel="nearest", place=MUNICH):
    grid = export_grid(native := native_grid(place), epsg, resolution)
    return label(quantise(warp(observe(), native, grid, kernel)), grid)


def list_findings(result):
    return np.unique(result.export_kernel.values[result.clear_revisits.values > 0]).tolist()


def judge(plane, grid):
    return Patch(Export.of(grid), grid, full_window(grid.shape)).judge(plane)


@pytest.mark.parametrize(
    ("place", "epsg", "resolution", "finding"),
    [
        (MUNICH, 4326, DEGREE, NEAREST),
        (MUNICH, 3857, 10, NEAREST),
        (MUNICH, 32633, 10, NEAREST),
        (MUNICH, 32632, 10, NEAREST_ASSUMED),
        (MUNICH, 32632, 8, NEAREST),
        (MUNICH, 3035, 10, NEAREST),
        ((12.6, 47.5, 32632), 4326, DEGREE, NEAREST),  # a tile that reaches into the next zone
        ((12.6, 47.5, 32632), 32633, 10, NEAREST),
        ((-70.7, -33.4, 32719), 4326, DEGREE, NEAREST),
        ((36.8, -1.3, 32737), 4326, 0.9 * DEGREE, NEAREST),
        ((5.3, 60.4, 32632), 4326, DEGREE, NEAREST),  # Norway's wide zone
        ((15.6, 78.2, 32633), 4326, DEGREE, NEAREST),
        ((19.0, 69.6, 32634), 3857, 10, NEAREST),
    ],
)
def test_nearest_neighbour_is_undone_on_the_cubes_nested_grid(place, epsg, resolution, finding):
    cube = make_export(epsg, resolution, place=place)
    result = upscale(cube)
    assert list_findings(result) == [finding]
    assert Grid.of(result).transform.almost_equals(Grid.of(cube).finer(4).transform, 1e-9)
    assert measure_error(result, upscale_native(place)) < 0.025
    assert measure_error(upscale(cube, export_resampling="none"), upscale_native(place)) > 0.08
    has_data = np.isfinite(cube.red.values[0]).repeat(4, 0).repeat(4, 1)
    assert np.mean(np.isfinite(result.red.values) != has_data) < 0.002
    assert np.array_equal(np.isfinite(result.red), result.clear_revisits > 0)
    assert np.array_equal(np.isnan(result.red), result.target_hidden)


def test_the_network_sees_the_native_pixels():
    """Interpolating them first would cost it the detail that is aliased."""
    cube, expected = make_export(32632, 10), upscale_native(model="sen4x-lite")
    result, interpolated = upscale(cube, "sen4x-lite", uncertainty=True), cube.sr.select_revisits(target=TARGET)
    assert measure_error(result, expected) < 0.02 < measure_error(upscale(interpolated, "sen4x-lite"), expected) / 2
    assert np.array_equal(np.isfinite(result.uncertainty), np.isfinite(result.red))


def test_an_export_across_the_antimeridian():
    native = native_grid(place := (179.996, -16.8, 32760))
    grid = Grid((100, 104), Affine(DEGREE, 0, 179.996, 0, -DEGREE, -16.8), rasterio.CRS.from_epsg(4326))
    result = upscale(label(warp(observe(), native, grid), grid))
    assert list_findings(result) == [NEAREST]
    assert (
        np.nanstd(warp(pixels(upscale_native(place)), native.finer(4), Grid.of(result), "cubic") - pixels(result))
        < 1e-3
    )


def test_rows_that_a_coarser_export_skipped_are_interpolated():
    cube = make_export(32632, 11.5)
    errors = [measure_error(upscale(cube, export_resampling=way), upscale_native()) for way in ("auto", "none")]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("kernel", ["bilinear", "cubic"])
@pytest.mark.parametrize(("epsg", "resolution"), [(4326, DEGREE), (32633, 10), (32632, 10), (32632, 12)])
def test_interpolated_exports_are_not_harmed(kernel, epsg, resolution):
    cube = make_export(epsg, resolution, kernel)
    result, as_given = upscale(cube), upscale(cube, export_resampling="none")
    assert list_findings(result) == [INTERPOLATED]
    assert measure_error(result, upscale_native()) <= 1.05 * measure_error(as_given, upscale_native())


def test_the_network_gets_an_interpolated_export_at_its_own_pixel_size():
    cube, expected = make_export(3857, 10, "cubic"), upscale_native(model="sen4x-lite")
    errors = [measure_error(upscale(cube, "sen4x-lite", export_resampling=way), expected) for way in ("auto", "none")]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("warped", [0, 1])
def test_each_date_is_judged_by_itself(warped):
    """As odc-stac loads tiles of two zones, on the native grid of one."""
    other = native_grid((12.6, 47.5, 32632), (128, 128))
    grid = native_grid((12.602, 47.4985, 32633))
    frames = warp(observe(128, 128), other, grid, "lanczos")
    frames[warped] = warp(observe(128, 128)[warped], other, grid)
    cube, expected = label(frames, grid), upscale(label(observe(128, 128), other))
    result = upscale(cube, export_resampling="nearest")
    assert list_findings(result) == [AS_GIVEN if warped else NEAREST]
    assert np.array_equal(pixels(upscale(cube)), pixels(result))
    assert measure_error(expected, result) < (0.06 if warped else 0.02)  # interpolation blurs
    selection = cube.sr.select_revisits(2, target=TARGET).compute()
    assert (selection.red[0] - selection.red[1])[8:-8, 8:-8].std() < 0.1 * selection.red[0].std()


def test_a_native_cube_beside_another_zone_is_untouched():
    cube = label(observe(), native_grid())
    assert Export.of(Grid.of(cube)).own_zone == 32
    xr.testing.assert_equal(upscale(cube, "sen4x-lite"), upscale(cube, "sen4x-lite", export_resampling="none"))
    assert Export.of(native_grid((9, 48, 32632))) is None


@pytest.mark.parametrize(
    ("frames", "epsg", "resolution", "offset"),
    [
        (observe() * np.float32(1.001), 32632, 10, (0.37, 0.41)),  # not Level-2A's values
        (observe() * np.float32(1.001), 4326, DEGREE, (0, 0)),
        (quantise(revisits(2, 96, 96)), 32632, 10, (0.37, 0.41)),  # not its optics
        (quantise(np.random.default_rng(0).uniform(0.1, 0.11, (2, 4, 96, 96))), 32632, 10, (0.37, 0.41)),  # sharper
        (np.where(observe() > 0.125, *np.float32([0.15, 0.1])), 32632, 10, (0.1, 0.15)),  # drawn
        (observe(), 32632, 10, (0.5, 0.5)),  # corners for centres
        (observe(), 32632, 30, (0.37, 0.41)),
        (observe(), 32632, 12, (0.37, 0.41)),
        (quantise(observe() + np.random.default_rng(1).normal(0, 0.005, (96, 96))), 32632, 7, (0.37, 0.41)),
    ],
)
def test_other_imagery_stays_where_it_is(frames, epsg, resolution, offset):
    grid = export_grid(native_grid(), epsg, resolution, offset)
    cube = label(frames, Grid((96, 96), grid.transform, grid.crs))
    assert np.array_equal(pixels(upscale(cube)), pixels(upscale(cube, export_resampling="none")))


def test_made_up_coordinates_far_from_their_zone_are_no_export():
    """At the equator, the next zone would leave no seams in so small a cube."""
    for corner in (0, -5):
        cube = label(observe(), Grid((96, 96), Affine(10, 0, corner, 0, -10, -corner), native_grid().crs))
        xr.testing.assert_equal(upscale(cube), upscale(cube, export_resampling="none"))


def test_a_grid_on_another_planet_is_no_export():
    cube = label(
        observe(), Grid((96, 96), Affine(10, 0, 3, 0, -10, 4), rasterio.CRS.from_proj4("+proj=eqc +R=3396190"))
    )
    assert "export_kernel" not in upscale(cube)


def test_any_form_of_cube_and_a_series_of_targets():
    cube = make_export(4326, DEGREE)
    array = cube.to_dataarray("band").isel(y=slice(None, None, -1)).rename(y="lat", x="lon")
    series = upscale(array, target=[TARGET, "2023-06-20"], geometry="own")
    assert np.array_equal(series.isel(time=0).values[:, ::-1], pixels(upscale(cube)), equal_nan=True)
    assert list_findings(series) == list_findings(upscale(cube.sr.select_revisits(target=TARGET))) == [NEAREST]


def test_the_user_settles_what_the_pixels_cannot():
    grid = export_grid(native_grid(), 32632, 10)
    unrounded = upscale(label(observe() * np.float32(1.001), grid), export_resampling="nearest")
    assert measure_error(unrounded, upscale_native()) < 0.03
    assert '"export_resampling": "nearest"' in unrounded.attrs["cubesr_options"]
    cube = make_export(32632, 10)
    assert np.array_equal(*(pixels(upscale(cube, export_resampling=way)) for way in ("bilinear", "none")))
    with pytest.raises(InputError, match="'lanczos' is unknown"):
        cube.sr.upscale(export_resampling="lanczos")


def test_gdals_approximate_warp_of_a_wide_scene_is_followed():
    native = native_grid((9, 60, 32632), (40, 1500))
    grid, plane = export_grid(native, 4326, DEGREE), observe(40, 1500, 1)[0, 0]
    warped, part = warp(plane, native, grid), native.part(window := np.s_[4:36, 10:1490])
    patch = Patch(Export.of(grid), part, full_window(grid.shape))
    found = patch.judge(given := warped[patch.window])
    followed, exact = (
        patch.restore_values(given, each) == plane[window] for each in (found, found._replace(variant=0))
    )
    assert followed.mean() > 0.995 > exact.mean()


def test_clouds_and_areas_keep_their_place():
    cube = make_export(4326, DEGREE)
    scl = clear_scl(pixels(cube).swapaxes(0, 1))
    scl[0, 20:70, 30:90] = 9
    (west, south, east, north) = cube.rio.bounds()
    result = upscale(cube.assign(scl=(cube.red.dims, scl)), area=shapely.box(west, south, (west + east) / 2, north))
    hidden, half = result.days_from_target.values[2::4, 2::4], result.sizes["x"] // 2
    assert (hidden[21:69, 31:70] == 5).all()
    assert (hidden[85:90, 31:70] == 0).all()
    assert result.red[100:300, 100 : half - 1].notnull().all()
    assert result.red[:, half + 1 :].isnull().all()


def test_it_is_lazy_selective_and_alike_in_any_chunks(monkeypatch):
    monkeypatch.setattr(upscaling, "CHUNK_PX", 64)
    native, read = native_grid(), set()
    grid = export_grid(native, 4326, DEGREE)
    cube = label(warp(observe(dates=12), native, grid), grid).isel(y=slice(5, -6), x=slice(7, -8))

    def note(block, block_id):
        read.add(block_id[0])
        return block

    lazy = cube.chunk(time=1, y=50, x=70)
    lazy["red"].data = da.map_blocks(note, lazy.red.data, meta=np.empty((0, 0, 0), "float32"))
    with no_computing():
        result = lazy.sr.upscale("bicubic", target=TARGET)
    xr.testing.assert_equal(result := result.compute(), upscale(cube))
    assert 0 in read
    assert max(read) < 10  # the target, and the dates that cloud detection may compare it with
    assert measure_error(result, upscale(label(observe(dates=12), native))) < 0.02


def test_scores_and_stores_take_a_restored_result(tmp_path):
    cube = make_export(32632, 10)
    restored, as_given = (upscale(cube, export_resampling=way) for way in ("auto", "none"))
    scores = [float(each.sr.evaluate(cube=cube).inconsistency) for each in (restored, as_given)]
    assert scores[0] < 1.1 * scores[1]
    restored.sr.to_zarr(tmp_path / "fine.zarr")
    assert list_findings(xr.open_zarr(tmp_path / "fine.zarr")) == [NEAREST_ASSUMED]


def read_red(path):
    with rasterio.open(path) as file:
        return file.read(1, masked=True).astype("float32").filled(np.nan) / 10_000, Grid(
            file.shape, file.transform, file.crs
        )


def test_real_exports_of_earth_engine_and_sentinel_hub(real_data):
    """The dates from the next zone are those that repeat pixels."""
    for path in sorted(real_data.glob("sentinel2/austria/site[02]3/*.tif")):
        with rasterio.open(path) as file:
            repeats = (np.diff(file.read()) == 0).all(0).sum() > 10
        assert judge(*read_red(path))[:2] == ((NEAREST, 32) if repeats else (NEAREST_ASSUMED, 33))
    assert judge(*read_red(real_data / "sentinel2/boadella/2021-07-16.tif"))[:2] == (NEAREST, 31)


def test_the_20_m_bands_of_an_export_are_restored_too():
    frames, grid = observe(), export_grid(native := native_grid(MUNICH), 3857, 10)
    coarse = quantise(frames[:, 3].reshape(-1, 48, 2, 48, 2).mean((2, 4)).repeat(2, 1).repeat(2, 2))
    original = label(frames, native).assign(nir08=(("time", "y", "x"), coarse))
    export = make_export(3857, 10).assign(nir08=(("time", "y", "x"), warp(coarse, native, grid)))

    def as_four(result):
        return result.assign(dict.fromkeys(["red", "green", "blue", "nir"], result.nir08))

    expected = as_four(upscale(original))
    restored, given = (as_four(upscale(export, export_resampling=way)) for way in ("auto", "none"))
    assert measure_error(restored, expected) < 0.05 < measure_error(given, expected)
    best = export.sr.select_revisits(target=TARGET).compute()
    assert best.nir08.isnull().equals(best.nir.isnull())
