"""Areas in every form and CRS, across UTM zones and the equator."""

import json

import geopandas as gpd
import numpy as np
import pytest
import shapely
import xarray as xr
from helpers import item, texture, write_raster
from odc.geo import BoundingBox, Geometry
from pyproj import Transformer

import cubesr
from cubesr.cli import main
from cubesr.core.vectors import read_features
from cubesr.errors import InputError, SourceError

BOX = (3.001, 55.043, 3.004, 55.045)
POLYGON = shapely.box(*BOX)
FRAME = gpd.GeoDataFrame({"class": ["park"]}, geometry=[POLYGON], crs=4326)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("areas")
    sharp = write_raster(folder / "2020.tif", np.ones((3, 128, 128), "uint8"), 5, (499_980, 6_100_020))
    return item(folder, "a", texture(64, 64)), sharp


def test_every_form_of_a_box_gives_one_grid(sources, tmp_path):
    FRAME.to_file(tmp_path / "area.gpkg")
    FRAME.to_file(tmp_path / "area.shp")
    (tmp_path / "Área 1.GeoJSON").write_text(FRAME.to_json(), "utf-16")
    texts = [str(BOX), "3.001,55.043,3.004,55.045", " 3.001 55.043 3.004 55.045", POLYGON.wkt, FRAME.to_json()]
    objects = [list(BOX), FRAME.total_bounds, POLYGON, [POLYGON], FRAME, FRAME.geometry, json.loads(FRAME.to_json())]
    files = [tmp_path / "area.gpkg", str(tmp_path / "area.shp"), tmp_path / "Área 1.GeoJSON"]
    for opener, source in zip((cubesr.open_sentinel2, cubesr.open_archive), sources, strict=True):
        expected = opener(source, bbox=BOX).rio.bounds()
        assert 190 < expected[2] - expected[0] < 220
        for form in [*texts, *objects, *files]:
            assert opener(source, bbox=form).rio.bounds() == expected


def test_a_box_in_the_cubes_crs_gives_just_its_pixels(sources):
    bounds = (500_100, 6_099_600, 500_300, 6_099_900)
    square = shapely.box(*bounds)
    for form in (gpd.GeoSeries([square], crs=32631), Geometry(square, 32631), BoundingBox(*bounds, crs=32631)):
        assert cubesr.open_sentinel2(sources[0], bbox=form).rio.bounds() == bounds
        assert cubesr.open_archive(sources[1], bbox=form).rio.bounds() == bounds


@pytest.mark.parametrize("epsg", [3035, 3857, 32632, 4258])  # the first and last define north before east
def test_files_in_any_crs_mask_the_same_pixels(sources, tmp_path, epsg):
    cube = cubesr.open_sentinel2(sources[0]).compute()
    expected = cube.sr.upscale("bicubic", area=BOX).red.isnull()
    assert 0.8 < expected.mean() < 0.95
    for name in ("area.gpkg", "area.geojson"):
        FRAME.to_crs(epsg).to_file(tmp_path / name)
        assert (cube.sr.upscale("bicubic", area=tmp_path / name).red.isnull() != expected).mean() < 1e-4
        assert cubesr.open_sentinel2(sources[0], bbox=tmp_path / name).sizes["x"] in range(20, 25)


def test_an_area_far_larger_than_the_cube_masks_nothing(sources):
    fine = cubesr.open_sentinel2(sources[0]).sr.upscale("bicubic", area=(-170, -80, 170, 80))
    assert fine.red.notnull().all()


def test_features_keep_their_properties_and_crs(tmp_path):
    frame = gpd.GeoDataFrame({"class": ["park", "none", "lake"]}, geometry=[POLYGON, None, POLYGON], crs=4326)
    (frame := frame.to_crs(3035)).to_file(path := tmp_path / "labels.gpkg", layer="labels")
    frame.set_geometry(frame.centroid).to_file(path, layer="points")
    for source in (frame, path):
        geometries, properties, crs = read_features(source)
        assert (geometries, crs) == ([frame.geometry[0]] * 2, "EPSG:3035")
        assert properties == [{"class": "park"}, {"class": "lake"}]
    FRAME.to_file(path, layer="more")
    with pytest.raises(InputError, match=r"layers.*labels.*more"):
        read_features(path)
    assert read_features(path, layer="more").geometries == [POLYGON]


