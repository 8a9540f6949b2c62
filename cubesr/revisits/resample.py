"""Sub-pixel translation of images."""

import math

import numpy as np
from numpy.typing import NDArray

# Lanczos lobes. Fewer would blur the near-Nyquist detail that fusion lives on.
REACH = 4


def translate(image: NDArray[np.float32], shift: tuple[float, float]) -> NDArray[np.float32]:
    """Sample (..., y, x) at ``(y + shift[0], x + shift[1])``, mirroring beyond the edges."""
    for axis, distance in zip((-2, -1), shift, strict=True):
        if distance:
            image = _translate_axis(image, distance, axis)
    return image


def _translate_axis(image: NDArray[np.float32], distance: float, axis: int) -> NDArray[np.float32]:
    whole = math.floor(distance)
    taps = np.arange(1 - REACH, REACH + 1) - (distance - whole)
    weights = np.sinc(taps) * np.sinc(taps / REACH)
    margin = REACH + abs(whole)
    padding = [(0, 0)] * image.ndim
    padding[axis] = (margin, margin)
    padded = np.pad(image, padding, mode="symmetric")
    windows = np.lib.stride_tricks.sliding_window_view(padded, image.shape[axis], axis)
    first = margin + whole + 1 - REACH
    weights = (weights / weights.sum()).astype(np.float32)
    if axis == -2:
        return np.einsum("...kxy,k->...yx", windows[..., first : first + 2 * REACH, :, :], weights, order="C")  # type: ignore[no-any-return]
    return np.einsum("...ykx,k->...yx", windows[..., first : first + 2 * REACH, :], weights, order="C")  # type: ignore[no-any-return]
