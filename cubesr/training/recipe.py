"""Rebuild shipped weights: python -m cubesr.training.recipe IMAGERY OUT [--model sen4x-lite]

Run it again with the same arguments to go on after an interruption.
"""

import argparse
import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from cubesr import models
from cubesr.errors import InputError
from cubesr.nn.compact import Compact
from cubesr.nn.hardware import find_best_device
from cubesr.nn.network import Network
from cubesr.nn.quantise import is_calibrated
from cubesr.sensors import SENTINEL2
from cubesr.training.distil import Teacher, copy_teacher
from cubesr.training.loop import Record, Schedule, fit
from cubesr.training.losses import RelativeLoss, TextureLoss
from cubesr.training.prune import prune
from cubesr.training.rounding import round_weights
from cubesr.training.samples import Batches, held_out
from cubesr.training.simulator.ground import Collection
from cubesr.training.simulator.sensor import PSF_SIGMA_PX

_KINDS: dict[str, dict[str, Any]] = {
    "city": {"pixels_per_output": 2, "weight": 0.46, "real_change": 0.25},
    "city-fine": {"pixels_per_output": 2, "weight": 0.04, "real_change": 0.25},
    "massachusetts": {"pixels_per_output": 2, "weight": 0.11},
    "forest": {"pixels_per_output": 2, "weight": 0.06},
    "desert": {"pixels_per_output": 2, "weight": 0.06},
    "farmland": {"pixels_per_output": 2, "weight": 0.03},
    "alps": {"pixels_per_output": 2, "weight": 0.01},
    "sentinel2": {"pixels_per_output": 1, "weight": 0.23, "real_change": 0.85},
}
_SINGLE_DATES = {
    "massachusetts": "massachusetts/*.jpg",
    "forest": "forest/*.tif",
    "desert": "desert/*.tif",
    "farmland": "iowa/*.jpg",
    "alps": "alps/*.jpg",
}
_TEST_SITES = ("site01", "site18")
_OFF_GRID_SITES = ("site03", "site04", "site23")  # half of their dates were warped from the next UTM zone
_VALIDATION_SITES = re.compile(r"(city|city-fine)/(bishop_\d+|riverside_[78]\d)|sentinel2/(site07|site22)")


class Pruning(NamedTuple):
    hidden_widths: tuple[tuple[int, ...], ...]
    head_rank: int


