"""The pairs of a stable mask."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cubesr.core.cube import SCL, as_dataset
from cubesr.core.grid import Grid
from cubesr.core.values import shows_ground
from cubesr.errors import InputError
from cubesr.plot.colour import TRUE_COLOUR, paint, to_rgba
from cubesr.plot.figure import NO_DATA, Picture, add_legend, draw, panels
from cubesr.plot.images import stretch_for
from cubesr.plot.place import Place, Point, covering, describe_pixel
from cubesr.plot.summary import is_mask
from cubesr.plot.view import PANEL_PX, Ground, Image, View, as_series, day_of, frame, read, spread, step_at

MAX_PAIRS = 6
_COLOURS = {1: "#0072b2", 0: "#f5c242"}
_STABLE, _UNSTABLE = ({"facecolor": colour} for colour in _COLOURS.values())


def stable(
    mask: Image,
    over: Image | None = None,
    *,
    bands: Sequence[str] = TRUE_COLOUR,
    centre: Point | None = None,
    width_m: float | None = None,
    stretch: Sequence[float] | None = None,
    title: str | None = None,
) -> Picture:
    """Up to six pairs of a result of ``stable_mask``.

    With ``over``, the cube that it was made from, each is shown beside its two dates, and no data is told from change.
    The other options are those of :func:`image`.
    """
    place, masks = Place(centre, width_m), as_dataset(mask)
    if not is_mask(masks):
        raise InputError(f"This holds {list(masks)}, and no stable mask. Call `cube.sr.stable_mask().sr.plot()`.")
    if "pair" not in masks.dims:
        masks = masks.expand_dims("pair")
    total = masks.sizes["pair"]
    masks = masks.transpose("pair", "y", "x").isel(pair=spread(total, MAX_PAIRS))
    dates = np.column_stack([np.atleast_1d(masks[name].values) for name in ("first", "second")])
    ground = frame(masks, ["stable"], place, PANEL_PX)
    lines = title, f"{len(dates)} of {total} pairs" if total > len(dates) else ""
    if over is None:
        return _alone(read(masks, [], ground, PANEL_PX, "stable"), dates, ground, lines)
    cube, days = as_series(over, bands), np.unique(dates)
    if not np.isin(days, cube["time"].values).all() or describe_pixel(Grid.of(cube)) != describe_pixel(ground.grid):
        raise InputError("over= has other pixels or dates than the mask. Give the cube that the mask was made from.")
    cube = cube.isel(time=[step_at(cube, day, place) for day in days])
    ys, xs = covering(Grid.of(cube), Grid.of(masks))
    if not ground.note:  # the mask may be in memory, and the cube not
        ground = frame(cube.isel(y=ys, x=xs), bands, place, PANEL_PX)
    view = read(masks, [], ground, PANEL_PX, "stable")
    images = read(cube, bands, ground, PANEL_PX, SCL if SCL in cube else None)
    known = np.asarray(np.isfinite(images.values).all(1)) & (shows_ground(images.classes) if SCL in cube else True)
    one_stretch = stretch_for(stretch, images.values)
    picture, axes = panels(ground.grid, len(dates), 3, 3.6, *lines, ground.note, extra=0.35)
    for row, layer, steps in zip(axes, view.classes, np.searchsorted(days, dates), strict=True):
        for panel, step in zip(row[:2], steps, strict=True):
            draw(panel, to_rgba(images.values[step], one_stretch), images.grid, day_of(days[step]))
        draw(row[2], paint(np.where(known[steps].all(0), layer, np.nan), _COLOURS), view.grid, "Stable mask")
    add_legend(picture, {"stable": _STABLE, "not stable": _UNSTABLE, "no data" + ", or cloud" * (SCL in cube): NO_DATA})
    return picture


def _alone(view: View, dates: NDArray[np.datetime64], ground: Ground, lines: Sequence[str | None]) -> Picture:
    rows = -(-len(dates) // 3)
    picture, axes = panels(ground.grid, rows, -(-len(dates) // rows), 4, *lines, ground.note, extra=0.35)
    for panel, layer, (first, second) in zip(axes.flat, view.classes, dates, strict=False):
        draw(panel, paint(layer, _COLOURS), view.grid, f"{day_of(first)} and {day_of(second)}")
    for panel in axes.flat[len(dates) :]:
        panel.remove()
    add_legend(picture, {"stable": _STABLE, "not stable, or no data": _UNSTABLE})
    return picture
