"""Map and reduce over the blocks of nested images. Blocks are fixed to the pixel grid, so chunks change nothing."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise, product
from typing import Any, NamedTuple, Protocol

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import List, TaskRef
from numpy.typing import DTypeLike

from cubesr.blocks.graph import Call, Graph, recompute_after
from cubesr.blocks.images import Image
from cubesr.blocks.windows import Read, plan_reads
from cubesr.core.grid import (
    Window,
    intersect_windows,
    iter_blocks,
    pad_window,
    relative_window,
    scale_window,
    split_axis,
)

LazyObject = da.Array  # with no dimension; its one chunk is any object
Results = dict[str, Any]
BLOCK_PX = 1024
_FAN_IN = 8
_MIN_BLOCK_TO_MARGIN = 16  # from this ratio on, seams are blocks of their own


class BlockSource(Protocol):
    @property
    def layers(self) -> xr.Dataset:
        """Variables (y, x)."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def decode(self) -> Callable[[Read], Image]:
        """Makes an image of a window of the layers. It travels with the tasks, so it holds no pixels."""


class BlockWindows(NamedTuple):
    """In pixels of the coarsest scene."""

    core: Window
    region: Window  # the core and its margin, which is what the function is given
    tasks: int  # in the pass

    def inner(self, scale: int = 1) -> Window:
        """The core in an array of the region that is ``scale`` times as fine."""
        return scale_window(relative_window(self.core, self.region), scale)


