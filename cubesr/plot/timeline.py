"""The dates of a cube at one tile: their clouds, and which of them selection takes."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from cubesr.blocks.graph import Call, Graph
from cubesr.blocks.windows import Read, pixels_of
from cubesr.core.bands import with_scl
from cubesr.core.cube import SNOW, as_cube, as_dataset
from cubesr.core.dates import Date
from cubesr.core.grid import Window
from cubesr.core.values import shows_ground
from cubesr.errors import InputError
from cubesr.imaging.stretch import fit_stretch, to_rgba
from cubesr.plot.figure import NO_DATA, Picture, add_legend, as_map, draw, new_picture
from cubesr.plot.place import Place, Point, describe_part, pixel_at
from cubesr.plot.view import Image, day_of
from cubesr.revisits.frames import Frames
from cubesr.revisits.mosaic import MARGIN_PX, Selector
from cubesr.revisits.plan import plan_selection
from cubesr.sensors import BANDS, SHOWS_CLOUD

MAX_DATES, _THUMBNAILS = 2000, 8
_CHOSEN, _TARGET = "#0b5394", "#d55e00"
_KINDS = {"clear": "#8fc1e3", "snow": "#c9a7e0", "cloud or shadow": "#d0d0d0"}


def _shares(selector: Selector, read: Read, window: Window, core: Window, step: int) -> list[float]:
    """Of each of ``_KINDS``. The rest is no data. With scene classes, no band is read."""
    frames = Frames(selector.block(read, window))
    if not selector.has_scl:
        return [float(frames.clear(step, core).mean()), 0, 0]
    classes = frames.classes(step, core)
    snow = classes == SNOW
    return [float(kind.mean()) for kind in (shows_ground(classes) & ~snow, snow, SHOWS_CLOUD[classes])]


def _chosen(
    selector: Selector, read: Read, window: Window, core: Window, target: np.datetime64
) -> tuple[list[int], list[NDArray[np.float32]]]:
    """The steps that the tile takes, best first, and the first ones in true colour as they were observed."""
    block = selector.block(read, window)
    steps = [
        choice[0] for tile in selector.compose(block, _middle(core), target, None).choices.values() for choice in tile
    ]
    images = [Frames(block).image(step, core)[:3] for step in steps[:_THUMBNAILS]]
    return steps, [np.where(image.any(0), image, np.nan) for image in images]


def _middle(core: Window) -> Window:
    """A pixel in which no other tile has a say."""
    row, column = ((span.start + span.stop) // 2 for span in core)
    return slice(row, row + 1), slice(column, column + 1)


def revisits(
    cube: Image, n: int = 8, *, target: Date | None = None, centre: Point | None = None, title: str | None = None
) -> Picture:
    """Each date's clouds, and the ``n`` dates that ``upscale`` and ``select_revisits`` take for ``target``.

    Every tile of 128 px chooses for itself. This shows the one at ``centre``, by default the cube's middle.
    """
    place, dataset = Place(centre), as_dataset(cube)
    if "revisit" in dataset.dims or "model" in dataset.attrs:
        raise InputError("A result no longer has the cube's dates. Call `cube.sr.plot.revisits()` on the cube.")
    dataset = as_cube(dataset, BANDS)
    if dataset.sizes["time"] > MAX_DATES:
        raise InputError(f"The cube has {dataset.sizes['time']} dates, and the limit is {MAX_DATES}. Select some.")
    plan = plan_selection(dataset, BANDS, n=n, targets=None if target is None else [target])
    selector = plan.selector
    assert selector is not None
    spans = []
    for axis, at in enumerate(pixel_at(plan.grid, centre)):
        ends = selector.edges(axis)
        spans.append(slice(ends[bisect_right(ends, at) - 1], ends[bisect_right(ends, at)]))
    core, day = (spans[0], spans[1]), plan.times.values[0]

    window = selector.needs(_middle(core))
    pixels = pixels_of(dataset, with_scl(BANDS, dataset), "time", MARGIN_PX)
    graph, tile = Graph(pixels, selector, core, day), (selector, pixels.task(window), window, core)
    calls: dict[tuple[int, ...], Call] = {(step,): (_shares, *tile, step) for step in range(len(selector.times))}
    tasks = [*graph.add("chosen", {(0,): (_chosen, *tile, day)}).values(), *graph.add("shares", calls).values()]
    (steps, images), *shares = graph.compute(tasks)

    heading = f"{len(steps)} of {len(shares)} dates chosen for {day_of(day)}" if title is None else title
    picture = new_picture(12, 5, heading, describe_part(plan.grid, core, place))
    layout = picture.add_gridspec(2, _THUMBNAILS, height_ratios=[1.6, 1])
    _draw_bars(picture.add_subplot(layout[0, :]), selector.times, np.array(shares), steps, day)
    ground, stretch = plan.grid.part(core), fit_stretch(*images)
    for rank, (step, image) in enumerate(zip(steps, images, strict=False)):
        as_map(axes := picture.add_subplot(layout[1, rank]), ground)
        axes.set(xticks=[], yticks=[], xlabel="", ylabel="")
        draw(axes, to_rgba(image, stretch), ground, f"{rank + 1}: {day_of(selector.times[step])}")
    kinds = _KINDS if selector.has_scl else {"observed; with no scl, clouds are unknown": _KINDS["clear"]}
    legend: dict[str, Any] = {
        name: {"facecolor": colour} for name, colour in ({"clear, and chosen": _CHOSEN} | kinds).items()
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
