"""One year's ground from its coarse image and the sharp images of other years.

The network upscales the coarse image once alone, and once with each sharp image. What each one changes is its
offer. The output of a model that saw more revisits is one more offer. The result takes the best mix of them at each
place. A model that saw only the same image knows nothing more, and counts only where nothing is borrowed.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cubesr.gapfill.flow import warp
from cubesr.gapfill.local import box_means, repeated, resized, smooth
from cubesr.gapfill.match import Match
from cubesr.gapfill.optics import sensed
from cubesr.gapfill.tone import curved
from cubesr.inference.runner import Runner
from cubesr.nn.borrow import SCALE, frames_of

# Where the network carries over less than the first share of an image's detail, the ground has changed and nothing is
# taken. From the second share on, all that it offers is.
_CHANGED, _UNCHANGED = 0.1, 0.2
# Offers are compared over this many coarse pixels, and each is taken to be this much its own.
_MIX_SIGMA_PX, _RIDGE = 3.0, 0.05
_MIRRORED_PX = 4


class Lender(NamedTuple):
    image: Tensor  # at its own fineness, in its own place and radiometry
    match: Match
    usable: Tensor  # (y, x): 1 where it may lend


class Base(NamedTuple):
    """Another model's output."""

    image: Tensor
    revisits: int


class _Offer(NamedTuple):
    change: Tensor  # SCALE times as fine as the coarse image
    finest: Tensor | None  # what is finer than that, on the output's grid
    carried: Tensor  # (y, x): the share of a lender's detail that it holds


def borrow(
    runner: Runner, coarse: Tensor, blur: Tensor, lenders: Sequence[Lender], base: Base | None, scale: int
) -> tuple[Tensor, Tensor]:
    """The ground (band, Y, X), and for each coarse pixel the number of its main lender, or -1.

    Wherever nothing is borrowed, the result is ``base`` if there is one.
    """
    _, height, width = coarse.shape
    shape, working = (scale * height, scale * width), (SCALE * height, SCALE * width)
    if not lenders and base is not None:
        return resized(base.image, shape), torch.full((height, width), -1)
    nothing = torch.zeros(len(coarse), *working)
    alone = _predict(runner, coarse, blur, nothing, coarse, torch.zeros_like(blur))
    offers = [_offer(runner, coarse, blur, alone, lender, shape) for lender in lenders]
    if base is not None:
        reduced = resized(base.image, working)
        finer = min(base.image.shape[1], shape[0]) > working[0]
        finest = resized(base.image, shape) - resized(reduced, shape) if finer else None
        offers.append(_Offer(reduced - alone, finest, torch.zeros_like(blur)))
    if not offers:
        return resized(alone, shape), torch.full((height, width), -1)

    carried = torch.stack([offer.carried for offer in offers])
    if base is None or base.revisits > 1:
        weights = _mix([offer.change for offer in offers])
    else:
        unlent = (1 - carried.amax(0, keepdim=True) / _UNCHANGED).clamp(min=0)
        weights = torch.cat([_mix([offer.change for offer in offers[:-1]]), unlent])
    for offer, weight in zip(offers, weights, strict=True):
        alone.addcmul_(offer.change, resized(weight[None], working, "bilinear"))
    output = resized(alone, shape)
    for offer, weight in zip(offers, weights, strict=True):
        if offer.finest is not None:
            output.addcmul_(offer.finest, repeated(weight, scale))
    most, lender = (carried * (weights + 1e-3)).max(0)
    return output, torch.where(most > 0, lender, -1)


def _predict(runner: Runner, coarse: Tensor, blur: Tensor, *lent: Tensor) -> Tensor:
    """The network's output for the arguments of ``frames_of``, with what it misses of ``coarse`` added back."""
    bands, height, width = coarse.shape

    def mirrored(image: Tensor) -> Tensor:
        margin = _MIRRORED_PX * image.shape[-1] // width
        return torch.from_numpy(
            np.pad(image.numpy(), [(0, 0)] * (image.ndim - 2) + [(margin, margin)] * 2, "symmetric")
        )

    (cells,) = runner.map([frames_of(*map(mirrored, (coarse, blur, *lent))).numpy], with_error=False)
    inner = slice(_MIRRORED_PX, -_MIRRORED_PX)
    output = torch.stack([torch.from_numpy(band)[inner, :, inner] for band in cells[:bands]])
    output = output.reshape(bands, SCALE * height, SCALE * width)
    return output.add_(resized(coarse - sensed(output, blur), (SCALE * height, SCALE * width)))


def _local_product(first: Tensor, second: Tensor, sigma: float) -> Tensor:
    return smooth(box_means((first * second).sum(0), SCALE, SCALE), sigma)


def _share(part: Tensor, whole: Tensor, sigma: float) -> Tensor:
    return (_local_product(part, whole, sigma) / (_local_product(whole, whole, sigma) + 1e-12)).clamp(0, 1)


def _offer(
    runner: Runner, coarse: Tensor, blur: Tensor, alone: Tensor, lender: Lender, shape: tuple[int, int]
) -> _Offer:
    flow, curves, sharp, seen, known = lender.match
    change = _predict(runner, coarse, blur, sharp, seen, known) - alone
    whole = sharp - resized(seen, (sharp.shape[1], sharp.shape[2]))
    carried = _share(change, whole, 0.8)
    taken = ((carried - _CHANGED) / (_UNCHANGED - _CHANGED)).clamp(0, 1)
    taken *= lender.usable * (2 * smooth(lender.usable, 1.0) - 1).clamp(min=0)
    finest = None
    if shape[0] > sharp.shape[1]:
        finest = curved(warp(lender.image, flow), curves).nan_to_num_()
        finest -= resized(sharp, shape)
        kept = _share(change - smooth(change, 0.8), whole - smooth(whole, 0.8), 1.0)
        finest *= repeated(kept * taken, shape[0] // len(known))
    return _Offer(change * repeated(taken, SCALE), finest, carried * taken)


def _mix(changes: Sequence[Tensor]) -> Tensor:
    """The weights (offer, y, x) of least error.

    Each offer is the best guess from what it saw, so it correlates with the truth as much as with itself. That gives
    the normal equations without the truth. Offers that say the same share a weight of one; independent ones add up.
    """
    products = {
        (first, second): _local_product(changes[first], changes[second], _MIX_SIGMA_PX)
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
