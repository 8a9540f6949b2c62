"""Sentinel-2 and orthophotos as other tools save them, and the advice of the errors that they give."""

import shutil
import zipfile

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
from helpers import BANDS, as_cube, item, pixels, write_raster
from products import GROUND, KEYS, PLANTS, STORED, days, safe, same_ground

import cubesr
from cubesr.cli import main
from cubesr.errors import InputError, SourceError

pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:Consolidated|The data type"
)
BRIGHT = STORED + 3000  # no pixel could tell the offset
TWICE = np.vstack([STORED, STORED[:, ::-1]])
DAYS = ["2023-06-10", "2023-06-15"]
DEGREE = 8.983e-5


def save(path, values=STORED, names=KEYS, pixel=10, tags=None, **place):
    write_raster(path, values, pixel, names=names, **place)
    with rasterio.open(path, "r+") as file:
        file.update_tags(**tags or {})
    return path


def save_bands(folder, pattern, values=STORED, keys=KEYS):
    for key, band in zip(keys, values, strict=True):
        write_raster(folder / pattern.format(key), band.reshape(-1, *band.shape[-2:]), 10)
    return folder


def is_series(cube):
    return days(cube) == DAYS and np.allclose(pixels(cube), np.stack([GROUND, GROUND[:, ::-1]], 1), atol=1e-6)


@pytest.mark.parametrize("pattern", ["{day}T104031_{day}T104500_T31UFS_{key}", "{key}_{day}", "S2 {day} {colour}"])
def test_dates_in_the_names_of_bands(tmp_path, pattern):
    pairs = list(zip(KEYS, BANDS, strict=True))
    names = [pattern.format(day=day, key=k, colour=c) for day in ("20230610", "20230615") for k, c in pairs]
    assert is_series(cubesr.open_sentinel2(save(tmp_path / "export_2024-01-05.tif", TWICE, names)))


def test_one_file_a_band_with_its_dates_as_bands(tmp_path):
    for index, key in enumerate(KEYS):
        save(tmp_path / f"stack_{key}.tif", TWICE[index::4], DAYS)
    assert is_series(cubesr.open_sentinel2(tmp_path))


def test_a_series_without_dates_takes_a_list(tmp_path, capsys):
    path = save(tmp_path / "stack.tif", TWICE, [f"{step}_{key}" for step in range(2) for key in KEYS])
    assert main(["upscale", str(path), "a.zarr", "--dry-run"]) == 1
    assert "--dates 2021-06-15,2021-06-20" in capsys.readouterr().err
    assert main(["upscale", str(path), str(tmp_path / "a.zarr"), "--model", "bicubic", "--dates", ",".join(DAYS)]) == 0
    assert is_series(cubesr.open_sentinel2(path, dates=DAYS))
    with pytest.raises(InputError, match=r"1 date.*2 image"):
        cubesr.open_sentinel2(path, dates=DAYS[0])


@pytest.mark.parametrize(
    "names",
    [
        KEYS * 2,
        [f"{key}_{kind}" for kind in ("median", "stdDev") for key in KEYS],
        [f"20230615_{kind}_{key}" for kind in ("FRE", "SRE") for key in KEYS],
    ],
)
def test_bands_whose_names_collide_are_refused(tmp_path, names):
    path = save(tmp_path / "20230615.tif", TWICE, names)
    with pytest.raises(SourceError, match="bands="):
        cubesr.open_sentinel2(path)
    assert same_ground(cubesr.open_sentinel2(path, bands=[None] * 4 + KEYS), GROUND[:, ::-1])


def test_files_whose_names_collide_are_refused(tmp_path):
    save_bands(tmp_path, "20230615_{}.tif")
    write_raster(tmp_path / "20230615_B4.tif", BRIGHT[:1], 10)
    with pytest.raises(SourceError, match=r"both give.*red.*exclude="):
        cubesr.open_sentinel2(tmp_path)
    assert same_ground(cubesr.open_sentinel2(tmp_path, exclude="20230615_B4.tif"))


