"""One year of one block: a composite of its observed fine pixels and of inferred ones."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cubesr.core.cube import INFERRED, MISSING, OBSERVED
from cubesr.core.grid import Window, pad_window, relative_window, scale_window, shape_of, shift_window
from cubesr.gapfill.borrow import BaseOutput, borrow_detail
from cubesr.gapfill.calendar import YearPlan
from cubesr.gapfill.fusion import FusedImage, ReferenceImage, fuse_references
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
_BOX_COST_PX = 1500  # a run of the networks costs as much as this many coarse pixels, however small it is
Layers = tuple[Image, NDArray[np.uint16]]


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
) -> Layers:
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
    parts = _cover((wanted * clear).numpy() > 0, inner) if year.has_coarse else []
    # References reach under the observed pixels, where the two are compared.
    wanted = (smooth(wanted * clear, 2.0) > 0).float()
    others = list(_read_nearest(read, year.other_dates, scale, wanted, _MAX_REFERENCES)) if parts else []
    images = [*own, *(found for found, _, _ in others)]
    matches, blur = match_images(coarse, images, bands, NodeGrid(region, core), is_satellite=is_satellite)

    def to_fine(window: Window, outer: Window = work) -> Window:
        return scale_window(relative_window(window, outer), scale)

    def fuse(window: Window) -> FusedImage:
        references = [
            ReferenceImage(found.image[:, *scale_window(window, scale)], cropped, usable[window] * cropped.known)
            for (found, usable, _), matched in zip(others, matches[len(own) :], strict=True)
            for cropped in [matched.crop(window)]
        ]
        return fuse_references(target[:, *window], references)

    observed = None
    for found, matched in zip(own, matches, strict=False):
        values = apply_tone_curves(found.image[:, *scale_window(work, scale)], matched.curves[..., *work])
        if year.has_coarse:
            shading = fit_shading(target - matched.degraded, matched.known * clear, _SHADING_PX)
            upsample(shading[:, *work], scale, "bicubic", onto=values)
        values = _keep(values, found.has_data[scale_window(work, scale)])
        observed = values if observed is None else observed.where(observed[0].isfinite(), values)

    windows = [pad_window(part, _HALO_PX, shape_of(region)) for part in parts]
    fusions = [fuse(window) if others else None for window in windows]
    codes = torch.tensor([*(taken for _, _, taken in others), INFERRED], dtype=torch.int16)
    others.clear()  # the networks take over their memory
    images.clear()

    def infer(part: Window, window: Window, fused: FusedImage | None) -> Layers:
        base = None if upscale is None else upscale(window)
        image, main = borrow_detail(runner, target[:, *window], blur[window], fused, base, scale)
        anchors = [matched.crop(window) for matched in (matches if on_archive else matches[: len(own)])]
        if anchors or any(offset_px):
            image = _warp_onto(image, anchors, torch.tensor(offset_px)[:, None, None].expand(2, *shape_of(window)))
        if observed is not None:
            step = resize((observed[:, *to_fine(window)] - image).nan_to_num_(), shape_of(window))
            known = torch.stack([found.known[window] for found in own]).amax(0)
            upsample(_feather(step, known, 0.8), scale, "bilinear", onto=image)
        source = repeat_pixels(codes[main].masked_fill_(clear[window] == 0, MISSING), scale)
        image = image if clear[window].all() else _keep(image, source != MISSING)
        return image[:, *to_fine(part, window)].numpy(), source[to_fine(part, window)].numpy().view(np.uint16)

    inferred = list(map(infer, parts, windows, fusions))
    if observed is None and parts == [inner]:
        return inferred[0]
    shape = len(coarse), *shape_of(to_fine(inner))
    image = np.full(shape, np.nan, np.float32) if observed is None else observed[:, *to_fine(inner)].numpy()
    source = np.where(np.isfinite(image[0]), np.uint16(OBSERVED), np.uint16(MISSING))
    for place, (bands_there, source_there) in zip((to_fine(part, inner) for part in parts), inferred, strict=True):
        unobserved = source[place] == MISSING
        np.copyto(image[:, *place], bands_there, where=unobserved)
        np.copyto(source[place], source_there, where=unobserved)
    return image, source


def _cover(needed: NDArray[np.bool_], window: Window) -> list[Window]:
    """Boxes around the needed pixels of ``window``. A box is halved as long as that saves the networks work."""
    rows, columns = (np.flatnonzero(needed[window].any(axis)).tolist() for axis in (1, 0))
    if not rows:
        return []
    ys, xs = box = shift_window(np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], *(s.start for s in window))
    height, width = shape_of(box)
    if height * width < _BOX_COST_PX or needed[box].all():
        return [box]
    if height > width:
        halves = np.s_[ys.start : (y := ys.start + height // 2), xs], np.s_[y : ys.stop, xs]
    else:
        halves = np.s_[ys, xs.start : (x := xs.start + width // 2)], np.s_[ys, x : xs.stop]
    return min([box], [part for half in halves for part in _cover(needed, half)], key=_measure_cost)


def _measure_cost(boxes: Sequence[Window]) -> int:
    return sum(_BOX_COST_PX + math.prod(side + 2 * _HALO_PX for side in shape_of(box)) for box in boxes)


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
