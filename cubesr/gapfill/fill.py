"""``fill_gaps``: a lazy series of one high-resolution image a year."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import List

from cubesr.blocks.graph import Call, Graph
from cubesr.blocks.images import Markers, get_markers, read_image
from cubesr.blocks.windows import Pixels, Read, plan_reads
from cubesr.core.axes import Cube, get_directions, orient
from cubesr.core.bands import with_scl
from cubesr.core.cube import (
    INFERRED,
    MISSING,
    OBSERVED,
    SOURCE,
    normalise_cube,
    prepare_display_series,
    restore_form,
    suggest_band_names,
)
from cubesr.core.grid import (
    Grid,
    Window,
    find_nesting,
    full_window,
    intersect_windows,
    iter_blocks,
    pad_window,
    relative_window,
    scale_window,
    shape_of,
    shift_window,
)
from cubesr.core.nodata import find_nodata
from cubesr.core.provenance import build_provenance
from cubesr.core.times import require_dates
from cubesr.core.variables import is_in_memory
from cubesr.errors import InputError, ModelError
from cubesr.gapfill.calendar import YearPlan, plan_years
from cubesr.imaging import Image
from cubesr.imaging.nodes import MARGIN_PX
from cubesr.inference.tiling import run_tiled
from cubesr.inference.upscale import check_pixels
from cubesr.models import Model
from cubesr.models.checkpoint import SHIPPED, Checkpoint, read_checkpoint
from cubesr.models.registry import resolve_upscaler
from cubesr.revisits.mosaic import Stack
from cubesr.revisits.plan import plan_selection
from cubesr.sensors import RGBN

if TYPE_CHECKING:
    from cubesr.models.registry import ModelLike

MAX_SCALE, MAX_DATES = 40, 256
_SOURCES = f"{MISSING}: missing; {OBSERVED}: observed; {INFERRED}: inferred; otherwise the year that lent the detail"


@dataclass(frozen=True)
class FillJob:
    """What all tasks of one call share, apart from the pixels."""

    bands: list[str]
    read_bands: list[str]  # of the cube, in the order of its stacks
    markers: Markers
    shape: tuple[int, int]  # of the cube
    scale: int
    corner: tuple[int, int]  # the archive's pixel at the cube's corner
    archive_shape: tuple[int, int]
    white: float
    on_archive: bool
    device: str | None
    borrower: Checkpoint
    model: Model | None

    def __dask_tokenize__(self) -> object:
        return list(vars(self).values())

    @property
    def block_px(self) -> int:
        return 256 if self.scale <= 3 else 128 if self.scale <= 10 else 64

    def to_archive(self, window: Window) -> Window:
        """The archive's pixels under coarse ones. They may lie beyond its edges."""
        return shift_window(scale_window(window, self.scale), *self.corner)

    def clip_to_archive(self, window: Window) -> Window:
        return intersect_windows(self.to_archive(window), full_window(self.archive_shape))


