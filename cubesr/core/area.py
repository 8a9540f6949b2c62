"""Areas of interest, such as a city's boundary."""

import math
import warnings
from typing import Any

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from odc.geo import Geometry
from rasterio.errors import NotGeoreferencedWarning
from rasterio.features import geometry_mask

from cubesr.core.grid import Grid, Window, full_window, shape_of
from cubesr.core.vectors import LON_LAT, crosses_antimeridian, read_features, wrap_longitudes
from cubesr.errors import InputError

Area = Any  # what ``read_features`` takes
Bbox = tuple[float, float, float, float]
MAX_SIDE_KM = 600
SWAPPED = "Latitude and longitude seem to be swapped. Longitude comes first."
_KM_PER_DEGREE = 111.2
_SURROUNDINGS_PX = 5000

# rasterio silences this warning about its own scratch arrays, in a way that fails among threads.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module=r"rasterio\.(warp|features)")


def polygon_of(area: Area) -> Geometry:
    """The union of an area's polygons, in its own CRS."""
    geometries, _, crs = read_features(area)
    union = shapely.union_all(geometries)
    if not union.area:
        raise InputError("The area has no extent. Give a polygon, not points or lines.")
    if union.geom_type == "GeometryCollection":
        union = shapely.union_all([part for part in union.geoms if part.area])
    west, south, east, north = union.bounds
    x, y = max(-west, east - 180 if west < 180 else east), max(-south, north)
    if crs.geographic and (x > 180 or y > 90):
        remedy = (
            SWAPPED
            if max(-west, east) <= 90 and y <= 180
            else "Longitudes run from -180 to 180. For another CRS, give a file or a GeoDataFrame that names it."
        )
        raise InputError(f"The area's bounds {union.bounds} are not (west, south, east, north) in degrees. {remedy}")
    return Geometry(union, crs)


def box_around(area: Area) -> Geometry:
    """The bounding box of an area in its own CRS, if that is small enough to load."""
    box = polygon_of(area).envelope
    west, south, east, north = in_degrees(box)
    check_side(_KM_PER_DEGREE * max(north - south, (east - west) * math.cos(math.radians((north + south) / 2))))
    return box


def reproject_outline(outline: Geometry, crs: Any) -> Geometry:
    """In another CRS, where its straight sides are curved. Across the antimeridian, longitudes run on past 180."""
    moved = Geometry(shapely.segmentize(outline.geom, outline.geom.length / 64), outline.crs).to_crs(crs)
    if moved.crs and moved.crs.geographic and crosses_antimeridian(moved.geom):
        return Geometry(wrap_longitudes(moved.geom, 180), moved.crs)
    return moved


def split_antimeridian(shape: shapely.Geometry) -> shapely.Geometry:
    """A shape in degrees with longitudes from -180 to 180, as STAC and GeoJSON need it."""
    world = shapely.box(-180, -90, 180, 90)
    return shape if world.covers(shape) else _clip_periodic(shape, world)


def _clip_periodic(shape: shapely.Geometry, box: shapely.Geometry) -> shapely.Geometry:
    """The parts of a shape in degrees that lie in ``box``, whichever side of the antimeridian each is written on."""
    parts = (shapely.affinity.translate(shape, turn).intersection(box) for turn in (-360, 0, 360))
    return shapely.union_all([part for part in parts if part.area])


def in_degrees(outline: Geometry) -> Bbox:
    west, south, east, north = bounds = reproject_outline(outline, LON_LAT).geom.bounds
    if not np.isfinite(bounds).all():
        raise InputError(f"The area's bounds {outline.geom.bounds} are not on Earth in {outline.crs}. Check its CRS.")
    return west, south, east, north


def check_side(km: float) -> None:
    if km > MAX_SIDE_KM:
        raise InputError(
            f"The area is {km:,.0f} km across, and the limit is {MAX_SIDE_KM} km. Pass a smaller bbox, as "
            "(west, south, east, north)."
        )


def swapped(geometry: shapely.Geometry) -> shapely.Geometry:
    return shapely.transform(geometry, lambda points: points[:, ::-1])


def in_pixels(area: Area, grid: Grid) -> shapely.Geometry:
    """The part of an area that lies on ``grid``, as (column, row)."""
    polygon = polygon_of(area)
    # What lies far from the cube may have no place in its CRS.
    own = grid.geobox
    around = reproject_outline(own.pad(_SURROUNDINGS_PX).extent, polygon.crs).geom.envelope
    clip = _clip_periodic if polygon.crs and polygon.crs.geographic else shapely.intersection
    near = polygon.geom if around.contains(polygon.geom) else clip(polygon.geom, around)
    if near.area:
        flat = Geometry(near, polygon.crs).segmented(np.sqrt(near.area) / 64).to_crs(own.crs).geom  # type: ignore[arg-type]
        if grid.crs.is_geographic:
            flat = wrap_longitudes(flat, own.extent.geom.centroid.x)
        moved = shapely.affinity.affine_transform(flat, (~grid.transform).to_shapely())
        if (inside := part_in(shapely.make_valid(moved), full_window(grid.shape))).area:
            return inside
    ground = reproject_outline(own.extent, polygon.crs).geom
    remedy = SWAPPED if swapped(polygon.geom).intersects(ground) else "Check the area's CRS and the cube's bbox."
    raise InputError(
        f"The area, with bounds {polygon.geom.bounds} in {polygon.crs}, lies outside the cube, which has "
        f"{tuple(round(side, 4) for side in ground.bounds)}. {remedy}"
    )


def part_in(area: shapely.Geometry, window: Window, margin: int = 0) -> shapely.Geometry:
    ys, xs = window
    return area.intersection(shapely.box(xs.start - margin, ys.start - margin, xs.stop + margin, ys.stop + margin))


def outside_mask(area: shapely.Geometry, window: Window) -> NDArray[np.bool_]:
    """The pixels of a window that the area does not touch."""
    if not area.area:
        return np.ones(shape_of(window), bool)
    corner = Affine.translation(window[1].start, window[0].start)
    return geometry_mask([area.buffer(-1e-6)], shape_of(window), corner, all_touched=True)
