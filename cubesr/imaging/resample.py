"""Lanczos interpolation and sub-pixel translation. The simulator uses them, so they need only NumPy."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Shift = tuple[float, float]  # of the ground in an image against a reference: (dy, dx) in pixels, down and right
# Lanczos lobes. Fewer would blur the near-Nyquist detail that fusion needs.
REACH = 4


def lanczos(distances: NDArray[np.floating], lobes: int) -> NDArray[np.float32]:
    """Interpolation weights that sum to one along the last axis."""
    weights = np.sinc(distances) * np.sinc(distances / lobes) * (np.abs(distances) < lobes)
    return (weights / weights.sum(-1, keepdims=True)).astype(np.float32)


def translate(image: NDArray[np.float32], shift: Shift) -> NDArray[np.float32]:
    """Sample (..., y, x) at ``(y + shift[0], x + shift[1])``, mirroring beyond the edges."""
    for axis, distance in zip((-2, -1), shift, strict=True):
        if distance:
            image = _translate_axis(image, distance, axis)
    return image


def translate_nearest(values: NDArray[Any], shift: Shift) -> NDArray[Any]:
    """As ``translate``, by the nearest whole pixels and of any type. Beyond the edges, the outer pixels repeat."""
    for axis, distance in zip((-2, -1), shift, strict=True):
        if whole := round(distance):
            values = values.take(np.arange(values.shape[axis]) + whole, axis, mode="clip")
    return values


def _translate_axis(image: NDArray[np.float32], distance: float, axis: int) -> NDArray[np.float32]:
    whole = math.floor(distance)
    weights = lanczos(np.arange(1 - REACH, REACH + 1) - (distance - whole), REACH)
    margin = REACH + abs(whole)
    padding = [(0, 0)] * image.ndim
    padding[axis] = (margin, margin)
    first = margin + whole + 1 - REACH
    padded = np.pad(image, padding, mode="symmetric")
    span = slice(first, first + image.shape[axis])
    if axis == -2:
        return weights @ sliding_window_view(padded, len(weights), -2)[..., span, :, :].swapaxes(-1, -2)
    # All rows as one long signal, which NumPy filters three times as fast.
    return np.correlate(padded.ravel(), weights, "full")[len(weights) - 1 :].reshape(padded.shape)[..., span]
