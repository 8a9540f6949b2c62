"""``select_revisits``: the best revisits of a cube, as a lazy labelled array."""

import numpy as np
import xarray as xr
from dask.task_spec import List

from cubesr.blocks.graph import Call
from cubesr.core.cube import Cube, as_dataset, restore_form
from cubesr.core.dates import Date
from cubesr.core.provenance import provenance
from cubesr.revisits.mosaic import Selector, Stack
from cubesr.revisits.plan import Plan, plan_selection
from cubesr.revisits.tile import Choice
from cubesr.sensors import BANDS

_TABLES = {
    "tile_date": ("M8[ns]", "date of the revisit; NaT where the tile has too few usable dates"),
    "tile_score": ("f4", "days from the target plus penalties for cloud, snow and brightness; lower is better"),
    "tile_shift_y": ("f4", "rows by which the revisit lay further on, before registration"),
    "tile_shift_x": ("f4", "columns by which the revisit lay further on, before registration"),
}


def select_revisits(cube: Cube, n: int = 8, *, target: Date | None = None) -> Cube:
    """Choose, register and impute the best revisits of each tile. Lazy.

    Dates are ranked by closeness to the target, by cloud and quality from ``scl`` if there is one, and
    by their share of reflectance above 0.8 (Sen4X, section 3.1).

    Parameters
    ----------
    cube
        Reflectance (time, y, x) with the bands red, green, blue and nir, in any form of docs/cubes.md.
    n
        How many revisits to keep. A cube with fewer dates gives as many as it has.
    target
        The day to show. By default, a clear date near the middle of the period.

    Returns
    -------
    The bands as (revisit, y, x), best first: revisit 0 is the target date with its clouds filled, and
    the others are registered to it. ``target_hidden``, ``clear_revisits`` and ``days_from_target``
    describe each pixel. A Dataset also gets ``tile_date``, ``tile_score``, ``tile_shift_y`` and
    ``tile_shift_x``, as (revisit, tile_y, tile_x).
    """
    dataset = as_dataset(cube)
    plan = plan_selection(dataset, BANDS, n=n, targets=None if target is None else [target])
    assert plan.selector is not None
    _, *chunks = plan.chunks(plan.block_px, 1)
    day = None if target is None else np.datetime_as_string(plan.times.values[0], "auto").item()
    result = xr.Dataset(attrs=provenance(dataset, {"revisits": int(n), "target": day}))
    for number, band in enumerate(BANDS):
        calls: dict[tuple[int, ...], Call] = {index: (_band, stack, number) for index, stack in plan.stacks.items()}
        result[band] = ("revisit", "y", "x"), plan.graph.array(band, calls, [[plan.selector.n], *chunks], np.float32)
    result = result.assign({name: layer[0] for name, layer in plan.quality(plan.block_px, 1).items()})
    result = plan.at_target(result.assign_coords(revisit=np.arange(plan.selector.n)))
    return restore_form(plan.grid.label(result).merge(_tile_tables(plan, plan.selector)), cube, BANDS)


def _band(stack: Stack, number: int) -> np.ndarray:
    return stack.images[:, number]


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
