import json
import pickle

import numpy as np
import pystac
import pytest
import rasterio
from affine import Affine
from helpers import BANDS, as_cube, no_computing, pixels, revisits, write_raster
from pyproj import Transformer
from rasterio.enums import ColorInterp, Resampling
from rasterio.warp import reproject

import cubesr
from cubesr.errors import InputError, ReadError, SourceError
from cubesr.io.readers.averaging import AveragedMosaic

CUBE = as_cube(revisits(1, 6, 8))
SHARP = np.random.default_rng(0).integers(1, 256, (4, 120, 160), dtype="uint8")  # the cube's ground at 0.5 m
EXPECTED = SHARP.reshape(4, 24, 5, 32, 5).mean((2, 4))
RGB = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]


def opened(source, **options):
    return cubesr.open_archive(source, like=CUBE, **options).to_dataarray().values[:, 0]


def test_a_lazy_series_of_area_means_on_the_nested_grid(tmp_path):
    write_raster(tmp_path / "ortho_2021-06-15.tif", SHARP, 0.5)
    write_raster(tmp_path / "2018/west.tif", SHARP[..., :80], 0.5)
    with no_computing():
        archive = cubesr.open_archive(tmp_path, like=CUBE, resolution=2.5)
    assert archive.time.values.astype("M8[D]").astype(str).tolist() == ["2018-07-01", "2021-06-15"]
    assert (archive.rio.crs, archive.rio.transform()) == ("EPSG:32631", Affine(2.5, 0, 400_000, 0, -2.5, 5_000_000))
    assert archive.red.dtype == np.float32
    old, new = pixels(pickle.loads(pickle.dumps(archive))).swapaxes(0, 1)
    assert np.allclose(new, EXPECTED, atol=1e-3)
    assert np.allclose(old[..., :15], new[..., :15], atol=1e-3)
    assert np.isnan(old[..., 16:]).all()
    assert cubesr.open_archive(f"{tmp_path}/**/*.tif", like=CUBE, datetime="2021").sizes["time"] == 1


@pytest.mark.parametrize(("crs", "pixel", "overviews"), [(32632, 0.3, [2, 4]), (4326, 1e-5, []), (32631, 3.1, [])])
def test_ground_stays_in_place_from_any_grid(tmp_path, crs, pixel, overviews):
    def ground(x, y):
        return 100 + 50 * np.sin((x - 400_000) / 9) + 50 * np.cos((y - 5_000_000) / 8)

    x, y = Transformer.from_crs(32631, crs, always_xy=True).transform(400_040, 4_999_970)
    offsets = pixel * (np.arange(480) - 239.5)
    image = ground(*Transformer.from_crs(crs, 32631, always_xy=True).transform(*np.meshgrid(x + offsets, y - offsets)))
    path = write_raster(tmp_path / "2020.tif", image[None].astype("f4"), pixel, (x - 240 * pixel, y + 240 * pixel), crs)
    with rasterio.open(path, "r+") as file:
        file.build_overviews(overviews, rasterio.enums.Resampling.average)
    red = cubesr.open_archive(path, like=CUBE, bands=["red"]).red[0]
    assert np.abs(red - ground(red.x, red.y)).max() < 2.5  # a quarter of a pixel off would give 7


def test_tiles_and_chunks_leave_no_seam(tmp_path):
    wide = np.tile(SHARP, 18)
    write_raster(tmp_path / "whole/2020.tif", wide, 0.5)
    write_raster(tmp_path / "2020/a.tif", wide[..., :1002], 0.5)
    write_raster(tmp_path / "2020/b.tif", wide[..., 1002:], 0.5, (400_501, 5_000_000))
    whole, tiled = (pixels(cubesr.open_archive(tmp_path / name, resolution=2.5)) for name in ("whole", "2020"))
    assert whole.shape == (4, 1, 24, 576)
    assert np.allclose(whole[..., 480:544], whole[..., 32:96], atol=0.01)
    assert np.allclose(tiled, whole, atol=0.01)


@pytest.mark.parametrize(("pixel", "y_step"), [(1.7, -1), (0.9, 1), (2.7, -1)])
def test_means_on_an_upright_grid_are_gdals(tmp_path, pixel, y_step):
    path = write_raster(tmp_path / "2020.tif", SHARP, pixel)
    with rasterio.open(path, "r+") as file:
        file.transform = Affine(pixel, 0, 399_990.3, 0, y_step * pixel, 4_999_970 - 60 * y_step * pixel)
    archive = cubesr.open_archive(path, like=CUBE)
    places = {"dst_transform": archive.rio.transform(), "dst_crs": archive.rio.crs, "resampling": Resampling.average}
    with rasterio.open(path) as file:
        expected, _ = reproject(
            file.read(out_dtype="f4"), np.zeros((4, 24, 32), "f4"), file.transform, src_crs=file.crs, **places
        )
    assert np.allclose(pixels(archive)[:, 0], expected, atol=1e-3)


