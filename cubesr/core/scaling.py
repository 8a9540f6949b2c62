"""The lazy steps that scale and mask a cube's bands. Each task works on one chunk of one date."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.core.bands import SCL, find_spectral_bands
from cubesr.core.metadata import History, Scaling, drop_scaling, has_negative_ground
from cubesr.core.nodata import MARKER_ATTRS, get_marker, is_measurable
from cubesr.core.radiometry import apply_scale, check_reflectance, decode_band, looks_unscaled
from cubesr.core.scl import decode_scl, find_mask_classes, is_binary_mask
from cubesr.core.variables import chunk_by_date, drop_attrs
from cubesr.errors import InputError
from cubesr.sensors import RGBN

_SAMPLE_PX = 128  # the side of the sample that a chunk's units are judged from
_CALL_FIRST = "call `cube.sr.to_reflectance()` straight after stackstac.stack"


def scale_bands(
    dataset: xr.Dataset, scalings: Mapping[str, list[Scaling]], history: History | None, *, check: bool
) -> xr.Dataset:
    """The bands in ``scalings``, which has one entry a date, as float32 reflectance with NaN for no-data.

    Metadata outlives arithmetic, so floats in the range of reflectance are not scaled again, unless ``history`` is
    None: the user has stated the scale of the values as they are. With ``check``, an implausible result is refused.
    """
    dataset = chunk_by_date(dataset, list(scalings))
    roles = find_spectral_bands(scalings)
    main = [name for name, role in roles.items() if role in RGBN] or list(scalings)
    result = drop_scaling(dataset, list(scalings))
    result.attrs = drop_attrs(result.attrs, MARKER_ATTRS)
    for name in scalings:
        band = dataset.variables[name]
        names = [name, *(other for other in main if other != name and dataset.variables[other].dims == band.dims)]
        dates = np.arange(band.sizes.get("time", 1)).reshape([-1 if dim == "time" else 1 for dim in band.dims])
        data = da.map_blocks(
            _scale_chunk,
            *(dataset.variables[each].data.rechunk(band.chunks) for each in names),
            da.from_array(dates, chunks=1),
            table=np.array([scalings[each] for each in names], np.float64),
            chunks=band.chunks,
            roles=tuple(roles.get(each, each) for each in names),
            marker=get_marker(dataset, name),
            history=history,
            check=check,
            meta=np.empty((0,) * band.ndim, np.float32),
        )
        attrs = drop_attrs(result.variables[name].attrs, MARKER_ATTRS) | {"units": "1", "nodata": np.nan}
        result[name] = xr.Variable(band.dims, data, attrs, {"grid_mapping": "spatial_ref"})
    return result


def _scale_chunk(*arrays: NDArray[Any], table: NDArray[np.float64], **options: Any) -> NDArray[np.float32]:
    """Takes a band, the other main bands as evidence, and their dates' indexes into ``table`` (band, date, field)."""
    *bands, dates = np.broadcast_arrays(*arrays)
    result = np.empty(dates.shape, np.float32)
    for index in np.ndindex(result.shape[:-2]) if result.size else ():
        scalings = [Scaling(*row) for row in table[:, dates[*index, 0, 0]].tolist()]
        result[index] = _scale_plane([band[index] for band in bands], scalings, **options)
    return result


_scale_chunk.elementwise = True  # type: ignore[attr-defined]  # cubesr.blocks may give it any window of a chunk


