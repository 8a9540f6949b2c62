"""Writes that are interrupted and go on, or add dates."""

import json
import shutil
import signal
import subprocess
import sys
from functools import cache

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import BANDS, TARGET, as_cube, files_of, item, no_computing, pixels, revisits, texture

import cubesr
from cubesr.cli import main
from cubesr.errors import InputError, OutputExistsError
from cubesr.inference.runner import Runner
from cubesr.io.writers import cells
from cubesr.io.writers.storage import Folder
from cubesr.sensors import BANDS_20M

CUBE = as_cube(revisits(4, 2, 1100))
DAYS = ["2023-06-15", "2023-06-20T10:30", "2023-06-25", "2023-06-30"]


def result(cube=CUBE, **options):
    return cube.sr.upscale(**{"model": "bicubic", "target": TARGET} | options)


@cache
def computed(*days, width=6):
    """The result for the first ``width`` columns, in memory."""
    return result(CUBE.isel(x=slice(width)), target=list(days) if len(days) > 1 else days[0], geometry="own").compute()


def write(image, store, **options):
    image.sr.to_zarr(store, progress=False, **options)


class Interrupted(BaseException):
    pass


@pytest.fixture
def fail_cell(monkeypatch):
    """Gives a function that names cells. A write is interrupted once it has written all of their level but those."""
    failing, skipped, write_cell, run = set(), [], cells._write_cell, cells.run

    def write_or_skip(shared, cell, *rest):
        return skipped.append(cell) if cell in failing else write_cell(shared, cell, *rest)

    def run_until_interrupted(*args, **options):
        skipped.clear()
        results = run(*args, **options)
        if skipped:
            raise Interrupted
        return results

    monkeypatch.setattr(cells, "_write_cell", write_or_skip)
    monkeypatch.setattr(cells, "run", run_until_interrupted)
    return lambda *names: failing.clear() or failing.update(names)


@pytest.mark.parametrize("options", [{}, {"zarr_format": 3}, {"pack": True}, {"pack": True, "zarr_format": 3}])
def test_an_unfinished_store_says_so_and_only_the_rest_is_done(tmp_path, fail_cell, monkeypatch, options):
    fail_cell("1-0-1")
    with pytest.raises(Interrupted):
        write(result(), tmp_path, **options)
    stored = xr.open_zarr(tmp_path)
    assert stored.attrs["cubesr_complete"] is False
    assert np.isnan(pixels(stored)[..., 2048:4096]).all()
    missing = np.isnan(stored.red.values[0, ::1024]).tolist()
    assert not missing[0]

    fail_cell()
    tiles, original = [], Runner.map
    monkeypatch.setattr(Runner, "map", lambda self, some, *a, **k: tiles.extend(some) or original(self, some, *a, **k))
    write(result(CUBE.copy(deep=True)), tmp_path, **options)
    assert len(tiles) == sum(missing)
    stored = xr.open_zarr(tmp_path)
    assert stored.attrs["cubesr_complete"] is True
    assert np.allclose(pixels(stored), pixels(computed(TARGET, width=None)), rtol=0, atol=6e-5)
    with no_computing():
        write(result(), tmp_path, **options)


def test_other_inputs_weights_or_options_are_refused(tmp_path, fail_cell):
    fail_cell("1-0-1")
    with pytest.raises(Interrupted):
        write(result(), tmp_path / "a.zarr")
    fail_cell()
    before, edited = files_of(tmp_path), CUBE.copy(deep=True)
    edited.nir[2, 1, 700] += 1e-4
    others = [result(edited), result(model="sen4x-lite"), result(target=DAYS[2]), result(revisits=2), result()[BANDS]]
    for other, options in [*((other, {}) for other in others), (result(), {"pack": True})]:
        with pytest.raises(OutputExistsError, match=r"unfinished.*other inputs"):
            write(other, tmp_path / "a.zarr", **options)
    assert files_of(tmp_path) == before
    write(others[2], tmp_path / "a.zarr", overwrite=True)
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "a.zarr"), others[2])


