"""``select_revisits`` and ``cloud_mask``: the steps before upscaling, as lazy labelled arrays."""

import numpy as np
import xarray as xr
from dask.task_spec import List
from numpy.typing import NDArray

from cubesr.blocks.graph import Call, Graph
from cubesr.blocks.windows import plan_reads
from cubesr.core.axes import get_directions, orient
from cubesr.core.cube import Cube, normalise_cube, restore_form
from cubesr.core.grid import Grid, get_chunk_sizes, iter_blocks
from cubesr.core.provenance import build_provenance
from cubesr.errors import InputError
from cubesr.io.exports import Resampling
from cubesr.revisits.choice import Choice
from cubesr.revisits.frames import Layers
from cubesr.revisits.mosaic import MARGIN_PX, Selector, Stack
from cubesr.revisits.plan import Plan, plan_selection, prepare_cube
from cubesr.revisits.targets import MAX_DAYS, TargetLike, check_any_date, list_targets
from cubesr.revisits.user_mask import label_mask
from cubesr.sensors import BANDS_20M, RGBN

_TABLES = {
    "tile_date": ("M8[ns]", "date of the revisit; NaT where the tile has too few usable dates"),
    "tile_score": ("f4", "days from the target plus penalties for cloud, snow and brightness; lower is better"),
    "tile_shift_y": ("f4", "southward offset of the revisit in pixels, before co-registration"),
    "tile_shift_x": ("f4", "eastward offset of the revisit in pixels, before co-registration"),
}


def cloud_mask(
    cube: xr.Dataset | xr.DataArray, *, mask: xr.DataArray | NDArray[np.bool_] | None = None
) -> xr.DataArray:
    """The pixels that ``upscale`` hides: cloud, haze, shadow and no-data. Lazy.

    Each date is compared with the clear dates before and after it. The SCL and the SWIR bands count where the cube
    has them. Of a single image, only thick cloud is found.

    Parameters
    ----------
    cube : xarray.Dataset or xarray.DataArray
        Reflectance (time, y, x), in any form of docs/cubes.md.
    mask : xarray.DataArray or numpy.ndarray of bool, optional
        More pixels to hide, as for ``upscale``.

    Returns
    -------
    xarray.DataArray
        Boolean (time, y, x), with one step for each solar day; (y, x) for an image without a time dimension.

    Raises
    ------
    InputError
        If the cube is not georeferenced reflectance, or ``mask`` does not fit it.

    Examples
    --------
    >>> from cubesr import demo
    >>> cloud_cover = demo.make_cube().sr.cloud_mask().mean(["y", "x"])
    >>> cloud_cover.dims
    ('time',)
    """
    given = normalise_cube(cube)
    bands = [band for band in RGBN if band in given] or RGBN
    dataset, has_dates = prepare_cube(given, bands, mask=label_mask(mask, cube))
    grid, times = Grid.of(dataset), dataset["time"].values.astype("M8[ns]")
    selector = Selector(grid.shape, times, Layers.of(dataset, bands, detect_clouds=True))
    pixels = plan_reads(dataset, selector.layers.names, "time", MARGIN_PX)
    graph, regions = Graph(pixels, selector, repeatable=True), dict(iter_blocks(grid.shape, pixels.block_px))
    needed = {index: selector.needs(region) for index, region in regions.items()}
    shared = graph.add("block", {i: (selector.block, pixels.task(window), window) for i, window in needed.items()})
    calls: dict[tuple[int, ...], Call] = {
        (step, *index): (selector.find_hidden, shared[index], region, step)
        for index, region in regions.items()
        for step in range(len(times))
    }
    data = graph.array("cloud-mask", calls, [[1] * len(times), *get_chunk_sizes(grid.shape, pixels.block_px)], np.bool_)
    layer = ("time", "y", "x"), data, {"long_name": "cloud, haze, shadow or no data"}
    result = orient(
        grid.label(xr.Dataset({"cloud_mask": layer}, {"time": dataset["time"].values})), get_directions(cube)
    )
    result = result if has_dates else result.drop_vars("time")
    return result["cloud_mask"] if "time" in given.dims else result["cloud_mask"].isel(time=0)


