"""The tasks of a write. Each owns whole chunks of every image, so no two ever touch the same one."""

import uuid
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
import zarr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from cubesr.core.grid import spans
from cubesr.io.writers.journal import Journal
from cubesr.io.writers.layout import CHUNK_PX, images_of, packed


def _cell_side(chunks: Sequence[int]) -> int:
    """Dask's own chunks, if they hold whole chunks of the store and are of a modest size."""
    side = -(-max(chunks) // CHUNK_PX) * CHUNK_PX
    return min(side, 2 * CHUNK_PX)


def plan_cells(
    dataset: xr.Dataset, group: zarr.Group, first_step: int, journal: Journal
) -> tuple[HighLevelGraph, list[Any]]:
    """A graph, and the keys in it that write the cells that the journal lacks.

    The dataset's first date goes to ``first_step`` of the arrays in ``group``, which must exist.
    """
    names = images_of(dataset)
    lazy = [dataset.variables[name].chunksizes for name in names]
    sides = {dim: _cell_side([size for chunks in lazy for size in chunks[dim]]) for dim in ("y", "x")}
    sides |= {"time": 1} if any("time" in chunks for chunks in lazy) else {}
    arrays: dict[str, Any] = {
        name: (image := dataset.variables[name]).chunk({dim: sides.get(str(dim), -1) for dim in image.dims}).data
        for name in names
    }
    layer, done = f"write-{uuid.uuid4().hex}", journal.done()
    targets = DataNode(f"{layer}-targets", (journal, {name: group[name] for name in names}))
    tasks: dict[Any, Task] = {}
    for cell in product(*(enumerate(spans(dataset.sizes[dim], side)) for dim, side in sides.items())):
        index, region = (dict(zip(sides, part, strict=True)) for part in zip(*cell, strict=True))
        entry = "-".join([group.basename or "1", *map(str, index.values())])
        if entry in done:
            continue
        if "time" in region:
            region["time"] = slice(first_step + index["time"], first_step + index["time"] + 1)
        dims = {name: list(map(str, dataset.variables[name].dims)) for name in names}
        # An image without dates is written along with the first.
        due = [name for name in names if "time" in dims[name] or not (index.get("time") or first_step)]
        places = {name: tuple(region.get(dim, slice(None)) for dim in dims[name]) for name in due}
        blocks = List(*(TaskRef((arrays[name].name, *(index.get(dim, 0) for dim in dims[name]))) for name in due))
        # Dask breaks ties by the text of keys. This order keeps the dates of one place together, and in sequence.
        key = (layer, *(100_000 + number for number in index.values()))
        tasks[key] = Task(key, _write_cell, targets.ref(), entry, places, blocks)
    graph = HighLevelGraph.from_collections(layer, tasks | {targets.key: targets}, list(arrays.values()))
    return graph, list(tasks)


def _write_cell(
    targets: tuple[Journal, Mapping[str, Any]], entry: str, places: Mapping[str, Any], blocks: Sequence[np.ndarray]
) -> None:
    journal, arrays = targets
    for (name, place), values in zip(places.items(), blocks, strict=True):
        array = arrays[name]
        if values.dtype.kind == "f" and not any(values.strides[-2:]) and np.isnan(values[..., 0, 0]).all():
            continue  # ground with no data, which is what an unwritten chunk reads as
        is_packed = values.dtype.kind == "f" and array.dtype.kind == "u"
        array[place] = packed(values, name) if is_packed else values.astype(array.dtype, copy=False)
    journal.record(entry)
