"""The scale and offset of a cube's bands on each date, from its own metadata or from its STAC items."""

import re
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask.utils import key_split
from numpy.typing import NDArray

from cubesr.core.bands import ALL_ROLES, find_spectral_bands, get_band_role, match_bands
from cubesr.core.nodata import LOWEST_REFLECTANCE
from cubesr.core.radiometry import (
    BOA_OFFSET,
    BOA_SCALE,
    PROPERTIES,
    get_packing,
    get_raster_fields,
    infer_radiometry,
    parse_baseline,
)
from cubesr.core.times import parse_date
from cubesr.core.variables import RASTER_BANDS, STACKSTAC_ATTR, drop_attrs, is_in_memory, list_images
from cubesr.errors import InputError

Item = Mapping[str, Any]  # as in JSON
HasOffset = bool | Mapping[str, bool] | None
_FLAG = "earthsearch:boa_offset_applied"
_EARTH_SEARCH_ID = re.compile(r"S2[A-Z]_\d\d?[A-Z]{3}_\d{8}_\d+_L2A")
_COLLECTION_1_KEY = "storage:region"  # a property that the older collection lacks
# What saving a coordinate makes of True, False and None.
_SAVED_FLAGS = {"True": True, "False": False, "None": None, "nan": None, "": None}
_SAME_DAY = np.timedelta64(6, "h")  # the passes of one solar day lie within this
# Attributes and coordinates that describe stored numbers, and are dropped after scaling.
_SCALING_KEYS = (*PROPERTIES, RASTER_BANDS, "raster:scale", "raster:offset", "scale_factor", "add_offset")
# Dask names a task after its function.
_STACKSTAC_READ = "fetch_raster_window"
_ARITHMETIC = {"add", "sub", "subtract", "mul", "multiply", "truediv", "divide"}


class Scaling(NamedTuple):
    """Of one band on one date. Reflectance is ``stored * scale + offset``."""

    scale: float  # NaN if the items' properties are lost
    offset: float
    declared: float = np.nan  # the offset that stackstac adds if it rescales, which may be wrong


class History(Enum):
    """What has happened to a cube's values since stackstac read them."""

    AS_READ = "selected, masked or composited, so any offset that stackstac added is still there"
    ALTERED = "changed by arithmetic"
    UNKNOWN = "computed or saved"


def list_spectral_bands(dataset: xr.Dataset) -> list[str]:
    return list(find_spectral_bands(list_images(dataset)))


def find_scalings(dataset: xr.Dataset, has_offset: HasOffset = None) -> dict[str, list[Scaling]]:
    """For the bands that have a CF scale, or whose items' properties stackstac made into coordinates."""
    names, steps = list_spectral_bands(dataset), dataset.sizes.get("time", 1)
    scalings = {}
    if has_offset is not None or _has_sentinel2_properties(dataset, names):
        items = _rebuild_items(dataset, names)
        scalings = {name: [_get_scaling(item, name, has_offset) for item in items] for name in names}
    elif STACKSTAC_ATTR in dataset.attrs and _is_sentinel2(dataset) is not False:
        lost = {name: [Scaling(np.nan, 0, BOA_OFFSET)] * steps for name in names if dataset[name].dtype == np.float64}
        scalings = lost if trace_history(dataset, lost) is History.AS_READ else {}
    for name in names if has_offset is None else ():
        packing = Scaling(*get_packing(dataset.variables[name].attrs))
        if packing[:2] != (1, 0):
            scalings[name] = [packing] * steps
    return scalings


def trace_history(dataset: xr.Dataset, scalings: Mapping[str, list[Scaling]]) -> History:
    """From the steps in a lazy cube's graph, or from negative ground in a cube in memory.

    It matters only for floats whose declared offset is wrong. One chunk cannot tell: haze also adds 0.1.
    """
    bands = [
        dataset.variables[name]
        for name, steps in scalings.items()
        if dataset[name].dtype.kind == "f" and any(abs(each.declared - each.offset) > 0 for each in steps)
    ]
    if steps := {key_split(layer) for band in bands if band.chunks for layer in band.data.dask.layers}:
        if steps & _ARITHMETIC:
            return History.ALTERED
        if _STACKSTAC_READ in steps or (
            STACKSTAC_ATTR in dataset.attrs and not isinstance(dataset.attrs[STACKSTAC_ATTR], str)
        ):
            return History.AS_READ
    planes = (band.values[index] for band in bands if is_in_memory(band) for index in np.ndindex(band.shape[:-2]))
    return History.AS_READ if has_negative_ground(planes) else History.UNKNOWN


