"""Bringing a sharp image of another sensor to the place and the radiometry of the coarse one."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from cubesr.cube.sensor import PSF_SIGMA_PX
from cubesr.nn.upsample import as_sensed, shuffle, subpixels
from cubesr.revisits.impute import inpaint, known_in
from cubesr.revisits.register import shift_between, translate_known

Image = NDArray[np.float32]  # (band, y, x), NaN for no data
# In coarse pixels. Contrast is compared between these sizes: finer depends on the optics, coarser on the season.
_FINEST, _COARSEST = 0.7, 3.0


def wholly_known(sharp: Image, scale: int) -> NDArray[np.bool_]:
    """The coarse pixels that have data all over."""
    return np.asarray(known_in(sharp).reshape(-1, scale, sharp.shape[2] // scale, scale).all((1, 3)))


def coarsen(sharp: Image, scale: int) -> Image:
    """As Sentinel-2 would see it."""
    cells = torch.pixel_unshuffle(torch.from_numpy(inpaint(sharp, known_in(sharp)))[None], scale)
    seen = as_sensed(cells, scale, (float(np.mean(PSF_SIGMA_PX)),) * len(sharp))[0].numpy()
    return np.where(wholly_known(sharp, scale), seen, np.nan)


def align(sharp: Image, coarse: Image) -> tuple[Image, tuple[float, float]] | None:
    """``sharp`` moved onto ``coarse``, and how many coarse pixels off it lay. None if they do not match."""
    scale = sharp.shape[-1] // coarse.shape[-1]
    if (shift := shift_between(coarse, coarsen(sharp, scale))) is None:
        return None
    return translate_known(sharp, (scale * shift[0], scale * shift[1])), shift


def match_histogram(sharp: Image, coarse: Image) -> Image:
    """The paper's way: each band takes the distribution of the coarse band, and so loses its extremes."""
    scale = sharp.shape[-1] // coarse.shape[-1]
    known = known_in(sharp)
    shared = known[scale // 2 :: scale, scale // 2 :: scale] & known_in(coarse)
    matched = np.full_like(sharp, np.nan)
    for band, reference, output in zip(sharp, coarse, matched, strict=True):
        _, where, counts = np.unique(band[known], return_inverse=True, return_counts=True)
        levels, weights = np.unique(reference[shared], return_counts=True)
        output[known] = np.interp(counts.cumsum() / counts.sum(), weights.cumsum() / weights.sum(), levels)[where]
    return matched


def match_sensor(sharp: Image, coarse: Image) -> Image:
    """Find the tone curve under which the sensor would see ``coarse``, then take over its broad shading.

    The curve is fitted at the coarse size, so a roof stays as much brighter than its street as it is.
    """
    scale = sharp.shape[-1] // coarse.shape[-1]
    unit = (sharp - np.nanmean(sharp, (1, 2), keepdims=True)) / (np.nanstd(sharp, (1, 2), keepdims=True) + 1e-12)
    linear, square = coarsen(unit, scale), coarsen(unit**2, scale)
    shared = known_in(linear) & known_in(coarse)

    def blur(image: Image, sigma: float) -> Image:
        return ndimage.gaussian_filter(inpaint(image, shared), (0, sigma, sigma))

    def contrast(image: Image) -> Image:
        return (blur(image, _FINEST) - blur(image, _COARSEST))[:, shared]

    terms = np.stack([contrast(linear), contrast(square)], -1)
    curved = np.stack([_tone_curve(*band) for band in zip(unit, terms, contrast(coarse), strict=True)])
    shading = torch.from_numpy(blur(coarse - coarsen(curved, scale), _COARSEST / 2))
    return curved + shuffle(subpixels(shading[None], scale, "bicubic"), scale)[0].numpy()


def _tone_curve(band: Image, terms: Image, wanted: Image) -> Image:
    """The rising parabola of ``band`` whose ``terms`` (pixel, 2) explain ``wanted`` best."""
    kept = np.ones(len(wanted), bool)
    for _ in range(3):  # without the pixels where the ground changed
        slope, bend = np.linalg.lstsq(terms[kept], wanted[kept])[0]
        misfit = np.abs(terms @ [slope, bend] - wanted)
        kept = misfit <= 4 * np.median(misfit)
    if slope <= 0:  # the band is unrelated, as vegetation can be between seasons
        slope, bend = 1.0, 0.0
    # Least squares shrinks contrast by as much as the images disagree.
    gain = wanted[kept].std() / ((terms[kept] @ [slope, bend]).std() + 1e-12)
    if bend:
        turn = -slope / (2 * bend)
        band = np.maximum(band, turn) if bend > 0 else np.minimum(band, turn)
    return (gain * (slope * band + bend * band**2)).astype(np.float32)
