"""The 20 m bands: sharpened by the others, true to their own pixels, and independent of how they came."""

import bands
import numpy as np
import pytest
import torch
from bands import coarsen
from helpers import BANDS, TARGET, as_cube, no_computing, pixels, texture
from scipy import ndimage

from cubesr import models
from cubesr.nn.sharpen import sharpen
from cubesr.sensors import BANDS_20M

LITE = "sen4x-lite"
MIXES = np.random.default_rng(0).uniform(0, 0.5, (6, 4))


def draw_fields(height=48, width=48):
    """At 2.5 m: parcels of about 60 m in the four bands, and six mixes of them."""
    seeds = np.random.default_rng(1).random((4 * height, 4 * width)) > 0.002
    nearest = ndimage.distance_transform_edt(seeds, return_distances=False, return_indices=True)
    four = np.random.default_rng(2).uniform(0.05, 0.3, (4, *seeds.shape))[:, *nearest].astype("float32")
    return four, np.tensordot(MIXES, four, 1).astype("float32")


def as_ten(four, six):
    cube, blocks = as_cube(coarsen(four, 4)[None]), coarsen(six, 8).repeat(2, 1).repeat(2, 2)
    return cube.assign({role: (cube.red.dims, band[None]) for role, band in zip(BANDS_20M, blocks, strict=True)})


def six_of(result, roles=BANDS_20M):
    return result[list(roles)].to_dataarray().values


def rms(error):
    return np.sqrt(np.mean(error[..., 16:-16, 16:-16] ** 2))


def interpolate(six):
    return torch.nn.functional.interpolate(torch.tensor(coarsen(six, 8))[None], scale_factor=8, mode="bicubic")[
        0
    ].numpy()


FOUR, SIX = draw_fields()
CUBE = as_ten(FOUR, SIX)


@pytest.fixture(scope="module")
def fine():
    return CUBE.sr.upscale(LITE, uncertainty=True).compute()


def test_they_are_sharper_than_bicubic_and_agree_with_their_pixels(fine):
    assert rms(six_of(fine) - SIX) < 0.65 * rms(interpolate(SIX) - SIX)
    assert np.abs(coarsen(six_of(fine), 8) - coarsen(SIX, 8)).mean() < 5e-4


def test_the_four_are_as_without_them_and_the_error_covers_all_ten(fine):
    alone = CUBE[BANDS].sr.upscale(LITE, uncertainty=True).compute()
    assert np.array_equal(pixels(fine), pixels(alone))
    expected_of_six = (10 * fine.uncertainty - 4 * alone.uncertainty).values / 6
    error = np.abs(six_of(fine) - SIX).mean(0)
    assert expected_of_six.mean() > error.mean()  # real bands are no exact mixes, and are harder
    high = expected_of_six > np.median(expected_of_six)
    assert error[high].mean() > 1.3 * error[~high].mean()


def test_a_band_depends_on_no_other_of_the_six_nor_on_their_no_data(fine):
    cube = CUBE.drop_vars(["rededge1", "rededge2", "rededge3"]).copy(deep=True)
    cube["swir22"][:] = np.nan
    cube["nir08"][:, 10:14, 20:30] = np.nan
    result = cube.sr.upscale(LITE, uncertainty=True).compute()
    assert "rededge1" not in result
    assert np.allclose(result.swir16, fine.swir16, atol=1e-5)
    assert np.array_equal(pixels(result), pixels(fine))
    assert result.swir22.isnull().all()
    assert np.array_equal(result.nir08.isnull(), np.kron(cube.nir08[0].isnull(), np.ones((4, 4))))
    assert np.allclose(result.nir08[100:], fine.nir08[100:], atol=1e-3)
    assert result.uncertainty.notnull().all()


def test_an_odd_crop_and_bilinear_pixels_give_the_same(fine):
    smooth = ndimage.zoom(coarsen(SIX, 8), (1, 2, 2), order=1, grid_mode=True, mode="nearest")
    cube = CUBE.assign({role: (CUBE.red.dims, band[None]) for role, band in zip(BANDS_20M, smooth, strict=True)})
    for given in (CUBE, cube):
        result = six_of(given.isel(y=slice(1, None), x=slice(0, -1)).sr.upscale(LITE))
        assert rms(result - six_of(fine)[:, 4:, :-4]) < 1e-3


