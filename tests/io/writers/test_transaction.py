"""The writer's one rule, under kills, full disks and second writers, in a folder and on S3."""

import asyncio
import errno
import itertools
import os
import random
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import Mock

import dask
import fsspec
import numpy as np
import pytest
import s3fs
import xarray as xr
from helpers import as_cube, files_of
from zarr.storage import FsspecStore

from cubesr.errors import InputError, OutputExistsError
from cubesr.io.writers import storage
from cubesr.io.writers.transaction import Transaction

pytestmark = pytest.mark.filterwarnings(
    "ignore:Object at .cubesr-journal", "ignore:Consolidated metadata", "ignore:Both zarr.json"
)


class Killed(BaseException):
    pass


class Faults:
    """Counts the changes that reach the disk or the server, and strikes just before one of them."""

    def __init__(self, monkeypatch):
        self.left, self.strike, self.lock = None, None, threading.Lock()
        for name in ("rename", "replace"):
            monkeypatch.setattr(os, name, self._wrap(getattr(os, name)))
        for owner, name in [(FsspecStore, "set"), (s3fs.S3FileSystem, "_cp_file")]:
            monkeypatch.setattr(owner, name, self._wrap_async(getattr(owner, name)))
        for owner in (storage.Storage, storage.Folder):
            monkeypatch.setattr(owner, "release", self._unless_killed(owner.release))

    def _count(self):
        with self.lock:
            if self.left is None:
                return
            self.left -= 1
            strike = self.strike if self.left < 0 else None
            if strike and not isinstance(strike, BaseException):
                self.left = None
        if isinstance(strike, BaseException):
            raise strike
        if strike:
            strike()

    def _wrap(self, original):
        return lambda *args, **kwargs: self._count() or original(*args, **kwargs)

    def _wrap_async(self, original):
        async def change(*args, **kwargs):
            await asyncio.to_thread(self._count)
            return await original(*args, **kwargs)

        return change

    def _unless_killed(self, release):
        return lambda place: None if isinstance(self.strike, Killed) and self.left < 0 else release(place)

    @contextmanager
    def after(self, changes, strike):
        """An exception is raised by every later change. A function is called once, while that change waits."""
        self.left, self.strike = changes, strike
        try:
            yield
        finally:
            self.left, self.strike = None, None


@pytest.fixture
def faults(monkeypatch):
    return Faults(monkeypatch)


def make_image(value, days, width=1030):
    """Two chunks wide. Odd values leave the second chunk empty, so a chunk left by another write shows."""
    frames = np.full((len(days), 4, 1, width), value / 100, "float32")
    frames[..., 1024:] = np.nan if value % 2 else frames[..., 1024:]
    return as_cube(frames, days)[["red"]]


class Place:
    def __init__(self, path, options=None):
        self.path, self.options = str(path), options

    def write(self, image, **options):
        image.sr.to_zarr(self.path, storage_options=self.options, progress=False, **options)

    def read(self, **options):
        """The store if it claims to be complete."""
        fresh = self.options and self.options | {"use_listings_cache": False}
        stored = xr.open_zarr(self.path, storage_options=fresh, chunks=None, **options)
        return stored.load() if stored.attrs.get("cubesr_complete") else None

    def list_journal(self):
        filesystem, path = fsspec.url_to_fs(self.path, **self.options or {})
        filesystem.invalidate_cache()
        return filesystem.find(f"{path}/.cubesr-journal")


def holds(stored, image):
    return (
        stored is not None
        and image is not None
        and np.array_equal(stored.time, image.time)
        and np.allclose(stored.red, image.red, atol=1e-4, equal_nan=True)
    )


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    if request.param == "folder":
        return Place(tmp_path / "a.zarr")
    return Place(f"s3://cubes/{uuid.uuid4().hex}.zarr", request.getfixturevalue("s3"))


class Model:
    """What the store should hold, and random calls that change it."""

    def __init__(self, seed):
        self.random, self.numbers, self.content = random.Random(seed), itertools.count(1), None

    def choose_call(self):
        number = next(self.numbers)
        image = make_image(number, [3 * number, 3 * number + 1][: self.random.randint(1, 2)])
        append = self.random.random() < 0.5
        options = {"pack": self.random.random() < 0.3, "zarr_format": self.random.choice([2, 3])}
        return image, options | {"append": append, "overwrite": True}

    @staticmethod
    def apply(content, call):
        image, options = call
        return xr.concat([content, image], "time") if options["append"] and content is not None else image


