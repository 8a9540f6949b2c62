"""COGs, as GDAL, pystac and ``open_archive`` read them."""

import itertools
import json
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pystac
import pytest
import rasterio
import rasterio.shutil
import rioxarray
import xarray as xr
from helpers import BANDS, TARGET, as_cube, clear_scl, cover, files_of, pixels, revisits
from rasterio.enums import ColorInterp, MaskFlags

import cubesr
from cubesr.errors import InputError, OutputExistsError
from cubesr.io.writers import cog
from cubesr.io.writers.staging import Staging
from cubesr.sensors import BANDS_20M

DAYS = [TARGET, "2023-06-20"]
LAYERS = ("target_hidden", "clear_revisits", "days_from_target")


@pytest.fixture(scope="module")
def series():
    """Two dates, of which the first has a cloud and the second is redder, with a hole in both."""
    frames = revisits(2, 24, 270)
    frames[1, 0] += 0.03
    scl = clear_scl(frames)
    cover(frames, scl, np.s_[0, 8:16, 100:140])
    frames[..., :3, :5] = np.nan
    return as_cube(frames, scl=scl).sr.upscale("bicubic", target=DAYS).compute()


@pytest.fixture
def fine(series):
    return series.isel(time=0)


def write(image, path, **options):
    image.sr.to_cog(path, progress=False, **options)
    return path


def read(path):
    with rasterio.open(path) as file:
        return file.read()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def with_reader(image, read_block):
    lazy = image.chunk(x=1024)
    return lazy.assign(red=lazy.red.copy(data=lazy.red.data.map_blocks(read_block, meta=lazy.red.data._meta)))


def test_a_cog_with_its_layers_and_dates(fine, tmp_path):
    with rasterio.open(write(fine, tmp_path / "a.tif")) as file:
        assert (file.crs, file.transform, list(file.descriptions)) == (fine.rio.crs, fine.rio.transform(), BANDS)
        assert np.array_equal(file.read(), pixels(fine), equal_nan=True)
        assert np.isnan(file.nodata)
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert file.overviews(1)
        assert file.tags()["model_sha256"] == fine.attrs["model_sha256"]
        assert (file.tags()["time"][:10], file.tags()["dates"]) == (TARGET, ",".join(DAYS))
        share = fine.target_hidden.where(fine.red.notnull()).mean()
        assert float(file.tags()["filled_share"]) == pytest.approx(float(share), rel=1e-3)
    with rasterio.open(tmp_path / "a.quality.tif") as file:
        assert file.descriptions == LAYERS
        layers = file.read(masked=True).astype(float).filled(np.nan)
        assert np.array_equal(layers, fine[list(LAYERS)].to_dataarray(), equal_nan=True)
    assert names_in(tmp_path) == ["a.quality.tif", "a.stac.json", "a.tif"]

    write(fine[["target_hidden"]], tmp_path / "a.tif", overwrite=True)
    assert read(tmp_path / "a.tif").dtype == "uint8"
    assert np.array_equal(read(tmp_path / "a.tif")[0], fine.target_hidden)
    assert names_in(tmp_path) == ["a.stac.json", "a.tif"]


def test_the_expected_error_keeps_its_fractions(fine, tmp_path):
    write(fine.assign(uncertainty=fine.red / 50), tmp_path / "a.tif")
    assert np.array_equal(read(tmp_path / "a.quality.tif")[3], fine.red / 50, equal_nan=True)


