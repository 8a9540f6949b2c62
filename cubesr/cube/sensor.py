"""Facts about Sentinel-2."""

BANDS = ("red", "green", "blue", "nir")
PIXEL_M = 10
# Gaussian point spread of each band in pixels, from the MTF at Nyquist in CNES's sensorsio.
PSF_SIGMA_PX = (0.543, 0.511, 0.491, 0.552)
