"""``compare``: the land-cover test of the Sen4X paper, on any place and any models."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from cubesr.core.area import Area
from cubesr.core.cube import normalise_cube, prepare_series
from cubesr.core.times import Date
from cubesr.errors import InputError, ModelError
from cubesr.landcover.experiment import Candidate, Experiment, find_scale
from cubesr.landcover.maps import get_classes
from cubesr.landcover.report import BICUBIC, MAJORITY, REFERENCE, Report
from cubesr.landcover.segmentation import parse_settings, prepare_output, train_on_tiles
from cubesr.landcover.tiles import LabelledTile, as_single_date
from cubesr.models import Checkpoint
from cubesr.models.checkpoint import make_checkpoint
from cubesr.models.registry import resolve_upscaler
from cubesr.sensors import RGBN


def compare(
    cube: xr.Dataset | xr.DataArray,
    reference: xr.Dataset | xr.DataArray,
    labels: xr.DataArray,
    models: Sequence[Any] | Mapping[str, Any] = ("sen4x", "sen4x-lite"),
    *,
    out: str | os.PathLike[str] | None = None,
    target: Date | None = None,
    test: Area = None,
    validation: Area = None,
    seeds: int = 3,
    controls: Sequence[str] = (BICUBIC,),
    align: bool = True,
    harmonise: bool = True,
    lpips: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Report:
    """Train segmenters on a sharp image, and see how well they map what each model makes of the cube.

    Parameters
    ----------
    cube : xarray.Dataset or xarray.DataArray
        Sentinel-2 reflectance, as for ``upscale``.
    reference : xarray.Dataset or xarray.DataArray
        One sharp image on the nested grid, such as ``open_archive(..., like=cube).isel(time=-1)``.
    labels : xarray.DataArray
        From ``open_labels(..., like=reference)``.
    models : sequence or mapping
        Anything that ``upscale`` takes as ``model``, or images that are upscaled already. A dict names them, and
        there a list stands for several trainings of one model. Bicubic interpolation is always compared.
    out : str or os.PathLike, optional
        An HTML file for the report.
    target : str or datetime, optional
        The day or period to upscale. By default the reference's.
    test, validation : area, optional
        Areas to score on, and to stop training by. By default a tenth and a fifth of the labelled tiles.
    seeds : int
        How many segmenters to train.
    controls : sequence of str
        The models that are also mapped by segmenters trained on their own output.
    align, harmonise : bool
        Move the reference and the labels onto the cube, and bring the reference to the cube's radiometry.
    lpips : bool
        Add LPIPS to the image scores. It needs the extra ``lpips``.
    overwrite, progress : bool
        Replace ``out`` if it exists; show progress bars.
    **settings
        Of the segmenter, as for ``train_segmenter``.

    Returns
    -------
    Report

    Raises
    ------
    InputError
        If the images and the labels do not fit each other, or the labels are too few to split.
    ModelError
        If a model is unknown, or enlarges by another factor than the reference.
    OutputExistsError
        If ``out`` exists.

    Examples
    --------
    >>> import cubesr
    >>> from cubesr import demo, landcover
    >>> photo, drawn = demo.make_archive("town")
    >>> image = cubesr.open_archive(photo, like=demo.make_cube()).isel(time=0)
    >>> labels = landcover.open_labels(drawn, like=image, classes=landcover.CLASSES)
    >>> quick = {"seeds": 1, "epochs": 1, "epoch_steps": 1, "controls": [], "progress": False}
    >>> report = landcover.compare(demo.make_cube(), image, labels, ["sen4x-lite"], **quick)
    >>> list(report.tables()["Land cover"].index)
    ['sharp image', 'majority class', 'bicubic', 'sen4x-lite']
    """
    chosen, candidates = parse_settings(settings), _name_candidates(models)
    path = None if out is None else prepare_output(out, overwrite)
    if not isinstance(seeds, int) or seeds < 1:
        raise InputError(f"seeds={seeds!r} must be a whole number above zero.")
    controls = [controls] if isinstance(controls, str) else controls
    if unknown := [name for name in controls if name not in candidates]:
        raise InputError(f"The controls {unknown} are not among the models, {list(candidates)}.")
    chosen.network(get_classes(labels), np.zeros(3), np.ones(3))  # so that a bad encoder or file fails at once
    cube = prepare_series(cube, RGBN)
    scale = find_scale(cube, as_single_date(reference, "reference")[0])
    for name, runs in candidates.items():
        scales = {find_scale(cube, run) if isinstance(run, xr.Dataset) else run.spec.scale for run in runs}
        if scales != {scale}:
            raise ModelError(f"{name} enlarges {scales.pop()} times, and the reference is {scale} times finer.")
    options = {"target": target, "validation": validation, "test": test, "align": align, "harmonise": harmonise}
    experiment = Experiment(cube, reference, labels, lpips=lpips, device=chosen.device, **options)  # type: ignore[arg-type]
    split, training_tiles = experiment.split, experiment.split.tiles("train", "validation")

    def train_segmenters(images: Mapping[Any, Any]) -> list[Checkpoint]:
        tiles = {at: LabelledTile(images[at], experiment.tiles[at].labels) for at in training_tiles}
        networks = (
            train_on_tiles(tiles, split, experiment.classes, chosen, seed=s, progress=progress) for s in range(seeds)
        )
        return [make_checkpoint(network, bands=experiment.bands) for network in networks]

    # Everything that a model can fail at comes before the segmenters' training.
    for name, runs in tqdm(candidates.items(), "upscaling", unit="model", leave=False, disable=not progress):
        for run in runs:
            experiment.add_run(name, run)
    segmenters = train_segmenters({at: tile.image for at, tile in experiment.tiles.items()})
    rows = {REFERENCE: experiment.score_maps(REFERENCE, segmenters), MAJORITY: experiment.score_majority()}
    rows |= {name: experiment.score_maps(name, segmenters) for name in candidates}
    for name in controls:
        own = train_segmenters(experiment.upscale_tiles(candidates[name][0], training_tiles))
        rows[f"{name}, own segmenter"] = experiment.score_maps(name, own, control=True)

    attrs = {"encoder": chosen.encoder, "seeds": seeds} | experiment.describe()
    report = Report(join_rows(rows).assign_attrs(attrs), experiment.pick_crops(), segmenters)
    if path is not None:
        path.write_text(report.html(), encoding="utf-8")
    return report


def _name_candidates(models: Any) -> dict[str, list[Candidate]]:
    def to_candidate(model: Any) -> Candidate:
        return normalise_cube(model) if isinstance(model, xr.Dataset | xr.DataArray) else resolve_upscaler(model)

    named: dict[str, list[Candidate]] = {}
    if isinstance(models, Mapping) and not isinstance(models, xr.Dataset):
        named = {
            str(k): list(map(to_candidate, runs if isinstance(runs, list | tuple) else [runs]))
            for k, runs in models.items()
        }
    else:
        for model in models if isinstance(models, list | tuple) else [models]:
            found = to_candidate(model)
            name = "image" if isinstance(found, xr.Dataset) else found.name
            if isinstance(model, str | os.PathLike) and Path(model).exists():
                name = Path(*Path(model).parts[-2:]).as_posix()  # runs often end in the same file name
            if name in named:
                raise InputError(
                    f"Two models are called {name!r}. Name them with a dict: models={{'a': ..., 'b': ...}}."
                )
            named[name] = [found]
    if refused := [name for name, runs in named.items() if name in (REFERENCE, MAJORITY) or not runs]:
        raise InputError(f"The names {refused} are those of fixed rows, or have no model. Rename or drop them.")
    return {BICUBIC: [to_candidate(BICUBIC)], **named}


def join_rows(rows: Mapping[str, xr.Dataset]) -> xr.Dataset:
    """Along ``model`` and ``run``, with the share of the gap in mIoU, from bicubic to the sharp image, closed."""
    names = dict.fromkeys(name for row in rows.values() for name in row)
    whole = [
        row.assign(
            {name: ("run", np.full(row.sizes["run"], np.nan)) for name in names if name not in row}
        ).assign_coords(run=np.arange(row.sizes["run"]))
        for row in rows.values()
    ]
    scores = xr.concat(whole, xr.Variable("model", list(rows)), join="outer")
    # Each run is compared with bicubic under the same segmenter. Segmenters differ more than models do.
    low = rows[BICUBIC]["miou"].values
    gap = float(rows[REFERENCE]["miou"].mean()) - low.mean()
    lead = scores["miou"] - xr.DataArray(np.resize(low, scores.sizes["run"]), dims="run")
    return scores.assign(gap_closed=lead.where(scores["model"] != MAJORITY) / (gap if gap > 0 else np.nan))