def test_true_colour_has_a_mask_and_one_stretch_for_a_series(series, tmp_path):
    renamed = series[["nir", "blue", "green", "red"]].rename(red="B04", green="B03", blue="B02")
    write(renamed, tmp_path, true_colour=True)
    with rasterio.open(tmp_path / f"{TARGET}.tif") as file:
        assert (file.dtypes, file.descriptions) == (("uint8",) * 3, ("B04", "B03", "B02"))
        assert file.colorinterp == (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
        assert file.mask_flag_enums[0] == [MaskFlags.per_dataset]
        assert np.array_equal(file.dataset_mask() > 0, series.red[0].notnull())
    values = pixels(series)[:3].swapaxes(0, 1)
    shown = np.array([read(tmp_path / f"{day}.tif") for day in DAYS])[np.isfinite(values)]
    by_value = shown[np.argsort(values[np.isfinite(values)])].astype(int)
    assert (np.diff(by_value) >= 0).all()
    assert by_value[-1] == 255 > 2 * by_value[0]


def test_sixteen_bits_carry_their_scale(fine, tmp_path):
    classes = xr.full_like(fine.red, 11, "uint8")
    with rasterio.open(write(fine.assign(scl=classes), tmp_path / "a.tif", pack=True)) as file:
        assert file.dtypes[0] == "uint16"
        values = file.read(masked=True) * np.reshape(file.scales, (-1, 1, 1)) + np.reshape(file.offsets, (-1, 1, 1))
    assert np.allclose(values[:4].filled(np.nan), pixels(fine), rtol=0, atol=5.1e-5, equal_nan=True)
    assert (values[4] == 11).all()


@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        ("uint8", {}),
        ("int16", {"nodata": -1}),
        ("int32", {"_FillValue": 7}),
        ("uint16", {"scale_factor": 1e-4, "add_offset": -0.1, "_FillValue": 0}),
    ],
)
def test_integers_stay_as_they_are(dtype, attrs, tmp_path):
    marker = attrs.get("nodata", attrs.get("_FillValue"))
    numbers = (revisits(1, 9, 9) * (500 if dtype == "uint8" else 1e4) + 1000 * (dtype != "uint8")).astype(dtype)
    numbers[..., 0, 0] = marker or 0
    image = as_cube(numbers)
    for band in BANDS:
        image[band].attrs |= attrs
    with rasterio.open(write(image, tmp_path / "a.tif")) as file:
        assert (file.dtypes[0], file.nodata) == (dtype, marker)
        assert (file.scales[3], file.offsets[3]) == (attrs.get("scale_factor", 1), attrs.get("add_offset", 0))
        assert np.array_equal(file.read(), numbers[0])
        assert ColorInterp.alpha not in file.colorinterp


def test_ten_bands_keep_their_names_and_open_as_an_archive_of_four(fine, tmp_path):
    ten = fine.assign({band: fine.nir / (2 + number) for number, band in enumerate(BANDS_20M)})
    with rasterio.open(write(ten, tmp_path / "a.tif")) as file:
        assert file.descriptions == (*BANDS, *BANDS_20M)
        assert np.array_equal(file.read(10), ten.swir22, equal_nan=True)
    item = json.loads((tmp_path / "a.stac.json").read_text())
    names = [band["common_name"] for band in item["assets"]["image"]["eo:bands"]]
    assert names == [*BANDS, "rededge", "rededge", "rededge", "nir08", "swir16", "swir22"]
    for source in ("a.tif", "a.stac.json"):
        archive = cubesr.open_archive(tmp_path / source).sel(x=fine.x.values, y=fine.y.values)
        assert np.array_equal(pixels(archive)[:, 0], pixels(fine), equal_nan=True)


@pytest.mark.parametrize("pack", [False, True])
def test_a_series_is_a_valid_collection_that_can_be_moved_and_read(series, tmp_path, pack):
    folder = write(series, tmp_path / "days", pack=pack).rename(tmp_path / "moved")
    assert json.loads((folder / "collection.json").read_text())["extent"]["spatial"]["bbox"][0] == pytest.approx(
        series.rio.transform_bounds(4326), abs=1e-6
    )
    for path in folder.glob("*.json"):
        pystac.validation.validate_dict(json.loads(path.read_text()))
    items = list(pystac.read_file(folder / "collection.json").get_items())
    assert [item.properties["cubesr:dates"] for item in items] == [",".join(DAYS), DAYS[1]]
    for source, expected in [(folder, series), (folder / f"{TARGET}.stac.json", series.isel(time=[0]))]:
        archive = cubesr.open_archive(source).sel(x=series.x, y=series.y)
        assert np.array_equal(archive.time, expected.time)
        assert np.allclose(pixels(archive), pixels(expected), rtol=0, atol=5.1e-5 * pack, equal_nan=True)


