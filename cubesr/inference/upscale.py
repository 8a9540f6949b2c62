"""``upscale``: a lazy super-resolved image."""

from __future__ import annotations

import hashlib
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

import dask
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.blocks.graph import Call
from cubesr.core.area import Area
from cubesr.core.cube import UNCERTAINTY, Cube, normalise_cube, restore_form
from cubesr.core.grid import (
    Grid,
    Window,
    full_window,
    intersect_windows,
    iter_blocks,
    relative_window,
    scale_window,
    shape_of,
)
from cubesr.core.provenance import build_provenance
from cubesr.core.times import Date
from cubesr.errors import InputError, ModelError
from cubesr.imaging.morphology import dilate
from cubesr.imaging.warp import Resampler, find_nearest_pixels
from cubesr.inference.tiling import mask_fine_pixels, run_tiled, widen_halo
from cubesr.io.exports import Resampling, check_resampling, enclose_pixels, map_pixels
from cubesr.models import Model, ModelSpec
from cubesr.models.registry import list_shipped, resolve_upscaler
from cubesr.revisits.mosaic import NativeStack, Stack
from cubesr.revisits.native import CONTEXT_PX
from cubesr.revisits.plan import plan_selected, plan_selection
from cubesr.revisits.targets import MAX_DAYS, TargetLike, check_any_date, list_targets, parse_target
from cubesr.revisits.user_mask import label_mask
from cubesr.sensors import BANDS_20M, SENTINEL2

if TYPE_CHECKING:
    from cubesr.inference.tile import Method
    from cubesr.models.registry import ModelLike

CHUNK_PX = 512
_WARP_TILE_PX, _WARP_LOBES = 256, 3


