"""The task that fills one block of one year."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from cubesr.blocks.images import Image, Markers, read_image
from cubesr.blocks.windows import Read
from cubesr.core.cube import MISSING
from cubesr.core.grid import (
    Window,
    full_window,
    intersect_windows,
    pad_window,
    relative_window,
    scale_window,
    shape_of,
    shift_window,
)
from cubesr.gapfill.calendar import Year
from cubesr.inference.tiling import run_tiled
from cubesr.models.checkpoint import Checkpoint
from cubesr.models.registry import Model
from cubesr.revisits.mosaic import Stack

# Coarse pixels around a block: half a node's square, and the reach of the filters.
MARGIN_PX = 40
# No image holds such a value: it is an undeclared marker of no data, as all bands at zero are.
_HIGHEST_MARKER = -999


@dataclass(frozen=True)
class Job:
    """All that the tasks share but the pixels."""

    bands: list[str]
    read_bands: list[str]  # of the cube, in the order of its stacks
    markers: Markers
    shape: tuple[int, int]  # of the cube
    scale: int
    corner: tuple[int, int]  # the archive's pixel at the cube's corner
    archive_shape: tuple[int, int]
    white: float
    on_archive: bool
    device: str | None
    borrower: Checkpoint
    model: Model | None

    def __dask_tokenize__(self) -> object:
        return list(vars(self).values())

    @property
    def block_px(self) -> int:
        return 256 if self.scale <= 3 else 128 if self.scale <= 10 else 64

    def in_archive(self, window: Window) -> Window:
        """The archive's pixels under coarse ones. They may lie beyond its edges."""
        return shift_window(scale_window(window, self.scale), *self.corner)

    def inside(self, window: Window) -> Window:
        return intersect_windows(self.in_archive(window), full_window(self.archive_shape))


def fill_block(stacks: list[Stack], read: Read, core: Window, year: Year, tasks: int, job: Job) -> list[np.ndarray]:
    from cubesr.gapfill.borrow import Base  # only workers need torch
    from cubesr.gapfill.complete import complete
    from cubesr.gapfill.match import filled
    from cubesr.inference.resources import share_of_cores
    from cubesr.inference.runner import runner_for

    region, order = pad_window(core, MARGIN_PX, job.shape), [job.read_bands.index(band) for band in job.bands]
    images, *spare = (stack.images[..., *relative_window(region, stack.window)] for stack in stacks)
    under = job.in_archive(region)

    def sharp(step: int) -> Image:
        image = read_image(read, job.markers, step)
        np.copyto(image, np.nan, where=~image.any(0) | (image.min(0) <= _HIGHEST_MARKER))
        spans = zip(relative_window(job.inside(region), under), shape_of(under), strict=True)
        padding = [(0, 0), *((span.start, size - span.stop) for span, size in spans)]
        return np.pad(image, padding, constant_values=np.nan) if np.any(padding) else image

    def upscaled(model: Model, window: Window) -> Base:
        runner, seen = runner_for(model, job.device, "auto"), np.isfinite(images[0, 0][window])
        output = run_tiled(runner, images, window, seen, tile_px=max(shape_of(window)))
        return Base(filled(np.concatenate([output[number] for number in order]))[0], len(images))

    with share_of_cores(tasks):
        runner = runner_for(job.borrower, job.device, "auto")
        base = None if job.model is None else partial(upscaled, job.model)
        image, source = complete(images[0, order], sharp, year, region, core, job.scale, runner, base, job.on_archive)
        if spare and not np.isfinite(images[0, 0]).all() and (lost := source == MISSING).any():
            only_observed = year._replace(has_coarse=False)
            more = complete(spare[0][0, order], sharp, only_observed, region, core, job.scale, runner, None, False)
            image, source = np.where(lost, more[0], image), np.where(lost, more[1], source)
    ys, xs = relative_window(job.inside(core), job.in_archive(core))
    return [layer[None, ys, xs] for layer in (*(image if job.white == 1 else image * np.float32(job.white)), source)]
