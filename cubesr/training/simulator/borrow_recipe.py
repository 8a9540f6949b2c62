"""The recipe of ``borrow``, the network of gap filling: its imagery, its split and its rounds."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio
import torch
from torch import Tensor

from cubesr import models
from cubesr.errors import InputError
from cubesr.models.architectures import build_network
from cubesr.training.loop import Record, Schedule, fit, seed_weights
from cubesr.training.losses import RelativeLoss
from cubesr.training.simulator.year_pairs import Ground, YearPairBatches, simulate_validation

ROUNDS = [Schedule(24_000, 1.5e-3), Schedule(750, 1.2e-4, save_every=150)]
_SATELLITE = "ten-bands/train/*.npz"
_SHARES = {
    "aerial/train/california/*.tif": 0.46,
    "years/california/*.tif": 0.14,
    "aerial/train/massachusetts/*.jpg": 0.11,
    "aerial/train/forest/*.tif": 0.03,
    "aerial/train/desert/*.tif": 0.02,
    "aerial/train/alps/*.jpg": 0.01,
    _SATELLITE: 0.23,
}
_TEST_FILES = re.compile("_2020_|riverside", re.IGNORECASE)  # gap filling is scored on these
_VALIDATION_SITES = re.compile(r".*_\d*7|austria-site(12|21)")
_MIN_AERIAL_PX = 128
_CLEAREST_DATES = 6  # of a satellite's stack, by how dark blue is


def _read_site(paths: Sequence[Path]) -> Tensor:
    if paths[0].suffix == ".npz":
        stack = np.load(paths[0])["bands_10m"]
        stack = stack[(stack.max(1) > 0).all((1, 2))]
        return torch.from_numpy(stack[stack[:, 2].mean((1, 2)).argsort()[:_CLEAREST_DATES]] / np.float32(10_000))
    images = []
    with warnings.catch_warnings(action="ignore"), rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"):
        for path in paths:  # JPEGs have no grid, and warn of it
            with rasterio.open(path) as source:
                images.append(source.read())
    return torch.from_numpy(np.stack(images))


def load_grounds(folder: Path) -> tuple[list[Ground], list[Ground]]:
    """The ground to train on and that to validate on. They share no place, and hold nothing of 2020 or Riverside."""
    if not folder.is_dir():
        raise InputError(
            f"{folder} is no folder. Packed imagery holds Riverside and 2020, on which borrow is tested. Give the "
            "folder that it was packed from."
        )
    parts: tuple[list[Ground], list[Ground]] = [], []
    for pattern, share in _SHARES.items():
        files, sites = defaultdict(list), defaultdict(list)
        for path in sorted(folder.glob(pattern)):
            if not _TEST_FILES.search(path.name):
                files[re.sub(r"_20\d\d_", "_", path.stem)].append(path)
        for name, paths in files.items():
            if len(site := _read_site(paths)) and (pattern == _SATELLITE or min(site.shape[-2:]) >= _MIN_AERIAL_PX):
                sites[bool(_VALIDATION_SITES.fullmatch(name))].append(site)
        for is_validation, members in sites.items():
            parts[is_validation].append(Ground(members, share, pattern == _SATELLITE))
    if not all(parts):
        raise InputError(f"{folder} lacks imagery to train or to validate on. docs/recipe.md gives its layout.")
    return parts


def train_borrow(
    folder: Path, out: Path, *, steps: int | None = None, start: str | None = None, batch: int = 6
) -> Path:
    """Train on a folder of imagery, going on from the state in ``out``, and return the checkpoint's path.

    With ``start``, a checkpoint, only the last round is run. With ``steps`` there is one round of that length.
    """
    grounds, unseen = load_grounds(folder)
    scenes, rounds = simulate_validation(unseen), list(enumerate(ROUNDS))
    with seed_weights(0):
        network = build_network("borrow", {"saves_ranges": True})
    network.start_as_bicubic()
    if start is not None:
        network.load_state_dict(network.state_dict() | models.load(models.find(start)).state_dict())
        rounds = rounds[-1:]
    if steps is not None:
        rounds = [(number, replace(schedule, steps=steps)) for number, schedule in rounds[:1]]
    for number, schedule in rounds:
        fit(
            network,
            YearPairBatches(grounds, batch=batch, seed=number),
            RelativeLoss(),
            schedule,
            out=out / f"round-{number + 1}",
            identity={"batch": batch, "start": start},
            validation=lambda: scenes,
            on_step=_print_new_line,
        )
    return models.save(network, out / "borrow.safetensors", overwrite=True, license="Apache-2.0")


def _print_new_line(step: int, line: Record) -> None:
    if step == line["step"]:
        print(json.dumps(line), flush=True)
