"""Reading from a faulty or fussy server on loopback."""

import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import xarray as xr
from distributed import Client
from helpers import TARGET, item, pixels, texture

import cubesr
from cubesr.errors import ReadError
from cubesr.io.readers import access

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")  # of cut headers


@pytest.fixture
def scene(tmp_path):
    return item(tmp_path, "flaky", texture(40, 600))


def read(source):
    return pixels(cubesr.open_sentinel2(source).compute(scheduler="sync"))


@pytest.mark.parametrize("fault", [429, 500, 503, "cut", "drop"])
@pytest.mark.parametrize("after_header", [False, True])
def test_passing_faults_change_nothing(server, scene, fault, after_header):
    server.follow(fault=fault, times=4, after_header=after_header)
    assert np.array_equal(read(server.publish(scene)), read(scene))
    assert max(Counter(request["path"] for request in server.requests if request["fault"]).values()) == 4


def test_a_cut_header_is_read_again(server, scene):
    server.follow(fault="cut", times=2)
    href = server.publish(scene).assets["B04"].href
    assert (
        cubesr.open_archive(href, bands=["red"], dates=2020).rio.bounds() == cubesr.open_sentinel2(scene).rio.bounds()
    )


def test_a_rate_limit_is_waited_out_for_longer_than_an_outage(server, scene):
    attempts = {}
    for fault in (503, 429):
        server.follow(fault=fault)
        with pytest.raises(ReadError, match=str(fault)):
            cubesr.open_sentinel2(server.publish(scene, f"?{fault}")).red.compute()
        attempts[fault] = sum(request["fault"] == fault for request in server.requests)
    assert attempts[429] > attempts[503]


@pytest.mark.parametrize("fault", [404, "cut", "drop"])
def test_a_lasting_fault_names_the_item(server, scene, fault):
    cube = cubesr.open_sentinel2(server.publish(scene))
    server.follow(fault=fault, match="B03")
    with pytest.raises(ReadError, match=r"green of item flaky.*exclude="):
        cube.green.compute()
    server.follow()
    assert np.array_equal(cube.green, cubesr.open_sentinel2(scene).green)


def test_a_write_goes_on_after_an_outage(server, scene, tmp_path):
    remote, local = (
        cubesr.open_sentinel2(s).sr.upscale("bicubic", target=TARGET) for s in (server.publish(scene), scene)
    )
    server.follow(fault=503, match="B03")
    with pytest.raises(ReadError, match=r"green of item flaky.*exclude="):
        remote.sr.to_zarr(tmp_path / "a.zarr")
    server.follow()
    remote.sr.to_zarr(tmp_path / "a.zarr")
    assert np.array_equal(pixels(xr.open_zarr(tmp_path / "a.zarr")), pixels(local))


@pytest.mark.parametrize(("fault", "match"), [(503, "/second/"), (403, "/second/"), (404, "")])
def test_an_outage_never_becomes_a_hole(server, tmp_path, fault, match):
    items = [server.publish(item(tmp_path, name, texture(8, 8), day=day)) for day, name in enumerate(["a", "second"])]
    server.follow(fault=fault, match=match)
    with pytest.raises(ReadError, match="item second"):
        cubesr.open_sentinel2(items).red[1].compute()


def test_a_file_that_the_server_lacks_is_left_out(server, tmp_path, logs):
    items = [server.publish(item(tmp_path, name, texture(8, 8), day=day)) for day, name in enumerate(["a", "second"])]
    server.follow(fault=404, match="/second/")
    with logs("second is left out"):
        assert cubesr.open_sentinel2(items).red.isnull().mean(["y", "x"]).values.tolist() == [0, 1]


