"""Land-cover maps and their accuracy. A map is uint8 (y, x), from 0, with names in the attribute ``classes``."""

import json
from collections.abc import Sequence

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.core.cube import normalise_cube
from cubesr.core.grid import Grid
from cubesr.errors import InputError
from cubesr.metrics.inputs import check_same_grid

CLASSES = ("buildings", "sealed", "water", "forest", "grassland", "cropland", "bare soil")
UNLABELLED = 255
BLOCK_PX = 2048


def make_map(numbers: da.Array, classes: Sequence[str], grid: Grid) -> xr.DataArray:
    attrs = {"long_name": "land cover", "classes": json.dumps(list(classes)), "nodata": UNLABELLED}
    return grid.label(xr.Dataset({"landcover": (("time", "y", "x")[-numbers.ndim :], numbers, attrs)}))["landcover"]


def get_classes(labels: xr.DataArray) -> list[str]:
    if not isinstance(labels, xr.DataArray) or "classes" not in labels.attrs:
        raise InputError("The labels name no classes. Make them with cubesr.landcover.open_labels(..., like=image).")
    return json.loads(labels.attrs["classes"])


def get_pixels(labels: xr.DataArray, grid: Grid) -> da.Array:
    """A map's pixels, which must lie on ``grid``."""
    dataset = normalise_cube(labels.rename("landcover"))
    check_same_grid(grid, Grid.of(dataset), "map of labels", "Use cubesr.landcover.open_labels(labels, like=image).")
    return da.asarray(dataset["landcover"].fillna(UNLABELLED).transpose("y", "x").data).astype(np.uint8)


def score(predicted: xr.DataArray, labels: xr.DataArray) -> xr.Dataset:
    """Compare a map from ``segment`` with labels, over the pixels that have a class in both. Lazy.

    Parameters
    ----------
    predicted, labels : xarray.DataArray
        From ``segment`` and ``open_labels``, on one grid.

    Returns
    -------
    xarray.Dataset
        ``accuracy``; ``miou``, the mean over the classes that the labels hold; ``miou_micro``; along ``class``,
        ``class_accuracy`` and ``class_iou``; and ``confusion``, in pixels along ``class`` and ``predicted``.

    Raises
    ------
    InputError
        If the two differ in grid or classes.

    Examples
    --------
    >>> import cubesr
    >>> from cubesr import demo, landcover
    >>> photo, drawn = demo.make_archive("town")
    >>> image = cubesr.open_archive(photo, like=demo.make_cube()).isel(time=0)
    >>> labels = landcover.open_labels(drawn, like=image, classes=landcover.CLASSES)
    >>> float(landcover.score(labels, labels).miou)
    1.0
    """
    classes = get_classes(labels)
    if get_classes(predicted) != classes:
        raise InputError(f"The map has the classes {get_classes(predicted)}, and the labels {classes}. Use the same.")
    grid, count = Grid.of(normalise_cube(predicted)), len(classes)
    ours = get_pixels(predicted, grid)
    counts = da.map_blocks(
        lambda truth, found: count_confusion(truth, found, count)[None, None],
        get_pixels(labels, grid).rechunk(ours.chunks),
        ours,
        new_axis=[2, 3],
        chunks=(1, 1, count, count),
        meta=np.empty((0,) * 4, np.int64),
    )
    return score_confusion(counts.sum((0, 1)), classes)


def count_confusion(truth: NDArray[np.uint8], predicted: NDArray[np.uint8], count: int) -> NDArray[np.int64]:
    both = (truth != UNLABELLED) & (predicted != UNLABELLED)
    return np.bincount(truth[both].astype(np.intp) * count + predicted[both], minlength=count**2).reshape(count, count)


def score_confusion(counts: NDArray[np.int64] | da.Array, classes: list[str]) -> xr.Dataset:
    matrix = xr.DataArray(counts, {"class": classes, "predicted": classes})
    correct = xr.DataArray(np.diagonal(counts), {"class": classes})
    labelled, mapped = matrix.sum("predicted"), matrix.sum("class").rename(predicted="class")
    labelled, total = labelled.where(labelled > 0), labelled.sum().where(labelled.sum() > 0)
    iou = correct / (labelled + mapped - correct)
    return xr.Dataset(
        {
            "accuracy": correct.sum() / total,
            "miou": iou.mean(),
            "miou_micro": correct.sum() / (2 * total - correct.sum()),
            "class_accuracy": correct / labelled,
            "class_iou": iou,
            "confusion": matrix,
        }
    )
