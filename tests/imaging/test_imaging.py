"""The image operations, each against an independent oracle."""

from itertools import permutations

import numpy as np
import pytest
import torch
from helpers import texture
from scipy import ndimage
from skimage import exposure
from skimage.metrics import structural_similarity
from torch.nn import functional as F

from cubesr.demo.town import draw_town
from cubesr.imaging import batches, filters, psf
from cubesr.imaging.inpaint import inpaint
from cubesr.imaging.nodes import NodeGrid
from cubesr.imaging.register import estimate_shift, refine_shift, translate_valid
from cubesr.imaging.resample import translate
from cubesr.imaging.ssim import compute_ssim_map
from cubesr.imaging.tone import Histogram, estimate_blur, match_histograms, match_tone
from cubesr.imaging.warp import keep_positive
from cubesr.sensors import RGBN, SENTINEL2
from cubesr.training.simulator.sensor import Acquisition, observe

GROUND = texture(96, 128)


def move(image, shift):
    return ndimage.shift(image, (0, *shift), order=5, mode="grid-wrap")


@pytest.mark.parametrize("bands", [RGBN, ("nir",), ("red",), ("nir", "blue"), ("swir16", "red", "nir08", "green")])
def test_registration_takes_any_bands(bands):
    image = GROUND[: len(bands)]
    assert estimate_shift(image, move(image, (1.3, -0.6)), bands) == pytest.approx((1.3, -0.6), abs=0.03)


def test_registration_does_not_depend_on_the_order_of_bands():
    moving = np.concatenate([move(GROUND[:3], (0.8, 0)), move(GROUND[3:], (0, 0.8))])
    shifts = [estimate_shift(GROUND[[*o]], moving[[*o]], [RGBN[n] for n in o]) for o in permutations(range(4))]
    assert np.ptp(shifts, axis=0).max() == 0
    assert shifts[0] == pytest.approx((0.4, 0.4), abs=0.05)


def test_edges_of_vegetation_do_not_cancel():
    image = np.stack([0.5 - GROUND[0], GROUND[0]])
    assert estimate_shift(image, move(image, (1, 2)), ["nir", "red"]) == pytest.approx((1, 2), abs=0.03)


def test_a_rough_shift_is_refined_beyond_the_usual_reach():
    moving = move(GROUND, (7.4, -9.2))
    assert refine_shift(GROUND, moving, RGBN, None) is None
    shift = refine_shift(GROUND, moving, RGBN, (6, -8.4))
    assert shift == pytest.approx((7.4, -9.2), abs=0.03)
    back = translate_valid(moving, shift)
    assert np.isnan(back[:, -7:]).all()
    assert np.abs(back - GROUND)[:, 4:-12, 14:-4].max() < 0.003


def test_inpainting_keeps_the_data_and_follows_it():
    ramp, known = np.linspace(0, 1, 64, dtype="f4") * np.ones((1, 48, 1), "f4"), np.ones((48, 64), bool)
    known[20:30, 25:37] = False
    filled = inpaint(np.where(known, ramp, np.nan), known)
    assert np.array_equal(filled[:, known], ramp[:, known])
    assert np.abs(filled - ramp).max() < 0.04


@pytest.mark.parametrize("shape", [(37, 50), (2, 3)])
def test_batches_are_translated_and_inpainted_as_single_images_are(shape):
    image, shifts = texture(*shape) ** 8 * 1e3, [(0.0, 0.0), (0.3, -0.45), (-3.4, 2.0), (0.0, 6.7)]
    known = [np.ones(shape, bool), *(texture(*shape, seed=seed)[0] > 0.14 for seed in range(3))]
    moved = batches.translate_images(torch.from_numpy(np.stack([image] * 4)), known, shifts).numpy()
    assert np.array_equal(moved[0], image)
    for found, mask, shift in zip(moved, known, shifts, strict=True):
        filled = inpaint(image, mask)
        nearest = ndimage.shift(filled, (0, *-np.round(shift)), order=0, mode="nearest")
        assert np.allclose(found, keep_positive(translate(filled, shift), nearest), atol=1e-7)


