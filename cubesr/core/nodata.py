"""Which pixels hold data."""

import numpy as np
from numpy.typing import NDArray


def valid_pixels(image: NDArray[np.float32]) -> NDArray[np.bool_]:
    """The pixels of (band, y, x) that have data in every band."""
    return np.asarray(np.isfinite(image).all(0))
