"""Reference-based upscaling: one year's ground from its coarse image and the fine images of other years.

The network sees the coarse image and a fusion of the references. Where it borrows nothing, a base model's output
stands in. One that saw several revisits knows what the network does not, so elsewhere the two are mixed.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cubesr.core.grid import split_axis
from cubesr.gapfill.fusion import FusedImage, fade_edges
from cubesr.gapfill.resample import change_scale
from cubesr.imaging.filters import Taps, average_boxes, filter_separable, resize, smooth, upsample
from cubesr.imaging.psf import apply_blur, apply_psf_family, mix_psf_family, sample_round_trips
from cubesr.imaging.tone import widen
from cubesr.inference.runner import Runner
from cubesr.nn.borrow import MIRRORED_PX, SCALE, mirror_edges, stack_inputs

# Where the network carries over less than the first share of the references' detail, the ground has changed and none
# of it is taken. From the second share on, all of it is.
_CHANGED, _UNCHANGED = 0.15, 0.25
# The window, in coarse pixels, and the ridge term of the regression that mixes in a base model.
_MIX_SIGMA_PX, _RIDGE = 3.0, 0.2
_SHARPENING = 0.04  # on the network's grid, since resampling to the archive's softens
# The network runs on strips of up to this many coarse pixels, since larger tensors are slow to allocate.
_STRIP_PIXELS, _STRIP_HALO_PX = 42_000, 7


class BaseOutput(NamedTuple):
    image: Tensor
    revisits: int


def borrow_detail(
    runner: Runner,
    coarse: Tensor,
    blur: Tensor,
    fused: FusedImage | None,
    base: BaseOutput | None,
    scale: int,
) -> tuple[Tensor, Tensor]:
    """The ground (band, Y, X), and for each coarse pixel the number of its main reference, or -1.

    Wherever nothing is borrowed, the result is ``base`` if there is one. ``fused`` is overwritten.
    """
    bands, height, width = coarse.shape
    shape, working = (scale * height, scale * width), (SCALE * height, SCALE * width)
    if fused is None:
        nothing = torch.zeros(bands, *working), coarse, torch.zeros_like(blur)
        alone = _project(_predict(runner, coarse, blur, *nothing), coarse, blur) if base is None else base.image
        return resize(alone, shape), torch.full((height, width), -1)

    fine = change_scale(fused.image, scale, SCALE)
    degraded = apply_blur(fine, blur)
    output = _predict(runner, coarse, blur, fine, degraded, fused.known)
    added, offered = upsample(-coarse, SCALE, "bicubic").add_(output), upsample(-degraded, SCALE, "bicubic").add_(fine)
    carried = _fit_share(added, offered, 0.8) * fused.known
    taken = ((carried - _CHANGED) / (_UNCHANGED - _CHANGED)).clamp(0, 1)
    output = _project(_add_weighted(output, offered, carried * (taken - 1)), coarse, blur)

    share = taken * fade_edges(fused.known)
    if base is not None:
        reduced, weight = resize(base.image, working), 1 - share
        if base.revisits > 1:
            linear = _deconvolve(coarse, blur)  # what both know, and must not count as agreement
            detail, base_detail = output.sub_(linear), reduced - linear
            own, other = _fit_weights(detail, base_detail)
            share, weight = share * own, weight + share * other
            output = linear.addcmul_(detail, _enlarge(share)).addcmul_(base_detail, _enlarge(weight))
        else:
            output.lerp_(reduced, _enlarge(weight))
    if scale != SCALE:  # what the network's grid cannot hold follows in the proportion of the finest that it does
        part, whole = (image.sub_(smooth(image, 0.8)) for image in (added.sum(0, True), offered.sum(0, True)))
        finest = change_scale(fine.neg_(), SCALE, scale, onto=fused.image)
        finest.unflatten(1, (height, scale)).mul_(widen(share * _fit_share(part, whole, 1.0), scale))
        output = change_scale(output, SCALE, scale, sharpening=_SHARPENING * bool(SCALE % scale), onto=finest)
    if base is not None and min(base.image.shape[1], shape[0]) > working[0]:
        _add_weighted(output, resize(base.image, shape) - resize(reduced, shape), weight)
    return output, torch.where(taken > 0, fused.main, -1)


def _predict(runner: Runner, *inputs: Tensor) -> Tensor:
    """The network's output for the arguments of ``stack_inputs``."""
    (bands, height, width), planes = inputs[0].shape, stack_inputs(*mirror_edges(inputs))
    output = np.empty((bands, height, SCALE, width, SCALE), np.float32)
    for rows in split_axis(height, math.ceil(height / math.ceil(height * width / _STRIP_PIXELS))):
        start, stop = rows.start + MIRRORED_PX, rows.stop + MIRRORED_PX
        first = max(start - _STRIP_HALO_PX, 0)
        (cells,) = runner.map([planes[..., first : stop + _STRIP_HALO_PX, :].numpy], with_error=False)
        for band, made in zip(output, cells, strict=False):
            band[rows] = made[start - first : stop - first, :, MIRRORED_PX:-MIRRORED_PX]
    return torch.from_numpy(output).view(bands, SCALE * height, SCALE * width)


def _project(image: Tensor, coarse: Tensor, blur: Tensor) -> Tensor:
    """Back-projection, in place: what the sensor would miss of ``coarse`` is added."""
    return image.add_(upsample(coarse - apply_blur(image, blur), SCALE, "bicubic"))


def _deconvolve(coarse: Tensor, blur: Tensor) -> Tensor:
    """Bicubic interpolation after three back-projections, which need only the coarse grid."""
    sharper = coarse
    for _ in range(3):
        views = torch.stack([filter_separable(sharper, taps) for taps in _sample_round_trips()])
        sharper = sharper + coarse - mix_psf_family(views, blur)
    return upsample(sharper, SCALE, "bicubic")


@cache
def _sample_round_trips() -> list[Taps]:
    """What each member of the PSF family makes of one pixel that is interpolated bicubically."""
    return list(map(tuple, sample_round_trips(lambda fine: apply_psf_family(fine, SCALE), SCALE)))


def _add_weighted(image: Tensor, other: Tensor, weight: Tensor) -> Tensor:
    """In place, with one weight for each coarse pixel."""
    rows = len(weight), image.shape[1] // len(weight)
    image.unflatten(1, rows).addcmul_(other.unflatten(1, rows), widen(weight, rows[1]))
    return image


def _enlarge(weight: Tensor) -> Tensor:
    return upsample(weight, SCALE, "bilinear")


def _correlate(first: Tensor, second: Tensor, sigma: float) -> Tensor:
    return smooth(average_boxes((first * second).sum(0), SCALE, SCALE), sigma)


def _fit_share(part: Tensor, whole: Tensor, sigma: float) -> Tensor:
    """The local regression slope of ``part`` on ``whole``, from 0 to 1."""
    return (_correlate(part, whole, sigma) / (_correlate(whole, whole, sigma) + 1e-12)).clamp(0, 1)


def _fit_weights(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The weights (y, x) of least error for two estimates of the same detail.

    Each is the best guess from what it saw, so it correlates with the truth as much as with itself. That gives the
    normal equations without the truth. Estimates that agree share a weight of one; independent ones add up.
    """
    one, two = ((1 + _RIDGE) * _correlate(each, each, _MIX_SIGMA_PX) + 1e-12 for each in (first, second))
    both = _correlate(first, second, _MIX_SIGMA_PX)
    weight = (two * (one - both) / (one * two - both**2)).clamp(0, 1)
    return weight, (1 - weight * both / two).clamp(0, 1)
