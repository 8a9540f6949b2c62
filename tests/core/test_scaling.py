"""Stored numbers, from the loaders that users have."""

import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray
import xarray as xr
from affine import Affine
from helpers import BANDS, TARGET, as_cube, item, no_computing, pixels, revisits, write_raster
from odc import stac as odc_stac

import cubesr
from cubesr.core.cube import normalise_cube
from cubesr.core.cube import prepare_series as checked
from cubesr.errors import InputError

KEYS = ["B04", "B03", "B02", "B08"]
FLAG = "earthsearch:boa_offset_applied"
TRUTH = (revisits(3, 16, 20).astype("float64") * 1e4).round() / 1e4
TRUTH[0, :, :4, :6] = np.nan
DARK = TRUTH * np.reshape([0.2, 0.3, 0.2, 1], (4, 1, 1))


def items_of(folder, provider, truth=TRUTH):
    """Three dates, the first of a baseline without the offset unless the provider is "... new"."""
    items = []
    for step, frame in enumerate(truth):
        baseline = "03.01" if not step and "new" not in provider else "05.09"
        removed = "legacy" in provider and baseline > "04"
        made = item(folder, f"S2A_{step}", frame, day=5 * step, baseline="03.01" if removed else baseline)
        made.properties |= {"s2:processing_baseline": baseline, "instruments": ["msi", "x"], "proj:centroid": {"a": 1}}
        if "legacy" in provider:
            made.properties[FLAG] = removed
        for key, asset in made.assets.items() if "planetary" not in provider else ():
            scaling = {} if key == "SCL" else {"scale": 1e-4, "offset": -0.1 if baseline > "04" else 0}
            asset.extra_fields["raster:bands"] = [{"nodata": 0, "data_type": "uint16"} | scaling]
        items.append(made)
    return items


def stack(items, **options):
    documents = [each.to_dict(transform_hrefs=False) for each in items]
    for document in documents:
        document["properties"] = document["properties"] | {"proj:epsg": 32631}
    return pytest.importorskip("stackstac").stack(documents, **options)


def assert_true(given, items, atol=0):
    """Its pixels are those that were written, on the grid of their files."""
    with no_computing():
        cube = checked(given, BANDS)
    np.testing.assert_allclose(pixels(cube).swapaxes(0, 1), TRUTH.astype("float32"), rtol=0, atol=atol)
    with rasterio.open(items[0].assets["B04"].href) as file:
        assert (cube.rio.transform(recalc=True), cube.rio.crs) == (file.transform, file.crs)


RAW = {"rescale": False, "dtype": "uint16", "fill_value": np.uint16(0)}


@pytest.mark.parametrize("provider", ["planetary", "legacy", "legacy new", "collection 1 new"])
@pytest.mark.parametrize("options", [{}, {"rescale": False, "xy_coords": "center"}, RAW, {"fill_value": 0}])
def test_stackstac(tmp_path, provider, options):
    items = items_of(tmp_path, provider)
    assert_true(stack(items, **options), items)


def test_stackstac_through_every_call(tmp_path):
    items = items_of(tmp_path, "legacy")
    given, clean = stack(items), cubesr.open_sentinel2(items)
    fine, wanted = (cube.sr.upscale("sen4x-lite", target=TARGET).compute() for cube in (given, clean))
    assert np.array_equal(fine.sel(band=KEYS), pixels(wanted))
    assert fine.rio.transform() == wanted.rio.transform()
    assert given.sr.stable_mask().equals(clean.sr.stable_mask())
    assert given.sr.dry_run("bicubic").shape == (64, 80)
    given.sr.to_zarr(tmp_path / "cube.zarr")
    assert_true(xr.open_zarr(tmp_path / "cube.zarr"), items)
    given.isel(time=1).sel(band=KEYS).sr.to_cog(tmp_path / "day.tif")
    day = rioxarray.open_rasterio(tmp_path / "day.tif")
    assert np.array_equal(day.sr.upscale("bicubic"), pixels(clean.isel(time=1).sr.upscale("bicubic")))


