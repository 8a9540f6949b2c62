"""STAC items and collections that describe COGs. Every link is relative, so that a folder can be moved or served."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pystac
import shapely

from cubesr.core.area import LON_LAT, reproject_outline, split_antimeridian
from cubesr.core.grid import Grid
from cubesr.io.writers.geotiff import Raster
from cubesr.io.writers.layout import describe_crs

COLLECTION_FILE, ITEM_SUFFIX = "collection.json", ".stac.json"
DATE_TAGS = ("dates", "filled_share")
_FILES_KEY = "cubesr:files"
_EXTENSIONS = [
    f"https://stac-extensions.github.io/{name}/schema.json"
    for name in ("projection/v2.0.0", "eo/v1.1.0", "raster/v1.1.0")
]
_PROVENANCE = ("model", "model_sha256", "source", *DATE_TAGS)


def write_item(path: Path, files: Mapping[str, Raster], tags: Mapping[str, Any], collection: str) -> None:
    """``files`` are the image and then any quality layers, by file name. ``collection`` is empty for a lone image."""
    grid = Grid.of(next(iter(files.values())).image)
    outline = reproject_outline(grid.geobox.extent, LON_LAT).geom
    west, south, east, north = outline.bounds
    properties = {
        "proj:code": None,
        **describe_crs(grid),
        "proj:shape": list(grid.shape),
        "proj:transform": [float(value) for value in grid.transform[:6]],
        **{f"cubesr:{key}": str(tags[key]) for key in _PROVENANCE if key in tags},
    }
    item = pystac.Item(
        path.name.removesuffix(ITEM_SUFFIX),
        shapely.geometry.mapping(shapely.orient_polygons(split_antimeridian(outline))),
        [west, south, east - 360 * (east > 180), north],
        pd.Timestamp(tags["time"], tz="UTC").floor("us").to_pydatetime(),
        properties,
        stac_extensions=list(_EXTENSIONS),
        collection=collection or None,
        assets={key: _make_asset(key, *file) for key, file in zip(("image", "quality"), files.items(), strict=False)},
    )
    links = [_link(relation, COLLECTION_FILE) for relation in ("root", "parent", "collection") if collection]
    path.write_text(json.dumps(item.to_dict(include_self_link=False) | {"links": links}, indent=1))


def _make_asset(key: str, file_name: str, raster: Raster) -> pystac.Asset:
    encoding = raster.encoding
    numeric: dict[str, Any] = {"data_type": encoding.dtype}
    if encoding.nodata is not None:
        numeric["nodata"] = "nan" if np.isnan(encoding.nodata) else encoding.nodata
    spectral = [{"name": str(name)} for name in raster.image]
    for band in spectral:
        if role := raster.roles.get(band["name"]):
            band["common_name"] = "rededge" if role.startswith("rededge") else role
    role = "metadata" if key == "quality" else "data" if encoding.stretch is None else "visual"
    scaled = [numeric | {"scale": scale, "offset": offset} for scale, offset in raster.scalings]
    fields = {"eo:bands": spectral, "raster:bands": scaled}
    return pystac.Asset(f"./{file_name}", media_type=pystac.MediaType.COG, roles=[role], extra_fields=fields)


def _link(relation: str, file_name: str) -> dict[str, str]:
    kind = pystac.MediaType.GEOJSON if relation == "item" else pystac.MediaType.JSON
    return {"rel": relation, "href": f"./{file_name}", "type": kind}


def write_collection(folder: Path, name: str) -> None:
    """Describe the items in ``folder``, and record which files belong to the series."""
    files = sorted(path.name for path in folder.iterdir())
    items = {file: pystac.Item.from_file(folder / file) for file in files if file.endswith(ITEM_SUFFIX)}
    description = "One Cloud Optimized GeoTIFF a date, written by cubesr."
    collection = pystac.Collection(name, description, pystac.Extent.from_items(items.values()), license="other")
    links = [_link("root", COLLECTION_FILE), *(_link("item", file) for file in items)]
    record = collection.to_dict(include_self_link=False) | {"links": links, _FILES_KEY: files}
    (folder / COLLECTION_FILE).write_text(json.dumps(record, indent=1))


def list_series_files(collection: Path) -> list[str] | None:
    """The names of the files of an earlier series. None if ``collection`` is not the record of one."""
    try:
        listed = set(json.loads(collection.read_bytes())[_FILES_KEY])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return [path.name for path in collection.parent.iterdir() if path.name in listed]
