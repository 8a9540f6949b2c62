import numpy as np
import pytest
import xarray as xr
from helpers import BANDS, as_cube, clear_scl, cover, no_computing, texture, write_raster
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

import cubesr
from cubesr.errors import InputError


def years(height, width, dates=2):
    """The same ground, with noise that grows to the right so that SSIM crosses every threshold."""
    noise = np.random.default_rng(0).normal(size=(dates, 4, height, width)) * np.abs(np.sin(np.arange(width) / 15))
    return (texture(height, width) + 0.04 * noise).astype("float32")


def oracle(one, two, window, stride):
    """The mean SSIM of the windows over each pixel."""
    one, two = ((image - np.nanmin(image)) / (np.nanmax(image) - np.nanmin(image)) for image in (one, two))
    known = np.isfinite(one + two).all(0)
    total, count = np.zeros((2, *known.shape))
    for y in range(0, max(known.shape[0] - window, 0) + stride, stride):
        for x in range(0, max(known.shape[1] - window, 0) + stride, stride):
            place = np.s_[y : y + window, x : x + window]
            if 2 * known[place].sum() >= window**2:
                for a, b in zip(one[:, *place][:, known[place]], two[:, *place][:, known[place]], strict=True):
                    (var_a, cov), (_, var_b) = np.cov(a, b)
                    light = (2 * a.mean() * b.mean() + 1e-4) / (a.mean() ** 2 + b.mean() ** 2 + 1e-4)
                    total[place] += light * (2 * cov + 9e-4) / (var_a + var_b + 9e-4)
                    count[place] += 1
    return np.where(known & (count > 0), total / count.clip(1), np.nan)


@given(
    height=st.integers(3, 20),
    width=st.sampled_from([9, 64, 141, 530]),
    window=st.integers(4, 11),
    stride=st.integers(3, 4),
)
def test_equal_to_the_window_by_window_oracle(height, width, window, stride):
    frames = years(height, width)
    frames[1, :, 2:9, 3:17] = np.nan
    expected = oracle(*frames, window, stride)
    cube = as_cube(frames)
    for source in (cube, cube.chunk(time=1, x=100, y=7)):
        mask = source.sr.stable_mask(window=window, stride=stride).compute()
        assert (mask[0] == (expected > 0.5)).values[~(np.abs(expected - 0.5) < 1e-5)].all()
        assert mask.stable_share[0] == mask.sum() / np.isfinite(frames).all((0, 1)).sum()


def test_the_oracle_s_ssim_is_scikit_image_s():
    one, two = (frame - frame.min() for frame in years(7, 7))
    expected = structural_similarity(one / one.max(), two / two.max(), data_range=1, channel_axis=0)
    assert np.allclose(oracle(one, two, 7, 7), expected, atol=1e-5)


def test_lazy_for_every_pair_on_the_cube_s_grid(tmp_path):
    cube = as_cube(years(24, 60, 3), days=[10, 0, 5]).chunk(time=1)
    with no_computing():
        mask = cube.sr.stable_mask()
    assert (mask.dims, mask.dtype, mask.rio.crs) == (("pair", "y", "x"), bool, cube.rio.crs)
    assert mask.rio.transform() == cube.rio.transform()
    assert np.array_equal([mask["first"], mask["second"]], cube.time.values[[[1, 1, 2], [2, 0, 0]]])
    assert np.array_equal(mask[2], cube.isel(time=[0, 2]).sr.stable_mask()[0])
    assert 0.2 < mask.stable_share.min() < 0.8
    mask.sr.to_zarr(tmp_path)
    xr.testing.assert_equal(xr.open_zarr(tmp_path).stable, mask)


def test_bands_that_are_computed_from_each_other_or_read_from_an_archive(tmp_path):
    cube = as_cube(years(24, 60)).chunk()
    cube["ratio"] = cube.red / cube.nir
    for year, frame in zip((2016, 2018), years(24, 600), strict=True):
        write_raster(tmp_path / f"{year}.tif", frame, 1, names=BANDS)
    for source in (cube, cubesr.open_archive(tmp_path)):
        xr.testing.assert_equal(source.sr.stable_mask(), source.compute().sr.stable_mask())


def test_any_unit_and_any_bands():
    frames = (250 * years(24, 60).clip(0.01, 1)).round()
    expected = as_cube(frames / np.reshape([250, 3], (2, 1, 1, 1))).sr.stable_mask()
    assert np.array_equal(as_cube(frames.astype("uint8")).sr.stable_mask(), expected)
    array = as_cube(frames).to_dataarray("band").assign_coords(band=[1, 2, 3, 4])
    assert np.array_equal(array.sr.stable_mask(), expected)
    assert np.array_equal(as_cube(frames).nir.sr.stable_mask()[0], oracle(*frames[:, 3:], 8, 4) > 0.5)


def test_clouds_and_declared_markers_are_no_data(town):
    frames, place = years(24, 60), np.s_[1, 4:12, 5:20]
    missing = frames.copy()
    missing.swapaxes(0, 1)[:, *place] = np.nan
    expected, marked, scl = (
        as_cube(missing).sr.stable_mask(),
        as_cube(np.nan_to_num(missing, nan=-9)),
        clear_scl(frames),
    )
    for band in BANDS:
        marked[band].attrs["_FillValue"] = -9
    cover(frames, scl, place)
    for cube in (marked, as_cube(frames, scl=scl)):
        assert np.array_equal(cube.sr.stable_mask(), expected)
    assert np.isnan(as_cube(frames * np.nan).sr.stable_mask().stable_share).all()
    opened = cubesr.open_sentinel2(town).isel(time=slice(2))
    xr.testing.assert_equal(opened.sr.stable_mask(), opened.compute().sr.stable_mask())


def test_alignment_finds_shifted_ground_and_not_changed_ground():
    ground = texture(140, 300)
    later = np.roll(ground, (7, -5), (1, 2))
    later[:, 47:87, 95:135] = texture(40, 40, seed=1)
    cube = as_cube(np.stack([ground, later]))
    mask = cube.sr.stable_mask(align=True).compute()
    assert cube.sr.stable_mask().stable_share < 0.05 < 0.9 < mask.stable_share
    assert mask[0, 44:76, 104:136].mean() < 0.05


def test_the_adaptive_threshold_follows_the_ground():
    faint = np.stack([0.2 + 0.1 * texture(128, 128, seed) for seed in (0, 1)])
    faint[:, :, 0, :2] = 0, 1  # so that the stretch leaves it faint, and SSIM's constants make any two alike
    noisy = texture(128, 128) + np.random.default_rng(0).normal(0, 0.035, (2, 4, 128, 128))
    for frames, fixed, adaptive in [
        (noisy, (0, 0.3), (0.9, 1)),
        (0.2 + 5 * (faint - 0.2).clip(-0.04, 0.16), (0.5, 1), (0, 0.1)),
    ]:
        for threshold, (low, high) in [(0.5, fixed), ("adaptive", adaptive)]:
            assert low <= as_cube(frames).sr.stable_mask(threshold=threshold).stable_share <= high


@pytest.mark.parametrize(
    ("dates", "options", "message"),
    [(1, {}, "1 date"), (65, {}, "2 to 64"), (2, {"stride": 9}, "stride=9"), (2, {"threshold": 50}, "-1 to 1")],
)
def test_bad_calls(dates, options, message):
    with pytest.raises(InputError, match=message):
        as_cube(years(8, 8, dates)).sr.stable_mask(**options)