def test_what_users_do_to_a_stack(tmp_path):
    items = items_of(tmp_path, "legacy new")
    given = stack(items)
    cubo = stack(items, xy_coords="center").drop_attrs().assign_attrs(epsg=32631, collection="sentinel-2-l2a")
    cubo = cubo.assign_coords({"cubo:distance_from_center": (("y", "x"), np.ones(cubo.shape[2:]))})
    cubo.sr.to_zarr(tmp_path / "cubo.zarr")
    cubo.sr.upscale("bicubic").sr.to_cog(tmp_path / "cubo.tif")
    assert_true(xr.open_zarr(tmp_path / "cubo.zarr"), items)
    for altered in (given.compute(), given.to_dataset("band"), given.drop_attrs(), given.sr.to_reflectance(), cubo):
        assert_true(altered, items)
    assert_true(stack(items, assets=KEYS, rescale=False) / 10_000, items)
    assert_true(given.astype("float32").sr.to_reflectance(offset=0.1), items, atol=1e-7)
    assert_true(given.astype("float32"), items, atol=1e-7)
    assert_true(given.sel(band=KEYS) + 0.1, items, atol=1e-7)
    assert_true(given.persist(), items)
    with pytest.raises(InputError, match="corners or centres") as caught:
        given.coarsen(y=2, x=2).mean().sr.upscale("bicubic")
    centred = stack(items, xy_coords="center").coarsen(y=2, x=2).mean()
    for mended in (
        given.sr.to_reflectance().coarsen(y=2, x=2).mean(),
        eval(str(caught.value).split("`")[-2], {"cube": centred}),
    ):
        assert normalise_cube(mended).rio.transform(recalc=True) == normalise_cube(
            given
        ).rio.transform() * Affine.scale(2)
    divided = (stack(items, rescale=False) / 10_000).sr.upscale("bicubic")
    assert np.array_equal(divided, given.sr.upscale("bicubic"), equal_nan=True)


@pytest.mark.parametrize("provider", ["legacy", "legacy new"])
def test_a_mosaic_that_lost_its_properties_is_refused(tmp_path, provider):
    items = items_of(tmp_path, provider)
    items[1].properties |= {FLAG: None, "s2:processing_baseline": "05.10"}
    for each in items:
        each.properties["constellation"] = "sentinel-2"
    given = stack(items, assets=KEYS)
    for mosaic in (given.resample(time="5D").first(), given.median("time")):
        with pytest.raises(InputError, match=r"lost the properties|does not tell"):
            mosaic.sr.upscale("bicubic").compute()
    own = (stack(items_of(tmp_path, "planetary"), assets=KEYS).median("time") / 10_000).compute()
    np.testing.assert_allclose(normalise_cube(own).red, own[0], rtol=1e-6)


def test_numbers_that_were_harmonised_lose_no_second_offset(tmp_path):
    given = stack(items_of(tmp_path, "planetary new", DARK), assets=KEYS)
    assert float(normalise_cube(given).red.mean()) == pytest.approx(np.nanmean(DARK[:, 0]), abs=1e-5)
    with pytest.raises(InputError, match=r"taken twice.*offset=0"):
        normalise_cube(given - 1000).compute()
    told = (given - 1000).sr.to_reflectance(scale=1e-4, offset=0)
    assert pixels(normalise_cube(told)).tobytes() == pixels(normalise_cube(given)).tobytes()


def test_what_earth_search_leaves_open_is_refused(tmp_path):
    items = items_of(tmp_path, "collection 1 new")
    for each in items:
        each.properties[FLAG] = False
    loaded = odc_stac.load(items, KEYS, chunks={})
    for call in (stack(items).sr.upscale, lambda: loaded.sr.to_reflectance(items=items)):
        with no_computing(), pytest.raises(InputError, match=r"S2A_0 does not tell.*has_offset="):
            call()
    assert_true(stack(items).sr.to_reflectance(has_offset=True), items)
    assert_true(loaded.sr.to_reflectance(items=items, has_offset={each.id: True for each in items}), items)


@pytest.mark.parametrize("provider", ["planetary", "legacy", "collection 1"])
def test_odc_stac(tmp_path, provider):
    items = items_of(tmp_path, provider)
    loaded = odc_stac.load(items, chunks={}, groupby="solar_day", resolution=10)
    with pytest.raises(InputError, match=r"unscaled.*to_reflectance\(items=items\)"):
        loaded.sr.upscale("bicubic").compute()
    with no_computing():
        cube = loaded.sr.to_reflectance(items=reversed(items))
    assert_true(cube, items)
    assert cube.SCL.equals(loaded.SCL)
    assert_true(
        loaded.sr.to_reflectance(scale=1e-4, offset=[0, 0, 0] if "legacy" in provider else [0, -0.1, -0.1]), items
    )


