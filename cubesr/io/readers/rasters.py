"""Sentinel-2 scenes from GeoTIFF or JPEG 2000 files that hold one band each, or several."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from cubesr.core.bands import LEVEL_2A_BANDS, SCL, band_named, find_bands
from cubesr.core.dates import parse_date
from cubesr.core.radiometry import BOA_SCALE, baseline_of, radiometry_of
from cubesr.errors import SourceError
from cubesr.io.readers.access import with_raster
from cubesr.io.readers.local import BandOrder, Dates, date_lookup, date_tag, day_in, grid_of, path_of, undated
from cubesr.io.readers.scene import Asset, Scene, level_1c, scene_of, stored_as
from cubesr.sensors import BANDS

_NUMBER = re.compile(r"(?<![a-z0-9])(?:b(?:0?\d|1[0-2]|8a)|scl)(?![a-z0-9])")
_COLOUR = re.compile(r"(?<![a-z0-9])(?:red(?!.edge)|green|blue|nir(?!.narrow))(?![a-z0-9])")
_RESOLUTION = re.compile(r"(?<![a-z0-9])r?[126]0m(?![a-z0-9])")
_TILE = re.compile(r"(?<![A-Z0-9])T?(\d\d[C-X][A-Z]{2})(?![A-Z0-9])")
_LEVEL_1C = re.compile(r"(?<![A-Za-z])(MSI)?L1C(?![A-Za-z])|/T\d\d[A-Z]{3}_\d{8}T\d{6}_B\w\w\.jp2$")


@dataclass(frozen=True)
class _File:
    path: Path
    stem: str  # the path less the band's name: what the files of one scene share
    assets: Mapping[str, Asset]
    time: pd.Timestamp | None  # by its own tags or name


def scenes_of_rasters(
    hrefs: Sequence[str],
    bands: BandOrder | None,
    dates: Dates | None,
    scale: float | None,
    configured: Mapping[str, Any],
) -> list[Scene]:
    """Files that hold none of our bands, such as other bands and previews, are passed over."""

    def inspect(href: str) -> _File:
        return with_raster(lambda file: _inspect(file, href, bands, scale), href, configured, path_of(href).name)

    groups: dict[str, list[_File]] = defaultdict(list)
    with ThreadPoolExecutor(8) as pool:
        for file in pool.map(inspect, hrefs):
            if file.assets:
                groups[file.stem].append(file)
    given = date_lookup(dates)
    scenes, masks, seen = [], [], dict[object, _File]()
    for files in groups.values():
        first = next((file for file in files if "red" in file.assets), files[0])
        told = next((day for file in files for a in file.assets.values() if (day := given(a.href)) is not None), None)
        folders = (day_in(folder.name) for folder in first.path.parents[:2])
        time = first.time or next(filter(None, folders), None) if told is None else pd.Timestamp(parse_date(str(told)))
        if time is None:
            raise undated(first.path.name)
        layers = sorted((pair for file in files for pair in file.assets.items()), key=lambda pair: -_pixel(pair[1]))
        if set(assets := dict(layers)) == {SCL}:
            masks.append((time, assets[SCL]))
            continue
        place = f"{first.path.parent.name}/{first.path.name}"
        tile = (_TILE.findall(place) or [None])[-1]
        scene = scene_of(first.path.name if first.time else place, time, assets, baseline=baseline_of({}, place))
        other = seen.setdefault((time, tile, scene.geobox), first)
        if other is not first and not time == first.time == other.time:
            raise SourceError(
                f"{other.path} and {first.path} would show the same ground on {time:%F}. Give each its own date, "
                f"in its name or with dates={{{first.path.name!r}: '2021-06-15', ...}}."
            )
        scenes.append(replace(scene, tile=first.stem))  # two files may be the halves of a pass, so neither is a twin
    return _with_masks(scenes, masks)


def _pixel(asset: Asset) -> float:
    return abs(asset.geobox.transform.determinant) if asset.geobox else 0


def _with_masks(scenes: list[Scene], masks: Sequence[tuple[pd.Timestamp, Asset]]) -> list[Scene]:
    """An SCL that is named unlike its scene belongs to the one of its day and ground."""
    by_day = defaultdict(list)
    for time, mask in masks:
        by_day[time.date()].append(mask)

    def completed(scene: Scene) -> Scene:
        ground = scene.geobox.extent  # type: ignore[union-attr]
        for mask in by_day[scene.time.date()] if SCL not in scene.assets else []:
            if (mask.geobox.extent.to_crs(ground.crs) & ground).area > 0.9 * ground.area:  # type: ignore[union-attr,arg-type]
                return replace(scene, assets={**scene.assets, SCL: mask})
        return scene

    return [completed(scene) for scene in scenes]


def _inspect(file: Any, href: str, bands: BandOrder | None, scale: float | None) -> _File:
    path = path_of(href)
    if file.count == 1:
        band, stem = _band_in(path)
        named = band or band_named(_description(file, 0))
        indexes = {named: 0} if named else {}
    else:
        stem, indexes = str(path.with_suffix("")).lower(), _bands_of(file, path.name, bands)
    place, cirrus = f"{path.parent.name}/{path.name}", {"B8A", "B10"} <= {*(bands or file.descriptions)}
    if indexes and (cirrus or (_LEVEL_1C.search(place) and "L2A" not in place)):
        raise level_1c(path.name)
    if "(Raw)" in path.name and file.dtypes[0] == "uint16" and scale is None and set(indexes) - {SCL}:
        raise SourceError(
            f"{path.name} is named as a browser's export, which may be stretched over 16 bits. "
            "If so, pass scale=1/65535 and has_offset=False; if it holds reflectance x 10000, scale=1e-4."
        )
    # Harmonised copies keep ESA's names, so a name can rule the offset out, and never in.
    early = radiometry_of({}, {}, item_id=place).offset == 0
    assets = {}
    for name, index in indexes.items():
        factor, offset = file.scales[index], file.offsets[index] or float(file.tags(index + 1).get("BOA_ADD_OFFSET", 0))
        if abs(offset) > 1:  # in stored units
            factor = BOA_SCALE if factor == 1 else factor
            offset *= factor
        asset = Asset(href, None, 0.0 if early else None, grid_of(file, path.name), index + (file.count > 1))
        assets[name] = asset if name == SCL else stored_as(asset, path.name, file.dtypes[index], factor, offset, scale)
    stem = " ".join(re.findall(r"[^\W_]+", _RESOLUTION.sub("", stem)))
    return _File(path, stem, assets, day_in(date_tag(file)) or day_in(path.name))


def _description(file: Any, index: int) -> str:
    """GDAL's own reads "B4, central wavelength 665 nm"."""
    return (file.descriptions[index] or "").partition(",")[0]