@pytest.mark.parametrize("names", [["BROADNIR", "NIR"], ["nir", "nir08"], ["nir_1", "nir_2"]])
def test_files_of_the_broad_and_the_narrow_infrared(tmp_path, names):
    save_bands(tmp_path, "20230615_nbart_{}.tif", [*STORED, BRIGHT[3]], [*BANDS[:3], *names])
    assert same_ground(cubesr.open_sentinel2(tmp_path))


@pytest.mark.parametrize(
    "layout",
    [
        "2023/6/15/0/R10m/{}.tif",
        "year=2023/month=06/day=15/{}.tif",
        "2023-06/15/{}.tif",
        "{0}/20230615_{0}.tif",
        "S30.T31UFS.2023166T103031.v2.0.{}.tif",
    ],
)
def test_dates_and_bands_as_folders(tmp_path, layout):
    cube = cubesr.open_sentinel2(save_bands(tmp_path, layout))
    assert days(cube) == ["2023-06-15"]
    assert same_ground(cube)


def test_files_of_one_name_get_their_dates_by_folder(tmp_path):
    for folder, values in (("a", TWICE[:4]), ("b", TWICE[4:])):
        save(tmp_path / folder / "response.tiff", values)
    with pytest.raises(SourceError, match=r"dates=\{'a/response.tiff'"):
        cubesr.open_sentinel2(tmp_path)
    assert is_series(cubesr.open_sentinel2(tmp_path, dates={"a/response.tiff": DAYS[0], "b/response.tiff": DAYS[1]}))


def test_files_of_other_bands_and_of_products_are_passed_over(tmp_path):
    save(tmp_path / "20230615.tif", names=[f"{number}_{key}" for number, key in enumerate(KEYS)])
    save(tmp_path / "20230610_20m.tif", STORED[:, ::2, ::2], ["B5", "B6", "B7", "B11"], 20)
    save(tmp_path / "indexes.tif", GROUND[:2], ["ndvi", "ndwi"])
    save(tmp_path / "masks_20230615.tif", np.vstack([PLANTS, PLANTS * 0]), ["SCL", "CLD"], 20)
    assert same_ground(cube := cubesr.open_sentinel2(tmp_path))
    assert (cube.scl == 4).all()
    save(tmp_path / "20230615_east.tif", names=None, corner=(400_480, 5_000_000))
    with pytest.raises(SourceError, match="Which of the 4 bands of 20230615_east"):
        cubesr.open_sentinel2(tmp_path)


def test_a_product_of_snap(tmp_path):
    (folder := tmp_path / "S2A_MSIL2A_20230615T103031_resampled.data").mkdir()
    layers = {key: band[None] for key, band in zip(["B4", "B3", "B2", "B8"], BRIGHT + 1000, strict=True)}
    layers |= {f"view_zenith_{key}": GROUND[:1] for key in layers}
    for name, values in (layers | {"quality_scene_classification": PLANTS.repeat(2, 1).repeat(2, 2)}).items():
        rasterio.shutil.copy(save(tmp_path / "a.tif", values, None), folder / f"{name}.img", driver="ENVI")
        with (folder / f"{name}.hdr").open("a") as header:
            header.write("data gain values = {1.0E-4}\ndata offset values = {-0.1}\n" * name.startswith("B"))
    cube = cubesr.open_sentinel2(folder.with_suffix(".dim"))
    assert same_ground(cube, GROUND + 0.3)
    assert (cube.scl == 4).all()


def test_a_store_in_a_bucket(tmp_path):
    as_cube(GROUND[None]).to_zarr(url := f"memory://{tmp_path.name}/cube.zarr")
    assert same_ground(cubesr.open_sentinel2(url))


