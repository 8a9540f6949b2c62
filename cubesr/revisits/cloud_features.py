"""What one date of a tile tells about its clouds, without the other dates.

Features are on cells of 2 x 2 pixels. That averages out noise and small shifts, and takes a quarter of the time.
"""

from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from cubesr.core.caching import cached_property
from cubesr.core.grid import Window
from cubesr.imaging.morphology import Regions, connected_to, dilate, erode, has_core, opening, to_cells
from cubesr.revisits.frames import Frames, Mask, Plane
from cubesr.sensors import SENTINEL2

_CLASSES = SENTINEL2.mask
# The SCL takes bright roofs for cloud and dark ponds for shadow. Patches up to this size are checked in the bands.
_DOUBTFUL_PIXELS, _DOUBTFUL_SHARE = 1600, 0.25
# Blue reflectance that vegetation, soil and water do not reach.
BRIGHT = 0.22
# Blue less this much red is about the same for crops, stubble and soil, and rises under haze: the haze-optimised
# transform (HOT) of Zhang et al. (2002).
_CLEAR_LINE_SLOPE = 0.55
# Mean absolute Laplacian over mean gradient. Ground has edges as sharp as the optics allow, and gives 0.35 to 0.5.
# Cloud gives 0.15 to 0.3.
_SHARP_RATIO, _SOFT_RATIO = 0.35, 0.3


def is_any_of(classes: NDArray[np.uint8], codes: tuple[int, ...]) -> Mask:
    """As ``np.isin``, in a fraction of its time."""
    return reduce(or_, (classes == code for code in codes))


def to_pixels(cells: Mask, shape: tuple[int, ...]) -> Mask:
    return cells.repeat(2, 1).repeat(2, 0)[: shape[0], : shape[1]]


def local_mean(cells: Plane, side: int = 7) -> Plane:
    return ndimage.uniform_filter(cells, side)


