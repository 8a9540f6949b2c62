"""``fill_gaps``: a lazy series of one sharp image a year."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import List

from cubesr.blocks.graph import Call, Graph
from cubesr.blocks.images import markers_of
from cubesr.blocks.windows import Pixels, pixels_of, slice_cube
from cubesr.core.axes import directions_of, orient
from cubesr.core.bands import with_scl
from cubesr.core.cube import (
    INFERRED,
    MISSING,
    OBSERVED,
    SOURCE,
    Cube,
    as_cube_of_white,
    as_dataset,
    naming_remedy,
    require_dates,
    restore_form,
)
from cubesr.core.grid import Grid, Window, blocks, full_window, intersect_windows, nesting, pad_window, shape_of
from cubesr.core.provenance import provenance
from cubesr.errors import InputError, ModelError
from cubesr.gapfill.calendar import Year, plan_years
from cubesr.gapfill.job import MARGIN_PX, Job, fill_block
from cubesr.inference.upscale import check_pixels
from cubesr.models.checkpoint import SHIPPED, describe
from cubesr.models.registry import resolve
from cubesr.revisits.plan import plan_selection
from cubesr.sensors import BANDS

if TYPE_CHECKING:
    from cubesr.models.registry import ModelLike

MAX_SCALE, MAX_DATES = 40, 256
_SOURCES = f"{MISSING}: missing; {OBSERVED}: observed; {INFERRED}: inferred; otherwise the year that lent the detail"


def fill_gaps(
    cube: Cube,
    archive: xr.Dataset | xr.DataArray,
    *,
    model: ModelLike | Literal["auto"] | None = "auto",
    years: Sequence[int] | int | None = None,
    day: str | None = None,
    geometry: Literal["cube", "archive"] = "cube",
    white: float | None = None,
    device: str | None = None,
    check_resolution: bool = True,
) -> Cube:
    """One sharp image a year, from coarse images of every year and sharp ones of some. Lazy.

    Where a year has sharp pixels, they are brought to the cube's radiometry. Elsewhere, its coarse image is upscaled
    with the detail of the nearest sharp years, as far as it shows their ground unchanged.

    Parameters
    ----------
    cube
        Coarse images (time, y, x), one a year or many. A year's result never shows another year's coarse image.
    archive
        Sharp images in any unit, on a grid nested in the cube's: ``open_archive(..., like=cube)``.
    model
        What upscales the ground that no sharp year fits: anything that ``upscale`` takes, or None for the built-in
        network. By default ``"sen4x"`` for four bands at 10 m, and otherwise None.
    years
        By default, all from the cube's first to its last.
    day
        The month and day to show of a year that has no sharp image, such as ``"07-15"``. By default the archive's
        usual one.
    geometry
        Where a filled year shows the ground if the two sources disagree: as its coarse image does, or as the
        nearest sharp year does. Observed pixels are never moved.
    white
        The cube's value of white, if it is not reflectance. It is 255 for a cube of bytes.
    device
        A torch device for the networks.
    check_resolution
        False runs a model on pixels of another size than it was trained for.

    Returns
    -------
    The bands that both have, (time, y, x) on the archive's grid, as far as the cube covers it. The layer ``source``
    is 1 where a pixel was observed, the lending year where it was borrowed, 2 where it was inferred, and 0 where it
    is missing. A year with no coarse image has only what was observed, and is False in the coordinate
    ``has_coarse_image``.
    """
    if geometry not in ("cube", "archive"):
        raise InputError(f"geometry={geometry!r} is unknown. Use 'cube' or 'archive'.")
    dataset: xr.Dataset = as_dataset(cube, rescale=white is None)
    sharp: xr.Dataset = require_dates(as_dataset(archive))
    bands: list[str] = [band for band in BANDS if band in dataset and band in sharp]
    if not bands:
        remedy = naming_remedy(sharp if set(BANDS) & set(dataset) else dataset)
        raise InputError(f"The cube has {list(dataset)} and the archive {list(sharp)}: no bands in common. {remedy}")
    if sharp.sizes["time"] > MAX_DATES:
        raise InputError(f"The archive has {sharp.sizes['time']} dates, and the limit is {MAX_DATES}. Select some.")
    markers = markers_of(sharp[with_scl(bands, sharp)])
    if flat := [band for band in bands if band not in markers]:
        raise InputError(f"The archive's {flat} must have the dimensions (time, y, x).")
    coarse, fine = Grid.of(dataset), Grid.of(sharp)
    scale, corner = nesting(coarse, fine)
    if scale > MAX_SCALE:
        raise InputError(f"The archive is {scale} times as fine as the cube, and the limit is {MAX_SCALE}.")
    if isinstance(model, str) and model == "auto":
        model = "sen4x" if coarse.is_sentinel2 and set(BANDS) <= set(dataset) else None
    base = None if model is None else resolve(model)
    if base and (lacking := [band for band in bands if band not in base.spec.bands]):
        raise ModelError(f"{base.name} does not upscale {lacking}. Drop them from the archive, or use another model.")
    if base and check_resolution:
        check_pixels(base, coarse)
    read_bands: list[str] = base.spec.bands if base else bands
    dataset, white = as_cube_of_white(dataset, read_bands, white)

    ys, xs = (slice(-at // scale, -((at - size) // scale)) for at, size in zip(corner, fine.shape, strict=True))
    covered = intersect_windows((ys, xs), full_window(coarse.shape))
    corner = corner[0] + scale * covered[0].start, corner[1] + scale * covered[1].start
    borrower = describe(SHIPPED / "borrow.safetensors")
    layout = shape_of(covered), scale, corner, fine.shape
    job = Job(bands, read_bands, markers, *layout, white, geometry == "archive", device, borrower, base)
    pixels = pixels_of(sharp, list(markers), "time", scale * MARGIN_PX, block_px=scale * job.block_px)
    plans = plan_years(dataset.indexes["time"], _years_seen(dataset, read_bands), sharp.indexes["time"], years, day)
    steps = [_year(dataset, covered, pixels, year, job) for year in plans]

    days = np.array([year.day for year in plans], "M8[ns]")
    targets = np.datetime_as_string(days, "D").tolist()
    options: dict[str, object] = {"model": base and base.name, "day": day, "geometry": geometry, "target": targets}
    options |= {"white": white} if white != 1 else {}
    attrs = provenance(
        dataset, options, model="borrow", model_sha256=borrower.sha256 + (f"+{base.sha256}" if base else "")
    )
    result = xr.Dataset({}, {"time": days, "has_coarse_image": ("time", [year.has_coarse for year in plans])}, attrs)
    for number, name in enumerate([*bands, SOURCE]):
        meaning = {"long_name": _SOURCES if name == SOURCE else name}
        result[name] = ("time", "y", "x"), da.concatenate([layers[number] for layers in steps]), meaning
    if absent := [year.day.astype("M8[Y]").item().year for year in plans if not year.has_coarse]:
        warnings.warn(f"The cube has no image of {absent}, so only observed pixels are filled in.", stacklevel=3)
    ys, xs = shown = job.inside(full_window(job.shape))
    result = fine.part(shown).label(result)
    result = result.assign_coords({d: result[d].copy(data=sharp[d].values[s]) for d, s in [("y", ys), ("x", xs)]})
    return orient(restore_form(result, cube, bands), directions_of(archive))


def _years_seen(cube: xr.Dataset, bands: Sequence[str]) -> set[int]:
    """Those with a date. Of a cube in memory, a year without one pixel of data is left out."""
    years = cube.indexes["time"].year.tolist()
    if not all(cube.variables[band]._in_memory for band in bands):
        return set(years)
    seen = set()
    for step, year in enumerate(years):
        if year not in seen and any(np.nan_to_num(cube.variables[band].values[step]).any() for band in bands):
            seen.add(year)
    if not seen:
        raise InputError("The cube holds no data: every pixel is NaN or 0. Check its area and its dates.")
    return seen


def _year(cube: xr.Dataset, covered: Window, archive: Pixels, year: Year, job: Job) -> list[da.Array]:
    """The bands and the source of one year, each (1, y, x)."""
    cores = dict(blocks(job.shape, job.block_px))
    chunks = [
        [1],
        *(
            [shape_of(job.inside(core))[axis] for index, core in cores.items() if not index[1 - axis]]
            for axis in (0, 1)
        ),
    ]
    kinds = [*[(np.nan, np.float32)] * len(job.bands), (MISSING, np.uint16)]
    if not year.coarse:
        return [da.full(tuple(map(sum, chunks)), value, dtype=dtype, chunks=chunks) for value, dtype in kinds]
    graph, names, stacks = Graph(archive), with_scl(job.read_bands, cube), []
    for number, (steps, day) in enumerate(year.coarse):
        n = job.model.spec.revisits if job.model and year.has_coarse and not number else 1
        part, key = slice_cube(cube, names, steps, covered), (year, job)
        plan = plan_selection(part, job.read_bands, n=n, targets=[day], halo=MARGIN_PX, key=key)
        graph.join(plan.graph)
        stacks.append(plan.over_chunks(job.block_px))
    shared = graph.constant("job", job)
    calls: dict[tuple[int, ...], Call] = {}
    for index, (_, core) in stacks[0].items():
        read = archive.task(job.inside(pad_window(core, MARGIN_PX, job.shape)))
        calls[index] = fill_block, List(*(each[index][0] for each in stacks)), read, core, year, len(cores), shared
    filled = graph.add("fill", calls)
    return [
        graph.array(name, {i: (operator.getitem, ref, number) for i, ref in filled.items()}, chunks, dtype)
        for number, (name, (_, dtype)) in enumerate(zip([*job.bands, SOURCE], kinds, strict=True))
    ]