@pytest.mark.parametrize(
    ("area", "message"),
    [
        ((55.043, 3.001, 55.045, 3.004), "swapped"),
        (shapely.box(20.9, 105.7, 21.1, 106.0), "swapped"),
        (shapely.box(500_100, 6_099_600, 500_300, 6_099_900), "another CRS"),
        ((3.004, 55.043, 3.001, 55.045), "west < east"),
        ("3,001 55,043 3,004 55,045", "four numbers"),
        ((3, 55, float("nan"), 56), "west < east"),
        (shapely.Point(3, 55), "no extent"),
        ("Paris", "'Paris' cannot be read"),
    ],
)
def test_bad_areas_are_refused_by_every_call(sources, area, message):
    cube = cubesr.open_sentinel2(sources[0])
    for call in (
        lambda: cubesr.open_sentinel2(sources[0], bbox=area),
        lambda: cubesr.open_archive(sources[1], bbox=area),
        lambda: cube.sr.upscale(area=area),
    ):
        with pytest.raises((InputError, SourceError), match=message):
            call()


def test_a_continent_is_refused_before_the_source_is_looked_at():
    europe = gpd.GeoSeries([shapely.box(-10, 35, 30, 60)], crs=4326).to_crs(3035)
    for opener in (cubesr.open_sentinel2, cubesr.open_archive):
        with pytest.raises(InputError, match="limit is 600 km"):
            opener("missing.json", bbox=europe)


def test_four_zones_meet_on_the_equator(tmp_path):
    def ground(epsg, x, y):
        lon, lat = Transformer.from_crs(epsg, 4326, always_xy=True).transform(*np.meshgrid(x, y))
        return 0.2 + 0.05 * np.sin(lon * 1500) + 0.05 * np.sin(lat * 2000 + 1)

    items = []
    for epsg, west, north in [
        (32636, 35.995, 5e-3),
        (32637, 35.999, 5e-3),
        (32736, 35.995, 1e-3),
        (32737, 35.999, 1e-3),
    ]:
        x, y = np.round(Transformer.from_crs(4326, epsg, always_xy=True).transform(west, north), -1)
        values = ground(epsg, x + 5 + 10 * np.arange(66), y - 5 - 10 * np.arange(66))
        items.append(item(tmp_path, str(epsg), np.stack([values] * 4), crs=f"EPSG:{epsg}", corner=(x, y)))
    area = gpd.GeoSeries([shapely.box(35.996, -0.004, 36.004, 0.004)], crs=4326).to_crs(3857)
    for crs in (None, 32636, 32737):
        cube = cubesr.open_sentinel2(items, bbox=area, crs=crs)
        assert len(json.loads(cube.stac_items.item())) == 4
        errors = np.abs(cube.red[0].values - ground(cube.rio.crs, cube.x, cube.y))
        assert np.median(errors) < 1e-4  # half a pixel off would be 3e-3
        assert errors.max() < 2e-3


def test_the_command_loads_and_masks_an_area(town, tmp_path):
    FRAME.set_geometry([shapely.Polygon(POLYGON.exterior.coords[:3])], crs=4326).to_crs(3857).to_file(
        tmp_path / "a.gpkg"
    )
    options = ["--area", str(tmp_path / "a.gpkg"), "--model", "bicubic", "--quiet"]
    assert main(["upscale", str(town), str(tmp_path / "a.zarr"), *options]) == 0
    red = xr.open_zarr(tmp_path / "a.zarr").red
    assert red.shape == (92, 80)
    assert 0.45 < red.isnull().mean() < 0.6
