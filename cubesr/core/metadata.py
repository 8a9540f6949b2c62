"""The units of a cube's bands on each date, from what it carries or from the STAC items that it came from."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from cubesr.core.bands import band_named, find_bands, is_spectral
from cubesr.core.dates import parse_date
from cubesr.core.radiometry import BOA_OFFSET, PROPERTIES, baseline_of, declared_in, packing_in, radiometry_of
from cubesr.core.units import UNKNOWN, Units
from cubesr.core.variables import DECLARED, STACKSTAC, images_of
from cubesr.errors import InputError

Item = Mapping[str, Any]  # as in JSON
HasOffset = bool | Mapping[str, bool] | None
_FLAG = "earthsearch:boa_offset_applied"
_EARTH_SEARCH_ID = re.compile(r"S2[A-Z]_\d\d?[A-Z]{3}_\d{8}_\d+_L2A")
_OF_COLLECTION_1 = "storage:region"  # a property that the older collection lacks
# What saving a coordinate makes of True, False and None.
_SAVED = {"True": True, "False": False, "None": None, "nan": None, "": None}
_ONE_DAY_S_PASSES = np.timedelta64(6, "h")


def spectral_in(dataset: xr.Dataset) -> list[str]:
    return [name for name in images_of(dataset) if is_spectral(name)]


def carried_units(dataset: xr.Dataset, has_offset: HasOffset = None) -> dict[str, list[Units]]:
    """Of the bands that have a CF scale, or whose items' properties stackstac made into coordinates."""
    names, steps = spectral_in(dataset), dataset.sizes.get("time", 1)
    units = {}
    if has_offset is not None or _tells_of_sentinel2(dataset, names):
        items = _carried_items(dataset, names)
        units = {name: [_units(item, name, has_offset) for item in items] for name in names}
    elif STACKSTAC in dataset.attrs:
        units = {name: [UNKNOWN] * steps for name in names if dataset[name].dtype == np.float64}
    for name in names if has_offset is None else ():
        packing = Units(*packing_in(dataset.variables[name].attrs))
        if packing[:2] != (1, 0):
            units[name] = [packing] * steps
    return units


def _tells_of_sentinel2(dataset: xr.Dataset, names: list[str]) -> bool:
    keys = {*dataset.variables, *_single_date_attrs(dataset)}
    if keys & set(PROPERTIES) - {"processing:version"}:
        return True
    if not keys & {DECLARED, "processing:version"} and not any(DECLARED in dataset[name].attrs for name in names):
        return False
    said = (dataset[key].values.flat[0] for key in ("id", "platform", "constellation") if key in dataset.variables)
    return any(re.match("s2[a-d]_|sentinel-2", str(value).lower()) for value in said)


def _single_date_attrs(dataset: xr.Dataset) -> dict[str, Any]:
    """Those of a series may be its first date's alone."""
    return dict(dataset.attrs) if dataset.sizes.get("time", 1) == 1 else {}


def _carried_items(dataset: xr.Dataset, names: list[str]) -> list[Item]:
    steps = dataset.sizes.get("time", 1)
    columns = {
        key: np.broadcast_to(dataset[key].values, steps).tolist()
        for key in (*PROPERTIES, "id")
        if key in dataset.variables and dataset[key].dims in ((), ("time",))
    }
    shared: Any = dataset[DECLARED].item() if DECLARED in dataset.variables and not dataset[DECLARED].ndim else None
    assets = {}
    for name in names:
        declared = np.ravel(dataset.variables[name].attrs.get(DECLARED, shared))[0]
        assets[name] = {DECLARED: [declared]} if isinstance(declared, dict) else {}
    declares_offset = any(declared_in(asset).get("offset") for asset in assets.values())
    may_be_earth_search = declares_offset and _OF_COLLECTION_1 not in dataset.variables
    items: list[Item] = []
    for step in range(steps):
        own = {key: _SAVED.get(str(column[step]), column[step]) for key, column in columns.items()}
        item_id, properties = str(own.get("id") or ""), _single_date_attrs(dataset) | own
        suspect = _EARTH_SEARCH_ID.fullmatch(item_id) if item_id else may_be_earth_search
        if suspect and not any("boa_offset" in key for key in properties):
            properties[_FLAG] = False  # it was left out, or lost in a mosaic, and without it nothing is known
        collection = dataset.attrs.get("collection")  # cubo's
        items.append({"id": item_id, "properties": properties, "assets": assets, "collection": str(collection)})
    return items


