"""Smooth fields from local estimates on a lattice of nodes. Their reach is bounded, so a block needs only a margin."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cubesr.core.grid import Window, full_window, intersect_windows, relative_window, shape_of

NODE_PX = 64
# Coarse pixels needed around a block: half a node's square, and the reach of the filters.
MARGIN_PX = 40


class NodeGrid:
    """A node every ``NODE_PX`` pixels of the cube, around ``core``. Each has a square of ``region`` around it.

    Two blocks share the nodes on their common edge, so what is interpolated between nodes has no step there.
    """

    def __init__(self, region: Window, core: Window) -> None:
        half = NODE_PX // 2
        axes = [range(span.start // NODE_PX * NODE_PX, span.stop + NODE_PX, NODE_PX) for span in core]
        self._squares = [
            relative_window(intersect_windows(np.s_[y - half : y + half, x - half : x + half], region), region)
            for y in axes[0]
            for x in axes[1]
        ]
        self._shares = []
        for nodes, span in zip(axes, region, strict=True):
            centres = (np.arange(span.start, span.stop) + 0.5).clip(nodes[0], nodes[-1])
            self._shares.append((1 - np.abs(centres[:, None] - nodes) / NODE_PX).clip(0))

    @classmethod
    def over(cls, shape: tuple[int, ...]) -> "NodeGrid":
        """For a whole image of the shape (..., y, x)."""
        return cls(full_window(shape), full_window(shape))

    def interpolate(
        self, estimate: Callable[[Window], tuple[ArrayLike, ArrayLike] | None], default: ArrayLike
    ) -> NDArray[np.float32]:
        """A field (*default.shape, y, x), from the values and weights that ``estimate`` gives for each square."""
        values = np.array([default] * len(self._squares), np.float64)
        weights = np.full_like(values, 1e-30)
        for number, square in enumerate(self._squares):
            if all(shape_of(square)) and (found := estimate(square)) is not None:
                values[number] = found[0]
                weights[number] += found[1]
        rows, columns = self._shares
        total, weight = (
            rows @ np.moveaxis(grid, 0, -1).reshape(*np.shape(default), rows.shape[1], -1) @ columns.T
            for grid in (values * weights, weights)
        )
        return (total / weight).astype(np.float32)
