"""A cube's Dask graph as a compact value that a task can carry."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import dask.array as da
import numpy as np
from dask.blockwise import Blockwise
from dask.core import flatten
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import Alias, GraphNode, TaskRef

from cubesr.blocks.internals import build_node, find_chunk_lengths, find_storage_chunks, get_largest_chunk
from cubesr.blocks.sources import SourceArray

_CARRIED_BYTES = 4 * 2**20  # a layer with more data than this stays with the scheduler


def get_layer_name(key: Hashable) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def get_key(argument: Any) -> Any:
    """The key that a task's argument refers to, or None."""
    return argument.key if isinstance(argument, TaskRef) else argument.target if isinstance(argument, Alias) else None


class TaskLayer(MaterializedLayer):
    """Tasks of cubesr's own. Unless they are ``repeatable``, only the scheduler runs them, once each."""

    def __init__(self, tasks: Mapping[Any, Any], label: str, repeatable: bool) -> None:
        super().__init__(tasks)  # which takes any annotations that are in force
        self.label, self.repeatable = label, repeatable


@dataclass(frozen=True, repr=False)
class Subgraph:
    """The tasks behind some (step, y, x) arrays. Blockwise layers build a task only when it is asked for."""

    layers: Mapping[str, Layer]
    variables: Mapping[str, tuple[str, tuple[tuple[int, ...], ...]]]  # the Dask name and the chunks of each
    lengths: Mapping[str, list[int | None] | None] = field(default_factory=dict)  # as far as known, by layer
    storage: Mapping[str, tuple[int, ...] | None] = field(default_factory=dict)  # the chunks of stored arrays, by key
    is_remote: bool = False  # whether a source downloads its pixels

    @classmethod
    def of(cls, arrays: Mapping[str, da.Array]) -> "Subgraph":
        layers = {name: layer for array in arrays.values() for name, layer in array.dask.layers.items()}
        return cls(layers, {name: (array.name, array.chunks) for name, array in arrays.items()})

    def __dask_tokenize__(self) -> object:
        return self.variables, sorted(self.layers)

    def __contains__(self, key: Any) -> bool:
        return isinstance(key, str | tuple) and self.find_layer(key) is not None

    def find_layer(self, key: Any) -> str | None:
        layer = self.layers.get(name := get_layer_name(key))
        if layer is not None and (isinstance(key, tuple) if isinstance(layer, Blockwise) else key in layer):
            return name
        return next((n for n, layer in self.layers.items() if not isinstance(layer, Blockwise) and key in layer), None)

    def find_node(self, key: Any) -> GraphNode:
        return build_node(self.layers[self.find_layer(key) or ""], key, self)

    @property
    def is_repeatable(self) -> bool:
        """Whether its tasks may run more than once, and on any worker."""
        return not any(
            (isinstance(layer, TaskLayer) and not layer.repeatable) or "resources" in (layer.annotations or {})
            for layer in self.layers.values()
        )

    @property
    def has_source(self) -> bool:
        """Whether any pixels come from ``make_lazy_arrays``."""
        return any(isinstance(array, SourceArray) for array in self.find_stored_arrays().values())

    @property
    def images_per_chunk(self) -> int:
        """The most images that any chunk holds, in Dask or in storage."""
        shapes = [*self.storage.values(), *map(get_largest_chunk, self.layers.values())]
        return max((math.prod(sorted(shape)[:-2]) for shape in shapes if shape), default=1)

    def find_stored_arrays(self) -> dict[str, Any]:
        """The arrays outside Dask that tasks read from, by key."""
        values = {name: getattr(self.find_node(name), "value", None) for name in self.layers if name in self}
        return {name: value for name, value in values.items() if hasattr(value, "shape")}


@dataclass(frozen=True)
class CulledGraph:
    """The part of a graph that its arrays need, split into what a task carries and what the scheduler holds."""

    carried: Subgraph
    held: dict[Any, Any]  # futures and chunks in memory, by key
    held_under: dict[Any, frozenset[Any]]  # which of those each key needs
    depth: int  # the longest chain of tasks


