"""The six 20 m bands, from every kind of source."""

import json
import shutil

import numpy as np
import odc.stac
import pandas as pd
import pytest
import stackstac
import xarray as xr
from affine import Affine
from helpers import BANDS, as_cube, write_raster
from odc.geo.geobox import GeoBox
from products import GROUND, KEYS, PLANTS, STORED, safe, same_ground

import cubesr
from cubesr.demo.catalog import Pass, write_cog, write_item
from cubesr.errors import InputError, SourceError

ROLES = ["rededge1", "rededge2", "rededge3", "nir08", "swir16", "swir22"]
NUMBERS = ["B05", "B06", "B07", "B8A", "B11", "B12"]
COARSE = np.random.default_rng(0).integers(500, 4000, (6, 16, 24), "uint16")
REPEATED = COARSE.repeat(2, 1).repeat(2, 2)


def check(cube, roles=ROLES):
    assert [name for name in cube if name != "scl"] == [*BANDS, *roles]
    assert same_ground(cube)
    for role in roles:
        assert cube[role].dtype == np.float32
        assert np.allclose(cube[role], REPEATED[ROLES.index(role)] / 1e4, atol=1e-6)


def make_item(folder, day=15, coarse=COARSE):
    time, bands = pd.Timestamp(f"2023-06-{day}T10:30Z"), None if coarse is None else coarse / 1e4
    return write_item(folder, Pass(f"day-{day}", time, GROUND, PLANTS[0], reflectance_20m=bands))


@pytest.mark.parametrize(
    ("name", "added", "keys"),
    [
        ("es-l2a_pb0511_flag-true", 0, [*BANDS, *ROLES]),
        ("es-c1_pb0511", 1000, [*BANDS, *ROLES]),
        ("es-v0_pb0400_flag-true", 0, [*KEYS, *NUMBERS]),
        ("pc-l2a_pb0511", 1000, [*KEYS, *NUMBERS]),
        ("cdse-l2a_pb0511", 1000, [*(f"{key}_10m" for key in KEYS), *(f"{key}_20m" for key in NUMBERS)]),
    ],
)
def test_real_items(real_data, tmp_path, name, added, keys):
    """Every other asset stays, and points at no file."""
    item = json.loads((real_data / "stac-items" / f"{name}.json").read_text()) | {"links": []}
    for key, asset in item["assets"].items():
        asset |= {"href": str(tmp_path / f"{key}.tif"), "alternate": {}}
    for key, values in zip(keys, [*STORED, *COARSE], strict=True):
        asset = item["assets"][key] | {"proj:shape": list(values.shape)}
        crs = asset.get("proj:code") or f"EPSG:{item['properties']['proj:epsg']}"
        grid = GeoBox(values.shape, Affine(*asset["proj:transform"][:6]), crs)
        write_cog(tmp_path / f"{key}.tif", values + added, grid)
        item["assets"][key] = asset
    check(cubesr.open_sentinel2([item], bands="all").drop_vars("scl").compute())


@pytest.mark.parametrize("engine", ["odc", "stackstac"])
def test_some_bands_by_any_name(tmp_path, engine):
    item = make_item(tmp_path)
    (tmp_path / "day-15/B05.tif").unlink()
    check(cubesr.open_sentinel2([item], bands=["SWIR2", "B8A", "B4"], engine=engine).compute(), ["nir08", "swir22"])
    check(cubesr.open_sentinel2([item], engine=engine).compute(), [])


def test_bands_that_are_unknown_or_missing(tmp_path):
    full, bare = make_item(tmp_path), make_item(tmp_path, 20, None)
    for wrong in (["B01"], ["B11", None], "ten"):
        with pytest.raises(InputError, match=r"bands= holds.*swir16 \(B11\)"):
            cubesr.open_sentinel2([full], bands=wrong)
    with pytest.raises(SourceError, match=r"No scene has.*swir16.*B11"):
        cubesr.open_sentinel2([bare], bands="B11")
    assert list(cubesr.open_sentinel2([bare], bands="all")) == [*BANDS, "scl"]
    with pytest.warns(UserWarning, match=r"day-20 lacks \['swir16'\]"):
        cube = cubesr.open_sentinel2([full, bare], bands=["B11"]).compute()
    assert same_ground(cube)
    assert cube.swir16.isnull().mean(["y", "x"]).values.tolist() == [0, 1]


def test_safe(tmp_path):
    product = safe(tmp_path, "20230615", "0509", STORED, coarse=dict(zip(NUMBERS, COARSE, strict=True)))
    check(cubesr.open_sentinel2(shutil.make_archive(product, "zip", tmp_path, product.name), bands="all").compute())
    next(product.rglob("*B05_20m.jp2")).write_text("damaged")
    check(cubesr.open_sentinel2(product, bands=["B11"]).compute(), ["swir16"])


