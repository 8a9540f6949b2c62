"""How a task gets the pixels of a window, whatever the cube's chunks are."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol

import dask.array as da
import numpy as np
import xarray as xr
import xxhash
from dask.base import tokenize
from dask.task_spec import DataNode, List, Task, TaskRef
from numpy.typing import NDArray

from cubesr.core.grid import Window, shift_window

# Gives one variable's (y, x) pixels at one step of time, for a window agreed beforehand.
Read = Callable[[str, int], NDArray[Any]]
READER_KEY = "cubesr_reader"


class Reader(Protocol):
    """A source that can read any window of any date by itself. A cube carries it in ``encoding[READER_KEY]``."""

    @property
    def origin(self) -> tuple[int, int, int]:
        """Where a slice starts in the whole cube."""

    def open(self, window: Window) -> Read: ...

    def array(self, name: str) -> da.Array:
        """One variable of the whole cube."""

    def behind(self, cube: xr.Dataset, names: Sequence[str]) -> "Reader | None":
        """The reader of exactly these variables' pixels, or None if the cube has been altered."""


def origin_in(
    reader: Reader, times: NDArray[Any], grid: Any, cube: xr.Dataset, names: Sequence[str]
) -> tuple[int, int, int] | None:
    """Dask names an array by how it was made, so equal names prove that a cube is a plain slice of a reader's."""
    axes = {"time": times, "y": grid.coords["y"].values, "x": grid.coords["x"].values}
    if (
        any(cube[name].dims != tuple(axes) or cube[name].chunks is None for name in names)
        or cube["time"].dtype.kind != "M"
    ):
        return None
    time, y, x = (int(np.abs(values - cube[dim].values[0]).argmin()) for dim, values in axes.items())
    index = tuple(slice(start, start + cube.sizes[dim]) for start, dim in zip((time, y, x), axes, strict=True))
    return (time, y, x) if all(reader.array(name)[index].name == cube[name].data.name for name in names) else None


class Pixels(Protocol):
    """The part of a Dask graph that feeds tasks their windows."""

    token: str
    arrays: list[da.Array]  # what the tasks depend on
    nodes: Mapping[str, Any]  # what else the graph needs
    block_px: int  # the size of window that suits this source

    def task(self, window: Window) -> Task:
        """A task that gives the ``Read`` of a window."""


class OnDemand:
    """Tasks read for themselves, so dates that selection does not want are never fetched."""

    block_px = 1024

    def __init__(self, reader: Reader) -> None:
        self.token = f"reader-{tokenize(reader)}"
        self.arrays: list[da.Array] = []
        self.nodes: Mapping[str, Any] = {self.token: DataNode(self.token, reader)}

    def task(self, window: Window) -> Task:
        return Task(None, _bind_reader, TaskRef(self.token), window)


def _bind_reader(reader: Reader, window: Window) -> Read:
    return reader.open(window)


def _along(array: xr.DataArray, dim: str) -> xr.DataArray:
    return (array if dim in array.dims else array.expand_dims(dim)).transpose(dim, "y", "x")


class InMemory:
    """Tasks are handed views, so dates that selection does not want are never copied."""

    block_px = 512

    def __init__(self, cube: xr.Dataset, names: Sequence[str], dim: str) -> None:
        self.values = {name: _along(cube[name], dim).values for name in names}
        self.arrays: list[da.Array] = []
        self.nodes: Mapping[str, Any] = {}
        # By content, so that a write can be resumed. Dask's own naming would copy the arrays.
        digest = xxhash.xxh3_128(repr([(n, v.shape, v.dtype) for n, v in self.values.items()]).encode())
        for plane in chain(*self.values.values()):
            digest.update(np.ascontiguousarray(plane).data)
        self.token = digest.hexdigest()

    def task(self, window: Window) -> Task:
        return Task(None, partial(_bind_views, {name: values[:, *window] for name, values in self.values.items()}))


def _bind_views(views: Mapping[str, NDArray[Any]]) -> Read:
    return lambda name, step: views[name][step]


class FromChunks:
    """Tasks are handed all dates of the chunks that their window touches.

    Chunks are cut ``margin`` pixels either side of each block's edge, so a task keeps only thin strips
    of its neighbours alive.
    """

    def __init__(self, cube: xr.Dataset, names: Sequence[str], dim: str, margin: int, block_px: int) -> None:
        self.block_px = block_px
        self.edges = [self._edges(cube.sizes[axis], margin) for axis in ("y", "x")]
        chunks = {"y": tuple(np.diff(self.edges[0]).tolist()), "x": tuple(np.diff(self.edges[1]).tolist())}
        self.names = tuple(names)
        self.arrays: list[da.Array] = []
        for name in names:
            array = _along(cube[name], dim)
            array = array.chunk({dim: -1, "y": self.block_px, "x": self.block_px}).chunk(chunks)
            self.arrays.append(array.data)
        self.nodes: Mapping[str, Any] = {}
        self.token = tokenize([array.name for array in self.arrays])

    def _edges(self, size: int, margin: int) -> NDArray[np.int_]:
        inner = np.arange(self.block_px, size, self.block_px)
        return np.unique(np.clip([0, size, *(inner - margin), *(inner + margin)], 0, size))

    def task(self, window: Window) -> Task:
        rows, columns = (
            range(np.searchsorted(edges, span.start, "right") - 1, np.searchsorted(edges, span.stop))
            for edges, span in zip(self.edges, window, strict=True)
        )
        pieces = (
            List(*(List(*(TaskRef((array.name, 0, r, c)) for c in columns)) for r in rows)) for array in self.arrays
        )
        top, left = int(self.edges[0][rows[0]]), int(self.edges[1][columns[0]])
        return Task(None, _bind_pieces, self.names, List(*pieces), shift_window(window, -top, -left))


def _bind_pieces(names: Sequence[str], pieces: list[list[list[NDArray[Any]]]], inside: Window) -> Read:
    return lambda name, step: np.block([[piece[step] for piece in row] for row in pieces[names.index(name)]])[inside]


def _reader_of(cube: xr.Dataset, names: Sequence[str]) -> Reader | None:
    reader: Reader | None = cube.encoding.get(READER_KEY)
    return reader and reader.behind(cube, names)


def slice_cube(cube: xr.Dataset, names: Sequence[str], steps: Sequence[int], window: Window) -> xr.Dataset:
    """As ``isel`` with ascending ``steps``, but still read on demand if they are a run of them."""
    if steps[-1] - steps[0] >= len(steps):
        return cube.isel(time=steps, y=window[0], x=window[1])
    index = slice(int(steps[0]), int(steps[-1]) + 1), *window
    part = cube.isel(dict(zip(("time", "y", "x"), index, strict=True)))
    if reader := _reader_of(cube, names):
        absolute = tuple(slice(s.start + first, s.stop + first) for s, first in zip(index, reader.origin, strict=True))
        for name in names:
            part[name] = part[name].copy(data=reader.array(name)[absolute])
    return part


def pixels_of(cube: xr.Dataset, names: Sequence[str], dim: str, margin: int, block_px: int = 512) -> Pixels:
    """The cheapest way to feed ``names`` to tasks that look ``margin`` pixels beyond their block."""
    if reader := _reader_of(cube, names):
        return OnDemand(reader)
    # An unchunked array may still be on disk, and then must stay there.
    in_memory = all(cube[name].chunks is None and cube.variables[name]._in_memory for name in names)
    return InMemory(cube, names, dim) if in_memory else FromChunks(cube, names, dim, margin, block_px)