def test_one_composite_needs_no_date(tmp_path):
    path = save(tmp_path / "in/median.tif")
    cube = cubesr.open_sentinel2(path)
    assert "time" not in cube.coords
    assert np.allclose(pixels(cube), GROUND, atol=1e-6)
    for output in ("a.tif", "a.zarr", "a.zarr"):  # a result beside its source is not read as one
        assert main(["upscale", str(path.parent), str(path.parent / output), "--model", "bicubic"]) == 0
    with pytest.raises(InputError, match=r"datetime=.*dates="):
        cubesr.open_sentinel2(path, datetime="2023")
    assert days(cubesr.open_sentinel2(path, datetime="2023", dates="2023-06-15")) == ["2023-06-15"]
    other = save(tmp_path / "in/winter.tif", TWICE[4:])
    with pytest.raises(SourceError, match=r"When was.*dates="):
        cubesr.open_sentinel2([path, other])
    assert is_series(cubesr.open_sentinel2([path, other], dates={"median.tif": DAYS[0], "winter.tif": DAYS[1]}))


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("a.tif", {"PROCESSING_LEVEL": "Level-1C"}),
        ("a.tif", {"PRODUCT_TYPE": "S2MSI1C"}),
        ("a.tif", {"system-id": "COPERNICUS/S2_HARMONIZED/20230615T104031"}),
        ("20230615_LEVEL2_SEN2A_TOA.tif", {}),
        ("s2_l1c.tif", {}),
    ],
)
def test_level_1c_by_its_tags_or_name(tmp_path, name, tags):
    save(tmp_path / name, tags=tags)
    save(tmp_path / "from_L1C_20230620.tif", tags={"PROCESSING_LEVEL": "Level-2A"})
    with pytest.raises(SourceError, match=f"{name} is Level-1C.*exclude="):
        cubesr.open_sentinel2(tmp_path)
    assert same_ground(cubesr.open_sentinel2(tmp_path, exclude=name))


@pytest.mark.parametrize(
    ("tags", "added"),
    [
        ({"PROCESSING_BASELINE": "02.14"}, 0),
        ({"system-id": "COPERNICUS/S2_SR_HARMONIZED/x"}, 0),
        ({"BOA_ADD_OFFSET": "-1000"}, 1000),
    ],
)
def test_tags_tell_the_offset_and_the_date(tmp_path, tags, added):
    cube = cubesr.open_sentinel2(
        save(tmp_path / "a.tif", BRIGHT + added, tags=tags | {"system-time_start": 1686825000000})
    )
    assert days(cube) == ["2023-06-15"]
    assert same_ground(cube, GROUND + 0.3)


def test_loose_bands_take_the_metadata_of_their_product(tmp_path):
    product = safe(tmp_path, "20230615", "0509", BRIGHT)
    assert same_ground(cubesr.open_sentinel2(f"{product}/GRANULE/*/IMG_DATA/R10m"), GROUND + 0.3)


@pytest.mark.parametrize("engine", ["odc", "stackstac"])
@pytest.mark.parametrize("kind", ["internal", "beside", "alpha", "dataMask", "browser"])
def test_masks_of_data(tmp_path, kind, engine):
    if engine == "stackstac":
        pytest.importorskip("stackstac")
    seen = np.broadcast_to(np.arange(32)[:, None] >= 8, (1, 32, 48))
    path = tmp_path / "20230615.tif"
    if kind == "browser":
        layers = [np.stack([band, seen[0]]).astype("f4") for band in (*GROUND, GROUND[0])]
        save_bands(tmp_path, "2023-06-15-00_00_2023-06-15-23_59_Sentinel-2_L2A_{}_(Raw).tiff", layers, [*KEYS, "B05"])
        save(tmp_path / "2023-06-15-00_00_2023-06-15-23_59_Sentinel-2_L2A_True_color.tiff", GROUND, None)
    elif kind in ("alpha", "dataMask"):
        save(path, np.vstack([STORED, seen * np.uint16(65535 if kind == "alpha" else 1)]), [*KEYS, kind])
        with rasterio.open(path, "r+") as file:
            file.colorinterp = [*file.colorinterp[:4], rasterio.enums.ColorInterp(6 * (kind == "alpha"))]
    else:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=kind == "internal"), rasterio.open(save(path), "r+") as file:
            file.write_mask(seen[0])
    assert same_ground(cubesr.open_sentinel2(tmp_path, engine=engine), np.where(seen, GROUND, np.nan))