def upscale(
    cube: Cube,
    model: ModelLike = "sen4x",
    *,
    target: TargetLike | Sequence[TargetLike] | None = None,
    every: str | None = None,
    mask: xr.DataArray | NDArray[np.bool_] | None = None,
    max_days: float | None = MAX_DAYS,
    revisits: int | None = None,
    area: Area = None,
    geometry: Date | Literal["auto", "own"] = "auto",
    export_resampling: Resampling = "auto",
    uncertainty: bool = False,
    scale: int | None = None,
    device: str | None = None,
    precision: Literal["auto", "float32"] = "auto",
    resources: Mapping[str, float] | None = None,
    check_resolution: bool = True,
) -> Cube:
    """Super-resolve a cube, showing the ground as it was on a day or in a period, with clouds filled. Lazy.

    Parameters
    ----------
    cube : xarray.Dataset or xarray.DataArray
        Reflectance (time, y, x) with the model's bands, in any form of docs/cubes.md; or the result
        of ``select_revisits``. Any of Sentinel-2's 20 m bands in it are sharpened too (docs/bands.md).
    model : str, path or torch.nn.Module, default "sen4x"
        ``"sen4x"``, ``"sen4x-lite"`` or ``"bicubic"``; the path of a checkpoint; a Hugging Face repository
        as ``"hf://owner/name"``; or a torch module.
    target : str, date, slice or list of them, optional
        A day, or a period: ``"2023-06"``, ``"2023"``, ``"2023-06-01/2023-08-31"`` or a slice. By default, a clear
        date near the middle of the cube.
    every : str, optional
        A pandas frequency, such as ``"MS"``. It divides ``target``, or else the whole cube, into a series of periods.
    mask : xarray.DataArray or numpy.ndarray of bool, optional
        True where a pixel must not be used, as (time, y, x) or (y, x). It adds to :func:`cloud_mask`.
    max_days : float or None, default 90
        How far from the target a shown pixel may be. Ground that no such date saw is NaN.
    revisits : int, optional
        How many dates to fuse. By default, as many as the model was trained for.
    area : path, dict, shapely geometry or GeoDataFrame, optional
        Polygons; without a CRS, in longitude and latitude. Pixels outside them are NaN, and cost nothing.
    geometry : "auto", "own" or date, default "auto"
        Each date lies a fraction of a pixel off. With ``"auto"``, several targets are co-registered to a clear date
        near the middle one, so that the series stands still. Give a day to choose that date, or ``"own"``
        to leave each target where it was measured.
    export_resampling : {"auto", "nearest", "bilinear", "cubic", "none"}, default "auto"
        How an exporter warped the cube off Sentinel-2's own grid. Nearest neighbour is undone. ``"auto"`` tells it
        from the pixels, and records it in the layer ``export_kernel``. ``"none"`` takes the pixels as they are.
    uncertainty : bool, default False
        Add the layer ``uncertainty``: the absolute error to expect, as a mean over the bands, in reflectance.
        It is NaN where ``target_hidden`` is set, since the model cannot know how the ground changed.
    scale : int, optional
        How much a torch module from elsewhere enlarges. :func:`cubesr.models.wrap` says how it is fed.
    device : str, optional
        A torch device. By default each worker takes CUDA, else MPS, else its CPU.
    precision : {"auto", "float32"}, default "auto"
        ``"auto"`` runs the layers in 8 bits on an x86 CPU, and in 16 on a GPU. Either way they only predict
        a residual, which is added in float32.
    resources : mapping, optional
        What the network's tasks need of a ``distributed`` worker, such as ``{"GPU": 1}``.
    check_resolution : bool, default True
        False runs a model on pixels of another size than it was trained for.

    Returns
    -------
    xarray.Dataset or xarray.DataArray
        The bands on the nested finer grid: (y, x) with a scalar ``time`` for one target, (time, y, x) for
        a list or ``every``. ``target_hidden``, ``clear_revisits`` and ``days_from_target`` describe each pixel.

    Raises
    ------
    InputError
        If the cube is not georeferenced reflectance of the model's pixel size, an option is invalid, or nothing
        can be shown within ``max_days``.
    ModelError
        If the model cannot be found or loaded.

    Examples
    --------
    >>> from cubesr import demo
    >>> fine = demo.make_cube().sr.upscale("sen4x-lite", target="2023-06")
    >>> fine.rio.resolution()
    (2.5, -2.5)
    """
    checkpoint = resolve_upscaler(model, scale, revisits)
    dataset = normalise_cube(cube)
    coarse = [role for role in BANDS_20M if role in dataset and role not in checkpoint.spec.bands]
    checkpoint, bands, method = _choose_method(checkpoint, dataset, coarse)
    carried = coarse if coarse and Grid.of(dataset).resembles(SENTINEL2.pixel_m) else []
    spec: ModelSpec = checkpoint.spec
    if precision not in ("auto", "float32"):
        raise InputError(f"precision={precision!r} is unknown. Use 'auto' or 'float32'.")
    if uncertainty and not spec.predicts_error:
        raise ModelError(
            f"{checkpoint.name} does not predict its error. Use 'sen4x', 'sen4x-lite' or weights from cubesr.train."
        )
    check_resampling(export_resampling)
    targets, several = list_targets(target)
    several |= every is not None
    settings = (checkpoint, device and str(device), precision, uncertainty, method)
    options: dict[str, object] = {"precision": precision}
    if "revisit" in dataset.dims:
        plan = plan_selected(dataset, bands, area=area, halo=widen_halo(spec), coarse_bands=carried, key=settings)
        given = {"every": every is not None, "mask": mask is not None, "max_days": max_days != MAX_DAYS}
        given["export_resampling"] = export_resampling != "auto"
        _check_agrees(dataset, targets, revisits, given | {"geometry": geometry not in ("auto", "own")})
    else:
        n = spec.revisits if revisits is None else revisits
        plan = plan_selection(
            dataset,
            bands,
            n=n,
            targets=targets,
            every=every,
            geometry=None if geometry == "own" else geometry,
            mask=label_mask(mask, cube),
            max_days=max_days,
            area=area,
            halo=widen_halo(spec),
            export_resampling=export_resampling if _suits_sentinel2(checkpoint) else "none",
            native_chunk_px=CHUNK_PX,
            coarse_bands=carried,
            shift_result=True,
            device=device,
            key=settings,
        )
        assert plan.selector is not None
        check_any_date(plan.targets, plan.selector.times, plan.selector.max_days)
        options |= plan.describe(int(n), several=several)
        options |= {} if export_resampling == "auto" else {"export_resampling": export_resampling}

    if check_resolution:
        check_pixels(checkpoint, plan.grid)
    outputs = bands + list(plan.coarse_bands)  # of a band that is in both, the second counts
    numbers = {band: number for number, band in enumerate(outputs)}
    if left_out := [role for role in coarse if role not in numbers]:
        cause = "are not reflectance like the other bands" if carried else "are sharpened only on a grid of 10 m"
        warnings.warn(f"The result lacks {left_out}: they {cause}.", stacklevel=2)
    if plan.area is not None:
        options["area"] = hashlib.sha256(plan.area.wkb).hexdigest()[:16]
    weights = plan.graph.constant("model", checkpoint)
    chunks = plan.over_chunks(CHUNK_PX)
    calls: dict[tuple[int, ...], Call] = {
        index: (_upscale_chunk, stack, window, len(chunks), weights, device, precision, uncertainty, method)
        for index, (stack, window) in chunks.items()
    }
    with dask.annotate(**{"resources": dict(resources)} if resources else {}):
        upscaled = plan.graph.add("upscale", calls)
    result = xr.Dataset(attrs=build_provenance(dataset, options, model=checkpoint.name, model_sha256=checkpoint.sha256))
    for band, number in (numbers | ({UNCERTAINTY: -1} if uncertainty else {})).items():
        calls = {index: (operator.getitem, ref, number) for index, ref in upscaled.items()}
        data = plan.graph.array(band, calls, plan.chunks(CHUNK_PX, spec.scale), np.float32)
        meaning = "expected absolute error of the bands" if band == UNCERTAINTY else f"{band} surface reflectance"
        result[band] = ("time", "y", "x"), data, {"long_name": meaning, "units": "1"}
    result = result.assign(plan.quality(CHUNK_PX, spec.scale))
    result = result.assign_coords(time=plan.times) if several else plan.at_target(result.isel(time=0))
    return restore_form(plan.grid.finer(spec.scale).label(result), cube, list(numbers))


