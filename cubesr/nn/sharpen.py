"""Sharpening the 20 m bands with the upscaled 10 m bands as guides. It has no weights.

Each band's detail is regressed on the guides', locally, at 20 m. The guides' finer detail is added in those
proportions, and the sum is made to agree with the measured pixels. docs/bands.md gives the reasons.

There are three grids: *coarse* (20 m), *middle* (10 m) and *fine* (the output's). Images are (y, band, x).
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.imaging import banded
from cubesr.imaging.banded import Banded, Matrix

PSF_SIGMA_PX = 0.5  # in coarse pixels: the mean of the six bands', so that they share the guides' statistics
# The regression. Detail is what the first Gaussian removes; its window is the sum of two more, in coarse pixels.
_DETAIL_SIGMA_PX, _NEAR_SIGMA_PX, _FAR_SIGMA_PX, _FAR_WEIGHT = 0.47, 1.0, 4.0, 0.3
_NOISE, _RIDGE = 3e-4, 0.005  # of a guide's detail: in reflectance, and as a share of its variance
_LEAST_CONTRAST = 1e-3
_OUTLIER = 4.0  # times the guides' contrast: what a band has beyond it is its own, such as a fire
_TRUSTED_FIT = 0.75  # the share of a band's variance that the guides must explain to lend their detail in full
# A relation fades as the scale shrinks. The middle grid's detail has a gain and a blur, and the fine grid's a gain.
_MIDDLE_GAIN, _MIDDLE_SIGMA_PX, _FINE_GAIN = 1.14, 0.445, 0.75
_FLOOR = 0.25  # ringing stops at this share of the darkest pixel nearby
_PROJECTIONS = 2  # one is exact, unless it meets the floor
# The absolute error to expect, from the detail that the guides do not explain, from all detail, and from noise.
_ERROR_OF_MISFIT, _ERROR_OF_DETAIL, _LEAST_ERROR = 2.0, 1.0, 1e-3


class Sharpened(NamedTuple):
    bands: list[Tensor]  # each (Y, X)
    error: Tensor | None  # (y, band, x) of the coarse grid: the absolute error to expect


def _observe(size: int, scale: int) -> Matrix:
    """From the middle grid to what the sensor would measure of its interpolation."""
    sigma = PSF_SIGMA_PX * np.sqrt((2 * scale) ** 2 - 1)
    return banded.sample_gaussian(sigma, 2 * scale * size, size) @ banded.sample_parabolas(2 * size, scale)


def _invert(size: int, scale: int) -> Matrix:
    """From the coarse grid to the spline on the middle grid that the sensor would measure as it."""
    spline = banded.sample_spline(size, 2 * size)
    return spline @ np.linalg.inv(_observe(size, scale) @ spline)


# Each makes the matrix of one axis, from its size in coarse pixels and the fine pixels in a middle one.
_OPERATORS: dict[str, Callable[[int, int], Matrix]] = {
    "observe": _observe,
    "invert": _invert,
    "low-pass": lambda size, _: banded.sample_gaussian(_DETAIL_SIGMA_PX, size, size),
    "near": lambda size, _: banded.sample_gaussian(_NEAR_SIGMA_PX, size, size),
    "far": lambda size, _: banded.sample_gaussian(_FAR_SIGMA_PX, size, size),
    "soften": lambda size, _: banded.sample_gaussian(_MIDDLE_SIGMA_PX, 2 * size, 2 * size),
    "coarse to middle": lambda size, _: banded.sample_linear(size, 2 * size),
    "middle to fine": lambda size, scale: banded.sample_parabolas(2 * size, scale),
    "bicubic": lambda size, scale: banded.sample_kernel(
        partial(banded.weigh_cubic, slope=-0.75), 2, size, 2 * scale * size
    ),
}


@lru_cache(maxsize=256)
def _build_operator(name: str, size: int, scale: int, device: torch.device) -> Banded:
    return Banded(_OPERATORS[name](size, scale), device)


class _Grids:
    """The operators of one tile."""

    def __init__(self, bands: Tensor, scale: int) -> None:
        self._shape, self._settings = (bands.shape[0], bands.shape[-1]), (scale, bands.device)

    def apply(self, name: str, image: Tensor) -> Tensor:
        rows, columns = (_build_operator(name, size, *self._settings) for size in self._shape)
        # Along x is the slower, so it runs on the smaller image.
        if name == "observe":
            return columns.along_x(rows.along_y(image))
        return rows.along_y(columns.along_x(image))


def interpolate(bands: Tensor, scale: int) -> list[Tensor]:
    """Each band of the coarse grid as (Y, X), by bicubic interpolation."""
    return [_Grids(bands, scale).apply("bicubic", band) for band in bands.unbind(1)]


def sharpen(bands: Tensor, guides: Sequence[Tensor], scale: int, *, with_error: bool = False) -> Sharpened:
    """Take (y, band, x) of the coarse grid to the grid of any number of (Y, X) ``guides``, ``2 * scale`` times finer.

    The bands do not depend on each other. Without guides, they are only deconvolved.
    """
    grids, (height, _, width) = _Grids(bands, scale), bands.shape
    pooled = bands.new_empty(2 * height, len(guides), 2 * width)
    for guide, means in zip(guides, pooled.unbind(1), strict=True):
        rows = guide.unflatten(0, (-1, scale)).sum(1)
        means.copy_(rows.unflatten(1, (-1, scale)) @ rows.new_full([scale], scale**-2))
    observed = grids.apply("observe", pooled)
    both = torch.cat([observed, bands], 1)
    guide_detail, detail = (both - grids.apply("low-pass", both)).split([len(guides), bands.shape[1]], 1)
    slopes = _regress(grids, guide_detail, detail)

    lent = _combine(grids.apply("coarse to middle", slopes * _MIDDLE_GAIN), pooled - grids.apply("invert", observed))
    middle = _project(grids, grids.apply("soften", lent), bands)
    # This detail has no mean in any middle pixel, so it leaves the agreement as it is, and steps in its slopes unseen.
    finest = [
        torch.sub(guide, (smooth := grids.apply("middle to fine", means)), out=smooth).view(height, 2 * scale, -1)
        for guide, means in zip(guides, pooled.unbind(1), strict=True)
    ]
    output = [grids.apply("middle to fine", band) for band in middle.unbind(1)]
    for band, own_slopes in zip(output, (slopes * _FINE_GAIN).unbind(2), strict=True):
        steps = own_slopes[..., None].expand(-1, -1, -1, 2 * scale).flatten(2)
        for slope, part in zip(steps.split(1, 1), finest, strict=False):
            band.view_as(part).addcmul_(slope, part)
    if not with_error:
        return Sharpened(output, None)
    misfit, contrast = (
        grids.apply("near", part**2).sqrt() for part in (detail - _combine(slopes, guide_detail), detail)
    )
    return Sharpened(output, _ERROR_OF_MISFIT * misfit + _ERROR_OF_DETAIL * contrast + _LEAST_ERROR)


def _combine(slopes: Tensor, detail: Tensor) -> Tensor:
    """(y, band, x) from slopes (y, guide, band, x) and the guides' detail."""
    total = torch.zeros_like(slopes[:, :1].sum(1))
    for slope, part in zip(slopes.unbind(1), detail.unbind(1), strict=True):
        total.addcmul_(slope, part[:, None])
    return total


