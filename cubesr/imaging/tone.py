"""Radiometric matching of a fine image to a coarse image of the same ground, by tone curves or by histograms.

``shared`` is always a (y, x) weight that is 1 on the coarse pixels where both images have data.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.core.grid import Window
from cubesr.core.nodata import valid_pixels
from cubesr.imaging import Image
from cubesr.imaging.filters import inpaint_to_tensor, resize, smooth
from cubesr.imaging.inpaint import coarsen_mask
from cubesr.imaging.nodes import NodeGrid
from cubesr.imaging.psf import PSF_FAMILY, apply_blur, apply_psf_family, mix_psf_family

# Contrast is compared between these sigmas, in coarse pixels: finer depends on the optics, coarser on the season.
_FINEST_PX, _COARSEST_PX = 0.7, 3.0
_SHADING_PX = 1.5
# Drop in residual at which the quadratic term gets a weight of 0.5.
_HALF_QUADRATIC = 0.05
_MIN_CURVE_PIXELS, _MIN_BLUR_PIXELS = 9, 36
_DEFAULT_BLUR = 1.5
# Of a float32's 23 bits. Values then share a bin only within 0.006% of each other, so whole numbers to 16,384 never do.
_DROPPED_BITS = 9
Values = NDArray[np.float64]


def match_tone(fine: Image, coarse: Image, nodes: NodeGrid | None = None) -> Image:
    """Apply the tone curves under which the sensor would see ``coarse``, then add its broad shading."""
    scale, known = fine.shape[-1] // coarse.shape[-1], valid_pixels(fine)
    (target, clear), (image, _) = inpaint_to_tensor(coarse), inpaint_to_tensor(fine)
    shared, nodes = clear * torch.from_numpy(coarsen_mask(known, scale)), nodes or NodeGrid.over(coarse.shape)
    views = apply_psf_family(image, scale)
    blur = estimate_blur(target, [(views, shared)], nodes)
    curves = fit_tone_curves(target, mix_psf_family(views, blur), apply_blur(image.square(), blur), shared, nodes)
    image = apply_tone_curves(image, curves.nan_to_num())
    image += resize(fit_shading(target - apply_blur(image, blur), shared, _SHADING_PX), known.shape)
    return np.where(known, image.numpy(), np.nan)


def estimate_blur(coarse: Tensor, others: Sequence[tuple[Tensor, Tensor]], nodes: NodeGrid) -> Tensor:
    """The blur (y, x) at which fine images have the same ratio of high to middle frequencies as ``coarse``.

    ``others`` holds ``apply_psf_family`` of each co-registered fine image, and its ``shared``. A least-squares fit
    would take every change on the ground for blur; a ratio of powers does not.
    """
    passbands = []
    for views, shared in others:
        images = torch.cat([coarse[None], views])
        soft = smooth(images, 0.8, shared)
        passbands.append(((images - soft) * shared, (soft - smooth(soft, 2.0, shared)) * shared, shared))

    def estimate(square: Window) -> tuple[float, float]:
        found = []
        for high, middle, shared in passbands:
            if (count := float(shared[square].sum())) >= _MIN_BLUR_PIXELS:
                high, middle = high[..., *square], middle[..., *square]
                powers = [part.square().sum((2, 3)).double() + 1e-20 for part in (high, middle)]
                ratios = (powers[1] / powers[0]).log().mean(1).numpy()
                r2 = float(((middle[0] * middle[2]).sum((1, 2)) ** 2 / (powers[1][0] * powers[1][2])).mean())
                blur = np.interp(ratios[0], np.maximum.accumulate(ratios[1:]), range(len(PSF_FAMILY)))
                found.append((blur, count * r2**2 / (1.01 - r2)))
        blurs, weights = np.array([*found, (_DEFAULT_BLUR, 10.0)]).T
        return blurs @ weights / weights.sum(), weights.sum()

    return torch.from_numpy(nodes.interpolate(estimate, _DEFAULT_BLUR))


def fit_tone_curves(coarse: Tensor, linear: Tensor, square: Tensor, shared: Tensor, nodes: NodeGrid) -> Tensor:
    """(power, band, y, x): the parabolas that turn a fine image into one that the sensor would see as ``coarse``.

    ``linear`` and ``square`` are what the sensor sees of the image and of its square. Fitted on the coarse grid like
    this, a roof keeps its contrast with the street. The curves are NaN far from any shared pixel.
    """
    levels = torch.stack([linear, square, coarse])
    contrast = smooth(levels, _FINEST_PX, shared) - smooth(levels, _COARSEST_PX, shared)
    terms, used = torch.cat([levels, contrast]).transpose(0, 1).double().numpy(), shared.numpy() > 0

    def estimate(window: Window) -> tuple[Values, Values] | None:
        if used[window].sum() < _MIN_CURVE_PIXELS:
            return None
        fits = np.array([_fit_parabola(*band[:, *window][:, used[window]]) for band in terms]).T
        return fits[:3], fits[3]

    curves = torch.from_numpy(nodes.interpolate(estimate, np.zeros((3, len(coarse)))))
    return torch.where(curves.abs().amax((0, 1)) > 0, curves, torch.nan)


def _fit_parabola(
    linear: Values, square: Values, level: Values, first: Values, second: Values, wanted: Values
) -> Values:
    """One band's three coefficients and their weight, from its three levels and then their contrasts."""
    middle, tiny = linear.mean(), 1e-30
    second = second - 2 * middle * first
    inliers = np.ones(len(wanted))
    for _ in range(3):  # without the pixels where the ground changed
        power = (inliers * first) @ first + tiny
        slope, overlap = (inliers * first) @ wanted / power, (inliers * first) @ second / power
        residual, curving = wanted - slope * first, second - overlap * first
        along, spread = (inliers * curving) @ residual, (inliers * curving) @ curving + tiny
        removed = along**2 / spread / ((inliers * residual) @ residual + tiny)
        quadratic = along / spread * removed / (removed + _HALF_QUADRATIC)
        residual = np.abs(residual - quadratic * curving)
        inliers = 1.0 * (residual <= 4 * np.median(residual))
    slope -= quadratic * overlap
    explained, total = inliers @ (slope * first + quadratic * second) ** 2, inliers @ wanted**2 + tiny
    r2 = min(explained / total, 1) if slope > 0 else 0
    # Least squares shrinks contrast by as much as the images disagree, so the gain restores it. Where they are
    # unrelated, as over water, the slope is the ratio of their brightness.
    confidence = min(r2 / 0.3, 1)
    gain = confidence * np.sqrt(total / (explained + tiny))
    slope = gain * slope + (1 - confidence) * abs(level.mean()) / (np.sqrt(square.mean()) + tiny)
    quadratic *= gain
    slope -= 2 * quadratic * middle
    offset = np.median(level - slope * linear - quadratic * square)
    return np.array([offset, slope, quadratic, total * (r2 + 1e-3) + 1e-12])


