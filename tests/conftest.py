import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import cpu_torchvision  # noqa: F401
import fsspec
import pytest
import rasterio
from hypothesis import settings

from cubesr import demo
from cubesr.errors import ModelError
from cubesr.models import hub

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=12)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """The real items link to real providers, and neither Python nor GDAL may follow those links."""

    def guard(owner, name, host_of):
        original = getattr(owner, name)

        def guarded(address, *args, **kwargs):
            if host_of(address) not in ("127.0.0.1", "localhost", None):
                pytest.fail(f"tried to reach {address}")
            return original(address, *args, **kwargs)

        monkeypatch.setattr(owner, name, guarded)

    guard(socket, "getaddrinfo", lambda host: host)
    guard(rasterio, "open", lambda path: urlsplit(str(path)).hostname)


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("CUBESR_DATA")):
        pytest.skip("set CUBESR_DATA to the folder of real imagery and items (docs/development.md)")
    return Path(folder)


def _from_hub(address):
    """Session fixtures run outside the guard. Tests that use the file then switch the hub's client off."""
    try:
        return hub.download(address)
    except ModelError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def vgg16():
    return _from_hub("hf://timm/vgg16.tv_in1k")


@pytest.fixture(scope="session")
def resnet18():
    return _from_hub("hf://timm/resnet18.a1_in1k")


@pytest.fixture
def hub_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    """The demo's catalog.json."""
    return demo.make_catalog(tmp_path_factory.mktemp("town"))


@pytest.fixture(scope="session")
def s3():
    """fsspec's options for moto's S3 server on loopback, which has the bucket ``cubes``."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
    fsspec.filesystem("s3", **options).mkdir("cubes")
    yield options
    server.stop()


@pytest.fixture
def stac_api(tmp_path):
    """Start ``rustac serve`` on some items, and give its URL."""
    servers = []

    def start(items):
        file = tmp_path / f"items{len(servers)}.json"
        features = [item.to_dict(transform_hrefs=False) | {"links": []} for item in items]
        file.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = ["--addr", f"127.0.0.1:{port}", "--use-duckdb", "false", "--create-collections"]
        servers.append(subprocess.Popen([Path(sys.executable).with_name("rustac"), "serve", *options, file]))
        for _ in range(300):
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    return f"http://127.0.0.1:{port}"
            time.sleep(0.1)
        pytest.fail("rustac did not start")

    yield start
    for server in servers:
        server.kill()
        server.wait()


@pytest.fixture
def http_server():
    """Serve ``respond(method, path, body) -> (status, json or bytes[, headers])`` on loopback, and give the URL."""
    servers = []

    def start(respond):
        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, document, *headers = respond(self.command, self.path, json.loads(body) if body else None)
                content = document if isinstance(document, bytes) else json.dumps(document).encode()
                self.send_response(status)
                for name, value in ({"Content-Length": len(content)} | dict(*headers)).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content * (self.command != "HEAD"))

            do_GET = do_POST = do_HEAD = answer

            def log_message(self, *args):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
