"""Recognising bands by the names that products and tools give them."""

import re
from collections.abc import Container, Hashable, Iterable
from functools import lru_cache
from typing import TypeVar

from cubesr.errors import InputError
from cubesr.sensors import RGBN, SENTINEL2, SPELLINGS, TEN_BANDS

SCL = "scl"
MAIN_ROLES = (*RGBN, SCL)
ALL_ROLES = (*SENTINEL2.all_roles, SCL)
LEVEL_2A_BANDS = sorted((band.name for band in SENTINEL2.bands), key=lambda name: name.replace("B8A", "B08A"))

_WORDS = {text: role for role, texts in SPELLINGS.items() for text in (role, *texts)}
# Names that hold a colour or a band's number, and are no band of Level-2A or depend on the names beside them.
_WORDS |= {text: text for text in ("rededge", "deepblue", "swir3", "cirrus")}
_SENTINEL2_NAMES = {SCL: SCL, "b10": "cirrus"} | {
    text: band.role
    for band in SENTINEL2.bands
    for text in (band.name.lower(), band.name.lower().replace("b0", "b"), *band.spellings)
}
# Another sensor's main infrared band can be nir08. Sentinel-2's is the narrow B8A.
_ROLES = {True: _WORDS | _SENTINEL2_NAMES, False: _WORDS | {"nir08": "nir"}}
_NUMBER = re.compile(r"(?<![a-z0-9])b0?(\d\d?|8a)(?![a-z0-9])", re.IGNORECASE)
_RESOLUTION = re.compile(r"[_\- ](\d+)m$")
_REPEAT = re.compile(r"_\d$")  # Earth Engine calls a second B4 B4_1
_LANDSAT_PREFIX = "sr_*"
_BARE = "*"

Name = TypeVar("Name", bound=Hashable)


def with_scl(bands: Iterable[str], cube: Container[Hashable]) -> list[str]:
    """``bands``, and the scene classes if the cube has them."""
    return [*bands, SCL] if SCL in cube else list(bands)


def get_band_role(name: Hashable, *, sentinel2: bool = True, roles: Container[str] = MAIN_ROLES) -> str | None:
    """The role of ``"B04"``, ``"b4"``, ``"B04_10m"``, ``"Red"`` or ``"BAND_R"``, if it is one of ``roles``.

    With ``sentinel2=False`` numbers mean nothing, as the fourth band of an orthophoto is not red.
    """
    role = _ROLES[sentinel2].get(_strip_name(name))
    return role if role in roles else None


def choose_bands(bands: str | Iterable[str | None] | None) -> tuple[str, ...]:
    """The roles that ``bands=`` asks for. The four of 10 m are always among them: every later step needs them."""
    if isinstance(bands, str) and bands == "all":
        return TEN_BANDS
    names = [] if bands is None else [bands] if isinstance(bands, str) else list(bands)
    roles = [get_band_role(name, roles=(*TEN_BANDS, SCL)) for name in names]
    if None in roles:
        known = ", ".join(f"{role} ({SENTINEL2.get_band(role).name})" for role in TEN_BANDS)
        raise InputError(f"bands= holds {names[roles.index(None)]!r}. Pass 'all', or a list of some of: {known}.")
    return tuple(role for role in TEN_BANDS if role in RGBN or role in roles)


def _strip_name(name: Hashable) -> str:
    return re.sub(r"[^a-z0-9]|^band", "", _RESOLUTION.sub("", str(name).lower()))


@lru_cache(4096)
def split_band_name(name: Hashable, *, sentinel2: bool = True) -> tuple[str, str] | None:
    """The role that a name holds and the rest of it: ``("red", "s2_l2a_*")`` for ``"S2-L2A-B04"``.

    None if it holds no role, or several, as the name of a ratio does.
    """
    table = _ROLES[sentinel2]
    if role := table.get(_strip_name(name)):
        return role, _BARE
    words = re.findall(r"[a-z0-9]+", _RESOLUTION.sub("", str(name).lower()))
    roles, rest = set(), []
    while words:
        count = next((n for n in (3, 2, 1) if (text := "".join(words[:n])) in table and len(text) > 1), 0)
        if count:
            roles.add(table["".join(words[:count])])
        rest.append(_BARE if count else words[0])
        words = words[count or 1 :]
    return (roles.pop(), "_".join(rest)) if len(roles) == 1 and "_".join(rest) != _LANDSAT_PREFIX else None


