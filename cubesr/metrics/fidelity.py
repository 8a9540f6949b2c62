"""PSNR, SSIM, MSE and the spectral angle."""

from collections.abc import Collection
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cubesr.blocks.images import Image
from cubesr.core.grid import spans
from cubesr.metrics.passes import Block, Parts, Pass, Value, then
from cubesr.metrics.scene import Scene
from cubesr.metrics.tally import levels_of, mean_of, tally
from cubesr.metrics.units import Range, check_same_unit

WINDOW_PX = 7
_K1, _K2 = 0.01, 0.03
_STRIP_PX = 32  # rows at a time, so that all steps work in the processor's cache


def fidelity(image: Scene, reference: Scene, white: Range, metrics: Collection[str]) -> Value:
    """The scores. Computing them also checks the units."""
    check = partial(_check, white=white, both_bytes=image.dtype == reference.dtype == np.uint8)
    check(image.level, reference.level)
    sums = partial(_sums, white=white.value, ssim="ssim" in metrics, sam="sam" in metrics)
    blocks = Pass(sums, [image, reference], margin=WINDOW_PX // 2)
    checked = then(partial(_check_tally, check), blocks.total("levels"))
    return then(partial(_scores, white=white.value), blocks.total("bands"), blocks.total("pixels"), checked)


def _check(image: float, reference: float, white: Range, both_bytes: bool) -> None:
    if not both_bytes:
        check_same_unit(image, reference, "reference")
    white.check(image)


def _check_tally(check: partial[None], levels: NDArray[np.float64]) -> None:
    check(*mean_of(levels))


def _sums(block: Block, image: Image, reference: Image, white: float, ssim: bool, sam: bool) -> Parts:
    bands, pixels = np.zeros((2, 2, len(image))), np.zeros(3)
    # The margin is half a window, so the windows that fit in the region are those centred in the core.
    if ssim and min(image.shape[1:]) >= WINDOW_PX:
        for band, rows in np.ndindex(len(image), -(-(image.shape[1] - WINDOW_PX + 1) // _STRIP_PX)):
            strip = np.s_[band, rows * _STRIP_PX : (rows + 1) * _STRIP_PX + WINDOW_PX - 1]
            bands[:, 1, band] += tally(_ssim(image[strip], reference[strip], white))
    image, reference = image[:, *block.inner()], reference[:, *block.inner()]
    for rows in spans(image.shape[1], _STRIP_PX):
        ours, theirs = image[:, rows], reference[:, rows]
        squares = np.square(ours - theirs)
        bands[:, 0] += tally(squares)
        pixels[2] += np.count_nonzero(np.isfinite(squares).any(0))
        if sam:
            pixels[:2] += tally(angles(ours, theirs))
    return {"bands": bands, "pixels": pixels, "levels": levels_of(image, reference)}


def _ssim(first: Image, second: Image, white: float) -> Image:
    """The SSIM of each window that fits in (y, x); NaN where one touches NaN.

    It is written in the images' sum and difference, which takes four filters for five and is accurate in float32.
    """
    (height, width), n = first.shape, WINDOW_PX**2
    # Rows lie end to end, and the windows that wrap around are dropped last.
    terms = np.zeros((4, height * width + WINDOW_PX - 1), np.float32)
    np.add(first, second, out=terms[0, : first.size].reshape(first.shape))
    np.subtract(first, second, out=terms[1, : first.size].reshape(first.shape))
    np.square(terms[:2], out=terms[2:])
    sums = _seven(_seven(terms, width), 1)
    means, spreads = sums[:2], sums[2:]
    np.square(means, out=means)
    spreads *= n
    spreads -= means
    totals, differences = sums[::2], sums[1::2]
    totals += np.array([[2 * n * n * (_K1 * white) ** 2], [2 * n * (n - 1) * (_K2 * white) ** 2]], np.float32)
    ratios = totals - differences
    totals += differences
    ratios /= totals
    return (ratios[0] * ratios[1]).reshape(-1, width)[:, : width - WINDOW_PX + 1]


def _seven(values: Image, step: int) -> Image:
    """Sums of seven values, ``step`` apart along the last axis."""
    pairs = values[:, :-step] + values[:, step:]
    sums = pairs[:, : -5 * step] + pairs[:, 2 * step : -3 * step]
    sums += pairs[:, 4 * step : -step]
    sums += values[:, 6 * step :]
    return sums


@np.errstate(invalid="ignore", divide="ignore")
def angles(first: Image, second: Image) -> Image:
    """Degrees between the spectra of (band, y, x); NaN where one is zero. A cosine would round small ones away."""

    def length(image: Image) -> Image:
        return np.sqrt(np.einsum("byx,byx->yx", image, image))

    chord = length(first / length(first) - second / length(second))
    return np.arcsin(np.minimum(chord / 2, 1)) * np.float32(360 / np.pi)


@np.errstate(divide="ignore", invalid="ignore")
def _scores(bands: NDArray[np.float64], pixels: NDArray[np.float64], _: None, white: float) -> Parts:
    (band_mse, band_ssim), (mse, ssim) = mean_of(bands), mean_of(bands.sum(-1))
    band_psnr, psnr = (10 * np.log10(white**2 / error) for error in (band_mse, mse))
    per_band = {"band_psnr": band_psnr, "band_ssim": band_ssim, "band_mse": band_mse}
    return {"psnr": psnr, "ssim": ssim, "mse": mse, "sam": mean_of(pixels), "pixels": pixels[2]} | per_band
