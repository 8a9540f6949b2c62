"""The dates of one window of a cube, each read at most once and only when it is needed."""

import math
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import cachetools
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.blocks.cache import make_shared_cache
from cubesr.blocks.windows import Read, downloads, prefetch
from cubesr.core.bands import SCL
from cubesr.core.cube import AS_GIVEN, EXPORT_KERNEL
from cubesr.core.grid import Grid, Window, relative_window, shape_of
from cubesr.core.nodata import find_nodata, get_marker
from cubesr.core.radiometry import BRIGHTEST_GROUND, check_reflectance, decode_band
from cubesr.core.scl import decode_scl, shows_ground
from cubesr.imaging.coarse import restore_pixels
from cubesr.imaging.resample import Shift
from cubesr.sensors import RGBN, SENTINEL2

Mask = NDArray[np.bool_]
Plane = NDArray[np.float32]
Observation = tuple[NDArray[np.float32], Mask]  # (band, y, x) reflectance, and where it is usable
# Pixels that a block keeps for its next target: 16 dates of a full block, about 400 MB, and more of a smaller one.
_CACHED_PIXELS = 16 * 1184**2
_CLOUD_BANDS, _SWIR = ("red", "blue", "nir"), ("swir16", "swir22")
# Finer imagery is mostly aerial and in display values, which the rules for clouds do not fit.
_FINEST_SATELLITE_M = 7
_NOTED_TILES = 256  # of about 40 kB for one target
_OVEREXPOSED = 0.8
_CLASSES_AHEAD = 12  # dates on each side whose SCL is fetched along with one that is read
_IMAGES_AHEAD = 3  # likewise for the bands of a date that was not foreseen
USER_MASK = "user_mask"


@dataclass(frozen=True)
class Layers:
    """The variables of a cube that selection reads."""

    bands: tuple[str, ...]  # to select
    cloud_bands: tuple[str, ...] = ()  # that cloud detection compares; none switches it off
    swir_bands: tuple[str, ...] = ()  # read only where a pixel is in doubt
    has_scl: bool = False
    has_mask: bool = False
    has_export_kernel: bool = False  # as found when files were opened
    marker: float | None = None  # the bands' declared no-data value
    coarse_bands: tuple[str, ...] = ()  # of 20 m, which follow what the others decide

    @classmethod
    def of(
        cls, cube: xr.Dataset, bands: Sequence[str], *, detect_clouds: bool, coarse_bands: Sequence[str] = ()
    ) -> "Layers":
        grid = Grid.of(cube)
        is_satellite = SCL in cube or (grid.pixel_m or max(grid.ground_m)) >= _FINEST_SATELLITE_M
        detects = detect_clouds and is_satellite and "blue" in cube and "red" in cube
        cloud, swir = (tuple(role for role in roles if detects and role in cube) for roles in (_CLOUD_BANDS, _SWIR))
        has_kernel = EXPORT_KERNEL in cube.variables and cube[EXPORT_KERNEL].dims == cube[bands[0]].dims
        marker, coarse = get_marker(cube, bands[0]), tuple(role for role in coarse_bands if role in cube)
        return cls(tuple(bands), cloud, swir, SCL in cube, USER_MASK in cube, has_kernel, marker, coarse)

    @property
    def image_bands(self) -> tuple[str, ...]:
        """Those that are read together, ``bands`` first."""
        return tuple(dict.fromkeys(self.bands + self.cloud_bands))

    @property
    def mask_names(self) -> list[str]:
        return [SCL] * self.has_scl + [USER_MASK] * self.has_mask

    @property
    def names(self) -> list[str]:
        bands = *self.image_bands, *self.swir_bands, *self.coarse_bands
        return list(dict.fromkeys([*bands, *self.mask_names, *[EXPORT_KERNEL] * self.has_export_kernel]))


@dataclass
class TileNotes:
    """What is slow to find out about a tile, and is the same whichever task asks."""

    masks: dict[tuple[int, bool], NDArray[np.uint8]] = field(default_factory=dict)  # by time step and test, as bits
    shifts: dict[object, dict[int, Shift]] = field(default_factory=dict)  # by what is shown, and time step
    anchor_shifts: dict[int, Shift | None] = field(default_factory=dict)


class RecentTiles:
    """Notes on the tiles that a process last worked on. Those on a block's edge serve its neighbours too."""

    def __init__(self) -> None:
        self.get = cachetools.cached(cachetools.LRUCache(_NOTED_TILES), lock=threading.Lock())(lambda _: TileNotes())

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentTiles, ()


