"""LPIPS on VGG-16 (Zhang et al. 2018), with the authors' linear heads."""

import threading
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cubesr.blocks.passes import BlockPass, BlockWindows, LazyObject, Results, apply_lazily
from cubesr.core.nodata import valid_pixels
from cubesr.errors import InputError, ModelError
from cubesr.imaging import Image
from cubesr.imaging.filters import inpaint_to_tensor
from cubesr.imaging.inpaint import coarsen_mask
from cubesr.metrics.fidelity import sum_and_count, to_mean
from cubesr.metrics.inputs import MaskedImage
from cubesr.models import hub
from cubesr.nn.vgg import Vgg16
from cubesr.resources import call_on, choose_device, limit_threads
from cubesr.sensors import RGB

# The last stage has cells of 16 px, whose receptive field reaches 90 px further. Blocks and margins are whole cells.
_STAGES, _CELL_PX, _MARGIN_PX, BLOCK_PX = 5, 16, 96, 512
_VGG = "hf://timm/vgg16.tv_in1k"  # the features that the heads were fitted to
_LOADING = threading.Lock()


def score_lpips(image: MaskedImage, reference: MaskedImage, white: float) -> LazyObject:
    if not set(RGB) <= set(image.bands):
        raise InputError(f"lpips needs the bands {list(RGB)}, and the images share {image.bands}. Name them so.")
    if min(image.shape) < _CELL_PX:
        raise InputError(f"lpips needs {_CELL_PX} pixels a side, and the image has {image.shape}. Give a larger one.")
    _find_heads()
    sums = partial(_sum_block, rgb=[image.bands.index(band) for band in RGB], white=white)
    blocks = BlockPass(sums, [image, reference], margin=_MARGIN_PX, block_px=BLOCK_PX)
    return apply_lazily(_to_scores, blocks.reduce("stages"))


def _find_heads() -> Path:
    """Found without importing the package, which would import torchvision."""
    if (package := find_spec("lpips")) is None or package.origin is None:
        raise ModelError("The score lpips takes weights from the package lpips: `pip install 'cubesr[lpips]'`.")
    return Path(package.origin).parent / "weights/v0.1/vgg.pth"


@lru_cache(maxsize=4)
def _load_network(device: torch.device) -> tuple[Vgg16, list[Tensor]]:
    heads = torch.load(_find_heads(), device, weights_only=True)
    vgg = Vgg16(hub.download(_VGG)).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return vgg, [heads[f"lin{stage}.model.1.weight"].flatten() for stage in range(_STAGES)]


def _sum_block(block: BlockWindows, image: Image, reference: Image, rgb: list[int], white: float) -> Results:
    valid, device = valid_pixels(image) & valid_pixels(reference), choose_device(None)
    stages = np.zeros((2, _STAGES))
    if not valid[block.inner()].any():
        return {"stages": stages}
    cores = [tuple(slice(s.start >> stage, s.stop >> stage) for s in block.inner()) for stage in range(_STAGES)]
    with limit_threads(block.tasks):
        pair = [inpaint_to_tensor(np.where(valid, each[rgb] / white, np.nan))[0] for each in (image, reference)]
        distances = call_on(device, _compute_distances, pair, cores, device)
    for stage, core in enumerate(cores):
        height, width = (size >> stage << stage for size in valid.shape)
        counted = coarsen_mask(valid[:height, :width], 2**stage)[core]
        stages[:, stage] = sum_and_count(np.where(counted, distances[stage], np.nan))
    return {"stages": stages}


@torch.inference_mode()
def _compute_distances(pair: list[Tensor], cores: list[tuple[slice, ...]], device: torch.device) -> list[np.ndarray]:
    """For each stage, the distance (y, x) in its cells."""
    with _LOADING:
        vgg, heads = _load_network(device)
    features, distances = [vgg(each[None].to(device, memory_format=torch.channels_last)) for each in pair], []
    for head, core, *maps in zip(heads, cores, *features, strict=True):
        first, second = (each[0, :, *core].movedim(0, -1).relu() for each in maps)
        for each in (first, second):
            each /= torch.linalg.vector_norm(each, dim=-1, keepdim=True) + 1e-10
        distances.append((first.sub_(second).square_() @ head).cpu().numpy())
    return distances


def _to_scores(stages: np.ndarray) -> Results:
    return {"lpips": to_mean(stages).sum()}
