"""Sentinel-2 from GeoTIFFs, SAFE products and NetCDF."""

import re
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
from helpers import BANDS, as_cube, no_computing, pixels, write_raster
from products import GROUND, KEYS, PLANTS, STORED, days, safe, same_ground
from pyproj import Transformer

import cubesr
from cubesr.cli import main
from cubesr.errors import InputError, ReadError, SourceError
from cubesr.io.readers import composite as reader


@pytest.mark.parametrize(
    "layout",
    [
        "S2B_31TCK_{day}_0_L2A/{key}.tif",
        "R{metres}m/T31TCK_{day}T103031_{key}_{metres}m.tif",
        "{key}/{day}.TIF",
        "Red Hill #2/green park {day}.{short}.tiff",
        "{day}_{colour}.tif",
    ],
)
def test_one_file_a_band(tmp_path, layout):
    for day, added in [("20230615", 1000), ("20210102", 0)]:
        layers = [*(STORED[:, None] + added), PLANTS, STORED[:1, ::2, ::2]]
        for key, colour, values in zip([*KEYS, "SCL", "B05"], [*BANDS, "scl", "red_edge"], layers, strict=True):
            metres = 480 // values.shape[2]
            name = layout.format(day=day, key=key, short=key.replace("0", ""), colour=colour, metres=metres)
            write_raster(tmp_path / name, values, metres)
    write_raster(tmp_path / "preview.tif", np.ones((3, 8, 8), "uint8"), 60)
    cube = cubesr.open_sentinel2(tmp_path)
    assert days(cube) == ["2021-01-02", "2023-06-15"]
    assert cube.rio.bounds() == (400_000, 4_999_680, 400_480, 5_000_000)
    assert same_ground(cube)
    assert (cube.scl == 4).all()


def test_a_folder_a_pattern_and_a_list_are_one_lazy_cube(tmp_path, monkeypatch):
    paths = [write_raster(tmp_path / f"2023-06-{day}.tif", STORED[::-1], 10, names=KEYS[::-1]) for day in (10, 15, 20)]
    write_raster(tmp_path / "cloud mask 2023-06-15 SCL.tif", PLANTS, 20)
    with no_computing(), monkeypatch.context() as patch:
        patch.setattr(reader, "read_file", None)
        cubes = [cubesr.open_sentinel2(source) for source in (tmp_path, f"{tmp_path}/*.tif", paths[::-1])]
    assert all(same_ground(cube) and cube.sizes["time"] == 3 for cube in cubes)
    assert cubes[0].scl[:, 0, 0].values.tolist() == [7, 4, 7]
    assert days(cubesr.open_sentinel2(tmp_path, datetime="2023-06-12/..")) == ["2023-06-15", "2023-06-20"]
    assert main(["upscale", *map(str, paths), str(tmp_path / "a.zarr"), "--model", "bicubic", "--quiet"]) == 0
    assert np.array_equal(pixels(xr.open_zarr(tmp_path / "a.zarr")), pixels(cubes[2].sr.upscale("bicubic")))


def test_tiles_whose_names_differ_by_a_separator_both_count(tmp_path):
    write_raster(tmp_path / "20230615_1_11.tif", STORED[..., :24], 10, names=KEYS)
    write_raster(tmp_path / "20230615_11_1.tif", STORED[..., 24:], 10, (400_240, 5_000_000), names=KEYS)
    assert same_ground(cubesr.open_sentinel2(tmp_path))


@pytest.mark.parametrize("engine", ["odc", "stackstac"])
@pytest.mark.parametrize("kind", ["reflectance", "float numbers", "marker", "declared", "tagged", "percent"])
def test_ways_of_storing(tmp_path, kind, engine):
    if engine == "stackstac":
        pytest.importorskip("stackstac")
    values, empty = {
        "reflectance": (GROUND.copy(), np.nan),
        "float numbers": (STORED.astype("f8"), 0),
        "marker": (STORED.astype("i2"), -9999),
        "percent": (GROUND * 100, 0),
    }.get(kind, (STORED + 1000, 0))
    values[:, :2] = empty
    with rasterio.open(path := write_raster(tmp_path / "scene.tif", values, 10, names=BANDS), "r+") as file:
        file.update_tags(PRODUCT_START_TIME="2023-06-15T10:30:31.024Z")
        if kind == "declared":
            file.scales, file.offsets = [1e-4] * 4, [-0.1] * 4
        for index in file.indexes if kind == "tagged" else []:
            file.update_tags(index, BOA_ADD_OFFSET="-1000")
    if kind == "percent":
        with pytest.raises(SourceError, match=r"neither reflectance.*scale="):
            cubesr.open_sentinel2(path).compute()
    cube = cubesr.open_sentinel2(path, scale=0.01 if kind == "percent" else None, engine=engine)
    assert cube.time == np.datetime64("2023-06-15T10:30:31")
    assert same_ground(cube, np.where(np.arange(32)[:, None] < 2, np.nan, GROUND))


