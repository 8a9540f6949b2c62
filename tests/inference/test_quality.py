"""What the shipped weights do, on ground that they never trained on."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from affine import Affine
from helpers import TARGET, as_cube, clear_scl, cover, pixels, revisits
from scipy import ndimage
from torch.nn import functional as F

import cubesr
from cubesr.demo.catalog import Pass, write_catalog
from cubesr.demo.town import draw_town
from cubesr.training.simulator.sensor import PSF_SIGMA_PX, Acquisition, observe

FIELD = np.reshape([0.05, 0.08, 0.04, 0.35], (4, 1, 1)).astype("float32")


def bicubic(image):
    return F.interpolate(torch.tensor(image)[None], scale_factor=4, mode="bicubic")[0].numpy()


def seen(grounds, noise=0.001, blur=1):
    rng = np.random.default_rng(0)
    shifts = [(0, 0), *rng.normal(0, 0.3, (len(grounds) - 1, 2))]
    passes = [Acquisition(blur, noise=noise, shift_px=tuple(shift)) for shift in shifts]
    return np.stack([observe(torch.from_numpy(g), p, rng).numpy() for g, p in zip(grounds, passes, strict=True)])


@pytest.fixture(params=["sen4x", "sen4x-lite"])
def model(request):
    return request.param


@pytest.fixture
def upscaled(model):
    return lambda frames: pixels(as_cube(frames).sr.upscale(model, target=TARGET, revisits=len(frames)))


@pytest.fixture(scope="module")
def scene():
    truth = draw_town(np.random.default_rng(1))[:, 100:420, 100:420].copy()
    return truth, seen([truth] * 16)


def test_beats_bicubic_and_gains_from_revisits(scene, upscaled):
    truth, frames = scene
    base = np.mean((bicubic(frames[0]) - truth) ** 2)
    one, eight, sixteen = (10 * np.log10(base / np.mean((upscaled(frames[:n]) - truth) ** 2)) for n in (1, 8, 16))
    assert one > 1.5
    assert min(eight, sixteen) > one + 0.1


def test_borders_beat_bicubic_as_the_middle_does(scene, upscaled):
    truth, frames = scene
    truth, frames = truth[:, 40:-40, 40:-40], frames[:8, :, 10:-10, 10:-10]  # real ground goes on beyond the edge
    errors = np.square([upscaled(frames) - truth, bicubic(frames[0]) - truth]).mean(1)
    border = np.pad(np.zeros((224, 224), bool), 8, constant_values=True)
    ours, base = errors[:, border].mean(1)
    assert 10 * np.log10(base / ours) > 1.5


def test_even_ground_stays_even(upscaled):
    """This holds by construction, whatever the weights are."""
    assert np.abs(upscaled(np.tile(FIELD, (8, 1, 20, 20))) - FIELD).max() < 1e-5


def test_faint_texture_gains_no_grid(model):
    fine = pixels(as_cube(0.1 + 0.1 * revisits(8, 48, 48)).sr.upscale(model, target=TARGET))
    by_place_in_the_pixel = fine.reshape(4, 48, 4, 48, 4).mean((1, 3))
    assert by_place_in_the_pixel.std((1, 2)).max() < 2e-4  # 5e-4 is visible on real fields


def test_a_glint_leaves_its_surroundings_alone(upscaled):
    field = np.tile(FIELD, (1, 128, 128))
    glint = field.copy()
    glint[:, 61:65, 62:67] = 4
    fine = upscaled(seen([glint] + [field] * 7).clip(1e-4, 1.7))
    assert fine[:, 61:65, 62:67].mean() > 1
    assert fine.min() > 0
    fine[:, 45:81, 46:83] = FIELD  # within 40 m, the input itself rings
    assert np.abs(fine - FIELD).max() < 0.02


def test_negative_reflectance_of_dark_water_is_kept(upscaled):
    """It guards the floors under the output, not the weights."""
    water = np.random.default_rng(0).normal(-0.004, 0.001, (8, 4, 20, 20)).astype("float32")
    assert upscaled(water).mean() == pytest.approx(-0.004, abs=1e-4)


def test_other_dates_do_not_show_through(scene, upscaled):
    """On even ground any weights pass, since the output is scaled by the target's contrast. A town has contrast."""
    truth, roof = scene[0][:, :160, :160], np.s_[:, 68:92, 68:92]
    built = truth.copy()
    built[roof] = 0.45
    with_roof, without = (upscaled(seen([truth] + [other] * 7)) for other in (built, truth))
    assert abs((with_roof - without)[roof].mean()) < 0.01 * (built - truth)[roof].mean()
    errors = [np.abs(image - truth)[roof].mean() for image in (with_roof, bicubic(seen([truth])[0]))]
    assert errors[0] < errors[1]


