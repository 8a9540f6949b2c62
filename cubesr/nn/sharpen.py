"""Sharpening the 20 m bands with the upscaled 10 m bands as guides. It has no weights.

Each band's detail is regressed on the guides', locally, at 20 m. The guides' finer detail is added in those
proportions, and the sum is made to agree with the measured pixels. docs/bands.md gives the reasons.

There are three grids: *coarse* (20 m), *middle* (10 m) and *fine* (the output's). Images are (y, band, x).
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cubesr.imaging.banded import Matrix, Separable, build_gaussian, build_linear, build_parabolas, build_spline

_PSF_SIGMA_PX = 0.5  # in coarse pixels: the mean of the six bands', so that they share the guides' statistics
# The regression, in coarse pixels. Detail is what the first Gaussian removes, and the window mixes the other two.
_DETAIL_SIGMA_PX, _NEAR_SIGMA_PX, _FAR_SIGMA_PX, _FAR_SHARE = 0.47, 1.0, 4.0, 0.25
_NOISE, _RIDGE = 3e-4, 0.005  # of a guide's detail: in reflectance, and as a share of its variance
_LEAST_CONTRAST = 1e-3
_OUTLIER = 4.0  # times the guides' contrast: what a band has beyond it is its own, such as a fire
_TRUSTED_FIT = 0.75  # the share of a band's variance that the guides must explain to lend their detail in full
# A relation fades as the scale shrinks. The middle grid's detail has a gain and a blur, and the fine grid's a gain.
_MIDDLE_GAIN, _MIDDLE_SIGMA_PX, _FINE_GAIN = 1.27, 0.445, 0.75
_FINE_GUIDES = 2  # more add nothing on the fine grid, where each costs a pass over every band
_PEDESTAL = 0.003  # the reflectance below which the square root turns linear
# Ringing stops at a share of the darkest pixel nearby: of the coarse grid on the middle one, and of that on the fine.
_MIDDLE_FLOOR, _FINE_FLOOR = 0.25, 0.85
# The absolute error to expect, from the detail that the guides do not explain, from all detail, and from the level.
_ERROR_OF_MISFIT, _ERROR_OF_DETAIL, _ERROR_OF_LEVEL, _LEAST_ERROR = 1.3, 2.4, 0.015, 1e-3


class Sharpened(NamedTuple):
    bands: list[Tensor]  # each (Y, X)
    error: Tensor | None  # (y, band, x) of the coarse grid: the absolute error to expect


class _Operators(NamedTuple):
    observe: Separable  # from the middle grid to what the sensor would measure of its interpolation
    invert: Separable  # from the coarse grid to the spline on the middle grid that is observed as it
    low_pass: Separable
    near: Separable
    window: Separable
    soften: Separable
    to_middle: Separable
    to_fine: Separable  # from the middle grid


def _build_matrices(size: int, scale: int) -> list[Matrix]:
    """Those of ``_Operators``, for an axis of ``size`` coarse pixels."""
    to_fine, spline = build_parabolas(2 * size, scale), build_spline(size, 2 * size)
    observe = build_gaussian(_PSF_SIGMA_PX * np.sqrt((2 * scale) ** 2 - 1), 2 * scale * size, size) @ to_fine
    low_pass, near, far = (build_gaussian(px, size, size) for px in (_DETAIL_SIGMA_PX, _NEAR_SIGMA_PX, _FAR_SIGMA_PX))
    invert, soften = spline @ np.linalg.inv(observe @ spline), build_gaussian(_MIDDLE_SIGMA_PX, 2 * size, 2 * size)
    window = near + _FAR_SHARE * (far - near)
    return [observe, invert, low_pass, near, window, soften, build_linear(size, 2 * size), to_fine]


@lru_cache(maxsize=32)
def _build_operators(height: int, width: int, scale: int, device: torch.device) -> _Operators:
    along_y = _build_matrices(height, scale)
    along_x = along_y if width == height else _build_matrices(width, scale)
    return _Operators(*map(partial(Separable, device=device), along_y, along_x))


def sharpen(bands: Tensor, guides: Sequence[Tensor], scale: int, *, with_error: bool = False) -> Sharpened:
    """Take (y, band, x) of the coarse grid to the grid of the (Y, X) ``guides``, which is ``2 * scale`` times finer.

    The most telling guides come first. Without any, the bands are only deconvolved. No band depends on another.
    """
    height, _, width = bands.shape
    apply = _build_operators(height, width, scale, bands.device)
    pooled = bands.new_empty(2 * height, len(guides), 2 * width)
    for guide, means in zip(guides, pooled.unbind(1), strict=True):
        rows = guide.unflatten(0, (-1, scale)).sum(1)
        means.copy_(rows.unflatten(1, (-1, scale)) @ rows.new_full([scale], scale**-2))
    observed = apply.observe(pooled)
    detail = torch.cat([observed, bands], 1)
    detail -= apply.low_pass(detail)
    slopes, fine_slopes = _regress(apply, detail, len(guides))

    lent = _combine(apply.to_middle(slopes * _MIDDLE_GAIN), pooled - _deconvolve(apply, observed))
    middle = _project(apply, apply.soften(lent).add_(_deconvolve(apply, bands)), bands)
    output = _refine(apply, middle, fine_slopes * _FINE_GAIN, guides, pooled)
    return Sharpened(output, _estimate_error(apply, bands, detail, slopes) if with_error else None)


def _refine(
    apply: _Operators, middle: Tensor, slopes: Tensor, guides: Sequence[Tensor], pooled: Tensor
) -> list[Tensor]:
    """Each band on the fine grid, with the finest detail of the first guides.

    That detail has no mean in any middle pixel. So it leaves the agreement as it is, and steps in its slopes unseen.
    """
    finest = [
        torch.sub(guide, smooth, out=smooth).unflatten(0, (len(slopes), -1))
        for guide, smooth in zip(guides, map(apply.to_fine, pooled.unbind(1)[:_FINE_GUIDES]), strict=False)
    ]
    rows = torch.minimum(middle[::2], middle[1::2])
    floor = _compute_floor(torch.minimum(rows[..., ::2], rows[..., 1::2]), _FINE_FLOOR)
    terms = torch.cat([floor[:, None], slopes], 1).permute(2, 1, 0, 3).contiguous()
    output = []
    for band, own_terms in zip(middle.unbind(1), terms, strict=True):
        fine = apply.to_fine(band).unflatten(0, (len(slopes), -1))
        # As a product, repeating columns is twice as fast.
        lowest, *steps = (own_terms[..., None] @ band.new_ones(1, fine.shape[1])).flatten(2)[:, :, None]
        fine.clamp_(min=lowest)
        for slope, part in zip(steps, finest, strict=True):
            fine.addcmul_(slope, part)
        output.append(fine.flatten(0, 1))
    return output


def _regress(apply: _Operators, detail: Tensor, guides: int) -> tuple[Tensor, Tensor]:
    """Local ridge regressions of the bands of ``detail`` on the ``guides`` that precede them, and on the first few.

    Slopes are (y, guide, band, x). Strong edges count no more than faint ones.
    """
    contrast = apply.near(detail[:, :guides].square().sum(1, keepdim=True)).add_(_LEAST_CONTRAST**2).sqrt_()
    scaled = (detail / contrast).clamp_(-_OUTLIER, _OUTLIER)
    system = apply.window(scaled[:, :guides, None] * scaled[:, None])
    variance, noise = apply.window(torch.cat([scaled[:, guides:], _NOISE / contrast], 1) ** 2).tensor_split([-1], 1)
    slopes = system[:, :, guides:]
    covariance, fine_slopes = slopes.clone(), slopes[:, :_FINE_GUIDES]
    for guide in range(guides):
        system[:, guide, guide].mul_(1 + _RIDGE).add_(noise[:, 0])
    for guide in range(guides):  # Gauss-Jordan elimination, for all pixels at once
        if guide == _FINE_GUIDES:
            fine_slopes = fine_slopes.clone()
        row = system[:, guide, guide + 1 :] / system[:, guide, guide, None]
        system[:, :, guide + 1 :].addcmul_(system[:, :, guide, None], row[:, None], value=-1)
        system[:, guide, guide + 1 :] = row
    trust = covariance.mul_(slopes).sum(1).div_(_TRUSTED_FIT * variance + 1e-12).clamp_(0, 1)[:, None]
    return slopes * trust, fine_slopes * trust


def _combine(slopes: Tensor, detail: Tensor) -> Tensor:
    """(y, band, x) from slopes (y, guide, band, x) and the guides' detail."""
    total = slopes.new_zeros(len(slopes), *slopes.shape[2:])
    for slope, part in zip(slopes.unbind(1), detail.unbind(1), strict=True):
        total.addcmul_(slope, part[:, None])
    return total


