"""``upscale``: a lazy super-resolved image."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import dask
import numpy as np
import xarray as xr

from cubesr.blocks.graph import Call
from cubesr.core.area import Area
from cubesr.core.cube import UNCERTAINTY, Cube, as_dataset, restore_form
from cubesr.core.dates import Date, parse_date
from cubesr.core.grid import Grid, Window, relative_window, scale_window, shape_of
from cubesr.core.provenance import provenance
from cubesr.errors import InputError, ModelError
from cubesr.inference.tiling import mask_fine_pixels, run_tiled
from cubesr.models import ModelSpec
from cubesr.models.registry import Model, resolve
from cubesr.revisits.mosaic import Stack
from cubesr.revisits.plan import plan_selected, plan_selection

if TYPE_CHECKING:
    from cubesr.models.registry import ModelLike

CHUNK_PX = 512


def upscale(
    cube: Cube,
    model: ModelLike = "sen4x",
    *,
    target: Date | Sequence[Date] | None = None,
    revisits: int | None = None,
    area: Area = None,
    geometry: Date | Literal["auto", "own"] = "auto",
    uncertainty: bool = False,
    scale: int | None = None,
    device: str | None = None,
    precision: Literal["auto", "float32"] = "auto",
    resources: Mapping[str, float] | None = None,
    check_resolution: bool = True,
) -> Cube:
    """Super-resolve a cube, showing the ground as it was on the target date. Lazy.

    Parameters
    ----------
    cube
        Reflectance (time, y, x) with the model's bands, in any form of docs/cubes.md; or the result
        of ``select_revisits``.
    model
        ``"sen4x"``, ``"sen4x-lite"`` or ``"bicubic"``; the path of a checkpoint; a Hugging Face repository
        as ``"hf://owner/name"``; or a torch module.
    target
        A day, or a list of days. By default, a clear date near the middle of the period.
    revisits
        How many dates to fuse. By default, as many as the model was trained for.
    area
        A polygon: GeoJSON as a file or a dict, shapely in longitude and latitude, or a GeoDataFrame. Pixels
        outside it are NaN, and cost nothing.
    geometry
        Each date lies a fraction of a pixel off. With ``"auto"``, several targets are moved onto a clear date
        near the middle one, so that the series stands still. Give a day to choose that date, or ``"own"``
        to leave each target where it was measured.
    uncertainty
        Add the layer ``uncertainty``: the absolute error to expect, as a mean over the bands, in reflectance.
        It is NaN where ``target_hidden`` is set, since the model cannot know how the ground changed.
    scale
        How much a torch module from elsewhere enlarges. :func:`cubesr.models.wrap` says how it is fed.
    device
        A torch device. By default each worker takes CUDA, else MPS, else its CPU.
    precision
        ``"auto"`` runs the layers in 16 bits where the hardware has them. Either way they only predict
        a residual, which is added in float32.
    resources
        What the network's tasks need of a ``distributed`` worker, such as ``{"GPU": 1}``.
    check_resolution
        False runs a model on pixels of another size than it was trained for.

    Returns
    -------
    The bands on the nested finer grid: (y, x) with a scalar ``time`` for one target, (time, y, x) for
    a list. ``target_hidden``, ``clear_revisits`` and ``days_from_target`` describe each pixel. Ground
    that no date saw is NaN.
    """
    checkpoint = resolve(model, scale, revisits)
    spec: ModelSpec = checkpoint.spec
    dataset = as_dataset(cube)
    if precision not in ("auto", "float32"):
        raise InputError(f"precision={precision!r} is unknown. Use 'auto' or 'float32'.")
    if uncertainty and not spec.config.get("error_width"):
        raise ModelError(
            f"{checkpoint.name} does not predict its error. Use 'sen4x', 'sen4x-lite' or weights from cubesr.train."
        )
    several = np.ndim(target) > 0  # type: ignore[arg-type]
    targets: list[Date] | None = None if target is None else list(target) if several else [target]  # type: ignore[arg-type,list-item]
    if targets == []:
        raise InputError("The list of targets is empty. Give at least one date.")
    settings = (checkpoint, device and str(device), precision, uncertainty)
    options: dict[str, object] = {"precision": precision}
    if "revisit" in dataset.dims:
        plan = plan_selected(dataset, spec.bands, area=area, halo=spec.halo, key=settings)
        _check_agrees(dataset, targets, revisits, geometry)
    else:
        n = spec.revisits if revisits is None else revisits
        anchor = _anchor_day(geometry, targets or [])
        plan = plan_selection(
            dataset, spec.bands, n=n, targets=targets, geometry=anchor, area=area, halo=spec.halo, key=settings
        )
        dates = targets and np.datetime_as_string(plan.times.values, "auto").tolist()
        options |= {"revisits": int(n), "target": dates if several or not dates else dates[0]}
        options |= {"geometry": anchor} if anchor else {}

    if check_resolution:
        check_pixels(checkpoint, plan.grid)
    if plan.area is not None:
        options["area"] = hashlib.sha256(plan.area.wkb).hexdigest()[:16]
    weights = plan.graph.constant("model", checkpoint)
    chunks = plan.over_chunks(CHUNK_PX)
    calls: dict[tuple[int, ...], Call] = {
        index: (_upscale_chunk, stack, window, len(chunks), weights, device, precision, uncertainty)
        for index, (stack, window) in chunks.items()
    }
    with dask.annotate(**{"resources": dict(resources)} if resources else {}):
        upscaled = plan.graph.add("upscale", calls)
    result = xr.Dataset(attrs=provenance(dataset, options, model=checkpoint.name, model_sha256=checkpoint.sha256))
    for number, band in enumerate([*spec.bands, *[UNCERTAINTY] * uncertainty]):
        calls = {index: (operator.getitem, ref, number) for index, ref in upscaled.items()}
        data = plan.graph.array(band, calls, plan.chunks(CHUNK_PX, spec.scale), np.float32)
        meaning = "expected absolute error of the bands" if band == UNCERTAINTY else f"{band} surface reflectance"
        result[band] = ("time", "y", "x"), data, {"long_name": meaning, "units": "1"}
    result = result.assign(plan.quality(CHUNK_PX, spec.scale))
    result = result.assign_coords(time=plan.times) if several else plan.at_target(result.isel(time=0))
    return restore_form(plan.grid.finer(spec.scale).label(result), cube, spec.bands)


def check_pixels(model: Model, grid: Grid) -> None:
    """Refuse pixels of another size than the model knows: it would draw detail of the wrong size."""
    if (known := model.spec.pixel_m) is not None and not grid.resembles(known):
        height, width = grid.ground_m
        raise InputError(
            f"The cube's pixels are {width:.3g} x {height:.3g} m, and {model.name} was trained for {known:.3g} m. Load "
            f"it at {known:.3g} m, use model='bicubic' or weights from cubesr.train, or pass check_resolution=False "
            "(--no-check-resolution)."
        )


def _anchor_day(geometry: Date, targets: Sequence[Date]) -> str | None:
    dates = sorted(map(parse_date, targets))
    if geometry == "own" or (geometry == "auto" and len(dates) < 2):
        return None
    return str((dates[len(dates) // 2] if geometry == "auto" else parse_date(geometry)).astype("M8[D]"))


def _check_agrees(selection: xr.Dataset, targets: list[Date] | None, revisits: int | None, geometry: Date) -> None:
    if geometry not in ("auto", "own"):
        raise InputError("A selection is registered already. For geometry=, call upscale on the cube itself.")
    time = selection.get("time")
    if targets is not None and (
        time is None
        or time.chunks is not None
        or [parse_date(t).astype("M8[D]") for t in targets] != [time.values.astype("M8[D]")]
    ):
        raise InputError(
            f"These revisits were not selected for target={targets}. Give the target to select_revisits, "
            "or call upscale on the cube itself."
        )
    if revisits not in (None, selection.sizes["revisit"]):
        raise InputError(f"revisits={revisits} differs from the selection. Give it to select_revisits as n.")


def _upscale_chunk(
    stack: Stack, window: Window, tasks: int, checkpoint: Model, device: str | None, precision: str, uncertainty: bool
) -> list[np.ndarray]:
    chunk, scale = relative_window(window, stack.window), checkpoint.spec.scale
    if not (wanted := stack.quality["clear_revisits"][chunk] > 0).any():
        nothing = np.broadcast_to(np.float32(np.nan), (1, *shape_of(scale_window(window, scale))))
        return [nothing] * (len(checkpoint.spec.bands) + uncertainty)
    from cubesr.inference.resources import share_of_cores  # only workers need torch
    from cubesr.inference.runner import runner_for

    with share_of_cores(tasks):
        output = run_tiled(runner_for(checkpoint, device, precision), stack.images, chunk, wanted, uncertainty)
    if uncertainty:
        mask_fine_pixels(output[-1], stack.quality["target_hidden"][chunk])
    return output
