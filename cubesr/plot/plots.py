"""``cube.sr.plot``: pictures of one date, of two images, of a series and of a stable mask."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from numpy.typing import NDArray

from cubesr.core.bands import SCL, get_band_role
from cubesr.core.cube import INFERRED, MISSING, OBSERVED, SOURCE, normalise_cube
from cubesr.core.grid import Grid
from cubesr.core.scl import shows_ground
from cubesr.core.times import Date
from cubesr.errors import InputError
from cubesr.imaging.stretch import Stretch, fit_stretch, guess_full_scale, to_rgba
from cubesr.plot import timeline
from cubesr.plot.figure import NO_DATA, Picture, add_legend, colour_classes, draw, format_map_axes, make_map_panels
from cubesr.plot.slider import Panel, Slider, render_slider
from cubesr.plot.summary import is_stable_mask
from cubesr.plot.view import (
    PANEL_PX,
    CubeLike,
    Point,
    Viewport,
    as_series,
    choose_extent,
    describe_pixel,
    find_step,
    find_window_covering,
    format_day,
    label_with_day_shown,
    pick_series_steps,
    read_view,
    sample_evenly,
    select_date,
)
from cubesr.sensors import RGB, TEN_BANDS

_WINDOW_PX, _MAX_PAIRS = 800, 6
_MASK_COLOURS = {1: "#0072b2", 0: "#f5c242"}
_STABLE, _UNSTABLE = ({"facecolor": colour} for colour in _MASK_COLOURS.values())
_SOURCES = {OBSERVED: ("observed", "#009e73"), INFERRED: ("inferred", "#e69f00")}


class Plots:
    """Pictures of a cube or a result. Call it for true colour, or use one of its methods."""

    def __init__(self, cube: CubeLike) -> None:
        self._cube = cube

    def __call__(self, **options: Any) -> Picture | Axes:
        """:meth:`image`, or :meth:`stable` of a stable mask."""
        return self.stable(**options) if is_stable_mask(normalise_cube(self._cube)) else self.image(**options)

    def __repr__(self) -> str:
        methods = ", ".join(f".{name}()" for name in vars(Plots) if not name.startswith("_"))
        return f"<cubesr pictures: call it for true colour, or {methods}>"

    def false_colour(self, **options: Any) -> Picture | Axes:
        """:meth:`image` of nir, red and green, in which plants are red.

        Returns
        -------
        Picture or matplotlib.axes.Axes

        Raises
        ------
        InputError
            As for :meth:`image`.

        Examples
        --------
        >>> from cubesr import demo
        >>> demo.make_cube().sr.plot.false_colour().savefig("plants.png")
        """
        return self.image(bands=("nir", "red", "green"), **options)

    def swir(self, **options: Any) -> Picture | Axes:
        """:meth:`image` of swir22, nir08 and red, in which plants are green, water is dark and burnt ground is red.

        swir16 and nir stand in for a band that the cube lacks.

        Returns
        -------
        Picture or matplotlib.axes.Axes

        Raises
        ------
        InputError
            As for :meth:`image`.

        Examples
        --------
        >>> from cubesr import demo
        >>> demo.make_cube(bands="all").sr.plot.swir().savefig("swir.png")
        """
        cube = normalise_cube(self._cube)
        swir = "swir16" if "swir16" in cube and "swir22" not in cube else "swir22"
        return self.image(bands=(swir, "nir08" if "nir08" in cube else "nir", "red"), **options)

    def image(
        self,
        *,
        time: Date | None = None,
        bands: Sequence[str] = RGB,
        centre: Point | None = None,
        width_m: float | None = None,
        stretch: Sequence[float] | None = None,
        title: str | None = None,
        ax: Axes | None = None,
    ) -> Picture | Axes:
        """Draw one date in colour. Of a large lazy cube, only a window is computed, and the title says so.

        Parameters
        ----------
        time : str or datetime, optional
            A day, month or year. If it has no image, the nearest is shown. By default, a clear one near the middle.
        bands : sequence of str
            The three bands to show as red, green and blue, as ``("swir16", "nir", "blue")`` or by their numbers.
        centre : (float, float), optional
            Where to look, as (longitude, latitude) or (x, y) in the cube's CRS.
        width_m : float, optional
            The side of the window.
        stretch : sequence of float, optional
            The values of black and white, and optionally a gamma. By default they suit the pixels that are shown.
        title : str, optional
            In place of the model, date and pixel size.
        ax : matplotlib.axes.Axes, optional
            Axes to draw on.

        Returns
        -------
        Picture or matplotlib.axes.Axes
            A new figure, or ``ax``.

        Raises
        ------
        InputError
            If the cube lacks a band or the place, or the picture needs too much computing.

        Examples
        --------
        >>> from cubesr import demo
        >>> demo.make_cube().sr.plot.image(time="2023-06-20").savefig("town.png")
        """
        viewport, bands = Viewport(centre, width_m), _to_roles(bands)
        image = select_date(as_series(self._cube, bands), time, viewport)
        extent = choose_extent(image, bands, viewport, _WINDOW_PX)
        view = read_view(image, bands, extent)
        rgba = to_rgba(view.values[0], _resolve_stretch(stretch, view.values))
        title = "\n".join(filter(None, [_caption(image, bands) if title is None else title, extent.note]))
        if ax is not None:
            format_map_axes(ax, extent.grid)
            draw(ax, rgba, view.grid, title)
            return ax
        picture, axes = make_map_panels(extent.grid, 1, 1, 7.3, extra=0.2 * bool(extent.note))
        draw(axes[0, 0], rgba, view.grid, title)
        return picture

    def compare(
        self,
        before: CubeLike,
        *,
        time: Date | None = None,
        bands: Sequence[str] = RGB,
        centre: Point | None = None,
        width_m: float | None = None,
        stretch: Sequence[float] | None = None,
        labels: Sequence[str] | None = None,
        title: str | None = None,
    ) -> Picture:
        """Draw two images side by side with one stretch, on a window small enough to show every pixel.

        Parameters
        ----------
        before : xarray.Dataset or xarray.DataArray
            The other image. It is on the left, unless it is the finer one, at its date nearest to the finer one's.
        labels : (str, str), optional
            The names of the left and the right.
        time, bands, centre, width_m, stretch, title : optional
            As for :meth:`image`.

        Returns
        -------
        Picture

        Raises
        ------
        InputError
            As for :meth:`image`, and if the images differ in CRS or do not overlap.

        Examples
        --------
        >>> from cubesr import demo
        >>> cube = demo.make_cube()
        >>> fine = cube.sr.upscale("bicubic", target=demo.TARGET)
        >>> fine.sr.plot.compare(cube).savefig("before-after.png")
        """
        panels, grid, note = _read_pair(self._cube, before, time, bands, Viewport(centre, width_m), stretch, labels)
        picture, axes = make_map_panels(grid, 1, 2, 5.8, title, note)
        for ax, panel in zip(axes[0], panels, strict=True):
            draw(ax, *panel)
        return picture

    def slider(
        self,
        before: CubeLike,
        *,
        time: Date | None = None,
        bands: Sequence[str] = RGB,
        centre: Point | None = None,
        width_m: float | None = None,
        stretch: Sequence[float] | None = None,
        labels: Sequence[str] | None = None,
        title: str | None = None,
    ) -> Slider:
        """Lay the images of :meth:`compare` over each other, with a line to drag.

        Parameters
        ----------
        before : xarray.Dataset or xarray.DataArray
            The other image.
        time, bands, centre, width_m, stretch, labels, title : optional
            As for :meth:`compare`.

        Returns
        -------
        Slider

        Raises
        ------
        InputError
            As for :meth:`compare`.

        Examples
        --------
        >>> from cubesr import demo
        >>> cube = demo.make_cube()
        >>> fine = cube.sr.upscale("bicubic", target=demo.TARGET)
        >>> fine.sr.plot.slider(cube).save("before-after.html").name
        'before-after.html'
        """
        viewport = Viewport(centre, width_m)
        (left, right), grid, note = _read_pair(self._cube, before, time, bands, viewport, stretch, labels)
        return render_slider(left, right, grid, title, note)

    @wraps(timeline.revisits)
    def revisits(self, *args: Any, **options: Any) -> Picture:
        return timeline.revisits(self._cube, *args, **options)

    def stable(
        self,
        over: CubeLike | None = None,
        *,
        bands: Sequence[str] = RGB,
        centre: Point | None = None,
        width_m: float | None = None,
        stretch: Sequence[float] | None = None,
        title: str | None = None,
    ) -> Picture:
        """Draw up to six pairs of a result of ``stable_mask``.

        Parameters
        ----------
        over : xarray.Dataset or xarray.DataArray, optional
            The cube that it was made from. Each pair is then beside its two dates, and no data is told from change.
        bands, centre, width_m, stretch, title : optional
            As for :meth:`image`.

        Returns
        -------
        Picture

        Raises
        ------
        InputError
            As for :meth:`image`, and if this is no stable mask, or ``over`` is not what it was made from.

        Examples
        --------
        >>> from cubesr import demo
        >>> pair = demo.make_cube().isel(time=slice(2))
        >>> pair.sr.stable_mask().sr.plot.stable(pair).savefig("stable.png")
        """
        viewport, masks, bands = Viewport(centre, width_m), normalise_cube(self._cube), _to_roles(bands)
        if not is_stable_mask(masks):
            raise InputError(f"This holds {list(masks)}, and no stable mask. Call `cube.sr.stable_mask().sr.plot()`.")
        if "pair" not in masks.dims:
            masks = masks.expand_dims("pair")
        total = masks.sizes["pair"]
        masks = masks.transpose("pair", "y", "x").isel(pair=sample_evenly(total, _MAX_PAIRS))
        dates = np.column_stack([np.atleast_1d(masks[name].values) for name in ("first", "second")])
        extent = choose_extent(masks, ["stable"], viewport, PANEL_PX)
        lines = title, f"{len(dates)} of {total} pairs" if total > len(dates) else ""
        if over is None:
            view, rows = read_view(masks, [], extent, PANEL_PX, "stable"), -(-len(dates) // 3)
            picture, axes = make_map_panels(
                extent.grid, rows, -(-len(dates) // rows), 4, *lines, extent.note, extra=0.35
            )
            for ax, layer, pair in zip(axes.flat, view.classes, dates, strict=False):
                draw(ax, colour_classes(layer, _MASK_COLOURS), view.grid, " and ".join(map(format_day, pair)))
            for ax in axes.flat[len(dates) :]:
                ax.remove()
            add_legend(picture, {"stable": _STABLE, "not stable, or no data": _UNSTABLE})
            return picture

        cube, days = as_series(over, bands), np.unique(dates)
        if not np.isin(days, cube["time"].values).all() or describe_pixel(Grid.of(cube)) != describe_pixel(extent.grid):
            raise InputError(
                "over= has other pixels or dates than the mask. Give the cube that the mask was made from."
            )
        cube, scl = cube.isel(time=[find_step(cube, day, viewport) for day in days]), SCL if SCL in cube else None
        ys, xs = find_window_covering(Grid.of(cube), Grid.of(masks))
        if not extent.note:  # the mask may be in memory, and the cube not
            extent = choose_extent(cube.isel(y=ys, x=xs), bands, viewport, PANEL_PX)
        view, images = read_view(masks, [], extent, PANEL_PX, "stable"), read_view(cube, bands, extent, PANEL_PX, scl)
        valid = np.asarray(np.isfinite(images.values).all(1)) & (shows_ground(images.classes) if scl else True)
        shared = _resolve_stretch(stretch, images.values)
        picture, axes = make_map_panels(extent.grid, len(dates), 3, 3.6, *lines, extent.note, extra=0.35)
        for row, layer, steps in zip(axes, view.classes, np.searchsorted(days, dates), strict=True):
            for ax, step in zip(row[:2], steps, strict=True):
                draw(ax, to_rgba(images.values[step], shared), images.grid, format_day(days[step]))
            rgba = colour_classes(np.where(valid[steps].all(0), layer, np.nan), _MASK_COLOURS)
            draw(row[2], rgba, view.grid, "Stable mask")
        add_legend(picture, {"stable": _STABLE, "not stable": _UNSTABLE, "no data" + ", or cloud" * bool(scl): NO_DATA})
        return picture

    def years(
        self,
        *,
        times: Sequence[Date] | None = None,
        bands: Sequence[str] = RGB,
        centre: Point | None = None,
        width_m: float | None = None,
        stretch: Sequence[float] | None = None,
        title: str | None = None,
    ) -> Picture:
        """Draw up to eight dates with one stretch, and under each the ``source`` of a result of ``fill_gaps``.

        Parameters
        ----------
        times : sequence of str or datetime, optional
            The days, months or years to show. By default all dates, or of a longer series one clear date a year.
        bands, centre, width_m, stretch, title : optional
            As for :meth:`image`.

        Returns
        -------
        Picture

        Raises
        ------
        InputError
            As for :meth:`image`, and if ``times`` is not a list of one to eight dates.

        Examples
        --------
        >>> from cubesr import demo
        >>> demo.make_cube().sr.plot.years(times=["2023-06-15", "2023-06-20"]).savefig("series.png")
        """
        viewport, series = Viewport(centre, width_m), as_series(self._cube, bands := _to_roles(bands))
        steps, layer = pick_series_steps(series, times, viewport), SOURCE if SOURCE in series else None
        images = series.isel(time=steps)
        extent = choose_extent(images, [*bands, *filter(None, [layer])], viewport, PANEL_PX)
        view = read_view(images, bands, extent, PANEL_PX, layer)
        count = f"{len(steps)} of {series.sizes['time']} dates" if len(set(steps)) < series.sizes["time"] else ""
        columns = len(steps) if layer or len(steps) <= 5 else -(-len(steps) // 2)
        rows, side = 2 if layer or columns < len(steps) else 1, min(4.5, 14 / columns)
        lines, shared = (title, count, extent.note), _resolve_stretch(stretch, view.values)
        picture, axes = make_map_panels(extent.grid, rows, columns, side, *lines, extra=0.1 * bool(layer))
        for ax, values, time in zip(axes.flat, view.values, images["time"].values, strict=False):
            draw(ax, to_rgba(values, shared), view.grid, format_day(time))
        if layer is None:
            for ax in axes.flat[len(steps) :]:
                ax.remove()
        else:
            _draw_sources(picture, axes[1], view.classes, view.grid)
        return picture


def _to_roles(bands: Sequence[str]) -> Sequence[str]:
    """As ``normalise_cube`` names them."""
    return bands if isinstance(bands, str) else [get_band_role(name, roles=TEN_BANDS) or name for name in bands]


def _draw_sources(picture: Picture, axes: Sequence[Axes], sources: NDArray[Any], grid: Grid) -> None:
    present = np.unique(np.nan_to_num(sources)).astype(int).tolist()
    years = [value for value in present if value not in (MISSING, *_SOURCES)]
    shades = colormaps["BuPu"](np.linspace(0.4, 0.95, len(years)))
    kinds = _SOURCES | {year: (f"borrowed from {year}", shade) for year, shade in zip(years, shades, strict=True)}
    for ax, classes in zip(axes, sources, strict=True):
        draw(ax, colour_classes(classes, {value: colour for value, (_, colour) in kinds.items()}), grid)
    entries = {label: {"facecolor": colour} for value, (label, colour) in kinds.items() if value in present}
    add_legend(picture, entries | ({"missing": NO_DATA} if MISSING in present else {}))


def _resolve_stretch(given: Sequence[float] | None, *images: NDArray[Any]) -> Stretch:
    if given is None:
        return fit_stretch(*images)
    values = np.asarray(given)
    is_numbers = values.shape in ((2,), (3,)) and values.dtype.kind in "iuf"
    if not (is_numbers and -np.inf < values[0] < values[1] < np.inf):
        raise InputError(f"stretch={given!r} must be the values of black and of white, such as (0, 0.3).")
    stretch = Stretch(*values.tolist())
    return stretch._replace(gamma=1) if len(values) == 2 and guess_full_scale(*images) == 255 else stretch


def _caption(image: xr.Dataset, bands: Sequence[str]) -> str:
    origin = "gaps filled" if SOURCE in image else image.attrs.get("model")
    colours = "" if tuple(bands) == RGB else "/".join(bands)
    facts = origin, format_day(image["time"].values[0]), describe_pixel(Grid.of(image)), colours
    return ", ".join(str(fact) for fact in facts if fact)


def _is_dated(cube: xr.Dataset) -> bool:
    return not np.isnat(cube["time"].values[0])


def _get_single_date(cube: xr.Dataset) -> str | None:
    return str(cube["time"].values[0]) if _is_dated(cube) and cube.sizes["time"] == 1 else None


def _read_pair(
    after: CubeLike,
    before: CubeLike,
    time: Date | None,
    bands: Sequence[str],
    viewport: Viewport,
    stretch: Sequence[float] | None,
    labels: Sequence[str] | None,
) -> tuple[list[Panel], Grid, str]:
    """The left and the right panel, their shared extent, and a note. The finer image sets the date and the extent."""
    if labels is not None and (isinstance(labels, str) or len(labels) != 2):
        raise InputError(f"labels={labels!r} must be two texts, for the left and the right.")
    bands = _to_roles(bands)
    cubes = as_series(before, bands), as_series(after, bands)
    sizes = [Grid.of(cube).ground_m[0] for cube in cubes]
    coarse, fine = cubes[::-1] if sizes[0] < 0.99 * sizes[1] else cubes
    fine = select_date(fine, _get_single_date(coarse) if time is None and _is_dated(fine) else time, viewport)
    extent = choose_extent(fine, bands, viewport, _WINDOW_PX, full_resolution=True)
    shown = label_with_day_shown(fine, extent)
    coarse = select_date(coarse, (_get_single_date(shown) or time) if _is_dated(coarse) else None, viewport)
    views, note = [read_view(cube, bands, extent) for cube in (coarse, fine)], extent.note
    if len({guess_full_scale(view.values) for view in views} - {None}) > 1 and stretch is None:
        stretches = [fit_stretch(view.values) for view in views]
        note = "\n".join(filter(None, [note, "The units differ, so each image has its own stretch"]))
    else:
        stretches = [_resolve_stretch(stretch, *(view.values for view in views))] * 2
    labels = [_caption(cube, bands) for cube in (coarse, shown)] if labels is None else labels
    sides = zip(views, stretches, labels, strict=True)
    return [Panel(to_rgba(view.values[0], own), view.grid, str(label)) for view, own, label in sides], extent.grid, note