def match_bands(names: Iterable[Name], *, sentinel2: bool = True) -> dict[str, list[Name]]:
    """The names that fit each role best. More than one is a collision.

    The role itself fits best, then another bare name, then one with a prefix or suffix; among equals, the finest.
    """
    parts = {name: part for name in names if (part := split_band_name(name, sentinel2=sentinel2))}
    roles_by_rest: dict[str, set[str]] = {}
    for role, rest in parts.values():
        roles_by_rest.setdefault(rest, set()).add(role)
    broad = {name for name in parts if "broad" in _strip_name(name) and parts[name][0] == "nir"}
    ranked: dict[str, dict[tuple[bool, bool, int], list[Name]]] = {}
    for name, (role, rest) in parts.items():
        siblings = roles_by_rest[rest]
        if rest != _BARE and len(siblings) == 1 and not _NUMBER.search(str(name)):
            continue  # a colour in the name of something else, such as green_cover
        if role == "nir" and broad and name not in broad and not _NUMBER.search(str(name)):
            role = "nir08"  # FORCE's NIR, beside its BROADNIR
        elif "swir3" in siblings and re.search("swir[23](?!2)", _strip_name(name)):
            role = "swir22" if role == "swir3" else "swir16"  # Digital Earth Australia counts cirrus as the first
        elif re.search("swir2(?!2)", _strip_name(name)) and "swir16" not in siblings:
            continue  # it could be either
        metres = _RESOLUTION.search(str(name).lower())
        first = _REPEAT.sub("", str(name)) if _REPEAT.sub("", rest) == _BARE else name
        rank = first != role, first == name and rest != _BARE, int(metres[1]) if metres else 0
        ranked.setdefault(role, {}).setdefault(rank, []).append(name)
    return {role: by_rank[min(by_rank)] for role, by_rank in ranked.items()}


def find_bands(names: Iterable[Name], roles: Container[str] = MAIN_ROLES, *, sentinel2: bool = True) -> dict[str, Name]:
    """Which of ``names`` holds each of ``roles``. Two that fit one role equally well are refused."""
    return _pick_bands(match_bands(names, sentinel2=sentinel2), roles)


def _pick_bands(matches: dict[str, list[Name]], roles: Container[str]) -> dict[str, Name]:
    for role, names in matches.items():
        if role in roles and len(names) > 1:
            raise InputError(
                f"The names {names[:4]} all mean {role}. Keep one of them, or name it so: "
                f"`cube.rename({{{names[0]!r}: {role!r}}})` for a Dataset."
            )
    return {role: names[0] for role, names in matches.items() if role in roles}


def _match_cube_bands(names: Iterable[str]) -> dict[str, list[str]]:
    """B1, B2 and so on are only the order of some file's bands, if they lack B8 and B8A, or count on with no gap."""
    names = list(names)
    numbers = {match[1].lower() for name in names if (match := _NUMBER.search(name))}
    counted = {name.lower() for name in names} >= {f"b{n + 1}" for n in range(len(numbers))}
    if "1" in numbers and (not numbers & {"8", "8a"} or counted):
        names = [name for name in names if not _NUMBER.search(name)]
    return match_bands(names)


def find_cube_bands(names: Iterable[str]) -> dict[str, str]:
    """As ``find_bands``, for all roles in a cube of any sensor. Colliding names of the lesser bands are left out."""
    matches = _match_cube_bands(names)
    return _pick_bands(matches, [role for role in ALL_ROLES if role in MAIN_ROLES or len(matches.get(role, ())) == 1])


def find_spectral_bands(names: Iterable[str]) -> dict[str, str]:
    """The role of each name that holds reflectance, and not a mask or a product. Collisions are no error here."""
    names = list(names)
    roles = {name: part[0] for name in names if (part := split_band_name(name)) and part[1] == _BARE}
    roles |= {name: role for role, matched in match_bands(names).items() for name in matched}
    return {name: roles[name] for name in names if roles.get(name, SCL) != SCL}
