"""The seven scores of opensr-test (Aybar et al. 2024), as version 1.3.3 computes them by default.

Resizing, translation and phase correlation are written here a second time, beside ``cubesr.imaging``, because they must
reproduce that package and the scikit-image function that it calls.
"""

import math
from functools import partial
from itertools import product

import dask.array as da
import numpy as np
import torch
from numpy.typing import NDArray
from scipy import fft
from torch.nn import functional as F

from cubesr.blocks.passes import BlockPass, BlockWindows, LazyObject, Results, apply_lazily
from cubesr.core.grid import split_axis
from cubesr.core.nodata import valid_pixels
from cubesr.errors import InputError
from cubesr.imaging import Image
from cubesr.imaging.inpaint import inpaint
from cubesr.imaging.tone import Histogram
from cubesr.metrics.fidelity import compute_spectral_angle, sum_and_count, to_mean
from cubesr.metrics.inputs import MaskedImage
from cubesr.resources import limit_threads
from cubesr.sensors import RGB

_BORDER_PX = 16
_MAX_SHIFT_PX = 5
_DETAIL_QUANTILE = 0.75  # of the reference's detail; only pixels above it are classified
_DECAY, _TEMPERATURE = 0.05, 0.25
# Of each band of the image, of each band of the reference, and of the reference's detail.
Histograms = list[Histogram]

