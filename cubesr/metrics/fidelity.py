"""PSNR, SSIM, MSE and the spectral angle, and the sums in which all scores are gathered from blocks."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cubesr.blocks.passes import BlockPass, BlockWindows, LazyObject, Results, apply_lazily
from cubesr.core.grid import split_axis
from cubesr.core.radiometry import guess_white
from cubesr.errors import InputError
from cubesr.imaging import Image
from cubesr.imaging.ssim import WINDOW_PX, compute_ssim_map
from cubesr.metrics.inputs import MaskedImage, check_same_unit

_STRIP_PX = 32  # rows at a time, so that all steps work in the processor's cache


def sum_and_count(values: np.ndarray) -> np.ndarray:
    """The sum and the count of (..., y, x) without NaN, along a new first axis. Those of blocks add up."""
    sums = values.sum(-1).sum(-1, np.float64)
    if np.isfinite(sums).all():
        return np.array([sums, np.full_like(sums, values.shape[-2] * values.shape[-1])])
    valid = np.isfinite(values)
    return np.array([np.where(valid, values, 0).sum(-1).sum(-1, np.float64), np.count_nonzero(valid, (-2, -1))])


@np.errstate(invalid="ignore")
def to_mean(sums: np.ndarray) -> np.ndarray:
    """Of a result of ``sum_and_count``. NaN where nothing was counted."""
    return sums[0] / sums[1]


def sum_magnitudes(image: Image, other: Image) -> np.ndarray:
    """``sum_and_count`` of each image's absolute values, on a sample of the pixels that both have."""
    pair = np.abs([image[:, ::7], other[:, ::7]])
    return sum_and_count(pair + 0 * pair[::-1]).sum(-1)


class DataRange(NamedTuple):
    white: float
    assumed: bool = False  # for floats, which must then turn out to be reflectance

    @classmethod
    def infer(cls, *images: MaskedImage) -> "DataRange":
        dtypes = {image.dtype for image in images}
        if others := [dtype for dtype in dtypes if dtype.kind != "f" and dtype != np.uint8]:
            raise _make_range_error(f"{others[0]} numbers")
        return cls(255.0) if np.dtype(np.uint8) in dtypes else cls(1.0, assumed=True)


def _make_range_error(held: str) -> InputError:
    return InputError(
        f"The images hold {held}, so their range is unknown. Give the value of white, such as data_range=255 "
        "for 8-bit imagery or data_range=10000 for scaled reflectance."
    )


def score_fidelity(
    image: MaskedImage, reference: MaskedImage, data_range: DataRange, metrics: Collection[str]
) -> LazyObject:
    """The units of images in memory are checked at once, and those of lazy ones when the scores are computed."""
    both_bytes = image.dtype == reference.dtype == np.uint8
    _check_units(image.magnitude, reference.magnitude, data_range, both_bytes)
    sums = partial(_sum_block, white=data_range.white, ssim="ssim" in metrics, sam="sam" in metrics)
    blocks = BlockPass(sums, [image, reference], margin=WINDOW_PX // 2)
    to_scores = partial(_to_scores, data_range=data_range, both_bytes=both_bytes)
    return apply_lazily(to_scores, *map(blocks.reduce, ("bands", "pixels", "magnitudes")))


def _check_units(image: float, reference: float, data_range: DataRange, both_bytes: bool) -> None:
    if not both_bytes:
        check_same_unit(image, reference, "reference")
    if data_range.assumed and guess_white(image) != 1:
        raise _make_range_error(f"values around {image:.3g}, which are no reflectance")


def _sum_block(block: BlockWindows, image: Image, reference: Image, white: float, ssim: bool, sam: bool) -> Results:
    bands, pixels = np.zeros((2, 2, len(image))), np.zeros(3)
    # The margin is half a window, so the windows that fit in the region are those centred in the core.
    if ssim and min(image.shape[1:]) >= WINDOW_PX:
        for band, rows in np.ndindex(len(image), -(-(image.shape[1] - WINDOW_PX + 1) // _STRIP_PX)):
            strip = np.s_[band, rows * _STRIP_PX : (rows + 1) * _STRIP_PX + WINDOW_PX - 1]
            bands[:, 1, band] += sum_and_count(compute_ssim_map(image[strip], reference[strip], white))
    image, reference = image[:, *block.inner()], reference[:, *block.inner()]
    for rows in split_axis(image.shape[1], _STRIP_PX):
        ours, theirs = image[:, rows], reference[:, rows]
        squares = np.square(ours - theirs)
        bands[:, 0] += sum_and_count(squares)
        pixels[2] += np.count_nonzero(np.isfinite(squares).any(0))
        if sam:
            pixels[:2] += sum_and_count(compute_spectral_angle(ours, theirs))
    return {"bands": bands, "pixels": pixels, "magnitudes": sum_magnitudes(image, reference)}


@np.errstate(invalid="ignore", divide="ignore")
def compute_spectral_angle(first: Image, second: Image) -> Image:
    """In degrees; NaN where a spectrum is zero. It is taken from the chord, since a cosine rounds small angles away."""

    def length(image: Image) -> Image:
        return np.sqrt(np.einsum("byx,byx->yx", image, image))

    chord = length(first / length(first) - second / length(second))
    return np.arcsin(np.minimum(chord / 2, 1)) * np.float32(360 / np.pi)


@np.errstate(divide="ignore", invalid="ignore")
def _to_scores(
    bands: NDArray[np.float64], pixels: np.ndarray, magnitudes: np.ndarray, data_range: DataRange, both_bytes: bool
) -> Results:
    image, reference = to_mean(magnitudes)
    _check_units(image, reference, data_range, both_bytes)
    (band_mse, band_ssim), (mse, ssim) = to_mean(bands), to_mean(bands.sum(-1))
    band_psnr, psnr = (10 * np.log10(data_range.white**2 / error) for error in (band_mse, mse))
    per_band = {"band_psnr": band_psnr, "band_ssim": band_ssim, "band_mse": band_mse}
    return {"psnr": psnr, "ssim": ssim, "mse": mse, "sam": to_mean(pixels), "pixels": pixels[2]} | per_band