def test_items_that_do_not_settle_it(tmp_path):
    items = items_of(tmp_path, "planetary")
    with pytest.raises(InputError, match="None of the 2 items is of 2023-06-25"):
        odc_stac.load(items, KEYS, chunks={}).sr.to_reflectance(items=items[:2])
    items[1].datetime = items[0].datetime + pd.Timedelta(seconds=3)
    assert_true(
        odc_stac.load(items, KEYS, chunks={}).sr.to_reflectance(items=items).assign_coords(time=as_cube(TRUTH).time),
        items,
    )
    with pytest.raises(InputError, match="whose offsets differ"):
        odc_stac.load(items, KEYS, chunks={}, groupby="solar_day").sr.to_reflectance(items=items)


@pytest.mark.parametrize("options", [{}, {"masked": True}, {"mask_and_scale": True}, {"band_as_variable": True}])
@pytest.mark.parametrize("scales", [[1e-4] * 4, [1e-4, 5e-5, 1e-4, 1e-4]])
def test_rioxarray(tmp_path, options, scales):
    stored = np.nan_to_num(((TRUTH[0, ::-1] + 0.1) / np.reshape(scales, (4, 1, 1))).round()).astype("uint16")
    with rasterio.open(write_raster(tmp_path / "a.tif", stored, 10, names=KEYS[::-1]), "r+") as file:
        file.scales, file.offsets, file.nodata = scales, [-0.1] * 4, 0
    fine = rioxarray.open_rasterio(tmp_path / "a.tif", **options).sr.upscale("bicubic")
    assert set(fine.band.values if isinstance(fine, xr.DataArray) else fine) >= set(KEYS)
    wanted = as_cube(TRUTH[:1]).sr.upscale("bicubic")
    np.testing.assert_allclose(pixels(normalise_cube(fine)), pixels(wanted), atol=1e-6)
    assert fine.rio.transform() == wanted.rio.transform()


def test_bytes_are_left_alone_until_a_scale_is_given(tmp_path):
    stored = np.nan_to_num(TRUTH[0] * 600).astype("uint8")
    stored[0, -1, -1] = 0
    image = rioxarray.open_rasterio(write_raster(tmp_path / "a.tif", stored, 10))
    assert np.array_equal(normalise_cube(image[:3])[BANDS[:3]].to_dataarray(), stored[:3])
    with pytest.raises(InputError, match=r"assign_coords\(band=\['red'"):
        image.sr.upscale()
    with pytest.raises(InputError, match=r"unscaled uint8.*scale=1 / 255"):
        image.assign_coords(band=BANDS).sr.upscale()
    scaled = image.sr.to_reflectance(scale=1 / 255)
    np.testing.assert_allclose(scaled, np.where(np.isnan(TRUTH[0]), np.nan, stored / 255), atol=1e-7)


@pytest.mark.parametrize("marker", [-9999, 65535])
def test_declared_marks_of_no_data(marker, tmp_path):
    clean = as_cube(TRUTH.astype("float32"))
    marked = clean.assign({band: clean[band].fillna(marker).rio.write_nodata(marker) for band in BANDS})
    assert marked.sr.upscale("bicubic").equals(clean.sr.upscale("bicubic"))
    marked.sr.to_zarr(tmp_path / "a.zarr", pack=True)
    marked.isel(time=0).sr.to_cog(tmp_path / "a.tif")
    np.testing.assert_allclose(pixels(xr.open_zarr(tmp_path / "a.zarr")), pixels(clean), atol=1e-6)
    np.testing.assert_array_equal(rioxarray.open_rasterio(tmp_path / "a.tif"), pixels(clean)[:, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "does not say"),
        ({"scale": 10_000}, "multiplies"),
        ({"scale": 1e-4, "offset": -1000}, "in reflectance"),
        ({"scale": 1e-4, "offset": [0, 0]}, "3 date"),
        ({"scale": 1e-4, "has_offset": True}, "not both"),
        ({"items": "earth-search"}, "STAC items"),
        ({"scale": 1 / 255}, "unscaled"),
    ],
)
def test_bad_scales(options, message):
    with pytest.raises(InputError, match=message):
        as_cube(np.nan_to_num(TRUTH * 3e4).astype("uint16")).sr.to_reflectance(**options).compute()


