"""``train_segmenter`` and ``segment``: a map of classes from a high-resolution or an upscaled image."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.blocks.graph import Call, Graph
from cubesr.blocks.images import Markers, get_markers, read_image
from cubesr.blocks.windows import Read, plan_reads
from cubesr.core.area import Area
from cubesr.core.axes import get_directions, orient
from cubesr.core.bands import SCL
from cubesr.core.cube import normalise_cube
from cubesr.core.grid import Grid, Window, get_chunk_sizes, iter_blocks, pad_window, relative_window, shape_of
from cubesr.core.nodata import valid_pixels
from cubesr.core.radiometry import BRIGHTEST_GROUND
from cubesr.errors import InputError, ModelError
from cubesr.inference.runner import get_runner
from cubesr.inference.tiling import run_tiled
from cubesr.io.writers.staging import Staging, check_overwrite, local
from cubesr.landcover.fit import SegmenterSettings, fit_segmenter
from cubesr.landcover.labels import UNLABELLED, get_classes, get_pixels, make_map
from cubesr.landcover.tiles import LabelledTile, TileSplit, as_single_date
from cubesr.models import Checkpoint, find
from cubesr.models.checkpoint import make_checkpoint
from cubesr.resources import limit_threads
from cubesr.training.footprint import record_footprint
from cubesr.training.settings import check_names
from cubesr.training.tiles import Place

# With its halo, a tile is the paper's patch of 256 px.
_TILE_PX = 192
_CHUNK_PX = 8 * _TILE_PX
Result = TypeVar("Result")


def parse_settings(options: Mapping[str, Any]) -> SegmenterSettings:
    check_names(options, SegmenterSettings)
    return SegmenterSettings(**options)


def train_on_tiles(
    tiles: Mapping[Place, LabelledTile],
    split: TileSplit,
    bands: Sequence[str],
    classes: Sequence[str],
    settings: SegmenterSettings,
    work: Path | None,
    *,
    seed: int,
    progress: bool,
) -> Checkpoint:
    parts = {part: [tiles[tile] for tile in split.tiles(part)] for part in ("train", "validation")}
    for part, members in parts.items():
        if not any((valid_pixels(image) & (labels != UNLABELLED)).any() for image, labels in members):
            raise InputError(f"The image has no data under the labels of the {part} tiles. Check its date and extent.")
    settings = replace(settings, patch_px=min(settings.patch_px, split.side))
    training, validation = parts.values()
    network, _ = fit_segmenter(training, validation, classes, settings, seed=seed, progress=progress, work=work)
    network.footprint = record_footprint(map(split.window, split.tiles(*parts)), split.grid)
    return make_checkpoint(network, bands=bands)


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
    image : xarray.Dataset or xarray.DataArray
        One date of any bands, in any unit.
    labels : xarray.DataArray
        From ``open_labels(..., like=image)``.
    out : str or os.PathLike, optional
        A file to save the checkpoint to as well. With it, the same call goes on where a killed one stopped.
    validation : area, optional
        The area whose mIoU stops the training. By default, a fifth of the labelled tiles.
    seed : int
        Of the initial weights and the patches.
    overwrite, progress : bool
        Replace ``out`` if it exists; show a progress bar.
    **settings
        ``encoder``, ``weights``, ``epochs``, ``epoch_steps``, ``patience``, ``batch``, ``patch_px``,
        ``learning_rate`` and ``device``.

    Returns
    -------
    cubesr.models.Checkpoint

    Raises
    ------
    InputError
        If the labels are on another grid or too few to split, or a setting is unknown.
    OutputExistsError
        If ``out`` exists.

    Examples
    --------
    >>> import cubesr
    >>> from cubesr import demo, landcover
    >>> photo, drawn = demo.make_archive("town")
    >>> image = cubesr.open_archive(photo, like=demo.make_cube()).isel(time=0)
    >>> labels = landcover.open_labels(drawn, like=image, classes=landcover.CLASSES)
    >>> landcover.train_segmenter(image, labels, epochs=1, epoch_steps=1, progress=False).spec.classes[:3]
    ('buildings', 'sealed', 'water')
    """
    chosen, classes, (dataset, markers) = parse_settings(settings), get_classes(labels), as_single_date(image)
    path = None if out is None else prepare_output(out, overwrite)
    numbers = get_pixels(labels, grid := Grid.of(dataset))
    split = TileSplit.of(numbers, grid, validation=validation, test=None, with_test=False)
    wanted = split.tiles("train", "validation")
    images, cut = split.read(dataset, markers, wanted), split.cut(numbers, wanted)
    tiles = {tile: LabelledTile(images[tile], cut[tile]) for tile in wanted}
    bands = [name for name in markers if name != SCL]
    job = partial(train_on_tiles, tiles, split, bands, classes, chosen, seed=seed, progress=progress)
    segmenter = run_resumably(job, path, lambda checkpoint: checkpoint.content or b"")
    return segmenter if path is None else find(path)


