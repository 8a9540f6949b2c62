"""``open_landsat`` on products as USGS, STAC providers and Earth Engine give them."""

import json
import tarfile
from datetime import UTC, datetime

import numpy as np
import odc.stac
import pystac
import pytest
import rasterio
import xarray as xr
from affine import Affine
from helpers import no_computing, pixels
from odc.geo.geobox import GeoBox

import cubesr
from cubesr.demo.catalog import write_cog
from cubesr.errors import InputError, SourceError
from cubesr.io.readers import landsat
from cubesr.io.readers.scene import Scene

OLI, TM = "LC08_L2SP_010067_20150710_20200908_02_T1", "LT05_L2SP_010067_19950703_20200912_02_T1"
ETM = "LE07_L2SP_010067_20050706_20200914_02_T1"
# In Peru, which USGS puts in the northern zone.
GRID = GeoBox((24, 32), Affine(30, 0, 416_685, 0, -30, -1_014_285), "EPSG:32617")
CLEAR = 21824
STORED = {n: (8000 + 1000 * n + np.arange(24 * 32).reshape(24, 32)).astype("uint16") for n in range(1, 8)}
NUMBERS = {OLI: [4, 3, 2, 5], TM: [3, 2, 1, 4], ETM: [3, 2, 1, 4]}


def reflectance(numbers):
    return np.stack([STORED[n] * 0.0000275 - 0.2 for n in numbers])


def assert_shows(cube, numbers, step=0):
    np.testing.assert_allclose(pixels(cube)[:, step], reflectance(numbers), atol=1e-6)


def list_layers(name):
    bands = {f"SR_B{n}": values for n, values in STORED.items() if n != 6 or name.startswith("LC")}
    flags = {"QA_PIXEL": np.full(GRID.shape.yx, CLEAR, "uint16"), "QA_RADSAT": np.zeros(GRID.shape.yx, "uint16")}
    return bands | flags | {"ST_B10" if name.startswith("LC") else "ST_B6": STORED[1] + 30_000}


def write_product(folder, name, **layers):
    for key, values in (list_layers(name) | layers).items():
        write_cog(folder / name / f"{name}_{key}.TIF", values, GRID)
    return folder / name


def write_export(path, layers, dtype="uint16", named=True, grid=GRID):
    with rasterio.open(
        path, "w", "GTiff", grid.width, grid.height, len(layers), str(grid.crs), grid.transform, dtype
    ) as f:
        f.write(np.array(list(layers.values()), dtype))
        f.descriptions = list(layers) if named else [""] * len(layers)
    return path


def make_item(folder, name):
    """As Planetary Computer's, whose id lacks the day of processing and whose grid is on the item."""
    keys = dict(
        zip(["red", "green", "blue", "nir08"], (f"SR_B{n}" for n in NUMBERS.get(name, [4, 3, 2, 5])), strict=True)
    )
    keys |= {"qa_pixel": "QA_PIXEL", "qa_radsat": "QA_RADSAT", "swir22": "SR_B7"}
    product, parts = write_product(folder, name), name.split("_")
    assets = {key: pystac.Asset(str(product / f"{name}_{layer}.TIF")) for key, layer in keys.items()}
    properties = {"proj:epsg": 32617, "proj:shape": list(GRID.shape.yx), "proj:transform": list(GRID.transform)[:6]}
    outline, time = GRID.footprint(4326), datetime.strptime(f"{parts[3]}15", "%Y%m%d%H").replace(tzinfo=UTC)
    item_id = "_".join(parts[:4] + parts[5:])
    return pystac.Item(item_id, outline.json, list(outline.boundingbox), time, properties, assets=assets)


