"""Sentinel-2 scenes from the bands of files, whether a file holds one band, one scene or a series."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from cubesr.core.bands import LEVEL_2A_BANDS, SCL, choose_bands, find_cube_bands, match_bands, split_band_name
from cubesr.core.provenance import ITEMS
from cubesr.core.radiometry import infer_radiometry, parse_baseline
from cubesr.errors import InputError, SourceError
from cubesr.io.readers.files import BandOrder, Dates, make_date_lookup, make_undated_error, parse_day, parse_folder_day
from cubesr.io.readers.grids import join_tiles
from cubesr.io.readers.masks import CLASSIFIERS, MASK_NAME, find_mask_kind
from cubesr.io.readers.scene import Asset, Header, Scene, make_level_1c_error, with_packing
from cubesr.sensors import BANDS_20M, RGBN, TEN_BANDS

UNDATED = pd.Timestamp(0)  # the time of a lone image that tells none
_WORD = "(?<![a-z0-9])(?:{})(?![a-z0-9])"
_BAND_NUMBER = re.compile(_WORD.format(r"b(?:0?\d|1[0-2]|8a)|scl"))
_NIR = r"(?:broad|narrow).?nir|(?<=nbart_)nir_[12]|nir(?:.?broad|.?narrow|0[89])?"
_COLOUR = re.compile(_WORD.format(rf"red.?edge(?:.?[1-4])?|{_NIR}|swir.?(?:16|22|[123])|red|green|(?:coastal.)?blue"))
# What may differ between the files of one scene: the resolution, and MAJA's and FORCE's kinds of file.
_KIND_OF_FILE = re.compile(_WORD.format("r?[126]0m|(?<=__)r[12]$|fre|sre|masks|boa"))
_TILE = re.compile(r"(?<![A-Z0-9])T?(\d\d[C-X][A-Z]{2})(?![A-Z0-9])")
# ESA's and SNAP's flags and angles for each band, and FORCE's Landsat.
_NOT_OURS = re.compile(r"^MSK_|^(view|B)_[a-z_]+_B\w+\.img$|_LEVEL2_LND0\d_")
_NO_OFFSET = re.compile(r"_[FS]RE_B|_LEVEL[23]_SEN2|^HLS\.|SR_HARMONIZED")  # MAJA, FORCE, HLS and Earth Engine
_PRODUCT_TAGS = ("PROCESSING_LEVEL", "PRODUCT_TYPE", "PRODUCT_URI", "PRODUCT_ID", "SYSTEM-ID", "COLLECTION")
_LEVEL = re.compile(r"(?:msil?|(?<![a-z])l|level.?)(1c|2a)(?![a-z])|_(toa)\.|copernicus/(s2)(?:_harmonized)?(?:/|$)")
_LEVEL_1C_NAME = re.compile(r"T\d\d[A-Z]{3}_\d{8}T\d{6}_B\w\w\.jp2")  # Level-2A's end in the resolution


class _UnnamedBandsError(SourceError):
    """A file of several bands does not say which they are."""


@dataclass(frozen=True)
class _Layer:
    """One band of one file on one date."""

    name: str  # a role, a kind of mask, or the band in the name of a one-band file
    header: Header
    index: int  # from 0
    step: int  # of the file's dates
    steps: int
    time: pd.Timestamp | None  # by the file itself


def parse_sentinel2_files(
    headers: Sequence[Header], bands: BandOrder | str | None, dates: Dates | None, scale: float | None
) -> tuple[list[Scene], tuple[str, ...]]:
    """The scenes, and the roles that ``bands`` asks for. A list is also the order in files that do not name theirs."""
    if bands is None or isinstance(bands, str) or all(header.count == 1 for header in headers):
        return _parse_scenes(headers, roles := choose_bands(bands), None, dates, scale), roles
    roles = choose_bands(role for role in match_bands(filter(None, bands)) if role in TEN_BANDS)
    if None not in bands:
        scenes = []
        with suppress(SourceError):  # or a preview with as many bands as the list would be taken for the image
            scenes = _parse_scenes(headers, roles, None, dates, scale)
        if scenes and all(set(RGBN) <= set(scene.assets) for scene in scenes):
            return scenes, choose_bands(bands)
    return _parse_scenes(headers, roles, bands, dates, scale), roles


def _parse_scenes(
    headers: Sequence[Header], roles: Sequence[str], order: BandOrder | None, dates: Dates | None, scale: float | None
) -> list[Scene]:
    """Files that hold none of ``roles``, such as other bands, previews and our own results, are passed over."""
    groups: dict[tuple[str, Hashable], list[_Layer]] = defaultdict(list)
    paths, unnamed = {str(header.path) for header in headers}, []
    headers = [header for header in headers if "MODEL_SHA256" not in header.tags] or headers
    for header in headers:
        if not (is_superseded_band(str(header.path), paths) or _NOT_OURS.search(header.path.name)):
            try:
                for key, layer in _list_layers(header, roles, order):
                    groups[key].append(layer)
            except _UnnamedBandsError as error:
                unnamed.append((header, error))
    _refuse_unnamed(unnamed, [layers[0] for layers in groups.values() if len(layers) >= len(RGBN)])
    get_date = make_date_lookup(dates)
    scenes, self_dated = [], set()
    for (stem, _), layers in groups.items():
        if scene := _make_scene(stem, _choose_layers(layers, roles), get_date, scale):
            scenes.append(scene)
            self_dated |= {scene} if layers[0].time == scene.time else set()
    _refuse_same_ground([scene for scene in scenes if _count_10m_bands(scene)], self_dated)
    joined = join_tiles(scenes, lambda scene: tuple(_TILE.findall(scene.id)[-1:]))
    parts = [scene for scene in joined if _count_10m_bands(scene) < len(RGBN)]
    images = list(_attach_parts([scene for scene in joined if _count_10m_bands(scene)], parts))
    if len(images) > 1 and (undated := [scene for scene in images if scene.time == UNDATED]):
        raise make_undated_error(undated[0].id)
    _refuse_mixed_units(images, {header.href for header in headers if header.dtype.startswith("float")})
    return images


def _count_10m_bands(scene: Scene) -> int:
    return sum(role in scene.assets for role in RGBN)


def is_superseded_band(name: str, names: Container[str]) -> bool:
    """Whether it is one of MAJA's bands without the correction for slopes, beside the one with it."""
    return "SRE_B" in name and name.replace("SRE_B", "FRE_B") in names


