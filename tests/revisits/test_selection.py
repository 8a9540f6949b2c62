import numpy as np
import pytest
from helpers import CLOUD, SNOW, TARGET, as_cube, clear_scl, cover, no_computing, pixels, revisits, texture
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from cubesr.errors import InputError
from cubesr.imaging.resample import translate

DEFECTIVE = 1


def select(cube, n=8, target=TARGET):
    return cube.sr.select_revisits(n, target=target).compute()


def chosen_days(best, tile=(0, 0)):
    dates = best.tile_date.values[:, *tile].astype("M8[D]")
    return [int(day) for day in (dates[~np.isnat(dates)] - np.datetime64(TARGET)).astype(int)]


def shifted(image, shift):
    """An exact shift of periodic ground."""
    return np.fft.ifft2(ndimage.fourier_shift(np.fft.fft2(image), (0, *shift))).real.astype("float32")


def test_nearest_dates_come_first_whatever_their_order():
    frames = revisits(6, 24, 30)
    best = select(as_cube(frames, [40, -7, 0, 3, -90, 12]), n=4)
    assert chosen_days(best) == [0, 3, -7, 12]
    assert best.red.dims == ("revisit", "y", "x")
    assert best.tile_score.values.ravel().tolist() == [0, 3, 7, 12]
    assert np.array_equal(pixels(best)[:, 0], frames[2])


@pytest.mark.parametrize("spoil", ["cloud", "snow", "bright", "nan", "zero"])
def test_spoilt_near_date_loses_to_a_clean_far_one(spoil):
    frames = revisits(3, 24, 24)
    scl = clear_scl(frames)
    if spoil in ("cloud", "snow"):
        scl[1, :12] = {"cloud": CLOUD, "snow": SNOW}[spoil]
    else:
        frames[1, :, :12] = {"bright": 0.85, "nan": np.nan, "zero": 0}[spoil]
    assert chosen_days(select(as_cube(frames, [0, 5, 60], scl), n=2)) == [0, 60]


def test_without_scl_brightness_finds_the_cloud():
    frames = revisits(3, 24, 24)
    frames[0] = 0.9
    best = select(as_cube(frames, [1, 6, 11]), n=2)
    assert chosen_days(best) == [6, 11]
    assert (best.days_from_target == 6).all()


@given(st.integers(0, 10_000))
def test_choices_equal_an_exhaustive_ranking(seed):
    rng = np.random.default_rng(seed)
    days = np.array([0, *rng.choice(np.arange(1, 200), 19, replace=False) * rng.choice([-1, 1], 19)])
    frames = revisits(20, 20, 20)
    scl = clear_scl(frames)
    cloudy, bright = rng.integers(0, 11, 20), rng.integers(0, 5, 20)
    for step in range(20):
        scl[step, : cloudy[step]] = DEFECTIVE
        frames[step, 3, 20 - bright[step] :] = 0.9
    scores = np.abs(days) + 300 * (cloudy + bright) / 20
    assert np.allclose(select(as_cube(frames, days, scl)).tile_score[1:, 0, 0], np.sort(scores[1:])[:7])


def test_snow_near_the_target_is_shown():
    frames = revisits(2, 24, 24)
    scl = clear_scl(frames)
    frames[0], scl[0] = frames[0] + 0.7, SNOW
    best = select(as_cube(frames, [2, 20], scl))
    assert np.array_equal(pixels(best)[:, 0], frames[0])
    assert (best.days_from_target == 2).all()


@pytest.mark.parametrize("count", [1, 2, 5])
def test_fewer_dates_than_asked(count):
    best = select(as_cube(revisits(count, 12, 12)))
    assert best.sizes["revisit"] == count
    assert (best.clear_revisits == count).all()


def test_cloud_on_the_target_is_filled_at_its_brightness_and_flagged():
    frames = revisits(3, 60, 60)
    truth, scl = frames[0].copy(), clear_scl(frames)
    frames[1:] *= 1.2
    cover(frames, scl, np.s_[0, 20:44, 10:40])
    cover(frames, scl, np.s_[1, 30:60, 30:60])
    best = select(as_cube(frames, scl=scl))
    assert np.array_equal(best.target_hidden, scl[0] == CLOUD)
    assert np.array_equal(best.clear_revisits, (scl != CLOUD).sum(0))
    assert np.array_equal(best.days_from_target, 10 * (scl[0] == CLOUD))  # the date between is a quarter cloud
    assert np.array_equal(pixels(best)[:, 0, scl[0] != CLOUD], truth[:, scl[0] != CLOUD])
    assert np.abs(pixels(best)[:, 0] - truth).max() < 0.01  # unmatched, nir would be off by 0.06
    assert pixels(best).max() < 0.6


def test_rims_that_the_scl_missed_are_hidden_but_change_elsewhere_is_not():
    frames = revisits(4, 80, 80)
    scl = clear_scl(frames)
    frames[0, :, 60:70, 60:70] += 0.1  # a new roof
    truth = frames[0].copy()
    frames[0, :, 6:34, 6:34] += 0.1
    cover(frames, scl, np.s_[0, 12:28, 12:28])
    frames[0, :, 46:74, 6:34] *= 0.5
    scl[0, 52:68, 12:28] = 3
    best = select(as_cube(frames, scl=scl))
    assert best.target_hidden[6:34, 6:34].all()
    assert best.target_hidden[46:74, 6:34].all()
    assert not best.target_hidden[:, 38:].any()
    assert np.abs(pixels(best)[:, 0] - truth).max() < 0.01


