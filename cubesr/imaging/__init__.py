"""Image processing, on arrays only.

``batches``, ``correlate``, ``filters``, ``psf`` and ``tone`` import torch, so code that builds a lazy result must not
import them. ``filters``, ``psf``, ``resample`` and ``ssim`` serve networks and training, so they need no library
but NumPy and torch.
"""

import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.float32]  # (band, y, x), NaN for no-data
