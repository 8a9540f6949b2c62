"""``upscale``: a lazy super-resolved image."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import xarray as xr

from cubesr.cube.conventions import UNCERTAINTY, Cube, as_dataset, like
from cubesr.cube.dates import Date, parse_date
from cubesr.cube.graph import Call
from cubesr.cube.grid import Window, within
from cubesr.cube.provenance import provenance
from cubesr.errors import InputError, ModelError
from cubesr.inference.tiling import run_tiled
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
    uncertainty: bool = False,
    scale: int | None = None,
    device: str | None = None,
    precision: Literal["auto", "float32"] = "auto",
) -> Cube:
    """Super-resolve a cube, showing the ground as it was on the target date. Lazy.

    Parameters
    ----------
    cube
        Reflectance (time, y, x) with the model's bands, or the result of ``select_revisits``.
    model
        ``"sen4x"``, ``"sen4x-lite"`` or ``"bicubic"``; the path of a checkpoint; a Hugging Face repository
        as ``"hf://owner/name"``; or a torch module.
    target
        A day, or a list of days. By default, a clear date near the middle of the period.
    revisits
        How many dates to fuse. By default, as many as the model was trained for.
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
        plan = plan_selected(dataset, spec.bands, halo=spec.halo, key=settings)
        _check_agrees(dataset, targets, revisits)
    else:
        n = spec.revisits if revisits is None else revisits
        plan = plan_selection(dataset, spec.bands, n=n, targets=targets, halo=spec.halo, key=settings)
        dates = targets and np.datetime_as_string(plan.times.values, "auto").tolist()
        options |= {"revisits": int(n), "target": dates if several or not dates else dates[0]}

    weights = plan.graph.constant("model", checkpoint)
    chunks = plan.over_chunks(CHUNK_PX)
    calls: dict[tuple[int, ...], Call] = {
        index: (_upscale_chunk, stack, window, len(chunks), weights, device, precision, uncertainty)
        for index, (stack, window) in chunks.items()
    }
    upscaled = plan.graph.add("upscale", calls)
    result = xr.Dataset(attrs=provenance(dataset, options, model=checkpoint.name, model_sha256=checkpoint.sha256))
    for number, band in enumerate([*spec.bands, *[UNCERTAINTY] * uncertainty]):
        calls = {index: (operator.getitem, ref, number) for index, ref in upscaled.items()}
        data = plan.graph.array(band, calls, plan.chunks(CHUNK_PX, spec.scale), np.float32)
        meaning = "expected absolute error of the bands" if band == UNCERTAINTY else f"{band} surface reflectance"
        result[band] = ("time", "y", "x"), data, {"long_name": meaning, "units": "1"}
    result = result.assign(plan.quality(CHUNK_PX, spec.scale))
    result = result.assign_coords(time=plan.times) if several else result.isel(time=0).assign_coords(time=plan.times[0])
    return like(plan.grid.finer(spec.scale).label(result), cube, spec.bands)


def _check_agrees(selection: xr.Dataset, targets: list[Date] | None, revisits: int | None) -> None:
    time = selection["time"]
    if targets is not None and (
        time.chunks is not None or [parse_date(t).astype("M8[D]") for t in targets] != [time.values.astype("M8[D]")]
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
    from cubesr.inference.runner import runner_for, share_of_cores  # only workers need torch

    runner = runner_for(checkpoint, device, precision)
    with share_of_cores(tasks):
        chunk, layers = within(window, stack.window), len(checkpoint.spec.bands) + uncertainty
        output = run_tiled(
            lambda tiles: runner(tiles, uncertainty), checkpoint, stack.images, chunk, runner.batch, layers
        )
    if uncertainty and (hidden := stack.quality["target_hidden"][chunk]).any():
        output[-1][0, hidden.repeat(checkpoint.spec.scale, 0).repeat(checkpoint.spec.scale, 1)] = np.nan
    return output
