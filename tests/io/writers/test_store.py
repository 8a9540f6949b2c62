import hashlib
import json
import shutil
import subprocess

import dask
import fsspec
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from affine import Affine
from dask.callbacks import Callback
from helpers import BANDS, TARGET, as_cube, files_of, item, pixels, revisits, texture

import cubesr
from cubesr.errors import InputError, OutputExistsError
from cubesr.inference.runner import Runner
from cubesr.io.writers.layout import open_overviews
from cubesr.models.checkpoint import SHIPPED
from cubesr.revisits.mosaic import Selector

TRANSFORM = Affine(2.5, 0, 400_000, 0, -2.5, 5_000_000)


@pytest.fixture(scope="module")
def fine():
    frames = revisits(2, 10, 300)
    frames[:, :, :2, :3] = np.nan
    return as_cube(frames).sr.upscale("bicubic", target=TARGET).compute()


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
    assert json.loads(attrs["cubesr_options"]) == {"revisits": 2, "target": TARGET, "precision": "auto", "max_days": 90}
    assert (attrs["cubesr_format"], attrs["cubesr_version"]) == (3, cubesr.__version__)
    assert str(town.parent) not in str(attrs)


@pytest.mark.parametrize(
    "make",
    [
        lambda cube: cube,
        lambda cube: cube.sr.select_revisits(),
        lambda cube: cube.sr.upscale("bicubic"),
        lambda cube: cube.sr.upscale("bicubic", target=[TARGET, "2023-06-20"]),
        lambda cube: cube.sr.upscale("bicubic", target=TARGET).isel(x=slice(5, 60, 2)).chunk(x=7),
    ],
)
def test_any_result_can_be_written(town, tmp_path, make):
    result = make(cubesr.open_sentinel2(town, datetime="2023-06-10/2023-06-20").isel(x=slice(20), y=slice(20)))
    result.sr.to_zarr(tmp_path / "a.zarr", progress=False)
    stored = xr.open_zarr(tmp_path / "a.zarr")
    xr.testing.assert_equal(stored, result)
    assert stored.rio.transform() == result.rio.transform(recalc=True)


def test_data_array_is_written_band_by_band(fine, tmp_path):
    fine[BANDS].to_dataarray("band").sr.to_zarr(tmp_path / "a.zarr")
    assert np.array_equal(pixels(xr.open_zarr(tmp_path / "a.zarr")), pixels(fine), equal_nan=True)


def test_network_runs_once_for_all_variables_with_a_progress_bar(tmp_path, monkeypatch, capsys):
    calls, forward = [], Runner.map
    monkeypatch.setattr(
        Runner, "map", lambda self, tiles, *a, **k: calls.append(len(tiles)) or forward(self, tiles, *a, **k)
    )
    as_cube(revisits(2, 4, 600)).sr.upscale("bicubic").sr.to_zarr(tmp_path / "a.zarr")
    assert sum(calls) == 3
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["path", "url", "object"])
def test_overwrites_only_when_asked(fine, tmp_path, kind):
    fine = fine[["red", "nir"]]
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
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    bucket = fsspec.get_mapper(f"memory://{tmp_path}")
    bucket["thesis.txt"] = b"mine"
    with pytest.raises(OutputExistsError):
        fine.sr.to_zarr(f"memory://{tmp_path}", overwrite=overwrite)
    assert dict(bucket) == {"thesis.txt": b"mine"}


def test_failed_overwrite_keeps_the_old_store(fine, tmp_path):
    fine.sr.to_zarr(tmp_path / "a.zarr")
    with pytest.raises(InputError, match="unscaled"):
        (as_cube(revisits(1, 4, 60)).chunk() * 1e4).sr.upscale("bicubic").sr.to_zarr(
            tmp_path / "a.zarr", overwrite=True
        )
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "a.zarr"), fine)
    fine[["red"]].sr.to_zarr(tmp_path / "a.zarr", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]


@pytest.mark.parametrize("url", ["{}/a.zarr", "memory://{}/a.zarr"])
def test_a_store_can_replace_its_own_source(fine, tmp_path, url):
    fine[["red", "target_hidden"]].sr.to_zarr(url := url.format(tmp_path))
    xr.open_zarr(url).isel(x=slice(100, None)).sr.to_zarr(url, overwrite=True, overviews=True)
    assert np.array_equal(xr.open_zarr(url).red, fine.red[:, 100:])


