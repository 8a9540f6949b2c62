"""One pass of a function over the blocks of some scenes. Blocks are fixed to the pixels, so chunks change nothing."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.task_spec import List, Task
from numpy.typing import DTypeLike

from cubesr.cube.again import again_after
from cubesr.cube.graph import Call, Graph
from cubesr.cube.grid import Window, blocks, grow, scaled, spans, within
from cubesr.cube.pixels import pixels_of
from cubesr.evaluation.scene import BLOCK_PX, Scene, read_scene

Value = da.Array  # with no dimension; its one chunk is any object
Parts = dict[str, Any]
_FAN_IN = 8


class Block(NamedTuple):
    """In pixels of the coarsest scene."""

    core: Window
    region: Window  # the core and its margin, which is what the function is given
    tasks: int  # in the pass

    def inner(self, scale: int = 1) -> Window:
        """The core in an array of the region that is ``scale`` times as fine."""
        return scaled(within(self.core, self.region), scale)


class Pass:
    """Calls ``function(block, *images, *after)``, which gives a dict. The scenes cover the same ground.

    ``margin`` is in pixels of the coarsest scene, and ``block_px`` of the finest. ``after`` are results of earlier
    passes. Lazy scenes are computed anew for them, or all their chunks would wait in memory.
    """

    def __init__(
        self,
        function: Callable[..., Parts],
        scenes: Sequence[Scene],
        *,
        margin: int,
        block_px: int | None = None,
        after: Sequence[Value] = (),
    ) -> None:
        self._shape = min(scene.shape for scene in scenes)
        scales = [scene.shape[0] // self._shape[0] for scene in scenes]
        self._step = max((block_px or BLOCK_PX) // max(scales), 1)
        names = [list(map(str, scene.layers)) for scene in scenes]
        sources = [
            pixels_of(scene.layers, layers, "time", margin * scale, self._step * scale)
            for scene, layers, scale in zip(scenes, names, scales, strict=True)
        ]
        if after and (arrays := [array for source in sources for array in source.arrays]):
            copies = iter(again_after(arrays, after[-1]))
            for source in sources:
                source.arrays = [next(copies) for _ in source.arrays]
        options = function, [scene.markers for scene in scenes], margin, self._step, [value.name for value in after]
        self._graph = Graph(sources[0], *options)
        for source in sources[1:]:
            self._graph.join(Graph(source))
        earlier, cores = [self._graph.use(value) for value in after], dict(blocks(self._shape, self._step))
        calls: dict[tuple[int, ...], Call] = {}
        for index, core in cores.items():
            region = grow(core, margin, self._shape)
            images = (
                Task(None, partial(read_scene, markers=scene.markers, layers=layers), source.task(scaled(region, n)))
                for scene, layers, source, n in zip(scenes, names, sources, scales, strict=True)
            )
            calls[index] = (partial(function, Block(core, region, len(cores))), *images, *earlier)
        self._results = self._graph.add("score", calls)

    def total(self, key: str, merge: Callable[[Any, Any], Any] = operator.add) -> Value:
        """One part of all blocks' results, merged in a fixed order."""
        calls, level = self._parts(key), 0
        while len(parts := list(self._graph.add(f"{key}{level}", calls).values())) > _FAN_IN:
            calls = {(n,): (reduce, merge, List(*parts[span])) for n, span in enumerate(spans(len(parts), _FAN_IN))}
            level += 1
        return self._graph.array(f"total-{key}", {(): (reduce, merge, List(*parts))}, [], object)

    def layer(self, key: str, scale: int = 1) -> da.Array:
        """One part of all blocks' results, as an image (y, x)."""
        chunks = [[scale * (span.stop - span.start) for span in spans(size, self._step)] for size in self._shape]
        return self._graph.array(f"layer-{key}", self._parts(key), chunks, np.float32)

    def _parts(self, key: str) -> dict[tuple[int, ...], Call]:
        return {index: (operator.getitem, result, key) for index, result in self._results.items()}


def then(function: Callable[..., Any], *values: Value) -> Value:
    return da.map_blocks(function, *values, meta=np.empty((), object))


def picked(parts: Value, name: str, length: int | None, dtype: DTypeLike) -> da.Array:
    """One entry of a dict, as a number or a row of them."""
    pick = partial(_pick, name=name, dtype=dtype)
    if length is None:
        return da.map_blocks(pick, parts, meta=np.empty((), dtype))
    return da.map_blocks(pick, parts, new_axis=0, chunks=((length,),), meta=np.empty(0, dtype))


def _pick(parts: Parts, name: str, dtype: DTypeLike) -> np.ndarray:
    return np.asarray(parts[name], dtype)


def tally(values: np.ndarray) -> np.ndarray:
    """The sum and the count of (..., y, x) without NaN, along a new first axis."""
    sums = values.sum(-1).sum(-1, np.float64)
    if np.isfinite(sums).all():
        return np.array([sums, np.full_like(sums, values.shape[-2] * values.shape[-1])])
    known = np.isfinite(values)
    return np.array([np.where(known, values, 0).sum(-1).sum(-1, np.float64), np.count_nonzero(known, (-2, -1))])


@np.errstate(invalid="ignore")
def mean_of(tallied: np.ndarray) -> np.ndarray:
    """NaN where nothing was counted."""
    return tallied[0] / tallied[1]


def levels_of(image: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The tally of the sizes of the values of two images (band, y, x), on a sample of what both have."""
    pair = np.abs([image[:, ::7], other[:, ::7]])
    return tally(pair + 0 * pair[::-1]).sum(-1)
