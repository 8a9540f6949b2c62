"""Filtering and resizing of torch tensors, in forms that are several times as fast on a CPU as torch's own."""

import json
import math
from collections.abc import Sequence
from functools import cache, lru_cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.core.nodata import valid_pixels
from cubesr.imaging import Image
from cubesr.imaging.inpaint import inpaint

Taps = tuple[float, ...]
SUBPIXEL_REACH_PX = 2  # kernels on sub-pixels are 5 x 5
_STRIP_PX, _UPSAMPLED_STRIP_PX = 32, 8
_DENSE_PX = 64  # up to this side, cutting an image into strips costs more than it saves


def inpaint_to_tensor(image: Image) -> tuple[Tensor, Tensor]:
    """The image with its no-data inpainted, and a (y, x) weight that is 1 where it had data."""
    known = valid_pixels(image)
    return torch.from_numpy(inpaint(image, known)), torch.from_numpy(known).float()


def sample_gaussian(sigma: float, reach: int, scale: int = 1) -> Taps:
    """A Gaussian with a peak of 1, at ``scale`` points in each of the pixels from ``-reach`` to ``reach``."""
    offsets = ((index + 0.5) / scale - 0.5 for index in range(-reach * scale, (reach + 1) * scale))
    return tuple(math.exp(-0.5 * (offset / sigma) ** 2) for offset in offsets)


def smooth(image: Tensor, sigma: float, weight: Tensor | None = None) -> Tensor:
    """The Gaussian mean of (..., y, x) around each pixel. It is zero where no pixel has any ``weight``."""
    if weight is not None:
        return smooth(image * weight, sigma) / smooth(weight, sigma).clamp(min=1e-20)
    return filter_separable(image, sample_gaussian(sigma, math.ceil(2.5 * sigma)))


def filter_separable(image: Tensor, taps: Taps, stride: int = 1) -> Tensor:
    """Weighted means of (..., y, x) along both axes, centred on each cell of ``stride`` pixels. Edges stay unbiased."""
    if max(image.shape[-2:]) <= _DENSE_PX:
        rows, columns = (_build_dense(size, taps, stride, image.device) for size in image.shape[-2:])
        return rows @ image @ columns.T
    return _filter_x(_filter_y(image, taps, stride), taps, stride).div_(sum_weights(image, taps, stride))


def sum_weights(image: Tensor, taps: Taps, stride: int = 1) -> Tensor:
    """The (y, x) share of a separable filter that lies on the image."""
    rows, columns = (_sum_weights(size, taps, stride, image.device) for size in image.shape[-2:])
    return rows * columns.T


def copy_rows(values: Tensor) -> Tensor:
    """A contiguous copy. A CPU is slow on a short last axis, so four floats move as one number where they can."""
    aligned = not any(count % 4 for count in (values.storage_offset(), values.shape[-1], *values.stride()[:-1]))
    if aligned and values.stride(-1) == 1 and values.dtype == torch.float32 and _is_plain(values):
        return values.view(torch.complex128).clone(memory_format=torch.contiguous_format).view(torch.float32)
    return values.clone(memory_format=torch.contiguous_format)


def _is_plain(*tensors: Tensor | None) -> bool:
    """Whether they are on a CPU, and neither autograd nor autocast follows what is done with them."""
    followed = any(each is not None and (each.requires_grad or not each.is_cpu) for each in tensors)
    return not (followed or torch.is_autocast_enabled("cpu"))


