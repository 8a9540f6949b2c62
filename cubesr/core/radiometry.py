"""Stored numbers as reflectance: the scale and offset that metadata gives, their use, and a check of the result."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cubesr.core.nodata import LOWEST_REFLECTANCE, Planes, find_nodata
from cubesr.errors import InputError
from cubesr.sensors import SENTINEL2

BOA_SCALE, BOA_OFFSET = SENTINEL2.scale, SENTINEL2.offset
HIGHEST_REFLECTANCE = 7  # Level-2A can store up to 6.55
BRIGHTEST_GROUND = 2  # snow stays below it, and only glints pass it
SCALE_REMEDY = (
    "Say how to read them: `cube.sr.to_reflectance(items=items)` with the STAC items that they came from, or "
    "`cube.sr.to_reflectance(scale=1 / 10000, offset=-0.1)`, where offset is 0 if they do not carry the +1000 of "
    "processing baseline 04.00 and later. For 0 to 255, use scale=1 / 255, or give fill_gaps white=255 (--white) and "
    "evaluate data_range=255."
)
_HIGHEST_BYTE = 300  # resampled bytes overshoot 255
# With the offset subtracted twice, plants and water fall below this in most visible bands, over more than this share.
_TOO_LOW, _TOO_LOW_SHARE = -0.04, 0.1
_SCALED_TWICE = HIGHEST_REFLECTANCE * BOA_SCALE  # the most that reflectance divided by 10000 again can be
_MIN_PIXELS = 50  # fewer are no evidence of wrong units
_FIRST_BASELINE_WITH_OFFSET = 4.0
_BASELINE_KEYS = ("s2:processing_baseline", "sentinel:processing_baseline", "processing:version")
_REMOVED_KEYS = ("earthsearch:boa_offset_applied", "sentinel:boa_offset_applied")
# The properties of an item that the rule reads.
PROPERTIES = (*_BASELINE_KEYS, *_REMOVED_KEYS, "s2:product_uri")


class Radiometry(NamedTuple):
    """Reflectance is ``stored * scale + offset``."""

    scale: float
    offset: float | None  # None where the metadata leaves it undecided


def apply_scale(stored: NDArray[Any], scale: float, offset: float) -> NDArray[np.float32]:
    """Subtracting in stored units is exact, so the same ground gives the same value on every baseline."""
    return (stored.astype(np.float32, copy=False) + np.float32(offset / scale)) / np.float32(1 / scale)


def decode_band(
    stored: NDArray[Any],
    scale: float,
    offset: float,
    marker: float | None = None,
    read_bands: Callable[[], Planes] = list,
    roles: Sequence[str] = (),
) -> NDArray[np.float32]:
    """One band's stored numbers as reflectance, with NaN where ``find_nodata`` finds this band empty.

    ``read_bands`` gives the other visible and near-infrared bands of the same pixels, as stored. It is called only
    if this band holds a 0 or a marker that may be a measurement. ``roles`` names this band and then those.
    """
    values = apply_scale(stored, scale, offset)
    if (empty := find_nodata(stored[None], marker, scale=scale, offset=offset)).any():
        doubtful = empty & (values > LOWEST_REFLECTANCE) & (stored >= 0) & (stored <= 255)
        if doubtful.any():
            spectra = [band[doubtful] for band in (stored, *read_bands())]
            empty[doubtful] = find_nodata(spectra, marker, scale=scale, offset=offset, roles=roles)
        values[empty] = np.nan
    return values


def guess_white(level: float) -> int:
    """The value of white in imagery whose ground reaches ``level``: reflectance, 8 bits, or Sentinel-2's numbers."""
    return 10_000 if level > _HIGHEST_BYTE else 255 if level > BRIGHTEST_GROUND else 1


def looks_unscaled(values: NDArray[Any]) -> bool:
    """A few glints may pass what a sensor stores. Stored numbers pass it by far, or nearly all do."""
    high = (values > HIGHEST_REFLECTANCE) & (values < np.inf)
    return bool(high.any() and ((high & (values > 100)).any() or 2 * high.sum() > (values > 0).sum()))