def test_a_source_file_that_changed_is_another_input(tmp_path):
    items = [item(tmp_path, f"day-{day}", texture(8, 8), day=day) for day in (0, 5)]
    for _ in range(2):
        write(result(cubesr.open_sentinel2(items)), tmp_path / "a.zarr")
    (tmp_path / "day-5/B04.tif").touch()
    with pytest.raises(OutputExistsError):
        write(result(cubesr.open_sentinel2(items)), tmp_path / "a.zarr")


KILLED_AFTER_ONE_CELL = """
import os, runpy, signal
from cubesr.io.writers.transaction import Transaction
write = Transaction.write_cell
Transaction.write_cell = lambda *arguments: write(*arguments) or os.kill(os.getpid(), signal.SIGKILL)
runpy.run_module("cubesr", run_name="__main__")
"""


def test_a_killed_command_goes_on(town, tmp_path):
    options = ["--target=2023-06-10", "--target=2023-06-22", "--bbox", "3.002", "55.04", "3.006", "55.042"]
    command = ["upscale", "--model=sen4x-lite", *options, "--quiet", str(town)]
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_ONE_CELL, *command, tmp_path / "broken"])
    assert killed.returncode == -signal.SIGKILL
    assert xr.open_zarr(tmp_path / "broken").attrs["cubesr_complete"] is False
    for name in ("broken", "whole"):
        assert not main([*command, str(tmp_path / name)])
    assert files_of(tmp_path / "broken") == files_of(tmp_path / "whole")


def test_chunks_that_were_lost_meanwhile_are_written_again(tmp_path, fail_cell):
    fail_cell("1-0-1")
    with pytest.raises(Interrupted):
        write(result(), tmp_path)
    fail_cell()
    (tmp_path / "nir/0.0").unlink()
    write(result(), tmp_path)
    xr.testing.assert_equal(xr.open_zarr(tmp_path), computed(TARGET, width=None))


def test_an_overwrite_goes_on(tmp_path, fail_cell):
    write(computed(DAYS[2]), tmp_path)
    fail_cell("1-0-1")
    with pytest.raises(Interrupted):
        write(result(), tmp_path, overwrite=True)
    fail_cell("1-0-0")
    write(result(), tmp_path, overwrite=True)
    xr.testing.assert_equal(xr.open_zarr(tmp_path), computed(TARGET, width=None))


def test_nothing_made_of_an_unfinished_store_is_written(tmp_path, fail_cell):
    fail_cell("1-0-0-1")
    with pytest.raises(Interrupted):
        write(CUBE.chunk(), tmp_path / "a.zarr")
    fail_cell()
    stored = xr.open_zarr(tmp_path / "a.zarr")
    for image in (stored, stored.red.compute(), (2 * stored).drop_attrs(), result(stored), result(stored.compute())):
        with pytest.raises(InputError, match="unfinished"):
            write(image, tmp_path / "b.zarr")
    assert not (tmp_path / "b.zarr").exists()


def test_no_part_of_an_unfinished_store_is_written(tmp_path, fail_cell):
    """Stores of format 2 mark only their root."""
    fail_cell("2-0-0-0")
    with pytest.raises(Interrupted):
        write(CUBE.isel(time=[0]), tmp_path / "3.zarr", overviews=True)
    fail_cell()
    CUBE.assign_attrs(cubesr_complete=False).to_zarr(tmp_path / "2.zarr", zarr_format=2)
    overview = xr.open_zarr(tmp_path / "3.zarr", group="overviews/2")
    loaded_band = xr.open_zarr(tmp_path / "3.zarr", decode_coords="all").red.compute().drop_attrs(deep=False)
    for image in (overview.compute(), overview.red, loaded_band, 2 * xr.open_zarr(tmp_path / "2.zarr").red):
        with pytest.raises(InputError, match="unfinished"):
            write(image, tmp_path / "b.zarr")


