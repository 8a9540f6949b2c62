"""The coarse image that a sharp one was made from."""

import json
from collections.abc import Sequence
from dataclasses import replace

import dask.array as da
import numpy as np
import xarray as xr

from cubesr.blocks.graph import Call
from cubesr.blocks.windows import slice_cube
from cubesr.core.bands import with_scl
from cubesr.core.cube import SCL, as_cube_of_white
from cubesr.core.dates import Date, parse_date
from cubesr.core.grid import Grid, Window, full_window
from cubesr.core.values import white_for
from cubesr.errors import InputError
from cubesr.metrics.scene import HIDDEN, Scene
from cubesr.revisits.mosaic import Stack
from cubesr.revisits.plan import plan_selection
from cubesr.sensors import BANDS


def shown(
    cube: xr.Dataset,
    image: xr.Dataset,
    bands: Sequence[str],
    target: Date | None,
    data_range: float | None,
    ground: tuple[Window, Window],
) -> Scene:
    """What ``cube`` gave for one date of ``image``, on the ``ground`` of each that they share.

    It is masked by ``target_hidden``, the selection's as well as the image's.
    """
    coarse, (ys, xs) = _selected(cube, image, bands, target, data_range).part(ground[0]), ground[1]
    if HIDDEN not in image:
        return coarse
    scale = (ys.stop - ys.start) // coarse.shape[0]
    hidden = image[HIDDEN].variable.isel(y=slice(ys.start, ys.stop, scale), x=slice(xs.start, xs.stop, scale)) != 0
    hidden = hidden | (coarse.layers[HIDDEN].variable != 0) if HIDDEN in coarse.layers else hidden
    return replace(coarse, layers=coarse.layers.assign({HIDDEN: hidden}))


def _selected(
    cube: xr.Dataset, image: xr.Dataset, bands: Sequence[str], target: Date | None, data_range: float | None
) -> Scene:
    yearly = "has_coarse_image" in image.coords  # made by fill_gaps
    if "revisit" in cube.dims:
        return Scene.of(cube.isel(revisit=0), bands, [HIDDEN])
    if "time" not in cube.dims:
        return Scene.of(cube, bands, [SCL, HIDDEN])
    if cube.sizes["time"] == 1 and not yearly:
        return Scene.of(cube.isel(time=0), bands)

    read = [*(band for band in BANDS if band in cube), *(band for band in bands if band not in BANDS)]
    options = json.loads(image.attrs.get("cubesr_options", "{}"))
    cube, white = as_cube_of_white(cube, read, options.get("white") or _white(cube, read, data_range))
    day = _day(image, options.get("target"), target)
    if yearly and day is not None:
        days = cube["time"].values.astype("M8[D]")
        if not len(steps := np.flatnonzero(days.astype("M8[Y]") == day.astype("M8[Y]"))):
            nothing = da.full((cube.sizes["y"], cube.sizes["x"]), np.nan, dtype=np.float32)
            return Scene.of(xr.Dataset(dict.fromkeys(bands, (("y", "x"), nothing))), bands)
        cube = slice_cube(cube, with_scl(read, cube), steps.tolist(), full_window(Grid.of(cube).shape))
        day = np.clip(day, days[steps].min(), days[steps].max())
    anchor = None if yearly else options.get("geometry")
    plan = plan_selection(cube, read, n=1, targets=None if day is None else [day], geometry=anchor, key=white)
    layers = xr.Dataset({HIDDEN: plan.quality(plan.block_px, 1)[HIDDEN]})
    for band in bands:
        calls: dict[tuple[int, ...], Call] = {
            i: (_band, ref, read.index(band), white) for i, ref in plan.stacks.items()
        }
        layers[band] = ("time", "y", "x"), plan.graph.array(band, calls, plan.chunks(plan.block_px, 1), np.float32)
    return Scene.of(layers.isel(time=0), bands, [HIDDEN])


def _white(cube: xr.Dataset, bands: Sequence[str], data_range: float | None) -> float | None:
    """Selection judges brightness in reflectance. None leaves it to the type of the values."""
    if data_range is not None:
        return data_range if white_for(data_range) != 1 else None
    levels = (Scene.of(cube.isel(time=step), bands).level for step in range(cube.sizes["time"]))
    level = next(filter(np.isfinite, levels), 0) if all(cube[band].chunks is None for band in bands) else 0
    return 255 if white_for(level) == 255 else None


def _day(image: xr.Dataset, recorded: object, target: Date | None) -> np.datetime64 | None:
    """None for the day that ``upscale`` chooses by itself."""
    if target is not None:
        return parse_date(target)
    if "time" in image.coords and image["time"].dtype.kind == "M":
        return None if image["time"].chunks is not None else parse_date(image["time"].values[()])
    if isinstance(recorded, str):
        return parse_date(recorded)
    raise InputError("The image has no date, and the cube has several. Say which it shows: target='2023-06-15'.")


def _band(stack: Stack, number: int, white: float) -> np.ndarray:
    return stack.images[:, number] * np.float32(white)
