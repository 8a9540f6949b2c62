"""Sentinel-2 that an exporter warped off its own grid: which grid that was, by which kernel, and the way back.

Every tile of Sentinel-2 has its pixel corners at multiples of 10 m in a UTM zone. So an export has few possible
sources, and each predicts where a warp by nearest neighbour leaves seams.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pyproj
from affine import Affine
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox
from rasterio.crs import CRS

from cubesr.core.caching import cached_property
from cubesr.core.cube import AS_GIVEN, INTERPOLATED, NEAREST, NEAREST_ASSUMED
from cubesr.core.grid import Grid, Window, full_window, intersect_windows, pad_window, shape_of
from cubesr.errors import InputError
from cubesr.imaging import Image
from cubesr.imaging.inpaint import inpaint
from cubesr.imaging.nearest import Plane, Seams, Unwarp, is_sharper, is_smoothed, measure_detail_above
from cubesr.imaging.warp import Mask, PixelMap, Positions, Resampler, list_knots, round_positions
from cubesr.sensors import SENTINEL2

Resampling = Literal["auto", "nearest", "bilinear", "cubic", "none"]
_PIXEL_M = SENTINEL2.pixel_m
_PIXEL_RANGE_M = 4, 15  # of an export
_TILE_OVERHANG_KM = 130  # how far Sentinel-2's tiles reach beyond their zone
_MOST_TURN = 0.6  # tangent of the angle between an export's rows and the source's
_GDAL_TOLERANCE_PX, _LEAST_DEVIATION_PX = 0.125, 0.005
# Log odds at which seams prove a source, and at which their absence rules out the likeliest one.
_PROVEN, _REFUTED = 14, -4
_FOREIGN_ODDS = 5  # against a zone that the place is not in
_LEAST_SIDE_PX, _TELLING_SIDE_PX = 16, 96
_LEAST_VALUES = 16  # even calm water has more, and a drawn pattern fewer
# Interpolated Sentinel-2 has up to 4% of its gradient's power beyond what its own pixels can hold.
_FINER_DETAIL = 0.05


class Finding(NamedTuple):
    """What was done to one image. ``zone`` is that of its source, or for an interpolated one the likeliest."""

    code: int = AS_GIVEN
    zone: int = 0
    variant: int = 0  # of the ways in which exporters approximate a projection

    @property
    def is_nearest(self) -> bool:
        return self.code in (NEAREST, NEAREST_ASSUMED)


def check_resampling(resampling: str) -> None:
    if resampling not in get_args(Resampling):
        raise InputError(f"export_resampling={resampling!r} is unknown. Use one of {get_args(Resampling)}.")


@lru_cache(64)
def _make_transformer(source: str, target: str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


@lru_cache(64)
def _make_lattice(zone: int) -> Grid:
    """A pixel of a zone's native grid. South of the equator, northings differ by whole pixels only."""
    return Grid((1, 1), Affine.scale(_PIXEL_M, -_PIXEL_M), CRS.from_epsg(32600 + zone))


def map_pixels(grid: Grid, other: Grid) -> PixelMap:
    """Where the pixels of ``grid`` lie in ``other``."""
    rows, columns = np.meshgrid(*(list_knots(size) + 0.5 for size in grid.shape), indexing="ij")
    points: Any = columns, rows
    x, y = _make_transformer(grid.crs.wkt, other.crs.wkt).transform(*(grid.transform * points))
    if other.crs.is_geographic:  # a grid across the antimeridian runs on past 180
        x = (x - other.transform.c + 180) % 360 - 180 + other.transform.c
    return PixelMap(grid.shape, np.array((~other.transform * (x, y))[::-1]) - 0.5)


def _enclose_positions(positions: Positions, margin: int = 0) -> Window:
    """The window of the pixels that hold these positions."""
    ends = round_positions(np.array([positions.min((1, 2)), positions.max((1, 2))])).astype(int).T.tolist()
    ys, xs = (slice(first - margin, last + 1 + margin) for first, last in ends)
    return ys, xs


def enclose_pixels(grid: Grid, other: Grid, margin: int = 0) -> Window:
    """The pixels of ``other``, also beyond its edges, that hold the pixel centres of ``grid``."""
    return _enclose_positions(map_pixels(grid, other).sample(), margin)


def _list_zones(grid: Grid) -> list[int]:
    """The UTM zones whose tiles may reach the middle of a grid, its own first."""
    middle = grid.transform * (grid.shape[1] / 2, grid.shape[0] / 2)
    try:
        longitude, latitude = _make_transformer(grid.crs.wkt, "EPSG:4326").transform(*middle)
    except pyproj.exceptions.ProjError:  # a local system, or another planet's
        return []
    if not abs(latitude) < 84:
        return []
    reach = 3 + _TILE_OVERHANG_KM / (111 * math.cos(math.radians(latitude)))
    distances = np.abs((longitude - (6 * np.arange(1, 61) - 183) + 180) % 360 - 180)
    return [int(index) + 1 for index in np.argsort(distances)[:3] if distances[index] < reach]


