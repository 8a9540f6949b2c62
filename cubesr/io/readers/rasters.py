"""Scenes from GeoTIFF and JPEG 2000 files: Sentinel-2 with one band a file or several, and high-resolution images."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cubesr.core.bands import LEVEL_2A_BANDS, SCL, find_bands, get_band_role
from cubesr.core.radiometry import infer_radiometry, parse_baseline
from cubesr.errors import SourceError
from cubesr.io.readers.access import Settings, strip_token
from cubesr.io.readers.assets import Header, read_header
from cubesr.io.readers.files import BandOrder, Dates, make_date_lookup, make_undated_error, parse_day, parse_day_or_year
from cubesr.io.readers.scene import Asset, Scene, make_level_1c_error, with_packing
from cubesr.io.readers.search import PARALLEL_REQUESTS
from cubesr.sensors import RGB, RGBN, SENTINEL2

_BAND_NUMBER = re.compile(r"(?<![a-z0-9])(?:b(?:0?\d|1[0-2]|8a)|scl)(?![a-z0-9])")
_COLOUR = re.compile(r"(?<![a-z0-9])(?:red(?!.edge)|green|blue|nir(?!.narrow))(?![a-z0-9])")
_RESOLUTION = re.compile(r"(?<![a-z0-9])r?[126]0m(?![a-z0-9])")
_TILE = re.compile(r"(?<![A-Z0-9])T?(\d\d[C-X][A-Z]{2})(?![A-Z0-9])")
_LEVEL_1C = re.compile(r"(?<![A-Za-z])(MSI)?L1C(?![A-Za-z])|/T\d\d[A-Z]{3}_\d{8}T\d{6}_B\w\w\.jp2$")
# MAJA writes reflectance with (FRE) and without (SRE) the correction for slopes, and a cloud mask (CLM).
_MAJA = re.compile(r"_(FRE|SRE)_B\w+$|_(CLM)_R1$")
# Pléiades Neo splits its bands into an RGB file and one of near infrared, red edge and deep blue.
_PLEIADES_NEO = re.compile(r"(?<=_)(RGB|NED)(?=_R\d+C\d+$)")


def read_headers(hrefs: Sequence[str], settings: Settings) -> list[Header]:
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(lambda href: read_header(href, settings, Path(strip_token(href)).name), hrefs))


@dataclass(frozen=True)
class _BandFile:
    path: Path
    stem: str  # the path less the band's name: what the files of one scene share
    assets: Mapping[str, Asset]
    time: pd.Timestamp | None  # by its own tags or name


def parse_sentinel2_rasters(
    headers: Sequence[Header], order: BandOrder | None, dates: Dates | None, scale: float | None
) -> list[Scene]:
    """Files that hold none of our bands, such as other bands and previews, are passed over."""
    groups: dict[str, list[_BandFile]] = defaultdict(list)
    paths, get_date = {str(header.path) for header in headers}, make_date_lookup(dates)
    for header in headers:
        if not is_superseded_band(str(header.path), paths) and (file := _parse_file(header, order, scale)).assets:
            groups[file.stem].append(file)
    scenes, masks, seen = [], [], dict[object, _BandFile]()
    for files in groups.values():
        first = next((file for file in files if "red" in file.assets), files[0])
        given = [get_date(asset.href) for file in files for asset in file.assets.values()]
        in_folders = [parse_day(folder.name) for folder in first.path.parents[:2]]
        if (time := next(filter(None, [*given, first.time, *in_folders]), None)) is None:
            raise make_undated_error(first.path.name)
        # Of a band that comes at several resolutions, the finest is listed last, and wins.
        found = dict(
            sorted((pair for file in files for pair in file.assets.items()), key=lambda pair: -_measure_pixel(pair[1]))
        )
        assets = {role: found[role] for role in (*SENTINEL2.roles, SCL) if role in found}
        if set(assets) == {SCL}:
            masks.append(Scene(first.path.name, time, assets))
            continue
        place = f"{first.path.parent.name}/{first.path.name}"
        # Two files may be the halves of a pass, so each is a tile of its own, and neither is a twin.
        scene = Scene(
            first.path.name if first.time else place, time, assets, tile=first.stem, baseline=parse_baseline({}, place)
        )
        other = seen.setdefault((time, tuple(_TILE.findall(place)[-1:]), scene.geobox), first)
        if other is not first and not time == first.time == other.time:
            raise SourceError(
                f"{other.path} and {first.path} would show the same ground on {time:%F}. Give each its own date, "
                f"in its name or with dates={{{first.path.name!r}: '2021-06-15', ...}}."
            )
        scenes.append(scene)
    return list(_attach_masks(scenes, masks))


def is_superseded_band(name: str, names: Container[str]) -> bool:
    """Whether it is one of MAJA's bands without the correction for slopes, beside the one with it."""
    return "SRE_B" in name and name.replace("SRE_B", "FRE_B") in names


