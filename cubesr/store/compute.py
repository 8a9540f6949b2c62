"""Computing a write, with a progress bar, on whichever scheduler is in use."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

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

from cubesr.errors import InputError


def _client() -> Any:
    """The ``distributed`` client that Dask would use, if any."""
    return getattr(get_scheduler(), "__self__", None)


def cores() -> int:
    """How many tasks can run at once."""
    if (client := _client()) is not None:
        return max(sum(client.nthreads().values()), 1)
    return int(dask.config.get("num_workers", None) or CPU_COUNT)


def check_workers_reach(store: Store) -> None:
    """Workers with a disk or memory of their own would each write a part there, and leave the store empty."""
    if (client := _client()) is None:
        return
    if isinstance(store, MemoryStore) or getattr(getattr(store, "fs", None), "protocol", None) == "memory":
        raise InputError("Dask workers cannot write into this process's memory. Give a path or a URL.")
    if not isinstance(store, LocalStore):
        return
    folder = next(path for path in store.root.parents if path.is_dir())
    with tempfile.NamedTemporaryFile(suffix=".partial", dir=folder) as probe:
        seen = client.run(os.path.exists, probe.name)
    if not all(seen.values()):
        raise InputError(
            f"Some Dask workers cannot see {folder}. Write a Zarr store to a shared disk or to object "
            "storage, or call `.compute()` first if the result fits in memory."
        )


def run(graph: HighLevelGraph, keys: Sequence[Any], *, here: bool, label: str | None) -> list[Any]:
    """The results of ``keys``. With ``here``, in this process whatever the scheduler. No label, no progress bar."""
    if not keys:
        return []
    needs = {
        key: needed
        for layer in graph.layers.values()
        if (needed := (layer.annotations or {}).get("resources"))
        for key in layer
    }
    # Fusion renames tasks, which would part them from their needs.
    with dask.config.set({"optimization.fuse.active": False} if needs else {}):
        graph = optimize(graph, list(keys))
    with tqdm(desc=label, total=len(keys), unit="block", disable=label is None) as bar:
        if not here and (client := _client()) is not None:
            return _on_cluster(client, graph, list(keys), needs, bar)
        get, wanted = dask.threaded.get if here else get_scheduler() or dask.threaded.get, set(keys)
        # With a pool of our own, no task is still writing when an error reaches the caller.
        with (
            Callback(posttask=lambda key, *_: bar.update(key in wanted)),
            ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT) as pool,
        ):
            own = {"pool": pool} if get is dask.threaded.get and not dask.config.get("pool", None) else {}
            return list(get(graph, list(keys), **own))


def _on_cluster(client: Any, graph: HighLevelGraph, keys: list[Any], needs: dict[Any, Any], bar: Any) -> list[Any]:
    import distributed

    futures = client.get(graph, keys, sync=False, resources=needs and (lambda key: needs.get(key, {})))
    results = {}
    try:
        for future, result in distributed.as_completed(futures, with_results=True):
            if future.status == "cancelled":
                future.result()
            results[future.key] = result
            future.release()  # or the loss of its worker would have the cell computed again
            bar.update()
    finally:
        client.cancel(futures)
    return [results[key] for key in keys]
