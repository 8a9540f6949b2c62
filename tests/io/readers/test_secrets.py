"""Tokens reach the server and the workers, and nothing else."""

import logging
import multiprocessing
import pickle
import traceback

import numpy as np
import pytest
import rasterio
from distributed import Client
from helpers import item, pixels, texture

import cubesr
from cubesr.core import secrets
from cubesr.errors import ReadError, SourceError

TOKEN = "SECRETTOKEN"


def open_private(server, scene, how):
    if how != "bearer":
        return cubesr.open_sentinel2(server.publish(scene, how))
    with rasterio.Env(GDAL_HTTP_HEADERS=f"Authorization: Bearer {TOKEN}"):
        return cubesr.open_sentinel2(server.publish(scene))


@pytest.mark.parametrize("how", [f"?sig={TOKEN}", f"?{TOKEN}", f"?sig=a/{TOKEN}", "bearer"])
@pytest.mark.parametrize("fault", [403, "cut"])
def test_tokens_stay_out_of_errors_and_logs(server, tmp_path, caplog, how, fault):
    caplog.set_level(logging.DEBUG)
    server.follow(fault=fault, after_header=fault == "cut")
    with pytest.raises(ReadError, match="item private") as caught:
        open_private(server, item(tmp_path, "private", texture(40, 1100)), how).red.compute()
    assert TOKEN in str(server.requests)
    assert TOKEN not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert caught.value.__context__ is None


@pytest.mark.parametrize("query", [f"key={TOKEN}", TOKEN])
def test_a_failing_api_does_not_show_its_token(http_server, caplog, query):
    caplog.set_level(logging.DEBUG)
    url = http_server(lambda method, path, body: (404, {"unknown key": TOKEN})) + f"/stac?{query}"
    with pytest.raises(SourceError, match="Could not read STAC") as caught:
        cubesr.open_sentinel2(url, bbox=(0, 0, 1, 1))
    assert TOKEN not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize("how", [f"?{TOKEN}", "bearer"])
def test_a_pickled_cube_holds_no_token(server, tmp_path, monkeypatch, how):
    server.follow(token=TOKEN)
    cube = open_private(server, item(tmp_path, "private", texture(8, 8)), how)
    saved = pickle.dumps(cube)
    assert (
        TOKEN.encode() not in saved + pickle.dumps(cube.sr.upscale("bicubic")) + repr(dict(cube.red.data.dask)).encode()
    )
    with monkeypatch.context() as patch:
        patch.setattr(multiprocessing.current_process(), "authkey", b"another")  # as in an unrelated process
        patch.setattr(secrets, "_KEY_WAIT_S", 0)
        with pytest.raises(ReadError, match=r"(?i)pickled cube.*open.*again"):
            pickle.loads(saved).red.compute()
    assert np.allclose(pixels(pickle.loads(saved))[:, 0], texture(8, 8), atol=1e-4)


def test_an_archive_holds_no_token(server, tmp_path):
    server.follow(token=TOKEN)
    href = server.publish(item(tmp_path, "a", texture(8, 8)), f"?{TOKEN}").assets["B04"].href
    archive = cubesr.open_archive(href, bands=["red"], dates=2020)
    assert TOKEN.encode() not in pickle.dumps(archive)
    assert archive.red.notnull().all()


def test_tokens_reach_the_workers_of_a_cluster(server, tmp_path):
    server.follow(token=TOKEN)
    cubes = [
        open_private(server, item(tmp_path, f"p{n}", texture(8, 8)), how)
        for n, how in enumerate([f"?{TOKEN}", "bearer"])
    ]
    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as client:
        client.run(lambda: setattr(multiprocessing.current_process(), "authkey", b"another"))
        assert all(np.allclose(cube.red[0], texture(8, 8)[0], atol=1e-4) for cube in cubes)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("'https://me:p@ss@host/a.tif?sig=x&se=1': gone", "'https://host/a.tif': gone"),
        ("GET /a.tif?token HTTP/1.1", "GET /a.tif HTTP/1.1"),
        ("GET http://host Headers: {'Authorization': 'Bearer x'} Timeout: 5", "GET http://host Timeout: 5"),
        ("Which band? Name it.", "Which band? Name it."),
    ],
)
def test_redaction(text, expected):
    assert secrets.redact(text) == expected
