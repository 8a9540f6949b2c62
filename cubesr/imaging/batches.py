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

from cubesr.imaging.morphology import Mask, erode, to_cells
from cubesr.imaging.resample import REACH, Shift, lanczos

# Brightness is matched by a ratio, so that dark water stays dark. The pedestal, in reflectance, keeps it finite.
_PEDESTAL = 0.02
# Pixels this near a mask are not trusted for matching.
_FRINGE_PX = 3
# Sun and atmosphere change an image's log brightness by at most the first, and one place by the second more than that.
_IMAGE_LIMIT, _LOCAL_LIMIT = 0.25, 0.15
_MEDIAN_SAMPLES = 511
_BLOCK_COLUMNS = 32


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
    (height, width), distances = images.shape[2:], np.array(shifts).T
    moved = _translate_rows(_translate_columns(images, distances[1]), distances[0])

    def find_nearest(item: Tensor, band: Tensor, y: Tensor, x: Tensor) -> Tensor:
        down, right = upload(np.rint(distances).astype(np.int64), images.device)[:, item]
        return images[item, band, (y + down).clamp(0, height - 1), (x + right).clamp(0, width - 1)]

    return _keep_positive(moved, find_nearest)


def _list_taps(size: int, distances: NDArray[np.float64]) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Along one axis, the (image, pixel, tap) sources, mirrored at the edges, and their (image, 1, tap) weights."""
    offsets = np.floor(distances)[:, None, None] + np.arange(1 - REACH, REACH + 1)
    weights = lanczos(offsets - distances[:, None, None], REACH)
    weights[np.abs(weights) < 1e-9] = 0  # so that a whole shift gives the pixels exactly
    sources = (np.arange(size, dtype=np.int32)[:, None] + offsets.astype(np.int32)) % (2 * size)
    return np.minimum(sources, 2 * size - 1 - sources), weights


def _translate_columns(images: Tensor, distances: NDArray[np.float64]) -> Tensor:
    """A product with a banded matrix, in blocks that leave out most of its zeros."""
    count, _, _, width = images.shape
    (sources, weights), reach = _list_taps(width, distances), int(np.abs(distances).max()) + 1 + REACH
    matrices = np.zeros((count, width, width), np.float32)
    places = sources + np.arange(0, matrices.size, width).reshape(count, width, 1)
    np.add.at(matrices.ravel(), places.ravel(), weights.repeat(width, 1).ravel())
    lines, banded, blocks = images.flatten(1, 2), upload(matrices, images.device).mT, []
    for first in range(0, width, _BLOCK_COLUMNS):
        span = slice(max(first - reach, 0), first + _BLOCK_COLUMNS + reach)
        blocks.append(torch.bmm(lines[:, :, span], banded[:, span, first : first + _BLOCK_COLUMNS]))
    return torch.cat(blocks, 2).view(images.shape)


def _translate_rows(images: Tensor, distances: NDArray[np.float64]) -> Tensor:
    """Each new row is a weighted sum of rows, which torch computes several times as fast as a convolution."""
    count, bands, height, width = images.shape
    sources, weights = _list_taps(height, distances)
    firsts = np.arange(0, count * bands * height, height, dtype=np.int32).reshape(count, bands, 1)
    taps = upload((firsts + sources.reshape(count, 1, -1)).reshape(-1, 2 * REACH), images.device)
    shares = upload(weights.repeat(bands * height, 1).reshape(-1, 2 * REACH), images.device)
    return F.embedding_bag(taps, images.view(-1, width), mode="sum", per_sample_weights=shares).view(images.shape)


def _keep_positive(altered: Tensor, find_measured: Callable[..., Tensor]) -> Tensor:
    """As ``warp.keep_positive``, in place. The measured values are looked up for the few pixels that need them."""
    if altered.amin() <= 0:
        item, band, y = (altered.amin(3) <= 0).nonzero(as_tuple=True)
        row, x = (altered[item, band, y] <= 0).nonzero(as_tuple=True)
        low = item[row], band[row], y[row], x
        measured = find_measured(*low)
        altered[low] = torch.where(measured >= 0, measured / 2, altered[low])
    return altered


def inpaint_images(images: Tensor, known: Sequence[Mask]) -> Tensor:
    """As ``inpaint.inpaint``, of finite images."""
    weights = upload_masks(known, images.device)
    return _push_pull(images * weights, weights, ~np.array(known))


def _push_pull(total: Tensor, counts: Tensor, empty: Mask) -> Tensor:
    """``total`` is the sum over each cell's ``counts`` of known pixels. ``empty`` cells take from a coarser level."""
    coarse = None
    if empty.any() and max(empty.shape[1:]) > 1:
        coarse = _push_pull(_halve(total), _halve(counts), to_cells(empty, np.logical_and))
    mean = total.div_(counts.clamp(min=1))
    return mean if coarse is None else mean.addcmul_(_double(coarse, mean, "bilinear"), (1 - counts).relu_())


def _halve(images: Tensor) -> Tensor:
    """Sums of 2 x 2 pixels."""
    height, width = images.shape[2:]
    images = F.pad(images, (0, width % 2, 0, height % 2)) if height % 2 or width % 2 else images
    rows = images[:, :, ::2] + images[:, :, 1::2]
    return rows[..., ::2] + rows[..., 1::2]


def _double(images: Tensor, like: Tensor, mode: str) -> Tensor:
    return F.interpolate(images, scale_factor=2, mode=mode)[..., : like.shape[2], : like.shape[3]]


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
    compared = [erode(mask, _FRINGE_PX) for mask in shared]
    strengths = np.array([strength(np.count_nonzero(mask) / mask.size) for mask in compared], np.float32)
    if strengths.any():  # the gain is smooth, so it is found for cells of 2 x 2 pixels
        compared = [to_cells(mask, np.logical_or) for mask in compared]
        ours, theirs = (_halve(each).add_(4 * _PEDESTAL).clamp_(min=2 * _PEDESTAL) for each in (images, donors))
        ratio = ours.div_(theirs).log_()
        samples = upload(np.array([_spread_samples(mask) for mask in compared]), images.device)
        median = (
            ratio.flatten(2).gather(2, samples[:, None].expand(-1, ratio.shape[1], -1)).median(2)[0][..., None, None]
        )
        local = inpaint_images(ratio.sub_(median).clamp_(-_LOCAL_LIMIT, _LOCAL_LIMIT), compared)
        local.add_(median.clamp(-_IMAGE_LIMIT, _IMAGE_LIMIT)).mul_(upload(strengths, images.device).view(-1, 1, 1, 1))
        lifted, measured = (donors + _PEDESTAL).clamp_(min=_PEDESTAL / 2), donors
        donors = _keep_positive(
            lifted.mul_(_double(local.exp_().sub_(1), images, "nearest")).add_(donors), lambda *at: measured[at]
        )
    return torch.lerp(donors, images, upload_masks(clear, images.device))


def _spread_samples(mask: Mask) -> NDArray[np.intp]:
    """Flat indices of ``_MEDIAN_SAMPLES`` of its pixels, or of any if it has none."""
    pixels = np.flatnonzero(mask if mask.any() else ~mask)
    return pixels[np.arange(_MEDIAN_SAMPLES) * len(pixels) // _MEDIAN_SAMPLES]
