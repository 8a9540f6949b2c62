"""Synthetic images as files: Level-2A COGs in a static STAC catalog, and aerial GeoTIFFs."""

import json
from collections.abc import Iterable, Sequence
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

from cubesr.sensors import BANDS_20M, LANDSAT, RGBN, SENTINEL2


@dataclass
class Pass:
    """One Sentinel-2 acquisition."""

    id: str
    time: datetime
    reflectance: NDArray[np.floating]  # red, green, blue and nir at 10 m; NaN for no data
    scl: NDArray[np.integer] | None  # at 20 m
    baseline: str = "05.09"  # from 04.00 on, stored values carry +1000
    crs: str = "EPSG:32631"
    corner: tuple[float, float] = (499_980, 6_100_020)  # x and y of the top left, by default in the North Sea
    reflectance_20m: NDArray[np.floating] | None = None  # the six bands of ``BANDS_20M``, at 20 m

    @property
    def bands(self) -> dict[str, NDArray[np.floating]]:
        """By role, each on its own grid."""
        coarse = () if self.reflectance_20m is None else zip(BANDS_20M, self.reflectance_20m, strict=True)
        return dict([*zip(RGBN, self.reflectance, strict=True), *coarse])


def make_geobox(shape: tuple[int, ...], pixel_m: float, corner: tuple[float, float], crs: str) -> GeoBox:
    return GeoBox((shape[-2], shape[-1]), Affine(pixel_m, 0, corner[0], 0, -pixel_m, corner[1]), crs)


def write_geotiff(path: Path, values: NDArray[Any], names: Sequence[str], *, comment: str) -> Path:
    """Write (band, y, x) in 8 bits at 2.5 m, at a pass's default corner."""
    path.parent.mkdir(parents=True, exist_ok=True)
    transform = make_geobox(values.shape, 2.5, Pass.corner, Pass.crs).transform
    profile = {"crs": Pass.crs, "transform": transform, "dtype": "uint8", "photometric": "minisblack"}
    with rasterio.open(path, "w", "GTiff", *values.shape[::-1], **profile) as file:
        file.descriptions = tuple(names)
        file.update_tags(comment=comment)
        file.write(values.astype(np.uint8))
    return path


def write_cog(path: Path, values: NDArray[Any], grid: GeoBox) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    profile = {"crs": str(grid.crs), "transform": grid.transform, "nodata": 0, "compress": "deflate"}
    with rasterio.open(path, "w", "COG", grid.width, grid.height, 1, dtype=values.dtype, **profile) as file:
        file.write(values, 1)


def write_item(folder: Path, scene: Pass) -> pystac.Item:
    """Write a pass's files in the manner of Planetary Computer, which declares no scale or offset."""
    offset = 1000 if scene.baseline >= "04.00" else 0
    layers: dict[str, tuple[NDArray[Any], float]] = {}
    for role, values in scene.bands.items():
        stored, band = np.clip(np.round(values * 10_000) + offset, 1, 65_535), SENTINEL2.get_band(role)
        layers[band.name] = np.nan_to_num(stored).astype(np.uint16), band.pixel_m
    if scene.scl is not None:
        layers["SCL"] = scene.scl.astype(np.uint8), 20
    assets = {}
    for key, (values, pixel_m) in layers.items():
        grid = make_geobox(values.shape, pixel_m, scene.corner, scene.crs)
        path = (folder / scene.id / f"{key}.tif").resolve()
        write_cog(path, values, grid)
        fields = {"proj:shape": list(values.shape), "proj:transform": list(grid.transform)[:6]}
        assets[key] = pystac.Asset(str(path), media_type=pystac.MediaType.COG, roles=["data"], extra_fields=fields)
    grid = make_geobox(scene.reflectance.shape, SENTINEL2.pixel_m, scene.corner, scene.crs)
    footprint = grid.footprint("EPSG:4326", npoints=4)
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
    """Write a catalog, file by file, since pystac would cut the folder's path at a ``#`` or ``?``."""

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


def write_landsat_product(
    folder: Path, name: str, reflectance: NDArray[np.floating], qa_pixel: NDArray[np.integer], grid: GeoBox
) -> Path:
    """Write red, green, blue and nir as USGS does for the product ``name``, with NaN as fill."""
    sensor, is_fill = LANDSAT[int(name[3])], np.isnan(reflectance).any(0)
    stored = np.where(is_fill, 0, np.round((reflectance - sensor.offset) / sensor.scale).clip(1, 65_535))
    layers = {sensor.get_band(role).name: values for role, values in zip(RGBN, stored, strict=True)}
    for key, values in (layers | {"QA_PIXEL": np.where(is_fill, 1, qa_pixel)}).items():
        write_cog(folder / name / f"{name}_{key}.TIF", values.astype(np.uint16), grid)
    return folder / name
