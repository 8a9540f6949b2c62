"""The imagery behind the shipped weights: which files train, which validate, and which are left alone."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from cubesr.errors import InputError
from cubesr.training.simulator.ground import Collection

_KINDS: dict[str, dict[str, Any]] = {
    "city": {"pixels_per_output": 2, "weight": 0.56, "real_change": 0.25},
    "city-fine": {"pixels_per_output": 2, "weight": 0.06, "real_change": 0.25},
    "desert": {"pixels_per_output": 2, "weight": 0.10},
    "farmland": {"pixels_per_output": 2, "weight": 0.06},
    "sentinel2": {"pixels_per_output": 1, "weight": 0.22, "real_change": 0.85},
}
# The network of gap filling is tested on 2020 and on Riverside, so it sees neither.
_GAP_FILLING_WEIGHTS = {"city": 0.62, "city-fine": 0.28, "sentinel2": 0.10}
_GAP_FILLING_VALIDATION = re.compile(r"(city|city-fine)/\D+_\d?7|sentinel2/site07")
_TEST_SITES = ("site01", "site18")
_VALIDATION_SITES = re.compile(r"(city|city-fine)/(bishop_\d+|riverside_[78]\d)|sentinel2/(site07|site22)")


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


def pack(folder: Path, file: Path, *, gap_filling: bool = False) -> None:
    """Gather the imagery in one file, so that training needs no raster library."""
    files: dict[str, list[Path]] = defaultdict(list)
    cross_year_test = {path.name for path in folder.glob("years/california/*_2020_*.tif")}
    for kind, pattern in [("city", "aerial/train/california/*.tif"), ("city-fine", "years/california/*.tif")]:
        for path in sorted(folder.glob(pattern)):
            if path.name not in cross_year_test and not (gap_filling and re.search("_2020_|riverside", path.name)):
                files[kind + "/" + re.sub(r"_20\d\d_", "_", path.stem)].append(path)
    for kind, pattern in [("desert", "aerial/train/desert/*.tif"), ("farmland", "aerial/train/iowa/*.jpg")]:
        for path in sorted(folder.glob(pattern)):
            files[f"{kind}/{path.stem}"].append(path)
    for path in sorted(folder.glob("sentinel2/austria/*/*.tif")):
        if path.parent.name not in _TEST_SITES:
            files[f"sentinel2/{path.parent.name}"].append(path)
    if not files:
        raise InputError(f"{folder} holds no training imagery. docs/recipe.md gives the layout that it needs.")
    save_file({name: _read_site(paths) for name, paths in files.items()}, file)


def load(file: Path, *, validation: bool, gap_filling: bool = False) -> list[Collection]:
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