def _measure_pixel(asset: Asset) -> float:
    return abs(asset.geobox.transform.determinant) if asset.geobox else 0


def _attach_masks(scenes: Sequence[Scene], masks: Sequence[Scene]) -> Iterator[Scene]:
    """A mask that is named unlike its scene belongs to the one of its day and ground."""
    by_day = defaultdict(list)
    for mask in masks:
        by_day[mask.time.date()].append(mask)
    for scene in scenes:
        candidates = by_day[scene.time.date()] if SCL not in scene.assets else []
        fitting = (
            mask.assets for mask in candidates if (mask.footprint & scene.footprint).area > 0.9 * scene.footprint.area
        )
        yield replace(scene, assets={**scene.assets, **next(fitting, {})})


def _parse_file(header: Header, order: BandOrder | None, scale: float | None) -> _BandFile:
    path, maja = header.path, _MAJA.search(header.path.stem)
    time = parse_day(header.acquired) or parse_day(path.name)
    if maja and maja[2]:
        return _BandFile(path, str(path), {SCL: Asset(header.href, header.geobox, to_classes=classify_maja_mask)}, time)
    descriptions = [text.partition(",")[0] for text in header.descriptions]  # GDAL's read "B4, central wavelength..."
    if header.count == 1:
        role, stem = _split_file_name(path)
        indexes = {role: 0} if role else dict.fromkeys(find_bands(descriptions), 0)
    else:
        stem, indexes = str(path.with_suffix("")).lower(), _index_sentinel2_bands(header, descriptions, order)
    indexes = {role: index for role, index in indexes.items() if role in (*SENTINEL2.roles, SCL)}
    place, has_cirrus = f"{path.parent.name}/{path.name}", {"B8A", "B10"} <= {*(order or descriptions)}
    if indexes and (has_cirrus or (_LEVEL_1C.search(place) and "L2A" not in place)):
        raise make_level_1c_error(path.name)
    if "(Raw)" in path.name and header.dtype == "uint16" and scale is None and set(indexes) - {SCL}:
        raise SourceError(
            f"{path.name} is named as a browser's export, which may be stretched over 16 bits. "
            "If so, pass scale=1/65535 and has_offset=False; if it holds reflectance x 10000, scale=1e-4."
        )
    # Harmonised copies keep ESA's names, so a name can rule the offset out, and never in.
    no_offset = maja or infer_radiometry({}, {}, item_id=place).offset == 0
    assets = {}
    for role, index in indexes.items():
        factor, offset = header.scales[index], header.offsets[index]
        offset = offset or float(header.band_tags[index].get("BOA_ADD_OFFSET", 0))
        if abs(offset) > 1:  # in stored units
            factor = SENTINEL2.scale if factor == 1 else factor
            offset *= factor
        asset = Asset(
            header.href,
            header.geobox,
            index + (header.count > 1),
            offset=0.0 if no_offset else None,
            nodata=header.nodata,
        )
        assets[role] = asset if role == SCL else with_packing(asset, path.name, header.dtype, factor, offset, scale)
    return _BandFile(path, " ".join(re.findall(r"[^\W_]+", _RESOLUTION.sub("", stem))), assets, time)


def classify_maja_mask(mask: NDArray[Any]) -> NDArray[np.uint8]:
    """Each bit of MAJA's mask is a kind of cloud, but for bits 5 and 6, which are shadows. Bit 0 is any of them."""
    bits, classes = mask.astype(np.uint8), SENTINEL2.mask
    shadow_only = (bits & 0b0110_0000 > 0) & (bits & 0b1001_1110 == 0)
    return np.select([shadow_only, bits > 0], [classes.shadow[0], classes.cloud[0]], classes.unclassified).astype(
        np.uint8
    )