def _refuse_unnamed(unnamed: Sequence[tuple[Header, SourceError]], named: Sequence[_Layer]) -> None:
    """Beside named bands, a file of too few bands, or of their day and grid, is a picture or a product of them."""
    shown = {(layer.header.geobox, layer.time.date()) for layer in named if layer.time}
    for header, error in unnamed:
        is_shown = (time := _find_own_time(header)) and (header.declared_grid, time.date()) in shown
        if not (is_shown or (named and header.count < len(RGBN))):
            raise error


def _find_own_time(header: Header) -> pd.Timestamp | None:
    return parse_day(header.acquired) or parse_day(header.path.name)


def _list_layers(
    header: Header, roles: Sequence[str], order: BandOrder | None
) -> Iterator[tuple[tuple[str, Hashable], _Layer]]:
    """Each with a key that the layers of one scene share."""
    label, stem = _split_file_name(header.path)
    images, own_time = _split_images(header, label, order), _find_own_time(header)
    unwanted = set(BANDS_20M) - set(roles)
    images = [(day, kept) for day, bands in images if (kept := {n: bands[n] for n in bands if n not in unwanted})]
    steps = [(time or dated, bands) for time in header.times for dated, bands in images]
    if steps and _is_level_1c(header, [*(order or ()), *header.descriptions], label):
        raise make_level_1c_error(header.path.name)
    repeats = Counter[object]()
    for step, (time, bands) in enumerate(steps):
        time = time or (own_time if len(steps) == 1 else None)
        repeats[day := time and time.date()] += 1
        for name, index in bands.items():
            yield (stem, (day, repeats[day])), _Layer(name, header, index, step, len(steps), time)