class Block:
    """What the targets of one window share: the pixels that were last read, cloud masks and shifts."""

    def __init__(
        self, read: Read, window: Window, layers: Layers, dates: int, recent: RecentTiles | None = None, parts: int = 1
    ) -> None:
        self.read, self.window, self.layers, self.dates, self._parts = read, window, layers, dates, parts
        kept = max(_CACHED_PIXELS // (parts * math.prod(shape_of(window))), 1)
        self.image, self.classes = make_shared_cache(_read_image, kept), make_shared_cache(_read_classes, 4 * kept)
        self._recent, self._notes = recent or RecentTiles(), dict[str, TileNotes]()
        self.anchors: dict[tuple[int, int], Any] = {}  # by tile
        self.on_other_grids: dict[str, Block] = {}  # for their masks and anchors
        self._classes_fetched: set[int] = set()
        self._images_fetched: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another worker starts with empty caches."""
        return Block, (self.read, self.window, self.layers, self.dates, None, self._parts)

    def copy(self) -> "Block":
        """With empty caches."""
        return Block(self.read, self.window, self.layers, self.dates)

    def get_notes(self, tile: Window) -> TileNotes:
        return self._notes.setdefault(str(tile), self._recent.get(str(tile)))

    def prefetch(self, steps: Iterable[int], names: Sequence[str]) -> None:
        if names:
            prefetch(self.read, names, steps)

    def prefetch_images(self, steps: Sequence[int]) -> None:
        self.prefetch(steps, self.layers.image_bands)
        self._images_fetched.update(steps)

    def prefetch_around(self, step: int) -> None:
        """A date that was not foreseen means cloud that the SCL missed, so its neighbours will be wanted too."""
        if downloads(self.read) and step not in self._images_fetched:
            near = set(range(max(step - _IMAGES_AHEAD, 0), min(step + _IMAGES_AHEAD + 1, self.dates)))
            others = sorted(near - self._images_fetched - {step})
            self.prefetch_images(
                [step, *(n for n in others if shows_ground(self.classes(n, self)[::8, ::8]).mean() > 0.5)]
            )

    def prefetch_classes(self, step: int) -> None:
        """Those of a date and of the dates around it, which are small and will soon be wanted."""
        if step not in self._classes_fetched:
            steps = range(max(step - _CLASSES_AHEAD, 0), min(step + _CLASSES_AHEAD + 1, self.dates))
            self.prefetch(steps, self.layers.mask_names)
            self._classes_fetched.update(steps)


class _Date(NamedTuple):
    image: NDArray[np.float32]  # of the layers' ``image_bands``; 0 where there is no data
    valid: Mask
    overexposed: Mask


def _read_classes(step: int, block: Block) -> NDArray[np.uint8]:
    block.prefetch_classes(step)
    if block.layers.has_scl:
        classes = decode_scl(block.read(SCL, step))
    else:
        classes = np.broadcast_to(np.uint8(SENTINEL2.mask.unclassified), shape_of(block.window))
    return np.where(block.read(USER_MASK, step), 0, classes) if block.layers.has_mask else classes


def _read_image(step: int, block: Block) -> _Date:
    bands = block.layers.image_bands
    block.prefetch_around(step)
    image = np.stack([block.read(band, step) for band in bands], dtype=np.float32)
    highest, valid = image.max((1, 2)), np.ones(image.shape[1:], bool)
    if not (image.min() > 0 and 0.01 < highest.max() <= BRIGHTEST_GROUND):
        check_reflectance(image)
        roles = [band for band in bands if band in RGBN] or bands
        nodata = find_nodata([image[bands.index(role)] for role in roles], block.layers.marker, scale=1, roles=roles)
        nodata |= ~np.isfinite(image).all(0)
        np.copyto(image, 0, where=nodata)
        valid = ~nodata
    overexposed = np.zeros_like(valid)
    for band in np.flatnonzero(~(highest[: len(block.layers.bands)] <= _OVEREXPOSED)):
        overexposed |= image[band] > _OVEREXPOSED
    return _Date(image, valid, overexposed)


class Frames:
    """One task's view of a block. Methods take a time step and a window, in the cube's pixels, inside the block."""

    def __init__(self, block: Block) -> None:
        self.block, self.layers = block, block.layers
        self._classes = cache(lambda step: block.classes(step, block))
        self._image = cache(lambda step: block.image(step, block))
        self._read = cache(block.read)

    def classes(self, step: int, window: Window) -> NDArray[np.uint8]:
        """The scene classification. It is unclassified without an SCL, and no-data under the user's mask."""
        return self._classes(step)[relative_window(window, self.block.window)]

    def image(self, step: int, window: Window) -> NDArray[np.float32]:
        """(band, y, x) reflectance of the bands to select, clouds and all; 0 where there is no data."""
        return self._image(step).image[: len(self.layers.bands), *relative_window(window, self.block.window)]

    def valid(self, step: int, window: Window) -> Mask:
        return self._image(step).valid[relative_window(window, self.block.window)]

    def overexposed(self, step: int, window: Window) -> Mask:
        """The pixels that pass 0.8 in any of the bands to select."""
        return self._image(step).overexposed[relative_window(window, self.block.window)]

    def coarse_band(self, role: str, step: int, window: Window) -> Plane:
        """With NaN where it has no data, whatever the other bands have."""
        given = self._read(role, step)[relative_window(window, self.block.window)]
        check_reflectance(given[None])
        others = [band for band in self.layers.image_bands if band in RGBN]
        return decode_band(
            given, 1, 0, self.layers.marker, lambda: [self.band(band, step, window) for band in others], [role, *others]
        )

    def coarse_image(self, step: int, window: Window) -> NDArray[np.float32]:
        """(band, y, x), with each of their own pixels as a block of 2 x 2."""
        return restore_pixels(np.stack([self.coarse_band(role, step, window) for role in self.layers.coarse_bands]))

    def band(self, role: str, step: int, window: Window) -> Plane:
        roles = self.layers.image_bands
        plane = self._image(step).image[roles.index(role)] if role in roles else self._read(role, step)
        return plane[relative_window(window, self.block.window)]

    def export_kernel(self, step: int, window: Window) -> NDArray[np.uint8]:
        if not self.layers.has_export_kernel:
            return np.full(shape_of(window), AS_GIVEN, np.uint8)
        codes = self._read(EXPORT_KERNEL, step)[relative_window(window, self.block.window)]
        return np.asarray(np.nan_to_num(codes), np.uint8)
