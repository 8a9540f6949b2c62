import datetime as dt
import json
import pickle
import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from affine import Affine
from helpers import BANDS, TARGET, as_cube, clear_scl, cover, no_computing, pixels, revisits
from hypothesis import given, settings
from hypothesis import strategies as st

import cubesr
from cubesr.blocks.windows import InMemoryPixels
from cubesr.errors import InputError, ModelError
from cubesr.inference import runner, tiling


def upscale(cube, **options):
    return cube.sr.upscale(**{"target": TARGET} | options).compute()


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (5, 1), (2, 3), (17, 33), (257, 9)])
def test_any_shape_comes_out_on_the_nested_grid(shape):
    cube = as_cube(revisits(3, *shape))
    fine = upscale(cube)
    assert fine.red.dims == ("y", "x")
    assert fine.red.shape == (4 * shape[0], 4 * shape[1])
    assert fine.red.dtype == np.float32
    assert fine.rio.crs == cube.rio.crs
    assert fine.rio.transform() == Affine(2.5, 0, 400_000, 0, -2.5, 5_000_000)
    assert np.array_equal(fine.x.values.reshape(-1, 4).mean(1), cube.x)
    assert np.array_equal(fine.y.values.reshape(-1, 4).mean(1), cube.y)
    assert np.allclose(pixels(fine).mean((1, 2)), pixels(cube)[:, 0].mean((1, 2)), atol=0.002)


def test_a_spot_stays_where_it_is():
    y, x = np.mgrid[:40, :50]
    spot = np.exp(-((y - 17.3) ** 2 + (x - 31.6) ** 2) / 2)
    weights = upscale(as_cube(np.tile(0.1 + 0.3 * spot, (8, 4, 1, 1)).astype("float32"))).red.astype(float) - 0.1
    assert float((weights * weights.x).sum() / weights.sum()) == pytest.approx(400_005 + 316, abs=0.4)
    assert float((weights * weights.y).sum() / weights.sum()) == pytest.approx(4_999_995 - 173, abs=0.4)


@pytest.fixture(scope="module")
def cloudy():
    """A cube that spans two blocks, and its result."""
    frames = revisits(4, 14, 600)
    scl = clear_scl(frames)
    cover(frames, scl, np.s_[0, 3:9, 480:540])
    cover(frames, scl, np.s_[1, :, 500:])
    frames[:, :, :4, 250:260] = np.nan
    frames[:, :, 10:, 100:200] = 0.0003  # water, at whose shore sharpening undershoots
    cube = as_cube(frames, scl=scl)
    cube["swir16"] = cube.red.dims, frames[:, 3, ::2, ::2].repeat(2, 1).repeat(2, 2)
    return cube, upscale(cube, revisits=3)


@given(time=st.integers(1, 4), y=st.integers(3, 14), x=st.integers(40, 600))
@settings(max_examples=4)
def test_chunking_changes_nothing(cloudy, time, y, x):
    cube, expected = cloudy
    xr.testing.assert_equal(upscale(cube.chunk(time=time, y=y, x=x), revisits=3), expected)


def test_block_size_changes_nothing(cloudy, monkeypatch):
    monkeypatch.setattr(InMemoryPixels, "block_px", 1024)
    xr.testing.assert_equal(upscale(cloudy[0], revisits=3), cloudy[1])


def test_selecting_first_changes_nothing(cloudy):
    best = cloudy[0].sr.select_revisits(3, target=TARGET)
    for selection in (best, best.compute()):
        xr.testing.assert_equal(selection.sr.upscale().compute(), cloudy[1])
    with pytest.raises(InputError, match="not selected for target"):
        best.sr.upscale(target="2023-06-20")


def test_nan_stays_put_and_quality_layers_line_up(cloudy):
    cube, fine = cloudy
    unseen = np.kron(cube.red[0].isnull(), np.ones((4, 4), bool))
    assert (np.isnan(pixels(fine)) == unseen).all()
    assert np.array_equal(fine.clear_revisits == 0, unseen)
    assert np.array_equal(fine.target_hidden, unseen | np.kron(cube.scl[0] == 9, np.ones((4, 4), bool)))


