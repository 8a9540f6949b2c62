"""Whether pixels carry the +1000: a verdict is right, or there is none."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import rasterio

from cubesr.io.readers.offset import carries_offset, compare_with_dates, mask_clouds


def verdict(stored, scl):
    red, _, blue, nir = stored / 1e4
    seen = (red != 0) & (nir != 0)
    return carries_offset(red[seen], nir[seen], np.minimum(red, blue)[seen & (scl == 4)])


@pytest.mark.parametrize(
    ("patches", "expected"),
    [
        ([((400, 700, 300, 3500), 4)], False),
        ([((1400, 1700, 1300, 4500), 4)], True),
        ([((1400, 1700, 1300, 4500), 7)], None),  # or haze
        ([((1100, 1000, 850, 2900), 4)], None),  # a dry savanna
        ([((3000, 2500, 1800, 3800), 5)], None),
        ([((200, 300, 300, 100), 6)], False),
        ([((750, 900, 900, 800), 6)], None),  # overcorrected water, or muddy
        ([((1400, 1700, 1300, 4500), 4), ((700, 700, 500, 900), 2)], True),  # overcorrected shadow
        ([((1400, 1700, 1300, 4500), 4), ((100, 100, 100, 300), 2)], None),
        ([((0, 0, 0, 0), 0)], None),
    ],
)
def test_kinds_of_ground(patches, expected):
    values, classes = (np.repeat(part, 100, 0) for part in zip(*patches, strict=True))
    assert verdict(values.T, classes) is expected


def test_no_real_scene_is_misjudged(real_data):
    flanders = np.load(real_data / "sentinel2/flanders.npz")
    sets = {"classified": list(zip(flanders["rgbn"], flanders["scl"], strict=True)), "bare": []}
    for path in (real_data / "sentinel2").rglob("*.tif"):
        with rasterio.open(path) as file:
            sets["bare"].append((file.read(), 7))
    tally = Counter(
        (kind, added, verdict(np.where(stored > 0, stored + added, 0), scl))
        for kind, scenes in sets.items()
        for stored, scl in scenes
        for added in (0, 1000)
    )
    assert not any(tally[kind, 0, True] or tally[kind, 1000, False] for kind in sets)
    leafy = sum((scl == 4).sum() >= 50 for _, scl in sets["classified"])
    assert min(tally["classified", 0, False], tally["classified", 1000, True]) > 0.9 * leafy
    assert tally["bare", 0, False] > 0.9 * len(sets["bare"])


@pytest.mark.parametrize("with_scl", [True, False])
def test_no_real_scene_is_misjudged_by_its_neighbours(real_data, with_scl):
    flanders = np.load(real_data / "sentinel2/flanders.npz")
    scenes = np.where(flanders["rgbn"] > 0, flanders["rgbn"] / 1e4, np.nan)[:, [0, 2, 3]]
    scenes = np.stack(list(map(mask_clouds, scenes, flanders["scl"]))) if with_scl else scenes
    times = flanders["time"].astype("M8[D]")
    clear, tally = np.isin(flanders["scl"], [4, 5]).mean((1, 2)) > 0.7, Counter()
    for (step, scene), added in product(enumerate(scenes), (False, True)):
        nearest = np.argsort(np.abs(times - times[step]))[1:]
        verdict = compare_with_dates(scene + 0.1 * added, scenes[nearest])
        tally[bool(clear[step]), None if verdict is None else verdict == added] += 1
    assert not tally[True, False]
    assert not with_scl or not tally[False, False]
    assert tally[True, True] > 0.7 * 2 * clear.sum()
