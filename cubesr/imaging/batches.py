"""Translating, inpainting and filling batches of (image, band, y, x), on any device.

Masks and shifts stay on the host, so that what an image does not need is skipped without waiting for the device.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from cubesr.imaging.morphology import Mask, erode
from cubesr.imaging.resample import REACH, Shift, lanczos

# Brightness is matched by a ratio, so that dark water stays dark. The pedestal, in reflectance, keeps it finite.
_PEDESTAL = 0.02
# Pixels this near a mask are not trusted for matching.
_FRINGE_PX = 3
# Sun and atmosphere change an image's log brightness by at most the first, and one place by the second more than that.
_IMAGE_LIMIT, _LOCAL_LIMIT = 0.25, 0.15
_MEDIAN_SAMPLES = 511


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """On a CPU, this shares the array's memory."""
    return torch.from_numpy(values).to(device, non_blocking=True)


def upload_masks(masks: Sequence[Mask], device: torch.device) -> Tensor:
    """As weights of (image, 1, y, x)."""
    return upload(np.array(masks).view(np.uint8), device)[:, None].float()


def take(batch: Tensor, items: Sequence[int]) -> Tensor:
    """``batch[items]``, without a copy if they are consecutive."""
    if list(items) == list(range(items[0], items[0] + len(items))):
        return batch[items[0] : items[-1] + 1]
    return batch.index_select(0, upload(np.array(items), batch.device))


def put(batch: Tensor, items: Sequence[int], values: Tensor) -> None:
    batch.index_copy_(0, upload(np.array(items), batch.device), values)


def translate_images(images: Tensor, clear: Sequence[Mask], shifts: Sequence[Shift]) -> Tensor:
    """As ``resample.translate``, each by its own shift. What is not ``clear`` is first inpainted, in place."""
    if not (moving := [item for item, shift in enumerate(shifts) if any(shift)]):
        return images
    if holed := [item for item in moving if not clear[item].all()]:
        put(images, holed, inpaint_images(take(images, holed), [clear[item] for item in holed]))
    count, bands, height, width = images.shape
    distances = np.array(shifts).T
    taps = [np.arange(np.floor(min(each.min(), 0)) + 1 - REACH, max(each.max(), 0) + REACH) for each in distances]
    moved = _pad_symmetric(images, [(-int(each[0]), int(each[-1])) for each in taps]).flatten(0, 1)[None]
    for offsets, distance, shape in zip(taps, distances, [(-1, 1), (1, -1)], strict=True):
        weights = lanczos(offsets - distance[:, None], REACH)
        weights[np.abs(weights) < 1e-9] = 0  # so that a whole shift gives the pixels exactly
        kernels = upload(weights.repeat(bands, 0), images.device).view(count * bands, 1, *shape)
        moved = F.conv2d(moved, kernels, groups=count * bands)

    def find_nearest(item: Tensor, band: Tensor, y: Tensor, x: Tensor) -> Tensor:
        down, right = upload(np.rint(distances).astype(np.int64), images.device)[:, item]
        return images[item, band, (y + down).clamp(0, height - 1), (x + right).clamp(0, width - 1)]

    return _keep_positive(moved.view(images.shape), find_nearest)


def _pad_symmetric(images: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    """As NumPy's mode of that name, which torch lacks."""
    (top, bottom), (left, right), (height, width) = *margins, images.shape[2:]
    padded = images.new_empty(*images.shape[:2], top + height + bottom, left + width + right)
    padded[..., top : top + height, left : left + width] = images
    for axis, size, (before, after) in zip((2, 3), (height, width), margins, strict=True):
        outer = np.r_[-before:0, size : size + after]
        mirrored = np.minimum(outer % (2 * size), (-1 - outer) % (2 * size))
        edges = padded.index_select(axis, upload(before + mirrored, images.device))
        padded.narrow(axis, 0, before).copy_(edges.narrow(axis, 0, before))
        padded.narrow(axis, before + size, after).copy_(edges.narrow(axis, before, after))
    return padded


def _keep_positive(altered: Tensor, find_measured: Callable[..., Tensor]) -> Tensor:
    """As ``warp.keep_positive``, in place. The measured values are looked up for the few pixels that need them."""
    if altered.amin() <= 0:
        low = (altered <= 0).nonzero(as_tuple=True)
        measured = find_measured(*low)
        altered[low] = torch.where(measured >= 0, measured / 2, altered[low])
    return altered


def inpaint_images(images: Tensor, known: Sequence[Mask]) -> Tensor:
    """As ``inpaint.inpaint``, of finite images."""
    weights = upload_masks(known, images.device)
    levels = [(images * weights, weights)]
    while max(levels[-1][1].shape[2:]) > 1:
        levels.append((_halve(levels[-1][0]), _halve(levels[-1][1])))
    total, weights = levels.pop()
    filled = total / weights.clamp(min=1)
    for total, weights in reversed(levels):  # weights count pixels, so a cell has either its mean or none
        filled = torch.addcmul(total.div_(weights.clamp(min=1)), _double(filled, total), (1 - weights).relu_())
    return filled


def _halve(images: Tensor) -> Tensor:
    """Sums of 2 x 2 pixels."""
    height, width = images.shape[2:]
    images = F.pad(images, (0, width % 2, 0, height % 2)) if height % 2 or width % 2 else images
    rows = images[:, :, ::2] + images[:, :, 1::2]
    return rows[..., ::2] + rows[..., 1::2]


def _double(images: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(images, scale_factor=2, mode="bilinear")[..., : like.shape[2], : like.shape[3]]


def fill_holes(
    images: Tensor,
    clear: Sequence[Mask],
    donors: Tensor,
    shared: Sequence[Mask],
    strength: Callable[[float], float],
) -> Tensor:
    """``images`` where they are clear, and elsewhere ``donors``, brought to their brightness.

    That is compared in the pixels that are ``shared``. From their share, ``strength`` tells how fully to match it.
    """
    compared = [erode(mask, _FRINGE_PX)[::2, ::2] for mask in shared]
    strengths = np.array([strength(np.count_nonzero(mask) / mask.size) for mask in compared], np.float32)
    if strengths.any():
        ours, theirs = ((each[..., ::2, ::2] + _PEDESTAL).clamp_(min=_PEDESTAL / 2) for each in (images, donors))
        ratio = ours.div_(theirs).log_()
        samples = upload(np.array([_spread_samples(mask) for mask in compared]), images.device)
        median = (
            ratio.flatten(2).gather(2, samples[:, None].expand(-1, ratio.shape[1], -1)).median(2)[0][..., None, None]
        )
        local = inpaint_images(ratio.sub_(median).clamp_(-_LOCAL_LIMIT, _LOCAL_LIMIT), compared)
        local.add_(median.clamp(-_IMAGE_LIMIT, _IMAGE_LIMIT)).mul_(upload(strengths, images.device).view(-1, 1, 1, 1))
        lifted, measured = (donors + _PEDESTAL).clamp_(min=_PEDESTAL / 2), donors
        donors = _keep_positive(
            lifted.mul_(_double(local.exp_().sub_(1), images)).add_(donors), lambda *at: measured[at]
        )
    return torch.lerp(donors, images, upload_masks(clear, images.device))


def _spread_samples(mask: Mask) -> NDArray[np.intp]:
    """Flat indices of ``_MEDIAN_SAMPLES`` of its pixels, or of any if it has none."""
    pixels = np.flatnonzero(mask if mask.any() else ~mask)
    return pixels[np.arange(_MEDIAN_SAMPLES) * len(pixels) // _MEDIAN_SAMPLES]
