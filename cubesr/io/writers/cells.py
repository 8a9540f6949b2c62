"""The tasks that write images. Each writes one cell: whole chunks of every image, so no two touch the same chunk."""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef
from zarr.abc.store import Store
from zarr.core.buffer import cpu
from zarr.storage import MemoryStore, StorePath

from cubesr.blocks.scheduler import count_worker_threads, run, uses_cluster
from cubesr.core.caching import cached_property
from cubesr.core.nodata import get_marker
from cubesr.errors import InputError
from cubesr.io.writers.backlog import Backlog
from cubesr.io.writers.layout import CHUNK_PX, list_gridded
from cubesr.io.writers.metadata import Metadata, join_path
from cubesr.io.writers.storage import Files, Storage
from cubesr.io.writers.transaction import Transaction

Region = Mapping[str, slice]  # by dimension; one that is not named is taken whole
CELL_PX = 2 * CHUNK_PX
_MAX_SATURATED = 0.01  # share of a cell


@dataclass(frozen=True)
class StoredImage:
    """An image's array in a store, and how it encodes values."""

    path: str
    document: dict[str, Any]  # Zarr's metadata
    dims: tuple[str, ...]
    scale: float
    offset: float
    marker: float | None  # the stored number for no data, other than NaN
    _uniform: dict[object, list[bytes | None]] = field(default_factory=dict, compare=False)  # by shape and value

    def open(self, store: Store, **config: Any) -> Any:
        return zarr.Array(zarr.AsyncArray(self.document, StorePath(store, self.path), config or None))  # type: ignore[call-overload]

    @cached_property
    def chunks(self) -> dict[str, int]:
        """The size of one file along each dimension."""
        array = self.open(MemoryStore())
        return dict(zip(self.dims, array.shards or array.chunks, strict=True))

    def list_chunks(self, region: Region) -> list[str]:
        """The keys of the chunks that a region touches."""
        array, ranges = self.open(MemoryStore()), []
        for dim, size, chunk in zip(self.dims, array.shape, array.shards or array.chunks, strict=True):
            start, stop, _ = region.get(dim, slice(None)).indices(size)
            ranges.append(range(start // chunk, -(-stop // chunk)))
        return [f"{self.path}/{array.metadata.encode_chunk_key(index)}" for index in product(*ranges)]

    def encode_chunks(self, region: Region, values: np.ndarray, storage: Storage) -> Files:
        """The files of a region, with None for those that hold only the fill value."""
        keys = self.list_chunks(region)
        if "time" in self.dims and region["time"].start % self.chunks["time"]:  # they hold earlier dates too
            return dict(zip(keys, self._compress(region, values, storage.read(keys)), strict=True))
        if any(values.strides):
            return dict(zip(keys, self._compress(region, values, {}), strict=True))
        # One value that is broadcast, as most quality layers are, and all that lies outside an area.
        if (kind := (values.shape, values.flat[0].tobytes())) not in self._uniform:
            self._uniform[kind] = self._compress(region, values, {})
        return dict(zip(keys, self._uniform[kind], strict=True))

    def _compress(self, region: Region, values: np.ndarray, old: Mapping[str, bytes]) -> list[bytes | None]:
        chunks: dict[str, Any] = {key: cpu.Buffer.from_bytes(content) for key, content in old.items()}
        array = self.open(MemoryStore(chunks))
        stored = self._encode(values, array.dtype)
        # Zarr's search for empty chunks takes as long as compression. One pixel of each mostly makes it needless.
        corners = stored[tuple(slice(None, None, self.chunks[dim]) for dim in self.dims)]
        if not chunks and np.all((corners != (array.fill_value or 0)) & (corners == corners)):
            array = self.open(array.store, write_empty_chunks=True)
        array[tuple(region.get(dim, slice(None)) for dim in self.dims)] = stored
        return [chunks[key].to_bytes() if key in chunks else None for key in self.list_chunks(region)]

    def _encode(self, values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        if values.dtype.kind != "f":
            stored = values.astype(dtype, copy=False)
            if not np.can_cast(values.dtype, dtype) and not np.array_equal(stored, values):
                raise self._out_of_range(values, dtype)
            return stored
        if (self.scale, self.offset) != (1, 0):
            values = values * (1 / self.scale)
            values -= self.offset / self.scale
        if dtype.kind != "f":
            values = values if dtype.itemsize <= 2 else values.astype(np.float64)
            lowest, highest = np.rint([values.min(), values.max()])
            is_marked = self.marker is not None and lowest <= self.marker <= highest
            if np.iinfo(dtype).min <= lowest <= highest < np.iinfo(dtype).max and not is_marked:  # and there is no NaN
                return np.rint(values, out=np.empty(values.shape, dtype), casting="unsafe")
            values = self._round(values, dtype)
        if self.marker is not None:
            values = np.where(np.isnan(values), self.marker, values)
        return values.astype(dtype, copy=False)

    def _round(self, values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        """To the integers that stand for data. A glint may saturate, as it does in the sensor, but no more may."""
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        rounded = values.round().clip(lowest + (self.marker == lowest), highest - (self.marker == highest))
        saturated = np.count_nonzero(np.abs(rounded - values) > 1) > _MAX_SATURATED * values.size
        if saturated or (self.marker is None and np.isnan(values).any()):
            raise self._out_of_range(values * self.scale + self.offset, dtype)
        if self.marker is not None and lowest < self.marker < highest:
            rounded[rounded == self.marker] += 1
        return rounded

    def _out_of_range(self, values: np.ndarray, dtype: np.dtype[Any]) -> InputError:
        lowest, highest = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max]) * self.scale + self.offset
        return InputError(
            f"{self.path.rpartition('/')[2]!r} runs from {np.fmin.reduce(values, None):g} to "
            f"{np.fmax.reduce(values, None):g}, and the store's {dtype} holds {lowest:.3g} to {highest:.3g}"
            f"{', and no NaN' * (self.marker is None)}. Write it to another store without packing."
        )

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """As float32, with NaN for no data."""
        values = stored.astype(np.float32, copy=False)
        if self.marker is not None:
            values = np.where(stored == self.marker, np.float32(np.nan), values)
        return values if (self.scale, self.offset) == (1, 0) else values * self.scale + self.offset

    def read_lazily(self, store: Store, first_step: int) -> xr.Variable:
        """The decoded values from the date ``first_step`` on."""
        array, sides = self.open(store), {"time": 1, "y": CELL_PX, "x": CELL_PX}
        chunks = [sides.get(dim, -1) for dim in self.dims]
        stored = da.from_array(array, chunks, name=False, meta=np.empty((0,) * array.ndim, array.dtype))
        variable = xr.Variable(self.dims, stored.map_blocks(self.decode, dtype=np.float32))
        return variable.isel(time=slice(first_step, None), missing_dims="ignore")


def find_images(metadata: Metadata, group: str, prefix: str = "") -> dict[str, StoredImage]:
    """The images of a group, whose chunks are in the folder ``prefix``."""
    dataset, arrays = metadata.open_dataset(group, decode_cf=False), metadata.open_group(group)
    return {
        name: StoredImage(
            join_path(prefix, group, name),
            arrays[name].metadata.to_dict(),
            tuple(map(str, dataset.variables[name].dims)),
            float(dataset.variables[name].attrs.get("scale_factor", 1)),
            float(dataset.variables[name].attrs.get("add_offset", 0)),
            None if (marker := get_marker(dataset, name)) is None or np.isnan(marker) else marker,
        )
        for name in list_gridded(dataset)
    }


def find_common_chunks(images: Mapping[str, StoredImage]) -> dict[str, int]:
    """The smallest cell along y, x and time that holds whole chunks of every image."""
    chunks = [image.chunks for image in images.values()]
    return {dim: math.lcm(*sizes) for dim in ("y", "x", "time") if (sizes := [c[dim] for c in chunks if dim in c])}


def _cut_axes(
    variables: Mapping[str, xr.Variable], images: Mapping[str, StoredImage], first_step: int
) -> dict[str, list[slice]]:
    """The spans of the cells. Along y and x they are Dask's own chunks, if those are aligned and of a modest size."""
    spans = {}
    for dim, side in find_common_chunks(images).items():
        along = [variable for variable in variables.values() if dim in variable.dims]
        start = first_step if dim == "time" else 0
        stop = start + along[0].sizes[dim]
        if dim != "time":
            largest = max(max(variable.chunksizes[dim]) for variable in along)
            side *= max(min(-(-largest // side), CELL_PX // side), 1)
        edges = [start, *range(start - start % side + side, stop, side), stop]
        spans[dim] = [slice(*pair) for pair in pairwise(edges)]
    return spans


def write_images(
    variables: Mapping[str, xr.Variable],
    images: Mapping[str, StoredImage],
    transaction: Transaction,
    *,
    level: str,
    first_step: int,
    here: bool,
    label: str | None,
) -> dict[str, xr.Variable]:
    """Write the cells of ``images`` that are missing, from the lazy ``variables`` of the same names.

    Their first date goes to ``first_step``. The other variables, such as a date that is chosen on the fly, share tasks
    with the images, so they are computed along with them and returned. ``here`` and ``label`` are those of ``run``.
    """
    spans = _cut_axes(variables, images, first_step)
    sizes = {dim: tuple(span.stop - span.start for span in along) for dim, along in spans.items()}
    arrays: dict[str, Any] = {
        name: variables[name].transpose(*image.dims).chunk({dim: sizes.get(dim, -1) for dim in image.dims}).data
        for name, image in images.items()
    }
    done = {cell: count for cell, count in transaction.list_done().items() if cell.startswith(f"{level}-")}
    stored = {key for image in images.values() for key in transaction.storage.list_keys(image.path)} if done else set()
    layer, backlog = f"write-{uuid.uuid4().hex}", Backlog(0 if uses_cluster() and not here else count_worker_threads())
    shared = DataNode(f"{layer}-store", (transaction, images, backlog))
    tasks, cells = {}, {}
    for numbered in product(*map(enumerate, spans.values())):
        index, region = (dict(zip(spans, part, strict=True)) for part in zip(*numbered, strict=True))
        cell = "-".join([level, *map(str, index.values())])
        # An image without dates is written along with the first.
        names = [name for name, image in images.items() if "time" in image.dims or not index.get("time")]
        if cell in done and done[cell] == sum(key in stored for n in names for key in images[n].list_chunks(region)):
            continue
        blocks = (TaskRef((arrays[name].name, *(index.get(dim, 0) for dim in images[name].dims))) for name in names)
        # Dask breaks ties by the text of keys. This order keeps the dates of one place together, and in sequence.
        key = cells[cell] = (layer, *(100_000 + number for number in index.values()))
        tasks[key] = Task(key, _write_cell, shared.ref(), cell, region, names, List(*blocks))

    others = {name: variable.chunk(-1) for name, variable in variables.items() if name not in images}
    keys = {name: (variable.data.name, *[0] * variable.ndim) for name, variable in others.items()}
    graph = HighLevelGraph.from_collections(layer, tasks | {shared.key: shared}, list(arrays.values()))
    graph = HighLevelGraph.merge(graph, *(variable.data.dask for variable in others.values()))
    with backlog:
        results = run(graph, [*keys.values(), *tasks], here=here, label=label)
    transaction.collect({cell: results.get(key) for cell, key in cells.items()})
    return {name: xr.Variable(variable.dims, results[keys[name]]) for name, variable in others.items()}


def _write_cell(
    shared: tuple[Transaction, Mapping[str, StoredImage], Backlog],
    cell: str,
    region: Region,
    names: Sequence[str],
    blocks: Sequence[np.ndarray],
) -> Any:
    transaction, images, backlog = shared
    storage = transaction.open_in_task()
    parts = (images[name].encode_chunks(region, block, storage) for name, block in zip(names, blocks, strict=True))
    return backlog.add(transaction.write_cell, cell, {key: part[key] for part in parts for key in part})
