"""Cutting a chunk into the tiles that the network sees, and joining what it gives."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cubesr.cube.grid import Window, blocks, grow, moved, scaled, shape_of, within
from cubesr.models.foreign import Wrapped
from cubesr.models.registry import Model
from cubesr.revisits.impute import inpaint

TILE_PX = 256
Network = Callable[[NDArray[np.float32]], NDArray[np.float32]]


def run_tiled(
    network: Network, model: Model, images: NDArray[np.float32], chunk: Window, batch: int, layers: int
) -> list[NDArray[np.float32]]:
    """Upscale ``chunk`` of (revisit, band, y, x), and give ``layers`` arrays of (1, Y, X).

    ``images`` reaches a halo beyond the chunk, except at the edge of the cube.
    """
    spec, (height, width) = model.spec, shape_of(chunk)
    tile_px, multiple = (
        (model.patch_px - 2 * spec.halo,) * 2 if isinstance(model, Wrapped) else (TILE_PX, spec.size_multiple)
    )
    output = [np.full((1, spec.scale * height, spec.scale * width), np.nan, np.float32) for _ in range(layers)]
    valid = np.isfinite(images[0]).all(0)
    by_shape: dict[tuple[int, int], list[Window]] = defaultdict(list)
    for _, tile in blocks((height, width), tile_px):
        if valid[chunk][tile].any():
            by_shape[shape_of(tile)].append(tile)

    for (rows, columns), tiles in by_shape.items():
        core = scaled(np.s_[spec.halo : spec.halo + rows, spec.halo : spec.halo + columns], spec.scale)
        for first in range(0, len(tiles), batch):
            group = tiles[first : first + batch]
            results = network(np.stack([_with_halo(images, chunk, tile, spec.halo, multiple) for tile in group]))
            for tile, result in zip(group, results, strict=True):
                for band, values in zip(output, result, strict=True):
                    band[0, *scaled(tile, spec.scale)] = values[core]

    if not valid[chunk].all():
        unseen = ~valid[None, *chunk].repeat(spec.scale, 2).repeat(spec.scale, 1)
        for band in output:
            band[unseen] = np.nan
    return output


def _with_halo(
    images: NDArray[np.float32], chunk: Window, tile: Window, halo: int, multiple: int
) -> NDArray[np.float32]:
    """A tile with its halo: no NaN, mirrored beyond the cube, and of a size that the network takes."""
    core = moved(tile, chunk[0].start, chunk[1].start)
    window = grow(core, halo, (images.shape[2], images.shape[3]))
    pixels = images[..., *window]
    if not np.isfinite(pixels).all():
        pixels = np.stack([inpaint(revisit, np.isfinite(revisit).all(0)) for revisit in pixels])
    padding = [
        (halo - span.start, halo - (size - span.stop) + -(span.stop - span.start) % multiple)
        for span, size in zip(within(core, window), shape_of(window), strict=True)
    ]
    return np.pad(pixels, [(0, 0), (0, 0), *padding], mode="symmetric")
