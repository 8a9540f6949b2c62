"""Cubes in any form: names, axes, directions and times."""

import datetime as dt
import json
import tracemalloc

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import xarray as xr
from helpers import BANDS, TARGET, as_cube, clear_scl, cover, no_computing, pixels, revisits, texture
from years import as_cube as sharp_cube
from years import coarse_cube

from cubesr import models
from cubesr.core.cube import normalise_cube
from cubesr.core.cube import prepare_series as checked
from cubesr.core.grid import Grid
from cubesr.errors import InputError

NUMBERED = {"red": "B04", "green": "B03", "blue": "B02", "nir": "B08", "scl": "SCL"}
UTM = rasterio.CRS.from_epsg(32631)
BACKWARDS = slice(None, None, -1)


@pytest.fixture(scope="module")
def cube():
    frames = revisits(4, 20, 24)
    scl = clear_scl(frames)
    cover(frames, scl, np.s_[0, 3:9, 5:12])
    return as_cube(frames, scl=scl)


def results(cube):
    with no_computing():
        selection, stable = cube.sr.select_revisits(3, target=TARGET), cube.sr.stable_mask()
        return cube.sr.upscale("sen4x-lite", target=TARGET, revisits=3), selection, stable


@pytest.fixture(scope="module")
def expected(cube):
    return [result.compute() for result in results(cube)]


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        result, wanted = normalise_cube(result.compute()), normalise_cube(wanted)
        assert result.rio.crs == wanted.rio.crs
        assert result.rio.transform() == wanted.rio.transform()
        for name in result.data_vars:
            assert result[name].variable.equals(wanted[name].variable), name
        assert {"stable"} <= set(result) or {*BANDS, "target_hidden"} <= set(result)


def tiles(cube):
    """Each date twice, a few seconds apart and out of order, as two tiles that overlap."""
    left, right = cube.where(cube.x < cube.x[14]), cube.where(cube.x > cube.x[8])
    return xr.concat([right.assign_coords(time=cube.time + np.timedelta64(4, "s")), left], "time", data_vars="all")


