"""Positions and windows on a grid, and their sizes in words."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
import xarray as xr
from odc.geo.geom import point

from cubesr.core.grid import Grid, Window, full_window, intersect_windows, shape_of
from cubesr.core.vectors import LON_LAT
from cubesr.errors import InputError

Point = tuple[float, float]


@dataclass(frozen=True)
class Place:
    """The centre and the width that the caller asked to see."""

    centre: Point | None = None
    width_m: float | None = None

    def __post_init__(self) -> None:
        if self.centre is not None and not (
            np.shape(self.centre) == (2,) and np.asarray(self.centre).dtype.kind in "iuf"
        ):
            raise InputError(f"centre={self.centre!r} must be (longitude, latitude), or (x, y) in the cube's CRS.")
        if self.width_m is not None and not (isinstance(self.width_m, Real) and 0 < self.width_m < math.inf):
            raise InputError(f"width_m={self.width_m!r} must be a length in metres, such as 2000.")

    def shape_on(self, grid: Grid) -> tuple[int, int]:
        rows, columns = (max(round((self.width_m or 0) / side), 1) for side in grid.ground_m)
        return rows, columns


def get_extent(grid: Grid) -> tuple[float, float, float, float]:
    """Left, right, bottom and top."""
    (left, top), (right, bottom) = grid.transform * (0, 0), grid.transform * grid.shape[::-1]
    return left, right, bottom, top


def describe_pixel(grid: Grid) -> str:
    return f"{grid.pixel_m:.3g} m" if grid.pixel_m else f"about {grid.ground_m[0]:.2g} m"


def describe_size(grid: Grid) -> str:
    height, width = np.multiply(grid.shape, grid.ground_m)
    return (
        f"{width:.0f} x {height:.0f} m" if max(height, width) < 1000 else f"{width / 1e3:.1f} x {height / 1e3:.1f} km"
    )


def describe_crs(grid: Grid) -> str:
    return ":".join(authority) if (authority := grid.crs.to_authority()) else "a CRS with no code"


def describe_part(grid: Grid, window: Window, place: Place) -> str:
    if shape_of(window) == grid.shape:
        return ""
    part, whole = describe_size(grid.part(window)), describe_size(grid)
    if place.centre is None:
        return f"{part} near the centre of {whole}; move with centre=(lon, lat)"
    return f"{part} of {whole}, around {place.centre[0]:.9g}, {place.centre[1]:.9g}"


def pixel_at(grid: Grid, centre: Point | None) -> tuple[int, int]:
    """The row and column of a longitude and latitude, or failing that of a point in the grid's CRS."""
    if centre is None:
        return grid.shape[0] // 2, grid.shape[1] // 2
    points = [centre]
    if abs(centre[0]) <= 180 and abs(centre[1]) <= 90:
        points.insert(0, point(*centre, LON_LAT).to_crs(grid.crs.to_wkt()).coords[0])
    for column, row in (~grid.transform * tuple(xy) for xy in points):
        if 0 <= row < grid.shape[0] and 0 <= column < grid.shape[1]:
            return int(row), int(column)
    x, y = grid.transform * (grid.shape[1] / 2, grid.shape[0] / 2)
    lon, lat = point(x, y, grid.crs.to_wkt()).to_crs(LON_LAT).coords[0]
    raise InputError(
        f"centre={centre!r} lies outside the cube, which is {describe_size(grid)} around ({lon:.4f}, {lat:.4f}). "
        "Longitude comes first."
    )


def window_around(array: xr.DataArray, grid: Grid, centre: Point | None, shape: tuple[int, int]) -> Window:
    """A window inside the grid. With no ``centre``, it keeps to the middle chunk of ``array`` if it fits there."""
    spans = []
    for dim, size, middle, side in zip(("y", "x"), grid.shape, pixel_at(grid, centre), shape, strict=True):
        side, first, last = min(side, size), 0, size
        if centre is None and array.chunks:
            ends = np.cumsum([0, *array.variable.chunksizes[dim]])
            chunk = np.searchsorted(ends, middle, "right")
            if ends[chunk] - ends[chunk - 1] >= side:
                first, last = ends[chunk - 1 : chunk + 1].tolist()
        start = min(max(middle - side // 2, first), last - side)
        spans.append(slice(start, start + side))
    return spans[0], spans[1]


def window_covering(grid: Grid, other: Grid) -> Window:
    """The pixels of ``grid`` that overlap ``other``."""
    if grid.crs != other.crs:
        raise InputError(
            f"The images are in {describe_crs(grid)} and in {describe_crs(other)}. "
            "Bring one to the other's CRS with `rio.reproject`, or open the archive with like=cube."
        )
    corners = np.array([~grid.transform * (other.transform * corner) for corner in ((0, 0), other.shape[::-1])])
    xs, ys = (slice(math.floor(axis.min() + 1e-3), math.ceil(axis.max() - 1e-3)) for axis in corners.T)
    if not all(shape_of(window := intersect_windows((ys, xs), full_window(grid.shape)))):
        raise InputError("The images share no ground in this picture. Give a centre=(lon, lat) that both show.")
    return window
