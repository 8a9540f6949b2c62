"""Interpolated images are told from soft and smooth ones, by their pixels alone."""

import io

import numpy as np
import PIL.Image
import pytest
import rasterio
from scipy import ndimage

from cubesr.demo.town import draw_town
from cubesr.training.interpolation import find_source_pixel

TOWN = 600 * draw_town(np.random.default_rng(4))[:3, :384, :384].mean(0)
KERNELS = PIL.Image.Resampling


def enlarge(image, times, kernel=KERNELS.BICUBIC):
    coarse = PIL.Image.fromarray(image).resize([round(len(image) / times)] * 2, KERNELS.BOX)
    return np.array(coarse.resize(image.shape, kernel))


def as_jpeg(image, quality):
    PIL.Image.fromarray(image.round().clip(0, 255).astype("uint8")).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.array(PIL.Image.open(file), "float32")


@pytest.mark.parametrize("kernel", [KERNELS.NEAREST, KERNELS.BILINEAR, KERNELS.BICUBIC, KERNELS.LANCZOS])
@pytest.mark.parametrize("times", [2, 3.3, 4, 12])
def test_every_kernel_gives_away_the_source_s_pixel(kernel, times):
    assert find_source_pixel(enlarge(TOWN, times, kernel).round()[None]) == pytest.approx(times, rel=0.1)


@pytest.mark.parametrize(
    "after",
    [
        lambda image: as_jpeg(image, 75),
        lambda image: ndimage.rotate(image, 4, reshape=False, order=1, mode="reflect"),
        lambda image: np.where(np.arange(384) < 200, image, np.nan),
    ],
    ids=["jpeg", "reprojected", "half empty"],
)
def test_later_processing_does_not_hide_it(after):
    assert find_source_pixel(after(enlarge(TOWN, 4))[None]) == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(
    "image",
    [
        TOWN,
        ndimage.gaussian_filter(TOWN, 4),
        as_jpeg(ndimage.gaussian_filter(TOWN, 2), 30),
        enlarge(TOWN, 1.2),
        TOWN + 40 * np.outer(*[np.sin(np.pi * np.arange(384) / 2)] * 2),
        np.add.outer(np.arange(384.0), np.arange(384.0)) + np.random.default_rng(0).normal(0, 0.3, TOWN.shape),
        np.pad(np.full((30, 50), 9.0), 150, constant_values=1),
        np.ones((99, 99)),
        TOWN[:40],
    ],
    ids=["sharp", "soft", "soft jpeg", "3 m", "orchard", "smooth", "one roof", "flat", "small"],
)
def test_other_images_pass(image):
    assert find_source_pixel(image[None].astype("float32")) is None


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_real_aerial_images_pass_until_they_are_enlarged(real_data):
    for path in sorted(real_data.glob("aerial/train/massachusetts/*"))[::30]:
        with rasterio.open(path) as file:
            image = file.read(2).astype("float32")
        assert find_source_pixel(image[None]) is None
        assert find_source_pixel(enlarge(image, 4).round()[None]) == pytest.approx(4, rel=0.1)
