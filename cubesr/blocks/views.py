"""Chunks that are not computed yet, and of which any box can be computed by itself.

Slicing, joining and elementwise functions pass a request for a box on to their inputs, so that it reaches the source
as small as it was.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[range, ...]  # not empty, in steps of 1
Pending = Callable[[], NDArray[Any]]


def to_slices(box: Box, outer: Box | None = None) -> tuple[slice, ...]:
    """``box`` as an index into an array that holds ``outer``, or by default everything."""
    starts = [span.start for span in outer] if outer else [0] * len(box)
    return tuple(slice(span.start - start, span.stop - start) for span, start in zip(box, starts, strict=True))


def _volume(box: Box) -> int:
    return math.prod(map(len, box))


def join_boxes(boxes: Sequence[Box]) -> Sequence[Box]:
    """As the one box around them, if they lie together."""
    hull = tuple(range(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*boxes, strict=True))
    return [hull] if _volume(hull) <= sum(map(_volume, boxes)) else boxes


class Request:
    """One read. All its boxes are planned before any is computed, so that adjacent ones are fetched together."""

    def __init__(self) -> None:
        self._planned: dict[tuple[View, Box], Pending] = {}
        self._boxes: dict[Hashable, list[Box]] = defaultdict(list)
        self._fetched: dict[Hashable, NDArray[Any]] = {}

    def plan(self, view: "View", box: Box) -> Pending:
        if (view, box) not in self._planned:
            self._planned[view, box] = cache(view.plan(box, self))
        return self._planned[view, box]

    def plan_fetch(self, key: Hashable, box: Box, fetch: Callable[[Box], NDArray[Any]]) -> Pending:
        """``fetch(box)``, as part of one call for all boxes of the same image under ``key``, if they lie together."""
        image = key, box[:-2]
        self._boxes[image].append(box)

        def compute() -> NDArray[Any]:
            hull, *others = join_boxes(self._boxes[image])
            if others:
                return fetch(box)
            if image not in self._fetched:
                self._fetched[image] = fetch(hull)
            return self._fetched[image][to_slices(box, hull)]

        return compute

    def compute(self, view: "View", box: Box) -> NDArray[Any]:
        with closing(self):
            return self.plan(view, box)()

    def close(self) -> None:
        """The plans refer back to this object, and their pixels must not wait for the garbage collector."""
        self._planned.clear()
        self._fetched.clear()


class View(ABC):
    ndim: int

    @abstractmethod
    def length(self, axis: int) -> int:
        """Asked one axis at a time, since a chunk may have to be computed to tell."""

    @abstractmethod
    def plan(self, box: Box, request: Request) -> Pending:
        """A function that computes ``box``."""


@dataclass(eq=False)
class IndexView(View):
    """``base[index]``, where the index has an entry for each axis."""

    base: View
    index: Sequence[Any]

    @staticmethod
    def accepts(base: View, index: object) -> bool:
        """Slices, either with integers and None or with one array of positions."""
        if not isinstance(index, tuple) or not any(isinstance(entry, slice) for entry in index):
            return False
        if sum(entry is not None for entry in index) != base.ndim:
            return False
        others = [entry for entry in index if not isinstance(entry, slice)]
        if len(others) == 1 and isinstance(others[0], np.ndarray):
            return others[0].ndim == 1 and others[0].dtype.kind in "iu"
        return all(entry is None or type(entry) is int for entry in others)

    def __post_init__(self) -> None:
        axes = iter(range(len(self.index)))
        self._entries = [(None if entry is None else next(axes), entry) for entry in self.index]
        self._kept = [(axis, entry) for axis, entry in self._entries if not isinstance(entry, int)]
        self.ndim = len(self._kept)

    def length(self, axis: int) -> int:
        base_axis, entry = self._kept[axis]
        return 1 if base_axis is None else len(self._positions(base_axis, entry))

    def _positions(self, axis: int, entry: Any) -> Any:
        size = self.base.length(axis)
        return range(size)[entry] if isinstance(entry, slice) else np.arange(size)[entry]

    def plan(self, box: Box, request: Request) -> Pending:
        wanted, inner = iter(box), []
        local: list[Any] = []
        for axis, entry in self._entries:
            if axis is None:
                next(wanted)
                local.append(None)
            elif isinstance(entry, int):
                position = entry + self.base.length(axis) if entry < 0 else entry
                inner.append(range(position, position + 1))
                local.append(0)
            else:
                span = next(wanted)
                is_whole = isinstance(entry, slice) and entry == slice(None)
                positions: Any = span if is_whole else self._positions(axis, entry)[span.start : span.stop]
                ends = (positions[0], positions[-1]) if isinstance(entry, slice) else positions
                inner.append(range(first := int(min(ends)), int(max(ends)) + 1))
                local.append(slice(None, None, entry.step) if isinstance(entry, slice) else positions - first)
        pending = request.plan(self.base, tuple(inner))
        return lambda: pending()[tuple(local)]


@dataclass(eq=False)
class TransposeView(View):
    base: View
    axes: Sequence[int]

    def __post_init__(self) -> None:
        self.ndim = len(self.axes)

    def length(self, axis: int) -> int:
        return self.base.length(self.axes[axis])

    def plan(self, box: Box, request: Request) -> Pending:
        pending = request.plan(self.base, tuple(box[axis] for axis in np.argsort(self.axes)))
        return lambda: pending().transpose(self.axes)


@dataclass(eq=False)
class ConcatView(View):
    """A grid of chunks. ``sizes`` gives their lengths along an axis."""

    ndim: int
    piece: Callable[[tuple[int, ...]], View]
    sizes: Callable[[int], Sequence[int]]

    @classmethod
    def of(cls, piece: Callable[[tuple[int, ...]], View], counts: Sequence[int]) -> "ConcatView":
        """From the number of chunks along each axis."""

        @cache
        def sizes(axis: int) -> list[int]:
            before, after = (0,) * axis, (0,) * (len(counts) - axis - 1)
            return [piece((*before, number, *after)).length(axis) for number in range(counts[axis])]

        return cls(len(counts), piece, sizes)

    def length(self, axis: int) -> int:
        return sum(self.sizes(axis))

    def _find_touched(self, axis: int, span: range) -> list[tuple[int, range, slice]]:
        """The chunks under ``span``: the number of each, its part, and where that goes."""
        touched, start = [], 0
        for number, size in enumerate(self.sizes(axis)):
            if (low := max(start, span.start)) < (high := min(start + size, span.stop)):
                touched.append((number, range(low - start, high - start), slice(low - span.start, high - span.start)))
            start += size
        return touched

    def plan(self, box: Box, request: Request) -> Pending:
        parts = []
        for touched in product(*(self._find_touched(axis, span) for axis, span in enumerate(box))):
            index, inner, place = zip(*touched, strict=True)
            parts.append((place, request.plan(self.piece(index), inner)))
        if len(parts) == 1:
            return parts[0][1]

        def compute() -> NDArray[Any]:
            values = np.empty(tuple(map(len, box)), np.result_type(*{pending().dtype for _, pending in parts}))
            for place, pending in parts:
                values[place] = pending()
            return values

        return compute


@dataclass(eq=False)
class ElementwiseView(View):
    """``function(*operands)``, where the operands that are views broadcast against each other."""

    function: Callable[..., NDArray[Any]]
    operands: Sequence[Any]

    def __post_init__(self) -> None:
        self._views = [operand for operand in self.operands if isinstance(operand, View)]
        self.ndim = max(view.ndim for view in self._views)

    def length(self, axis: int) -> int:
        from_last = self.ndim - axis
        lengths = (view.length(view.ndim - from_last) for view in self._views if view.ndim >= from_last)
        return next((length for length in lengths if length != 1), 1)

    def plan(self, box: Box, request: Request) -> Pending:
        def plan_operand(operand: Any) -> Callable[[], Any]:
            if not isinstance(operand, View):
                return lambda: operand
            spans = enumerate(box[len(box) - operand.ndim :])
            return request.plan(operand, tuple(range(1) if operand.length(a) == 1 else span for a, span in spans))

        operands = list(map(plan_operand, self.operands))
        return lambda: self.function(*(operand() for operand in operands))
