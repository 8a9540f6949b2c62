"""From items to pixels: values, grids, mosaics and laziness."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
from helpers import BANDS, CLEAR, CLOUD, TARGET, item, no_computing, pixels, texture, write_raster
from pyproj import Transformer

import cubesr
from cubesr.core.secrets import seal
from cubesr.errors import ReadError, SourceError
from cubesr.io.readers import access as files
from cubesr.io.readers import assets
from cubesr.io.readers import composite as reader


def even(value, shape=(32, 32)):
    return np.full((4, *shape), value, "float32")


def test_mixed_baselines_give_the_same_reflectance(tmp_path):
    ground = texture(32, 48)
    items = [
        item(tmp_path, f"b{day}", ground, day=day, baseline=b) for day, b in enumerate(["02.14", "04.00", "05.11"])
    ]
    values = pixels(cubesr.open_sentinel2(items))
    assert np.abs(values - ground[:, None]).max() < 6e-5
    assert (values == values[:, :1]).all()


def test_negative_reflectance_survives(tmp_path):
    assert np.allclose(pixels(cubesr.open_sentinel2(item(tmp_path, "dark", even(-0.01)))), -0.01)


@pytest.mark.parametrize(
    ("properties", "declared", "expected"),
    [
        ({"earthsearch:boa_offset_applied": True}, {"raster:bands": [{"scale": 1e-4, "offset": -0.1}]}, 0.3),
        ({}, {"raster:bands": [{"scale": 1e-4, "offset": -0.1}]}, 0.2),
        ({}, {"raster:scale": 1e-4, "raster:offset": -0.1}, 0.2),
        ({}, {"bands": [{"raster:scale": 1e-4, "raster:offset": 0}]}, 0.3),
        ({}, {}, 0.2),
    ],
)
def test_offset_follows_the_item(tmp_path, properties, declared, expected):
    stored_3000 = item(tmp_path, "a", even(0.2))
    stored_3000.properties |= properties
    for asset in stored_3000.assets.values():
        asset.extra_fields |= declared
    assert np.allclose(pixels(cubesr.open_sentinel2(stored_3000)), expected)


def test_jpeg_2000_assets(tmp_path):
    scene = item(tmp_path, "a", texture(64, 64))
    expected = cubesr.open_sentinel2(scene).compute()
    for asset in scene.assets.values():
        cog, asset.href = asset.href, asset.href.replace(".tif", ".jp2")
        rasterio.shutil.copy(cog, asset.href, driver="JP2OpenJPEG", reversible="yes", quality=100)
    assert cubesr.open_sentinel2(scene).equals(expected)


def test_opening_reads_no_pixel(tmp_path):
    items = [item(tmp_path, "gone", even(0.2))]
    shutil.rmtree(tmp_path / "gone")
    with no_computing():
        fine = cubesr.open_sentinel2(items).sr.upscale()
    with pytest.raises(ReadError, match="item gone"):
        fine.compute()


def test_bbox_snaps_outwards_to_an_offset_native_grid(tmp_path):
    ground, corner = texture(64, 64), (500_005, 6_100_015)
    to_degrees = Transformer.from_crs(32631, 4326, always_xy=True)
    bbox = to_degrees.transform_bounds(500_108, 6_099_618, 500_402, 6_099_912)
    cube = cubesr.open_sentinel2(item(tmp_path, "a", ground, corner=corner), bbox=bbox)
    assert cube.rio.bounds() == (500_105, 6_099_615, 500_405, 6_099_915)
    assert np.abs(pixels(cube)[:, 0] - ground[:, 10:40, 10:40]).max() < 6e-5


@pytest.mark.parametrize(
    ("classified_to", "beyond", "shown"),
    [(24, CLOUD, 0.3), (32, CLEAR, 0.3), (32, CLOUD, np.nan)],  # its SCL ends with the swath, or claims to see more
)
def test_same_day_tiles_are_mosaicked_with_their_own_offset_and_scl(tmp_path, reads, classified_to, beyond, shown):
    left, classes = even(0.1), np.full((16, 16), 5)
    left[:, :, 24:], classes[:, classified_to // 2 :] = np.nan, 0  # a swath edge inside the overlap
    items = [
        item(tmp_path, "left", left, scl=classes, baseline="05.09", corner=(500_000, 6_100_000)),
        item(tmp_path, "right", even(0.3), scl=beyond, baseline="03.01", corner=(500_160, 6_100_000)),
    ]
    cube = cubesr.open_sentinel2(items)
    assert (cube.scl[0].values == np.where(np.arange(48) < classified_to, 5, beyond)).all()
    assert reads == [("left", "scl"), ("right", "scl")]
    assert cube.nir.shape == (1, 32, 48)
    assert np.allclose(cube.nir[0], [0.1] * 24 + [shown] * 8 + [0.3] * 16, equal_nan=True)


def test_duplicate_is_dropped_but_the_other_half_of_a_pass_is_kept(tmp_path):
    north, south = even(0.1), even(0.3)
    north[:, 16:], south[:, :16] = np.nan, np.nan
    items = [
        item(tmp_path, "new", north),
        item(tmp_path, "old", even(0.5), baseline="02.14"),
        item(tmp_path, "half", south),
    ]
    west, bottom, east, top = items[0].bbox
    for scene, (low, high) in zip(items, [((bottom + top) / 2, top)] * 2 + [(bottom, (bottom + top) / 2)], strict=True):
        scene.geometry = {
            "type": "Polygon",
            "coordinates": [[(west, low), (east, low), (east, high), (west, high), (west, low)]],
        }
    cube = cubesr.open_sentinel2(items)
    assert sorted(json.loads(cube.stac_items.item())) == ["half", "new"]
    assert np.allclose(cube.red[0, :, 0], [0.1] * 16 + [0.3] * 16)


def test_two_utm_zones_meet_on_one_grid(tmp_path):
    def ground_at(lon, lat):
        return 0.2 + 0.05 * np.sin(lon * 1500) + 0.05 * np.cos(lat * 2000)

    def scene(name, epsg, lon, width):
        x, y = np.round(Transformer.from_crs(4326, epsg, always_xy=True).transform(lon, 50.01), -1)
        centres = np.meshgrid(x + 5 + 10 * np.arange(width), y - 5 - 10 * np.arange(140))
        values = ground_at(*Transformer.from_crs(epsg, 4326, always_xy=True).transform(*centres))
        return item(tmp_path, name, np.stack([values] * 4), crs=f"EPSG:{epsg}", corner=(x, y))

    items = [scene("east", 32632, 5.999, 100), scene("west", 32631, 5.985, 140)]
    options = {"bbox": (5.988, 50.0, 6.009, 50.008)}
    cube = cubesr.open_sentinel2(items, **options).compute()
    assert cube.rio.crs == "EPSG:32631"
    assert cube.sizes["time"] == 1
    expected = ground_at(*Transformer.from_crs(32631, 4326, always_xy=True).transform(*np.meshgrid(cube.x, cube.y)))
    assert np.abs(cube.red[0].values - expected).max() < 1e-3  # half a pixel off would be 5e-3
    assert set(np.unique(cube.scl)) == {4}
    assert np.array_equal(cubesr.open_sentinel2(items, chunks=64, **options).red, cube.red)


def test_a_20_m_band_from_another_zone_keeps_whole_pixels(tmp_path):
    coarse = np.random.default_rng(0).uniform(0.1, 0.3, (6, 20, 20))
    scene = item(tmp_path, "a", even(0.1, (40, 40)), corner=(700_000, 5_500_000), reflectance_20m=coarse)
    swir = cubesr.open_sentinel2(scene, crs=32632, bands="all").swir16[0].compute()
    cells = swir.groupby(swir.x // 20), swir.groupby(swir.y // 20)
    assert all((pairs.max() - pairs.min()).max() == 0 for pairs in cells)
    assert swir.std() > 0.02


def test_a_pass_across_midnight_utc_is_one_day(tmp_path):
    place = {"crs": "EPSG:32756", "corner": (500_000, 6_100_000)}
    items = [item(tmp_path, "before", even(0.1), day=13.49 / 24, **place)]
    items.append(item(tmp_path, "after", even(0.1), day=13.51 / 24, **place | {"corner": (500_320, 6_100_000)}))
    assert items[0].datetime.day != items[1].datetime.day
    assert cubesr.open_sentinel2(items).red.shape == (1, 32, 64)


def test_items_without_scl(tmp_path):
    bare = item(tmp_path, "bare", even(0.1), scl=None)
    assert "scl" not in cubesr.open_sentinel2(bare)
    mixed = cubesr.open_sentinel2([bare, item(tmp_path, "classified", even(0.1), day=5)])
    assert mixed.scl[:, 0, 0].values.tolist() == [7, 4]


def test_missing_band_names_the_item(tmp_path):
    broken = item(tmp_path, "broken", even(0.1))
    del broken.assets["B08"]
    with pytest.raises(SourceError, match=r"broken lacks the band.*nir.*B08"):
        cubesr.open_sentinel2(broken)


@pytest.mark.parametrize("index", [np.s_[2, 5, 7], np.s_[1:4, ::-3, 90:10:-7], np.s_[:, 3], np.s_[[4, 1], 9:20, -1]])
def test_any_index_reads_the_same_pixels(town, index):
    red = cubesr.open_sentinel2(town, chunks=100).red
    assert np.array_equal(red[index].values, red.values[index])


@pytest.fixture
def reads(monkeypatch):
    """The files read so far, as (item, band)."""
    log = []

    def spy(scene, name, *args, **kwargs):
        log.append((scene.id, name))
        return assets.read_file(scene, name, *args, **kwargs)

    monkeypatch.setattr(reader, "read_file", spy)
    return log


def test_only_chosen_dates_are_read(tmp_path, reads):
    ground = texture(32, 32)
    items = [item(tmp_path, f"d{day}", ground, day=day, scl=CLOUD if day % 4 else 4) for day in range(30)]
    cube = cubesr.open_sentinel2(items)
    for view in (cube, cube.isel(time=slice(25), x=slice(3, 20))):
        reads.clear()
        view.sr.upscale(target=TARGET, revisits=3).compute()
        assert len(reads) == len(set(reads))
        assert {scene for scene, band in reads if band != "scl"} == {"d0", "d4", "d8"}
        assert ("d20", "scl") not in reads


@pytest.mark.parametrize(
    "alter",
    [
        lambda cube: cube,
        lambda cube: cube.isel(time=slice(2, 9), y=slice(31, 100), x=slice(7, 90)),
        lambda cube: cube.isel(time=[5, 0, 3]),
        lambda cube: cube.isel(y=slice(None, None, -1)),
        lambda cube: cube.assign(red=cube.red * 0.5),
        lambda cube: cube.rename(red="blue", blue="red"),
        lambda cube: cube.isel(x=slice(60)).assign_coords(x=cube.x.values[20:80]),
        lambda cube: cube.drop_vars("scl"),
    ],
)
def test_reading_on_demand_equals_the_cube_in_memory(town, alter):
    cube = alter(cubesr.open_sentinel2(town))
    lazy, loaded = (pixels(c.sr.select_revisits(target=TARGET)) for c in (cube, cube.compute()))
    assert np.array_equal(lazy, loaded, equal_nan=True)


def test_truncated_file_is_an_error_not_a_hole(tmp_path):
    cut = item(tmp_path, "cut", texture(64, 64))
    path = Path(cut.assets["B03"].href)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(ReadError, match="green of item cut"):
        cubesr.open_sentinel2(cut).compute()


def test_planetary_computer_files_get_a_fresh_token(http_server, monkeypatch):
    from planetary_computer.settings import Settings

    url = http_server(lambda *request: (200, {"token": "se=new&sig=fresh", "msft:expiry": "2999-01-01T00:00:00Z"}))
    monkeypatch.setattr(Settings.get(), "sas_url", url)
    blob = "https://sentinel2l2a01.blob.core.windows.net/sentinel2-l2/B04.tif"
    assert files.sign_href(f"{blob}?se=old&sig=stale") == f"{blob}?se=new&sig=fresh"
    own = "https://mine.blob.core.windows.net/data/B04.tif?sig=mine"
    assert files.sign_href(own) == own


def test_copernicus_files_get_their_endpoint_unless_the_user_set_one(monkeypatch):
    monkeypatch.delenv("AWS_S3_ENDPOINT", raising=False)
    assert files.build_gdal_options("s3://eodata/a.jp2", None)["AWS_S3_ENDPOINT"] == "eodata.dataspace.copernicus.eu"
    assert files.build_gdal_options("s3://eodata/a.jp2", seal({"AWS_S3_ENDPOINT": "mine"}))["AWS_S3_ENDPOINT"] == "mine"
    assert "AWS_S3_ENDPOINT" not in files.build_gdal_options("s3://other/a.tif", None)


def dark_water():
    """As stored before baseline 04.00, with near infrared clipped to 0 here and there."""
    stored = np.round(texture(32, 32) * np.reshape([1000, 2000, 1500, 100], (4, 1, 1))).astype("uint16")
    stored[3, ::7, ::5] = 0
    stored[:, :2] = 0  # beyond the swath
    stored[:, 2] = np.reshape([0, 1500, 1400, 3000], (4, 1))  # its edge, where one band ends first
    return stored


@pytest.mark.parametrize("nodata", [None, 0])
def test_zero_in_one_band_of_dark_water_is_a_value(tmp_path, nodata):
    with rasterio.open(path := write_raster(tmp_path / "20200914.tif", dark_water(), 10, names=BANDS), "r+") as file:
        file.nodata = nodata
    cube = cubesr.open_sentinel2(path, scale=1e-4, has_offset={"*": False})
    values, expected = pixels(cube)[:, 0], dark_water() / np.float32(1e4)
    expected[:, :2] = expected[0, 2] = np.nan
    assert np.array_equal(values, expected, equal_nan=True)


def test_a_band_without_zeros_is_read_alone(tmp_path, reads):
    path = write_raster(tmp_path / "20200914.tif", dark_water()[:, 3:], 10, names=BANDS)
    cubesr.open_sentinel2(path, scale=1e-4, has_offset={"*": False}).red.compute()
    assert [band for _, band in reads] == ["red"]


def test_bands_with_zeros_share_their_reads(tmp_path, reads):
    path = write_raster(tmp_path / "20200914.tif", dark_water(), 10, names=BANDS)
    cubesr.open_sentinel2(path, scale=1e-4, has_offset={"*": False}).compute(scheduler="sync")
    assert len(reads) == 4


def test_a_stored_zero_under_the_offset_is_no_data(tmp_path):
    path = write_raster(tmp_path / "20230615.tif", np.where(dark_water(), dark_water() + 1000, 0), 10, names=BANDS)
    assert np.array_equal(cubesr.open_sentinel2(path, has_offset=True).nir[0].isnull(), dark_water()[3] == 0)


def test_the_clipped_blue_of_a_real_forest_is_no_hole(real_data):
    cube = cubesr.open_sentinel2(real_data / "sentinel2/austria/site02/5.tif", bands=BANDS, dates=TARGET).compute()
    assert (cube.blue == 0).sum() > 4000
    assert cube.blue.isnull().mean() < 0.01


def test_the_real_reservoir_has_no_holes(real_data):
    cube = cubesr.open_sentinel2(real_data / "sentinel2/boadella/2020-09-14.tif").compute()
    assert (cube.nir <= 0).sum() > 100
    assert cube.nir.isnull().equals(cube.green.isnull())