def has_negative_ground(planes: Iterable[NDArray[Any]]) -> bool:
    """Products without the offset hold no negative values, so these show that one was subtracted."""
    return any(((plane < -BOA_SCALE / 2) & (plane > LOWEST_REFLECTANCE)).any() for plane in planes)


def drop_scaling(dataset: xr.Dataset, bands: list[str] | None = None) -> xr.Dataset:
    """Without the scale and offset of ``bands``, by default all, so that they are never applied again."""
    result = dataset.drop_vars(_SCALING_KEYS, errors="ignore").copy()
    result.attrs = drop_attrs(dataset.attrs, _SCALING_KEYS)
    for name, variable in result.variables.items():
        variable.attrs = drop_attrs(
            variable.attrs, _SCALING_KEYS if bands is None or name in bands else (RASTER_BANDS,)
        )
    return result


def _has_sentinel2_properties(dataset: xr.Dataset, names: list[str]) -> bool:
    keys = {*dataset.variables, *_get_single_date_attrs(dataset)}
    if keys & set(PROPERTIES) - {"processing:version"}:
        return True
    if not keys & {RASTER_BANDS, "processing:version"} and not any(
        RASTER_BANDS in dataset.variables[name].attrs for name in names
    ):
        return False
    return bool(_is_sentinel2(dataset))


def _is_sentinel2(dataset: xr.Dataset) -> bool | None:
    """None if the cube names no satellite."""
    said = [dataset[key].values.flat[0] for key in ("id", "platform", "constellation") if key in dataset.variables]
    return any(re.match("s2[a-d]_|sentinel-2", str(value).lower()) for value in said) if said else None


def _get_single_date_attrs(dataset: xr.Dataset) -> dict[str, Any]:
    """The attributes of a series may describe only its first date, so they are ignored."""
    return dict(dataset.attrs) if dataset.sizes.get("time", 1) == 1 else {}


def _rebuild_items(dataset: xr.Dataset, names: list[str]) -> list[Item]:
    steps = dataset.sizes.get("time", 1)
    columns = {
        key: np.broadcast_to(dataset[key].values, steps).tolist()
        for key in (*PROPERTIES, "id")
        if key in dataset.variables and dataset[key].dims in ((), ("time",))
    }
    shared: Any = (
        dataset[RASTER_BANDS].item() if RASTER_BANDS in dataset.variables and not dataset[RASTER_BANDS].ndim else None
    )
    assets = {}
    for name in names:
        declared = np.ravel(dataset.variables[name].attrs.get(RASTER_BANDS, shared))[0]
        assets[name] = {RASTER_BANDS: [declared]} if isinstance(declared, dict) else {}
    declares_offset = any(get_raster_fields(asset).get("offset") for asset in assets.values())
    may_be_earth_search = declares_offset and _COLLECTION_1_KEY not in dataset.variables
    items: list[Item] = []
    for step in range(steps):
        own = {key: _SAVED_FLAGS.get(str(column[step]), column[step]) for key, column in columns.items()}
        item_id, properties = str(own.get("id") or ""), _get_single_date_attrs(dataset) | own
        suspect = _EARTH_SEARCH_ID.fullmatch(item_id) if item_id else may_be_earth_search
        if suspect and not any("boa_offset" in key for key in properties):
            properties[_FLAG] = False  # it was left out, or lost in a mosaic, and without it nothing is known
        collection = dataset.attrs.get("collection")  # cubo's
        items.append({"id": item_id, "properties": properties, "assets": assets, "collection": str(collection)})
    return items


