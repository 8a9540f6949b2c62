"""Sub-pixel co-registration of two images with no-data.

``translate`` by a moving image's shift brings it onto the reference. ``bands`` names the bands of both.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from cubesr.core.nodata import valid_pixels
from cubesr.imaging import Image
from cubesr.imaging.inpaint import inpaint
from cubesr.imaging.resample import Shift, translate


def estimate_shift(reference: Image, moving: Image, bands: Sequence[str]) -> Shift | None:
    """The shift of ``moving``, up to 3 px; None without a sure match."""
    import torch  # only workers need it

    from cubesr.imaging.correlate import find_shifts

    images = np.array([reference, moving], np.float32)
    clear = [valid_pixels(image) for image in images]
    for image, mask in zip(images, clear, strict=True):
        np.copyto(image, 0, where=~mask)
    return find_shifts(torch.from_numpy(images), clear, [(0, 1)], bands)[0]


def refine_shift(reference: Image, moving: Image, bands: Sequence[str], rough: Shift | None) -> Shift | None:
    """Coarse-to-fine: ``estimate_shift`` around a ``rough`` shift that coarser images gave, in pixels of these."""
    y, x = map(round, rough or (0, 0))
    rest = estimate_shift(reference, translate_valid(moving, (y, x)), bands)
    return rest and (y + rest[0], x + rest[1])


def translate_valid(image: Image, shift: Shift) -> Image:
    """``translate`` for an image with no-data. What comes from beyond the edges is NaN too."""
    known = valid_pixels(image)
    inside = ndimage.shift(known, [-round(distance) for distance in shift], order=0)
    return np.where(inside, translate(inpaint(image, known), shift), np.nan)
