"""``fill_gaps`` and ``cubesr fill-gaps``, on a made-up town."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import torch
import xarray as xr
from helpers import BANDS, as_cube, clear_scl, cover, no_computing, pixels, write_raster
from scipy import ndimage
from skimage.registration import phase_cross_correlation
from torch.nn import functional as F
from years import as_cube as sharp_cube
from years import coarse_cube, psnr, values

import cubesr
from cubesr import models
from cubesr.cli import main
from cubesr.demo.town import draw_town
from cubesr.errors import InputError, ModelError
from cubesr.gapfill import borrow
from cubesr.gapfill.calendar import plan_years
from cubesr.gapfill.fill import FillJob
from cubesr.training.simulator.sensor import Acquisition, observe

TOWN = draw_town(np.random.default_rng(4))  # the demo's
GROUND = TOWN[:, 128:384, 128:384]
OBSERVED, INFERRED = 1, 2
PLOT = np.s_[:, 99:135, 141:189]


def display(image):
    return (255 * (image / 0.5).clip(0, 1) ** 0.6).round()


def fill(coarse, sharp, scale=8, **options):
    """Each is a dict of images by year."""
    cube = coarse_cube(np.stack(list(coarse.values())), coarse, scale)
    return cube.sr.fill_gaps(sharp_cube(np.stack(list(sharp.values())), sharp), **options).compute()


def bicubic(image, scale=8):
    return F.interpolate(F.avg_pool2d(torch.tensor(image), scale)[None], scale_factor=scale, mode="bicubic")[0].numpy()


def gain(output, truth, scale=8):
    return psnr(output, truth) - psnr(bicubic(truth, scale), truth)


@pytest.mark.parametrize(("scale", "bands"), [(8, 4), (4, 3), (3, 4), (2, 4), (6, 1), (16, 4)])
def test_detail_is_borrowed_in_the_cube_s_radiometry(scale, bands):
    ground = GROUND[:bands, :240, :240]
    drier = 1.2 * ground + 0.01
    series = fill({2018: ground, 2019: drier}, {2018: display(ground)}, scale)
    observed, borrowed = values(series).swapaxes(0, 1)
    assert series.time.dt.year.values.tolist() == [2018, 2019]
    assert (series.source[0] == OBSERVED).all()
    assert (series.source[1] == 2018).mean() > 0.75
    assert gain(observed, ground, scale) > 10
    assert gain(borrowed, drier, scale) > 5
    assert np.abs((borrowed - drier).mean((1, 2))).max() < 0.001


@pytest.mark.parametrize("shift", [(2.4, -1.5), (-13, 9)])
def test_a_misplaced_year_lends_as_much(shift):
    moved = ndimage.shift(TOWN, (0, *shift))[:, 128:384, 128:384]
    output, inner = values(fill({2019: GROUND}, {2018: moved}))[:, 0], np.s_[:, 24:-24, 24:-24]
    assert gain(output[inner], GROUND[inner]) > 6
    assert np.abs(phase_cross_correlation(output[0], GROUND[0], upsample_factor=20)[0]).max() <= 0.1


def test_detail_follows_ground_that_is_displaced_locally():
    y, x = np.mgrid[128:384, 128:384]
    where = y + 3 * np.sin(x / 25), x + 3 * np.cos(y / 25)
    displaced = np.stack([ndimage.map_coordinates(band, where) for band in TOWN])
    assert gain(values(fill({2019: GROUND}, {2018: displaced}))[:, 0], GROUND) > 1.5


def test_each_part_borrows_from_the_year_that_fits_it():
    first, second, elsewhere = GROUND.copy(), GROUND.copy(), GROUND[:, ::-1]
    first[..., 176:], second[..., :80] = elsewhere[..., 176:], elsewhere[..., :80]
    series = fill({2019: GROUND}, {2018: first, 2020: second})
    for part, year in [(np.s_[..., :64], 2018), (np.s_[..., 192:], 2020)]:
        assert (series.source.values[part] == year).mean() > 0.9
        assert gain(values(series)[:, 0][part], GROUND[part]) > 5


def test_strips_leave_no_seam(monkeypatch):
    sharp = {2018: ndimage.shift(GROUND, (0, 2, -3), mode="mirror"), 2020: display(GROUND)}
    whole = fill({2019: GROUND}, sharp)
    monkeypatch.setattr("cubesr.gapfill.fusion._STRIP_PIXELS", 5 * 8 * 256)
    monkeypatch.setattr("cubesr.gapfill.borrow._STRIP_PIXELS", 16 * 32)
    assert np.abs(values(fill({2019: GROUND}, sharp)) - values(whole)).max() < 0.003


def test_years_before_and_after_take_turns():
    fine = pd.to_datetime([f"{year}-07-01" for year in (2010, 2016, 2017, 2018, 2023, 2024)])
    (plan,) = plan_years(pd.to_datetime(["2019-05-01", "2019-09-01"]), {2019}, fine, [2019], None)
    assert [year for _, year in plan.other_dates] == [2018, 2023, 2017, 2024, 2016, 2010]
    assert plan.day == np.datetime64("2019-07-01")


def test_a_series_can_lie_where_the_archive_does():
    moved = ndimage.shift(TOWN, (0, 2.4, -1.5))[:, 128:384, 128:384]
    first, second = values(fill({2018: GROUND, 2019: GROUND}, {2018: moved}, geometry="archive"))[0]
    for other in (first, moved[0]):
        assert np.abs(phase_cross_correlation(second, other, upsample_factor=20)[0]).max() <= 0.15


def test_another_place_lends_next_to_nothing():
    elsewhere = GROUND[:, ::-1].copy()
    series, alone = (fill({2019: GROUND}, {2018: other}) for other in (elsewhere, elsewhere * np.nan))
    assert (alone.source == INFERRED).all()
    assert (series.source == INFERRED).mean() > 0.6
    assert gain(values(series)[:, 0], GROUND) > gain(values(alone)[:, 0], GROUND) - 0.1 > 0


@pytest.mark.parametrize("scale", [4, 8])
@pytest.mark.parametrize("standing", [(2019, 2020), (2017, 2018), (2018,)])
def test_a_building_stands_in_its_own_years_alone(standing, scale):
    built = GROUND.copy()
    built[PLOT] = 0.42 + 0.05 * (np.arange(48) // 3 % 2)
    truth = {year: built if year in standing else GROUND for year in range(2017, 2021)}
    series = fill(truth, {year: display(truth[year]) for year in (2017, 2020)}, scale)
    contrast = (built - GROUND)[PLOT]
    for year, output in zip(truth, values(series).swapaxes(0, 1), strict=True):
        shown = ((output - GROUND)[PLOT] * contrast).sum() / (contrast**2).sum()
        assert shown == pytest.approx(int(year in standing), abs=0.1)
    lenders = {(2019, 2020): [2017, 2020], (2017, 2018): [2017, 2020], (2018,): [INFERRED, 2020]}[standing]
    assert [np.median(series.source[step][PLOT[1:]]) for step in (1, 2)] == lenders


@pytest.mark.parametrize("other", [GROUND, GROUND * np.nan], ids=["borrowed", "inferred"])
def test_a_partial_year_is_completed_with_no_step(other):
    partial = display(1.1 * GROUND * np.linspace(0.9, 1.1, 256, dtype="f4")[:, None])
    partial[:, :, 131:] = np.nan
    series = fill({2019: GROUND}, {2018: other, 2019: partial})
    assert np.array_equal(series.source[0] == OBSERVED, np.isfinite(partial[0]))
    output = values(series)[:, 0]
    assert gain(output[..., :128], GROUND[..., :128]) > 10
    error = output - GROUND
    assert (
        np.abs(error[..., 123:131].mean((1, 2)) - error[..., 131:139].mean((1, 2))).max() < 0.004
    )  # any two upscaled strips differ by 0.002


@pytest.mark.parametrize("options", [{}, {"geometry": "archive", "model": "bicubic"}])
def test_only_the_holes_of_a_year_are_inferred(options, monkeypatch):
    ground, areas, predict = TOWN[:, :400, :400], [], borrow._predict
    holed = display(ndimage.shift(ground, (0, 1, -1), mode="mirror"))
    holed[:, -1], holed[..., -2:], holed[:, 61:75, 30:41] = np.nan, np.nan, np.nan
    monkeypatch.setattr(borrow, "_predict", lambda *inputs: areas.append(inputs[2].numel()) or predict(*inputs))
    series = fill({2019: ground}, {2018: display(ground), 2019: holed}, 2, **options)
    assert 0 < sum(areas) < 200**2 / 3
    assert np.array_equal(series.source[0] == OBSERVED, np.isfinite(holed[0]))
    monkeypatch.setattr("cubesr.gapfill.composite._cover", lambda _, window: [window])
    whole = fill({2019: ground}, {2018: display(ground), 2019: holed}, 2, **options)
    assert np.abs(values(series) - values(whole)).max() < 0.003
    assert (series.source != whole.source).sum() < 20


def test_observed_pixels_take_the_cube_s_shading():
    vignette = 1 + 0.15 * np.cos(np.linspace(-np.pi, np.pi, 256, dtype="f4"))
    error = values(fill({2019: GROUND}, {2019: GROUND * vignette}))[:, 0] - GROUND
    assert np.abs(error.mean((0, 1))).max() < 0.1 * GROUND.mean()


def test_inferred_pixels_are_feathered_toward_the_observed_ones():
    partial = np.where(np.arange(256) < 128, GROUND, np.nan)
    brighter = partial.copy()
    brighter[:, 96:128, 112:] += 0.1
    plain, stepped = (values(fill({2019: GROUND}, {2019: image}))[:, 0, 104:120] for image in (partial, brighter))
    lift = (stepped - plain).mean((0, 1))
    assert lift[[120, 128, 160]] == pytest.approx([0.1, 0.1, 0], abs=0.02)


def test_a_year_with_no_coarse_image_is_reported_and_never_invented():
    partial = np.where(np.arange(256) < 100, display(GROUND), np.nan)
    with pytest.warns(UserWarning, match=r"no image of \[2018, 2019\]"):
        series = fill({2017: GROUND, 2020: GROUND}, {2017: display(GROUND), 2019: partial})
    assert series.has_coarse_image.values.tolist() == [True, False, False, True]
    assert series.red.notnull().mean(["y", "x"]).values.tolist() == [1, 0, 100 / 256, 1]
    assert np.array_equal(series.source == 0, series.red.isnull())
    assert gain(values(series)[:, 2, :, :96], GROUND[..., :96]) > 10


def test_a_hole_in_the_coarse_image_stays_one():
    holed = GROUND.copy()
    holed[:, 80:120, 40:96] = np.nan
    series = fill({2018: holed, 2019: holed}, {2018: GROUND})
    assert np.array_equal(np.isnan(values(series)[:, 1]), np.isnan(holed))
    assert gain(values(series)[:, 0], GROUND) > 10


def test_observed_pixels_outlast_an_empty_coarse_image():
    cube = coarse_cube(np.stack([GROUND, GROUND * np.nan, GROUND * np.nan]), [2018, 2019, 2020], 8)
    archive = sharp_cube(display(GROUND)[None], [2020])
    with pytest.warns(UserWarning, match=r"no image of \[2019, 2020\]"):
        known = cube.sr.fill_gaps(archive).compute()
    assert known.has_coarse_image.values.tolist() == [True, False, False]
    with pytest.warns(UserWarning, match="no clear pixel of 20(19|20)") as caught:
        lazy = cube.chunk().sr.fill_gaps(archive).compute()
    assert {year for year in (2018, 2019, 2020) for each in caught if f"of {year}" in str(each.message)} == {2019, 2020}
    for series in (known, lazy):
        assert [np.unique(year).tolist() for year in series.source] == [[2020], [0], [OBSERVED]]
        assert gain(values(series)[:, 2], GROUND) > 10
    with pytest.raises(InputError, match="holds no data"):
        cube.isel(time=[1, 2]).sr.fill_gaps(archive)


@pytest.mark.parametrize(("marker", "declared"), [(0, False), (-9999, False), (65535, True)])
def test_markers_of_no_data(marker, declared):
    archive = sharp_cube(np.where(np.arange(256) < 100, display(GROUND), marker)[None], [2019]).to_dataarray("band")
    series = coarse_cube(GROUND[None], [2019], 8).sr.fill_gaps(
        archive.rio.write_nodata(marker) if declared else archive
    )
    assert (series.source[0, :, :100] == OBSERVED).all()
    assert (series.source[0, :, 100:] == INFERRED).all()


def test_blocks_and_chunks_leave_no_seam(monkeypatch):
    ground = TOWN[:, :400, :400]
    cube = coarse_cube(np.stack([ground, 1.1 * ground]), [2018, 2019], 4)
    other = display(ndimage.shift(ground, (0, 1.5, -2), mode="mirror"))
    other[:, 200:300, 230:290] = np.nan
    archive = sharp_cube(other[None], [2018])
    whole = cube.sr.fill_gaps(archive).compute()
    monkeypatch.setattr(FillJob, "block_px", 64)
    with no_computing():
        lazy = cube.chunk(time=1, y=37, x=50).sr.fill_gaps(archive.chunk(y=150, x=99))
    assert lazy.red.data.numblocks == (2, 2, 2)
    assert np.abs(values(lazy) - values(whole)).max() < 0.003
    assert (lazy.source == whole.source).mean() > 0.999


def test_the_result_lies_on_the_archive_s_grid_as_far_as_the_cube_goes():
    cube = coarse_cube(GROUND[None], [2019], 8).isel(x=slice(3, None), y=slice(28))
    archive = sharp_cube(GROUND[None], [2018]).isel(x=slice(251), y=slice(13, None))
    series = cube.sr.fill_gaps(archive)
    expected = archive.isel(x=slice(24, None), y=slice(224 - 13))
    assert series.rio.transform().almost_equals(expected.rio.transform(recalc=True))
    assert series.rio.crs == archive.rio.crs
    assert series.x.equals(expected.x)
    assert psnr(values(series), values(expected)) > psnr(bicubic(GROUND), GROUND) + 5


def test_bytes_and_data_arrays_give_the_same():
    cube = coarse_cube(display(GROUND)[None], [2019], 8).round().astype("uint8")
    archive = sharp_cube(display(GROUND)[None], [2018]).astype("uint8")
    expected = 255 * values((cube / 255).sr.fill_gaps(archive / 255))
    assert np.allclose(values(cube.sr.fill_gaps(archive)), expected, atol=1)
    assert np.allclose(values(cube.astype(float).sr.fill_gaps(archive)), expected, atol=1)
    assert np.allclose(values(cube.astype(float).chunk().sr.fill_gaps(archive, white=255)), expected, atol=1)
    array = (cube / 255).to_dataarray("band").sr.fill_gaps(archive.to_dataarray("band").isel(time=0))
    assert array.dims == ("time", "band", "y", "x")
    assert np.allclose(255 * array[0], expected[:, 0], atol=1)
    assert (array.source == 2018).mean() > 0.9


def test_floats_that_were_read_from_bytes_have_their_white_until_they_are_rescaled():
    cube = coarse_cube(display(GROUND)[None], [2019], 8).chunk()
    for band in BANDS:
        cube[band].encoding["source_dtype"] = "uint8"
    with no_computing():
        results = [each.sr.fill_gaps(ARCHIVE) for each in (cube.isel(x=slice(20)), cube / 255)]
    assert [json.loads(each.cubesr_options).get("white") for each in results] == [255, None]


def test_bands_that_are_left_out_are_named():
    with pytest.warns(UserWarning, match=r"leaves out \['rededge1', 'swir16'\]"):
        series = CUBE.assign(B11=CUBE.nir, B05=CUBE.red).sr.fill_gaps(ARCHIVE)
    assert list(series) == [*BANDS, "source"]


def test_the_user_s_network_upscales_what_nothing_lends():
    torch.manual_seed(0)
    network, cube = models.build("rdn2", scale=8), coarse_cube(GROUND[None], [2019], 8)
    series = cube.sr.fill_gaps(sharp_cube(GROUND[None] * np.nan, [2018]), model=network)
    assert np.allclose(pixels(series)[:, 0], pixels(cube.sr.upscale(network)), atol=0.003)
    assert gain(values(fill({2019: GROUND}, {2018: GROUND}, model="bicubic"))[:, 0], GROUND) > 5


def test_sentinel2_revisits_clouds_and_sen4x(tmp_path):
    rng, elsewhere = np.random.default_rng(0), TOWN.copy()
    elsewhere[:, :, 300:] = np.nan
    frames = np.stack([observe(torch.from_numpy(TOWN), Acquisition(), rng).numpy() for _ in range(5)])
    cover(frames, scl := clear_scl(frames), np.s_[2, 30:60, 20:50])
    cube = as_cube(frames, days=[-370, -365, 0, 5, 10], scl=scl)
    path = write_raster(tmp_path / "ortho_20220615.tif", display(elsewhere), 2.5, names=BANDS)
    series = cube.sr.fill_gaps(cubesr.open_archive(path, like=cube)).compute()
    fine = pixels(cube.isel(time=slice(2, None)).sr.upscale(target="2023-06-15"))
    output = pixels(series)[:, 1]
    assert np.datetime_as_string(series.time, "D").tolist() == ["2022-06-15", "2023-06-15"]
    assert psnr(output[..., :280], TOWN[..., :280]) > psnr(fine[..., :280], TOWN[..., :280]) + 3
    assert (series.source[1, :, 310:] == INFERRED).all()
    assert np.abs(output - fine)[..., 340:].max() < 0.003


def test_a_cloud_that_no_mask_flags_is_filled_from_the_same_year():
    frames = np.stack([F.avg_pool2d(torch.tensor(GROUND), 4).numpy()] * 3)
    archive = sharp_cube(GROUND[None], [2021], 2.5)
    cloudy = frames.copy()
    cloudy[1] += np.exp(-((np.hypot(*(np.mgrid[:64, :64] - 32)) / 12) ** 4)) * (0.6 - frames[1])
    clear, filled = (
        sharp_cube(images, [2023] * 3, 10).assign_coords(time=pd.date_range("2023-06-26", periods=3, freq="5D"))
        for images in (frames, cloudy)
    )
    clear, filled = (values(cube.sr.fill_gaps(archive, model=None, years=2023)) for cube in (clear, filled))
    assert np.abs(filled - clear).mean() < 0.001


def test_a_white_roof_in_a_yearly_aerial_mosaic_is_no_cloud():
    built = GROUND.copy()
    built[:, 64:192, 64:192] = 0.8 * ndimage.gaussian_filter(np.pad(np.ones((96, 96)), 16), 6) + 0.15
    cube = coarse_cube(built[None], [2019], 4)
    to_10_m = 10 / float(cube.x[1] - cube.x[0])
    assert cube.assign_coords(x=cube.x * to_10_m, y=cube.y * to_10_m).sr.cloud_mask().any()
    assert cube.sr.fill_gaps(sharp_cube(built[None], [2018])).red.notnull().all()


def test_only_the_nearest_years_are_read(tmp_path, monkeypatch):
    cube, read, opened = as_cube(F.avg_pool2d(torch.tensor(GROUND), 4)[None].numpy()), set(), rasterio.open
    for year in range(2015, 2023):
        write_raster(tmp_path / f"{year}.tif", GROUND, 2.5, names=BANDS)
    archive = cubesr.open_archive(tmp_path, like=cube)
    monkeypatch.setattr(rasterio, "open", lambda path, *a, **k: read.add(Path(path).stem) or opened(path, *a, **k))
    cube.sr.fill_gaps(archive, model=None).compute()
    assert read == {"2020", "2021", "2022"}


CUBE, ARCHIVE = coarse_cube(GROUND[None], [2019], 8), sharp_cube(GROUND[None], [2018])


@pytest.mark.parametrize(
    ("cube", "archive", "options", "message"),
    [
        (CUBE, ARCHIVE.assign_coords(x=ARCHIVE.x + 0.2), {}, "like="),
        (CUBE, ARCHIVE.assign_coords(x=ARCHIVE.x + 4800), {}, "ground|overlap"),
        (CUBE, ARCHIVE.rio.write_crs(32612), {}, "like="),
        (ARCHIVE, CUBE, {}, "like="),
        (CUBE, ARCHIVE.rename({band: band[::-1] for band in BANDS}), {}, "no bands in common.*rename"),
        (CUBE, ARCHIVE.isel(time=0, drop=True), {}, "no dates"),
        (10_000 * CUBE, ARCHIVE, {}, "white="),
        (CUBE, ARCHIVE, {"years": ["2019"]}, "whole years"),
        (CUBE, ARCHIVE, {"years": range(10**9)}, "1 to 100"),
        (CUBE, ARCHIVE, {"day": "July"}, "07-15"),
        (CUBE, ARCHIVE, {"white": 0}, "value of white"),
        (CUBE, ARCHIVE, {"model": "rdn2"}, "ships without weights"),
    ],
)
def test_bad_input(cube, archive, options, message):
    with no_computing(), pytest.raises((InputError, ModelError), match=message):
        cube.sr.fill_gaps(archive, **options)


def test_a_series_is_stored_and_gains_a_year(tmp_path):
    cube = coarse_cube(np.stack([GROUND] * 4), [2016, 2018, 2019, 2021], 8)
    archive = sharp_cube(np.stack([GROUND] * 2), [2016, 2021])
    with pytest.warns(UserWarning, match="no image"):
        parts = [
            cube.sr.fill_gaps(archive.isel(time=[0]), years=[2016, 2017, 2018]),
            cube.sr.fill_gaps(archive, years=[2019, 2020, 2021]),
        ]
    for part in parts:
        part.sr.to_zarr(tmp_path / "a.zarr", append=True)
    stored = xr.open_zarr(tmp_path / "a.zarr")
    xr.testing.assert_equal(stored.reset_coords(drop=True), xr.concat(parts, "time").reset_coords(drop=True))
    assert stored.has_coarse_image.values.tolist() == [True, False, True, True, False, True]
    parts[0].isel(time=2).sr.to_cog(tmp_path / "a.tif")


def test_the_command_with_coarse_files(tmp_path, capsys):
    sharp = display(GROUND).astype("uint8")
    write_raster(tmp_path / "sharp/2017.tif", sharp, 0.5)
    for year in (2017, 2019):
        write_raster(tmp_path / f"coarse/{year}.tif", sharp.reshape(4, 32, 8, 32, 8).mean((2, 4)).astype("uint8"), 4)
    command = ["fill-gaps", f"{tmp_path}/sharp", "--coarse", f"{tmp_path}/coarse", "--out", f"{tmp_path}/a.zarr"]
    assert main(command) == 0
    assert "no coarse image of [2018]" in capsys.readouterr().err
    stored = xr.open_zarr(tmp_path / "a.zarr")
    assert stored.rio.resolution() == (0.5, -0.5)
    assert gain(pixels(stored)[:, 2], display(GROUND)) > 5
    assert main([*command, "--white", "255"]) == 0
    assert "holds this result already" in capsys.readouterr().out


def test_the_command_with_sentinel2(town, tmp_path):
    corner = cubesr.open_sentinel2(town).rio.transform() * (0, 0)
    path = write_raster(
        tmp_path / "ortho_20210620.tif", display(GROUND).astype("uint8"), 2.5, (corner[0] + 320, corner[1] - 320)
    )
    options = ["--sentinel2", str(town), "--out", f"{tmp_path}/a.zarr", "--years", "2023", "2023", "--pack"]
    options += ["--geometry", "archive"]
    assert main(["fill-gaps", str(path), *options]) == 0
    stored = xr.open_zarr(tmp_path / "a.zarr").sel(x=slice(corner[0] + 320, corner[0] + 960))
    stored = stored.sel(y=slice(corner[1] - 320, corner[1] - 960))
    assert stored.time.values == pd.Timestamp("2023-06-20")
    assert (stored.source == 2021).mean() > 0.8
    assert gain(pixels(stored)[:, 0] * GROUND.mean() / pixels(stored).mean(), GROUND, 4) > 3
