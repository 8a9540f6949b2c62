"""``train_segmenter`` and ``segment``: a map of classes from a sharp or an upscaled image."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import dask
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.blocks.graph import Call, Graph
from cubesr.blocks.images import Image, Markers, markers_of, read_image
from cubesr.blocks.windows import Read, pixels_of
from cubesr.core.area import Area
from cubesr.core.axes import directions_of, orient
from cubesr.core.cube import SCL, as_dataset
from cubesr.core.grid import Grid, Window, blocks, chunks_of, pad_window, relative_window, shape_of
from cubesr.core.nodata import valid_pixels
from cubesr.core.values import BRIGHTEST_GROUND
from cubesr.errors import InputError, ModelError
from cubesr.inference.resources import share_of_cores
from cubesr.inference.runner import runner_for
from cubesr.inference.tiling import run_tiled
from cubesr.io.writers.staging import check_overwrite, local
from cubesr.landcover.classes import BLOCK_PX, UNLABELLED, class_map, classes_of, numbers_on
from cubesr.landcover.fit import Settings, Tile, fit
from cubesr.landcover.places import Places
from cubesr.models import Checkpoint, find, save
from cubesr.models.checkpoint import snapshot
from cubesr.nn.segmenter import Segmenter
from cubesr.sensors import BANDS
from cubesr.training.settings import check_names
from cubesr.training.split import Place

# With its halo, a tile is the paper's patch of 256 px.
_TILE_PX = 192
_CHUNK_PX = 8 * _TILE_PX


def one_image(image: xr.Dataset | xr.DataArray, what: str = "image") -> tuple[xr.Dataset, Markers]:
    """With a time dimension of one step. The markers list its bands, red, green and blue first."""
    dataset = as_dataset(image)
    dataset = dataset if "time" in dataset.dims else dataset.expand_dims("time")
    if (dates := dataset.sizes["time"]) != 1:
        raise InputError(
            f"The {what} has {dates} dates, and labels belong to one. Choose it: `.isel(time=-1)` (--datetime)."
        )
    markers = markers_of(dataset)
    return dataset, {name: markers[name] for name in [*BANDS, *markers] if name in markers}


def read_tiles(dataset: xr.Dataset, markers: Markers, places: Places, tiles: Sequence[Place]) -> dict[Place, Image]:
    names, layers = list(markers), dataset[list(markers)].isel(time=0)
    stack = (
        (layers if dask.is_dask_collection(layers) else layers.chunk(BLOCK_PX)).to_dataarray().transpose(..., "y", "x")
    )

    def image_of(values: NDArray[Any]) -> Image:
        return read_image(lambda name, _: values[names.index(name)], markers, 0)

    cut = places.cut(stack.data, tiles)
    return {tile: image_of(cut.pop(tile)) for tile in tiles}


def settings_of(options: Mapping[str, Any]) -> Settings:
    check_names(options, Settings)
    return Settings(**options)


def train_on(
    tiles: Mapping[Place, Tile],
    places: Places,
    classes: Sequence[str],
    settings: Settings,
    *,
    seed: int,
    progress: bool,
) -> Segmenter:
    parts = {part: [tiles[tile] for tile in places.tiles(part)] for part in ("train", "validation")}
    for part, members in parts.items():
        if not any((valid_pixels(image) & (labels != UNLABELLED)).any() for image, labels in members):
            raise InputError(f"The image has no data under the labels of the {part} tiles. Check its date and extent.")
    settings = replace(settings, patch_px=min(settings.patch_px, places.side))
    return fit(parts["train"], parts["validation"], classes, settings, seed=seed, progress=progress)[0]


def train_segmenter(
    image: xr.Dataset | xr.DataArray,
    labels: xr.DataArray,
    *,
    out: str | os.PathLike[str] | None = None,
    validation: Area = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Checkpoint:
    """Train a land-cover network on one image, for ``segment``.

    Parameters
    ----------
    image
        One date of any bands, in any unit.
    labels
        From ``open_labels(..., like=image)``.
    out
        A file to save the checkpoint to as well.
    validation
        The area whose mIoU stops the training. By default, a fifth of the labelled tiles.
    **settings
        ``encoder``, ``weights``, ``epochs``, ``epoch_steps``, ``patience``, ``batch``, ``patch_px``,
        ``learning_rate`` and ``device``.
    """
    chosen, classes, (dataset, markers) = settings_of(settings), classes_of(labels), one_image(image)
    path = None if out is None else free_path(out, overwrite)
    numbers = numbers_on(labels, grid := Grid.of(dataset))
    places = Places.of(numbers, grid, validation=validation, test=None, with_test=False)
    wanted = places.tiles("train", "validation")
    images, known = read_tiles(dataset, markers, places, wanted), places.cut(numbers, wanted)
    tiles = {tile: Tile(images[tile], known[tile]) for tile in wanted}
    network = train_on(tiles, places, classes, chosen, seed=seed, progress=progress)
    bands = [name for name in markers if name != SCL]
    return snapshot(network, bands=bands) if path is None else find(save(network, path, bands=bands, overwrite=True))


def free_path(out: str | os.PathLike[str], overwrite: bool) -> Path:
    """Checked before the work, so that none is lost to it."""
    path = local(out)
    check_overwrite(path, overwrite, taken=path.exists(), replaceable=not path.is_dir())
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def segment(
    image: xr.Dataset | xr.DataArray, segmenter: Checkpoint | str | os.PathLike[str], *, device: str | None = None
) -> xr.DataArray:
    """Map the land cover of an image, in tiles, as ``upscale`` runs its network. Lazy.

    Returns
    -------
    uint8 class numbers on the image's grid, as (y, x) or (time, y, x), with 255 where it has no data.
    The attribute ``classes`` names them.
    """
    model = segmenter if isinstance(segmenter, Checkpoint) else find(segmenter)
    if model.spec.architecture != "segmenter":
        raise ModelError(f"{model.name} is no land-cover network. Make one with cubesr.landcover.train_segmenter.")
    given = as_dataset(image)
    dataset = given if "time" in given.dims else given.expand_dims("time")
    grid, found, halo = Grid.of(dataset), markers_of(dataset), model.spec.halo
    if missing := [band for band in model.spec.bands if band not in found]:
        raise InputError(f"The image lacks {missing}, which the segmenter was trained on. It has {list(found)}.")
    markers = {name: found[name] for name in [*model.spec.bands, SCL] if name in found}
    pixels = pixels_of(dataset, list(markers), "time", halo, _CHUNK_PX)
    graph, windows = Graph(pixels, model, device), dict(blocks(grid.shape, _CHUNK_PX))
    weights, steps = graph.constant("segmenter", model), dataset.sizes["time"]
    calls: dict[tuple[int, ...], Call] = {}
    for (index, window), step in product(windows.items(), range(steps)):
        region = pad_window(window, halo, grid.shape)
        inputs = pixels.task(region), markers, step, relative_window(window, region)
        calls[step, *index] = (_segment_chunk, *inputs, weights, device, steps * len(windows))
    chunks = [[1] * steps, *chunks_of(grid.shape, _CHUNK_PX)]
    numbers = graph.array("segment", calls, chunks, np.uint8)
    result = class_map(numbers if "time" in given.dims else numbers[0], model.spec.config["classes"], grid)
    result = orient(result, directions_of(image))
    return result.assign_coords(time=given["time"].variable) if "time" in given.coords else result


def _segment_chunk(
    read: Read, markers: Markers, step: int, chunk: Window, model: Checkpoint, device: str | None, tasks: int
) -> NDArray[np.uint8]:
    image = read_image(read, markers, step)
    if not (wanted := valid_pixels(image)[chunk]).any():
        return np.broadcast_to(np.uint8(UNLABELLED), (1, *shape_of(chunk)))
    level, values = model.spec.config["level"], image[:, *chunk][:, wanted]
    if values.max() < BRIGHTEST_GROUND < level or level < BRIGHTEST_GROUND < values.mean():
        raise InputError(
            f"The segmenter learnt from values around {level:.3g}, and the image has {values.mean():.3g}. "
            "Train and apply it in the same unit."
        )
    with share_of_cores(tasks):
        (numbers,) = run_tiled(runner_for(model, device, "auto"), image[None], chunk, wanted, tile_px=_TILE_PX)
    return np.nan_to_num(numbers, nan=UNLABELLED).astype(np.uint8)
