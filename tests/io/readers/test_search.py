"""Finding items in each kind of source."""

import datetime as dt
import json
import logging
import re
import subprocess
import sys
import traceback

import numpy as np
import pystac
import pytest
from helpers import TARGET, item, pixels, texture

import cubesr
from cubesr import demo
from cubesr.errors import InputError, SourceError
from cubesr.io.readers import search


@pytest.fixture
def items(town):
    found = list(pystac.read_file(town).get_items(recursive=True))
    for scene in found:
        scene.make_asset_hrefs_absolute()
        scene.collection_id = "sentinel-2-l2a"
    return found


def test_every_kind_of_static_source_gives_the_same_cube(town, items, tmp_path):
    dicts = [scene.to_dict(transform_hrefs=False) for scene in items]
    collection = {"type": "FeatureCollection", "features": dicts}
    (tmp_path / "items.json").write_text(json.dumps(collection))
    expected = cubesr.open_sentinel2(town).compute()
    sources = [str(town), town.parent, pystac.read_file(town), items, iter(items[::-1]), pystac.ItemCollection(items)]
    for source in [*sources, dicts, collection, tmp_path / "items.json"]:
        assert cubesr.open_sentinel2(source).equals(expected)


def test_static_catalog_over_http(town):
    command = [sys.executable, "-u", "-m", "http.server", "0", "--bind", "127.0.0.1", "--directory", town.parent]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            url = re.search(r"http://[\d.:]+", server.stdout.readline())[0]
            assert cubesr.open_sentinel2(f"{url}/catalog.json").equals(cubesr.open_sentinel2(town))
        finally:
            server.kill()


def test_one_item_file_with_relative_hrefs(town):
    cube = cubesr.open_sentinel2(next(town.parent.glob("*0615/*.json")))
    assert cube.equals(cubesr.open_sentinel2(town).sel(time=TARGET))


def test_real_api_with_paging_and_filters(stac_api, items, town, monkeypatch):
    monkeypatch.setattr(search, "_PAGE_SIZE", 3)
    options = {"bbox": items[0].bbox, "datetime": "2023-06"}
    cube = cubesr.open_sentinel2(stac_api(items), **options)
    assert cube.sizes["time"] == 6
    assert cube.equals(cubesr.open_sentinel2(town, **options))


def test_api_needs_an_area_and_an_unambiguous_collection(stac_api, items):
    for scene, collection in zip(items, ["mine", "yours"] * 5, strict=True):
        scene.collection_id = collection
    url = stac_api(items)
    with pytest.raises(SourceError, match="bbox="):
        cubesr.open_sentinel2(url)
    with pytest.raises(SourceError, match=r"collection=.*mine"):
        cubesr.open_sentinel2(url, bbox=items[0].bbox)
    assert cubesr.open_sentinel2(url, bbox=items[0].bbox, collection="mine").sizes["time"] == 5
    with pytest.raises(SourceError, match=r"No items.*datetime='1999'"):
        cubesr.open_sentinel2(url, bbox=items[0].bbox, collection="mine", datetime="1999")


@pytest.mark.parametrize(
    ("provider", "collections"),
    [
        ("earth-search", ["sentinel-2-c1-l2a", "sentinel-2-l2a"]),
        ("planetary-computer", ["sentinel-2-l2a"]),
        ("copernicus", ["sentinel-2-l2a"]),
    ],
)
def test_providers_by_name_through_a_busy_mock(http_server, items, monkeypatch, provider, collections):
    searches = []

    def respond(method, path, body):
        if method == "GET":
            conforms = [f"https://api.stacspec.org/v1.0.0/{name}" for name in ("core", "item-search")]
            links = [{"rel": "search", "href": f"{url}/search", "type": "application/geo+json", "method": "POST"}]
            root = {"type": "Catalog", "id": "mock", "description": "", "stac_version": "1.0.0"}
            return 200, root | {"conformsTo": conforms, "links": links}
        searches.append(body)
        features = [scene.to_dict(transform_hrefs=False) for scene in items]
        return (429, {}) if len(searches) == 1 else (200, {"type": "FeatureCollection", "features": features})

    url = http_server(respond)
    monkeypatch.setitem(search.PROVIDERS, provider, url)
    assert cubesr.open_sentinel2(provider, bbox=items[0].bbox, datetime="2023").sizes["time"] == 10
    assert searches[-1]["collections"] == collections
    assert searches[-1]["datetime"].startswith("2023-01-01T00:00:00Z/2023-12-31T23:59:59")


