"""``evaluate``: lazy scores of an image, against a reference and against its coarse input.

Modules that need torch are imported where a score needs them.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np
import xarray as xr

from cubesr.blocks.passes import LazyObject, Results, apply_lazily, pick_array
from cubesr.core.grid import Grid, Window, full_window
from cubesr.core.times import Date
from cubesr.errors import InputError
from cubesr.metrics.fidelity import DataRange, score_fidelity
from cubesr.metrics.inputs import (
    HIDDEN,
    MaskedImage,
    check_same_grid,
    find_overlap,
    find_shared_bands,
    normalise_input,
    pair_dates,
)
from cubesr.sensors import RGB


class Metric(NamedTuple):
    meaning: str
    needs: tuple[str, ...]
    per_band: bool = False


_REFERENCE, _CUBE, _BOTH = ("reference",), ("cube",), ("reference", "cube")
FIDELITY = {
    "psnr": Metric("peak signal-to-noise ratio, in dB", _REFERENCE, per_band=True),
    "ssim": Metric("structural similarity", _REFERENCE, per_band=True),
    "mse": Metric("mean squared error", _REFERENCE, per_band=True),
    "sam": Metric("mean spectral angle, in degrees", _REFERENCE),
}
CONSISTENCY = {
    "reflectance": Metric("mean absolute difference of the reduced image from the input", _CUBE, per_band=True),
    "spectral": Metric("mean spectral angle between the reduced image and the input, in degrees", _CUBE),
    "spatial": Metric("shift between the reduced image and the input, in coarse pixels", _CUBE),
}
CORRECTNESS = {
    "synthesis": Metric("mean absolute detail added to the input", _BOTH, per_band=True),
    "hallucination": Metric("share of detail that is in neither the input nor the reference", _BOTH),
    "omission": Metric("share of detail that stayed as in the input", _BOTH),
    "improvement": Metric("share of detail that came closer to the reference", _BOTH),
}
METRICS = {
    **FIDELITY,
    "lpips": Metric("learned perceptual distance, on VGG-16", _REFERENCE),
    "inconsistency": Metric("mean absolute difference from the input, as the sensor sees it", _CUBE, per_band=True),
    **CONSISTENCY,
    **CORRECTNESS,
}
_GROUPS = {"all": list(METRICS), "opensr": [*CONSISTENCY, *CORRECTNESS]}
_DEFAULT = [*FIDELITY, "inconsistency"]
_EXTRAS = {
    "pixels": "pixels compared with the reference",
    "coarse_pixels": "pixels of the cube compared with the image",
    "shift_y": "offset of the reference in pixels, positive to the south",
    "shift_x": "offset of the reference in pixels, positive to the east",
}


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
    image : xarray.Dataset or xarray.DataArray
        (y, x) or (time, y, x), such as a result of ``upscale`` or ``fill_gaps``.
    reference : xarray.Dataset or xarray.DataArray, optional
        A true image on the same grid: one date, or the image's dates.
    data_range : float, optional
        The value of white, for PSNR, SSIM and LPIPS, and of a ``cube`` that is no reflectance. By default 1 for
        reflectance and 255 for ``uint8``.
    cube : xarray.Dataset or xarray.DataArray, optional
        The coarse input: a time series, a single image, or the result of ``select_revisits``.
    target : str, datetime or a sequence of them, optional
        The day or period of ``cube`` that the image shows, or one for each step. By default the image's own.
    metrics : str or iterable of str, optional
        Names among ``psnr``, ``ssim``, ``mse``, ``sam``, ``lpips``, ``inconsistency``, and opensr-test's
        ``reflectance``, ``spectral``, ``spatial``, ``synthesis``, ``hallucination``, ``omission`` and
        ``improvement``. ``"opensr"`` and ``"all"`` stand for those that the inputs allow. By default the first
        four with a reference, and ``inconsistency`` with a cube.
    align : bool
        First co-register the reference to the cube, or without one to the image. Blocks with no match are left out.
    harmonise : bool
        First bring the reference, in any unit, to the cube's radiometry, or without one to the image's.

    Returns
    -------
    xarray.Dataset
        One variable a score, along ``time`` if an input has several dates. ``band_psnr`` and the like lie along
        ``band``. ``pixels`` and ``coarse_pixels`` count what was compared, ``inconsistency_map`` lies on the cube's
        grid, and ``shift_y`` and ``shift_x`` are what ``align`` found, in the image's pixels.

    Raises
    ------
    InputError
        If the inputs differ in grid, unit or dates, share no band, or do not allow a metric. The units of lazy
        images are checked when the scores are computed.
    ModelError
        If ``lpips`` is asked for and its weights cannot be had.

    Examples
    --------
    >>> from cubesr import demo
    >>> cube = demo.make_cube()
    >>> fine = cube.sr.upscale("bicubic", target=demo.TARGET).compute()
    >>> float(fine.sr.evaluate(cube=cube).inconsistency) < 0.01
    True
    >>> round(float(fine.sr.evaluate(fine + 0.01).psnr))
    40
    """
    if reference is None and cube is None:
        raise InputError(
            "There is nothing to compare with. Give a true image as reference, the input as cube=, or both."
        )
    if reference is None and (align or harmonise):
        raise InputError("align and harmonise change the reference, and there is none. Give one, or leave them out.")
    if cube is None and target is not None:
        raise InputError(f"target={target!r} picks a date of the coarse input, and there is none. Give it as cube=.")
    is_number = isinstance(data_range, Real) and not isinstance(data_range, bool)
    if data_range is not None and not (is_number and 0 < data_range < np.inf):
        raise InputError(f"data_range={data_range!r} must be a number above zero, such as 1 or 255.")
    given = {"image": image, "reference": reference, "cube": cube}
    inputs = {role: normalise_input(each, role) for role, each in given.items() if each is not None}
    grids = {role: Grid.of(dataset) for role, dataset in inputs.items()}
    if "reference" in grids:
        remedy = "Open it with `cubesr.open_archive(..., like=cube)`, or use `reference.rio.reproject_match(image)`."
        if grids["reference"].ground_m[1] > 1.5 * grids["image"].ground_m[1]:
            remedy = f"If it is the coarse input, pass it as cube= instead. Otherwise: {remedy}"
        check_same_grid(grids["image"], grids["reference"], "reference", remedy)
    overlap = find_overlap(grids["cube"], grids["image"]) if "cube" in grids else None
    bands = find_shared_bands(inputs)
    names = _resolve_metrics(metrics, inputs, bands)
    times, steps = pair_dates(inputs["image"], inputs.get("reference"))
    targets: list[Date | None] = list(target) if np.ndim(target) else [target] * len(steps)  # type: ignore[arg-type,list-item]
    if len(targets) != len(steps):
        raise InputError(f"target has {len(targets)} days, and the image {len(steps)}. Give one for each step.")

    results = []
    for (ours, theirs), day in zip(steps, targets, strict=True):
        coarse = None
        if overlap:
            from cubesr.metrics.consistency import rebuild_coarse_image

            coarse = rebuild_coarse_image(inputs["cube"], ours, bands, day, data_range, overlap), overlap[1]
        truth = None if theirs is None else MaskedImage.of(theirs, bands)
        results.append(_score_date(MaskedImage.of(ours, bands), truth, coarse, names, data_range, align, harmonise))
    scores = results[0]
    if times is not None:
        scores = xr.concat(results, "time").assign_coords({"time": times.variable} if "time" in times.coords else {})
    if "band" in scores.dims:
        scores = scores.assign_coords(band=bands)
    return grids["cube"].part(overlap[0]).label(scores) if overlap and "y" in scores.dims else scores


