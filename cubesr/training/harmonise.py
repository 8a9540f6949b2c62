"""Bringing a sharp image of another sensor to the place and the radiometry of the coarse one."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from cubesr.blocks.images import Image as Image
from cubesr.core.nodata import valid_pixels
from cubesr.gapfill import optics, tone
from cubesr.gapfill.local import Nodes, resized
from cubesr.gapfill.match import Sharp, filled
from cubesr.imaging.inpaint import coarsen_mask, inpaint
from cubesr.imaging.register import shift_between, translate_valid
from cubesr.nn.upsample import as_sensed
from cubesr.sensors import BANDS, PSF_SIGMA_PX

_SHADING_PX = 1.5


def wholly_known(sharp: Image, scale: int) -> NDArray[np.bool_]:
    """The coarse pixels that have data all over."""
    return coarsen_mask(valid_pixels(sharp), scale)


def coarsen(sharp: Image, scale: int, bands: Sequence[str] | None = None) -> Image:
    """As Sentinel-2 would see it. A band that is not named, or not one of its four, has their mean point spread."""
    spreads, usual = dict(zip(BANDS, PSF_SIGMA_PX, strict=True)), float(np.mean(PSF_SIGMA_PX))
    cells = torch.pixel_unshuffle(torch.from_numpy(inpaint(sharp, valid_pixels(sharp)))[None], scale)
    seen = as_sensed(cells, scale, tuple(spreads.get(band, usual) for band in bands or [""] * len(sharp)))[0].numpy()
    return np.where(wholly_known(sharp, scale), seen, np.nan)


def align(sharp: Image, coarse: Image) -> tuple[Image, tuple[float, float]] | None:
    """``sharp`` moved onto ``coarse``, and how many coarse pixels off it lay. None if they do not match."""
    scale = sharp.shape[-1] // coarse.shape[-1]
    if (shift := shift_between(coarse, coarsen(sharp, scale))) is None:
        return None
    return translate_valid(sharp, (scale * shift[0], scale * shift[1])), shift


def match_histogram(sharp: Image, coarse: Image) -> Image:
    """The paper's way: each band takes the distribution of the coarse band, and so loses its extremes."""
    scale = sharp.shape[-1] // coarse.shape[-1]
    known = valid_pixels(sharp)
    shared = known[scale // 2 :: scale, scale // 2 :: scale] & valid_pixels(coarse)
    matched = np.full_like(sharp, np.nan)
    for band, reference, output in zip(sharp, coarse, matched, strict=True):
        _, where, counts = np.unique(band[known], return_inverse=True, return_counts=True)
        levels, weights = np.unique(reference[shared], return_counts=True)
        output[known] = np.interp(counts.cumsum() / counts.sum(), weights.cumsum() / weights.sum(), levels)[where]
    return matched


def match_sensor(sharp: Image, coarse: Image, nodes: Nodes | None = None) -> Image:
    """Find the tone curve under which the sensor would see ``coarse``, then take over its broad shading."""
    scale, (target, clear) = sharp.shape[-1] // coarse.shape[-1], filled(coarse)
    found, nodes = Sharp.of(sharp, scale), nodes or Nodes.over(target)
    assert found is not None
    image, known, shared = found.image, found.has_data.numpy(), clear * found.known
    views = optics.views(image, scale)
    blur = optics.find_blur(target, [(views, shared)], nodes)
    curves = tone.find_curves(target, optics.mixed(views, blur), optics.sensed(image.square(), blur), shared, nodes)
    image = tone.curved(image, curves.nan_to_num())
    image += resized(tone.shading(target - optics.sensed(image, blur), shared, _SHADING_PX), known.shape)
    return np.where(known, image.numpy(), np.nan)
