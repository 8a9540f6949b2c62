import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from cubesr.io.readers import access, search


@pytest.fixture(autouse=True)
def no_delays(monkeypatch):
    monkeypatch.setattr(access, "RETRY_DELAYS", (0,) * len(access.RETRY_DELAYS))
    monkeypatch.setattr(access, "_COPERNICUS_REQUESTS_A_MINUTE", 1e9)
    monkeypatch.setattr(search, "_RETRY_DELAYS", (0,) * len(search._RETRY_DELAYS))
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.001")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def logs(caplog):
    """As ``pytest.warns``, for the log."""

    @contextmanager
    def expect(pattern):
        yield
        assert re.search(pattern, caplog.text)

    return expect


class FileServer:
    def __init__(self, port, rules, log):
        self.host, self._rules, self._log = f"127.0.0.1:{port}", rules, log
        self.follow()

    def follow(self, **rules):
        """The rules that file_server.py reads."""
        self._rules.write_text(json.dumps(rules))

    def publish(self, item, query="", root=None):
        """A copy of an item whose assets are read through this server."""
        remote = item.clone()
        for asset in remote.assets.values():
            asset.href = f"{root or f'http://{self.host}'}{asset.href}{query}"
        return remote

    @property
    def requests(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]


@pytest.fixture
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    files = folder / "rules.json", folder / "log"
    files[1].touch()
    command = [sys.executable, "-S", Path(__file__).with_name("file_server.py"), *files]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        yield FileServer(int(process.stdout.readline()), *files)
        process.kill()
