"""Which pixels of two images, each from 0 to 1, show the same structure, by SSIM in sliding windows."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cubesr.blocks.images import Image
from cubesr.core.nodata import valid_pixels
from cubesr.imaging.register import shift_between, translate_valid

_C1, _C2 = 0.01**2, 0.03**2
# The adaptive threshold lets this share of unrelated ground pass. Even ground is alike everywhere, so it has a ceiling.
_BY_CHANCE, _HIGHEST_THRESHOLD = 0.05, 0.9
# Registration reaches 3 px, so it is first done on means of this many.
_COARSE_PX = 3


@dataclass(frozen=True)
class Test:
    window: int
    stride: int
    threshold: float | Literal["adaptive"]
    align: bool

    def stable(self, first: Image, second: Image) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The stable pixels, and those that both images have. The first window is at their corner."""
        second = _aligned(first, second) if self.align else second
        known = valid_pixels(first) & valid_pixels(second)
        threshold = self.threshold
        if isinstance(threshold, str):
            unrelated = np.roll(second, np.array(known.shape) // 2, (1, 2))
            chance = self.response(first, unrelated)
            chance = chance[np.isfinite(chance)]
            threshold = min(np.quantile(chance, 1 - _BY_CHANCE), _HIGHEST_THRESHOLD) if chance.size else 1
        cell, (height, width) = math.gcd(self.window, self.stride), known.shape
        stable = (self.response(first, second) > threshold).repeat(cell, 1).repeat(cell, 0)
        return stable[:height, :width] & known, known

    def response(self, first: Image, second: Image) -> NDArray[np.float64]:
        """The mean SSIM of the windows over each cell: a square whose pixels all lie in the same windows."""
        cell = math.gcd(self.window, self.stride)
        span, step = self.window // cell, self.stride // cell
        counts = [max(-(-(size - self.window) // self.stride), 0) + 1 for size in first.shape[1:]]
        sides = [(count - 1) * self.stride + self.window for count in counts]
        known = valid_pixels(first) & valid_pixels(second)
        padding = [(0, 0), *((0, side - size) for side, size in zip(sides, known.shape, strict=True))]
        a, b, weight = (
            np.pad(np.where(known, image, 0.0).astype(np.float64), padding) for image in (first, second, known[None])
        )

        def sums(values: NDArray[np.float64]) -> NDArray[np.float64]:
            for _ in range(2):
                rows = values.reshape(len(values), -1, cell, values.shape[2]).sum(2)
                last = rows.shape[1] - span + 1
                values = np.sum([rows[:, offset : last + offset : step] for offset in range(span)], 0).swapaxes(1, 2)
            return values

        pixels = sums(weight)
        usable, pixels = 2 * pixels[0] >= self.window**2, pixels.clip(2)
        mean_a, mean_b = sums(a) / pixels, sums(b) / pixels
        product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
        covariance = (sums(a * b) - pixels * product) / (pixels - 1)
        variances = (sums(a * a + b * b) - pixels * squares) / (pixels - 1)
        ssim = ((2 * product + _C1) * (2 * covariance + _C2) / ((squares + _C1) * (variances + _C2))).mean(0)

        spread = np.zeros((2, *(side // cell for side in sides)))
        for row, column in np.ndindex(span, span):
            spread[:, row::step, column::step][:, : counts[0], : counts[1]] += ssim * usable, usable
        return np.where(spread[1] > 0, spread[0] / spread[1].clip(1), np.nan)


def _aligned(first: Image, second: Image) -> Image:
    """``second`` moved onto ``first``, or left where it is without a sure match."""

    def coarse(image: Image) -> Image:
        height, width = (size - size % _COARSE_PX for size in image.shape[1:])
        corners = [image[:, y:height:_COARSE_PX, x:width:_COARSE_PX] for y, x in np.ndindex(_COARSE_PX, _COARSE_PX)]
        return np.mean(corners, 0)

    y, x = (round(_COARSE_PX * part) for part in shift_between(coarse(first), coarse(second)) or (0, 0))
    dy, dx = shift_between(first, translate_valid(second, (y, x))) or (0, 0)
    return translate_valid(second, (y + dy, x + dx))
