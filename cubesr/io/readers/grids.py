"""Arranging scenes: one grid, and one ordered list of scenes a day."""

import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import date, timedelta

import shapely
from affine import Affine
from odc.geo import CRS, BoundingBox, CRSError, Geometry
from odc.geo.geobox import GeoBox

from cubesr.core.area import check_side, reproject_outline
from cubesr.core.grid import Window, shape_of
from cubesr.core.vectors import LON_LAT
from cubesr.errors import InputError, SourceError
from cubesr.io.readers.scene import Scene
from cubesr.sensors import PIXEL_M


def _parse_crs(crs: str | int) -> CRS:
    try:
        return CRS(int(crs) if str(crs).isdigit() else crs)
    except CRSError:
        raise InputError(f"crs={crs!r} is not a CRS. Write it as in 'EPSG:32631'.") from None


def is_metric(crs: CRS) -> bool:
    """Web Mercator's metres are not the ground's."""
    return crs.units[0] == "metre" and crs.epsg != 3857


def native_grid(scenes: Sequence[Scene], bbox: Geometry | None, crs: str | int | None) -> GeoBox:
    """The 10 m pixels that cover the area, on the grid of the scenes that see most of it."""
    area = reproject_outline(bbox, LON_LAT).geom if bbox else shapely.union_all([scene.footprint for scene in scenes])
    by_crs: dict[CRS, list[Scene]] = defaultdict(list)
    for scene in scenes:
        if scene.crs:
            by_crs[CRS(scene.crs)].append(scene)
    if crs is None and not by_crs:
        raise SourceError(f"No item, such as {scenes[0].id}, gives its CRS in proj:code or proj:epsg. Pass crs=.")

    def merit(candidate: CRS) -> tuple[float, bool, str]:
        seen = shapely.union_all([scene.footprint for scene in by_crs[candidate]]).intersection(area)
        home = candidate.valid_region is not None and candidate.valid_region.geom.contains(area.centroid)
        return round(seen.area / area.area, 2), home, str(candidate)

    chosen = max(by_crs, key=merit) if crs is None else _parse_crs(crs)
    if crs is None and not is_metric(chosen):
        chosen = CRS.utm(*area.centroid.coords[0])
    if chosen.units[0] != "metre":
        raise InputError(f"The CRS {chosen} is not in metres, so it has no 10 m grid. Pass crs= a UTM zone.")
    if bbox is None and all(scene.geobox for scene in scenes):
        outlines = [box.extent for box in {scene.geobox for scene in scenes} if box]
    else:
        outlines = [bbox or Geometry(area, LON_LAT)]
    boxes = [reproject_outline(outline, chosen).boundingbox for outline in outlines]
    x0, y0 = next(((s.geobox.transform.c, s.geobox.transform.f) for s in by_crs[chosen] if s.geobox), (0, 0))
    grid = covering(boxes, Affine(PIXEL_M, 0, x0, 0, -PIXEL_M, y0), chosen)
    if bbox is None:
        check_side(max(grid.shape) * PIXEL_M / 1000)
    return grid


def covering(boxes: Sequence[BoundingBox], lattice: Affine, crs: CRS) -> GeoBox:
    """The fewest pixels of a north-up ``lattice`` that hold all the boxes."""
    left, top = ~lattice * (min(box.left for box in boxes), max(box.top for box in boxes))
    right, bottom = ~lattice * (max(box.right for box in boxes), min(box.bottom for box in boxes))
    rows, columns = _whole_pixels(top, bottom, 0), _whole_pixels(left, right, 0)
    height, width = shape_of((rows, columns))
    return GeoBox((max(height, 1), max(width, 1)), lattice * Affine.translation(columns.start, rows.start), crs)


def window_of(tile: GeoBox, grid: GeoBox, margin: int = 2) -> Window:
    """The pixels of ``grid`` around the ground of ``tile``. They may lie beyond the grid's edge."""
    left, top, right, bottom = grid.project(tile.extent.segmented(tile.extent.boundary.length / 64)).boundingbox
    return _whole_pixels(top, bottom, margin), _whole_pixels(left, right, margin)


def _whole_pixels(start: float, stop: float, margin: int) -> slice:
    slack = 1e-4  # of a pixel, for rounding
    return slice(math.floor(start + slack) - margin, math.ceil(stop - slack) + margin)


def by_solar_day(scenes: Sequence[Scene], grid: GeoBox) -> list[list[Scene]]:
    """Each day's scenes, in the order in which they fill the mosaic, without reprocessed duplicates."""
    longitude = grid.extent.centroid.to_crs(LON_LAT).coords[0][0]
    days: dict[date, list[Scene]] = defaultdict(list)

    def merit(scene: Scene) -> tuple[bool, float, bool, str, str]:
        native = scene.crs is not None and grid.crs == scene.crs
        return native, scene.baseline or 0, scene.assets["red"].offset is not None, scene.generated, scene.id

    for scene in sorted(scenes, key=merit, reverse=True):
        day = days[(scene.time + timedelta(hours=longitude / 15)).date()]
        if not any(_supersedes(better, scene) for better in day):
            day.append(scene)
    return [days[day] for day in sorted(days)]


def _supersedes(better: Scene, other: Scene) -> bool:
    """The same pass over the same tile. One that shows other ground is its second half, and stays."""
    return (
        (better.tile, better.geobox) == (other.tile, other.geobox)
        and abs(better.time - other.time) < timedelta(minutes=30)
        and other.footprint.difference(better.footprint).area <= 0.002 * other.footprint.area
    )