def fill_gaps(
    cube: Any,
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
    """Make one high-resolution image a year, from coarse images of every year and high-resolution ones of some.

    Where a year has high-resolution pixels, they are brought to the cube's radiometry. Elsewhere, its coarse image is
    upscaled with the detail of the nearest years that have some, as far as it shows their ground unchanged.

    Parameters
    ----------
    cube : xarray.Dataset or xarray.DataArray
        Coarse images (time, y, x), one a year or many. A year's result never shows another year's coarse image.
    archive : xarray.Dataset or xarray.DataArray
        High-resolution images in any unit, on a grid nested in the cube's: ``open_archive(..., like=cube)``.
    model : str, path, torch.nn.Module or None, default "auto"
        What upscales the ground that no year of the archive fits: anything that ``upscale`` takes, or None for the
        built-in network. By default ``"sen4x"`` for red, green, blue and nir at 10 m, and otherwise None.
    years : int or sequence of int, optional
        By default, all from the cube's first to its last.
    day : str, optional
        The month and day to show of a year that the archive lacks, such as ``"07-15"``. By default the archive's
        usual one.
    geometry : {"cube", "archive"}, default "cube"
        Where a filled year shows the ground if the two sources disagree: as its coarse image does, or as the
        archive's nearest year does. Observed pixels are never moved.
    white : float, optional
        The cube's value of white, if it is not reflectance. It is 255 for a cube of bytes.
    device : str, optional
        A torch device for the networks.
    check_resolution : bool, default True
        False runs a model on pixels of another size than it was trained for.

    Returns
    -------
    xarray.Dataset or xarray.DataArray
        Lazy: those of red, green, blue and nir that both have, as (time, y, x) on the archive's grid, as far as the
        cube covers it. The layer ``source`` is 1 where a pixel was observed, the lending year where it was borrowed, 2
        where it was inferred, and 0 where it is missing. A year with no coarse image has only what was observed, and
        is False in the coordinate ``has_coarse_image``.

    Raises
    ------
    InputError
        If the grids are not nested, no band is shared, the cube is not reflectance, or an option is out of range.
    ModelError
        If ``model`` cannot be loaded, or lacks one of the bands.

    Examples
    --------
    >>> import cubesr
    >>> from cubesr import demo
    >>> cube = demo.make_cube()
    >>> image, _ = demo.make_archive("town")
    >>> series = cube.sr.fill_gaps(cubesr.open_archive(image, like=cube))
    >>> series.source.shape
    (1, 256, 256)
    """
    (cube,) = cube if isinstance(cube, list) else [cube]
    if geometry not in ("cube", "archive"):
        raise InputError(f"geometry={geometry!r} is unknown. Use 'cube' or 'archive'.")
    dataset: xr.Dataset = normalise_cube(cube, rescale=white is None)
    photos: xr.Dataset = require_dates(normalise_cube(archive))
    bands: list[str] = [band for band in RGBN if band in dataset and band in photos]
    if not bands:
        remedy = suggest_band_names(photos if set(RGBN) & set(dataset) else dataset)
        raise InputError(f"The cube has {list(dataset)} and the archive {list(photos)}: no bands in common. {remedy}")
    if photos.sizes["time"] > MAX_DATES:
        raise InputError(f"The archive has {photos.sizes['time']} dates, and the limit is {MAX_DATES}. Select some.")
    markers = get_markers(photos[with_scl(bands, photos)])
    if flat := [band for band in bands if band not in markers]:
        raise InputError(f"The archive's {flat} must have the dimensions (time, y, x).")
    coarse, fine = Grid.of(dataset), Grid.of(photos)
    scale, corner = find_nesting(coarse, fine)
    if scale > MAX_SCALE:
        raise InputError(f"The archive is {scale} times as fine as the cube, and the limit is {MAX_SCALE}.")
    if isinstance(model, str) and model == "auto":
        model = "sen4x" if coarse.is_sentinel2 and set(RGBN) <= set(dataset) else None
    base = None if model is None else resolve_upscaler(model)
    if base and (lacking := [band for band in bands if band not in base.spec.bands]):
        raise ModelError(f"{base.name} does not upscale {lacking}. Drop them from the archive, or use another model.")
    if base and check_resolution:
        check_pixels(base, coarse)
    read_bands: list[str] = base.spec.bands if base else bands
    dataset, white = prepare_display_series(dataset, read_bands, white)

    ys, xs = (slice(-at // scale, -((at - size) // scale)) for at, size in zip(corner, fine.shape, strict=True))
    covered = intersect_windows((ys, xs), full_window(coarse.shape))
    corner = corner[0] + scale * covered[0].start, corner[1] + scale * covered[1].start
    borrower = read_checkpoint(SHIPPED / "borrow.safetensors")
    layout = shape_of(covered), scale, corner, fine.shape
    job = FillJob(bands, read_bands, markers, *layout, white, geometry == "archive", device, borrower, base)
    pixels = plan_reads(photos, list(markers), "time", scale * MARGIN_PX, block_px=scale * job.block_px)
    with_data = _find_years_with_data(dataset, read_bands)
    plans = plan_years(dataset.indexes["time"], with_data, photos.indexes["time"], years, day)
    steps = [_plan_layers(dataset, covered, pixels, year, job) for year in plans]

    days = np.array([year.day for year in plans], "M8[ns]")
    targets = np.datetime_as_string(days, "D").tolist()
    options: dict[str, object] = {"model": base and base.name, "day": day, "geometry": geometry, "target": targets}
    options |= {"white": white} if white != 1 else {}
    attrs = build_provenance(
        dataset, options, model="borrow", model_sha256=borrower.sha256 + (f"+{base.sha256}" if base else "")
    )
    result = xr.Dataset({}, {"time": days, "has_coarse_image": ("time", [year.has_coarse for year in plans])}, attrs)
    for number, name in enumerate([*bands, SOURCE]):
        meaning = {"long_name": _SOURCES if name == SOURCE else name}
        result[name] = ("time", "y", "x"), da.concatenate([layers[number] for layers in steps]), meaning
    if absent := [year.day.astype("M8[Y]").item().year for year in plans if not year.has_coarse]:
        warnings.warn(f"The cube has no image of {absent}, so only observed pixels are filled in.", stacklevel=3)
    ys, xs = shown = job.clip_to_archive(full_window(job.shape))
    result = fine.part(shown).label(result)
    result = result.assign_coords({d: result[d].copy(data=photos[d].values[s]) for d, s in [("y", ys), ("x", xs)]})
    return orient(restore_form(result, cube, bands), get_directions(archive))


def _find_years_with_data(cube: xr.Dataset, bands: Sequence[str]) -> set[int]:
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


def _plan_layers(cube: xr.Dataset, covered: Window, archive: Pixels, year: YearPlan, job: FillJob) -> list[da.Array]:
    """The bands and the source of one year, each (1, y, x)."""
    cores = dict(iter_blocks(job.shape, job.block_px))
    chunks = [
        [1],
        *(
            [shape_of(job.clip_to_archive(core))[axis] for index, core in cores.items() if not index[1 - axis]]
            for axis in (0, 1)
        ),
    ]
    kinds = [*[(np.nan, np.float32)] * len(job.bands), (MISSING, np.uint16)]
    if not year.coarse:
        return [da.full(tuple(map(sum, chunks)), value, dtype=dtype, chunks=chunks) for value, dtype in kinds]
    graph, stacks = Graph(archive), []
    for number, (steps, day) in enumerate(year.coarse):
        n = job.model.spec.revisits if job.model and year.has_coarse and not number else 1
        part = cube.isel(time=steps, y=covered[0], x=covered[1])
        # In a lone image of another sensor, which may be an aerial mosaic, a white roof cannot be told from cloud.
        detect = job.white == 1 and (len(steps) > 1 or Grid.of(cube).is_sentinel2)
        options: dict[str, Any] = {"targets": [day], "detect_clouds": detect, "halo": MARGIN_PX, "key": (year, job)}
        plan = plan_selection(part, job.read_bands, n=n, **options)
        graph.join(plan.graph)
        stacks.append(plan.over_chunks(job.block_px))
    shared = graph.constant("job", job)
    calls: dict[tuple[int, ...], Call] = {}
    for index, (_, core) in stacks[0].items():
        read = archive.task(job.clip_to_archive(pad_window(core, MARGIN_PX, job.shape)))
        calls[index] = fill_block, List(*(each[index][0] for each in stacks)), read, core, year, len(cores), shared
    filled = graph.add("fill", calls)
    return [
        graph.array(name, {i: (operator.getitem, ref, number) for i, ref in filled.items()}, chunks, dtype)
        for number, (name, (_, dtype)) in enumerate(zip([*job.bands, SOURCE], kinds, strict=True))
    ]


def fill_block(
    stacks: list[Stack], read: Read, core: Window, year: YearPlan, tasks: int, job: FillJob
) -> list[np.ndarray]:
    """The bands and the source of one block of one year. ``stacks`` has one for each of ``year.coarse``."""
    from cubesr.gapfill.borrow import BaseOutput  # only workers need torch
    from cubesr.gapfill.composite import compose_year
    from cubesr.imaging.filters import inpaint_to_tensor
    from cubesr.inference.resources import limit_threads
    from cubesr.inference.runner import get_runner

    region, order = pad_window(core, MARGIN_PX, job.shape), [job.read_bands.index(band) for band in job.bands]
    images, *spare = (stack.images[..., *relative_window(region, stack.window)] for stack in stacks)
    under = job.to_archive(region)

    def read_fine(step: int) -> Image:
        image = read_image(read, job.markers, step)
        np.copyto(image, np.nan, where=find_nodata(image, marker=0))  # black is no-data in one or two bands too
        spans = zip(relative_window(job.clip_to_archive(region), under), shape_of(under), strict=True)
        padding = [(0, 0), *((span.start, size - span.stop) for span, size in spans)]
        return np.pad(image, padding, constant_values=np.nan) if np.any(padding) else image

    def upscale(model: Model, window: Window) -> BaseOutput:
        runner, seen = get_runner(model, job.device, "auto"), np.isfinite(images[0, 0][window])
        output = run_tiled(runner, images, window, seen, tile_px=max(shape_of(window)))
        return BaseOutput(inpaint_to_tensor(np.concatenate([output[number] for number in order]))[0], len(images))

    with limit_threads(tasks):
        runner = get_runner(job.borrower, job.device, "auto")
        compose = partial(compose_year, read=read_fine, bands=job.bands, region=region, core=core, scale=job.scale)
        compose = partial(compose, runner=runner, on_archive=job.on_archive)
        image, source = compose(images[0, order], year, None if job.model is None else partial(upscale, job.model))
        if spare and not np.isfinite(images[0, 0]).all() and (lost := source == MISSING).any():
            observed = compose(spare[0][0, order], year._replace(has_coarse=False), None)
            image, source = np.where(lost, observed[0], image), np.where(lost, observed[1], source)
    ys, xs = relative_window(job.clip_to_archive(core), job.to_archive(core))
    return [layer[None, ys, xs] for layer in (*(image if job.white == 1 else image * np.float32(job.white)), source)]
