"""Arrays as Level-2A COGs in a static STAC catalog."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pystac
import rasterio
from affine import Affine
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox

_KEYS = ("B04", "B03", "B02", "B08")


@dataclass
class Pass:
    id: str
    time: datetime
    reflectance: NDArray[np.floating]  # red, green, blue and nir at 10 m; NaN for no data
    scl: NDArray[np.integer] | None  # at 20 m
    baseline: str = "05.09"  # from 04.00 on, stored values carry +1000
    crs: str = "EPSG:32631"
    corner: tuple[float, float] = (499_980, 6_100_020)  # x and y of the top left, by default in the North Sea


def write_cog(path: Path, values: NDArray[Any], grid: GeoBox) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    profile = {"crs": str(grid.crs), "transform": grid.transform, "nodata": 0, "compress": "deflate"}
    with rasterio.open(path, "w", "COG", grid.width, grid.height, 1, dtype=values.dtype, **profile) as file:
        file.write(values, 1)


def write_item(folder: Path, scene: Pass) -> pystac.Item:
    """Write a pass's files in the manner of Planetary Computer, which declares no scale or offset."""
    offset = 1000 if scene.baseline >= "04.00" else 0
    stored = np.nan_to_num(np.clip(np.round(scene.reflectance * 10_000) + offset, 1, 65_535)).astype(np.uint16)
    layers: dict[str, tuple[NDArray[Any], int]] = {key: (band, 10) for key, band in zip(_KEYS, stored, strict=True)}
    if scene.scl is not None:
        layers["SCL"] = scene.scl.astype(np.uint8), 20
    grids, assets = {}, {}
    for key, (values, pixel) in layers.items():
        grid = grids[key] = GeoBox(
            values.shape, Affine(pixel, 0, scene.corner[0], 0, -pixel, scene.corner[1]), scene.crs
        )
        path = (folder / scene.id / f"{key}.tif").resolve()
        write_cog(path, values, grid)
        fields = {"proj:shape": list(values.shape), "proj:transform": list(grid.transform)[:6]}
        assets[key] = pystac.Asset(str(path), media_type=pystac.MediaType.COG, roles=["data"], extra_fields=fields)
    footprint = grids["B04"].footprint("EPSG:4326", npoints=4)
    return pystac.Item(
        scene.id,
        footprint.json,
        list(footprint.boundingbox),
        scene.time,
        {"s2:processing_baseline": scene.baseline, "proj:code": scene.crs},
        stac_extensions=["https://stac-extensions.github.io/projection/v2.0.0/schema.json"],
        assets=assets,
    )


def write_catalog(folder: Path, passes: Iterable[Pass], *, description: str) -> Path:
    """Written file by file, since pystac would cut the folder's path at a ``#`` or ``?``."""

    def save(stac: pystac.STACObject, path: Path, links: list[tuple[str, str]]) -> None:
        listed = [{"rel": rel, "href": href, "type": "application/json"} for rel, href in links]
        document = stac.to_dict(include_self_link=False, transform_hrefs=False) | {"links": listed}
        path.write_text(json.dumps(document, indent=2))

    links = [("root", "./catalog.json")]
    for scene in passes:
        item = write_item(folder, scene)
        item.common_metadata.description = description
        for key, asset in item.assets.items():
            asset.href = f"./{key}.tif"
        save(item, folder / item.id / f"{item.id}.json", [("root", "../catalog.json"), ("parent", "../catalog.json")])
        links.append(("item", f"./{item.id}/{item.id}.json"))
    save(pystac.Catalog("synthetic-sentinel-2", description), folder / "catalog.json", links)
    return folder / "catalog.json"
