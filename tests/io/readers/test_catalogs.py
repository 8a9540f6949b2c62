"""Catalogs as providers serve them: one bad scene does not end a job, and never gives a wrong value."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import CLOUD, TARGET, item, pixels, texture

import cubesr
from cubesr.errors import InputError, ReadError, SourceError

DESERT, FIELDS = texture(32, 32) + 0.2, texture(32, 32) * np.reshape([0.25, 0.4, 0.25, 1], (4, 1, 1))
FLAG = "earthsearch:boa_offset_applied"


def legacy(folder, name, ground, *, stored_offset, flag, baseline="04.00", scl=5, **options):
    """An item of Earth Search's older collection, where a false flag says nothing."""
    scene = item(folder, name, ground, baseline="04.00" if stored_offset else "03.00", scl=scl, **options)
    scene.properties |= {"s2:processing_baseline": baseline, FLAG: flag}
    return scene


def settled(folder, name, ground=DESERT, **options):
    return legacy(folder, name, ground, stored_offset=False, flag=True, **options)


def doubtful(folder, name, stored_offset, ground=DESERT, **options):
    return legacy(folder, name, ground, stored_offset=stored_offset, flag=False, **options)


def shows(cube, ground):
    return np.allclose(pixels(cube), ground[:, None], atol=1e-4)


def test_neighbouring_dates_settle_an_offset(tmp_path):
    items = [doubtful(tmp_path, "with", True), doubtful(tmp_path, "without", False, day=5)]
    items += [settled(tmp_path, "cloudy", DESERT + 0.1, day=2, scl=CLOUD), settled(tmp_path, "clear", day=20)]
    assert shows(cubesr.open_sentinel2(items, chunks=20).isel(time=[0, 2, 3]), DESERT)


def test_neighbours_that_disagree_settle_nothing(tmp_path, logs):
    items = [
        doubtful(tmp_path, "open", True),
        settled(tmp_path, "a", day=5),
        settled(tmp_path, "b", DESERT + 0.1, day=9),
    ]
    with logs("open is left out.*has_offset"):
        assert cubesr.open_sentinel2(items).red[0].isnull().all()


def test_a_lender_that_cannot_be_judged_is_left_out(tmp_path, logs):
    items = [settled(tmp_path, "target"), settled(tmp_path, "far", day=20)]
    odd = doubtful(tmp_path, "odd", True, DESERT + 0.2, day=5)
    with logs("odd is left out"):
        fine = cubesr.open_sentinel2([*items, odd]).sr.upscale("sen4x-lite", target=TARGET).compute()
    empty = settled(tmp_path, "empty", DESERT * np.nan, day=5, scl=np.full((16, 16), 5))
    expected = cubesr.open_sentinel2([*items, empty]).sr.upscale("sen4x-lite", target=TARGET)
    assert np.array_equal(pixels(fine), pixels(expected))


def test_with_nothing_settled_the_error_asks_for_has_offset(tmp_path):
    items = [doubtful(tmp_path, name, True, day=day) for day, name in enumerate("ab")]
    with pytest.raises(SourceError, match="has_offset=True"):
        cubesr.open_sentinel2(items).compute()
    assert shows(cubesr.open_sentinel2(items, has_offset=True), DESERT)
    assert shows(cubesr.open_sentinel2(items, has_offset=False), DESERT + 0.1)


def test_a_blanket_has_offset_spares_scenes_that_metadata_or_pixels_settle(tmp_path, logs):
    items = [doubtful(tmp_path, "open", True), settled(tmp_path, "flagged", FIELDS, day=5)]
    items.append(doubtful(tmp_path, "dark", False, FIELDS, day=10, scl=4))
    with logs("not applied to dark"):
        cube = cubesr.open_sentinel2(items, has_offset=True).compute()
    assert shows(cube.isel(time=[0]), DESERT)
    assert shows(cube.isel(time=[1, 2]), FIELDS)


def test_metadata_is_overridden_only_by_id(tmp_path):
    mislabelled = legacy(tmp_path, "a", DESERT, stored_offset=True, flag=True)
    with pytest.raises(InputError, match=r"has_offset=\{'\*': True\}"):
        cubesr.open_sentinel2(mislabelled, has_offset=True)
    assert shows(cubesr.open_sentinel2(mislabelled, has_offset={"*": True}), DESERT)
    with pytest.warns(UserWarning, match="typo"):
        cubesr.open_sentinel2(mislabelled, has_offset={"typo": True})


def test_a_settled_twin_beats_a_newer_doubtful_one(tmp_path):
    cube = cubesr.open_sentinel2([settled(tmp_path, "old"), doubtful(tmp_path, "new", True, baseline="05.10")])
    assert json.loads(cube.stac_items.item()) == ["old"]
    assert shows(cube, DESERT)


@pytest.mark.parametrize("damage", ["missing", "garbage", "unlisted", "requester-pays"])
@pytest.mark.filterwarnings("ignore:1 scene")
def test_all_bands_fall_back_on_a_twin_together(tmp_path, damage):
    old, new = settled(tmp_path, "old"), settled(tmp_path, "new", DESERT + 0.01, baseline="05.00")
    assert shows(cubesr.open_sentinel2([old, new]), DESERT + 0.01)
    if damage == "missing":
        Path(new.assets["B02"].href).unlink()
    elif damage == "garbage":
        Path(new.assets["B02"].href).write_text("no raster")
    elif damage == "unlisted":
        del new.assets["B02"]
    else:
        new.assets["B02"].href = "s3://sentinel-s2-l2a/tiles/B02.jp2"
        assert "new" in cubesr.open_sentinel2([old, new]).skipped_items  # so that address is never read
    assert shows(cubesr.open_sentinel2([old, new]), DESERT)


