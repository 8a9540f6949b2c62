"""Pixel grids: reading one from coordinates, nesting a finer one in it, and cutting it into windows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import rioxarray  # noqa: F401  (registers .rio)
import xarray as xr
from affine import Affine
from odc.geo.geobox import GeoBox
from rasterio.crs import CRS

from cubesr.errors import InputError
from cubesr.sensors import SENTINEL2

Window = tuple[slice, slice]
_M_PER_DEGREE = 111_319.5
_SIZE_TOLERANCE, _MAX_ASPECT = 1.3, 3


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, int]
    transform: Affine
    crs: CRS

    @classmethod
    def of(cls, cube: xr.Dataset | xr.DataArray) -> "Grid":
        """The grid of a cube's pixel-centre coordinates."""
        if missing := [dim for dim in ("y", "x") if dim not in cube.coords]:
            raise InputError(f"The cube has no {missing} coordinates. Assign the pixel centres, in its CRS.")
        y, x = (cube.coords.variables[dim].values.astype(np.float64) for dim in ("y", "x"))
        (top, dy), (left, dx) = _fit_axis(y, "y"), _fit_axis(x, "x")
        if not (dy and dx):  # one row or column: the size is on record, or else pixels are square
            recorded = cube["spatial_ref"].attrs.get("GeoTransform", "").split()
            side = abs(dx or dy) or SENTINEL2.pixel_m
            dy = dy or (float(recorded[5]) if recorded else -side)
            dx = dx or (float(recorded[1]) if recorded else side)
        return cls((len(y), len(x)), Affine(dx, 0, left - dx / 2, 0, dy, top - dy / 2), cube.rio.crs)

    @classmethod
    def from_geobox(cls, geobox: GeoBox) -> "Grid":
        return cls(geobox.shape.yx, geobox.transform, CRS.from_user_input(str(geobox.crs)))

    @property
    def geobox(self) -> GeoBox:
        return GeoBox(self.shape, self.transform, self.crs.to_wkt())

    @property
    def pixel_m(self) -> float | None:
        """A pixel's width on the ground. None if it is in degrees."""
        return abs(self.transform.a) * self.crs.linear_units_factor[1] if self.crs.is_projected else None

    @property
    def ground_m(self) -> tuple[float, float]:
        """The height and width of the middle pixel on the ground, also in degrees and in Web Mercator."""
        height, width = abs(self.transform.e), abs(self.transform.a)
        y = self.transform.f + self.transform.e * self.shape[0] / 2
        if self.crs.is_geographic:
            return _M_PER_DEGREE * height, _M_PER_DEGREE * width * math.cos(math.radians(y))
        unit = self.crs.units_factor[1]
        if "Pseudo-Mercator" in self.crs.wkt:
            unit /= math.cosh(math.radians(y / _M_PER_DEGREE))
        return unit * height, unit * width

    def resembles(self, pixel_m: float) -> bool:
        """Whether pixels are about this size.

        Those in degrees are oblong, and either side may be it. Exporters give Web Mercator's the size at the equator.
        """
        short, long = sorted(self.ground_m)
        if long > _MAX_ASPECT * short:
            if not self.crs.is_geographic:
                return False
            short = long
        if "Pseudo-Mercator" in self.crs.wkt:
            long = abs(self.transform.a)
        return short / _SIZE_TOLERANCE <= pixel_m <= long * _SIZE_TOLERANCE

    @property
    def is_sentinel2(self) -> bool:
        return (
            self.resembles(SENTINEL2.pixel_m)
            if self.pixel_m is None
            else abs(self.pixel_m / SENTINEL2.pixel_m - 1) < 0.01
        )

    def finer(self, scale: int) -> "Grid":
        """The grid that splits every pixel into ``scale`` x ``scale``."""
        dx, _, left, _, dy, top = self.transform[:6]
        transform = Affine(dx / scale, 0, left, 0, dy / scale, top)
        return Grid((self.shape[0] * scale, self.shape[1] * scale), transform, self.crs)

    def coarser(self, scale: int) -> "Grid":
        """The grid whose pixels each hold ``scale`` x ``scale`` of these. It may reach further."""
        shape = -(-self.shape[0] // scale), -(-self.shape[1] // scale)
        return Grid(shape, self.transform * Affine.scale(scale), self.crs)

    def part(self, window: Window) -> "Grid":
        return Grid(shape_of(window), self.transform * Affine.translation(window[1].start, window[0].start), self.crs)

    def label(self, data: xr.Dataset, centres: tuple[np.ndarray, np.ndarray] | None = None) -> xr.Dataset:
        """Give ``data`` this grid's coordinates and CRS. ``centres`` are another cube's y and x, to keep exactly."""
        y, x = centres or (
            self.transform.f + self.transform.e * (np.arange(self.shape[0]) + 0.5),
            self.transform.c + self.transform.a * (np.arange(self.shape[1]) + 0.5),
        )
        attrs, transform = _describe_crs(self.crs.to_wkt()), " ".join(map(str, self.transform.to_gdal()))
        mapping = (), 0, attrs["spatial_ref"] | {"GeoTransform": transform}
        labelled = data.assign_coords(y=("y", y, attrs["y"]), x=("x", x, attrs["x"]), spatial_ref=mapping)
        images: list[Any] = [each for each in labelled.data_vars.variables.values() if {"y", "x"} <= set(each.dims)]
        for part in (labelled, *images):
            part.attrs = {key: value for key, value in part.attrs.items() if key != "grid_mapping"}
            part.encoding = part.encoding | {"grid_mapping": "spatial_ref"}
        labelled.attrs = {key: value for key, value in labelled.attrs.items() if key not in ("crs", "transform")}
        return labelled


@lru_cache(maxsize=32)
def _describe_crs(wkt: str) -> dict[Any, dict[str, Any]]:
    """The CF attributes of y, x and spatial_ref. rioxarray takes milliseconds for each variable that it labels."""
    empty = xr.Dataset(coords={"y": [0.0], "x": [0.0]}).rio.write_crs(wkt).rio.write_coordinate_system()
    return {name: variable.attrs for name, variable in empty.variables.items()}


def find_nesting(coarse: Grid, fine: Grid) -> tuple[int, tuple[int, int]]:
    """The scale between a cube's grid and an archive's, and the fine pixel at the coarse grid's corner."""
    to_fine = np.array((~fine.transform * coarse.transform)[:6])
    scale, _, column, _, scale_y, row = to_fine.round().astype(int).tolist()
    off = np.abs(to_fine - to_fine.round()) * [coarse.shape[1], 1, 1, 1, coarse.shape[0], 1]
    if coarse.crs != fine.crs or off.max() > 0.02 or scale != scale_y or scale < 2:
        raise InputError(
            "The archive's grid is not nested in the cube's. Open it with cubesr.open_archive(..., like=cube)."
        )
    sides = zip((row, column), coarse.shape, fine.shape, strict=True)
    if any(at + scale > size or at + scale * (pixels - 1) < 0 for at, pixels, size in sides):
        raise InputError("The archive and the cube show different ground. Open it with like=cube.")
    return scale, (row, column)


def find_shared_pixels(coarse: Grid, fine: Grid) -> tuple[Window, Window]:
    """The coarse pixels that lie wholly in a nested grid, and that grid's pixels in them."""
    scale, corner = find_nesting(coarse, fine)
    ys, xs = (slice(-(at // scale), (size - at) // scale) for at, size in zip(corner, fine.shape, strict=True))
    inside = intersect_windows((ys, xs), full_window(coarse.shape))
    return inside, shift_window(scale_window(inside, scale), *corner)


def _fit_axis(centres: np.ndarray, dim: str) -> tuple[float, float]:
    """The first centre and the step, also of coordinates that were rounded to float32."""
    first, index = float(centres[0]), np.arange(len(centres))
    if len(centres) == 1:
        return first, 0.0
    step = float(centres[-1] - first) / index[-1]
    tolerance = 0.05 * abs(step)
    if (centres != first + step * index).any() and (centres == centres.astype(np.float32)).all():
        step, shift = np.polyfit(index, centres - first, 1).tolist()
        rounding = float(np.spacing(np.abs(centres).max().astype(np.float32)))
        first, tolerance = first + shift, min(tolerance + rounding / 2, 0.4 * abs(step))
    if not np.all(np.abs(centres - first - step * index) < tolerance):
        raise InputError(f"The {dim} coordinates are not evenly spaced. Select with slices, or reproject the cube.")
    return first, step


def split_axis(size: int, step: int) -> list[slice]:
    """An axis cut every ``step`` pixels."""
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def get_chunk_sizes(shape: tuple[int, int], step: int, scale: int = 1) -> list[list[int]]:
    """The sizes of ``iter_blocks`` along y and x, on a grid ``scale`` times finer."""
    return [[scale * (span.stop - span.start) for span in split_axis(size, step)] for size in shape]


def full_window(shape: Sequence[int]) -> Window:
    """All of an image (..., y, x)."""
    return slice(0, shape[-2]), slice(0, shape[-1])


def iter_blocks(shape: tuple[int, int], step: int) -> Iterator[tuple[tuple[int, int], Window]]:
    """The (row, column) and window of each block of an image."""
    for (row, ys), (column, xs) in product(*(enumerate(split_axis(size, step)) for size in shape)):
        yield (row, column), (ys, xs)


def iter_blocks_under(window: Window, shape: tuple[int, int], step: int) -> Iterator[tuple[tuple[int, int], Window]]:
    """Those of ``iter_blocks`` that ``window`` touches."""
    for row, column in product(
        *(range(s.start // step, -(-s.stop // step)) for s in intersect_windows(window, full_window(shape)))
    ):
        yield (
            (row, column),
            intersect_windows(scale_window(np.s_[row : row + 1, column : column + 1], step), full_window(shape)),
        )


def pad_window(window: Window, margin: int, shape: tuple[int, int]) -> Window:
    """``window`` with a margin, as far as the image reaches."""
    ys, xs = (slice(max(s.start - margin, 0), min(s.stop + margin, n)) for s, n in zip(window, shape, strict=True))
    return ys, xs


def intersect_windows(one: Window, other: Window) -> Window:
    ys, xs = (
        slice(max(a.start, b.start), max(a.start, b.start, min(a.stop, b.stop)))
        for a, b in zip(one, other, strict=True)
    )
    return ys, xs


def join_windows(one: Window, other: Window) -> Window:
    """The smallest window that holds both."""
    ys, xs = (slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return ys, xs


def shift_window(window: Window, rows: int, columns: int) -> Window:
    ys, xs = window
    return slice(ys.start + rows, ys.stop + rows), slice(xs.start + columns, xs.stop + columns)


def relative_window(window: Window, outer: Window) -> Window:
    """``window`` as an index into an array that holds ``outer``."""
    return shift_window(window, -outer[0].start, -outer[1].start)


def shape_of(window: Window) -> tuple[int, int]:
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def scale_window(window: Window, scale: int) -> Window:
    ys, xs = (slice(s.start * scale, s.stop * scale) for s in window)
    return ys, xs
