"""One tile: the composite that is shown, and the revisits that lend it detail, all co-registered and gap-filled."""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from cubesr.imaging.inpaint import inpaint
from cubesr.imaging.morphology import erode
from cubesr.imaging.register import Detail, Shift, extract_detail, find_shift
from cubesr.imaging.resample import translate
from cubesr.imaging.warp import keep_positive
from cubesr.revisits.clouds import CloudDetector
from cubesr.revisits.frames import Mask, Observation
from cubesr.revisits.ranking import best_first, penalty

# Brightness is matched by a ratio, so that dark water stays dark. The pedestal, in reflectance, keeps it finite.
_PEDESTAL = 0.02
# Pixels this near a mask are not trusted for matching.
_FRINGE_PX = 3
# Sun and atmosphere change a tile's log brightness by at most the first, and one place by the second more than that.
_TILE_LIMIT, _LOCAL_LIMIT = 0.25, 0.15
# A donor is matched in full from the second share of the tile that both dates see, and not at all below the first.
_LEAST_SUPPORT, _FULL_SUPPORT = 0.05, 0.2


class Distances(NamedTuple):
    """Days for each time step, infinite where a date is ruled out."""

    offset: NDArray[np.float64]  # from the result's time, with a sign
    gap: NDArray[np.float64]  # from the target day or period; 0 within it
    own: NDArray[np.float64]  # the handicap of the target's own dates
    donor: NDArray[np.float64]  # ``gap``, of the other dates that may be shown


class Choice(NamedTuple):
    step: int
    score: float
    shift_y: float
    shift_x: float


@dataclass
class Tile:
    stack: NDArray[np.float32]  # (revisit, band, y, x), finite everywhere
    steps: NDArray[np.int_]  # the time step that each pixel shows
    views: NDArray[np.uint8]  # how many revisits saw each pixel; 0 where nothing can be shown
    choices: list[Choice]


def _detail_of(detector: CloudDetector, observation: Observation) -> Detail | None:
    return extract_detail(*observation, detector.frames.layers.bands)


class Anchor:
    """One geometry for a series: a clear date of the tile. Each date's shift to it is found once."""

    def __init__(self, detector: CloudDetector, distances: NDArray[np.float64]) -> None:
        step = next(best_first(detector, distances, showing=False), None)
        self._detail = None if step is None else _detail_of(detector, detector.observation(step))
        self._shifts: dict[int | None, Shift | None] = {step: (0.0, 0.0)}

    def shift(self, detector: CloudDetector, step: int) -> Shift | None:
        if step not in self._shifts:
            self._shifts[step] = find_shift(self._detail, _detail_of(detector, detector.observation(step)))
        return self._shifts[step]


class _Composite:
    """The image that is shown: the leading date, with its holes filled from other dates."""

    def __init__(self, detector: CloudDetector, lead: int, anchor: Anchor | None) -> None:
        self._detector = detector
        shift = anchor and anchor.shift(detector, lead)
        # A lead that does not match the anchor stays where it is, and the other dates must follow it.
        self._anchor = anchor if shift else None
        self.shifts = {lead: shift or (0.0, 0.0)}
        self.image, self.covered = _translate(*detector.observation(lead), self.shifts[lead])
        self.steps = np.full(self.covered.shape, lead)
        # Judged before registration moves any mask, so that neighbouring tiles agree on it.
        self.unseen = ~detector.clear(lead)
        self._registered = {lead: (self.image, self.covered)}

    @cached_property
    def _detail(self) -> Detail | None:
        return _detail_of(self._detector, (self.image, self.covered))

    def register(self, step: int, detector: CloudDetector) -> Observation:
        """A date's image and clear mask, moved onto the composite."""
        if step not in self._registered:
            observation = detector.observation(step)
            shift = self._anchor and self._anchor.shift(self._detector, step)
            self.shifts[step] = shift or find_shift(self._detail, _detail_of(self._detector, observation)) or (0.0, 0.0)
            self._registered[step] = _translate(*observation, self.shifts[step])
        return self._registered[step]

    def extend(self, step: int, *, match: bool) -> None:
        (image, clear), seen = self.register(step, self._detector), self._detector.clear(step)
        if match:
            self.image = fill_holes(self.image, self.covered, image, clear, shown=True)
        else:
            self.image = np.where(self.covered, self.image, image)
        self.steps[~self.covered & (clear | seen)] = step
        self.covered = self.covered | clear | seen
        self.unseen &= ~seen
        vars(self).pop("_detail", None)


