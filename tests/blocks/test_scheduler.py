"""Bundles, the progress bar, second passes and the counting of tasks."""

from collections import Counter

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback
from dask.task_spec import Task

from cubesr.blocks.bundles import list_parts
from cubesr.blocks.graph import Graph, count_tasks, recompute_after
from cubesr.blocks.scheduler import run
from cubesr.blocks.sources import Urgency, make_lazy_arrays
from cubesr.blocks.windows import plan_reads, prefetch


@pytest.mark.parametrize(
    ("name", "cores", "bundles", "tasks"), [("sync", 2, 8, 8), ("threads", 2, 0, 24), ("sync", 16, 0, None)]
)
def test_independent_parts_become_bundles_and_give_every_result(name, cores, bundles, tasks):
    numbers = da.arange(16, chunks=2).rechunk(1)
    pairs = numbers - numbers.map_blocks(np.negative)  # each result needs two tasks, and shares one with another
    keys, finished = pairs.__dask_keys__(), []
    with dask.config.set(scheduler=name, num_workers=cores), Callback(posttask=lambda key, *_: finished.append(key)):
        results = run(pairs.dask, keys, here=False, label=None)
    assert [results[key].item() for key in keys] == [2 * number for number in range(16)]
    assert sum(key[0].startswith("bundle") for key in finished) == bundles
    assert len(finished) == tasks if tasks else len(finished) > 24


def test_blocks_start_in_order_and_one_ahead_of_their_chunks():
    graph, log = Graph(plan_reads(xr.Dataset({"a": (("y", "x"), np.ones((1, 1)))}), ["a"], "time", 0)), []
    shared = graph.add("model", {(0,): (list,)})[0,]
    stacks = graph.add("select", {(n,): (lambda n, _: log.append(f"s{n}") or n, n, shared) for n in range(4)})
    calls = {(n,): (lambda n, _: log.append(f"c{n}") or np.ones(1), stacks[n // 2,], shared) for n in range(8)}
    chunks = graph.array("chunk", calls, [[1] * 8], float)
    with dask.config.set(num_workers=1):
        run(chunks.dask, chunks.__dask_keys__(), here=True, label=None)
    assert " ".join(log) == "s0 s1 c0 c0 s2 c1 c1 s3 c2 c2 c3 c3"


class Server:
    is_remote = True

    def __init__(self):
        self.log = []

    def prefetch(self, name, step, window, urgency):
        self.log.append((urgency, step, window[1].start))

    def read(self, name, step, window):
        return np.ones((1, window[1].stop - window[1].start), "f4")


def sum_blocks(server):
    """Six blocks of an edited cube, of which each announces one date and reads another."""
    arrays = make_lazy_arrays(server, {"a": "f4"}, (5, 1, 70), chunk_px=70, token=str(id(server)))
    cube = 2 * xr.Dataset({"a": (("time", "y", "x"), arrays["a"])}).isel(time=slice(1, None), x=slice(7, None))
    pixels = plan_reads(cube, ["a"], "time", 0)

    def add_up(read):
        prefetch(read, ["a"], [2])
        return read("a", 0).sum(1)

    calls = {(n,): (add_up, pixels.task(np.s_[0:1, 10 * n : 10 * n + 10])) for n in range(6)}
    return Graph(pixels).array("sum", calls, [[1] * 6], "f4")


def test_a_write_downloads_for_the_next_block_that_it_will_compute():
    sums = sum_blocks(server := Server())
    keys = [sums.__dask_keys__()[n] for n in (0, 2, 3, 5)]
    with dask.config.set(num_workers=1):
        assert [total.item() for total in run(sums.dask, keys, here=True, label=None).values()] == [20] * 4
    own, ahead = ([place for urgency, *place in server.log if urgency == kind] for kind in list(Urgency)[1:])
    assert own == [[step, x] for x in (7, 27, 37, 57) for step in (3, 1)]
    assert ahead == own[2:]


def test_each_machine_gets_blocks_that_lie_together():
    sums = sum_blocks(Server())
    parts = list_parts(dict(sums.dask), sums.__dask_keys__(), Counter(large=2, small=1))
    assert [part.host for part in parts] == 4 * ["large"] + 2 * ["small"]
    assert [bool(part.next_windows) for part in parts] == [True, True, False, False, True, False]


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


@pytest.mark.parametrize("how", ["write", "compute"])
def test_a_constant_travels_once(how):
    graph, weights = Graph(plan_reads(xr.Dataset({"a": (("y", "x"), np.ones((1, 1)))}), ["a"], "time", 0)), bytes(10**6)
    shared = graph.constant("model", weights)
    arrays = [
        graph.array(name, {(n,): (np.full, 1, Task(None, len, shared)) for n in range(8)}, [[1] * 8], int)
        for name in "ab"
    ]
    sent = []

    def get(tasks, keys, **_):
        sent.append(len(cloudpickle.dumps(tasks)))
        return dask.get(tasks, keys)

    with dask.config.set(scheduler=get, num_workers=1):
        run(arrays[0].dask, arrays[0].__dask_keys__(), here=False, label=None) if how == "write" else dask.compute(
            arrays
        )
    assert len(weights) < sum(sent) < 1.1 * len(weights)