def _find_round_zone(grid: Grid) -> int | None:
    """The zone of a UTM grid of 10 m whose corners or centres are at multiples of it, wherever that grid lies.

    Such coordinates are more likely made up, or those of corners, than an exporter's.
    """
    zone, (width, _, left, _, height, top) = pyproj.CRS(grid.crs.wkt).utm_zone, grid.transform[:6]
    is_round = np.allclose(np.abs([width, height]), _PIXEL_M) and not np.any(np.round([left, top], 3) % (_PIXEL_M / 2))
    return int(zone[:-1]) if zone and is_round else None


@dataclass(frozen=True)
class Export:
    """A grid whose images may have been warped from Sentinel-2's."""

    grid: Grid
    resampling: Resampling
    own_zone: int | None  # if it is that zone's native grid, so that only other zones' tiles were warped
    oversampling: float  # the most pixels along a side of one of Sentinel-2's

    @classmethod
    def of(cls, grid: Grid, resampling: Resampling = "auto") -> "Export | None":
        """None if there can be nothing to undo."""
        check_resampling(resampling)
        if resampling == "none" or min(grid.shape) < _LEAST_SIDE_PX or not (zones := _list_zones(grid)):
            return None
        if not (grid.resembles(_PIXEL_M) or _PIXEL_RANGE_M[0] < max(grid.ground_m) < _PIXEL_RANGE_M[1]):
            return None
        maps = {zone: map_pixels(grid, _make_lattice(zone)) for zone in zones}
        (down, across), (sideways, along) = np.abs(maps[zones[0]].jacobian)
        if not (across < _MOST_TURN * along and sideways < _MOST_TURN * down):
            return None
        own = next((zone for zone, pixels in maps.items() if pixels.is_aligned), None)
        if own is None and resampling != "nearest":
            own = _find_round_zone(grid)
        return None if zones == [own] else cls(grid, resampling, own, float(1 / min(down, along)))

    def cover(self, zone: int) -> Grid:
        """The native pixels of a zone that this grid's may have come from."""
        lattice = _make_lattice(zone)
        return lattice.part(enclose_pixels(self.grid, lattice))


