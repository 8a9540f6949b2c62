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

from cubesr.imaging.filters import cache_constant, copy_rows, filter_separable, sum_weights

# Reflectance contrast that is about the sensor's noise; flatter ground is not amplified further.
_NOISE_FLOOR = 1e-3
# Mean squared difference of normalised detail at which a revisit counts half.
_HALF_AGREEMENT = 0.25
# Beside a glint, the full contrast would magnify the network's own noise into coloured speckle.
_MAX_GAIN = 0.1
_DIFFERENCE_GAIN = 4  # brings the differences between revisits to the range of the other inputs
VIEW_FEATURES_PER_BAND = 3
CONTEXT_FEATURES_PER_BAND = 4


class NormalisedInputs(NamedTuple):
    """All are (batch, channel, y, x)."""

    own: Tensor  # the target's detail
    difference: Tensor  # of each revisit and band from it, times the agreement
    agreement: Tensor  # a weight of 0 to 1 for each revisit and band
    trust: Tensor  # what the differences are still to be multiplied by
    context: tuple[Tensor, ...]
    agreeing: Tensor  # how many revisits show what the target does, itself included
    gain: Tensor  # the target image's contrast, in reflectance, with a ceiling

    def list_views(self) -> list[Tensor]:
        """The target's detail; and for each revisit and band, what it lends and its weight."""
        return [self.own, self.difference * self.trust, self.agreement]

    def join_context(self, *, with_count: bool) -> Tensor:
        # Past a few agreeing revisits, more change little, so the input is the reciprocal of their count.
        parts = [*self.context, *[2 / self.agreeing - 1] * with_count]
        return torch.cat(parts, 1).contiguous(memory_format=torch.channels_last)


def split_revisits(target: Tensor, *others: Tensor) -> list[Tensor]:
    """The views as (revisit, batch, y, x, band) each."""
    first, *rest = (part.unflatten(1, (-1, target.shape[1])).permute(1, 0, 3, 4, 2) for part in (target, *others))
    return [first.expand_as(rest[0]), *rest]


def _smooth(image: Tensor, taps: tuple[int, ...], gain: float = 1, offset: float = 0) -> Tensor:
    """A separable weighted mean, times ``gain``, plus ``offset``. The halo of a tile absorbs its darker edge."""
    channels, reach = image.shape[1], len(taps) // 2
    along_x, along_y = (cache_constant([[k * tap / sum(taps) for tap in taps]] * channels, image) for k in (1, gain))
    rows = F.conv2d(image, along_x[:, None, None], padding=(0, reach), groups=channels)
    bias = cache_constant([offset] * channels, image)
    return F.conv2d(rows, along_y[:, None, :, None], bias, padding=(reach, 0), groups=channels)


def local_mean(image: Tensor, taps: tuple[int, ...]) -> Tensor:
    """As ``filter_separable``, which is slower with the channels last."""
    return _smooth(image, taps).div_(sum_weights(image, taps).to(image.dtype))


def _take_bands(image: Tensor, bands: int) -> Tensor:
    """The first channels, from channels last to planes."""
    pixels = image.permute(0, 2, 3, 1)[..., :bands]
    return copy_rows(pixels).permute(0, 3, 1, 2).contiguous()


def normalise(frames: Tensor, dtype: torch.dtype, *, reject_change: bool = False) -> NormalisedInputs:
    """Split float32 (batch, revisit, band, y, x) reflectance into ``dtype`` inputs and the target's contrast."""
    batch, revisits, bands, height, width = frames.shape
    detail, level, variance = _normalise_detail(frames.flatten(1, 2), bands, dtype)
    own = _take_bands(detail, bands)
    # Matrix products repeat and sum over revisits several times as fast as repeat and sum do.
    summing = torch.eye(bands, dtype=dtype, device=frames.device).repeat(batch, 1, revisits)
    detail.flatten(2).mT.baddbmm_(own.flatten(2).mT, summing, alpha=-1)
    agreement = _smooth(detail * detail, (1, 2, 2, 2, 1), 1 / _HALF_AGREEMENT, 1).reciprocal_()
    difference = detail * agreement
    agreeing, total = ((summing @ each.flatten(2)).unflatten(2, (height, width)) for each in (agreement, difference))
    mean, trust = total / agreeing, own.new_full((), _DIFFERENCE_GAIN)
    if reject_change:
        trust = trust * _weigh_against_change(mean.float() * _DIFFERENCE_GAIN).to(dtype)
    tenfold = 10 * level
    brightness = tenfold.abs().add_((tenfold * tenfold).add_(1).sqrt_()).log_().copysign(level)  # a quick asinh
    absolute = (variance + _NOISE_FLOOR**2).log_().mul_(0.25).add_(2.2), brightness - 1
    context = own, mean * trust, *(each.to(dtype) for each in absolute)
    gain = (variance / (variance / _MAX_GAIN**2).add_(1)).sqrt_()
    return NormalisedInputs(own, difference, agreement, trust, context, agreeing, gain)


def _weigh_against_change(difference: Tensor) -> Tensor:
    """Near 0 where the other dates, taken together, differ from the target by a small object; else near 1.

    Aliasing and noise differ at the finest scale, and a season differs all over. An object is a lone blob.
    """
    soft = filter_separable(difference, (1, 2, 1))
    blobs, grain = ((part * part).mean(1, keepdim=True) for part in (soft, difference - soft))
    around = filter_separable(2.5 * blobs + 0.25 * grain, (1,) * 9)
    return 1 / (1 + (filter_separable(blobs, (1, 2, 1)) / (around + 1e-5)).square().square())


def _normalise_detail(stacked: Tensor, bands: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The detail of every channel in units of its contrast, and the local mean and variance of the first bands."""
    detail = stacked.contiguous(memory_format=torch.channels_last)
    level = local_mean(detail, (1, 3, 4, 3, 1))
    target_level = _take_bands(level, bands)
    detail = detail - level
    del level
    variance = _smooth(detail * detail, (1, 3, 5, 6, 5, 3, 1))
    target_variance = _take_bands(variance, bands)
    return (detail * variance.add_(_NOISE_FLOOR**2).rsqrt_()).to(dtype), target_level, target_variance
