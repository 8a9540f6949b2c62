"""Imagery that comes as files and not as STAC: finding the files, their grids and their dates."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from odc.geo.geobox import GeoBox

from cubesr.core.dates import Date
from cubesr.core.grid import Grid
from cubesr.core.secrets import redact
from cubesr.errors import SourceError
from cubesr.io.readers.access import is_remote
from cubesr.io.readers.search import PROVIDERS, ROOTS

MAX_FILES = 20_000
IMAGES = (".tif", ".tiff", ".jp2")
# Read only where they are named, since in a folder they are previews or copies.
_ON_REQUEST = (".vrt", ".img", ".jpg", ".jpeg", ".png")
_DAY = re.compile(
    r"(?<!\d)((?:19|20)\d\d)([-_.]?)(0[1-9]|1[0-2])\2([0-3]\d)(?:T([01]\d|2[0-3]):?([0-5]\d):?([0-5]\d)|\d{6,7})?(?!\d)"
)
BandOrder = Sequence[str | None]  # a file's bands from first to last; None for one that is not wanted
Dates = Date | int | Mapping[Any, Date | int]


def find_files(source: Any, kinds: tuple[str, ...] = IMAGES) -> list[str] | None:
    """The files of a path, pattern, folder or list; None for a STAC source. A SAFE folder counts as a ``.zip``."""
    places = source if isinstance(source, list | tuple) else [source]
    if not places or not all(isinstance(place, str | os.PathLike) for place in places):
        return None
    files: list[str] = []
    for place in map(os.fspath, places):
        path = Path(place).expanduser()
        if is_remote(place):
            if not redact(place).lower().endswith(IMAGES + _ON_REQUEST):
                return None
            files.append(place)
        elif place in PROVIDERS or _is_stac(path):
            return None
        elif found := sorted(islice(_matches(path, kinds), MAX_FILES + 1)):
            files += map(os.path.abspath, found)
        else:
            raise SourceError(
                f"{place!r} is no provider, STAC file or raster, and holds or matches no {kinds} file. "
                f"The providers are {list(PROVIDERS)}."
            )
        if len(files) > MAX_FILES:
            raise SourceError(f"More than {MAX_FILES} files match. Name fewer, or join each date's in a VRT.")
    return list(dict.fromkeys(files))


def _is_stac(path: Path) -> bool:
    if path.is_dir():
        return any((path / name).is_file() for name in ROOTS)
    return path.suffix.lower() in (".json", ".geojson") or (not path.suffix and path.is_file() and _is_json(path))


def _is_json(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).lstrip().startswith((b"{", b"["))


def _matches(path: Path, kinds: tuple[str, ...]) -> Iterator[Path]:
    def wanted(entry: Path, suffixes: tuple[str, ...]) -> bool:
        if entry.is_dir():
            return ".zip" in kinds and (entry / "GRANULE").is_dir()
        return entry.suffix.lower() in suffixes and not entry.name.startswith(".")

    def inside(folder: Path) -> Iterator[Path]:
        for entry in folder.iterdir():
            if wanted(entry, kinds):
                yield entry
            elif entry.is_dir() and not entry.is_symlink():
                yield from inside(entry)

    if path.is_file() or (path.is_dir() and wanted(path, kinds)):
        yield path
    elif path.is_dir():
        yield from inside(path)
    else:
        matched = [Path(name) for name in glob.iglob(str(path), recursive=True)]  # noqa: PTH207
        named = [entry for entry in matched if wanted(entry, kinds + _ON_REQUEST)]
        yield from named or (file for folder in matched if folder.is_dir() for file in inside(folder))


def path_of(href: str) -> Path:
    """For its names, without any token."""
    return Path(redact(href) if is_remote(href) else href)


def grid_of(file: Any, name: str) -> GeoBox:
    if file.subdatasets and not file.count:
        raise SourceError(f"{name} holds several rasters. Open Sentinel-2 in NetCDF or SAFE with open_sentinel2.")
    if not file.crs or file.transform.is_identity:
        raise SourceError(f"{name} is not georeferenced. Orthorectify it, or keep its world and .prj files by it.")
    return Grid(file.shape, file.transform, file.crs).geobox


def date_tag(file: Any) -> str:
    """TIFFTAG_DATETIME is left alone: it tells when the file was made."""
    tags = {key.upper(): value for key, value in (file.tags() | file.tags(ns="IMAGERY")).items()}
    keys = ("ACQUISITIONDATETIME", "ACQUISITION_DATE", "PRODUCT_START_TIME", "SENSING_TIME")
    return next((tags[key] for key in keys if key in tags), "")


def day_in(text: str) -> pd.Timestamp | None:
    """The first date in ``text`` that is written year first, with its time of day if it has one."""
    for year, _, month, day, *clock in _DAY.findall(text):
        moment = f"{year}-{month}-{day} {':'.join(part or '00' for part in clock)}"
        if pd.notna(date := pd.to_datetime(moment, format="%Y-%m-%d %H:%M:%S", errors="coerce")):
            return date
    return None


def date_lookup(dates: Dates | None) -> Callable[[str], Any]:
    """The date that the user gave a file, by its path or else its name."""
    if not isinstance(dates, Mapping):
        return lambda href: dates
    given = {Path(key).name: date for key, date in dates.items()}
    given |= {os.path.abspath(Path(key).expanduser()): date for key, date in dates.items()}  # noqa: PTH100
    return lambda href: given.get(href, given.get(path_of(href).name))


def undated(name: str) -> SourceError:
    return SourceError(
        f"When was {name} taken? Its metadata, its name and its folder's name give no single date. Put one in its "
        "name, year first, or pass dates='2021-06-15' (--dates) for all files or "
        f"dates={{{name!r}: '2021-06-15', ...}}."
    )