@pytest.mark.parametrize("chunks", [{}, None])
@pytest.mark.parametrize("url", ["{}/in.zarr", "memory://{}/in.zarr"])
def test_an_input_that_was_edited_in_place_is_another_input(tmp_path, url, chunks):
    CUBE.isel(x=slice(8)).to_zarr(url := url.format(tmp_path), zarr_format=2)
    for _ in range(2):
        write(result(xr.open_zarr(url, chunks=chunks)), tmp_path / "out.zarr")
    zarr.open_array(f"{url}/red", mode="r+")[:] = 0.2
    with pytest.raises(OutputExistsError):
        write(result(xr.open_zarr(url, chunks=chunks)), tmp_path / "out.zarr")


def test_a_zipped_input_that_was_replaced_is_another_input(tmp_path):
    def copy(scale):
        if scale:
            (scale * CUBE.isel(x=slice(8))).to_zarr(tmp_path / "in", mode="w", zarr_format=2)
            shutil.make_archive(tmp_path / "in", "zip", tmp_path / "in")
        with zarr.storage.ZipStore(tmp_path / "in.zip") as store:
            write(xr.open_zarr(store), tmp_path / "out.zarr")

    copy(1)
    copy(None)
    with pytest.raises(OutputExistsError):
        copy(2)


def test_a_huge_input_is_not_listed(tmp_path, monkeypatch):
    CUBE.isel(x=slice(8)).to_zarr(tmp_path / "in.zarr", zarr_format=2)
    (huge := zarr.open_array(tmp_path / "in.zarr/red")).resize((4, 2, 200_000))
    monkeypatch.setattr(Folder, "describe_files", lambda *_: pytest.fail("listed"))
    lazy = dask.array.from_zarr(huge)[..., :8]
    write(CUBE.red.isel(x=slice(8)).copy(data=lazy), tmp_path / "out.zarr")
    assert np.array_equal(xr.open_zarr(tmp_path / "out.zarr").red, CUBE.red[..., :8])


def test_an_input_that_cannot_be_listed_is_written_but_never_taken_as_unchanged(tmp_path, http_server):
    write(CUBE.isel(x=slice(8)), tmp_path / "in.zarr")
    files = {f"/{key}": content for key, content in files_of(tmp_path).items()}
    url = http_server(
        lambda _, path, __: (200, files[path]) if path in files else (404 if "." in path[8:] else 403, b"")
    )
    write(xr.open_zarr(f"{url}/in.zarr"), tmp_path / "out.zarr")
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "out.zarr"), CUBE.isel(x=slice(8)))
    with pytest.raises(OutputExistsError, match="overwrite=True"):
        write(xr.open_zarr(f"{url}/in.zarr"), tmp_path / "out.zarr")


def test_an_unfinished_append_of_format_2_is_not_replaced_by_an_append(tmp_path):
    write(computed(*DAYS[:2]), tmp_path)
    zarr.open_group(tmp_path).attrs["cubesr_complete"] = False
    (tmp_path / ".cubesr-journal").mkdir()
    (tmp_path / ".cubesr-journal/job").write_text('{"token": "other", "first_step": 1}')
    with pytest.raises(OutputExistsError, match="would be lost"):
        write(computed(DAYS[2]), tmp_path, append=True, overwrite=True)


@pytest.mark.parametrize("chunks", [{"x": 37}, {"x": 1500, "time": 2}, {"x": -1, "y": 3}])
def test_no_chunk_is_written_twice(tmp_path, monkeypatch, chunks):
    keys, original = [], Folder.write
    monkeypatch.setattr(Folder, "write", lambda self, files: keys.extend(files) or original(self, files))
    image = as_cube(revisits(2, 8, 2199))[["red"]]
    write(image.chunk(chunks), tmp_path)
    assert sorted(key for key in keys if key.startswith("red/") and ".z" not in key) == [
        f"red/{step}.0.{column}" for step in range(2) for column in range(3)
    ]
    xr.testing.assert_equal(xr.open_zarr(tmp_path), image)


