"""All that cubesr assumes of Dask and xarray beyond their public interfaces."""

import operator
from collections.abc import Callable, Container, Hashable
from functools import partial
from typing import Any, Literal

import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_task
from dask.blockwise import Blockwise
from dask.highlevelgraph import Layer
from dask.task_spec import DataNode, GraphNode

Operation = Literal["read", "index", "take", "shuffle", "rechunk", "transpose", "elementwise"]
# By name, so that a function that Dask renames is merely computed a whole chunk at a time.
_OPERATIONS: dict[str, Operation] = {
    "dask.array.core.getter": "read",  # (array, slices)
    "dask.array.core.getter_nofancy": "read",
    "dask.array.core.getter_inline": "read",
    "dask.array.chunk.getitem": "index",  # (chunk, index)
    "dask.array._shuffle._getitem": "take",  # (chunk, (1, index))
    "dask.array._shuffle.concatenate_arrays": "shuffle",  # (chunks, (1, order), axis)
    "dask.array.core.concatenate_shaped": "rechunk",  # (chunks, their number along each axis)
    "numpy.transpose": "transpose",  # (chunk, axes=)
    "dask.array.chunk.astype": "elementwise",
    **{f"numpy.{name}": "elementwise" for name in ("where", "clip", "round", "nan_to_num")},
    **{
        f"{operator.add.__module__}.{name}": "elementwise"
        for name in "abs add and_ eq floordiv ge gt invert le lt mod mul ne neg or_ pow sub truediv xor".split()  # noqa: SIM905
    },
}


def classify_operation(function: Any) -> Operation | None:
    """What a task's function does, if that is known. Any function can declare ``elementwise = True``."""
    inner = function.func if isinstance(function, partial) else function
    if getattr(inner, "elementwise", None) is True or (isinstance(function, np.ufunc) and not function.signature):
        return "elementwise"
    return _OPERATIONS.get(f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}")


def build_node(layer: Layer, key: Hashable, keys: Container[Any]) -> GraphNode:
    """One task of a layer, in any of Dask's notations, without building the others. ``keys`` are the graph's."""
    if isinstance(layer, Blockwise):
        layer, _ = layer.cull({key}, [])  # type: ignore[arg-type]
    node = convert_legacy_task(key, layer[key], keys)  # type: ignore[arg-type,index]
    return node if isinstance(node, GraphNode) else DataNode(key, node)


def sort_ready_tasks(state: Any, rank: Callable[[Any], float]) -> None:
    """Have a local scheduler, whose ``state`` a callback is given, take those of the lowest rank first."""
    state["ready"].sort(key=rank, reverse=True)


def get_largest_chunk(layer: Layer) -> tuple[int, ...] | None:
    """None if the layer is not an array's."""
    return (layer.collection_annotations or {}).get("chunksize")


def find_chunk_lengths(name: str, layer: Layer) -> list[int | None] | None:
    """The lengths that all chunks of an array's layer share, by axis. None if the layer is not an array's."""
    if (largest := get_largest_chunk(layer)) is None:
        return None

    def has_chunk(axis: int, number: int) -> bool:
        if isinstance(layer, Blockwise):
            return bool(number < layer.dims[layer.output_indices[axis]])
        return (name, *(number * (other == axis) for other in range(len(largest)))) in layer

    # One chunk more than the size needs would mean that some are empty.
    return [
        longest if longest and longest in (1, size) and not has_chunk(axis, size // longest) else None
        for axis, (longest, size) in enumerate(zip(largest, (layer.collection_annotations or {})["shape"], strict=True))
    ]


def find_storage_chunks(array: Any) -> tuple[int, ...] | None:
    """The shape of the pieces in which a Zarr or NetCDF variable is decoded, also under xarray's lazy wrappers."""
    ndim = len(array.shape)
    while hasattr(array, "array"):
        array = array.array
    stored = array.get_array() if hasattr(array, "get_array") else array
    if not hasattr(stored, "chunks") and not hasattr(stored, "chunking"):
        return None
    chunks = stored.chunking() if hasattr(stored, "chunking") else stored.chunks  # netCDF4, or Zarr and HDF5
    if chunks in (None, "contiguous"):
        return (1,) * ndim
    return tuple(chunks) if len(chunks) == ndim and np.ndim(chunks[0]) == 0 else None


def is_as_stored(array: da.Array, name: str) -> bool:
    """Whether this is the variable ``name`` as xarray opened it, at most sliced or transposed."""
    layers = list(array.dask.layers)
    plain = {"original", "open_dataset", "getitem", "broadcast_to", "transpose"}
    return {layer.partition("-")[0] for layer in layers} <= plain and any(
        layer.startswith(f"open_dataset-{name}-") for layer in layers
    )
