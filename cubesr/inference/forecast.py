"""What a job will read, going by the same forecast with which its tasks start their downloads."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import shapely
import xarray as xr
from numpy.typing import NDArray

from cubesr.blocks.evaluate import WindowReader
from cubesr.blocks.scheduler import count_cores
from cubesr.blocks.sources import SourceArray
from cubesr.blocks.subgraph import Subgraph
from cubesr.blocks.windows import Pixels, plan_reads
from cubesr.core.area import clip_to_window
from cubesr.core.bands import SCL
from cubesr.core.cube import Cube, normalise_cube
from cubesr.core.grid import Grid, Window, iter_blocks, join_windows, pad_window, shape_of
from cubesr.inference.tiling import widen_halo
from cubesr.models import ModelSpec
from cubesr.revisits.choice import choose_dates
from cubesr.revisits.clouds import CloudDetector, CloudForecast
from cubesr.revisits.frames import USER_MASK, Frames
from cubesr.revisits.mosaic import MARGIN_PX, Selector
from cubesr.revisits.plan import plan_selection, prepare_cube
from cubesr.revisits.ranking import find_clearest
from cubesr.revisits.targets import MAX_DAYS, Target, days_from, list_targets
from cubesr.revisits.user_mask import label_mask
from cubesr.sensors import SENTINEL2

Index = tuple[int, int]  # a block's row and column
Planes = set[tuple[str, int]]  # variables and time steps
_SAMPLED_BLOCKS = 16  # the others are taken to be like the nearest of them
_PROBED_FROM_BLOCKS = 9  # in a smaller job, one block's downloads would be most of the whole
_KEPT_DATES = 8  # that a block of a series keeps besides the revisits of one target


@dataclass(frozen=True)
class Reads:
    dates: int  # in the cube
    revisits: int
    least: int  # windows of one variable on one date
    most: int
    values: int  # in the ``least`` windows
    download_bytes: int
    most_download_bytes: int
    blocks: float  # as many of the largest would hold the same pixels
    block_px: int  # in the largest, with its margin
    block_bytes: int  # of the dates that it holds at once
    stack_bytes: int


class _Recorder:
    """A ``Read`` that notes what selection asks for. Without a ``remote`` reader, only a mask hides any ground."""

    is_remote = True

    def __init__(self, window: Window, remote: WindowReader | None, mask: xr.Variable | None) -> None:
        self.window, self._remote, self._mask = window, remote, mask
        self.downloaded = {SCL} & set(remote.graph.variables if remote else ())
        self.used: Planes = set()
        self.announced: Planes = set()

    def prefetch(self, names: Sequence[str], steps: Sequence[int]) -> None:
        self.announced.update(product(names, steps))
        self.used.update(product(set(names) - {SCL, USER_MASK}, steps))
        if self._remote:
            self._remote.prefetch([name for name in names if name in self.downloaded], steps)

    def __call__(self, name: str, step: int) -> NDArray[Any]:
        self.used.add((name, step))
        self.announced.add((name, step))
        if self._remote and name in self.downloaded:
            return self._remote(name, step)
        if name == USER_MASK and self._mask is not None:
            place = dict(zip(("time", "y", "x"), (step, *self.window), strict=True))
            return self._mask.isel(place, missing_dims="ignore").compute(scheduler="sync").transpose("y", "x").values
        return np.broadcast_to(np.uint8(SENTINEL2.mask.unclassified * (name == SCL)), shape_of(self.window))


def forecast_gathering(selection: xr.Dataset, bands: Sequence[str], halo: int, area: shapely.Geometry | None) -> Reads:
    """For the result of ``select_revisits``, of which all is read."""
    revisits, block_px = selection.sizes["revisit"], plan_reads(selection, bands, "revisit", halo).block_px
    sizes = [math.prod(shape_of(r)) for r in _list_regions(Grid.of(selection).shape, block_px, halo, area).values()]
    planes = revisits * len(bands)
    count, values, stack_bytes = planes * len(sizes), planes * sum(sizes), 4 * planes * max(sizes)
    blocks = sum(sizes) / max(sizes)
    return Reads(revisits, revisits, count, count, values, 0, 0, blocks, max(sizes), stack_bytes, stack_bytes)


def forecast_selection(
    cube: Cube,
    bands: Sequence[str],
    coarse_bands: Sequence[str],
    spec: ModelSpec,
    area: shapely.Geometry | None,
    options: Mapping[str, Any],
) -> Reads:
    """``area`` is in pixels, and ``options`` are those of ``upscale``."""
    dataset, mask = normalise_cube(cube), label_mask(options.get("mask"), cube)
    plan = plan_selection(
        dataset,
        bands,
        n=options.get("revisits") or spec.revisits,
        targets=list_targets(options.get("target"))[0],
        every=options.get("every"),
        mask=mask,
        max_days=options.get("max_days", MAX_DAYS),
        halo=widen_halo(spec),
        coarse_bands=coarse_bands,
    )
    selector, (dataset, _) = plan.selector, prepare_cube(dataset, bands, mask=mask)
    assert selector is not None
    layers, dates = selector.layers, len(selector.times)
    pixels = plan_reads(dataset, layers.names, "time", MARGIN_PX)
    regions = _list_regions(selector.shape, pixels.block_px, selector.halo, area)
    windows = {index: selector.needs(region) for index, region in regions.items()}
    indices, cheap_mask = list(regions), _find_cheap_mask(dataset)
    sampled = [indices[at] for at in np.unique(np.linspace(0, len(indices) - 1, _SAMPLED_BLOCKS).round().astype(int))]
    recorders = {at: _Recorder(windows[at], pixels.open_remote(windows[at]), cheap_mask) for at in sampled}
    targets = plan.targets or [_guess_default_target(selector, recorders[sampled[len(sampled) // 2]])]
    sizes = {index: math.prod(shape_of(window)) for index, window in windows.items()}
    unforeseen: Planes = set()
    if len(indices) >= _PROBED_FROM_BLOCKS:
        whole = [index for index in indices if 2 * sizes[index] > max(sizes.values())]
        unforeseen = _probe_block(selector, pixels, regions[whole[len(whole) // 2]], cheap_mask, targets)
    for index, recorder in recorders.items():
        recorder.used |= unforeseen
        recorder.announced |= unforeseen
        block = selector.block(recorder, recorder.window)
        for target in targets:
            selector.prefetch(block, regions[index], target, area)
        if pixels.reads_all_steps:
            recorder.used = set(product(layers.names, range(dates)))
    nearest = {index: recorders[min(sampled, key=lambda at: math.dist(at, index))] for index in indices}
    announced = {index: recorder.announced for index, recorder in nearest.items()}
    for earlier, index in zip(indices, indices[count_cores() :], strict=False):  # for which the earlier reads ahead
        announced[index] = announced[index] | nearest[earlier].announced
    download_bytes, most_download_bytes = _count_downloads(pixels, windows, announced, dates)
    largest = max(sizes, key=sizes.__getitem__)
    planes = sum(1 if name in layers.mask_names else 4 for name, _ in nearest[largest].used)
    kept = (
        1
        if len(targets) == 1
        else min((selector.n + _KEPT_DATES) / len({step for _, step in nearest[largest].used}), 1)
    )
    return Reads(
        dates=dates,
        revisits=selector.n,
        least=sum(len(recorder.used) for recorder in nearest.values()),
        most=len(windows) * dates * len(layers.names),
        values=sum(sizes[index] * len(recorder.used) for index, recorder in nearest.items()),
        download_bytes=download_bytes,
        most_download_bytes=most_download_bytes,
        blocks=sum(sizes.values()) / sizes[largest],
        block_px=sizes[largest],
        block_bytes=int(sizes[largest] * planes * kept),
        stack_bytes=4 * math.prod(shape_of(regions[largest])) * (selector.n * len(bands) + len(coarse_bands)),
    )


def _list_regions(
    shape: tuple[int, int], block_px: int, halo: int, area: shapely.Geometry | None
) -> dict[Index, Window]:
    blocks = iter_blocks(shape, block_px)
    return {
        at: pad_window(block, halo, shape) for at, block in blocks if area is None or clip_to_window(area, block).area
    }


def _find_cheap_mask(dataset: xr.Dataset) -> xr.Variable | None:
    """The user's mask, unless it is made from bands that would have to be read."""
    if (mask := dataset.variables.get(USER_MASK)) is None or mask.chunks is None:
        return mask
    stored = Subgraph.of({"": mask.data}).find_stored_arrays().values()
    return None if any(isinstance(array, SourceArray) and array.name != SCL for array in stored) else mask


