import hashlib
import json

import dask
import fsspec
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from affine import Affine
from dask.callbacks import Callback
from helpers import BANDS, TARGET, as_cube, item, pixels, revisits, texture

import cubesr
from cubesr.errors import InputError, OutputExistsError
from cubesr.inference.runner import Runner
from cubesr.models.checkpoint import SHIPPED
from cubesr.revisits.mosaic import Selector

TRANSFORM = Affine(2.5, 0, 400_000, 0, -2.5, 5_000_000)


@pytest.fixture(scope="module")
def fine():
    frames = revisits(2, 10, 300)
    frames[:, :, :2, :3] = np.nan
    return as_cube(frames).sr.upscale(target=TARGET).compute()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_and_rioxarray_read_it_all_back(fine, tmp_path, zarr_format):
    before = fine.copy(deep=True)
    fine.sr.to_zarr(tmp_path / "a.zarr", zarr_format=zarr_format)
    xr.testing.assert_identical(fine, before)
    stored = xr.open_zarr(tmp_path / "a.zarr")
    xr.testing.assert_equal(stored, fine)
    assert {name: v.dtype for name, v in stored.items()} == {name: v.dtype for name, v in fine.items()}
    assert stored.rio.crs == stored.red.rio.crs == "EPSG:32631"
    assert stored.rio.transform() == TRANSFORM
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]


def test_gdal_reads_the_store(fine, tmp_path):
    fine.sr.to_zarr(tmp_path / "a.zarr")
    for name in ("nir", "target_hidden"):
        with rasterio.open(f'ZARR:"{tmp_path}/a.zarr":/{name}') as file:
            assert (file.crs.to_epsg(), file.transform) == (32631, TRANSFORM)
            assert np.array_equal(file.read(1), fine[name], equal_nan=True)
            assert file.nodata is None or np.isnan(file.nodata)


def test_provenance(town, tmp_path):
    cube = cubesr.open_sentinel2(town).sel(time=slice("2023-06-10", "2023-06-20")).isel(x=slice(8), y=slice(8))
    cube.sr.select_revisits(2, target=TARGET).sr.upscale().sr.to_zarr(tmp_path / "a.zarr")
    attrs = xr.open_zarr(tmp_path / "a.zarr").attrs
    assert attrs["model"] == "sen4x"
    assert attrs["model_sha256"] == hashlib.sha256((SHIPPED / "sen4x.safetensors").read_bytes()).hexdigest()
    assert json.loads(attrs["source_items"]) == [f"synthetic-202306{day}" for day in (10, 15, 20)]
    assert json.loads(attrs["cubesr_options"]) == {"revisits": 2, "target": TARGET, "precision": "auto"}
    assert (attrs["cubesr_format"], attrs["cubesr_version"]) == (2, cubesr.__version__)
    assert str(town.parent) not in str(attrs)


@pytest.mark.parametrize(
    "make",
    [
        lambda cube: cube,
        lambda cube: cube.sr.select_revisits(),
        lambda cube: cube.sr.upscale(),
        lambda cube: cube.sr.upscale(target=[TARGET, "2023-06-20"]),
        lambda cube: cube.sr.upscale(target=TARGET).isel(x=slice(5, 60, 2)).chunk(x=7),
    ],
)
def test_any_result_can_be_written(town, tmp_path, make):
    result = make(cubesr.open_sentinel2(town).isel(x=slice(20), y=slice(20)))
    result.sr.to_zarr(tmp_path / "a.zarr", progress=False)
    stored = xr.open_zarr(tmp_path / "a.zarr")
    xr.testing.assert_equal(stored, result)
    assert stored.rio.transform() == result.rio.transform(recalc=True)


def test_data_array_is_written_band_by_band(fine, tmp_path):
    fine[BANDS].to_dataarray("band").sr.to_zarr(tmp_path / "a.zarr")
    assert np.array_equal(pixels(xr.open_zarr(tmp_path / "a.zarr")), pixels(fine), equal_nan=True)


def test_network_runs_once_for_all_variables_with_a_progress_bar(tmp_path, monkeypatch, capsys):
    calls, forward = [], Runner.map
    monkeypatch.setattr(Runner, "map", lambda self, tiles, e: calls.append(len(tiles)) or forward(self, tiles, e))
    as_cube(revisits(2, 4, 600)).sr.upscale().sr.to_zarr(tmp_path / "a.zarr")
    assert sum(calls) == 3
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["path", "url", "object"])
def test_overwrites_only_when_asked(fine, tmp_path, kind):
    store = {"path": tmp_path / "a.zarr", "url": f"memory://{tmp_path}", "object": zarr.storage.MemoryStore()}[kind]
    fine.sr.to_zarr(store)
    with pytest.raises(OutputExistsError, match="overwrite=True"):
        fine[["red"]].sr.to_zarr(store)
    assert "nir" in xr.open_zarr(store)
    fine[["red"]].sr.to_zarr(store, overwrite=True)
    assert list(xr.open_zarr(store)) == ["red"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_other_files_are_never_replaced(fine, tmp_path, overwrite):
    (tmp_path / "thesis.txt").write_text("mine")
    for store in (tmp_path, tmp_path / "thesis.txt", zarr.storage.LocalStore(tmp_path), f"local://{tmp_path}"):
        with pytest.raises(OutputExistsError):
            fine.sr.to_zarr(store, overwrite=overwrite)
    with pytest.raises(OutputExistsError):
        fine.sr.to_cog(tmp_path, overwrite=overwrite)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    bucket = fsspec.get_mapper(f"memory://{tmp_path}")
    bucket["thesis.txt"] = b"mine"
    with pytest.raises(OutputExistsError):
        fine.sr.to_zarr(f"memory://{tmp_path}", overwrite=overwrite)
    assert dict(bucket) == {"thesis.txt": b"mine"}


def test_failed_overwrite_keeps_the_old_store(fine, tmp_path):
    fine.sr.to_zarr(tmp_path / "a.zarr")
    with pytest.raises(InputError, match="unscaled"):
        (as_cube(revisits(1, 4, 600)).chunk() * 1e4).sr.upscale().sr.to_zarr(tmp_path / "a.zarr", overwrite=True)
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "a.zarr"), fine)
    fine[["red"]].sr.to_zarr(tmp_path / "a.zarr", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]


