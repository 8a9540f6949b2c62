"""One image, and two of the same ground."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from numpy.typing import NDArray

from cubesr.core.cube import SOURCE
from cubesr.core.dates import Date
from cubesr.core.grid import Grid
from cubesr.errors import InputError
from cubesr.plot.colour import TRUE_COLOUR, Stretch, shared_stretch, to_rgba, unit_of
from cubesr.plot.figure import Picture, as_map, draw, panels
from cubesr.plot.place import Place, Point, describe_pixel
from cubesr.plot.view import Image, as_series, clear_step, day_of, frame, read, step_at

_WINDOW_PX = 800


def stretch_for(given: Sequence[float] | None, *images: NDArray[Any]) -> Stretch:
    if given is None:
        return shared_stretch(*images)
    values = np.asarray(given)
    if (
        values.shape not in ((2,), (3,))
        or values.dtype.kind not in "iuf"
        or not -np.inf < values[0] < values[1] < np.inf
    ):
        raise InputError(f"stretch={given!r} must be the values of black and of white, such as (0, 0.3).")
    return Stretch(*values.tolist(), *[1] * (len(values) == 2 and unit_of(*images) == 255))


def _one_date(cube: xr.Dataset, time: Date | None, place: Place) -> xr.Dataset:
    steps = np.argsort(cube["time"].values, kind="stable").tolist()
    step = clear_step(cube, steps, place) if time is None else step_at(cube, time, place)
    return cube.isel(time=slice(step, step + 1))


def _is_dated(cube: xr.Dataset) -> bool:
    return not np.isnat(cube["time"].values[0])


def _only_date(cube: xr.Dataset) -> str | None:
    return str(cube["time"].values[0]) if _is_dated(cube) and cube.sizes["time"] == 1 else None


def _caption(image: xr.Dataset, bands: Sequence[str]) -> str:
    colours = "" if tuple(bands) == TRUE_COLOUR else "/".join(bands)
    origin = "gaps filled" if SOURCE in image else image.attrs.get("model")
    facts = origin, day_of(image["time"].values[0]), describe_pixel(Grid.of(image)), colours
    return ", ".join(str(fact) for fact in facts if fact)


def image(
    cube: Image,
    *,
    time: Date | None = None,
    bands: Sequence[str] = TRUE_COLOUR,
    centre: Point | None = None,
    width_m: float | None = None,
    stretch: Sequence[float] | None = None,
    title: str | None = None,
    ax: Axes | None = None,
) -> Picture | Axes:
    """One date in colour. Of a large lazy cube, only a window is computed, and the title says so.

    Parameters
    ----------
    time
        A day, month or year. If it has no image, the nearest is shown. By default, a clear one near the middle.
    bands
        The three bands to show as red, green and blue.
    centre, width_m
        Where to look, as (longitude, latitude) or (x, y) in the cube's CRS, and the side of the window.
    stretch
        The values of black and white, and optionally a gamma. By default they suit the pixels that are shown.
    title
        In place of the model, date and pixel size.
    ax
        Axes to draw on, which are then returned in place of a new figure.
    """
    place = Place(centre, width_m)
    shown = _one_date(as_series(cube, bands), time, place)
    ground = frame(shown, bands, place, _WINDOW_PX)
    view = read(shown, bands, ground)
    rgba = to_rgba(view.values[0], stretch_for(stretch, view.values))
    title = "\n".join(filter(None, [_caption(shown, bands) if title is None else title, ground.note]))
    if ax is not None:
        as_map(ax, ground.grid)
        draw(ax, rgba, view.grid, title)
        return ax
    picture, axes = panels(ground.grid, 1, 1, 7.3, extra=0.2 * bool(ground.note))
    draw(axes[0, 0], rgba, view.grid, title)
    return picture


@dataclass(frozen=True)
class Side:
    rgba: NDArray[np.uint8]
    grid: Grid
    label: str


def two_sides(
    after: Image,
    before: Image,
    time: Date | None,
    bands: Sequence[str],
    place: Place,
    stretch: Sequence[float] | None,
    labels: Sequence[str] | None,
) -> tuple[list[Side], Grid, str]:
    """Before and after, the ground that they are shown on, and a note. The finer one sets the date and the ground."""
    if labels is not None and (isinstance(labels, str) or len(labels) != 2):
        raise InputError(f"labels={labels!r} must be two texts, for the left and the right.")
    cubes = as_series(before, bands), as_series(after, bands)
    sizes = [Grid.of(cube).ground_m[0] for cube in cubes]
    coarse, fine = cubes[::-1] if sizes[0] < 0.99 * sizes[1] else cubes
    fine = _one_date(fine, _only_date(coarse) if time is None and _is_dated(fine) else time, place)
    coarse = _one_date(coarse, (_only_date(fine) or time) if _is_dated(coarse) else None, place)
    ground = frame(fine, bands, place, _WINDOW_PX, sharp=True)
    views = [read(cube, bands, ground) for cube in (coarse, fine)]
    note = ground.note
    if len({unit_of(view.values) for view in views} - {None}) > 1 and stretch is None:
        stretches = [shared_stretch(view.values) for view in views]
        note = "\n".join(filter(None, [note, "The units differ, so each image has its own stretch"]))
    else:
        stretches = [stretch_for(stretch, *(view.values for view in views))] * 2
    labels = [_caption(cube, bands) for cube in (coarse, fine)] if labels is None else labels
    sides = zip(views, stretches, labels, strict=True)
    return [Side(to_rgba(view.values[0], own), view.grid, str(label)) for view, own, label in sides], ground.grid, note


def compare(
    after: Image,
    before: Image,
    *,
    time: Date | None = None,
    bands: Sequence[str] = TRUE_COLOUR,
    centre: Point | None = None,
    width_m: float | None = None,
    stretch: Sequence[float] | None = None,
    labels: Sequence[str] | None = None,
    title: str | None = None,
) -> Picture:
    """Two images side by side with one stretch, on a window small enough to show every pixel.

    ``before`` is on the left, unless it is the finer one, and shows its date nearest to the other's. ``labels`` name
    the left and the right. The other options are those of :func:`image`.
    """
    sides, ground, note = two_sides(after, before, time, bands, Place(centre, width_m), stretch, labels)
    picture, axes = panels(ground, 1, 2, 5.8, title, note)
    for panel, side in zip(axes[0], sides, strict=True):
        draw(panel, side.rgba, side.grid, side.label)
    return picture
