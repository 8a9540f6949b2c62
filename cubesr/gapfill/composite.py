"""One year of one block: a composite of its observed fine pixels and of inferred ones."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.core.cube import INFERRED, MISSING, OBSERVED
from cubesr.core.grid import Window, pad_window, relative_window, scale_window, shape_of
from cubesr.gapfill.borrow import BaseOutput, ReferenceImage, borrow_detail
from cubesr.gapfill.calendar import YearPlan
from cubesr.gapfill.match import FineImage, MatchedImage, match_images, warp
from cubesr.imaging import Image
from cubesr.imaging.filters import inpaint_to_tensor, repeat_pixels, resize, smooth
from cubesr.imaging.nodes import NodeGrid
from cubesr.imaging.tone import apply_tone_curves, fit_shading
from cubesr.inference.runner import Runner

# In coarse pixels: the context of the networks and of the mix, and the size beyond which an observed image takes the
# coarse one's brightness.
_HALO_PX, _SHADING_PX = 16, 4.0
_MAX_REFERENCES = 3


def compose_year(
    coarse: Image,
    year: YearPlan,
    upscale: Callable[[Window], BaseOutput] | None,
    *,
    read: Callable[[int], Image],
    bands: Sequence[str],
    region: Window,
    core: Window,
    scale: int,
    runner: Runner,
    on_archive: bool,
    offset_px: tuple[float, float],
) -> tuple[NDArray[np.float32], NDArray[np.uint16]]:
    """The bands and the source of ``core``.

    ``coarse`` covers ``region``, as does each date of the archive that ``read`` gives. ``upscale`` runs the base model
    on a window of it. With ``on_archive``, inferred pixels take the archive's geometry. ``offset_px`` is the flow
    that comes only from the two grids' corners.
    """
    (target, clear), inner = inpaint_to_tensor(coarse), relative_window(core, region)
    work = pad_window(inner, _HALO_PX, shape_of(region))
    wanted = torch.zeros_like(clear)
    wanted[work] = 1
    own = [found for found, _, _ in _read_nearest(read, year.own_dates, scale, wanted, 1)]
    for found in own:
        wanted = wanted * (1 - found.known)
    infers = year.has_coarse and bool((wanted * clear)[inner].any())
    # References reach under the observed pixels, where the two are compared.
    wanted = (smooth(wanted * clear, 2.0) > 0).float()
    others = list(_read_nearest(read, year.other_dates, scale, wanted, _MAX_REFERENCES)) if infers else []
    matches, blur = match_images(coarse, [*own, *(found for found, _, _ in others)], bands, NodeGrid(region, core))

    fine = scale_window(work, scale)
    image = torch.full((len(coarse), *shape_of(fine)), torch.nan)
    source = torch.full(shape_of(fine), MISSING, dtype=torch.int16)
    for found, matched in zip(own, matches, strict=False):
        values = apply_tone_curves(found.image[:, *fine], matched.curves[..., *work])
        if year.has_coarse:
            shading = fit_shading(target - matched.degraded, matched.known * clear, _SHADING_PX)
            values += resize(shading[:, *work], shape_of(fine))
        new = found.has_data[fine] & values[0].isfinite() & (source == MISSING)
        image, source = values.where(new, image), source.masked_fill_(new, OBSERVED)

    if infers:
        matches = [matched.crop(work) for matched in matches]
        references = [
            ReferenceImage(found.image[:, *fine], matched, usable[work] * matched.known)
            for (found, usable, _), matched in zip(others, matches[len(own) :], strict=True)
        ]
        base = None if upscale is None else upscale(work)
        inferred, main = borrow_detail(runner, target[:, *work], blur[work], references, base, scale)
        if (anchors := matches if on_archive else matches[: len(own)]) or any(offset_px):
            inferred = _warp_onto(inferred, anchors, torch.tensor(offset_px)[:, None, None].expand(2, *shape_of(work)))
        if own:
            step = resize((image - inferred).nan_to_num_(), shape_of(work))
            observed = torch.stack([found.known[work] for found in own]).amax(0)
            inferred += resize(_feather(step, observed, 0.8), shape_of(fine), "bilinear")
        codes = torch.tensor([*(taken for _, _, taken in others), INFERRED], dtype=torch.int16)
        new = (source == MISSING) & repeat_pixels(clear[work] > 0, scale)
        image, source = inferred.where(new, image), repeat_pixels(codes[main], scale).where(new, source)
    kept = scale_window(relative_window(inner, work), scale)
    return image[:, *kept].contiguous().numpy(), source[kept].numpy().astype(np.uint16)


def _read_nearest(
    read: Callable[[int], Image], dates: Sequence[tuple[int, int]], scale: int, wanted: Tensor, most: int
) -> Iterator[tuple[FineImage, Tensor, int]]:
    """The first ``most`` images with data at each wanted pixel, each with where it is among them, and its year."""
    count = torch.zeros_like(wanted)
    for step, year in dates:
        usable = (count < most).float()
        if not (wanted * usable).any():
            return
        if np.isnan((image := read(step))[0]).all():
            continue
        found = FineImage.of(image, scale)
        if (found.has_data & repeat_pixels(wanted * usable > 0, scale)).any():
            yield found, usable, year
            count = count + found.known


def _warp_onto(image: Tensor, anchors: Sequence[MatchedImage], default: Tensor) -> Tensor:
    """Move ``image`` to where the first of ``anchors`` with data shows the ground, and elsewhere by ``default``."""
    offset, weight = torch.zeros_like(default), torch.zeros_like(default[0])
    for anchor in anchors:
        share = anchor.known * (1 - weight)
        offset, weight = offset + (anchor.flow - default) * share, weight + share
    return warp(image, -default - _feather(offset, weight, 3.0))


def _feather(values: Tensor, weight: Tensor, sigma: float) -> Tensor:
    """The local mean of the values that have ``weight``, which fades to zero beyond them."""
    return smooth(values * weight, sigma) / smooth(weight, sigma).clamp(min=0.25)