class BlockPass:
    """Calls ``function(block, *images, *after)``, which gives a dict. The scenes cover the same extent.

    ``block_px`` is in pixels of the finest scene. ``margin``, and the ``border`` that is cut off all around, are in
    those of the coarsest. ``after`` are results of earlier passes, the last of which comes after the others. Lazy
    scenes are then computed anew, or all their chunks would wait in memory.
    """

    def __init__(
        self,
        function: Callable[..., Results],
        scenes: Sequence[BlockSource],
        *,
        margin: int,
        border: int = 0,
        block_px: int | None = None,
        after: Sequence[LazyObject] = (),
    ) -> None:
        shape = min(scene.shape for scene in scenes)
        scales = [scene.shape[0] // shape[0] for scene in scenes]
        step = max((block_px or BLOCK_PX) // max(scales), 1)
        self._graph, loaded = _add_loading(scenes, scales, step, after, (function, margin, border))
        # With thin seams as blocks of their own, the others need no neighbours, and only thin strips wait for them.
        seam = margin if margin * _MIN_BLOCK_TO_MARGIN <= step else 0
        self._spans = [_split_axis(size, step, seam, border) for size in shape]
        inside = np.s_[border : shape[0] - border, border : shape[1] - border]
        cores = {(row, column): (ys, xs) for (row, ys), (column, xs) in product(*map(enumerate, self._spans))}
        regions = {index: intersect_windows(pad_window(core, margin, shape), inside) for index, core in cores.items()}
        touched = {
            index: [range(span.start // step, -(-span.stop // step)) for span in region]
            for index, region in regions.items()
        }
        cuts: dict[tuple[int, ...], Call] = {}
        for index, region in regions.items():
            for at in product(*touched[index]):
                ys, xs = (slice(n * step, (n + 1) * step) for n in at)
                window = relative_window(intersect_windows(region, (ys, xs)), (ys, xs))
                cuts[*index, *at] = _crop, loaded[at], window, scales
        pieces, earlier = self._graph.add("piece", cuts), [self._graph.use(value) for value in after]
        calls: dict[tuple[int, ...], Call] = {}
        for index, (rows, columns) in touched.items():
            joined = List(*(List(*(pieces[*index, row, column] for column in columns)) for row in rows))
            block = BlockWindows(cores[index], regions[index], len(loaded))
            calls[index] = partial(_join_and_call, function, block), joined, *earlier
        self._results = self._graph.add("score", calls)

    def reduce(self, key: str, merge: Callable[[Any, Any], Any] = operator.add) -> LazyObject:
        """One entry of all blocks' results, merged in a fixed order."""
        calls, level = self._pick_calls(key), 0
        while len(parts := list(self._graph.add(f"{key}{level}", calls).values())) > _FAN_IN:
            calls = {
                (n,): (reduce, merge, List(*parts[span])) for n, span in enumerate(split_axis(len(parts), _FAN_IN))
            }
            level += 1
        return self._graph.array(f"total-{key}", {(): (reduce, merge, List(*parts))}, [], object)

    def assemble(self, key: str, scale: int = 1) -> da.Array:
        """One entry of all blocks' results, as an image (y, x)."""
        chunks = [[scale * (span.stop - span.start) for span in axis] for axis in self._spans]
        return self._graph.array(f"layer-{key}", self._pick_calls(key), chunks, np.float32)

    def _pick_calls(self, key: str) -> dict[tuple[int, ...], Call]:
        return {index: (operator.getitem, result, key) for index, result in self._results.items()}


def _add_loading(
    scenes: Sequence[BlockSource], scales: Sequence[int], step: int, after: Sequence[LazyObject], options: object
) -> tuple[Graph, dict[tuple[int, ...], TaskRef]]:
    """The images of each block, read by one task, so that Dask does not run ahead with some of their bands."""
    sources = [
        plan_reads(s.layers, list(map(str, s.layers)), "time", 0, step * n) for s, n in zip(scenes, scales, strict=True)
    ]
    if after:
        recompute_after(sources, after[-1])
    decoders = [scene.decode for scene in scenes]
    graph = Graph(sources[0], options, decoders, step, [value.name for value in after])
    for source in sources[1:]:
        graph.join(Graph(source))
    load, gates = partial(_decode, decoders), [graph.use(value) for value in after]
    calls: dict[tuple[int, ...], Call] = {}
    for index, block in iter_blocks(min(scene.shape for scene in scenes), step):
        reads = (source.task(scale_window(block, scale)) for source, scale in zip(sources, scales, strict=True))
        calls[index] = load, List(*reads), *gates
    return graph, graph.add("load", calls)


def _decode(decoders: Sequence[Callable[[Read], Image]], reads: Sequence[Read], *_: object) -> list[Image]:
    return [decode(read) for decode, read in zip(decoders, reads, strict=True)]


def _crop(images: Sequence[Image], window: Window, scales: Sequence[int]) -> list[Image]:
    """A part is copied, so that it does not keep the whole block in memory."""
    pieces = [image[:, *scale_window(window, scale)] for image, scale in zip(images, scales, strict=True)]
    return pieces if pieces[0].shape == images[0].shape else [piece.copy() for piece in pieces]


def _join_and_call(
    function: Callable[..., Results], block: BlockWindows, pieces: list[list[list[Image]]], *earlier: object
) -> Results:
    images = pieces[0][0]
    if len(pieces) > 1 or len(pieces[0]) > 1:
        images = [np.block([[piece[n] for piece in row] for row in pieces]) for n in range(len(images))]
    return function(block, *images, *earlier)


def _split_axis(size: int, step: int, seam: int, border: int) -> list[slice]:
    inner = np.arange(step, size, step)
    edges = np.unique(np.clip([0, size, *(inner - seam), *(inner + seam)], border, size - border))
    return [slice(*ends) for ends in pairwise(edges.tolist())]


def apply_lazily(function: Callable[..., Any], *values: LazyObject) -> LazyObject:
    return da.map_blocks(function, *values, meta=np.empty((), object))


def pick_array(parts: LazyObject, name: str, length: int | None, dtype: DTypeLike) -> da.Array:
    """One entry of a dict, as a number or a row of them."""
    pick = partial(_pick, name=name, dtype=dtype)
    if length is None:
        return da.map_blocks(pick, parts, meta=np.empty((), dtype))
    return da.map_blocks(pick, parts, new_axis=0, chunks=((length,),), meta=np.empty(0, dtype))


def _pick(parts: Results, name: str, dtype: DTypeLike) -> np.ndarray:
    return np.asarray(parts[name], dtype)