@pytest.mark.parametrize(
    ("image", "mask", "values"),
    [
        ("20230615_LEVEL2_SEN2A_BOA.tif", "20230615_LEVEL2_SEN2A_QAI.tif", [0b100, 0b1000, 0b1_0000, 0b110_0000]),
        ("HLS.S30.T31UFS.2023166T103031.tif", "HLS.S30.T31UFS.2023166T103031.Fmask.tif", [66, 72, 80, 96]),
    ],
)
def test_a_product_s_own_cloud_mask(tmp_path, image, mask, values):
    save(tmp_path / image, BRIGHT)
    save(tmp_path / mask, np.resize(np.int16(values), (1, 32, 48)), None)
    save(tmp_path / "20230615_LEVEL2_LND08_BOA.tif", STORED, BANDS)
    cube = cubesr.open_sentinel2(tmp_path)
    assert cube.scl[0, 0, :4].values.tolist() == [8, 3, 11, 7]
    assert same_ground(cube, GROUND + 0.3)


@pytest.mark.parametrize(("name", "cloud"), [("QA60", 1024), ("CLM", 1)])
def test_a_band_of_cloud_flags_gives_way_to_the_scl(tmp_path, name, cloud):
    flags = np.resize(np.uint16([cloud, 0]), (1, 32, 48))
    save(tmp_path / "20230615.tif", np.vstack([STORED, flags]), [*KEYS, name])
    assert cubesr.open_sentinel2(tmp_path).scl[0, 0, :2].values.tolist() == [8, 7]
    save(tmp_path / "20230615_SCL.tif", PLANTS, None, 20)
    assert (cubesr.open_sentinel2(tmp_path).scl == 4).all()


