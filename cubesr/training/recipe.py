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
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from cubesr import models
from cubesr.errors import InputError
from cubesr.models.architectures import build_network
from cubesr.nn.hardware import find_best_device
from cubesr.sensors import SENTINEL2
from cubesr.training.loop import Record, Schedule, fit
from cubesr.training.losses import RelativeLoss, TextureLoss
from cubesr.training.samples import Batches, held_out
from cubesr.training.simulator.ground import Collection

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
# The network of gap filling is tested on 2020 and on Riverside, so it sees neither.
_GAP_FILLING_WEIGHTS = {"city": 0.62, "city-fine": 0.28, "sentinel2": 0.10}
_GAP_FILLING_VALIDATION = re.compile(r"(city|city-fine)/\D+_\d?7|sentinel2/site07")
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


class Round(NamedTuple):
    """One rise and fall of the learning rate, with a fresh optimiser and fresh scenes."""

    steps: int
    learning_rate: float
    reuse: float = 0
    batch: int = 8
    texture: float = 0  # the weight of that loss

    def batches(self) -> dict[str, Any]:
        """Options of ``Batches``. Large ones are made for a GPU, with the CPU's other cores simulating."""
        large = {"together": 16, "pool": 1280, "workers": (os.cpu_count() or 1) * 3 // 4, "device": find_best_device()}
        return {"batch": self.batch, "reuse": self.reuse} | (large if self.batch > 16 else {})


# The texture loss leaves a faint grid on even fields, which a short round without it removes.
ROUNDS = {
    "sen4x": [
        Round(45_000, 1.5e-3, 10),
        Round(18_000, 8e-4, 10),
        Round(11_000, 1.5e-3, 36, 128, 0.07),
        Round(900, 1e-4, 10),
    ],
    "sen4x-lite": [
        Round(30_000, 2e-3, 16),
        Round(28_000, 1.2e-3, 16),
        Round(8_000, 2e-3, 27, 128, 0.07),
        Round(1_800, 1e-4, 16),
    ],
    "borrow": [Round(24_000, 1.5e-3)],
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


def pack_imagery(folder: Path, file: Path, *, gap_filling: bool = False) -> None:
    """Gather the imagery in one file, so that training needs no raster library."""
    files: dict[str, list[Path]] = defaultdict(list)
    cross_year_test = {path.name for path in folder.glob("years/california/*_2020_*.tif")}
    for kind, pattern in [("city", "aerial/train/california/*.tif"), ("city-fine", "years/california/*.tif")]:
        for path in sorted(folder.glob(pattern)):
            if path.name not in cross_year_test and not (gap_filling and re.search("_2020_|riverside", path.name)):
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


def load_imagery(file: Path, *, validation: bool, gap_filling: bool = False) -> list[Collection]:
    """The training or the validation collections of a packed file. They share no place."""
    sites: dict[str, list[Tensor]] = defaultdict(list)
    held_out = _GAP_FILLING_VALIDATION if gap_filling else _VALIDATION_SITES
    for name, site in sorted(load_file(file).items()):
        kind = name.split("/")[0]
        usable = not gap_filling or (kind in _GAP_FILLING_WEIGHTS and len(site) > 1)
        if usable and bool(held_out.fullmatch(name)) == validation:
            sites[kind].append(site)
    weights: dict[str, Any] = {kind: {"weight": weight} for kind, weight in _GAP_FILLING_WEIGHTS.items() if gap_filling}
    return [Collection(members, **_KINDS[kind] | weights.get(kind, {})) for kind, members in sites.items()]


def train(
    source: Path,
    out: Path,
    *,
    model: str = "sen4x",
    size: str = "compact",
    steps: int | None = None,
    start: str | None = None,
    first: int = 3,
    **batches: Any,
) -> Path:
    """Train on a folder of imagery, or on a file packed from one, and return the checkpoint's path.

    With ``steps`` there is one round of that length. With ``start``, a checkpoint, the rounds from ``first`` on are
    run, from those weights. ``batches`` are options of ``Batches``.
    """
    out.mkdir(parents=True, exist_ok=True)
    packed, gap_filling = source, model == "borrow"
    if source.is_dir():
        packed = out / "imagery.safetensors"
        pack_imagery(source, packed, gap_filling=gap_filling)
    torch.manual_seed(0)
    collections, unseen = (load_imagery(packed, validation=part, gap_filling=gap_filling) for part in (False, True))
    if gap_filling:
        from cubesr.training.simulator import year_pairs  # the others train without the geospatial libraries

        network, scenes = build_network(model, {}), year_pairs.simulate_validation(unseen)
    else:
        network, scenes = models.build(model, size=size), held_out(unseen)
    network.start_as_bicubic()
    rounds = list(enumerate(ROUNDS[model]))
    if start is not None:
        network, rounds = models.load(models.find(start)), rounds[min(first, len(rounds)) - 1 :]
    if steps is not None:
        rounds = [(number, this._replace(steps=steps)) for number, this in rounds[:1]]
    for number, this in rounds:
        fit(
            network,
            year_pairs.YearPairBatches(collections, **batches)
            if gap_filling
            else Batches(collections, seed=number, **this.batches() | batches),
            TextureLoss(this.texture) if this.texture else RelativeLoss(),
            Schedule(this.steps, this.learning_rate),
            out=out / f"round-{number + 1}" if number else out,
            identity={"batch": this.batch, "start": start} | batches,
            validation=lambda: scenes,
            on_step=_print_new_line,
        )
    spec = {"license": "Apache-2.0", "pixel_m": None if gap_filling else SENTINEL2.pixel_m}
    return models.save(network, out / f"{model}.safetensors", overwrite=True, **spec)


def _print_new_line(step: int, line: Record) -> None:
    if step == line["step"]:
        print(json.dumps(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery", type=Path, help="a folder of imagery, or the imagery.safetensors of another run")
    parser.add_argument("out", type=Path, help="folder for the state, the log and the checkpoint")
    parser.add_argument("--model", choices=list(ROUNDS), default="sen4x")
    parser.add_argument("--size", choices=["compact", "paper"], default="compact")
    parser.add_argument("--steps", type=int, help="train for one round of this length")
    parser.add_argument("--batch", type=int, help="in place of each round's own")
    parser.add_argument("--start", metavar="MODEL", help="leave out the first rounds, and start from these weights")
    parser.add_argument("--first", type=int, choices=[1, 2, 3, 4], help="the round that --start begins (default: 3)")
    args = parser.parse_args()
    given = {
        name: value for name in ("model", "size", "steps", "start", "first", "batch") if (value := getattr(args, name))
    }
    print(train(args.imagery, args.out, **given))


if __name__ == "__main__":
    main()