def test_what_only_swir_sees_survives_and_what_it_lacks_is_not_printed():
    six, fire = SIX.copy(), np.s_[40:150, 92:100]
    six[4] = 0.2 + np.kron(texture(24, 24)[0] - 0.15, np.ones((8, 8))) / 20
    six[5, *fire] += 1
    result = as_ten(FOUR, six).sr.upscale(LITE).compute()
    assert rms(result.swir16.values - six[4]) < 1.1 * rms(interpolate(six)[4] - six[4])
    assert result.swir22[fire].mean() > interpolate(six)[5, *fire].mean()
    assert rms(result.swir22.values - six[5]) < rms(interpolate(six)[5] - six[5])


def test_chance_lends_no_detail_and_fires_and_shores_have_no_black_rim():
    unrelated, fire = SIX[0].T, np.full_like(SIX[0], 0.15)
    fire[40:150, 92:100] += 1
    shore = np.float32(0.015) + np.tri(192, dtype="float32") * 0.4
    measured = torch.tensor(coarsen(np.stack([unrelated, fire, shore]), 8)).transpose(0, 1).contiguous()
    guided, unguided = (sharpen(measured, list(torch.tensor(guides)), 4).bands for guides in (FOUR, FOUR[:0]))
    assert rms((guided[0] - unguided[0]).numpy()) < 0.15 * rms(unguided[0].numpy() - unrelated)
    assert guided[1].min() > 0.04
    assert unguided[2].min() > 0.002


def test_bicubic_interpolates_their_own_pixels():
    result = six_of(CUBE.isel(x=slice(1, None)).sr.upscale("bicubic"))
    assert np.abs(result - interpolate(SIX)[..., 4:])[:, 8:-8, 8:-8].max() < 1e-5


def test_a_foreign_module_guides_them_at_its_own_scale():
    module = models.wrap(
        torch.nn.Upsample(scale_factor=2, mode="bicubic"), scale=2, bands=BANDS[::-1], patch_px=45, halo=8
    )
    result, truth = six_of(CUBE.sr.upscale(module)), SIX.reshape(6, 96, 2, 96, 2).mean((2, 4))
    assert rms(result - truth) < 0.85 * rms(interpolate(SIX).reshape(6, 96, 2, 96, 2).mean((2, 4)) - truth)


def test_without_the_four_they_are_interpolated_with_a_warning():
    with pytest.warns(UserWarning, match="only interpolated"), no_computing():
        result = CUBE[["nir08", "swir16"]].sr.upscale()
    assert result.attrs["model"] == "bicubic"
    assert np.abs(coarsen(six_of(result, ["nir08", "swir16"]), 8) - coarsen(SIX[3:5], 8)).mean() < 5e-4


@pytest.mark.parametrize(
    ("cube", "cause"),
    [
        (CUBE.assign_coords(x=CUBE.x * 2, y=CUBE.y * 1).isel(y=slice(None, None, 2)), "grid of 10 m"),
        (CUBE.assign(swir16=(CUBE.swir16 * 10_000).astype("uint16")), "not reflectance"),
    ],
)
def test_a_band_that_is_left_out_is_named(cube, cause):
    with pytest.warns(UserWarning, match=f"swir16.*{cause}"):
        assert "swir16" not in cube.sr.upscale("bicubic")


def test_a_selection_and_an_array_give_the_same(fine):
    assert np.allclose(six_of(CUBE.sr.select_revisits(target=TARGET).sr.upscale(LITE)), six_of(fine), atol=1e-5)
    array = CUBE.rename(swir16="B11").to_dataarray("band").chunk(x=7, y=11).sr.upscale(LITE)
    assert np.allclose(array.sel(band="B11"), fine.swir16, atol=1e-6)


def test_tiles_leave_no_seam():
    cube = as_ten(*draw_fields(24, 288))
    tiled, whole = (six_of(part.sr.upscale(LITE)) for part in (cube, cube.isel(x=slice(208, None))))
    assert np.abs(tiled[..., 992:1056] - whole[..., 160:224]).mean() < 2e-4


def test_real_bands_and_indices_gain_and_their_error_is_foreseen(real_data):
    scores = bands.score(bands.read_scene(real_data / "ten-bands/train/denmark.npz"), LITE)
    assert scores["six bands, dB"] > 3.5
    assert min(scores[f"{name}, dB"] for name in bands.INDICES) > 0.5
    assert scores["inconsistency"] < 5e-4
    assert 0.7 < scores["expected over real error"] < 1.4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_gives_what_the_cpu_gives():
    cube = CUBE.isel(y=slice(1, None))
    on_gpu, on_cpu = (six_of(cube.sr.upscale(LITE, device=device, precision="float32")) for device in ("cuda", "cpu"))
    assert np.abs(on_gpu - on_cpu).max() < 5e-4
