"""Selection, registration and imputation of one tile."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from cubesr.core.grid import Window
from cubesr.imaging.inpaint import inpaint
from cubesr.imaging.register import Detail, Shift, detail_of, find_shift
from cubesr.imaging.resample import translate
from cubesr.revisits.anchor import Anchor
from cubesr.revisits.frames import Frames, Observation
from cubesr.revisits.fringe import missed_fringe
from cubesr.revisits.impute import fill
from cubesr.revisits.ranking import Ranking

# Dates that a cloudy image is compared with, to find the rims of its clouds.
_WITNESSES = 3


class Choice(NamedTuple):
    step: int
    score: float
    shift_y: float
    shift_x: float


@dataclass
class Tile:
    stack: NDArray[np.float32]  # (revisit, band, y, x), finite everywhere
    quality: dict[str, NDArray[Any]]  # the QUALITY layers; the mosaic marks where clear_revisits is 0
    choices: list[Choice]


class _Composite:
    """The image that is shown: the leading date, with its holes filled from other dates."""

    def __init__(
        self, frames: Frames, window: Window, lead: int, trusted: NDArray[np.bool_], anchor: Anchor | None
    ) -> None:
        self.frames, self.window = frames, window
        shift = anchor and anchor.shift(frames, lead)
        # A lead that does not match the anchor stays where it is, and the other dates must follow it.
        self._anchor = anchor if shift else None
        self.shifts = {lead: shift or (0.0, 0.0)}
        self.image, self.covered = _moved(frames.image(lead, window), trusted, self.shifts[lead])
        self.steps = np.full(self.covered.shape, lead)
        # Judged before registration moves any mask, so that neighbouring tiles agree on it.
        self.unseen = ~trusted
        self._aligned = {lead: (self.image, self.covered)}

    @cached_property
    def _detail(self) -> Detail | None:
        return detail_of(self.image, self.covered)

    def aligned(self, step: int) -> Observation:
        """A date's image and clear mask, registered to the composite."""
        if step not in self._aligned:
            image, clear = self.frames.observation(step, self.window)
            shift = self._anchor and self._anchor.shift(self.frames, step)
            self.shifts[step] = shift or find_shift(self._detail, detail_of(image, clear)) or (0.0, 0.0)
            self._aligned[step] = _moved(image, clear, self.shifts[step])
        return self._aligned[step]

    def extend(self, step: int) -> None:
        image, clear = self.aligned(step)
        seen = self.frames.clear(step, self.window)
        self.image = fill(self.image, self.covered, image, clear)
        self.steps[~self.covered & (clear | seen)] = step
        self.covered = self.covered | clear | seen
        self.unseen &= ~seen
        vars(self).pop("_detail", None)


def _moved(image: NDArray[np.float32], clear: NDArray[np.bool_], shift: Shift) -> Observation:
    if not any(shift):
        return image, clear
    mask = clear if clear.all() else ndimage.shift(clear, np.round(shift) * -1, order=0, mode="nearest")
    return translate(inpaint(image, clear), shift), mask


def compose_tile(
    frames: Frames, window: Window, days: NDArray[np.float64], on_target: list[int], n: int, anchor: Anchor | None
) -> Tile | None:
    """The ``n`` best revisits of a tile, or None if no date sees any of it.

    ``days`` holds each step's distance from the target, and ``on_target`` the steps on the target's day.
    The tile takes the geometry of ``anchor``, or without one that of the date that it shows.
    """
    ranking = Ranking(frames, window, days)
    lead = next((step for step in on_target if frames.clear(step, window).any()), None)
    if lead is None and (lead := next(ranking.best_first(showing=True), None)) is None:
        return None
    chosen = [lead, *islice((step for step in ranking.best_first(showing=False) if step != lead), n - 1)]

    witnesses = (frames.observation(step, window) for step in ranking.best_first(showing=True) if step != lead)
    fringe = missed_fringe(
        frames.observation(lead, window), frames.classes(lead, window), islice(witnesses, _WITNESSES)
    )
    trusted = frames.clear(lead, window) & ~fringe
    composite = _Composite(frames, window, lead, trusted, anchor)
    for step in chain(on_target, ranking.best_first(showing=True, wanted=composite.unseen)):
        if step != lead and (frames.clear(step, window) & composite.unseen).any():
            composite.extend(step)
    shown = inpaint(composite.image, composite.covered)
    stack = np.empty((n, *shown.shape), np.float32)
    stack[0], stack[len(chosen) :] = shown, shown
    for slot, step in enumerate(chosen[1:], 1):
        stack[slot] = fill(*composite.aligned(step), shown, composite.covered)

    hidden = ~np.isin(composite.steps, on_target or [lead])
    count = np.sum([trusted, *(frames.clear(step, window) for step in chosen[1:])], axis=0, dtype=np.uint8)
    quality: dict[str, NDArray[Any]] = {
        "target_hidden": hidden,
        "clear_revisits": np.maximum(count, ~composite.unseen),
        "days_from_target": days[composite.steps],
    }
    return Tile(stack, quality, [Choice(step, ranking.score(step), *composite.shifts[step]) for step in chosen])
