"""Local alignment of a sharp image to a coarse one. A flow is (2, y, x): rows and columns, in coarse pixels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.core.grid import Window
from cubesr.gapfill.local import Nodes, box_means, resized, smooth
from cubesr.imaging.register import shift_between

# Each step of refinement: the size of its window, and how far it expects to move, in coarse pixels.
_STEPS = ((4.0, 0.5), (2.5, 0.15))
# No pixel counts as if the images agreed better than this share of their contrast.
_LEAST_MISFIT = 0.02
_NUDGE_PX = 0.125


def find_flow(coarse: Tensor, sharp: Tensor, shared: Tensor, nodes: Nodes) -> Tensor:
    """How much further on ``sharp`` shows the ground of each coarse pixel, whatever their radiometry.

    Each node finds a shift of up to 3 pixels. Lucas-Kanade steps then follow roofs, trees and relief. They compare
    what the sensor would see from each trial position, so aliasing does not mislead them.
    """
    scale = sharp.shape[-1] // coarse.shape[-1]
    footprints = F.pad(sharp[None], (scale // 2,) * 4, mode="replicate")
    footprints = box_means(footprints, scale, 1)
    height, width = shared.shape
    centres = torch.stack(torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij"))

    def seen_at(flow: Tensor) -> Tensor:
        grid = _normalised(centres + flow, shared)
        return F.grid_sample(footprints, grid, padding_mode="border", align_corners=True)[0]

    def detail(image: Tensor) -> Tensor:
        return (image - smooth(image, 1.0, shared)) * shared

    def unit(details: Tensor) -> Tensor:
        power = smooth(details.square(), 3.0, shared)
        return (power + 1e-12).rsqrt()

    pair = [torch.where(shared > 0, image, torch.nan).numpy() for image in (coarse, seen_at(torch.zeros(())))]

    def shift_in(square: Window) -> tuple[tuple[float, float], float] | None:
        shift = shift_between(*(image[:, *square] for image in pair))
        return shift and (shift, float(shared[square].sum()))

    flow, wanted = nodes.field(shift_in, [0, 0]), detail(coarse)
    wanted = wanted * unit(wanted)
    for sigma, expected in _STEPS:
        found = detail(seen_at(flow))
        gain = unit(found)
        nudges = _NUDGE_PX * torch.eye(2)[..., None, None]
        dy, dx = (detail(seen_at(flow + n) - seen_at(flow - n)) * gain / (2 * _NUDGE_PX) for n in nudges)
        misfit = wanted - found * gain
        trust = 1 / (smooth(misfit.square(), 1.0) + _LEAST_MISFIT)
        products = torch.stack([dy * dy, dy * dx, dx * dx, dy * misfit, dx * misfit])
        yy, yx, xx, y, x = smooth((products * trust).mean(1), sigma) * sigma**2
        yy, xx = yy + expected**-2, xx + expected**-2
        flow = flow + (torch.stack([xx * y - yx * x, yy * x - yx * y]) / (yy * xx - yx * yx)).clamp(-0.5, 0.5)
    return flow


def _normalised(positions: Tensor, like: Tensor) -> Tensor:
    """Positions (2, y, x) from the corner of ``like``, as ``grid_sample`` wants them."""
    sides = torch.tensor(like.shape[-2:])[:, None, None]
    return (2 * positions / sides - 1).flip(0).permute(1, 2, 0)[None]


def warp(image: Tensor, flow: Tensor, mode: str = "bicubic") -> Tensor:
    """(band, y, x) of any fineness, with each pixel taken from where the flow points."""
    height, width = image.shape[1:]
    grid = resized(_normalised(flow, flow)[0].permute(2, 0, 1) + 1, (height, width), "bilinear")
    grid[0] += (2 * torch.arange(width) + 1) / width - 1
    grid[1] += (2 * torch.arange(height)[:, None] + 1) / height - 1
    return F.grid_sample(image[None], grid.permute(1, 2, 0)[None], mode, "border", align_corners=False)[0]
