"""Choosing the grid of a cube, and placing one grid on another."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np
import shapely
from affine import Affine
from odc.geo import CRS, CRSError, Geometry
from odc.geo.geobox import GeoBox

from cubesr.core.area import LON_LAT, check_area_size, crosses_antimeridian, reproject_outline, wrap_longitudes
from cubesr.core.grid import Grid, Window, shape_of
from cubesr.errors import InputError, SourceError
from cubesr.io.readers.scene import Scene
from cubesr.sensors import Sensor

_DEFAULT_SCALE = 4  # of an archive's grid to its cube's
_SOUTHERN_ZONES, _FALSE_NORTHING_M = range(32701, 32761), 10_000_000


def choose_native_grid(scenes: Sequence[Scene], bbox: Geometry | None, crs: str | int | None) -> GeoBox:
    """The pixels that cover the area, on the grid of the scenes that see most of it."""
    sensor = scenes[0].sensor
    pixel_m = sensor.pixel_m
    footprints = [scene.footprint for scene in scenes]
    if not bbox and crosses_antimeridian(footprints):
        footprints = [wrap_longitudes(footprint, 180) for footprint in footprints]
    area = reproject_outline(bbox, LON_LAT).geom if bbox else shapely.union_all(footprints)
    by_crs: dict[CRS, list[Scene]] = defaultdict(list)
    for scene in scenes:
        if scene.crs:
            by_crs[CRS(scene.crs)].append(scene)
    if crs is None and not by_crs:
        raise SourceError(f"No item, such as {scenes[0].id}, gives its CRS in proj:code or proj:epsg. Pass crs=.")

    def rank_crs(candidate: CRS) -> tuple[float, bool, str]:
        seen = shapely.union_all([scene.footprint for scene in by_crs[candidate]]).intersection(area)
        home = candidate.valid_region is not None and candidate.valid_region.geom.contains(area.centroid)
        return round(seen.area / area.area, 2), home, str(candidate)

    chosen = max(by_crs, key=rank_crs) if crs is None else _parse_crs(crs)
    if crs is None and not _is_metric(chosen):
        longitude, latitude = area.centroid.coords[0]
        chosen = CRS.utm((longitude + 180) % 360 - 180, latitude if sensor.uses_southern_zones else abs(latitude))
    if chosen.units[0] != "metre":
        raise InputError(f"The CRS {chosen} is not in metres, so it has no {pixel_m:g} m grid. Pass crs= a UTM zone.")
    if bbox is None and all(scene.geobox for scene in scenes):
        outlines = [grid.extent for grid in _list_grids(scenes)]
    else:
        outlines = [bbox or Geometry(area, LON_LAT)]
    transforms = (grid.transform for grid in _list_grids(by_crs[chosen]))
    origin = next(
        (each for each in transforms if math.isclose(each.a, pixel_m, rel_tol=1e-4)), _find_pixel_corner(sensor, chosen)
    )
    grid = _cover_outlines(outlines, origin, pixel_m, chosen)
    if bbox is None:
        check_area_size(max(grid.shape) * pixel_m / 1000)
    return grid


def _find_pixel_corner(sensor: Sensor, crs: CRS) -> Affine:
    """Where the sensor's own products have one."""
    is_foreign = crs.epsg in _SOUTHERN_ZONES and not sensor.uses_southern_zones
    return Affine.translation(sensor.corner_m, sensor.corner_m + _FALSE_NORTHING_M * is_foreign)


def choose_finest_grid(scenes: Sequence[Scene], bbox: Geometry | None, pixel_m: float | None) -> GeoBox:
    """On the finest image's pixels, or in its UTM zone if they are not upright squares in metres."""

    def make_metric(grid: GeoBox) -> GeoBox:
        upright = grid.axis_aligned and _is_metric(grid.crs)  # type: ignore[arg-type]
        return grid if upright else grid.to_crs(CRS.utm(grid.footprint(LON_LAT)))

    grids = _list_grids(scenes)
    finest = min(map(make_metric, grids), key=lambda grid: abs(grid.transform.a))
    pixel_m = pixel_m or round(abs(finest.transform.a), 9)
    outlines = [bbox] if bbox else [grid.extent for grid in grids]
    grid = _cover_outlines(outlines, finest.transform, pixel_m, finest.crs)  # type: ignore[arg-type]
    check_area_size(max(grid.shape) * pixel_m / 1000)
    return grid


def nest_grid(coarse: Grid, pixel_m: float | None) -> GeoBox:
    """The grid of ``pixel_m`` that splits the pixels of a cube's."""
    if not coarse.crs.is_projected:
        raise InputError(f"like= is in {coarse.crs}, whose pixels have no size in metres. Give a cube in a UTM zone.")
    coarse_m = abs(coarse.transform.a)
    scale = _DEFAULT_SCALE if pixel_m is None else coarse_m / pixel_m
    if abs(scale - round(scale)) > 1e-3 * scale:
        nearest = coarse_m / max(round(scale), 1)
        raise InputError(f"Pixels of {pixel_m} m do not nest in the cube's of {coarse_m:g} m. Use {nearest:g}.")
    return coarse.finer(round(scale)).geobox


