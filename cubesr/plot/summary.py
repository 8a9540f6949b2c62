"""The accessor's repr. It computes nothing, and does not import matplotlib."""

import numpy as np
import xarray as xr
from dask.utils import format_bytes

from cubesr.core.bands import SCL
from cubesr.core.cube import LAYERS, SOURCE, normalise_cube, prepare_series
from cubesr.core.grid import Grid
from cubesr.core.provenance import COMPLETE
from cubesr.io.writers.layout import list_gridded
from cubesr.plot.view import describe_crs, describe_pixel, describe_size, is_lazy
from cubesr.sensors import RGBN


def is_stable_mask(cube: xr.Dataset) -> bool:
    return "stable" in cube and "first" in cube.coords


def summarise(image: xr.Dataset | xr.DataArray) -> str:
    """Say what was recognised and what to call next, or why the cube cannot be used."""
    try:
        cube = normalise_cube(image)
        grid, names = Grid.of(cube), list_gridded(cube)
        kind, calls = _classify(cube, grid)
        layers = [name for name in names if name in (SCL, "stable", *LAYERS)]
        bands = [name for name in names if name not in layers]
        types = ", ".join(sorted({str(cube[band].dtype) for band in bands}))
        size = format_bytes(sum(cube[name].nbytes for name in names))
        rows = {
            "bands": bands and f"{', '.join(bands)} ({types})",
            "layers": ", ".join(layers),
            "dates": _describe_dates(cube),
            "grid": f"{grid.shape[1]} x {grid.shape[0]} px of {describe_pixel(grid)}, {describe_size(grid)}",
            "crs": describe_crs(grid),
            "size": f"{size}, {'lazy' if any(is_lazy(cube[name]) for name in names) else 'in memory'}",
            "warning": cube.attrs.get(COMPLETE) is False and "the store is unfinished; run its write again",
        } | calls
    except Exception as error:  # a repr that raises hides the object from debuggers and notebooks
        return f"<cubesr: this {type(image).__name__} cannot be used>\n  {error}"
    return "\n".join([f"<cubesr: {kind}>", *(f"  {name + ':':<9}{text}" for name, text in rows.items() if text)])


def _classify(cube: xr.Dataset, grid: Grid) -> tuple[str, dict[str, str]]:
    if is_stable_mask(cube):
        return "stable mask", {"next": ".plot(), .plot.stable(archive), .to_zarr(store)"}
    if SOURCE in cube:
        return "result of fill_gaps", {"next": ".plot.years(), .plot.slider(cube), .to_zarr(store)"}
    if "revisit" in cube.dims:
        return f"selection of {cube.sizes['revisit']} revisits", {"next": ".upscale(), .plot()"}
    if "model" in cube.attrs or "target_hidden" in cube:
        model = f" by {cube.attrs['model']}" if "model" in cube.attrs else ""
        return f"result of upscale{model}", {"next": ".plot(), .plot.slider(cube), .to_zarr(store), .to_cog(path)"}
    if (grid.pixel_m or np.inf) < 5:
        several = ".plot.years(), .stable_mask(), " * (cube.sizes.get("time", 1) > 1)
        return "high-resolution imagery", {"next": f".plot(), {several}cube.sr.fill_gaps(this)"}
    try:
        prepare_series(cube, RGBN)
    except ValueError as error:
        return "imagery", {"upscale": str(error)}
    return "cube", {"next": ".upscale(target=...), .dry_run(), .fill_gaps(archive), .plot(), .plot.revisits()"}


def _describe_dates(cube: xr.Dataset) -> str:
    if is_stable_mask(cube):
        return f"{cube.sizes.get('pair', 1)} pair(s)"
    if "time" not in cube.coords:
        return "none"
    if cube["time"].chunks is not None:
        return "1, known once it is computed"
    times = np.sort(cube["time"].values, None)
    days = [str(time)[:10] for time in (*times[:1], *times[-1:])]
    return days[0] if len(times) == 1 else f"{len(times)}, from {' to '.join(days)}"
