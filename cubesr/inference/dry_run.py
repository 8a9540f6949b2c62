"""``dry_run``: what a job would take, before it is started."""

from __future__ import annotations

import json
import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from dask.utils import format_bytes
from numpy.typing import NDArray

from cubesr.blocks.scheduler import count_cores
from cubesr.blocks.windows import plan_reads
from cubesr.core.area import clip_to_window, project_to_pixels
from cubesr.core.bands import SCL
from cubesr.core.cube import Cube, normalise_cube
from cubesr.core.grid import Grid, Window, full_window, iter_blocks, pad_window, shape_of
from cubesr.inference.tiling import TILE_PX, run_tiled
from cubesr.inference.upscale import upscale
from cubesr.models.registry import Model, resolve_upscaler
from cubesr.revisits.frames import Layers
from cubesr.revisits.mosaic import MARGIN_PX
from cubesr.revisits.plan import prepare_cube
from cubesr.revisits.targets import Target, days_from, parse_target

if TYPE_CHECKING:
    from cubesr.models.registry import ModelLike

# Core-seconds for a million input pixels, on the machine of docs/benchmarks.md: reading local COGs and
# registering, for each revisit; and compressing the output.
_SECONDS_PER_REVISIT, _SECONDS_TO_WRITE = 0.25, 0.8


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
        duration = f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.1f} h"
        if minutes < 2:
            duration = f"{max(self.seconds, 1):.0f} s"
        return (
            f"Area:   {self.area_km2:,.1f} km2, {self.targets} target(s) from {self.dates} dates\n"
            f"Reads:  {self.least_reads:,} windows ({format_bytes(self.least_read_bytes)}) under a clear sky, "
            f"at most {self.most_reads:,}\n"
            f"Output: {self.shape[1]:,} x {self.shape[0]:,} px, {format_bytes(self.output_bytes)} before compression\n"
            f"Time:   roughly {duration} on {self.cores} core(s) like this machine's, and the downloads"
        )


def dry_run(cube: Cube, model: ModelLike = "sen4x", **options: Any) -> Estimate:
    """Estimate the area, reads, output size and time of ``upscale`` and its write.

    No pixel of the cube is read. The network is timed here, on one small tile of noise.

    Parameters
    ----------
    cube : xarray.Dataset or xarray.DataArray
        As for :func:`upscale`.
    model : str, path or torch.nn.Module, default "sen4x"
        As for :func:`upscale`.
    **options
        Any options of :func:`upscale`.

    Returns
    -------
    Estimate
        Print it for a summary.

    Raises
    ------
    InputError, ModelError
        If :func:`upscale` would refuse the cube, the model or an option.

    Examples
    --------
    >>> from cubesr import demo
    >>> estimate = demo.make_cube().sr.dry_run("bicubic", target=["2023-06-15", "2023-06-20"])
    >>> estimate.targets
    2
    """
    dataset, found = normalise_cube(cube), resolve_upscaler(model, options.get("scale"), options.get("revisits"))
    fine, grid, spec = normalise_cube(upscale(cube, found, **options)), Grid.of(dataset), found.spec
    area = None if options.get("area") is None else project_to_pixels(options["area"], grid)
    targets = fine.sizes.get("time", 1)
    if "revisit" in dataset.dims:
        bands = names = list(spec.bands)
        dates = revisits = dates_read = dataset.sizes["revisit"]
        margin, block_px = spec.halo, plan_reads(dataset, names, "revisit", spec.halo).block_px
    else:
        dataset, _ = prepare_cube(dataset, spec.bands)
        layers: Layers = Layers.of(dataset, spec.bands, detect_clouds=True)
        times = dataset["time"].values
        bands, names = list(layers.image_bands), [*layers.image_bands, *[SCL] * layers.has_scl]
        dates, pixels = len(times), plan_reads(dataset, layers.names, "time", MARGIN_PX)
        revisits, margin, block_px = min(options.get("revisits") or spec.revisits, dates), MARGIN_PX, pixels.block_px
        dates_read = dates if pixels.reads_all_steps else _count_clear_sky_dates(times, fine, revisits, layers)

    def blocks_in_area(side: int) -> list[Window]:
        return [
            window for _, window in iter_blocks(grid.shape, side) if area is None or clip_to_window(area, window).area
        ]

    windows = [math.prod(shape_of(pad_window(block, margin, grid.shape))) for block in blocks_in_area(block_px)]
    area_px = math.prod(grid.shape) if area is None else area.area
    megapixels = targets * sum(math.prod(shape_of(tile)) for tile in blocks_in_area(TILE_PX)) / 1e6
    rate = _time_network(found, revisits, options) + revisits * _SECONDS_PER_REVISIT + _SECONDS_TO_WRITE
    busy_cores = max(min(count_cores(), targets * len(blocks_in_area(2 * TILE_PX))), 1)
    return Estimate(
        area_km2=float(area_px * math.prod(grid.ground_m) / 1e6),
        targets=targets,
        dates=dates,
        least_reads=len(windows) * dates_read * len(names),
        most_reads=len(windows) * dates * len(names),
        least_read_bytes=2 * sum(windows) * dates_read * len(bands),
        shape=(fine.sizes["y"], fine.sizes["x"]),
        output_bytes=int(sum(layer.nbytes for layer in fine.data_vars.values()) * area_px / math.prod(grid.shape)),
        seconds=float(megapixels * rate / busy_cores),
        cores=busy_cores,
    )


def _count_clear_sky_dates(times: NDArray[np.datetime64], fine: xr.Dataset, revisits: int, layers: Layers) -> int:
    """The dates nearest to each target, and the neighbours with which cloud detection compares the nearest."""
    recorded = json.loads(fine.attrs["cubesr_options"])["target"]
    targets = [parse_target(text, times) for text in np.atleast_1d(recorded or []).tolist()]
    read = set()
    for target in targets or [Target(times[len(times) // 2])]:
        nearest = np.argsort(np.abs(days_from(times, target.middle)), kind="stable").tolist()
        read.update(nearest[:revisits])
        if layers.cloud_bands:  # the dates of a period are also ranked by haze, which looks both ways
            read.update(range(nearest[0] - 2 * bool(target.period), nearest[0] + 3))
    return len(read & set(range(len(times))))


def _time_network(model: Model, revisits: int, options: dict[str, Any]) -> float:
    """Seconds for a million input pixels."""
    from cubesr.inference.runner import get_runner
    from cubesr.resources import limit_threads

    side, halo = 96, model.spec.halo
    noise = np.random.default_rng(0).uniform(0, 0.3, (revisits, len(model.spec.bands), side, side)).astype(np.float32)
    runner = get_runner(model, options.get("device"), options.get("precision", "auto"))
    with limit_threads(None):
        for _ in range(2):  # the first warms up
            start = time.perf_counter()
            run_tiled(runner, noise, full_window(noise.shape), np.ones((side, side), bool))
    return (time.perf_counter() - start) * 1e6 * ((1 + 2 * halo / TILE_PX) / (side + 2 * halo)) ** 2
