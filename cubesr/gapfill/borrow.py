"""Reference-based upscaling: one year's ground from its coarse image and the fine images of other years.

The network sees the coarse image and a fusion of the references. Where it borrows nothing, a base model's output
stands in. One that saw several revisits knows what the network does not, so elsewhere the two are mixed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cubesr.core.grid import split_axis
from cubesr.gapfill.fusion import ReferenceImage, fade_edges, fuse_references
from cubesr.imaging.filters import average_boxes, repeat_pixels, resize, smooth, upsample
from cubesr.imaging.psf import apply_blur
from cubesr.inference.runner import Runner
from cubesr.nn.borrow import MIRRORED_PX, SCALE, mirror_edges, stack_inputs

# Where the network carries over less than the first share of the references' detail, the ground has changed and none
# of it is taken. From the second share on, all of it is.
_CHANGED, _UNCHANGED = 0.15, 0.25
# The window, in coarse pixels, and the ridge term of the regression that mixes in a base model.
_MIX_SIGMA_PX, _RIDGE = 3.0, 0.2
_SHARPENING_PX, _SHARPENING = 0.6, 0.25  # an unsharp mask, on the network's grid
# The network runs on strips of up to this many coarse pixels, since larger tensors are slow to allocate.
_STRIP_PIXELS, _STRIP_HALO_PX = 42_000, 7


class BaseOutput(NamedTuple):
    image: Tensor
    revisits: int


def borrow_detail(
    runner: Runner,
    coarse: Tensor,
    blur: Tensor,
    references: Sequence[ReferenceImage],
    base: BaseOutput | None,
    scale: int,
) -> tuple[Tensor, Tensor]:
    """The ground (band, Y, X), and for each coarse pixel the number of its main reference, or -1.

    Wherever nothing is borrowed, the result is ``base`` if there is one.
    """
    bands, height, width = coarse.shape
    shape, working = (scale * height, scale * width), (SCALE * height, SCALE * width)
    if not references:
        nothing = torch.zeros(bands, *working), coarse, torch.zeros_like(blur)
        alone = _project(_predict(runner, coarse, blur, *nothing), coarse, blur) if base is None else base.image
        return resize(alone, shape), torch.full((height, width), -1)

    fused = fuse_references(coarse, references)
    fine = resize(fused.image, working)
    degraded = apply_blur(fine, blur)
    output, smoothest = _predict(runner, coarse, blur, fine, degraded, fused.known), resize(coarse, working)
    added, offered = output - smoothest, fine - resize(degraded, working)
    carried = _fit_share(added, offered, 0.8) * fused.known
    taken = ((carried - _CHANGED) / (_UNCHANGED - _CHANGED)).clamp(0, 1)
    output = _project(output.addcmul_(offered, repeat_pixels(carried * (taken - 1), SCALE)), coarse, blur)
    if SCALE % scale:  # resampling to the archive's grid softens
        output.lerp_(smooth(output, _SHARPENING_PX), -_SHARPENING)

    share = taken * fade_edges(fused.known)
    if base is not None:
        reduced, weight = resize(base.image, working), 1 - share
        if base.revisits > 1:
            linear = _project(smoothest, coarse, blur, steps=3)  # what both know, and must not count as agreement
            own, other = _fit_weights(output - linear, reduced - linear)
            share, weight = share * own, weight + share * other
            output = linear + output.sub_(linear).mul_(_enlarge(share)) + (reduced - linear).mul_(_enlarge(weight))
        else:
            output.lerp_(reduced, _enlarge(weight))
    if scale != SCALE:  # what the network's grid cannot hold follows in the proportion of the finest that it does
        part, whole = (image - smooth(image, 0.8) for image in (added.sum(0, True), offered.sum(0, True)))
        kept = repeat_pixels(share * _fit_share(part, whole, 1.0), scale)
        for band, held, made in zip(*(image.split(1) for image in (fused.image, fine, output)), strict=True):
            torch.addcmul(resize(made, shape), band.sub_(resize(held, shape)), kept, out=band)
        output = fused.image
    if base is not None and min(base.image.shape[1], shape[0]) > working[0]:
        output.addcmul_(resize(base.image, shape) - resize(reduced, shape), repeat_pixels(weight, scale))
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


def _project(image: Tensor, coarse: Tensor, blur: Tensor, steps: int = 1) -> Tensor:
    """Back-projection, in place: what the sensor would miss of ``coarse`` is added."""
    for _ in range(steps):
        image += upsample(coarse - apply_blur(image, blur), SCALE, "bicubic")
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
