"""Fine images of any year and sensor, co-registered and radiometrically matched to one coarse image.

A flow is (2, y, x): the offset (dy, dx) of the fine image's ground at each coarse pixel, in coarse pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.core.grid import Window, scale_window
from cubesr.core.nodata import valid_pixels
from cubesr.imaging import Image
from cubesr.imaging.filters import average_boxes, inpaint_to_tensor, repeat_pixels, resize, smooth
from cubesr.imaging.inpaint import coarsen_mask, inpaint
from cubesr.imaging.nodes import NodeGrid
from cubesr.imaging.psf import apply_blur, apply_psf_family, mix_psf_family
from cubesr.imaging.register import Shift, estimate_shift
from cubesr.imaging.tone import apply_tone_curves, estimate_blur, fit_tone_curves
from cubesr.nn.borrow import SCALE

# Each Lucas-Kanade step: the sigma of its window, and the move that it expects, in coarse pixels.
_FLOW_STEPS = ((4.0, 0.5), (2.5, 0.15))
# Floor of the squared residual, as a share of the local contrast, so that no pixel gets an unbounded weight.
_MIN_RESIDUAL = 0.02
_GRADIENT_STEP_PX = 0.125


class FineImage(NamedTuple):
    image: Tensor  # with its no-data inpainted
    has_data: Tensor  # (Y, X)
    known: Tensor  # (y, x): 1 where it has data all over a coarse pixel

    @classmethod
    def of(cls, image: Image, scale: int) -> "FineImage":
        has_data = valid_pixels(image)
        known = torch.from_numpy(coarsen_mask(has_data, scale)).float()
        return cls(torch.from_numpy(inpaint(image, has_data)), torch.from_numpy(has_data), known)


class MatchedImage(NamedTuple):
    flow: Tensor
    curves: Tensor
    fine: Tensor  # warped, through the tone curves, and SCALE times as fine as the coarse image
    degraded: Tensor  # what the coarse sensor would make of that
    known: Tensor  # (y, x): 1 where it has data all over a coarse pixel

    def crop(self, window: Window) -> "MatchedImage":
        windows = window, window, scale_window(window, SCALE), window, window
        return MatchedImage(*(part[..., *where] for part, where in zip(self, windows, strict=True)))


def match_images(
    coarse: Image, images: Sequence[FineImage], bands: Sequence[str], nodes: NodeGrid
) -> tuple[list[MatchedImage], Tensor]:
    """Each fine image matched to ``coarse``, and the blur of ``coarse``."""
    (target, clear), (_, height, width) = inpaint_to_tensor(coarse), coarse.shape
    working, aligned = (SCALE * height, SCALE * width), []
    for image, _, known in images:
        fine = resize(image, working)
        flow = _find_flow(target, fine, known * clear, bands, nodes)
        known = (warp(known[None], flow, "bilinear")[0] > 0.9).float()
        # A parabola also shifts the mean of a pixel by the variance within it.
        variance = torch.zeros(())
        if image.shape[1] > fine.shape[1]:
            variance = warp(resize(image.square(), working) - fine.square(), flow, "bilinear")
        fine = warp(fine, flow)
        aligned.append((flow, fine, variance, known, apply_psf_family(fine, SCALE)))
    blur = estimate_blur(target, [(views, known * clear) for *_, known, views in aligned], nodes)
    matches = []
    for flow, fine, variance, known, views in aligned:
        square = apply_blur(torch.addcmul(variance, fine, fine), blur)
        curves = fit_tone_curves(target, mix_psf_family(views, blur), square, known * clear, nodes)
        fine = apply_tone_curves(fine, curves).addcmul_(repeat_pixels(curves[2], SCALE), variance).nan_to_num_()
        matches.append(MatchedImage(flow, curves, fine, apply_blur(fine, blur), known * curves[0, 0].isfinite()))
    return matches, blur


def _find_flow(coarse: Tensor, fine: Tensor, shared: Tensor, bands: Sequence[str], nodes: NodeGrid) -> Tensor:
    """The optical flow between the images, whatever their radiometry.

    Each node finds a shift of up to 3 pixels. Lucas-Kanade steps then follow roofs, trees and relief. They compare
    what the sensor would see from each trial position, so aliasing does not mislead them.
    """
    footprints = average_boxes(F.pad(fine[None], (SCALE // 2,) * 4, mode="replicate"), SCALE, 1)
    height, width = shared.shape
    centres = torch.stack(torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij"))

    def sample(flow: Tensor) -> Tensor:
        grid = _to_sampling_grid(centres + flow)
        return F.grid_sample(footprints, grid, padding_mode="border", align_corners=True)[0]

    def high_pass(image: Tensor) -> Tensor:
        return (image - smooth(image, 1.0, shared)) * shared

    def invert_contrast(detail: Tensor) -> Tensor:
        return (smooth(detail.square(), 3.0, shared) + 1e-12).rsqrt()

    pair = [torch.where(shared > 0, image, torch.nan).numpy() for image in (coarse, sample(torch.zeros(())))]

    def shift_in_square(square: Window) -> tuple[Shift, float] | None:
        shift = estimate_shift(pair[0][:, *square], pair[1][:, *square], bands)
        return shift and (shift, float(shared[square].sum()))

    flow, wanted = torch.from_numpy(nodes.interpolate(shift_in_square, [0, 0])), high_pass(coarse)
    wanted, steps = wanted * invert_contrast(wanted), _GRADIENT_STEP_PX * torch.eye(2)[..., None, None]
    for sigma, expected in _FLOW_STEPS:
        found = high_pass(sample(flow))
        gain = invert_contrast(found)
        dy, dx = (
            high_pass(sample(flow + step) - sample(flow - step)) * gain / (2 * _GRADIENT_STEP_PX) for step in steps
        )
        residual = wanted - found * gain
        weight = 1 / (smooth(residual.square(), 1.0) + _MIN_RESIDUAL)
        products = torch.stack([dy * dy, dy * dx, dx * dx, dy * residual, dx * residual])
        yy, yx, xx, y, x = smooth((products * weight).mean(1), sigma) * sigma**2
        yy, xx = yy + expected**-2, xx + expected**-2
        flow = flow + (torch.stack([xx * y - yx * x, yy * x - yx * y]) / (yy * xx - yx * yx)).clamp(-0.5, 0.5)
    return flow


def _to_sampling_grid(positions: Tensor) -> Tensor:
    """Positions (2, y, x), in pixels from the image's corner, as ``grid_sample`` takes them."""
    sides = torch.tensor(positions.shape[-2:])[:, None, None]
    return (2 * positions / sides - 1).flip(0).permute(1, 2, 0)[None]


def warp(image: Tensor, flow: Tensor, mode: str = "bicubic") -> Tensor:
    """(band, y, x) of any pixel size, with each pixel taken from where the flow points."""
    height, width = image.shape[1:]
    grid = resize(_to_sampling_grid(flow)[0].permute(2, 0, 1) + 1, (height, width), "bilinear")
    grid[0] += (2 * torch.arange(width) + 1) / width - 1
    grid[1] += (2 * torch.arange(height)[:, None] + 1) / height - 1
    return F.grid_sample(image[None], grid.permute(1, 2, 0)[None], mode, "border", align_corners=False)[0]
