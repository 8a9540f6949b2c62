"""The inputs of ``evaluate``: which of their bands, dates and pixels belong together, and whether their units agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
import xarray as xr

from cubesr.blocks.images import Markers, get_markers, read_image
from cubesr.blocks.windows import Read
from cubesr.core.bands import SCL
from cubesr.core.cube import check_not_empty, normalise_cube
from cubesr.core.grid import Grid, Window, find_shared_pixels, shape_of
from cubesr.core.radiometry import guess_white
from cubesr.core.variables import chunk_by_date, is_in_memory
from cubesr.errors import InputError
from cubesr.imaging import Image

HIDDEN = "target_hidden"
_SAMPLE_PX = 128
_UNIT_RATIO = 5  # by which two means must differ before they count as being in different units
_AXES = {"time", "y", "x"}


@dataclass(frozen=True)
class MaskedImage:
    """One date: its bands as (y, x), and any layers that mask them."""

    layers: xr.Dataset
    nodata: Markers  # of the bands, in order
    coarse_bands: tuple[str, ...] = ()  # those whose own pixels are twice the size of the grid's

    @classmethod
    def of(cls, dataset: xr.Dataset, bands: Sequence[str], masks: Sequence[str] = (SCL,)) -> "MaskedImage":
        nodata = _get_nodata(dataset)
        layers = {name: dataset[name].variable.transpose("y", "x") for name in (*bands, *masks) if name in dataset}
        return cls(xr.Dataset(layers), {band: nodata[band] for band in bands})

    @property
    def bands(self) -> list[str]:
        return list(self.nodata)

    @property
    def shape(self) -> tuple[int, int]:
        return self.layers.sizes["y"], self.layers.sizes["x"]

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(self.layers[band].dtype for band in self.bands))

    @property
    def decode(self) -> partial[Image]:
        return partial(_read_masked, self.nodata | ({SCL: None} if SCL in self.layers else {}), HIDDEN in self.layers)

    @cached_property
    def magnitude(self) -> float:
        """The mean absolute value of a sample. NaN for a lazy image."""
        if any(array.chunks for array in self.layers.values()):
            return np.nan
        ys, xs = (slice(None, None, -(-size // _SAMPLE_PX)) for size in self.shape)
        sample = self.decode(lambda name, _: self.layers[name].values[ys, xs])
        valid = sample[np.isfinite(sample)]
        return float(np.abs(valid).mean()) if valid.size else np.nan

    def crop(self, window: Window) -> "MaskedImage":
        return replace(self, layers=self.layers.isel(y=window[0], x=window[1]))


def _read_masked(markers: Markers, has_hidden: bool, read: Read) -> Image:
    image = read_image(read, markers, 0)
    if has_hidden:
        np.copyto(image, np.nan, where=read(HIDDEN, 0) != 0)
    return image


def normalise_input(image: xr.Dataset | xr.DataArray, role: str) -> xr.Dataset:
    """As ``normalise_cube``. What is still on disk becomes Dask arrays, which reshaping does not load."""
    if not isinstance(image, xr.Dataset | xr.DataArray):
        raise InputError(f"The {role} is a {type(image).__name__}. Give an xarray Dataset or DataArray with a CRS.")
    dataset = normalise_cube(image)
    check_not_empty(dataset, dataset.dims, role)
    on_disk = [
        str(name) for name, array in dataset.items() if array.chunks is None and not is_in_memory(array.variable)
    ]
    return chunk_by_date(dataset, on_disk)


def _get_nodata(dataset: xr.Dataset, role: str = "image") -> Markers:
    """The no-data value of each band."""
    dataset = dataset.isel(revisit=0) if role == "cube" and "revisit" in dataset.dims else dataset
    if others := {dim for array in dataset.values() if {"y", "x"} <= set(array.dims) for dim in array.dims} - _AXES:
        raise InputError(f"The {role} has the dimension(s) {sorted(map(str, others))}. Select one step with `isel`.")
    undated = dataset.drop_vars("time", errors="ignore")
    markers = get_markers(undated if "time" in dataset.dims else undated.expand_dims("time"))
    return {name: marker for name, marker in markers.items() if name != SCL}


def find_shared_bands(inputs: Mapping[str, xr.Dataset]) -> list[str]:
    """In the order of the first input."""
    held = {role: list(_get_nodata(each, role)) for role, each in inputs.items()}
    first, *others = held.values()
    if not (bands := [band for band in first if all(band in names for names in others)]):
        raise InputError(
            f"No band is in all of {held}. Name them alike: `rename` the variables of a Dataset, "
            "or use `assign_coords(band=['red', 'green', 'blue', 'nir'])` on a DataArray."
        )
    return bands


def pair_dates(
    image: xr.Dataset, reference: xr.Dataset | None
) -> tuple[xr.DataArray | None, list[tuple[xr.Dataset, xr.Dataset | None]]]:
    """The time axis of the scores, if any, and the pair of each step. One date is compared with each of several."""
    if reference is not None and reference.sizes.get("time") == 1:
        reference = reference.isel(time=0)
    if reference is None or "time" not in reference.dims:
        if "time" not in image.dims:
            return None, [(image, reference)]
        return image["time"], [(image.isel(time=step), reference) for step in range(image.sizes["time"])]
    if "time" not in image.dims:
        return reference["time"], [(image, reference.isel(time=step)) for step in range(reference.sizes["time"])]
    ours, theirs = (
        pd.Index(times.astype("M8[D]") if times.dtype.kind == "M" else times)
        for times in (image["time"].values, reference["time"].values)
    )
    steps = range(len(ours)) if ours.equals(theirs) else theirs.get_indexer(ours) if theirs.is_unique else [-1]
    if min(steps) < 0:
        raise InputError(
            f"The image is of {list(ours.astype(str)[:8])}, and the reference of {list(theirs.astype(str)[:8])}. "
            "Select one date of either with `isel(time=...)`, or pair them in order with "
            "`reference.assign_coords(time=image.time)`."
        )
    return image["time"], [(image.isel(time=n), reference.isel(time=step)) for n, step in enumerate(steps)]


def check_same_grid(image: Grid, other: Grid, name: str, remedy: str) -> None:
    """Refuse a grid whose corners lie a fiftieth of a pixel or more from the image's."""
    to_image, corners = ~image.transform * other.transform, np.array([(0, 0), image.shape[::-1]])
    offset_px = np.abs([to_image * tuple(corner) for corner in corners] - corners).max()
    if image.crs != other.crs or image.shape != other.shape or offset_px >= 0.02:
        raise InputError(f"The {name} is on another grid, {_describe(other)}, than {_describe(image)}. {remedy}")