def _band_in(path: Path) -> tuple[str | None, str]:
    """The band that a file or else its folder is named for, and the path without that name."""
    whole = str(path.with_suffix("")).lower()
    name = len(whole) - len(path.stem)
    for pattern in (_NUMBER, _COLOUR):
        if found := list(pattern.finditer(whole, name)):
            if len({match[0] for match in found}) > 1 and pattern is _NUMBER:  # such as a ratio of two
                return None, whole
            last = found[-1]
            return band_named(last[0]), whole[: last.start()] + whole[last.end() :]
    if _NUMBER.fullmatch(folder := path.parent.name.lower()) or _COLOUR.fullmatch(folder):
        return band_named(folder), str(path.parent.parent / path.stem).lower()
    return None, whole


def _bands_of(file: Any, name: str, order: BandOrder | None) -> dict[str, int]:
    def indexes(names: BandOrder) -> dict[str, int]:
        return {band: names.index(text) for band, text in find_bands(filter(None, names)).items()}

    descriptions = [_description(file, index) for index in range(file.count)]
    if [text.lower() for text in descriptions] == [f"b{index}" for index in file.indexes]:  # mere positions
        descriptions = [""] * file.count
    described = indexes(descriptions)
    if file.dtypes[0] == "uint8" and not {*described, *indexes(order or [])} >= {"nir"}:
        return {}
    if order is None:
        if described or all(_NUMBER.fullmatch(text.lower()) for text in descriptions):
            return described
        example = LEVEL_2A_BANDS if file.count == len(LEVEL_2A_BANDS) else ["B02", "B03", "B04", "B08"]
        raise SourceError(
            f"Which of the {file.count} bands of {name} are red, green, blue and nir? The file does not say. "
            f"Name all of them in its order, with None for any other, as in bands={example} (--sentinel2-bands)."
        )
    if len(order) != file.count:
        raise SourceError(f"bands= names {len(order)} bands, and {name} has {file.count}. Name all, in its order.")
    if set(described) >= set(BANDS) and any(described.get(band, at) != at for band, at in indexes(order).items()):
        raise SourceError(f"bands={list(order)} is at odds with the names in {name}: {descriptions}. Leave it out.")
    return indexes(order)
