"""Sub-pixel translation of images."""

import math

import numpy as np
from numpy.typing import NDArray

# Lanczos lobes. Fewer would blur the near-Nyquist detail that fusion lives on.
REACH = 4


def lanczos(distances: NDArray[np.floating], lobes: int) -> NDArray[np.float32]:
    """Interpolation weights that sum to one along the last axis."""
    weights = np.sinc(distances) * np.sinc(distances / lobes) * (np.abs(distances) < lobes)
    return (weights / weights.sum(-1, keepdims=True)).astype(np.float32)


def translate(image: NDArray[np.float32], shift: tuple[float, float]) -> NDArray[np.float32]:
    """Sample (..., y, x) at ``(y + shift[0], x + shift[1])``, mirroring beyond the edges."""
    for axis, distance in zip((-2, -1), shift, strict=True):
        if distance:
            image = _translate_axis(image, distance, axis)
    return image


def _translate_axis(image: NDArray[np.float32], distance: float, axis: int) -> NDArray[np.float32]:
    whole = math.floor(distance)
    weights = lanczos(np.arange(1 - REACH, REACH + 1) - (distance - whole), REACH)
    margin = REACH + abs(whole)
    padding = [(0, 0)] * image.ndim
    padding[axis] = (margin, margin)
    first = margin + whole + 1 - REACH
    padded = np.pad(image, padding, mode="symmetric")
    result, term = np.zeros_like(image), np.empty_like(image)
    for start, weight in enumerate(weights, first):
        span = slice(start, start + image.shape[axis])
        result += np.multiply(padded[..., span, :] if axis == -2 else padded[..., span], weight, out=term)
    return result