def test_small_things_of_other_dates_leave_no_trace_in_a_town(scene, upscaled):
    truth, sheds = scene[0][:, :200, :200], np.zeros((200, 200), "float32")
    for y, x in np.ndindex(4, 4):
        sheds[20 + 45 * y + x :, 20 + 45 * x + y :][:4, :4] = 0.05
    with_sheds, without = (upscaled(seen([truth] + [other] * 7)) for other in (truth + sheds, truth))
    assert abs((with_sheds - without)[:, sheds > 0].mean()) < 0.05 * 0.05


def test_detail_has_the_right_strength_through_optics_as_sharp_as_the_real_ones(scene, upscaled):
    frames = seen([scene[0]] * 8, blur=0.8)
    added, missing = (ndimage.gaussian_filter(i - bicubic(frames[0]), (0, 1, 1)) for i in (upscaled(frames), scene[0]))
    assert 0.85 < (added * missing).sum() / (added**2).sum() < 1.15


def test_8_bits_cost_next_to_nothing(scene, model):
    cube = as_cube(scene[1][:8])
    quick, exact = (pixels(cube.sr.upscale(model, target=TARGET, precision=p)) for p in ("auto", "float32"))
    assert abs(10 * np.log10(np.mean((quick - scene[0]) ** 2) / np.mean((exact - scene[0]) ** 2))) < 0.05


def test_the_sensor_would_see_the_target_in_the_output(scene, upscaled):
    def missed(fine):
        blurred = [ndimage.gaussian_filter(band, 4 * sigma) for band, sigma in zip(fine, PSF_SIGMA_PX, strict=True)]
        return np.abs(np.reshape(blurred, (4, 80, 4, 80, 4))[:, :, 1:3, :, 1:3].mean((2, 4)) - scene[1][0]).mean()

    # The networks allow for optics that are sharper than these, so they miss about as much as the truth does.
    assert missed(upscaled(scene[1][:8])) < 1.05 * missed(scene[0]) < missed(bicubic(scene[1][0])) / 2


def test_expected_error_follows_the_real_one_and_changes_no_band(scene, model):
    truth, frames = scene[0], scene[1][:8].copy()
    fine = as_cube(frames).sr.upscale(model, target=TARGET, uncertainty=True).compute()
    assert np.array_equal(pixels(fine), pixels(as_cube(frames).sr.upscale(model, target=TARGET)))
    expected, actual = fine.uncertainty.values, np.abs(pixels(fine) - truth).mean(0)
    assert 0.5 < actual.mean() / expected.mean() < 2  # this town is plainer than real ones
    assert (
        actual[expected > np.quantile(expected, 0.8)].mean() > 4 * actual[expected < np.quantile(expected, 0.2)].mean()
    )

    scl = clear_scl(frames)
    cover(frames, scl, np.s_[0, 10:20, 10:30])
    cloudy = as_cube(frames, scl=scl).sr.upscale(model, target=TARGET, uncertainty=True).compute()
    assert np.array_equal(cloudy.uncertainty.isnull(), cloudy.target_hidden)
    array = as_cube(frames[:1]).to_dataarray("band").sr.upscale(model, uncertainty=True)
    assert (array.sizes["band"], array.uncertainty.dims) == (4, ("y", "x"))


def test_main_job_on_real_pixels(real_data, tmp_path):
    data = np.load(real_data / "sentinel2/flanders.npz")
    corner = float(data["x"][0] - 5), float(data["y"][0] + 5)
    passes = [
        Pass(
            f"flanders-{time[:10]}",
            pd.Timestamp(time, tz="UTC"),
            np.where(raw, raw / 1e4, np.nan),
            scl[::2, ::2],
            ["02.07", "05.00"][step % 2],
            f"EPSG:{data['epsg']}",
            corner,
        )
        for step, (time, raw, scl) in enumerate(zip(data["time"].tolist(), data["rgbn"], data["scl"], strict=True))
    ]
    cube = cubesr.open_sentinel2(write_catalog(tmp_path, passes, description="Flanders"), datetime="2018")
    for target in ("2018-02-25", "2018-05-06", "2018-06-28", "2018-10-13"):
        cube.sr.upscale(model="sen4x", target=target).sr.to_zarr(tmp_path / f"{target}.zarr", progress=False)
        fine = xr.open_zarr(tmp_path / f"{target}.zarr")
        coarse = (data["rgbn"][np.char.startswith(data["time"], target)][0] / 1e4).astype("float32")
        assert fine.rio.crs == "EPSG:32631"
        assert fine.rio.transform() == Affine(2.5, 0, corner[0], 0, -2.5, corner[1])
        assert fine.red.shape == (256, 256)
        assert np.abs(pixels(fine).mean((1, 2)) - coarse.mean((1, 2))).max() < 0.002
        sharp, soft = (np.abs(np.diff(image)).mean() for image in (pixels(fine), bicubic(coarse)))
        assert sharp > 1.2 * soft
        assert f"flanders-{target}" in json.loads(fine.attrs["source_items"])
