"""The arguments of ``fill_gaps``, checked: its coarse cubes, their bands and models, and their place on the archive."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from cubesr.core.cube import match_type, normalise_cube, standardise_axes, suggest_band_names
from cubesr.core.grid import Grid, find_nesting, shape_of
from cubesr.core.radiometry import guess_white, looks_unscaled
from cubesr.core.variables import is_in_memory
from cubesr.errors import InputError, ModelError
from cubesr.gapfill.harmonise import choose_nested_grid, find_offset_nesting, find_overlap, resample_cube
from cubesr.inference.upscale import check_pixels
from cubesr.io.readers.landsat import translate_landsat
from cubesr.models import Model
from cubesr.models.registry import resolve_upscaler
from cubesr.sensors import LANDSAT_OLI, RGBN, SENTINEL2, TEN_BANDS

if TYPE_CHECKING:
    from cubesr.models.registry import ModelLike

Cubes = xr.Dataset | xr.DataArray | Sequence[xr.Dataset | xr.DataArray] | Mapping[str, xr.Dataset | xr.DataArray]

MAX_SCALE, MAX_DATES, MAX_CUBES = 40, 256, 8


class GivenCube(NamedTuple):
    name: str  # of its sensor
    original: Any
    dataset: xr.Dataset  # normalised


def sort_cubes(cube: Cubes, others: Cubes | None, *, rescale: bool) -> list[GivenCube]:
    """From the finest to the coarsest."""
    given = []
    for group in (cube, *([] if others is None else [others])):
        listed: Any = group if isinstance(group, list | tuple) else [group]
        for name, each in group.items() if isinstance(group, dict) else ((None, each) for each in listed):
            if not isinstance(each, xr.Dataset | xr.DataArray):
                raise InputError(f"A {type(each).__name__} is no cube. Give a Dataset, a DataArray or a list of them.")
            dataset = standardise_axes(each)
            if (translated := translate_landsat(dataset)) is not dataset:
                each = match_type(translated, each)  # type: ignore[type-var]
            grid = Grid.of(dataset := normalise_cube(translated, rescale=rescale))
            usual = SENTINEL2.name if grid.is_sentinel2 else f"{max(grid.ground_m):.3g} m"
            given.append(GivenCube(str(dataset.attrs.get("sensor", usual) if name is None else name), each, dataset))
    if not 0 < len(given) <= MAX_CUBES:
        raise InputError(f"There are {len(given)} coarse cubes. Give 1 to {MAX_CUBES}, one for each sensor.")
    return sorted(given, key=lambda each: round(max(Grid.of(each.dataset).ground_m), 2))


def find_shared_bands(cubes: Sequence[xr.Dataset], archive: xr.Dataset) -> list[str]:
    bands: list[str] = list(RGBN)
    for cube in cubes:
        if not (bands := [band for band in bands if band in cube and band in archive]):
            remedy = suggest_band_names(archive if set(RGBN) & set(cube) else cube)
            raise InputError(f"The cube has {list(cube)} and the archive {list(archive)}: no bands in common. {remedy}")
    if archive.sizes["time"] > MAX_DATES:
        raise InputError(f"The archive has {archive.sizes['time']} dates, and the limit is {MAX_DATES}. Select some.")
    if flat := [band for band in bands if set(archive.variables[band].dims) != {"time", "y", "x"}]:
        raise InputError(f"The archive's {flat} must have the dimensions (time, y, x).")
    return bands


def warn_of_other_bands(cubes: Sequence[xr.Dataset]) -> None:
    if others := [role for role in TEN_BANDS if role not in RGBN and any(role in cube for cube in cubes)]:
        message = f"fill_gaps gives red, green, blue and nir, and leaves out {others}. upscale gives Sentinel-2's ten."
        warnings.warn(message, stacklevel=4)


def find_white(cube: xr.Dataset, bands: Sequence[str]) -> float | None:
    """255 for floats in memory that span the range of bytes, and for lazy ones read from bytes. Otherwise None."""
    variables = [cube.variables[band] for band in bands if band in cube]
    if not all(map(is_in_memory, variables)):
        return 255 if all(_was_bytes(variable.encoding) for variable in variables) else None
    peak = max((np.fmax.reduce(variable.values, None) for variable in variables), default=0)
    is_display = guess_white(peak) == 255 and any(looks_unscaled(variable.values) for variable in variables)
    return 255 if is_display else None


def _was_bytes(encoding: Mapping[Any, Any]) -> bool:
    """Arithmetic drops an encoding, so it still describes the values."""
    return encoding.get("source_dtype", encoding.get("dtype")) == "uint8" and encoding.get("scale_factor", 1) == 1


def choose_models(
    model: ModelLike | None, cubes: Sequence[xr.Dataset], bands: Sequence[str], check_resolution: bool
) -> list[Model | None]:
    """The base model of each cube. A model that fits the pixels of only some is for those."""
    grids = [Grid.of(cube) for cube in cubes]
    if isinstance(model, str) and model == "auto":
        fits = [grid.is_sentinel2 and set(RGBN) <= set(cube) for grid, cube in zip(grids, cubes, strict=True)]
        return [resolve_upscaler("sen4x") if fit else None for fit in fits]
    if model is None:
        return [None] * len(cubes)
    base = resolve_upscaler(model)
    if lacking := [band for band in bands if band not in base.spec.bands]:
        raise ModelError(f"{base.name} does not upscale {lacking}. Drop them from the archive, or use another model.")
    fits = [not check_resolution or grid.resembles(base.spec.pixel_m or max(grid.ground_m)) for grid in grids]
    if not any(fits):
        check_pixels(base, grids[0])
    return [base if fit or not any(fits) else None for fit in fits]


def snap_to_pixel(position: float) -> int:
    """Unlike ``round``, it takes every half the same way."""
    return math.floor(position + 0.5)


def nest_cube(
    cube: xr.Dataset, bands: Sequence[str], fine: Grid, *, is_alone: bool
) -> tuple[xr.Dataset, int, tuple[float, float]]:
    """The part of ``cube`` that the archive covers, the scale between them, and its corner in the archive's pixels.

    Only a lone cube must nest as it is, and Landsat never: its corners are not on Sentinel-2's, which may be the
    archive. Resampling aliased pixels costs much of their detail, so it is the last resort.
    """
    coarse = Grid.of(cube)
    corner: tuple[float, float]
    if is_alone and not coarse.resembles(LANDSAT_OLI.pixel_m):
        scale, corner = find_nesting(coarse, fine)
    elif nesting := find_offset_nesting(coarse, fine):
        scale, corner = nesting
    else:
        cube = resample_cube(cube, bands, coarse := choose_nested_grid(coarse, fine))
        scale, corner = find_nesting(coarse, fine)
    if scale > MAX_SCALE:
        raise InputError(
            f"The archive is {scale} times as fine as the cube, and the limit is {MAX_SCALE}. Open it with a coarser "
            "resolution=."
        )
    sides = zip(map(snap_to_pixel, corner), fine.shape, strict=True)
    ys, xs = (slice(-at // scale, -((at - size) // scale)) for at, size in sides)
    ys, xs = find_overlap((ys, xs), coarse.shape)
    part = cube if shape_of((ys, xs)) == coarse.shape else cube.isel(y=ys, x=xs)
    return part, scale, (corner[0] + scale * ys.start, corner[1] + scale * xs.start)


def find_years_with_data(cube: xr.Dataset, bands: Sequence[str]) -> set[int]:
    """The years that have a date. Of a cube in memory, a year without one pixel of data is left out."""
    years = cube.indexes["time"].year.tolist()
    if not all(is_in_memory(cube.variables[band]) for band in bands):
        return set(years)
    seen = set()
    for step, year in enumerate(years):
        if year not in seen and any(np.nan_to_num(cube.variables[band].values[step]).any() for band in bands):
            seen.add(year)
    if not seen:
        raise InputError("The cube holds no data: every pixel is NaN or 0. Check its area and its dates.")
    return seen