def test_dates_out_of_order_keep_their_names(series, tmp_path):
    write(series.isel(time=[1, 0]), tmp_path)
    assert np.array_equal(read(tmp_path / f"{TARGET}.tif"), pixels(series)[:, 0], equal_nan=True)


def test_an_item_across_the_antimeridian(fine, tmp_path):
    moved = fine.assign_coords(x=fine.x + 419_000, y=fine.y + 3_100_000).rio.write_crs(32760)
    item = json.loads(write(moved, tmp_path / "a.tif").with_suffix(".stac.json").read_text())
    pystac.validation.validate_dict(item)
    assert (round(item["bbox"][0]), round(item["bbox"][2]), item["geometry"]["type"]) == (180, -180, "MultiPolygon")


def test_a_new_series_replaces_the_old_one_and_nothing_else(series, tmp_path):
    (tmp_path / "thesis.tif").write_text("mine")
    write(series, tmp_path)
    with pytest.raises(OutputExistsError, match="overwrite"):
        write(series.isel(time=[1]), tmp_path)
    write(series[BANDS].isel(time=[1]), tmp_path, overwrite=True)
    assert names_in(tmp_path) == [f"{DAYS[1]}.stac.json", f"{DAYS[1]}.tif", "collection.json", "thesis.tif"]


@pytest.mark.parametrize(("theirs", "path"), [("collection.json", ""), ("out", "out"), ("a.tif/notes", "a.tif")])
def test_other_things_are_never_replaced(series, tmp_path, theirs, path):
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("{}")
    with pytest.raises(OutputExistsError, match="something else"):
        write(series.isel(time=[0]), tmp_path / path, overwrite=True)
    assert files_of(tmp_path) == {theirs: b"{}"}


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda fine: xr.concat([fine, fine], "time"), {}, "Give a folder"),
        (lambda fine: xr.concat([fine, fine], "model"), {}, "model.*isel"),
        (lambda fine: fine.drop_vars("blue"), {"true_colour": True}, r"lack \['blue'\]"),
        (lambda fine: fine, {"true_colour": True, "pack": True}, "Choose one"),
        (lambda fine: fine.isel(x=slice(4), y=slice(4)), {}, "no-data|valid"),
        (lambda fine: (0 * fine.clear_revisits).assign_attrs(nodata=0), {}, "no-data"),
        (lambda fine: fine.assign_attrs(cubesr_complete=False), {}, "unfinished"),
    ],
)
def test_what_cannot_be_written_leaves_nothing(fine, tmp_path, spoil, options, message):
    with pytest.raises(InputError, match=message):
        write(spoil(fine), tmp_path / "a.tif", **options)
    assert not names_in(tmp_path)


@pytest.mark.parametrize("share", [0.001, 0.3, 0.9, 0.9999])
def test_a_disk_that_fills_late_keeps_the_old_files(fine, tmp_path, monkeypatch, share):
    """The limit on a file's size makes GDAL's own writes fail, as a full disk does."""
    fine = fine[BANDS]
    path, copy, computed = write(fine, tmp_path / "a.tif"), rasterio.shutil.copy, []
    before, limits = files_of(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    new = with_reader(fine.assign_attrs(model="changed"), lambda block: computed.append(1) or block)

    def copy_to_a_full_disk(*args, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * len(before["a.tif"])), limits[1]))
        try:
            copy(*args, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(rasterio.shutil, "copy", copy_to_a_full_disk)
        with pytest.raises(OSError, match="nothing was replaced"):
            write(new, path, overwrite=True)
    assert {name: (tmp_path / name).read_bytes() for name in before} == before
    computed.clear()
    assert b"changed" in write(new, path, overwrite=True).read_bytes()
    assert not computed


def test_a_file_that_opens_with_other_pixels_is_noticed(fine, tmp_path, monkeypatch):
    other = write(fine[BANDS] * 2, tmp_path / "other.tif")
    monkeypatch.setattr(rasterio.shutil, "copy", lambda source, target, **options: shutil.copy(other, target))
    with pytest.raises(OSError, match="other pixels"):
        write(fine[BANDS], tmp_path / "a.tif")
    assert not (tmp_path / "a.tif").exists()


def test_a_second_writer_is_refused_while_the_first_lives(fine, tmp_path):
    started, go_on = threading.Event(), threading.Event()
    to_zarr = cog.to_zarr

    def slowly(*args, **options):
        started.set()
        assert go_on.wait(60)
        to_zarr(*args, **options)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(cog, "to_zarr", slowly)
        first = pool.submit(write, fine, tmp_path / "a.tif")
        assert started.wait(60)
        patch.undo()
        try:
            with pytest.raises(OutputExistsError, match="Another job"):
                write(fine[BANDS] * 2, tmp_path / "a.tif", overwrite=True)
        finally:
            go_on.set()
        assert np.array_equal(read(first.result()), pixels(fine), equal_nan=True)


class Killed(BaseException):
    pass


@contextmanager
def killed_after(changes):
    """Every later renaming or deletion fails, once the files are being published."""
    counter, commit = itertools.count(), Staging.commit

    def guard(original):
        def change(*args, **options):
            if next(counter) >= changes:
                raise Killed
            return original(*args, **options)

        return change

    def commit_until_killed(*args):
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, guard(getattr(os, name)))
        commit(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Staging, "commit", commit_until_killed)
        with pytest.raises(Killed):
            yield


