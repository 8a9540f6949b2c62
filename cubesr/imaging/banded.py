"""Filtering and resampling as products with banded matrices, on any device.

Images are (y, ..., x): with the bands in the middle, either axis takes plain matrix products. Edges are mirrored.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Matrix = NDArray[np.float64]  # (output, input) along one axis; one size is a whole multiple of the other
_NEGLIGIBLE = 1e-5
_STRIP_ROWS, _BLOCK_COLUMNS = 16, 32  # of the output


class Separable:
    """One matrix along y and one along x, cut into blocks that leave out most zeros."""

    def __init__(self, along_y: Matrix, along_x: Matrix, device: torch.device) -> None:
        self._shape = len(along_y), len(along_x)
        # Along y, one batched product with overlapping strips of the image.
        matrix, inputs = _drop_negligible(along_y), along_y.shape[1]
        self._step = max(_STRIP_ROWS * inputs // len(matrix), 1)
        count, height = -(-inputs // self._step), self._step * len(matrix) // inputs
        rows, columns = np.nonzero(matrix)
        offsets = columns - rows // height * self._step
        before, side = int(max(-offsets.min(), 0)), int(max(offsets.max() + 1, self._step))
        strips = np.zeros((count, height, before + side), np.float32)
        strips[*np.divmod(rows, height), before + offsets] = matrix[rows, columns]
        self._strips = torch.tensor(strips, device=device)
        self._margins = before, (count - 1) * self._step + side - inputs
        # Along x, one product a block. An accelerator would rather multiply by zeros than start many.
        matrix, width = _drop_negligible(along_x), _BLOCK_COLUMNS if device.type == "cpu" else len(along_x)
        self._blocks = []
        for outputs in (slice(first, first + width) for first in range(0, len(matrix), width)):
            used = np.flatnonzero(matrix[outputs].any(0))
            span = slice(used[0], used[-1] + 1)
            self._blocks.append((outputs, span, self._strips.new_tensor(matrix[outputs, span].T.copy())))

    def __call__(self, image: Tensor) -> Tensor:
        (height, width), (before, after), middle = self._shape, self._margins, image.shape[1:-1]
        wide = image.new_empty(before + len(image) + after, *middle, width)
        wide[:before], wide[before + len(image) :] = 0, 0
        lines, output = image.flatten(0, -2), wide[before : before + len(image)].flatten(0, -2)
        for outputs, span, weights in self._blocks:
            torch.mm(lines[:, span], weights, out=output[:, outputs])
        strips = wide.flatten(1).unfold(0, self._strips.shape[2], self._step).mT
        return torch.bmm(self._strips, strips).flatten(0, 1)[:height].view(height, *middle, width)


def _drop_negligible(matrix: Matrix) -> Matrix:
    kept = np.where(np.abs(matrix) > _NEGLIGIBLE, matrix, 0)
    return kept * (matrix.sum(1) / kept.sum(1))[:, None]


def _sample_kernel(kernel: Callable[[Matrix], Matrix], reach: float, inputs: int, outputs: int) -> Matrix:
    """Weighted means of ``inputs`` pixels, at the centres of ``outputs`` pixels over the same ground."""
    centres = (np.arange(outputs)[:, None] + 0.5) * inputs / outputs - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-int(reach), int(reach) + 2)
    weights = kernel(np.abs(taps - centres)) * (np.abs(taps - centres) <= reach)
    mirrored = np.minimum(taps % (2 * inputs), (-1 - taps) % (2 * inputs))
    matrix = np.zeros((outputs, inputs))
    np.add.at(matrix, (np.arange(outputs)[:, None], mirrored), weights / weights.sum(1, keepdims=True))
    return matrix


def build_gaussian(sigma: float, inputs: int, outputs: int) -> Matrix:
    """``sigma`` is in input pixels."""
    return _sample_kernel(lambda at: np.exp(-0.5 * (at / sigma) ** 2), 3.5 * sigma, inputs, outputs)


def build_linear(inputs: int, outputs: int) -> Matrix:
    return _sample_kernel(lambda at: 1 - at, 1, inputs, outputs)


def build_spline(inputs: int, outputs: int) -> Matrix:
    """The cubic B-spline."""
    return _sample_kernel(lambda at: (2 - at) ** 3 - 4 * (1 - at).clip(0) ** 3, 2, inputs, outputs)


def build_parabolas(inputs: int, scale: int) -> Matrix:
    """Continuous interpolation that keeps the mean of every pixel (Colella and Woodward 1984)."""
    pixels = np.pad(np.eye(inputs), [(2, 2), (0, 0)], mode="symmetric")
    edges = (7 * (pixels[1:-2] + pixels[2:-1]) - pixels[:-3] - pixels[3:]) / 12
    at = np.linspace(0, 1, scale + 1)
    shares = scale * np.diff([at * (1 - at) ** 2, at**2 * (3 - 2 * at), at**2 * (at - 1)])
    return (shares.T @ np.stack([edges[:-1], pixels[2:-2], edges[1:]], 1)).reshape(-1, inputs)
