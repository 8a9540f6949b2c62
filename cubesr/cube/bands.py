"""The names that bands go by."""

import re
from collections.abc import Hashable, Iterable
from typing import TypeVar

SCL = "scl"
_COMMON = {
    "red": ("red", "r"),
    "green": ("green", "g"),
    "blue": ("blue", "b"),
    "nir": ("nir", "n", "nir1", "nearir", "nearinfrared", "infrared"),
}
_SENTINEL2 = {"red": ("b04", "b4"), "green": ("b03", "b3"), "blue": ("b02", "b2"), "nir": ("b08", "b8"), SCL: (SCL,)}
# Other sensors' main infrared band can be nir08. Sentinel-2's is the narrow B8A.
_OTHER_SENSORS = {"nir": ("nir08",)}
_SPELLINGS = {
    sentinel2: {text: band for table in (_COMMON, own) for band, texts in table.items() for text in texts}
    for sentinel2, own in [(True, _SENTINEL2), (False, _OTHER_SENSORS)]
}
_RESOLUTION = re.compile(r"[_\- ](\d+)m$")

Name = TypeVar("Name", bound=Hashable)


def band_named(name: Hashable, *, sentinel2: bool = True) -> str | None:
    """Our name for ``"B04"``, ``"b4"``, ``"B04_10m"``, ``"Red"`` or ``"BAND_R"``; None for any other band.

    With ``sentinel2=False`` numbers mean nothing, as the fourth band of an orthophoto is not red.
    """
    text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    return _SPELLINGS[sentinel2].get(re.sub(r"[^a-z0-9]|^band", "", _RESOLUTION.sub("", text.lower())))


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