@pytest.mark.parametrize("shape", [(270, 18), (18, 270)])
def test_no_seams_against_one_untiled_pass(shape):
    best = as_cube(revisits(2, *shape)).sr.select_revisits(target=TARGET).compute()
    frames = np.pad(pixels(best).swapaxes(0, 1), ((0, 0), (0, 0), (8, 10), (8, 10)), "symmetric")
    with torch.no_grad():
        whole = cubesr.models.load(cubesr.models.find("sen4x"))(torch.from_numpy(frames)[None])[0, :, 32:-40, 32:-40]
    error = pixels(upscale(best, precision="float32")) - whole.numpy()
    added = (whole.numpy() - pixels(upscale(best, model="bicubic"))).std()
    assert error.take(range(1020, 1028), 1 + np.argmax(shape)).std() < 0.03 * added
    assert np.abs(error[:, :880, :880]).max() < 1e-5


def test_batches_give_what_single_tiles_give():
    network = runner.Runner(cubesr.models.find("sen4x"), torch.device("cpu"), "float32")
    arguments = network, revisits(2, 8, 790), np.s_[0:8, 0:790], np.ones((8, 790), bool)
    one = tiling.run_tiled(*arguments)
    network.batch = 2
    two = tiling.run_tiled(*arguments)
    assert np.allclose(one, two, atol=1e-5)


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")),
        pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")),
    ],
)
def test_reduced_precision_stays_near_float32_even_on_bright_ground(device):
    def compare(level):
        cube = as_cube(revisits(8, 40, 40) + level)
        exact = pixels(upscale(cube, device="cpu", precision="float32"))
        return pixels(upscale(cube, device=device)) - exact, exact - pixels(upscale(cube, model="bicubic"))

    (on_dark, added), (error, _) = compare(0), compare(0.5)
    # Eight bits add noise to the residual alone. Rounding the image itself to bfloat16 would give 1.1e-3.
    assert on_dark.std() < 0.15 * added.std()
    assert error.std() < (on_dark.std() if device == "cpu" else 4e-4)
    assert abs(error.mean()) < 1e-4


def test_building_the_graph_computes_nothing_and_holds_no_weights():
    big = as_cube(np.zeros((3, 4, 1, 1), "float32")).drop_dims(["y", "x"])
    for band in BANDS:
        big[band] = ("time", "y", "x"), dask.array.full((3, 1500, 1500), 0.1, chunks=(1, 1024, 1024), dtype="f4")
    big = big.assign_coords(y=-10.0 * np.arange(1500), x=10.0 * np.arange(1500))
    with no_computing():
        results = [big.sr.upscale(), big.sr.upscale(target=[TARGET]), big.sr.select_revisits().sr.upscale()]
        repr(results)
    assert len(pickle.dumps(dict(results[0].__dask_graph__()))) < 500_000  # the weights are 1.8 MB


def test_an_unchunked_store_stays_on_disk_until_computed(tmp_path):
    cube = as_cube(revisits(2, 40, 40))
    cube.to_zarr(tmp_path, zarr_format=2)
    stored = xr.open_dataset(tmp_path, engine="zarr", decode_coords="all")
    fine = stored.sr.upscale("bicubic", target=TARGET)
    assert not stored.red.variable._in_memory
    assert np.array_equal(pixels(fine), pixels(cube.sr.upscale("bicubic", target=TARGET)))


def test_results_can_be_edited():
    frames = revisits(1, 4, 520)
    frames[..., 512:] = np.nan
    fine = as_cube(frames).sr.upscale("bicubic")
    for chunk in (slice(2048), slice(2048, None)):
        assert all(layer.values.flags.writeable for layer in fine.isel(x=chunk).compute().values())


def test_torch_is_imported_only_to_run(town):
    code = f"import sys, cubesr; cubesr.open_sentinel2({str(town)!r}).sr.upscale(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_list_of_targets_shows_each_date():
    frames = revisits(3, 20, 20)
    frames[:, 0] += np.reshape([0, 0.05, 0.1], (3, 1, 1))
    series = upscale(as_cube(frames), target=["2023-06-25", TARGET])
    assert series.red.dims == ("time", "y", "x")
    assert np.array_equal(series.time, pd.to_datetime(["2023-06-25", TARGET]))
    assert np.allclose(series.red.mean(["y", "x"]), frames[[2, 0], 0].mean((1, 2)), atol=0.002)
    assert json.loads(series.attrs["cubesr_options"])["target"] == ["2023-06-25", TARGET]