def _resolve_metrics(metrics: str | Iterable[str] | None, given: Collection[str], bands: Collection[str]) -> list[str]:
    """The names asked for. A group stands for those of its scores that the ``given`` inputs allow."""
    allowed = [name for name, metric in METRICS.items() if set(metric.needs) <= set(given)]
    if metrics is None:
        return [name for name in _DEFAULT if name in allowed]
    wanted: set[str] = set()
    for asked in metrics if isinstance(metrics, Iterable) and not isinstance(metrics, str) else [metrics]:
        if (name := str(asked).strip().lower()) not in (*METRICS, *_GROUPS):
            raise InputError(f"The metric {asked!r} is unknown. Choose from {[*METRICS, *_GROUPS]}.")
        members = _GROUPS.get(name, [name])
        if not (possible := set(members) & set(allowed)):
            lacking = " and ".join(f"{need}=" for need in METRICS[members[0]].needs if need not in given)
            raise InputError(f"{name!r} needs {lacking}: cube is the coarse input, reference a true sharp image.")
        wanted |= possible - {"lpips"} if name == "all" and not set(RGB) <= set(bands) else possible
    if not wanted:
        raise InputError(f"metrics={metrics!r} is empty. Leave it out, or choose from {[*METRICS, *_GROUPS]}.")
    return [name for name in METRICS if name in wanted]


