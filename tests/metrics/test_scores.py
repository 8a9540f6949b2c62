"""PSNR, SSIM, MSE and the spectral angle against scikit-image, and the inputs that evaluate takes and refuses."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scores as benchmark
import xarray as xr
from dask.callbacks import Callback
from helpers import BANDS, CLEAR, CLOUD, as_cube, no_computing, texture, write_raster
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.metrics import mean_squared_error, peak_signal_noise_ratio, structural_similarity

import cubesr
from cubesr.blocks import passes
from cubesr.errors import InputError
from cubesr.metrics.scores import evaluate


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "BLOCK_PX", 48)
        yield


def image_of(values):
    return as_cube(values[None]).isel(time=0)


def pair(height=75, width=101):
    truth = texture(height, width)
    return ndimage.gaussian_filter(truth, (0, 1, 1)) + 0.1 * texture(height, width, 1), truth


def in_bytes(values):
    return (500 * values).clip(1, 255).astype("uint8")


@pytest.mark.parametrize("shape", [(75, 101), (7, 7), (49, 146), (150, 160)])
@pytest.mark.parametrize(("convert", "white"), [(np.float32, 1), (np.float64, 1), (in_bytes, 255)])
def test_scores_equal_scikit_images(shape, convert, white):
    ours, truth = map(convert, pair(*shape))
    scores = evaluate(image_of(ours), image_of(truth)).compute()
    for name, oracle in {
        "mse": mean_squared_error,
        "psnr": lambda a, b: peak_signal_noise_ratio(a, b, data_range=white),
        "ssim": lambda a, b: structural_similarity(a, b, data_range=white, channel_axis=0 if a.ndim == 3 else None),
    }.items():
        assert scores[name] == pytest.approx(oracle(truth, ours), rel=1e-5)
        assert scores[f"band_{name}"].values == pytest.approx(list(map(oracle, truth, ours)), rel=1e-5)
    a, b = (each / np.linalg.norm(each.astype(float), axis=0) for each in (ours, truth))
    assert scores.sam == pytest.approx(np.degrees(np.arccos((a * b).sum(0).clip(max=1))).mean(), rel=1e-5)
    assert scores.pixels == truth[0].size
    assert list(scores.band) == BANDS


def test_equal_images_score_perfectly():
    image = image_of(texture(30, 30))
    scores = evaluate(image, image).compute()
    assert [scores[name].item() for name in ("psnr", "ssim", "mse", "sam")] == [np.inf, 1, 0, 0]


@given(st.integers(20, 80), st.integers(25, 110), st.booleans())
def test_chunks_and_forms_change_nothing(rows, columns, as_array):
    image, reference = map(image_of, pair())
    lazy = reference.to_dataarray("band").isel(band=[2, 0, 3, 1]).transpose("x", "y", ...) if as_array else reference
    with no_computing():
        scores = evaluate(image.chunk(y=columns, x=rows), lazy.chunk(y=rows, x=columns))
    xr.testing.assert_identical(scores.compute(), evaluate(image, reference).compute())


@pytest.mark.parametrize("marker", [np.nan, np.inf, -9999])
def test_no_data_and_the_windows_that_touch_it_are_left_out(marker):
    ours, truth = pair()
    missing = np.zeros(truth.shape, bool)
    missing[:, 40:55, 30:60] = missing[3, 10, 10] = True
    reference = image_of(np.where(missing, np.float32(marker), truth)).to_dataarray("band")
    scores = evaluate(image_of(ours), reference.rio.write_nodata(-9999)).compute()
    missing[:] = missing.any(0)
    _, local = structural_similarity(truth, ours, data_range=1, channel_axis=0, full=True)
    whole = ndimage.minimum_filter(~missing, (1, 7, 7), mode="constant")
    assert scores.band_ssim.values == pytest.approx(local.mean((1, 2), where=whole), rel=1e-5)
    assert scores.mse == pytest.approx(np.square(ours - truth)[~missing].mean(), rel=1e-5)
    assert scores.pixels == truth[0].size - 15 * 30 - 1
    assert np.isfinite(scores.sam)


def test_what_an_scl_masks_is_left_out():
    ours, truth = pair()
    scl = np.where(np.arange(101) < 30, CLOUD, np.full((75, 101), CLEAR)).astype("uint8")
    scores = evaluate(image_of(ours), image_of(truth).assign(scl=(("y", "x"), scl)))
    assert float(scores.mse) == pytest.approx(mean_squared_error(ours[..., 30:], truth[..., 30:]), rel=1e-5)


@pytest.mark.parametrize("marker", [-9999, 65535])
def test_a_band_may_have_a_no_data_value_of_its_own(marker):
    truth = texture(20, 20)
    reference = image_of(truth.copy())
    reference["nir"][:5] = reference["nir"].attrs["nodata"] = marker
    assert evaluate(image_of(truth), reference).mse == 0


def test_in_8_bits_only_a_pixel_with_the_marker_in_all_bands_is_empty():
    ours, truth = map(in_bytes, pair())
    truth[:, :10] = truth[0, 20:30] = 0
    scores = evaluate(image_of(ours), image_of(truth).to_dataarray("band").rio.write_nodata(0))
    assert float(scores.mse) == pytest.approx(mean_squared_error(ours[:, 10:], truth[:, 10:]))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_nothing_in_common_gives_nan():
    ours, truth = pair()
    ours[:, :40] = truth[:, 40:] = np.nan
    scores = evaluate(image_of(ours), image_of(truth)).compute()
    assert scores.pixels == 0
    assert scores.drop_vars("pixels").isnull().all().to_dataarray().all()


def test_each_date_is_scored_with_its_own():
    ours, truth = pair(40, 50)
    series, truths = as_cube(np.stack([ours, truth, 1.1 * truth])), as_cube(np.stack([truth, ours, truth]))
    single = [float(evaluate(series.isel(time=n), truths.isel(time=n)).psnr) for n in range(3)]
    later = truths.assign_coords(time=truths.time + pd.Timedelta(hours=2))
    scores = evaluate(series.isel(time=[0, 2]), later).compute()
    assert scores.psnr.values.tolist() == single[::2]
    assert scores.band_psnr.dims == ("time", "band")
    assert (scores.time == series.time[::2]).all()
    assert evaluate(series, truths.isel(time=0)).psnr.values.tolist() == [single[0], np.inf, single[2]]
    assert evaluate(series.isel(time=0), truths).psnr.values.tolist() == [single[0], np.inf, single[0]]
    with pytest.raises(InputError, match="assign_coords"):
        evaluate(series, truths.isel(time=[0, 1]))


def test_an_archive_without_nir_is_scored_on_the_other_bands(tmp_path):
    ours, truth = map(in_bytes, pair())
    archive = cubesr.open_archive(write_raster(tmp_path / "2021.tif", truth[:3], 10))
    scores = evaluate(image_of(ours), archive.isel(time=-1)).compute()
    assert list(scores.band) == BANDS[:3]
    assert scores.psnr == pytest.approx(peak_signal_noise_ratio(truth[:3], ours[:3]))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (np.float32, in_bytes, "harmonise=True"),
        (np.float32, lambda v: 500 * v, "harmonise=True"),
        (in_bytes, lambda v: 10_000 * v, "harmonise=True"),
        (lambda v: 500 * v, lambda v: 500 * v, "data_range=255"),
        (lambda v: np.uint16(10_000 * v), lambda v: np.uint16(10_000 * v), "data_range=10000"),
    ],
)
def test_unclear_units_are_refused(ours, theirs, message, lazy):
    image, reference = (image_of(convert(each)) for convert, each in zip((ours, theirs), pair(), strict=True))
    with pytest.raises(InputError, match=message):
        evaluate(image.chunk(), reference.chunk()).psnr.compute() if lazy else evaluate(image, reference)


@pytest.mark.parametrize(("dtype", "ours", "theirs"), [("uint8", 1, 200), ("float32", 250, 350)])
def test_a_difference_in_brightness_is_not_taken_for_one_in_unit(dtype, ours, theirs):
    image, reference = (image_of(np.full((4, 8, 8), value, dtype)) for value in (ours, theirs))
    assert evaluate(image, reference, metrics="mse").mse == (ours - theirs) ** 2


def test_a_given_range_serves_any_unit():
    ours, truth = (np.uint16(10_000 * each) for each in pair())
    scores = evaluate(image_of(ours), image_of(truth), data_range=10_000, metrics="SSIM")
    assert set(scores) == {"ssim", "band_ssim", "pixels"}
    assert float(scores.ssim) == pytest.approx(structural_similarity(ours, truth, data_range=10_000, channel_axis=0))
    assert float(evaluate(image_of(ours), image_of(truth), metrics=["mse"]).mse) > 1


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda r: r.assign_coords(x=r.x + 0.5), {}, "reproject_match"),
        (lambda r: r.isel(y=slice(1, None)), {}, "reproject_match"),
        (lambda r: r.rio.write_crs(32632), {}, "reproject_match"),
        (lambda r: r.coarsen(y=4, x=4, boundary="trim").mean(), {}, "cube="),
        (lambda r: r.rename({band: band[::-1] for band in BANDS}), {}, "Name them alike"),
        (lambda r: r.expand_dims(model=2), {}, "model"),
        (lambda r: r.red.values, {}, "xarray"),
        (lambda r: None, {}, "nothing to compare"),
        (lambda r: r, {"metrics": ["psnr", "niqe"]}, "'niqe' is unknown"),
        (lambda r: r, {"metrics": "opensr"}, "needs cube="),
        (lambda r: r, {"metrics": []}, "empty"),
        (lambda r: r, {"data_range": 0}, "above zero"),
        (lambda r: r, {"target": "2023-06-15"}, "cube="),
    ],
)
def test_mistakes_are_named(change, options, message):
    image, reference = map(image_of, pair())
    with pytest.raises(InputError, match=message):
        evaluate(image, change(reference), **options)


def test_only_a_few_of_many_blocks_are_in_memory_at_once():
    held = []

    def count(key, result, graph, state, worker):
        values = [each for value in state["cache"].values() for each in (value if type(value) is list else [value])]
        held.append(sum(each.size for each in values if getattr(each, "shape", ())[-2:] == (48, 48)))

    truth = image_of(da.random.default_rng(0).random((4, 240, 240), chunks=(1, 48, 48)))
    with Callback(posttask=count):
        evaluate(0.9 * truth, truth).compute(scheduler="sync")
    assert 1 <= max(held) / (2 * 4 * 48 * 48) <= 4


def test_benchmark(capsys, monkeypatch):
    monkeypatch.setattr(passes, "BLOCK_PX", 1024)
    monkeypatch.setattr(benchmark.tracemalloc, "start", lambda: None)  # which makes each task slow
    benchmark.main(["--side", "48"])
    assert "x as fast" in capsys.readouterr().out
