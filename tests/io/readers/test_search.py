"""Finding items in each kind of source."""

import datetime as dt
import json

import numpy as np
import pystac
import pytest
from helpers import TARGET, item, pixels, texture
from shapely.geometry import MultiPolygon, box, mapping

import cubesr
from cubesr.demo.catalog import write_catalog
from cubesr.demo.town import observe_town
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
    expected = cubesr.open_sentinel2(town).red.data.name  # it names all that the pixels depend on
    sources = [str(town), town.parent, pystac.read_file(town), items, iter(items[::-1]), pystac.ItemCollection(items)]
    for source in [*sources, dicts, collection, tmp_path / "items.json"]:
        assert cubesr.open_sentinel2(source).red.data.name == expected


def test_static_catalog_over_http(town, server):
    remote = cubesr.open_sentinel2(f"http://{server.host}{town}", datetime=TARGET)
    assert remote.equals(cubesr.open_sentinel2(town, datetime=TARGET))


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
def test_providers_by_name(http_server, items, monkeypatch, provider, collections):
    searches = []
    url = serve_api(http_server, lambda body: searches.append(body) or page_of(items))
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
        ({"datetime": "01/02/2023"}, InputError, "no date or period"),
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


@pytest.mark.parametrize("name", ["run #3", "what?x=1 [a] 100%"])
def test_folders_with_the_signs_of_urls(town, tmp_path, name):
    passes = [each for each in observe_town() if f"{each.time:%F}" == TARGET]
    catalog = write_catalog(tmp_path / name, passes, description="One pass")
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


def serve_api(http_server, search):
    """A STAC API whose ``search(body)`` gives the status and the page."""

    def respond(method, path, body):
        if method == "POST":
            return search(body)
        conforms = [f"https://api.stacspec.org/v1.0.0/{name}" for name in ("core", "item-search")]
        links = [{"rel": "search", "href": f"{url}/search", "type": "application/geo+json", "method": "POST"}]
        root = {"type": "Catalog", "id": "mock", "description": "", "stac_version": "1.0.0"}
        return 200, root | {"conformsTo": conforms, "links": links}

    url = http_server(respond)
    return url


def page_of(items, **more):
    return 200, {
        "type": "FeatureCollection",
        "features": [scene.to_dict(transform_hrefs=False) for scene in items],
    } | more


@pytest.mark.parametrize(("status", "times"), [(403, 5), (429, 9), (503, 4)])
def test_throttling_is_waited_out(http_server, items, status, times):
    refusals = [(status, {})] * times
    url = serve_api(http_server, lambda body: refusals.pop() if refusals else page_of(items))
    assert cubesr.open_sentinel2(url, bbox=items[0].bbox, collection="sentinel-2-l2a").sizes["time"] == 10


def test_pages_are_halved_until_they_fit(http_server, items, monkeypatch):
    def search_by_page_number(body):
        size, number = body["limit"], body.get("page", 0)
        if size > 2 and number:  # the later items are larger
            return 502, {}
        link = {"rel": "next", "href": f"{url}/search", "method": "POST", "body": body | {"page": number + 1}}
        return page_of(items[number * size :][:size], links=[link] * ((number + 1) * size < len(items)))

    monkeypatch.setattr(search, "_PAGE_SIZE", 8)
    url = serve_api(http_server, search_by_page_number)
    cube = cubesr.open_sentinel2(url, bbox=items[0].bbox, collection="sentinel-2-l2a")
    assert cube.red.data.name == cubesr.open_sentinel2(items, bbox=items[0].bbox).red.data.name


def test_an_area_across_the_antimeridian(http_server, tmp_path):
    scene, searches = item(tmp_path, "fiji", texture(64, 64), crs="EPSG:32760", corner=(819_500, 8_140_500)), []
    scene.collection_id, bbox = "s2", [179.999, -16.8, -179.999, -16.798]
    scene.geometry = mapping(MultiPolygon([box(179.99, -16.81, 180, -16.79), box(-180, -16.81, -179.99, -16.79)]))
    url = serve_api(http_server, lambda body: searches.append(body["bbox"]) or page_of([scene]))
    assert cubesr.open_sentinel2(url, bbox=bbox, collection="s2").red.notnull().all()
    assert np.allclose(searches, bbox)


def test_a_static_catalog_is_walked_only_where_its_extents_fit(server, items, tmp_path):
    near, always = list(items[0].bbox), [None, None]
    extents = {"here": (near, always), "far": ([9, 9, 10, 10], always), "old": (near, [None, "2019-01-01T00:00:00Z"])}
    for name, (bounds, period) in extents.items():
        for scene in items:
            (tmp_path / f"{name}-{scene.id}.json").write_text(json.dumps(scene.to_dict(transform_hrefs=False)))
        links = [{"rel": "item", "href": f"./{name}-{scene.id}.json"} for scene in items]
        extent = {"spatial": {"bbox": [bounds]}, "temporal": {"interval": [period]}}
        (tmp_path / f"{name}.json").write_text(json.dumps({"type": "Collection", "extent": extent, "links": links}))
    links = [{"rel": "child", "href": f"./{name}.json"} for name in extents]
    (tmp_path / "root.json").write_text(json.dumps({"type": "Catalog", "links": links}))
    server.follow(delay=0.05)
    assert (
        cubesr.open_sentinel2(f"http://{server.host}{tmp_path}/root.json", bbox=near, datetime="2023").sizes["time"]
        == 10
    )
    assert len(server.requests) == 1 + 3 + 10
    assert max(request["busy"] for request in server.requests) > 1
