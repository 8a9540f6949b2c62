"""The years of a series, in a row."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib import colormaps

from cubesr.core.cube import INFERRED, MISSING, OBSERVED, SOURCE
from cubesr.core.dates import Date
from cubesr.errors import InputError
from cubesr.plot.colour import TRUE_COLOUR, paint, to_rgba
from cubesr.plot.figure import NO_DATA, Picture, add_legend, draw, panels
from cubesr.plot.images import stretch_for
from cubesr.plot.place import Place, Point
from cubesr.plot.view import PANEL_PX, Image, as_series, clear_step, day_of, frame, read, spread, step_at

MAX_DATES = 8
_SOURCES = {OBSERVED: ("observed", "#009e73"), INFERRED: ("inferred", "#e69f00")}


def _steps(cube: xr.Dataset, times: Sequence[Date] | None, place: Place) -> list[int]:
    if times is not None:
        if np.ndim(times) != 1 or not 1 <= len(times) <= MAX_DATES:  # type: ignore[arg-type]
            raise InputError(f"times={times!r} must be a list of 1 to {MAX_DATES} days, months or years.")
        return [step_at(cube, time, place) for time in times]
    order = np.argsort(cube["time"].values, kind="stable")
    calendar = cube["time"].values[order].astype("M8[Y]")
    groups = np.split(order, np.unique(calendar, return_index=True)[1][1:])
    if len(order) <= MAX_DATES or len(groups) == 1:
        groups = np.array_split(order, min(len(order), MAX_DATES))
    return [clear_step(cube, groups[index].tolist(), place) for index in spread(len(groups), MAX_DATES)]


def years(
    cube: Image,
    *,
    times: Sequence[Date] | None = None,
    bands: Sequence[str] = TRUE_COLOUR,
    centre: Point | None = None,
    width_m: float | None = None,
    stretch: Sequence[float] | None = None,
    title: str | None = None,
) -> Picture:
    """Up to eight dates in a row with one stretch, and under each the ``source`` of a result of ``fill_gaps``.

    Of a longer series, one clear date a year is shown, or those nearest to ``times``. The other options are those of
    :func:`image`.
    """
    place, series = Place(centre, width_m), as_series(cube, bands)
    shown = series.isel(time=(steps := _steps(series, times, place)))
    layer = SOURCE if SOURCE in shown else None
    ground = frame(shown, [*bands, *filter(None, [layer])], place, PANEL_PX)
    view = read(shown, bands, ground, PANEL_PX, layer)
    count = f"{len(steps)} of {series.sizes['time']} dates" if len(set(steps)) < series.sizes["time"] else ""
    columns = len(steps) if layer or len(steps) <= 5 else -(-len(steps) // 2)
    rows = 2 if layer or columns < len(steps) else 1
    side = min(4.5, 14 / columns)
    picture, axes = panels(ground.grid, rows, columns, side, title, count, ground.note, extra=0.1 * bool(layer))
    one_stretch = stretch_for(stretch, view.values)
    for panel, values, time in zip(axes.flat, view.values, shown["time"].values, strict=False):
        draw(panel, to_rgba(values, one_stretch), view.grid, day_of(time))
    if layer is None:
        for panel in axes.flat[len(steps) :]:
            panel.remove()
        return picture
    found = np.unique(np.nan_to_num(view.classes)).astype(int).tolist()
    lenders = [value for value in found if value not in (MISSING, *_SOURCES)]
    shades = colormaps["BuPu"](np.linspace(0.4, 0.95, len(lenders)))
    kinds = _SOURCES | {year: (f"borrowed from {year}", shade) for year, shade in zip(lenders, shades, strict=True)}
    for panel, classes in zip(axes[1], view.classes, strict=True):
        draw(panel, paint(classes, {value: colour for value, (_, colour) in kinds.items()}), view.grid)
    entries = {label: {"facecolor": colour} for value, (label, colour) in kinds.items() if value in found}
    add_legend(picture, entries | ({"missing": NO_DATA} if MISSING in found else {}))
    return picture