@pytest.mark.parametrize(
    "files",
    [
        {f"20230615/{key}": (band[None], None) for key, band in zip(KEYS + NUMBERS, [*STORED, *COARSE], strict=True)},
        {f"20230615_{key}": (band[None], None) for key, band in zip(BANDS + ROLES, [*STORED, *COARSE], strict=True)},
        {"20230615_10m": (STORED, KEYS), "20230615_20m": (COARSE, NUMBERS)},
        {"20230615/visible": (STORED, KEYS), "20230615/others": (COARSE[::-1], NUMBERS[::-1])},
        {"20230615": (np.concatenate([REPEATED, STORED]), [key.replace("B0", "B") for key in NUMBERS + KEYS])},
    ],
)
def test_rasters(tmp_path, files):
    for name, (values, names) in files.items():
        write_raster(tmp_path / f"{name}.tif", values, 480 // values.shape[2], names=names)
    write_raster(tmp_path / "20230615_preview.tif", np.ones((3, 32, 48), "uint8"), 10)
    check(cubesr.open_sentinel2(tmp_path, bands="all").compute())
    check(cubesr.open_sentinel2(tmp_path, bands=["B11", "B04", "B08"]).compute(), ["swir16"])
    assert list(cubesr.open_sentinel2(tmp_path)) == BANDS


def test_floats_beside_integers_need_a_scale(tmp_path):
    write_raster(tmp_path / "20230615_10m.tif", STORED, 10, names=KEYS)
    write_raster(tmp_path / "20230615_20m.tif", COARSE.astype("float32"), 20, names=NUMBERS)
    with pytest.raises(SourceError, match="units may differ"):
        cubesr.open_sentinel2(tmp_path, bands="all")
    check(cubesr.open_sentinel2(tmp_path, bands="all", scale=1e-4).compute())


def test_a_list_is_the_order_only_of_a_file_without_names(tmp_path):
    values, order = np.concatenate([REPEATED[4:], STORED]), ["B11", "B12", *KEYS]
    write_raster(tmp_path / "20230615.tif", values, 10)
    write_raster(tmp_path / "20230620.tif", values[::-1], 10, names=order[::-1])
    check(cubesr.open_sentinel2(tmp_path, bands=order).compute(), ["swir16", "swir22"])
    check(cubesr.open_sentinel2(tmp_path / "20230615.tif", bands=[None, *order[1:]]).compute(), ["swir22"])
    for bands, message in [("all", "Which of the 6 bands"), (["B11"], "names 1 bands")]:
        with pytest.raises(SourceError, match=message):
            cubesr.open_sentinel2(tmp_path, bands=bands)


def test_netcdf_files_side_by_side_and_eopf(tmp_path):
    fine = as_cube(STORED[None] + 1000).rename(dict(zip(BANDS, KEYS, strict=True)))
    coarse = fine[["B02", "B03", "B04"]].coarsen(y=2, x=2).mean().astype("uint16").rio.write_crs(32631)
    layers = zip(["B01", *NUMBERS], [COARSE[0], *COARSE], strict=True)
    coarse = coarse.assign({key: (fine.B02.dims, band[None] + 1000) for key, band in layers})
    for band in (*fine.values(), *coarse.values()):
        band.attrs |= {"scale_factor": 1e-4, "add_offset": -0.1}
    fine.to_netcdf(tmp_path / "site_10m.nc")
    coarse.to_netcdf(tmp_path / "site_20m.nc")
    check(cubesr.open_sentinel2(tmp_path, bands="all").compute())
    groups = {"measurements/reflectance/r10m": fine, "measurements/reflectance/r20m": coarse}
    xr.DataTree.from_dict(groups | {"quality/mask/r20m": 0 * coarse}).to_zarr(tmp_path / "eopf.zarr", zarr_format=2)
    check(cubesr.open_sentinel2(tmp_path / "eopf.zarr", bands="all").compute())


def test_cubes_of_odc_stac_and_stackstac(tmp_path):
    item = make_item(tmp_path)
    loaded = odc.stac.load([item], resolution=10, chunks={}).sr.to_reflectance(items=[item])
    plain = item.to_dict(transform_hrefs=False)
    plain["properties"]["proj:epsg"] = 32631
    stacked = stackstac.stack([plain], KEYS + NUMBERS, resolution=10, snap_bounds=False).sr.to_reflectance()
    for cube in (loaded, stacked.to_dataset("band")):
        check(cube[KEYS + NUMBERS].rename(dict(zip(KEYS + NUMBERS, BANDS + ROLES, strict=True))).compute())


@pytest.mark.parametrize("saved", [False, True])
def test_swir_may_be_zero_over_snow_but_not_over_forest(tmp_path, saved):
    """Forest with no SWIR is the edge of a swath."""
    stored = np.concatenate([STORED, REPEATED[4:5]])
    stored[:, 0, 0], stored[:, 0, 2] = (1900, 2650, 3530, 1700, 0), (200, 400, 80, 3000, 0)
    if saved:
        cube = cubesr.open_sentinel2(write_raster(tmp_path / "20230615.tif", stored, 10), bands=[*KEYS, "B11"])
    else:
        cube = as_cube(stored[None]).assign(swir16=(("time", "y", "x"), stored[4:])).sr.to_reflectance(scale=1e-4)
    assert np.array_equal(cube.swir16[0, 0, [0, 2]], [0, np.nan], equal_nan=True)
    assert cube.red.notnull().all()