@pytest.mark.parametrize(
    "target",
    [
        dt.date(2023, 6, 20),
        dt.datetime(2023, 6, 20, 10, 30),
        np.datetime64("2023-06-20"),
        pd.Timestamp("2023-06-21T01:00+07:00"),
        xr.DataArray(np.datetime64("2023-06-20T10:30", "ns")),
        " 2023-6-20 ",
    ],
)
def test_forms_of_a_date(target):
    fine = upscale(as_cube(revisits(3, 2, 2)), target=target)
    assert fine.time.values.astype("M8[D]") == np.datetime64("2023-06-20")
    assert not fine.days_from_target.any()


def test_data_array_comes_back_as_one():
    cube = as_cube(revisits(3, 9, 12))
    array = cube[BANDS[::-1]].to_dataarray("band").transpose("x", "time", "band", "y")
    for fine in (upscale(array), array.sr.select_revisits(target=TARGET).sr.upscale().compute()):
        assert fine.dims == ("band", "y", "x")
        assert fine.band.values.tolist() == BANDS[::-1]
        assert fine.rio.crs == cube.rio.crs
        assert np.array_equal(fine[::-1], pixels(upscale(cube)))
        assert (fine.clear_revisits == 3).all()


def test_times_with_a_zone():
    cube = as_cube(revisits(2, 5, 5))
    zoned = cube.assign_coords(time=cube.indexes["time"].tz_localize("UTC").tz_convert("Pacific/Kiritimati"))
    assert upscale(zoned).equals(upscale(cube))


def test_one_date_with_a_scalar_time_and_float64():
    cube = as_cube(revisits(1, 9, 9))
    assert np.array_equal(pixels(upscale(cube.isel(time=0).astype("float64"))), pixels(upscale(cube)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c.drop_vars("nir"), r"lacks the band.*nir.*rename"),
        (lambda c: c.drop_vars("spatial_ref").drop_encoding(), r"no CRS.*write_crs"),
        (lambda c: (c * 1e4).astype("uint16"), r"unscaled uint16.*10000"),
        (lambda c: c * 1e4, r"unscaled.*10000"),
        (lambda c: (c * 1e4).chunk(), r"unscaled.*10000"),
        (lambda c: (c * 255).chunk(), r"unscaled"),
        (lambda c: c.isel(x=[0, 1, 5]), r"x coordinates are not evenly spaced"),
        (lambda c: c.isel(y=slice(0)), r"empty along"),
        (lambda c: c.rename(x="column"), r"'y' and 'x' are needed"),
        (lambda c: c.drop_vars("time"), r"no dates.*assign_coords"),
        (lambda c: c.assign_coords(time=[0, 1]), r"must hold a date"),
    ],
)
def test_bad_cubes(spoil, message):
    with pytest.raises(InputError, match=message):
        upscale(spoil(as_cube(revisits(2, 8, 8))))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "2019-06-15"}, InputError, "outside the cube's period, 2023-06-15 to 2023-06-20. Choose"),
        ({"target": "0023-06-15"}, InputError, "not a date|outside"),
        ({"target": "06/07/2023"}, InputError, "year first"),
        ({"target": "2023-02-30"}, InputError, "not a date"),
        ({"target": []}, InputError, "empty"),
        ({"model": "sen5x"}, ModelError, r"Unknown model 'sen5x'.*sen4x-lite"),
        ({"model": torch.nn.Identity()}, ModelError, "scale=4"),
        ({"model": 4}, ModelError, "is a int"),
        ({"scale": 2}, ModelError, "enlarges 4 times"),
        ({"model": "bicubic", "uncertainty": True}, ModelError, "does not predict its error"),
        ({"precision": "int8"}, InputError, "float32"),
        ({"device": "abacus"}, InputError, "abacus"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        upscale(as_cube(revisits(2, 4, 4)), **options)
