"""Filtering and resampling as products with banded matrices, on any device.

Images are (y, ..., x): with the bands in the middle, either axis takes plain matrix products. Edges are mirrored.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Matrix = NDArray[np.float64]  # (output, input) along one axis
Kernel = Callable[[Matrix], Matrix]  # weights, of distances in input pixels
_BLOCK_INPUTS, _NEGLIGIBLE = 16, 1e-7


class Banded:
    """A matrix as blocks of rows, each without the columns in which it is zero."""

    def __init__(self, matrix: Matrix, device: torch.device) -> None:
        self._outputs, inputs = matrix.shape
        step = _BLOCK_INPUTS * max(self._outputs // inputs, 1)
        self._blocks = []
        for rows in (slice(first, first + step) for first in range(0, self._outputs, step)):
            used = np.flatnonzero(np.abs(matrix[rows]).max(0) > _NEGLIGIBLE)
            columns = slice(used[0], used[-1] + 1)
            weights = np.where(np.abs(matrix[rows, columns]) > _NEGLIGIBLE, matrix[rows, columns], 0)
            self._blocks.append((rows, columns, torch.tensor(weights, dtype=torch.float32, device=device)))

    def along_y(self, image: Tensor) -> Tensor:
        lines = image.flatten(1)
        output = lines.new_empty(self._outputs, lines.shape[1])
        for rows, columns, weights in self._blocks:
            torch.mm(weights, lines[columns], out=output[rows])
        return output.view(self._outputs, *image.shape[1:])

    def along_x(self, image: Tensor) -> Tensor:
        lines = image.flatten(0, -2)
        output = lines.new_empty(len(lines), self._outputs)
        for rows, columns, weights in self._blocks:
            torch.mm(lines[:, columns], weights.T, out=output[:, rows])
        return output.view(*image.shape[:-1], self._outputs)


def sample_kernel(kernel: Kernel, reach: int, inputs: int, outputs: int) -> Matrix:
    """Weighted means of ``inputs`` pixels, at the centres of ``outputs`` pixels over the same ground."""
    centres = (np.arange(outputs)[:, None] + 0.5) * inputs / outputs - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-reach, reach + 2)
    weights = kernel(np.abs(taps - centres)) * (np.abs(taps - centres) <= reach)
    mirrored = np.minimum(taps % (2 * inputs), (-1 - taps) % (2 * inputs))
    matrix = np.zeros((outputs, inputs))
    np.add.at(matrix, (np.arange(outputs)[:, None], mirrored), weights / weights.sum(1, keepdims=True))
    return matrix


def sample_gaussian(sigma: float, inputs: int, outputs: int) -> Matrix:
    """``sigma`` is in input pixels."""
    return sample_kernel(lambda at: np.exp(-0.5 * (at / sigma) ** 2), int(3.5 * sigma) + 1, inputs, outputs)


def sample_linear(inputs: int, outputs: int) -> Matrix:
    return sample_kernel(lambda at: 1 - at, 1, inputs, outputs)


def sample_spline(inputs: int, outputs: int) -> Matrix:
    """The cubic B-spline."""
    return sample_kernel(lambda at: (2 - at) ** 3 - 4 * (1 - at).clip(0) ** 3, 2, inputs, outputs)


def weigh_cubic(distance: Matrix, slope: float = -0.5) -> Matrix:
    """Keys' cubic convolution. torch's bicubic has a ``slope`` of -0.75."""
    near = ((slope + 2) * distance - slope - 3) * distance**2 + 1
    return np.where(distance < 1, near, slope * (distance - 1) * (2 - distance).clip(0) ** 2)


def sample_parabolas(inputs: int, scale: int) -> Matrix:
    """Continuous interpolation that keeps the mean of every pixel (Colella and Woodward 1984)."""
    pixels = np.pad(np.eye(inputs), [(2, 2), (0, 0)], mode="symmetric")
    edges = (7 * (pixels[1:-2] + pixels[2:-1]) - pixels[:-3] - pixels[3:]) / 12
    at = np.linspace(0, 1, scale + 1)
    shares = scale * np.diff([at * (1 - at) ** 2, at**2 * (3 - 2 * at), at**2 * (at - 1)])
    return np.einsum("ts,tio->iso", shares, [edges[:-1], pixels[2:-2], edges[1:]], optimize=True).reshape(-1, inputs)