def _split_band_name(text: str) -> tuple[str | None, str]:
    """The band or mask in a name, and the rest of it. A ratio of two bands is neither."""
    for pattern in (_BAND_NUMBER, MASK_NAME, _COLOUR):
        if found := list(pattern.finditer(text)):
            if pattern is _BAND_NUMBER and len({match[0] for match in found}) > 1:
                break
            return found[-1][0], text[: found[-1].start()] + text[found[-1].end() :]
    return None, text


def _split_file_name(path: Path) -> tuple[str | None, str]:
    """The band that a file or else its folder is named for, and what the paths of one scene's files share."""
    label, rest = _split_band_name(path.stem.lower().replace("quality_scene_classification", SCL))  # SNAP's
    in_folder, others = _split_band_name(path.parent.name.lower())
    folder = path.parent.parent if in_folder and not others.strip() and label in (None, in_folder) else path.parent
    words = re.findall(r"[^\W_]+", _KIND_OF_FILE.sub("", f"{folder}/{rest}".lower()))
    return label or (in_folder if folder != path.parent else None), " ".join(words)


def _split_images(
    header: Header, label: str | None, order: BandOrder | None
) -> list[tuple[pd.Timestamp | None, dict[str, int]]]:
    """The images that a file's bands make up, each with the date in their names and where each band lies."""
    count, name = header.count, header.path.name
    descriptions = [text.partition(",")[0] for text in header.descriptions]  # GDAL's read "B4, central wavelength..."
    if order and (count == 1 or len(order) not in (count, count - (header.alpha == count))):
        try:
            return _split_images(header, label, None)
        except _UnnamedBandsError:
            problem = f"bands= names {len(order)} bands, and {name} has {count}, which it does not name"
            raise _UnnamedBandsError(f"{problem}. Name all, in its order, with None for any other.") from None
    described = _index_images(descriptions, label, name, strict=order is None)
    if label and count - (header.alpha == count) == 1 and not (header.group is not None and described):
        return [(None, {label: 0})]
    if order is None:
        if header.dtype == "uint8" and count > 1 and not any("nir" in bands for _, bands in described):
            return [image for image in described if not set(image[1]) & set(RGBN)]  # masks, but no preview
        are_positions = [text.lower() for text in descriptions] == [f"b{n + 1}" for n in range(count)]
        if described or count == 1 or (any(map(split_band_name, descriptions)) and not are_positions):
            return described
        example = LEVEL_2A_BANDS if count == len(LEVEL_2A_BANDS) else ["B02", "B03", "B04", "B08"]
        raise _UnnamedBandsError(
            f"Which of the {count} bands of {name} are red, green, blue and nir? The file does not say. "
            f"Name all of them in its order, with None for any other, as in bands={example} (--sentinel2-bands)."
        )
    own = described[0][1] if described else {}
    is_named = set(own) >= set(RGBN) or (set(own) & set(BANDS_20M) and not set(own) & set(RGBN))
    if is_named and None not in order:
        return described
    ordered = _index_images([text or "" for text in order], None, "bands=", strict=True)
    is_at_odds = any(own.get(role, at) != at for _, bands in ordered for role, at in bands.items())
    if is_named and len(described) == 1 and is_at_odds:
        raise SourceError(f"bands={list(order)} is at odds with the names in {name}: {descriptions}. Leave it out.")
    return ordered