def apply_tone_curves(fine: Tensor, curves: Tensor) -> Tensor:
    """(band, Y, X) through each coarse pixel's parabola, which stays level past its vertex."""
    offset, slope, quadratic = curves.repeat_interleave(fine.shape[2] // curves.shape[3], 3)[:, :, :, None]
    vertex = -slope / (2 * quadratic)
    values = fine.unflatten(1, (curves.shape[2], -1))
    values = values.clamp(torch.where(quadratic > 0, vertex, -torch.inf), torch.where(quadratic < 0, vertex, torch.inf))
    return torch.addcmul(offset, torch.addcmul(slope, quadratic, values), values).flatten(1, 2)


def fit_shading(difference: Tensor, shared: Tensor, sigma: float) -> Tensor:
    """The low frequencies of a difference (band, y, x), without the pixels where the ground changed."""
    shading = smooth(difference, 2 * sigma, shared)
    for _ in range(2):
        residual = (difference - shading).abs().mean(0)
        usual = smooth(residual.sqrt(), 2 * sigma, shared).square() + 1e-9
        shading = smooth(difference, sigma, shared / (1 + (residual / (3 * usual)) ** 4))
    return shading


class Histogram(NamedTuple):
    """Of any number of values, in bounded memory: the highest value of each occupied bin, ascending, and its count."""

    values: NDArray[np.float32]
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, values: NDArray[np.float32], *, exact: bool = False) -> "Histogram":
        """Of the finite values. With ``exact`` each distinct value has a bin, so memory is not bounded."""
        values = np.sort(values[np.isfinite(values)] + np.float32(0))  # which makes -0 into 0
        last = _find_bin_ends(values, 0 if exact else _DROPPED_BITS)
        return cls(values[last], np.diff(last, prepend=-1))

    def merge(self, other: "Histogram") -> "Histogram":
        values, counts = np.concatenate([self.values, other.values]), np.concatenate([self.counts, other.counts])
        order = values.argsort(kind="stable")
        last = _find_bin_ends(values[order], _DROPPED_BITS)
        return Histogram(values[order][last], np.diff(counts[order].cumsum()[last], prepend=0))

    def quantile(self, share: float) -> float:
        ranks = self.counts.cumsum()
        return float(self.values[ranks.searchsorted(int(share * ranks[-1]))]) if len(ranks) else np.nan

    def match(self, values: NDArray[np.float32], to: "Histogram") -> NDArray[np.float32]:
        """Replace some of this histogram's values with those of the same rank in another."""
        if not (len(self.values) and len(to.values)):
            return np.full_like(values, np.nan)
        ours, theirs = (each.counts.cumsum() / each.counts.sum() for each in (self, to))
        flat, matched = values.ravel(), np.empty(values.size, np.float32)
        order = flat.argsort()  # np.interp is several times as fast on ascending values
        matched[order] = np.interp(flat[order], self.values, np.interp(ours, theirs, to.values))
        return np.where(np.isnan(values), values, matched.reshape(values.shape))


def _find_bin_ends(ascending: NDArray[np.float32], dropped_bits: int) -> NDArray[np.intp]:
    bins = ascending.view(np.int32) >> dropped_bits
    return np.flatnonzero(np.diff(bins, append=bins[-1:] + 1))


def match_histograms(fine: Image, coarse: Image) -> Image:
    """Give each band of ``fine`` the histogram of that band of ``coarse``, a coarser image of the same ground."""
    scale, known = fine.shape[-1] // coarse.shape[-1], valid_pixels(fine)
    shared = known[scale // 2 :: scale, scale // 2 :: scale] & valid_pixels(coarse)
    pairs = zip(np.where(known, fine, np.nan), coarse[:, shared], strict=True)
    return np.array([Histogram.of(band, exact=True).match(band, Histogram.of(to, exact=True)) for band, to in pairs])
