"""From (band, y, x) arrays in any unit to colours on a screen."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.image import imsave
from numpy.typing import NDArray

from cubesr.core.values import white_for

TRUE_COLOUR, FALSE_COLOUR = ("red", "green", "blue"), ("nir", "red", "green")
# No data is transparent, and lies on stripes of these two colours.
STRIPES = "#f2f2f2", "#9a9a9a"
NO_DATA_CSS = f"background:repeating-linear-gradient(135deg,{STRIPES[0]} 0 6px,{STRIPES[1]} 6px 7px)"
_SAMPLE_PX = 256
_GAMMA = 0.7
# In reflectance: even water is not stretched beyond the first, and cloud does not push white beyond the second.
_DARKEST_WHITE, _BRIGHT_GROUND = 0.12, 0.35


class Stretch(NamedTuple):
    """The values that are shown as black and as white in every band, and the power between them."""

    black: float
    white: float
    gamma: float = _GAMMA


def _sample(*images: NDArray[Any]) -> NDArray[np.float32]:
    parts = [image[..., :: -(-image.shape[-2] // _SAMPLE_PX), :: -(-image.shape[-1] // _SAMPLE_PX)] for image in images]
    return np.concatenate([np.empty(0), *(part[np.isfinite(part)] for part in parts)], dtype=np.float32)


def unit_of(*images: NDArray[Any]) -> int | None:
    """What stands for full brightness: 1 for reflectance, 255 for 8-bit values, else 10000. None if all is empty."""
    if not (values := _sample(*images)).size:
        return None
    usual, bright = map(white_for, np.percentile(values, [90, 99]))
    return usual if usual == 1 else bright


def shared_stretch(*images: NDArray[Any]) -> Stretch:
    """One stretch for all bands of several (..., band, y, x) images in one unit, so that colours can be compared."""
    if (unit := unit_of(*images)) is None:
        return Stretch(0, 1)
    low, high = np.percentile(_sample(*images), [0.5, 99.7]).tolist()
    if unit == 255:  # made for the screen already
        return Stretch(min(max(0.6 * low, 0), 30), max(high, 180), 1)
    bands = (_sample(*(image[..., band, :, :] for image in images)) for band in range(images[0].shape[-3]))
    usual = max(float(np.median(values)) for values in bands if values.size)  # of the brightest band
    white = max(min(high, max(_BRIGHT_GROUND * unit, 2.5 * usual)), _DARKEST_WHITE * unit)
    # Bright scenes, such as false colour, need no lifting.
    return Stretch(min(max(0.8 * low, 0), white / 4), white, float(np.interp(usual / white, [0.45, 0.7], [_GAMMA, 1])))


def to_rgba(image: NDArray[Any], stretch: Stretch) -> NDArray[np.uint8]:
    """Three bands (band, y, x) as bytes (y, x, 4), transparent where any band is NaN."""
    known = np.isfinite(image).all(0)
    scaled = (np.where(known, image, 0).astype(np.float32) - stretch.black) / (stretch.white - stretch.black)
    return np.rint(255 * np.dstack([*scaled.clip(0, 1) ** stretch.gamma, known])).astype(np.uint8)


def paint(classes: NDArray[Any], colours: dict[int, Any]) -> NDArray[np.uint8]:
    """Classes (y, x) as bytes (y, x, 4), transparent where they have no colour."""
    rgba = np.zeros((*classes.shape, 4), np.uint8)
    for value, colour in colours.items():
        rgba[classes == value] = np.rint(255 * to_rgba_array(colour)[0])
    return rgba


def data_uri(rgba: NDArray[np.uint8]) -> str:
    """Bytes (y, x, 3 or 4) as a PNG for the ``src`` of an ``img``. Give that the style ``NO_DATA_CSS``."""
    imsave(file := io.BytesIO(), rgba, format="png", origin="upper")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