_MAX_FFT_PX = 16_384
_INPAINT_PX, _STRIP_PIXELS = 2048, 2**21
_UPSAMPLING = 50
_OFFSETS = np.arange(-(3 * _UPSAMPLING // 4), 3 * _UPSAMPLING // 4 + 1) / _UPSAMPLING
Spectrum = NDArray[np.complex64]


def score_consistency(image: MaskedImage, coarse: MaskedImage) -> LazyObject:
    """Reflectance, spectral and spatial."""
    bands = image.bands  # without red, green and blue, the package goes by position
    visible = [bands.index(band) for band in RGB] if set(RGB) <= set(bands) else [0, 1, 2] if len(bands) > 2 else [0]
    sums = partial(_sum_consistency, visible=visible)
    blocks = BlockPass(sums, [image, coarse], margin=1, border=_get_border(image, coarse))
    shift = correlate_phase(blocks.assemble("reduced"), blocks.assemble("coarse"))
    return apply_lazily(_to_consistency, blocks.reduce("sums"), shift)


def score_correctness(image: MaskedImage, reference: MaskedImage, coarse: MaskedImage) -> LazyObject:
    """Synthesis, hallucination, omission and improvement. Each of three passes needs a result of the last."""
    scenes, scale, border = [image, reference, coarse], image.shape[0] // coarse.shape[0], _get_border(image, coarse)
    histograms = BlockPass(_histogram_block, scenes, margin=1, border=border).reduce("histograms", _merge_histograms)
    brightness = BlockPass(_average_bands, scenes[:2], margin=0, border=scale * border, after=[histograms])
    shift = correlate_phase(brightness.assemble("reference"), brightness.assemble("image"))
    reach = math.ceil((_MAX_SHIFT_PX + 1) / scale)
    blocks = BlockPass(_sum_correctness, scenes, margin=reach, border=border, after=[histograms, shift])
    return apply_lazily(_to_correctness, blocks.reduce("synthesis"), blocks.reduce("shares"))


def _get_border(image: MaskedImage, coarse: MaskedImage) -> int:
    """The border that the scores leave out, in coarse pixels."""
    border = _BORDER_PX // (image.shape[0] // coarse.shape[0])
    if min(coarse.shape) <= 2 * border:
        raise InputError(
            f"The opensr scores leave out a border of {_BORDER_PX} pixels, and the image has only {image.shape}. "
            "Give a larger one."
        )
    return border


def _resize(image: Image, like: Image, block: BlockWindows) -> Image:
    """NaN wherever a no-data pixel has any weight."""
    with limit_threads(block.tasks):
        return F.interpolate(torch.from_numpy(image)[None], like.shape[1:], mode="bilinear", antialias=True)[0].numpy()


def _sum_consistency(block: BlockWindows, image: Image, coarse: Image, visible: list[int]) -> Results:
    reduced, coarse = _resize(image, coarse, block)[:, *block.inner()], coarse[:, *block.inner()]
    sums = sum_and_count(np.concatenate([np.abs(coarse - reduced), compute_spectral_angle(coarse, reduced)[None]]))
    return {"sums": sums, "reduced": reduced[visible].mean(0), "coarse": coarse[visible].mean(0)}


def _to_consistency(sums: NDArray[np.float64], shift: NDArray[np.float64]) -> Results:
    distance = math.hypot(*shift)
    return {
        "reflectance": to_mean(sums[:, :-1].sum(1)),
        "band_reflectance": to_mean(sums[:, :-1]),
        "spectral": to_mean(sums[:, -1]),
        "spatial": distance if distance <= _MAX_SHIFT_PX else np.nan,
    }


def _normalised_difference(first: Image, second: Image) -> Image:
    return (np.abs(first - second) / np.abs(first + second + np.float32(1e-8))).mean(0)


@np.errstate(divide="ignore", invalid="ignore")
def _histogram_block(block: BlockWindows, image: Image, reference: Image, coarse: Image) -> Results:
    inner = block.inner(image.shape[1] // coarse.shape[1])
    image, reference, enlarged = (each[:, *inner] for each in (image, reference, _resize(coarse, image, block)))
    detail = _normalised_difference(enlarged, reference)
    shared = np.isfinite(detail + image.sum(0))
    return {"histograms": [Histogram.of(plane[shared]) for plane in (*image, *reference, detail)]}


def _merge_histograms(first: Histograms, second: Histograms) -> Histograms:
    return list(map(Histogram.merge, first, second))


def _match_histograms(image: Image, histograms: Histograms) -> Image:
    return np.array(list(map(Histogram.match, histograms, image, histograms[len(image) :])))


def _average_bands(_: BlockWindows, image: Image, reference: Image, histograms: Histograms) -> Results:
    return {"image": _match_histograms(image, histograms).mean(0), "reference": reference.mean(0)}


def _translate(image: Image, shift: NDArray[np.float64]) -> Image:
    """Bilinearly, repeating the edges."""
    for axis, distance in enumerate(shift.tolist(), 1):
        whole, part = divmod(-distance, 1)
        sources = np.arange(image.shape[axis]) + int(whole)
        near = image.take(sources, axis, mode="clip")
        image = near + part * (image.take(sources + 1, axis, mode="clip") - near) if part else near
    return image


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _sum_correctness(
    block: BlockWindows,
    image: Image,
    reference: Image,
    coarse: Image,
    histograms: Histograms,
    shift: NDArray[np.float64],
) -> Results:
    inner, image = block.inner(image.shape[1] // coarse.shape[1]), _match_histograms(image, histograms)
    if math.hypot(*shift) <= _MAX_SHIFT_PX:
        image = _translate(image, shift)
    image, reference, enlarged = (each[:, *inner] for each in (image, reference, _resize(coarse, image, block)))
    distances = np.array(
        [
            _normalised_difference(enlarged, reference),
            _normalised_difference(image, reference),
            _normalised_difference(image, enlarged),
        ]
    )
    detail, error, added = distances[:, distances.max(0) > histograms[-1].quantile(_DETAIL_QUANTILE)]
    error, added = error / detail, added / detail
    excess = 1 - np.exp(-_DECAY * (error + added - 1))
    weights = np.exp(
        np.array([np.exp(-_DECAY * error * added), added + error * excess, error + added * excess]) / -_TEMPERATURE
    )
    synthesis = np.abs(enlarged - image) + 0 * distances[0]
    return {"synthesis": sum_and_count(synthesis), "shares": sum_and_count((weights / weights.sum(0))[:, None])}


def _to_correctness(synthesis: NDArray[np.float64], shares: NDArray[np.float64]) -> Results:
    scores = dict(zip(("hallucination", "omission", "improvement"), to_mean(shares), strict=True))
    return scores | {"synthesis": to_mean(synthesis.sum(1)), "band_synthesis": to_mean(synthesis)}


def correlate_phase(fixed: da.Array, moving: da.Array) -> LazyObject:
    """The (y, x) pixels that ``moving`` must move to lie on ``fixed``. NaN if they share no data.

    Every frequency has equal weight, so both spectra are held whole: about 12 bytes a pixel, up to ``_MAX_FFT_PX``.
    """
    pair = _fold(
        da.stack([fixed, moving]).rechunk((2, _INPAINT_PX, _INPAINT_PX)).map_blocks(_inpaint_pair, dtype=np.float32)
    )
    shape, meta = pair.shape[1:], np.empty((0, 0), np.complex64)
    spectrum = _to_strips(da.fft.fft_wrap(fft.rfft)(pair), -2).map_blocks(_cross_power_spectrum, drop_axis=0, meta=meta)
    surface = da.fft.fft_wrap(fft.irfft)(_to_strips(da.fft.fft_wrap(fft.ifft)(spectrum, axis=0), -1), shape[1])
    peak = abs(surface).argmax()
    near = da.blockwise(partial(_upsample_rows, shape=shape), "yx", spectrum, "yx", peak, "", meta=meta)
    found = partial(_refine_peak, shape=shape)
    return da.blockwise(found, "", near, "yx", peak, "", concatenate=False, meta=np.empty((), object))


def _inpaint_pair(pair: NDArray[np.float32]) -> NDArray[np.float32]:
    """The sharp edge of a hole that both images have would pull the peak to zero shift."""
    return inpaint(pair, valid_pixels(pair))


def _to_strips(array: da.Array, whole: int) -> da.Array:
    """Rechunk into strips that span the axis -1 or -2."""
    return array.rechunk({whole: -1, -3 - whole: max(_STRIP_PIXELS // array.shape[whole], 1)}, method="tasks")


def _fold(pair: da.Array) -> da.Array:
    """The sum of n equal tiles a side, which has every n-th frequency of the whole."""
    counts = [math.ceil(size / _MAX_FFT_PX) for size in pair.shape[1:]]
    tiles = product(*(split_axis(size, size // n)[:n] for size, n in zip(pair.shape[1:], counts, strict=True)))
    first, *others = (_to_strips(pair[:, *tile], -1) for tile in tiles)
    return sum(others, first)


def _cross_power_spectrum(pair: Spectrum) -> Spectrum:
    spectrum = fft.fft(pair[0], axis=0) * fft.fft(pair[1], axis=0).conj()
    return spectrum / np.abs(spectrum).clip(100 * np.finfo(np.float32).eps)


def _list_lags_around(peak: int, shape: tuple[int, int]) -> NDArray[np.float64]:
    whole, sizes = np.array(np.unravel_index(peak, shape)), np.array(shape)
    return np.where(whole > sizes // 2, whole - sizes, whole)[:, None] + _OFFSETS


def _dft_matrix(lags: NDArray[np.float64], size: int) -> Spectrum:
    return np.exp(2j * np.pi * np.outer(lags, fft.fftfreq(size))).astype(np.complex64)


def _upsample_rows(spectrum: Spectrum, peak: int, shape: tuple[int, int]) -> Spectrum:
    """Some columns at the lags around the peak, and their mirror images, which a real transform leaves out."""
    waves = _dft_matrix(_list_lags_around(peak, shape)[0], shape[0])
    return np.stack([waves @ spectrum, waves @ np.roll(spectrum[::-1], 1, 0).conj()])


def _refine_peak(strips: list[list[Spectrum]], peak: int, shape: tuple[int, int]) -> NDArray[np.float64]:
    (half, mirrored), tried = np.concatenate(strips[0], -1), _list_lags_around(peak, shape)
    columns = np.hstack([half, mirrored[:, (shape[1] - 1) // 2 : 0 : -1]])
    if not (surface := np.abs(columns @ _dft_matrix(tried[1], shape[1]).T)).any():
        return np.full(2, np.nan)
    return np.where(np.array(shape) > 1, tried[[0, 1], np.unravel_index(surface.argmax(), surface.shape)], 0)