def _choose_method(model: Model, cube: xr.Dataset, coarse: list[str]) -> tuple[Model, list[str], Method]:
    """The model to run, its bands, and how the ``coarse`` bands reach its grid.

    In a cube of coarse bands alone, they take the place of the model's: dates are selected by them.
    """
    bands, interpolates = model.spec.bands, model.spec.architecture == "bicubic"
    if not coarse or any(band in cube for band in bands) or model.name not in list_shipped():
        return model, bands, "bicubic" if interpolates else "guided"
    if not interpolates:
        advice = f"Without {bands}, {coarse} are only interpolated. Load those too for detail finer than 20 m."
        warnings.warn(advice, stacklevel=3)
    return resolve_upscaler("bicubic"), coarse, "bicubic" if interpolates else "unguided"


def check_pixels(model: Model, grid: Grid) -> None:
    """Refuse pixels of another size than the model knows: it would draw detail of the wrong size."""
    if (known := model.spec.pixel_m) is not None and not grid.resembles(known):
        height, width = grid.ground_m
        raise InputError(
            f"The cube's pixels are {width:.3g} x {height:.3g} m, and {model.name} was trained for {known:.3g} m. Load "
            f"it at {known:.3g} m, use model='bicubic' or weights from cubesr.train, or pass check_resolution=False "
            "(--no-check-resolution)."
        )


