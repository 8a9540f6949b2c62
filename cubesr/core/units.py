"""Stored numbers as reflectance, lazily.

Metadata outlives arithmetic, so it may describe numbers that were scaled since. Each task first judges its own.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.core.bands import SCL, bands_in_cube
from cubesr.core.radiometry import BOA_OFFSET, BOA_SCALE, MARKERS_BELOW, PROPERTIES, reflectance_of
from cubesr.core.values import check_reflectance, looks_unscaled, marker_of
from cubesr.core.variables import DECLARED, MARKER_ATTRS, in_chunks
from cubesr.errors import InputError

# What spoke of the stored numbers.
_SPENT = (*PROPERTIES, DECLARED, "raster:scale", "raster:offset", "scale_factor", "add_offset")
# With an offset taken twice, plants and water fall this low. No ground does over such a share of a chunk.
_TOO_LOW, _TELLING_SHARE = -0.04, 0.1
_COARSEST_16_BIT_SCALE = 1e-3
_ENOUGH, _SAMPLE = 16, 4096  # values that are evidence, and the most of a band that are looked at
_AT_ONCE = "`cube.sr.to_reflectance()` straight after stackstac.stack"


class Units(NamedTuple):
    """Of one band on one date. Reflectance is ``stored * scale + offset``."""

    scale: float
    offset: float
    declared: float = np.nan  # the offset that stackstac adds if it rescales, which may be wrong


# Of a cube from stackstac that has lost its items' properties.
UNKNOWN = Units(np.nan, np.nan, BOA_OFFSET)


def without_units(dataset: xr.Dataset, bands: list[str] | None = None) -> xr.Dataset:
    """Without what tells the units of ``bands``, by default all, so that they are never applied again."""
    result = dataset.drop_vars(_SPENT, errors="ignore").copy()
    result.attrs = {key: value for key, value in dataset.attrs.items() if key not in _SPENT}
    for name, variable in result.variables.items():
        spent = _SPENT if bands is None or name in bands else (DECLARED,)
        variable.attrs = {key: value for key, value in variable.attrs.items() if key not in spent}
    return result


def converted(dataset: xr.Dataset, units: Mapping[str, list[Units]], *, judge: bool, check: bool) -> xr.Dataset:
    """The bands in ``units`` as float32 reflectance.

    Without ``judge``, the values are taken to be the stored ones. With ``check``, an implausible result fails.
    """
    dataset = in_chunks(dataset, list(units))
    main = [name for band, name in bands_in_cube(units).items() if band != SCL] or list(units)
    result = without_units(dataset, list(units))
    result.attrs = {key: value for key, value in result.attrs.items() if key not in MARKER_ATTRS}
    for name, steps in units.items():
        band = dataset.variables[name]
        others = [dataset.variables[other] for other in main if other != name and dataset[other].dims == band.dims]
        shape = [len(steps) if dim == "time" else 1 for dim in band.dims]
        table = np.array(steps if "time" in band.dims else steps[:1], np.float64).T.reshape(-1, *shape)
        axes = tuple(range(band.ndim))
        arrays = [*map(da.asarray, table), band.data, *(other.data for other in others)]
        data = da.blockwise(
            _convert,
            axes,
            *chain(*((array, axes) for array in arrays)),
            marker=marker_of(dataset, name),
            judge=judge,
            check=check,
            meta=np.empty((0,) * band.ndim, np.float32),
        )
        attrs = {k: v for k, v in result[name].attrs.items() if k not in MARKER_ATTRS} | {"units": "1"}
        result[name] = xr.Variable(band.dims, data, attrs, {"grid_mapping": "spatial_ref"})
    return result


def _convert(*arrays: NDArray[Any], marker: float | None, judge: bool, check: bool) -> NDArray[np.float32]:
    """Takes the fields of ``Units``, the band, and the other main bands."""
    table, bands = arrays[:3], arrays[3:]
    result = np.empty(bands[0].shape, np.float32)
    for index in np.ndindex(result.shape[:-2]):
        units = Units(*(np.broadcast_to(field, result.shape)[*index, 0, 0].item() for field in table))
        planes = [band[index] for band in bands]
        result[index] = (_judged if judge else _reflectance)(planes, units, marker)
    if check:
        check_reflectance(result[..., None, :, :])
    return result


def _reflectance(stored: list[NDArray[Any]], units: Units, marker: float | None) -> NDArray[np.float32]:
    values = reflectance_of(stored[0], units.scale, units.offset)
    # One band of bytes may well be 0.
    witnesses = stored[:1] if units.scale <= _COARSEST_16_BIT_SCALE else stored
    for mark in {0, marker} - {None}:
        values[np.all([band == mark for band in witnesses], 0)] = np.nan
    values[stored[0] <= np.float32(MARKERS_BELOW)] = np.nan
    return values


def _judged(bands: list[NDArray[Any]], units: Units, marker: float | None) -> NDArray[np.float32]:
    scale, offset, declared = units
    if np.isnan(scale):
        _check_not_rescaled(_sample(bands))
        values = _as_they_are(bands[0], marker)
    elif bands[0].dtype.kind != "f" or any(map(looks_unscaled, bands)):
        values = _reflectance(bands, units, marker)
    elif _rescaled(sample := _sample(bands), scale, declared).all():
        values = _reflectance([np.rint((bands[0] - declared) / scale)], units, marker)
        values[~np.any(bands, 0)] = np.nan  # stackstac's fill_value=0
    elif np.isnan(declared) or declared == offset or _plainly_scaled(sample, scale).all():
        values = _as_they_are(bands[0], marker)
    else:
        raise InputError(
            f"The cube's items declare an offset of {declared:g}, which is wrong, and its values were altered after "
            f"stackstac read them. If it rescaled them, use `cube.sr.to_reflectance(offset={offset - declared:g})`; if "
            f"they are reflectance, offset=0. Or call {_AT_ONCE}."
        )
    low = np.count_nonzero(values < _TOO_LOW)
    if (offset or declared < 0) and low > max(_TELLING_SHARE * np.isfinite(values).sum(), _ENOUGH):
        raise InputError(
            f"Read as its metadata says, the cube has wide ground of reflectance below {_TOO_LOW}, so the offset seems "
            "to be taken twice. Say how to read the values as they are, such as "
            "`cube.sr.to_reflectance(scale=1 / 10000, offset=0)` for numbers that were harmonised."
        )
    return values


def _check_not_rescaled(sample: NDArray[np.float64]) -> None:
    """A mosaic or a median keeps many values as they were."""
    telling = np.count_nonzero(_rescaled(sample, BOA_SCALE, BOA_OFFSET) & ~_plainly_scaled(sample, BOA_SCALE))
    if telling > max(_TELLING_SHARE * len(sample), _ENOUGH):
        raise InputError(
            "stackstac took 0.1 off these values, which is wrong for Earth Search's sentinel-2-l2a, and the cube has "
            f"lost the properties that tell. Call {_AT_ONCE}, or give it offset=0 if they are right."
        )


def _as_they_are(band: NDArray[Any], marker: float | None) -> NDArray[np.float32]:
    return np.where(band == marker, np.nan, band).astype(np.float32)


def _sample(bands: list[NDArray[Any]]) -> NDArray[np.float64]:
    finite = (band[np.isfinite(band)] for band in bands)
    return np.concatenate([values[:: len(values) // _SAMPLE + 1] for values in finite], dtype=np.float64)


def _rescaled(values: NDArray[np.float64], scale: float, offset: float) -> NDArray[np.bool_]:
    """What stackstac could have made. Each way from whole numbers rounds its own way, so the last bits tell."""
    return np.asarray(np.rint((values - offset) / scale) * scale + offset == values)


def _plainly_scaled(values: NDArray[np.float64], scale: float) -> NDArray[np.bool_]:
    return np.asarray((np.rint(values / scale) / (1 / scale) == values) | _rescaled(values, scale, 0))
