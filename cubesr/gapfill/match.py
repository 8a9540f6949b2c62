"""Sharp images of any year and sensor, brought to the place and the radiometry of one coarse image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cubesr.blocks.images import Image
from cubesr.core.nodata import valid_pixels
from cubesr.gapfill import optics, tone
from cubesr.gapfill.flow import find_flow, warp
from cubesr.gapfill.local import Nodes, repeated, resized
from cubesr.imaging.inpaint import coarsen_mask, inpaint
from cubesr.nn.borrow import SCALE


class Sharp(NamedTuple):
    image: Tensor  # continued into its holes
    has_data: Tensor  # (Y, X)
    known: Tensor  # (y, x): 1 where it has data all over a coarse pixel

    @classmethod
    def of(cls, image: Image, scale: int) -> "Sharp | None":
        """None if it has no data."""
        if not (has_data := valid_pixels(image)).any():
            return None
        known = torch.from_numpy(coarsen_mask(has_data, scale)).float()
        return cls(torch.from_numpy(inpaint(image, has_data)), torch.from_numpy(has_data), known)


class Match(NamedTuple):
    flow: Tensor
    curves: Tensor
    sharp: Tensor  # aligned, through the curves, and SCALE times as fine as the coarse image
    seen: Tensor  # what the sensor would make of that
    known: Tensor  # (y, x): 1 where it has data all over a coarse pixel


def filled(image: Image) -> tuple[Tensor, Tensor]:
    """An image continued into its holes, and a mask that is 1 outside them."""
    known = valid_pixels(image)
    return torch.from_numpy(inpaint(image, known)), torch.from_numpy(known).float()


def match(coarse: Image, sharps: Sequence[Sharp], nodes: Nodes) -> tuple[list[Match], Tensor]:
    """Each sharp image matched to ``coarse``, and the blur of ``coarse``."""
    (target, clear), (_, height, width) = filled(coarse), coarse.shape
    working, aligned = (SCALE * height, SCALE * width), []
    for image, _, known in sharps:
        sharp = resized(image, working)
        flow = find_flow(target, sharp, known * clear, nodes)
        known = (warp(known[None], flow, "bilinear")[0] > 0.9).float()
        # A bent curve also shifts the mean of a pixel by the variance within it.
        variance = torch.zeros(())
        if image.shape[1] > sharp.shape[1]:
            variance = warp(resized(image.square(), working) - sharp.square(), flow, "bilinear")
        sharp = warp(sharp, flow)
        aligned.append((flow, sharp, variance, known, optics.views(sharp, SCALE)))
    blur = optics.find_blur(target, [(views, known * clear) for *_, known, views in aligned], nodes)
    matches = []
    for flow, sharp, variance, known, views in aligned:
        square = optics.sensed(torch.addcmul(variance, sharp, sharp), blur)
        curves = tone.find_curves(target, optics.mixed(views, blur), square, known * clear, nodes)
        sharp = tone.curved(sharp, curves).addcmul_(repeated(curves[2], SCALE), variance).nan_to_num_()
        matches.append(Match(flow, curves, sharp, optics.sensed(sharp, blur), known * curves[0, 0].isfinite()))
    return matches, blur