@pytest.mark.parametrize("file", ["B04", "B03", "SCL", "B11"])
def test_a_result_shows_that_a_file_of_its_target_was_lost(server, tmp_path, file):
    ground = 0.4 * texture(16, 16)
    options = {"reflectance_20m": ground[[0, 3, 3, 3, 1, 2], ::2, ::2]}
    items = [server.publish(item(tmp_path, f"d{day}", ground, day=day, **options)) for day in (0, 5, 10)]
    server.follow(fault=404, match=f"/d0/{file}")
    fine = cubesr.open_sentinel2(items, bands="all").sr.upscale("bicubic", target=TARGET).compute()
    is_replaced = file != "B11"  # a band of 20 m is missing by itself
    assert (fine.target_hidden == is_replaced).all()
    assert (fine.days_from_target == 5 * is_replaced).all()
    assert (fine.swir16.notnull() == is_replaced).all()
    assert fine.green.notnull().all()


def test_a_job_outlives_its_tokens(server, scene, monkeypatch):
    """Each token that starts with 1 expires in the middle of its read."""
    tokens = itertools.count()
    monkeypatch.setattr(
        access, "sign_href", lambda href: f"{href}?sig={(n := next(tokens)) % 2}-{n}" if "://" in href else href
    )
    server.follow(fault=403, match="sig=1", skip=1)
    assert np.array_equal(read(server.publish(scene)), read(scene))
    assert any(request["fault"] for request in server.requests)


@pytest.fixture
def s3_on_loopback(server, monkeypatch):
    """With keys in the environment, so that nothing looks for others."""
    settings = {"AWS_S3_ENDPOINT": server.host, "AWS_HTTPS": "NO", "AWS_VIRTUAL_HOSTING": "FALSE"}
    for name, value in (settings | {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}).items():
        monkeypatch.setenv(name, value)
    opened = rasterio.open

    def open_bucket(path, *args, **kwargs):  # the suite's guard takes a bucket for a host
        return opened(str(path).replace("s3://", "/vsis3/"), *args, **kwargs)

    monkeypatch.setattr(rasterio, "open", open_bucket)


@pytest.mark.usefixtures("s3_on_loopback")
@pytest.mark.parametrize(("bucket", "known"), [("deafrica-sentinel-2", True), ("some-open-data", False)])
def test_public_buckets_are_read_anonymously(server, scene, bucket, known):
    server.follow(anonymous=True, bucket=f"/{bucket}")
    assert np.array_equal(read(server.publish(scene, root=f"s3://{bucket}")), read(scene))
    assert len({r["path"] for r in server.requests if r["auth"] and r["path"].endswith(".tif")}) == (0 if known else 1)


@pytest.mark.usefixtures("s3_on_loopback")
@pytest.mark.parametrize("on_cluster", [False, True])
def test_copernicus_gets_four_connections(server, tmp_path, on_cluster, monkeypatch):
    items = [server.publish(item(tmp_path, f"d{day}", texture(8, 8), day=day), root="s3://eodata") for day in range(3)]
    server.follow(bucket="/eodata", delay=0.05)
    cube = cubesr.open_sentinel2(items).sr.cloud_mask()  # whose downloads run in the background
    if on_cluster:
        monkeypatch.setattr(access, "_copernicus_slots", None)  # a process's own count is not enough
        with Client(
            processes=False, protocol="tcp", host="127.0.0.1", n_workers=2, threads_per_worker=6, dashboard_address=None
        ):
            cube.compute()
    else:
        cube.compute(scheduler="threads", num_workers=12)
    assert 1 < max(request["busy"] for request in server.requests) <= 4


def test_copernicus_gets_no_more_requests_than_it_allows(monkeypatch):
    slept = []
    monkeypatch.setattr(access, "_COPERNICUS_REQUESTS_A_MINUTE", 2000)
    monkeypatch.setattr(access, "time", SimpleNamespace(monotonic=lambda: 0, sleep=slept.append))
    for href in ("s3://eodata/a.jp2", "s3://sentinel-cogs/a.tif"):
        access.read_with_retries(lambda *_: None, href, None, "a file", requests=500)
    assert slept == [60]  # on each of four connections


def test_a_download_in_the_background_concludes_nothing_from_an_outage():
    def fail(*_):
        raise OSError("HTTP response code: 503")

    with pytest.raises(access.OutageError) as raised:
        access.run_in_background(lambda: access.read_with_retries(fail, "http://127.0.0.1/a.tif", None, "a file"))()
    assert not isinstance(raised.value, ReadError)
