"""Judging a cube's values: whether they are reflectance, scene classes, or marks of no data."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

import numpy as np
import xarray as xr

from cubesr.core.radiometry import (  # noqa: F401
    BOA_OFFSET,
    BRIGHTEST_GROUND,
    HIGHEST_REFLECTANCE,
    SCALE_REMEDY,
    check_reflectance,
    guess_white,
    looks_unscaled,
)
from cubesr.core.scl import decode_scl, shows_ground  # noqa: F401
from cubesr.core.variables import MARKER_ATTRS, in_chunks

white_for, classes_of = guess_white, decode_scl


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
