"""Facts about Sentinel-2."""

import numpy as np

BANDS = ("red", "green", "blue", "nir")
PIXEL_M = 10
# Gaussian point spread of each band in pixels, from the MTF at Nyquist in CNES's sensorsio.
PSF_SIGMA_PX = (0.543, 0.511, 0.491, 0.552)
# Look-up tables by scene class. Ground is terrain shadow, vegetation, bare, water, unclassified and snow;
# cloud is cloud shadow, cloud of two grades, and cirrus. The rest is no data or defective.
SHOWS_GROUND = np.isin(np.arange(256), [2, 4, 5, 6, 7, 11])
SHOWS_CLOUD = np.isin(np.arange(256), [3, 8, 9, 10])
