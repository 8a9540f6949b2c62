"""Areas of interest, such as a city's boundary."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from odc.geo import Geometry
from rasterio.features import geometry_mask

from cubesr.cube.grid import Grid, Window, shape_of
from cubesr.errors import InputError

Area = Any  # what ``polygon_of`` takes
_LON_LAT = "EPSG:4326"


def polygon_of(area: Area) -> Geometry:
    """From a GeoJSON file or dict, a shapely geometry, or anything with a ``crs``, such as a GeoDataFrame.

    Without a CRS of its own, it is in longitude and latitude.
    """
    try:
        is_file = isinstance(area, str | os.PathLike)
        document: Any = (
            json.loads(Path(area).expanduser().read_bytes()) if is_file else getattr(area, "__geo_interface__", area)
        )
        features = document.get("features", [document])
        parts = [shapely.geometry.shape(geometry) for f in features if (geometry := f.get("geometry", f))]
        named = document["crs"]["properties"]["name"] if isinstance(document.get("crs"), Mapping) else None
        polygon = Geometry(
            shapely.union_all(shapely.make_valid(parts)), getattr(area, "crs", None) or named or _LON_LAT
        )
    except (OSError, ValueError, TypeError, KeyError, AttributeError, shapely.errors.ShapelyError) as error:
        raise InputError(
            f"The area cannot be read ({error}). Give a GeoJSON file or dict, a shapely polygon or a GeoDataFrame."
        ) from None
    if not polygon.area:
        raise InputError("The area has no extent. Give a polygon, not points or lines.")
    return polygon


def in_pixels(area: Area, grid: Grid) -> shapely.Geometry:
    """The part of an area that lies on ``grid``, as (column, row)."""
    polygon = polygon_of(area)
    projected = polygon.segmented(np.sqrt(polygon.area) / 64).to_crs(grid.crs.to_wkt()).geom
    if np.isfinite(projected.bounds).all():
        moved = shapely.affinity.affine_transform(projected, (~grid.transform).to_shapely())
        if (inside := part_in(shapely.make_valid(moved), np.s_[0 : grid.shape[0], 0 : grid.shape[1]])).area:
            return inside
    raise InputError(
        f"The area, with bounds {tuple(polygon.boundingbox)} in {polygon.crs}, lies outside the cube. "
        "Longitude comes first; for another CRS, pass a GeoDataFrame or an odc.geo.Geometry."
    )


def part_in(area: shapely.Geometry, window: Window, margin: int = 0) -> shapely.Geometry:
    ys, xs = window
    return area.intersection(shapely.box(xs.start - margin, ys.start - margin, xs.stop + margin, ys.stop + margin))


def outside(area: shapely.Geometry, window: Window) -> NDArray[np.bool_]:
    """The pixels of a window that the area does not touch."""
    if not area.area:
        return np.ones(shape_of(window), bool)
    corner = Affine.translation(window[1].start, window[0].start)
    return geometry_mask([area.buffer(-1e-6)], shape_of(window), corner, all_touched=True)
