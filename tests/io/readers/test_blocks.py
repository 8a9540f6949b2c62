"""Each block of a file is fetched and decoded once, and a dry run tells the bytes."""

import gc
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from helpers import TARGET, item, pixels, texture

import cubesr
from cubesr.io.readers import block_cache
from cubesr.io.readers.block_cache import BlockCache
from cubesr.io.readers.block_reader import BlockReader, Part, Raster
from cubesr.io.readers.scene import Asset

LAYOUTS = {
    "tiles": {"tiled": True, "blockxsize": 256, "blockysize": 256, "interleave": "band"},
    "small tiles of all bands": {"tiled": True, "blockxsize": 48, "blockysize": 32, "interleave": "pixel"},
    "strips": {"blockysize": 7},
}
STORED = np.random.default_rng(0).integers(1, 9, (2, 300, 700), "uint16")


@pytest.fixture(autouse=True)
def temporary(tmp_path):
    with dask.config.set({"temporary-directory": str(tmp_path / "temporary")}):
        yield tmp_path / "temporary"


def write(path, values=STORED, **layout):
    grid = {"crs": "EPSG:32631", "transform": Affine(10, 0, 400_000, 0, -10, 5_000_000)}
    with rasterio.open(path, "w", "GTiff", 700, 300, 2, dtype="uint16", compress="zstd", **grid, **layout) as file:
        file.write(values)
    return Raster.of(Asset(str(path)), "a file")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_overlapping_windows_decode_each_pixel_once(tmp_path, monkeypatch, layout):
    raster, cache = write(tmp_path / "a.tif", **LAYOUTS[layout]), BlockCache()
    decoded, decode = [], BlockReader._decode
    monkeypatch.setattr(BlockReader, "_decode", lambda *call: decoded.append(call[2:]) or decode(*call))
    windows = [np.s_[y : y + 170, x : x + 300] for y in (0, 130) for x in (400, 0, 230)]
    parts = [Part(raster, band, window) for window in windows for band in (2, 1)]
    with ThreadPoolExecutor(4) as pool:  # each with a reader of its own, as in separate processes
        for part, values in zip(parts, pool.map(lambda part: BlockReader(None, cache).read(part), parts), strict=True):
            assert np.array_equal(values, STORED[part.band - 1, *part.window])
    times = np.zeros(STORED.shape, int)
    for bands, window in decoded:
        times[np.subtract(bands, 1), *window] += 1
    assert (times == 1).all()


def test_a_rewritten_file_or_a_damaged_or_missing_cache_changes_nothing(tmp_path, temporary):
    reader, window = BlockReader(None, BlockCache()), np.s_[5:290, 5:600]
    for added in (0, 1000):
        raster = write(tmp_path / "a.tif", STORED + added, **LAYOUTS["tiles"])
        assert np.array_equal(reader.read(Part(raster, 1, window)), STORED[0, *window] + added)
    for block in temporary.glob("*/*"):
        os.truncate(block, 100)
    assert np.array_equal(reader.read(Part(raster, 1, window)), STORED[0, *window] + 1000)
    with dask.config.set({"temporary-directory": str(tmp_path / "a.tif" / "impossible")}):
        assert np.array_equal(BlockReader(None, BlockCache()).read(Part(raster, 1, window)), STORED[0, *window] + 1000)


def test_the_cache_keeps_to_its_room_and_goes_with_its_cube(temporary, monkeypatch):
    monkeypatch.setattr(block_cache, "_MAX_BYTES", 3500)
    monkeypatch.setattr(BlockCache, "_until_sweep", 0)
    (abandoned := temporary / "cubesr-blocks-of-a-killed-process").mkdir(parents=True)
    os.utime(abandoned, (0, 0))
    cache = BlockCache()
    for name in "abcdef":
        assert cache.claim(name)
        cache.save(name, np.zeros(1000, "uint8"))
        cache.release(name)
    assert [name in cache for name in "abcdef"] == [False] * 3 + [True] * 3
    assert pickle.loads(pickle.dumps(cache)) is cache
    del cache
    gc.collect(0)
    assert not list(temporary.iterdir())