@pytest.mark.parametrize(
    ("period", "count"),
    [
        ("2023", 10),
        ("2023-05", 3),
        (TARGET, 1),
        ("2023-06-10/2023-06-20", 3),
        ("2023-06-30/..", 2),
        ((None, dt.date(2023, 5, 26)), 2),
        ([np.datetime64("2023-06-15"), "2023-06-20T12:00+02:00"], 1),
    ],
)
def test_periods(town, period, count):
    assert cubesr.open_sentinel2(town, datetime=period).sizes["time"] == count


def test_cloud_cover_and_level_1c_are_left_out(tmp_path):
    items = [item(tmp_path, name, texture(8, 8) + day / 10, day=day) for day, name in enumerate(["a", "b", "c_L1C"])]
    items[0].properties["eo:cloud_cover"] = 80
    assert np.allclose(pixels(cubesr.open_sentinel2(items, max_cloud_cover=50))[:, 0], texture(8, 8) + 0.1, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bbox": (10, 10, 10.1, 10.1)}, SourceError, "No items.*bbox.*Widen"),
        ({"datetime": "2019"}, SourceError, "No items.*2019"),
        ({"bbox": (20.9, 105.7, 21.1, 106.0)}, InputError, "Longitude comes first"),
        ({"bbox": (1, 2, 3)}, InputError, "four numbers"),
        ({"bbox": (-10, 35, 30, 60)}, InputError, "limit is 600 km"),
        ({"datetime": "2024/2023"}, InputError, "ends before"),
        ({"datetime": "01/02/2023"}, InputError, "not a period"),
        ({"crs": "EPSG:4326"}, InputError, "not in metres"),
        ({"crs": "UTM please"}, InputError, "not a CRS"),
    ],
)
def test_bad_searches(town, options, error, message):
    with pytest.raises(error, match=message):
        cubesr.open_sentinel2(town, **options)


def test_unknown_source_lists_the_providers():
    with pytest.raises(SourceError, match="earth-search"):
        cubesr.open_sentinel2("earthsearch")


def test_failing_api_does_not_show_its_token(http_server, caplog):
    caplog.set_level(logging.DEBUG)
    url = http_server(lambda method, path, body: (404, {"asked": f"http://host{path}"})) + "/stac?key=SECRET"
    with pytest.raises(SourceError, match="Could not read STAC") as caught:
        cubesr.open_sentinel2(url, bbox=(0, 0, 1, 1))
    assert "SECRET" not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize("name", ["run #3", "what?x=1 [a] 100%"])
def test_folders_with_the_signs_of_urls(town, tmp_path, name):
    catalog = demo.make_catalog(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert cubesr.open_sentinel2(catalog.parent, datetime=TARGET).equals(cubesr.open_sentinel2(town, datetime=TARGET))


def test_item_files_by_pattern_and_list(town):
    expected = cubesr.open_sentinel2(town).stac_items
    for source in (f"{town.parent}/*/*.json", list(town.parent.glob("*/*.json"))):
        assert cubesr.open_sentinel2(source).stac_items.equals(expected)


def test_a_mistyped_item_is_not_passed_over(items, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(items[0].to_dict() | {"type": "feature", "links": []}))
    with pytest.raises(SourceError, match="type 'feature'"):
        cubesr.open_sentinel2(tmp_path / "a.json")
