"""One year of one block: a composite of its observed fine pixels and of inferred ones."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.core.cube import INFERRED, MISSING, OBSERVED
from cubesr.core.grid import Window, pad_window, relative_window, scale_window, shape_of
from cubesr.gapfill.borrow import BaseOutput, borrow_detail
from cubesr.gapfill.calendar import YearPlan
from cubesr.gapfill.fusion import ReferenceImage, fuse_references
from cubesr.gapfill.match import FineImage, MatchedImage, match_images, warp
from cubesr.imaging import Image
from cubesr.imaging.filters import inpaint_to_tensor, repeat_pixels, resize, smooth, upsample
from cubesr.imaging.nodes import NodeGrid
from cubesr.imaging.tone import apply_tone_curves, fit_shading
from cubesr.inference.runner import Runner

# In coarse pixels: the context of the networks and of the mix, and the size beyond which an observed image takes the
# coarse one's brightness.
_HALO_PX, _SHADING_PX = 10, 4.0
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
    is_satellite: bool,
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
    images = [*own, *(found for found, _, _ in others)]
    matches, blur = match_images(coarse, images, bands, NodeGrid(region, core), is_satellite=is_satellite)

    fine, kept = scale_window(work, scale), scale_window(relative_window(inner, work), scale)
    observed = None
    for found, matched in zip(own, matches, strict=False):
        values = apply_tone_curves(found.image[:, *fine], matched.curves[..., *work])
        if year.has_coarse:
            shading = fit_shading(target - matched.degraded, matched.known * clear, _SHADING_PX)
            upsample(shading[:, *work], scale, "bicubic", onto=values)
        values = _keep(values, found.has_data[fine])
        observed = values if observed is None else observed.where(observed[0].isfinite(), values)

    if infers:
        matches = [matched.crop(work) for matched in matches]
        references = [
            ReferenceImage(found.image[:, *fine], matched, usable[work] * matched.known)
            for (found, usable, _), matched in zip(others, matches[len(own) :], strict=True)
        ]
        fused = fuse_references(target[:, *work], references) if references else None
        codes = torch.tensor([*(taken for _, _, taken in others), INFERRED], dtype=torch.int16)
        del others, images, references  # the networks take over their memory
        base = None if upscale is None else upscale(work)
        image, main = borrow_detail(runner, target[:, *work], blur[work], fused, base, scale)
        if (anchors := matches if on_archive else matches[: len(own)]) or any(offset_px):
            image = _warp_onto(image, anchors, torch.tensor(offset_px)[:, None, None].expand(2, *shape_of(work)))
        if observed is not None:
            step = resize((observed - image).nan_to_num_(), shape_of(work))
            known = torch.stack([found.known[work] for found in own]).amax(0)
            upsample(_feather(step, known, 0.8), scale, "bilinear", onto=image)
        source = repeat_pixels(codes[main].masked_fill_(clear[work] == 0, MISSING), scale)
        image = image if clear[work].all() else _keep(image, source != MISSING)
    else:
        source = torch.full(shape_of(fine), MISSING, dtype=torch.int16)
        image = torch.full((len(coarse), *source.shape), torch.nan) if observed is None else observed
    if observed is not None:
        is_observed = torch.from_numpy(np.isfinite(observed[0].numpy()))
        image = observed.where(is_observed, image) if infers else image
        source.masked_fill_(is_observed, OBSERVED)
    return image[:, *kept].numpy(), source[kept].numpy().view(np.uint16)


def _keep(image: Tensor, mask: Tensor) -> Tensor:
    """With NaN, in place, outside a (y, x) mask."""
    return image if mask.numpy().all() else image.masked_fill_(~mask, torch.nan)


def _read_nearest(
    read: Callable[[int], Image], dates: Sequence[tuple[int, int]], scale: int, wanted: Tensor, most: int
) -> Iterator[tuple[FineImage, Tensor, int]]:
    """The first ``most`` images with data at each wanted pixel, each with where it is among them, and its year."""
    count = torch.zeros_like(wanted)
    for step, year in dates:
        usable = (count < most).float()
        if not (wanted * usable).any():
            return
        if np.isnan((image := read(step))[0, 0, 0]) and np.isnan(image[0]).all():
            continue
        found, needed = FineImage.of(image, scale), wanted * usable > 0
        if found.known[needed].any() or (found.has_data & repeat_pixels(needed, scale)).any():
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