def select_revisits(
    cube: Cube,
    n: int = 8,
    *,
    target: TargetLike | None = None,
    mask: xr.DataArray | NDArray[np.bool_] | None = None,
    max_days: float | None = MAX_DAYS,
    export_resampling: Resampling = "auto",
) -> Cube:
    """Choose, co-register and gap-fill the best revisits of each tile. Lazy.

    Dates are ranked by closeness to the target, by their share of cloud and snow, and by their share of reflectance
    above 0.8 (Sen4X, section 3.1).

    Parameters
    ----------
    cube : xarray.Dataset or xarray.DataArray
        Reflectance (time, y, x) with the bands red, green, blue and nir, in any form of docs/cubes.md. Any of the
        six 20 m bands come along.
    n : int, default 8
        How many revisits to keep. A cube with fewer dates gives as many as it has.
    target : str, date or slice, optional
        The day or period to show. By default, a clear date near the middle of the cube.
    mask : xarray.DataArray or numpy.ndarray of bool, optional
        True where a pixel must not be used. It adds to :func:`cloud_mask`.
    max_days : float or None, default 90
        How far from the target a shown pixel may be.
    export_resampling : {"auto", "nearest", "bilinear", "cubic", "none"}, default "auto"
        As for :func:`upscale`. Restored dates are interpolated onto the cube's grid, which costs detail, so give
        an export to ``upscale`` itself.

    Returns
    -------
    xarray.Dataset or xarray.DataArray
        The bands as (revisit, y, x), best first: revisit 0 is the target with its clouds filled, and
        the others are co-registered to it. ``target_hidden``, ``clear_revisits`` and ``days_from_target``
        describe each pixel. A Dataset also gets ``tile_date``, ``tile_score``, ``tile_shift_y`` and
        ``tile_shift_x``, as (revisit, tile_y, tile_x).

    Raises
    ------
    InputError
        If the cube is not georeferenced reflectance, an option is invalid, or no date lies within ``max_days``.

    Examples
    --------
    >>> from cubesr import demo
    >>> demo.make_cube().sr.select_revisits(3, target="2023-06-15").red.dims
    ('revisit', 'y', 'x')
    """
    dataset, (targets, several) = normalise_cube(cube), list_targets(target)
    if several:
        raise InputError("select_revisits takes one target. Give a list to upscale, or a period as a slice.")
    plan = plan_selection(
        dataset,
        RGBN,
        n=n,
        targets=targets,
        mask=label_mask(mask, cube),
        max_days=max_days,
        export_resampling=export_resampling,
        coarse_bands=BANDS_20M,
        coarse_lenders=True,
    )
    assert plan.selector is not None
    check_any_date(plan.targets, plan.selector.times, plan.selector.max_days)
    _, *chunks = plan.chunks(plan.block_px, 1)
    result = xr.Dataset(attrs=build_provenance(dataset, plan.describe(int(n), several=False)))
    bands = list(RGBN + plan.coarse_bands)
    for number, band in enumerate(bands):
        calls: dict[tuple[int, ...], Call] = {index: (_band, stack, number) for index, stack in plan.stacks.items()}
        result[band] = ("revisit", "y", "x"), plan.graph.array(band, calls, [[plan.selector.n], *chunks], np.float32)
    result = result.assign({name: layer[0] for name, layer in plan.quality(plan.block_px, 1).items()})
    result = plan.at_target(result.assign_coords(revisit=np.arange(plan.selector.n)))
    return restore_form(plan.grid.label(result).merge(_tile_tables(plan, plan.selector)), cube, bands)


def _band(stack: Stack, number: int) -> np.ndarray:
    return stack.images[:, number] if number < len(RGBN) else stack.coarse_revisits[:, number - len(RGBN)]


def _tile_tables(plan: Plan, selector: Selector) -> xr.Dataset:
    rows, columns = (np.convolve(selector.edges(axis), [0.5, 0.5], "valid") for axis in (0, 1))
    shape, transform = (selector.n, len(rows), len(columns)), plan.grid.transform
    choices = plan.graph.add("choices", {index: (getattr, stack, "choices") for index, stack in plan.stacks.items()})
    tables = xr.Dataset(
        coords={"tile_y": transform.f + transform.e * rows, "tile_x": transform.c + transform.a * columns}
    )
    for field, (name, (dtype, meaning)) in enumerate(_TABLES.items()):
        call = (_table, List(*choices.values()), field, selector.times, shape, dtype)
        data = plan.graph.array(name, {(0, 0, 0): call}, [[size] for size in shape], dtype)
        tables[name] = ("revisit", "tile_y", "tile_x"), data, {"long_name": meaning}
    return tables if plan.has_dates else tables.drop_vars("tile_date")


def _table(
    blocks: list[dict[tuple[int, int], list[Choice]]], field: int, times: np.ndarray, shape: tuple[int, ...], dtype: str
) -> np.ndarray:
    table = np.full(shape, None, dtype)
    for block in blocks:
        for tile, choices in block.items():
            values = np.array([choice[field] for choice in choices])
            table[: len(values), *tile] = times[values] if table.dtype.kind == "M" else values
    return table
