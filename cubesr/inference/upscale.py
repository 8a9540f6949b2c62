"""``upscale``: a lazy super-resolved image."""

import operator
import os
from collections.abc import Sequence
from typing import Literal

import numpy as np
import xarray as xr

from cubesr import models
from cubesr.cube.conventions import Cube, as_dataset, like
from cubesr.cube.dates import Date, parse_date
from cubesr.cube.graph import Call
from cubesr.cube.grid import Window, within
from cubesr.cube.provenance import provenance
from cubesr.errors import InputError
from cubesr.inference.tiling import run_tiled
from cubesr.revisits.mosaic import Stack
from cubesr.revisits.plan import plan_selected, plan_selection

CHUNK_PX = 512


def upscale(
    cube: Cube,
    model: str | os.PathLike[str] = "sen4x",
    *,
    target: Date | Sequence[Date] | None = None,
    revisits: int | None = None,
    device: str | None = None,
    precision: Literal["auto", "float32"] = "auto",
) -> Cube:
    """Super-resolve a cube, showing the ground as it was on the target date. Lazy.

    Parameters
    ----------
    cube
        Reflectance (time, y, x) with the model's bands, or the result of ``select_revisits``.
    model
        The name of shipped weights, or the path of a checkpoint.
    target
        A day, or a list of days. By default, a clear date near the middle of the period.
    revisits
        How many dates to fuse. By default, as many as the model was trained for.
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
    checkpoint = models.find(model)
    spec, dataset = checkpoint.spec, as_dataset(cube)
    if precision not in ("auto", "float32"):
        raise InputError(f"precision={precision!r} is unknown. Use 'auto' or 'float32'.")
    several = np.ndim(target) > 0  # type: ignore[arg-type]
    targets: list[Date] | None = None if target is None else list(target) if several else [target]  # type: ignore[arg-type,list-item]
    if targets == []:
        raise InputError("The list of targets is empty. Give at least one date.")
    settings = (checkpoint, device and str(device), precision)
    options: dict[str, object] = {"precision": precision}
    if "revisit" in dataset.dims:
        plan = plan_selected(dataset, spec.bands, halo=spec.halo, key=settings)
        _check_agrees(dataset, targets, revisits)
    else:
        n = spec.revisits if revisits is None else revisits
        plan = plan_selection(dataset, spec.bands, n=n, targets=targets, halo=spec.halo, key=settings)
        dates = targets and np.datetime_as_string(plan.times.values, "auto").tolist()
        options |= {"revisits": int(n), "target": dates if several or not dates else dates[0]}

    chunks = plan.over_chunks(CHUNK_PX)
    calls: dict[tuple[int, ...], Call] = {
        index: (_upscale_chunk, stack, window, len(chunks), checkpoint, device, precision)
        for index, (stack, window) in chunks.items()
    }
    upscaled = plan.graph.add("upscale", calls)
    result = xr.Dataset(attrs=provenance(dataset, options, model=checkpoint.name, model_sha256=checkpoint.sha256))
    for number, band in enumerate(spec.bands):
        calls = {index: (operator.getitem, ref, number) for index, ref in upscaled.items()}
        data = plan.graph.array(band, calls, plan.chunks(CHUNK_PX, spec.scale), np.float32)
        result[band] = ("time", "y", "x"), data, {"long_name": f"{band} surface reflectance", "units": "1"}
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
    stack: Stack, window: Window, tasks: int, checkpoint: models.Checkpoint, device: str | None, precision: str
) -> list[np.ndarray]:
    from cubesr.inference.runner import runner_for, share_of_cores  # only workers need torch

    runner = runner_for(checkpoint, device, precision)
    with share_of_cores(tasks):
        return run_tiled(runner, checkpoint.spec, stack.images, within(window, stack.window), runner.batch)
