"""The dates of a cube at one tile: their clouds, and which of them selection takes."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from cubesr.blocks.graph import Graph
from cubesr.blocks.windows import Read, plan_reads
from cubesr.core.cube import normalise_cube
from cubesr.core.grid import Window, relative_window
from cubesr.errors import InputError
from cubesr.imaging.stretch import fit_stretch, to_rgba
from cubesr.plot.figure import NO_DATA, Picture, add_legend, draw, format_map_axes, make_picture
from cubesr.plot.view import CubeLike, Point, Viewport, describe_part, format_day, locate_pixel
from cubesr.revisits.clouds import CloudDetector
from cubesr.revisits.frames import Frames
from cubesr.revisits.mosaic import MARGIN_PX, Selector
from cubesr.revisits.plan import plan_selection, prepare_cube
from cubesr.revisits.targets import MAX_DAYS, Target, TargetLike, days_from
from cubesr.sensors import RGB, RGBN, SENTINEL2

MAX_DATES, _THUMBNAILS = 2000, 8
_CHOSEN, _TARGET = "#0b5394", "#d55e00"
_KINDS = {"clear": "#8fc1e3", "snow": "#c9a7e0", "cloud or shadow": "#d0d0d0"}


def _survey_tile(
    selector: Selector, read: Read, window: Window, core: Window, target: Target
) -> tuple[NDArray[np.float64], list[int], list[NDArray[np.float32]]]:
    """Each date's share of each of ``_KINDS``; the chosen dates, best first; and the first of them as observed."""
    block, inside = selector.block(read, window), relative_window(core, window)
    tiles = selector.compose(block, _get_middle_pixel(core), target, None).choices.values()
    steps, shares = [choice.step for choices in tiles for choice in choices], []
    for step, time in enumerate(selector.times):
        detector = CloudDetector(Frames(block), window, days_from(selector.times, time))
        clear, scene = detector.clear(step), detector.scene(step)
        snow, obscured = scene.classes == SENTINEL2.mask.snow, scene.scl_obscured
        obscured = obscured | (scene.scl_ground & scene.valid) if scene.scl_ground.any() else obscured
        shares.append([kind[inside].mean() for kind in (clear & ~snow, clear & snow, obscured & ~clear)])
    frames = Frames(block)
    images = [
        np.where(frames.valid(step, core), [frames.band(role, step, core) for role in RGB], np.nan)
        for step in steps[:_THUMBNAILS]
    ]
    return np.array(shares), steps, images


