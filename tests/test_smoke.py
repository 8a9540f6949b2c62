"""The main path, once through. ``make test-floors`` runs this file with every dependency at its floor."""

import numpy as np
import pytest
import rasterio
import shapely
import xarray as xr
from distributed import Client
from helpers import BANDS

import cubesr
from cubesr import demo
from cubesr.demo.town import SEED, draw_town

TRUTH = draw_town(np.random.default_rng(SEED))[:, :256, :256]


def measure_error(image):
    return np.sqrt(np.mean((image[BANDS].to_dataarray().values.squeeze() - TRUTH) ** 2))


@pytest.fixture(scope="module")
def cube(town):
    return cubesr.open_sentinel2(town).isel(y=slice(64), x=slice(64))


@pytest.fixture(scope="module")
def fine(cube):
    return cube.sr.upscale("sen4x-lite", target=demo.TARGET).compute()


def test_clouds_are_found_without_a_scene_classification():
    cube = demo.make_cube()
    found = cube.drop_vars("scl").chunk().sr.cloud_mask().compute()
    assert found.where(cube.scl == 9).mean() > 0.9
    assert not found.isel(time=0).any()


@pytest.mark.parametrize("model", ["sen4x", "sen4x-lite"])
def test_the_shipped_models_beat_bicubic(cube, model):
    errors = [measure_error(cube.sr.upscale(name, target=demo.TARGET)) for name in (model, "bicubic")]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.parametrize(("on_s3", "zarr_format"), [(False, 2), (False, 3), (True, 3)])
def test_a_write_resumes(fine, request, tmp_path, on_s3, zarr_format):
    store = "s3://cubes/smoke.zarr" if on_s3 else tmp_path / "smoke.zarr"
    options = {"storage_options": request.getfixturevalue("s3")} if on_s3 else {}
    days = np.array(["2023-06-15", "2023-06-20"], "M8[ns]")
    series = fine[BANDS].squeeze(drop=True).drop_vars("time", errors="ignore").expand_dims(time=days)
    (outage := tmp_path / "outage").touch()

    def read(block, block_id):
        if block_id[0] == 1 and outage.exists():
            raise OSError("no network")
        return block

    red = series.red.chunk(time=1)
    lazy = series.assign(red=red.copy(data=red.data.map_blocks(read, meta=np.empty((0, 0, 0), red.dtype))))
    with pytest.raises(OSError, match="no network"):
        lazy.sr.to_zarr(store, zarr_format=zarr_format, overviews=True, **options)
    assert not xr.open_zarr(store, **options).attrs["cubesr_complete"]
    outage.unlink()
    lazy.sr.to_zarr(store, zarr_format=zarr_format, overviews=True, **options)
    stored = xr.open_zarr(store, **options)
    assert stored.attrs["cubesr_complete"]
    np.testing.assert_array_equal(stored[BANDS].to_dataarray(), series.to_dataarray())


def test_a_cluster_gives_the_same_pixels(cube, fine, tmp_path):
    with Client(host="127.0.0.1", protocol="tcp", processes=False, n_workers=2, dashboard_address=None):
        cube.sr.upscale("sen4x-lite", target=demo.TARGET).sr.to_zarr(tmp_path / "fine.zarr")
    np.testing.assert_allclose(xr.open_zarr(tmp_path / "fine.zarr").nir, fine.nir, atol=1e-5)


def test_a_cog_holds_the_pixels_and_the_grid(fine, tmp_path):
    fine.sr.to_cog(tmp_path / "fine.tif")
    with rasterio.open(tmp_path / "fine.tif") as file:
        assert (file.transform, file.crs) == (fine.rio.transform(), fine.rio.crs)
        np.testing.assert_array_equal(file.read(), fine[BANDS].to_dataarray().squeeze())


def test_an_area_is_read_from_a_file_and_drawn(cube, fine, tmp_path):
    west, south, east, north = fine.rio.transform_bounds(4326)
    triangle = shapely.Polygon([(west, south), (east, south), (west, north)])
    (tmp_path / "area.geojson").write_text(shapely.to_geojson(triangle))
    clipped = fine.sr.clip(tmp_path / "area.geojson")
    assert clipped.red.notnull().sum() / fine.red.size == pytest.approx(0.5, abs=0.02)
    clipped.sr.plot.compare(cube).savefig(tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_netcdf_is_read(tmp_path):
    demo.make_cube().to_netcdf(tmp_path / "cube.nc", engine="h5netcdf")
    np.testing.assert_allclose(cubesr.open_sentinel2(tmp_path / "cube.nc").red, demo.make_cube().red, atol=1e-4)


def test_a_year_is_filled(cube, tmp_path):
    archive = cubesr.open_archive(demo.make_archive(tmp_path)[0], like=cube)
    later = cube.assign_coords(time=cube.time + np.timedelta64(366, "D"))
    series = xr.concat([cube, later], "time").sr.fill_gaps(archive).compute()
    assert series.time.dt.year.values.tolist() == [2023, 2024]
    assert (series.source.isel(time=1) == 2023).mean() > 0.5
    assert measure_error(series.isel(time=1)) < 0.7 * measure_error(cube.sr.upscale("bicubic", target=demo.TARGET))