def run_resumably(job: Callable[[Path | None], Result], path: Path | None, encode: Callable[[Result], bytes]) -> Result:
    """Write the result of ``job`` to ``path``. Until then, the job has a folder beside it that outlasts a kill."""
    if path is None:
        return job(None)
    staging = Staging(path)
    with staging.claim():
        result = job(staging.work)
        (staging.new / path.name).write_bytes(encode(result))
        staging.commit("", [path])
    return result


def prepare_output(out: str | os.PathLike[str], overwrite: bool) -> Path:
    """Check ``out`` before the work begins, and make its folder."""
    path = local(out)
    check_overwrite(path, overwrite, taken=path.exists(), replaceable=not path.is_dir())
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def segment(
    image: xr.Dataset | xr.DataArray, segmenter: Checkpoint | str | os.PathLike[str], *, device: str | None = None
) -> xr.DataArray:
    """Map the land cover of an image, in tiles, as ``upscale`` runs its network. Lazy.

    Parameters
    ----------
    image : xarray.Dataset or xarray.DataArray
        One date or several, with the bands and in the unit that the segmenter was trained on.
    segmenter : cubesr.models.Checkpoint, str or os.PathLike
        From ``train_segmenter``, or its file.
    device : str, optional
        A torch device. By default a GPU if there is one.

    Returns
    -------
    xarray.DataArray
        uint8 class numbers on the image's grid, as (y, x) or (time, y, x), with 255 where it has no data.
        The attribute ``classes`` names them.

    Raises
    ------
    InputError
        If the image lacks a band or, once computed, is in another unit.
    ModelError
        If ``segmenter`` is no land-cover network.

    Examples
    --------
    >>> import cubesr
    >>> from cubesr import demo, landcover
    >>> photo, drawn = demo.make_archive("town")
    >>> image = cubesr.open_archive(photo, like=demo.make_cube()).isel(time=0)
    >>> labels = landcover.open_labels(drawn, like=image, classes=landcover.CLASSES)
    >>> segmenter = landcover.train_segmenter(image, labels, epochs=1, epoch_steps=1, progress=False)
    >>> landcover.segment(image, segmenter).compute().shape
    (256, 256)
    """
    model = segmenter if isinstance(segmenter, Checkpoint) else find(segmenter)
    if not model.spec.classes:
        raise ModelError(f"{model.name} is no land-cover network. Make one with cubesr.landcover.train_segmenter.")
    given = normalise_cube(image)
    dataset = given if "time" in given.dims else given.expand_dims("time")
    grid, found, halo = Grid.of(dataset), get_markers(dataset), model.spec.halo
    if missing := [band for band in model.spec.bands if band not in found]:
        raise InputError(f"The image lacks {missing}, which the segmenter was trained on. It has {list(found)}.")
    markers = {name: found[name] for name in [*model.spec.bands, SCL] if name in found}
    pixels = plan_reads(dataset, list(markers), "time", halo, _CHUNK_PX)
    graph, windows = Graph(pixels, model, device), dict(iter_blocks(grid.shape, _CHUNK_PX))
    weights, steps = graph.constant("segmenter", model), dataset.sizes["time"]
    calls: dict[tuple[int, ...], Call] = {}
    for (index, window), step in product(windows.items(), range(steps)):
        region = pad_window(window, halo, grid.shape)
        inputs = pixels.task(region), markers, step, relative_window(window, region)
        calls[step, *index] = (_segment_chunk, *inputs, weights, device, steps * len(windows))
    chunks = [[1] * steps, *get_chunk_sizes(grid.shape, _CHUNK_PX)]
    numbers = graph.array("segment", calls, chunks, np.uint8)
    result = make_map(numbers if "time" in given.dims else numbers[0], model.spec.classes, grid)
    result = orient(result, get_directions(image))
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
    with limit_threads(tasks):
        (numbers,) = run_tiled(get_runner(model, device, "auto"), image[None], chunk, wanted, tile_px=_TILE_PX)
    return np.nan_to_num(numbers, nan=UNLABELLED).astype(np.uint8)
