"""``dry_run``: what a job would take, before it is started."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from dask.utils import format_bytes

from cubesr.blocks.scheduler import cores
from cubesr.blocks.windows import pixels_of
from cubesr.core.area import in_pixels, part_in
from cubesr.core.bands import with_scl
from cubesr.core.cube import as_dataset
from cubesr.core.grid import Grid, blocks, full_window, pad_window, shape_of
from cubesr.core.times import merge_same_day
from cubesr.inference.tiling import TILE_PX, run_tiled
from cubesr.inference.upscale import upscale
from cubesr.models.registry import Model, resolve
from cubesr.revisits.mosaic import MARGIN_PX

if TYPE_CHECKING:
    from cubesr.models.registry import ModelLike

# Core-seconds for a million input pixels, on the machine of docs/benchmarks.md: reading local COGs and
# registering, for each revisit; and compressing the output.
_SECONDS_A_REVISIT, _SECONDS_TO_WRITE = 0.25, 0.8


@dataclass(frozen=True)
class Estimate:
    """What a job would read, write and take. Print it for a summary."""

    area_km2: float
    targets: int
    dates: int  # in the cube
    least_reads: int  # windows of one band on one date, under a clear sky
    most_reads: int  # if clouds make selection look at every date
    least_read_bytes: int  # at 16 bits, before compression
    shape: tuple[int, int]
    output_bytes: int  # of the area, before compression
    seconds: float
    cores: int

    def __repr__(self) -> str:
        minutes = self.seconds / 60
        duration = (
            f"{max(self.seconds, 1):.0f} s"
            if minutes < 2
            else f"{minutes:.0f} min"
            if minutes < 120
            else f"{minutes / 60:.1f} h"
        )
        return (
            f"Area:   {self.area_km2:,.1f} km2, {self.targets} target(s) from {self.dates} dates\n"
            f"Reads:  {self.least_reads:,} windows ({format_bytes(self.least_read_bytes)}) under a clear sky, "
            f"at most {self.most_reads:,}\n"
            f"Output: {self.shape[1]:,} x {self.shape[0]:,} px, {format_bytes(self.output_bytes)} before compression\n"
            f"Time:   roughly {duration} on {self.cores} core(s) like this machine's, and the downloads"
        )


def dry_run(cube: xr.Dataset | xr.DataArray, model: ModelLike = "sen4x", **options: Any) -> Estimate:
    """The area, reads, output size and rough time of ``upscale(cube, model, **options)`` and its write.

    No pixel of the cube is read. The network is timed here, on one small tile of noise.
    """
    dataset, found = as_dataset(cube), resolve(model, options.get("scale"), options.get("revisits"))
    fine, grid, spec = upscale(dataset, found, **options), Grid.of(dataset), found.spec
    area = None if options.get("area") is None else in_pixels(options["area"], grid)
    dim = "revisit" if "revisit" in dataset.dims else "time"
    dataset = merge_same_day(dataset)
    dates, targets = dataset.sizes.get(dim, 1), fine.sizes.get("time", 1)
    revisits = dates if dim == "revisit" else min(options.get("revisits") or spec.revisits, dates)
    names = with_scl(spec.bands, dataset)
    source = pixels_of(dataset, names, dim, MARGIN_PX)

    def wanted(side: int) -> list[Any]:
        return [window for _, window in blocks(grid.shape, side) if area is None or part_in(area, window).area]

    windows = [np.prod(shape_of(pad_window(block, MARGIN_PX, grid.shape))) for block in wanted(source.block_px)]
    dates_read = dates if source.reads_all_steps else min(revisits * targets, dates)
    pixels = np.prod(grid.shape) if area is None else area.area
    computed = targets * sum(np.prod(shape_of(tile)) for tile in wanted(TILE_PX)) / 1e6
    rate = _seconds_a_megapixel(found, revisits, options) + revisits * _SECONDS_A_REVISIT + _SECONDS_TO_WRITE
    working = max(min(cores(), targets * len(wanted(2 * TILE_PX))), 1)
    return Estimate(
        area_km2=float(pixels * np.prod(grid.ground_m) / 1e6),
        targets=targets,
        dates=dates,
        least_reads=len(windows) * dates_read * len(names),
        most_reads=len(windows) * dates * len(names),
        least_read_bytes=int(2 * sum(windows) * dates_read * len(spec.bands)),
        shape=(fine.sizes["y"], fine.sizes["x"]),
        output_bytes=int(sum(layer.nbytes for layer in fine.data_vars.values()) * pixels / np.prod(grid.shape)),
        seconds=float(computed * rate / working),
        cores=working,
    )


def _seconds_a_megapixel(model: Model, revisits: int, options: dict[str, Any]) -> float:
    from cubesr.inference.resources import share_of_cores
    from cubesr.inference.runner import runner_for

    side, halo = 96, model.spec.halo
    noise = np.random.default_rng(0).uniform(0, 0.3, (revisits, len(model.spec.bands), side, side)).astype(np.float32)
    runner = runner_for(model, options.get("device"), options.get("precision", "auto"))
    with share_of_cores(None):
        for _ in range(2):  # the first warms up
            start = time.perf_counter()
            run_tiled(runner, noise, full_window(noise.shape), np.ones((side, side), bool))
    return (time.perf_counter() - start) * 1e6 * ((1 + 2 * halo / TILE_PX) / (side + 2 * halo)) ** 2