def test_the_claim_of_a_dead_process_is_taken_over(temporary):
    cache = BlockCache()
    assert cache.claim("a")
    assert not cache.claim("a")
    next(temporary.glob("*/a.claim")).write_bytes(
        subprocess.check_output([sys.executable, "-Sc", "import os; print(os.getpid())"])
    )
    cache.wait("a")
    assert cache.claim("a")


def test_a_job_fetches_its_bytes_once_and_as_its_dry_run_said(server, tmp_path):
    ground = 0.4 * texture(48, 1100)
    options = {"reflectance_20m": ground[[0, 3, 3, 3, 1, 2], ::2, ::2]}
    items = [item(tmp_path, f"d{day}", ground, day=day, scl=4 + 5 * (day == 5), **options) for day in range(0, 25, 5)]
    remote, local = (cubesr.open_sentinel2(each, bands="all") for each in (map(server.publish, items), items))
    mask = np.zeros(remote.red.shape, bool)
    mask[2] = True
    options = {"target": TARGET, "revisits": 2, "mask": mask, "max_days": 20}
    estimate = remote.sr.dry_run("bicubic", **options)
    before = len(server.requests)
    selected = [pixels(cube.sr.upscale("bicubic", **options).isel(y=slice(8))) for cube in (remote, local)]
    assert np.array_equal(*selected)
    spans = defaultdict(list)
    for request in server.requests[before:]:
        spans[request["path"]].append(range(*request["sent"]))
    fetched = sum(len(span) for each in spans.values() for span in each)
    assert fetched <= 1.1 * sum(len(set().union(*each)) for each in spans.values())
    assert estimate.download_bytes == pytest.approx(fetched, rel=0.25)
    assert not [path for path in spans if "/d5/B" in path or "/d10/B" in path]  # the cloudy and the masked date


def test_a_dry_run_gives_the_bytes_of_a_clear_sky_and_of_all_dates_whatever_is_cached(server, tmp_path):
    items = [server.publish(item(tmp_path, f"d{day}", 0.4 * texture(64, 64), day=day)) for day in range(0, 40, 5)]
    cube = cubesr.open_sentinel2(items)
    cube.compute()
    estimate = cube.sr.dry_run("bicubic", target=TARGET, revisits=4)
    size = sum(path.stat().st_size for path in tmp_path.glob("d*/B*.tif"))
    assert (estimate.download_bytes, estimate.most_download_bytes) == pytest.approx((size / 2, size), rel=0.1)


@pytest.mark.parametrize("resolution", [15, 70])  # the second from an overview
def test_an_archive_on_a_server_equals_the_one_on_disk(server, tmp_path, resolution):
    write(path := tmp_path / "a.tif", **LAYOUTS["tiles"])
    with rasterio.open(path, "r+") as file:
        file.write_mask(np.broadcast_to(np.arange(700) > 99, (300, 700)))
        file.build_overviews([2])
    options = {"bands": ["red", "nir"], "dates": 2020, "resolution": resolution}
    remote, local = (cubesr.open_archive(f"{root}{path}", **options) for root in (f"http://{server.host}", ""))
    assert remote.equals(local)
    assert remote.red.isnull().mean() == pytest.approx(1 / 7, abs=0.02)


def test_jpeg_2000_on_a_server(server, tmp_path):
    scene = item(tmp_path, "a", 0.4 * texture(256, 512), scl=None)
    expected = cubesr.open_sentinel2(scene).compute()
    for asset in scene.assets.values():
        cog, asset.href = asset.href, asset.href.replace(".tif", ".jp2")
        options = {"reversible": "yes", "quality": 100, "blockxsize": 256, "blockysize": 256}
        rasterio.shutil.copy(cog, asset.href, driver="JP2OpenJPEG", **options)
    cube = cubesr.open_sentinel2(server.publish(scene))
    sizes = sum(path.stat().st_size for path in tmp_path.glob("a/*.jp2"))
    assert cube.isel(y=slice(8)).sr.dry_run("bicubic").download_bytes == pytest.approx(sizes, rel=0.25)
    assert cube.equals(expected)
