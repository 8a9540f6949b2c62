"""Bands whose pixels are twice the size of their grid's, as Sentinel-2's of 20 m are on the 10 m grid.

Their standard form is each pixel as a block of 2 x 2. Images are (band, y, x), with NaN for no-data in each band.
"""

import math

import numpy as np
from numpy.typing import NDArray

from cubesr.imaging import Image
from cubesr.imaging.inpaint import inpaint
from cubesr.imaging.resample import translate
from cubesr.imaging.warp import keep_positive

Plane = NDArray[np.float32]
# The kernels that double a line of pixels.
_NEAREST, _BILINEAR, _CUBIC = (1, 1), (1, 3, 3, 1), (-3, -9, 29, 111, 111, 29, -9, -3)
# A pixel is the mean of its pair, plus this much of what that exceeds the two values beside it by.
# It undoes bilinear interpolation exactly, and cubic or Lanczos nearly.
_UNDO_BILINEAR, _UNDO_OTHER = 0.5, 0.2
# The misfit at one phase over that at the other: below these, it vanishes there, or at least tells the phase.
_VANISHING, _TELLING = 0.12, 0.85
_ABOVE_ROUNDING = 1.6
_SAMPLED_LINES = 32


def restore_pixels(image: Image) -> Image:
    """The standard form, from any resampling. The kernel and the phase are told from the pixels of each band."""
    if all(_has_blocks(lines) for lines in (image, image.swapaxes(1, 2))):
        return image
    return np.stack([_restore_rows(_restore_rows(plane).T).T for plane in image])


def _has_blocks(image: Image) -> bool:
    """Whether all rows come in equal pairs, as they mostly do."""
    return any(np.array_equal(image[:, phase:-1:2], image[:, phase + 1 :: 2]) for phase in (0, 1))


def _restore_rows(plane: Plane) -> Plane:
    if _fits(_measure_misfit(plane, _NEAREST)):
        return plane
    bilinear, cubic = _measure_misfit(plane, _BILINEAR), _measure_misfit(plane, _CUBIC)
    # The test for cubic passes bilinear too, and so tells how much of a misfit is rounding.
    is_bilinear = _fits(bilinear) and (min(bilinear) <= _ABOVE_ROUNDING * min(cubic) or not max(cubic))
    phase, boost = (_choose_phase(bilinear), _UNDO_BILINEAR) if is_bilinear else (_choose_phase(cubic), _UNDO_OTHER)
    rows = np.pad(fill_nodata(plane[None])[0], [(1 + phase, 1 + (len(plane) + phase) % 2), (0, 0)], mode="edge")
    middle, beside = (rows[1:-1:2] + rows[2::2]) / 2, (rows[:-2:2] + rows[3::2]) / 2
    pixels = keep_positive(middle + np.float32(boost) * (middle - beside), middle)
    return np.where(np.isfinite(plane), pixels.repeat(2, 0)[phase : phase + len(plane)], np.nan)


def _measure_misfit(image: NDArray[np.float32], kernel: tuple[int, ...]) -> list[float]:
    """For pairs that start in even rows and in odd ones (the *phase*), how far (..., y, x) is from ``kernel``'s output.

    With every other sign turned, and centred on a pixel's pair, a kernel cancels its own output.
    """
    count = max(image.shape[-2] - len(kernel) + 1, 0)
    for stride in (max(image.shape[-1] // _SAMPLED_LINES, 1), 1):
        terms = [(-1) ** n * tap * image[..., n : n + count, ::stride] for n, tap in enumerate(kernel)]
        if ((residual := np.abs(sum(terms[1:], terms[0]))) > 0).any():
            break
    by_phase = (residual[..., (phase + len(kernel) // 2 - 1) % 2 :: 2, :] for phase in (0, 1))
    return [np.nansum(lines) / max(np.isfinite(lines).sum(), 1) / math.hypot(*kernel) for lines in by_phase]


def _fits(misfit: list[float]) -> bool:
    return min(misfit) <= _VANISHING * max(misfit)


def _choose_phase(misfit: list[float]) -> int:
    return int(misfit[1] < _TELLING * misfit[0])


def find_padding(image: Image) -> list[tuple[int, int]]:
    """What the standard form lacks of whole blocks: 0 or 1 pixel before and after, along y and along x."""
    phases = (_choose_phase(_measure_misfit(lines, _NEAREST)) for lines in (image, image.swapaxes(1, 2)))
    return [(phase, (size + phase) % 2) for phase, size in zip(phases, image.shape[1:], strict=True)]


def merge_blocks(image: Image, padding: list[tuple[int, int]]) -> Image:
    """One value for each block: the mean of its pixels that have data."""
    image = np.pad(image, [(0, 0), *padding], mode="edge") if np.any(padding) else image
    for first, second in (np.s_[:, ::2], np.s_[:, 1::2]), (np.s_[..., ::2], np.s_[..., 1::2]):
        image = (np.fmin(image[first], image[second]) + np.fmax(image[first], image[second])) / 2
    return image


def fill_nodata(image: Image) -> Image:
    """Each band inpainted on its own."""
    known = np.isfinite(image)
    if known.all():
        return image
    return np.concatenate([inpaint(plane[None], mask) for plane, mask in zip(image, known, strict=True)])


def translate_pixels(image: Image, shift: tuple[float, float]) -> Image:
    """As ``translate`` of the standard form, by the grid's pixels. The blocks stay where they are."""
    if not any(shift):
        return image
    (top, _), (left, _) = padding = find_padding(image)
    pixels, (_, height, width) = merge_blocks(image, padding), image.shape
    halved = shift[0] / 2, shift[1] / 2
    rows, columns = ((np.arange(n) + round(by)).clip(0, n - 1) for n, by in zip(pixels.shape[1:], halved, strict=True))
    nearest = pixels[:, rows][:, :, columns]
    moved = np.where(np.isfinite(nearest), keep_positive(translate(fill_nodata(pixels), halved), nearest), np.nan)
    return moved.repeat(2, 2).repeat(2, 1)[:, top : top + height, left : left + width]
