"""The structural similarity index (Wang et al. 2004), with scikit-image's constants and sample covariance."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

WINDOW_PX = 7  # scikit-image's default
_K1, _K2 = 0.01, 0.03


def compute_ssim(first: Any, second: Any, sum_windows: Callable[[Any], Any], pixels: Any, white: float = 1) -> Any:
    """The SSIM of each window of two NumPy arrays or torch tensors.

    ``sum_windows`` sums an image over each window, ``pixels`` is how many each holds, and ``white`` is the data range.
    Written in the images' sum and difference, it takes four filters instead of five and is accurate in float32.
    """
    total, difference = first + second, first - second
    level, bias = sum_windows(total) ** 2, sum_windows(difference) ** 2
    spread, noise = sum_windows(total * total) * pixels, sum_windows(difference * difference) * pixels
    spread -= level
    noise -= bias
    level += 2 * pixels * pixels * (_K1 * white) ** 2
    spread += 2 * pixels * (pixels - 1) * (_K2 * white) ** 2
    return (level - bias) / (level + bias) * ((spread - noise) / (spread + noise))


def compute_ssim_map(first: NDArray[np.float32], second: NDArray[np.float32], white: float) -> NDArray[np.float32]:
    """The SSIM of each 7 x 7 window that fits in (y, x); NaN where one touches NaN."""
    width = first.shape[1]
    # Rows lie end to end, so that every sum is over contiguous memory. The windows that wrap around are dropped last.
    pair = np.zeros((2, first.size + WINDOW_PX - 1), np.float32)
    pair[0, : first.size], pair[1, : first.size] = first.ravel(), second.ravel()
    ssim = compute_ssim(pair[0], pair[1], lambda flat: _sum_7(_sum_7(flat, width), 1), WINDOW_PX**2, float(white))
    return ssim.reshape(-1, width)[:, : width - WINDOW_PX + 1]


def _sum_7(values: NDArray[np.float32], step: int) -> NDArray[np.float32]:
    """Running sums of seven values that lie ``step`` apart."""
    pairs = values[:-step] + values[step:]
    sums = pairs[: -5 * step] + pairs[2 * step : -3 * step]
    sums += pairs[4 * step : -step]
    sums += values[6 * step :]
    return sums