def test_any_sequence_of_writes_and_faults(place, faults):
    model, outcomes = Model(seed=1), set()
    for _ in range(8 if place.options else 30):
        before, call = model.content, model.choose_call()
        after, fault = model.apply(before, call), model.random.choice(["kill", "full disk", "second writer"])
        changes = int((50 if place.options else 25) * model.random.random() ** 2)
        if fault == "second writer":
            outcomes.add(_race(place, faults, model, call, changes))
            continue
        strike = Killed() if fault == "kill" else OSError(errno.ENOSPC, "No space left on device")
        with faults.after(changes, strike), suppress(type(strike)):
            place.write(call[0], **call[1])
        is_committed = any(b'"steps"' in _read(place, key) for key in place.list_journal() if key.endswith("/job"))
        stored = None
        with suppress(*[FileNotFoundError] * (before is None)):
            stored = place.read()
        if is_committed:
            assert stored is None or holds(stored, before) or holds(stored, after)
        else:
            assert holds(stored, before) or holds(stored, after) or (stored is None and before is None)
        outcomes.add("committed" if is_committed else "kept" if holds(stored, before) else "written")
        if model.random.random() < 0.5:  # the next call finds what this one left
            model.content = after if is_committed or holds(stored, after) else before
            model.content = model.apply(model.content, call := model.choose_call())
        else:
            model.content = after
        place.write(call[0], **call[1])
        assert holds(place.read(), model.content)
        assert holds(place.read(consolidated=False), model.content)
    assert outcomes >= {"committed", "kept", "displaced"}


def _read(place, key):
    return fsspec.url_to_fs(place.path, **place.options or {})[0].cat_file(key)


def _race(place, faults, model, call, changes):
    """A second writer does all its work while a change of the first is on its way."""
    second, seen = model.choose_call(), []

    def interfere():
        place.write(second[0], **second[1])
        seen.append(place.read())

    first_only, second_only = (model.apply(model.content, one) for one in (call, second))
    both = model.apply(first_only, second)
    try:
        with faults.after(changes, interfere):
            place.write(call[0], **call[1])
        succeeded = True
    except (OutputExistsError, InputError):
        succeeded = False
    stored = place.read()
    if not seen:
        expected = [first_only]
    elif succeeded:  # before the other began, or after it ended
        expected = [both, model.apply(second_only, call)]
    else:
        expected = [second_only, both]
        assert holds(stored, seen[0])
    model.content = next((content for content in expected if holds(stored, content)), None)
    assert model.content is not None
    return "alone" if succeeded else "displaced"


def _make_series(path):
    Place(path).write(make_image(2, [0], width=300), overviews=True)
    return make_image(4, [1], width=300), {"append": True}


def _make_series_in_days(path):
    """As xarray and store formats 1 and 2 encode dates, so that a later hour of the day does not fit."""
    make_image(2, [0, 1], width=3).to_zarr(path, zarr_format=2)
    return make_image(4, [2.25], width=3), {"append": True}


def _make_other_result(path):
    Place(path).write(make_image(2, [0]).assign(nir=lambda image: image.red))
    return make_image(3, [1]), {"overwrite": True, "zarr_format": 3}


@pytest.mark.parametrize(
    "prepare", [lambda _: (make_image(2, [0]), {}), _make_series, _make_series_in_days, _make_other_result]
)
def test_killed_at_any_change_and_run_again_gives_the_same_files(tmp_path, faults, prepare):
    (tmp_path / "start").mkdir()
    image, options = prepare(tmp_path / "start/a.zarr")
    before = xr.open_zarr(tmp_path / "start/a.zarr").load() if options else None
    whole = Place(shutil.copytree(tmp_path / "start", tmp_path / "whole") / "a.zarr")
    killed = []

    def copy_what_a_kill_would_leave():
        killed.append(shutil.copytree(tmp_path / "whole", tmp_path / str(len(killed))))
        faults.left = 0  # and before the next change too

    with faults.after(0, copy_what_a_kill_would_leave), dask.config.set(num_workers=1):
        whole.write(image, **options)
    after = whole.read()
    for folder in killed:
        place = Place(folder / "a.zarr")
        if before is not None:
            stored = xr.open_zarr(place.path)
            assert stored.attrs.get("cubesr_complete") is False or holds(stored, before) or holds(stored, after)
            if "append" in options:
                assert np.array_equal(stored.red[: before.sizes["time"]], before.red)
            if prepare is _make_series:
                assert stored.attrs["cubesr_complete"]
        place.write(image, **options)
        assert files_of(folder) == files_of(tmp_path / "whole"), folder.name
    assert len(killed) > 10