@pytest.mark.parametrize("url", ["{}/a.zarr", "memory://{}/a.zarr"])
@pytest.mark.parametrize("foreign", [2, 3, "notes.txt", "red/scene.tif", "photos/2023/1"])
def test_a_store_that_holds_other_groups_or_files_is_not_replaced(fine, tmp_path, url, foreign):
    fine[["red"]].sr.to_zarr(url := url.format(tmp_path), zarr_format=3 if foreign == 3 else 2)
    files = fsspec.get_mapper(url)
    if isinstance(foreign, str):
        files[foreign] = b"mine"
    else:
        fine[["nir"]].to_zarr(url, group="s2", mode="a", zarr_format=foreign, consolidated=False)
    before = dict(files)
    with pytest.raises(OutputExistsError, match="never replaced"):
        fine.sr.to_zarr(url, overwrite=True)
    assert dict(files) == before


def test_a_file_that_arrives_during_an_overwrite_is_kept(fine, tmp_path):
    def add_file(block):
        (tmp_path / "notes.txt").write_text("mine")
        return block

    fine.sr.to_zarr(tmp_path)
    (tmp_path / ".DS_Store").touch()
    red = fine.red.chunk().data.map_blocks(add_file, meta=np.empty((0, 0), "f4"))
    with pytest.raises(OutputExistsError, match=r"notes\.txt"):
        fine.assign(red=fine.red.copy(data=2 * red)).sr.to_zarr(tmp_path, overwrite=True)
    xr.testing.assert_equal(xr.open_zarr(tmp_path), fine)


def test_a_zip_file_is_refused(fine, tmp_path):
    with pytest.raises(InputError, match="Write a folder"):
        fine.sr.to_zarr(zarr.storage.ZipStore(tmp_path / "a.zip", mode="w"))


@pytest.mark.parametrize("name", ["a.zarr?sig=DUMMYTOKEN", "a[1].zarr", "*.zarr"])
def test_an_address_with_a_token_or_a_pattern_is_refused(fine, name):
    with pytest.raises(InputError, match="storage_options") as caught:
        fine.sr.to_zarr(f"memory://cubes/{name}")
    assert "DUMMYTOKEN" not in str(caught.value)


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


@pytest.mark.parametrize("options", [{}, {"pack": True, "zarr_format": 2}])
def test_overviews_are_means_on_grids_that_nest(fine, tmp_path, options):
    fine = fine.isel(x=slice(1199))
    fine.sr.to_zarr(tmp_path / "a.zarr", overviews=True, **options)
    tree, expected = xr.open_datatree(tmp_path / "a.zarr", engine="zarr"), fine[BANDS]
    xr.testing.assert_allclose(tree.to_dataset(), fine, atol=6e-5)
    levels = tree.attrs["multiscales"]["layout"]
    assert [level["asset"] for level in levels] == ["/", "overviews/2", "overviews/4", "overviews/8"]
    for number, (level, opened) in enumerate(zip(levels[1:], open_overviews(tmp_path / "a.zarr"), strict=True), 1):
        overview = tree[level["asset"]].red
        expected = expected.coarsen(y=2, x=2, boundary="pad").mean()
        assert np.allclose(pixels(opened), pixels(expected), atol=2e-4 if options else 0, equal_nan=True)
        assert np.array_equal(overview, opened.red, equal_nan=True)
        assert overview.rio.transform() == Affine(*level["spatial:transform"]) == TRANSFORM * Affine.scale(2**number)
        assert (overview.rio.crs, opened.red.dims) == ("EPSG:32631", ("y", "x"))


def test_an_overview_is_an_image_like_any_other(fine, tmp_path):
    fine[BANDS].sr.to_zarr(tmp_path / "a.zarr", overviews=True)
    overview = xr.open_zarr(tmp_path / "a.zarr", group="overviews/4")
    overview.sr.to_cog(tmp_path / "a.tif")
    with rasterio.open(tmp_path / "a.tif") as file:
        assert (file.crs, file.transform) == (fine.rio.crs, TRANSFORM * Affine.scale(4))
        assert np.array_equal(file.read(file.descriptions.index("red") + 1), overview.red, equal_nan=True)


def test_classes_and_coordinates_in_floats_are_neither_packed_nor_averaged(fine, tmp_path):
    image = fine[["red"]].assign(scl=0 * fine.red + 9).assign_coords(height=(0 * fine.red + 100.123).variable)
    image.sr.to_zarr(tmp_path, pack=True, overviews=True)
    xr.testing.assert_equal(xr.open_zarr(tmp_path).scl.variable, image.scl.variable)
    xr.testing.assert_equal(xr.open_zarr(tmp_path).height.variable, image.height.variable)
    assert not {"scl", "height"} & set(open_overviews(tmp_path)[0].variables)


