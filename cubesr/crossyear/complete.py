"""One year of one block: what was observed, and the rest completed up to it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.crossyear import tone
from cubesr.crossyear.borrow import Lender, borrow
from cubesr.crossyear.calendar import Year
from cubesr.crossyear.flow import warp
from cubesr.crossyear.local import Nodes, repeated, resized, smooth
from cubesr.crossyear.match import Match, Sharp, filled, match
from cubesr.crossyear.scenes import Image
from cubesr.cube.conventions import INFERRED, MISSING, OBSERVED
from cubesr.cube.grid import Window, grow, scaled, shape_of, within
from cubesr.inference.runner import Runner
from cubesr.nn.borrow import SCALE

# In coarse pixels: the context of the networks and of the mix, and the size beyond which an observed image takes the
# coarse one's brightness.
HALO_PX, _SHADING_PX = 16, 4.0
MOST_LENDERS = 3


def complete(
    coarse: Image,
    read: Callable[[int], Image],
    year: Year,
    region: Window,
    core: Window,
    scale: int,
    runner: Runner,
    upscaled: Callable[[Window], Image] | None,
) -> tuple[NDArray[np.float32], NDArray[np.uint16]]:
    """The bands and the source of ``core``. ``coarse`` and ``read`` give ``region``; ``upscaled`` a window in it."""
    target, clear = filled(coarse)
    work = grow(within(core, region), HALO_PX, coarse.shape[1:])  # type: ignore[arg-type]
    wanted = torch.zeros_like(clear)
    wanted[work] = 1
    own = [found for found, _, _ in _with_data(read, year.own, scale, wanted, 1)]
    for found in own:
        wanted = wanted * (1 - found.known)
    infers = year.has_coarse and bool((wanted * clear)[within(core, region)].any())
    # Lenders reach under the observed pixels, where the two are compared.
    wanted = (smooth(wanted * clear, 2.0) > 0).float()
    others = list(_with_data(read, year.others, scale, wanted, MOST_LENDERS)) if infers else []
    matches, blur = match(coarse, [*own, *(found for found, _, _ in others)], Nodes(region, core))

    fine, inner = scaled(work, scale), within(within(core, region), work)
    image = torch.full((len(coarse), *shape_of(fine)), torch.nan)
    source = torch.full(shape_of(fine), MISSING, dtype=torch.int16)
    offset, weight = torch.zeros(2, *shape_of(work)), torch.zeros(shape_of(work))
    for found, matched in zip(own, matches, strict=False):
        values = tone.curved(found.image[:, *fine], matched.curves[..., *work])
        if year.has_coarse:
            shading = tone.shading(target - matched.seen, matched.known * clear, _SHADING_PX)
            values += resized(shading[:, *work], shape_of(fine))
        new = found.has_data[fine] & values[0].isfinite() & (source == MISSING)
        image, source = values.where(new, image), source.masked_fill_(new, OBSERVED)
        share = found.known[work] * (1 - weight)
        offset, weight = offset + matched.flow[:, *work] * share, weight + share

    if infers:
        lenders = [
            Lender(found.image[:, *fine], _cut(matched, work), (usable * matched.known)[work])
            for (found, usable, _), matched in zip(others, matches[len(own) :], strict=True)
        ]
        base = upscaled and filled(upscaled(work))[0]
        guess, lender = borrow(runner, target[:, *work], blur[work], lenders, base, scale)
        if weight.any():
            guess = _joined(guess, image, offset, weight)
        codes = torch.tensor([*(taken for _, _, taken in others), INFERRED], dtype=torch.int16)
        new = (source == MISSING) & repeated(clear[work] > 0, scale)
        image, source = guess.where(new, image), repeated(codes[lender], scale).where(new, source)
    kept = scaled(inner, scale)
    return image[:, *kept].contiguous().numpy(), source[kept].numpy().astype(np.uint16)


def _with_data(
    read: Callable[[int], Image], dates: Sequence[tuple[int, int]], scale: int, wanted: Tensor, most: int
) -> Iterator[tuple[Sharp, Tensor, int]]:
    """The first ``most`` images of each wanted pixel, each with where it is among them, and its year."""
    count = torch.zeros_like(wanted)
    for step, year in dates:
        if not (wanted * (count < most)).any():
            return
        if (found := Sharp.of(read(step), scale)) is None:
            continue
        usable = (count < most).float()
        if (found.has_data & repeated(wanted * usable > 0, scale)).any():
            yield found, usable, year
            count = count + found.known


def _cut(matched: Match, window: Window) -> Match:
    flow, curves, sharp, seen, known = matched
    return Match(
        flow[:, *window], curves[..., *window], sharp[:, *scaled(window, SCALE)], seen[:, *window], known[window]
    )


def _joined(guess: Tensor, observed: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    """``guess`` brought, near the edge of what was observed, to its position and then to its brightness.

    ``weight`` is 1 on the coarse pixels that were observed, and ``offset`` says how far they lie from the cube's.
    """

    def faded(values: Tensor, sigma: float) -> Tensor:
        return smooth(values * weight, sigma) / smooth(weight, sigma).clamp(min=0.25)

    guess = warp(guess, -faded(offset, 3.0))
    step = resized((observed - guess).nan_to_num_(), (weight.shape[0], weight.shape[1]))
    return guess + resized(faded(step, 0.8), (guess.shape[1], guess.shape[2]), "bilinear")
