"""The dates of one window of a cube, each read at most once and only when wanted."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubesr.blocks.cache import shared_cache
from cubesr.blocks.windows import Read
from cubesr.core.cube import SCL, UNCLASSIFIED
from cubesr.core.grid import Window, relative_window, shape_of
from cubesr.core.nodata import valid_pixels
from cubesr.core.values import BRIGHTEST_GROUND, check_reflectance, classes_of, shows_ground

Observation = tuple[NDArray[np.float32], NDArray[np.bool_]]  # (band, y, x) reflectance, and where it is clear
# Pixels that a block keeps for its next target: 16 dates of a full block, about 400 MB, and more of a smaller one.
_KEPT_PIXELS = 16 * 1184**2


class Block:
    """What the targets of one window share: the pixels that were last read, and what registration found."""

    def __init__(self, read: Read, window: Window, bands: Sequence[str], has_scl: bool) -> None:
        self.read, self.window, self.bands, self.has_scl = read, window, bands, has_scl
        dates = max(_KEPT_PIXELS // math.prod(shape_of(window)), 1)
        self.image, self.classes = shared_cache(_read_image, dates), shared_cache(_read_classes, 4 * dates)
        self.anchors: dict[tuple[int, int], Any] = {}  # by tile

    def __reduce__(self) -> tuple[Any, ...]:
        """Another worker starts with nothing remembered."""
        return Block, (self.read, self.window, self.bands, self.has_scl)


def _read_classes(step: int, read: Read) -> NDArray[np.uint8]:
    return classes_of(read(SCL, step))


def _read_image(step: int, read: Read, bands: Sequence[str]) -> Observation:
    image = np.stack([read(band, step) for band in bands], dtype=np.float32)
    lowest, highest = image.min(), image.max()
    if 0 < lowest <= highest <= BRIGHTEST_GROUND:
        return image, np.ones(image.shape[1:], bool)
    check_reflectance(image)
    # Zero in every band is Sentinel-2's no-data mark, which survives a division by 10000.
    valid = np.logical_and(valid_pixels(image), image.any(0))
    np.copyto(image, 0, where=~valid)
    return image, valid


class Frames:
    """One task's view of a block. Methods take a step of time and a window, in the cube's pixels, inside it."""

    def __init__(self, block: Block) -> None:
        self._window, self.has_scl = block.window, block.has_scl
        classes = self._classes = cache(lambda step: block.classes(step, block.read))
        self._unmasked = cache(lambda step: shows_ground(classes(step)))
        self._load: Callable[[int], Observation] = cache(lambda step: block.image(step, block.read, block.bands))

    def classes(self, step: int, window: Window) -> NDArray[np.uint8]:
        if not self.has_scl:
            return np.full(shape_of(window), UNCLASSIFIED, np.uint8)
        return self._classes(step)[relative_window(window, self._window)]

    def unmasked(self, step: int, window: Window) -> NDArray[np.bool_]:
        """Where the scene classes allow a clear view. This reads no band."""
        if not self.has_scl:
            return np.ones(shape_of(window), bool)
        return self._unmasked(step)[relative_window(window, self._window)]

    def image(self, step: int, window: Window) -> NDArray[np.float32]:
        """(band, y, x) reflectance, clouds and all; 0 where there is no data."""
        return self._load(step)[0][:, *relative_window(window, self._window)]

    def clear(self, step: int, window: Window) -> NDArray[np.bool_]:
        """Where every band has data and nothing is masked."""
        clear = self.unmasked(step, window)
        return clear & self._load(step)[1][relative_window(window, self._window)] if clear.any() else clear

    def observation(self, step: int, window: Window) -> Observation:
        return self.image(step, window), self.clear(step, window)
