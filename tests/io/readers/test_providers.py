"""Real items of real providers, pointed at local COGs."""

import json

import numpy as np
import pytest
import xarray as xr
from affine import Affine
from helpers import BANDS, pixels
from odc.geo import BoundingBox
from odc.geo.geobox import GeoBox

import cubesr
from cubesr.demo.catalog import write_cog
from cubesr.errors import SourceError

# The keys of red, green, blue, nir and the SCL.
LAYOUTS = [
    ("red", "green", "blue", "nir", "scl"),
    ("B04", "B03", "B02", "B08", "SCL"),
    ("B04_10m", "B03_10m", "B02_10m", "B08_10m", "SCL_20m"),
]
REFLECTANCE = np.array([0.04, 0.07, 0.03, 0.35])


def localised(real_data, folder, name, added, *, reflectance=REFLECTANCE, scl=4):
    """A real item whose assets are cut to 32 px and store ``reflectance`` plus ``added``."""
    item = json.loads((real_data / "stac-items" / f"{name}.json").read_text())
    keys = next(keys for keys in LAYOUTS if keys[0] in item["assets"])
    for key, value in zip(keys, [*(np.round(reflectance * 10_000) + added), scl], strict=True):
        asset = item["assets"][key]
        values = np.full((16, 16), value, "uint8") if key == keys[4] else np.full((32, 32), value, "uint16")
        values[:2, :2] = 0
        crs = asset.get("proj:code") or f"EPSG:{item['properties']['proj:epsg']}"
        path = folder / name / f"{key}.tif"
        write_cog(path, values, GeoBox(values.shape, Affine(*asset["proj:transform"][:6]), crs))
        asset |= {"href": str(path), "proj:shape": list(values.shape)}
    item["links"] = [{"rel": "self", "href": "http://127.0.0.1:9/item.json"}]
    item["assets"] = {key: item["assets"][key] for key in keys}
    return item


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("es-l2a_pb0214_flag-false", 0),
        ("es-l2a_pb0500_flag-true_reprocessed", 0),
        ("es-l2a_pb0511_flag-true", 0),
        ("es-v0_pb0400_flag-true", 0),
        ("es-c1_pb0510", 1000),
        ("es-c1_pb0511", 1000),
        ("pc-l2a_pb0212", 0),
        ("pc-l2a_pb0400", 1000),
        ("pc-l2a_pb0511", 1000),
        ("cdse-l2a_pb0500_2020", 1000),
        ("cdse-l2a_pb0511", 1000),
        ("deafrica-c1_pb0510", 1000),
    ],
)
def test_reflectance_and_grid(real_data, tmp_path, name, added):
    item = localised(real_data, tmp_path, name, added)
    cube = cubesr.open_sentinel2([item]).compute()
    assert np.allclose(pixels(cube)[:, 0, 10, 10], REFLECTANCE, atol=1e-6)
    assert np.isnan(pixels(cube)[:, 0, :2, :2]).all()
    assert cube.scl[0, 10, 10] == 4
    assert cube.rio.transform() == Affine(*next(iter(item["assets"].values()))["proj:transform"][:6])
    assert cube.red.shape == (1, 32, 32)
    assert [cube[band].dtype for band in BANDS] == [np.float32] * 4


@pytest.mark.parametrize("order", [1, -1])
def test_reprocessed_twin_wins(real_data, tmp_path, order):
    old = localised(real_data, tmp_path, "es-l2a_pb0214_flag-false", 0, reflectance=REFLECTANCE + 0.02)
    new = localised(real_data, tmp_path, "es-l2a_pb0500_flag-true_reprocessed", 0)
    cube = cubesr.open_sentinel2([old, new][::order])
    assert [json.loads(day) for day in cube.stac_items.values] == [[new["id"]]]
    assert np.allclose(pixels(cube)[:, 0, 10, 10], REFLECTANCE)


def undecidable(real_data, folder, added, **options):
    item = localised(real_data, folder, "es-l2a_pb0511_flag-true", added, **options)
    item["properties"]["earthsearch:boa_offset_applied"] = False
    return item


@pytest.mark.parametrize("added", [0, 1000])
def test_pixels_settle_what_metadata_cannot(real_data, tmp_path, added):
    cube = cubesr.open_sentinel2([undecidable(real_data, tmp_path, added)])
    assert np.allclose(pixels(cube)[:, 0, 10, 10], REFLECTANCE)


def test_undecidable_desert_is_refused_until_told(real_data, tmp_path):
    item = undecidable(real_data, tmp_path, 0, reflectance=REFLECTANCE + 0.3, scl=5)
    with pytest.raises(SourceError, match=f"{item['id']}.*has_offset"):
        cubesr.open_sentinel2([item]).compute()
    told = cubesr.open_sentinel2([item], has_offset={item["id"]: False})
    assert np.allclose(pixels(told)[:, 0, 10, 10], REFLECTANCE + 0.3)


def test_collection_1_twin_is_preferred_to_an_undecidable_item(real_data, tmp_path):
    twin = localised(real_data, tmp_path, "es-c1_pb0511", 1000)
    cube = cubesr.open_sentinel2([undecidable(real_data, tmp_path, 0), twin])
    assert json.loads(cube.stac_items.item()) == [twin["id"]]


@pytest.mark.parametrize(
    ("name", "message"),
    [("pc-naip_060cm", "Level-2A"), ("maxar_eoapi", "Level-2A")],
)
def test_other_items_are_refused(real_data, name, message):
    with pytest.raises(SourceError, match=message):
        cubesr.open_sentinel2(real_data / "stac-items" / f"{name}.json")


@pytest.mark.parametrize("pattern", ["es-*", "pc-l2a*", "cdse-*", "deafrica-*", "eopf-*"])
def test_whole_items_open_without_a_read(real_data, pattern, monkeypatch):
    monkeypatch.setattr("cubesr.io.readers.assets.read_with_retries", None)
    for path in (real_data / "stac-items").glob(pattern):
        assert list(cubesr.open_sentinel2(path)) == [*BANDS, "scl"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("over_http", [False, True])
def test_eopf_zarr(real_data, tmp_path, server, over_http):
    item = json.loads((real_data / "stac-items/eopf-zarr_pb0511.json").read_text()) | {"links": []}
    item["assets"] = {key: item["assets"][key] for key in LAYOUTS[2]}
    stored = np.random.default_rng(0).integers(1100, 5000, (4, 32, 32), dtype="uint16")
    for asset, values in zip(item["assets"].values(), [*stored, np.full((16, 16), 4, "uint8")], strict=True):
        group, _, name = asset["href"].partition(".zarr/")[2].rpartition("/")
        centres = 320 // len(values) * np.arange(len(values)) + 160 // len(values)
        band = xr.Dataset({name: (("y", "x"), values)}, {"y": 4_950_000 - centres, "x": 550_000 + centres})
        band.to_zarr(tmp_path / "a.zarr", group=group, mode="a", zarr_format=2)
        asset["href"] = f"http://{server.host}" * over_http + f"{tmp_path}/a.zarr/{group}/{name}"
    cube = cubesr.open_sentinel2([item], bbox=BoundingBox(550_040, 4_949_700, 550_300, 4_949_980, "EPSG:32632"))
    assert np.allclose(pixels(cube)[:, 0], stored[:, 2:30, 4:30] / 1e4 - 0.1, atol=1e-6)
    assert (cube.scl == 4).all()