@pytest.fixture(scope="module")
def old_and_new(series, tmp_path_factory):
    """A small series, and a folder with it as "new/s", and with an earlier one as "old/s"."""
    small, folder = series[["red"]].isel(x=slice(30, 40), y=slice(30, 40)), tmp_path_factory.mktemp("series")
    write(small.assign_coords(time=small.time + np.timedelta64(5, "D")), folder / "old/s")
    write(2 * small, folder / "new/s")
    return 2 * small, folder


@pytest.mark.parametrize(
    ("overwrite", "changes"), [(False, n) for n in (0, 1, 3, 5, 8)] + [(True, n) for n in (2, 6, 8, 12)]
)
def test_a_killed_series_never_mixes_old_and_new_and_the_rerun_ends_it(old_and_new, tmp_path, overwrite, changes):
    image, both = old_and_new
    old, new = files_of(shutil.copytree(both / "old/s", tmp_path / "old/s")), files_of(both / "new/s")
    folder = tmp_path / ("old/s" if overwrite else "s")
    with killed_after(changes):
        write(image, folder, overwrite=overwrite)
    left = {name: content for name, content in files_of(folder).items() if "partial" not in name}
    assert left.items() <= old.items() or left.items() <= new.items()
    assert ("collection.json" in left) == (overwrite or left == new)
    write(image, folder, overwrite=overwrite)
    assert files_of(folder) == new


def test_an_image_that_is_read_from_a_half_replaced_cog_is_refused(fine, tmp_path):
    path = write(fine[BANDS], tmp_path / "a.tif")
    with killed_after(1):
        write(2 * fine[BANDS], path, overwrite=True)
    with pytest.raises(InputError, match="open the image anew"):
        write(rioxarray.open_rasterio(path), path, overwrite=True, pack=True)
    assert np.array_equal(read(path), 2 * pixels(fine), equal_nan=True)


def test_what_a_gis_saved_for_the_old_file_goes_with_it(fine, tmp_path):
    path = write(fine[BANDS], tmp_path / "a.tif")
    with rasterio.open(path) as file:
        file.stats(indexes=[1])
    assert "a.tif.aux.xml" in names_in(tmp_path)
    write(2 * fine[BANDS], path, overwrite=True)
    assert names_in(tmp_path) == ["a.stac.json", "a.tif"]


def test_a_failed_write_blocks_no_other(fine, tmp_path):
    def fail(block):
        raise OSError("read failed")

    with pytest.raises(OSError, match="read failed"):
        write(with_reader(fine * 2, fail), tmp_path / "a.tif")
    assert np.array_equal(read(write(fine, tmp_path / "a.tif")), pixels(fine), equal_nan=True)
    assert names_in(tmp_path) == ["a.quality.tif", "a.stac.json", "a.tif"]