def _count_strip_outputs(stride: int) -> int:
    return max(_STRIP_PX // stride, 8)


def _cut_strips(image: Tensor, axis: int, taps: int, stride: int) -> Tensor:
    """Overlapping strips, along a new last axis. As matrix products they filter faster than convolutions do."""
    reach, step = (taps - stride) // 2, _count_strip_outputs(stride) * stride
    before, after = list(image.shape), list(image.shape)
    before[axis], after[axis] = reach, reach + -image.shape[axis] % step
    padded = torch.cat([image.new_zeros(before), image, image.new_zeros(after)], axis)  # F.pad writes twice
    return padded.unfold(axis, step + 2 * reach, step)


def _filter_y(image: Tensor, taps: Taps, stride: int) -> Tensor:
    strips = _build_toeplitz(taps, stride, image.device) @ _cut_strips(image, -2, len(taps), stride).mT
    return strips.flatten(-3, -2)[..., : image.shape[-2] // stride, :]


def _filter_x(image: Tensor, taps: Taps, stride: int) -> Tensor:
    matrix, strips = _build_toeplitz(taps, stride, image.device), _cut_strips(image, -1, len(taps), stride)
    if stride == 1:
        return (strips.contiguous() @ matrix.T).flatten(-2)[..., : image.shape[-1]]
    # Transposing the small result costs less than copying the strips.
    columns = torch.bmm(matrix.expand(strips.shape[-2], -1, -1), strips.flatten(0, -3).permute(1, 2, 0))
    return columns.flatten(0, 1)[: image.shape[-1] // stride].T.contiguous().unflatten(0, image.shape[:-1])


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _build_toeplitz(taps: Taps, stride: int, device: torch.device) -> Tensor:
    count = _count_strip_outputs(stride)
    rows = [F.pad(torch.tensor(taps) / sum(taps), (n * stride, (count - 1 - n) * stride)) for n in range(count)]
    return torch.stack(rows).to(device)


@lru_cache(maxsize=256)
@torch.inference_mode(False)
def _sum_weights(size: int, taps: Taps, stride: int, device: torch.device) -> Tensor:
    return _filter_y(torch.ones(size, 1, device=device), taps, stride)


@lru_cache(maxsize=256)
@torch.inference_mode(False)
def _build_dense(size: int, taps: Taps, stride: int, device: torch.device) -> Tensor:
    return _filter_y(torch.eye(size, device=device), taps, stride) / _sum_weights(size, taps, stride, device)


def average_boxes(image: Tensor, side: int, stride: int) -> Tensor:
    """As ``avg_pool2d``."""
    for axis in (-2, -1):
        first, *others = image.unfold(axis, side, stride).unbind(-1)
        image = reduce(Tensor.add_, others[1:], first + others[0]) if others else first.clone()
    return image.div_(side**2)


def repeat_pixels(image: Tensor, scale: int) -> Tensor:
    """(..., y, x) with each pixel as ``scale`` x ``scale``."""
    return image.repeat_interleave(scale, -1).repeat_interleave(scale, -2)


def resize(image: Tensor, shape: tuple[int, int], mode: str = "bicubic") -> Tensor:
    """(band, y, x) on a finer grid by interpolation, or on a coarser one by averaging."""
    if image.shape[1:] == shape:
        return image
    if image.shape[1] % shape[0] == 0:
        return average_boxes(image, image.shape[1] // shape[0], image.shape[1] // shape[0])
    if shape[0] % image.shape[1] == 0:
        return upsample(image, shape[0] // image.shape[1], mode)
    return F.interpolate(image[None], shape, mode=mode, antialias=image.shape[1] > shape[0])[0]


def upsample(image: Tensor, scale: int, mode: str, onto: Tensor | None = None) -> Tensor:
    """As ``F.interpolate`` of (..., y, x), by two matrix products on overlapping strips. It can be added in place."""
    (height, width), reach = image.shape[-2:], SUBPIXEL_REACH_PX
    columns, rows = _UPSAMPLED_STRIP_PX, 2 - height % 2
    along_x, along_y = (_build_upsampler(scale, mode, side, image.device).to(image.dtype) for side in (columns, rows))
    padded = F.pad(image.reshape(-1, height, width), (reach, reach + -width % columns, reach, reach), mode="replicate")
    wide = (padded.unfold(2, columns + 2 * reach, columns).contiguous() @ along_x.T).flatten(2)[..., : width * scale]
    planes = wide.unfold(1, rows + 2 * reach, rows).mT
    along_y = along_y.expand(planes.shape[1], -1, -1)
    if not _is_plain(image, onto):
        fine = (along_y @ planes).view(*image.shape[:-2], height * scale, width * scale)
        return fine if onto is None else onto.add_(fine)
    # Plane by plane, the strips are not copied.
    fine = image.new_empty(*image.shape[:-2], height * scale, width * scale) if onto is None else onto
    for strips, plane in zip(planes, fine.view(*planes.shape[:2], rows * scale, -1), strict=True):
        plane.baddbmm_(along_y, strips, beta=int(onto is not None))
    return fine


@cache
@torch.inference_mode(False)
def _build_upsampler(scale: int, mode: str, side: int, device: torch.device) -> Tensor:
    """The matrix from a strip with its margins to the strip's sub-pixels, as ``F.interpolate`` responds to impulses."""
    impulses, margin = torch.eye(side + 2 * SUBPIXEL_REACH_PX)[None, None], SUBPIXEL_REACH_PX * scale
    return F.interpolate(impulses, scale_factor=(scale, 1), mode=mode)[0, 0, margin:-margin].to(device)


def interpolate_subpixels(image: Tensor, scale: int, mode: str) -> Tensor:
    """As ``pixel_unshuffle`` of ``F.interpolate`` of (batch, band, y, x): each sub-pixel is a channel."""
    bands = image.shape[1]
    kernels = cache_constant(_build_kernels(scale, mode), image).repeat(bands, 1, 1)[:, None]
    padded = F.pad(image, (SUBPIXEL_REACH_PX,) * 4, mode="replicate").contiguous(memory_format=torch.channels_last)
    return F.conv2d(padded, kernels, groups=bands)


@cache
def _build_kernels(scale: int, mode: str) -> list[list[list[float]]]:
    """One kernel for each sub-pixel, from the impulse responses of ``F.interpolate``."""
    side = 2 * SUBPIXEL_REACH_PX + 1
    impulses = torch.eye(side * side).view(-1, 1, side, side)
    centre = slice(SUBPIXEL_REACH_PX * scale, (SUBPIXEL_REACH_PX + 1) * scale)
    responses = F.interpolate(impulses, scale_factor=scale, mode=mode)[:, 0, centre, centre]
    return responses.flatten(1).T.reshape(-1, side, side).tolist()


def cache_constant(values: Sequence[Any], like: Tensor) -> Tensor:
    """As ``new_tensor``, but copied to a device only once: a copy makes the host wait, and a CUDA graph bars it."""
    return _load_constant(json.dumps(values), like.dtype, like.device)


@cache
def _load_constant(values: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(json.loads(values), dtype=dtype, device=device)
