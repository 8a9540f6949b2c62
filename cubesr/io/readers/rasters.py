"""Scenes from high-resolution images in raster files."""

import re
from collections.abc import Sequence
from dataclasses import replace

from cubesr.core.bands import get_band_role, match_bands
from cubesr.errors import SourceError
from cubesr.io.readers.files import (
    BandOrder,
    Dates,
    make_date_lookup,
    make_undated_error,
    parse_day_or_year,
    parse_folder_day,
)
from cubesr.io.readers.scene import Asset, Header, Scene
from cubesr.sensors import RGB, RGBN

# Pléiades Neo splits its bands into an RGB file and one of near infrared, red edge and deep blue.
_PLEIADES_NEO = re.compile(r"(?<=_)(RGB|NED)(?=_R\d+C\d+$)")
_COLOUR_INFRARED = re.compile(r"(?<![a-z])(?:dop)?(?:cir|irc)(?![a-z])", re.IGNORECASE)


def parse_image_rasters(headers: Sequence[Header], order: BandOrder | None, dates: Dates | None) -> list[Scene]:
    """One scene a file, or a pair of Pléiades Neo's."""
    scenes, get_date = dict[object, Scene](), make_date_lookup(dates, years=True)
    for header in headers:
        path, assets = header.path, list_image_assets(header, order)
        key = header.href if order else (path.parent, _PLEIADES_NEO.sub("RGB", path.stem), path.suffix)
        found = [*map(parse_day_or_year, (header.acquired, path.name)), parse_folder_day(path, years=True)]
        if (time := get_date(header.href) or next(filter(None, found), None)) is None:
            raise make_undated_error(path.name)
        first = scenes.get(key, Scene(path.name, time, {}))
        scenes[key] = replace(first, assets={**first.assets, **assets})
    return list(scenes.values())


def list_image_assets(header: Header, order: BandOrder | None) -> dict[str, Asset]:
    roles = _find_image_roles(header) if order is None else order
    if len(roles) > header.count:
        raise SourceError(
            f"bands={list(roles)} names {len(roles)} bands, and {header.path.name} has {header.count}. Name no more."
        )
    return {
        role: replace(header.make_asset(index), index=index + 1, scale=scale, offset=offset)
        for index, (role, scale, offset) in enumerate(zip(roles, header.scales, header.offsets, strict=False))
        if role in RGBN
    }


def name_image_bands(names: Sequence[str], what: str) -> BandOrder:
    """The role of each band of any sensor, by its name."""
    roles = {}
    for role, fitting in match_bands(names, sentinel2=False).items():
        if role in RGBN and sum(map(names.count, fitting)) > 1:
            raise SourceError(
                f"Several bands of {what} are named as {role}: {list(names)}. Name the bands in its order, with None "
                "for each that is not wanted, as in bands=['blue', 'green', 'red', 'nir', None]."
            )
        roles[fitting[0]] = role if role in RGBN else None
    return list(map(roles.get, names))


def _find_image_roles(header: Header) -> BandOrder:
    if (part := _PLEIADES_NEO.search(header.path.stem)) and header.count == len(RGB):
        return RGB if part[0] == "RGB" else ["nir"]
    described = name_image_bands(header.descriptions, header.path.name)
    if len(set(described) - {None}) >= len(RGB):
        return described
    coloured = [get_band_role(colour, sentinel2=False) for colour in header.colours]
    count, tagged = header.count - (header.alpha == header.count), set(coloured) >= set(RGB)
    if count == len(RGB) and _COLOUR_INFRARED.search(header.path.stem):
        return ["nir", "red", "green"]
    if count in (3, 4) and (tagged or header.dtype == "uint8"):
        return [role or "nir" for role in coloured[:count]] if tagged else RGBN[:count]
    raise SourceError(
        f"Which of the {header.count} {header.dtype} band(s) of {header.path.name} are red, green, blue and nir? The "
        "file does not say. Name them in its order, as in bands=['blue', 'green', 'red', 'nir'], with None for others."
    )
