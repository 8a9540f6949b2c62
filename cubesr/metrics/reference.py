"""A reference from another sensor, brought to the geometry and the radiometry of what it is to judge."""

from functools import partial

import numpy as np
import xarray as xr

from cubesr.blocks.images import Image
from cubesr.core.nodata import valid_pixels
from cubesr.errors import InputError
from cubesr.gapfill.job import MARGIN_PX
from cubesr.gapfill.local import Nodes
from cubesr.imaging.register import Shift, shift_between, translate_valid
from cubesr.inference.resources import share_of_cores
from cubesr.metrics.passes import Block, Parts, Pass, Value, then
from cubesr.metrics.scene import Scene
from cubesr.metrics.tally import mean_of
from cubesr.training.harmonise import coarsen, match_sensor, wholly_known

# Without a cube, the image is first made this much coarser, so that none of its detail can reach the reference.
_OWN_SCALE = 4


def bring(
    reference: Image,
    coarse: Image,
    *,
    align: bool,
    harmonise: bool,
    image: Image | None = None,
    nodes: Nodes | None = None,
) -> tuple[Image, Shift | None]:
    """``reference`` as it fits ``coarse``, and the (y, x) pixels of its own by which it showed the ground further on.

    All are (band, y, x) with NaN for no data. ``image``, on the reference's grid, only refines the shift. What cannot
    be matched is NaN: with ``align``, all of it if there is no sure shift.
    """
    scale, shift, nothing = reference.shape[1] // coarse.shape[1], None, np.full_like(reference, np.nan)
    if align:
        if (shift := _shift(reference, coarse, image, scale)) is None:
            return nothing, None
        reference = translate_valid(reference, shift)
    if harmonise:
        if not (wholly_known(reference, scale) & valid_pixels(coarse)).any():
            return nothing, shift
        seen = valid_pixels(coarse).repeat(scale, 0).repeat(scale, 1)
        reference = np.where(seen, match_sensor(reference, coarse, nodes), np.nan)
    return reference, shift


def _shift(reference: Image, coarse: Image, image: Image | None, scale: int) -> Shift | None:
    found = shift_between(coarse, coarsen(reference, scale))
    rough = found and (scale * found[0], scale * found[1])
    if image is None:
        return rough
    y, x = map(round, rough or (0, 0))
    rest = shift_between(image, translate_valid(reference, (y, x)))
    return (y + rest[0], x + rest[1]) if rest else rough


def brought(reference: Scene, onto: Scene, align: bool, harmonise: bool) -> tuple[Scene, Value]:
    """The reference, and its mean shift. ``onto`` is the coarse image of the same ground, or the image itself."""
    scale = reference.shape[0] // onto.shape[0]
    step = partial(_bring_block, bands=reference.bands, align=align, harmonise=harmonise)
    if scale == 1 and min(onto.shape) < _OWN_SCALE:
        raise InputError(f"An image of {onto.shape} pixels is too small to align or harmonise. Give a larger one.")
    blocks = Pass(step, [reference, onto], margin=MARGIN_PX * (_OWN_SCALE if scale == 1 else 1))
    layers = xr.Dataset({band: (("y", "x"), blocks.layer(f"band-{band}", scale)) for band in reference.bands})
    return Scene.of(layers, reference.bands), then(_scores, blocks.total("shift"))


def _bring_block(block: Block, reference: Image, onto: Image, bands: list[str], align: bool, harmonise: bool) -> Parts:
    scale, windows, image = reference.shape[1] // onto.shape[1], (block.region, block.core), None
    with share_of_cores(block.tasks):
        if scale == 1:
            padding = [(0, 0), *((0, -size % _OWN_SCALE) for size in onto.shape[1:])]
            reference, image = (np.pad(each, padding, "edge") for each in (reference, onto))
            onto = coarsen(image, _OWN_SCALE)
            region, core = ([slice(s.start // _OWN_SCALE, -(-s.stop // _OWN_SCALE)) for s in each] for each in windows)
            windows = (region[0], region[1]), (core[0], core[1])
        reference, shift = bring(reference, onto, align=align, harmonise=harmonise, image=image, nodes=Nodes(*windows))
    reference = reference[:, *block.inner(scale)]
    weight = np.count_nonzero(valid_pixels(reference))
    parts: Parts = {f"band-{band}": values for band, values in zip(bands, reference, strict=True)}
    return parts | {"shift": weight * np.array([shift or (0, 0), (1, 1)], np.float64)}


def _scores(shifts: np.ndarray) -> Parts:
    return dict(zip(("shift_y", "shift_x"), mean_of(shifts), strict=True))
