"""``fill_gaps`` with Landsat, alone and beside Sentinel-2."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from affine import Affine
from helpers import BANDS, no_computing, pixels
from rasterio.crs import CRS
from rasterio.enums import Resampling
from skimage.registration import phase_cross_correlation

import cubesr
from cubesr import demo
from cubesr.cli import main
from cubesr.core.grid import Grid
from cubesr.demo.town import draw_town
from cubesr.errors import InputError
from cubesr.gapfill.match import FineImage, match_images
from cubesr.imaging.nodes import NodeGrid
from cubesr.imaging.psf import apply_blur

TOWN = draw_town(np.random.default_rng(4))[:, ::2, ::2][:, :246, :246]  # taken as pixels of 5 m
CORNER = 600_000, 4_000_020
SENTINEL2, LANDSAT = 1, 2


def observe(pixel_m, days, gain=1.0, start=0, ground=TOWN):
    """Means of the town, on a grid that starts ``start`` of its pixels from its corner."""
    n = pixel_m // 5
    side = (ground.shape[1] - start) // n
    image = ground[:, start : start + side * n, start : start + side * n].reshape(4, side, n, side, n).mean((2, 4))
    images = np.float32(gain) * np.repeat(image[:, None], len(days), 1)
    cube = xr.Dataset({band: (("time", "y", "x"), each) for band, each in zip(BANDS, images, strict=True)})
    transform = Affine(pixel_m, 0, CORNER[0] + 5 * start, 0, -pixel_m, CORNER[1] - 5 * start)
    return Grid((side, side), transform, CRS.from_epsg(32631)).label(cube.assign_coords(time=pd.to_datetime(days)))


def landsat(*days, **options):
    return observe(30, days, start=3, **options).assign_attrs(sensor="Landsat")


def sentinel2(*days):
    return observe(10, days)


ARCHIVE = observe(5, ["2010-07-01"])


def fill(*cubes, archive=ARCHIVE, **options):
    return cubesr.fill_gaps(list(cubes), archive, model=None, **options).compute()


def test_each_year_uses_the_finest_sensor_that_saw_its_season():
    old = landsat("2014-07-01", "2015-07-03", "2016-07-01")
    with no_computing():
        new = sentinel2("2015-12-20", "2016-06-10", "2017-12-01").chunk()
        lazy = old.chunk().sr.fill_gaps(ARCHIVE, others=new, model=None, years=range(2014, 2018))
    assert lazy.preferred_sensor.values.tolist() == [LANDSAT, LANDSAT, SENTINEL2, SENTINEL2]
    assert lazy.sensor.long_name == "0: missing; 1: Sentinel-2; 2: Landsat"
    series = lazy.compute()
    assert series.sensor[:, 100, 100].values.tolist() == [LANDSAT, LANDSAT, SENTINEL2, SENTINEL2]
    assert series.rio.transform() == ARCHIVE.rio.transform()
    assert series.red.shape[1:] == TOWN.shape[1:]
    assert np.array_equal(series.sensor == 0, series.red.isnull())
    assert np.array_equal(np.flatnonzero(series.sensor[0, 100]), np.arange(3, 243))
    for year in pixels(series)[0, [0, 2], 9:237, 9:237]:
        assert np.abs(phase_cross_correlation(year, TOWN[0, 9:237, 9:237], upsample_factor=10)[0]).max() <= 0.1


def test_landsat_fills_what_clouds_hid_from_sentinel2_in_the_same_tone():
    new = sentinel2("2016-07-02", "2017-07-01")
    new = new.where((new.time.dt.year == 2016) | (new.x < CORNER[0] + 600))
    old = landsat("2016-07-01", "2017-07-01", gain=np.reshape([0.9, 0.85, 0.8, 1.1], (4, 1, 1, 1)))
    series = fill(old, new, years=2017).isel(time=0, y=slice(3, 243), x=slice(3, 243))
    assert np.array_equal(series.sensor[0], np.where(np.arange(3, 243) < 120, SENTINEL2, LANDSAT))
    assert pixels(series)[..., 130:].mean((1, 2)) == pytest.approx(TOWN[:, 3:243, 133:243].mean((1, 2)), rel=0.01)


@pytest.mark.parametrize(
    "old",
    [
        landsat("2015-07-01", gain=0.8),
        landsat("2015-07-01", "2016-07-01", gain=0.8, ground=TOWN[:, ::-1]),
        landsat("2015-07-01", "2016-06-28", "2016-07-01", "2016-07-04", gain=np.reshape([1, 1.2, 0.9, 0.9], (4, 1, 1))),
    ],
    ids=["another year", "another picture", "pairs that disagree"],
)
def test_tone_is_matched_only_on_dates_that_show_the_same(old):
    series = fill(old, sentinel2("2016-07-01"), years=2015)
    assert series.nir.mean().item() == pytest.approx(old.nir[0].mean().item(), rel=0.01)


@pytest.mark.parametrize(("south", "geometry"), [(False, "cube"), (True, "cube"), (False, "archive")])
def test_an_archive_of_sentinel2_lends_to_landsat_though_their_corners_differ(south, geometry):
    archive, old = sentinel2("2018-07-01"), landsat("2012-07-01")
    if south:
        archive = archive.rio.write_crs(32731)
        old = old.assign_coords(y=old.y - 10_000_000)
    series = fill(old, archive=archive, geometry=geometry).isel(time=0).sel(x=archive.x[9:-9], y=archive.y[9:-9])
    truth = pixels(archive)[:, 0, 9:-9, 9:-9]
    assert series.rio.crs == archive.rio.crs
    assert (series.source == 2018).mean() > 0.9
    assert np.abs(phase_cross_correlation(series.red.values, truth[0], upsample_factor=10)[0]).max() <= 0.1
    cubic = pixels(old.rio.reproject_match(archive, resampling=Resampling.cubic))[:, 0, 9:-9, 9:-9]
    assert np.abs(pixels(series) - truth).mean() < 0.6 * np.abs(cubic - truth).mean()


@pytest.mark.parametrize("loader", ["odc-stac", "stackstac"])
def test_landsat_as_other_loaders_give_it(loader):
    old, archive = landsat("2012-07-01"), sentinel2("2018-07-01")
    flags = xr.full_like(old.red, 21824, "uint16").where(old.x > old.x[4], 22280)
    given = (((old + 0.2) / 2.75e-5).round().astype("uint16") if loader == "odc-stac" else old).rename(nir="nir08")
    given = given.assign(qa_pixel=flags).drop_attrs(deep=False)
    series = fill(given if loader == "odc-stac" else given.to_dataarray("band"), archive=archive)
    expected = fill(old.assign(scl=xr.where(flags == 21824, 7, 8).astype("uint8")), archive=archive)
    assert expected.red[..., 5].isnull().all()
    series = series if loader == "odc-stac" else series.to_dataset("band")
    np.testing.assert_allclose(pixels(series), pixels(expected), atol=0.003)


def test_a_satellite_s_optics_are_assumed_where_the_archive_cannot_tell_them():
    sharp = torch.from_numpy(TOWN[:, :120, :120].copy())
    soft, blocks = apply_blur(sharp, torch.full((30, 30), 2.7)), apply_blur(sharp, torch.ones(30, 30))

    def find_blur(coarse, fine, **options):
        images = [FineImage.of(fine.numpy(), 4)]
        return float(match_images(coarse.numpy(), images, BANDS, NodeGrid.over(coarse.shape), **options)[1].mean())

    assert find_blur(soft, sharp.flip(1), is_satellite=True) == pytest.approx(2.15, abs=0.2)
    assert find_blur(soft, sharp, is_satellite=False) == pytest.approx(2.7, abs=0.3)
    assert find_blur(blocks, sharp, is_satellite=True) == pytest.approx(1, abs=0.1)


def test_a_cube_of_the_next_zone_is_resampled():
    warped = ARCHIVE.rio.reproject(32632, resolution=5).coarsen(y=6, x=6, boundary="trim").reduce(np.mean)
    old = warped.assign_coords(time=pd.to_datetime(["2012-07-01"]))
    series = fill(old.chunk(), sentinel2("2013-07-01"), years=2012).isel(time=0)
    assert series.rio.transform() == ARCHIVE.rio.transform()
    inner = np.s_[24:-24, 24:-24]
    assert (series.source[inner] == 2010).mean() > 0.9
    assert np.abs(phase_cross_correlation(series.red.values[inner], TOWN[0][inner], upsample_factor=10)[0]).max() < 0.5


def test_sharp_years_beyond_the_cube_are_kept():
    archive = observe(5, ["1998-07-01", "2021-07-01"])
    with pytest.warns(UserWarning, match=r"no image of \[1998, 2021\]"):
        series = fill(landsat("2012-07-01", "2013-07-01"), archive=archive)
    assert series.time.dt.year.values.tolist() == [1998, 2012, 2013, 2021]
    assert (series.source[[0, -1]] == 1).all()
    assert np.abs(pixels(series)[:, 0] - TOWN[:, 3:243, 3:243]).mean() < 0.003


def test_stripes_and_clouds_are_filled_from_the_same_year_or_are_missing(tmp_path):
    cube = cubesr.open_landsat(demo.make_landsat(tmp_path, [2011, 2012]))
    archive = cubesr.open_archive(demo.make_archive(tmp_path)[0], like=cube, resolution=10)
    hidden = (cube.scl != 7).values[3:]
    assert hidden[1].mean() > 0.2
    for steps in ([1], [0, 1, 2]):
        year = cube.isel(time=[0, *np.add(steps, 3)]).sr.fill_gaps(archive, years=2012).isel(time=0).compute()
        missing = (year.source == 0).values[1::3, 1::3]
        assert np.array_equal(year.source == 0, year.red.isnull())
        assert missing[hidden[steps].all(0)].all()
        assert missing.mean() < hidden[steps].all(0).mean() + 0.01
        assert year.blue.max() < 0.45


def test_a_store_of_landsat_years_gains_one_of_sentinel2(tmp_path):
    cubes = landsat("2015-07-01"), sentinel2("2016-07-01")
    for year in (2015, 2016):
        fill(*cubes, archive=ARCHIVE.isel(y=slice(60), x=slice(60)), years=year).sr.to_zarr(tmp_path / "a", append=True)
    assert xr.open_zarr(tmp_path / "a").preferred_sensor.values.tolist() == [LANDSAT, SENTINEL2]


def test_a_model_serves_the_cubes_whose_pixels_it_knows():
    old, new = landsat("2015-07-01"), sentinel2("2016-07-01")
    for call in (old.sr.upscale, lambda model: old.sr.fill_gaps(ARCHIVE, model=model)):
        with pytest.raises(InputError, match=r"30 x 30 m.*trained for 10 m"):
            call("sen4x-lite")
    series = cubesr.fill_gaps({"old": old, "new": new}, ARCHIVE, model="sen4x-lite", years=[2015, 2016])
    assert series.preferred_sensor.long_name == "0: missing; 1: new; 2: old"
    assert json.loads(series.cubesr_options)["model"] == "sen4x-lite"
    assert series.red[0].equals(fill(old, new, years=[2015, 2016]).red[0])


@pytest.mark.parametrize(
    ("cubes", "archive", "message"),
    [
        ([], ARCHIVE, "0 coarse cubes"),
        (["earth-search"], ARCHIVE, "str is no cube"),
        ([landsat("2015-07-01"), sentinel2("2016-07-01")], sentinel2("2010-07-01"), "like= the finest"),
        ([landsat("2015-07-01")], ARCHIVE.assign_coords(x=ARCHIVE.x + 9000), "different ground"),
        ([landsat("2015-07-01"), (255 * sentinel2("2016-07-01")).astype("uint8")], ARCHIVE, "same unit"),
    ],
)
def test_bad_input(cubes, archive, message):
    with pytest.raises(InputError, match=message):
        fill(*cubes, archive=archive)


def test_the_command_takes_both_and_resumes(town, tmp_path, capsys):
    photo, old = demo.make_archive(tmp_path)[0], demo.make_landsat(tmp_path, [2022, 2023])
    command = ["fill-gaps", str(photo), "--sentinel2", str(town), "--landsat", str(old), "--model", "none"]
    command += ["--years", "2022", "2023", "--resolution", "5"]
    assert main([*command, "--out", f"{tmp_path}/a.zarr"]) == 0
    stored = xr.open_zarr(tmp_path / "a.zarr")
    assert stored.preferred_sensor.values.tolist() == [LANDSAT, SENTINEL2]
    assert stored.sensor[:, 99, 99].values.tolist() == [LANDSAT, SENTINEL2]
    assert {item[:4] for item in json.loads(stored.source_items)} == {"LC08", "synt"}
    # The demo's Landsat is 15% darker in blue.
    assert stored.blue[0].mean().compute() / stored.blue[1].mean().compute() == pytest.approx(1, abs=0.05)
    assert main([*command, "--out", f"{tmp_path}/a.zarr"]) == 0
    assert "holds this result already" in capsys.readouterr().out
    stored.sr.to_cog(f"{tmp_path}/cogs/")
