"""Computing a write, with a progress bar, on whichever scheduler is in use.

Left to itself, a scheduler starts on the next block before the last one is written, and moves stacks of revisits
between workers. So the independent parts of a write start in a fixed order, and each downloads for the part that will
take its place. Tasks are joined into bundles. Between processes a bundle is a whole part, so that a block is read,
upscaled and written in one place. Threads share their memory, so there it is only what one result alone needs.
"""

import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import dask
import dask.threaded
from dask.array import optimize
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from tqdm.auto import tqdm
from zarr.abc.store import Store
from zarr.storage import LocalStore, MemoryStore

from cubesr.blocks.bundles import list_parts
from cubesr.blocks.internals import sort_ready_tasks
from cubesr.errors import InputError

# With fewer bundles for each core, the cores would idle while the last ones finish.
_MIN_BUNDLES_PER_CORE = 2


def _get_client() -> Any:
    """The ``distributed`` client that Dask would use, if any."""
    return getattr(get_scheduler(), "__self__", None)


def uses_cluster() -> bool:
    """Whether tasks run on the workers of a ``distributed`` client."""
    return _get_client() is not None


def count_cores() -> int:
    """How many tasks can run at once."""
    return sum(_count_threads_by_host(_get_client()).values())


def count_worker_threads() -> int:
    """How many tasks can run at once in one process."""
    return count_cores() if (client := _get_client()) is None else max(client.nthreads().values(), default=1)


def _count_threads_by_host(client: Any) -> Counter[str]:
    if client is None:
        return Counter({"": int(dask.config.get("num_workers", None) or CPU_COUNT)})
    threads = Counter[str]()
    for address, count in client.nthreads().items():
        threads[urlsplit(address).hostname or ""] += count
    return threads or Counter({"": 1})


def check_workers_reach(store: Store) -> None:
    """Workers with a disk or memory of their own would each write a part there, and leave the store empty."""
    if (client := _get_client()) is None:
        return
    if isinstance(store, MemoryStore) or getattr(getattr(store, "fs", None), "protocol", None) == "memory":
        raise InputError("Dask workers cannot write into this process's memory. Give a path or a URL.")
    if not isinstance(store, LocalStore):
        return
    folder = next(path for path in (store.root, *store.root.parents) if path.is_dir())
    with tempfile.NamedTemporaryFile(suffix=".partial", dir=folder) as probe:
        seen = client.run(os.path.exists, probe.name)
    if not all(seen.values()):
        raise InputError(
            f"Some Dask workers cannot see {folder}. Write a Zarr store to a shared disk or to object "
            "storage, or call `.compute()` first if the result fits in memory."
        )


def make_progress_bar(items: Iterable[Any] | None = None, *, show: bool, **options: Any) -> Any:
    """``tqdm``, which by itself reads ``TQDM_DISABLE`` only on import, and not at all in notebooks."""
    allowed = os.environ.get("TQDM_DISABLE", "").lower() in ("", "0", "false")
    return tqdm(items, disable=not (show and allowed), **options)


def run(graph: HighLevelGraph, keys: Sequence[Any], *, here: bool, label: str | None) -> dict[Any, Any]:
    """Compute ``keys``, and give the result of each.

    With ``here``, in this process whatever the scheduler. Without a label, there is no progress bar.
    """
    if not keys:
        return {}
    needs = {
        key: needed
        for layer in graph.layers.values()
        if (needed := (layer.annotations or {}).get("resources"))
        for key in layer
    }
    client = None if here else _get_client()
    get = dask.threaded.get if here else get_scheduler() or dask.threaded.get
    # Fusion would drop the tasks' resource annotations, and so would bundles.
    with dask.config.set({"optimization.fuse.active": not needs}):
        tasks = dict(optimize(graph, list(keys)))
    threads = _count_threads_by_host(client)
    most_results = len(keys) // (threads.total() * _MIN_BUNDLES_PER_CORE)  # of one bundle
    outputs = {key: [key] for key in keys}  # the results that each task gives
    ranks, hosts = dict[Any, int](), dict[Any, str]()
    for rank, part in enumerate([] if needs else list_parts(tasks, keys, threads)):
        if get is not dask.threaded.get and len(part.results) <= most_results:
            name = (f"bundle-{part.results[0][0]}", *part.results[0][1:])
            bundles, outputs[name] = {name: part.bundle_all(name)}, [outputs.pop(key)[0] for key in part.results]
        else:
            bundles = part.bundle_each(join=most_results > 0)
        for key in part.tasks:
            del tasks[key]
        tasks |= bundles
        ranks |= dict.fromkeys(bundles, rank)
        hosts |= dict.fromkeys(bundles, part.host) if part.host else {}
    with make_progress_bar(desc=label, total=len(keys), unit="block", show=label is not None) as bar:

        def finished(key: Any) -> None:
            bar.update(len(outputs.get(key, ())))

        if client is not None:
            with dask.annotate(**_make_annotations(needs, ranks, hosts)):
                futures = client.get(tasks, list(outputs), sync=False)
            values = _gather_results(client, futures, finished)
        else:
            values = _run_locally(get, tasks, list(outputs), ranks, finished)
    results: dict[Any, Any] = {}
    for (name, members), value in zip(outputs.items(), values, strict=True):
        results.update(zip(members, [value] if name in members else value, strict=True))
    return results


def _run_locally(
    get: Any, tasks: dict[Any, Any], keys: list[Any], ranks: Mapping[Any, int], finished: Callable[[Any], None]
) -> Any:
    """Dask finishes what it has begun before it starts anything else, so its ready tasks seldom need sorting.

    If a part starts with a single task, that goes before the rest of the previous part. So a block is read and
    selected, which mostly holds the GIL, beside a network, which does not.
    """
    users = Counter(needed for key in ranks for needed in tasks[key].dependencies if needed not in ranks)
    firsts = [key for key in ranks if ranks.keys().isdisjoint(tasks[key].dependencies)]
    counts, results = Counter(map(ranks.get, firsts)), set(keys)
    early = {key: ranks[key] - 1.5 for key in firsts if counts[ranks[key]] == 1 and key not in results}

    def sort(_: object, state: Any) -> None:
        sort_ready_tasks(state, lambda key: early.get(key, ranks.get(key, -math.inf)))

    def finish(key: Any, _value: object, graph: object, state: Any, _worker: object) -> None:
        finished(key)
        if users[key] > 1 or key in early:
            sort(graph, state)

    # With a pool of our own, no task is still writing when an error reaches the caller.
    with (
        Callback(start_state=sort, posttask=finish),
        ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT) as pool,
    ):
        own = {"pool": pool} if get is dask.threaded.get and not dask.config.get("pool", None) else {}
        return get(tasks, keys, **own)


def _make_annotations(needs: dict[Any, Any], ranks: dict[Any, int], hosts: dict[Any, str]) -> dict[str, Any]:
    if needs:
        return {"resources": lambda key: needs.get(key, {})}
    places = {"workers": lambda key: [hosts[key]] if key in hosts else [], "allow_other_workers": True}
    return {"priority": lambda key: -ranks.get(key, 0)} | (places if hosts else {})


def _gather_results(client: Any, futures: Sequence[Any], finished: Any) -> list[Any]:
    import distributed

    results = {}
    try:
        for future in distributed.as_completed(futures):
            results[future.key] = future.result()
            future.release()  # or the loss of its worker would have it computed again
            finished(future.key)
    finally:
        client.cancel(futures)
    return [results[future.key] for future in futures]
