"""Finding the parts of clouds and shadows that the scene classification missed.

The SCL marks the cores of clouds and leaves their rims as clear ground. Left in, these become bright
and dark outlines around every filled hole. A pixel is taken for a rim only on two kinds of evidence:
it looks like haze or shadow beside other dates, and such pixels connect it to a marked cloud nearby.
"""

from collections.abc import Iterable
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from cubesr.core.cube import CLOUD_SHADOW
from cubesr.revisits.frames import Observation
from cubesr.sensors import SHOWS_CLOUD

_REACH_PX = 24
# How much a pixel must stand out from the rest of its tile, against the other dates.
_HAZE_REFLECTANCE = 0.02
_HAZE_LOG_RATIO = 0.2
_SHADOW_REFLECTANCE = -0.01  # water is so dark that any two dates differ by a large ratio
_SHADOW_LOG_RATIO = -0.25
# The dates are not registered yet. This much of an edge is no evidence; less for haze, which is faint.
_SHADOW_SLACK_PX, _HAZE_SLACK_PX = 1.0, 0.5


def _of_nine(combine: np.ufunc, image: NDArray[np.float32]) -> NDArray[np.float32]:
    padded = np.pad(image, ((0, 0), (1, 1), (1, 1)), "edge")
    rows = combine(combine(padded[:, :-2], padded[:, 1:-1]), padded[:, 2:])
    return combine(combine(rows[..., :-2], rows[..., 1:-1]), rows[..., 2:])


def missed_fringe(
    observation: Observation, classes: NDArray[np.uint8], witnesses: Iterable[Observation]
) -> NDArray[np.bool_]:
    """The clear pixels that belong to a cloud or shadow, each seen by a witness. These are read only if needed."""
    image, clear = observation
    marked = SHOWS_CLOUD[classes]
    # Specks are mostly bright roofs.
    cores = ndimage.maximum_filter(ndimage.minimum_filter(marked, 5, mode="constant"), 5) if marked.any() else marked
    if not cores.any() or not (others := list(witnesses)):
        return np.zeros_like(clear)
    seen = np.sum([mask for _, mask in others], axis=0)
    compared = clear & (seen > 0)
    if not compared.any():
        return compared
    ordered = [np.where(mask, other, np.inf) for other, mask in others]
    for low, high in combinations(range(len(ordered)), 2):  # for so few, ten times as fast as np.sort
        ordered[low], ordered[high] = np.minimum(ordered[low], ordered[high]), np.maximum(ordered[low], ordered[high])
    usual = ordered[0]
    for rank, values in enumerate(ordered[1 : (len(ordered) + 1) // 2], 1):
        usual = np.where(seen > 2 * rank, values, usual)  # the lower median
    weights = np.maximum(_of_nine(np.add, compared[None].astype(np.float32)), 0.9)

    def local(values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Means of a few pixels, in which noise is not taken for change."""
        return np.maximum(_of_nine(np.add, np.where(compared, values, 0)) / weights, 0.005)

    now, before = local(image), local(usual)
    excess, ratio = now - before, np.log(now / before)

    # At a bank or the edge of a roof, a date that lies a little off may show anything between these.
    lowest = before + _SHADOW_SLACK_PX * (_of_nine(np.minimum, before) - before)
    highest = before + _HAZE_SLACK_PX * (_of_nine(np.maximum, before) - before)

    def level(values: NDArray[np.float32], among: NDArray[np.bool_], quantile: float) -> NDArray[np.float32]:
        ranked = np.sort(values.reshape(len(values), -1).compress(among.ravel(), 1))
        return ranked[:, int(quantile * ranked.shape[1]), None, None]

    # Haze brightens all visible bands; shadow darkens the last band, the infrared, and brightens none.
    light = level(ratio, compared, 0.5)
    darkest = lowest[-1] * np.exp(light[-1])
    shadow = now[-1] < np.minimum(darkest * np.exp(_SHADOW_LOG_RATIO), darkest + _SHADOW_REFLECTANCE)
    shadow &= (ratio - light).max(0) < 0.1
    lit = compared & ~shadow
    added, gain = level(excess, lit, 0.25), np.exp(level(ratio[:-1], lit, 0.25) + _HAZE_LOG_RATIO)
    haze = (now[:-1] > np.maximum(highest[:-1] + added[:-1] + _HAZE_REFLECTANCE, highest[:-1] * gain)).all(0)
    haze &= excess[-1] - added[-1] > -_HAZE_REFLECTANCE  # a harvest darkens the infrared

    def attached(suspect: NDArray[np.bool_], seeds: NDArray[np.bool_]) -> NDArray[np.bool_]:
        if not (suspect.any() and seeds.any()):
            return np.zeros_like(suspect)
        near = ndimage.maximum_filter(seeds, 2 * _REACH_PX + 1)
        body = ndimage.binary_propagation(ndimage.maximum_filter(seeds, 5), mask=(suspect | ~clear) & near)
        return ndimage.maximum_filter(body & suspect, 5)

    return (
        attached(haze & compared, cores & (classes != CLOUD_SHADOW)) | attached(shadow & compared, cores)
    ) & compared