def find_overlap(cube: Grid, image: Grid) -> tuple[Window, Window]:
    """The cube's pixels that lie wholly in the image, and the image's pixels in them."""
    try:
        coarse, fine = find_shared_pixels(cube, image)
    except InputError:
        raise InputError(
            f"The image's grid, {_describe(image)}, does not split the pixels of the cube's, {_describe(cube)}. Give "
            "as cube= the coarse input that the image was made from; an image on the same grid is a reference."
        ) from None
    if not all(shape_of(coarse)):
        raise InputError(f"The image, {_describe(image)}, covers no whole pixel of the cube. Give a larger part of it.")
    return coarse, fine


def _describe(grid: Grid) -> str:
    transform = grid.transform
    return f"{grid.shape} pixels of {transform.a:g} from ({transform.c:.10g}, {transform.f:.10g}) in {grid.crs}"


def check_same_unit(image: float, other: float, role: str) -> None:
    """From the mean absolute value of each. NaN, for one that is not known, passes."""
    low, high = sorted((image, other))
    if 0 < _UNIT_RATIO * low < high and guess_white(low) != guess_white(high):
        remedy = " Pass harmonise=True if it is from another sensor, or" if role == "reference" else " Please"
        raise InputError(
            f"The image has values around {image:.3g} and the {role} around {other:.3g}, so their units differ."
            f"{remedy} scale one to the unit of the other."
        )