def check_reflectance(image: NDArray[np.floating]) -> None:
    """Refuse a (..., band, y, x) image that is unscaled, or has had its scale or its offset applied twice."""
    if looks_unscaled(image):
        highest = image[np.isfinite(image)].max()
        raise InputError(f"The cube holds values up to {highest:g}: unscaled numbers, not reflectance. {SCALE_REMEDY}")
    if not image.size or image.shape[-3] < 2:  # one band alone can be black
        return
    lowest, highest = np.fmin.reduce(image, None), np.fmax.reduce(image, None)
    if lowest >= _TOO_LOW and highest > _SCALED_TWICE:
        return
    measured = (image > lowest) & (image != 0)  # the lowest value may be a fill value
    pixels = np.count_nonzero(measured.any(-3))
    if lowest >= 0 and highest <= _SCALED_TWICE and pixels > _MIN_PIXELS:
        raise InputError(
            f"The values reach only {highest:.2g}, so reflectance seems to be scaled twice. Leave out the second "
            "scale= or division, or undo it with `cube * 10000`. stackstac and cubesr's loaders scale by themselves."
        )
    low = np.count_nonzero(2 * (measured & (image < _TOO_LOW)).sum(-3) >= min(image.shape[-3], 4))
    if low > max(_TOO_LOW_SHARE * pixels, _MIN_PIXELS):
        raise InputError(
            f"{low / pixels:.0%} of an image has reflectance below {_TOO_LOW}, so the offset seems to be taken twice. "
            "Pass has_offset=False (--no-has-offset) to the loader, or read numbers that were harmonised with "
            "`cube.sr.to_reflectance(scale=1 / 10000, offset=0)`. If 0.1 is off already, as from stackstac, add it "
            "back with `cube.sr.to_reflectance(offset=0.1)`."
        )


def get_packing(attrs: Mapping[Any, Any]) -> tuple[float, float]:
    """CF's scale and offset, by their digits: float32's 0.0001 is another number in float64."""
    scale, offset = (float(str(np.ravel(n)[0])) for n in (attrs.get("scale_factor", 1), attrs.get("add_offset", 0)))
    return scale, offset


def parse_baseline(properties: Mapping[str, Any], item_id: str = "") -> float | None:
    """The processing baseline, as in 5.11."""
    for key in _BASELINE_KEYS:
        if match := re.fullmatch(r"N?(\d\d?\.\d\d?)", str(properties.get(key))):
            return float(match[1])
    match = re.search(r"_N(\d{4})_", f"{item_id} {properties.get('s2:product_uri')}")
    return int(match[1]) / 100 if match else None


def get_raster_fields(asset: Mapping[str, Any]) -> dict[str, Any]:
    """An asset's raster fields, from where STAC 1.0 or 1.1 keeps them."""
    layers = [asset, *asset.get("bands", [])[:1], *asset.get("raster:bands", [])[:1]]
    return {key.removeprefix("raster:"): value for layer in layers for key, value in layer.items()}


def infer_radiometry(
    properties: Mapping[str, Any], asset: Mapping[str, Any], *, item_id: str = "", collection: str | None = None
) -> Radiometry:
    """The table in docs/loading.md, for one asset of an item."""
    declared, baseline = get_raster_fields(asset), parse_baseline(properties, item_id)
    floats = "float" in declared.get("data_type", "")
    scale = float(declared.get("scale", 1.0 if floats else BOA_SCALE))
    removed = next((properties[key] for key in _REMOVED_KEYS if properties.get(key) is not None), None)
    if removed or collection == "s2_l2a" or (baseline is not None and baseline < _FIRST_BASELINE_WITH_OFFSET):
        return Radiometry(scale, 0.0)
    if removed is not None:  # Earth Search says False of scenes with the offset and of scenes without
        return Radiometry(scale, None)
    if "offset" in declared or floats:
        return Radiometry(scale, float(declared.get("offset", 0)))
    return Radiometry(scale, None if baseline is None else BOA_OFFSET)
