"""High-resolution images from STAC items, such as NAIP's and Maxar's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import pystac

from cubesr.core.bands import band_named
from cubesr.errors import SourceError
from cubesr.io.readers.archive_image import Image, Layer, inspect_file
from cubesr.io.readers.local import BandOrder
from cubesr.io.readers.query import time_of
from cubesr.io.readers.scene import address_of, declared_geobox
from cubesr.sensors import BANDS


def parse_item(item: pystac.Item, key: str | None, order: BandOrder | None, configured: Mapping[str, Any]) -> Image:
    """The asset with the most of our bands, or one asset a band. A file is opened only if the item is silent."""
    rasters = {
        name: asset
        for name, asset in item.assets.items()
        if key in (None, name) and (key or any(kind in (asset.media_type or asset.href) for kind in ("tif", "jp2")))
    }
    if not rasters:
        raise SourceError(f"Item {item.id} has no raster {key or 'asset'}. Pass asset= one of {list(item.assets)}.")
    offers = {name: _layers(name, asset, order) for name, asset in rasters.items()}
    best = max(offers, key=lambda name: len(offers[name]))
    separate = {band: layer for offer in offers.values() if len(offer) == 1 for band, layer in offer.items()}
    layers = max(offers[best], separate, key=len)
    if (order or not layers) and len(rasters) > 1:
        raise SourceError(f"Which asset of item {item.id} is the image? Pass asset= one of {list(rasters)}.")

    time = pd.Timestamp(time_of(item)).tz_convert(None)
    grid = declared_geobox(item.properties | rasters[best].extra_fields)
    if not layers:
        return replace(inspect_file(_public(rasters[best]), None, configured), id=item.id, time=time)
    return Image(item.id, time, layers, grid or inspect_file(next(iter(layers.values())).href, [], configured).grid)


def _layers(key: str, asset: pystac.Asset, order: BandOrder | None) -> dict[str, Layer]:
    """From where STAC 1.0 or 1.1 keeps band names, scales and offsets."""
    fields = asset.extra_fields
    spectral = fields.get("eo:bands") or fields.get("bands") or [{"name": key} if key in BANDS else {}]
    texts = (band.get("common_name") or band.get("eo:common_name") or band.get("name") for band in spectral)
    names = order or [band_named(text, sentinel2=False) for text in texts]
    numeric = fields.get("raster:bands") or fields.get("bands") or []
    layers: dict[str, Layer] = {}
    for index, name in enumerate(names):
        given = fields | (numeric[index] if index < len(numeric) else {})
        scale, offset = (
            given.get(k, given.get(f"raster:{k}", default)) for k, default in [("scale", 1), ("offset", 0)]
        )
        if name:
            layers.setdefault(name, Layer(_public(asset), index + 1, scale, offset))
    return layers


def _public(asset: pystac.Asset) -> str:
    """Maxar's open data lists an address that needs no account beside its s3:// one."""
    public = asset.extra_fields.get("alternate", {}).get("public", {}).get("href")
    return public if public and asset.href.startswith("s3://") else address_of(asset)
