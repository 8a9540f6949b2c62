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
from cubesr.core.grid import Window, iter_blocks, shape_of
from cubesr.errors import InputError
from cubesr.training.losses import Sample
from cubesr.training.samples import augment, count_revisits
from cubesr.training.settings import Settings
from cubesr.training.sources import NO_DATA, ArchiveSource, TileCutter

Place = tuple[int, int]  # a tile's row and column
PAPER_TILE_PX = 158
ENOUGH_TILES, _FEWEST_TILES = 10, 3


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
# Up to this share of an archive is left out for being interpolated. With more, the archive is refused.
_MAX_INTERPOLATED = 0.7


def prepare_tiles(
    source: ArchiveSource, settings: Settings, folder: Path, progress: bool
) -> tuple[list[Entry], dict[str, int]]:
    """Write the tiles that are not there yet. Give their index, and how many were left out for each reason."""
    side = settings.tile_px or choose_tile_side(source.shape, settings.patch_px)
    if side > _GROUP_PX:
        raise InputError(f"Tiles of {side} px are too large. Keep tile_px and patch_px within {_GROUP_PX}.")
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        found = _write_tiles(source, settings, side, folder, progress)
        entries = [entry for entry in found if "file" in entry]
        left_out = Counter(entry["left_out"] for entry in found if "left_out" in entry)
        if len(_measure_places(entries, source.held_out)) >= _FEWEST_TILES:
            return _assign_split(entries, source.held_out), dict(left_out)
        # The archive may fill only a small part of its grid.
        is_small = len({tuple(entry["place"]) for entry in found if entry.get("left_out") != NO_DATA}) < ENOUGH_TILES
        if settings.tile_px or side == settings.patch_px or not is_small:
            raise InputError(_explain_shortage(source, settings, side, left_out))
        side = max(side // 2, settings.patch_px)


def _explain_shortage(source: ArchiveSource, settings: Settings, side: int, left_out: Mapping[str, int]) -> str:
    side_m = side * source.scale * max(source.grid.ground_m)
    message = (
        f"Too few tiles can be trained on. Training, validation and testing need one each, of {side} input pixels: at "
        f"least {_FEWEST_TILES * side_m:,.0f} x {side_m:,.0f} m with data ({_FEWEST_TILES * side_m**2 / 1e6:.2g} km²). "
        f"Give more ground, or a smaller {'tile_px' if side > settings.patch_px else 'patch_px, down to 16'}."
    )
    if set(left_out) - {NO_DATA}:
        message += (
            f" Left out: {dict(left_out)}. Check that the archive and the cube show the same ground, within 3 of the "
            "cube's pixels, and that the cube has clear dates."
        )
    return message


def _write_tiles(source: ArchiveSource, settings: Settings, side: int, folder: Path, progress: bool) -> list[Entry]:
    """An entry for each tile of each pair of dates, also for those that are left out."""
    across, blocks = _GROUP_PX // side, []
    groups = list(product(source.list_date_pairs(), iter_blocks(source.shape, across * side)))
    for step, ((top, left), window) in make_progress_bar(groups, desc="preparing", unit="block", show=progress):
        label = "-".join(map(str, [f"{side}px", *dict.fromkeys(step)]))
        index = folder / f"{label}-{top}-{left}.json"
        if not index.exists():
            block, tiles = source.read(step, window), []
            for (row, column), part in iter_blocks(shape_of(window), side):
                place = top * across + row, left * across + column
                path = folder / "tile-{}-{}-{}.safetensors".format(label, *place)
                if entry := _write_tile(block.cut, part, settings, path):
                    tiles.append(entry | {"place": place, "side": side, "input_date": step[0], "truth_date": step[1]})
            write_json(index, {"tiles": tiles, "contrast": block.contrast, "source_m": block.source_m})
        blocks.append(json.loads(index.read_text()))
    _check_not_interpolated(blocks)
    return [entry for block in blocks for entry in block["tiles"]]


def _write_tile(cut: TileCutter, part: Window, settings: Settings, path: Path) -> Entry:
    """Empty if no patch fits."""
    patch = settings.patch_px
    if not (starts := list(product(*(list_patch_starts(size, patch, settings.stride_px) for size in shape_of(part))))):
        return {}
    if isinstance(tile := cut(part), str):
        return {"left_out": tile}
    if not (patches := [(y, x) for y, x in starts if tile.known[y : y + patch, x : x + patch].mean() >= tile.needed]):
        return {}
    save_file({key: np.ascontiguousarray(values) for key, values in tile.arrays.items()}, path)
    texture = float(np.nanmean(np.abs(np.diff(tile.arrays["truth"].astype(np.float32)))))
    return {"file": path.name, "texture": texture, "patches": patches, "shift_px": tile.shift_px}


def _check_not_interpolated(blocks: Sequence[Entry]) -> None:
    """Blocks count by their contrast, since those of smooth ground show little either way."""
    coarse = [block for block in blocks if block["source_m"]]
    if sum(block["contrast"] for block in coarse) > _MAX_INTERPOLATED * sum(block["contrast"] for block in blocks):
        size = np.median([block["source_m"] for block in coarse])
        raise InputError(
            f"The archive was interpolated from pixels of about {size:.2g} m, so it holds no finer detail to learn. "
            "Give sharper imagery, or train for a smaller scale: open it with resolution= at that size or coarser."
        )


def write_json(path: Path, document: object) -> None:
    """In one step, so that a kill leaves no part of a file."""
    path.with_suffix(".partial").write_text(json.dumps(document))
    path.with_suffix(".partial").replace(path)


def _measure_places(entries: Sequence[Entry], held_out: Sequence[int]) -> dict[Place, float]:
    """The texture of the places that can be split: those with a pair of one date that is not held out."""
    plain = (entry for entry in entries if entry["input_date"] == entry["truth_date"] not in held_out)
    return {tuple(entry["place"]): entry["texture"] for entry in plain}


def _assign_split(entries: list[Entry], held_out: Sequence[int]) -> list[Entry]:
    """With dates held out, all their tiles are the test. Masked pairs are only trained on."""
    parts = split_tiles(_measure_places(entries, held_out))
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


def locate_patches(entry: Entry, patch_px: int) -> Window:
    """The part of a tile that its patches span, in input pixels of the whole area."""
    starts = np.multiply(entry["place"], entry["side"]) + np.array(entry["patches"])
    (top, left), (bottom, right) = starts.min(0).tolist(), (starts.max(0) + patch_px).tolist()
    return slice(top, bottom), slice(left, right)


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