def test_neighbouring_tasks_share_the_cells_that_they_read(tmp_path, monkeypatch):
    reads, cell = [], AveragedMosaic._read_cell
    monkeypatch.setattr(AveragedMosaic, "_read_cell", lambda self, *place: reads.append(place) or cell(self, *place))
    for year in (2019, 2020, 2021):
        write_raster(tmp_path / f"{year}.tif", np.tile(SHARP[:, :24], 9), 2.5)
    archive = cubesr.open_archive(tmp_path)
    assert archive.sr.stable_mask().all()
    assert len(reads) == 3 * 3
    assert pickle.loads(pickle.dumps(archive)).sr.stable_mask().all()


def test_without_a_cube_the_pixels_are_the_files_own(tmp_path):
    archive = cubesr.open_archive(write_raster(tmp_path / "2020.tif", SHARP, 0.6, (400_000.2, 5_000_000.1)))
    assert archive.rio.transform().almost_equals(Affine(0.6, 0, 400_000.2, 0, -0.6, 5_000_000.1))
    assert np.allclose(pixels(archive)[:, 0], SHARP, atol=1e-3)


def test_bands_as_files_hold_them(tmp_path):
    def saved(name, values, **options):
        return write_raster(tmp_path / name / "2020.tif", values, 0.5, **options)

    clean = opened(saved("clean", SHARP))
    assert np.array_equal(opened(saved("alpha", SHARP, colours=[*RGB, ColorInterp.alpha])), clean)
    assert np.array_equal(opened(saved("named", SHARP[::-1], names=["Near IR", "Blue", "GREEN", "red"])), clean)
    assert np.array_equal(opened(saved("rgb", SHARP[:3])), clean[:3])
    unnamed = saved("unnamed", SHARP[[2, 1, 0, 0, 3]].astype("uint16"))
    assert np.array_equal(opened(unnamed, bands=["blue", "green", "red", None, "nir"]), clean)
    with pytest.raises(SourceError, match=r"Which of the 5 uint16.*bands="):
        opened(unnamed)
    with rasterio.open(scaled := saved("scaled", SHARP), "r+") as file:
        file.scales, file.offsets = [0.002] * 4, [-0.1] * 4
    assert np.allclose(opened(scaled), 0.002 * clean - 0.1, atol=1e-5)


