"""Cutting a chunk into the tiles that the network sees, and joining what it gives into physical values."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cubesr.core.grid import Window, iter_blocks, pad_window, relative_window, shape_of, shift_window
from cubesr.core.nodata import valid_pixels
from cubesr.imaging.inpaint import inpaint

if TYPE_CHECKING:
    from cubesr.inference.runner import Runner

TILE_PX = 256
# One digital number of Level-2A, so that a positive value is still positive when it is packed.
_MIN_REFLECTANCE = np.float32(1e-4)


def run_tiled(
    runner: Runner,
    images: NDArray[np.float32],
    chunk: Window,
    wanted: NDArray[np.bool_],
    with_error: bool = False,
    tile_px: int = TILE_PX,
) -> list[NDArray[np.float32]]:
    """Map ``chunk`` of (revisit, band, y, x) to one (1, Y, X) array an output, NaN where it is not ``wanted``.

    ``images`` reaches a halo beyond the chunk, except at the edge of the cube.
    """
    spec, patch_px, (height, width) = runner.model.spec, runner.model.patch_px, shape_of(chunk)
    scale, halo = spec.scale, spec.halo
    tile_px = patch_px - 2 * halo if patch_px else tile_px
    count = 1 if spec.classes else len(spec.bands) + with_error
    output = [np.empty((height, scale, width, scale), np.float32) for _ in range(count)]
    by_shape: dict[tuple[int, int], list[Window]] = defaultdict(list)
    for _, tile in iter_blocks((height, width), tile_px):
        if wanted[tile].any():
            by_shape[shape_of(tile)].append(tile)

    row = f"V{4 * scale}"  # the sub-pixels of one row of a cell, copied as one value
    for (rows, columns), tiles in by_shape.items():
        inputs = [partial(_cut_tile, images, chunk, tile, halo, spec.size_multiple) for tile in tiles]
        for (ys, xs), layers in zip(tiles, runner.map(inputs, with_error), strict=True):
            for band, cells in zip(output, layers, strict=True):
                band.view(row)[ys, :, xs] = cells.view(row)[halo : halo + rows, :, halo : halo + columns]
    fine = [mask_fine_pixels(band.reshape(1, height * scale, -1), ~wanted) for band in output]
    if not spec.classes:
        for band, measured in zip(output, images[0, :, *chunk], strict=False):  # the expected error is no band
            _remove_undershoot(band, measured)
    return fine


def _remove_undershoot(cells: NDArray[np.float32], measured: NDArray[np.float32]) -> None:
    """Keep (y, sub-row, x, sub-column) from ringing below zero, in place, unless (y, x) was measured below it.

    The other sub-pixels of the same coarse pixel give up what is added, so its mean is kept if that is positive.
    """
    if not (low := cells < _MIN_REFLECTANCE).any():
        return
    ys, xs = np.nonzero(low.any(1).any(-1) & ~(measured < 0))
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


def _cut_tile(
    images: NDArray[np.float32], chunk: Window, tile: Window, halo: int, multiple: int
) -> NDArray[np.float32]:
    """A tile with its halo: no NaN, mirrored beyond the cube, and of a size that the network takes."""
    core = shift_window(tile, chunk[0].start, chunk[1].start)
    window = pad_window(core, halo, (images.shape[2], images.shape[3]))
    pixels = images[..., *window]
    if not np.isfinite(pixels).all():
        pixels = np.stack([inpaint(revisit, valid_pixels(revisit)) for revisit in pixels])
    padding = [
        (halo - span.start, halo - (size - span.stop) + -(span.stop - span.start) % multiple)
        for span, size in zip(relative_window(core, window), shape_of(window), strict=True)
    ]
    return np.pad(pixels, [(0, 0), (0, 0), *padding], mode="symmetric")
