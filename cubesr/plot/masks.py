"""The pairs of a stable mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cubesr.cube.conventions import as_dataset
from cubesr.errors import InputError
from cubesr.plot.colour import TRUE_COLOUR, paint, to_rgba
from cubesr.plot.figure import NO_DATA, Picture, add_legend, draw, panels
from cubesr.plot.images import stretch_for
from cubesr.plot.place import Place, Point
from cubesr.plot.summary import is_mask
from cubesr.plot.view import PANEL_PX, Image, as_series, day_of, frame, nearest_step, read, spread

MAX_PAIRS = 6
_STABLE, _CHANGED = "#0072b2", "#f5c242"
_COLOURS = {1: _STABLE, 0: _CHANGED}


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
    masks = masks.transpose("pair", "y", "x").isel(pair=(pairs := spread(total, MAX_PAIRS)))
    ground, note = frame(masks, ["stable"], place, PANEL_PX)
    view = read(masks, [], ground, PANEL_PX, "stable")
    assert view.classes is not None
    dates = np.column_stack([np.atleast_1d(masks[name].values) for name in ("first", "second")])
    classes = view.classes.astype(np.float32)
    lines = title, f"{len(pairs)} of {total} pairs" if total > len(pairs) else "", note
    legend: dict[str, Any] = {"stable": {"facecolor": _STABLE}}
    if over is None:
        rows = -(-len(pairs) // 3)
        picture, axes = panels(ground, rows, -(-len(pairs) // rows), 4, *lines, extra=0.35)
        for panel, layer, pair in zip(axes.flat, classes, dates, strict=False):
            draw(panel, paint(layer, _COLOURS), view.grid, f"{day_of(pair[0])} and {day_of(pair[1])}")
        for panel in axes.flat[len(pairs) :]:
            panel.remove()
        add_legend(picture, legend | {"not stable, or no data": {"facecolor": _CHANGED}})
        return picture
    cube = as_series(over, bands)
    steps, which = np.unique([[nearest_step(cube, time) for time in pair] for pair in dates], return_inverse=True)
    images = read(cube.isel(time=steps), bands, ground, PANEL_PX)
    if images.grid.shape != view.grid.shape or not np.isin(dates, cube["time"].values).all():
        raise InputError("over= has other pixels or dates than the mask. Give the cube that the mask was made from.")
    one_stretch = stretch_for(stretch, images.values)
    picture, axes = panels(ground, len(pairs), 3, 3.6, *lines, extra=0.35)
    for row, layer, pair, indexes in zip(axes, classes, dates, which, strict=True):
        for panel, time, index in zip(row[:2], pair, indexes, strict=True):
            draw(panel, to_rgba(images.values[index], one_stretch), images.grid, day_of(time))
        layer[np.isnan(images.values[indexes]).any((0, 1))] = np.nan
        draw(row[2], paint(layer, _COLOURS), view.grid, "Stable mask")
    add_legend(picture, legend | {"not stable": {"facecolor": _CHANGED}, "no data": NO_DATA})
    return picture
