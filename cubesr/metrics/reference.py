"""Co-registration and radiometric harmonisation of a reference from another sensor."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from cubesr.blocks.passes import BlockPass, BlockWindows, LazyObject, Results, apply_lazily
from cubesr.core.nodata import valid_pixels
from cubesr.errors import InputError
from cubesr.imaging import Image
from cubesr.imaging.inpaint import coarsen_mask
from cubesr.imaging.nodes import MARGIN_PX, NodeGrid
from cubesr.imaging.psf import degrade
from cubesr.imaging.register import Shift, estimate_shift, refine_shift, translate_valid
from cubesr.imaging.tone import match_tone
from cubesr.metrics.fidelity import to_mean
from cubesr.metrics.inputs import MaskedImage
from cubesr.resources import limit_threads

# Without a cube, the image is first made this much coarser, so that none of its detail can reach the reference.
_REDUCTION = 4


def match_reference(
    reference: Image,
    coarse: Image,
    bands: Sequence[str],
    *,
    align: bool,
    harmonise: bool,
    image: Image | None = None,
    nodes: NodeGrid | None = None,
) -> tuple[Image, Shift | None]:
    """``reference`` matched to ``coarse``, and its offset (dy, dx) in its own pixels; positive is south and east.

    ``image``, on the reference's grid, only refines the offset. What cannot be matched is NaN: with ``align``, all of
    it if no offset is found.
    """
    scale, shift, nothing = reference.shape[1] // coarse.shape[1], None, np.full_like(reference, np.nan)
    if align:
        shift = estimate_shift(coarse, degrade(reference, scale), bands)
        shift = shift and (scale * shift[0], scale * shift[1])
        if image is not None:
            shift = refine_shift(image, reference, bands, shift) or shift
        if shift is None:
            return nothing, None
        reference = translate_valid(reference, shift)
    if harmonise:
        if not (coarsen_mask(valid_pixels(reference), scale) & valid_pixels(coarse)).any():
            return nothing, shift
        observed = valid_pixels(coarse).repeat(scale, 0).repeat(scale, 1)
        reference = np.where(observed, match_tone(reference, coarse, nodes), np.nan)
    return reference, shift


def match_lazily(
    reference: MaskedImage, onto: MaskedImage, align: bool, harmonise: bool
) -> tuple[MaskedImage, LazyObject]:
    """The reference matched block by block, and its mean offset. ``onto`` is the coarse image, or the image itself."""
    scale, bands = reference.shape[0] // onto.shape[0], reference.bands
    if scale == 1 and min(onto.shape) < _REDUCTION:
        raise InputError(f"An image of {onto.shape} pixels is too small to align or harmonise. Give a larger one.")
    match = partial(_match_block, bands=bands, align=align, harmonise=harmonise)
    blocks = BlockPass(match, [reference, onto], margin=MARGIN_PX * (_REDUCTION if scale == 1 else 1))
    layers = xr.Dataset({band: (("y", "x"), blocks.assemble(f"band-{band}", scale)) for band in bands})
    return MaskedImage.of(layers, bands), apply_lazily(_to_scores, blocks.reduce("shift"))


def _match_block(
    block: BlockWindows, reference: Image, onto: Image, bands: list[str], align: bool, harmonise: bool
) -> Results:
    scale, windows, image = reference.shape[1] // onto.shape[1], (block.region, block.core), None
    with limit_threads(block.tasks):
        if scale == 1:
            padding = [(0, 0), *((0, -size % _REDUCTION) for size in onto.shape[1:])]
            reference, image = (np.pad(each, padding, "edge") for each in (reference, onto))
            onto = degrade(image, _REDUCTION)
            region, core = ([slice(s.start // _REDUCTION, -(-s.stop // _REDUCTION)) for s in each] for each in windows)
            windows = (region[0], region[1]), (core[0], core[1])
        reference, shift = match_reference(
            reference, onto, bands, align=align, harmonise=harmonise, image=image, nodes=NodeGrid(*windows)
        )
    reference = reference[:, *block.inner(scale)]
    weight = np.count_nonzero(valid_pixels(reference))
    results: Results = {f"band-{band}": values for band, values in zip(bands, reference, strict=True)}
    return results | {"shift": weight * np.array([shift or (0, 0), (1, 1)], np.float64)}


def _to_scores(shifts: np.ndarray) -> Results:
    return dict(zip(("shift_y", "shift_x"), to_mean(shifts), strict=True))
