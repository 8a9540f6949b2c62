"""Which bands, dates and pixels of an image, its reference and its cube belong together."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from cubesr.core.grid import Grid, Window, shape_of, shared_pixels
from cubesr.errors import InputError
from cubesr.metrics.scene import band_markers

Step = tuple[xr.Dataset, xr.Dataset | None]  # one date of the image and of the reference


def shared_bands(inputs: Mapping[str, xr.Dataset]) -> list[str]:
    """In the order of the first input."""
    held = {role: list(band_markers(each, role)) for role, each in inputs.items()}
    first, *others = held.values()
    if not (bands := [band for band in first if all(band in names for names in others)]):
        raise InputError(
            f"No band is in all of {held}. Name them alike: `rename` the variables of a Dataset, "
            "or use `assign_coords(band=['red', 'green', 'blue', 'nir'])` on a DataArray."
        )
    return bands


def paired_steps(image: xr.Dataset, reference: xr.Dataset | None) -> tuple[xr.DataArray | None, list[Step]]:
    """The time axis of the scores, if any, and its steps. A single date is compared with each of several."""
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


def check_same_grid(image: Grid, reference: Grid) -> None:
    to_image = ~image.transform * reference.transform
    corners = np.array([(0, 0), image.shape[::-1]])
    off = np.abs([to_image * tuple(corner) for corner in corners] - corners).max()
    if image.crs == reference.crs and image.shape == reference.shape and off < 0.02:
        return
    remedy = "Open it with `cubesr.open_archive(..., like=cube)`, or use `reference.rio.reproject_match(image)`."
    if image.crs == reference.crs and to_image.a > 1.5:
        remedy = f"If it is the coarse input, pass it as cube= instead. Otherwise: {remedy}"
    raise InputError(f"The reference's grid is {_told(reference)}, and the image's {_told(image)}. {remedy}")


def shared_ground(cube: Grid, image: Grid) -> tuple[Window, Window]:
    """The cube's pixels that lie wholly in the image, and the image's pixels in them."""
    try:
        coarse, fine = shared_pixels(cube, image)
    except InputError:
        raise InputError(
            f"The image's grid, {_told(image)}, does not split the pixels of the cube's, {_told(cube)}. Give as cube= "
            "the coarse input that the image was made from; an image on the same grid is a reference."
        ) from None
    if not all(shape_of(coarse)):
        raise InputError(f"The image, {_told(image)}, covers no whole pixel of the cube. Give a larger part of it.")
    return coarse, fine


def _told(grid: Grid) -> str:
    transform = grid.transform
    return f"{grid.shape} pixels of {transform.a:g} from ({transform.c:.10g}, {transform.f:.10g}) in {grid.crs}"
