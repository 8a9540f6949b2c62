"""``score``: how well a map of classes agrees with labels."""

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.core.cube import as_dataset
from cubesr.core.grid import Grid
from cubesr.errors import InputError
from cubesr.landcover.classes import UNLABELLED, classes_of, numbers_on


def score(predicted: xr.DataArray, labels: xr.DataArray) -> xr.Dataset:
    """Compare a map from ``segment`` with labels, over the pixels that have a class in both. Lazy.

    Returns
    -------
    ``accuracy``; ``miou``, the mean over the classes that the labels hold; ``miou_micro``; along ``class``,
    ``class_accuracy`` and ``class_iou``; and ``confusion``, in pixels along ``class`` and ``predicted``.
    """
    classes = classes_of(labels)
    if classes_of(predicted) != classes:
        raise InputError(f"The map has the classes {classes_of(predicted)}, and the labels {classes}. Use the same.")
    grid, count = Grid.of(as_dataset(predicted)), len(classes)
    ours = numbers_on(predicted, grid)
    counts = da.map_blocks(
        lambda truth, found: confusion(truth, found, count)[None, None],
        numbers_on(labels, grid).rechunk(ours.chunks),
        ours,
        new_axis=[2, 3],
        chunks=(1, 1, count, count),
        meta=np.empty((0,) * 4, np.int64),
    )
    return scores_of(counts.sum((0, 1)), classes)


def confusion(truth: NDArray[np.uint8], predicted: NDArray[np.uint8], count: int) -> NDArray[np.int64]:
    both = (truth != UNLABELLED) & (predicted != UNLABELLED)
    return np.bincount(truth[both].astype(np.intp) * count + predicted[both], minlength=count**2).reshape(count, count)


def scores_of(counts: NDArray[np.int64] | da.Array, classes: list[str]) -> xr.Dataset:
    matrix = xr.DataArray(counts, {"class": classes, "predicted": classes})
    right = xr.DataArray(np.diagonal(counts), {"class": classes})
    labelled, claimed = matrix.sum("predicted"), matrix.sum("class").rename(predicted="class")
    labelled, total = labelled.where(labelled > 0), labelled.sum().where(labelled.sum() > 0)
    iou = right / (labelled + claimed - right)
    return xr.Dataset(
        {
            "accuracy": right.sum() / total,
            "miou": iou.mean(),
            "miou_micro": right.sum() / (2 * total - right.sum()),
            "class_accuracy": right / labelled,
            "class_iou": iou,
            "confusion": matrix,
        }
    )