def enclose_grid(other: GeoBox, grid: GeoBox, margin: int = 2) -> Window:
    """The pixels of ``grid`` around the ground of ``other``. They may lie beyond the grid's edge."""
    if share_crs(other, grid) and not (grid.crs and grid.crs.geographic):  # ten times as fast, and asked for each read
        relative = ~grid.transform * other.transform
        xs, ys = zip(*(relative * corner for corner in product((0, other.width), (0, other.height))), strict=True)
        return _round_outwards(min(ys), max(ys), margin), _round_outwards(min(xs), max(xs), margin)
    outline = other.extent.segmented(other.extent.boundary.length / 64)
    if grid.crs and grid.crs.geographic:  # its longitudes may run on past 180
        outline = Geometry(wrap_longitudes(outline.to_crs(grid.crs).geom, grid.transform.c), grid.crs)
    left, top, right, bottom = grid.project(outline).boundingbox
    return _round_outwards(top, bottom, margin), _round_outwards(left, right, margin)


def share_crs(one: GeoBox, other: GeoBox) -> bool:
    """PROJ would parse both anew in each thread, and compare them anew each time."""
    return _are_equal(one.crs and str(one.crs), other.crs and str(other.crs))


@lru_cache(256)
def _are_equal(one: str | None, other: str | None) -> bool:
    return (one and CRS(one)) == (other and CRS(other))


def find_aligned_window(other: GeoBox, grid: GeoBox) -> Window | None:
    """``other`` as pixels of ``grid``, if it lies on them to within a hundredth of one."""
    relative = np.array((~grid.transform * other.transform)[:6])
    column, row = round(relative[2]), round(relative[5])
    error_px = np.abs(relative - [1, 0, column, 0, 1, row]) * np.tile([other.width, other.height, 1], 2)
    if error_px.max() < 0.01 and share_crs(grid, other):
        return np.s_[row : row + other.height, column : column + other.width]
    return None


def join_tiles(scenes: Sequence[Scene], get_product: Callable[[Scene], Hashable]) -> list[Scene]:
    """With the tiles that one image was cut into as one scene, so that a warp leaves no seam between them."""
    kinds: dict[Hashable, list[list[Scene]]] = defaultdict(list)
    for scene in scenes:
        units = [(role, a.scale, a.offset, str(a.nodata), a.to_classes) for role, a in scene.assets.items()]
        images = kinds[scene.time, get_product(scene), *units]
        if (tiles := next((tiles for tiles in images if _share_pixels(scene, tiles[0])), None)) is None:
            images.append(tiles := [])
        tiles.append(scene)
    return [scene for images in kinds.values() for tiles in images for scene in _join_image(tiles)]


def _share_pixels(scene: Scene, other: Scene) -> bool:
    pairs = zip(scene.assets.values(), other.assets.values(), strict=True)
    return all(a.geobox and b.geobox and find_aligned_window(a.geobox, b.geobox) for a, b in pairs)


def _join_image(tiles: list[Scene]) -> list[Scene]:
    """Images that mostly overlap, or lie far apart, are no tiles and stay as they are."""
    if len(tiles) == 1:
        return tiles
    assets = {}
    for role, first in tiles[0].assets.items():
        parts, lattice = tuple(tile.assets[role] for tile in tiles), first.geobox
        assert lattice is not None
        windows = [find_aligned_window(part.geobox, lattice) for part in parts]  # type: ignore[arg-type]
        boxes = [shapely.box(xs.start, ys.start, xs.stop, ys.stop) for ys, xs in filter(None, windows)]
        union = shapely.union_all(boxes)
        if shapely.area(boxes).sum() > 1.5 * union.area or union.area < 0.25 * union.envelope.area:
            return tiles
        left, top, right, bottom = map(int, union.bounds)
        whole = GeoBox((bottom - top, right - left), lattice.transform * Affine.translation(left, top), lattice.crs)
        assets[role] = replace(first, geobox=whole, tiles=parts)
    return [replace(tiles[0], assets=assets)]


def _list_grids(scenes: Iterable[Scene]) -> list[GeoBox]:
    return list(dict.fromkeys(scene.geobox for scene in scenes if scene.geobox))


def _cover_outlines(outlines: Iterable[Geometry], origin: Affine, pixel_m: float, crs: CRS) -> GeoBox:
    """The fewest north-up pixels that hold all the outlines, with a pixel corner where ``origin`` has one."""
    lattice = Affine(pixel_m, 0, origin.c, 0, -pixel_m, origin.f)
    west, south, east, north = shapely.total_bounds([reproject_outline(outline, crs).geom for outline in outlines])
    (left, top), (right, bottom) = ~lattice * (west, north), ~lattice * (east, south)
    rows, columns = _round_outwards(top, bottom, 0), _round_outwards(left, right, 0)
    height, width = shape_of((rows, columns))
    return GeoBox((max(height, 1), max(width, 1)), lattice * Affine.translation(columns.start, rows.start), crs)


def _round_outwards(start: float, stop: float, margin: int) -> slice:
    slack = 1e-4  # of a pixel
    return slice(math.floor(start + slack) - margin, math.ceil(stop - slack) + margin)


def _parse_crs(crs: str | int) -> CRS:
    try:
        return CRS(int(crs) if str(crs).isdigit() else crs)
    except CRSError:
        raise InputError(f"crs={crs!r} is not a CRS. Write it as in 'EPSG:32631'.") from None


def _is_metric(crs: CRS) -> bool:
    """Web Mercator's metres are not the ground's."""
    return crs.units[0] == "metre" and crs.epsg != 3857
