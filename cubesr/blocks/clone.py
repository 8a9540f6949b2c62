"""Computing Dask arrays a second time, once a statistic of all their chunks is known.

Sharing the chunks of the first pass would keep every one in memory until then. Dask's own ``bind`` does this job, but
loses dependencies of graphs that it has to rename.
"""

from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task, TaskRef


def clone_after(arrays: Sequence[da.Array], statistic: da.Array) -> list[da.Array]:
    """Equal arrays that share no task with these, and whose first tasks wait for a one-chunk ``statistic``."""
    with dask.config.set({"optimization.fuse.active": True}):
        graph = HighLevelGraph.merge(*(array.dask for array in arrays))
        nodes = da.optimize(graph, list(flatten([array.__dask_keys__() for array in arrays])))
    token, gate = (
        tokenize(statistic.name, [array.name for array in arrays]),
        TaskRef((statistic.name, *[0] * statistic.ndim)),
    )

    def renamed(key: Any) -> Any:
        return (f"{key[0]}-{token}", *key[1:]) if isinstance(key, tuple) else f"{key}-{token}"

    tasks = {}
    for key, node in nodes.items():
        inputs = [needed for needed in node.dependencies if needed in nodes]
        copy = node.substitute({needed: renamed(needed) for needed in inputs}, key=renamed(key))
        tasks[renamed(key)] = copy if inputs else Task(renamed(key), _second, gate, copy)
    base = HighLevelGraph.from_collections(token, tasks, [statistic])  # type: ignore[list-item]

    def copy_of(array: da.Array) -> da.Array:
        name = f"again-{tokenize(array.name, token)}"
        layer: Any = {(name, *key[1:]): Alias((name, *key[1:]), renamed(key)) for key in flatten(array.__dask_keys__())}
        graph = HighLevelGraph({**base.layers, name: layer}, {**base.dependencies, name: {token}})
        return da.Array(graph, name, array.chunks, meta=meta_from_array(array))

    return [copy_of(array) for array in arrays]


def _second(_: object, value: Any) -> Any:
    return value