def _index_images(
    names: Sequence[str], label: str | None, product: str, *, strict: bool
) -> list[tuple[pd.Timestamp | None, dict[str, int]]]:
    """Bands that recur with a date or, as from Earth Engine's ``toBands``, a leading number make a series.

    Names that collide are an error, or without ``strict`` tell nothing.
    """
    images: dict[Hashable, list[int]] = defaultdict(list)
    parts = [_split_band_name(text.lower()) for text in names]
    bands = [band or label for band, _ in parts if band or label]
    for index, (text, (band, rest)) in enumerate(zip(names, parts, strict=True)):
        if len(set(bands)) == len(bands) or not (parse_day(text) or re.match(r"\d+_", text)):
            images[None].append(index)
        elif band or label:
            images[tuple(re.findall(r"t\d\d[a-z]{3}|\d+", _KIND_OF_FILE.sub("", rest)))].append(index)
    found = []
    for key, indexes in images.items():
        is_series_of_one_band = key and label and not parts[indexes[0]][0]
        texts = [str(label) if is_series_of_one_band else names[index] for index in indexes]
        try:
            roles = find_cube_bands(texts)
            if repeated := [text for text in roles.values() if texts.count(text) > 1]:
                raise InputError(f"The name {repeated[0]!r} stands for several bands. ")
        except InputError as error:
            if not strict:
                return []
            raise SourceError(
                f"{str(error).partition('. ')[0]} in {product}. Name all bands in their order, with None for each "
                "that is not wanted, as in bands=['B02', 'B03', 'B04', 'B08', None] (--sentinel2-bands)."
            ) from None
        roles |= {kind: text for text in texts if (kind := find_mask_kind(text, product))}
        wanted = (*TEN_BANDS, SCL, *CLASSIFIERS)
        if places := {role: indexes[texts.index(text)] for role, text in roles.items() if role in wanted}:
            found.append((parse_day(names[min(places.values())]), places))
    return found


def _is_level_1c(header: Header, names: BandOrder, label: str | None) -> bool:
    """By the first of its tags and names that tells the level. Level-2A has no cirrus band, but for HLS."""
    path, bands = header.path, [name for name in (*names, label) if name]
    for text in (*(header.tags.get(key, "") for key in _PRODUCT_TAGS), *bands[:1], path.name):
        if levels := {"".join(match) for match in _LEVEL.findall(text.lower())}:
            return "2a" not in levels
    numbers = {_split_band_name(name.lower())[0] for name in bands}
    has_cirrus = (label == "b10" or {"b8a", "b10"} <= numbers) and "HLS" not in path.name
    in_folder = "L1C" in path.parent.name and "L2A" not in path.parent.name
    return has_cirrus or in_folder or bool(_LEVEL_1C_NAME.fullmatch(path.name))


def _make_scene(
    stem: str, chosen: dict[str, _Layer], get_date: Callable[..., pd.Timestamp | None], scale: float | None
) -> Scene | None:
    if not chosen:
        return None
    first = next(iter(chosen.values()))
    path, tags = first.header.path, first.header.tags
    given = [get_date(layer.header.href, layer.step, layer.steps) for layer in chosen.values()]
    time = next(filter(None, [*given, first.time]), None)
    if time is None and first.steps > 1:
        raise SourceError(
            f"When were the {first.steps} images in {path.name} taken? It does not say. Give a date for each, in its "
            "order, as in dates=['2021-06-15', '2021-06-20']."
        )
    name, in_folders = path.name if first.time else f"{path.parent.name}/{path.name}", parse_folder_day(path)
    if in_folders and not (first.time or parse_day(name)):
        name = f"{in_folders:%F}/{name}"  # so that the dates' ids differ
    cover = tags.get("CLOUDY_PIXEL_PERCENTAGE") or tags.get("CLOUD_COVERAGE_ASSESSMENT")
    return Scene(
        f"{name}#{first.step}" if first.steps > 1 else name,
        time or in_folders or UNDATED,
        {role: _make_asset(role, layer, scale) for role, layer in chosen.items()},
        tile=f"{stem}#{first.step}",  # two files may be the halves of a pass, so neither is the other's twin
        baseline=parse_baseline({"processing:version": tags.get("PROCESSING_BASELINE")}, str(path)),
        cloud_cover=float(cover) if cover else None,
    )


def _choose_layers(layers: list[_Layer], roles: Sequence[str]) -> dict[str, _Layer]:
    """The finest layer of each role, with the best mask as the SCL. Two that are as good are refused."""
    by_size: dict[str, list[_Layer]] = defaultdict(list)
    for layer in layers:
        by_size[f"{abs(layer.header.geobox.transform.determinant):.1e}"].append(layer)
    found: dict[str, list[_Layer]] = {}
    for size in sorted(by_size, key=float, reverse=True):
        peers = by_size[size]
        matches = match_bands([layer.name for layer in peers])
        matches |= {kind: [kind] for layer in peers if (kind := find_mask_kind(layer.name, layer.header.path.name))}
        found |= {role: [layer for layer in peers if layer.name in names] for role, names in matches.items()}
    if kind := next((kind for kind in (SCL, *CLASSIFIERS) if kind in found), None):
        found[SCL] = found[kind]
    for role in (roles := [role for role in (*roles, SCL) if role in found]):
        if len(found[role]) > 1:
            raise _make_collision_error(role, *(layer.header.path for layer in found[role][:2]))
    return {role: found[role][0] for role in roles}


