"""How Sentinel-2 Level-2A sees the ground.

The instrument blurs the ground and samples it on a detector grid that is tilted against the map, at a
phase that differs by band and date. The product is then resampled onto the map grid. So its aliasing
is not that of "shift, blur, decimate", and its phase is not the shift that registration finds.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.imaging.psf import blur_bands
from cubesr.sensors import RGBN, SENTINEL2

PSF_SIGMA_PX = tuple(SENTINEL2.psf_sigma_px[band] for band in RGBN)
_OVERSAMPLE = 3
_BILINEAR_VARIANCE = 1 / 6
_PIXEL_VARIANCE = 1 / 12


@dataclass(frozen=True)
class Acquisition:
    """The settings of one overpass."""

    blur: float = 1.0  # multiplies PSF_SIGMA_PX
    heading_deg: float = 12.0  # detector rows against the map grid
    noise: float = 0.001  # reflectance
    shift_px: tuple[float, float] = (0.0, 0.0)  # geolocation error: pixel (y, x) shows the ground at (y, x) + shift
    band_blur: tuple[float, ...] = (1.0,) * len(RGBN)  # multiplies each band's blur
    smear: float = 1.0  # the blur along y over that along x
    band_shift_px: float = 0.0  # the spread of each band's own geolocation error
    shot_noise: float = 0.0  # at a reflectance of 1; it grows with the root of the signal
    warp: str | None = None  # the kernel by which the product was warped from another grid: a mode of grid_sample
    warp_deg: float = 0.0  # that grid against this one

    @property
    def sigmas_px(self) -> Tensor:
        """The point spread of each band, as (band, axis)."""
        axes = float(self.smear) ** torch.tensor([0.5, -0.5])
        return self.blur * (torch.tensor(PSF_SIGMA_PX) * torch.tensor(self.band_blur))[:, None] * axes


def build_rotation(degrees: float) -> Tensor:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return torch.tensor([[cos, -sin], [sin, cos]])


def build_centred_grid(height: int, width: int) -> Tensor:
    """(y, x, 2) pixel centres as (x, y) from the middle of the image."""
    y, x = (torch.arange(n) - (n - 1) / 2 for n in (height, width))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


@cache
def _build_spline_upsampler(size: int) -> Tensor:
    """The matrix that oversamples ``size`` values with an interpolating cubic spline."""

    def basis(positions: Tensor) -> Tensor:
        distance = (positions[:, None] - torch.arange(size)).abs()
        weights = (2 - distance).clamp(min=0) ** 3 - 4 * (1 - distance).clamp(min=0) ** 3
        return weights / weights.sum(1, keepdim=True)

    fine = (torch.arange(size * _OVERSAMPLE) + 0.5) / _OVERSAMPLE - 0.5
    return basis(fine) @ basis(torch.arange(float(size))).inverse()


def _sample(bands: Tensor, positions: Tensor, mode: str = "bilinear") -> Tensor:
    return F.grid_sample(bands[:, None], positions, mode, "reflection", align_corners=False)[:, 0]


def observe(ground: Tensor, acquisition: Acquisition, rng: np.random.Generator, *, scale: int = 4) -> Tensor:
    """Turn (band, y, x) reflectance, ``scale`` times finer than the sensor, into one Level-2A image."""
    bands, height, width = len(ground), ground.shape[1] // scale, ground.shape[2] // scale
    # The ground's own pixels and the two bilinear look-ups below blur too: leave that much out.
    incidental = _PIXEL_VARIANCE + _BILINEAR_VARIANCE * (1 + (scale / _OVERSAMPLE) ** 2)
    sigmas = ((acquisition.sigmas_px * scale) ** 2 - incidental).sqrt().T.tolist()

    turn = build_rotation(acquisition.heading_deg)
    side = math.ceil(max(height, width) * float(turn[0].abs().sum())) + 12
    phase = torch.from_numpy(rng.random((bands, 1, 1, 2), np.float32)) - 0.5
    positions = (build_centred_grid(side, side) + phase) @ turn.T / torch.tensor([width / 2, height / 2])
    detector = _sample(blur_bands(ground, *sigmas), positions)
    noise = (acquisition.noise**2 + acquisition.shot_noise**2 * detector.clamp(min=0)).sqrt()
    detector += noise * torch.from_numpy(rng.standard_normal(detector.shape, np.float32))

    spline = _build_spline_upsampler(side)
    on_map = build_centred_grid(height, width) + torch.tensor(acquisition.shift_px[::-1], dtype=torch.float32)
    if acquisition.band_shift_px:
        phase = phase + acquisition.band_shift_px * torch.from_numpy(rng.standard_normal(phase.shape, np.float32))
    signal = spline @ detector @ spline.T
    if acquisition.warp is None:
        return _sample(signal, (on_map @ turn - phase) / (side / 2))
    warp = build_rotation(acquisition.warp_deg)
    product = _sample(signal, (build_centred_grid(side, side) @ warp @ turn - phase) / (side / 2))
    return _sample(product, (on_map @ warp.T / (side / 2)).expand(bands, -1, -1, -1), acquisition.warp)
