"""The cloud masks of other processors than Sen2Cor, as Sentinel-2's scene classes."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubesr.sensors import SENTINEL2

Classifier = Callable[[NDArray[Any]], NDArray[np.uint8]]
_CLASSES = SENTINEL2.mask


def _label(cloud: Any, shadow: Any = False, snow: Any = False) -> NDArray[np.uint8]:
    classes = [_CLASSES.cloud[0], _CLASSES.shadow[0], _CLASSES.snow]
    return np.select([cloud, shadow, snow], classes, _CLASSES.unclassified).astype(np.uint8)


def _has_bits(mask: NDArray[Any], *bits: int) -> NDArray[np.bool_]:
    return np.asarray(np.nan_to_num(mask).astype(np.int32) & sum(1 << bit for bit in bits) > 0)


def classify_clm(mask: NDArray[Any]) -> NDArray[np.uint8]:
    """MAJA's bits 5 and 6 are shadows, and bit 0 is set with any other. Sentinel Hub's CLM is 1 for cloud."""
    shadow_only = _has_bits(mask, 5, 6) & ~_has_bits(mask, 1, 2, 3, 4, 7)
    return _label((mask > 0) & ~shadow_only, shadow_only)


def classify_force_qai(mask: NDArray[Any]) -> NDArray[np.uint8]:
    return _label(_has_bits(mask, 1, 2), _has_bits(mask, 3), _has_bits(mask, 4))


def classify_hls_fmask(mask: NDArray[Any]) -> NDArray[np.uint8]:
    """Bit 2 is the margin around cloud and shadow."""
    return _label(_has_bits(mask, 0, 1, 2), _has_bits(mask, 3), _has_bits(mask, 4))


def classify_qa60(mask: NDArray[Any]) -> NDArray[np.uint8]:
    """Earth Engine sets no bits but those of cloud and cirrus. So this also holds if they were scaled."""
    return _label(mask > 0)


# By the name of a band or file, the best first.
CLASSIFIERS: dict[str, Classifier] = {
    "clm": classify_clm,
    "qai": classify_force_qai,
    "fmask": classify_hls_fmask,
    "qa60": classify_qa60,
}
MASK_NAME = re.compile(rf"(?<![a-z0-9])(?:{'|'.join(CLASSIFIERS)})(?![a-z0-9])", re.IGNORECASE)


def find_mask_kind(name: str, product: str) -> str | None:
    """The key in ``CLASSIFIERS`` for a band of a product. Others' Fmask holds classes, and HLS's holds bits."""
    kind = match[0].lower() if (match := MASK_NAME.search(name)) else None
    return None if kind == "fmask" and "HLS" not in product.upper() else kind
