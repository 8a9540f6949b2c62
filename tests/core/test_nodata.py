"""The array-level rules: no-data, scaling, plausible reflectance and scene classes."""

import numpy as np
import pytest
import rasterio

from cubesr.core.nodata import find_nodata
from cubesr.core.radiometry import check_reflectance, decode_band
from cubesr.core.scl import decode_scl, find_mask_classes, is_binary_mask
from cubesr.errors import InputError
from cubesr.sensors import RGBN

FIELDS = np.reshape([0.04, 0.07, 0.03, 0.3], (4, 1, 1)) * np.random.default_rng(0).uniform(0.7, 1.3, (16, 16))


@pytest.mark.parametrize(
    ("stored", "empty"),
    [
        ((400, 700, 300, 3000), False),
        ((150, 300, 250, 0), False),  # water
        ((0, 120, 200, 0), False),  # deep water
        ((350, 590, 0, 4200), False),  # overcorrected forest
        ((0, 0, 0, 1100), False),
        ((-300, 200, -500, 2200), False),
        ((0, 0, 0, 0), True),
        ((400, 0, 300, 3000), True),  # the edge of a swath, band by band
        ((2500, 2000, 0, 3000), True),
        ((1200, 900, 600, 0), True),
        ((0, 0, 300, 0), True),
        ((2500, 2000, 1500, 0), True),
        ((400, 700, 300, np.nan), True),
        ((400, 700, 300, np.inf), True),
        ((400, -999, 300, 3000), True),
        ((400, -9999, 300, 3000), True),
    ],
)
def test_stored_numbers_and_reflectance_follow_one_rule(stored, empty):
    image = np.reshape(stored, (4, 1, 1)).astype("float32")
    assert find_nodata(image, scale=1e-4) == find_nodata(image, 0, scale=1e-4) == empty
    assert find_nodata(image / 10_000, scale=1) == empty
    decoded = np.stack(
        [decode_band(band, 1e-4, 0, None, lambda: image, [role, *RGBN]) for role, band in zip(RGBN, image, strict=True)]
    )
    assert np.isnan(decoded).any() == empty
    assert np.array_equal(decoded[~np.isnan(decoded)], (image / 10_000)[~np.isnan(decoded)])


@pytest.mark.parametrize(
    ("pixel", "options", "empty"),
    [
        ((200, 0, 0), {}, False),
        ((200, 0, 0), {"marker": 0, "scale": 1 / 255}, False),
        ((0, 0, 0), {}, True),
        ((0,), {}, False),
        ((255, 9, 9), {"marker": 255}, False),
        ((255, 255, 255), {"marker": 255}, True),
        ((65535, 9, 9), {"marker": 65535}, True),
        ((-5, 9, 9), {}, False),
        ((-999, 9, 9), {}, True),
        ((0, 0.07, 0.03, 0.3), {"marker": np.nan, "scale": 1}, False),
        ((0, 700, 300, 3000), {"marker": -9999, "scale": 1e-4}, False),
        ((1150, 1300, 1250, 0), {"scale": 1e-4, "offset": -0.1}, True),
        ((1000, 1700, 1300, 4000), {"scale": 1e-4, "offset": -0.1}, False),
    ],
)
def test_markers_and_other_units(pixel, options, empty):
    assert find_nodata(np.reshape(pixel, (-1, 1, 1)), **options) == empty


def test_other_bands_are_read_only_for_a_doubtful_zero():
    for stored, offset in (([5, 400], 0), ([0, 1400], -0.1), ([-9999, 400], 0)):
        assert decode_band(np.array([stored]), 1e-4, offset, None, pytest.fail)[0, 1] == np.float32(0.04)


@pytest.mark.parametrize(("place", "share"), [("boadella", 0), ("austria", 0.002)])
def test_zeros_of_real_water_and_forest_are_values(real_data, place, share):
    clipped = holes = 0
    for path in (real_data / "sentinel2" / place).rglob("*.tif"):
        with rasterio.open(path) as file:
            stored = file.read()
        partial = stored.any(0) & ~stored.all(0)
        clipped, holes = clipped + partial.sum(), holes + find_nodata(stored, 0, scale=1e-4)[partial].sum()
    assert clipped > 500
    assert holes <= share * clipped


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (FIELDS * 1e4, "unscaled"),
        (FIELDS / 1e4, "scaled twice"),
        (FIELDS - 0.1, "taken twice"),
        (FIELDS / 1e4 - 0.1, "taken twice"),
    ],
)
def test_wrong_units(wrong, message):
    with pytest.raises(InputError, match=message):
        check_reflectance(wrong)


@pytest.mark.parametrize("fill", [0, -0.1, -9999, np.nan])
def test_fill_values_are_not_wrong_units(fill):
    for rows in (8, 16):
        image = FIELDS.copy()
        image[:, :rows] = fill
        check_reflectance(image)
        assert find_nodata(image, scale=1).sum() == 16 * rows


def test_an_scl_that_was_scaled_with_the_bands():
    classes = np.arange(12, dtype="uint8")
    for scaled in (classes / 1e4, (classes * 1e-4 - 0.1).astype("float32"), np.where(classes, classes, np.nan)):
        assert np.array_equal(decode_scl(scaled), classes)
    with pytest.raises(InputError, match="probability"):
        decode_scl(np.array([0.2, 0.75]))


def test_a_binary_mask_is_read_by_its_brightness():
    cloudy, blue = np.array([True, False, False]), np.array([0.5, 0.03, 0.05])
    assert is_binary_mask(cloudy)
    assert is_binary_mask(cloudy * 255)
    assert not is_binary_mask(cloudy * 4)
    assert find_mask_classes(cloudy, blue) == (7, 8)
    assert find_mask_classes(~cloudy, blue) == (8, 7)
    for mask, brightness in ((cloudy, blue / 10), (cloudy | True, blue)):
        with pytest.raises(InputError, match="yes-or-no"):
            find_mask_classes(mask, brightness)