def _compress(image: Tensor) -> Tensor:
    """A square root, with a sign. Corrections made on this scale hardly ring into dark pixels, such as water's."""
    return image.abs().add_(_PEDESTAL).sqrt_().sub_(_PEDESTAL**0.5).copysign_(image)


def _expand(image: Tensor) -> Tensor:
    return image.abs().add_(2 * _PEDESTAL**0.5).mul_(image)


def _deconvolve(apply: _Operators, image: Tensor) -> Tensor:
    return _expand(apply.invert(_compress(image)))


def _project(apply: _Operators, middle: Tensor, bands: Tensor) -> Tensor:
    """Add to the middle grid what makes the sensor measure it as ``bands``, as far as that rings above the floor."""
    floor = apply.to_middle(_compute_floor(bands, _MIDDLE_FLOOR))
    correction = apply.invert(_compress(bands) - _compress(apply.observe(middle.clamp_(min=floor))))
    return _expand(correction.add_(_compress(middle))).clamp_(min=floor)


def _compute_floor(image: Tensor, share: float) -> Tensor:
    """A ``share`` of the least of each 3 x 3 pixels; or if that is negative, as much below it."""
    for axis in (0, 2):
        given, image, size = image, image.clone(), image.shape[axis] - 1
        for own, other in ((0, 1), (1, 0)):
            image.narrow(axis, own, size).clamp_(max=given.narrow(axis, other, size))
    return image.sub_(image.abs(), alpha=1 - share)


def _estimate_error(apply: _Operators, bands: Tensor, detail: Tensor, slopes: Tensor) -> Tensor:
    of_guides, own = detail.tensor_split([slopes.shape[1]], 1)
    misfit, contrast = (apply.near(part**2).sqrt() for part in (own - _combine(slopes, of_guides), own))
    return _ERROR_OF_MISFIT * misfit + _ERROR_OF_DETAIL * contrast + _ERROR_OF_LEVEL * bands.abs() + _LEAST_ERROR
