"""One year of one block: what was observed, and the rest completed up to it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.blocks.images import Image
from cubesr.core.cube import INFERRED, MISSING, OBSERVED
from cubesr.core.grid import Window, pad_window, relative_window, scale_window, shape_of
from cubesr.gapfill import tone
from cubesr.gapfill.borrow import Base, Lender, borrow
from cubesr.gapfill.calendar import Year
from cubesr.gapfill.flow import warp
from cubesr.gapfill.local import Nodes, repeated, resized, smooth
from cubesr.gapfill.match import Match, Sharp, filled, match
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
    upscaled: Callable[[Window], Base] | None,
    on_archive: bool,
) -> tuple[NDArray[np.float32], NDArray[np.uint16]]:
    """The bands and the source of ``core``. ``coarse`` and ``read`` give ``region``; ``upscaled`` a window in it."""
    target, clear = filled(coarse)
    work = pad_window(relative_window(core, region), HALO_PX, coarse.shape[1:])  # type: ignore[arg-type]
    wanted = torch.zeros_like(clear)
    wanted[work] = 1
    own = [found for found, _, _ in _with_data(read, year.own, scale, wanted, 1)]
    for found in own:
        wanted = wanted * (1 - found.known)
    infers = year.has_coarse and bool((wanted * clear)[relative_window(core, region)].any())
    # Lenders reach under the observed pixels, where the two are compared.
    wanted = (smooth(wanted * clear, 2.0) > 0).float()
    others = list(_with_data(read, year.others, scale, wanted, MOST_LENDERS)) if infers else []
    matches, blur = match(coarse, [*own, *(found for found, _, _ in others)], Nodes(region, core))

    fine, inner = scale_window(work, scale), relative_window(relative_window(core, region), work)
    image = torch.full((len(coarse), *shape_of(fine)), torch.nan)
    source = torch.full(shape_of(fine), MISSING, dtype=torch.int16)
    for found, matched in zip(own, matches, strict=False):
        values = tone.curved(found.image[:, *fine], matched.curves[..., *work])
        if year.has_coarse:
            shading = tone.shading(target - matched.seen, matched.known * clear, _SHADING_PX)
            values += resized(shading[:, *work], shape_of(fine))
        new = found.has_data[fine] & values[0].isfinite() & (source == MISSING)
        image, source = values.where(new, image), source.masked_fill_(new, OBSERVED)

    if infers:
        lenders = [
            Lender(found.image[:, *fine], _cut(matched, work), (usable * matched.known)[work])
            for (found, usable, _), matched in zip(others, matches[len(own) :], strict=True)
        ]
        base = None if upscaled is None else upscaled(work)
        guess, lender = borrow(runner, target[:, *work], blur[work], lenders, base, scale)
        if anchors := [_cut(matched, work) for matched in (matches if on_archive else matches[: len(own)])]:
            guess = _moved(guess, anchors)
        if own:
            step = resized((image - guess).nan_to_num_(), shape_of(work))
            observed = torch.stack([found.known[work] for found in own]).amax(0)
            guess += resized(_faded(step, observed, 0.8), shape_of(fine), "bilinear")
        codes = torch.tensor([*(taken for _, _, taken in others), INFERRED], dtype=torch.int16)
        new = (source == MISSING) & repeated(clear[work] > 0, scale)
        image, source = guess.where(new, image), repeated(codes[lender], scale).where(new, source)
    kept = scale_window(inner, scale)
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
        flow[:, *window], curves[..., *window], sharp[:, *scale_window(window, SCALE)], seen[:, *window], known[window]
    )


def _moved(guess: Tensor, anchors: Sequence[Match]) -> Tensor:
    """``guess`` brought to where the first of these images with data shows the ground."""
    offset, weight = torch.zeros_like(anchors[0].flow), torch.zeros_like(anchors[0].known)
    for anchor in anchors:
        share = anchor.known * (1 - weight)
        offset, weight = offset + anchor.flow * share, weight + share
    return warp(guess, -_faded(offset, weight, 3.0))


def _faded(values: Tensor, weight: Tensor, sigma: float) -> Tensor:
    """The local mean of the values that have ``weight``, which fades to zero beyond them."""
    return smooth(values * weight, sigma) / smooth(weight, sigma).clamp(min=0.25)
