"""Users' images as single dates that tasks can read, and the checks that two of them can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr

from cubesr.blocks.images import Image, Markers, markers_of
from cubesr.blocks.windows import Read
from cubesr.core.cube import SCL, as_dataset, check_not_empty
from cubesr.core.grid import Window
from cubesr.core.values import shows_ground
from cubesr.errors import InputError
from cubesr.sensors import BANDS

HIDDEN = "target_hidden"
RGB = BANDS[:3]
BLOCK_PX = 1024
_SAMPLE_PX = 128
_AXES = {"time", "y", "x"}


def opened(image: xr.Dataset | xr.DataArray, role: str) -> xr.Dataset:
    """As ``as_dataset``. What is still on disk becomes Dask arrays, which reshaping does not load."""
    if not isinstance(image, xr.Dataset | xr.DataArray):
        raise InputError(f"The {role} is a {type(image).__name__}. Give an xarray Dataset or DataArray with a CRS.")
    dataset = as_dataset(image)
    check_not_empty(dataset, dataset.dims, role)
    on_disk = [name for name, array in dataset.items() if array.chunks is None and not array.variable._in_memory]
    sizes = {dim: BLOCK_PX if dim in ("y", "x") else 1 for dim in dataset.dims}
    return dataset.assign(dataset[on_disk].chunk({d: sizes[d] for d in dataset[on_disk].dims})) if on_disk else dataset


def band_markers(dataset: xr.Dataset, role: str = "image") -> Markers:
    """The no-data value of each band."""
    dataset = dataset.isel(revisit=0) if role == "cube" and "revisit" in dataset.dims else dataset
    if others := {dim for array in dataset.values() if {"y", "x"} <= set(array.dims) for dim in array.dims} - _AXES:
        raise InputError(f"The {role} has the dimension(s) {sorted(map(str, others))}. Select one step with `isel`.")
    undated = dataset.drop_vars("time", errors="ignore")
    markers = markers_of(undated if "time" in dataset.dims else undated.expand_dims("time"))
    return {name: marker for name, marker in markers.items() if name != SCL}


@dataclass(frozen=True)
class Scene:
    """One date: its bands as (y, x), and any layers that mask them."""

    layers: xr.Dataset
    markers: Markers  # of the bands, in order

    @classmethod
    def of(cls, dataset: xr.Dataset, bands: Sequence[str], masks: Sequence[str] = (SCL,)) -> "Scene":
        markers = band_markers(dataset)
        layers = {name: dataset[name].variable.transpose("y", "x") for name in (*bands, *masks) if name in dataset}
        return cls(xr.Dataset(layers), {band: markers[band] for band in bands})

    @property
    def bands(self) -> list[str]:
        return list(self.markers)

    @property
    def shape(self) -> tuple[int, int]:
        return self.layers.sizes["y"], self.layers.sizes["x"]

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(self.layers[band].dtype for band in self.bands))

    @cached_property
    def level(self) -> float:
        """A typical value, from a sample. NaN if it would have to be computed."""
        if any(array.chunks for array in self.layers.values()):
            return np.nan
        ys, xs = (slice(None, None, -(-size // _SAMPLE_PX)) for size in self.shape)
        sample = read_scene(lambda name, _: self.layers[name].values[ys, xs], self.markers, list(map(str, self.layers)))
        known = sample[np.isfinite(sample)]
        return float(np.abs(known).mean()) if known.size else np.nan

    def part(self, window: Window) -> "Scene":
        return replace(self, layers=self.layers.isel(y=window[0], x=window[1]))

    def unmasked(self, name: str) -> "Scene":
        return replace(self, layers=self.layers.drop_vars(name, errors="ignore"))


def read_scene(read: Read, markers: Markers, layers: Sequence[str]) -> Image:
    """Unlike ``read_image``, it keeps the other bands of a pixel that lacks one."""
    bands = [read(name, 0) for name in markers]
    image = np.stack(bands, dtype=np.float32)
    empty = np.isinf(image)
    if any(marker is not None for marker in markers.values()):
        values = [np.nan if marker is None else marker for marker in markers.values()]
        marked = np.array(list(map(np.equal, bands, values)))
        # In 8 bits the marker is also a colour, unless all bands hold it.
        empty |= marked.all(0) if bands[0].dtype == np.uint8 else marked
    if SCL in layers:
        empty |= ~shows_ground(read(SCL, 0))
    if HIDDEN in layers:
        empty |= read(HIDDEN, 0) != 0
    if empty.any():
        np.copyto(image, np.nan, where=empty)
    return image
