"""Bundles, the progress bar, second passes and the counting of tasks."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback

from cubesr.blocks.graph import Graph, count_tasks, recompute_after
from cubesr.blocks.scheduler import run
from cubesr.blocks.windows import plan_reads


@pytest.mark.parametrize(("cores", "bundles"), [(2, 8), (16, 0)])
def test_independent_parts_become_bundles_and_give_every_result(cores, bundles):
    pairs = da.arange(16, chunks=2).map_blocks(np.negative).rechunk(1)
    keys, finished = pairs.__dask_keys__(), []
    with dask.config.set(num_workers=cores), Callback(posttask=lambda key, *_: finished.append(key)):
        results = run(pairs.dask, keys, here=True, label=None)
    assert [results[key].item() for key in keys] == [-number for number in range(16)]
    assert sum(key[0].startswith("bundle") for key in finished) == bundles


@pytest.mark.parametrize(("setting", "shown"), [("", True), ("0", True), ("1", False)])
def test_the_progress_bar_obeys_tqdm_disable(monkeypatch, capsys, setting, shown):
    monkeypatch.setenv("TQDM_DISABLE", setting)
    ones = da.ones(2, chunks=1)
    run(ones.dask, ones.__dask_keys__(), here=True, label="writing")
    assert ("writing" in capsys.readouterr().err) == shown


def test_a_second_pass_computes_its_chunks_anew_and_after_the_first():
    order = []
    image = da.ones((4, 4), chunks=2).map_blocks(lambda block: order.append("chunk") or block, meta=np.empty((0, 0)))
    total = image.sum().map_blocks(lambda value: order.append("total") or value, meta=np.empty(()))
    pixels = plan_reads(xr.Dataset({"a": (("y", "x"), image)}), ["a"], "time", 0)
    recompute_after([pixels], total)
    graph = Graph(pixels)
    call = (lambda read, total: read("a", 0) / total, pixels.task(np.s_[0:4, 0:4]), graph.use(total))
    share = graph.array("share", {(0, 0): call}, [[4], [4]], "f8")
    assert (share.compute() == 1 / 16).all()
    assert order == [*4 * ["chunk"], "total", *4 * ["chunk"]]


def test_tasks_are_counted_by_label_and_only_if_needed():
    graph = Graph(plan_reads(xr.Dataset({"a": (("y", "x"), np.ones((1, 1)))}), ["a"], "time", 0))
    array = graph.array("two-words", {(n,): (np.ones, 1) for n in range(5)}, [[1] * 5], "f8")
    assert count_tasks(array[1:4] + 1) == {"two-words": 3}
