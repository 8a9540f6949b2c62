"""Agreement with the coarse input, and references from another sensor."""

import numpy as np
import pytest
import xarray as xr
from helpers import BANDS, TARGET, as_cube, clear_scl, cover, no_computing, pixels, revisits, texture
from scipy import ndimage

import cubesr
from cubesr.blocks import passes
from cubesr.core.grid import Grid
from cubesr.errors import InputError
from cubesr.metrics.reference import match_reference
from cubesr.metrics.scores import evaluate
from cubesr.sensors import SENTINEL2


def sensed(sharp, names=BANDS, scale=4):
    """Through each band's Gaussian, at the centres of pixels ``scale`` times as wide."""

    def weights(size, sigma):
        distance = (np.arange(size) + 0.5) / scale - (np.arange(size // scale)[:, None] + 0.5)
        taps = np.exp(-0.5 * (distance / sigma) ** 2)
        return taps / taps.sum(1, keepdims=True)

    bands = zip(sharp, map(SENTINEL2.psf_sigma_px.get, names), strict=True)
    return np.float32([weights(len(band), sigma) @ band @ weights(band.shape[1], sigma).T for band, sigma in bands])


def ground(height, width, seed=0):
    broad = ndimage.zoom(texture(height // 4 + 1, width // 4 + 1, seed + 1), (1, 4, 4))[:, :height, :width]
    return 0.5 * texture(height, width, seed) + 1.5 * broad - 0.1


def on_fine_grid(values, cube):
    layers = {band: (("y", "x"), values[n]) for n, band in enumerate(BANDS)}
    return Grid.of(cube).finer(4).label(xr.Dataset(layers))


def test_inconsistency_is_the_difference_through_the_point_spread(monkeypatch):
    monkeypatch.setattr(passes, "BLOCK_PX", 64)
    truth = ground(120, 160)
    cube, invented = as_cube(sensed(truth)[None]), truth.copy()
    invented[0, 40:60, 100:120] += 0.2
    scores = evaluate(on_fine_grid(invented, cube), cube=cube).compute()
    expected = np.abs(sensed(invented) - sensed(truth))
    assert np.allclose(scores.inconsistency_map, expected.mean(0), atol=1e-6)
    assert scores.band_inconsistency.values == pytest.approx(expected.mean((1, 2)), abs=1e-6)
    assert scores.inconsistency == pytest.approx(expected.mean(), rel=1e-3)
    assert scores.inconsistency_map.rio.transform() == cube.rio.transform()
    assert scores.inconsistency_map.rio.crs == cube.rio.crs

    part = evaluate(on_fine_grid(invented, cube).isel(y=slice(9, 110), x=slice(70, None)), cube=cube).compute()
    assert part.coarse_pixels == 24 * 22
    inner = part.inconsistency_map[2:-2, 2:-2]
    assert np.allclose(inner, scores.inconsistency_map.sel(y=inner.y, x=inner.x), atol=1e-6)


@pytest.mark.parametrize("kernel", ["nearest", "bilinear"])
def test_the_20_m_bands_are_compared_on_their_own_pixels(monkeypatch, kernel):
    monkeypatch.setattr(passes, "BLOCK_PX", 64)
    truth, names = ground(96, 128), ["nir08", "swir22"]
    own, invented = sensed(truth[2:], names, 8), truth[2:].copy()
    invented[1, 40:60, 50:70] += 0.2
    doubled = ndimage.zoom(own, (1, 2, 2), order=int(kernel == "bilinear"), mode="nearest", grid_mode=True)
    cube = as_cube(sensed(truth)[None]).assign({n: (("time", "y", "x"), doubled[[i]]) for i, n in enumerate(names)})
    fine = on_fine_grid(truth, cube).assign({name: (("y", "x"), invented[i]) for i, name in enumerate(names)})
    expected = np.abs(sensed(invented, names, 8) - own).repeat(2, 1).repeat(2, 2).sum(0)
    scores = evaluate(fine, cube=cube.isel(y=slice(1, None))).compute()  # which starts within a pixel of 20 m
    assert np.allclose(6 * scores.inconsistency_map[5:-2, 2:-2], expected[6:-2, 2:-2], atol=3e-5)
    series = xr.concat([cube, cube.assign_coords(time=cube.time + np.timedelta64(5, "D"))], "time")
    scores = evaluate(fine[["swir22", "red"]], cube=series, target=TARGET).compute()
    assert scores.band_inconsistency.values == pytest.approx([expected.mean(), 0], abs=1e-4)


@pytest.fixture(scope="module")
def cloudy():
    """The second date lies off, the third is brighter, and the first has a cloud."""
    frames = revisits(4, 48, 56)
    frames[1] = ndimage.shift(frames[1], (0, 0.8, -0.6), mode="reflect")
    frames[2] += 0.03
    scl = clear_scl(frames)
    cover(frames, scl, np.s_[0, 10:20, 10:25])
    return as_cube(frames, scl=scl)


def test_the_input_is_the_date_that_upscale_showed(cloudy):
    with no_computing():
        fine = cubesr.upscale(cloudy.chunk(), "sen4x-lite", target=TARGET)
        lazy = evaluate(fine, cube=cloudy.chunk())
    scores, fine = lazy.compute(), fine.compute()
    assert scores.inconsistency < 0.004
    assert (scores.inconsistency_map.isnull().values == fine.target_hidden.values[::4, ::4]).all()
    assert fine.target_hidden.any()
    selection = cubesr.select_revisits(cloudy, target=TARGET)
    for image, cube in [(fine, cloudy.isel(time=0)), (fine, selection), (fine[BANDS].drop_vars("time"), cloudy)]:
        assert float(evaluate(image, cube=cube).inconsistency) == pytest.approx(float(scores.inconsistency), rel=1e-3)
    assert evaluate(fine[BANDS], cube=cloudy, target="2023-06-25").inconsistency > 0.02
    with pytest.raises(InputError, match="target="):
        evaluate(fine.drop_vars("time").drop_attrs(deep=False), cube=cloudy)


def test_what_either_the_image_or_the_selection_hid_is_left_out(cloudy):
    fine = cubesr.upscale(cloudy, "bicubic", target=TARGET).compute()
    expected = fine.target_hidden.values[::4, ::4].copy()
    expected[40:] = True
    fine["target_hidden"] = xr.zeros_like(fine.target_hidden)
    fine["target_hidden"][160:] = True
    np.testing.assert_array_equal(evaluate(fine, cube=cloudy).inconsistency_map.isnull(), expected)
    assert evaluate(fine, 500 * fine[BANDS], cube=cloudy, harmonise=True).pixels == fine.red.size


@pytest.mark.parametrize(
    "options", [{"target": "2023-06-27"}, {"target": "2023-06-22/2023-06-27"}, {"every": "W"}, {"every": "10D"}]
)
def test_periods_and_days_without_an_image_are_compared_with_what_they_show(cloudy, options):
    fine = cubesr.upscale(cloudy, "sen4x-lite", **options).compute()
    scores = evaluate(fine, cube=cloudy).compute()
    assert (scores.inconsistency < 0.004).all()
    assert (scores.coarse_pixels > 0.7 * 48 * 56).all()


def test_one_image_is_compared_with_the_day_that_it_stood_in_for(cloudy):
    cube = cloudy.isel(time=[2])
    assert evaluate(cubesr.upscale(cube, "sen4x-lite", target="2023-06-27"), cube=cube).inconsistency < 0.004


def test_a_date_that_a_mask_replaced_is_not_held_against_the_image(cloudy):
    period = "2023-06-24/2023-06-30"
    preferred = cubesr.upscale(cloudy, "bicubic", target=period).compute().days_from_target.median().item()
    mask = (cloudy.time.dt.day == 24 + preferred).broadcast_like(cloudy.red)
    assert evaluate(cubesr.upscale(cloudy, "bicubic", target=period, mask=mask), cube=cloudy).coarse_pixels == 0


def test_a_date_that_upscale_chose_is_not_computed_early(cloudy):
    cube = cloudy[BANDS].to_dataarray("band").isel(time=slice(1, None))
    with no_computing():
        scores = evaluate(cubesr.upscale(cube, "sen4x-lite"), cube=cube)
    assert scores.inconsistency < 0.004


def test_a_series_is_compared_in_its_own_geometry(cloudy):
    series = cubesr.upscale(cloudy, "sen4x-lite", target=cloudy.time.values[1:]).compute()
    scores = evaluate(series, cube=cloudy).compute()
    assert scores.inconsistency_map.dims == ("time", "y", "x")
    assert (scores.inconsistency < 0.004).all()
    assert evaluate(series.isel(time=0), cube=cloudy.isel(time=1)).inconsistency > 2 * scores.inconsistency[0]


@pytest.mark.filterwarnings("ignore:The cube has no image")
@pytest.mark.parametrize("white", [1, 255])
def test_filled_years_are_compared_with_their_own_years(white):
    truth = ground(128, 128)
    frames = white * np.stack([sensed(truth), sensed(truth) - 0.05])
    cube = as_cube(frames if white == 1 else frames.round().astype("uint8"), days=[0, 731])
    archive = on_fine_grid(500 * truth, cube).expand_dims(time=cube.time[:1])
    scores = evaluate(cubesr.fill_gaps(cube, archive, model=None), cube=cube).compute()
    assert list(scores.band) == BANDS
    assert scores.coarse_pixels.values.tolist() == [1024, 0, 1024]
    assert (scores.inconsistency[::2] < 0.005 * white).all()


@pytest.mark.parametrize(("chunks", "data_range"), [(None, None), (20, 255)])
def test_a_series_of_floats_up_to_255_is_scored_as_reflectance_is(cloudy, chunks, data_range):
    fine = cubesr.upscale(cloudy, "bicubic", target=TARGET).compute()
    image, cube = (each.assign(255 * each[BANDS]) for each in (fine, cloudy))
    found = evaluate(image, cube=cube.chunk(chunks) if chunks else cube, data_range=data_range).inconsistency
    assert float(found) == pytest.approx(255 * float(evaluate(fine, cube=cloudy).inconsistency), rel=1e-3)


def test_a_filled_series_knows_the_white_of_its_lazy_cube():
    truth = ground(128, 128)
    cube = as_cube(255 * np.stack([sensed(truth)] * 2), days=[0, 365]).chunk()
    archive = on_fine_grid(500 * truth, cube).expand_dims(time=cube.time[:1])
    series = cubesr.fill_gaps(cube, archive, model=None, white=255)
    assert (evaluate(series, cube=cube).inconsistency < 0.005 * 255).all()
    with pytest.raises(InputError, match="data_range=255"):
        evaluate(series.drop_attrs(deep=False), cube=cube).compute()


def test_a_cube_that_does_not_fit_is_refused(cloudy):
    fine = cubesr.upscale(cloudy, "bicubic", target=TARGET)
    with pytest.raises(InputError, match="as cube="):
        evaluate(fine, cloudy)
    with pytest.raises(InputError, match="does not split"):
        evaluate(fine, cube=fine)
    with pytest.raises(InputError, match="units differ"):
        evaluate(500 * fine[BANDS], cube=cloudy, metrics="spectral").compute()


@pytest.fixture(scope="module")
def other_sensor():
    """The truth, its cube, and a photograph of it that lies off by (2.5, -5) pixels."""
    truth = ground(240, 322)
    photo = 255 * ndimage.shift(truth, (0, 2.5, -5), mode="reflect").clip(0) ** 0.6
    cube = as_cube(sensed(truth[..., :320])[None])
    return truth[..., :320], cube, on_fine_grid(photo[..., :320].round().astype("uint8"), cube)


@pytest.mark.parametrize("with_cube", [True, False])
def test_another_sensors_reference_is_aligned_and_harmonised(other_sensor, with_cube, monkeypatch):
    monkeypatch.setattr(passes, "BLOCK_PX", 256)
    truth, cube, photo = other_sensor
    image, options = on_fine_grid(ndimage.gaussian_filter(truth, (0, 1, 1)), cube), {"cube": cube} if with_cube else {}
    true = evaluate(image, on_fine_grid(truth, cube)).compute()
    image, photo = (each.isel(x=slice(-1)) for each in (image, photo))
    with no_computing():
        lazy = evaluate(image, photo.chunk(100), align=True, harmonise=True, **options)
    scores = lazy.compute()
    assert (scores.shift_y, scores.shift_x) == pytest.approx((2.5, -5), abs=0.15)
    assert scores.psnr == pytest.approx(true.psnr, abs=1)
    assert scores.pixels > 0.95 * true.pixels
    assert evaluate(image, photo, harmonise=True, **options).psnr < scores.psnr - 3
    xr.testing.assert_identical(scores, evaluate(image, photo, align=True, harmonise=True, **options).compute())


def test_without_a_cube_the_image_refines_the_offset(other_sensor):
    truth, cube, photo = other_sensor
    scores = evaluate(on_fine_grid(truth, cube), photo, align=True, harmonise=True).compute()
    assert (scores.shift_y, scores.shift_x) == pytest.approx((2.5, -5), abs=0.02)


def test_a_reference_is_not_harmonised_where_the_cube_has_no_data(other_sensor):
    truth, cube, photo = other_sensor
    holed = cube.where(cube.x > cube.x[19])
    assert evaluate(on_fine_grid(truth, cube), photo, cube=holed, harmonise=True).pixels == 240 * (320 - 80)


def test_invented_detail_does_not_reach_the_reference(other_sensor):
    truth, cube, photo = other_sensor
    noise = np.random.default_rng(0).normal(0, 0.02, truth.shape).astype("float32")
    scores = evaluate(on_fine_grid(truth + noise, cube), photo, align=True, harmonise=True)
    assert float(scores.mse) == pytest.approx(0.02**2, rel=0.03)


def test_ground_that_does_not_match_is_left_out(other_sensor):
    truth, cube, photo = other_sensor
    unrelated, shift = match_reference(ground(240, 320, 7), sensed(truth), BANDS, align=True, harmonise=True)
    assert shift is None
    assert np.isnan(unrelated).all()
    empty, _ = match_reference(np.full_like(truth, np.nan), sensed(truth), BANDS, align=False, harmonise=True)
    assert np.isnan(empty).all()
    flipped = on_fine_grid(pixels(photo)[:, ::-1], cube)
    scores = evaluate(on_fine_grid(truth, cube), flipped, cube=cube, align=True, harmonise=True).compute()
    assert scores.pixels == 0
    assert np.isnan([scores.psnr, scores.shift_x]).all()
