"""What Sentinel-2's metadata says of the step from stored numbers to reflectance."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# From processing baseline 04.00 on, ESA adds 1000 to every stored value.
BOA_SCALE, BOA_OFFSET = 1e-4, -0.1
MARKERS_BELOW = -9000  # no reflectance is stored so low: -9999 and -32768 mean no data, declared or not
_FIRST_BASELINE_WITH_OFFSET = 4.0
_BASELINE_KEYS = ("s2:processing_baseline", "sentinel:processing_baseline", "processing:version")
_REMOVED_KEYS = ("earthsearch:boa_offset_applied", "sentinel:boa_offset_applied")
# The properties of an item that the rule reads.
PROPERTIES = (*_BASELINE_KEYS, *_REMOVED_KEYS, "s2:product_uri")


class Radiometry(NamedTuple):
    """Reflectance is ``stored * scale + offset``."""

    scale: float
    offset: float | None  # None where the metadata leaves it undecided


def reflectance_of(stored: NDArray[Any], scale: float, offset: float) -> NDArray[np.float32]:
    """Subtracting in stored units is exact, so the same ground gives the same value on every baseline."""
    return (stored.astype(np.float32, copy=False) + np.float32(offset / scale)) / np.float32(1 / scale)


def packing_in(attrs: Mapping[Any, Any]) -> tuple[float, float]:
    """CF's scale and offset, by their digits: float32's 0.0001 is another number in float64."""
    scale, offset = (float(str(np.ravel(n)[0])) for n in (attrs.get("scale_factor", 1), attrs.get("add_offset", 0)))
    return scale, offset


def baseline_of(properties: Mapping[str, Any], item_id: str = "") -> float | None:
    """The processing baseline, as in 5.11."""
    for key in _BASELINE_KEYS:
        if match := re.fullmatch(r"N?(\d\d?\.\d\d?)", str(properties.get(key))):
            return float(match[1])
    match = re.search(r"_N(\d{4})_", f"{item_id} {properties.get('s2:product_uri')}")
    return int(match[1]) / 100 if match else None


def declared_in(asset: Mapping[str, Any]) -> dict[str, Any]:
    """An asset's raster fields, from where STAC 1.0 or 1.1 keeps them."""
    layers = [asset, *asset.get("bands", [])[:1], *asset.get("raster:bands", [])[:1]]
    return {key.removeprefix("raster:"): value for layer in layers for key, value in layer.items()}


def radiometry_of(
    properties: Mapping[str, Any], asset: Mapping[str, Any], *, item_id: str = "", collection: str | None = None
) -> Radiometry:
    """The table in docs/loading.md, for one asset of an item."""
    declared, baseline = declared_in(asset), baseline_of(properties, item_id)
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
