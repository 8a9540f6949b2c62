"""Judging a cube's values: whether they are reflectance, scene classes, or marks of no data."""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.core.radiometry import BOA_OFFSET
from cubesr.core.variables import MARKER_ATTRS, in_chunks
from cubesr.errors import InputError
from cubesr.sensors import SHOWS_GROUND

# Level-2A can store -0.1 to 6.55.
_LOWEST_REFLECTANCE, HIGHEST_REFLECTANCE = -1, 7
# Snow stays below the first, and only glints pass it. Resampled bytes overshoot 255.
BRIGHTEST_GROUND, _HIGHEST_BYTE = 2, 300
SCALE_REMEDY = (
    "Say how to read them: `cube.sr.to_reflectance(items=items)` with the STAC items that they came from, or "
    "`cube.sr.to_reflectance(scale=1 / 10000, offset=-0.1)`, where offset is 0 if they do not carry the +1000 of "
    "processing baseline 04.00 and later. For 0 to 255, use scale=1 / 255, or give fill_gaps white=255 (--white) and "
    "evaluate data_range=255."
)


def white_for(level: float) -> int:
    """What stands for white in imagery whose ground reaches ``level``: reflectance, 8 bits, or Sentinel-2's numbers."""
    return 10_000 if level > _HIGHEST_BYTE else 255 if level > BRIGHTEST_GROUND else 1


def looks_unscaled(values: NDArray[Any]) -> bool:
    """A few glints may pass what a sensor stores. Stored numbers pass it by far, or nearly all do."""
    high = (values > HIGHEST_REFLECTANCE) & (values < np.inf)
    return bool(high.any() and (values[high].max() > 100 or 2 * high.sum() > (values > 0).sum()))


def check_reflectance(values: NDArray[np.floating]) -> None:
    """Refuse raw numbers and undeclared no-data markers, which a network would turn into noise."""
    if ((values < _LOWEST_REFLECTANCE) & (values > -np.inf)).any():
        lowest = values[np.isfinite(values)].min()
        raise InputError(
            f"The cube holds {lowest:g}, which is no reflectance. If it marks no data, use "
            f"`cube.where(cube != {lowest:g})`. Or are the numbers unscaled? {SCALE_REMEDY}"
        )
    if looks_unscaled(values):
        highest = values[np.isfinite(values)].max()
        raise InputError(f"The cube holds values up to {highest:g}: unscaled numbers, not reflectance. {SCALE_REMEDY}")


def classes_of(scl: NDArray[Any]) -> NDArray[np.uint8]:
    if scl.dtype.kind == "f":
        scl = np.nan_to_num(scl)
        if (odd := (np.abs(scl) < 1) & (scl != 0)).any() and scl.max() < 1:
            raise InputError(
                f"The SCL holds {scl[odd][0]:g}, so it was scaled with the bands. Scale only those, as "
                "`cube.sr.to_reflectance(scale=..., offset=...)` does."
            )
    return scl.astype(np.uint8, copy=False)


def shows_ground(scl: NDArray[Any]) -> NDArray[np.bool_]:
    return SHOWS_GROUND.take(classes_of(scl))


def marker_of(dataset: xr.Dataset, name: str) -> float | None:
    """The value that is declared to mean no data."""
    variable = dataset.variables[name]
    declared = [attrs[key] for attrs in (variable.attrs, dataset.attrs) for key in MARKER_ATTRS if key in attrs]
    if variable.encoding.get("add_offset") == BOA_OFFSET and variable.encoding.get("_FillValue") is None:
        declared.append(BOA_OFFSET)  # a stored 0, which was unpacked like any other number
    return next((float(value) for value in declared if value is not None and not np.isnan(float(value))), None)


def masked(dataset: xr.Dataset, bands: Sequence[str]) -> xr.Dataset:
    """With NaN for declared marks of no data. One that a band could also hold must be in all of them."""
    markers = {band: marker for band in bands if (marker := marker_of(dataset, band)) is not None}
    if not markers:
        return dataset
    dataset = in_chunks(dataset, list(markers))
    marked = {band: dataset.variables[band] == marker for band, marker in markers.items()}
    everywhere = reduce(and_, marked.values())
    for band, marker in markers.items():
        variable = dataset.variables[band]
        blanked = variable.astype(np.float32).where(~(everywhere if 0 <= marker <= 255 else marked[band]))
        dataset[band] = variable.dims, blanked.data, {k: v for k, v in variable.attrs.items() if k not in MARKER_ATTRS}
    dataset.attrs = {key: value for key, value in dataset.attrs.items() if key not in MARKER_ATTRS}
    return dataset
