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

from cubesr.blocks.bundles import bundled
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
    folder = next(path for path in (store.root, *store.root.parents) if path.is_dir())
    with tempfile.NamedTemporaryFile(suffix=".partial", dir=folder) as probe:
        seen = client.run(os.path.exists, probe.name)
    if not all(seen.values()):
        raise InputError(
            f"Some Dask workers cannot see {folder}. Write a Zarr store to a shared disk or to object "
            "storage, or call `.compute()` first if the result fits in memory."
        )


def run(graph: HighLevelGraph, keys: Sequence[Any], *, here: bool, label: str | None) -> dict[Any, Any]:
    """Compute ``keys``, and give the results of those that are one of a kind.

    With ``here``, in this process whatever the scheduler. No label, no progress bar.
    """
    if not keys:
        return {}
    needs = {
        key: needed
        for layer in graph.layers.values()
        if (needed := (layer.annotations or {}).get("resources"))
        for key in layer
    }
    client = None if here else _client()
    # Fusion would part tasks from their needs.
    with dask.config.set({"optimization.fuse.active": not needs}):
        tasks = optimize(graph, list(keys))
    outputs = dict.fromkeys(keys, 1)
    if not needs:
        tasks, outputs = bundled(tasks, keys, cores())
    with tqdm(desc=label, total=len(keys), unit="block", disable=label is None) as bar:

        def finished(key: Any, *_: object) -> None:
            bar.update(outputs.get(key, 0))

        if client is not None:
            values = _on_cluster(client, tasks, list(outputs), needs, finished)
        else:
            get = dask.threaded.get if here else get_scheduler() or dask.threaded.get
            # With a pool of our own, no task is still writing when an error reaches the caller.
            with (
                Callback(posttask=finished),
                ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT) as pool,
            ):
                own = {"pool": pool} if get is dask.threaded.get and not dask.config.get("pool", None) else {}
                values = get(tasks, list(outputs), **own)
    return dict(zip(outputs, values, strict=True))


def _on_cluster(client: Any, tasks: Any, keys: list[Any], needs: dict[Any, Any], finished: Any) -> list[Any]:
    import distributed

    futures = client.get(tasks, keys, sync=False, resources=needs and (lambda key: needs.get(key, {})))
    results = {}
    try:
        for future in distributed.as_completed(futures):
            results[future.key] = future.result()
            future.release()  # or the loss of its worker would have it computed again
            finished(future.key)
    finally:
        client.cancel(futures)
    return [results[key] for key in keys]
