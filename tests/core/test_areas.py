"""Areas in every form and CRS, across UTM zones and the equator."""

import json
import shutil
import traceback
import zipfile

import geopandas as gpd
import numpy as np
import pytest
import shapely
import xarray as xr
from helpers import as_cube, item, texture, write_raster
from odc.geo import BoundingBox, Geometry
from pyproj import Transformer

import cubesr
from cubesr.cli import main
from cubesr.core.area import get_lonlat_bounds, read_bounding_box, read_features, read_polygon, split_antimeridian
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


def kml_of(*folders):
    def placemark(shape):
        points = " ".join(f"{x},{y},0" for x, y in shapely.get_coordinates(shape))
        tags = f"<coordinates>{points}</coordinates>"
        ring = f"<Polygon><outerBoundaryIs><LinearRing>{tags}</LinearRing></outerBoundaryIs></Polygon>"
        return f"<Placemark>{ring if shape.area else f'<Point>{tags}</Point>'}</Placemark>"

    body = "".join(f"<Folder><name>Fields</name>{placemark(shape)}</Folder>" for shape in folders)
    return f'<?xml version="1.0"?><kml xmlns="http://www.opengis.net/kml/2.2"><Document>{body}</Document></kml>'


def test_zipped_shapefiles_and_kml_with_several_folders(tmp_path):
    (folder := tmp_path / "aoi" / "My area").mkdir(parents=True)
    FRAME.to_file(folder / "area.shp")
    FRAME.set_geometry([POLYGON.centroid], crs=4326).to_file(folder / "wells.shp")
    (folder / "._area.shp").write_bytes(b"a Mac's resource fork")
    halves = shapely.box(3.001, 55.043, 3.002, 55.045), shapely.box(3.002, 55.043, 3.004, 55.045)
    (tmp_path / "area.kml").write_text(kml := kml_of(halves[0], shapely.Point(9, 9), halves[1]))
    with zipfile.ZipFile(tmp_path / "area.kmz", "w") as archive:
        archive.writestr("doc.kml", kml)
    for path in (shutil.make_archive(tmp_path / "area", "zip", folder.parent), *tmp_path.glob("*.km?")):
        assert read_polygon(path).geom.equals(POLYGON)
    FRAME.to_file(folder / "other.shp")
    with pytest.raises(InputError, match=r"layers \['area', 'other'\]"):
        read_polygon(shutil.make_archive(tmp_path / "two", "zip", folder))
    assert read_polygon(gpd.read_file(tmp_path / "two.zip", layer="other")).geom.equals(POLYGON)


@pytest.mark.parametrize("name", ["area.kmz", "area.zip", "area.shp.zip"])
def test_a_small_zip_of_huge_xml_is_refused_unread(tmp_path, monkeypatch, name):
    with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("doc.kml", b"<a/>" * 10_000_000)
    monkeypatch.setattr(zipfile.ZipFile, "open", pytest.fail)
    with pytest.raises(InputError, match=r"expands to 40 MB.*limits are 32 MB"):
        read_polygon(tmp_path / name)


@pytest.mark.parametrize(
    "area",
    [
        "https://127.0.0.1/a.geojson?sig=SECRET",
        "https://user:SECRET@127.0.0.1/a.gpkg",
        "/vsicurl/http://127.0.0.1/a.zip?SECRET",
        "a.geojson?SECRET",
        ["https://127.0.0.1/a.geojson?SECRET"],
        {"type": "Feature", "geometry": POLYGON.__geo_interface__, "crs": {"properties": {"name": "x://h?k=SECRET"}}},
    ],
)
def test_errors_hold_no_token(area):
    with pytest.raises(InputError) as caught:
        read_polygon(area)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_areas_across_the_antimeridian():
    west, south, east, north = box = 179.998, -16.802, -179.999, -16.8
    whole = shapely.box(west, south, east + 360, north)
    halves = shapely.box(west, south, 180, north), shapely.box(-180, south, east, north)
    projected = gpd.GeoSeries([whole], crs=4326).to_crs(32760)
    x, y = Transformer.from_crs(4326, 32760, always_xy=True).transform(180, -16.801)
    steps = np.arange(-32, 32)
    utm = as_cube(texture(64, 64)[None]).assign_coords(x=x + 10 * steps, y=y - 10 * steps).rio.write_crs(32760)
    degrees = utm.assign_coords(x=(steps * 9.4e-5) % 360 - 180, y=-16.801 - 9e-5 * steps).rio.write_crs(4326)
    for area in (box, whole, shapely.MultiPolygon(halves), list(halves), shapely.box(*box), projected):
        assert get_lonlat_bounds(read_bounding_box(area)) == pytest.approx(whole.bounds, abs=1e-4)
        for cube in (utm, degrees):
            inside = cube.sr.upscale("bicubic", area=area).red.notnull()
            assert float(inside.sum()) * 2.5**2 == pytest.approx(projected.area[0], rel=0.2)
    east_only = utm.sr.upscale("bicubic", area=halves[1]).red.notnull()
    assert 0 < east_only.sum() == east_only.sel(x=slice(x - 20, None)).sum()
    assert split_antimeridian(whole).symmetric_difference(shapely.MultiPolygon(halves)).area < 1e-15
    assert read_polygon(shapely.box(-179, -80, 179, 80)).geom.bounds == (-179, -80, 179, 80)
