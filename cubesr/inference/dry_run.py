"""``dry_run``: what a job would take, before it is started."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import xarray as xr
from dask.utils import format_bytes

from cubesr.blocks.scheduler import count_cores, count_worker_threads
from cubesr.core.area import clip_to_window, project_to_pixels
from cubesr.core.cube import Cube, normalise_cube
from cubesr.core.grid import Grid, Window, iter_blocks, shape_of
from cubesr.inference.forecast import Reads, forecast_gathering, forecast_selection
from cubesr.inference.tiling import TILE_PX, widen_halo
from cubesr.inference.upscale import CHUNK_PX, upscale
from cubesr.models.registry import Model, resolve_upscaler
from cubesr.sensors import BANDS_20M

if TYPE_CHECKING:
    from cubesr.models.registry import ModelLike

# Core-seconds on the machine of docs/benchmarks.md, for a million values.
_SECONDS_TO_READ, _SECONDS_TO_WRITE = 0.02, 0.0125
# What a task holds at once besides its dates and its stack: bytes for each pixel of the block; copies of a chunk of
# the result, which is also packed and compressed; and copies of the network's largest layer.
_WORKING_BYTES, _CHUNK_COPIES, _LAYER_COPIES = 40, 2, 4
_DOWNLOAD_BYTES = 200 * 2**20  # of a process whose downloading threads are all busy


@dataclass(frozen=True)
class Estimate:
    """What a job would read, write and take. Print it for a summary."""

    area_km2: float
    targets: int
    dates: int  # in the cube
    least_reads: int  # windows of one band on one date, if no cloud is found beyond what was foreseen
    most_reads: int  # if clouds make selection look at every date
    download_bytes: int  # of the least reads, by cubesr's own reader
    most_download_bytes: int
    shape: tuple[int, int]
    output_bytes: int  # of the area, before compression
    memory_bytes: int  # the peak of this process, or of a worker of its cluster
    seconds: float
    cores: int

    def __repr__(self) -> str:
        minutes = self.seconds / 60
        duration = f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.1f} h"
        if minutes < 2:
            duration = f"{max(self.seconds, 1):.0f} s"
        least, most = map(format_bytes, (self.download_bytes, self.most_download_bytes))
        download = f"; {least} to download, and about {most} if clouds call for all dates" * bool(self.download_bytes)
        return (
            f"Area:   {self.area_km2:,.1f} km2, {self.targets} target(s) from {self.dates} dates\n"
            f"Reads:  {self.least_reads:,} windows, at most {self.most_reads:,}{download}\n"
            f"Output: {self.shape[1]:,} x {self.shape[0]:,} px, {format_bytes(self.output_bytes)} before compression\n"
            f"Memory: {format_bytes(self.memory_bytes)} at the peak of a process\n"
            f"Time:   roughly {duration} on {self.cores} core(s) like this machine's, and the downloads"
        )


def dry_run(cube: Cube, model: ModelLike = "sen4x", **options: Any) -> Estimate:
    """Estimate the area, downloads, output size, memory and time of ``upscale`` and its write.

    Of files on a server, it reads the headers and a sample of the SCL, which tell the dates and bytes that selection
    will take at least. Finding the clouds that the SCL misses adds dates, so for nine blocks of 1,024 px or more it
    also downloads one block and selects for it. Of any other cube it reads no band, and assumes a clear sky. The
    model is timed here, on one tile of noise.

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
    ReadError
        If a server cannot be reached.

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
    coarse: list[str] = [role for role in BANDS_20M if role in fine and role not in spec.bands]
    bands: list[str] = [band for band in spec.bands if band in fine] or coarse
    if "revisit" in dataset.dims:
        reads = forecast_gathering(dataset, [*bands, *coarse], widen_halo(spec), area)
    else:
        reads = forecast_selection(cube, bands, coarse, spec, area, options)
    rate, layer_bytes = _time_tile(found, grid, [*bands, *coarse], reads.revisits, options)

    def list_in_area(side: int) -> list[Window]:
        return [part for _, part in iter_blocks(grid.shape, side) if area is None or clip_to_window(area, part).area]

    area_px = math.prod(grid.shape) if area is None else area.area
    pixel_bytes = sum(layer.nbytes for layer in fine.data_vars.values()) / targets / math.prod(grid.shape)
    megapixels = targets * sum(math.prod(shape_of(tile)) for tile in list_in_area(TILE_PX)) / 1e6
    rate += _SECONDS_TO_WRITE * len({*bands, *coarse}) * spec.scale**2
    busy_cores = max(min(count_cores(), targets * len(list_in_area(CHUNK_PX))), 1)
    chunk_bytes = pixel_bytes * math.prod(min(size, CHUNK_PX) for size in grid.shape)
    return Estimate(
        area_km2=float(area_px * math.prod(grid.ground_m) / 1e6),
        targets=targets,
        dates=reads.dates,
        least_reads=reads.least,
        most_reads=reads.most,
        download_bytes=reads.download_bytes,
        most_download_bytes=reads.most_download_bytes,
        shape=(fine.sizes["y"], fine.sizes["x"]),
        output_bytes=round(targets * pixel_bytes * area_px),
        memory_bytes=_estimate_memory(reads, targets, busy_cores, chunk_bytes, layer_bytes),
        seconds=float((megapixels * rate + _SECONDS_TO_READ * reads.values / 1e6) / busy_cores),
        cores=busy_cores,
    )


def _estimate_memory(reads: Reads, targets: int, busy_cores: int, chunk_bytes: float, layer_bytes: int) -> int:
    """What this process holds now, with the model loaded, and what each of its threads adds."""
    threads = min(count_worker_threads(), busy_cores)
    selecting = reads.block_bytes + reads.stack_bytes + _WORKING_BYTES * reads.block_px
    upscaling = _CHUNK_COPIES * chunk_bytes + _LAYER_COPIES * layer_bytes
    tasks = min(threads, targets * reads.blocks) * selecting + threads * upscaling
    return int(psutil.Process().memory_info().rss + tasks + min(_DOWNLOAD_BYTES, 4 * reads.download_bytes))


def _time_tile(
    model: Model, grid: Grid, bands: Sequence[str], revisits: int, options: dict[str, Any]
) -> tuple[float, int]:
    """Upscale a tile of noise. Return the core-seconds for a million pixels, and the bytes of the largest layer."""
    import torch

    tile = grid.part(next(iter_blocks(grid.shape, TILE_PX))[1])
    ground = np.random.default_rng(0).uniform(0.04, 0.06, tile.shape).astype(np.float32)
    repeated = ground.repeat(2, 0).repeat(2, 1)[: tile.shape[0], : tile.shape[1]]
    images = {band: np.stack([repeated if band in BANDS_20M else ground] * revisits) for band in bands}
    times = np.datetime64("2000-01-01", "ns") + np.timedelta64(5, "D") * np.arange(revisits)
    sample = tile.label(
        xr.Dataset({band: (("time", "y", "x"), image) for band, image in images.items()}, {"time": times})
    )
    passed = {name: options[name] for name in ("device", "precision", "uncertainty") if name in options}
    fine = upscale(sample, model, target=times[0], revisits=revisits, check_resolution=False, **passed)
    sizes, threads = [0], torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.nn.modules.module.register_module_forward_hook(
            lambda *call: sizes.append(getattr(call[2], "nbytes", 0))
        ):
            fine.compute(scheduler="sync")  # which also warms up
        start = time.perf_counter()
        fine.compute(scheduler="sync")
        return (time.perf_counter() - start) * 1e6 / math.prod(tile.shape), max(sizes)
    finally:
        torch.set_num_threads(threads)
