"""Multi-temporal cloud detection in one tile: finding each date's references, and reading no more than that takes.

A date's mask depends only on the cube, never on the target.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from cubesr.core.grid import Window, shape_of
from cubesr.revisits.cloud_features import SceneFeatures
from cubesr.revisits.cloud_rules import Reference, find_obscured, find_suspects, may_differ, measure_haze
from cubesr.revisits.frames import Frames, Mask, Observation

# How far a reference may lie, and how many dates are read for it on each side.
_REFERENCE_DAYS, _REFERENCE_DATES = 120, 8
# Views that each cell needs on each side. A hazy one counts half.
_VIEWS = 2


class CloudDetector:
    """The clear pixels of each date in one window. ``days`` is each time step's day, counted from any origin.

    The side that faces day 0 is consulted first. It is usually read anyway, and often settles a date alone.
    """

    def __init__(self, frames: Frames, window: Window, days: NDArray[np.float64]) -> None:
        self.frames, self.window, self._days = frames, window, days
        self.scene: Callable[[int], SceneFeatures] = cache(lambda step: SceneFeatures(frames, window, step))
        self._references: dict[tuple[int, int], Reference] = {}
        self.notes = frames.block.get_notes(window)
        self._clear: dict[tuple[int, bool], Mask] = {}

    def clear(self, step: int, *, quick: bool = False) -> Mask:
        """Where a date has data and shows the ground. The mask is noted for other targets and blocks.

        The ``quick`` test is for dates that are not shown. It takes the SCL as it is, and overlooks wisps under
        100 m, which a network does not copy.
        """
        if (step, quick) not in self._clear:
            masks, key = self.notes.masks, (step, quick)
            if key in masks:
                clear = np.unpackbits(masks[key], 1, shape_of(self.window)[1]).view(bool)
            else:
                scene = self.scene(step)
                clear = scene.maybe_clear & scene.valid if scene.maybe_clear_pixels else scene.maybe_clear
                if self.frames.layers.cloud_bands and np.count_nonzero(clear):
                    clear = clear & ~self._find_obscured(step, quick)
                masks[key] = np.packbits(clear, 1)
            self._clear[step, quick] = clear
        return self._clear[step, quick]

    def observation(self, step: int, *, quick: bool = False) -> Observation:
        return self.frames.image(step, self.window), self.clear(step, quick=quick)

    def overexposed(self, step: int) -> Mask:
        return self.frames.overexposed(step, self.window)

    def list_references(self, step: int, *, both_sides: bool) -> list[int]:
        """The dates that a date is likely to be compared with. This reads no band."""
        directions = self._order_sides(step)[: 1 + both_sides] if self.frames.layers.cloud_bands else ()
        return [other for direction in directions for other in islice(self._neighbours(step, direction), _VIEWS)]

    def haze(self, step: int) -> float:
        """The haze that is too thin to mask: 0 for none, and 1 for as much as would be masked."""
        if not (self.frames.layers.cloud_bands and self.clear(step).any()):
            return 0.0
        return measure_haze(self.scene(step), self._sides(step), self.clear(step))

    def _neighbours(self, step: int, direction: int) -> Iterator[int]:
        """The dates on one side, nearest first, without those that the SCL calls mostly hidden."""
        own, found = self.scene(step), 0
        for other in range(step + direction, len(self._days) if direction > 0 else -1, direction):
            if found == _REFERENCE_DATES or abs(self._days[other] - self._days[step]) > _REFERENCE_DAYS:
                return
            scene, seen = self.scene(other), own.maybe_clear_pixels
            if 2 * (seen if scene.all_ground else np.count_nonzero(scene.maybe_clear & own.maybe_clear)) > seen:
                found += 1
                yield other

    def _order_sides(self, step: int) -> tuple[int, int]:
        return (-1, 1) if self._days[step] > 0 else (1, -1)

    def _sides(self, step: int) -> Iterator[Reference]:
        return (self._side(step, direction) for direction in self._order_sides(step))

    def _side(self, step: int, direction: int) -> Reference:
        if (step, direction) not in self._references:
            self._references[step, direction] = self._find_reference(step, direction)
        return self._references[step, direction]

    def _find_reference(self, step: int, direction: int) -> Reference:
        own = self.scene(step)
        count = np.isnan(own.blue) * np.float32(_VIEWS)
        lacking = count < _VIEWS
        views: list[tuple[SceneFeatures, Mask]] = []
        for scene in map(self.scene, self._neighbours(step, direction)):
            if np.count_nonzero(cells := scene.usable & lacking):
                count += cells * np.float32(0.5) if scene.veiled else cells
                views.append((scene, cells))
            if 0 < scene.opaque_cells < 0.5 * count.size:
                count += ~cells & own.looks_like(scene)  # bright ground that no date will show otherwise
            if np.count_nonzero(lacking := count < _VIEWS) <= 0.1 * count.size:
                break
        return Reference(views, count.shape)

    def _find_obscured(self, step: int, quick: bool) -> Mask:
        scene, radius = self.scene(step), 2 if quick else 1
        has_flags = not quick and scene.scl_obscured.any()
        if not (has_flags or all(may_differ(scene, side, radius) for side in self._sides(step))):
            return scene.scl_obscured
        sides = [self._side(step, direction) for direction in (-1, 1)]
        if quick:
            return scene.scl_obscured | find_suspects(scene, sides)
        nearest = (other for direction in (-1, 1) for other in islice(self._neighbours(step, direction), _VIEWS))
        return find_obscured(scene, sides, map(self.scene, nearest))


class CloudForecast(CloudDetector):
    """What a detector is likely to find, from the SCL alone. It tells which dates to download."""

    def clear(self, step: int, *, quick: bool = False) -> Mask:
        return self.scene(step).maybe_clear

    def overexposed(self, step: int) -> Mask:
        return np.zeros(shape_of(self.window), bool)

    def haze(self, step: int) -> float:
        return 0.0
