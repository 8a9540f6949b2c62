"""A small builder of Dask graphs whose tasks give several arrays at once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, Task, TaskRef
from numpy.typing import DTypeLike

from cubesr.blocks.subgraph import TaskLayer, get_layer_name
from cubesr.blocks.windows import Pixels

Call = tuple[Any, ...]  # a function and its arguments


class Graph:
    """Layers of tasks on top of a cube's pixels. ``options`` is all else that the results depend on.

    If the results are ``repeatable``, a later call that wants few of their dates computes those in its own tasks.
    Otherwise the scheduler computes every date, and each chunk once, which suits a network.
    """

    def __init__(self, pixels: Pixels, *options: object, repeatable: bool = False) -> None:
        self._token, self._repeatable = tokenize(pixels.token, *options), repeatable
        self._inputs = set(pixels.layers)
        self._layers: dict[str, Any] = {}
        self._needs: dict[str, set[str]] = {}
        for array in pixels.arrays:
            self.use(array)
        for name, layer in pixels.layers.items():
            self._layers[name], self._needs[name] = layer, set()

    def join(self, other: "Graph") -> None:
        """Let later tasks depend on another graph's."""
        self._token = tokenize(self._token, other._token)
        self._layers |= other._layers
        self._needs |= other._needs
        self._inputs |= other._inputs

    def use(self, array: da.Array) -> TaskRef:
        """Let tasks depend on an array, and refer to its first chunk."""
        self._layers |= array.dask.layers
        self._needs |= array.dask.dependencies
        return TaskRef((array.name, *[0] * array.ndim))

    def constant(self, label: str, value: object) -> TaskRef:
        """Hold a large value once, however many tasks use it."""
        name = f"{label}-{self._token}"
        self._layers[name], self._needs[name] = {name: DataNode(name, value)}, set()
        return TaskRef(name)

    def add(self, label: str, calls: Mapping[tuple[int, ...], Call]) -> dict[tuple[int, ...], TaskRef]:
        """Add a layer of calls, whose arguments may be tasks or earlier results, and refer to its results."""
        name = f"{label}-{self._token}"
        tasks = {(name, *index): Task((name, *index), *call) for index, call in calls.items()}
        self._layers[name] = TaskLayer(tasks, label, self._repeatable)
        needed = {get_layer_name(key) for task in tasks.values() for key in task.dependencies}
        # The keys of persisted chunks are not named for the layer that holds them here.
        self._needs[name] = needed if needed <= set(self._layers) else needed & set(self._layers) | self._inputs
        return {index: TaskRef((name, *index)) for index in calls}

    def array(
        self, label: str, calls: Mapping[tuple[int, ...], Call], chunks: Sequence[Sequence[int]], dtype: DTypeLike
    ) -> da.Array:
        """An array with one call a chunk."""
        self.add(label, calls)
        name = f"{label}-{self._token}"
        graph = HighLevelGraph(dict(self._layers), dict(self._needs)).cull_layers([name])
        return da.Array(graph, name, tuple(map(tuple, chunks)), meta=np.empty((0,) * len(chunks), dtype))

    def compute(self, results: Sequence[TaskRef]) -> tuple[Any, ...]:
        graph = HighLevelGraph(dict(self._layers), dict(self._needs))
        return dask.compute(*(Delayed(result.key, graph, layer=get_layer_name(result.key)) for result in results))


def recompute_after(sources: Sequence[Pixels], statistic: da.Array) -> None:
    """Have the scheduler compute the chunks of ``sources`` a second time, once a one-chunk ``statistic`` is known.

    Sharing the chunks of the pass that made the statistic would keep every one in memory until then.
    """
    if arrays := [array for source in sources for array in source.arrays]:
        copies = iter(_clone_after(arrays, statistic))
        for source in sources:
            source.arrays = [next(copies) for _ in source.arrays]


def _clone_after(arrays: Sequence[da.Array], statistic: da.Array) -> list[da.Array]:
    """Equal arrays that share no task with these, and whose first tasks wait for ``statistic``.

    Dask's own ``bind`` does this job, but loses dependencies of graphs that it has to rename.
    """
    with dask.config.set({"optimization.fuse.active": True}):
        graph = HighLevelGraph.merge(*(array.dask for array in arrays))
        nodes = da.optimize(graph, list(flatten([array.__dask_keys__() for array in arrays])))
    token = tokenize(statistic.name, [array.name for array in arrays])
    gate = TaskRef((statistic.name, *[0] * statistic.ndim))

    def rename_key(key: Any) -> Any:
        return (f"{key[0]}-{token}", *key[1:]) if isinstance(key, tuple) else f"{key}-{token}"

    tasks = {}
    for key, node in nodes.items():
        inputs = [needed for needed in node.dependencies if needed in nodes]
        copy = node.substitute({needed: rename_key(needed) for needed in inputs}, key=rename_key(key))
        tasks[rename_key(key)] = copy if inputs else Task(rename_key(key), _pass_value, gate, copy)
    base = HighLevelGraph.from_collections(token, tasks, [statistic])  # type: ignore[list-item]

    def copy_array(array: da.Array) -> da.Array:
        name = f"again-{tokenize(array.name, token)}"
        layer: Any = {
            (name, *key[1:]): Alias((name, *key[1:]), rename_key(key)) for key in flatten(array.__dask_keys__())
        }
        graph = HighLevelGraph({**base.layers, name: layer}, {**base.dependencies, name: {token}})
        return da.Array(graph, name, array.chunks, meta=meta_from_array(array))

    return [copy_array(array) for array in arrays]


def _pass_value(_: object, value: Any) -> Any:
    return value


def count_tasks(array: da.Array) -> Counter[str]:
    """How many tasks of each label, as given to ``Graph.add``, an array needs."""
    labels = {name: layer.label for name, layer in array.dask.layers.items() if isinstance(layer, TaskLayer)}
    needed = array.dask.cull(set(flatten(array.__dask_keys__()))) if labels else ()
    return Counter(labels[name] for name in map(get_layer_name, needed) if name in labels)
