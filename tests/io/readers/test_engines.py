"""stackstac in place of the default reader."""

import logging
import traceback

import numpy as np
import pytest
from helpers import item, texture
from pyproj import Transformer

import cubesr
from cubesr.errors import ReadError
from cubesr.io.readers import assets

pytest.importorskip("stackstac")


def test_the_same_pixels_without_odc(tmp_path, monkeypatch):
    edge, classes = texture(64, 64), np.random.default_rng(0).integers(2, 12, (32, 32))
    edge[:, :, 40:] = np.nan
    x, y = np.round(Transformer.from_crs(32631, 32632).transform(700_300, 6_099_900), -1)
    items = [
        item(tmp_path, "edge", edge, scl=classes, corner=(700_005, 6_100_005)),
        item(tmp_path, "warped", texture(64, 64, 1), scl=classes, crs="EPSG:32632", corner=(x, y), baseline="02.14"),
        item(tmp_path, "shifted", texture(64, 64, 2), day=5, scl=None, corner=(700_002, 6_100_001)),
    ]
    expected = cubesr.open_sentinel2(items, crs=32631).compute()
    assert 0.2 < expected.red.isnull().mean() < 0.8
    monkeypatch.setattr(assets, "RioDriver", None)
    assert cubesr.open_sentinel2(items, crs=32631, engine="stackstac", chunks=50).compute().identical(expected)


def test_a_missing_file_is_an_error_without_its_token(tmp_path, http_server, caplog):
    url, gone = http_server(lambda *request: (404, {})), item(tmp_path, "gone", texture(8, 8))
    gone.assets["B04"].href = f"{url}/B04.tif?sig=SECRET"
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ReadError, match=r"red of item gone.*404") as caught:
        cubesr.open_sentinel2(gone, engine="stackstac").red.compute()
    assert "SECRET" not in "".join(traceback.format_exception(caught.value)) + caplog.text