def test_a_truncated_file_falls_back_on_its_twin(tmp_path):
    old, new = settled(tmp_path, "old"), settled(tmp_path, "new", baseline="05.00")
    path = Path(new.assets["B03"].href)
    path.write_bytes(path.read_bytes()[:-500])
    assert shows(cubesr.open_sentinel2([old, new]), DESERT)


@pytest.mark.parametrize("damage", ["missing", "garbage", "truncated"])
def test_a_lost_file_leaves_out_its_date(tmp_path, logs, damage):
    items = [settled(tmp_path, name, day=day) for day, name in enumerate(["target", "lost", "good"])]
    path = Path(items[1].assets["B08"].href)
    path.write_bytes(path.read_bytes()[:-500] if damage == "truncated" else b"no raster")
    if damage == "missing":
        path.unlink()
    with logs("lost is left out"):
        fine = cubesr.open_sentinel2(items).sr.upscale("bicubic", target="2023-06-16").compute()
    assert fine.target_hidden.all()
    assert float(fine.nir.mean()) == pytest.approx(DESERT[3].mean(), abs=1e-3)
    with pytest.raises(ReadError, match=r"item lost.*exclude="):
        cubesr.open_sentinel2(items[1]).nir.compute()


def test_verify_records_the_scenes_that_reading_would_leave_out(tmp_path):
    items = [settled(tmp_path, name, day=day) for day, name in enumerate(["good", "gone", "damaged"])]
    items += [doubtful(tmp_path, "odd", True, DESERT + 0.2, day=5), settled(tmp_path, "new", baseline="05.00")]
    for lost in (items[1], items[4]):
        Path(lost.assets["B08"].href).unlink()
    Path(items[2].assets["B02"].href).write_text("no raster")
    cube = cubesr.open_sentinel2(items, verify=True)
    assert shows(cube, DESERT)
    assert cube.sizes["time"] == 1
    assert set(json.loads(cube.sr.upscale("bicubic").attrs["skipped_items"])) == {"gone", "damaged", "odd"}
    with pytest.raises(ReadError, match="item gone"):
        cubesr.open_sentinel2(items[1:3], verify=True)


@pytest.mark.parametrize("header", ["offset", "reflectance", "mask"])
def test_a_header_outranks_its_item(tmp_path, header):
    scene = settled(tmp_path, "a")
    for key in ("B02", "B03", "B04", "B08"):
        with rasterio.open(scene.assets[key].href) as file:
            values, profile = file.read(), file.meta
        values = {"offset": values + 1000, "reflectance": values / np.float32(1e4)}.get(header, values)
        with rasterio.open(scene.assets[key].href, "w", **profile | {"dtype": values.dtype}) as file:
            file.write(values)
            if header == "offset":
                file.scales, file.offsets = [1e-4], [-0.1]
            if header == "mask":
                file.write_mask(np.arange(values.shape[2]) >= 4 + np.zeros(values.shape[1:]))
    cube = cubesr.open_sentinel2(scene).compute()
    assert shows(cube.isel(x=slice(4, None)), DESERT[..., 4:])
    assert cube.nir[..., :4].isnull().all() == (header == "mask")


def test_a_disk_that_goes_away_during_a_job_is_an_error(tmp_path):
    items = [settled(tmp_path / "disk", name, day=day) for day, name in enumerate(["gone", "b", "c"])]
    shutil.rmtree(tmp_path / "disk/gone")
    cube = cubesr.open_sentinel2(items)
    assert cube.red[0].isnull().all()
    shutil.rmtree(tmp_path / "disk")
    with pytest.raises(ReadError, match="item c"):
        cube.red[2].compute()


def test_a_missing_twin_does_not_hide_an_unreadable_scene(tmp_path, server):
    old, new = settled(tmp_path, "old"), settled(tmp_path, "new", baseline="05.00")
    Path(old.assets["B04"].href).unlink()
    server.follow(fault=503, match="/new/")
    new = server.publish(new)
    with pytest.raises(ReadError, match="item new"):
        cubesr.open_sentinel2([old, new, settled(tmp_path, "later", day=5)]).red.compute()


def test_exclude(tmp_path):
    items = [settled(tmp_path, "old"), settled(tmp_path, "new", baseline="05.00"), settled(tmp_path, "S2B_x", day=5)]
    assert cubesr.open_sentinel2(items, exclude=["new", "S2B_*"]).stac_items.values.tolist() == ['["old"]']
    with pytest.warns(UserWarning, match="'typo'.* matches no item"):
        cubesr.open_sentinel2(items, exclude="typo")
    with pytest.raises(SourceError, match=r"No items.*exclude="):
        cubesr.open_sentinel2(items, exclude="*")
    with pytest.raises(InputError, match="must list item ids"):
        cubesr.open_sentinel2(items, exclude=items[:1])


@pytest.mark.parametrize("declared", ["transform", "gsd", "nothing"])
def test_items_of_30_m_are_not_taken_for_sentinel2(tmp_path, declared):
    coarse = settled(tmp_path, "HLS", day=5)
    for asset in coarse.assets.values():
        with rasterio.open(asset.href, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as file:
            file.transform *= Affine.scale(3)
            asset.extra_fields["proj:transform"] = list(file.transform)[:6] if declared == "transform" else None
    coarse.properties["gsd"] = 30 if declared == "gsd" else None
    with pytest.raises(SourceError, match="HLS has pixels of 30 m"):
        cubesr.open_sentinel2(coarse).compute()
    if declared != "nothing":
        with pytest.warns(UserWarning, match="left out.*HLS"):
            cube = cubesr.open_sentinel2([coarse, settled(tmp_path, "good")])
        assert cube.sizes["time"] == 1
        assert list(json.loads(cube.sr.upscale("bicubic").attrs["skipped_items"])) == ["HLS"]