def _suits_sentinel2(model: Model) -> bool:
    return model.spec.pixel_m is None or math.isclose(model.spec.pixel_m, SENTINEL2.pixel_m, rel_tol=0.03)


def _check_agrees(
    selection: xr.Dataset, targets: list[TargetLike] | None, revisits: int | None, given: dict[str, bool]
) -> None:
    if options := [name for name, is_given in given.items() if is_given]:
        raise InputError(f"A selection is made and registered already. For {options[0]}=, call upscale on the cube.")
    time = selection.get("time")
    if targets is not None and (
        time is None
        or time.chunks is not None
        or [parse_target(t, time.values[None]).ends[0] for t in targets] != [time.values.astype("M8[D]")]
    ):
        raise InputError(
            f"These revisits were not selected for target={targets}. Give the target to select_revisits, "
            "or call upscale on the cube itself."
        )
    if revisits not in (None, selection.sizes["revisit"]):
        raise InputError(f"revisits={revisits} differs from the selection. Give it to select_revisits as n.")


def _upscale_chunk(
    stack: Stack,
    window: Window,
    tasks: int,
    checkpoint: Model,
    device: str | None,
    precision: str,
    uncertainty: bool,
    method: Method,
) -> list[np.ndarray]:
    chunk, scale = relative_window(window, stack.window), checkpoint.spec.scale
    if not (wanted := stack.quality["clear_revisits"][chunk] > 0).any():
        if tasks == 1:  # of a larger result, only a writer sees all chunks
            raise InputError(
                "The result has no valid pixel: within max_days of the target, every date is cloudy, masked or has "
                "no data. Look at `cube.sr.cloud_mask()`; load more dates, raise max_days, or choose another target."
            )
        nothing = np.broadcast_to(np.float32(np.nan), (1, *shape_of(scale_window(window, scale))))
        return [nothing] * (stack.pixels.shape[1] + len(stack.coarse) + uncertainty)
    from cubesr.inference.runner import get_runner  # only workers need torch
    from cubesr.resources import limit_threads

    with limit_threads(tasks):
        run = partial(run_tiled, get_runner(checkpoint, device, precision), with_error=uncertainty, method=method)
        if (native := stack.native.get((window[0].start, window[1].start))) is None:
            output = run(stack.pixels, chunk, wanted, coarse=stack.coarse, shift=stack.shift)
        else:
            output = _run_on_native_grid(run, native, wanted, scale)
    if uncertainty:
        mask_fine_pixels(output[-1], stack.quality["target_hidden"][chunk])
    if (outside := stack.outside_area(window, scale)) is not None:
        for layer in output:
            layer[0, outside] = np.nan
    return output


def _run_on_native_grid(
    run: Callable[..., list[NDArray[np.float32]]], native: NativeStack, wanted: NDArray[np.bool_], scale: int
) -> list[NDArray[np.float32]]:
    """As ``run``, which is ``run_tiled``, with the output warped onto the chunk's finer grid."""
    under = np.zeros(native.grid.shape, bool)
    under.flat[find_nearest_pixels(map_pixels(native.chunk_grid, native.grid).locate(), under.shape)[wanted]] = True
    layers = run(native.images, native.core, dilate(under, CONTEXT_PX + 1), coarse=native.coarse, shift=native.shift)
    source, target = native.grid.finer(scale), native.chunk_grid.finer(scale)
    output = np.empty((len(layers), 1, *target.shape), np.float32)
    for _, tile in iter_blocks(target.shape, _WARP_TILE_PX):
        around = intersect_windows(enclose_pixels(target.part(tile), source, _WARP_LOBES), full_window(source.shape))
        resampler = Resampler(map_pixels(target.part(tile), source.part(around)), shape_of(around), _WARP_LOBES)
        output[:, 0, *tile] = resampler.interpolate(np.stack([layer[0, *around] for layer in layers]))
    return [mask_fine_pixels(layer, ~wanted) for layer in output]
