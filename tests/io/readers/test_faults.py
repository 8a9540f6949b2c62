"""Reading from a faulty HTTP server on loopback."""

import itertools
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import TARGET, item, pixels, texture

import cubesr
from cubesr.errors import ReadError
from cubesr.io.readers import access as files


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Gives a function from ``fault(method, path, first byte)`` to a served cube and its local twin.

    A fault is a status, "cut" for half a body, "drop" for no answer, or None.
    """
    monkeypatch.setattr(files, "RETRY_DELAYS", (0,) * len(files.RETRY_DELAYS))
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.001")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    scene, faults = item(tmp_path, "flaky", texture(40, 1100)), []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            content = Path(self.path.partition("?")[0]).read_bytes()
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            first, last = (int(span[1]), min(int(span[2]), len(content) - 1)) if span else (0, len(content) - 1)
            fault, body = faults[0](self.command, self.path, first), content[first : last + 1]
            if fault == "drop":
                return
            body = b"try later" if isinstance(fault, int) else body
            self.send_response(fault if isinstance(fault, int) else 206 if span else 200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
            self.end_headers()
            self.wfile.write(body[: len(body) // (1 + (fault == "cut"))] * (self.command == "GET"))

        do_GET = do_HEAD = answer

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def start(fault):
            faults.append(fault)
            remote = scene.clone()
            for asset in remote.assets.values():
                asset.href = f"http://127.0.0.1:{server.server_port}{asset.href}"
            return cubesr.open_sentinel2(remote), cubesr.open_sentinel2(scene)

        yield start
        server.shutdown()


def upscaled(cube):
    return pixels(cube.sr.upscale("bicubic", target=TARGET).compute(scheduler="sync"))


@pytest.mark.parametrize("fault", [429, 500, 502, 503, 504, "cut", "drop"])
@pytest.mark.parametrize("where", ["start", "pixels"])
def test_passing_faults_change_nothing(served, fault, where):
    seen = Counter()

    def respond(method, path, first):
        if where == "start" or first:
            seen[path] += 1
            return fault if seen[path] <= 4 else None

    remote, local = served(respond)
    assert np.array_equal(upscaled(remote), upscaled(local))
    assert max(seen.values()) > 4


@pytest.mark.parametrize("fault", [503, 404, "cut", "drop"])
def test_a_lasting_fault_names_the_item_and_the_write_can_go_on(served, fault, tmp_path):
    broken = [True]
    remote, local = served(lambda method, path, first: fault if broken and "B03" in path else None)
    with pytest.raises(ReadError, match="green of item flaky"):
        remote.sr.upscale("bicubic", target=TARGET).sr.to_zarr(tmp_path / "a.zarr")
    broken.clear()
    remote.sr.upscale("bicubic", target=TARGET).sr.to_zarr(tmp_path / "a.zarr")
    assert np.array_equal(pixels(xr.open_zarr(tmp_path / "a.zarr")), upscaled(local))


def test_a_job_outlives_its_tokens(served, monkeypatch):
    """Every third token expires in the middle of its read."""
    tokens, uses = itertools.count(), Counter()
    monkeypatch.setattr(files, "sign_href", lambda href: f"{href}?sig={next(tokens)}" if "://" in href else href)

    def respond(method, path, first):
        token = int(path.partition("sig=")[2])
        uses[token] += 1
        return 403 if token % 3 == 0 and uses[token] > 1 else None

    remote, local = served(respond)
    assert not uses
    assert np.array_equal(upscaled(remote), upscaled(local))
    assert uses[0] > 1
