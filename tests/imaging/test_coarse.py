"""The 20 m bands get back to their own pixels, however they were put on the 10 m grid."""

import numpy as np
import pytest
from rasterio import Affine
from rasterio.warp import Resampling, reproject
from scipy import ndimage

from cubesr.imaging import coarse

OWN = 0.2 + 0.1 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, 24, 28)), 0.6, axes=(1, 2))
OWN = OWN.astype("float32")
BLOCKS = OWN.repeat(2, 1).repeat(2, 2)


def resample(kernel):
    """By GDAL, and rounded to whole digital numbers."""
    grids = {"src_transform": Affine(20, 0, 0, 0, -20, 480), "dst_transform": Affine(10, 0, 0, 0, -10, 480)}
    image, _ = reproject(OWN, BLOCKS.copy(), src_crs=32633, dst_crs=32633, resampling=Resampling[kernel], **grids)
    return image.round(4)


@pytest.mark.parametrize("crop", [np.s_[:, :, :], np.s_[:, 1:, :-1], np.s_[:, 2:-1, 3:]])
@pytest.mark.parametrize(
    ("kernel", "error"), [("nearest", 3e-5), ("bilinear", 1e-4), ("cubic", 2e-3), ("lanczos", 4e-3)]
)
def test_own_pixels_are_restored(kernel, error, crop):
    restored = coarse.restore_pixels(resample(kernel)[crop])
    assert np.abs(restored - BLOCKS[crop])[:, 4:-4, 4:-4].mean() < error
    assert coarse.find_padding(restored) == [((span.start or 0) % 2, (span.stop or 0) % 2) for span in crop[1:]]


def test_no_data_stays_in_its_own_band_and_place():
    image = resample("bilinear")
    image[0, 10:15, 9:20] = np.nan
    restored = coarse.restore_pixels(image)
    assert np.array_equal(np.isnan(restored), np.isnan(image))
    assert np.abs(restored - BLOCKS)[1].max() < 3e-4
    assert np.isnan(coarse.restore_pixels(image * np.nan)).all()


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (2, 3), (4, 5)])
def test_tiny_images_keep_their_shape(shape):
    image = resample("bilinear")[:, 5 : 5 + shape[0], 5 : 5 + shape[1]]
    assert coarse.translate_pixels(coarse.restore_pixels(image), (0.3, -1)).shape == image.shape


def test_a_translation_moves_the_ground_and_not_the_blocks():
    def draw(dy, dx):
        ys, xs = np.mgrid[0.5:40:2, 0.5:40:2]
        return (2 + np.sin((ys + dy) / 3) * np.cos((xs + dx) / 4)).astype("float32").repeat(2, 0).repeat(2, 1)[None, 1:]

    image = draw(0, 0)
    assert np.abs(coarse.translate_pixels(image, (0.6, -1.3)) - draw(0.6, -1.3))[:, 8:-8, 8:-8].max() < 0.01
    image[0, 9:11, 10:12] = np.nan
    assert np.argwhere(np.isnan(coarse.translate_pixels(image, (0.6, -1.3))[0])).min(0).tolist() == [9, 12]
