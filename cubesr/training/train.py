"""``train``: a network for the user's own place and sensor."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import xarray as xr
from dask.base import tokenize

from cubesr import models
from cubesr.blocks.scheduler import make_progress_bar
from cubesr.core.cube import normalise_cube
from cubesr.core.grid import Grid
from cubesr.errors import InputError, ModelError, OutputExistsError
from cubesr.models import Checkpoint, hub
from cubesr.models.architectures import ARCHITECTURES, get_family
from cubesr.models.checkpoint import make_checkpoint
from cubesr.models.registry import list_shipped
from cubesr.nn.hardware import parse_device
from cubesr.nn.network import Network
from cubesr.sensors import RGBN, SENTINEL2
from cubesr.training.footprint import record_footprint
from cubesr.training.loop import Schedule, check_same_run, fit, measure_gain_db, seed_weights
from cubesr.training.losses import AdversarialLoss, Loss, RelativeLoss, Sample, StructuralLoss
from cubesr.training.samples import SCALE, SCENE_PX, Batches, held_out
from cubesr.training.settings import Settings, resolve_settings
from cubesr.training.simulator.ground import Collection
from cubesr.training.sources import ArchiveSource, MaskedPairSource, PairSource, downsample_archive
from cubesr.training.task_loss import TaskLoss
from cubesr.training.tiles import TilePatches, locate_patches, prepare_tiles, write_json

_RATES = {"muon": 1.5e-3, "adam": 1e-4}
_FINE_TUNING_SLOWDOWN = 5


def train(
    cube: xr.Dataset | xr.DataArray | None = None,
    archive: xr.Dataset | xr.DataArray | None = None,
    *,
    out: str | os.PathLike[str],
    model: str | os.PathLike[str] | Network = "sen4x",
    size: str = "compact",
    pretrained: bool | None = None,
    recipe: str = "cubesr",
    segmenter: Checkpoint | str | os.PathLike[str] | None = None,
    device: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Path:
    """Train a network on your own imagery. Called again, it goes on where it was stopped.

    Parameters
    ----------
    cube : xarray.Dataset or xarray.DataArray, optional
        Reflectance over the archive's ground. With None, Sentinel-2 revisits are simulated from the archive;
        with ``scale`` or ``masked_pairs``, the archive is downsampled instead.
    archive : xarray.Dataset or xarray.DataArray
        High-resolution images from ``open_archive``: with ``like=cube``, or alone at ``resolution=2.5``.
    out : str or path
        A folder for the prepared tiles, ``log.jsonl``, ``report.json`` and ``model.safetensors``.
    model : str, path or torch.nn.Module, default "sen4x"
        An architecture of ``cubesr.models.build``. Or weights to go on from: a checkpoint, or a network, which is
        not altered.
    size : {"compact", "paper"}, default "compact"
        The size of that architecture.
    pretrained : bool, optional
        Whether a name starts from its shipped weights. By default it does, if they fit the bands and the scale.
    recipe : {"cubesr", "paper", "cross-year"}, default "cubesr"
        Our settings; the Sen4X paper's preparation and optimiser; or the cross-year paper's.
    segmenter : cubesr.models.Checkpoint, str or path, optional
        A land-cover network that learnt reflectance, for the loss ``"task"``, which it makes the default.
    device : str, optional
        A torch device. By default CUDA, else MPS, else the CPU.
    progress : bool, default True
        Show progress bars and the final score.
    **settings
        Changes to the recipe, such as ``steps=10_000``, ``masked_pairs=True`` or ``hold_out_year=2020``.
        docs/training.md lists them.

    Returns
    -------
    pathlib.Path
        The checkpoint, which ``upscale`` takes as its model. It records the ground that it learnt from.

    Raises
    ------
    InputError
        If a setting is wrong, the imagery gives too few tiles or was interpolated from coarser pixels, or ``out``
        holds a run with other data or settings.
    ModelError
        If the model does not fit the bands and the scale, or training diverges.
    OutputExistsError
        If ``out`` holds something else than a training run.

    Examples
    --------
    >>> import cubesr
    >>> from cubesr import demo
    >>> cube = demo.make_cube()
    >>> image, _ = demo.make_archive("town")
    >>> archive = cubesr.open_archive(image, like=cube)
    >>> cubesr.train(cube, archive, out="run", model="sen4x-lite", steps=2, batch=2, progress=False).name
    'model.safetensors'
    """
    if archive is None:
        raise InputError("Training needs high-resolution imagery. Pass archive=; the cube may be None.")
    named = ARCHITECTURES.get(model) if isinstance(model, str) else None
    teacher = segmenter if segmenter is None or isinstance(segmenter, Checkpoint) else models.find(segmenter)
    usual_loss = "task" if teacher else named and named.loss
    chosen = resolve_settings(recipe, ({"loss": usual_loss} if usual_loss else {}) | settings)
    folder, hardware = Path(out).expanduser().resolve(), parse_device(device)
    downsampled = cube is None and bool(chosen.scale or chosen.masked_pairs)
    if downsampled:
        cube, archive = downsample_archive(archive, chosen.scale or SCALE, chosen.stretch)
    grid = Grid.of(normalise_cube(archive)).coarser(SCALE) if cube is None else Grid.of(normalise_cube(cube))
    pixel_m = round(math.sqrt(math.prod(grid.ground_m)), 6)
    chosen = chosen.convert_to_pixels(pixel_m)
    kind = MaskedPairSource if chosen.masked_pairs else PairSource
    pairs = None if cube is None else kind(cube, archive, chosen)
    source, real = pairs or ArchiveSource(archive, chosen), pairs is not None
    if chosen.scale not in (None, source.scale):
        raise InputError(
            f"scale={chosen.scale} was asked for, and the archive is {source.scale} times as fine as the cube."
        )
    source.check()
    bands = source.bands if real else RGBN
    with seed_weights(chosen.seed):
        network, start = _build_or_load(model, size, pretrained, bands, source.scale, cube is None or grid.is_sentinel2)
        loss = _build_loss(chosen, bands, teacher)
    if chosen.patch_px % network.size_multiple or (cube is None and chosen.patch_px > SCENE_PX):
        raise InputError(
            f"patch_px={chosen.patch_px} must be a multiple of {network.size_multiple}, "
            f"and at most {SCENE_PX} for simulated revisits."
        )
    if pairs:
        pairs.revisits, pairs.detect_clouds = network.revisits, not downsampled
    initial = make_checkpoint(network, bands=bands)
    inputs = {"starting weights": initial.sha256, "segmenter": teacher and teacher.sha256}
    _claim_folder(folder, asdict(chosen) | inputs | {"data": tokenize(source.inputs())})

    entries, left_out = prepare_tiles(source, chosen, folder / "tiles", progress)
    training, validation, test = (
        TilePatches(folder / "tiles", [entry for entry in entries if entry["split"] == part], chosen, source.scale)
        for part in ("train", "validation", "test")
    )
    rate = chosen.learning_rate or _RATES[chosen.optimiser] / (1 if start == "scratch" else _FINE_TUNING_SLOWDOWN)
    validate, score = (_make_scoring_batches(patches, real) for patches in (validation, test))
    every = math.ceil(len(training) / chosen.batch) if chosen.plateau else min(max(chosen.steps // 10, 1), 200)
    # These losses do not aim at PSNR, so PSNR cannot choose their checkpoint.
    keep_best = chosen.loss not in ("adversarial", "task")
    schedule = Schedule(chosen.steps, rate, chosen.optimiser, keep_best, every, chosen.plateau)
    start_db = measure_gain_db(network.train().to(hardware), score())
    with make_progress_bar(desc="training", total=chosen.steps, unit="step", show=progress) as bar:

        def show(step: int, line: dict[str, Any]) -> None:
            bar.set_postfix_str(f"validation {line['validation_db']:+.2f} dB over bicubic", refresh=False)
            bar.update(step - bar.n)

        fit(
            network,
            training.draw_batch if real else _simulate_batches(training, chosen),
            loss,
            schedule,
            out=folder,
            identity={},
            validation=validate,
            on_step=show,
            device=hardware,
        )
    report = {
        "started_from": start,
        "revisits": "downsampled" if downsampled else "real" if real else "simulated",
        "start_validation_db": json.loads((folder / "log.jsonl").read_text().partition("\n")[0])["validation_db"],
        "validation_db": round(measure_gain_db(network, validate()), 3),
        "start_test_db": round(start_db, 3),
        "test_db": round(measure_gain_db(network, score()), 3),
        "tiles": Counter(entry["split"] for entry in entries),
        "masked_tiles": sum(entry["input_date"] != entry["truth_date"] for entry in entries),
        "left_out": left_out,
    } | source.report()
    (folder / "report.json").write_text(json.dumps(report, indent=2))
    (folder / "tiles.json").write_text(json.dumps(entries))
    if progress:
        print(
            f"On the test tiles: {report['test_db']:+.2f} dB over bicubic, from {start_db:+.2f} at the start "
            f"({start}). See {folder}/report.json."
        )
    learnt = (locate_patches(entry, chosen.patch_px) for entry in entries if entry["split"] != "test")
    inherited = (each.spec.footprint for each in (initial, teacher) if each)
    network.footprint = record_footprint(learnt, source.grid.coarser(source.scale), *inherited)
    return models.save(network, folder / hub.MODEL_FILE, bands=bands, pixel_m=pixel_m, overwrite=True)


def _build_or_load(
    model: str | os.PathLike[str] | Network,
    size: str,
    pretrained: bool | None,
    bands: Sequence[str],
    scale: int,
    sentinel2: bool,
) -> tuple[Network, str]:
    """The network to train, and in words what it starts from."""
    if isinstance(model, str) and model in ARCHITECTURES:
        shipped = models.find(model).spec if model in list_shipped() and size == "compact" else None
        fits = shipped is not None and (shipped.bands, shipped.scale) == (list(bands), scale)
        if not pretrained and not (fits and sentinel2 and pretrained is None):
            projects = ARCHITECTURES[model].back_projects and sentinel2 and size == "compact"
            optics = [SENTINEL2.psf_sigma_px[band] for band in bands if projects]
            network = models.build(model, size=size, bands=len(bands), scale=scale, psf_sigma=optics, error_width=16)
            _check_trainable(network, model).start_as_bicubic()
            return network, "scratch"
        if not fits:
            raise ModelError(
                f"No {size} {model!r} is shipped for the bands {list(bands)} at {scale}x. Pass pretrained=False."
            )
    if isinstance(model, torch.nn.Module) and not get_family(model):
        raise ModelError(f"A {type(model).__name__} cannot be trained here. Use a network of cubesr.models.build.")
    checkpoint = make_checkpoint(model, bands=bands) if isinstance(model, Network) else models.find(model)
    spec = checkpoint.spec
    if (spec.bands, spec.scale, spec.reflectance_scale) != (list(bands), scale, 1):
        raise ModelError(
            f"{checkpoint.name} enlarges {spec.bands} times {spec.reflectance_scale:g} by {spec.scale}, and the data "
            f"has plain {list(bands)} at {scale}x. Pass an architecture's name as the model."
        )
    return _check_trainable(models.load(checkpoint), checkpoint.name), checkpoint.name


def _check_trainable(network: Network, name: str) -> Network:
    if all(layer is network.error for layer in network.children()):
        raise ModelError(f"{name!r} has nothing to learn. Pass it to upscale as it is.")
    return network


def _build_loss(settings: Settings, bands: Sequence[str], segmenter: Checkpoint | None) -> Loss:
    if (settings.loss == "task") != (segmenter is not None):
        raise InputError(
            f"loss='task' and segmenter= go together, and loss is {settings.loss!r}. Give both or neither."
        )
    if segmenter:
        return TaskLoss(segmenter, bands)
    if settings.loss != "adversarial":
        return {"relative": RelativeLoss, "l1": Loss, "mse+ssim": StructuralLoss}[settings.loss]()
    if (vgg := hub.locate(settings.perceptual)) is None:
        raise ModelError(f"perceptual={settings.perceptual!r} is no file or Hugging Face repository of VGG-16.")
    return AdversarialLoss(len(bands), vgg)


def _claim_folder(folder: Path, identity: dict[str, Any]) -> None:
    """Take an empty folder, one that holds this same run, or one whose run never got to training."""
    path = folder / "run.json"
    if (folder / "state.safetensors").exists() and path.exists():
        check_same_run(folder, json.loads(path.read_text()), identity)
    elif folder.exists() and (folder.is_file() or {p.name for p in folder.iterdir()} - _list_preparation_files(path)):
        raise OutputExistsError(f"{folder} holds something else than a training run. Choose another folder.")
    elif not path.exists() or json.loads(path.read_text()) != identity:
        shutil.rmtree(folder / "tiles", ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        write_json(path, identity)


def _list_preparation_files(claim: Path) -> set[str]:
    ours = claim.exists() and "starting weights" in claim.read_text()
    return {"run.partial", *(("run.json", "tiles", "state.partial") if ours else ())}


def _simulate_batches(patches: TilePatches, settings: Settings) -> Batches:
    pool = min(max(settings.steps // 4, settings.batch), 400)
    ground = [Collection(patches, pixels_per_output=1, weight=1)]
    return Batches(ground, seed=settings.seed, batch=settings.batch, crop_px=settings.patch_px, pool=pool)


def _make_scoring_batches(patches: TilePatches, real: bool) -> Callable[[], Iterable[Sample]]:
    if real:
        return patches.spread_batches
    scenes = held_out([Collection(patches, pixels_per_output=1, weight=1)], batches=2)
    return lambda: scenes
