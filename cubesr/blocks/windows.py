"""How a task gets the pixels of a window, however the cube was made."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, product
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import xxhash
from dask.base import tokenize
from dask.task_spec import DataNode, List, Task, TaskRef
from numpy.typing import NDArray

from cubesr.blocks.cache import ChunkCache
from cubesr.blocks.evaluate import CACHE_KEY, WindowReader
from cubesr.blocks.read_ahead import make_read_ahead_task
from cubesr.blocks.subgraph import CulledGraph, Subgraph, cull_arrays
from cubesr.core.grid import Window, shift_window
from cubesr.core.variables import is_in_memory

# Gives one variable's (y, x) pixels at one step of time, for a window agreed beforehand. They must not be changed.
Read = Callable[[str, int], NDArray[Any]]
_LARGE_BLOCK_PX = 1024
_FEW_IMAGES = 16  # in a chunk, such as the bands of one date
_DISK_CHUNK_PX = 1024
_MAX_DEPTH = 100  # tasks in a chain, which is followed by recursion


def downloads(read: Read) -> bool:
    """Whether ``prefetch`` does anything for it."""
    return getattr(read, "is_remote", False)


def prefetch(read: Read, names: Iterable[str], steps: Iterable[int]) -> None:
    """Start to download these variables on these dates, all at once, and return. Repeating it costs little."""
    if downloads(read):
        read.prefetch(list(names), list(steps))  # type: ignore[attr-defined]


class Pixels:
    """The part of a Dask graph that feeds tasks their windows."""

    token: str
    block_px: int  # the size of window that suits the cube
    arrays: Sequence[da.Array] = ()  # what the tasks depend on
    layers: Mapping[str, Mapping[Any, Any]] = {}  # what else the graph needs
    reads_all_steps = False  # or only those that a task asks for

    def task(self, window: Window) -> Task:
        """A task that gives the ``Read`` of a window."""
        raise NotImplementedError

    def open_remote(self, window: Window) -> WindowReader | None:
        """The reader of the variables that cubesr downloads, if any, for use outside a task."""
        return None


class OnDemandPixels(Pixels):
    """Tasks carry the cube's graph, and compute from it only the dates that they ask for."""

    def __init__(self, culled: CulledGraph, block_px: int) -> None:
        self.block_px, self._culled = block_px, culled
        self._downloads = culled.carried.is_remote and not culled.held  # any window, with no help from the scheduler
        self.token = tokenize(culled.carried.variables)
        self._name = f"cube-{tokenize(culled.carried, len(culled.held))}"
        # As the result of a task, the cache lasts for one computation.
        nodes = DataNode(self._name, culled.carried), Task(CACHE_KEY, ChunkCache)
        self.layers = {str(node.key): {node.key: node} for node in nodes}
        if culled.held:
            self.layers = {**self.layers, f"held-{self._name}": culled.held}

    def task(self, window: Window) -> Task:
        keys: set[Any] = set()
        for name, (steps, *sizes) in self._culled.carried.variables.values() if self._culled.held else ():
            rows, columns = _find_chunks_under(window, [np.cumsum([0, *axis]) for axis in sizes])
            keys.update(*(self._culled.held_under[name, *index] for index in product(range(len(steps)), rows, columns)))
        held = sorted(keys, key=str)
        inputs = TaskRef(self._name), TaskRef(CACHE_KEY), window, DataNode(None, held), List(*map(TaskRef, held))
        return Task(None, WindowReader, *inputs, make_read_ahead_task(self._name, window) if self._downloads else ())

    def open_remote(self, window: Window) -> WindowReader | None:
        return WindowReader(self._culled.carried, ChunkCache(), window, (), ()) if self._downloads else None


class InMemoryPixels(Pixels):
    """Tasks are handed views, so dates that they do not ask for are never copied."""

    block_px = 512

    def __init__(self, values: Mapping[str, NDArray[Any]]) -> None:
        self._values = values
        # By content, so that a write can be resumed. Dask's own naming would copy the arrays.
        digest = xxhash.xxh3_128(repr([(n, v.shape, v.dtype) for n, v in values.items()]).encode())
        for plane in chain(*values.values()):
            digest.update(np.ascontiguousarray(plane).data)
        self.token = digest.hexdigest()

    def task(self, window: Window) -> Task:
        return Task(None, partial(_bind_views, {name: values[:, *window] for name, values in self._values.items()}))


def _bind_views(views: Mapping[str, NDArray[Any]]) -> Read:
    return lambda name, step: views[name][step]


class ChunkedPixels(Pixels):
    """Tasks depend on all dates of the chunks that their window touches, which the scheduler computes once.

    Chunks are cut ``margin`` pixels either side of each block's edge, so a task keeps only thin strips
    of its neighbours alive.
    """

    reads_all_steps = True

    def __init__(self, arrays: Mapping[str, da.Array], margin: int, block_px: int) -> None:
        self.block_px, self._names = block_px, tuple(arrays)
        self._edges = [self._cut(size, margin) for size in next(iter(arrays.values())).shape[1:]]
        strips = (-1, *(tuple(np.diff(edges).tolist()) for edges in self._edges))
        self.arrays = [array.rechunk((-1, block_px, block_px)).rechunk(strips) for array in arrays.values()]
        self.token = tokenize(self._names, [array.name for array in self.arrays])

    def _cut(self, size: int, margin: int) -> NDArray[np.int_]:
        inner = np.arange(self.block_px, size, self.block_px)
        return np.unique(np.clip([0, size, *(inner - margin), *(inner + margin)], 0, size))

    def task(self, window: Window) -> Task:
        rows, columns = _find_chunks_under(window, self._edges)
        pieces = (
            List(*(List(*(TaskRef((array.name, 0, r, c)) for c in columns)) for r in rows)) for array in self.arrays
        )
        top, left = int(self._edges[0][rows[0]]), int(self._edges[1][columns[0]])
        return Task(None, _bind_pieces, self._names, List(*pieces), shift_window(window, -top, -left))