def _translate(image: NDArray[np.float32], clear: Mask, shift: Shift) -> Observation:
    if not any(shift):
        return image, clear
    filled, nearest = inpaint(image, clear), np.round(shift) * -1
    moved = translate(filled, shift)
    if moved.min() < 0:  # the kernel rings beside bright pixels
        moved = keep_positive(moved, ndimage.shift(filled, (0, *nearest), order=0, mode="nearest"))
    return moved, clear if clear.all() else ndimage.shift(clear, nearest, order=0, mode="nearest")


def fill_holes(
    image: NDArray[np.float32], clear: Mask, donor: NDArray[np.float32], donor_clear: Mask, *, shown: bool
) -> NDArray[np.float32]:
    """``image`` where it is clear, and elsewhere ``donor``, brought to its brightness.

    A donor that is ``shown`` stays as it is unless enough of both is clear. In a lender, a seam would do more harm.
    """
    if clear.all():
        return image
    compared = erode(clear & donor_clear, _FRINGE_PX)
    support = np.interp(compared.mean(), (_LEAST_SUPPORT, _FULL_SUPPORT), (0, 1)) if shown else compared.any()
    if not support:
        return np.where(clear, image, donor)
    lifted = np.maximum(donor + _PEDESTAL, _PEDESTAL / 2)
    ratio = np.log(np.maximum(image + _PEDESTAL, _PEDESTAL / 2) / lifted)
    samples = ratio[:, compared]
    median = np.median(samples[:, :: max(samples.shape[1] // 2000, 1)], axis=1)[:, None, None]
    local = inpaint(np.clip(ratio - median, -_LOCAL_LIMIT, _LOCAL_LIMIT), compared)
    gain = np.expm1(np.float32(support) * (median.clip(-_TILE_LIMIT, _TILE_LIMIT) + local))
    return np.where(clear, image, keep_positive(donor + lifted * gain, donor))


def compose_tile(detector: CloudDetector, distances: Distances, n: int, anchor: Anchor | None) -> Tile | None:
    """The ``n`` best revisits of a tile, or None if no date that may be shown sees any of it.

    The tile takes the geometry of ``anchor``, or without one that of its leading date.
    """
    if (lead := next(best_first(detector, distances.own, showing=True), None)) is not None:
        lending = np.abs(distances.offset - distances.offset[lead])
    elif (lead := next(best_first(detector, distances.donor, showing=True), None)) is not None:
        lending = distances.gap
    else:
        return None
    composite = _Composite(detector, lead, anchor)
    # The target's own dates are shown as they were measured, and as few as can be: each sees the most of what is left.
    own, unseen = np.where(np.isfinite(distances.own), lending / 10, np.inf), composite.unseen
    while (step := next(best_first(detector, own, showing=True, wanted=unseen, among=unseen), None)) is not None:
        composite.extend(step, match=False)
    for step in best_first(detector, distances.donor, showing=True, wanted=unseen):
        composite.extend(step, match=True)

    quick = detector.for_lenders()
    lenders = list(islice((step for step in best_first(quick, lending, showing=False) if step != lead), n - 1))
    shown = inpaint(composite.image, composite.covered)
    stack = np.empty((n, *shown.shape), np.float32)
    stack[0], stack[1 + len(lenders) :] = shown, shown
    for slot, step in enumerate(lenders, 1):
        stack[slot] = fill_holes(*composite.register(step, quick), shown, composite.covered, shown=False)

    views = np.sum([detector.clear(lead), *map(quick.clear, lenders)], axis=0, dtype=np.uint8).clip(1) * ~unseen
    choices = [
        Choice(step, lending[step] + penalty(quick, step, showing=False, exact=True), *composite.shifts[step])
        for step in (lead, *lenders)
    ]
    return Tile(stack, composite.steps, views, choices)
