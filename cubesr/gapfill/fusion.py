"""Several years' fine images fused into one, each as far as it fits the coarse image nearby."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cubesr.core.grid import split_axis
from cubesr.gapfill.match import MatchedImage, enlarge_strip, warp
from cubesr.imaging.filters import smooth
from cubesr.imaging.tone import apply_tone_curves

# The window of the regression, in coarse pixels, and its ridge term.
_WINDOW_PX, _RIDGE = 2.0, 0.3
# How much a difference of level counts beside one of detail. Inside a large new roof, it is all that tells years apart.
_LEVEL_WEIGHT = 0.2
# From this scale on, bilinear warping loses only what no other year can tell, and takes a quarter of the time.
_BILINEAR_SCALE = 8
_STRIP_PIXELS = 2**18  # of the fine grid. Strips that stay in the cache are three times as fast as whole images.


class ReferenceImage(NamedTuple):
    image: Tensor  # on its own grid, and in its own geometry and radiometry
    matched: MatchedImage
    usable: Tensor  # (y, x): 1 where detail may be borrowed from it


class FusedImage(NamedTuple):
    image: Tensor  # on the references' grid, in the coarse image's geometry and radiometry
    known: Tensor  # (y, x): 1 where any reference is usable
    main: Tensor  # (y, x): the number of the reference with the most weight


def fuse_references(coarse: Tensor, references: Sequence[ReferenceImage]) -> FusedImage:
    """Each reference in turn is blended in, by the local weight under which the sensor would best see ``coarse``."""
    first, *others = references
    degraded, count, blends = first.matched.degraded, first.usable, []
    weights = torch.ones(1, *count.shape)
    for _, matched, usable in others:
        blends.append(blend := _fit_blend(coarse, degraded, matched.degraded, count, usable)[None])
        degraded, count = degraded.lerp(matched.degraded, blend), count + usable
        weights = torch.cat([weights * (1 - blend), blend])

    # NumPy asks for huge pages, which are mapped in a tenth of the time.
    image, scale = torch.from_numpy(np.empty(first.image.shape, np.float32)), first.image.shape[1] // len(count)
    for rows in split_axis(len(count), max(_STRIP_PIXELS // (scale * image.shape[2]), 1)):
        strip = image[:, scale * rows.start : scale * rows.stop]
        _align(first, rows, scale, out=strip)
        for other, blend in zip(others, blends, strict=True):
            strip.lerp_(_align(other, rows, scale), enlarge_strip(blend, rows, scale))
    return FusedImage(image, count.clamp(max=1), weights.max(0).indices)


def _align(reference: ReferenceImage, rows: slice, scale: int, out: Tensor | None = None) -> Tensor:
    flow, curves, *_ = reference.matched
    strip = warp(reference.image, flow, "bilinear" if scale >= _BILINEAR_SCALE else "bicubic", rows)
    return apply_tone_curves(strip, curves[..., rows, :].nan_to_num(), out)


def _fit_blend(coarse: Tensor, fused: Tensor, other: Tensor, count: Tensor, usable: Tensor) -> Tensor:
    """The weight (y, x) of ``other`` against a fusion of ``count`` images. Without evidence, all count alike."""
    known, even = count.clamp(max=1), 1 / (count + 1)
    differences = torch.stack([other - fused, coarse - fused.lerp(other, even)]) * known * usable
    step, misfit = differences - (1 - _LEVEL_WEIGHT) * smooth(differences, 1.0)
    along, power, noise = smooth(torch.stack([step * misfit, step * step, misfit * misfit]).sum(1), _WINDOW_PX)
    weight = (even + along / (power + _RIDGE * (noise - along**2 / (power + 1e-20)) + 1e-20)).clamp(1e-3, 1 - 1e-3)
    old, new = fade_edges(known) * (1 - weight), fade_edges(usable) * weight
    return new / (old + new + 1e-20)


def fade_edges(mask: Tensor) -> Tensor:
    """A (y, x) mask of ones that falls off over its outer two pixels, and is positive wherever it was."""
    return mask if mask.all() else mask * (2 * smooth(mask, 1.0) - 1).clamp(min=1e-6)