def _score_date(
    image: MaskedImage,
    reference: MaskedImage | None,
    coarse: tuple[MaskedImage, Window] | None,
    metrics: list[str],
    white: float | None,
    align: bool,
    harmonise: bool,
) -> xr.Dataset:
    """``coarse`` comes with the window of the image that it covers."""
    passes: dict[str, LazyObject] = {}  # by the name of a score that they give
    needs, inconsistency_map = {need for name in metrics for need in METRICS[name].needs}, None
    if reference is not None and "reference" in needs:
        data_range = DataRange(float(white or 1))
        if white is None and {"psnr", "ssim", "lpips"} & set(metrics):
            data_range = DataRange.infer(image, image if harmonise else reference)
        if align or harmonise:
            from cubesr.metrics.reference import match_lazily

            onto = image
            if coarse is not None:
                image, reference = image.crop(coarse[1]), reference.crop(coarse[1])
                coarse = coarse[0], full_window(image.shape)
                onto = replace(coarse[0], layers=coarse[0].layers.drop_vars(HIDDEN, errors="ignore"))
            reference, shift = match_lazily(reference, onto, align, harmonise)
            passes |= dict.fromkeys(["shift_y", "shift_x"] * align, shift)
        passes |= dict.fromkeys([*FIDELITY, "pixels"], score_fidelity(image, reference, data_range, metrics))
        if "lpips" in metrics:
            from cubesr.metrics.lpips import score_lpips

            passes["lpips"] = apply_lazily(
                _wait_for_checks, score_lpips(image, reference, data_range.white), passes["pixels"]
            )
    if coarse is not None and "cube" in needs:
        from cubesr.metrics import consistency, opensr

        low, image = coarse[0], image.crop(coarse[1])
        checked, inconsistency_map = consistency.score_inconsistency(image, low)
        passes |= dict.fromkeys(["inconsistency", "coarse_pixels"], checked)
        if set(CONSISTENCY) & set(metrics):
            passes |= dict.fromkeys(
                CONSISTENCY, apply_lazily(_wait_for_checks, opensr.score_consistency(image, low), checked)
            )
        if reference is not None and set(CORRECTNESS) & set(metrics):
            correctness = opensr.score_correctness(image, reference.crop(coarse[1]), low)
            passes |= dict.fromkeys(CORRECTNESS, apply_lazily(_wait_for_checks, correctness, checked, passes["pixels"]))

    scores = {}
    for name, meaning in ({name: METRICS[name].meaning for name in metrics} | _EXTRAS).items():
        if name in passes:
            dtype = np.int64 if name.endswith("pixels") else np.float64
            scores[name] = xr.Variable((), pick_array(passes[name], name, None, dtype), {"long_name": meaning})
    for name in metrics:
        if METRICS[name].per_band:
            values = pick_array(passes[name], f"band_{name}", len(image.bands), np.float64)
            scores[f"band_{name}"] = xr.Variable("band", values, scores[name].attrs)
    if "inconsistency" in metrics:
        scores["inconsistency_map"] = xr.Variable(("y", "x"), inconsistency_map, scores["inconsistency"].attrs)
    return xr.Dataset(scores)


def _wait_for_checks(scores: Results, *_: Results) -> Results:
    """Makes scores depend on the passes that check their inputs' units."""
    return scores