def test_folders_and_bundles_of_each_mission(tmp_path):
    write_product(tmp_path / "in", OLI)
    for name, ending, mode in [(TM, "tar", "w"), (ETM, "tar.gz", "w:gz")]:
        with tarfile.open(tmp_path / "in" / f"{name}.{ending}", mode) as bundle:
            bundle.add(write_product(tmp_path, name), ".")
    with no_computing():
        cube = cubesr.open_landsat(tmp_path / "in", bands="all")
    assert list(cube) == ["red", "green", "blue", "nir", "swir16", "swir22", "scl"]
    assert cube.odc.geobox == GRID
    assert np.datetime_as_string(cube.time, "D").tolist() == ["1995-07-03", "2005-07-06", "2015-07-10"]
    for step, name in enumerate([TM, ETM, OLI]):
        assert_shows(cube, NUMBERS[name], step)
    np.testing.assert_allclose(cube.swir16, reflectance([5, 5, 6]), atol=1e-6)
    assert cubesr.open_landsat(tmp_path / "in", exclude="LE07*", datetime="2000/2020").sizes["time"] == 1


def test_quality_bits_and_stripes(tmp_path):
    flags, saturated, red = np.full((24, 32), 5440, "uint16"), np.zeros((24, 32), "uint16"), STORED[3].copy()
    # The product guide's values for fill, dilated cloud, cloud, shadow, snow and water.
    flags[0, :6] = 1, 5442, 5896, 7440, 13664, 5504
    saturated[1, :4] = 1 << 0, 1 << 3, 1 << 4, 1 << 9  # blue, nir, swir16, and a dropped pixel
    saturated[0, 2] = 1
    red[10:13] = 0
    cube = cubesr.open_landsat(write_product(tmp_path, ETM, QA_PIXEL=flags, QA_RADSAT=saturated, SR_B3=red))
    assert cube.scl[0, :2, :6].values.tolist() == [[0, 8, 8, 3, 11, 7], [1, 1, 7, 1, 7, 7]]
    assert np.array_equal(cube.red[0].isnull(), red == 0)


@pytest.mark.parametrize("engine", ["odc", "stackstac"])
def test_items_through_a_server(tmp_path, server, engine):
    items = [server.publish(make_item(tmp_path, name)) for name in (TM, OLI)]
    cube = cubesr.open_landsat(items, bands=["swir22"], engine=engine)
    assert not server.requests
    assert cube.odc.geobox == GRID
    assert_shows(cube, NUMBERS[TM])
    assert_shows(cube, NUMBERS[OLI], 1)
    np.testing.assert_allclose(cube.swir22, reflectance([7, 7]), atol=1e-6)
    assert (cube.scl == 7).all()


@pytest.mark.parametrize("options", [{}, {"chunks": {}, "dtype": "float32"}], ids=["in memory", "lazy floats"])
def test_a_cube_of_odc_stac_is_translated(tmp_path, options):
    item = make_item(tmp_path, OLI)
    flags, red = np.full((24, 32), CLEAR, "uint16"), STORED[4].copy()
    flags[:6], red[20:] = 22280, 0
    write_product(tmp_path, OLI, QA_PIXEL=flags, SR_B4=red)
    loaded, opened = odc.stac.load([item], geobox=GRID, **options), cubesr.open_landsat([item], bands=["swir22"])
    with no_computing():
        translated = landsat.translate_landsat(loaded)
    assert set(translated) == set(opened)
    np.testing.assert_allclose(pixels(translated)[..., :20, :], pixels(opened)[..., :20, :], atol=1e-6)
    assert np.array_equal(translated.red[0].isnull(), red == 0)
    assert np.array_equal(translated.scl[0] == 8, flags != CLEAR)


def test_a_cube_with_numbered_bands_must_tell_its_mission():
    cube = xr.Dataset({name: (("y", "x"), values) for name, values in list_layers(TM).items()})
    np.testing.assert_allclose(landsat.translate_landsat(cube).red, reflectance([3])[0], atol=1e-6)
    with pytest.raises(InputError, match="Rename them"):
        landsat.translate_landsat(cube.drop_vars("ST_B6"))


