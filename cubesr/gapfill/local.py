"""Statistics of the ground near each pixel. Their reach is bounded, so a block needs only a margin."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from cubesr.core.grid import Window, full_window, intersect_windows, relative_window, shape_of
from cubesr.nn.upsample import shuffle, subpixels

NODE_PX = 64
_STRIP_PX = 32


def filtered(image: Tensor, taps: tuple[float, ...], stride: int = 1) -> Tensor:
    """Weighted means of (..., y, x) along both axes, centred on each cell of ``stride`` pixels. Edges stay unbiased."""
    rows, columns = (_coverage(size, taps, stride) for size in image.shape[-2:])
    return _along_x(_along_y(image, taps, stride), taps, stride).div_(rows * columns.T)


def _strips(image: Tensor, axis: int, taps: int, stride: int) -> Tensor:
    """Overlapping strips, along a new last axis. As matrix products they filter faster than convolutions do."""
    reach, step = (taps - stride) // 2, _STRIP_PX * stride
    padding = (0, 0) * (-1 - axis) + (reach, reach + -image.shape[axis] % step)
    return F.pad(image, padding).unfold(axis, step + 2 * reach, step)


def _along_y(image: Tensor, taps: tuple[float, ...], stride: int) -> Tensor:
    strips = _band(taps, stride) @ _strips(image, -2, len(taps), stride).mT
    return strips.flatten(-3, -2)[..., : image.shape[-2] // stride, :]


def _along_x(image: Tensor, taps: tuple[float, ...], stride: int) -> Tensor:
    strips = _strips(image, -1, len(taps), stride).contiguous() @ _band(taps, stride).T
    return strips.flatten(-2)[..., : image.shape[-1] // stride]


@lru_cache(maxsize=64)
def _band(taps: tuple[float, ...], stride: int) -> Tensor:
    rows = [F.pad(torch.tensor(taps), (n * stride, (_STRIP_PX - 1 - n) * stride)) for n in range(_STRIP_PX)]
    return torch.stack(rows)


@lru_cache(maxsize=256)
def _coverage(size: int, taps: tuple[float, ...], stride: int) -> Tensor:
    return _along_y(torch.ones(size, 1), taps, stride)


def smooth(image: Tensor, sigma: float, weight: Tensor | None = None) -> Tensor:
    """The Gaussian mean of (..., y, x) around each pixel. It is zero where no pixel has any ``weight``."""
    if weight is not None:
        return smooth(image * weight, sigma) / smooth(weight, sigma).clamp(min=1e-20)
    reach = math.ceil(2.5 * sigma)
    return filtered(image, tuple(math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-reach, reach + 1)))


def box_means(image: Tensor, side: int, stride: int) -> Tensor:
    """As ``avg_pool2d``, which is several times slower on a CPU."""
    for axis in (-2, -1):
        first, *others = image.unfold(axis, side, stride).unbind(-1)
        image = sum(others, first)
    return image / side**2


def repeated(image: Tensor, scale: int) -> Tensor:
    """(..., y, x) with each pixel as ``scale`` x ``scale``."""
    return image.repeat_interleave(scale, -1).repeat_interleave(scale, -2)


def resized(image: Tensor, shape: tuple[int, int], mode: str = "bicubic") -> Tensor:
    """(band, y, x) on a finer grid by interpolation, or on a coarser one by averaging."""
    if image.shape[1:] == shape:
        return image
    if image.shape[1] % shape[0] == 0:
        return box_means(image, image.shape[1] // shape[0], image.shape[1] // shape[0])
    if shape[0] % image.shape[1] == 0:
        scale = shape[0] // image.shape[1]
        return shuffle(subpixels(image[None], scale, mode), scale)[0]
    return F.interpolate(image[None], shape, mode=mode, antialias=image.shape[1] > shape[0])[0]


class Nodes:
    """Points every ``NODE_PX`` pixels of the cube, around ``core``. Each is judged on the square around it.

    Two blocks share the nodes on their common edge, so what is interpolated between nodes has no step there.
    """

    def __init__(self, region: Window, core: Window) -> None:
        half = NODE_PX // 2
        axes = [range(span.start // NODE_PX * NODE_PX, span.stop + NODE_PX, NODE_PX) for span in core]
        self.squares = [
            relative_window(intersect_windows(np.s_[y - half : y + half, x - half : x + half], region), region)
            for y in axes[0]
            for x in axes[1]
        ]
        self._shares = []
        for nodes, span in zip(axes, region, strict=True):
            centres = (torch.arange(span.start, span.stop) + 0.5).clamp(nodes[0], nodes[-1]).double()
            self._shares.append((1 - (centres[:, None] - torch.tensor(nodes)).abs() / NODE_PX).clamp(min=0))

    @classmethod
    def over(cls, image: Tensor) -> "Nodes":
        """For an image that stands alone."""
        return cls(full_window(image.shape), full_window(image.shape))

    def field(self, judge: Callable[[Window], tuple[ArrayLike, ArrayLike] | None], default: ArrayLike) -> Tensor:
        """Values of the shape of ``default`` at each pixel, from those that ``judge`` finds and their weights."""
        fallback = torch.tensor(default, dtype=torch.float64)
        values = fallback.repeat(len(self.squares), *[1] * fallback.ndim)
        weights = torch.full_like(values, 1e-30)
        for number, square in enumerate(self.squares):
            if all(shape_of(square)) and (found := judge(square)) is not None:
                values[number] = torch.as_tensor(found[0])
                weights[number] += torch.as_tensor(found[1])
        rows, columns = self._shares
        total, weight = (
            rows @ grid.movedim(0, -1).unflatten(-1, (rows.shape[1], -1)) @ columns.T
            for grid in (values * weights, weights)
        )
        return (total / weight).float()
