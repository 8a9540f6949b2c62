"""Radiometric matching of a fine image to a coarse image of the same ground, by tone curves or by histograms.

``shared`` is always a (y, x) weight that is 1 on the coarse pixels where both images have data.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from cubesr.core.grid import Window
from cubesr.core.nodata import valid_pixels
from cubesr.imaging import Image
from cubesr.imaging.filters import average_boxes, inpaint_to_tensor, resize, smooth
from cubesr.imaging.inpaint import coarsen_mask
from cubesr.imaging.nodes import NodeGrid
from cubesr.imaging.psf import apply_blur

# Contrast is compared between these sigmas, in coarse pixels: finer depends on the optics, coarser on the season.
_FINEST_PX, _COARSEST_PX = 0.7, 3.0
_SHADING_PX = 1.5
# Drop in residual at which the quadratic term gets a weight of 0.5.
_HALF_QUADRATIC = 0.05
_MIN_CURVE_PIXELS, _MIN_BLUR_PIXELS = 9, 36
_MANY_PIXELS = 1500  # in a node's square; the curves are then fitted on every fourth
# How each member of the PSF family differs from block means: as the outer taps of a three-tap filter, and in the log
# ratio of middle to high frequencies' power. Blur takes more from finely textured ground, so that difference falls by
# a share for each unit of the ground's own ratio. Fitted on towns, forest and fields at 1 m and 10 m, to within 8%.
_OUTER_TAPS = (-0.055, 0.0, 0.06, 0.135, 0.236)
_POWER_RATIOS, _TEXTURE_SHARE = (-0.43, 0.0, 0.4, 0.84, 1.38), 0.24
# Of a float32's 23 bits. Values then share a bin only within 0.006% of each other, so whole numbers to 16,384 never do.
_DROPPED_BITS = 9
Values = NDArray[np.float64]


class BlurPrior(NamedTuple):
    blur: float
    weight: float  # as many pixels of two images whose squared correlation is 0.6


UNKNOWN_BLUR = BlurPrior(1.5, 10)


def drop_if_even(shared: Tensor) -> Tensor | None:
    """As the weight for ``smooth``, which takes half the time with none."""
    return None if shared.numpy().all() else shared


def match_tone(fine: Image, coarse: Image, nodes: NodeGrid | None = None) -> Image:
    """Apply the tone curves under which the sensor would see ``coarse``, then add its broad shading."""
    scale, known = fine.shape[-1] // coarse.shape[-1], valid_pixels(fine)
    (target, clear), (image, _) = inpaint_to_tensor(coarse), inpaint_to_tensor(fine)
    shared, nodes = clear * torch.from_numpy(coarsen_mask(known, scale)), nodes or NodeGrid.over(coarse.shape)
    blur = estimate_blur(target, [(average_boxes(image, scale, scale), shared)], nodes)
    curves = fit_tone_curves(target, apply_blur(image, blur), apply_blur(image.square(), blur), shared, nodes)
    image = apply_tone_curves(image, curves.nan_to_num())
    image += resize(fit_shading(target - apply_blur(image, blur), shared, _SHADING_PX), known.shape)
    return np.where(known, image.numpy(), np.nan)


def estimate_blur(
    coarse: Tensor, others: Sequence[tuple[Tensor, Tensor]], nodes: NodeGrid, prior: BlurPrior = UNKNOWN_BLUR
) -> Tensor:
    """The blur (y, x) at which fine images have the same ratio of high to middle frequencies as ``coarse``.

    ``others`` holds the block means of each co-registered fine image, and its ``shared``. A least-squares fit would
    take every change on the ground for blur; a ratio of powers does not.
    """
    passbands = []
    for means, shared in others:
        images, weight = torch.stack([coarse, means]), drop_if_even(shared)
        soft = smooth(images, 0.8, weight)
        middle = soft - smooth(soft, 2.0, weight)
        high, cross = images.sub_(soft), middle[:1] * middle[1:]
        products = torch.cat([high.square_(), middle.square_(), cross])
        passbands.append(((products if weight is None else products.mul_(weight)).numpy(), shared.numpy()))

    def estimate(square: Window) -> tuple[float, float]:
        found = []
        for products, shared in passbands:
            if (count := float(shared[square].sum())) >= _MIN_BLUR_PIXELS:
                high, other_high, middle, other_middle, cross = products[..., *square].sum((2, 3)).astype(float) + 1e-20
                own = np.log(other_middle / other_high).mean()
                ratio = (np.log(middle / high).mean() - own) / (1 - _TEXTURE_SHARE * np.clip(own, -2, 1))
                r2 = (cross**2 / (middle * other_middle)).mean()
                found.append((np.interp(ratio, _POWER_RATIOS, range(len(_POWER_RATIOS))), count * r2**2 / (1.01 - r2)))
        blurs, weights = np.array([*found, prior]).T
        return blurs @ weights / weights.sum(), weights.sum()

    return torch.from_numpy(nodes.interpolate(estimate, prior.blur))


def soften(means: Tensor, blur: Tensor) -> Tensor:
    """Nearly what a sensor with this ``blur`` sees of the ground whose block means are (image, band, y, x)."""
    taps = torch.from_numpy(np.interp(blur, range(len(_OUTER_TAPS)), _OUTER_TAPS)).float()
    padded = F.pad(means, (1, 1, 1, 1), "replicate")
    rows = padded[..., :-2] + padded[..., 2:]
    columns = padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1]
    sides, corners = columns.add_(rows[..., 1:-1, :]), rows[..., :-2, :] + rows[..., 2:, :]
    middle = 1 - 2 * taps
    return (means * middle**2).addcmul_(sides, middle * taps).addcmul_(corners, taps**2)


def fit_tone_curves(coarse: Tensor, linear: Tensor, square: Tensor, shared: Tensor, nodes: NodeGrid) -> Tensor:
    """(power, band, y, x): the parabolas that turn a fine image into one that the sensor would see as ``coarse``.

    ``linear`` and ``square`` are what the sensor sees of the image and of its square. Fitted on the coarse grid like
    this, a roof keeps its contrast with the street. The curves are NaN far from any shared pixel.
    """
    levels, weight = torch.stack([linear, square, coarse]), drop_if_even(shared)
    contrast = smooth(levels, _FINEST_PX, weight).sub_(smooth(levels, _COARSEST_PX, weight))
    terms, used = (levels.numpy(), contrast.numpy()), shared.numpy() > 0

    def estimate(window: Window) -> tuple[Values, Values] | None:
        if (count := np.count_nonzero(used[window])) < _MIN_CURVE_PIXELS:
            return None
        ys, xs = (slice(span.start, span.stop, 1 if count < _MANY_PIXELS else 2) for span in window)
        if not used[ys, xs].any():  # stripes can hide every other row
            ys, xs = window
        values = np.concatenate([part[..., ys, xs] for part in terms], dtype=np.float64).reshape(6, len(coarse), -1)
        fits = _fit_parabolas(*(values if used[ys, xs].all() else values.compress(used[ys, xs].ravel(), 2)))
        return fits[:3], fits[3] * count

    curves = torch.from_numpy(nodes.interpolate(estimate, np.zeros((3, len(coarse)))))
    return torch.where(curves.abs().amax((0, 1)) > 0, curves, torch.nan)


def _fit_parabolas(
    linear: Values, square: Values, level: Values, first: Values, second: Values, wanted: Values
) -> Values:
    """The three coefficients and their weight, (4, band), from the three levels and their contrasts, (band, pixel)."""

    def dot(left: Values, right: Values) -> Values:
        return np.vecdot(inliers * left, right)[:, None]

    def median(values: Values) -> Values:
        return np.partition(values, values.shape[1] // 2)[:, values.shape[1] // 2, None]

    middle, tiny = linear.mean(1, keepdims=True), 1e-30
    second = second - 2 * middle * first
    inliers = np.ones_like(wanted)
    for _ in range(3):  # without the pixels where the ground changed
        power = dot(first, first) + tiny
        slope, overlap = dot(first, wanted) / power, dot(first, second) / power
        residual, curving = wanted - slope * first, second - overlap * first
        along, spread = dot(curving, residual), dot(curving, curving) + tiny
        removed = along**2 / spread / (dot(residual, residual) + tiny)
        quadratic = along / spread * removed / (removed + _HALF_QUADRATIC)
        residual = np.abs(residual - quadratic * curving)
        inliers = 1.0 * (residual <= 4 * median(residual))
    slope -= quadratic * overlap
    fitted = slope * first + quadratic * second
    explained, total = dot(fitted, fitted), dot(wanted, wanted) + tiny
    r2 = np.minimum(explained / total, 1) * (slope > 0)
    # Least squares shrinks contrast by as much as the images disagree, so the gain restores it. Where they are
    # unrelated, as over water, the slope is the ratio of their brightness.
    confidence = np.minimum(r2 / 0.3, 1)
    gain = confidence * np.sqrt(total / (explained + tiny))
    brightness = np.abs(level.mean(1)) / (np.sqrt(square.mean(1).clip(0)) + tiny)
    quadratic *= gain
    slope = gain * slope + (1 - confidence) * brightness[:, None] - 2 * quadratic * middle
    offset = median(level - slope * linear - quadratic * square)
    return np.hstack([offset, slope, quadratic, total / wanted.shape[1] * (r2 + 1e-3) + 1e-15]).T


def widen(field: Tensor, scale: int) -> Tensor:
    """(..., y, x) as (..., y, 1, X), which broadcasts over the ``scale`` fine rows of each coarse one."""
    return torch.from_numpy(field.numpy().repeat(scale, -1)).unsqueeze(-2)


def apply_tone_curves(fine: Tensor, curves: Tensor, out: Tensor | None = None) -> Tensor:
    """(band, Y, X) through each coarse pixel's parabola, which stays level past its vertex."""
    rows = curves.shape[2], (scale := fine.shape[2] // curves.shape[3])
    values, vertex = fine.unflatten(1, rows), -curves[1] / (2 * curves[2])
    for side, limit, extreme in [(1, torch.maximum, fine.amin), (-1, torch.minimum, fine.amax)]:
        bound = torch.where(side * curves[2] > 0, vertex, -side * torch.inf)
        if (side * (bound - extreme((1, 2), True)) > 0).any():
            values = limit(values, widen(bound, scale))
    offset, slope, quadratic = widen(curves, scale)
    result = torch.addcmul(slope, quadratic, values, out=None if out is None else out.unflatten(1, rows))
    return torch.addcmul(offset, result, values, out=result).flatten(1, 2)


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