def _regress(grids: _Grids, guides: Tensor, bands: Tensor) -> Tensor:
    """The slopes (y, guide, band, x) of local ridge regressions. Strong edges count no more than faint ones."""
    count = guides.shape[1]
    contrast = grids.apply("near", guides.square().sum(1, keepdim=True)).add_(_LEAST_CONTRAST**2).sqrt_()
    scaled = torch.cat([guides, bands], 1).div_(contrast).clamp_(-_OUTLIER, _OUTLIER)

    def average(image: Tensor) -> Tensor:
        return grids.apply("near", image).add_(grids.apply("far", image), alpha=_FAR_WEIGHT)

    system = average(scaled[:, :count, None] * scaled[:, None])
    variance, noise = average(torch.cat([scaled[:, count:] ** 2, (_NOISE / contrast) ** 2], 1)).tensor_split([-1], 1)
    covariance = system[:, :, count:].clone()
    for guide in range(count):
        system[:, guide, guide].mul_(1 + _RIDGE).add_(noise[:, 0])
    for guide in range(count):  # Gauss-Jordan elimination, for all pixels at once
        row = system[:, guide, guide + 1 :] / system[:, guide, guide, None]
        system[:, :, guide + 1 :].addcmul_(system[:, :, guide, None], row[:, None], value=-1)
        system[:, guide, guide + 1 :] = row
    slopes = system[:, :, count:]
    explained = covariance.mul_(slopes).sum(1) / (variance + 1e-12)
    return slopes * explained.div_(_TRUSTED_FIT).clamp_(0, 1)[:, None]


def _project(grids: _Grids, middle: Tensor, bands: Tensor) -> Tensor:
    """Add to the middle grid what makes the sensor measure it as ``bands``, as far as that rings above the floor."""
    darkest = -F.max_pool2d(-bands.transpose(0, 1), 3, 1, 1).transpose(0, 1)
    floor = grids.apply("coarse to middle", torch.minimum(_FLOOR * darkest, darkest / _FLOOR))
    for _ in range(_PROJECTIONS):
        middle = grids.apply("invert", bands - grids.apply("observe", middle)).add_(middle).clamp_(min=floor)
    return middle