def _make_collision_error(role: str, one: Path, other: Path) -> SourceError:
    return SourceError(f"{one} and {other} both give one scene its {role}. Leave one out with exclude={other.name!r}.")


def _make_asset(role: str, layer: _Layer, scale: float | None) -> Asset:
    header, name = layer.header, layer.header.path.name
    asset = replace(header.make_asset(layer.index), step=layer.step * len(header.times) // layer.steps)
    if role == SCL:
        return replace(asset, to_classes=CLASSIFIERS.get(layer.name, asset.to_classes))
    if "(Raw)" in name and header.dtype == "uint16" and scale is None:
        raise SourceError(
            f"{name} is named as a browser's export, which may be stretched over 16 bits. "
            "If so, pass scale=1/65535 and has_offset=False; if it holds reflectance x 10000, scale=1e-4."
        )
    # Harmonised copies keep ESA's names and tags, so a baseline can rule the offset out, and never in.
    baseline = {"processing:version": header.tags.get("PROCESSING_BASELINE")}
    no_offset = (
        infer_radiometry(baseline, {}, item_id=str(header.path)).offset == 0
        or _NO_OFFSET.search(f"{name} {header.tags.get('SYSTEM-ID')}")
        or ITEMS.upper() in header.tags  # a saved cube of ours
    )
    asset = replace(asset, offset=0.0 if no_offset else None)
    return with_packing(asset, name, header.dtype, *header.get_packing(layer.index), scale)


def _refuse_same_ground(scenes: Sequence[Scene], self_dated: set[Scene]) -> None:
    """Files on one grid that get one date from their folder or the user are likely of several dates."""
    seen: dict[Hashable, Scene] = {}
    for scene in scenes:
        other = seen.setdefault((scene.time, tuple(_TILE.findall(scene.id)[-1:]), scene.geobox), scene)
        if other is not scene and not {scene, other} <= self_dated and scene.time != UNDATED:
            raise SourceError(
                f"{other.id} and {scene.id} would show the same ground on {scene.time:%F}. Give each its own date, "
                f"in its name or with dates={{{scene.id!r}: '2021-06-15', ...}}."
            )


def _refuse_mixed_units(scenes: Sequence[Scene], with_floats: Container[str]) -> None:
    """A band that declares no scale gets that of the scene's first, which a file of another type need not share."""
    for scene in scenes:
        first = next(iter(scene.assets.values()))
        for role, asset in scene.bands.items():
            is_unlike = (asset.href in with_floats) != (first.href in with_floats)
            if role in BANDS_20M and asset.scale is None and is_unlike:
                raise SourceError(
                    f"Of {Path(first.href).name} and {Path(asset.href).name}, one holds integers and one floats, and "
                    "their units may differ. Save them alike, or pass scale=1e-4 if both hold reflectance x 10000."
                )


def _attach_parts(scenes: Sequence[Scene], parts: Sequence[Scene]) -> Iterator[Scene]:
    """A mask or a 20 m band that is named unlike its scene belongs to the one of its day and ground."""
    by_day = defaultdict(list)
    for part in parts:
        by_day[part.time.date()].append(part)
    for scene in scenes:
        assets, that_day = dict(scene.assets), by_day[scene.time.date()]
        candidates = [part for part in that_day if (part.footprint & scene.footprint).area > 0.9 * scene.footprint.area]
        for role in (*BANDS_20M, SCL):
            fitting = [part for part in candidates if role in part.assets and role not in assets]
            if len(fitting := [part for part in fitting if part.geobox == scene.geobox] or fitting) > 1:
                raise _make_collision_error(role, *(Path(part.assets[role].href) for part in fitting[:2]))
            if fitting:
                assets[role] = fitting[0].assets[role]
        yield replace(scene, assets=assets)