def _scale_plane(
    planes: list[NDArray[Any]],
    scalings: list[Scaling],
    roles: Sequence[str],
    marker: float | None,
    history: History | None,
    check: bool,
) -> NDArray[np.float32]:
    sample = np.s_[:: len(planes[0]) // _SAMPLE_PX + 1, :: planes[0].shape[1] // _SAMPLE_PX + 1]
    scale, offset, declared = scalings[0]
    is_scaled = history is not None and planes[0].dtype.kind == "f"
    if is_scaled:
        evidence = [*(plane[sample] for plane in planes[1:]), planes[0]]  # a sample mostly settles it
        is_scaled = not any(looks_unscaled(np.where(values == marker, 0, values)) for values in evidence)
    if is_scaled and _holds_wrong_offset(planes, scalings[0], history):
        filled = ~np.any(planes, 0)  # stackstac's fill_value=0
        planes = [np.where(filled, np.nan, (plane - declared) / scale) for plane in planes]
    elif is_scaled or np.isnan(scale):
        scalings = [Scaling(1, 0)] * len(planes)
    scale, offset, _ = scalings[0]
    values = decode_band(planes[0], scale, offset, marker, lambda: planes[1:], roles)
    if check or offset:
        image = [apply_scale(plane[sample], *each[:2]) for plane, each in zip(planes, scalings, strict=True)]
        check_reflectance(np.where([plane[sample] == marker for plane in planes], np.nan, image))
    return values


def _holds_wrong_offset(planes: list[NDArray[Any]], scaling: Scaling, history: History | None) -> bool:
    """Whether stackstac has applied a declared offset that is not the true one. Refuses where that cannot be told."""
    scale, offset, declared = scaling
    if np.isnan(declared) or declared == offset or not np.isfinite(planes).any() or not np.any(planes):
        return False
    if np.isnan(scale):
        raise InputError(
            "stackstac may have taken 0.1 off these values, which is wrong for Earth Search's sentinel-2-l2a, and the "
            f"cube has lost the properties that tell. Either {_CALL_FIRST}, or give it offset=0 if they are right."
        )
    if history is History.AS_READ:
        return True
    negative = declared < offset and has_negative_ground(planes)
    if negative == (history is History.UNKNOWN):  # saved with the offset in it, or computed by the user without
        return negative
    raise InputError(
        f"The cube's items declare an offset of {declared:g}, which is wrong, and its values were altered or saved "
        f"after stackstac read them. If it rescaled them, use `cube.sr.to_reflectance(offset={offset - declared:g})`; "
        f"if they are reflectance, offset=0. Or {_CALL_FIRST}."
    )


def mask_markers(dataset: xr.Dataset, bands: Sequence[str]) -> xr.Dataset:
    """With NaN in place of each band's declared no-data value. Other values stay, so writers can use it."""
    markers = {band: get_marker(dataset, band) for band in bands}
    numbers = {band: marker for band, marker in markers.items() if marker is not None and not np.isnan(marker)}
    if not numbers:
        return dataset
    dataset = chunk_by_date(dataset, list(numbers))
    marked = {band: dataset.variables[band] == marker for band, marker in numbers.items()}
    in_all = reduce(and_, marked.values())
    for band, marker in numbers.items():
        variable = dataset.variables[band]
        empty = in_all if is_measurable(marker) else marked[band]
        attrs = drop_attrs(variable.attrs, MARKER_ATTRS) | ({"nodata": np.nan} if marker else {})
        dataset[band] = variable.dims, variable.astype(np.float32).where(~empty).data, attrs
    dataset.attrs = drop_attrs(dataset.attrs, MARKER_ATTRS)
    return dataset


def convert_binary_mask(cube: xr.Dataset) -> xr.Dataset:
    """With scene classes in place of a yes-or-no mask. Of a lazy mask, only the type can be looked at."""
    if SCL not in cube:
        return cube
    scl = cube.variables[SCL]
    if scl.chunks is not None or "blue" not in cube or cube.variables["blue"].chunks is not None:
        decode_scl(np.empty(0, scl.dtype))
        return cube
    sample = {dim: slice(None, None, cube.sizes[dim] // _SAMPLE_PX + 1) for dim in ("y", "x")}
    if 1 < scl[len(scl) // 2].isel(sample).values.max() < 255:  # one date is usually enough to show classes
        return cube
    mask, blue = scl.isel(sample).values, cube.variables["blue"].isel(sample).values
    if not is_binary_mask(mask[blue > 0]):
        return cube
    no, yes = map(np.uint8, find_mask_classes(mask[blue > 0], blue[blue > 0]))
    return cube.assign({SCL: (scl.dims, np.where(scl.values > 0, yes, no))})
