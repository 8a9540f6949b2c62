"""Reference-based upscaling: one year's ground from its coarse image and the fine images of other years.

The network upscales the coarse image once alone, and once with each reference image. What a reference adds is its
residual. The output of a base model that saw several revisits gives one more. The result takes the best local mix of
the residuals. A base model that saw only the same image knows nothing more, and counts only where nothing is borrowed.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cubesr.gapfill.match import MatchedImage, warp
from cubesr.imaging.filters import average_boxes, repeat_pixels, resize, smooth
from cubesr.imaging.psf import apply_blur
from cubesr.imaging.tone import apply_tone_curves
from cubesr.inference.runner import Runner
from cubesr.nn.borrow import SCALE, stack_inputs

# Where the network carries over less than the first share of a reference's detail, the ground has changed and none of
# the residual is taken. From the second share on, all of it is.
_CHANGED, _UNCHANGED = 0.1, 0.2
# The window, in coarse pixels, and the ridge term of the regression that mixes residuals.
_MIX_SIGMA_PX, _RIDGE = 3.0, 0.05
_MIRRORED_PX = 4


class ReferenceImage(NamedTuple):
    image: Tensor  # on its own grid, and in its own geometry and radiometry
    matched: MatchedImage
    usable: Tensor  # (y, x): 1 where detail may be borrowed from it


class BaseOutput(NamedTuple):
    image: Tensor
    revisits: int


class _Residual(NamedTuple):
    change: Tensor  # SCALE times as fine as the coarse image
    finest: Tensor | None  # what is finer than that, on the output's grid
    carried: Tensor  # (y, x): the share of the reference's detail that it holds


def borrow_detail(
    runner: Runner,
    coarse: Tensor,
    blur: Tensor,
    references: Sequence[ReferenceImage],
    base: BaseOutput | None,
    scale: int,
) -> tuple[Tensor, Tensor]:
    """The ground (band, Y, X), and for each coarse pixel the number of its main reference, or -1.

    Wherever nothing is borrowed, the result is ``base`` if there is one.
    """
    _, height, width = coarse.shape
    shape, working = (scale * height, scale * width), (SCALE * height, SCALE * width)
    if not references and base is not None:
        return resize(base.image, shape), torch.full((height, width), -1)
    nothing = torch.zeros(len(coarse), *working)
    alone = _predict(runner, coarse, blur, nothing, coarse, torch.zeros_like(blur))
    residuals = [_compute_residual(runner, coarse, blur, alone, reference, shape) for reference in references]
    if base is not None:
        reduced = resize(base.image, working)
        finer = min(base.image.shape[1], shape[0]) > working[0]
        finest = resize(base.image, shape) - resize(reduced, shape) if finer else None
        residuals.append(_Residual(reduced - alone, finest, torch.zeros_like(blur)))
    if not residuals:
        return resize(alone, shape), torch.full((height, width), -1)

    carried = torch.stack([residual.carried for residual in residuals])
    if base is None or base.revisits > 1:
        weights = _fit_weights([residual.change for residual in residuals])
    else:
        unborrowed = (1 - carried.amax(0, keepdim=True) / _UNCHANGED).clamp(min=0)
        weights = torch.cat([_fit_weights([residual.change for residual in residuals[:-1]]), unborrowed])
    for residual, weight in zip(residuals, weights, strict=True):
        alone.addcmul_(residual.change, resize(weight[None], working, "bilinear"))
    output = resize(alone, shape)
    for residual, weight in zip(residuals, weights, strict=True):
        if residual.finest is not None:
            output.addcmul_(residual.finest, repeat_pixels(weight, scale))
    most, main = (carried * (weights + 1e-3)).max(0)
    return output, torch.where(most > 0, main, -1)


def _predict(runner: Runner, coarse: Tensor, blur: Tensor, *reference: Tensor) -> Tensor:
    """The network's output for the arguments of ``stack_inputs``, with what it misses of ``coarse`` added back."""
    bands, height, width = coarse.shape

    def mirror(image: Tensor) -> Tensor:
        margin = _MIRRORED_PX * image.shape[-1] // width
        return torch.from_numpy(
            np.pad(image.numpy(), [(0, 0)] * (image.ndim - 2) + [(margin, margin)] * 2, "symmetric")
        )

    (cells,) = runner.map([stack_inputs(*map(mirror, (coarse, blur, *reference))).numpy], with_error=False)
    inner = slice(_MIRRORED_PX, -_MIRRORED_PX)
    output = torch.stack([torch.from_numpy(band)[inner, :, inner] for band in cells[:bands]])
    output = output.reshape(bands, SCALE * height, SCALE * width)
    return output.add_(resize(coarse - apply_blur(output, blur), (SCALE * height, SCALE * width)))


def _correlate(first: Tensor, second: Tensor, sigma: float) -> Tensor:
    return smooth(average_boxes((first * second).sum(0), SCALE, SCALE), sigma)


def _fit_share(part: Tensor, whole: Tensor, sigma: float) -> Tensor:
    """The local regression slope of ``part`` on ``whole``, from 0 to 1."""
    return (_correlate(part, whole, sigma) / (_correlate(whole, whole, sigma) + 1e-12)).clamp(0, 1)


def _compute_residual(
    runner: Runner, coarse: Tensor, blur: Tensor, alone: Tensor, reference: ReferenceImage, shape: tuple[int, int]
) -> _Residual:
    flow, curves, fine, degraded, known = reference.matched
    change = _predict(runner, coarse, blur, fine, degraded, known) - alone
    whole = fine - resize(degraded, (fine.shape[1], fine.shape[2]))
    carried = _fit_share(change, whole, 0.8)
    taken = ((carried - _CHANGED) / (_UNCHANGED - _CHANGED)).clamp(0, 1)
    taken *= reference.usable * (2 * smooth(reference.usable, 1.0) - 1).clamp(min=0)
    finest = None
    if shape[0] > fine.shape[1]:
        finest = apply_tone_curves(warp(reference.image, flow), curves).nan_to_num_()
        finest -= resize(fine, shape)
        kept = _fit_share(change - smooth(change, 0.8), whole - smooth(whole, 0.8), 1.0)
        finest *= repeat_pixels(kept * taken, shape[0] // len(known))
    return _Residual(change * repeat_pixels(taken, SCALE), finest, carried * taken)


def _fit_weights(changes: Sequence[Tensor]) -> Tensor:
    """The weights (residual, y, x) of least error.

    Each residual is the best guess from what it saw, so it correlates with the truth as much as with itself. That gives
    the normal equations without the truth. Residuals that agree share a weight of one; independent ones add up.
    """
    products = {
        (first, second): _correlate(changes[first], changes[second], _MIX_SIGMA_PX)
        for first, second in combinations_with_replacement(range(len(changes)), 2)
    }
    weights = torch.ones(len(changes), *products[0, 0].shape) / len(changes)
    for _ in range(12):
        for number in range(len(changes)):
            others = sum(
                products[min(number, other), max(number, other)] * weight
                for other, weight in enumerate(weights)
                if other != number
            )
            weights[number] = (1 - others / ((1 + _RIDGE) * products[number, number] + 1e-20)).clamp(0, 1)
    return weights
