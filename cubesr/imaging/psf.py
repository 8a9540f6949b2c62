"""Point spread functions (PSF): what a sensor records of a finer image.

A known sensor's PSF is a Gaussian for each band, from its record. An unknown sensor's is told by a *blur*: a position
along ``PSF_FAMILY`` for each coarse pixel. Between two members of the family, it is their linear mix.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.core.nodata import valid_pixels
from cubesr.imaging import Image
from cubesr.imaging.filters import SUBPIXEL_REACH_PX, Taps, cache_constant, filter_separable, sample_gaussian, upsample
from cubesr.imaging.inpaint import coarsen_mask, inpaint
from cubesr.sensors import RGBN, SENTINEL2

# The width of the detector and the sigma of the optics, in coarse pixels. Sentinel-2's published PSF lies near
# position 2.7.
PSF_FAMILY = [(0.5, 0.0), (1.0, 0.0), (1.0, 0.3), (1.0, 0.5), (1.0, 0.75)]


def degrade(fine: Image, scale: int, bands: Sequence[str] | None = None) -> Image:
    """The image that Sentinel-2's PSF gives on a grid ``scale`` times coarser; NaN where a pixel holds any no-data.

    A band that is not named, or whose PSF is not on record, has the mean of those that are.
    """
    sigmas, known = SENTINEL2.psf_sigma_px, valid_pixels(fine)
    usual = float(np.mean([sigmas[band] for band in RGBN]))
    planes = zip(torch.from_numpy(inpaint(fine, known)).float(), bands or [""] * len(fine), strict=True)
    coarse = torch.stack([degrade_plane(plane, scale, sigmas.get(band, usual)) for plane, band in planes])
    return np.where(coarsen_mask(known, scale), coarse.numpy(), np.nan)


def degrade_plane(fine: Tensor, scale: int, sigma_px: float) -> Tensor:
    """Apply a Gaussian PSF to (..., Y, X), and give (..., y, x)."""
    return filter_separable(fine, sample_gaussian(sigma_px, SUBPIXEL_REACH_PX, scale), scale)


def degrade_bicubic(coarse: Tensor, scale: int, sigmas_px: tuple[float, ...]) -> Tensor:
    """What each band's PSF would make of (batch, band, y, x) upsampled bicubically, without upsampling it."""
    taps = cache_constant(_build_round_trips(scale, sigmas_px), coarse)
    padded = F.pad(coarse, (2 * SUBPIXEL_REACH_PX,) * 4, mode="replicate")
    rows = F.conv2d(padded, taps[:, None, :, None], groups=len(taps))
    return F.conv2d(rows, taps[:, None, None, :], groups=len(taps))


@cache
def _build_round_trips(scale: int, sigmas_px: tuple[float, ...]) -> list[list[float]]:
    return sample_round_trips(lambda fine: [degrade_plane(fine, scale, sigma) for sigma in sigmas_px], scale)


def sample_round_trips(observe: Callable[[Tensor], Iterable[Tensor]], scale: int) -> list[list[float]]:
    """For each coarse image that ``observe`` makes of a fine one, the taps of bicubic upsampling and then its PSF."""
    reach = 2 * SUBPIXEL_REACH_PX
    impulse = upsample(F.pad(torch.ones(1, 1), (2 * reach,) * 4), scale, "bicubic")
    return [view.sum(0)[reach:-reach].tolist() for view in observe(impulse)]


def _sample_psfs(sigmas_px: Sequence[float], reach: int, scale: int) -> Tensor:
    taps = torch.tensor([sample_gaussian(sigma, reach, scale) for sigma in sigmas_px])
    return taps / taps.sum(1, keepdim=True)


def blur_bands(image: Tensor, sigmas_px: Sequence[float], sigmas_x_px: Sequence[float] | None = None) -> Tensor:
    """Apply a Gaussian PSF for each band to (band, y, x), and stay on its grid. It may differ along x."""
    axes = sigmas_px, sigmas_x_px or sigmas_px
    reach = min(math.ceil(3.5 * max(map(max, axes))), min(image.shape[-2:]) - 1)
    along_y, along_x = (_sample_psfs(sigmas, reach, 1) for sigmas in axes)
    rows = F.conv2d(F.pad(image[None], (reach,) * 4, mode="reflect"), along_y[:, None, :, None], groups=len(image))
    return F.conv2d(rows, along_x[:, None, None, :], groups=len(image))[0]


def apply_psf_family(fine: Tensor, scale: int, members: slice = slice(None)) -> Tensor:
    """(member, band, y, x): the coarse image that each member of the family makes of (band, Y, X)."""
    kernels = (_sample_member(width, sigma, scale) for width, sigma in PSF_FAMILY[members])
    return torch.stack([filter_separable(fine, taps, scale) for taps in kernels])


@lru_cache(maxsize=32)
def _sample_member(width: float, sigma: float, scale: int) -> Taps:
    reach = round(3 * sigma * scale)
    distance = ((torch.arange(-reach, scale + reach) + 0.5) / scale - 0.5).abs()
    inner, outer = (torch.special.ndtr((edge - distance) / (sigma or 1e-3)) for edge in (-width / 2, width / 2))
    return tuple((outer - inner).tolist())


def mix_psf_family(views: Tensor, blur: Tensor) -> Tensor:
    """Of the result of ``apply_psf_family``, the image at each pixel's ``blur``."""
    shares = (1 - (blur - torch.arange(len(views))[:, None, None]).abs()).clamp(min=0)
    return (views * shares[:, None]).sum(0)


def apply_blur(fine: Tensor, blur: Tensor) -> Tensor:
    """The coarse image that a sensor with this (y, x) ``blur`` makes of (band, Y, X)."""
    needed = slice(int(blur.min()), math.ceil(blur.max() - 1e-4) + 1)
    return mix_psf_family(apply_psf_family(fine, fine.shape[-1] // blur.shape[-1], needed), blur - needed.start)
