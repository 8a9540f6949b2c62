"""From (band, y, x) arrays in any unit to colours on a screen."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.image import imsave
from numpy.typing import NDArray

from cubesr.imaging.stretch import Stretch as Stretch
from cubesr.imaging.stretch import fit_stretch, guess_full_scale
from cubesr.imaging.stretch import to_rgba as to_rgba

shared_stretch, unit_of = fit_stretch, guess_full_scale

TRUE_COLOUR, FALSE_COLOUR = ("red", "green", "blue"), ("nir", "red", "green")
# No data is transparent, and lies on stripes of these two colours.
STRIPES = "#f2f2f2", "#9a9a9a"
NO_DATA_CSS = f"background:repeating-linear-gradient(135deg,{STRIPES[0]} 0 6px,{STRIPES[1]} 6px 7px)"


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
