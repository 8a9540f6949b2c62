"""The coarse image that a result was made from, and the result's difference from it through the sensor's PSF."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_

import dask.array as da
import numpy as np
import xarray as xr

from cubesr.blocks.graph import Call
from cubesr.blocks.passes import BlockPass, BlockWindows, LazyObject, Results, apply_lazily
from cubesr.core.bands import SCL
from cubesr.core.cube import prepare_display_series
from cubesr.core.grid import Grid, Window, scale_window, shape_of
from cubesr.core.radiometry import guess_white
from cubesr.core.times import parse_date
from cubesr.errors import InputError
from cubesr.imaging import Image
from cubesr.imaging.coarse import find_padding, restore_pixels
from cubesr.imaging.filters import SUBPIXEL_REACH_PX
from cubesr.imaging.psf import degrade
from cubesr.metrics.fidelity import sum_and_count, sum_magnitudes, to_mean
from cubesr.metrics.inputs import HIDDEN, MaskedImage, check_same_unit
from cubesr.resources import limit_threads
from cubesr.revisits.mosaic import Stack
from cubesr.revisits.plan import plan_selection
from cubesr.revisits.targets import TargetLike, days_from, parse_target
from cubesr.sensors import BANDS_20M, RGBN, SENTINEL2

_CHUNK_PX = 512
_DAYS = "days_from_target"
_COARSE_MARGIN_PX = 2 * SUBPIXEL_REACH_PX + 2  # the PSF's reach, from a block that a window cuts through


def rebuild_coarse_image(
    cube: xr.Dataset,
    image: xr.Dataset,
    bands: Sequence[str],
    target: TargetLike | None,
    data_range: float | None,
    overlap: tuple[Window, Window],
) -> MaskedImage:
    """What ``cube`` gave for one date of ``image``, on the ``overlap`` of the two, without what stood in for clouds."""
    window, (ys, xs) = overlap
    scale = (ys.stop - ys.start) // shape_of(window)[0]
    centres = image.isel(y=slice(ys.start, ys.stop, scale), x=slice(xs.start, xs.stop, scale))
    hidden = [centres[HIDDEN].variable != 0] if HIDDEN in image else []
    time, yearly = _get_time(image), "has_coarse_image" in image.coords  # made by fill_gaps
    coarse_bands = tuple(band for band in bands if band in BANDS_20M and Grid.of(cube).resembles(SENTINEL2.pixel_m))

    if "revisit" in cube.dims or "time" not in cube.dims or (cube.sizes["time"] == 1 and not yearly):
        cube = cube.isel(revisit=0, time=0, missing_dims="ignore")
        coarse = MaskedImage.of(cube, bands, [SCL, HIDDEN]).crop(window)
        own = None if HIDDEN in cube else _get_time(cube)
        if hidden and _DAYS in image and time is not None and own is not None:  # it may be the stand-in itself
            hidden[0] = hidden[0] & (centres[_DAYS].variable != days_from(np.array(own), time))
    else:
        selection, has_image = _select_again(cube, image, bands, coarse_bands, target, data_range, yearly)
        coarse = MaskedImage.of(selection, bands, [HIDDEN] * has_image).crop(window)
        hidden = hidden if has_image else []
        if target is None and _DAYS in image:  # a user's mask, which is not recorded, may have changed the date
            hidden.append(centres[_DAYS].variable != selection[_DAYS].variable[window])
    hidden += [coarse.layers[HIDDEN].variable != 0] if HIDDEN in coarse.layers else []
    layers = coarse.layers.assign({HIDDEN: reduce(or_, hidden)}) if hidden else coarse.layers
    return replace(coarse, layers=layers, coarse_bands=coarse_bands)


def _select_again(
    cube: xr.Dataset,
    image: xr.Dataset,
    bands: Sequence[str],
    coarse_bands: Sequence[str],
    target: TargetLike | None,
    data_range: float | None,
    yearly: bool,
) -> tuple[xr.Dataset, bool]:
    """The first revisit by the image's recorded options, and whether the cube has any date in the target."""
    read = [*(band for band in RGBN if band in cube), *(band for band in bands if band not in RGBN)]
    options, time = json.loads(image.attrs.get("cubesr_options", "{}")), _get_time(image)
    cube, white = prepare_display_series(cube, read, options.get("white") or _infer_white(cube, read, data_range))
    times = cube["time"].values
    target = _recall_target(image, options.get("target"), times) if target is None else target
    if yearly and target is not None:
        day, days, options = parse_date(target), times.astype("M8[D]"), {}
        if not len(steps := np.flatnonzero(days.astype("M8[Y]") == day.astype("M8[Y]"))):
            nothing = da.full((cube.sizes["y"], cube.sizes["x"]), np.nan, dtype=np.float32)
            return xr.Dataset(dict.fromkeys([*bands, _DAYS], (("y", "x"), nothing))), False
        cube, target = cube.isel(time=steps), np.clip(day, days[steps].min(), days[steps].max())
    targets = None if target is None else [target]
    recorded = {key: options.get(key) for key in ("geometry", "max_days")}
    recorded["export_resampling"] = "none" if yearly else options.get("export_resampling", "auto")
    read = [band for band in read if band not in coarse_bands] or read
    plan = plan_selection(
        cube, read, n=1, targets=targets, detect_clouds=white == 1, coarse_bands=coarse_bands, key=white, **recorded
    )
    layers = xr.Dataset(plan.quality(plan.block_px, 1))
    if plan.targets and time is not None:  # a period of every= may be labelled by another day than its first
        layers[_DAYS] = layers[_DAYS] + days_from(plan.times.values, time)[0]
    for band in bands:
        place = band in coarse_bands, (plan.coarse_bands if band in coarse_bands else read).index(band)
        calls: dict[tuple[int, ...], Call] = {i: (_rescale_band, ref, *place, white) for i, ref in plan.stacks.items()}
        layers[band] = ("time", "y", "x"), plan.graph.array(band, calls, plan.chunks(plan.block_px, 1), np.float32)
    return layers.isel(time=0), all(each.days_outside(times).min() == 0 for each in plan.targets)