@pytest.mark.parametrize("series", [False, True])
def test_gdal_attaches_the_overviews(fine, tmp_path, series):
    version = shutil.which("gdalinfo") and subprocess.check_output(["gdalinfo", "--version"], text=True)
    if not version or tuple(map(int, version.split()[1].split(".")[:2])) < (3, 13):
        pytest.skip("needs gdalinfo 3.13 or later on the PATH")
    fine.sr.to_zarr(tmp_path / "a.zarr", overviews=True, append=series, pack=series)
    for band in ("red", "nir"):
        command = ["gdalinfo", "-json", f'ZARR:"{tmp_path}/a.zarr":/{band}']
        info = json.loads(subprocess.check_output(command))
        assert [overview["size"] for overview in info["bands"][0]["overviews"]] == [[600, 20], [300, 10], [150, 5]]
        assert Affine.from_gdal(*info["geoTransform"]) == TRANSFORM


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("marker", ["nodata", "_FillValue"])
def test_integers_stay_integers(tmp_path, zarr_format, marker):
    values = np.resize(np.array([10, 255, 20, 40], "uint8"), (2, 4, 2, 400))
    image = as_cube(values)[["red"]]
    image.red.attrs[marker] = 255
    for step in range(2):
        image.isel(time=[step]).sr.to_zarr(tmp_path, overviews=True, pack=True, append=True, zarr_format=zarr_format)
    stored = xr.open_groups(tmp_path, engine="zarr", mask_and_scale=False)
    assert stored["/"].red.dtype == stored["/overviews/2"].red.dtype == np.uint8
    assert np.array_equal(stored["/"].red, image.red)
    assert np.array_equal(stored["/overviews/2"].red, np.resize([10, 30], (2, 1, 200)))


@pytest.mark.parametrize("options", [{}, {"pack": True, "zarr_format": 3}])
def test_a_result_without_a_valid_pixel_is_not_stored(fine, tmp_path, options):
    empty = fine.assign(fine[BANDS].where(False)).chunk()
    with pytest.raises(InputError, match=r"no valid pixel.*no clear observation within max_days"):
        empty.sr.to_zarr(tmp_path / "a.zarr", **options)
    assert not list(tmp_path.iterdir())
    fine.sr.to_zarr(tmp_path / "a.zarr", append=True, **options)
    before = files_of(tmp_path)
    with pytest.raises(InputError, match=r"no valid pixel.*Every band"):
        empty.drop_attrs(deep=False).sr.to_zarr(tmp_path / "a.zarr", overwrite=True, **options)
    assert files_of(tmp_path) == before
    empty.assign_coords(time=fine.time + np.timedelta64(1, "D")).sr.to_zarr(tmp_path / "a.zarr", append=True)
    assert xr.open_zarr(tmp_path / "a.zarr").red.notnull().any(["y", "x"]).values.tolist() == [True, False]


def test_a_large_write_is_bundled_by_block_and_nothing_is_computed_twice(tmp_path, monkeypatch):
    cube = cubesr.open_sentinel2([item(tmp_path, f"d{day}", texture(2, 4200), day=day) for day in (0, 5)])
    fine, started = cube.sr.upscale("bicubic"), []
    selections, compose = [], Selector.compose
    monkeypatch.setattr(Selector, "compose", lambda *arguments: selections.append(1) or compose(*arguments))
    with dask.config.set(num_workers=2), Callback(pretask=lambda key, *_: started.append(str(key))):
        cube.sr.upscale("bicubic").sr.to_zarr(tmp_path / "a.zarr")
    assert len(selections) == 5
    assert not [key for key in started if "upscale" in key and "write" not in key]
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "a.zarr"), fine)


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", [object, str])
def test_text_along_time_is_appended_and_copied_whole(tmp_path, zarr_format, dtype):
    cube = as_cube(revisits(2, 4, 4))
    for step, name in enumerate(["ab", "longer"]):
        date = cube.isel(time=[step]).assign_coords(id=("time", np.array([name], dtype)))
        date.sr.to_zarr(tmp_path / "a.zarr", append=True, zarr_format=zarr_format)
    xr.open_zarr(tmp_path / "a.zarr").sr.to_zarr(tmp_path / "b.zarr")
    assert xr.open_zarr(tmp_path / "b.zarr")["id"].values.tolist() == ["ab", "longer"]
