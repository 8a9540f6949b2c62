"""Figures of maps: georeferenced panels, with stripes where there is no data."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from cubesr.core.grid import Grid
from cubesr.plot.view import describe_crs, get_extent

# No data is transparent, and lies on stripes of these two colours.
_STRIPES = "#f2f2f2", "#9a9a9a"
NO_DATA_CSS = f"background:repeating-linear-gradient(135deg,{_STRIPES[0]} 0 6px,{_STRIPES[1]} 6px 7px)"
NO_DATA: dict[str, Any] = {"facecolor": _STRIPES[0], "edgecolor": _STRIPES[1], "hatch": "////", "linewidth": 0}


class Picture(Figure):
    """A matplotlib figure that pyplot does not hold, so a notebook shows it once and nothing needs closing."""

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png")
        return file.getvalue()

    def show(self, warn: bool = True) -> None:
        """Show it through pyplot: in a window, or in the middle of a notebook's cell."""
        from matplotlib import pyplot

        pyplot.figure(FigureClass=lambda **_: self)  # type: ignore[arg-type]
        pyplot.show()


class _InnerTicks(MaxNLocator):
    """As many ticks as long labels leave room for, and none at the corners, where two axes' labels would meet."""

    def tick_values(self, vmin: float, vmax: float) -> list[float]:
        axis: Any = self.axis
        inches = getattr(axis.axes.bbox, "width" if axis.axis_name == "x" else "height") / axis.figure.dpi
        self.set_params(nbins=min(max(int(inches / 0.75), 1), 6), min_n_ticks=1)
        margin = 0.08 * (vmax - vmin)
        return [tick for tick in super().tick_values(vmin, vmax) if vmin + margin < tick < vmax - margin]


def make_picture(width: float, height: float, *lines: str | None) -> Picture:
    """A figure of this many inches, and more for the lines of its title."""
    title = [line for line in lines if line]
    picture = Picture(figsize=(width, height + 0.25 * len(title)), dpi=110, layout="compressed")
    if title:
        picture.suptitle("\n".join(title), fontsize=11, parse_math=False)
    return picture


def make_map_panels(
    grid: Grid, rows: int, columns: int, side: float, *lines: str | None, extra: float = 0
) -> tuple[Picture, Any]:
    """A figure with (rows, columns) maps that zoom together, whose longer side is ``side`` inches."""
    size = np.multiply(grid.shape, grid.ground_m)
    height, width = np.maximum(side * size / size.max(), side / 3)
    picture = make_picture(max(columns * width + 0.8, 6.8), rows * (height + 0.3) + 0.5 + extra, *lines)
    panels = picture.subplots(rows, columns, squeeze=False, sharex=True, sharey=True)
    for axes in panels.flat:
        format_map_axes(axes, grid)
        axes.label_outer(remove_inner_ticks=True)
    return picture, panels


def format_map_axes(axes: Axes, grid: Grid) -> None:
    """Give ``axes`` the coordinates of ``grid``, north up."""
    left, right, bottom, top = get_extent(grid)
    height_m, width_m = grid.ground_m
    axes.set(xlim=sorted((left, right)), ylim=sorted((bottom, top)))
    axes.set_aspect(abs(height_m / grid.transform.e * grid.transform.a / width_m))
    axes.add_patch(Rectangle((0, 0), 1, 1, transform=axes.transAxes, zorder=-1, **NO_DATA))
    x, y = ("Easting", "Northing") if grid.crs.is_projected else ("Longitude", "Latitude")
    axes.set_xlabel(f"{x}, {describe_crs(grid)}", fontsize=8, color="0.35")
    axes.set_ylabel(y, fontsize=8, color="0.35")
    axes.ticklabel_format(style="plain", useOffset=False)
    axes.tick_params(labelsize=8, colors="0.35")
    axes.tick_params("y", labelrotation=90)
    for label in axes.get_yticklabels():
        label.set_verticalalignment("center")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(_InnerTicks(steps=[1, 2, 2.5, 5, 10]))


def draw(axes: Axes, rgba: NDArray[np.uint8], grid: Grid, title: str | None = None) -> None:
    """Draw an image on map axes, at the coordinates of its grid."""
    smoothing = "antialiased" if max(grid.shape) > 600 else "nearest"
    axes.imshow(rgba, extent=get_extent(grid), origin="upper", aspect=axes.get_aspect(), interpolation=smoothing)
    if title:
        axes.set_title(title, fontsize=10, parse_math=False)


def add_legend(picture: Figure, entries: Mapping[str, Mapping[str, Any]]) -> None:
    """Each entry is a label and the style of its patch."""
    handles = [Patch(label=label, **style) for label, style in entries.items()]
    picture.legend(handles=handles, loc="outside lower center", ncols=min(len(handles), 6), frameon=False, fontsize=9)


def colour_classes(classes: NDArray[Any], colours: dict[int, Any]) -> NDArray[np.uint8]:
    """Classes (y, x) as bytes (y, x, 4), transparent where they have no colour."""
    rgba = np.zeros((*classes.shape, 4), np.uint8)
    for value, colour in colours.items():
        rgba[classes == value] = np.rint(255 * to_rgba_array(colour)[0])
    return rgba


def to_data_uri(rgba: NDArray[np.uint8]) -> str:
    """Bytes (y, x, 3 or 4) as a PNG for the ``src`` of an ``img``. Give that the style ``NO_DATA_CSS``."""
    imsave(file := io.BytesIO(), rgba, format="png", origin="upper")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
