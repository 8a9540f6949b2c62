"""Bands by the names that products and tools give them."""

import pytest

from cubesr.core.bands import LEVEL_2A_BANDS, find_bands, find_cube_bands, find_spectral_bands
from cubesr.errors import InputError
from cubesr.sensors import RGBN, SENTINEL2

NUMBERS, WORDS = ["B04", "B03", "B02", "B08"], ["Red", "Green", "Blue", "NIR"]


@pytest.mark.parametrize(
    "pattern", ["{}", "S2-L2A-{}", "{}_median", "20230615T104031_20230615T104500_T31UFS_{}", "nbart_{}", "{} (10 m)"]
)
@pytest.mark.parametrize("bands", [NUMBERS, WORDS, ["b4", "b3", "b2", "b8"]])
def test_prefixes_suffixes_and_dates(pattern, bands):
    names = [pattern.format(band) for band in bands]
    decoys = [
        "green_cover",
        "B8_B4_ratio",
        "AOT",
        *map(pattern.format, ["red_edge", "B8A", "NIR_narrow_B8A", "red_edge_1"]),
    ]
    assert find_bands([*decoys, *names]) == dict(zip(RGBN, names, strict=True))


def test_every_band_of_the_sensor_has_its_role():
    assert LEVEL_2A_BANDS[6:10] == ["B07", "B08", "B8A", "B09"]
    assert find_cube_bands(LEVEL_2A_BANDS) == {band.role: band.name for band in SENTINEL2.bands}


@pytest.mark.parametrize(
    ("names", "roles"),
    [
        ("NIR BROADNIR SWIR1 SWIR2", "nir08 nir swir16 swir22"),  # FORCE
        ("nir broadnir", "nir08 nir"),
        ("NIR_Narrow NIR_Broad", "nir08 nir"),  # HLS
        ("nir_1 nir_2 swir_1 swir_2", "nir nir08 swir16 swir22"),  # Digital Earth Africa
        ("nbart_nir_1 nbart_swir_2 nbart_swir_3", "nir swir16 swir22"),  # Digital Earth Australia
        ("red swir2", "red -"),
        ("red swir22", "red swir22"),
        ("B04_20m B04_10m B04_mask", "- red -"),
        ("red-jp2 nir-jp2 red nir", "- - red nir"),
        ("SR_B3 SR_B4", "- -"),  # Landsat 7's are red and nir
        ("b1 b2 b3 b4 b5 b6 b7 b8", "- - - - - - - -"),
        ("red B11 SWIR1", "red - -"),
    ],
)
def test_names_that_depend_on_their_neighbours(names, roles):
    expected = {role: name for role, name in zip(roles.split(), names.split(), strict=True) if role != "-"}
    assert find_cube_bands(names.split()) == find_cube_bands(names.split()[::-1]) == expected


@pytest.mark.parametrize(
    "names", ["B4 B04", "B4 B4_1", "Red B04", "FRE_B4 SRE_B4", "red_mean red_std nir_mean nir_std"]
)
def test_a_collision_is_refused(names):
    with pytest.raises(InputError, match="all mean red"):
        find_bands(names.split())


def test_masks_and_products_are_not_scaled():
    assert list(find_spectral_bands(["B04", "B04_mask", "B10", "SCL", "AOT", "green_cover"])) == ["B04", "B10"]
