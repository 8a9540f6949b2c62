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
from cubesr.core.cube import as_cube, as_dataset
from cubesr.core.dates import Date
from cubesr.errors import InputError, ModelError
from cubesr.landcover.classes import classes_of
from cubesr.landcover.fit import Tile
from cubesr.landcover.ground import Contender, Ground, scale_between
from cubesr.landcover.judge import BICUBIC, MAJORITY, REFERENCE, Judge, summarised
from cubesr.landcover.report import Report
from cubesr.landcover.segment import free_path, one_image, settings_of, train_on
from cubesr.models import Checkpoint
from cubesr.models.checkpoint import snapshot
from cubesr.models.registry import resolve
from cubesr.sensors import BANDS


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
    cube
        Sentinel-2 reflectance, as for ``upscale``.
    reference
        One sharp image on the nested grid, such as ``open_archive(..., like=cube).isel(time=-1)``.
    labels
        From ``open_labels(..., like=reference)``.
    models
        Anything that ``upscale`` takes as ``model``, or images that are upscaled already. A dict names them, and
        there a list stands for several trainings of one model. Bicubic interpolation is always compared.
    out
        An HTML file for the report.
    target
        The day to upscale. By default the reference's.
    test, validation
        Areas to score on, and to stop training by. By default a tenth and a fifth of the labelled tiles.
    seeds
        How many segmenters to train.
    controls
        The models that are also mapped by segmenters trained on their own output.
    align, harmonise
        Move the reference and the labels onto the cube, and bring the reference to the cube's radiometry.
    lpips
        Add LPIPS to the image scores. It needs the extra ``lpips``.
    **settings
        Of the segmenter, as for ``train_segmenter``.
    """
    chosen, contenders = settings_of(settings), _named(models)
    path = None if out is None else free_path(out, overwrite)
    if not isinstance(seeds, int) or seeds < 1:
        raise InputError(f"seeds={seeds!r} must be a whole number above zero.")
    controls = [controls] if isinstance(controls, str) else controls
    if unknown := [name for name in controls if name not in contenders]:
        raise InputError(f"The controls {unknown} are not among the models, {list(contenders)}.")
    chosen.network(classes_of(labels), np.zeros(3), np.ones(3))  # so that a bad encoder or file fails at once
    cube = as_cube(cube, BANDS)
    scale = scale_between(cube, one_image(reference, "reference")[0])
    for name, runs in contenders.items():
        scales = {scale_between(cube, run) if isinstance(run, xr.Dataset) else run.spec.scale for run in runs}
        if scales != {scale}:
            raise ModelError(f"{name} enlarges {scales.pop()} times, and the reference is {scale} times finer.")
    ground = Ground.of(
        cube, reference, labels, target=target, validation=validation, test=test, align=align, harmonise=harmonise
    )
    judge, learnt = Judge(ground, lpips, chosen.device), ground.places.tiles("train", "validation")

    def trained_on(images: Mapping[Any, Any]) -> list[Checkpoint]:
        tiles = {at: Tile(images[at], ground.tiles[at].labels) for at in learnt}
        networks = (
            train_on(tiles, ground.places, ground.classes, chosen, seed=s, progress=progress) for s in range(seeds)
        )
        return [snapshot(network, bands=ground.bands) for network in networks]

    # Everything that a model can fail at comes before the segmenters' training.
    for name, runs in tqdm(contenders.items(), "upscaling", unit="model", leave=False, disable=not progress):
        for run in runs:
            judge.add(name, ground.seen_by(run, judge.tested), run)
    segmenters = trained_on({at: tile.image for at, tile in ground.tiles.items()})
    rows = {REFERENCE: judge.mapped(REFERENCE, segmenters), MAJORITY: judge.majority()}
    rows |= {name: judge.mapped(name, segmenters) for name in contenders}
    for name in controls:
        own = trained_on(ground.seen_by(contenders[name][0], learnt))
        rows[f"{name}, own segmenter"] = judge.mapped(name, own, control=True)

    facts = {"target": ground.target, "encoder": chosen.encoder, "seeds": seeds} | judge.facts()
    report = Report(summarised(rows).assign_attrs(facts), judge.crops(), segmenters)
    if path is not None:
        path.write_text(report.html(), encoding="utf-8")
    return report


def _named(models: Any) -> dict[str, list[Contender]]:
    def one(model: Any) -> Contender:
        return as_dataset(model) if isinstance(model, xr.Dataset | xr.DataArray) else resolve(model)

    named: dict[str, list[Contender]] = {}
    if isinstance(models, Mapping) and not isinstance(models, xr.Dataset):
        named = {
            str(k): list(map(one, runs if isinstance(runs, list | tuple) else [runs])) for k, runs in models.items()
        }
    else:
        for model in models if isinstance(models, list | tuple) else [models]:
            found = one(model)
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
    return {BICUBIC: [one(BICUBIC)], **named}