def test_a_slow_task_of_a_failed_job_cannot_write(place):
    started, go = threading.Event(), threading.Event()

    def wait(block):
        started.set()
        assert go.wait(60)
        return block

    slow = make_image(2, [0]).chunk()
    slow["red"] = slow.red.copy(data=slow.red.data.map_blocks(wait, meta=np.empty((0, 0, 0), "f4")))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(place.write, slow)
        assert started.wait(60)
        try:
            with pytest.raises(OutputExistsError, match="unfinished"):
                place.write(make_image(3, [0]))
            place.write(make_image(3, [0]), overwrite=True)
        finally:
            go.set()
        with pytest.raises(OutputExistsError, match="taken over"):
            first.result()
    assert holds(place.read(), make_image(3, [0]))
    assert not place.list_journal()


@pytest.mark.parametrize("changes", [0, 2])  # on S3, before the chunks are uploaded, and before they are copied
def test_chunks_on_their_way_at_a_takeover_never_arrive(place, faults, monkeypatch, changes):
    write_cell = Transaction.write_cell

    def interfere():
        monkeypatch.setattr(Transaction, "write_cell", write_cell)
        place.write(make_image(3, [0]), overwrite=True)

    def write_slowly(*arguments):
        with faults.after(changes if place.options else 0, interfere):
            write_cell(*arguments)

    monkeypatch.setattr(Transaction, "write_cell", write_slowly)
    with pytest.raises(OutputExistsError, match="taken over"):
        place.write(make_image(2, [0]).chunk())
    assert holds(place.read(), make_image(3, [0]))


def test_writers_that_start_together_never_both_succeed_with_a_loss(place):
    place.write(make_image(2, [0]))
    for day in (1, 3):
        images, barrier = [make_image(4, [day]), make_image(5, [day + 1])], threading.Barrier(2)

        def append(image, barrier=barrier):
            barrier.wait()
            with suppress(OutputExistsError, ValueError):  # it may find the series half extended, or longer
                place.write(image, append=True, overwrite=True)
                return image

        with ThreadPoolExecutor(2) as pool:
            written = [image for image in pool.map(append, images) if image is not None]
        assert written
        assert all(holds(place.read().sel(time=image.time), image) for image in written)


@pytest.mark.parametrize("stop", [(Transaction, "_publish"), (storage.Folder, "move_to_root")])
def test_a_store_that_was_opened_before_its_swap_ended_is_not_read(tmp_path, monkeypatch, stop):
    place = Place(tmp_path)
    place.write(make_image(2, [0]))
    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(*stop, Mock(side_effect=Killed))
        place.write(make_image(4, [0]), overwrite=True, pack=True)
    with pytest.raises(InputError, match="open the image anew"):
        place.write(xr.open_zarr(tmp_path), overwrite=True)
    assert holds(place.read(), make_image(4, [0]))


@pytest.mark.parametrize(("free", "deleted_first"), [(10**12, False), (10**4, True)])
def test_a_swap_waits_for_the_old_chunks_to_go_only_on_a_full_disk(tmp_path, monkeypatch, free, deleted_first):
    place, move, left = Place(tmp_path), storage.Folder.move_to_root, []
    place.write(make_image(2, [0]).rename(red="nir"), zarr_format=3)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=free))
    monkeypatch.setattr(storage.Folder, "move_to_root", lambda *args: left.extend(tmp_path.rglob("c")) or move(*args))
    monkeypatch.setattr(storage.Folder, "release", Mock())
    place.write(make_image(4, [0]), overwrite=True)
    assert bool(left) != deleted_first
    assert not place.list_journal()


def test_the_chunks_of_an_append_that_was_given_up_never_show(place, monkeypatch):
    place.write(make_image(2, [0]))
    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(Transaction, "commit", Mock(side_effect=Killed))
        place.write(make_image(4, [1]), append=True)
    place.write(make_image(3, [2]), append=True, overwrite=True)
    assert holds(place.read(), xr.concat([make_image(2, [0]), make_image(3, [2])], "time"))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ConnectionError])
@pytest.mark.parametrize("method", ["_list_claims", "_create_claim"])
def test_a_writer_that_fails_to_claim_the_store_leaves_it_whole(place, monkeypatch, method, failure):
    place.write(make_image(2, [0]))
    for owner in (storage.Storage, storage.Folder):
        monkeypatch.setattr(owner, method, Mock(side_effect=failure))
    with pytest.raises(failure):
        place.write(make_image(4, [1]), append=True)
    assert holds(place.read(), make_image(2, [0]))


def test_every_file_is_synced_before_it_has_its_name(tmp_path, monkeypatch):
    synced, unsynced, replace = set(), [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))

    def record(source, destination):
        unsynced.extend([destination] * (Path(source).stat().st_ino not in synced))
        replace(source, destination)

    monkeypatch.setattr(os, "replace", record)
    Place(tmp_path / "a.zarr").write(make_image(2, [0]), zarr_format=3)
    assert not unsynced
    assert {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]} <= synced
