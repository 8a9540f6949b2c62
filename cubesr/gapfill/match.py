"""Fine images of any year and sensor, co-registered and radiometrically matched to one coarse image.

A flow is (2, y, x): the offset (dy, dx) of the fine image's ground at each coarse pixel, in coarse pixels. Everything
is fitted at the coarse size, on footprints: the means that a coarse pixel would hold at each position of a fine image.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from cubesr.core.grid import Window
from cubesr.imaging import Image
from cubesr.imaging.correlate import find_shifts
from cubesr.imaging.filters import average_boxes, inpaint_to_tensor, repeat_pixels, smooth, upsample
from cubesr.imaging.inpaint import inpaint
from cubesr.imaging.nodes import NodeGrid
from cubesr.imaging.tone import UNKNOWN_BLUR, BlurPrior, drop_if_even, estimate_blur, fit_tone_curves, soften
from cubesr.sensors import RGB

# Each Lucas-Kanade step: the sigma of its window, and the move that it expects, in coarse pixels.
_FLOW_STEPS = ((4.0, 0.5), (2.5, 0.1))
# Floor of the squared residual, as a share of the local contrast, so that no pixel gets an unbounded weight.
_MIN_RESIDUAL = 0.02
_GRADIENT_STEP_PX = 0.125
# Estimated blurs, and what is taken for each. Years differ in sharpness, so an estimate is off by about 0.3. Block
# means are at 1 and real optics beyond 2, with little between.
_ESTIMATED_BLURS, _LIKELY_BLURS = (0, 0.5, 1.3, 2, 4), (0.4, 1, 1, 2, 4)
# Sentinel-2's as benchmarks/optics.py measures it, taken for Landsat too. Seasons mislead an estimate, so only images
# that agree closely outweigh this.
_SATELLITE_BLUR = BlurPrior(2.15, 4000)
_MIN_FOOTPRINTS = 3  # along a coarse pixel


class FineImage(NamedTuple):
    image: Tensor  # with its no-data inpainted
    has_data: Tensor  # (Y, X)
    known: Tensor  # (y, x): 1 where it has data all over a coarse pixel

    @classmethod
    def of(cls, image: Image, scale: int) -> "FineImage":
        """Of an image whose no-data is NaN in all bands. It is inpainted in place, with one value a coarse pixel."""
        values, has_data = torch.from_numpy(image), torch.from_numpy(np.isfinite(image[0]))
        if has_data.numpy().all():
            return cls(values, has_data, torch.ones([size // scale for size in has_data.shape]))
        share = average_boxes(has_data.float(), scale, scale)
        means = average_boxes(values.nan_to_num_(0, 0, 0), scale, scale) / share.clamp(min=1e-9)
        empty = (~has_data).float()
        for band, filler in zip(values, inpaint(means.numpy(), share.numpy() > 0), strict=True):
            band.addcmul_(repeat_pixels(torch.from_numpy(filler), scale), empty)
        return cls(values, has_data, (share > 1 - 0.5 / scale**2).float())


class MatchedImage(NamedTuple):
    flow: Tensor
    curves: Tensor
    degraded: Tensor  # what the coarse sensor would make of the image, once it is warped and through the tone curves
    known: Tensor  # (y, x): 1 where it has data all over a coarse pixel

    def crop(self, window: Window) -> "MatchedImage":
        return MatchedImage(*(part[..., *window] for part in self))


def match_images(
    coarse: Image, images: Sequence[FineImage], bands: Sequence[str], nodes: NodeGrid, *, is_satellite: bool
) -> tuple[list[MatchedImage], Tensor]:
    """Each fine image matched to ``coarse``, and the blur of ``coarse``."""
    (target, clear), prior = inpaint_to_tensor(coarse), _SATELLITE_BLUR if is_satellite else UNKNOWN_BLUR
    if not images:
        return [], torch.full_like(clear, prior.blur)
    known = torch.stack([each.known for each in images])[:, None]
    scale = len(images[0].has_data) // len(clear)
    step = max(n for n in range(1, max(scale // _MIN_FOOTPRINTS, 1) + 1) if scale % n == 0)
    footprints = _compute_footprints([each.image for each in images], scale, step)
    flows = _find_flows(target, clear, footprints[:, :, 0], scale // step, known, bands, nodes)
    known = (known if known.all() else (_sample(known, flows) > 0.9).float())[:, 0]
    moments = _sample(footprints.flatten(1, 2), flows, "bicubic")
    blur = estimate_blur(target, list(zip(moments[:, ::2], known * clear, strict=True)), nodes, prior)
    blur, matches = torch.from_numpy(np.interp(blur, _ESTIMATED_BLURS, _LIKELY_BLURS)).float(), []
    for flow, seen, covered in zip(flows, soften(moments, blur), known, strict=True):
        linear, square = seen[::2], seen[1::2]
        curves = fit_tone_curves(target, linear, square, covered * clear, nodes)
        degraded = (curves[0] + curves[1] * linear + curves[2] * square).nan_to_num_()
        matches.append(MatchedImage(flow, curves, degraded, covered * curves[0, 0].isfinite()))
    return matches, blur


def _compute_footprints(images: Sequence[Tensor], scale: int, step: int) -> Tensor:
    """(image, band, power, Y, X): of the values and of their squares, every ``step`` fine pixels.

    They run from the middle of the first coarse pixel to that of the last.
    """
    bands, *sides = images[0].shape
    shape = len(images), bands, 2, *((side - scale) // step + 1 for side in sides)
    footprints = torch.from_numpy(np.empty(shape, np.float32))
    for band, moments in zip(chain(*images), footprints.flatten(0, 1), strict=True):
        cells = average_boxes(band, step, step) if step > 1 else band
        squares = cells.square()
        if step > 1:  # one pixel of each cell tells the variance within it
            deviation = band[::step, ::step] - cells
            squares.addcmul_(deviation, deviation)
        for values, moment in zip((cells, squares), moments, strict=True):
            moment.copy_(average_boxes(values, scale // step, 1))
    return footprints


def _sample(footprints: Tensor, flows: Tensor, mode: str = "bilinear") -> Tensor:
    """(image, band, y, x): the coarse images of the footprints that the flows point at."""
    start, unit = _plan_grid(*flows.shape[2:])
    grid = torch.addcmul(start, flows.flip(1), unit).movedim(1, -1)
    return F.grid_sample(footprints, grid, mode, "border", align_corners=True)


@lru_cache(maxsize=8)
def _plan_grid(height: int, width: int) -> tuple[Tensor, Tensor]:
    """The (x, y) of each pixel, and the size of one, in the coordinates of ``grid_sample``."""
    start = torch.stack(torch.meshgrid(torch.linspace(-1, 1, width), torch.linspace(-1, 1, height), indexing="xy"))
    return start, torch.tensor([2 / max(side - 1, 1) for side in (width, height)])[:, None, None]


def _find_flows(
    coarse: Tensor, clear: Tensor, footprints: Tensor, stride: int, known: Tensor, bands: Sequence[str], nodes: NodeGrid
) -> Tensor:
    """The optical flow to each image, whatever its radiometry. ``known`` is (image, 1, y, x).

    Each node finds a shift of up to 3 pixels. Lucas-Kanade steps then follow roofs, trees and relief. They compare
    what the sensor would see from each trial position, so aliasing does not mislead them.
    """
    # The visible bands are alike, and count as one.
    groups = torch.tensor([[(band in RGB) == visible for band in bands] for visible in (True, False)])
    groups, shared = groups[groups.any(1)].float(), known * clear
    coarse, footprints = (
        (groups @ each.flatten(2)).unflatten(2, each.shape[2:]) for each in (coarse[None], footprints)
    )
    weight = drop_if_even(shared)
    names, count = [bands[int(group.argmax())] for group in groups], len(known)
    unmoved = torch.cat([coarse, footprints[..., ::stride, ::stride]])
    masks, pairs = torch.cat([clear[None], shared[:, 0]]).numpy() > 0, [(0, 1 + number) for number in range(count)]

    def shift_in_square(square: Window) -> tuple[ArrayLike, ArrayLike]:
        shifts = find_shifts(unmoved[..., *square], list(masks[:, *square]), pairs, names)
        weights = [[mask[square].sum() * bool(shift)] for mask, shift in zip(masks[1:], shifts, strict=True)]
        return [shift or (0, 0) for shift in shifts], weights

    def high_pass(images: Tensor) -> Tensor:
        detail = images - smooth(images, 1.0, weight)
        return detail if weight is None else detail.mul_(weight)

    def invert_contrast(detail: Tensor) -> Tensor:
        return smooth(detail.square(), 3.0, weight).add_(1e-12).rsqrt_()

    flows, wanted = torch.from_numpy(nodes.interpolate(shift_in_square, np.zeros((count, 2)))), high_pass(coarse)
    wanted, steps = wanted * invert_contrast(wanted), _GRADIENT_STEP_PX * torch.eye(2)[..., None, None]
    for sigma, expected in _FLOW_STEPS:
        slopes = (_sample(footprints, flows + step) - _sample(footprints, flows - step) for step in steps)
        details = high_pass(torch.stack([_sample(footprints, flows), *slopes]))
        details *= invert_contrast(details[0])
        residual, (dy, dx) = wanted - details[0], details[1:] / (2 * _GRADIENT_STEP_PX)
        trust = sigma**2 / len(groups) / smooth(residual.square(), 1.0).add_(_MIN_RESIDUAL)
        down, across = dy * trust, dx * trust
        products = torch.stack([down * dy, down * dx, across * dx, down * residual, across * residual])
        yy, yx, xx, y, x = smooth(products.sum(2), sigma)
        yy, xx = yy + expected**-2, xx + expected**-2
        moves = torch.stack([xx * y - yx * x, yy * x - yx * y], 1) / (yy * xx - yx * yx)[:, None]
        flows = flows + moves.clamp(-0.5, 0.5)
    return flows


def warp(image: Tensor, flow: Tensor, mode: str = "bicubic", rows: slice | None = None) -> Tensor:
    """(band, Y, X) with each pixel taken from where the flow points. ``rows`` of the flow select a strip of it."""
    (height, width), rows = image.shape[1:], rows or slice(0, flow.shape[1])
    scale = height // flow.shape[1]
    unit = torch.tensor([2 * scale / width, 2 * scale / height])[:, None, None]
    grid = enlarge_strip(flow.flip(0).mul_(unit), rows, scale)
    grid[0] += (2 * torch.arange(width) + 1) / width - 1
    grid[1] += (2 * torch.arange(scale * rows.start, scale * rows.stop)[:, None] + 1) / height - 1
    groups = math.gcd(len(image), torch.get_num_threads())  # torch shares only a batch among its threads
    grids = grid.movedim(0, -1).expand(groups, -1, -1, -1)
    return F.grid_sample(image.unflatten(0, (groups, -1)), grids, mode, "border", align_corners=False).flatten(0, 1)


def enlarge_strip(field: Tensor, rows: slice, scale: int) -> Tensor:
    """Some rows of (channel, y, x), as they are in its bilinear interpolation."""
    first = max(rows.start - 1, 0)
    fine = upsample(field[:, first : rows.stop + 1], scale, "bilinear")
    return fine[:, scale * (rows.start - first) : scale * (rows.stop - first)]
