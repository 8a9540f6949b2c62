"""Fixed interpolation as a convolution, which on a CPU is ten times as fast as ``F.interpolate``."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

_REACH = 2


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
    kernels = image.new_tensor(_kernels(scale, mode)).repeat(bands, 1, 1)[:, None]
    padded = F.pad(image, (_REACH,) * 4, mode="replicate").contiguous(memory_format=torch.channels_last)
    return F.conv2d(padded, kernels, groups=bands)


def shuffle(image: Tensor, scale: int) -> Tensor:
    """``pixel_shuffle``, from any layout to one plane a band, in a single copy."""
    batch, _, height, width = image.shape
    cells = image.unflatten(1, (-1, scale, scale)).permute(0, 1, 4, 2, 5, 3)
    return cells.reshape(batch, -1, height * scale, width * scale)