def _guess_default_target(selector: Selector, recorder: _Recorder) -> Target:
    times = selector.times
    days = days_from(times, times[len(times) // 2])
    forecast = CloudForecast(Frames(selector.block(recorder, recorder.window)), recorder.window, days)
    return Target(times[find_clearest([forecast], np.abs(days) / 10, avoid_snow=True)])


def _probe_block(
    selector: Selector, pixels: Pixels, region: Window, mask: xr.Variable | None, targets: Sequence[Target]
) -> Planes:
    """The bands that one real block needs beyond the forecast, to find the clouds and haze that its SCL misses.

    A sample of its tiles would not do, since a block reads a date if any tile wants it.
    """
    remote = pixels.open_remote(window := selector.needs(region))
    if remote is None or not set(selector.layers.image_bands) <= set(remote.graph.variables):
        return set()
    recorder = _Recorder(window, remote, mask)
    recorder.downloaded = set(remote.graph.variables) - {USER_MASK}
    block = selector.block(recorder, window)
    for target in targets:
        selector.prefetch(block, region, target, None)
    foreseen = set(recorder.used)
    for target in targets:
        frames, days, distances = Frames(block), days_from(selector.times, target.middle), selector.distances(target)
        for _, _, tile in selector.list_tiles(region):
            choose_dates(CloudDetector(frames, tile, days), distances, selector.n)
    return recorder.used - foreseen


def _count_downloads(
    pixels: Pixels, windows: Mapping[Index, Window], planes: Mapping[Index, Planes], dates: int
) -> tuple[int, int]:
    """The bytes of each block's ``planes``, and of all dates if they are like those."""
    if (reader := pixels.open_remote(next(iter(windows.values())))) is None:
        return 0, 0
    places, reads = defaultdict(set), defaultdict(list)
    for index, asked in planes.items():
        for plane in asked:
            places[plane].add(index)
    for (name, step), indices in places.items():
        for first, last in _cover_with_rectangles(indices) if name in reader.graph.variables else ():
            for array, at, part in reader.trace(name, step, join_windows(windows[first], windows[last])):
                reads[array.source].append((array.name, at, part))
    total = sum(source.count_download_bytes(wanted) for source, wanted in reads.items())
    bands = set(reader.graph.variables) - {SCL, USER_MASK}
    images = sum(len(indices) for (name, _), indices in places.items() if name in bands)
    return total, round(total * len(bands) * dates * len(windows) / images) if images else total


def _cover_with_rectangles(indices: Collection[Index]) -> list[tuple[Index, Index]]:
    """The first and the last block of each. They are fewer to trace than the blocks."""
    left, rectangles = set(indices), []
    while left:
        top, start = bottom, end = min(left)
        while (top, end + 1) in left:
            end += 1
        while all((bottom + 1, column) in left for column in range(start, end + 1)):
            bottom += 1
        left -= set(product(range(top, bottom + 1), range(start, end + 1)))
        rectangles.append(((top, start), (bottom, end)))
    return rectangles