def test_usgs_items_are_read_from_their_bucket(tmp_path):
    item = make_item(tmp_path, TM)
    for asset in item.assets.values():
        asset.extra_fields["alternate"] = {"s3": {"href": asset.href}}
        asset.href = "https://landsatlook.usgs.gov/data/absent.TIF"
    # Judged before any pixel is read, so that a mistake asks nothing of USGS.
    scene = landsat._parse_item(item, Scene(item.id, item.datetime, {}), {})
    assert {asset.href for asset in scene.assets.values()} == {
        asset.extra_fields["alternate"]["s3"]["href"] for asset in item.assets.values()
    }


def test_a_southern_zone_keeps_the_pixels(tmp_path):
    cube = cubesr.open_landsat(write_product(tmp_path, OLI), crs=32717)
    assert cube.rio.transform() * (0, 0) == (416_685, 10_000_000 - 1_014_285)
    assert_shows(cube, NUMBERS[OLI])


def test_an_export_in_degrees_gets_landsat_s_grid(tmp_path):
    degrees = GRID.to_crs(4326, resolution=30 / 111_319.5)
    layers = {name: np.full(degrees.shape.yx, 10_000) for name in ("SR_B2", "SR_B3", "SR_B4", "SR_B5")}
    cube = cubesr.open_landsat(write_export(tmp_path / "LC08_010067_20150710.tif", layers, grid=degrees))
    assert cube.rio.crs == "EPSG:32617"
    assert np.mod(cube.rio.transform() * (0, 0), 30).tolist() == [15, 15]
    assert cube.red.median(["y", "x"]).values == pytest.approx(0.075, abs=1e-6)


@pytest.mark.parametrize(("name", "dtype"), [(OLI, "uint16"), (TM, "float32")])
@pytest.mark.parametrize("scaled", [False, True])
def test_an_export_tells_its_mission_by_its_bands_and_its_unit_by_its_pixels(tmp_path, name, dtype, scaled):
    layers = list_layers(name)
    layers |= {key: values * 2.75e-5 - 0.2 for key, values in layers.items() if scaled and key.startswith("SR_B")}
    cube = cubesr.open_landsat(write_export(tmp_path / "site_2010-07-01.tif", layers, "float64" if scaled else dtype))
    assert_shows(cube, NUMBERS[name])
    assert (cube.scl == 7).all()


def test_an_export_in_tiles(tmp_path):
    for left in (0, 16):
        layers = {key: values[:, left : left + 16] for key, values in list_layers(OLI).items()}
        write_export(tmp_path / f"site_20150710-0000000000-{left:010}.tif", layers, grid=GRID[:, left : left + 16])
    cube = cubesr.open_landsat(tmp_path)
    assert_shows(cube, NUMBERS[OLI])
    assert (cube.scl == 7).all()


def test_an_export_of_several_dates_in_one_file(tmp_path):
    images = {"LT05_010067_19950703": TM, "LC08_010067_20150710": OLI}
    layers = {f"{image}_{key}": values for image, name in images.items() for key, values in list_layers(name).items()}
    cube = cubesr.open_landsat(write_export(tmp_path / "stack.tif", layers))
    assert_shows(cube, NUMBERS[TM])
    assert_shows(cube, NUMBERS[OLI], 1)


@pytest.mark.parametrize("prefix", ["", "download."])
def test_one_file_a_band_and_a_folder_a_date(tmp_path, prefix):
    for key, values in list_layers(TM).items():
        write_cog(tmp_path / "LT05_19950703" / f"{prefix}{key}.tif", values, GRID)
    assert_shows(cubesr.open_landsat(tmp_path), NUMBERS[TM])