class Round(NamedTuple):
    """One rise and fall of the learning rate, with a fresh optimiser and fresh scenes."""

    steps: int
    learning_rate: float
    reuse: float = 0
    batch: int = 8
    texture: float = 0  # the weight of that loss
    taught: bool = False  # by the teacher, if there is one
    pruning: Pruning | None = None  # comes first
    error_only: bool = False  # only the error head learns

    def batches(self) -> dict[str, Any]:
        """Options of ``Batches``. Large ones are made for a GPU, with the CPU's other cores simulating."""
        large = {"together": 16, "pool": 1280, "workers": (os.cpu_count() or 1) * 3 // 4, "device": find_best_device()}
        return {"batch": self.batch, "reuse": self.reuse} | (large if self.batch > 16 else {})


# The texture loss leaves a faint grid on even fields, which a short round without it removes.
_TEACHER_ROUNDS = [
    Round(45_000, 1.5e-3, 10),
    Round(18_000, 8e-4, 10),
    Round(11_000, 1.5e-3, 36, 128, 0.07),
    Round(900, 1e-4, 10),
]
_ERROR_ROUND = Round(400, 2e-3, 10, error_only=True)
ROUNDS = {
    "sen4x-teacher": _TEACHER_ROUNDS,
    "sen4x": [
        *_TEACHER_ROUNDS,
        Round(11_000, 6e-4, 8, taught=True),
        Round(6_000, 4e-4, 6, taught=True, pruning=Pruning(((96, 56, 56, 32), (112, 56, 56, 56)), 24)),
        _ERROR_ROUND,
    ],
    "sen4x-lite": [
        Round(30_000, 2e-3, 16),
        Round(28_000, 1.2e-3, 16),
        Round(8_000, 2e-3, 27, 128, 0.07),
        Round(1_800, 1e-4, 16),
        Round(9_000, 6e-4, 8, taught=True),
        Round(30_000, 7e-4, 30, taught=True, pruning=Pruning(((24,),) * 4, 24)),
        _ERROR_ROUND,
    ],
}
_TAUGHT_ROUND = 5


class Trim(NamedTuple):
    """Last corrections. Those for real optics were chosen by benchmarks/optics.py on the training sites."""

    detail: float = 1.0  # multiplies the residual
    blur: float = 1.0  # multiplies the published point spread in back-projection
    stream_range: float = 1.0  # the share of its peaks that 8 bits hold: finer steps, but glints are cut
    components_range: float = 1.0  # likewise of a pruned head

    def apply(self, network: Compact) -> None:
        for parameter in network.head.parameters():
            parameter.data *= self.detail
        network.stream.step.mul_(self.stream_range)
        if network.components is not None:
            network.components.step.mul_(self.components_range)
        network.config = replace(network.config, psf_sigma=tuple(round(self.blur * s, 3) for s in PSF_SIGMA_PX))


TRIMS = {
    "sen4x": Trim(stream_range=0.8, components_range=0.8),
    "sen4x-lite": Trim(detail=0.88, blur=0.93, stream_range=0.6),  # it cannot tell sharp optics from soft ones
}


def _read_site(paths: Iterable[Path]) -> Tensor:
    import rasterio

    images = []
    for path in paths:
        with warnings.catch_warnings(action="ignore"), rasterio.open(path) as source:  # JPEGs have no grid
            images.append(source.read())
    stack = np.stack(images)
    if stack.dtype == np.uint8:
        return torch.from_numpy(stack)
    complete = (stack.max(1) > 0).all((1, 2))
    return torch.from_numpy(stack[complete].astype(np.float32) / 10_000)


def pack_imagery(folder: Path, file: Path) -> None:
    """Gather the imagery in one file, so that training needs no raster library."""
    files: dict[str, list[Path]] = defaultdict(list)
    cross_year_test = {path.name for path in folder.glob("years/california/*_2020_*.tif")}
    for kind, pattern in [("city", "aerial/train/california/*.tif"), ("city-fine", "years/california/*.tif")]:
        for path in sorted(folder.glob(pattern)):
            if path.name not in cross_year_test:
                files[kind + "/" + re.sub(r"_20\d\d_", "_", path.stem)].append(path)
    for kind, pattern in _SINGLE_DATES.items():
        for path in sorted(folder.glob(f"aerial/train/{pattern}")):
            files[f"{kind}/{path.stem}"].append(path)
    for path in sorted(folder.glob("sentinel2/austria/*/*.tif")):
        if path.parent.name not in _TEST_SITES + _OFF_GRID_SITES:
            files[f"sentinel2/{path.parent.name}"].append(path)
    if not files:
        raise InputError(f"{folder} holds no training imagery. docs/recipe.md gives the layout that it needs.")
    save_file({name: _read_site(paths) for name, paths in files.items()}, file)


def load_imagery(file: Path, *, validation: bool) -> list[Collection]:
    """The training or the validation collections of a packed file. They share no place."""
    sites: dict[str, list[Tensor]] = defaultdict(list)
    for name, site in sorted(load_file(file).items()):
        if bool(_VALIDATION_SITES.fullmatch(name)) == validation:
            sites[name.split("/")[0]].append(site)
    return [Collection(members, **_KINDS[kind]) for kind, members in sites.items()]


def train(
    source: Path,
    out: Path,
    *,
    model: str = "sen4x",
    size: str = "compact",
    steps: int | None = None,
    start: str | None = None,
    first: int = 3,
    teacher: str | None = None,
    **batches: Any,
) -> Path:
    """Train on a folder of imagery, or on a file packed from one, and return the checkpoint's path.

    With ``steps`` there is one round of that length. With ``start``, a checkpoint, the rounds from ``first`` on are
    run, from those weights. Given only a ``teacher``, "sen4x" starts as its copy, at the round that is taught.
    ``batches`` are options of ``Batches``.
    """
    if model == "borrow":
        from cubesr.training.simulator.borrow_recipe import train_borrow  # needs the geospatial libraries

        return train_borrow(source, out, steps=steps, start=start, **batches)
    out.mkdir(parents=True, exist_ok=True)
    packed = source
    if source.is_dir():
        packed = out / "imagery.safetensors"
        pack_imagery(source, packed)
    torch.manual_seed(0)
    collections, unseen = (load_imagery(packed, validation=part) for part in (False, True))
    network, scenes, rounds = models.build(model, size=size), held_out(unseen), list(enumerate(ROUNDS[model], 1))
    network.start_as_bicubic()
    tutor = None if teacher is None else Teacher(models.load(models.find(teacher)))
    if start is not None:
        network, rounds = models.load(models.find(start)), rounds[min(first, len(rounds)) - 1 :]
    elif tutor is not None and (model, size) == ("sen4x", "compact"):
        copy_teacher(network, tutor.network, _sample_frames(collections[:4]))
        rounds = rounds[_TAUGHT_ROUND - 1 :]
    if steps is not None:
        rounds = [(number, this._replace(steps=steps)) for number, this in rounds[:1]]
    for number, this in rounds:
        if this.error_only and network.error is None:
            continue
        if this.pruning and isinstance(network, Compact) and not network.config.head_rank:
            network = prune(network.cpu(), _sample_frames(collections), *this.pruning)
        _train_error_head_only(network, this.error_only)
        taught = {"teacher": tutor, "seed": number - _TAUGHT_ROUND, "pool": 500}
        scene_options: dict[str, Any] = taught if this.taught else {"seed": number - 1}
        fit(
            network,
            Batches(collections, **this.batches() | scene_options | batches),
            TextureLoss(this.texture) if this.texture else RelativeLoss(),
            Schedule(this.steps, this.learning_rate),
            out=out / f"round-{number}" if number > 1 else out,
            identity={"batch": this.batch, "start": start, "teacher": teacher} | batches,
            validation=lambda: scenes,
            on_step=_print_new_line,
        )
        if this.error_only and isinstance(network, Compact):
            TRIMS[model].apply(network)
            if is_calibrated(network):
                round_weights(network.cpu(), _sample_frames(collections))
    spec = {"license": "Apache-2.0", "pixel_m": SENTINEL2.pixel_m}
    return models.save(network, out / f"{model}.safetensors", overwrite=True, **spec)


def _sample_frames(collections: list[Collection]) -> Tensor:
    return torch.cat([batch.frames for batch in held_out(collections, batches=1)])


def _train_error_head_only(network: Network, only: bool) -> None:
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(not only or name.startswith("error."))


def _print_new_line(step: int, line: Record) -> None:
    if step == line["step"]:
        print(json.dumps(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery", type=Path, help="a folder of imagery, or the imagery.safetensors of another run")
    parser.add_argument("out", type=Path, help="folder for the state, the log and the checkpoint")
    parser.add_argument("--model", choices=[*ROUNDS, "borrow"], default="sen4x")
    parser.add_argument("--size", choices=["compact", "paper"], default="compact")
    parser.add_argument("--steps", type=int, help="train for one round of this length")
    parser.add_argument("--batch", type=int, help="in place of each round's own")
    parser.add_argument("--start", metavar="MODEL", help="leave out the first rounds, and start from these weights")
    parser.add_argument("--first", type=int, choices=range(1, 8), help="the round that --start begins (default: 3)")
    parser.add_argument(
        "--teacher", metavar="MODEL", help="a sen4x-teacher, which relabels scenes from the fifth round"
    )
    args = parser.parse_args()
    given = {name: value for name, value in vars(args).items() if value and name not in ("imagery", "out")}
    print(train(args.imagery, args.out, **given))


if __name__ == "__main__":
    main()