def _split_file_name(path: Path) -> tuple[str | None, str]:
    """The band that a file or else its folder is named for, and the path without that name."""
    whole = str(path.with_suffix("")).lower()
    for pattern in (_BAND_NUMBER, _COLOUR):
        if found := list(pattern.finditer(whole, len(whole) - len(path.stem))):
            if len({match[0] for match in found}) > 1 and pattern is _BAND_NUMBER:  # such as a ratio of two
                return None, whole
            last = found[-1]
            return get_band_role(last[0]), whole[: last.start()] + whole[last.end() :]
    if _BAND_NUMBER.fullmatch(folder := path.parent.name.lower()) or _COLOUR.fullmatch(folder):
        return get_band_role(folder), str(path.parent.parent / path.stem).lower()
    return None, whole


def _index_sentinel2_bands(header: Header, descriptions: list[str], order: BandOrder | None) -> dict[str, int]:
    """Where each role lies in a file of several bands, from 0."""

    def index_names(names: BandOrder) -> dict[str, int]:
        return {role: names.index(text) for role, text in find_bands(filter(None, names)).items()}

    name, count = header.path.name, header.count
    if [text.lower() for text in descriptions] == [f"b{index + 1}" for index in range(count)]:  # mere positions
        descriptions = [""] * count
    described, ordered = index_names(descriptions), index_names(order or [])
    if header.dtype == "uint8" and "nir" not in described | ordered:  # a preview
        return {}
    if order is None:
        if described or all(_BAND_NUMBER.fullmatch(text.lower()) for text in descriptions):
            return described
        example = LEVEL_2A_BANDS if count == len(LEVEL_2A_BANDS) else ["B02", "B03", "B04", "B08"]
        raise SourceError(
            f"Which of the {count} bands of {name} are red, green, blue and nir? The file does not say. "
            f"Name all of them in its order, with None for any other, as in bands={example} (--sentinel2-bands)."
        )
    if len(order) != count:
        raise SourceError(f"bands= names {len(order)} bands, and {name} has {count}. Name all, in its order.")
    if set(described) >= set(RGBN) and any(described.get(role, index) != index for role, index in ordered.items()):
        raise SourceError(f"bands={list(order)} is at odds with the names in {name}: {descriptions}. Leave it out.")
    return ordered


def parse_image_rasters(headers: Sequence[Header], order: BandOrder | None, dates: Dates | None) -> list[Scene]:
    """One scene a file, or a pair of Pléiades Neo's."""
    scenes, get_date = dict[object, Scene](), make_date_lookup(dates, years=True)
    for header in headers:
        path, assets = header.path, list_image_assets(header, order)
        key = header.href if order else (path.parent, _PLEIADES_NEO.sub("RGB", path.stem), path.suffix)
        found = map(parse_day_or_year, (header.acquired, path.name, path.parent.name))
        if (time := get_date(header.href) or next(filter(None, found), None)) is None:
            raise make_undated_error(path.name)
        first = scenes.get(key, Scene(path.name, time, {}))
        scenes[key] = replace(first, assets={**first.assets, **assets})
    return list(scenes.values())


def list_image_assets(header: Header, order: BandOrder | None) -> dict[str, Asset]:
    geobox, roles = header.geobox, _find_image_roles(header) if order is None else order
    if len(roles) > header.count:
        raise SourceError(f"bands={list(roles)} names {len(roles)} bands, and {header.path.name} has {header.count}.")
    return {
        role: Asset(header.href, geobox, index + 1, header.scales[index], header.offsets[index], alpha=header.alpha)
        for index, role in enumerate(roles)
        if role in RGBN
    }


def _find_image_roles(header: Header) -> BandOrder:
    if (part := _PLEIADES_NEO.search(header.path.stem)) and header.count == len(RGB):
        return RGB if part[0] == "RGB" else ["nir"]
    described = [get_band_role(text, sentinel2=False) for text in header.descriptions]
    if set(described) >= set(RGB):
        return described
    coloured = [get_band_role(colour, sentinel2=False) for colour in header.colours]
    count, tagged = header.count - (header.alpha == header.count), set(coloured) >= set(RGB)
    if count in (3, 4) and (tagged or header.dtype == "uint8"):
        return [role or "nir" for role in coloured[:count]] if tagged else RGBN[:count]
    raise SourceError(
        f"Which of the {header.count} {header.dtype} band(s) of {header.path.name} are red, green, blue and nir? The "
        "file does not say. Name them in its order, as in bands=['blue', 'green', 'red', 'nir'], with None for others."
    )
