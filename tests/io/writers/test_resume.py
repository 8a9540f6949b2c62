"""Writes that are killed, run out of disk, or add dates."""

import errno
import itertools
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import BANDS, TARGET, as_cube, files_of, no_computing, pixels, revisits
from zarr.storage import LocalStore

import cubesr
from cubesr.errors import InputError, OutputExistsError
from cubesr.inference.runner import Runner
from cubesr.io.writers import cells

CUBE = as_cube(revisits(4, 2, 1100))
DAYS = ["2023-06-15", "2023-06-20T10:30", "2023-06-25", "2023-06-30"]


def result(cube=CUBE, **options):
    return cube.sr.upscale(**{"model": "bicubic", "target": TARGET} | options)


def write(image, store, **options):
    image.sr.to_zarr(store, progress=False, **options)


@pytest.fixture
def full_disk(monkeypatch):
    """Gives a function that makes every change to a local store fail after some more, or never with None."""
    left = [None]

    def limited(original):
        async def change(self, *args, **kwargs):
            if left[0] is not None:
                left[0] -= 1
                if left[0] < 0:
                    raise OSError(errno.ENOSPC, "No space left on device")
            return await original(self, *args, **kwargs)

        return change

    for name in ("set", "set_if_not_exists", "delete", "delete_dir"):
        monkeypatch.setattr(LocalStore, name, limited(getattr(LocalStore, name)))
    return lambda changes: left.__setitem__(0, changes)


@pytest.fixture
def fail_cell(monkeypatch):
    """Gives a function that makes the cells with these journal entries fail."""
    failing, original = set(), cells._write_cell

    def write_cell(targets, entry, *rest):
        if entry in failing:
            time.sleep(0.3)
            raise KeyboardInterrupt
        original(targets, entry, *rest)

    monkeypatch.setattr(cells, "_write_cell", write_cell)
    return lambda *entries: failing.clear() or failing.update(entries)


@pytest.mark.parametrize(
    ("before", "options"),
    [(False, {"overviews": True}), (True, {"append": True}), (True, {"overwrite": True, "zarr_format": 3})],
)
def test_stopped_at_any_change_and_run_again_gives_the_same_files(tmp_path, full_disk, before, options):
    old, new = (result(CUBE.isel(x=slice(70)), target=[day])[["red"]].compute() for day in DAYS[:2])
    (tmp_path / "start").mkdir()
    if before:
        write(old, tmp_path / "start/a.zarr", overviews=True)
    write(new, shutil.copytree(tmp_path / "start", tmp_path / "whole") / "a.zarr", **options)
    for changes in itertools.count(0, 2):
        store = shutil.copytree(tmp_path / "start", tmp_path / str(changes)) / "a.zarr"
        full_disk(changes)
        try:
            write(new, store, **options)
            break
        except OSError as error:
            assert error.errno == errno.ENOSPC  # noqa: PT017
            time.sleep(0.005)  # writes that were under way
        full_disk(None)
        if before:
            assert np.array_equal(zarr.open_array(store / "red")[0], old.red[0])
        write(new, store, **options)
        assert files_of(store.parent) == files_of(tmp_path / "whole"), changes
    assert changes > 10


@pytest.mark.parametrize("options", [{}, {"zarr_format": 3}, {"pack": True}, {"pack": True, "zarr_format": 3}])
def test_an_unfinished_store_says_so_and_only_the_rest_is_done(tmp_path, fail_cell, monkeypatch, options):
    fail_cell("1-0-1")
    with pytest.raises(KeyboardInterrupt):
        write(result(), tmp_path, **options)
    stored = xr.open_zarr(tmp_path)
    assert stored.attrs["cubesr_complete"] is False
    assert np.isnan(pixels(stored)[..., 2048:4096]).all()
    missing = np.isnan(stored.red.values[0, ::1024]).tolist()
    assert not missing[0]

    fail_cell()
    tiles, original = [], Runner.map
    monkeypatch.setattr(Runner, "map", lambda self, some, e: tiles.extend(some) or original(self, some, e))
    write(result(CUBE.copy(deep=True)), tmp_path, **options)
    assert len(tiles) == sum(missing)
    stored = xr.open_zarr(tmp_path)
    assert stored.attrs["cubesr_complete"] is True
    assert np.allclose(pixels(stored), pixels(result()), rtol=0, atol=6e-5)
    with no_computing():
        write(result(), tmp_path, **options)


def test_other_inputs_weights_or_options_are_refused(tmp_path, fail_cell):
    fail_cell("1-0-1")
    with pytest.raises(KeyboardInterrupt):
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


def test_a_source_file_that_changed_is_another_input(town, tmp_path):
    catalog = shutil.copytree(town.parent, tmp_path / "town") / town.name
    write(result(cubesr.open_sentinel2(catalog)), tmp_path / "a.zarr")
    write(result(cubesr.open_sentinel2(catalog)), tmp_path / "a.zarr")
    next(catalog.parent.rglob("B04.tif")).touch()
    with pytest.raises(OutputExistsError):
        write(result(cubesr.open_sentinel2(catalog)), tmp_path / "a.zarr")


