"""The computing budget of a picture, and the stored overviews that keep a large one within it."""

from pathlib import Path

import xarray as xr

from cubesr.blocks.graph import count_tasks
from cubesr.blocks.internals import is_as_stored
from cubesr.core.variables import is_in_memory
from cubesr.io.writers.layout import COMPLETE, open_overviews

_MAX_PIXELS = 2048**2  # lazy pixels of a band, over all its dates
_MAX_TASKS = {"upscale": 4, "fill": 9, "select": 16, "segment": 4}  # for each date, by label
_MAX_SCANNED_BLOCKS = 16  # of the pass over the whole cube that any pixel of a stable mask needs


def is_lazy(array: xr.DataArray) -> bool:
    return not is_in_memory(array.variable)


def estimate_cost(array: xr.DataArray) -> float:
    """The share of the budget that a (step, y, x) array takes.

    Tasks are counted too, since a strided, coarsened or rechunked result hides many behind few pixels.
    """
    if array.chunks is None:
        return is_lazy(array) * array.size / _MAX_PIXELS
    tasks = count_tasks(array.data)
    shares = (tasks[name] / (most * len(array)) for name, most in _MAX_TASKS.items())
    return max(array.size / _MAX_PIXELS, tasks["extremes"] / _MAX_SCANNED_BLOCKS, *shares)


def find_overviews(image: xr.Dataset, names: list[str]) -> list[xr.Dataset]:
    """Finest first, if these variables are whole, unaltered images of a finished local store."""
    store, levels = image.encoding.get("source"), image.attrs.get("multiscales")
    if not (store and levels and image.attrs.get(COMPLETE) and Path(store).is_dir()):
        return []
    if not all(image[name].chunks and is_as_stored(image[name].data, name) for name in names):
        return []
    root, found = xr.open_zarr(store), open_overviews(store)
    same_ground = all(root.indexes[dim].equals(image.indexes[dim]) for dim in ("y", "x"))
    same_dates = "time" not in root.coords or image["time"].isin(root["time"].values).all()
    return [level for level in found if same_ground and same_dates and set(names) <= set(level)]
