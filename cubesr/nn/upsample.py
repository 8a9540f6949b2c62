"""Fixed resampling as convolutions, which on a CPU are ten times as fast as ``F.interpolate``."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_REACH = 2


def constant(values: Sequence[Any], like: Tensor) -> Tensor:
    """As ``new_tensor``, but copied to a device only once: a copy makes the host wait, and cannot be recorded."""
    return _constant(json.dumps(values), like.dtype, like.device)


@cache
def _constant(values: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(json.loads(values), dtype=dtype, device=device)


@cache
def _kernels(scale: int, mode: str) -> list[list[list[float]]]:
    """One 5 x 5 kernel for each sub-pixel, read off what ``F.interpolate`` does to impulses."""
    side = 2 * _REACH + 1
    impulses = torch.eye(side * side).view(-1, 1, side, side)
    centre = slice(_REACH * scale, (_REACH + 1) * scale)
    responses = F.interpolate(impulses, scale_factor=scale, mode=mode)[:, 0, centre, centre]
    return responses.flatten(1).T.reshape(-1, side, side).tolist()


def subpixels(image: Tensor, scale: int, mode: str) -> Tensor:
    """Interpolate (batch, band, y, x), and give what ``pixel_shuffle`` turns into the finer image."""
    bands = image.shape[1]
    kernels = constant(_kernels(scale, mode), image).repeat(bands, 1, 1)[:, None]
    padded = F.pad(image, (_REACH,) * 4, mode="replicate").contiguous(memory_format=torch.channels_last)
    return F.conv2d(padded, kernels, groups=bands)


@cache
def _sensor_kernels(scale: int, psf_sigma: tuple[float, ...]) -> list[list[list[float]]]:
    """One 5 x 5 kernel for each sub-pixel of each band. Those of a band together are its point spread."""
    offsets = torch.arange(-_REACH, _REACH + 1) + (torch.arange(scale)[:, None] + 0.5) / scale - 0.5
    taps = (-0.5 * (offsets / torch.tensor(psf_sigma)[:, None, None]) ** 2).exp()
    taps /= taps.sum((1, 2), keepdim=True)
    return torch.einsum("biy,bjx->bijyx", taps, taps).flatten(0, 2).tolist()


def as_sensed(fine: Tensor, scale: int, psf_sigma: tuple[float, ...]) -> Tensor:
    """What a sensor with a Gaussian point spread records of an image in the layout of ``subpixels``."""
    kernels = constant(_sensor_kernels(scale, psf_sigma), fine)[:, None]
    spread = F.conv2d(fine, kernels, padding=_REACH, groups=len(kernels))
    # Near the edge, part of the point spread falls outside the image.
    inside = F.conv2d(torch.ones_like(fine[:1, :1]), kernels.unflatten(0, (len(psf_sigma), -1)).sum(1), padding=_REACH)
    return spread.permute(0, 2, 3, 1).unflatten(-1, (len(psf_sigma), -1)).sum(-1).permute(0, 3, 1, 2) / inside


def doublings(scale: int) -> int:
    """How many steps of 2 make ``scale``."""
    if scale.bit_count() != 1:
        raise ValueError(f"This network doubles the size step by step, so it cannot reach scale={scale}.")
    return scale.bit_length() - 1


def shuffle(image: Tensor, scale: int) -> Tensor:
    """``pixel_shuffle``, from any layout to one plane a band, in a single copy."""
    batch, _, height, width = image.shape
    cells = image.unflatten(1, (-1, scale, scale)).permute(0, 1, 4, 2, 5, 3)
    return cells.reshape(batch, -1, height * scale, width * scale)
