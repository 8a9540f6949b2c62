"""The names that bands go by."""

import re
from collections.abc import Container, Hashable, Iterable
from typing import TypeVar

SCL = "scl"
LEVEL_2A_BANDS = [*(f"B0{number}" for number in range(1, 9)), "B8A", "B09", "B11", "B12"]
_Table = dict[str, tuple[str, ...]]
_COMMON: _Table = {
    "red": ("red", "r"),
    "green": ("green", "g"),
    "blue": ("blue", "b"),
    "nir": ("nir", "n", "nir1", "nearir", "nearinfrared", "infrared"),
}
_SENTINEL2: _Table = {
    "red": ("b04", "b4"),
    "green": ("b03", "b3"),
    "blue": ("b02", "b2"),
    "nir": ("b08", "b8"),
    SCL: (SCL,),
}
# Other sensors' main infrared band can be nir08. Sentinel-2's is the narrow B8A.
_OTHER_SENSORS: _Table = {"nir": ("nir08",)}
_SPELLINGS = {
    sentinel2: {text: band for table in (_COMMON, own) for band, texts in table.items() for text in texts}
    for sentinel2, own in [(True, _SENTINEL2), (False, _OTHER_SENSORS)]
}
_SPECTRAL = re.compile(r"b(0?[1-9]|1[0-2]|8a)|coastal|cirrus|rededge\d|nir0[89]|swir(16|22)")
_RESOLUTION = re.compile(r"[_\- ](\d+)m$")

Name = TypeVar("Name", bound=Hashable)


def with_scl(bands: Iterable[str], cube: Container[Hashable]) -> list[str]:
    """``bands``, and the scene classes if the cube has them."""
    return [*bands, SCL] if SCL in cube else list(bands)


def band_named(name: Hashable, *, sentinel2: bool = True) -> str | None:
    """Our name for ``"B04"``, ``"b4"``, ``"B04_10m"``, ``"Red"`` or ``"BAND_R"``; None for any other band.

    With ``sentinel2=False`` numbers mean nothing, as the fourth band of an orthophoto is not red.
    """
    return _SPELLINGS[sentinel2].get(_plain(name))


def _plain(name: Hashable) -> str:
    return re.sub(r"[^a-z0-9]|^band", "", _RESOLUTION.sub("", str(name).lower()))


def is_spectral(name: Hashable) -> bool:
    """Whether it names one of our bands or another of Sentinel-2's, and not a mask or a product."""
    return band_named(name) not in (None, SCL) or bool(_SPECTRAL.fullmatch(_plain(name)))


def find_bands(names: Iterable[Name], *, sentinel2: bool = True) -> dict[str, Name]:
    """Which of ``names`` holds each of our bands: the one spelt as we do, else the finest, else the first."""

    def rank(name: Name) -> tuple[bool, int]:
        metres = _RESOLUTION.search(str(name).lower())
        return name != band_named(name, sentinel2=sentinel2), int(metres[1]) if metres else 0

    found: dict[str, Name] = {}
    for name in sorted(names, key=rank):
        if band := band_named(name, sentinel2=sentinel2):
            found.setdefault(band, name)
    return found


def bands_in_cube(names: Iterable[Hashable]) -> dict[str, str]:
    """As ``find_bands``, for any sensor. B1 to B4 with no B8 are only the order of some file's bands."""
    texts = list(map(str, names))
    plain = {_plain(text).replace("b0", "b") for text in texts}
    found = find_bands(texts)
    if "b1" in plain and "b8" not in plain:
        return {band: name for band, name in found.items() if not _SPECTRAL.fullmatch(_plain(name))}
    return found