def find_item_scalings(dataset: xr.Dataset, given: Any, has_offset: HasOffset) -> dict[str, list[Scaling]]:
    """``given`` is pystac items, their dicts, or a collection of either."""
    items = _as_dicts(given)
    if "time" not in dataset.coords or dataset["time"].dtype.kind != "M":
        matches = [items] * dataset.sizes.get("time", 1)
    else:
        matches = _match_items_to_dates(dataset, items)
    scalings: dict[str, list[Scaling]] = {name: [] for name in list_spectral_bands(dataset)}
    for matched in matches:
        for name, steps in scalings.items():
            found = {item["id"]: _get_scaling(item, name, has_offset) for item in matched}
            if len({each[:2] for each in found.values()}) > 1:
                raise InputError(
                    f"One step of the cube may hold pixels of the items {list(found)}, whose offsets differ. Load them "
                    "apart, with groupby='id' and without reprocessed twins, or use cubesr.open_sentinel2(items)."
                )
            steps.append(next(iter(found.values())))
    return scalings


def _as_dicts(given: Any) -> list[Item]:
    if isinstance(given, Mapping):
        given = given.get("features", [given])
    listed = list(given) if isinstance(given, Iterable) else [given]
    items = [i.to_dict(include_self_link=False, transform_hrefs=False) if hasattr(i, "to_dict") else i for i in listed]
    if not items or not all(isinstance(item, Mapping) and {"id", "properties"} <= set(item) for item in items):
        raise InputError("items= must hold the STAC items that the cube was loaded from: `search.item_collection()`.")
    return items


def _match_items_to_dates(dataset: xr.Dataset, items: list[Item]) -> list[list[Item]]:
    """By id where the cube has them. Otherwise the items of that day, but for those that have a step of their own."""
    times = np.atleast_1d(dataset["time"].values).astype("M8[ns]")
    ids = np.broadcast_to(dataset["id"].values if "id" in dataset.coords else "", len(times))
    by_id = {item["id"]: item for item in items}
    taken = np.array([parse_date(i["properties"].get("datetime") or i["properties"]["start_datetime"]) for i in items])
    has_step, matches = np.isin(taken, times), []
    for time, item_id in zip(times, ids, strict=True):
        that_day = (np.abs(taken - time) < _SAME_DAY) | (taken.astype("M8[D]") == time.astype("M8[D]"))
        near = [items[index] for index in np.flatnonzero((taken == time) | (that_day & ~has_step))]
        if not (matched := [by_id[item_id]] if item_id in by_id else near):
            raise InputError(f"None of the {len(items)} items is of {time.astype('M8[s]')}. Pass all of the cube's.")
        matches.append(matched)
    return matches


def _get_scaling(item: Item, name: str, has_offset: HasOffset) -> Scaling:
    item_id, properties, assets = item["id"], item["properties"], item.get("assets", {})
    asset = assets.get(name)
    if asset is None:
        keys = match_bands(assets)
        asset = assets.get(keys.get(get_band_role(name, roles=ALL_ROLES) or "red", keys.get("red", [None]))[0], {})
    scale, offset = infer_radiometry(properties, asset, item_id=item_id, collection=item.get("collection"))
    if (stated := has_offset.get(item_id) if isinstance(has_offset, Mapping) else has_offset) is not None:
        offset = BOA_OFFSET if stated else 0.0
    if offset is None:
        example = f"{{{item_id!r}: True or False, ...}}" if item_id else "True or False"
        raise InputError(
            f"The metadata of {item_id or 'the cube'} does not tell whether its values carry the +1000 offset. Pass "
            f"has_offset={example} to `cube.sr.to_reflectance`, or load the items with cubesr.open_sentinel2, which "
            "judges from whole scenes."
        )
    if RASTER_BANDS in asset:
        return Scaling(scale, offset, get_raster_fields(asset).get("offset", 0))
    if properties.get(_FLAG) is None:
        return Scaling(scale, offset)
    # stackstac drops what differs between items, and Earth Search declares the offset by baseline.
    return Scaling(scale, offset, BOA_OFFSET if (parse_baseline(properties, item_id) or 4) >= 4 else 0)
