"""Resampling between two grids that are nested in the same coarse one, such as the archive's and the network's."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.imaging.filters import resize

_STRIP_COLUMNS = 4  # coarse pixels


def change_scale(
    image: Tensor, scale: int, new_scale: int, *, sharpening: float = 0, onto: Tensor | None = None
) -> Tensor:
    """(band, Y, X) with ``new_scale`` pixels along a coarse one instead of ``scale``, by averaging or bicubically.

    ``sharpening`` is the share of each neighbour along an axis that is subtracted beforehand. The result can be added
    ``onto`` an image, in place.
    """
    if scale % new_scale == 0 and not sharpening:
        image = resize(image, (image.shape[1] // scale * new_scale, image.shape[2] // scale * new_scale))
        return image if onto is None else onto.add_(image)
    height, width = (size // scale for size in image.shape[1:])
    along_x, along_y = (_build_matrix(scale, new_scale, sharpening, side) for side in (_STRIP_COLUMNS, 1))
    reach = (along_y.shape[1] - scale) // 2
    result = image.new_empty(len(image), height * new_scale, width * new_scale) if onto is None else onto
    for band, plane in zip(image, result.unflatten(1, (height, new_scale)), strict=True):  # one band fits the cache
        padded = F.pad(band[None], (reach, reach + -width % _STRIP_COLUMNS * scale, reach, reach), "replicate")[0]
        wide = (padded.unfold(1, along_x.shape[1], _STRIP_COLUMNS * scale).contiguous() @ along_x.T).flatten(1)
        strips = wide[:, : width * new_scale].unfold(0, along_y.shape[1], scale).mT
        plane.baddbmm_(along_y.expand(height, -1, -1), strips, beta=int(onto is not None))
    return result


@cache
@torch.inference_mode(False)
def _build_matrix(scale: int, new_scale: int, sharpening: float, side: int) -> Tensor:
    """From a strip of ``side`` coarse pixels, with as much margin as it needs, to the strip on the new grid."""
    spare = 3  # coarse pixels, more than any kernel reaches
    impulses = torch.eye((side + 2 * spare) * scale)
    impulses += sharpening * (2 * impulses - impulses.roll(1, 0) - impulses.roll(-1, 0))
    shape = (side + 2 * spare) * new_scale, len(impulses)
    matrix = F.interpolate(impulses[None, None], shape, mode="bicubic", antialias=scale > new_scale)
    matrix = matrix[0, 0, spare * new_scale : -spare * new_scale]
    unused = int((matrix.abs() > 1e-6).any(0).nonzero()[0])
    return matrix[:, unused:-unused].contiguous()