@pytest.mark.parametrize("kind", ["black", "white", "tagged", "alpha", "mask"])
def test_borders_are_no_data_and_do_not_bleed(tmp_path, kind):
    image, inside = np.full((3, 120, 160), 100, "uint8"), np.tile(np.arange(160) >= 41, (120, 1))
    image[2], options = 0, {}  # blue alone at zero is data
    image[:, ~inside] = {"black": 0, "white": 255}.get(kind, 7)
    if kind == "alpha":
        image, options = (
            np.concatenate([image, 255 * inside[None].astype("u1")]),
            {"colours": [*RGB, ColorInterp.alpha]},
        )
    with rasterio.open(path := write_raster(tmp_path / "2020.tif", image, 0.5, **options), "r+") as file:
        file.nodata = 7 if kind == "tagged" else None
        if kind == "mask":
            file.write_mask(inside)
    values = opened(path, nodata=255 if kind == "white" else None)
    assert np.isnan(values[..., :8]).all()
    assert np.allclose(values[..., 8:], np.reshape([100, 100, 0], (3, 1, 1)), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "dates", "day"),
    [
        ("m_4506963_se_19_030_20231115_20240103.tif", None, "2023-11-15"),
        ("IMG_PHR1A_PMS_202106151030123_ORT_5836571101-001_R1C1.TIF", None, "2021-06-15"),
        ("Ortho 2019 (final) [v2].tif", None, "2019-07-01"),
        ("dop_2019_2012.tif", {"dop_2019_2012.tif": 2012}, "2012-07-01"),
        ("site.tif", "2020-02-03", "2020-02-03"),
    ],
)
def test_dates(tmp_path, name, dates, day):
    path = write_raster(tmp_path / "images" / name, SHARP, 0.5)
    assert cubesr.open_archive(path, dates=dates).time.values == np.datetime64(day)
    if dates:
        with pytest.raises(SourceError, match=r"When was.*dates="):
            cubesr.open_archive(path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"resolution": 3}, InputError, "do not nest.*3.33"),
        ({"bands": "rgb"}, InputError, "in order"),
        ({"bands": [None] * 4 + ["red"]}, SourceError, "has 4"),
        ({"datetime": "2019"}, SourceError, "No items or files.*2019"),
        ({"like": CUBE.assign_coords(x=CUBE.x + 5000)}, SourceError, "No items or files.*bbox"),
        ({"source": "nowhere/*.tif"}, SourceError, "matches no"),
    ],
)
def test_bad_options(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        cubesr.open_archive(**{"source": write_raster(tmp_path / "2020.tif", SHARP, 0.5), "like": CUBE} | options)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_bad_files_are_named(tmp_path):
    with pytest.raises(SourceError, match=r"plain_2020\.tif is not georeferenced"):
        opened(write_raster(tmp_path / "plain_2020.tif", SHARP, 0.5, crs=None))
    path = write_raster(tmp_path / "cut_2020.tif", SHARP, 0.5)
    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(ReadError, match=r"cut_2020\.tif"):
        opened(path)


@pytest.mark.parametrize(
    ("name", "asset", "order", "options"),
    [
        ("pc-naip_060cm", "image", [0, 1, 2, 3], {}),
        ("maxar_static", "ms_analytic", [4, 2, 1, 6], {}),
        ("maxar_eoapi", "visual", [0, 1, 2], {"asset": "visual"}),
    ],
)
def test_real_items_with_local_files(real_data, tmp_path, name, asset, order, options):
    item = json.loads((real_data / f"stac-items/{name}.json").read_text()) | {"links": []}
    for key, entry in item["assets"].items():
        entry.pop("alternate", None)
        entry["href"] = str(tmp_path / f"{key}.tif")
    fields = item["properties"] | item["assets"][asset]
    pixel, _, x, _, _, y = fields["proj:transform"][:6]
    image = np.tile(np.arange(1, len(fields["eo:bands"]) + 1, dtype="uint8")[:, None, None], (1, 64, 64))
    write_raster(tmp_path / f"{asset}.tif", image, pixel, (x, y), fields.get("proj:epsg") or fields["proj:code"][5:])
    archive = cubesr.open_archive([item], resolution=2.5, **options).isel(x=slice(4), y=slice(4))
    assert list(archive) == BANDS[: len(order)]
    assert str(archive.time.values[0])[:10] == item["properties"]["datetime"][:10]
    assert np.allclose(archive.to_dataarray().T, np.add(order, 1))


def test_from_a_stac_api_with_one_asset_a_band(town, stac_api):
    items = list(pystac.read_file(town).get_items(recursive=True))[:2]
    for item in items:
        item.make_asset_hrefs_absolute()
        item.assets = {band: item.assets[key] for band, key in zip(BANDS, ["B04", "B03", "B02", "B08"], strict=True)}
        item.collection_id, item.properties["s2:processing_baseline"] = "flights", "03.01"
    cube = cubesr.open_sentinel2(items).isel(x=slice(9), y=slice(7))
    archive = cubesr.open_archive(stac_api(items), like=cube, resolution=10)
    assert np.allclose(pixels(archive), 1e4 * pixels(cube), atol=0.01)


def test_nir_tagged_as_alpha_in_a_real_file(real_data):
    path = real_data / "as-found/naip_nir_tagged_alpha.tif"
    with rasterio.open(path) as file:
        assert np.allclose(pixels(cubesr.open_archive(path, dates=2020))[:, 0], file.read(), atol=0.01)


def test_pleiades_neo_comes_as_rgb_and_ned(tmp_path):
    for part, values in (("RGB", SHARP[:3]), ("NED", SHARP[[3, 0, 0]])):
        write_raster(tmp_path / f"IMG_PNEO3_202306151030123_PMS-FS_ORT_{part}_R1C1.TIF", values, 0.5)
    assert np.allclose(opened(tmp_path), EXPECTED, atol=1e-3)


def test_assets_that_are_keyed_by_file_name(tmp_path):
    items = []
    for name, part in [("ortho_2021_west", 0), ("ortho_2021_east", 1)]:
        items.append(pystac.Item(name, None, None, pystac.utils.str_to_datetime("2021-01-01T00:00:00Z"), {}))
        for pixel, image in [(2, np.full((3, 30, 20), 7, "uint8")), (0.5, SHARP[:3, :, 80 * part :][..., :80])]:
            path = write_raster(tmp_path / f"{name}_{pixel}_2056.tif", image, pixel, (400_000 + 40 * part, 5_000_000))
            items[-1].add_asset(path.name, pystac.Asset(str(path), extra_fields={"eo:gsd": pixel}))
    assert np.allclose(opened(items), EXPECTED[:3], atol=1e-3)
    assert np.allclose(opened(items, asset="*_2_2056.tif"), 7)
    assert np.isnan(opened(items, exclude="*east")[..., 16:]).all()
