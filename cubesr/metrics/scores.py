"""``evaluate``: lazy scores of an image, against a reference and against its coarse input."""

from collections.abc import Iterable, Sequence

import numpy as np
import xarray as xr

from cubesr.core.dates import Date
from cubesr.core.grid import Grid
from cubesr.errors import InputError
from cubesr.metrics.job import Job
from cubesr.metrics.metrics import chosen
from cubesr.metrics.pairing import check_same_grid, paired_steps, shared_bands, shared_ground
from cubesr.metrics.scene import Scene, opened
from cubesr.metrics.shown import shown
from cubesr.metrics.units import check_range


def evaluate(
    image: xr.Dataset | xr.DataArray,
    reference: xr.Dataset | xr.DataArray | None = None,
    *,
    data_range: float | None = None,
    cube: xr.Dataset | xr.DataArray | None = None,
    target: Date | Sequence[Date] | None = None,
    metrics: str | Iterable[str] | None = None,
    align: bool = False,
    harmonise: bool = False,
) -> xr.Dataset:
    """Score an image against a true one, against the coarse cube that it was made from, or both. Lazy.

    The bands that all inputs have are scored, without NaN and declared no-data. Chunks do not change a result.

    Parameters
    ----------
    image
        (y, x) or (time, y, x), such as a result of ``upscale`` or ``fill_gaps``.
    reference
        A true image on the same grid: one date, or the image's dates.
    data_range
        The value of white, for PSNR, SSIM and LPIPS, and of a ``cube`` that is no reflectance. By default 1 for
        reflectance and 255 for ``uint8``.
    cube
        The coarse input: a time series, a single image, or the result of ``select_revisits``.
    target
        The day of ``cube`` that the image shows, or one for each step. By default the image's own ``time``.
    metrics
        Names among ``psnr``, ``ssim``, ``mse``, ``sam``, ``lpips``, ``inconsistency``, and opensr-test's
        ``reflectance``, ``spectral``, ``spatial``, ``synthesis``, ``hallucination``, ``omission`` and
        ``improvement``. ``"opensr"`` and ``"all"`` stand for those that the inputs allow. By default the first
        four with a reference, and ``inconsistency`` with a cube.
    align
        First move the reference onto the cube, or without one onto the image. Ground with no sure match is left out.
    harmonise
        First bring the reference, in any unit, to the cube's radiometry, or without one to the image's.

    Returns
    -------
    One variable a score, along ``time`` if an input has several dates. ``band_psnr`` and the like lie along ``band``.
    ``pixels`` and ``coarse_pixels`` count what was compared, ``inconsistency_map`` lies on the cube's grid, and
    ``shift_y`` and ``shift_x`` are what ``align`` found, in the image's pixels.
    """
    if reference is None and cube is None:
        raise InputError(
            "There is nothing to compare with. Give a true image as reference, the input as cube=, or both."
        )
    if reference is None and (align or harmonise):
        raise InputError("align and harmonise change the reference, and there is none. Give one, or leave them out.")
    if cube is None and target is not None:
        raise InputError(f"target={target!r} picks a date of the coarse input, and there is none. Give it as cube=.")
    check_range(data_range)
    given = {"image": image, "reference": reference, "cube": cube}
    inputs = {role: opened(each, role) for role, each in given.items() if each is not None}
    grids = {role: Grid.of(dataset) for role, dataset in inputs.items()}
    if "reference" in grids:
        check_same_grid(grids["image"], grids["reference"])
    ground = shared_ground(grids["cube"], grids["image"]) if "cube" in grids else None
    bands = shared_bands(inputs)
    job = Job(chosen(metrics, inputs, bands), data_range, align, harmonise)
    times, steps = paired_steps(inputs["image"], inputs.get("reference"))
    targets: list[Date | None] = list(target) if np.ndim(target) else [target] * len(steps)  # type: ignore[arg-type,list-item]
    if len(targets) != len(steps):
        raise InputError(f"target has {len(targets)} days, and the image {len(steps)}. Give one for each step.")

    results = []
    for (ours, theirs), day in zip(steps, targets, strict=True):
        coarse = ground and (shown(inputs["cube"], ours, bands, day, data_range, ground), ground[1])
        results.append(job.scores(Scene.of(ours, bands), None if theirs is None else Scene.of(theirs, bands), coarse))
    scores = results[0]
    if times is not None:
        scores = xr.concat(results, "time").assign_coords({"time": times.variable} if "time" in times.coords else {})
    if "band" in scores.dims:
        scores = scores.assign_coords(band=bands)
    return grids["cube"].part(ground[0]).label(scores) if ground and "y" in scores.dims else scores
