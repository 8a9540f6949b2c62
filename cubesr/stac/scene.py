"""What cubesr needs of one Sentinel-2 item, whichever provider wrote it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import pystac
import shapely
from affine import Affine
from odc.geo.geobox import GeoBox

from cubesr.cube.conventions import BANDS, SCL
from cubesr.errors import SourceError
from cubesr.stac.search import footprint_of, time_of

_ASSET_KEYS = {
    "red": ("red", "B04", "B04_10m"),
    "green": ("green", "B03", "B03_10m"),
    "blue": ("blue", "B02", "B02_10m"),
    "nir": ("nir", "B08", "B08_10m"),
    SCL: ("scl", "SCL", "SCL_20m"),
}
# From processing baseline 04.00 on, ESA adds 1000 to every stored value.
BOA_OFFSET = -0.1
_FIRST_BASELINE_WITH_OFFSET = 4.0


@dataclass(frozen=True)
class Asset:
    href: str = field(repr=False)
    scale: float
    offset: float | None  # None where only the pixels can tell
    geobox: GeoBox | None  # if the item declares it


@dataclass(frozen=True)
class Scene:
    id: str
    time: datetime
    assets: Mapping[str, Asset]
    crs: str | None
    footprint: shapely.Geometry
    tile: str | None
    baseline: float | None
    generated: str

    @property
    def geobox(self) -> GeoBox | None:
        return self.assets["red"].geobox


def is_level_2a(item: pystac.Item) -> bool:
    """Whether an item of a mixed catalog is meant at all."""
    level_1c = "L1C" in f"{item.id} {item.collection_id} {item.properties.get('s2:product_uri')}".upper()
    return not level_1c and any(key in item.assets for band in BANDS for key in _ASSET_KEYS[band])


def parse_scene(item: pystac.Item, has_offset: bool | None = None) -> Scene:
    """``has_offset`` overrides the metadata on whether stored values carry the +1000."""
    found = {name: item.assets[key] for name, keys in _ASSET_KEYS.items() for key in keys[::-1] if key in item.assets}
    if missing := [band for band in BANDS if band not in found]:
        raise SourceError(
            f"Item {item.id} lacks the band(s) {missing}: it has no asset named "
            f"{' or '.join(_ASSET_KEYS[missing[0]])}. Leave it out, or rename its assets."
        )
    if "zarr" in (found["red"].media_type or ""):
        raise SourceError(f"Item {item.id} holds Zarr arrays. Use a provider of COG or JPEG 2000 files.")
    properties, baseline = item.properties, _baseline(item)
    assets = {}
    for name, asset in found.items():
        declared = _declared(asset)
        scale = declared.get("scale", 1.0 if "float" in declared.get("data_type", "") else 1e-4)
        offset = _offset(item, baseline, declared) if has_offset is None else BOA_OFFSET * has_offset
        assets[name] = Asset(address_of(asset), scale, offset, declared_geobox(properties | asset.extra_fields))

    tile = properties.get("grid:code") or properties.get("s2:mgrs_tile")
    return Scene(
        id=item.id,
        time=time_of(item),
        assets=assets,
        crs=_crs(properties | found["red"].extra_fields),
        footprint=footprint_of(item),
        tile=tile and tile.removeprefix("MGRS-"),
        baseline=baseline,
        generated=str(properties.get("s2:generation_time") or properties.get("processing:datetime") or ""),
    )


def _crs(fields: dict[str, Any]) -> str | None:
    epsg = fields.get("proj:epsg")
    return fields.get("proj:code") or (f"EPSG:{epsg}" if epsg else fields.get("proj:wkt2"))


def declared_geobox(fields: dict[str, Any]) -> GeoBox | None:
    crs, shape, transform = _crs(fields), fields.get("proj:shape"), fields.get("proj:transform")
    return GeoBox(tuple(shape), Affine(*transform[:6]), crs) if crs and shape and transform else None


def address_of(asset: pystac.Asset) -> str:
    """An absolute path is a local copy. pystac would look for it on the server that the item came from."""
    return (
        asset.href if Path(asset.href).is_absolute() else asset.get_absolute_href() or str(Path(asset.href).resolve())
    )


def _baseline(item: pystac.Item) -> float | None:
    for key in ("s2:processing_baseline", "sentinel:processing_baseline", "processing:version"):
        if match := re.fullmatch(r"N?(\d\d?\.\d\d?)", str(item.properties.get(key))):
            return float(match[1])
    match = re.search(r"_N(\d{4})_", f"{item.id} {item.properties.get('s2:product_uri')}")
    return int(match[1]) / 100 if match else None


def _declared(asset: pystac.Asset) -> dict[str, Any]:
    """An asset's raster fields, from where STAC 1.0 or 1.1 keeps them."""
    fields = asset.extra_fields
    layers = [fields, *fields.get("bands", [])[:1], *fields.get("raster:bands", [])[:1]]
    return {key.removeprefix("raster:"): value for layer in layers for key, value in layer.items()}


def _offset(item: pystac.Item, baseline: float | None, declared: dict[str, Any]) -> float | None:
    """The table in docs/loading.md."""
    removed = item.properties.get("earthsearch:boa_offset_applied", item.properties.get("sentinel:boa_offset_applied"))
    if removed or item.collection_id == "s2_l2a" or (baseline is not None and baseline < _FIRST_BASELINE_WITH_OFFSET):
        return 0.0
    if removed is False:  # Earth Search says so of scenes with the offset and of scenes without
        return None
    if "offset" in declared:
        return float(declared["offset"])
    if "float" in declared.get("data_type", ""):
        return 0.0
    return None if baseline is None else BOA_OFFSET
