"""Scenes from STAC items: Sentinel-2 Level-2A of any provider, and high-resolution images such as NAIP's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pystac
from affine import Affine
from odc.geo.geobox import GeoBox

from cubesr.core.bands import SCL, find_bands
from cubesr.core.radiometry import get_raster_fields, infer_radiometry, parse_baseline
from cubesr.errors import SourceError
from cubesr.io.readers.access import Settings
from cubesr.io.readers.assets import read_header
from cubesr.io.readers.files import BandOrder
from cubesr.io.readers.layers import is_superseded_band
from cubesr.io.readers.masks import CLASSIFIERS, find_mask_kind
from cubesr.io.readers.rasters import list_image_assets, name_image_bands
from cubesr.io.readers.scene import Asset, Scene
from cubesr.io.readers.search import matches_pattern
from cubesr.sensors import RGBN

# Some of Earth Search's COG items point a band here by mistake. The bucket is requester-pays, and its files keep
# the offset whatever the item says.
_ESA_ORIGINALS = "s3://sentinel-s2-l2a/"


def parse_sentinel2_item(item: pystac.Item, outline: Scene, roles: Sequence[str]) -> Scene:
    """With the bands of ``roles`` and the SCL. Level-1C and other sensors give a scene without bands."""
    properties, assets = item.properties, {}
    keys = find_bands((key for key in item.assets if not is_superseded_band(key, item.assets)), (*roles, SCL))
    masks = {kind: key for key in sorted(item.assets, reverse=True) if (kind := find_mask_kind(key, item.id))}
    if kind := next((kind for kind in CLASSIFIERS if kind in masks and SCL not in keys), None):
        keys[SCL] = masks[kind]
    if "L1C" in f"{item.id} {item.collection_id} {properties.get('s2:product_uri')}".upper():
        keys = {}
    found = {role: item.assets[keys[role]] for role in (*roles, SCL) if role in keys}
    for role, asset in found.items():
        if asset.href.startswith(_ESA_ORIGINALS) and "earthsearch:boa_offset_applied" in properties:
            continue
        scale, offset = infer_radiometry(properties, asset.extra_fields, item_id=item.id, collection=item.collection_id)
        # An item's own grid is that of its 10 m bands, if of any.
        fields = {key: value for key, value in properties.items() if role in RGBN or key != "proj:transform"}
        geobox, nodata = parse_geobox(fields | asset.extra_fields), get_raster_fields(asset.extra_fields).get("nodata")
        assets[role] = Asset(get_href(asset), geobox, scale=scale, offset=offset, nodata=_parse_nodata(nodata))
    if kind and SCL in assets:
        assets[SCL] = replace(assets[SCL], to_classes=CLASSIFIERS[kind])
    first = next(iter(found.values()), pystac.Asset(""))
    tile = properties.get("grid:code") or properties.get("s2:mgrs_tile")
    return replace(
        outline,
        assets=assets,
        declared_crs=parse_item_crs(properties | first.extra_fields),
        declared_pixel_m=(properties | first.extra_fields).get("gsd"),
        tile=tile and tile.removeprefix("MGRS-"),
        baseline=parse_baseline(properties, item.id),
        generated=str(properties.get("s2:generation_time") or properties.get("processing:datetime") or ""),
        engine="zarr" if "zarr" in (first.media_type or "") else "odc",
        is_item=True,
    )


def parse_image_item(
    item: pystac.Item, outline: Scene, key: str | None, order: BandOrder | None, settings: Settings
) -> Scene:
    """The asset with the most of our bands, or one asset a band. A file is opened only if the item is silent."""
    rasters = _choose_rasters(item, key)
    offers = {name: _list_bands(name, asset, item, order) for name, asset in rasters.items()}
    separate = {role: band for offer in offers.values() if len(offer) == 1 for role, band in offer.items()}
    assets = max(*offers.values(), separate, key=len)
    if (order or not assets) and len(rasters) > 1:
        raise SourceError(f"Which asset of item {item.id} is the image? Pass asset= one of {list(rasters)}.")
    if not assets:
        (raster,) = rasters.values()
        assets = list_image_assets(read_header(get_href(raster), settings, f"item {item.id}"), None)
    elif not (first := next(iter(assets.values()))).geobox:
        geobox = read_header(first.reveal_href(), settings, f"item {item.id}").geobox
        assets = {role: replace(asset, geobox=geobox) for role, asset in assets.items()}
    return replace(outline, assets=assets)


def _choose_rasters(item: pystac.Item, key: str | None) -> dict[str, pystac.Asset]:
    rasters = {
        name: asset
        for name, asset in item.assets.items()
        if (
            matches_pattern(name, key)
            if key
            else any(kind in (asset.media_type or asset.href) for kind in ("tif", "jp2"))
        )
    }
    if not rasters:
        raise SourceError(f"Item {item.id} has no raster {key or 'asset'}. Pass asset= one of {list(item.assets)}.")
    # swisstopo keys its assets by file name, and offers one image at several resolutions.
    pixel_m = {
        name: asset.extra_fields.get("gsd") or asset.extra_fields.get("eo:gsd") for name, asset in rasters.items()
    }
    if all(pixel_m.values()) and all(name.startswith(item.id) for name in rasters):
        return {name: asset for name, asset in rasters.items() if pixel_m[name] == min(pixel_m.values())}  # type: ignore[type-var]
    return rasters


def _list_bands(key: str, asset: pystac.Asset, item: pystac.Item, order: BandOrder | None) -> dict[str, Asset]:
    """From where STAC 1.0 or 1.1 keeps band names, scales and offsets."""
    fields, assets = asset.extra_fields, dict[str, Asset]()
    spectral = fields.get("eo:bands") or fields.get("bands") or [{"name": key} if key in RGBN else {}]
    names = [band.get("common_name") or band.get("eo:common_name") or band.get("name") or "" for band in spectral]
    numeric = fields.get("raster:bands") or fields.get("bands") or []
    for index, role in enumerate(order or name_image_bands(names, f"item {item.id}")):
        if role:
            declared = get_raster_fields(fields | {"bands": [], "raster:bands": numeric[index:]})
            geobox = parse_geobox(item.properties | fields)
            assets[role] = Asset(
                get_href(asset), geobox, index + 1, declared.get("scale", 1), declared.get("offset", 0)
            )
    return assets


def _parse_nodata(value: Any) -> float | None:
    """STAC writes NaN as "nan"."""
    return None if value is None else float(value)


def parse_item_crs(fields: Mapping[str, Any]) -> str | None:
    epsg = fields.get("proj:epsg")
    return fields.get("proj:code") or (f"EPSG:{epsg}" if epsg else fields.get("proj:wkt2"))


def parse_geobox(fields: Mapping[str, Any]) -> GeoBox | None:
    crs, shape, transform = parse_item_crs(fields), fields.get("proj:shape"), fields.get("proj:transform")
    return GeoBox(tuple(shape), Affine(*transform[:6]), crs) if crs and shape and transform else None


def get_href(asset: pystac.Asset) -> str:
    public = asset.extra_fields.get("alternate", {}).get("public", {}).get("href")
    if public and asset.href.startswith("s3://"):  # as Maxar's open data lists one that needs no account
        return str(public)
    if os.path.isabs(asset.href):  # noqa: PTH117  # a local copy, which pystac would look for on the item's server
        return asset.href
    return asset.get_absolute_href() or str(Path(asset.href).resolve())
