"""Cutting a chunk into the tiles that the network sees, and joining what it gives into physical values."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cubesr.core.grid import Window, iter_blocks, scale_window, shape_of, shift_window
from cubesr.imaging import Image

if TYPE_CHECKING:
    from torch import Tensor

    from cubesr.inference.runner import Runner
    from cubesr.inference.tile import Method
    from cubesr.models import ModelSpec

TILE_PX = 256
_WIDE_HALO_PX = 8
# One digital number of Level-2A, so that a positive value is still positive when it is packed.
_MIN_REFLECTANCE = np.float32(1e-4)


def widen_halo(spec: ModelSpec) -> int:
    """The halo for 20 m bands and shifts. Bicubic's own is too small, and its result does not depend on it."""
    return max(spec.halo, _WIDE_HALO_PX) if spec.architecture == "bicubic" else spec.halo


def run_tiled(
    runner: Runner,
    images: NDArray[np.float32] | Tensor,
    chunk: Window,
    wanted: NDArray[np.bool_],
    with_error: bool = False,
    tile_px: int = TILE_PX,
    *,
    coarse: Image | None = None,
    method: Method = "guided",
    shift: Image | None = None,
) -> list[NDArray[np.float32]]:
    """Map ``chunk`` of (revisit, band, y, x) to one (1, Y, X) array an output, NaN where it is not ``wanted``.

    ``images`` reaches a halo beyond the chunk, except at the edge of the cube. ``coarse`` and ``shift`` cover the same
    window, as in a ``Stack``. The outputs are the model's bands, the coarse bands, and the expected error.
    """
    from cubesr.inference.tile import add_coarse_bands, cut_tile, locate_tile, shift_planes  # only workers need torch

    spec, patch_px, (height, width) = runner.model.spec, runner.model.patch_px, shape_of(chunk)
    shape = images.shape[2], images.shape[3]
    coarse = np.empty((0, *shape), np.float32) if coarse is None else coarse
    scale, halo = spec.scale, widen_halo(spec) if len(coarse) or shift is not None else spec.halo
    tile_px = patch_px - 2 * halo if patch_px else tile_px
    count = 1 if spec.classes else images.shape[1] + len(coarse) + with_error
    output = [np.empty((height, scale, width, scale), np.float32) for _ in range(count)]
    measured = [] if spec.classes else _list_measured(images[0], coarse, shift, chunk)
    by_shape: dict[tuple[int, int], list[Window]] = defaultdict(list)
    for _, tile in iter_blocks((height, width), tile_px):
        if wanted[tile].any():
            by_shape[shape_of(tile)].append(tile)

    def locate(tile: Window) -> tuple[Window, list[tuple[int, int]]]:
        return locate_tile(shift_window(tile, chunk[0].start, chunk[1].start), shape, halo, spec.size_multiple)

    def finish(tiles: list[Window], number: int, layers: list[Tensor]) -> list[Tensor]:
        (window, padding), (rows, columns) = locate(tiles[number]), shape_of(tiles[number])
        core = slice(halo, halo + rows), slice(halo, halo + columns)
        planes = [cells.flatten(2).flatten(0, 1) for cells in layers]
        if len(coarse):
            padded = np.pad(coarse[:, *window], [(0, 0), *padding], mode="symmetric")
            planes = add_coarse_bands(planes, spec.bands, padded, method, with_error=with_error)
        if shift is not None and shift[:, *window].any():
            return shift_planes(planes, np.pad(shift[:, *window], [(0, 0), *padding], mode="edge"), core)
        return [plane[scale_window(core, scale)] for plane in planes]

    for tiles in by_shape.values():
        inputs = [partial(cut_tile, images, *locate(tile)) for tile in tiles]
        for (ys, xs), planes in zip(tiles, runner.map(inputs, with_error, finish=partial(finish, tiles)), strict=True):
            for number, (band, plane) in enumerate(zip(output, planes, strict=True)):
                cells = band[ys, :, xs]
                cells[...] = plane.reshape(cells.shape)
                if number < len(measured):  # now, while the tile is in the cache
                    _remove_undershoot(cells, measured[number][ys, xs])
    fine = [band.reshape(1, height * scale, -1) for band in output]
    masks = [~wanted] * count
    for number in range(len(measured) - len(coarse), len(measured)):
        masks[number] = ~wanted | np.isnan(measured[number])
    return [mask_fine_pixels(band, mask) for band, mask in zip(fine, masks, strict=True)]


def _list_measured(image: Image | Tensor, coarse: Image, shift: Image | None, chunk: Window) -> list[Image]:
    """For each band of the output, the (y, x) input pixels that lie under the chunk once it is shifted."""
    planes = [*(image if isinstance(image, np.ndarray) else image.numpy(force=True)), *coarse]
    if shift is None or not (whole := np.rint(shift[:, *chunk]).astype(np.intp)).any():
        return [plane[chunk] for plane in planes]
    rows, columns = (at.clip(0, size - 1) for at, size in zip(np.mgrid[chunk] + whole, planes[0].shape, strict=True))
    return [plane[rows, columns] for plane in planes]


def _remove_undershoot(cells: NDArray[np.float32], measured: NDArray[np.float32]) -> None:
    """Keep (y, sub-row, x, sub-column) from ringing below zero, in place, unless (y, x) was measured below it.

    The other sub-pixels of the same coarse pixel give up what is added, so its mean is kept if that is positive.
    """
    if not cells.min() < _MIN_REFLECTANCE:
        return
    low = np.zeros(measured.shape, bool)
    low.flat[np.flatnonzero(cells.min(1) < _MIN_REFLECTANCE) // cells.shape[1]] = True
    ys, xs = np.nonzero(low & ~(measured < 0))
    floor = np.fmin(measured[ys, xs], _MIN_REFLECTANCE)[:, None]
    values = cells[ys, :, xs].reshape(len(ys), cells.shape[1] ** 2) - floor
    kept = np.maximum(values, 0)
    share = np.maximum(values.sum(1), 0) / np.maximum(kept.sum(1), np.finfo(np.float32).tiny)
    cells[ys, :, xs] = (floor + kept * share[:, None]).reshape(len(ys), *cells.shape[1::2])


def mask_fine_pixels(fine: NDArray[np.float32], coarse: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Put NaN, in place, in the (1, Y, X) pixels under a coarser mask."""
    if coarse.any():
        scale = fine.shape[1] // len(coarse)
        np.copyto(fine.reshape(len(coarse), scale, -1), np.nan, where=coarse.repeat(scale, 1)[:, None])
    return fine
