"""Training tiles on disk. They are prepared a few at a time and read a patch at a time, so memory stays flat."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import Tensor

from cubesr.blocks.scheduler import make_progress_bar
from cubesr.core.grid import iter_blocks, shape_of
from cubesr.errors import InputError
from cubesr.training.losses import Sample
from cubesr.training.samples import augment, count_revisits
from cubesr.training.settings import Settings
from cubesr.training.sources import ArchiveSource

Place = tuple[int, int]  # a tile's row and column
PAPER_TILE_PX = 158
ENOUGH_TILES = 10


def choose_tile_side(shape: tuple[int, int], patch_px: int) -> int:
    """The paper's, or less if the area would not give enough tiles to split."""
    sides = range(max(PAPER_TILE_PX, patch_px), patch_px - 1, -1)
    return next((side for side in sides if (shape[0] // side) * (shape[1] // side) >= ENOUGH_TILES), patch_px)


def list_patch_starts(size: int, patch_px: int, stride_px: int) -> list[int]:
    """A sliding window, whose last step ends at the edge."""
    return sorted({*range(0, size - patch_px, stride_px), size - patch_px}) if size >= patch_px else []


def split_tiles(texture: Mapping[Place, float]) -> dict[Place, str]:
    """70% to train, 20% to validate and 10% to test, as in section 3.4 of the Sen4X paper.

    The test tiles are two compact regions, in the north and in the east. The validation tiles are spread
    evenly from the smoothest ground to the most built up.
    """
    if len(texture) < 3:
        raise InputError(
            f"The imagery fills {len(texture)} tile(s), and training, validation and testing need one each. "
            "Give more ground, or a smaller tile_px."
        )
    left = sorted(texture)
    parts: dict[Place, str] = {}
    tests, validations = (max(round(share * len(left)), 1) for share in (0.1, 0.2))
    for count, outermost in [(tests - tests // 2, lambda p: p), (tests // 2, lambda p: (-p[1], -p[0]))]:
        row, column = min(left, key=outermost)
        left.sort(key=lambda place: np.hypot(place[0] - row, place[1] - column))
        parts |= dict.fromkeys(left[:count], "test")
        left = left[count:]
    left.sort(key=lambda place: (texture[place], place))
    parts |= {left[int((number + 0.5) * len(left) / validations)]: "validation" for number in range(validations)}
    return {place: parts.get(place, "train") for place in sorted(texture)}


Entry = dict[str, Any]
# A group of tiles fits in one block of revisit selection.
_GROUP_PX = 512
_MAX_SCORED_PATCHES = 96


def prepare_tiles(
    source: ArchiveSource, settings: Settings, folder: Path, progress: bool
) -> tuple[list[Entry], dict[str, int]]:
    """Write the tiles that are not there yet. Give their index, and how many were left out for each reason."""
    side = settings.tile_px or choose_tile_side(source.shape, settings.patch_px)
    if side > _GROUP_PX:
        raise InputError(f"Tiles of {side} px are too large. Keep tile_px and patch_px within {_GROUP_PX}.")
    across, patch = _GROUP_PX // side, settings.patch_px
    groups = list(product(source.list_date_pairs(), iter_blocks(source.shape, across * side)))
    folder.mkdir(parents=True, exist_ok=True)
    entries: list[Entry] = []
    for step, ((top, left), window) in make_progress_bar(groups, desc="preparing", unit="block", show=progress):
        label = "-".join(map(str, dict.fromkeys(step)))
        index = folder / f"{label}-{top}-{left}.json"
        if not index.exists():
            cut = source.read(step, window)
            found: list[Entry] = []
            for (row, column), part in iter_blocks(shape_of(window), side):
                if not (
                    starts := list(product(*(list_patch_starts(n, patch, settings.stride_px) for n in shape_of(part))))
                ):
                    continue
                if isinstance(tile := cut(part), str):
                    found.append({"left_out": tile})
                elif patches := [
                    (y, x) for y, x in starts if tile.known[y : y + patch, x : x + patch].mean() >= tile.needed
                ]:
                    place = top * across + row, left * across + column
                    name = "tile-{}-{}-{}.safetensors".format(label, *place)
                    save_file({key: np.ascontiguousarray(a) for key, a in tile.arrays.items()}, folder / name)
                    texture = float(np.nanmean(np.abs(np.diff(tile.arrays["truth"].astype(np.float32)))))
                    found.append({"file": name, "place": place, "side": side, "texture": texture, "patches": patches})
                    found[-1] |= {"shift_px": tile.shift_px, "input_date": step.input, "truth_date": step.truth}
            write_json(index, found)
        entries += json.loads(index.read_text())

    left_out = Counter(entry["left_out"] for entry in entries if "left_out" in entry)
    entries = [entry for entry in entries if "file" in entry]
    if len(entries) < 3 and set(left_out) - {"no data"}:
        raise InputError(
            f"Too few tiles can be trained on; left out: {dict(left_out)}. Check that the archive and the cube show "
            "the same ground, within 3 of the cube's pixels, and that the cube has clear dates."
        )
    return _assign_split(entries, source.held_out), dict(left_out)


def write_json(path: Path, document: object) -> None:
    """In one step, so that a kill leaves no part of a file."""
    path.with_suffix(".partial").write_text(json.dumps(document))
    path.with_suffix(".partial").replace(path)


def _assign_split(entries: list[Entry], held_out: Sequence[int]) -> list[Entry]:
    """With dates held out, all their tiles are the test. Masked pairs are only trained on."""
    plain = [entry for entry in entries if entry["input_date"] == entry["truth_date"] not in held_out]
    parts = split_tiles({tuple(entry["place"]): entry["texture"] for entry in plain})
    kept = []
    for entry in entries:
        part = parts.get(tuple(entry["place"]), "train")
        if held_out:
            part = "test" if entry["truth_date"] in held_out else part.replace("test", "train")
        if part == "train" or entry["input_date"] == entry["truth_date"]:
            kept.append(entry | {"split": part})
    if not any(entry["split"] == "test" for entry in kept):
        raise InputError("No tile of the year that is held out can be scored. Check that the cube has dates near it.")
    return kept


class TilePatches(Sequence[Tensor]):
    """The patches of some tiles. As a sequence, they are sites for the simulator."""

    def __init__(self, folder: Path, entries: Sequence[Entry], settings: Settings, scale: int) -> None:
        self.patches = [(folder / entry["file"], y, x) for entry in entries for y, x in entry["patches"]]
        self.settings, self.scale = settings, scale

    def __len__(self) -> int:
        return len(self.patches)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tensor]: ...
    def __getitem__(self, index: Any) -> Any:
        return self._read(index, "truth", self.scale)[None]

    def _read(self, index: int, name: str, scale: int) -> Tensor:
        (path, y, x), side = self.patches[index], self.settings.patch_px
        with safe_open(path, "pt") as file:
            whole: Tensor = file.get_tensor(name)  # mapped, not read
            return whole[..., scale * y : scale * (y + side), scale * x : scale * (x + side)].clone()

    def _read_pair(self, index: int) -> Sample:
        return Sample(self._read(index, "frames", 1), self._read(index, "truth", self.scale))

    def draw_batch(self, step: int) -> Sample:
        rng = np.random.default_rng([self.settings.seed, step])
        drawn = rng.integers(len(self), size=self.settings.batch)
        return Sample.stack([augment(self._read_pair(int(index)), count_revisits(step), rng) for index in drawn])

    def spread_batches(self) -> Iterator[Sample]:
        """Batches of an even spread of the patches, as they are."""
        spread = torch.linspace(0, len(self) - 1, min(len(self), _MAX_SCORED_PATCHES)).round().long()
        for indices in spread.split(self.settings.batch):
            yield Sample.stack([self._read_pair(index) for index in indices.tolist()])
