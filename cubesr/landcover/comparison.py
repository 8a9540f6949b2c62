"""``compare``: the land-cover test of the Sen4X paper, on any place and any models."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import ndimage
from scipy.stats import entropy

from cubesr.blocks.scheduler import make_progress_bar
from cubesr.core.area import Area
from cubesr.core.cube import normalise_cube, prepare_series
from cubesr.core.grid import Grid, Window, find_nesting, iter_blocks
from cubesr.core.nodata import valid_pixels
from cubesr.core.radiometry import BRIGHTEST_GROUND
from cubesr.core.times import Date, is_period
from cubesr.errors import InputError, ModelError
from cubesr.imaging import Image
from cubesr.inference.runner import get_runner
from cubesr.inference.upscale import upscale
from cubesr.landcover.labels import UNLABELLED, count_confusion, get_classes, get_pixels, score_confusion
from cubesr.landcover.report import BICUBIC, IMAGE_SCORES, MAJORITY, REFERENCE, Crop, Report
from cubesr.landcover.segmentation import parse_settings, prepare_output, run_resumably, segment, train_on_tiles
from cubesr.landcover.tiles import LabelledTile, Learnt, TileSplit, as_single_date
from cubesr.metrics.reference import match_reference
from cubesr.metrics.scores import evaluate
from cubesr.models import Checkpoint, Model
from cubesr.models.registry import resolve_upscaler
from cubesr.revisits.select import select_revisits
from cubesr.revisits.targets import parse_target
from cubesr.sensors import BANDS_20M, RGBN
from cubesr.training.footprint import locate_footprint
from cubesr.training.tiles import Place

Candidate = Model | xr.Dataset  # a model, or an image that another tool upscaled
_MAX_GAP = np.timedelta64(90, "D")  # between the reference and the cube's nearest date
_CROPS, _CROP_PX, _PATCH_PX = 3, 128, 64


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
        An HTML file for the report. With it, the same call goes on with the segmenters where a killed one stopped.
    target : str or datetime, optional
        The day or period to upscale. By default the reference's.
    test, validation : area, optional
        Areas to score on, and to stop training by. By default a tenth and a fifth of the labelled tiles.
        No model is scored on ground that ``cubesr.train`` taught it.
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
        If the images and the labels do not fit each other, the labels are too few to split, or a model learnt
        from the test ground.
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
    chosen.build_network(get_classes(labels), np.zeros(3), np.ones(3))  # so that a bad encoder or file fails at once
    cube = prepare_series(normalise_cube(cube).drop_vars(BANDS_20M, errors="ignore"), RGBN)
    scale = find_scale(cube, as_single_date(reference, "reference")[0])
    for name, runs in candidates.items():
        scales = {find_scale(cube, run) if isinstance(run, xr.Dataset) else run.spec.scale for run in runs}
        if scales != {scale}:
            raise ModelError(f"{name} enlarges {scales.pop()} times, and the reference is {scale} times finer.")
    options = {"target": target, "validation": validation, "test": test, "align": align, "harmonise": harmonise}
    learnt = _locate_learnt_ground(candidates, Grid.of(cube).finer(scale))
    experiment = Experiment(cube, reference, labels, learnt=learnt, lpips=lpips, device=chosen.device, **options)  # type: ignore[arg-type]
    split, training_tiles = experiment.split, experiment.split.tiles("train", "validation")

    def train_segmenters(images: Mapping[Any, Any], work: Path | None) -> list[Checkpoint]:
        tiles = {at: LabelledTile(images[at], experiment.tiles[at].labels) for at in training_tiles}
        inputs = tiles, split, experiment.bands, experiment.classes, chosen, work
        return [train_on_tiles(*inputs, seed=seed, progress=progress) for seed in range(seeds)]

    # Everything that a model can fail at comes before the segmenters' training.
    for name, runs in make_progress_bar(candidates.items(), desc="upscaling", unit="model", leave=False, show=progress):
        for run in runs:
            experiment.add_run(name, run)

    def make_report(work: Path | None) -> Report:
        segmenters = train_segmenters({at: tile.image for at, tile in experiment.tiles.items()}, work)
        rows = {REFERENCE: experiment.score_maps(REFERENCE, segmenters), MAJORITY: experiment.score_majority()}
        rows |= {name: experiment.score_maps(name, segmenters) for name in candidates}
        for name in controls:
            own = train_segmenters(experiment.upscale_tiles(candidates[name][0], training_tiles), work)
            rows[f"{name}, own segmenter"] = experiment.score_maps(name, own, control=True)
        attrs = {"encoder": chosen.encoder, "seeds": seeds} | experiment.describe()
        return Report(join_rows(rows).assign_attrs(attrs), experiment.pick_crops(), segmenters)

    return run_resumably(make_report, path, lambda report: report.html().encode())


def _locate_learnt_ground(candidates: Mapping[str, Sequence[Candidate]], grid: Grid) -> Learnt:
    areas = {
        name: locate_footprint(sum((run.spec.footprint for run in runs if not isinstance(run, xr.Dataset)), ()), grid)
        for name, runs in candidates.items()
    }
    return {name: area for name, area in areas.items() if area.area}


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


class Experiment:
    """The scores of what each model makes of the labelled tiles: as images, as maps and in cost.

    ``tiles`` hold the reference, matched to the cube, and the labels, where both images have data.
    """

    def __init__(
        self,
        cube: xr.Dataset,
        reference: xr.Dataset | xr.DataArray,
        labels: xr.DataArray,
        *,
        target: Date | None = None,
        validation: Area = None,
        test: Area = None,
        learnt: Learnt | None = None,
        align: bool = True,
        harmonise: bool = True,
        lpips: bool = False,
        device: str | None = None,
    ) -> None:
        reference, markers = as_single_date(reference, "reference")
        self.cube, self.device, self.classes = cube, device, get_classes(labels)
        self.bands = [band for band in RGBN if band in markers]
        if not self.bands:
            raise InputError(f"The reference has {list(markers)}, and none of {list(RGBN)}. Open it with bands=.")
        grid, self.scale = Grid.of(reference), find_scale(cube, reference)
        numbers = get_pixels(labels, grid)
        self.split = split = TileSplit.of(
            numbers, grid, validation=validation, test=test, with_test=True, learnt=learnt
        )
        shown = select_revisits(cube, 1, target=target or _get_reference_day(reference, cube))
        self.target = str(shown["time"].values.astype("M8[D]"))
        if target is not None and is_period(target):
            self.target = str(parse_target(target, cube["time"].values))
        self.tested, every = split.tiles("test"), split.tiles("train", "validation", "test")
        coarse = split.cut(da.stack([shown[band].data[0] for band in self.bands]), every, self.scale)
        images, cut = self._read(reference, every), split.cut(numbers, every)
        self.tiles = {at: self._match(images.pop(at), cut[at], coarse[at], align, harmonise) for at in every}
        if not self._count_labels("test").any():
            raise InputError("The reference or the cube has no data under the test labels. Check their extents.")

        truth = {at: self.tiles[at].image for at in self.tested}
        self._reference = split.pack(truth, self.bands)
        self._coarse = split.pack({at: coarse[at] for at in truth}, self.bands, self.scale)
        sample = np.concatenate([image[:, ::3, ::3].ravel() for image in truth.values()])
        self._white = max(round(float(np.nanpercentile(sample, 99.9)), 2), 0.01)
        self._metrics = [name for name in IMAGE_SCORES if lpips or name != "lpips"]
        # For each model, the test tiles and the image scores of each run; and the maps of its first run.
        self._runs: dict[str, list[tuple[dict[Place, Image], dict[str, float]]]] = {REFERENCE: [(truth, {})]}
        self._maps: dict[str, dict[Place, NDArray[np.uint8]]] = {}

    def _read(self, image: xr.Dataset, tiles: Sequence[Place]) -> dict[Place, Image]:
        image, markers = as_single_date(image)
        if missing := [band for band in self.bands if band not in markers]:
            raise InputError(f"An upscaled image lacks {missing}, which the reference has. Leave them out of that.")
        return self.split.read(image, {band: markers[band] for band in self.bands}, tiles)

    def _match(
        self, reference: Image, labels: NDArray[np.uint8], coarse: Image, align: bool, harmonise: bool
    ) -> LabelledTile:
        """The labels were drawn on the reference, so they move with it. A tile with no match stays where it is."""
        if not harmonise and (reference > BRIGHTEST_GROUND).sum() > np.isfinite(reference).sum() / 2:
            raise InputError("The reference is not in reflectance. Leave harmonise on, to match it to the cube.")
        image, shift = match_reference(reference, coarse, self.bands, align=align, harmonise=harmonise)
        if shift is not None:
            labels = ndimage.shift(labels, [-round(distance) for distance in shift], order=0, cval=UNLABELLED)
        elif align:
            image, _ = match_reference(reference, coarse, self.bands, align=False, harmonise=harmonise)
        valid = valid_pixels(image) & valid_pixels(coarse).repeat(self.scale, 0).repeat(self.scale, 1)
        return LabelledTile(np.where(valid, image, np.nan), np.where(valid, labels, UNLABELLED))

    def upscale_tiles(self, candidate: Candidate, tiles: Sequence[Place]) -> dict[Place, Image]:
        """With data only where the reference has."""
        if not isinstance(candidate, xr.Dataset):
            candidate = upscale(self.cube, candidate, target=self.target, area=self.split.area(tiles))
        images = self._read(candidate, tiles)
        if any((~valid_pixels(image) & (self.tiles[at].labels != UNLABELLED)).any() for at, image in images.items()):
            raise InputError("An upscaled image has no data under some labels. Fill it, or leave those labels out.")
        return {at: np.where(valid_pixels(self.tiles[at].image), image, np.nan) for at, image in images.items()}

    def add_run(self, name: str, candidate: Candidate) -> None:
        """Upscale the test tiles, and score them as images."""
        tiles = self.upscale_tiles(candidate, self.tested)
        image, metrics = self.split.pack(tiles, self.bands), self._metrics
        lazy = evaluate(image, self._reference, cube=self._coarse, data_range=self._white, metrics=metrics)
        scores = {str(key): float(value) for key, value in lazy[metrics].compute().items()}
        cost = {} if isinstance(candidate, xr.Dataset) else _measure_cost(candidate, self.device)
        self._runs.setdefault(name, []).append((tiles, scores | cost))

    def score_maps(self, name: str, segmenters: Sequence[Checkpoint], control: bool = False) -> xr.Dataset:
        """The scores of each of a model's runs under each segmenter. A control has the first run's maps only."""
        results = []
        for tiles, image_scores in self._runs[name][: 1 if control else None]:
            image = self.split.pack(tiles, self.bands)
            for segmenter in segmenters:
                maps = self.split.unpack(segment(image, segmenter, device=self.device).data, self.tested)
                self._maps.setdefault(name, maps)
                results.append(self._score(maps).assign({} if control else image_scores))
        return xr.concat(results, "run")

    def score_majority(self) -> xr.Dataset:
        """Of a map that is all the commonest class of the training tiles."""
        commonest = self._count_labels("train").argmax()
        maps = {at: np.full_like(self.tiles[at].labels, commonest) for at in self.tested}
        return self._score(maps).expand_dims("run")

    def _score(self, maps: Mapping[Place, NDArray[np.uint8]]) -> xr.Dataset:
        counts = sum(count_confusion(self.tiles[at].labels, found, len(self.classes)) for at, found in maps.items())
        return score_confusion(np.asarray(counts), self.classes)

    def _count_classes(self, labels: NDArray[np.uint8]) -> NDArray[np.int64]:
        return np.bincount(labels[labels != UNLABELLED], minlength=len(self.classes))

    def _count_labels(self, part: str) -> NDArray[np.int64]:
        return np.sum([self._count_classes(self.tiles[at].labels) for at in self.split.tiles(part)], 0)

    def describe(self) -> dict[str, Any]:
        pixels = {f"{part}_pixels": int(self._count_labels(part).sum()) for part in ("train", "validation", "test")}
        return {"target": self.target, "data_range": self._white, "bands": " ".join(self.bands), **pixels}

    def pick_crops(self) -> list[Crop]:
        """The windows whose labels are most varied, whatever the models made of them."""

        def variety(spot: tuple[Place, Window]) -> float:
            counts = self._count_classes(self.tiles[spot[0]].labels[spot[1]])
            return float(counts.sum() * (entropy(counts) + 0.01)) if counts.any() else 0

        spots = [(at, window) for at in self.tested for _, window in iter_blocks(self.tiles[at].labels.shape, _CROP_PX)]
        return [
            Crop(
                self.tiles[at].labels[window],
                {name: runs[0][0][at][:, *window] for name, runs in self._runs.items()},
                {name: maps[at][window] for name, maps in self._maps.items()},
            )
            for at, window in sorted(filter(variety, spots), key=variety, reverse=True)[:_CROPS]
        ]


def find_scale(cube: xr.Dataset, image: xr.Dataset) -> int:
    coarse, fine = Grid.of(cube), Grid.of(image)
    scale, corner = find_nesting(coarse, fine)
    if corner != (0, 0) or fine.shape != coarse.finer(scale).shape or scale not in (2, 4, 8):
        raise InputError(
            f"An image of {fine.shape} px does not cover the cube's {coarse.shape} px exactly, at 2, 4 or 8 times its "
            "resolution. Open it with cubesr.open_archive(..., like=cube)."
        )
    return scale


def _get_reference_day(reference: xr.Dataset, cube: xr.Dataset) -> Any:
    if "time" not in reference.coords:
        return None
    taken, times = reference["time"].values[0], cube["time"].values
    if np.abs(times - taken).min() > _MAX_GAP:
        raise InputError(
            f"The reference is of {taken.astype('M8[D]')}, and the cube has no date within {_MAX_GAP} of it. Open the "
            "cube for that time, or choose one of its days with target= (--target)."
        )
    return np.clip(taken, times.min(), times.max())


def _measure_cost(model: Model, device: str | None) -> dict[str, float]:
    """As in the paper's Table 4: the network alone, on one patch of 64 px, or that share of its own patch."""
    network, side = model.load(), model.patch_px or _PATCH_PX
    patch = np.random.default_rng(0).random((model.spec.revisits, len(model.spec.bands), side, side), np.float32)
    runner, seconds = get_runner(model, device, "auto"), []
    for _ in range(7):
        start = time.perf_counter()
        list(runner.map([lambda: patch], False))
        seconds.append(time.perf_counter() - start)
    milliseconds = 1000 * float(np.median(seconds[2:])) * (_PATCH_PX / side) ** 2
    return {"parameters": sum(parameter.numel() for parameter in network.parameters()), "patch_ms": milliseconds}
