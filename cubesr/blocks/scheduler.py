"""Computing a write, with a progress bar, on whichever scheduler is in use.

Left to itself, a scheduler starts on the next block before the last one is written, and moves stacks of revisits
between workers. So each independent part of a large write becomes one task, a bundle: a block is then read, upscaled
and written in one place, with nothing else in memory. Meanwhile it downloads for the bundle that will take its place.
"""

import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import dask
import dask.core
import dask.threaded
from dask.array import optimize
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from scipy.cluster.hierarchy import DisjointSet
from tqdm.auto import tqdm
from zarr.abc.store import Store
from zarr.storage import LocalStore, MemoryStore

from cubesr.blocks.read_ahead import Windows, find_windows, read_ahead
from cubesr.blocks.subgraph import get_layer_name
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
    # Fusion would drop the tasks' resource annotations.
    with dask.config.set({"optimization.fuse.active": not needs}):
        tasks = optimize(graph, list(keys))
    tasks, bundles = (tasks, {}) if needs else _bundle(tasks, keys, count_cores())
    queue = sorted(bundles, key=str)  # neighbours in turn, while the blocks that they share are cached
    hosts = _link_bundles(tasks, queue, _count_threads_by_host(client))
    bundled = {key for members in bundles.values() for key in members}
    outputs = {name: len(members) for name, members in bundles.items()} | {k: 1 for k in keys if k not in bundled}
    with make_progress_bar(desc=label, total=len(keys), unit="block", show=label is not None) as bar:

        def finished(key: Any, *_: object) -> None:
            bar.update(outputs.get(key, 0))

        if client is not None:
            with dask.annotate(**_make_annotations(needs, queue, hosts)):
                futures = client.get(tasks, list(outputs), sync=False)
            values = _gather_results(client, futures, finished)
        else:
            _order_by_name(tasks, queue)
            get = dask.threaded.get if here else get_scheduler() or dask.threaded.get
            # With a pool of our own, no task is still writing when an error reaches the caller.
            with (
                Callback(posttask=finished),
                ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT) as pool,
            ):
                own = {"pool": pool} if get is dask.threaded.get and not dask.config.get("pool", None) else {}
                values = get(tasks, list(outputs), **own)
    results = dict(zip(outputs, values, strict=True))
    for name, members in bundles.items():
        results.update(zip(members, results.pop(name), strict=True))
    return results


def _make_annotations(needs: dict[Any, Any], queue: Sequence[Any], hosts: dict[Any, str]) -> dict[str, Any]:
    if needs:
        return {"resources": lambda key: needs.get(key, {})}
    ranks = {name: -rank for rank, name in enumerate(queue)}
    places = {"workers": lambda key: [hosts[key]] if key in hosts else [], "allow_other_workers": True}
    return {"priority": lambda key: ranks.get(key, 0)} | (places if hosts else {})


def _order_by_name(tasks: dict[Any, Any], names: Sequence[Any]) -> None:
    """Dask runs tasks that become ready together in any order, and those with an input of their own by name."""
    for name in names:
        task, turn = tasks[name], Task((f"turn-{name[0]}", *name[1:]), int)
        tasks[turn.key], tasks[name] = turn, Task(name, task.func, *task.args, turn.ref())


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


def _bundle(graph: Mapping[Any, Any], keys: Sequence[Any], cores: int) -> tuple[Any, dict[Any, list[Any]]]:
    """The graph in bundles if there are enough of them, and which of ``keys`` each bundle gives."""
    common = _find_common(graph)
    parts = DisjointSet(key for key in graph if key not in common)
    for key in parts:
        for needed in graph[key].dependencies:
            if needed in parts:
                parts.merge(key, needed)
    together = defaultdict(list)
    for key in keys:
        if key in parts:
            together[parts[key]].append(key)
    if not together or max(map(len, together.values())) * cores * _MIN_BUNDLES_PER_CORE > len(keys):
        return graph, {}

    tasks, bundles = {key: graph[key] for key in common}, {}
    for members in together.values():
        name = (f"bundle-{members[0][0]}", *members[0][1:])
        inner = {key: graph[key] for key in parts.subset(members[0])}
        needed = list({key for task in inner.values() for key in task.dependencies} - set(inner))
        tasks[name] = Task(name, _Bundle(inner, members, needed), *map(TaskRef, needed))
        bundles[name] = members
    return tasks, bundles


@dataclass
class _Bundle:
    """Computes ``keys`` from the values of the ``needed`` ones. Further inputs only say when."""

    tasks: dict[Any, Any]
    keys: list[Any]
    needed: list[Any]
    next_windows: Windows = field(default_factory=dict)

    def __call__(self, *values: Any) -> Any:
        given = {key: DataNode(key, value) for key, value in zip(self.needed, values, strict=False)}
        with read_ahead(self.next_windows):
            return dask.core.get(self.tasks | given, self.keys)


def _link_bundles(tasks: Mapping[Any, Any], names: Sequence[Any], threads: Counter[str]) -> dict[Any, str]:
    """Tell each bundle that downloads which windows come next on its machine. Return its host, if there are several.

    Only the workers of one machine share what they fetch, so each machine gets bundles that lie together.
    """
    windows = {name: found for name in names if (found := find_windows(tasks[name].func.tasks))}
    queue, hosts, taken = list(windows), dict[Any, str](), 0
    for host, count in threads.items():
        first, taken = len(queue) * taken // threads.total(), taken + count
        own = queue[first : len(queue) * taken // threads.total()]
        hosts |= dict.fromkeys(own, host)
        for name, successor in zip(own, own[count:], strict=False):
            tasks[name].func.next_windows = windows[successor]
    return hosts if len(threads) > 1 else {}


def _find_common(graph: Mapping[Any, Any]) -> set[Any]:
    """Tasks that occur once, such as the weights and the chosen date, and their dependencies."""
    counts = Counter(map(get_layer_name, graph))
    waiting = [key for key in graph if counts[get_layer_name(key)] == 1]
    common = set(waiting)
    while waiting:
        new = {key for key in graph[waiting.pop()].dependencies if key in graph} - common
        common |= new
        waiting += new
    return common