def cull_arrays(arrays: Mapping[str, da.Array]) -> CulledGraph:
    whole = Subgraph.of(arrays)
    # In a Blockwise layer all chunks are alike, so it is enough to follow the first.
    if all(isinstance(layer, Blockwise) or name in whole for name, layer in whole.layers.items()):
        culled = _cull(whole, {(array.name, 0, 0, 0) for array in arrays.values()})
        if not culled.held:
            return culled
    return _cull(whole, {key for array in arrays.values() for key in flatten(array.__dask_keys__())})


def _cull(whole: Subgraph, waiting: set[Any]) -> CulledGraph:
    layers: dict[str, Layer] = {}
    nodes: dict[str, dict[Any, Any]] = defaultdict(dict)
    needs: dict[Any, Collection[Any]] = {}
    held: dict[Any, Any] = {}
    while waiting:
        found: dict[Any, Collection[Any]] = {}
        for name, keys in _group_by_layer(whole, waiting).items():
            if name is None:  # futures that are arguments of a task
                held |= {key: TaskRef(key) for key in keys}
            elif isinstance(layer := whole.layers[name], Blockwise):
                layers[name] = layer
                found |= layer.cull(keys, [])[1]
            else:
                held |= _find_held(layer, keys)
                tasks = {key: build_node(layer, key, whole) for key in keys if key not in held}
                nodes[name] |= tasks
                found |= {key: task.dependencies for key, task in tasks.items()}
        needs |= found
        waiting = {key for keys in found.values() for key in keys if key not in needs and key not in held}
    for name, tasks in nodes.items():
        layers[name] = MaterializedLayer(tasks, collection_annotations=whole.layers[name].collection_annotations)

    depths, under = dict.fromkeys(held, 0), {key: frozenset([key]) for key in held}
    stack = list(needs)  # inputs were mostly found after their users, so few keys wait
    while stack:
        if missing := [needed for needed in needs[stack[-1]] if needed not in depths]:
            stack += missing
        elif (key := stack.pop()) not in depths:
            depths[key] = 1 + max(map(depths.__getitem__, needs[key]), default=0)
            if held:
                parts = {under[needed] for needed in needs[key]}
                under[key] = parts.pop() if len(parts) == 1 else frozenset().union(*parts)
    lengths = {name: find_chunk_lengths(name, whole.layers[name]) for name in layers}
    stored = whole.find_stored_arrays()
    storage = {key: find_storage_chunks(array) for key, array in stored.items()}
    is_remote = any(isinstance(array, SourceArray) and array.source.is_remote for array in stored.values())
    carried = Subgraph(layers, whole.variables, lengths, storage, is_remote)
    return CulledGraph(carried, held, under, max(depths.values(), default=0))


def _group_by_layer(whole: Subgraph, keys: set[Any]) -> dict[str | None, set[Any]]:
    """The keys that each layer holds. Those that no layer holds are under None."""
    groups: dict[str | None, set[Any]] = defaultdict(set)
    # A rechunk has many keys that are named after no layer. Searching for them one by one is slow.
    unnamed = {key for key in keys if get_layer_name(key) not in whole.layers}
    for name, layer in whole.layers.items():
        if isinstance(layer, MaterializedLayer) and (found := unnamed & layer.mapping.keys()):
            groups[name] = found
            unnamed -= found
    for key in keys.difference(*groups.values()):
        groups[whole.find_layer(key)].add(key)
    return groups


def _find_held(layer: Layer, keys: Collection[Any]) -> dict[Any, Any]:
    """The futures among ``keys``, and their arrays if those are large together."""
    values = {key: layer[key] for key in keys}
    futures = {key: value for key, value in values.items() if isinstance(value, TaskRef) or get_key(value) == key}
    data = {key: getattr(value, "value", value) for key, value in values.items()}
    sizes = {key: value.nbytes for key, value in data.items() if isinstance(value, np.ndarray)}
    return futures | ({key: values[key] for key in sizes} if sum(sizes.values()) > _CARRIED_BYTES else {})
