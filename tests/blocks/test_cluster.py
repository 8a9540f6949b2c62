"""On a ``LocalCluster`` of processes."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import distributed
import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import TARGET, as_cube, pixels, revisits

import cubesr
from cubesr import models
from cubesr.blocks.scheduler import check_workers_reach
from cubesr.errors import InputError


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


def same(store, lazy, **options):
    xr.testing.assert_allclose(xr.open_zarr(store, **options).compute(), lazy.compute(scheduler="threads"), atol=1e-3)


def test_it_runs_unchanged(client, town, tmp_path, s3):
    cube = cubesr.open_sentinel2(town)
    for name, source in [("stac", cube), ("persisted", cube.persist())]:
        source.sr.upscale().sr.to_zarr(tmp_path / name)
        same(tmp_path / name, cube.sr.upscale())
    cube.persist().isel(time=slice(2)).sr.stable_mask().sr.to_zarr(tmp_path / "mask")
    same(tmp_path / "mask", cube.isel(time=slice(2)).sr.stable_mask().to_dataset())
    series = cube.sr.upscale("sen4x-lite", target=[TARGET, "2023-06-20"])
    series.sr.to_zarr("s3://cubes/cluster.zarr", storage_options=s3, overviews=True)
    same("s3://cubes/cluster.zarr", series, storage_options=s3)


def test_gaps_are_filled_on_it(client, town, tmp_path):
    cube = cubesr.open_sentinel2(town).isel(x=slice(48), y=slice(48))
    archive = cube.sr.upscale("sen4x-lite").assign_coords(time=np.datetime64("2021-06-15")).persist()
    series = cube.sr.fill_gaps(archive)
    series.sr.to_zarr(tmp_path / "years")
    same(tmp_path / "years", cube.sr.fill_gaps(archive.compute()))


def test_places_that_workers_cannot_reach_are_refused(client, town, tmp_path, monkeypatch):
    cube, store = cubesr.open_sentinel2(town), zarr.storage.MemoryStore()
    if sys.platform == "linux":  # each process has a working folder of its own
        client.run(os.chdir, "/")
        monkeypatch.chdir(tmp_path)
        with pytest.raises(InputError, match="cannot see"):
            check_workers_reach(zarr.storage.LocalStore("/proc/self/cwd/a.zarr"))
    for place in (store, f"memory://{tmp_path}"):
        with pytest.raises(InputError, match="memory"):
            cube.sr.to_zarr(place)
    cube.compute().sr.to_zarr(store)
    xr.testing.assert_equal(xr.open_zarr(store), cube)


def test_own_weights_reach_workers_without_the_file_and_load_once(client, tmp_path):
    path = models.save(models.build("sen4x-lite", width=8), tmp_path / "mine.safetensors")
    fine = as_cube(revisits(1, 2, 2100)).sr.upscale(path)
    path.unlink()

    def loads():
        from cubesr.inference.runner import _cached

        return _cached.cache_info().misses

    before = client.run(loads)
    assert np.allclose(pixels(fine), pixels(fine.compute(scheduler="sync")))
    assert max(count - before[worker] for worker, count in client.run(loads).items()) == 1


@pytest.mark.parametrize("how", ["to_zarr", "compute"])
def test_the_network_runs_only_on_workers_with_its_resources(client, tmp_path, how):
    chosen = min(client.nthreads())

    async def grant(dask_worker):
        await dask_worker.set_resources(GPU=1)

    client.run(grant, workers=[chosen])
    fine = as_cube(revisits(1, 2, 4000) + len(how) / 100).sr.upscale("bicubic", target=TARGET, resources={"GPU": 1})
    unfused = {"optimization.fuse.active": False} if how == "compute" else {}
    with distributed.get_task_stream() as stream, dask.config.set(unfused):
        fine.sr.to_zarr(tmp_path) if how == "to_zarr" else fine.compute()
    assert {task["worker"] for task in stream.data if "upscale" in str(task["key"])} == {chosen}
    assert len({task["worker"] for task in stream.data}) == 2


def test_a_killed_worker_loses_nothing(client, tmp_path):
    fine = as_cube(revisits(2, 40, 6000)).sr.upscale("sen4x-lite", target=TARGET)
    victim = next(iter(client.run(os.getpid).values()))
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(fine.sr.to_zarr, tmp_path)
        while not writing.done() and not list(tmp_path.glob(".cubesr-journal/done/1-*")):
            time.sleep(0.002)
        os.kill(victim, 9)
        assert not writing.done()
        writing.result()
    same(tmp_path, fine)
