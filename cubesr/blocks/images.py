"""Reading a cube's dates as images in any units, with NaN for no-data, and finding each date's range."""

from collections.abc import Sequence

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import List
from numpy.typing import NDArray

from cubesr.blocks.graph import Call, Graph
from cubesr.blocks.windows import Read, plan_reads, prefetch
from cubesr.core.bands import SCL
from cubesr.core.cube import LAYERS
from cubesr.core.grid import iter_blocks
from cubesr.core.nodata import find_nodata, get_marker
from cubesr.core.scl import shows_ground
from cubesr.errors import InputError

Image = NDArray[np.float32]  # (band, y, x), NaN for no data
Markers = dict[str, float | None]  # each variable's no-data value


def get_markers(dataset: xr.Dataset) -> Markers:
    markers: Markers = {
        str(name): get_marker(dataset, str(name))
        for name, array in dataset.items()
        if set(array.dims) == {"time", "y", "x"} and name not in LAYERS
    }
    if not set(markers) - {SCL}:
        raise InputError(f"None of {list(dataset)} is a band with the dimensions (time, y, x).")
    return markers


def read_image(read: Read, markers: Markers, step: int) -> Image:
    """One date in any units, with NaN where it has no data or its SCL shows no ground."""
    prefetch(read, markers, [step])
    bands = {name: read(name, step) for name in markers}
    classes = bands.pop(SCL, None)
    are_integers = all(band.dtype.kind in "iu" for band in bands.values())  # which are quicker to search
    stored = np.stack(list(bands.values()), dtype=None if are_integers else np.float32)
    declared: set[float | None] = {m for name in bands if (m := markers[name]) is not None and not np.isnan(m)}
    empty = np.any([find_nodata(stored, marker) for marker in declared or {None}], 0)
    if classes is not None:
        empty |= ~shows_ground(classes)
    image = stored.astype(np.float32, copy=False)
    if empty.any():
        np.copyto(image, np.nan, where=empty)
    return image


def mask_nodata(cube: xr.Dataset, bands: Sequence[str], scale: float | None = None) -> xr.Dataset:
    """``bands`` as float32, with NaN wherever ``find_nodata`` says. Lazy if they have chunks."""
    planes, options = cube[list(bands)].astype(np.float32), {"marker": get_marker(cube, bands[0]), "scale": scale}
    nodata = xr.apply_ufunc(_find_nodata, *planes.values(), kwargs=options, dask="parallelized", output_dtypes=[bool])
    return planes.where(~nodata)


def _find_nodata(*planes: NDArray[np.float32], marker: float | None, scale: float | None) -> NDArray[np.bool_]:
    return find_nodata(planes, marker, scale=scale)


def compute_date_ranges(dataset: xr.Dataset) -> da.Array:
    """The minimum and the maximum of each date, as (time, 2) in one chunk."""
    markers, shape = get_markers(dataset), (dataset.sizes["y"], dataset.sizes["x"])
    pixels, dates = plan_reads(dataset, list(markers), "time", 0), dataset.sizes["time"]
    graph = Graph(pixels, markers)
    calls: dict[tuple[int, ...], Call] = {
        index: (_find_extremes, pixels.task(block), markers, dates)
        for index, block in iter_blocks(shape, pixels.block_px)
    }
    return graph.array(
        "limits", {(0, 0): (_merge_extremes, List(*graph.add("extremes", calls).values()))}, [[dates], [2]], "f4"
    )


def _find_extremes(read: Read, markers: Markers, dates: int) -> NDArray[np.float32]:
    prefetch(read, markers, range(dates))
    images = (read_image(read, markers, step) for step in range(dates))
    return np.array([(np.fmin.reduce(image, None), np.fmax.reduce(image, None)) for image in images])


def _merge_extremes(parts: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    return np.stack([np.fmin.reduce(parts)[:, 0], np.fmax.reduce(parts)[:, 1]], 1)