def test_water_beside_a_cloud_is_not_taken_for_its_shadow():
    frames = revisits(4, 80, 80)
    scl = clear_scl(frames)
    frames[:, :, 40:46] = 0.02  # a river
    frames[0] = ndimage.shift(frames[0], (0, -0.6, 0), order=1, mode="nearest")
    frames[1:, :, :20], frames[0, :, :20] = 0.014, 0.008  # a lake
    cover(frames, scl, np.s_[0, 20:40, 30:50])
    assert np.array_equal(select(as_cube(frames, scl=scl)).target_hidden, scl[0] == CLOUD)


def test_matching_brightness_keeps_water_dark():
    frames = revisits(2, 40, 40)
    frames[1, 3] += 0.25
    frames[:, :, 16:24, 16:24] = 0.02
    scl = clear_scl(frames)
    cover(frames, scl, np.s_[0, 10:30, 10:30])
    assert 0 <= select(as_cube(frames, scl=scl)).nir[0, 20, 20] <= 0.03


def test_two_images_of_the_target_day_fill_each_other_first():
    frames = revisits(3, 20, 20)
    frames[0, :, :, 10:], frames[1, :, :, :10] = np.nan, np.nan
    best = select(as_cube(frames, [0, 0, 2]))
    assert np.array_equal(pixels(best)[:, 0], np.fmax(frames[0], frames[1]))
    assert not best.target_hidden.any()


def test_a_hole_is_filled_from_beyond_the_chosen_dates():
    frames = revisits(5, 20, 20)
    frames[:4, :, :, :2] = np.nan
    best = select(as_cube(frames, [0, 1, 2, 3, 80]), n=2)
    assert chosen_days(best) == [0, 1]
    assert np.allclose(pixels(best)[:, 0, :, :2], frames[4, :, :, :2], atol=0.005)
    assert (best.days_from_target[:, :2] == 80).all()


@pytest.mark.parametrize("shift", [(0.3, -0.45), (-1.2, 0.7), (2.5, 0.1)])
@pytest.mark.parametrize("cloudy", [False, True])
def test_registration(shift, cloudy):
    ground = texture(96, 96)
    frames = np.stack([ground, 1.1 * shifted(ground, shift)])
    scl = clear_scl(frames)
    if cloudy:
        cover(frames, scl, np.s_[0, :30, :])
        cover(frames, scl, np.s_[1, :, 70:])
    best = select(as_cube(frames, scl=scl))
    assert np.allclose([best.tile_shift_y[1, 0, 0], best.tile_shift_x[1, 0, 0]], shift, atol=0.03)
    assert np.abs(pixels(best)[:, 1] - 1.1 * ground)[:, 8:-8, 8:62].max() < 0.004


def test_unrelated_or_even_images_are_not_shifted():
    frames = np.stack([texture(64, 64), texture(64, 64, seed=1), np.full((4, 64, 64), 0.14, "float32")])
    best = select(as_cube(frames))
    assert not best.tile_shift_x.any()
    assert not best.tile_shift_y.any()


@pytest.mark.parametrize("shift", [(0.25, -0.5), (-2.0, 1.3)])
def test_translate_matches_a_fourier_shift(shift):
    ground = texture(40, 40)
    assert np.abs(translate(ground, shift) - shifted(ground, np.negative(shift)))[:, 7:-7, 7:-7].max() < 1e-3


def test_no_step_where_tiles_choose_differently():
    frames = np.full((3, 4, 16, 640), 0.2, "float32")
    frames[2, [0, 3]] += 0.05
    scl = clear_scl(frames)
    cover(frames, scl, np.s_[0, :, :])
    cover(frames, scl, np.s_[1, :, 320:])
    best = select(as_cube(frames, scl=scl))
    assert chosen_days(best, (0, 0))[0] != chosen_days(best, (0, -1))[0]
    assert np.allclose(best.red[0, 0, [0, -1]], [0.2, 0.25])
    assert np.abs(np.diff(pixels(best), axis=-1)).max() < 0.002
    assert best.target_hidden.all()


def test_unseen_ground_is_nan_and_nothing_else_is():
    ground = texture(40, 420)
    frames = np.stack([ground, shifted(ground, (0.6, -1.4)), ground])
    scl = clear_scl(frames)
    frames[:, :, :, 150:350] = np.nan  # wider than a tile
    frames[0, 2, 5, 5] = np.inf
    cover(frames, scl, np.s_[:, :, 20:75])
    unseen = np.isnan(frames[0, 0]) | (scl[0] == CLOUD)
    unseen[:, 150:350] = True
    best = select(as_cube(frames, scl=scl))
    assert (np.isfinite(pixels(best)) == ~unseen).all()
    assert np.array_equal(best.clear_revisits == 0, unseen)
    assert np.array_equal(best.days_from_target.isnull(), unseen)


def test_default_target_is_a_clear_date_near_the_middle_found_lazily():
    frames = revisits(9, 20, 20)
    scl = clear_scl(frames)
    cover(frames, scl, np.s_[3:5, :12, :])
    cube = as_cube(frames, scl=scl).chunk(time=1)
    with no_computing():
        best = cube.sr.select_revisits()
    assert best.time.values == cube.time.values[5]
    assert np.array_equal(pixels(best)[:, 0], frames[5])


def test_the_input_is_left_unchanged():
    frames = revisits(3, 30, 30)
    frames[0, :, :5] = np.nan
    before = frames.copy()
    as_cube(frames).sr.upscale(target=TARGET).compute()
    assert np.array_equal(frames, before, equal_nan=True)


@pytest.mark.parametrize("n", [0, 2.5, 1000, "8"])
def test_bad_number_of_revisits(n):
    with pytest.raises(InputError, match="whole number"):
        as_cube(revisits(2, 4, 4)).sr.select_revisits(n)
