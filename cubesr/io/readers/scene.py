"""What cubesr needs of one Sentinel-2 scene, whichever provider wrote its item or its files."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd
import pystac
import shapely
from affine import Affine
from odc.geo import CRS
from odc.geo.geobox import GeoBox

from cubesr.core.area import reproject_outline
from cubesr.core.bands import SCL, find_bands
from cubesr.core.radiometry import BOA_OFFSET, baseline_of, radiometry_of
from cubesr.core.vectors import LON_LAT
from cubesr.errors import SourceError
from cubesr.io.readers.query import footprint_of, time_of
from cubesr.sensors import BANDS

_NUMBERS = {"red": "B04", "green": "B03", "blue": "B02", "nir": "B08"}
# Exports in degrees or Web Mercator miss 10 m by this much. Others are not the 10 m bands.
_PIXELS_M = (4, 15)


@dataclass(frozen=True)
class Asset:
    href: str = field(repr=False)
    scale: float | None  # None where only the pixels can tell
    offset: float | None  # likewise
    geobox: GeoBox | None  # if it is known without opening the file
    index: int = 0  # from 1, in a file of several bands or dates


@dataclass(frozen=True)
class Scene:
    id: str
    time: datetime
    assets: Mapping[str, Asset]
    crs: str | None
    footprint: shapely.Geometry
    tile: str | None = None
    baseline: float | None = None
    generated: str = ""
    cloud_cover: float | None = None
    engine: str = "odc"

    @property
    def geobox(self) -> GeoBox | None:
        return self.assets["red"].geobox

    def told(self, has_offset: bool | None) -> "Scene":
        """With the user's word on the +1000 in place of the metadata's."""
        if has_offset is None:
            return self
        assets = {name: replace(asset, offset=BOA_OFFSET * bool(has_offset)) for name, asset in self.assets.items()}
        return replace(self, assets=assets)


def is_level_2a(item: pystac.Item) -> bool:
    """Whether an item of a mixed catalog is meant at all."""
    is_1c = "L1C" in f"{item.id} {item.collection_id} {item.properties.get('s2:product_uri')}".upper()
    return not is_1c and bool(find_bands(item.assets).keys() - {SCL})


def level_1c(name: str) -> SourceError:
    return SourceError(
        f"{name} is Level-1C, at the top of the atmosphere, and the models need Level-2A. "
        "Download its Level-2A product, or leave it out."
    )


def _check_complete(name: str, found: Mapping[str, Any]) -> None:
    if missing := [band for band in BANDS if band not in found]:
        raise SourceError(
            f"{name} lacks the band(s) {missing}: it has no asset, file or layer named {missing[0]} or "
            f"{_NUMBERS[missing[0]]}. Add them, rename them, or leave it out."
        )


def parse_scene(item: pystac.Item) -> Scene:
    keys = find_bands(item.assets)
    _check_complete(f"Item {item.id}", keys)
    found = {name: item.assets[keys[name]] for name in (*BANDS, SCL) if name in keys}
    if "zarr" in (found["red"].media_type or ""):
        raise SourceError(f"Item {item.id} holds Zarr arrays. Use a provider of COG or JPEG 2000 files.")
    properties, assets = item.properties, {}
    for name, asset in found.items():
        scale, offset = radiometry_of(properties, asset.extra_fields, item_id=item.id, collection=item.collection_id)
        # An item's own grid is that of its 10 m bands, if of any.
        fields = {key: value for key, value in properties.items() if name != SCL or key != "proj:transform"}
        assets[name] = Asset(address_of(asset), scale, offset, declared_geobox(fields | asset.extra_fields))

    tile = properties.get("grid:code") or properties.get("s2:mgrs_tile")
    return Scene(
        id=item.id,
        time=time_of(item),
        assets=assets,
        crs=_crs(properties | found["red"].extra_fields),
        footprint=footprint_of(item),
        tile=tile and tile.removeprefix("MGRS-"),
        baseline=baseline_of(properties, item.id),
        generated=str(properties.get("s2:generation_time") or properties.get("processing:datetime") or ""),
    )


def scene_of(
    name: str, time: pd.Timestamp, assets: Mapping[str, Asset], footprint: shapely.Geometry | None = None, **rest: Any
) -> Scene:
    """A scene of files, which no item describes. ``time`` is in UTC."""
    _check_complete(name, assets)
    grid = assets["red"].geobox
    assert grid is not None
    extent, pixel_m = _ground(grid)
    if not _PIXELS_M[0] < pixel_m < _PIXELS_M[1]:
        raise SourceError(
            f"{name} has pixels of {pixel_m:.3g} m, and Sentinel-2's four bands have 10 m. "
            "Export it at 10 m, or open other imagery with open_archive."
        )
    moment = time.tz_localize("UTC").floor("us").to_pydatetime()
    return Scene(name, moment, assets, str(grid.crs), extent if footprint is None else footprint, **rest)


@lru_cache(256)
def _ground(grid: GeoBox) -> tuple[shapely.Geometry, float]:
    """A grid's footprint, and the longer side of its pixels in metres."""
    middle = grid[grid.height // 2 : grid.height // 2 + 1, grid.width // 2 : grid.width // 2 + 1].extent
    corners = shapely.points(middle.to_crs(CRS.utm(middle.to_crs(LON_LAT))).exterior.points)
    return reproject_outline(grid.extent, LON_LAT).geom, float(shapely.distance(corners[:-1], corners[1:]).max())


def stored_as(asset: Asset, name: str, dtype: str, factor: float, offset: float, scale: float | None) -> Asset:
    """With the user's ``scale``, else the ``factor`` and ``offset`` that its file declares, if any."""
    if scale is not None:
        return replace(asset, scale=scale, offset=offset or asset.offset)
    if factor < 1 or (factor == 1 and offset):
        return replace(asset, scale=factor, offset=offset)
    if dtype.endswith("int8") or factor != 1:
        raise SourceError(
            f"{name} holds {dtype} values with a scale of {factor:g}, which are no reflectance. Open pictures with "
            "open_archive, or pass scale= (--reflectance-scale) the factor that gives reflectance."
        )
    return asset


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
