"""What is done to one tile on the network's device: cutting it out, sharpening its 20 m bands, and shifting it."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.core.grid import Window, pad_window, relative_window, scale_window, shape_of
from cubesr.core.nodata import valid_pixels
from cubesr.imaging import Image
from cubesr.imaging.batches import upload
from cubesr.imaging.coarse import fill_nodata, find_padding, merge_blocks
from cubesr.imaging.filters import upsample
from cubesr.imaging.inpaint import inpaint
from cubesr.nn.sharpen import sharpen

Padding = list[tuple[int, int]]  # before and after, along y and along x
Method = Literal["guided", "unguided", "bicubic"]
_BEST_GUIDES = "nir", "red"


def locate_tile(core: Window, shape: tuple[int, int], halo: int, multiple: int) -> tuple[Window, Padding]:
    """What an image has of a tile with its halo, and what it lacks of that and of a size that the network takes."""
    window = pad_window(core, halo, shape)
    return window, [
        (halo - span.start, halo - (size - span.stop) + -(span.stop - span.start) % multiple)
        for span, size in zip(relative_window(core, window), shape_of(window), strict=True)
    ]


def cut_tile(images: NDArray[np.float32] | Tensor, window: Window, padding: Padding) -> Tensor:
    """Of (revisit, band, y, x): without NaN, and mirrored beyond the cube."""
    pixels = torch.as_tensor(images[..., *window])
    if not pixels.sum().isfinite():
        filled = [inpaint(revisit, valid_pixels(revisit)) for revisit in pixels.numpy(force=True)]
        pixels = upload(np.stack(filled), pixels.device)
    return _mirror(pixels, padding)


def _mirror(image: Tensor, padding: Padding) -> Tensor:
    """As NumPy's symmetric padding of (..., y, x)."""
    if not np.any(padding):
        return image
    ((top, bottom), (left, right)), (height, width) = padding, image.shape[-2:]
    padded = image.new_empty(*image.shape[:-2], top + height + bottom, left + width + right)
    padded[..., top : top + height, left : left + width] = image
    for axis, margins in zip((-2, -1), padding, strict=True):
        sources = np.pad(np.arange(image.shape[axis]) + margins[0], margins, mode="symmetric")
        outer = np.flatnonzero(sources != np.arange(len(sources)))
        mirrored = padded.index_select(axis, upload(sources[outer], image.device))
        padded.index_copy_(axis, upload(outer, image.device), mirrored)
    return padded


def add_coarse_bands(
    planes: list[Tensor], roles: Sequence[str], coarse: Image, method: Method, *, with_error: bool
) -> list[Tensor]:
    """The model's (Y, X) bands, then the 20 m bands, then the expected error of them all.

    ``coarse`` is (band, y, x) on the grid of the model's input, in blocks of 2 x 2.
    """
    own, scale, device = planes[: len(planes) - with_error], len(planes[0]) // coarse.shape[1], planes[0].device
    padding = find_padding(coarse)
    measured = merge_blocks(coarse, padding)
    bands = upload(fill_nodata(measured), device)
    fine_padding = [(scale * before, scale * after) for before, after in padding]
    inner = [slice(before, before + size) for (before, _), size in zip(fine_padding, own[0].shape, strict=True)]
    if method == "bicubic":
        return own + [upsample(band, 2 * scale, "bicubic")[*inner] for band in bands]
    order = sorted(range(len(own)), key=lambda number: roles[number] not in _BEST_GUIDES) if method == "guided" else []
    guides = [_mirror(own[number], fine_padding) for number in order]
    sharpened, errors = sharpen(bands.transpose(0, 1).contiguous(), guides, scale, with_error=with_error)
    output = own + [band[*inner] for band in sharpened]
    if errors is not None:
        known = upload(np.isfinite(measured), device)
        shares = torch.stack([torch.full_like(errors[:, 0], len(own)), (errors.transpose(0, 1) * known).sum(0)])
        shares /= len(own) + known.sum(0)
        weight, added = upsample(shares, 2 * scale, "bilinear")[:, *inner]
        output.append(added.addcmul_(weight, planes[-1]))
    return output


def shift_planes(planes: list[Tensor], shift: Image, core: Window) -> list[Tensor]:
    """The ``core`` of (Y, X) planes, sampled at ``(y + dy, x + dx)`` by cubic convolution.

    ``core`` and the (2, y, x) ``shift`` are in the pixels of the model's input. The shift varies slowly.
    """
    scale, device, (ys, xs) = len(planes[0]) // shift.shape[1], planes[0].device, core
    reach = math.ceil(np.abs(shift).max() + 2 / scale)
    margin = max(reach - min(ys.start, xs.start), 0)  # of a model with too small a halo
    rows = np.arange(ys.start - reach, ys.stop + reach).clip(0, shift.shape[1] - 1)
    along_x, along_y = (_weigh_taps(by, scale, device) for by in (shift[1, rows, xs], shift[0, ys, xs]))
    (top, left), (height, width) = ((span.start + margin) * scale for span in core), shape_of(scale_window(core, scale))
    output = []
    for plane in planes:
        around = _mirror(plane, [(margin * scale,) * 2] * 2)[top - reach * scale : top + height + reach * scale]
        moved = _sum_taps([(around[:, left + at :][:, :width], weights) for at, weights in along_x])
        output.append(_sum_taps([(moved[reach * scale + at :][:height], weights) for at, weights in along_y]))
    return output


def _weigh_taps(shift: Image, scale: int, device: torch.device) -> list[tuple[int, Tensor]]:
    """Of a (y, x) shift along one axis: each offset in fine pixels that has a say, and its weights as (y, 1, X)."""
    offsets = np.arange(math.floor(shift.min() * scale) - 1, math.ceil(shift.max() * scale) + 2)
    away = np.abs(shift * scale - offsets[:, None, None].astype(np.float32))
    weights = np.where(away < 1, (1.5 * away - 2.5) * away**2 + 1, (1 - away) * (2 - away).clip(0) ** 2 / 2)
    taps = zip(offsets.tolist(), weights, strict=True)
    return [(at, upload(weight.repeat(scale, 1), device)[:, None]) for at, weight in taps if weight.any()]


def _sum_taps(taps: list[tuple[Tensor, Tensor]]) -> Tensor:
    (first, weights), *others = [(part.unflatten(0, (len(weights), -1)), weights) for part, weights in taps]
    total = first * weights
    for part, weights in others:
        total.addcmul_(part, weights)
    return total.flatten(0, 1)