@pytest.mark.parametrize("decode", [True, False])
def test_a_real_netcdf_file(real_data, decode):
    pytest.importorskip("h5netcdf")
    (path,) = (real_data / "as-found").glob("*.nc")
    known = np.load(real_data / "sentinel2" / "flanders.npz")
    with xr.open_dataset(path, mask_and_scale=decode) as opened:
        cube = checked(opened, BANDS).compute()
    stored = np.where(known["rgbn"] > 0, known["rgbn"], np.nan)
    np.testing.assert_allclose(pixels(cube).swapaxes(0, 1), stored / 1e4, atol=1e-6)
    assert cube.rio.bounds() == (501360, 5629040, 502000, 5629680)


def test_real_files_in_degrees(real_data):
    paths = sorted((real_data / "sentinel2" / "boadella").glob("2020-01*.tif"))
    dates = xr.Variable("time", [path.stem for path in paths])
    given = xr.concat([rioxarray.open_rasterio(path)[:, 100:132, 100:132] for path in paths], dates)
    fine = given.sr.to_reflectance(scale=1e-4).sr.upscale("sen4x-lite", target="2020-01-28")
    assert fine.rio.bounds() == pytest.approx(given.rio.bounds(), abs=1e-9)
    np.testing.assert_allclose(fine.mean(["y", "x"]), given[3].mean(["y", "x"]) / 1e4, atol=2e-3)
    twelve = rioxarray.open_rasterio(real_data / "as-found" / "Boadella_2020-06-21.tif")
    with pytest.raises(InputError, match=r"assign_coords\(band=\['B01'"):
        twelve.sr.upscale()


def test_bright_ground_whose_offset_cannot_be_told(tmp_path):
    desert = TRUTH + 0.2
    items = items_of(tmp_path, "legacy new", desert)
    rescaled, divided = stack(items, assets=KEYS), stack(items, assets=KEYS, rescale=False) / 10_000
    for lazy, offset in ((rescaled, 0.1), (divided, 0)):
        with pytest.raises(InputError, match=r"altered or saved.*to_reflectance\(offset=0.1\).*offset=0"):
            lazy.compute().sr.upscale("bicubic").compute()
        for given in (lazy, lazy.compute().sr.to_reflectance(offset=offset), lazy.sr.to_reflectance().compute()):
            np.testing.assert_allclose(pixels(normalise_cube(given)).swapaxes(0, 1), desert, atol=1e-6)
    with pytest.raises(InputError, match="altered or saved"):
        (stack(items_of(tmp_path / "dark", "legacy new", DARK), assets=KEYS) * 1).sr.upscale("bicubic").compute()


def test_zeros_of_dark_water_and_of_a_swath_s_edge():
    stored = np.nan_to_num(DARK * 1e4).round().astype("uint16")
    stored[1, :, 8:, :4] = np.reshape([150, 300, 250, 0], (4, 1, 1))
    stored[1, :, :, -1], stored[1, :, :, -2] = 0, np.reshape([0, 700, 300, 3000], (4, 1))
    stored[1, :, :2, :2] = np.reshape([350, 590, 0, 4200], (4, 1, 1))
    cube = as_cube(stored).sr.to_reflectance(scale=1e-4).isel(time=1)
    assert (cube.nir[8:, :4] == 0).all()
    assert np.array_equal(np.isnan(pixels(cube)).any(0), np.broadcast_to(np.arange(20) >= 18, (16, 20)))


def test_a_stored_zero_that_xarray_unpacked_is_no_data(tmp_path):
    packing = {"dtype": "uint16", "scale_factor": 1e-4, "add_offset": -0.1, "_FillValue": None}
    as_cube(np.nan_to_num(TRUTH, nan=-0.1)).to_zarr(tmp_path / "a", encoding=dict.fromkeys(BANDS, packing))
    opened = xr.open_zarr(tmp_path / "a")
    assert float(opened.red.min()) == -0.1
    np.testing.assert_allclose(pixels(checked(opened, BANDS)).swapaxes(0, 1), TRUTH, atol=1e-6)
