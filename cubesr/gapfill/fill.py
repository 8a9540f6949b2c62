"""``fill_gaps``: a lazy series of one high-resolution image a year."""

from __future__ import annotations

import json
import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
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
    SENSOR,
    SOURCE,
    normalise_cube,
    prepare_display_series,
    restore_form,
)
from cubesr.core.grid import (
    Grid,
    Window,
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
from cubesr.errors import InputError
from cubesr.gapfill.calendar import YearPlan, choose_years, plan_years, rank_cubes
from cubesr.gapfill.harmonise import fill_missing, harmonise_layers, plan_gains
from cubesr.gapfill.inputs import (
    Cubes,
    choose_models,
    find_shared_bands,
    find_white,
    find_years_with_data,
    nest_cube,
    snap_to_pixel,
    sort_cubes,
    warn_of_other_bands,
)
from cubesr.imaging import Image
from cubesr.imaging.nodes import MARGIN_PX
from cubesr.inference.tiling import run_tiled
from cubesr.models import Model
from cubesr.models.checkpoint import SHIPPED, Checkpoint, read_checkpoint
from cubesr.revisits.mosaic import Stack
from cubesr.revisits.plan import plan_selection
from cubesr.sensors import LANDSAT_OLI, RGB

if TYPE_CHECKING:
    from cubesr.models.registry import ModelLike

_SOURCES = f"{MISSING}: missing; {OBSERVED}: observed; {INFERRED}: inferred; otherwise the year that lent the detail"


@dataclass(frozen=True)
class FillJob:
    """What all tasks of one call share, apart from the pixels."""

    bands: list[str]
    read_bands: list[str]  # of the cube, in the order of its stacks
    markers: Markers
    shape: tuple[int, int]  # of the cube
    is_satellite: bool  # by the size of its pixels
    scale: int
    corner: tuple[float, float]  # the cube's, in the archive's pixels
    archive_shape: tuple[int, int]
    white: float
    on_archive: bool
    is_alone: bool  # no other cube fills what it leaves missing
    device: str | None
    borrower: Checkpoint
    model: Model | None

    def __dask_tokenize__(self) -> object:
        return list(vars(self).values())

    @property
    def block_px(self) -> int:
        return 256 if self.scale <= 8 else 128 if self.scale <= 16 else 64

    @property
    def chunk_px(self) -> int:
        """A block's side in the archive's pixels."""
        return self.scale * self.block_px

    @property
    def offset_px(self) -> tuple[float, float]:
        """How far south and east of ``to_archive`` the cube's pixels truly lie, in those pixels."""
        dy, dx = ((at - snap_to_pixel(at)) / self.scale for at in self.corner)
        return dy, dx

    @property
    def covered(self) -> Window:
        """The archive's pixels that the cube covers."""
        return self.clip_to_archive(full_window(self.shape))

    def to_archive(self, window: Window) -> Window:
        """The archive's pixels under coarse ones. They may lie beyond its edges."""
        return shift_window(scale_window(window, self.scale), *map(snap_to_pixel, self.corner))

    def clip_to_archive(self, window: Window) -> Window:
        return intersect_windows(self.to_archive(window), full_window(self.archive_shape))


class _Source(NamedTuple):
    """One coarse cube, prepared and cut to the archive."""

    name: str  # of its sensor
    cube: xr.Dataset
    years_with_data: set[int]
    job: FillJob


def fill_gaps(
    cube: Cube | Sequence[Cube] | Mapping[str, Cube],
    archive: xr.Dataset | xr.DataArray,
    *,
    others: Cubes | None = None,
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
    cube : xarray.Dataset, xarray.DataArray, or list or dict of them
        Coarse images (time, y, x), one a year or many. A year's result never shows another year's coarse image.
        Of several sensors' cubes, each year uses the finest that saw its season, and the next for what is still
        missing. All take the tone of the finest. A dict's keys name the sensors.
    archive : xarray.Dataset or xarray.DataArray
        High-resolution images in any unit, on a grid nested in the cube's: ``open_archive(..., like=cube)``.
        Landsat need not nest in it, nor need any of several cubes.
    others : xarray.Dataset, xarray.DataArray, or list or dict of them, optional
        More coarse cubes, as in ``sentinel2.sr.fill_gaps(archive, others=landsat)``. Their order does not matter.
    model : str, path, torch.nn.Module or None, default "auto"
        What upscales the ground that no year of the archive fits: anything that ``upscale`` takes, or None for the
        built-in network. By default ``"sen4x"`` for red, green, blue and nir at 10 m, and otherwise None.
    years : int or sequence of int, optional
        By default, all from the cube's first to its last, and the archive's before and after. A cube of one image
        gives that image's year.
    day : str, optional
        The month and day to show of a year that the archive lacks, such as ``"07-15"``. By default the archive's
        usual one.
    geometry : {"cube", "archive"}, default "cube"
        Where a filled year shows the ground if the two sources disagree: as its coarse image does, or as the
        archive's nearest year does. Observed pixels are never moved.
    white : float, optional
        The cube's value of white, if it is not reflectance. It is 255 for bytes, for floats that were read from
        bytes, and for floats of 0 to 255 in memory.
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
        is False in the coordinate ``has_coarse_image``. Several cubes are numbered from 1 for the finest: the layer
        ``sensor`` tells the one behind each pixel, the coordinate ``preferred_sensor`` each year's first choice, and
        the ``long_name`` of both their names.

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
    if geometry not in ("cube", "archive"):
        raise InputError(f"geometry={geometry!r} is unknown. Use 'cube' or 'archive'.")
    given = sort_cubes(cube, others, rescale=white is None)
    datasets: list[xr.Dataset] = [each.dataset for each in given]
    photos: xr.Dataset = require_dates(normalise_cube(archive))
    bands, fine = find_shared_bands(datasets, photos), Grid.of(photos)
    markers, borrower = get_markers(photos[with_scl(bands, photos)]), _read_borrower()
    sources = []
    for each, base in zip(given, choose_models(model, datasets, bands, check_resolution), strict=True):
        read_bands: list[str] = base.spec.bands if base else bands
        stated = find_white(each.dataset, read_bands) if white is None else white
        dataset, own_white = prepare_display_series(each.dataset, read_bands, stated)
        with_data = find_years_with_data(dataset, read_bands)
        dataset, scale, corner = nest_cube(dataset, read_bands, fine, is_alone=len(given) == 1)
        grid = Grid.of(dataset)
        layout = grid.shape, grid.is_sentinel2 or grid.resembles(LANDSAT_OLI.pixel_m), scale, corner, fine.shape
        options = own_white, geometry == "archive", len(given) == 1, device
        job = FillJob(bands, read_bands, markers, *layout, *options, borrower, base)
        sources.append(_Source(each.name, dataset, with_data, job))
    if len({source.job.white for source in sources}) > 1:
        raise InputError("Some of the cubes hold bytes and others reflectance. Give them all the same unit.")

    warn_of_other_bands(datasets)
    result = _plan_series(sources, photos, years, day)
    result.attrs = _describe_series(sources, result["time"].values, day, geometry)
    if absent := result.indexes["time"].year[~result["has_coarse_image"].values].tolist():
        warnings.warn(f"The cube has no image of {absent}, so only observed pixels are filled in.", stacklevel=3)
    return orient(restore_form(result, given[0].original, bands), get_directions(archive))  # type: ignore[no-any-return]


@cache
def _read_borrower() -> Checkpoint:
    return read_checkpoint(SHIPPED / "borrow.safetensors")


def _plan_series(
    sources: Sequence[_Source], archive: xr.Dataset, years: Sequence[int] | int | None, day: str | None
) -> xr.Dataset:
    """Every year from its best cube, and what that leaves missing from the next."""
    finest, sharp_dates = sources[0], archive.indexes["time"]
    listed = choose_years(pd.DatetimeIndex(np.concatenate([s.cube["time"] for s in sources])), sharp_dates, years)
    plans = [plan_years(s.cube.indexes["time"], s.years_with_data, sharp_dates, listed, day) for s in sources]
    ranks = [rank_cubes(choices) for choices in zip(*plans, strict=True)]
    best = [plans[ranked[0]][step] for step, ranked in enumerate(ranks)]
    ys, xs = shown = _enclose_windows([source.job.covered for source in sources])

    candidates: dict[tuple[int, int], list[da.Array]] = {}  # by year and cube
    for number, (_, cube, _, job) in enumerate(sources):
        pixels = plan_reads(archive, list(job.markers), "time", job.scale * MARGIN_PX, job.chunk_px)
        gains = plan_gains(cube, finest.cube, job.bands) if number else None
        for step in (step for step, ranked in enumerate(ranks) if number in ranked):
            layers = _plan_layers(cube, pixels, plans[number][step], job, len(listed))
            if len(sources) > 1:
                layers = harmonise_layers(layers, gains, number + 1, job.covered, shown, finest.job.chunk_px)
            candidates[step, number] = layers
    steps = [reduce(fill_missing, [candidates[step, n] for n in ranked]) for step, ranked in enumerate(ranks)]

    days, has_coarse = np.array([year.day for year in best], "M8[ns]"), [year.has_coarse for year in best]
    coords: dict[str, Any] = {"time": days, "has_coarse_image": ("time", has_coarse)}
    meanings = {band: band for band in finest.job.bands} | {SOURCE: _SOURCES}
    if len(sources) > 1:
        meanings[SENSOR] = "; ".join(f"{n}: {name}" for n, name in enumerate(["missing", *(s.name for s in sources)]))
        preferred = np.array([ranked[0] + 1 for ranked in ranks], np.uint8)
        coords["preferred_sensor"] = "time", preferred, {"long_name": meanings[SENSOR]}
    variables = {
        name: (("time", "y", "x"), da.concatenate(parts), {"long_name": meaning})
        for (name, meaning), parts in zip(meanings.items(), zip(*steps, strict=True), strict=True)
    }
    centres = archive.variables["y"].values[ys], archive.variables["x"].values[xs]
    return Grid.of(archive).part(shown).label(xr.Dataset(variables, coords), centres)


def _enclose_windows(windows: Sequence[Window]) -> Window:
    ys, xs = (slice(min(s.start for s in spans), max(s.stop for s in spans)) for spans in zip(*windows, strict=True))
    return ys, xs


def _describe_series(sources: Sequence[_Source], days: np.ndarray, day: str | None, geometry: str) -> dict[str, Any]:
    """The finest cube's provenance, with the items of all."""
    base, white = next((s.job.model for s in sources if s.job.model), None), sources[0].job.white
    targets = np.datetime_as_string(days, "D").tolist()
    options: dict[str, object] = {"model": base and base.name, "day": day, "geometry": geometry, "target": targets}
    options |= {"white": white} if white != 1 else {}
    weights = sources[0].job.borrower.sha256 + (f"+{base.sha256}" if base else "")
    attrs, *others = (build_provenance(s.cube, options, model="borrow", model_sha256=weights) for s in sources)
    for other in others:
        for key, empty in {"source_items": "[]", "skipped_items": "{}"}.items():
            if key in other:
                first, second = json.loads(attrs.get(key, empty)), json.loads(other[key])
                attrs[key] = json.dumps(first + second if isinstance(first, list) else first | second)
    return attrs


def _plan_layers(cube: xr.Dataset, archive: Pixels, year: YearPlan, job: FillJob, years: int) -> list[da.Array]:
    """The bands and the source of one of ``years`` years, each (1, y, x)."""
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
        part = cube if len(steps) == cube.sizes["time"] else cube.isel(time=steps)
        # In a lone image of another sensor, which may be an aerial mosaic, a white roof cannot be told from cloud.
        detect = job.white == 1 and (len(steps) > 1 or Grid.of(cube).is_sentinel2)
        options: dict[str, Any] = {"targets": [day], "detect_clouds": detect, "halo": MARGIN_PX}
        plan = plan_selection(part, job.read_bands, n=n, key=(year, job, years), **options)
        graph.join(plan.graph)
        stacks.append(plan.over_chunks(job.block_px))
    shared, tasks = graph.constant("job", job), years * len(cores)
    calls: dict[tuple[int, ...], Call] = {}
    for index, (_, core) in stacks[0].items():
        read = archive.task(job.clip_to_archive(pad_window(core, MARGIN_PX, job.shape)))
        calls[index] = fill_block, List(*(each[index][0] for each in stacks)), read, core, year, tasks, shared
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
    from cubesr.inference.runner import get_runner
    from cubesr.resources import limit_threads

    region, order = pad_window(core, MARGIN_PX, job.shape), [job.read_bands.index(band) for band in job.bands]
    images, *spare = (stack.images[..., *relative_window(region, stack.window)] for stack in stacks)
    under = job.to_archive(region)

    def read_fine(step: int) -> Image:
        image = read_image(read, job.markers, step)
        if len(image) < len(RGB):  # black is no-data in so few bands too
            np.copyto(image, np.nan, where=find_nodata(image, marker=0))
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
        compose = partial(compose, runner=runner, is_satellite=job.is_satellite)
        compose = partial(compose, on_archive=job.on_archive, offset_px=job.offset_px)
        image, source = compose(images[0, order], year, None if job.model is None else partial(upscale, job.model))
        if spare and not np.isfinite(images[0, 0]).all() and (lost := source == MISSING).any():
            observed = compose(spare[0][0, order], year._replace(has_coarse=False), None)
            image, source = np.where(lost, observed[0], image), np.where(lost, observed[1], source)
    if job.is_alone and year.has_coarse and np.isnan(images[0, 0]).all():
        dates = [*year.own_dates, *year.other_dates]
        if not np.isnan(read_fine(dates[0][0])[0]).all():  # beyond the archive, an empty cube is to be expected
            warnings.warn(
                f"The cube has no clear pixel of {pd.Timestamp(year.day).year} in part or all of the area, so only "
                "observed pixels are filled in there.",
                stacklevel=1,
            )
    ys, xs = relative_window(job.clip_to_archive(core), job.to_archive(core))
    if job.white != 1:
        image *= np.float32(job.white)
    return [layer[None, ys, xs] for layer in (*image, source)]