def test_a_store_can_replace_its_own_source(fine, tmp_path):
    fine.sr.to_zarr(tmp_path / "a.zarr")
    xr.open_zarr(tmp_path / "a.zarr").isel(x=slice(100, None)).sr.to_zarr(tmp_path / "a.zarr", overwrite=True)
    assert np.array_equal(xr.open_zarr(tmp_path / "a.zarr").red, fine.red[:, 100:])


def test_a_zip_file_is_refused(fine, tmp_path):
    with pytest.raises(InputError, match="Write a folder"):
        fine.sr.to_zarr(zarr.storage.ZipStore(tmp_path / "a.zip", mode="w"))


def test_cog(fine, tmp_path):
    fine.sr.to_cog(tmp_path / "a.tif")
    with rasterio.open(tmp_path / "a.tif") as file:
        assert (file.crs.to_epsg(), file.transform, list(file.descriptions)) == (32631, TRANSFORM, BANDS)
        assert np.array_equal(file.read(), pixels(fine), equal_nan=True)
        assert np.isnan(file.nodata)
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert file.overviews(1)
        assert file.tags()["model_sha256"] == fine.attrs["model_sha256"]
    with pytest.raises(OutputExistsError):
        fine.sr.to_cog(tmp_path / "a.tif")
    fine[["clear_revisits"]].expand_dims("time").sr.to_cog(tmp_path / "a.tif", overwrite=True)
    with rasterio.open(tmp_path / "a.tif") as file:
        assert np.array_equal(file.read(1), fine.clear_revisits)
    with pytest.raises(InputError, match="isel"):
        xr.concat([fine, fine], "time").sr.to_cog(tmp_path / "b.tif")
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]


def test_geozarr_attributes(fine, tmp_path):
    fine.sr.to_zarr(tmp_path / "a.zarr", zarr_format=3)
    stored = xr.open_zarr(tmp_path / "a.zarr")
    for attrs in (stored.attrs, stored.red.attrs):
        assert {convention["name"] for convention in attrs["zarr_conventions"]} == {"proj", "spatial"}
        assert (attrs["proj:code"], Affine(*attrs["spatial:transform"])) == ("EPSG:32631", TRANSFORM)
        assert (attrs["spatial:dimensions"], attrs["spatial:shape"]) == (["y", "x"], [40, 1200])
        assert attrs["spatial:bbox"] == list(fine.rio.bounds())


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_packed_to_16_bits(fine, tmp_path, zarr_format):
    fine = fine.copy(deep=True)
    fine.red[20, :3], fine.nir[:, 1024:] = [-0.05, 0, 9], np.nan
    fine.sr.to_zarr(tmp_path / "a.zarr", pack=True, zarr_format=zarr_format)
    stored = xr.open_zarr(tmp_path / "a.zarr")
    assert zarr.open_array(tmp_path / "a.zarr/red").dtype == np.uint16
    assert np.allclose(pixels(stored), pixels(fine).clip(max=6.3534), rtol=0, atol=5.1e-5, equal_nan=True)
    xr.testing.assert_equal(stored.days_from_target, fine.days_from_target)
    with pytest.raises(InputError, match="without packing"):
        (255 * fine[BANDS]).sr.to_zarr(tmp_path / "b.zarr", pack=True)


def test_overviews_are_means_on_grids_that_nest(fine, tmp_path):
    fine = fine.isel(x=slice(1199))
    fine.sr.to_zarr(tmp_path / "a.zarr", overviews=True)
    stored, expected = xr.open_zarr(tmp_path / "a.zarr"), fine[BANDS]
    xr.testing.assert_equal(stored, fine)
    levels = stored.attrs["multiscales"]["layout"]
    assert [level["asset"] for level in levels] == [".", "overviews/2", "overviews/4", "overviews/8"]
    for number, level in enumerate(levels[1:], 1):
        overview = xr.open_zarr(tmp_path / "a.zarr", group=level["asset"])
        expected = expected.coarsen(y=2, x=2, boundary="pad").mean()
        assert np.allclose(pixels(overview), pixels(expected), equal_nan=True)
        assert overview.rio.transform() == Affine(*level["spatial:transform"]) == TRANSFORM * Affine.scale(2**number)
        assert overview.rio.crs == "EPSG:32631"


def test_a_large_write_is_bundled_by_block_and_nothing_is_computed_twice(tmp_path, monkeypatch):
    cube = cubesr.open_sentinel2([item(tmp_path, f"d{day}", texture(2, 4200), day=day) for day in (0, 5)])
    fine, started = cube.sr.upscale("bicubic"), []
    selections, compose = [], Selector.compose
    monkeypatch.setattr(Selector, "compose", lambda *arguments: selections.append(1) or compose(*arguments))
    with dask.config.set(num_workers=2), Callback(pretask=lambda key, *_: started.append(str(key))):
        cube.sr.upscale("bicubic").sr.to_zarr(tmp_path / "a.zarr")
    assert len(selections) == 5
    assert not [key for key in started if "select" in key or "upscale" in key]
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "a.zarr"), fine)
