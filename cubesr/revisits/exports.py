"""The dates of an export, restored tile by tile: on the cube's grid, or on Sentinel-2's own."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cubesr.core.grid import Window, shape_of
from cubesr.io.exports import Export, Finding, Patch
from cubesr.revisits.frames import Block, Frames, Mask, Plane


class _Tile(NamedTuple):
    """One tile's patch of the export, and what is known of its dates."""

    window: Window
    patch: Patch
    findings: dict[int, Finding]
    images: dict[int, NDArray[np.float32]]


class RestoredFrames(Frames):
    """On the cube's grid. Dates that were warped by nearest neighbour are warped again, smoothly.

    Clouds are found in the pixels as they are, so that they are those of ``cloud_mask``.
    """

    def __init__(self, block: Block, export: Export) -> None:
        super().__init__(block)
        self._given, self._export = Frames(block), export
        self._last: _Tile | None = None

    def _make_patch(self, window: Window) -> Patch:
        return Patch(self._export, self._export.grid.part(window), window)

    def _tile(self, window: Window) -> _Tile:
        """Tiles are worked on one after the other, so only the last is kept."""
        if self._last is None or self._last.window != window:
            self._last = _Tile(window, self._make_patch(window), {}, {})
        return self._last

    def judge(self, step: int, window: Window) -> Finding:
        _, patch, findings, _ = self._tile(window)
        if step not in findings:
            bands = self.layers.image_bands
            plane = self._given.band("red" if "red" in bands else bands[0], step, patch.window)
            findings[step] = patch.judge(np.where(self._given.valid(step, patch.window), plane, np.nan))
        return findings[step]

    def _restore(self, step: int, window: Window) -> NDArray[np.float32]:
        """All of the layers' ``image_bands``, with 0 where there is no data."""
        _, patch, _, images = self._tile(window)
        if step not in images:
            given = np.stack([self._given.band(role, step, patch.window) for role in self.layers.image_bands])
            restored = patch.restore(given, self._given.valid(step, patch.window), self.judge(step, window))
            images[step] = restored * self.valid(step, window)
        return images[step]

    def image(self, step: int, window: Window) -> NDArray[np.float32]:
        if self.judge(step, window).is_nearest:
            return self._restore(step, window)[: len(self.layers.bands)]
        return super().image(step, window)

    def _restore_coarse(self, role: str, step: int, window: Window) -> Plane:
        patch = self._tile(window).patch
        given = self._given.coarse_band(role, step, patch.window)
        return patch.restore(given[None], ~np.isnan(given), self.judge(step, window))[0]

    def coarse_band(self, role: str, step: int, window: Window) -> Plane:
        given = super().coarse_band(role, step, window)
        if self.judge(step, window).is_nearest:
            return np.where(np.isnan(given), np.nan, self._restore_coarse(role, step, window))
        return given

    def export_kernel(self, step: int, window: Window) -> NDArray[np.uint8]:
        return np.maximum(super().export_kernel(step, window), np.uint8(self.judge(step, window).code))


class NativeFrames(RestoredFrames):
    """On Sentinel-2's own grid in ``zone``, from the cube's pixels within ``bounds``. The rest is no-data."""

    def __init__(self, block: Block, export: Export, zone: int, bounds: Window) -> None:
        super().__init__(block, export)
        self.grid, self._zone, self._bounds = export.cover(zone), zone, bounds
        # Cloud masks and anchors hold for one grid only.
        self.block = block.on_other_grids.setdefault(f"{zone} {bounds}", block.copy())

    def _make_patch(self, window: Window) -> Patch:
        return Patch(self._export, self.grid.part(window), self._bounds)

    def _take(self, read: Callable[[int, Window], NDArray[Any]], step: int, window: Window) -> NDArray[Any]:
        """What ``read`` gives on the cube's grid, by nearest neighbour."""
        patch = self._tile(window).patch
        layer = read(step, patch.window)
        return patch.take(layer, Finding(zone=self._zone)) if layer.size else np.zeros(shape_of(window), layer.dtype)

    def classes(self, step: int, window: Window) -> NDArray[np.uint8]:
        return self._take(self._given.classes, step, window)

    def valid(self, step: int, window: Window) -> Mask:
        return self._take(self._given.valid, step, window)

    def overexposed(self, step: int, window: Window) -> Mask:
        return self._take(self._given.overexposed, step, window)

    def coarse_band(self, role: str, step: int, window: Window) -> Plane:
        has_data = self._take(lambda *at: ~np.isnan(self._given.coarse_band(role, *at)), step, window)
        return np.where(has_data, self._restore_coarse(role, step, window), np.nan)

    def image(self, step: int, window: Window) -> NDArray[np.float32]:
        return self._restore(step, window)[: len(self.layers.bands)]

    def band(self, role: str, step: int, window: Window) -> Plane:
        if role not in (roles := self.layers.image_bands):
            return self._take(partial(self._given.band, role), step, window)
        return self._restore(step, window)[roles.index(role)]

    def export_kernel(self, step: int, window: Window) -> NDArray[np.uint8]:
        return np.maximum(self._take(self._given.export_kernel, step, window), np.uint8(self.judge(step, window).code))