@pytest.mark.parametrize("white", [1, 255])
def test_ssim_is_scikit_image_s(white):
    first, second = white * GROUND[0], white * (0.1 * GROUND[1] ** 0.5)
    _, expected = structural_similarity(first.astype("f8"), second.astype("f8"), data_range=white, full=True)
    assert np.abs(compute_ssim_map(first, second, white) - expected[3:-3, 3:-3]).max() < 1e-4


def test_histogram_matching_is_scikit_image_s():
    fine, coarse = (255 * GROUND).round(), texture(24, 32, seed=1)
    assert np.allclose(match_histograms(fine, coarse), exposure.match_histograms(fine, coarse, channel_axis=0))


def test_histograms_of_parts_merge_into_that_of_the_whole():
    merged = Histogram.of(GROUND[:1]).merge(Histogram.of(GROUND[1:]))
    assert all(map(np.array_equal, merged, Histogram.of(GROUND)))
    assert merged.quantile(0.3) == pytest.approx(np.quantile(GROUND, 0.3), rel=1e-4)


def test_the_psf_is_each_band_s_gaussian():
    bands, fine = ["nir", "blue"], GROUND[:2, :, :96]
    sigmas = [3 * SENTINEL2.psf_sigma_px[band] for band in bands]
    expected = np.array(list(map(lambda *pair: ndimage.gaussian_filter(*pair, mode="mirror"), fine, sigmas)))
    assert np.abs(psf.blur_bands(torch.from_numpy(fine), sigmas).numpy() - expected).max() < 1e-5
    assert np.abs(psf.degrade(fine, 3, bands) - expected[:, 1::3, 1::3])[:, 2:-2, 2:-2].max() < 1e-5


def test_degrading_keeps_the_level_at_edges_and_holes():
    fine = np.full((1, 16, 16), 0.3, "f4")
    fine[0, 5, 9] = np.nan
    coarse = psf.degrade(fine, 4)
    assert np.argwhere(np.isnan(coarse)).tolist() == [[0, 1, 2]]
    assert np.nanmax(np.abs(coarse - 0.3)) < 1e-6


def test_filters_are_torch_s_and_scipy_s():
    image = torch.from_numpy(GROUND)
    for mode in ("bicubic", "bilinear"):
        torch.testing.assert_close(
            filters.resize(image, (288, 384), mode), F.interpolate(image[None], scale_factor=3, mode=mode)[0]
        )
    torch.testing.assert_close(filters.resize(image, (24, 32)), F.avg_pool2d(image, 4))
    for part in (GROUND, GROUND[:, :21, :50]):  # small images are filtered in another way
        total, weight = (ndimage.gaussian_filter(a, (0, 2, 2), mode="constant", radius=5) for a in (part, 0 * part + 1))
        assert np.allclose(filters.smooth(torch.from_numpy(part), 2), total / weight, atol=1e-6)


@pytest.mark.parametrize("blur", [0.5, 1.0, 2.7])
def test_the_blur_of_a_coarse_image_is_recovered(blur):
    views = psf.apply_psf_family(torch.from_numpy(texture(192, 192)), 4)
    coarse = psf.mix_psf_family(views, torch.tensor(blur))
    found = estimate_blur(coarse, [(views[1], torch.ones(48, 48))], NodeGrid.over(coarse.shape))
    assert (found - blur).abs().max() < 0.2


def test_tone_matching_recovers_reflectance_from_display_values():
    town = draw_town(np.random.default_rng(4))
    coarse = observe(torch.from_numpy(town), Acquisition(), np.random.default_rng(0)).numpy()
    display = (255 * (town / 0.5).clip(0, 1) ** 0.6).round()
    errors = [np.abs(match(display, coarse) - town).mean() for match in (match_tone, match_histograms)]
    assert errors[0] < 0.002 < errors[1] / 3
