"""How far an image, seen as Sentinel-2 would see it, lies from the coarse image that it was made from."""

from functools import partial

import dask.array as da
import numpy as np

from cubesr.blocks.images import Image
from cubesr.inference.resources import share_of_cores
from cubesr.metrics.passes import Block, Parts, Pass, Value, then
from cubesr.metrics.scene import Scene
from cubesr.metrics.tally import levels_of, mean_of, tally
from cubesr.metrics.units import check_same_unit
from cubesr.training.harmonise import coarsen

_REACH_PX = 2
_CHUNK_PX = 512


def agreement(image: Scene, coarse: Scene) -> tuple[Value, da.Array]:
    """The scores, and the map. Computing the scores also checks the units."""
    check_same_unit(image.level, coarse.level, "cube")
    blocks = Pass(partial(_compare, bands=image.bands), [image, coarse], margin=_REACH_PX)
    return then(_scores, blocks.total("bands"), blocks.total("levels")), blocks.layer("map").rechunk(_CHUNK_PX)


def _compare(block: Block, image: Image, coarse: Image, bands: list[str]) -> Parts:
    with share_of_cores(block.tasks):
        seen = coarsen(image, image.shape[1] // coarse.shape[1], bands)[:, *block.inner()]
    coarse = coarse[:, *block.inner()]
    differences = np.abs(seen - coarse)
    overall = differences.mean(0)
    return {"map": overall, "bands": tally(differences + 0 * overall), "levels": levels_of(seen, coarse)}


def _scores(bands: np.ndarray, levels: np.ndarray) -> Parts:
    image, cube = mean_of(levels)
    check_same_unit(image, cube, "cube")
    return {"inconsistency": mean_of(bands).mean(), "band_inconsistency": mean_of(bands), "coarse_pixels": bands[1, 0]}