@pytest.mark.parametrize(
    ("name", "named", "factor", "message", "advice"),
    [
        ("a_20150710", True, None, "Which Landsat", {"mission": 8}),
        ("LC08", True, None, "When was", {"dates": "2015-07-10"}),
        ("LC08_20150710", False, None, "Which of the 4", {"bands": ["blue", "green", "red", "nir"]}),
        ("LC08_20150710", False, None, "Which of the 4", {"bands": ["SR_B2", "SR_B3", "SR_B4", "SR_B5"]}),
        ("LC08_20150710", True, 1e4, "neither reflectance", {"scale": 1e-4}),
    ],
)
def test_a_doubtful_export_is_refused_with_advice_that_works(tmp_path, name, named, factor, message, advice):
    layers = {f"SR_B{n}": reflectance([n])[0] * factor if factor else STORED[n] for n in (2, 3, 4, 5)}
    path = write_export(tmp_path / f"{name}.tif", layers, "float32", named)
    with pytest.raises(SourceError, match=f"{message}.*{next(iter(advice))}="):
        cubesr.open_landsat(path)
    assert_shows(cubesr.open_landsat(path, **advice), NUMBERS[OLI])


@pytest.mark.parametrize(
    ("name", "product"),
    [
        ("LC08_L1TP_010067_20160710_20200908_02_T1", "Level-1"),
        ("LC08_L1TP_010067_20160710_20170908_01_T1", "Collection 1"),
    ],
)
def test_other_products_are_refused_by_name(tmp_path, name, product):
    item = make_item(tmp_path, name)
    for source in (item, tmp_path / name):
        with pytest.raises(SourceError, match=f"LC08_L1TP.* is {product}"):
            cubesr.open_landsat(source)
    for source in ([item, make_item(tmp_path, OLI)], tmp_path):
        with pytest.warns(UserWarning, match=f"left out.* is {product}"):
            cube = cubesr.open_landsat(source)
        assert cube.sizes["time"] == len(json.loads(cube.skipped_items)) == 1


@pytest.mark.parametrize(("mask", "product"), [("QA_PIXEL", "Level-1"), ("pixel_qa", "Collection 1")])
def test_exports_of_other_products_are_refused_by_their_bands(tmp_path, mask, product):
    path = write_export(tmp_path / "LC08_20150710.tif", dict.fromkeys(["B2", "B3", "B4", "B5", mask], STORED[1]))
    with pytest.raises(SourceError, match=product):
        cubesr.open_landsat(path)


def test_tier_2_gives_way_to_tier_1_and_a_product_to_its_reprocessing(tmp_path):
    poor = TM.replace("_T1", "_T2")
    assert_shows(cubesr.open_landsat(write_product(tmp_path, poor)), NUMBERS[TM])
    write_product(tmp_path, OLI)
    write_product(tmp_path, OLI.replace("20200908", "20190101"), SR_B4=STORED[1])
    cube = cubesr.open_landsat(tmp_path)
    assert list(json.loads(cube.skipped_items)) == [poor]
    assert_shows(cube, NUMBERS[OLI])
    assert cubesr.open_landsat(tmp_path, keep_tier2=True).sizes["time"] == 2


def test_a_bundle_that_was_cut_short_is_named(tmp_path):
    with tarfile.open(path := tmp_path / f"{TM}.tar", "w") as bundle:
        bundle.add(write_product(tmp_path, TM), ".")
    path.write_bytes(path.read_bytes()[:6000])
    with pytest.raises(SourceError, match=TM):
        cubesr.open_landsat(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mission": 6}, "mission=6"),
        ({"bands": "swir16"}, "list of names"),
        ({"bands": ["rededge1"]}, "rededge1"),
        ({"bands": ["SR_B5"]}, "another band on Landsat 8"),
        ({"max_cloud_cover": 10}, "select STAC items"),
    ],
)
def test_bad_options(tmp_path, options, message):
    for name in (TM, OLI):
        write_product(tmp_path, name)
    with pytest.raises(InputError, match=message):
        cubesr.open_landsat(tmp_path, **options)


def test_sentinel2_is_no_landsat(town):
    with pytest.raises(SourceError, match="No item or file is Landsat"):
        cubesr.open_landsat(town)