@pytest.mark.parametrize("bundle", [None, "zip", "tar", "gztar"])
def test_a_prj_file_gives_the_crs_also_in_a_bundle(tmp_path, bundle):
    photo = (STORED[:3] // 20).astype("uint8").clip(1)
    for path, values, names in (("s2/20230615/a.tif", STORED, KEYS), ("photos/2021/a.tif", photo, None)):
        save(path := tmp_path / path, values, names, crs=None)
        with pytest.raises(SourceError, match=r"not georeferenced.*\.prj"):
            (cubesr.open_sentinel2 if names else cubesr.open_archive)(path)
        path.with_suffix(".prj").write_text(pyproj.CRS(32631).to_wkt("WKT1_ESRI"))
    s2, photos = (
        shutil.make_archive(folder, bundle, folder) if bundle else folder
        for folder in (tmp_path / "s2", tmp_path / "photos")
    )
    cube, archive = cubesr.open_sentinel2(s2), cubesr.open_archive(photos)
    assert cube.rio.crs.to_epsg() == archive.rio.crs.to_epsg() == 32631
    assert same_ground(cube)
    assert (days(cube), days(archive)) == (["2023-06-15"], ["2021-07-01"])
    assert np.array_equal(archive.to_dataarray()[:, 0], photo)


def test_stackstac_reads_from_a_zip_but_no_store(tmp_path):
    pytest.importorskip("stackstac")
    zipped = shutil.make_archive(tmp_path / "a", "zip", save_bands(tmp_path / "a", "20230615_{}.tif"))
    assert same_ground(cubesr.open_sentinel2(zipped, engine="stackstac"))
    as_cube(GROUND[None]).to_zarr(tmp_path / "a.zarr")
    with pytest.raises(InputError, match="Leave engine= out"):
        cubesr.open_sentinel2(tmp_path / "a.zarr", engine="stackstac")
    assert same_ground(cubesr.open_sentinel2(tmp_path / "a.zarr"))


@pytest.mark.parametrize("west", [4, 180 - 24 * DEGREE])
def test_tiles_are_joined_before_they_are_warped(tmp_path, west):
    place = {"pixel": DEGREE, "crs": 4326}
    save(tmp_path / "whole/20230615.tif", corner=(west, -16), **place)
    for top, left in np.ndindex(2, 2):
        corner = west + 24 * left * DEGREE, -16 - 16 * top * DEGREE
        part = STORED[:, 16 * top :, 24 * left :][:, :16, :24]
        save(tmp_path / f"split/20230615-{top:010}-{left:010}.tif", part, corner=corner, **place)
    split, whole = (cubesr.open_sentinel2(tmp_path / name) for name in ("split", "whole"))
    assert whole.red.notnull().mean() > 0.8
    assert np.array_equal(pixels(split), pixels(whole), equal_nan=True)


def test_tiles_on_both_sides_of_the_antimeridian(tmp_path):
    for name, west in (("west", 180 - 48 * DEGREE), ("east", -180)):
        save(tmp_path / f"20230615_{name}.tif", pixel=DEGREE, crs=4326, corner=(west, -16))
    cube = cubesr.open_sentinel2(tmp_path)
    assert 90 < cube.sizes["x"] < 100
    assert cube.red.notnull().mean() > 0.8


FORMS = {
    "array": lambda cube: cube.to_dataarray("band").rename("s2"),
    "xee": lambda cube: (
        cube.drop_vars("spatial_ref").drop_encoding().rename(x="X", y="Y").transpose("time", "X", "Y")
    ).assign_attrs(crs="EPSG:32631"),
    "south up": lambda cube: cube.isel(y=np.s_[::-1]).rename(time="date"),
    "stackstac": lambda cube: ((cube + 0.1) * 1e4).round().assign_coords({"s2:processing_baseline": "05.09"}),
    "stale scale": lambda cube: cube.assign(
        {b: cube[b].assign_attrs(scale_factor=1e-4, add_offset=-0.1) for b in cube}
    ),
    "yes-or-no scl": lambda cube: cube.assign(scl=cube.blue > 0.7),
}


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.parametrize("form", FORMS)
def test_what_upscale_takes_in_memory_opens_from_disk(tmp_path, form, suffix):
    frames = np.stack([GROUND, GROUND[:, ::-1]]) + np.float32(0.3)
    frames[0, :, :4] = 0.8
    saved = FORMS[form](as_cube(frames, [-5, 0]))
    (saved.to_zarr if suffix == "zarr" else saved.to_netcdf)(tmp_path / f"cube.{suffix}")
    cube = cubesr.open_sentinel2(tmp_path)
    assert days(cube) == DAYS
    assert np.allclose(pixels(cube), frames.swapaxes(0, 1), atol=1e-5)
    assert "scl" not in cube or cube.scl[0, 3:5, 0].values.tolist() == [8, 7]


@pytest.mark.filterwarnings("ignore:2 scene")
@pytest.mark.parametrize("name", ["S2_20m.nc", "others.nc"])
def test_netcdf_of_10_m_beside_netcdf_of_20_m(tmp_path, name):
    fine = as_cube(np.stack([STORED, STORED[:, ::-1]]), [-5, 0]).rename(dict(zip(BANDS, KEYS, strict=True)))
    coarse = fine.coarsen(x=2, y=2).mean()[["B04"]].rio.write_crs(32631)
    fine.to_netcdf(tmp_path / "S2_10m.nc")
    coarse.assign(SCL=(coarse.B04.dims, np.vstack([PLANTS, PLANTS + 1]))).to_netcdf(tmp_path / name)
    cube = cubesr.open_sentinel2(tmp_path)
    assert is_series(cube)
    assert cube.scl[:, 0, 0].values.tolist() == [4, 5]


def test_a_data_mask_in_netcdf(tmp_path):
    cube = as_cube(GROUND[None])
    cube.assign(dataMask=(cube.red > 0) & (cube.x > cube.x[3])).to_netcdf(tmp_path / "a.nc")
    assert same_ground(cubesr.open_sentinel2(tmp_path), np.where(np.arange(48) > 3, GROUND, np.nan))


def test_netcdf_from_gdal_takes_bands_and_dates(tmp_path):
    rasterio.shutil.copy(save(tmp_path / "a.tif", names=None), path := tmp_path / "a.nc", driver="netCDF")
    with pytest.raises(SourceError, match=r"Which of the 4 bands.*bands="):
        cubesr.open_sentinel2(path)
    assert same_ground(cubesr.open_sentinel2(path, bands=KEYS, dates="2023-06-15"))


@pytest.mark.parametrize("zipped", [False, True])
def test_an_eopf_product(tmp_path, zipped):
    bands = as_cube(BRIGHT[None] + 1000).isel(time=0, drop=True).drop_vars("spatial_ref").drop_encoding()
    bands = bands.rename({role: key.lower() for role, key in zip(BANDS, KEYS, strict=True)})
    for band in bands.values():
        band.attrs = {"scale_factor": 1e-4, "add_offset": -0.1}
    scl = bands.coarsen(x=2, y=2).mean().assign(scl=(("y", "x"), PLANTS[0]))[["scl"]]
    properties = {"start_datetime": "2023-06-15T10:30:31Z", "product:type": "S02MSIL2A"}
    attrs = {"stac_discovery": {"properties": properties}, "other_metadata": {"horizontal_CRS_code": "EPSG:32631"}}
    groups = {"measurements/reflectance/r10m": bands, "quality/mask/r10m": bands * 0}
    tree = {"/": xr.Dataset(attrs=attrs), "conditions/mask/l2a_classification/r20m": scl} | groups
    xr.DataTree.from_dict(tree).to_zarr(path := tmp_path / "product.zarr", zarr_format=2)
    cube = cubesr.open_sentinel2(shutil.make_archive(path, "zip", tmp_path, path.name) if zipped else path)
    assert days(cube) == ["2023-06-15"]
    assert same_ground(cube, GROUND + 0.3)
    assert (cube.scl == 4).all()


def test_the_command_takes_a_saved_cube_of_other_pixels(tmp_path, capsys):
    cube = as_cube(GROUND[None]).coarsen(x=2, y=2).mean().rio.write_crs(32631)
    cube.to_zarr(tmp_path / "in.zarr")
    command = ["upscale", str(tmp_path / "in.zarr"), str(tmp_path / "out.zarr")]
    assert main([*command, "--model", "bicubic", "--has-offset"]) == main(command) == 1
    assert "--model bicubic" in capsys.readouterr().err
    assert main([*command, "--model", "bicubic"]) == 0
    assert np.array_equal(pixels(xr.open_zarr(tmp_path / "out.zarr")), pixels(cube.sr.upscale("bicubic")))


def test_a_saved_cube_without_a_crs_says_how_to_mend_it(tmp_path):
    as_cube(GROUND[None]).drop_vars("spatial_ref").drop_encoding().to_zarr(tmp_path / "a.zarr")
    with pytest.raises(SourceError, match=r"a\.zarr.*write_crs.*save it again"):
        cubesr.open_sentinel2(tmp_path / "a.zarr")
    xr.open_zarr(tmp_path / "a.zarr").rio.write_crs(32631).to_zarr(tmp_path / "b.zarr")
    assert same_ground(cubesr.open_sentinel2(tmp_path / "b.zarr"))


def test_a_saved_cube_with_another_dimension_says_how_to_mend_it(tmp_path):
    as_cube(GROUND[None]).expand_dims(member=2).to_zarr(tmp_path / "a.zarr")
    with pytest.raises(SourceError, match=r"'member'.*isel"):
        cubesr.open_sentinel2(tmp_path / "a.zarr")
    xr.open_zarr(tmp_path / "a.zarr").isel(member=0).to_zarr(tmp_path / "b.zarr")
    assert same_ground(cubesr.open_sentinel2(tmp_path / "b.zarr"))


def test_more_files_than_the_limit_open_as_a_vrt(tmp_path, monkeypatch):
    monkeypatch.setattr("cubesr.io.readers.files.MAX_FILES", 3)
    with pytest.raises(SourceError, match="VRT"):
        cubesr.open_sentinel2(save_bands(tmp_path, "{}.tif"))
    rasterio.shutil.copy(save(tmp_path / "a.tif"), tmp_path / "20230615.vrt", driver="VRT")
    assert same_ground(cubesr.open_sentinel2(f"{tmp_path}/*.vrt"))


def test_a_damaged_zip_can_be_excluded(tmp_path):
    save(tmp_path / "20230615.tif")
    (tmp_path / "cut.zip").write_bytes(b"PK")
    with pytest.raises(SourceError, match=r"cut\.zip is damaged.*exclude="):
        cubesr.open_sentinel2(tmp_path)
    assert same_ground(cubesr.open_sentinel2(tmp_path, exclude="cut.zip"))


@pytest.mark.parametrize(
    ("values", "declared", "wrong", "right"),
    [
        (STORED, None, {"has_offset": {"*": True}}, {"has_offset": {"20230615.tif": False}}),
        (GROUND, None, {"has_offset": {"*": True}}, {"has_offset": {"20230615.tif": False}}),
        (GROUND, None, {"scale": 1e-4}, {"scale": 1}),
        (STORED, None, {"scale": 1}, {"scale": 1e-4}),
        (STORED, (1e-4, -0.1), {}, {"has_offset": {"20230615.tif": False}}),
        (GROUND, (1e-3, 0), {}, {"scale": 1}),
    ],
)
def test_wrong_units_are_noticed(tmp_path, values, declared, wrong, right):
    with rasterio.open(path := save(tmp_path / "20230615.tif", values), "r+") as file:
        if declared:
            file.scales, file.offsets = ([number] * 4 for number in declared)
    with pytest.raises(SourceError, match="is no reflectance with a scale") as caught:
        cubesr.open_sentinel2(path, **wrong).compute()
    assert all(f"Pass {option}={value}," in str(caught.value) for option, value in right.items())
    assert same_ground(cubesr.open_sentinel2(path, **right))


def test_reflectance_that_was_divided_twice_is_refused(tmp_path):
    with pytest.raises(SourceError, match=r"scaled twice.*Export it again"):
        cubesr.open_sentinel2(save(tmp_path / "20230615.tif", GROUND / 1e4)).compute()


def test_an_offset_that_the_user_denies_is_noticed(tmp_path, logs):
    save(tmp_path / "20230615.tif", STORED + 1000)
    save(tmp_path / "20230615_SCL.tif", PLANTS, None, 20)
    with logs("its vegetation shows one"):
        assert same_ground(cubesr.open_sentinel2(tmp_path, has_offset={"*": False}), GROUND + 0.1)


@pytest.mark.parametrize(
    ("source", "option"),
    [
        ("bands", {"collection": "sentinel-2-l2a"}),
        ("bands", {"max_cloud_cover": 20}),
        ("safe", {"scale": 1e-4}),
        ("safe", {"dates": "2023-06-15"}),
    ],
)
def test_an_option_that_cannot_apply_is_refused(tmp_path, source, option):
    path = safe(tmp_path, "20230615", "0509", STORED) if source == "safe" else save_bands(tmp_path, "20230615_{}.tif")
    with pytest.raises(InputError, match=rf"{next(iter(option))}=.*[Ll]eave (it|them) out"):
        cubesr.open_sentinel2(path, **option)
    assert same_ground(cubesr.open_sentinel2(path))


def test_options_apply_to_files_as_to_items(tmp_path):
    for day, cover in zip(DAYS, (5, 80), strict=True):
        save(tmp_path / f"{day}.tif", tags={"CLOUDY_PIXEL_PERCENTAGE": cover})
    with pytest.warns(UserWarning, match="typo"):
        cube = cubesr.open_sentinel2(tmp_path, max_cloud_cover=20, dates={"typo.tif": "2020-01-01"})
    assert days(cube) == DAYS[:1]
    with pytest.raises(InputError, match="asset="):
        cubesr.open_archive(tmp_path, asset="image", bands=BANDS)


@pytest.mark.parametrize("flags", ["--coarse a --has-offset", "--sentinel2 a --coarse-bands red"])
def test_a_flag_for_another_source_is_refused(flags, capsys):
    assert main(["fill-gaps", "photos", "--out", "a.zarr", *flags.split()]) == 1
    assert "which is not given" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "names", "roles"),
    [
        ("75-2021-0650-6865-LA93-0M20-IRC-E080.tif", None, ["nir", "red", "green"]),
        ("swissimage-dop10_2021_2600-1200_0.1_2056.tif", None, ["red", "green", "blue"]),
        ("2021.tif", ["ortho_NIR", "ortho_Red", "ortho_Green"], ["nir", "red", "green"]),
        ("2021.png", None, ["red", "green", "blue"]),
    ],
)
def test_national_orthophotos(tmp_path, name, names, roles):
    path = save(tmp_path / "a.tif", np.ones((3, 8, 8), "uint8") * np.uint8([[[10]], [[20]], [[30]]]), names, 0.5)
    (tmp_path / "photos").mkdir()
    rasterio.shutil.copy(path, tmp_path / "photos" / name, driver="PNG" if name.endswith("png") else "GTiff")
    archive = cubesr.open_archive(tmp_path / "photos")
    assert days(archive) == ["2021-07-01"]
    assert {role: float(archive[role].mean()) for role in archive} == dict(zip(roles, (10, 20, 30), strict=True))