def test_a_killed_command_goes_on(town, tmp_path):
    targets = [f"--target=2023-06-{day}" for day in range(10, 26, 2)]
    command = [sys.executable, "-m", "cubesr", "upscale", "--model=sen4x-lite", "--quiet", *targets, town]
    with subprocess.Popen([*command, tmp_path / "broken"]) as process:
        while process.poll() is None and not list(tmp_path.glob("broken/.cubesr-journal/done/1-*")):
            time.sleep(0.002)
        process.kill()
    assert xr.open_zarr(tmp_path / "broken").attrs["cubesr_complete"] is False
    for name in ("broken", "whole"):
        subprocess.run([*command, tmp_path / name], check=True)
    assert files_of(tmp_path / "broken") == files_of(tmp_path / "whole")


def test_a_cog_goes_on(tmp_path, fail_cell):
    fail_cell("1-0-1")
    with pytest.raises(KeyboardInterrupt):
        result().sr.to_cog(tmp_path / "a.tif")
    fail_cell("1-0-0")
    result().sr.to_cog(tmp_path / "a.tif")
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]


@pytest.mark.parametrize("chunks", [{"x": 7}, {"x": 1500, "time": 2}, {"x": -1, "y": 3}])
def test_no_chunk_is_written_twice(tmp_path, monkeypatch, chunks):
    keys, original = [], LocalStore.set
    monkeypatch.setattr(LocalStore, "set", lambda self, key, value: keys.append(key) or original(self, key, value))
    image = result(target=DAYS[:2])[["red"]].isel(x=slice(1, 2200)).compute()
    write(image.chunk(chunks), tmp_path)
    assert sorted(key for key in keys if key.startswith("red/") and ".z" not in key) == [
        f"red/{step}.0.{column}" for step in range(2) for column in range(3)
    ]
    xr.testing.assert_equal(xr.open_zarr(tmp_path), image)


@pytest.mark.parametrize("options", [{}, {"pack": True, "overviews": True, "zarr_format": 3}])
def test_appended_dates_make_the_series(tmp_path, options):
    series = result(target=DAYS, geometry="own")
    write(series, tmp_path / "whole", **options)
    write(result(), tmp_path / "grown", append=True, **options)
    write(result(target=DAYS[1:3], geometry="own"), tmp_path / "grown", append=True)
    for _ in range(2):
        write(result(target=DAYS[3]), tmp_path / "grown", append=True)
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


def test_appending_to_format_1(tmp_path):
    formats = Path(__file__).parents[2] / "formats"
    shutil.unpack_archive(formats / "store-1.zip", tmp_path)
    old = xr.open_zarr(tmp_path).compute()
    new = result(as_cube(revisits(3, 6, 7)), model=formats / "checkpoint-1.safetensors", target=DAYS[1:2])
    write(new, tmp_path, append=True)
    xr.testing.assert_equal(xr.open_zarr(tmp_path), xr.concat([old, new], "time"))


def test_what_does_not_belong_is_not_appended(tmp_path, fail_cell):
    write(result(target=DAYS[:2], geometry="own"), tmp_path / "series")
    write(result(), tmp_path / "single")
    before, later = files_of(tmp_path), {"target": DAYS[2]}
    for image, message in [
        (result(target=DAYS[1:]), "2023-06-20T10:30.*already"),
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
    with pytest.raises(KeyboardInterrupt):
        write(result(target=DAYS[2:]), tmp_path / "series", append=True)
    fail_cell()
    with pytest.raises(OutputExistsError, match="unfinished"):
        write(result(**later), tmp_path / "series", append=True)
    write(result(**later), tmp_path / "series", append=True, overwrite=True)
    expected = xr.concat([result(target=DAYS[:2], geometry="own"), result(target=[DAYS[2]])], "time")
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "series"), expected)


def test_dates_on_another_geometry_are_appended_with_a_warning(tmp_path):
    write(result(target=DAYS[:2]), tmp_path)
    with pytest.warns(UserWarning, match="geometry='2023-06-20'"):
        write(result(target=DAYS[2]), tmp_path, append=True)


def test_object_storage(s3, fail_cell):
    url, options = "s3://cubes/city.zarr", {"storage_options": s3, "pack": True, "append": True}
    fail_cell("1-0-1-0")
    with pytest.raises(KeyboardInterrupt):
        write(result(), url, **options)
    fail_cell("1-0-0-0")
    write(result(), url, **options)
    fail_cell()
    write(result(target=DAYS[2]), url, **options)
    stored = xr.open_zarr(url, storage_options=s3)
    assert np.allclose(pixels(stored), pixels(result(target=DAYS[::2], geometry="own")), rtol=0, atol=6e-5)
    assert (stored.rio.crs, stored.attrs["cubesr_complete"]) == ("EPSG:32631", True)
    write(result()[["red"]], url, storage_options=s3, overwrite=True)
    assert list(xr.open_zarr(url, storage_options=s3, consolidated=False)) == ["red"]
