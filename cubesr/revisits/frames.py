"""The dates of one window of a cube, each read at most once and only when wanted."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cubesr.cube.conventions import SCL, SHOWS_GROUND, UNCLASSIFIED, check_reflectance
from cubesr.cube.grid import Window, shape_of, within
from cubesr.cube.pixels import Read

Observation = tuple[NDArray[np.float32], NDArray[np.bool_]]  # (band, y, x) reflectance, and where it is clear


class Frames:
    """Methods take a step of time and a window, in the cube's pixels, that lies inside ``window``."""

    def __init__(self, read: Read, window: Window, bands: Sequence[str], has_scl: bool) -> None:
        self._read, self._window, self._bands, self.has_scl = read, window, bands, has_scl
        self._classes: dict[int, NDArray[np.uint8]] = {}
        self._images: dict[int, Observation] = {}

    def classes(self, step: int, window: Window) -> NDArray[np.uint8]:
        if not self.has_scl:
            return np.full(shape_of(window), UNCLASSIFIED, np.uint8)
        if step not in self._classes:
            self._classes[step] = np.nan_to_num(self._read(SCL, step)).astype(np.uint8, copy=False)
        return self._classes[step][within(window, self._window)]

    def unmasked(self, step: int, window: Window) -> NDArray[np.bool_]:
        """Where the scene classes allow a clear view. This reads no band."""
        return SHOWS_GROUND[self.classes(step, window)]

    def image(self, step: int, window: Window) -> NDArray[np.float32]:
        """(band, y, x) reflectance, clouds and all; 0 where there is no data."""
        return self._load(step)[0][:, *within(window, self._window)]

    def clear(self, step: int, window: Window) -> NDArray[np.bool_]:
        """Where every band has data and nothing is masked."""
        clear = self.unmasked(step, window)
        return clear & self._load(step)[1][within(window, self._window)] if clear.any() else clear

    def observation(self, step: int, window: Window) -> Observation:
        return self.image(step, window), self.clear(step, window)

    def _load(self, step: int) -> Observation:
        if step not in self._images:
            image = np.stack([self._read(band, step) for band in self._bands], dtype=np.float32)
            check_reflectance(image)
            # Zero in every band is Sentinel-2's no-data mark, which survives a division by 10000.
            valid = np.logical_and(np.isfinite(image).all(0), image.any(0))
            image[:, ~valid] = 0
            self._images[step] = image, valid
        return self._images[step]
