"""Which dates a tile shows, and which lend it detail. Masks alone decide that, before any image is moved."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cubesr.imaging.resample import Shift
from cubesr.revisits.clouds import CloudDetector
from cubesr.revisits.frames import Mask, Observation
from cubesr.revisits.ranking import best_first, lending_penalty


class Distances(NamedTuple):
    """Days for each time step, infinite where a date is ruled out."""

    offset: NDArray[np.float64]  # from the result's time, with a sign
    gap: NDArray[np.float64]  # from the target day or period; 0 within it
    own: NDArray[np.float64]  # the handicap of the target's own dates
    donor: NDArray[np.float64]  # ``gap``, of the other dates that may be shown


class Choice(NamedTuple):
    """One revisit of a tile, as a selection's tables list it."""

    step: int
    score: float
    shift_y: float
    shift_x: float


class Dates(NamedTuple):
    """The time steps of one tile."""

    lead: int
    donors: dict[int, bool]  # that fill the lead's holes in turn, and whether each is matched to its brightness
    revisits: dict[int, float]  # the lead and then the lenders, with their scores
    unseen: Mask  # by the lead and all donors

    @property
    def shown(self) -> list[int]:
        return [self.lead, *self.donors]

    @property
    def steps(self) -> list[int]:
        return list(dict.fromkeys([*self.shown, *self.revisits]))


def find_lead(detector: CloudDetector, distances: Distances) -> int | None:
    """The best of the target's own dates, or else of the others that may be shown."""
    for among in (distances.own, distances.donor):
        for step, _ in best_first(detector, among, showing=True):
            return step
    return None


def choose_dates(detector: CloudDetector, distances: Distances, n: int) -> Dates | None:
    """For ``n`` revisits. None if no date that may be shown sees any of the tile."""
    if (lead := find_lead(detector, distances)) is None:
        return None
    lending = distances.gap if distances.gap[lead] else np.abs(distances.offset - distances.offset[lead])
    donors, unseen = {}, ~detector.clear(lead)
    # The target's own dates are shown as they were measured, and as few as can be: each sees the most of what is left.
    own = np.where(np.isfinite(distances.own), lending / 10, np.inf)
    while best := next(best_first(detector, own, showing=True, wanted=unseen, among=unseen), None):
        donors[best[0]] = False
        unseen &= ~detector.clear(best[0])
    for step, _ in best_first(detector, distances.donor, showing=True, wanted=unseen):
        donors[step] = True
        unseen &= ~detector.clear(step)
    revisits = {lead: lending[lead] + lending_penalty(detector, lead, detector.clear(lead))}
    others = np.where(np.arange(len(lending)) == lead, np.inf, lending)
    return Dates(lead, donors, revisits | dict(islice(best_first(detector, others, showing=False), n - 1)), unseen)


class Anchor:
    """One geometry for a series: a clear date of the tile. Each date's shift to it is found once."""

    def __init__(self, detector: CloudDetector, distances: NDArray[np.float64]) -> None:
        step, _ = next(best_first(detector, distances, showing=False), (None, 0))
        self.observation = None if step is None else detector.observation(step, quick=True)
        self.shifts = detector.notes.anchor_shifts
        if step is not None:
            self.shifts[step] = 0.0, 0.0


@dataclass
class Tile:
    """The pixels of a tile's dates, and what compositing finds out about them."""

    dates: Dates
    observations: dict[int, Observation]
    coarse: dict[int, NDArray[np.float32]]  # of the dates whose coarse bands are wanted
    export_kernels: dict[int, NDArray[np.uint8]]  # of the dates that are shown, if there is such a layer
    views: NDArray[np.uint8]  # how many revisits saw each pixel; 0 where nothing can be shown
    anchor: Anchor | None
    unanchored: dict[int, Observation]  # the dates whose shift to the anchor is not known yet
    shifts: dict[int, Shift]  # against the lead, as far as they are known
    fills: dict[int, Mask] = field(default_factory=dict)  # the pixels that each donor shows

    @classmethod
    def gather(
        cls, detector: CloudDetector, dates: Dates, anchor: Anchor | None, coarse: Sequence[int], has_kernel: bool
    ) -> "Tile":
        frames, window, shown = detector.frames, detector.window, dates.shown
        frames.block.prefetch(coarse, frames.layers.coarse_bands)
        masks = [detector.clear(step, quick=step != dates.lead) for step in dates.revisits]
        unknown = [step for step in dates.steps if anchor and anchor.observation and step not in anchor.shifts]
        return cls(
            dates,
            {step: detector.observation(step, quick=step not in shown) for step in dates.steps},
            {step: frames.coarse_image(step, window) for step in coarse if frames.layers.coarse_bands},
            {step: frames.export_kernel(step, window) for step in shown if has_kernel},
            np.maximum(sum(mask.view(np.uint8) for mask in masks), 1) * ~dates.unseen,
            anchor,
            # By one kind of mask, so that a shift does not depend on which target asks first.
            {step: detector.observation(step, quick=True) for step in unknown},
            detector.notes.shifts.setdefault((dates.lead, *dates.donors.items()), {}),
        )

    @property
    def layout(self) -> tuple[object, ...]:
        """Tiles that are alike in this can be composited as one batch."""
        return self.views.shape, len(self.dates.revisits), *self.dates.donors.values()

    @property
    def anchor_shift(self) -> Shift:
        """The lead's. One that does not match the anchor stays where it is."""
        return (self.anchor and self.anchor.shifts.get(self.dates.lead)) or (0.0, 0.0)

    @property
    def choices(self) -> list[Choice]:
        return [Choice(step, score, *self.shifts[step]) for step, score in self.dates.revisits.items()]
