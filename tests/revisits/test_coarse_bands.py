"""The 20 m bands follow what the four of 10 m decide."""

import numpy as np
import pytest
from helpers import BANDS, CLOUD, TARGET, as_cube, clear_scl, cover, pixels, revisits, texture
from scipy import ndimage

from cubesr.errors import InputError
from cubesr.revisits import frames as reading
from cubesr.revisits.plan import plan_selected, plan_selection

COARSE = ["rededge1", "nir08"]
SHIFTS = [(0, 0), (1.0, -0.6), (-0.5, 1.2), (0.3, 0.3)]


def blocks(image):
    return image.reshape(*image.shape[:-2], -1, 2, image.shape[-1] // 2, 2).mean((-3, -1)).repeat(2, -1).repeat(2, -2)


def cloudy_cube(width=64):
    """Dates that lie apart and differ in brightness, with clouds on the first and last; and the first's 20 m truth."""
    ground = np.concatenate(
        [texture(64, width), ndimage.gaussian_filter(texture(64, width)[2:], (0, 1, 1), mode="wrap")]
    )
    dates = [(1 + 0.04 * n) * ndimage.shift(ground, (0, *by), mode="grid-wrap") for n, by in enumerate(SHIFTS)]
    frames = np.concatenate([np.array(dates)[:, :4], blocks(np.array(dates)[:, 4:])], 1)
    truth, scl = frames[0, 4:].copy(), clear_scl(frames)
    cover(frames, scl, np.s_[0, 20:44, 10:40])
    cover(frames, scl, np.s_[3, 50:54, 20:50])
    coarse = {band: (("time", "y", "x"), frames[:, 4 + n]) for n, band in enumerate(COARSE)}
    return as_cube(frames, scl=scl).assign(coarse), truth


def stack_of(cube, **options):
    (stack,) = plan_selection(cube, BANDS, n=4, targets=[TARGET], coarse_bands=COARSE, **options).compute_stacks()
    return stack


def test_they_are_registered_and_filled_and_change_nothing_else():
    cube, truth = cloudy_cube(320)
    best, four = (each.sr.select_revisits(target=TARGET).compute() for each in (cube, cube.drop_vars(COARSE)))
    assert best.drop_vars(COARSE).equals(four)
    coarse, clear = best[COARSE].to_dataarray().values, cube.scl.values[0] != CLOUD
    assert np.abs(coarse[:, 0] - truth)[:, clear].max() < 1e-7
    brightness = np.reshape([1, 1.04, 1.08, 1.12], (4, 1, 1))
    assert np.abs(coarse / brightness - truth[:, None])[..., 6:-6, 6:-6].max() < 0.005
    for gathered in plan_selected(best, BANDS, area=None, halo=0, key=0, coarse_bands=COARSE).compute_stacks():
        assert np.array_equal(gathered.coarse, stack_of(cube).coarse)


def test_only_the_dates_that_are_shown_are_read(monkeypatch):
    steps, original = set(), reading.Frames.coarse_image
    monkeypatch.setattr(
        reading.Frames, "coarse_image", lambda self, step, at: steps.add(step) or original(self, step, at)
    )
    assert stack_of(cloudy_cube()[0]).coarse_revisits.shape == (1, 2, 64, 64)
    assert len(steps) == 2


@pytest.mark.parametrize("marker", [np.nan, 0, -0.1])
def test_a_band_without_data_costs_the_others_nothing(marker):
    cube, truth = cloudy_cube()
    whole = stack_of(cube)
    cube.nir08[0, :, 50:] = cube.nir08[1:] = marker
    stack = stack_of(cube)
    assert np.array_equal(stack.images, whole.images)
    assert np.allclose(stack.coarse[0], whole.coarse[0], atol=1e-7)
    missing = cube.scl.values[0] == CLOUD
    missing[:, 50:] = True
    assert np.array_equal(np.isnan(stack.coarse[1]), missing)
    assert np.array_equal(stack.coarse[1, ~missing], truth[1, ~missing])


def test_they_keep_the_user_s_names_and_must_be_reflectance():
    cube = as_cube(revisits(2, 8, 8))
    best = cube.assign(B8A=cube.nir).to_dataarray("band").sr.select_revisits()
    assert best.band.values.tolist() == [*BANDS, "B8A"]
    assert np.array_equal(best[:, :4], pixels(cube.sr.select_revisits()).swapaxes(0, 1))
    with pytest.raises(InputError, match="unscaled"):
        cube.assign(B8A=1e4 * cube.nir).chunk().sr.select_revisits().compute()