class SceneFeatures:
    """Each feature is computed, and each band read, on first use. Features are NaN where there is no data."""

    def __init__(self, frames: Frames, window: Window, step: int) -> None:
        self._frames, self._at = frames, (step, window)
        self.classes = np.ascontiguousarray(frames.classes(step, window))
        self.scl_ground: Mask = is_any_of(self.classes, _CLASSES.ground) if frames.layers.has_scl else self.classes > 0
        self.all_ground = np.count_nonzero(self.scl_ground) == self.classes.size

    @cached_property
    def scl_obscured(self) -> Mask:
        """The pixels that the SCL calls cloud or shadow."""
        return ~self.scl_ground if self.all_ground else is_any_of(self.classes, _CLASSES.cloud + _CLASSES.shadow)

    @property
    def scl_classified(self) -> Mask:
        """The pixels that the SCL calls some kind of ground."""
        return self.scl_ground & (self.classes != _CLASSES.unclassified)

    @cached_property
    def scl_snow(self) -> Mask:
        """The cells that the SCL calls snow."""
        return to_cells(self.classes == _CLASSES.snow, np.logical_and)

    @cached_property
    def doubtful(self) -> Mask:
        """The small patches of ``scl_obscured``, which may be ground."""
        if not self.scl_obscured.any():
            return self.scl_obscured
        largest = min(_DOUBTFUL_PIXELS, _DOUBTFUL_SHARE * self.classes.size)
        if np.count_nonzero(self.scl_obscured) <= largest:
            return self.scl_obscured
        if self.scl_obscured.all():
            return ~self.scl_obscured
        patches = Regions(self.scl_obscured)
        return patches.select(patches.areas <= largest)

    @cached_property
    def maybe_clear(self) -> Mask:
        """The pixels that the SCL does not rule out. This reads no band."""
        if self.all_ground or not self._frames.layers.cloud_bands:
            return self.scl_ground
        return self.scl_ground | self.doubtful

    @cached_property
    def maybe_clear_pixels(self) -> int:
        return int(np.count_nonzero(self.maybe_clear))

    @cached_property
    def scl_bare(self) -> Mask:
        """The pixels that the SCL neither rules out nor calls snow."""
        return self.maybe_clear & (self.classes != _CLASSES.snow)

    @cached_property
    def valid(self) -> Mask:
        return self._frames.valid(*self._at)

    @cached_property
    def _no_data(self) -> Mask | None:
        return None if self.valid.all() else ~to_cells(self.valid, np.logical_and)

    def _cells(self, role: str) -> Plane:
        cells = to_cells(self._frames.band(role, *self._at)) * np.float32(0.25)
        return cells if self._no_data is None else np.where(self._no_data, np.nan, cells)

    @cached_property
    def blue(self) -> Plane:
        return self._cells("blue")

    @cached_property
    def red(self) -> Plane:
        return self._cells("red")

    @cached_property
    def hot(self) -> Plane:
        return self.blue - _CLEAR_LINE_SLOPE * self.red

    @cached_property
    def sunlight(self) -> Plane:
        """Near infrared less blue. Shadow scales it down, and haze, which adds to both, hardly changes it."""
        return self._cells("nir") - self.blue if "nir" in self._frames.layers.cloud_bands else 0 * self.blue

    @cached_property
    def snow(self) -> Mask:
        """Bright, and dark in the shortwave infrared, where cloud is not. Without that band, nowhere."""
        if "swir16" not in self._frames.layers.swir_bands:
            return np.zeros(self.blue.shape, bool)
        return (self.blue > BRIGHT) & (self._cells("swir16") < np.minimum(0.35 * self.blue, 0.25))

    @cached_property
    def burnt(self) -> Mask:
        """A negative normalised burn ratio, which shadow does not give. Without the band for it, nowhere."""
        if "swir22" not in self._frames.layers.swir_bands:
            return np.zeros(self.blue.shape, bool)
        return self._cells("swir22") > self.sunlight + self.blue

    def _list_neighbours(self, role: str) -> tuple[Plane, ...]:
        """Of each pixel: north, south, west and east."""
        plane = self._frames.band(role, *self._at)
        padded = np.empty(np.add(plane.shape, 2), np.float32)
        padded[1:-1, 1:-1], padded[0, 1:-1], padded[-1, 1:-1] = plane, plane[0], plane[-1]
        padded[:, 0], padded[:, -1] = padded[:, 1], padded[:, -2]
        return padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]

    def _average_derivative(self, pixels: Plane) -> Plane:
        """Over each cell, or 0 near no data."""
        cells = to_cells(pixels) * np.float32(0.25)
        return cells if self._no_data is None else cells * ~dilate(self._no_data, 1)

    def _measure_edges(self, role: str) -> Plane:
        """The mean absolute Laplacian of each cell, from the full pixels."""
        north, south, west, east = self._list_neighbours(role)
        return self._average_derivative(
            np.abs(self._frames.band(role, *self._at) - 0.25 * (north + south + west + east))
        )

    @cached_property
    def _blue_edges(self) -> Plane:
        return self._measure_edges("blue")

    @cached_property
    def blue_detail(self) -> Plane:
        """The local mean of the absolute Laplacian."""
        return local_mean(self._blue_edges)

    @cached_property
    def nir_edges(self) -> Plane:
        """The absolute Laplacian of each cell."""
        return self._measure_edges("nir" if "nir" in self._frames.layers.cloud_bands else "red")

    @cached_property
    def nir_detail(self) -> Plane:
        return local_mean(self.nir_edges)

    @cached_property
    def pattern(self) -> Plane:
        """Brightness less that of the nearest cells; 0 near no data."""
        brightness = self.sunlight + self.blue + self.red
        return np.nan_to_num(brightness - ndimage.convolve(brightness, np.full((3, 3), 1 / 9, np.float32)))

    @cached_property
    def _blue_gradient(self) -> Plane:
        north, south, west, east = self._list_neighbours("blue")
        return local_mean(self._average_derivative(0.5 * np.sqrt(np.square(north - south) + np.square(west - east))))

    @cached_property
    def soft_edges(self) -> Mask:
        return (self.blue_detail < _SOFT_RATIO * self._blue_gradient) & (self._blue_gradient > 0.01)

    def clouds_among(self, bright: Mask, textured: Mask, flagged: Mask) -> Mask:
        """Which ``bright`` cells are cloud, and not snow or roofs.

        ``textured`` is where there is enough fine detail to be ground, and ``flagged`` what is known to be cloud.
        Each region is judged by whether its edges are mostly sharp or soft. Of one that is ground, only the parts
        around soft edges are cloud.
        """
        soft = self.soft_edges
        sharp = textured & ((self.blue_detail > _SHARP_RATIO * self._blue_gradient) | (self.scl_snow & ~soft))
        regions = Regions(bright)
        obscured = regions.mean(flagged) > 0.15
        cloud = regions.select(obscured | (regions.mean(sharp) < np.maximum(regions.mean(soft), 0.2)))
        rest = bright & ~cloud & ~sharp
        return cloud | connected_to(opening(rest & soft, 3), rest)

    def large_and_blank(self, bright: Mask) -> Mask:
        """The regions of ``bright`` of several hectares that have no detail inside."""
        inside, regions = erode(bright, 1), Regions(bright)
        detail, level = (regions.mean(np.where(inside, each, 0)) for each in (self._blue_edges, self.blue))
        return regions.select((regions.areas >= 80) & (detail < 0.015 * level))

    @cached_property
    def opaque(self) -> Mask:
        """The cells that look like thick cloud: bright, white, and without the ground's edges."""
        bright = self.blue > BRIGHT
        if not has_core(bright, 2) or not (bright := opening(bright & (self.blue > 0.8 * self.red), 2)).any():
            return np.zeros_like(bright)
        flagged = to_cells(self.scl_obscured & ~self.doubtful, np.logical_or)
        return self.clouds_among(bright, self.blue_detail > 0.025 * self.blue, flagged) & ~self.snow

    @cached_property
    def opaque_cells(self) -> int:
        return int(np.count_nonzero(self.opaque))

    @cached_property
    def veiled(self) -> bool:
        """Whether the whole tile looks hazy: pale, though not white, with no dark objects and little contrast."""
        if np.count_nonzero(self.blue < 0.07) > 0.03 * self.blue.size:
            return False
        pale = np.count_nonzero((self.hot > 0.04) & (self.blue < 0.25))
        even = np.count_nonzero(np.abs(np.diff(self.blue)) < 0.008)
        return bool(min(pale, even) > 0.6 * self.blue.size)

    @cached_property
    def plainly_clear(self) -> bool:
        """Whether most of the tile has a HOT that no haze allows."""
        return bool(np.count_nonzero(self.hot < 0.025) > 0.6 * self.hot.size)

    def looks_like(self, other: "SceneFeatures") -> Mask:
        return np.abs(other.blue - self.blue) < 0.1 * self.blue

    @cached_property
    def usable(self) -> Mask:
        """The cells that other dates may be compared with."""
        hidden = np.isnan(self.blue)
        if self.maybe_clear_pixels < self.classes.size:
            hidden |= dilate(~to_cells(self.maybe_clear, np.logical_and), 2)
        if self.opaque_cells:
            hidden |= dilate(self.opaque & ~self.scl_snow, 2)
        return ~hidden