def units_from_items(dataset: xr.Dataset, given: Any, has_offset: HasOffset) -> dict[str, list[Units]]:
    """``given`` is pystac items, their dicts, or a collection of either."""
    items = _as_dicts(given)
    if "time" not in dataset.coords or dataset["time"].dtype.kind != "M":
        matches = [items] * dataset.sizes.get("time", 1)
    else:
        matches = _items_by_step(dataset, items)
    units: dict[str, list[Units]] = {name: [] for name in spectral_in(dataset)}
    for matched in matches:
        for name, steps in units.items():
            found = {item["id"]: _units(item, name, has_offset) for item in matched}
            if len({each[:2] for each in found.values()}) > 1:
                raise InputError(
                    f"One step of the cube may hold pixels of the items {list(found)}, whose offsets differ. Load them "
                    "apart, with groupby='id' and without reprocessed twins, or use cubesr.open_sentinel2(items)."
                )
            steps.append(next(iter(found.values())))
    return units


def _as_dicts(given: Any) -> list[Item]:
    if isinstance(given, Mapping):
        given = given.get("features", [given])
    listed = list(given) if isinstance(given, Iterable) else [given]
    items = [i.to_dict(include_self_link=False, transform_hrefs=False) if hasattr(i, "to_dict") else i for i in listed]
    if not items or not all(isinstance(item, Mapping) and {"id", "properties"} <= set(item) for item in items):
        raise InputError("items= must hold the STAC items that the cube was loaded from: `search.item_collection()`.")
    return items


def _items_by_step(dataset: xr.Dataset, items: list[Item]) -> list[list[Item]]:
    """By id where the cube has them. Otherwise the items of that day, but for those that have a step of their own."""
    times = np.atleast_1d(dataset["time"].values).astype("M8[ns]")
    ids = np.broadcast_to(dataset["id"].values if "id" in dataset.coords else "", len(times))
    by_id = {item["id"]: item for item in items}
    taken = np.array([parse_date(i["properties"].get("datetime") or i["properties"]["start_datetime"]) for i in items])
    has_step, matches = np.isin(taken, times), []
    for time, item_id in zip(times, ids, strict=True):
        that_day = (np.abs(taken - time) < _ONE_DAY_S_PASSES) | (taken.astype("M8[D]") == time.astype("M8[D]"))
        near = [items[index] for index in np.flatnonzero((taken == time) | (that_day & ~has_step))]
        if not (matched := [by_id[item_id]] if item_id in by_id else near):
            raise InputError(f"None of the {len(items)} items is of {time.astype('M8[s]')}. Pass all of the cube's.")
        matches.append(matched)
    return matches


def _units(item: Item, name: str, has_offset: HasOffset) -> Units:
    item_id, properties, assets = item["id"], item["properties"], item.get("assets", {})
    asset = assets.get(name) or assets.get(find_bands(assets).get(band_named(name) or "red"), {})
    scale, offset = radiometry_of(properties, asset, item_id=item_id, collection=item.get("collection"))
    if (told := has_offset.get(item_id) if isinstance(has_offset, Mapping) else has_offset) is not None:
        offset = BOA_OFFSET if told else 0.0
    if offset is None:
        told_by = f"{{{item_id!r}: True or False, ...}}" if item_id else "True or False"
        raise InputError(
            f"The metadata of {item_id or 'the cube'} does not tell whether its values carry the +1000 offset. Pass "
            f"has_offset={told_by} to `cube.sr.to_reflectance`, or load the items with cubesr.open_sentinel2, which "
            "judges from whole scenes."
        )
    if DECLARED in asset:
        return Units(scale, offset, declared_in(asset).get("offset", 0))
    if properties.get(_FLAG) is None:
        return Units(scale, offset)
    # stackstac drops what differs between items, and Earth Search declares the offset by baseline.
    return Units(scale, offset, BOA_OFFSET if (baseline_of(properties, item_id) or 4) >= 4 else 0)
