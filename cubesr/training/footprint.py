"""The ground that a model learnt from, as its checkpoint records it."""

from collections.abc import Iterable
from contextlib import suppress

import shapely
from odc.geo import Geometry

from cubesr.core.area import project_to_pixels
from cubesr.core.grid import Grid, Window
from cubesr.errors import InputError
from cubesr.models.protocol import Footprint

# Of one outline. A checkpoint's header holds 1 MB.
_MAX_VERTICES = 4000


def outline_windows(windows: Iterable[Window], grid: Grid) -> Geometry:
    """Their union, in the grid's CRS."""
    boxes = shapely.union_all([shapely.box(x.start, y.start, x.stop, y.stop) for y, x in windows]).simplify(0)
    return Geometry(shapely.affinity.affine_transform(boxes, grid.transform.to_shapely()), grid.crs.to_wkt())


def record_footprint(windows: Iterable[Window], grid: Grid, *inherited: Footprint) -> Footprint:
    """The ``inherited`` outlines, and that of some windows. If it is too intricate, its convex hull."""
    outline = outline_windows(windows, grid).geom
    if shapely.get_num_coordinates(outline) > _MAX_VERTICES:
        outline = outline.convex_hull
    earlier = (part for footprint in inherited for part in footprint)
    return tuple(dict.fromkeys([*earlier, (grid.crs.to_string(), outline.wkt)]))


def locate_footprint(footprint: Footprint, grid: Grid) -> shapely.Geometry:
    """The part that lies on ``grid``, as (column, row), less half a pixel so that ground beside it is clear of it."""
    parts = []
    for crs, outline in footprint:
        with suppress(InputError):  # it lies elsewhere
            parts.append(project_to_pixels(Geometry(shapely.from_wkt(outline), crs), grid))
    return shapely.union_all(parts).buffer(-0.5)