@pytest.mark.parametrize("options", [{}, {"pack": True, "overviews": True, "zarr_format": 3}])
def test_appended_dates_make_the_series(tmp_path, options):
    write(computed(*DAYS, width=130), tmp_path / "whole", **options)
    write(computed(DAYS[0], width=130).chunk(), tmp_path / "grown", append=True, **options)
    for days in (DAYS[1:3], DAYS[3:], DAYS[3:]):
        write(computed(*days, width=130).chunk(), tmp_path / "grown", append=True)
    whole, groups = (xr.open_groups(tmp_path / name, engine="zarr") for name in ("whole", "grown"))
    assert set(groups) == set(whole)
    for name, group in groups.items():
        xr.testing.assert_equal(group, whole[name])
    grown = groups["/"]
    assert json.loads(grown.attrs["cubesr_options"])["target"] == DAYS
    assert grown.attrs["cubesr_complete"] is True


def test_a_cube_with_its_item_lists_can_be_appended(town, tmp_path):
    cube = cubesr.open_sentinel2(town)
    cube = cube.assign_coords(stac_items=("time", ["[]", *cube.stac_items.values[1:]]))
    write(cube.isel(time=0).assign_coords(stac_items="[]"), tmp_path, append=True)
    write(cube.isel(time=[1, 2]), tmp_path, append=True)
    xr.testing.assert_equal(xr.open_zarr(tmp_path), cube.isel(time=slice(3)))


def test_months_are_appended_in_order(tmp_path):
    cube = as_cube(revisits(3, 2, 4), days=[0, 30, 60])

    def month(*names, max_days=90):
        return result(cube, target=list(names), geometry="own", max_days=max_days)

    write(result(cube, target="2023-06"), tmp_path, append=True)
    write(month("2023-08", "2023-07", max_days=30), tmp_path, append=True)
    stored = xr.open_zarr(tmp_path)
    xr.testing.assert_equal(stored.isel(time=[2, 1]), month("2023-08", "2023-07", max_days=30))
    options = json.loads(stored.attrs["cubesr_options"])
    assert [target[:7] for target in options["target"]] == ["2023-06", "2023-07", "2023-08"]
    assert options["max_days"] == [90, 30, 30]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    ("zarr_format", "encoding"),
    [
        (2, {"dtype": "int16", "scale_factor": 1e-4, "_FillValue": -9999}),
        (3, {"dtype": "uint16", "scale_factor": 1e-4, "add_offset": -0.1, "_FillValue": 0, "chunks": (3, 3, 500)}),
        (2, {"dtype": "float32", "_FillValue": -9999, "chunks": (4, 8, 1500)}),
        (3, {"chunks": (1, 4, 100), "shards": (4, 8, 1000)}),
        (3, {}),
    ],
)
def test_a_series_that_xarray_packed_or_rechunked_is_extended(tmp_path, zarr_format, encoding):
    series = as_cube(revisits(5, 8, 2100))[["red", "nir"]]
    series.red[:, :, 1000:] = np.nan
    series.isel(time=[0, 1]).to_zarr(tmp_path, zarr_format=zarr_format, encoding={"red": encoding})
    series[["nir"]].to_zarr(tmp_path, group="notes", mode="a", zarr_format=zarr_format)
    write(series.isel(time=[2, 3, 4]).chunk(time=1), tmp_path, append=True)
    xr.testing.assert_allclose(xr.open_zarr(tmp_path, decode_coords="all"), series, rtol=0, atol=6e-5)
    xr.testing.assert_equal(xr.open_zarr(tmp_path, group="notes", consolidated=True).nir.variable, series.nir.variable)


@pytest.mark.filterwarnings("ignore:saving variable")
@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ({"dtype": "int16", "_FillValue": -1}, "variables"),
        ({"dtype": "uint8", "scale_factor": 1e-4, "_FillValue": 0}, "without packing"),
        ({"dtype": "int16", "scale_factor": 1e-4}, "no NaN"),
    ],
)
def test_a_series_that_cannot_hold_the_new_values_is_left_as_it_is(tmp_path, encoding, message):
    series = as_cube(revisits(2, 2, 4))[["red"]]
    series.red[1, 0, 0] = np.nan
    series.isel(time=[0]).to_zarr(tmp_path, zarr_format=2, encoding={"red": encoding})
    before = xr.open_zarr(tmp_path).load()
    with pytest.raises(InputError, match=message):
        write(series.isel(time=[1]), tmp_path, append=True)
    xr.testing.assert_identical(xr.open_zarr(tmp_path), before)


