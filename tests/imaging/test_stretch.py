import numpy as np
from helpers import texture
from skimage import exposure

from cubesr.imaging.stretch import Stretch, fit_stretch, to_rgba


def test_a_stretch_equals_scikit_images():
    image = texture(20, 20)[:3]
    expected = exposure.adjust_gamma(exposure.rescale_intensity(image, (0.13, 0.17), (0, 1)), 0.7)
    np.testing.assert_allclose(to_rgba(image, Stretch(0.13, 0.17))[..., :3], 255 * np.dstack(expected), atol=0.51)


def test_cloud_does_not_darken_the_ground():
    clear = texture(40, 40)[:3] / 2
    cloudy = np.where(np.arange(40) < 12, 0.9, clear)
    assert fit_stretch(cloudy).white < 0.4
    assert fit_stretch(np.full((3, 4, 4), np.nan)) == Stretch(0, 1)