def _find_chunks_under(window: Window, edges: Sequence[NDArray[np.int_]]) -> list[range]:
    """The rows and the columns of the chunks that a window touches."""
    return [
        range(np.searchsorted(axis, span.start, "right") - 1, np.searchsorted(axis, span.stop))
        for axis, span in zip(edges, window, strict=True)
    ]


def _bind_pieces(names: Sequence[str], pieces: list[list[list[NDArray[Any]]]], inside: Window) -> Read:
    return lambda name, step: np.block([[piece[step] for piece in row] for row in pieces[names.index(name)]])[inside]


class MixedPixels(Pixels):
    """Variables that are fed in different ways, such as lazy bands and a mask in memory."""

    def __init__(self, parts: Mapping[tuple[str, ...], Pixels]) -> None:
        self.parts = parts
        self.token = tokenize([(names, part.token) for names, part in parts.items()])
        self.block_px = next(iter(parts.values())).block_px
        self.layers = {name: layer for part in parts.values() for name, layer in part.layers.items()}
        self.reads_all_steps = all(part.reads_all_steps for part in parts.values())
        self._from_chunks = next((part for part in parts.values() if isinstance(part, ChunkedPixels)), Pixels())

    @property
    def arrays(self) -> Sequence[da.Array]:
        return self._from_chunks.arrays

    @arrays.setter
    def arrays(self, arrays: Sequence[da.Array]) -> None:
        self._from_chunks.arrays = arrays

    def task(self, window: Window) -> Task:
        reads = List(*(part.task(window) for part in self.parts.values()))
        return Task(None, _MixedReader, DataNode(None, list(self.parts)), reads)

    def open_remote(self, window: Window) -> WindowReader | None:
        return next(iter(self.parts.values())).open_remote(window)


class _MixedReader:
    def __init__(self, groups: Sequence[Sequence[str]], reads: Sequence[Read]) -> None:
        self._by_name = {name: read for names, read in zip(groups, reads, strict=True) for name in names}
        self.is_remote = any(map(downloads, reads))

    def __call__(self, name: str, step: int) -> NDArray[Any]:
        return self._by_name[name](name, step)

    def prefetch(self, names: Sequence[str], steps: Sequence[int]) -> None:
        for step, name in product(steps, names):
            prefetch(self._by_name[name], [name], [step])


def plan_reads(cube: xr.Dataset, names: Sequence[str], dim: str, margin: int, block_px: int = 512) -> Pixels:
    """The cheapest way to feed ``names`` to tasks that look ``margin`` pixels beyond their block."""
    arrays = {name: _to_step_array(cube.variables[name], dim) for name in names}
    loaded = {name: array for name, array in arrays.items() if not isinstance(array, da.Array)}
    lazy = {name: array for name, array in arrays.items() if name not in loaded}
    carried = {name: array for name, array in lazy.items() if _is_worth_carrying(array)}
    parts: dict[tuple[str, ...], Pixels] = {}
    if carried and (culled := cull_arrays(carried)).depth <= _MAX_DEPTH:
        block_px = _LARGE_BLOCK_PX if _suits_large_blocks(culled, block_px) else block_px
        parts[*carried,] = OnDemandPixels(culled, block_px)
        lazy = {name: array for name, array in lazy.items() if name not in carried}
    if lazy:
        parts[*lazy,] = ChunkedPixels(lazy, margin, block_px)
    if loaded:
        parts[*loaded,] = InMemoryPixels(loaded)
    return MixedPixels(parts) if len(parts) > 1 else parts[*arrays,]


def _to_step_array(variable: xr.Variable, dim: str) -> Any:
    """A (step, y, x) array of NumPy or Dask. What is still on disk stays there."""
    if variable.chunks is None and not is_in_memory(variable):
        stored = variable.encoding.get("preferred_chunks", {})
        sides = {axis: (side := stored.get(axis, 1)) * -(-_DISK_CHUNK_PX // side) for axis in ("y", "x")}
        variable = xr.DataArray(variable).chunk(dict.fromkeys(variable.dims, 1) | sides).variable
    return variable.set_dims((dim, "y", "x")).data


def _suits_large_blocks(culled: CulledGraph, block_px: int) -> bool:
    """Fewer margins mean less reading of a source or of wide chunks, but long runs of dates would not fit in memory."""
    graph = culled.carried
    is_wide = any(max(*rows, *columns) > block_px for _, (_, rows, columns) in graph.variables.values())
    return graph.has_source or (is_wide and not culled.held and graph.images_per_chunk <= _FEW_IMAGES)


def _is_worth_carrying(array: da.Array) -> bool:
    """One date leaves nothing to skip, unless a source can read exact windows of it."""
    graph = Subgraph.of({"": array})
    return graph.is_repeatable and (len(array) > 1 or graph.has_source)
