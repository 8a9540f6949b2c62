"""The attributes that say how a result was made."""

import json
from functools import cache
from importlib.metadata import version
from typing import Any

import xarray as xr

ITEMS = "stac_items"
COMPLETE = "cubesr_complete"
_find_version = cache(version)


def build_provenance(cube: xr.Dataset, options: dict[str, Any], **facts: str) -> dict[str, Any]:
    """What ``cube`` knows of its origin, and what was done to it."""
    attrs = {
        key: cube.attrs[key] for key in ("source", "source_items", "skipped_items", "comment") if key in cube.attrs
    }
    if ITEMS in cube.coords:
        attrs["source_items"] = json.dumps([item for day in cube[ITEMS].values.flat for item in json.loads(day)])
    if not all(each.get(COMPLETE, True) for each in (cube.attrs, *(layer.attrs for layer in cube.variables.values()))):
        attrs[COMPLETE] = False  # the holes of an unfinished store stay holes
    options = json.loads(cube.attrs.get("cubesr_options", "{}")) | options
    return attrs | facts | {"cubesr_version": _find_version("cubesr"), "cubesr_options": json.dumps(options)}
