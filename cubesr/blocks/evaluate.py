"""Computing one window of one date from a subgraph, inside a task.

Tasks that slice, join or work pixel by pixel become views, which compute only the window. Any other task is run as
Dask would run it, on whole chunks, and its result is kept for the neighbouring windows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
from dask.task_spec import Alias, GraphNode, Task
from numpy.typing import NDArray

from cubesr.blocks.cache import ChunkCache, make_shared_cache
from cubesr.blocks.internals import classify_operation
from cubesr.blocks.sources import SourceArray, Urgency
from cubesr.blocks.subgraph import Subgraph, get_key, get_layer_name
from cubesr.blocks.views import (
    Box,
    ConcatView,
    ElementwiseView,
    IndexView,
    Pending,
    Request,
    TransposeView,
    View,
    join_boxes,
    to_slices,
)
from cubesr.core.grid import Window, shape_of

CACHE_KEY = "chunk-cache"
_MB = 2**20
_SMALL_CHUNK_BYTES = 8 * _MB  # read whole, since the neighbouring windows want the rest
_LARGE_CHUNK_BYTES = 64 * _MB  # decoded one at a time
# From chunks that span many dates, a window takes a run of dates of at most this length and size, and keeps two.
_RUN_STEPS, _RUN_BYTES = 36, 330 * _MB
_CACHED_NODES = 4096

Fetch = Callable[[Box], NDArray[Any]]


class WindowReader:
    """The ``Read`` of one window. ``values`` are those of the ``keys`` that the scheduler holds.

    Whatever is asked of it is also downloaded for the ``next_windows``, which will mostly want the same dates.
    """

    def __init__(
        self,
        graph: Subgraph,
        cache: ChunkCache,
        window: Window,
        keys: Sequence[Any],
        values: Sequence[Any],
        next_windows: Sequence[Window] = (),
    ) -> None:
        self.graph, self.cache, self.window, self._inputs = graph, cache, window, (keys, values)
        self.is_remote, self._next_windows, self._announced = graph.is_remote, next_windows, set[tuple[str, int]]()
        self.held = dict(zip(keys, values, strict=True)) | {CACHE_KEY: cache}
        self.layouts: dict[Hashable, tuple[tuple[int, ...], int]] = {}  # shape and item size of computed chunks
        self._step_px = math.prod(shape_of(window)) * len(graph.variables)
        run_bytes = np.clip(8 * _RUN_STEPS * self._step_px, 16 * _MB, _RUN_BYTES)
        self._fetch_run = make_shared_cache(_fetch, 2.2 * run_bytes, attrgetter("nbytes"))
        # An edit may ask for the same images for each band, as a mask by the SCL does.
        self._fetch_image = make_shared_cache(_fetch, len(graph.variables) + 1)
        self.find_node = lru_cache(_CACHED_NODES)(graph.find_node)  # a read follows its trace
        self._first_asked: dict[Hashable, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowReader, (self.graph, self.cache, self.window, *self._inputs)

    def __call__(self, name: str, step: int) -> NDArray[Any]:
        if self.is_remote:
            self.prefetch([name], [step])
        if not all(box := self._make_box(name, step, self.window)):
            return np.empty((len(box[1]), len(box[2])), np.float32)
        with closing(_Evaluation(self)) as evaluation:
            return Request().compute(evaluation.view_variable(name), box)[0]

    def prefetch(self, names: Sequence[str], steps: Sequence[int]) -> None:
        wanted = [(name, step) for step in steps for name in names if (name, step) not in self._announced]
        self._announced.update(wanted)
        for window in (self.window, *self._next_windows):
            urgency = Urgency.THIS_TASK if window is self.window else Urgency.NEXT_TASK
            for name, step in wanted:
                with suppress(Exception):  # the read itself will meet the error
                    for array, at, part in self.trace(name, step, window):
                        array.source.prefetch(array.name, at, part, urgency)

    def trace(self, name: str, step: int, window: Window) -> list[tuple[SourceArray, int, Window]]:
        """The steps and windows of sources that a read would take, as far as that shows without computing a chunk."""
        with closing(_Trace(self)) as trace, closing(Request()) as request, suppress(_UnknownShapeError):
            if all(box := self._make_box(name, step, window)):
                request.plan(trace.view_variable(name), box)
        return [
            (array, at, to_slices(box))  # type: ignore[misc]
            for (array, at), boxes in trace.source_reads.items()
            for box in join_boxes(boxes)
        ]

    def _make_box(self, name: str, step: int, window: Window) -> Box:
        steps, rows, columns = (range(sum(sizes)) for sizes in self.graph.variables[name][1])
        return range(steps[step], steps[step] + 1), rows[window[0]], columns[window[1]]

    def fetch_in_runs(
        self, key: Hashable, fetch: Fetch, box: Box, shape: Sequence[int], chunks: Sequence[int], itemsize: int
    ) -> NDArray[Any]:
        """``fetch(box)`` from an array that decodes many steps at once, keeping the steps around it."""
        spanned = [axis for axis, span in enumerate(box) if len(span) == 1 and min(chunks[axis], shape[axis]) > 1]
        if not spanned:
            return self._fetch_image((key, box), fetch, box) if _is_one_image(map(len, box)) else fetch(box)
        axis = max(spanned, key=chunks.__getitem__)
        step, size = box[axis].start, chunks[axis]
        steps = int(np.clip(_RUN_BYTES // (self._step_px * itemsize), 1, _RUN_STEPS))
        first, stop = step - step % size, min(step - step % size + size, shape[axis])
        if stop - first > steps:  # the first date that is asked for is the target, so the runs are centred on it
            centre = self._first_asked.setdefault((key, axis, first), step)
            start = step - (step - centre + steps // 2) % steps
            first, stop = max(start, first), min(start + steps, stop)
        run = (*box[:axis], range(first, stop), *box[axis + 1 :])
        return self._fetch_run((key, run), fetch, run)[to_slices(box, run)]


def _is_one_image(shape: Iterable[int]) -> bool:
    return sum(size > 1 for size in shape) <= 2


def _fetch(_: Hashable, fetch: Fetch, box: Box) -> NDArray[Any]:
    return fetch(box)


class _Evaluation:
    """The views and the values of a subgraph's keys, during one read."""

    def __init__(self, reader: WindowReader) -> None:
        self.reader, self.graph = reader, reader.graph
        self.views: dict[Any, View] = {}
        self.source_reads = defaultdict[tuple[SourceArray, int], list[Box]](list)  # as planned, by time step

    def close(self) -> None:
        """Views refer back to their evaluation, which would keep the reader's pixels alive."""
        self.views.clear()

    def view_variable(self, name: str) -> View:
        array, chunks = self.graph.variables[name]
        return ConcatView(3, lambda index: self.view((array, *index)), chunks.__getitem__)

    def view(self, key: Any) -> View:
        if key not in self.views:
            known = None if key in self.reader.held else self._interpret(self.reader.find_node(key))
            self.views[key] = known or _ChunkView(self, key)
        return self.views[key]

    def value(self, key: Any) -> Any:
        held = self.reader.held
        return held[key] if key in held else self.reader.cache.get(key, partial(self._compute, key))

    def _compute(self, key: Any) -> Any:
        if not isinstance(view := self.view(key), _ChunkView):
            box = tuple(range(view.length(axis)) for axis in range(view.ndim))
            if all(box):
                return Request().compute(view, box)
        node = self.graph.find_node(key)
        # A task may run more than once, so it must not be able to change an input that is kept.
        inputs = {needed: self.value(needed) for needed in node.dependencies}
        return node({k: v.copy(order="K") if isinstance(v, np.ndarray) else v for k, v in inputs.items()})

    def _resolve(self, argument: Any) -> Any:
        if (key := get_key(argument)) is not None:
            return self.value(key)
        if isinstance(argument, GraphNode):
            return argument({key: self.value(key) for key in argument.dependencies})
        return argument

    def _interpret(self, node: GraphNode) -> View | None:
        """The view of what a task gives, or None if it has to be run."""
        if isinstance(node, Alias):
            return self.view(node.target) if isinstance(node.target, tuple) else None
        if not isinstance(node, Task) or not (operation := classify_operation(node.func)):
            return None
        if operation == "elementwise":
            return self._interpret_elementwise(node)
        first, *rest = node.args
        rest, options = list(map(self._resolve, rest)), {n: self._resolve(v) for n, v in node.kwargs.items()}
        if operation == "read":
            return self._interpret_read(node.func, first, rest, options)
        if operation == "rechunk":
            return self._join(first.args, rest[0])
        if operation == "shuffle":
            (_, sorter), along = rest
            axes = range(self.view(get_key(first.args[0])).ndim)
            joined = self._join(first.args, [len(first.args) if axis == along else 1 for axis in axes])
            return IndexView(joined, [np.argsort(sorter) if axis == along else slice(None) for axis in axes])
        if not isinstance(key := get_key(first), tuple):
            return None
        if operation == "transpose":
            order = options.get("axes")
            return TransposeView(self.view(key), [axis % len(order) for axis in order]) if order else None
        index = rest[0][1] if operation == "take" else rest[0]
        return IndexView(self.view(key), index) if IndexView.accepts(self.view(key), index) else None

    def _join(self, pieces: Sequence[Any], counts: Sequence[int]) -> View:
        return ConcatView.of(lambda index: self.view(get_key(pieces[int(np.ravel_multi_index(index, counts))])), counts)

    def _interpret_elementwise(self, task: Task) -> View | None:
        keys = list(map(get_key, task.args))
        options = [*(each for each, key in zip(task.args, keys, strict=True) if key is None), *task.kwargs.values()]
        if any(get_key(each) or getattr(each, "dependencies", None) for each in options):
            return None
        if not any(keys) or any(isinstance(key, str) for key in keys):
            return None
        operands = [self.view(key) if key else self._resolve(each) for each, key in zip(task.args, keys, strict=True)]
        keywords = {name: self._resolve(each) for name, each in task.kwargs.items()}
        if any(isinstance(each, np.ndarray) and each.ndim for each in (*operands, *keywords.values())):
            return None  # an array that Dask did not cut into chunks
        return ElementwiseView(partial(task.func, **keywords), operands)

    def _interpret_read(self, getter: Any, first: Any, rest: list[Any], options: dict[str, Any]) -> View | None:
        array, (index, *more) = self._resolve(first), rest
        if not isinstance(index, tuple) or [type(entry) for entry in index] != [slice] * len(array.shape):
            return None
        shape = [len(range(size)[entry]) for size, entry in zip(array.shape, index, strict=True)]
        key, is_source = get_key(first) or id(array), isinstance(array, SourceArray)
        chunks = (1, 1, 1) if is_source else self.graph.storage.get(str(key)) or (*shape[:-2], 1, 1)
        one_image = _is_one_image(shape) and _is_one_image(chunks)
        largest = max(_SMALL_CHUNK_BYTES // array.dtype.itemsize, math.prod(chunks))
        if one_image and math.prod(shape) <= largest and not is_source:
            return None

        def fetch(box: Box) -> NDArray[Any]:
            return getter(array, to_slices(box), *more, **options)

        return IndexView(_StoredView(self, key, array, fetch, chunks), index)


class _UnknownShapeError(Exception):
    """Only computing a chunk would tell."""


class _Trace(_Evaluation):
    """An evaluation that only plans."""

    def value(self, key: Any) -> Any:
        if isinstance(key, tuple) and key not in self.reader.held:
            raise _UnknownShapeError
        return super().value(key)


@dataclass(eq=False)
class _StoredView(View):
    """An array outside Dask, which reads any box but decodes whole ``chunks``."""

    evaluation: _Evaluation
    key: Hashable
    array: Any
    fetch: Fetch
    chunks: Sequence[int]

    def __post_init__(self) -> None:
        self.ndim = len(self.array.shape)

    def length(self, axis: int) -> int:
        return int(self.array.shape[axis])

    def plan(self, box: Box, request: Request) -> Pending:
        for step in box[0] if isinstance(self.array, SourceArray) else ():
            self.evaluation.source_reads[self.array, step].append(box[1:])
        itemsize = self.array.dtype.itemsize
        fetch = partial(
            self.evaluation.reader.fetch_in_runs,
            self.key,
            self.fetch,
            shape=self.array.shape,
            chunks=self.chunks,
            itemsize=itemsize,
        )
        if math.prod(self.chunks) * itemsize > _LARGE_CHUNK_BYTES:
            return partial(fetch, box)
        return request.plan_fetch(self.key, box, fetch)


class _ChunkView(View):
    """A chunk that can only be computed whole."""

    def __init__(self, evaluation: _Evaluation, key: Any) -> None:
        self._evaluation, self._reader, self._key = evaluation, evaluation.reader, key
        self._lengths = evaluation.graph.lengths.get(get_layer_name(key))

    def _value(self) -> Any:
        return self._evaluation.value(self._key)

    def _layout(self) -> tuple[tuple[int, ...], int]:
        if self._key not in self._reader.layouts:
            value = np.asanyarray(self._value())
            self._reader.layouts[self._key] = value.shape, value.itemsize
        return self._reader.layouts[self._key]

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._layout()[0] if self._lengths is None else self._lengths)

    def length(self, axis: int) -> int:
        return (self._lengths and self._lengths[axis]) or self._layout()[0][axis]

    def plan(self, box: Box, request: Request) -> Pending:
        return partial(self._read, box)

    def _read(self, box: Box) -> NDArray[Any]:
        shape, itemsize = self._layout()
        if _is_one_image(shape) or self._key in self._reader.held:
            return self._value()[to_slices(box)] if box else self._value()
        return self._reader.fetch_in_runs(self._key, self._copy, box, shape, shape, itemsize)

    def _copy(self, box: Box) -> NDArray[Any]:
        return np.array(self._value()[to_slices(box)])
