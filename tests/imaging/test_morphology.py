import numpy as np
import pytest
from scipy import ndimage

from cubesr.imaging.morphology import dilate, erode, has_core


@pytest.mark.parametrize("radius", [1, 2, 5])
def test_morphology_equals_scipy_s(radius):
    rng, square, cores = np.random.default_rng(radius), np.ones((2 * radius + 1,) * 2), set()
    for _ in range(200):
        mask = rng.random(rng.integers(1, 24, 2)) < rng.choice([0, 0.02, 0.8, 0.97, 1])
        eroded = ndimage.binary_erosion(mask, square, border_value=1)
        assert np.array_equal(erode(mask, radius), eroded)
        assert np.array_equal(dilate(mask, radius), ndimage.binary_dilation(mask, square))
        assert has_core(mask, radius) == eroded.any()
        cores.add(eroded.any())
    assert cores == {False, True}
