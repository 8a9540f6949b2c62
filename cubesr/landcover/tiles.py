"""Labelled tiles, and their geographic split. A patch never leaves its tile, so no pixel is in two parts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import shapely
import xarray as xr
from numpy.typing import NDArray
from odc.geo import Geometry

from cubesr.blocks.images import Markers, get_markers, read_image
from cubesr.core.area import Area, clip_to_window, project_to_pixels
from cubesr.core.cube import normalise_cube
from cubesr.core.grid import (
    Grid,
    Window,
    full_window,
    intersect_windows,
    scale_window,
    shape_of,
    shift_window,
    split_axis,
)
from cubesr.errors import InputError
from cubesr.imaging import Image
from cubesr.landcover.labels import BLOCK_PX, UNLABELLED
from cubesr.sensors import RGBN
from cubesr.training.footprint import outline_windows
from cubesr.training.tiles import ENOUGH_TILES, Place, split_tiles

_SIDES_PX = (256, 128, 64)
# The tiles are held in memory. This is 1,000 km² at 2.5 m.
MAX_PIXELS = 160_000_000
# By the name of a model, the ground that it learnt from, in pixels.
Learnt = Mapping[str, shapely.Geometry]


class LabelledTile(NamedTuple):
    image: NDArray[np.float32]  # (band, y, x), NaN for no data
    labels: NDArray[np.uint8]


def as_single_date(image: xr.Dataset | xr.DataArray, what: str = "image") -> tuple[xr.Dataset, Markers]:
    """With a time dimension of one step. The markers list its bands, red, green and blue first."""
    dataset = normalise_cube(image)
    dataset = dataset if "time" in dataset.dims else dataset.expand_dims("time")
    if (dates := dataset.sizes["time"]) != 1:
        raise InputError(
            f"The {what} has {dates} dates, and labels belong to one. Choose it: `.isel(time=-1)` (--datetime)."
        )
    markers = get_markers(dataset)
    return dataset, {name: markers[name] for name in [*RGBN, *markers] if name in markers}


@dataclass(frozen=True)
class TileSplit:
    grid: Grid
    side: int
    parts: dict[Place, str]  # "train", "validation", "test" or "unused"

    @classmethod
    def of(
        cls,
        labels: da.Array,
        grid: Grid,
        *,
        validation: Area,
        test: Area,
        with_test: bool,
        learnt: Learnt | None = None,
    ) -> "TileSplit":
        """A tile that an area touches belongs to it. Parts without an area are chosen as ``cubesr.train`` does.

        No test tile touches ground that a model has ``learnt`` from.
        """
        cell, labelled = _SIDES_PX[-1], labels != UNLABELLED
        padding = [(0, -size % _SIDES_PX[0]) for size in labels.shape]
        by_cell = dask.compute(
            *(da.coarsen(np.sum, da.pad(a, padding), {0: cell, 1: cell}) for a in (labelled, labels * labelled))
        )
        for side in _SIDES_PX:
            count, total = (
                a.reshape(len(a) * cell // side, side // cell, -1, side // cell).sum((1, 3)) for a in by_cell
            )
            if np.count_nonzero(count) >= ENOUGH_TILES:
                break
        # By the mean of its class numbers, so that validation takes some of each kind of land cover.
        unassigned = {(y, x): total[y, x] / count[y, x] for y, x in np.argwhere(count).tolist()}
        if len(unassigned) * side**2 > MAX_PIXELS:
            raise InputError(f"The labelled tiles hold over {MAX_PIXELS:,} pixels. Keep a part of the labels.")
        places = cls(grid, side, {})

        def take(part: str, tiles: Iterable[Place]) -> None:
            for place in tiles:
                places.parts[place] = part
                del unassigned[place]

        def find_touched(*areas: shapely.Geometry) -> set[Place]:
            return {p for p in unassigned if any(clip_to_window(area, places.window(p)).area for area in areas)}

        learnt = learnt or {}
        seen = find_touched(*learnt.values())
        if test is not None and (touched := find_touched(inside := project_to_pixels(test, grid).buffer(-0.5))):
            _check_unseen([name for name, own in learnt.items() if touched <= seen or own.intersects(inside)])
            take("test", touched - seen)
            take("unused", touched & seen)
        if validation is not None:
            take("validation", find_touched(project_to_pixels(validation, grid).buffer(-0.5)))
        wanted = ["validation"] * (validation is None) + ["test"] * (with_test and test is None)
        chosen = split_tiles(unassigned) if wanted and len(unassigned) >= 3 else {}
        usual = {place for place, part in chosen.items() if part == "test" and part in wanted}
        if usual & seen:
            unseen = sorted(unassigned.keys() - seen)
            _check_unseen([] if unseen else list(learnt))
            take("test", unseen[: len(usual)])
            chosen = {place: part for place, part in split_tiles(unassigned).items() if part != "test"}
        places.parts.update({place: chosen[place] if chosen.get(place) in wanted else "train" for place in unassigned})
        if lacking := [part for part in ["train", "validation", *["test"] * with_test] if not places.tiles(part)]:
            raise InputError(
                f"The labels touch {len(places.parts)} tile(s) of {side} px, which leaves none for {lacking}. "
                "Label more places, and check that the labels and the areas lie on the image."
            )
        return places

    def tiles(self, *parts: str) -> list[Place]:
        return sorted(place for place, part in self.parts.items() if part in parts)

    def window(self, place: Place) -> Window:
        row, column = place
        return intersect_windows(
            scale_window(np.s_[row : row + 1, column : column + 1], self.side), full_window(self.grid.shape)
        )

    def area(self, tiles: Sequence[Place]) -> Geometry:
        return outline_windows(map(self.window, tiles), self.grid)

    def cut(self, array: Any, tiles: Sequence[Place], scale: int = 1) -> dict[Place, NDArray[Any]]:
        """Compute tiles of (..., y, x), whose pixels are ``scale`` times as large as the grid's."""
        windows = ([slice(span.start // scale, span.stop // scale) for span in self.window(tile)] for tile in tiles)
        return dict(zip(tiles, dask.compute(*(array[..., ys, xs] for ys, xs in windows)), strict=True))

    def read(self, dataset: xr.Dataset, markers: Markers, tiles: Sequence[Place]) -> dict[Place, Image]:
        """Compute tiles of a result of ``as_single_date``, with NaN for no data."""
        names, layers = list(markers), dataset[list(markers)].isel(time=0)
        layers = layers if dask.is_dask_collection(layers) else layers.chunk(BLOCK_PX)
        stored = self.cut(layers.to_dataarray().transpose(..., "y", "x").data, tiles)

        def decode(values: NDArray[Any]) -> Image:
            return read_image(lambda name, _: values[names.index(name)], markers, 0)

        return {tile: decode(stored.pop(tile)) for tile in tiles}

    def _pack_windows(self, tiles: Iterable[Place], scale: int = 1) -> dict[Place, Window]:
        """Where tiles lie once each run of empty rows or columns between them is shrunk to one."""
        places, side = list(tiles), self.side // scale
        lines = (np.unique(axis) for axis in zip(*places, strict=True))
        rows, columns = (
            dict(zip(used.tolist(), np.diff(used, prepend=used[0]).clip(max=2).cumsum().tolist(), strict=True))
            for used in lines
        )
        sizes = {at: [size // scale for size in shape_of(self.window(at))] for at in places}
        return {(y, x): shift_window(full_window(sizes[y, x]), side * rows[y], side * columns[x]) for y, x in places}

    def pack(self, tiles: Mapping[Place, Image], bands: Sequence[str], scale: int = 1) -> xr.Dataset:
        """Tiles close together as one lazy image, with NaN between them. Its coordinates are not the tiles' own."""
        windows = self._pack_windows(tiles, scale)
        height, width = (max(span.stop for span in axis) for axis in zip(*windows.values(), strict=True))
        pieces = defaultdict(list)
        for at, window in windows.items():
            (down, y), (across, x) = (divmod(span.start, BLOCK_PX) for span in window)
            pieces[down, across].append((y, x, tiles[at]))

        def block(index: Place, ys: slice, xs: slice) -> da.Array:
            shape = len(bands), *shape_of((ys, xs))
            return da.from_delayed(dask.delayed(partial(_paste, pieces[index], shape), pure=False)(), shape, np.float32)

        rows, columns = (list(enumerate(split_axis(size, BLOCK_PX))) for size in (height, width))
        image = da.block([[block((r, c), ys, xs) for c, xs in columns] for r, ys in rows])
        grid = self.grid.coarser(scale).part(full_window((height, width)))
        return grid.label(xr.Dataset({band: (("y", "x"), image[n]) for n, band in enumerate(bands)}))

    def unpack(self, array: da.Array, tiles: Sequence[Place]) -> dict[Place, NDArray[Any]]:
        """``cut``, for an array on the grid that ``pack`` gave for these tiles."""
        windows = self._pack_windows(tiles)
        return dict(zip(windows, dask.compute(*(array[window] for window in windows.values())), strict=True))


def _check_unseen(models: Sequence[str]) -> None:
    if models:
        raise InputError(
            f"{list(models)} learnt from the ground that would test it, and would be flattered. Give as test= (--test) "
            "labelled ground that it has not seen, or train it on a slice of the archive that leaves the test out."
        )


def _paste(pieces: Sequence[tuple[int, int, NDArray[Any]]], shape: tuple[int, ...]) -> NDArray[np.float32]:
    image = np.full(shape, np.nan, np.float32) if pieces else np.broadcast_to(np.float32(np.nan), shape)
    for y, x, tile in pieces:
        image[:, y : y + tile.shape[1], x : x + tile.shape[2]] = tile
    return image