@pytest.mark.parametrize(
    ("name", "values", "names", "message", "remedy"),
    [
        ("20230615.tif", STORED, None, "Which of the 4 bands.*bands=", {"bands": ["b4", "Green", "B02", "nir"]}),
        (
            "20230615.tif",
            np.tile(STORED, (2, 1, 1)),
            [f"b{n}" for n in range(1, 9)],
            "Which",
            {"bands": KEYS + [None] * 4},
        ),
        ("S2_N0509_20230615.tif", STORED + 1000, KEYS, "has_offset=", {"has_offset": True}),
        ("20230615_(Raw).tif", STORED * 5, KEYS, "scale=", {"scale": 2e-5}),
        ("20230615.tif", STORED * 8, KEYS, "neither reflectance", {"scale": 1 / 80_000}),
        ("20230615.tif", STORED // 20, KEYS, "neither reflectance", None),
        ("S2A_MSIL1C_20230615.tif", STORED, KEYS, "Level-1C", None),
        ("20230615.tif", STORED[:3], KEYS[:3], "lacks.*nir", None),
        ("20230615.tif", (STORED // 20).astype("u1"), BANDS, "uint8.*open_archive", None),
        ("20230615.tif", STORED[:, ::2, ::2], KEYS, "pixels of 20 m", None),
    ],
)
def test_what_a_file_leaves_open_is_asked_for(tmp_path, name, values, names, message, remedy):
    path = write_raster(tmp_path / name, values, 480 // values.shape[2], names=names)
    with pytest.raises(SourceError, match=message):
        cubesr.open_sentinel2(path).compute()
    assert remedy is None or same_ground(cubesr.open_sentinel2(path, **remedy))


def test_options_that_would_misread_are_refused(tmp_path, town):
    for number in range(2):
        write_raster(tmp_path / f"export 2024-01-05/{number}.tif", STORED, 10, names=KEYS)
    with pytest.raises(SourceError, match=r"same ground.*dates="):
        cubesr.open_sentinel2(tmp_path)
    with pytest.raises(SourceError, match="at odds"):
        cubesr.open_sentinel2(tmp_path, bands=[*BANDS[2::-1], None])
    with pytest.raises(InputError, match="must name"):
        cubesr.open_sentinel2(tmp_path, bands=[3, 2, 1, 0])
    with pytest.raises(InputError, match="describe files"):
        cubesr.open_sentinel2(town, scale=1e-4)


def zipped(product):
    archive = shutil.make_archive(product.with_suffix(""), "zip", product.parent, product.name)
    shutil.rmtree(product)
    return archive


def test_safe_products_zipped_or_not_with_twins_and_halves(tmp_path):
    bright, folder = STORED + 3000, tmp_path / "my #1 downloads"  # no pixel could tell the offset
    old = safe(folder, "20200305", "0214", bright)
    archive = zipped(safe(folder, "20230615", "0509", bright, rows=(0, 16)))
    safe(folder / "more", "20230615", "0509", bright, rows=(16, 32), part="2")
    safe(folder, "20230615", "0301", STORED, rows=(0, 16))
    cube = cubesr.open_sentinel2(folder)
    assert days(cube) == ["2020-03-05", "2023-06-15"]
    assert same_ground(cube, GROUND + 0.3)
    assert (cube.scl == 5).all()
    assert "N0301" not in cube.stac_items.values[1]
    for source in (old, old / "MTD_MSIL2A.xml", f"{folder}/*N0214*"):
        assert cubesr.open_sentinel2(source).red.equals(cube.red[:1])
    assert np.array_equal(cubesr.open_sentinel2(archive).red[0, :16], cube.red[1, :16])


def test_level_1c_and_broken_products_are_named(tmp_path):
    top = safe(tmp_path, "20230615", "0509", STORED, level="1C")
    with pytest.raises(SourceError, match=r"S2B_MSIL1C.* is Level-1C"):
        cubesr.open_sentinel2(top)
    with pytest.raises(SourceError, match=r"renamed\.zip is Level-1C"):
        cubesr.open_sentinel2(shutil.move(zipped(top), tmp_path / "renamed.zip"))
    (cut := tmp_path / "cut.zip").write_bytes((tmp_path / "renamed.zip").read_bytes()[:3000])
    with pytest.raises(SourceError, match=r"cut\.zip is damaged"):
        cubesr.open_sentinel2(cut)
    product = safe(tmp_path, "20230615", "0509", STORED)
    next(product.rglob("*B08_10m.jp2")).unlink()
    with pytest.raises(SourceError, match=r"lacks the band.*nir"):
        cubesr.open_sentinel2(product)
    (product / "MTD_MSIL2A.xml").unlink()
    with pytest.raises(SourceError, match="lacks MTD_MSIL2A"):
        cubesr.open_sentinel2(product)


@pytest.mark.parametrize("packed", [False, True])
def test_netcdf_in_any_order(tmp_path, packed):
    frames = np.stack([GROUND, GROUND[:, ::-1]])
    clean = as_cube(frames.copy())
    odd = (
        clean.rename(time="t", **dict(zip(BANDS, KEYS, strict=True))).isel(y=np.s_[::-1], t=[1, 0]).transpose("x", ...)
    )
    packing = {"dtype": "int16", "scale_factor": 1e-4, "add_offset": -0.1, "_FillValue": -1} if packed else {}
    for key in KEYS:
        odd[key].encoding |= packing
    odd.to_netcdf(tmp_path / "cube.nc", engine="scipy")
    cube = cubesr.open_sentinel2(tmp_path)
    assert all(np.array_equal(cube[dim], clean[dim]) for dim in clean.dims)
    assert np.allclose(pixels(cube), pixels(clean), atol=1e-6)


def test_real_files_as_found(real_data):
    pytest.importorskip("h5netcdf")
    found, flanders = real_data / "as-found", np.load(real_data / "sentinel2/flanders.npz")
    cube = cubesr.open_sentinel2(next(found.glob("*.nc")))
    assert (cube.rio.crs, cube.rio.bounds()) == ("EPSG:32631", (501_360, 5_629_040, 502_000, 5_629_680))
    assert days(cube) == flanders["time"].astype("M8[D]").astype(str).tolist()
    assert np.allclose(np.nan_to_num(pixels(cube.isel(time=np.s_[:9]))), flanders["rgbn"][:9].swapaxes(0, 1) / 1e4)

    with pytest.raises(SourceError, match="open_archive"):
        cubesr.open_sentinel2(found / "naip_nir_tagged_alpha.tif")
    with pytest.raises(SourceError, match=r"Which of the 12 bands.*bands=") as caught:
        cubesr.open_sentinel2(found / "Boadella_2020-06-21.tif")
    suggested = str(caught.value).partition("['")[2].partition("']")[0].split("', '")
    twelve = cubesr.open_sentinel2(found / "Boadella_2020-06-21.tif", bands=suggested).compute()
    assert (twelve.rio.crs, twelve.rio.resolution()) == ("EPSG:32631", (10, -10))
    four = cubesr.open_sentinel2(real_data / "sentinel2/boadella", datetime="2020-06")
    assert np.allclose(pixels(twelve), pixels(four), equal_nan=True)
    with rasterio.open(found / "Boadella_2020-06-21.tif") as file:
        x, y = np.meshgrid(twelve.x[20:-20:9], twelve.y[20:-20:9])
        nearest = file.read(8)[
            rasterio.transform.rowcol(
                file.transform, *Transformer.from_crs(32631, 4326, always_xy=True).transform(x.ravel(), y.ravel())
            )
        ]
    assert np.nanmedian(np.abs(twelve.nir.values[0, 20:-20:9, 20:-20:9].ravel() - nearest / 1e4)) < 0.005


def test_an_export_that_divided_the_scl_too(tmp_path):
    classes = np.random.default_rng(0).integers(1, 12, (1, 32, 48))
    path = write_raster(
        tmp_path / "20230615.tif", np.vstack([GROUND, classes / 1e4]).astype("f4"), 10, names=[*KEYS, "SCL"]
    )
    cube = cubesr.open_sentinel2(path)
    assert np.array_equal(cube.scl, classes)
    assert same_ground(cube)


def test_safe_with_geotiffs_and_heights_in_its_footprint(tmp_path):
    product = safe(tmp_path, "20230615", "0509", STORED)
    for image in list(product.rglob("*.jp2")):
        rasterio.shutil.copy(image, image.with_suffix(".tif"), driver="GTiff")
        image.unlink()
    start, ring, end = re.split("(?<=<EXT_POS_LIST>)|(?=</EXT_POS_LIST>)", (product / "MTD_MSIL2A.xml").read_text())
    points = re.findall(r"\S+ \S+", ring)
    for count in (1, 2):  # an odd and an even count of numbers
        (product / "MTD_MSIL2A.xml").write_text(
            start + " ".join(f"{p} 312.5" for p in points[:1] * count + points[1:]) + end
        )
        lat, lon = map(float, points[0].split())
        assert (
            cubesr.open_sentinel2(product, bbox=(lon + 0.001, lat - 0.002, lon + 0.002, lat - 0.001))
            .red.notnull()
            .all()
        )


@pytest.mark.parametrize(
    ("xml", "method"),
    [
        (b"<a>" + b"<b/>" * 2**23, zipfile.ZIP_DEFLATED),
        (b"<a/>", zipfile.ZIP_BZIP2),
        (b'<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', zipfile.ZIP_DEFLATED),
    ],
    ids=["huge", "bzip2", "entities"],
)
def test_a_small_zip_cannot_take_much_memory(tmp_path, xml, method):
    with zipfile.ZipFile(tmp_path / "small.zip", "w", method) as archive:
        archive.writestr("S2.SAFE/MTD_MSIL2A.xml", xml)
    opener = cubesr.open_sentinel2
    tracemalloc.start()
    with pytest.raises(SourceError, match=r"small\.zip.*(2,000,000 bytes|deflate)"):
        opener(tmp_path / "small.zip")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_maja_gives_its_corrected_bands_and_its_cloud_mask(tmp_path):
    stem, mask = "SENTINEL2A_20230615-104031-123_L2A_T31UFS_C_V3-1", np.zeros((1, 32, 48), "uint8")
    mask[0, 0, :3] = 0b11, 0b10_0001, 0b1_0000
    for key, band in zip(["B4", "B3", "B2", "B8"], STORED[:, None].astype("int16") + 3000, strict=True):
        write_raster(tmp_path / stem / f"{stem}_FRE_{key}.tif", band, 10)
        write_raster(tmp_path / stem / f"{stem}_SRE_{key}.tif", band + 50, 10)
    write_raster(tmp_path / stem / f"MASKS/{stem}_CLM_R1.tif", mask, 10)
    cube = cubesr.open_sentinel2(tmp_path)
    assert same_ground(cube, GROUND + 0.3)
    assert cube.scl[0, 0, :4].values.tolist() == [8, 3, 8, 7]


def test_force_calls_b08_broadnir(tmp_path):
    layers = np.vstack([STORED, STORED[3:] + 500]).astype("int16")
    path = write_raster(
        tmp_path / "20230615_LEVEL2_SEN2A_BOA.tif", layers, 10, names=["RED", "GREEN", "BLUE", "BROADNIR", "NIR"]
    )
    assert same_ground(cubesr.open_sentinel2(path))


def test_a_damaged_file_can_be_excluded(tmp_path):
    write_raster(tmp_path / "20230615.tif", STORED, 10, names=KEYS)
    (tmp_path / "20230620.tif").write_text("no raster")
    with pytest.raises(ReadError, match=r"20230620\.tif.*exclude="):
        cubesr.open_sentinel2(tmp_path)
    assert days(cubesr.open_sentinel2(tmp_path, exclude="20230620.tif")) == ["2023-06-15"]


@pytest.mark.parametrize("time", ["scalar", "in the name"])
def test_netcdf_of_one_date_that_we_saved(tmp_path, time):
    bright = as_cube(GROUND[None] + 0.3).isel(time=0, drop=time != "scalar").assign_coords(stac_items='["a"]')
    bright.to_netcdf(tmp_path / ("a.nc" if time == "scalar" else "20230615.nc"), engine="scipy")
    cube = cubesr.open_sentinel2(tmp_path)
    assert days(cube) == ["2023-06-15"]
    assert same_ground(cube, GROUND + 0.3)
