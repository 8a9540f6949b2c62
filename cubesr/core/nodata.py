"""The rule that says which pixels hold no data, for files and for cubes in memory alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.sensors import BANDS_20M, RGBN, SENTINEL2

Planes = NDArray[Any] | Sequence[NDArray[Any]]  # (band, ...), or one array a band
MARKER_ATTRS = ("_FillValue", "nodata", "missing_value")
# Sentinel-2's stored 0 is a reflectance of -0.1. That, and anything lower such as -999, is a fill value.
LOWEST_REFLECTANCE = -0.09985
_COARSEST_16_BIT_SCALE = 1e-3
_DARK = 0.1  # the reflectance that water, shadow and the visible bands of plants stay below
_BLACK = 0.01


def find_nodata(
    image: Planes,
    marker: float | None = None,
    *,
    scale: float | None = None,
    offset: float = 0.0,
    roles: Sequence[str] = RGBN,
) -> NDArray[np.bool_]:
    """The pixels of a (band, y, x) image that hold no data.

    ``marker`` is the declared no-data value; NaN declares that zeros were measured. Reflectance is
    ``image * scale + offset``. Leave ``scale`` out for imagery in unknown units, such as an orthophoto.
    With it, pass the visible and near-infrared bands only, or one 20 m band before them to judge its zeros;
    ``roles`` says which is which.

    A pixel is no-data if:

    - any band is NaN, infinite or a fill value: -0.1 or less in reflectance, and -999 or less in unknown units;
    - any band holds ``marker``, or all do if it lies in 0 to 255, which one band can measure;
    - all bands are 0, unless they are one or two bands in unknown units, such as an index;
    - some bands of reflectance are 0 and the others are not dark, as along the edge of a swath.
    """
    planes = np.asarray(image)
    floor = (LOWEST_REFLECTANCE - offset) / (scale or SENTINEL2.scale)
    lowest, highest = (planes.min(), planes.max()) if planes.size else (0, 0)
    if max(floor, 0) < lowest <= highest < np.inf and not (marker is not None and lowest <= marker <= highest):
        return np.zeros(planes.shape[1:], bool)  # most images, at a fraction of the cost
    nodata = np.asarray(~((planes.min(0) > floor) & (planes.max(0) < np.inf)))
    if marker is not None:
        marked = planes == marker
        nodata |= marked.all(0) if is_measurable(marker) else marked.any(0)
    if (scale is None and len(planes) < 3) or planes.all():
        return nodata
    nodata |= ~planes.any(0)
    if scale is not None and _zero_may_be_fill(marker, scale):
        partial = ~planes.all(0) & ~nodata
        nodata[partial] = ~_is_dark(planes[:, partial] * scale + offset, roles)
    return nodata


def is_measurable(marker: float) -> bool:
    """Whether one band alone can hold this no-data value as a measurement."""
    return 0 <= marker <= 255


def _zero_may_be_fill(marker: float | None, scale: float) -> bool:
    """Not in 8-bit display values, nor where another marker is declared. odc-stac declares NaN for stored numbers."""
    if scale <= _COARSEST_16_BIT_SCALE:
        return not marker or bool(np.isnan(marker))
    return scale == 1 and not marker


def _is_dark(spectra: NDArray[np.floating], roles: Sequence[str]) -> NDArray[np.bool_]:
    """Where atmospheric correction can take a band below 0, which products without an offset clip to 0."""
    dark = (spectra.max(0) < _DARK) & (np.count_nonzero(spectra, 0) >= 2)
    if len(roles) == len(spectra) and set(RGBN) <= set(roles):
        red, green, blue, nir = (spectra[roles.index(role)] for role in RGBN)
        if roles[0] not in BANDS_20M:  # forest, whose blue is clipped first
            dark |= (blue < _BLACK) & (np.maximum(red, green) < _DARK) & (nir > 0)
        elif roles[0].startswith("swir"):  # water and snow, which are black there however bright they look
            dark |= (nir > 0) & (nir < green)
    return np.asarray(dark)


def valid_pixels(image: NDArray[np.float32]) -> NDArray[np.bool_]:
    """The pixels that are finite in every band, of a (band, y, x) image whose no-data is NaN already."""
    return np.asarray(np.isfinite(image).all(0))


def get_marker(dataset: xr.Dataset, name: str) -> float | None:
    """A variable's declared no-data value. A number outranks NaN."""
    variable = dataset.variables[name]
    declared = [attrs.get(key) for attrs in (variable.attrs, dataset.attrs) for key in MARKER_ATTRS]
    if variable.encoding.get("add_offset") == SENTINEL2.offset and variable.encoding.get("_FillValue") is None:
        declared.append(SENTINEL2.offset)  # a stored 0, which xarray unpacked like any other number
    return min((float(np.ravel(value)[0]) for value in declared if value is not None), key=np.isnan, default=None)
