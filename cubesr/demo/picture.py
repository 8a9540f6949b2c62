"""The before-and-after picture."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

_WHITE = 0.35


def before_and_after(before: xr.Dataset, after: xr.Dataset, *, title: str) -> Figure:
    """Two (y, x) images in true colour, with one stretch."""
    figure = Figure(figsize=(12, 6.6), dpi=110, layout="constrained")
    figure.suptitle(title)
    for axes, image, label in zip(figure.subplots(1, 2), (before, after), ("Input", "cubesr"), strict=True):
        rgb = image[["red", "green", "blue"]].to_dataarray().transpose("y", "x", ...).values
        axes.imshow(np.clip(np.nan_to_num(rgb) / _WHITE, 0, 1) ** 0.65, interpolation="nearest")
        axes.set_title(f"{label}, {image.rio.resolution()[0]:g} m")
        axes.set_axis_off()
    return figure
