"""The coarse image that a result was made from, and the result's difference from it through the sensor's PSF."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import dask.array as da
import numpy as np
import xarray as xr

from cubesr.blocks.graph import Call
from cubesr.blocks.passes import BlockPass, BlockWindows, LazyObject, Results, apply_lazily
from cubesr.core.bands import SCL
from cubesr.core.cube import as_cube_of_white
from cubesr.core.dates import Date, parse_date
from cubesr.core.grid import Window
from cubesr.core.radiometry import guess_white
from cubesr.errors import InputError
from cubesr.imaging import Image
from cubesr.imaging.psf import degrade
from cubesr.inference.resources import share_of_cores
from cubesr.metrics.fidelity import sum_and_count, sum_magnitudes, to_mean
from cubesr.metrics.inputs import HIDDEN, MaskedImage, check_same_unit
from cubesr.revisits.mosaic import Stack
from cubesr.revisits.plan import plan_selection
from cubesr.sensors import RGBN

_PSF_REACH_PX = 2
_CHUNK_PX = 512


def rebuild_coarse_image(
    cube: xr.Dataset,
    image: xr.Dataset,
    bands: Sequence[str],
    target: Date | None,
    data_range: float | None,
    overlap: tuple[Window, Window],
) -> MaskedImage:
    """What ``cube`` gave for one date of ``image``, on the ``overlap`` of the two.

    It is masked by ``target_hidden``, the selection's as well as the image's.
    """
    coarse, (ys, xs) = _select_shown_date(cube, image, bands, target, data_range).crop(overlap[0]), overlap[1]
    if HIDDEN not in image:
        return coarse
    scale = (ys.stop - ys.start) // coarse.shape[0]
    hidden = image[HIDDEN].variable.isel(y=slice(ys.start, ys.stop, scale), x=slice(xs.start, xs.stop, scale)) != 0
    hidden = hidden | (coarse.layers[HIDDEN].variable != 0) if HIDDEN in coarse.layers else hidden
    return replace(coarse, layers=coarse.layers.assign({HIDDEN: hidden}))


def _select_shown_date(
    cube: xr.Dataset, image: xr.Dataset, bands: Sequence[str], target: Date | None, data_range: float | None
) -> MaskedImage:
    yearly = "has_coarse_image" in image.coords  # made by fill_gaps
    if "revisit" in cube.dims:
        return MaskedImage.of(cube.isel(revisit=0), bands, [HIDDEN])
    if "time" not in cube.dims:
        return MaskedImage.of(cube, bands, [SCL, HIDDEN])
    if cube.sizes["time"] == 1 and not yearly:
        return MaskedImage.of(cube.isel(time=0), bands)

    read = [*(band for band in RGBN if band in cube), *(band for band in bands if band not in RGBN)]
    options = json.loads(image.attrs.get("cubesr_options", "{}"))
    cube, white = as_cube_of_white(cube, read, options.get("white") or _infer_white(cube, read, data_range))
    day = _resolve_day(image, options.get("target"), target)
    if yearly and day is not None:
        days = cube["time"].values.astype("M8[D]")
        if not len(steps := np.flatnonzero(days.astype("M8[Y]") == day.astype("M8[Y]"))):
            nothing = da.full((cube.sizes["y"], cube.sizes["x"]), np.nan, dtype=np.float32)
            return MaskedImage.of(xr.Dataset(dict.fromkeys(bands, (("y", "x"), nothing))), bands)
        cube = cube.isel(time=steps)
        day = np.clip(day, days[steps].min(), days[steps].max())
    anchor = None if yearly else options.get("geometry")
    plan = plan_selection(cube, read, n=1, targets=None if day is None else [day], geometry=anchor, key=white)
    layers = xr.Dataset({HIDDEN: plan.quality(plan.block_px, 1)[HIDDEN]})
    for band in bands:
        calls: dict[tuple[int, ...], Call] = {
            i: (_rescale_band, ref, read.index(band), white) for i, ref in plan.stacks.items()
        }
        layers[band] = ("time", "y", "x"), plan.graph.array(band, calls, plan.chunks(plan.block_px, 1), np.float32)
    return MaskedImage.of(layers.isel(time=0), bands, [HIDDEN])


def _infer_white(cube: xr.Dataset, bands: Sequence[str], data_range: float | None) -> float | None:
    """Selection needs reflectance, so it must know the value of white. None leaves that to the dtype."""
    if data_range is not None:
        return data_range if guess_white(data_range) != 1 else None
    levels = (MaskedImage.of(cube.isel(time=step), bands).magnitude for step in range(cube.sizes["time"]))
    level = next(filter(np.isfinite, levels), 0) if all(cube[band].chunks is None for band in bands) else 0
    return 255 if guess_white(level) == 255 else None


def _resolve_day(image: xr.Dataset, recorded: object, target: Date | None) -> np.datetime64 | None:
    """None for the day that ``upscale`` chooses by itself."""
    if target is not None:
        return parse_date(target)
    if "time" in image.coords and image["time"].dtype.kind == "M":
        return None if image["time"].chunks is not None else parse_date(image["time"].values[()])
    if isinstance(recorded, str):
        return parse_date(recorded)
    raise InputError("The image has no date, and the cube has several. Say which it shows: target='2023-06-15'.")


def _rescale_band(stack: Stack, number: int, white: float) -> np.ndarray:
    return stack.images[:, number] * np.float32(white)


def score_inconsistency(image: MaskedImage, coarse: MaskedImage) -> tuple[LazyObject, da.Array]:
    """The scores, and the map. Computing the scores also checks the units."""
    check_same_unit(image.magnitude, coarse.magnitude, "cube")
    blocks = BlockPass(partial(_sum_block, bands=image.bands), [image, coarse], margin=_PSF_REACH_PX)
    scores = apply_lazily(_to_scores, blocks.reduce("bands"), blocks.reduce("magnitudes"))
    return scores, blocks.assemble("map").rechunk(_CHUNK_PX)


def _sum_block(block: BlockWindows, image: Image, coarse: Image, bands: list[str]) -> Results:
    with share_of_cores(block.tasks):
        degraded = degrade(image, image.shape[1] // coarse.shape[1], bands)[:, *block.inner()]
    coarse = coarse[:, *block.inner()]
    differences = np.abs(degraded - coarse)
    overall = differences.mean(0)
    sums = sum_and_count(differences + 0 * overall)  # where every band has data
    return {"map": overall, "bands": sums, "magnitudes": sum_magnitudes(degraded, coarse)}


def _to_scores(bands: np.ndarray, magnitudes: np.ndarray) -> Results:
    image, cube = to_mean(magnitudes)
    check_same_unit(image, cube, "cube")
    return {"inconsistency": to_mean(bands).mean(), "band_inconsistency": to_mean(bands), "coarse_pixels": bands[1, 0]}