def test_an_archive_s_bands_that_collide_are_refused(tmp_path):
    path = save(tmp_path / "2021.tif", TWICE[:5], [*BANDS[:3], "NIR", "NIR1"])
    with pytest.raises(SourceError, match=r"Several bands.*nir.*bands="):
        cubesr.open_archive(path)
    assert np.array_equal(cubesr.open_archive(path, bands=[*BANDS, None]).nir[0], STORED[3])


def test_the_advice_on_a_crs_works(tmp_path):
    scene = item(tmp_path, "a", GROUND)
    expected = cubesr.open_sentinel2(scene)
    for fields in (scene.properties, *(asset.extra_fields for asset in scene.assets.values())):
        for key in [key for key in fields if key.startswith("proj:")]:
            del fields[key]
    for crs, message in ((None, "Pass crs="), (4326, "Pass crs= a UTM zone"), ("utm", "'EPSG:32631'")):
        with pytest.raises((InputError, SourceError), match=message):
            cubesr.open_sentinel2(scene, crs=crs)
    cube = cubesr.open_sentinel2(scene, crs=expected.rio.crs.to_string())
    assert same_ground(cube.sel(x=expected.x, y=expected.y))


def test_the_advice_on_an_archive_works(tmp_path):
    scene = item(tmp_path, "a", GROUND)
    for wrong, message in (({"asset": "image"}, "has no raster"), ({}, "Which asset")):
        with pytest.raises(SourceError, match=rf"{message}.*Pass asset= one of.*'B04'"):
            cubesr.open_archive(scene, bands=["red"], **wrong)
    assert list(cubesr.open_archive(scene, bands=["red"], asset="B04")) == ["red"]
    path, cube = save(tmp_path / "2021.tif", names=BANDS), as_cube(GROUND[None])
    with pytest.raises(InputError, match=r"Use 3\.33333\."):
        cubesr.open_archive(path, like=cube, resolution=3)
    assert cubesr.open_archive(path, like=cube, resolution=3.33333).sizes["x"] == 3 * 48


def test_a_zip_that_gdal_cannot_read_opens_once_unzipped(tmp_path):
    product = safe(tmp_path / "a", "20230615", "0509", STORED)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_BZIP2) as zipped:
        for path in product.rglob("*.*"):
            zipped.write(path, path.relative_to(product.parent))
    with pytest.raises(SourceError, match="Unzip it"):
        cubesr.open_sentinel2(tmp_path / "a.zip")
    shutil.unpack_archive(tmp_path / "a.zip", tmp_path / "b")
    assert same_ground(cubesr.open_sentinel2(tmp_path / "b"))
