"""Icechunk sessions and obstore stores."""

import distributed
import icechunk
import numpy as np
import obstore.store
import pytest
import xarray as xr
from helpers import as_cube, revisits
from zarr.storage import ObjectStore

from cubesr.errors import InputError, OutputExistsError

SERIES = as_cube(revisits(3, 2, 1100))[["red", "nir"]]


@pytest.fixture
def repository():
    return icechunk.Repository.create(icechunk.in_memory_storage())


def read(repository, **options):
    return xr.open_zarr(repository.readonly_session("main").store, consolidated=False, **options)


def count_commits(repository):
    return len(list(repository.ancestry(branch="main"))) - 1


def write_append_and_replace(repository):
    SERIES.isel(time=[0]).chunk(x=1024).sr.to_zarr(repository.writable_session("main"), overviews=True)
    for _ in range(2):
        SERIES.isel(time=[1, 2]).chunk().sr.to_zarr(repository.writable_session("main").store, append=True)
    xr.testing.assert_equal(read(repository), SERIES)
    assert np.allclose(read(repository, group="overviews/2").red, SERIES.red.coarsen(y=2, x=2).mean())
    assert read(repository).attrs["cubesr_complete"] is True
    with pytest.raises(OutputExistsError, match="overwrite=True"):
        SERIES[["red"]].sr.to_zarr(repository.writable_session("main"))
    read(repository)[["red"]].sr.to_zarr(repository.writable_session("main"), overwrite=True, pack=True)
    xr.testing.assert_allclose(read(repository), SERIES[["red"]], atol=6e-5)
    assert count_commits(repository) == 3


def test_each_write_to_icechunk_is_one_commit(repository):
    write_append_and_replace(repository)


def test_icechunk_is_written_from_a_cluster(tmp_path):
    options = {"processes": False, "n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", protocol="tcp", **options):
        write_append_and_replace(icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path))))


def test_a_write_that_fails_or_comes_second_commits_nothing(repository):
    first, second = repository.writable_session("main"), repository.writable_session("main")
    with pytest.raises(InputError, match="no valid pixel"):
        SERIES.where(False).sr.to_zarr(first)
    SERIES.sr.to_zarr(first)
    with pytest.raises(OutputExistsError, match="committed first"):
        (2 * SERIES).sr.to_zarr(second)
    with pytest.raises(InputError, match="new writable session"):
        SERIES.sr.to_zarr(first, overwrite=True)
    session = repository.writable_session("main")
    with pytest.raises(InputError, match="readonly_session"):
        xr.open_zarr(session.store, consolidated=False).sr.to_zarr(session, overwrite=True)
    SERIES.to_zarr(session.store, group="mine", consolidated=False)
    with pytest.raises(InputError, match="uncommitted"):
        SERIES.assign_coords(time=SERIES.time + np.timedelta64(30, "D")).sr.to_zarr(session, append=True)
    assert session.has_uncommitted_changes
    xr.testing.assert_equal(read(repository), SERIES)
    assert count_commits(repository) == 1


@pytest.mark.parametrize("date", [0, 2])
def test_a_chunk_that_cannot_be_stored_behind_its_task_commits_nothing(repository, monkeypatch, date):
    store_chunk = icechunk.IcechunkStore.set

    def fail(store, key, value):
        if key == f"nir/c/{date}/0/1":
            raise ConnectionError
        return store_chunk(store, key, value)

    monkeypatch.setattr(icechunk.IcechunkStore, "set", fail)
    with pytest.raises(ConnectionError):
        SERIES.chunk().sr.to_zarr(repository.writable_session("main"))
    assert count_commits(repository) == 0


@pytest.mark.parametrize("kind", ["memory", "local", "s3"])
def test_obstore(request, tmp_path, kind):
    if kind == "s3":
        s3 = request.getfixturevalue("s3")
        config = {"endpoint": s3["endpoint_url"], "access_key_id": s3["key"], "secret_access_key": s3["secret"]}
        store = obstore.store.S3Store("cubes", prefix="obstore.zarr", client_options={"allow_http": True}, **config)
    else:
        store = obstore.store.LocalStore(tmp_path) if kind == "local" else obstore.store.MemoryStore()
    SERIES.isel(time=[0]).sr.to_zarr(store)
    SERIES.isel(time=[1, 2]).chunk().sr.to_zarr(ObjectStore(store), append=True)
    xr.open_zarr(ObjectStore(store))[["red"]].sr.to_zarr(store, overwrite=True)
    xr.testing.assert_equal(xr.open_zarr(ObjectStore(store), consolidated=False), SERIES[["red"]])
