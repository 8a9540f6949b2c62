"""Stacks of an export on Sentinel-2's own grid, for the network.

The networks recover detail that is aliased in the native pixels, and most of it is lost in any resampling. So each
chunk is selected and upscaled on the grid of the date that it shows, and only the result is warped to the cube's.
"""

import math
from dataclasses import replace

import shapely

from cubesr.core.area import clip_to_window
from cubesr.core.cube import AS_GIVEN, EXPORT_KERNEL
from cubesr.core.grid import Window, full_window, intersect_windows, iter_blocks_under, pad_window, relative_window
from cubesr.imaging.warp import Resampler
from cubesr.io.exports import Export, enclose_pixels, map_pixels
from cubesr.revisits.choice import find_lead
from cubesr.revisits.clouds import CloudDetector
from cubesr.revisits.exports import NativeFrames, RestoredFrames
from cubesr.revisits.frames import Block
from cubesr.revisits.mosaic import FADE_PX, MARGIN_PX, TILE_PX, NativeStack, Selector, Stack
from cubesr.revisits.targets import Target, days_from

CONTEXT_PX = 4  # native pixels around a chunk that its warp draws on
_OVERSAMPLED = 1.1


def measure_reach(export: Export, halo: int) -> int:
    """How many of the cube's pixels around a chunk its native tiles are given.

    A cube on a native grid is seldom an export, so it reads no more than any other.
    """
    return MARGIN_PX if export.own_zone else math.ceil((TILE_PX + FADE_PX + CONTEXT_PX + halo) * export.oversampling)


def compose_native(
    selector: Selector,
    chunk_px: int,
    core: Window,
    block: Block,
    region: Window,
    target: Target,
    area: shapely.Geometry | None,
) -> Stack:
    """As ``Selector.compose``, with a native stack for each chunk of ``core`` that shows a warped date."""
    export = selector.export
    assert export is not None
    chunks = [
        chunk
        for _, chunk in iter_blocks_under(core, selector.shape, chunk_px)
        if area is None or clip_to_window(area, chunk).area
    ]
    stack = selector.compose(block, region, target, area) if export.own_zone else None
    if stack is None:
        selector.prefetch(block, region, target, area)
    else:
        chunks = [chunk for chunk in chunks if stack.quality[EXPORT_KERNEL][relative_window(chunk, region)].any()]
    frames = RestoredFrames(block, export)
    zones = [_find_zone(selector, export, frames, chunk, target) for chunk in chunks]
    if stack is None:
        stack = selector.unseen(region) if all(zones) else selector.compose(block, region, target, area)
    if any(zones):
        stack = replace(stack, quality={name: layer.copy() for name, layer in stack.quality.items()}, area=area)
        for chunk, zone in zip(chunks, zones, strict=True):
            if zone:
                _add_native_stack(stack, selector, export, block, chunk, zone, target)
        stack.mark_unseen(stack.quality["clear_revisits"] == 0)
    return stack


def _find_zone(selector: Selector, export: Export, frames: RestoredFrames, chunk: Window, target: Target) -> int | None:
    """The zone of the date that leads the most central tile with one. None if the cube's own grid serves as well."""

    def measure_offset(window: Window) -> int:
        return sum((a.start + a.stop - b.start - b.stop) ** 2 for a, b in zip(window, chunk, strict=True))

    distances, days = selector.distances(target), days_from(selector.times, target.middle)
    for window in sorted((window for _, _, window in selector.list_tiles(chunk)), key=measure_offset):
        if (lead := find_lead(CloudDetector(frames, window, days), distances)) is not None:
            finding = frames.judge(lead, window)
            is_oversampled = finding.code != AS_GIVEN and export.oversampling > _OVERSAMPLED
            return finding.zone if finding.is_nearest or is_oversampled else None
    return None


def _add_native_stack(
    stack: Stack, selector: Selector, export: Export, block: Block, chunk: Window, zone: int, target: Target
) -> None:
    """Each pixel of the chunk takes the quality of the native one that holds it."""
    frames = NativeFrames(block, export, zone, pad_window(chunk, measure_reach(export, selector.halo), selector.shape))
    grid, own = frames.grid, export.grid.part(chunk)
    core = intersect_windows(enclose_pixels(own, grid, CONTEXT_PX), full_window(grid.shape))
    region = pad_window(core, selector.halo, grid.shape)
    native = replace(selector, shape=grid.shape).compose_frames(frames, region, target, None)
    resampler = Resampler(map_pixels(own, grid.part(region)), grid.part(region).shape)
    for name, layer in native.quality.items():
        stack.quality[name][relative_window(chunk, stack.window)] = resampler.take_nearest(layer)
    stack.native[chunk[0].start, chunk[1].start] = NativeStack(
        native.images, relative_window(core, region), grid.part(core), own, native.coarse, native.shift
    )