def _infer_white(cube: xr.Dataset, bands: Sequence[str], data_range: float | None) -> float | None:
    """Selection needs reflectance, so it must know the value of white. None leaves that to the dtype."""
    if data_range is not None:
        return data_range if guess_white(data_range) != 1 else None
    levels = (MaskedImage.of(cube.isel(time=step), bands).magnitude for step in range(cube.sizes["time"]))
    level = next(filter(np.isfinite, levels), 0) if all(cube[band].chunks is None for band in bands) else 0
    return 255 if guess_white(level) == 255 else None


def _get_time(image: xr.Dataset) -> np.datetime64 | None:
    """Of one step. None if it has none, or it is not computed yet."""
    time = image.coords.get("time")
    return time.values[()] if time is not None and time.dtype.kind == "M" and time.chunks is None else None


def _recall_target(image: xr.Dataset, recorded: str | list[str] | None, times: np.ndarray) -> TargetLike | None:
    """The day or the recorded period that one step of a result shows. None where ``upscale`` chooses by itself."""
    if (time := _get_time(image)) is not None:
        targets = [parse_target(each, times) for each in ([recorded] if isinstance(recorded, str) else recorded or [])]
        nearest = min(targets, key=lambda each: (each.time != time, each.days_outside(np.array(time))), default=None)
        return str(nearest) if nearest and nearest.period else time
    if "time" in image.coords and image["time"].dtype.kind == "M":
        return None
    if isinstance(recorded, str):
        return recorded
    raise InputError("The image has no date, and the cube has several. Say which it shows: target='2023-06-15'.")


def _rescale_band(stack: Stack, is_coarse: bool, number: int, white: float) -> np.ndarray:
    return (stack.coarse_revisits if is_coarse else stack.images)[:, number] * np.float32(white)


def score_inconsistency(image: MaskedImage, coarse: MaskedImage) -> tuple[LazyObject, da.Array]:
    """The scores, and the map. Computing the scores also checks the units."""
    check_same_unit(image.magnitude, coarse.magnitude, "cube")
    sums = partial(_sum_block, bands=np.array(image.bands), is_coarse=np.isin(image.bands, coarse.coarse_bands))
    blocks = BlockPass(sums, [image, coarse], margin=_COARSE_MARGIN_PX if coarse.coarse_bands else SUBPIXEL_REACH_PX)
    scores = apply_lazily(_to_scores, blocks.reduce("bands"), blocks.reduce("magnitudes"))
    return scores, blocks.assemble("map").rechunk(_CHUNK_PX)


def _sum_block(block: BlockWindows, image: Image, coarse: Image, bands: np.ndarray, is_coarse: np.ndarray) -> Results:
    scale, degraded = image.shape[1] // coarse.shape[1], np.empty_like(coarse)
    with limit_threads(block.tasks):
        if is_coarse.any():
            coarse = coarse.copy()
            coarse[is_coarse] = own = restore_pixels(coarse[is_coarse])
            degraded[is_coarse] = _degrade_to_blocks(image[is_coarse], own, bands[is_coarse].tolist())
            image = image[~is_coarse]
        if len(image):
            degraded[~is_coarse] = degrade(image, scale, bands[~is_coarse].tolist())
    degraded, coarse = degraded[:, *block.inner()], coarse[:, *block.inner()]
    differences = np.abs(degraded - coarse)
    overall = differences.mean(0)
    sums = sum_and_count(differences + 0 * overall)  # where every band has data
    return {"map": overall, "bands": sums, "magnitudes": sum_magnitudes(degraded, coarse)}


def _degrade_to_blocks(image: Image, like: Image, bands: list[str]) -> Image:
    """As ``degrade``, onto the blocks of 2 x 2 pixels in ``like``. NaN in those that its edges cut."""
    scale, degraded = image.shape[1] // like.shape[1], np.full_like(like, np.nan)
    ys, xs = (slice(cut[0], size - cut[1]) for cut, size in zip(find_padding(like), like.shape[1:], strict=True))
    if all(shape_of((ys, xs))):
        degraded[:, ys, xs] = (
            degrade(image[:, *scale_window((ys, xs), scale)], 2 * scale, bands).repeat(2, 1).repeat(2, 2)
        )
    return degraded


def _to_scores(bands: np.ndarray, magnitudes: np.ndarray) -> Results:
    image, cube = to_mean(magnitudes)
    check_same_unit(image, cube, "cube")
    return {"inconsistency": to_mean(bands).mean(), "band_inconsistency": to_mean(bands), "coarse_pixels": bands[1, 0]}