FORMS = {
    "numbers": lambda c: c.rename(NUMBERED)[["B08", "SCL", "B02", "B04", "B03"]].assign(B09=c.red * 9, AOT=c.nir * 99),
    "spellings": lambda c: c.rename(red="B4", green="b03", blue="Blue", nir="B08_10m", scl="SCL_20m"),
    "array": lambda c: c.rename(NUMBERED).to_dataarray().sortby("variable").transpose("x", "time", "variable", "y"),
    "axes": lambda c: c.rename(y="lat", x="lon", time="timestamp").transpose("lon", "timestamp", "lat"),
    "mirrored": lambda c: c.isel(y=BACKWARDS, x=BACKWARDS).chunk(y=7),
    "unsorted": lambda c: c.isel(time=[2, 0, 3, 1]),
    "repeated": lambda c: c.isel(time=[0, 0, 0, 1, 1, 2, 3, 0]).chunk(time=3),
    "tiles": tiles,
    "strings": lambda c: c.assign_coords(time=c.time.dt.strftime("%Y%m%dT%H%M%S").values),
    "zoned objects": lambda c: c.assign_coords(
        time=[pd.Timestamp(t, tz="UTC").tz_convert(f"Etc/GMT+{3 * n}") for n, t in enumerate(c.time.values)]
    ),
    "scenes": lambda c: c.swap_dims(time="scene"),
    "crs as data": lambda c: c.drop_encoding().reset_coords("spatial_ref").rename(spatial_ref="crs"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_what_the_clean_cube_does(cube, expected, form):
    given = FORMS[form](cube)
    before = given.copy(deep=True)
    assert_same(results(given), expected)
    assert given.identical(before)


@pytest.mark.parametrize("engine", ["zarr", "h5netcdf"])
@pytest.mark.parametrize("decode", [True, False])
def test_packed_files(cube, tmp_path, engine, decode):
    pytest.importorskip(engine)
    saved = cube.copy(deep=True).rename(NUMBERED).drop_encoding().reset_coords().transpose("x", "y", "time")
    saved["B04"][:2] = np.nan
    packing = {"dtype": "uint16", "scale_factor": 1e-4, "add_offset": -0.1, "_FillValue": 0}
    encoding = {NUMBERED[band]: packing for band in BANDS}
    if engine == "zarr":
        saved.to_zarr(tmp_path / "cube", encoding=encoding, zarr_format=2)
    else:
        saved.to_netcdf(tmp_path / "cube", encoding=encoding, engine=engine)
    with xr.open_dataset(tmp_path / "cube", engine=engine, mask_and_scale=decode) as opened:
        fine = opened.sr.upscale("bicubic", target=TARGET).compute()
    wanted = cube.where(cube.x > cube.x[1]).sr.upscale("bicubic", target=TARGET)
    np.testing.assert_allclose(pixels(normalise_cube(fine)), pixels(wanted), atol=3e-4)
    assert fine.rio.crs == "EPSG:32631"


def test_results_keep_the_user_s_names_and_directions(cube, expected, tmp_path):
    given = cube.rename(NUMBERED).isel(y=BACKWARDS)
    fine = given.sr.upscale("sen4x-lite", target=TARGET, revisits=3)
    assert np.array_equal(fine.B04, expected[0].red[::-1])
    assert fine.rio.transform()[:6] == (2.5, 0, 400_000, 0, 2.5, 4_999_800)
    assert np.array_equal(given.sr.select_revisits().y, given.y)
    assert np.array_equal(given.sr.stable_mask().y, given.y)
    assert_same([given.sr.select_revisits(3, target=TARGET).sr.upscale("sen4x-lite")], expected[:1])
    assert given.to_dataarray("band").sortby("band").sr.upscale().band.values.tolist() == ["B02", "B03", "B04", "B08"]
    fine.sr.to_zarr(tmp_path / "a.zarr", pack=True)
    xr.testing.assert_allclose(xr.open_zarr(tmp_path / "a.zarr"), fine, atol=1e-4)
    fine.sr.to_cog(tmp_path / "a.tif")
    with rasterio.open(tmp_path / "a.tif") as file:
        assert file.descriptions == ("B04", "B03", "B02", "B08")
        assert file.transform == expected[0].rio.transform()
        assert np.array_equal(file.read(), pixels(expected[0]))


def test_a_clear_pass_of_a_day_is_preferred_to_a_cloudy_one(cube):
    day = cube.isel(time=[0, 1]).assign_coords(time=pd.to_datetime([f"{TARGET}T10:00", f"{TARGET}T11:40"]))
    merged = checked(day, BANDS).isel(time=0, drop=True)
    first, second = (day.isel(time=step, drop=True) for step in (0, 1))
    assert merged.equals(first.where(first.scl == 4, second))
    edge = day[BANDS].copy(deep=True)
    edge.blue[0, :, :3] = 0
    assert np.array_equal(checked(edge, BANDS).red[0], np.where(edge.blue[0] > 0, *edge.red.values))


def test_one_image_with_no_date(cube):
    one, wanted = cube.isel(time=1, drop=True), pixels(cube.isel(time=[1]).sr.upscale("bicubic"))
    for fine in (one.sr.upscale("bicubic"), one.expand_dims("time").sr.select_revisits().sr.upscale("bicubic")):
        assert np.array_equal(pixels(fine), wanted)
        assert "time" not in fine.coords
    assert one.sr.upscale("bicubic", target=TARGET).time == np.datetime64(TARGET)
    assert one.sr.dry_run("bicubic").dates == 1
    with pytest.raises(InputError, match="no dates"):
        one.sr.upscale(target=[TARGET, "2023-06-20"])


@pytest.mark.parametrize(
    "target",
    [
        "20230620",
        dt.date(2023, 6, 20),
        dt.datetime(2023, 6, 20, 9),
        pd.Timestamp("2023-06-20", tz="Asia/Tokyo"),
        "2023-06-20T22:00-07:00",
        xr.DataArray(np.datetime64("2023-06-20T10:30")),
    ],
)
def test_targets(cube, target):
    best = cube.sr.select_revisits(1, target=target)
    assert (best.days_from_target == 0).all()
    assert np.array_equal(best.red[0], cube.red[1])
    assert json.loads(best.attrs["cubesr_options"])["target"].startswith("2023-06-20")


def test_dates_that_could_be_day_or_month_first_are_refused(cube):
    with pytest.raises(InputError, match=r"year first.*to_datetime"):
        cube.assign_coords(time=[f"0{day}/06/2023" for day in range(1, 5)]).sr.upscale()


def test_degrees(cube, expected):
    steps = {"y": -9e-5, "x": 12.7e-5}  # 10 m at this latitude
    coords = {dim: 45 + step * (np.arange(cube.sizes[dim]) + 0.5) for dim, step in steps.items()}
    given = cube.drop_vars("spatial_ref").drop_encoding().assign_coords(coords).rename(y="latitude", x="longitude")
    fine = given.sr.upscale("sen4x-lite", target=TARGET, revisits=3)
    assert np.array_equal(pixels(fine), pixels(expected[0]))
    assert fine.rio.crs == "EPSG:4326"
    assert fine.rio.bounds() == pytest.approx((45, 45 - 20 * 9e-5, 45 + 24 * 12.7e-5, 45), abs=1e-10)
    assert given.sr.dry_run("bicubic").area_km2 == pytest.approx(20 * 24 * 1e-4, rel=0.01)


def test_a_model_runs_on_the_pixels_that_it_was_trained_for(cube, expected, tmp_path):
    coarse = cube.assign_coords(y=cube.y * 2 - 5e6, x=cube.x * 2 - 4e5)
    for call in (coarse.sr.upscale, coarse.sr.dry_run, coarse.sr.select_revisits().sr.upscale):
        with pytest.raises(InputError, match=r"20 x 20 m.*trained for 10 m.*check_resolution=False"):
            call("sen4x-lite")
    forced = coarse.sr.upscale("sen4x-lite", target=TARGET, revisits=3, check_resolution=False)
    assert np.array_equal(pixels(forced), pixels(expected[0]))
    network = models.load(models.find("sen4x-lite"))
    own = models.save(network, tmp_path / "own.safetensors", pixel_m=20)
    for model in ("bicubic", own, network, models.save(network, tmp_path / "any.safetensors")):
        assert coarse.sr.upscale(model).rio.resolution() == (5, -5)
    with pytest.raises(InputError, match="trained for 20 m"):
        cube.sr.upscale(own)


def test_numbers_that_are_not_sentinel_2_s_name_no_band(cube):
    for names in (["B1", "B2", "B3", "B4"], ["band_1", "band_2", "band_3", "band_4"]):
        assert list(normalise_cube(cube[BANDS].rename(dict(zip(BANDS, names, strict=True))))) == names
    with pytest.raises(InputError, match=r"lacks the band\(s\) \['nir'\]"):
        cube.rename(nir="nir08").sr.upscale()


def test_fill_gaps_takes_a_cube_and_an_archive_of_different_forms():
    ground = texture(96, 96)
    cube, archive = coarse_cube(np.stack([ground, ground]), [2018, 2019], 4), sharp_cube(ground[None], [2018])
    wanted = cube.sr.fill_gaps(archive, model=None).compute()
    numbered = {band: NUMBERED[band] for band in BANDS}
    series = cube.rename(numbered).isel(y=BACKWARDS, time=[1, 0, 1]).sr.fill_gaps(archive, model=None)
    assert series.rename({name: band for band, name in numbered.items()}).equals(wanted)
    upside_down = archive.isel(y=BACKWARDS).rename(red="R", green="G", blue="B", nir="NIR").to_dataarray("band")
    assert cube.sr.fill_gaps(upside_down, model=None).equals(wanted.isel(y=BACKWARDS))
    with pytest.raises(InputError, match="white=255"):
        (cube * 255).chunk().sr.fill_gaps(archive).compute()


@pytest.mark.parametrize(
    "declare",
    [
        lambda c: c.rename(x="X", y="Y").transpose("time", "X", "Y").assign_attrs(crs="EPSG:32631"),  # Xee
        lambda c: c.assign_attrs(EPSG=32631),
        lambda c: c.assign_attrs(crs_wkt=UTM.to_wkt()),
        lambda c: c.assign_attrs(crs=UTM.to_proj4()),
        lambda c: c.assign_coords({"proj:code": "EPSG:32631"}),
        lambda c: c.assign(crs=32631),
        lambda c: c.assign(red=c.red.assign_attrs(esri_pe_string=UTM.to_wkt(version="WKT1_ESRI"))),
        lambda c: c.assign(utm=((), 0, {k: v for k, v in pyproj.CRS(32631).to_cf().items() if k != "crs_wkt"})),
    ],
)
def test_where_tools_keep_the_crs(cube, declare):
    dataset = normalise_cube(declare(cube.drop_vars("spatial_ref").drop_encoding()))
    assert pyproj.CRS(dataset.rio.crs).equals(32631)
    assert dataset.red.variable.equals(cube.red.variable)


@pytest.mark.parametrize(("west", "north"), [(142, 12), (-179.3, -70.1), (3.7, 51.2)])
def test_float32_coordinates_keep_their_grid(west, north):
    step, index = 8.983e-5, np.arange(64) + 0.5
    coords = {"x": (west + step * index).astype("float32"), "y": (north - step * index).astype("float32")}
    given = as_cube(revisits(1, 64, 64)).assign_coords(coords).rio.write_crs(4326)
    bounds = given.sr.upscale("bicubic").rio.bounds()
    assert bounds == pytest.approx((west, north - 64 * step, west + 64 * step, north), abs=0.02 * step)
    with pytest.raises(InputError, match="not evenly spaced"):
        given.drop_isel(x=30).sr.upscale("bicubic")


def test_dates_in_band_names_become_a_series(cube):
    days = cube.time.dt.strftime("%Y%m%dT%H%M%S").values
    bands = {
        f"{day}_{day}_T31UFS_{name}": cube[role].isel(time=step, drop=True)
        for step, day in enumerate(days)
        for role, name in NUMBERED.items()
    }
    fine = xr.Dataset(bands).to_dataarray("band").sr.upscale("bicubic", target="2023-06-20")
    assert np.array_equal(fine.sel(band=BANDS), pixels(cube.sr.upscale("bicubic", target="2023-06-20")))


def test_other_bands_come_by_role_in_the_same_units(cube):
    stored = (cube[BANDS].assign(B11=cube.nir / 2, B12=cube.red / 2) * 1e4).round().astype("uint16")
    scaled = checked(stored.sr.to_reflectance(scale=1e-4), BANDS)
    np.testing.assert_allclose(scaled.swir16, cube.nir / 2, atol=1e-4)
    assert "swir22" in scaled
    assert not {"swir16", "swir22"} & set(checked(cube.assign(B11=stored.B11, B12=stored.B12 * 1.0), BANDS))
    assert set(cube.assign(B11=cube.nir).sr.upscale("bicubic")) == {"B11", *cube.sr.upscale("bicubic")}


@pytest.mark.parametrize("encode", [lambda cloud: cloud, lambda cloud: ~cloud, lambda cloud: cloud * np.uint8(255)])
def test_a_binary_mask_of_either_sense_hides_the_cloud(cube, encode):
    cloud = cube.scl != 4
    assert checked(cube.assign(scl=encode(cloud)), BANDS).scl.variable.equals(xr.where(cloud, 8, 7).variable)


def test_scaling_copies_nothing_and_works_date_by_date():
    stored = (as_cube(revisits(8, 256, 256)) * 1e4).astype("uint16")
    tracemalloc.start()
    scaled = stored.sr.to_reflectance(scale=1e-4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stored.nbytes / 4
    assert scaled.chunks["time"] == stored.chunk().sr.to_reflectance(scale=1e-4).chunks["time"] == (1,) * 8
    stored.red[-1, -1, -1] += 1
    assert stored.sr.to_reflectance(scale=1e-4).red.data.name != scaled.red.data.name


def test_the_axes_of_a_stores_overviews_are_understood():
    cube = as_cube(revisits(1, 8, 8))
    assert cube.rename(y="y_4", x="x_4").sr.upscale("bicubic").red.dims == ("y", "x")


@pytest.mark.parametrize("crs", [32631, 4326, 2263, "+proj=laea +lat_0=52 +lon_0=10"])
def test_a_grid_labels_a_cube_as_rioxarray_does(crs):
    grid = Grid((2, 3), rasterio.Affine(0.5, 0, 4, 0, -0.25, 50), rasterio.CRS.from_user_input(crs))
    layers = {"red": (("y", "x"), np.ones((2, 3)), {"grid_mapping": "old"}), "count": ("time", [1])}
    bare = xr.Dataset(layers, attrs={"crs": "EPSG:3857", "title": "town"})
    expected = bare.assign_coords(y=[49.875, 49.625], x=[4.25, 4.75, 5.25]).rio.write_crs(grid.crs, "spatial_ref")
    expected = expected.rio.write_transform(grid.transform).rio.write_coordinate_system()
    labelled = grid.label(bare)
    xr.testing.assert_identical(labelled, expected)
    assert [labelled[name].encoding for name in layers] == [expected[name].encoding for name in layers]
    assert bare.red.attrs == {"grid_mapping": "old"}
    labelled.spatial_ref.attrs.clear()
    xr.testing.assert_identical(grid.label(bare), expected)
