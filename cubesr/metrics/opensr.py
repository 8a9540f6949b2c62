"""The seven scores of opensr-test (Aybar et al. 2024), as version 1.3.3 computes them by default."""

import math
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from cubesr.blocks.images import Image
from cubesr.errors import InputError
from cubesr.inference.resources import share_of_cores
from cubesr.metrics.distribution import Distribution
from cubesr.metrics.fidelity import angles
from cubesr.metrics.passes import Block, Parts, Pass, Value, then
from cubesr.metrics.phase import phase_shift
from cubesr.metrics.scene import RGB, Scene
from cubesr.metrics.tally import mean_of, tally

_BORDER_PX = 16
_MAX_SHIFT_PX = 5
_DETAILED_ABOVE = 0.75  # the quantile of the reference's own detail
_DECAY, _TEMPERATURE = 0.05, 0.25
# Of each band of the image, of each band of the reference, and of the reference's detail.
Survey = list[Distribution]


def consistency(image: Scene, coarse: Scene) -> Value:
    """Reflectance, spectral and spatial."""
    bands = image.bands
    visible = [bands.index(band) for band in RGB] if set(RGB) <= set(bands) else [0, 1, 2] if len(bands) > 2 else [0]
    blocks = Pass(partial(_consistency_sums, visible=visible), [image, coarse], margin=1, border=_border(image, coarse))
    shift = phase_shift(blocks.layer("reduced"), blocks.layer("coarse"))
    return then(_consistency_scores, blocks.total("sums"), shift)


def correctness(image: Scene, reference: Scene, coarse: Scene) -> Value:
    """Synthesis, hallucination, omission and improvement. Each of three passes needs a result of the last."""
    scenes, scale, border = [image, reference, coarse], image.shape[0] // coarse.shape[0], _border(image, coarse)
    survey = Pass(_survey, scenes, margin=1, border=border).total("survey", _merged)
    brightness = Pass(_brightness, scenes[:2], margin=0, border=scale * border, after=[survey])
    shift = phase_shift(brightness.layer("reference"), brightness.layer("image"))
    reach = math.ceil((_MAX_SHIFT_PX + 1) / scale)
    blocks = Pass(_correctness_sums, scenes, margin=reach, border=border, after=[survey, shift])
    return then(_correctness_scores, blocks.total("synthesis"), blocks.total("shares"))


def _border(image: Scene, coarse: Scene) -> int:
    """In coarse pixels."""
    border = _BORDER_PX // (image.shape[0] // coarse.shape[0])
    if min(coarse.shape) <= 2 * border:
        raise InputError(
            f"The opensr scores leave out a border of {_BORDER_PX} pixels, and the image has only {image.shape}. "
            "Give a larger one."
        )
    return border


def _resized(image: Image, like: Image, block: Block) -> Image:
    """NaN wherever a pixel without data has a say."""
    with share_of_cores(block.tasks):
        return F.interpolate(torch.from_numpy(image)[None], like.shape[1:], mode="bilinear", antialias=True)[0].numpy()


def _consistency_sums(block: Block, image: Image, coarse: Image, visible: list[int]) -> Parts:
    reduced, coarse = _resized(image, coarse, block)[:, *block.inner()], coarse[:, *block.inner()]
    sums = tally(np.concatenate([np.abs(coarse - reduced), angles(coarse, reduced)[None]]))
    return {"sums": sums, "reduced": reduced[visible].mean(0), "coarse": coarse[visible].mean(0)}


def _consistency_scores(sums: NDArray[np.float64], shift: NDArray[np.float64]) -> Parts:
    distance = math.hypot(*shift)
    return {
        "reflectance": mean_of(sums[:, :-1].sum(1)),
        "band_reflectance": mean_of(sums[:, :-1]),
        "spectral": mean_of(sums[:, -1]),
        "spatial": distance if distance <= _MAX_SHIFT_PX else np.nan,
    }


def _distance(first: Image, second: Image) -> Image:
    return (np.abs(first - second) / np.abs(first + second + np.float32(1e-8))).mean(0)


@np.errstate(divide="ignore", invalid="ignore")
def _survey(block: Block, image: Image, reference: Image, coarse: Image) -> Parts:
    inner = block.inner(image.shape[1] // coarse.shape[1])
    image, reference, enlarged = (each[:, *inner] for each in (image, reference, _resized(coarse, image, block)))
    detail = _distance(enlarged, reference)
    shared = np.isfinite(detail + image.sum(0))
    return {"survey": [Distribution.of(plane[shared]) for plane in (*image, *reference, detail)]}


def _merged(first: Survey, second: Survey) -> Survey:
    return list(map(Distribution.merged, first, second))


def _matched(image: Image, survey: Survey) -> Image:
    return np.array(list(map(Distribution.matched, survey, image, survey[len(image) :])))


def _brightness(_: Block, image: Image, reference: Image, survey: Survey) -> Parts:
    return {"image": _matched(image, survey).mean(0), "reference": reference.mean(0)}


def _moved(image: Image, shift: NDArray[np.float64]) -> Image:
    """Bilinearly, repeating the edges."""
    for axis, distance in enumerate(shift.tolist(), 1):
        whole, part = divmod(-distance, 1)
        sources = np.arange(image.shape[axis]) + int(whole)
        near = image.take(sources, axis, mode="clip")
        image = near + part * (image.take(sources + 1, axis, mode="clip") - near) if part else near
    return image


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _correctness_sums(
    block: Block, image: Image, reference: Image, coarse: Image, survey: Survey, shift: NDArray[np.float64]
) -> Parts:
    inner, image = block.inner(image.shape[1] // coarse.shape[1]), _matched(image, survey)
    if math.hypot(*shift) <= _MAX_SHIFT_PX:
        image = _moved(image, shift)
    image, reference, enlarged = (each[:, *inner] for each in (image, reference, _resized(coarse, image, block)))
    distances = np.array([_distance(enlarged, reference), _distance(image, reference), _distance(image, enlarged)])
    detail, error, added = distances[:, distances.max(0) > survey[-1].quantile(_DETAILED_ABOVE)]
    error, added = error / detail, added / detail
    excess = 1 - np.exp(-_DECAY * (error + added - 1))
    weights = np.exp(
        np.array([np.exp(-_DECAY * error * added), added + error * excess, error + added * excess]) / -_TEMPERATURE
    )
    synthesis = np.abs(enlarged - image) + 0 * distances[0]
    return {"synthesis": tally(synthesis), "shares": tally((weights / weights.sum(0))[:, None])}


def _correctness_scores(synthesis: NDArray[np.float64], shares: NDArray[np.float64]) -> Parts:
    scores = dict(zip(("hallucination", "omission", "improvement"), mean_of(shares), strict=True))
    return scores | {"synthesis": mean_of(synthesis.sum(1)), "band_synthesis": mean_of(synthesis)}