class Patch:
    """The window of an export around a ``target`` grid, which is judged by itself.

    It lies within ``bounds``, and may be empty. Its geometry serves all bands and dates.
    """

    def __init__(self, export: Export, target: Grid, bounds: Window) -> None:
        window = intersect_windows(enclose_pixels(target, export.grid, math.ceil(3 * export.oversampling)), bounds)
        if 0 < (side := min(shape_of(window))) < _TELLING_SIDE_PX:
            window = intersect_windows(pad_window(window, _TELLING_SIDE_PX - side, export.grid.shape), bounds)
        self.window, self.grid, self._export, self._target = window, export.grid.part(window), export, target
        zones = _list_zones(self.grid) if min(self.grid.shape) >= _LEAST_SIDE_PX else []
        self._maps = {zone: map_pixels(self.grid, _make_lattice(zone)) for zone in zones if zone != export.own_zone}
        self._unwarps: dict[tuple[int, int], tuple[Unwarp, Resampler]] = {}

    def _list_variants(self, zone: int) -> list[Positions]:
        """Where in the zone's grid an exporter may have looked for each pixel: exactly, or as some approximate it."""
        rows, columns = (  # as shares of the whole export
            (np.arange(span.start, span.stop) + 0.5) / size
            for span, size in zip(self.window, self._export.grid.shape, strict=True)
        )
        exact = map_pixels(self.grid, _make_lattice(zone)).locate()
        variants, whole = [exact], map_pixels(self._export.grid, _make_lattice(zone)).knots[..., None, None]
        # GDAL interpolates along each row, and halves it until the middle of each part is within its tolerance.
        sag, parts = (whole[:, 1, 0] + whole[:, 1, 2]) / 2 - whole[:, 1, 1], 1
        while np.abs(sag).sum() > _GDAL_TOLERANCE_PX:
            sag, parts = sag / 4, 2 * parts
        if np.abs(sag).max() > _LEAST_DEVIATION_PX:
            share = columns * parts % 1
            variants.append(exact + 4 * sag * share * (1 - share))
        # Sentinel Hub maps a small request by the affine transform through all corners but the south-west one.
        corner, down, along = whole[:, 0, 2], whole[:, 2, 2] - whole[:, 0, 2], whole[:, 0, 2] - whole[:, 0, 0]
        if _LEAST_DEVIATION_PX < np.abs(corner + down - along - whole[:, 2, 0]).max() < 0.5:
            variants.append(corner + down * rows[:, None] + along * (columns - 1))
        return variants

    @cached_property
    def _seams(self) -> dict[tuple[int, int], Seams]:
        return {
            (zone, variant): Seams(positions, pixels.jacobian)
            for zone, pixels in self._maps.items()
            for variant, positions in enumerate(self._list_variants(zone))
        }

    def judge(self, plane: Plane) -> Finding:
        """From one band's reflectance, with NaN for no-data."""
        if not self._maps:
            return Finding()
        resampling, home = self._export.resampling, next(iter(self._maps))
        if resampling in ("bilinear", "cubic"):
            return Finding() if self._export.own_zone else Finding(INTERPOLATED, home)
        odds = {source: seams.weigh_evidence(plane) for source, seams in self._seams.items()}
        if odds[best := max(odds, key=odds.__getitem__)] > _PROVEN:
            return Finding(NEAREST, *best)
        if self._export.own_zone or not (resampling == "nearest" or _may_be_level_2a(plane)):
            return Finding()
        odds = {source: value - _FOREIGN_ODDS * (source[0] != home) for source, value in odds.items()}
        if odds[best := max(odds, key=odds.__getitem__)] > _REFUTED and (
            resampling == "nearest" or not self._is_smoothed(plane, best[0])
        ):
            return Finding(NEAREST_ASSUMED, *best)
        steps = np.abs(np.diag(self._maps[home].jacobian))
        is_finer = any(measure_detail_above(plane, axis, 0.55 * steps[axis]) > _FINER_DETAIL for axis in (0, 1))
        return Finding() if is_finer else Finding(INTERPOLATED, home)

    def _is_smoothed(self, plane: Plane, zone: int) -> bool:
        """Interpolation smooths only along an axis on which it falls well between the source's pixels."""
        samples = self._maps[zone].sample()
        offsets = np.abs(samples - np.rint(samples)).mean((1, 2))
        return any(is_smoothed(plane, axis) for axis in (0, 1) if offsets[axis] > 0.2)

    def restore(self, image: Image, valid: Mask, finding: Finding) -> Image:
        """The (band, y, x) ``image`` of the window on the target grid, continued into its no-data.

        On the grid of its source, a warp by nearest neighbour gives the source's values. Others are interpolated.
        """
        if not finding.is_nearest:
            return self._onto_target.interpolate(inpaint(image, valid))
        unwarp, resampler = self._plan_unwarp(finding)
        return resampler.interpolate(unwarp.restore(inpaint(image, valid)))

    def restore_values(self, plane: Plane, finding: Finding) -> Plane:
        """A band that was warped by nearest neighbour, with NaN for no-data, as its source's nearest values.

        So a source in another zone than the target's can still be restored from the result.
        """
        (unwarp, resampler), valid = self._plan_unwarp(finding), np.isfinite(plane)
        restored = unwarp.restore(inpaint(plane[None], valid))[0]
        return resampler.take_nearest(np.where(unwarp.take(valid), restored, np.nan))

    def take(self, layer: NDArray[Any], finding: Finding) -> NDArray[Any]:
        """A mask or classes on the target grid, by way of the source's, with 0 beyond the window."""
        unwarp, resampler = self._plan_unwarp(finding)
        return resampler.take_nearest(unwarp.take(layer))

    def _plan_unwarp(self, finding: Finding) -> tuple[Unwarp, Resampler]:
        _, zone, variant = finding
        if (zone, variant) not in self._unwarps:
            forward = self._list_variants(zone)[variant]
            ys, xs = window = _enclose_positions(forward, 2)
            source, corner = _make_lattice(zone).part(window), np.reshape([ys.start, xs.start], (2, 1, 1))
            unwarp = Unwarp(forward - corner, map_pixels(source, self.grid).locate())
            self._unwarps[zone, variant] = unwarp, Resampler(map_pixels(self._target, source), source.shape)
        return self._unwarps[zone, variant]

    @cached_property
    def _onto_target(self) -> Resampler:
        return Resampler(map_pixels(self._target, self.grid), self.grid.shape)


@lru_cache(64)
def find_file_export(own: GeoBox, resampling: Resampling) -> Export | None:
    """None for a file that cannot be an export, or lies on a native grid as the products do."""
    export = Export.of(Grid.from_geobox(own), resampling)
    return None if export is None or export.own_zone else export


def judge_cell(export: Export | None, cell: GeoBox, read: Callable[[GeoBox], Plane]) -> tuple[Patch | None, Finding]:
    """The part of a file around a cell of a cube's grid, if any, and what the band that ``read`` gives tells of it."""
    if export is None or not all((patch := _find_file_patch(export, Grid.from_geobox(cell))).grid.shape):
        return None, Finding()
    return patch, patch.judge(read(patch.grid.geobox))


@lru_cache(20)  # the cells of a block, for its other bands and dates
def _find_file_patch(export: Export, target: Grid) -> Patch:
    return Patch(export, target, full_window(export.grid.shape))


def _may_be_level_2a(plane: Plane) -> bool:
    """Whether the values are many of its steps, or half steps as in a median, and no sharper than it is."""
    steps = plane[np.isfinite(plane)].astype(np.float64) * 2 / SENTINEL2.scale
    if len(np.unique(whole := np.rint(steps))) < _LEAST_VALUES or np.mean(np.abs(steps - whole) < 0.02) < 0.9:
        return False
    return not is_sharper(plane)
