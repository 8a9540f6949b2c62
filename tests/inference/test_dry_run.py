"""A dry run foretells the reads of the job."""

import numpy as np
import pytest
from helpers import TARGET, item, no_computing, texture

import cubesr
from cubesr.blocks.sources import SourceArray
from cubesr.inference import forecast
from cubesr.io.readers.mosaic import Mosaic
from cubesr.revisits import frames


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    ground = 0.4 * texture(24, 24)  # dark, since pale ground may be haze and is compared with more dates
    return cubesr.open_sentinel2([item(folder, f"d{day}", ground, day=day) for day in range(-40, 45, 5)])


@pytest.mark.parametrize(
    "options",
    [
        {"target": TARGET, "revisits": 1},
        {"target": TARGET, "revisits": 7},
        {"target": [TARGET, "2023-06-20"], "revisits": 3, "geometry": "own"},
        {"target": "2023-06-05/2023-06-25", "revisits": 5},
        {"target": "2023-06-01/2023-07-31", "every": "MS", "revisits": 3, "geometry": "own"},
    ],
)
def test_reads_under_a_clear_sky(cube, monkeypatch, options):
    reads, original = [], SourceArray.__getitem__
    monkeypatch.setattr(SourceArray, "__getitem__", lambda *args: reads.append(args) or original(*args))
    with no_computing():
        estimate = cube.sr.dry_run("bicubic", **options)
    cube.sr.upscale("bicubic", **options).compute()
    assert estimate.least_reads == len(reads) < estimate.most_reads


def test_a_probe_finds_the_dates_that_clouds_beyond_the_scl_add(tmp_path, monkeypatch):
    ground, cloud = 0.4 * texture(24, 600), 0.5 * (np.arange(600) < 100)  # in the first tile alone
    items = [item(tmp_path, f"d{day}", ground + cloud * (abs(day) == 5), day=day) for day in range(-20, 25, 5)]
    cube, options = cubesr.open_sentinel2(items), {"target": TARGET, "revisits": 3}
    monkeypatch.setattr(Mosaic, "is_remote", True)
    monkeypatch.setattr(frames, "_IMAGES_AHEAD", 0)  # so that all that is announced is also read
    foreseen = cube.sr.dry_run("bicubic", **options).least_reads
    monkeypatch.setattr(forecast, "_PROBED_FROM_BLOCKS", 1)
    probed = cube.sr.dry_run("bicubic", **options).least_reads
    monkeypatch.setattr(Mosaic, "is_remote", False)  # or announced reads would be counted too
    reads, original = [], SourceArray.__getitem__
    monkeypatch.setattr(SourceArray, "__getitem__", lambda *args: reads.append(args) or original(*args))
    cube.sr.upscale("bicubic", **options).compute()
    assert foreseen < probed == len(reads)