def test_what_does_not_belong_is_not_appended(tmp_path, fail_cell):
    write(first := result(target=DAYS[:2], geometry="own").compute(), tmp_path / "series")
    write(computed(TARGET), tmp_path / "single")
    before, later = files_of(tmp_path), {"target": DAYS[2]}
    for image, message in [
        (result(target=DAYS[1:]), "2023-06-20.*already"),
        (result(target="2023-06-20"), "2023-06-20.*already"),
        (result(target="2023-06-17"), "before the series ends"),
        (result(target=DAYS[2:]).assign_coords(time=np.array([DAYS[2], f"{DAYS[2]}T09"], "M8[ns]")), "one image a day"),
        (result(CUBE.assign_coords(x=CUBE.x + 1), **later), "grid"),
        (result(**later).drop_vars("nir"), "variables"),
        (result(model="sen4x-lite", **later), "weights"),
    ]:
        with pytest.raises(InputError, match=message):
            write(image, tmp_path / "series", append=True)
    with pytest.raises(InputError, match="no time dimension"):
        write(result(**later), tmp_path / "single", append=True)
    assert files_of(tmp_path) == before

    fail_cell("1-0-1-0")
    with pytest.raises(Interrupted):
        write(result(target=DAYS[2:]), tmp_path / "series", append=True)
    fail_cell()
    with pytest.raises(OutputExistsError, match="unfinished"):
        write(result(**later), tmp_path / "series", append=True)
    write(result(**later), tmp_path / "series", append=True, overwrite=True)
    expected = xr.concat([first, result(target=[DAYS[2]])], "time")
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "series"), expected)


def test_dates_on_another_geometry_are_appended_with_a_warning(tmp_path):
    write(result(CUBE.isel(x=slice(6)), target=DAYS[:2]), tmp_path)
    with pytest.warns(UserWarning, match="geometry='2023-06-20'"):
        write(computed(DAYS[2]), tmp_path, append=True)


def test_ten_bands_and_four_do_not_join_and_nothing_is_lost(tmp_path):
    four = as_cube(revisits(2, 2, 4))
    ten = four.assign(dict.fromkeys(BANDS_20M, four.nir))
    for name, old, new, message in [("a", four, ten, "store lacks.*swir22.*drop_vars"), ("b", ten, four, "lack the")]:
        write(old.isel(time=[0]), tmp_path / name)
        before = files_of(tmp_path)
        with pytest.raises(InputError, match=message):
            write(new.isel(time=[1]), tmp_path / name, append=True, overwrite=True)
        assert files_of(tmp_path) == before
    write(ten.isel(time=[1]), tmp_path / "b", append=True)
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "b"), ten)


def test_object_storage(s3, fail_cell):
    url, options = "s3://cubes/city.zarr", {"storage_options": s3, "pack": True, "append": True}
    series = as_cube(revisits(2, 2, 1100))[["red", "nir"]].chunk(x=1024)
    fail_cell("1-0-1-0")
    with pytest.raises(Interrupted):
        write(series.isel(time=0), url, **options)
    fail_cell("1-0-0-0")
    write(series.isel(time=0), url, **options)
    fail_cell()
    write(series.isel(time=1), url, **options)
    stored = xr.open_zarr(url, storage_options=s3)
    xr.testing.assert_allclose(stored, series, rtol=0, atol=6e-5)
    assert (stored.rio.crs, stored.attrs["cubesr_complete"]) == ("EPSG:32631", True)
    write(series[["red"]], url, storage_options=s3, overwrite=True)
    assert list(xr.open_zarr(url, storage_options=s3, consolidated=False)) == ["red"]
