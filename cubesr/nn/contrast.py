"""Local contrast normalisation: the fixed front end of the compact networks.

The network sees each revisit's detail in units of that revisit's local contrast, and what it predicts
is multiplied by the local contrast of the target image. Three things follow whatever the weights are:
an even field stays even, an object that only other dates have cannot appear on even ground, and snow,
water and glints all reach the network in the same numeric range.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.imaging.filters import cache_constant, filter_separable

# Reflectance contrast that is about the sensor's noise; flatter ground is not amplified further.
_NOISE_FLOOR = 1e-3
# Mean squared difference of normalised detail at which a revisit counts half.
_HALF_AGREEMENT = 0.25
# Beside a glint, the full contrast would magnify the network's own noise into coloured speckle.
_MAX_GAIN = 0.1
VIEW_FEATURES_PER_BAND = 3
CONTEXT_FEATURES_PER_BAND = 4


class NormalisedInputs(NamedTuple):
    """All are (batch, channel, y, x)."""

    views: tuple[Tensor, ...]  # the target's detail; and for each revisit and band, what it lends and its weight
    context: tuple[Tensor, ...]
    agreeing: Tensor  # how many revisits show what the target does, itself included
    gain: Tensor  # the target image's contrast, in reflectance, with a ceiling

    def join_context(self, *, with_count: bool) -> Tensor:
        # Past a few agreeing revisits, more change little, so the input is the reciprocal of their count.
        parts = [*self.context, *[2 / self.agreeing - 1] * with_count]
        return torch.cat([part.permute(0, 2, 3, 1) for part in parts], -1).permute(0, 3, 1, 2)


def split_revisits(target: Tensor, *others: Tensor) -> list[Tensor]:
    """The ``views`` as (revisit, batch, y, x, band) each."""
    first, *rest = (part.unflatten(1, (-1, target.shape[1])).permute(1, 0, 3, 4, 2) for part in (target, *others))
    return [first.expand_as(rest[0]), *rest]


def _smooth(image: Tensor, taps: tuple[int, ...]) -> Tensor:
    """A separable weighted mean. Near the edge it is darkened, which the halo of a tile absorbs."""
    kernel = cache_constant([[row * column / sum(taps) ** 2 for column in taps] for row in taps], image)
    channels = image.shape[1]
    return F.conv2d(image, kernel.repeat(channels, 1, 1, 1), padding=len(taps) // 2, groups=channels)


def local_mean(image: Tensor, taps: tuple[int, ...]) -> Tensor:
    return _smooth(image, taps).div_(_smooth(torch.ones_like(image[:1, :1]), taps))


def normalise(frames: Tensor, dtype: torch.dtype, *, reject_change: bool = False) -> NormalisedInputs:
    """Split float32 (batch, revisit, band, y, x) reflectance into ``dtype`` inputs and the target's contrast."""
    _, revisits, bands, _, _ = frames.shape
    detail, level, variance = _normalise_detail(frames.flatten(1, 2), bands, dtype)
    own = detail[:, :bands].contiguous(memory_format=torch.channels_last)
    # 1 x 1 convolutions repeat and sum over revisits several times as fast as repeat and sum do.
    summing = torch.eye(bands, dtype=dtype, device=frames.device).repeat(1, revisits)[..., None, None]
    difference = F.conv2d(-own, summing.transpose(0, 1)).add_(detail)
    agreement = _smooth(difference * difference, (1, 2, 2, 2, 1)).div_(_HALF_AGREEMENT).add_(1).reciprocal_()
    borrowed = (difference * agreement).mul_(4)
    agreeing, all_borrowed = F.conv2d(agreement, summing), F.conv2d(borrowed, summing)
    if reject_change:
        trust = _weigh_against_change((all_borrowed / agreeing).float()).to(dtype)
        borrowed, all_borrowed = borrowed * trust, all_borrowed * trust
    brightness = (10 * level.abs() + (100 * level.square() + 1).sqrt()).log().copysign(level)  # a quick asinh
    absolute = torch.cat([(variance + _NOISE_FLOOR**2).log() / 4 + 2.2, brightness - 1], 1)
    gain = (variance / (1 + variance / _MAX_GAIN**2)).sqrt()
    return NormalisedInputs(
        (own, borrowed, agreement), (own, all_borrowed / agreeing, absolute.to(dtype)), agreeing, gain
    )


def _weigh_against_change(difference: Tensor) -> Tensor:
    """Near 0 where the other dates, taken together, differ from the target by a small object; else near 1.

    Aliasing and noise differ at the finest scale, and a season differs all over. An object is a lone blob.
    """
    soft = filter_separable(difference, (1, 2, 1))
    blobs, grain = soft.square().mean(1, keepdim=True), (difference - soft).square().mean(1, keepdim=True)
    around = filter_separable(2.5 * blobs + 0.25 * grain, (1,) * 9)
    return 1 / (1 + (filter_separable(blobs, (1, 2, 1)) / (around + 1e-5)).square().square())


def _normalise_detail(stacked: Tensor, bands: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The detail of every channel in units of its contrast, and the local mean and variance of the first bands."""
    detail = stacked.contiguous(memory_format=torch.channels_last)
    level = local_mean(detail, (1, 3, 4, 3, 1))
    detail, level = detail - level, level[:, :bands].contiguous()
    variance = _smooth(detail * detail, (1, 3, 5, 6, 5, 3, 1))
    target_variance = variance[:, :bands].clone(memory_format=torch.contiguous_format)
    return (detail * variance.add_(_NOISE_FLOOR**2).rsqrt_()).to(dtype), level, target_variance