def _get_middle_pixel(core: Window) -> Window:
    """A pixel that is not blended with any other tile."""
    row, column = ((span.start + span.stop) // 2 for span in core)
    return slice(row, row + 1), slice(column, column + 1)


def revisits(
    cube: CubeLike,
    n: int = 8,
    *,
    target: TargetLike | None = None,
    centre: Point | None = None,
    title: str | None = None,
) -> Picture:
    """Each date's clouds, and the ``n`` dates that ``upscale`` and ``select_revisits`` take for ``target``.

    Every tile of 128 px chooses for itself. This shows one of them.

    Parameters
    ----------
    cube : xarray.Dataset or xarray.DataArray
        Reflectance (time, y, x).
    n : int, default 8
        How many dates are chosen.
    target : str, date or slice, optional
        The day or period, as for ``upscale``.
    centre : tuple of float, optional
        A point in the tile. By default the cube's middle.
    title : str, optional
        In place of the number of dates.

    Returns
    -------
    Picture

    Raises
    ------
    InputError
        If the cube is a result, or has more than 2,000 dates.

    Examples
    --------
    >>> from cubesr import demo
    >>> picture = demo.make_cube().sr.plot.revisits(4, target="2023-06-15")
    """
    viewport, dataset = Viewport(centre), normalise_cube(cube)
    if "revisit" in dataset.dims or "model" in dataset.attrs:
        raise InputError("A result no longer has the cube's dates. Call `cube.sr.plot.revisits()` on the cube.")
    dataset, _ = prepare_cube(dataset, RGBN)
    if dataset.sizes["time"] > MAX_DATES:
        raise InputError(f"The cube has {dataset.sizes['time']} dates, and the limit is {MAX_DATES}. Select some.")
    plan = plan_selection(dataset, RGBN, n=n, targets=None if target is None else [target], max_days=MAX_DAYS)
    selector = plan.selector
    assert selector is not None
    spans = []
    for axis, at in enumerate(locate_pixel(plan.grid, centre)):
        ends = selector.edges(axis)
        spans.append(slice(ends[bisect_right(ends, at) - 1], ends[bisect_right(ends, at)]))
    core, chosen = (spans[0], spans[1]), plan.targets[0] if plan.targets else Target(plan.times.values[0])

    window = selector.needs(_get_middle_pixel(core))
    pixels = plan_reads(dataset, selector.layers.names, "time", MARGIN_PX)
    graph = Graph(pixels, selector, core, chosen)
    survey = graph.add("survey", {(0,): (_survey_tile, selector, pixels.task(window), window, core, chosen)})
    ((shares, steps, images),) = graph.compute(list(survey.values()))

    heading = (
        f"{len(steps)} of {len(shares)} dates chosen for {chosen if chosen.period else format_day(chosen.time)}"
        if title is None
        else title
    )
    picture = make_picture(12, 5, heading, describe_part(plan.grid, core, viewport))
    layout = picture.add_gridspec(2, _THUMBNAILS, height_ratios=[1.6, 1])
    _draw_bars(picture.add_subplot(layout[0, :]), selector.times, shares, steps, chosen.middle)
    grid, stretch = plan.grid.part(core), fit_stretch(*images)
    for rank, (step, image) in enumerate(zip(steps, images, strict=False)):
        format_map_axes(axes := picture.add_subplot(layout[1, rank]), grid)
        axes.set(xticks=[], yticks=[], xlabel="", ylabel="")
        draw(axes, to_rgba(image, stretch), grid, f"{rank + 1}: {format_day(selector.times[step])}")
    legend: dict[str, Any] = {
        name: {"facecolor": colour} for name, colour in ({"clear, and chosen": _CHOSEN} | _KINDS).items()
    }
    add_legend(picture, legend | {"no data": NO_DATA})
    return picture


def _draw_bars(axes: Axes, times: NDArray[Any], shares: NDArray[Any], steps: Sequence[int], target: Any) -> None:
    days = times.astype("M8[D]")
    gaps = np.diff(np.unique(days)).astype(float)
    width, bottom = 0.75 * np.percentile(gaps, 10) if gaps.size else 0.75, np.zeros(len(days))
    colours: list[Any] = list(_KINDS.values())
    colours[0] = [_CHOSEN if step in steps else colours[0] for step in range(len(days))]
    for share, colour in zip(shares.T, colours, strict=True):
        axes.bar(days, share, width, bottom=bottom, color=colour)
        bottom = bottom + share
    axes.bar(days, 1 - bottom, width, bottom=bottom, **NO_DATA)
    crowded = np.ptp(days).astype(float) > 120 * width
    for row, step in enumerate(sorted(steps, key=lambda step: days[step])):
        height = 1.02 + 0.07 * (row % 2) * crowded
        axes.text(days[step], height, str(steps.index(step) + 1), ha="center", color=_CHOSEN, fontsize=9, weight="bold")
    day = target.astype("M8[D]")
    axes.plot([day], [1.2], "v", color=_TARGET, clip_on=False)
    axes.annotate("target", (day, 1.2), (7, 0), textcoords="offset points", va="center", color=_TARGET, fontsize=9)
    axes.set(ylim=(0, 1.26), yticks=[0, 0.5, 1], ylabel="Share of the tile")
    margin = np.timedelta64(max(round(width), 3), "D")
    axes.set(xlim=(min(days.min(), day) - margin, max(days.max(), day) + margin))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(locator := AutoDateLocator())
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines["left"].set_bounds(0, 1)
