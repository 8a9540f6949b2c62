"""Imagery that comes as files and not as STAC: finding the files and their dates."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from cubesr.core.secrets import redact
from cubesr.core.times import Date, parse_date
from cubesr.errors import SourceError
from cubesr.io.readers.access import is_remote, strip_token
from cubesr.io.readers.search import PROVIDERS, ROOTS, Query

MAX_FILES = 20_000
IMAGES = (".tif", ".tiff", ".jp2")
# Read only where they are named, since in a folder they are previews or copies.
_ON_REQUEST = (".vrt", ".img", ".jpg", ".jpeg", ".png")
_DAY = re.compile(
    r"(?<!\d)((?:19|20)\d\d)([-_.]?)(0[1-9]|1[0-2])\2([0-3]\d)(?:T([01]\d|2[0-3]):?([0-5]\d):?([0-5]\d)|\d{6,7})?(?!\d)"
)
_YEAR = re.compile(r"(?<!\d)(19[3-9]\d|20\d\d)(?!\d)")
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
        elif found := sorted(islice(_match_files(path, kinds), MAX_FILES + 1)):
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


def _match_files(path: Path, kinds: tuple[str, ...]) -> Iterator[Path]:
    def is_wanted(entry: Path, suffixes: tuple[str, ...]) -> bool:
        if entry.is_dir():
            return ".zip" in kinds and (entry / "GRANULE").is_dir()
        return entry.suffix.lower() in suffixes and not entry.name.startswith(".") and not _is_side_file(entry)

    def search_folder(folder: Path) -> Iterator[Path]:
        for entry in folder.iterdir():
            if is_wanted(entry, kinds):
                yield entry
            elif entry.is_dir() and not entry.is_symlink():
                yield from search_folder(entry)

    if path.is_file() or (path.is_dir() and is_wanted(path, kinds)):
        yield path
    elif path.is_dir():
        yield from search_folder(path)
    else:
        matched = [Path(name) for name in glob.iglob(str(path), recursive=True)]  # noqa: PTH207
        named = [entry for entry in matched if is_wanted(entry, kinds + _ON_REQUEST)]
        yield from named or (file for folder in matched if folder.is_dir() for file in search_folder(folder))


def _is_side_file(path: Path) -> bool:
    """The quality layers beside a COG of ours, or a file that is still being written."""
    return path.name.endswith(".quality.tif") or any(folder.suffix == ".cubesr-partial" for folder in path.parents)


def parse_day(text: str) -> pd.Timestamp | None:
    """The first date in ``text`` that is written year first, with its time of day if it has one."""
    for year, _, month, day, *clock in _DAY.findall(text):
        moment = f"{year}-{month}-{day} {':'.join(part or '00' for part in clock)}"
        if pd.notna(date := pd.to_datetime(moment, format="%Y-%m-%d %H:%M:%S", errors="coerce")):
            return date
    return None


def parse_day_or_year(text: str) -> pd.Timestamp | None:
    """The first date in ``text``; else 1 July of its only year."""
    years = set(_YEAR.findall(text))
    return parse_day(text) or (pd.Timestamp(int(years.pop()), 7, 1) if len(years) == 1 else None)


def make_date_lookup(dates: Dates | None, *, years: bool = False) -> Callable[[str], pd.Timestamp | None]:
    """A function for the date that the user gave a file, by its path or else its name. ``years`` allows a year."""
    given = dict(dates) if isinstance(dates, Mapping) else {}
    by_name = {Path(key).name: date for key, date in given.items()}
    by_path = {os.path.abspath(Path(key).expanduser()): date for key, date in given.items()}  # noqa: PTH100

    def look_up(href: str) -> pd.Timestamp | None:
        date = by_path.get(href, by_name.get(Path(strip_token(href)).name)) if isinstance(dates, Mapping) else dates
        if years and re.fullmatch(r"\d{4}", str(date).strip()):
            return pd.Timestamp(int(str(date)), 7, 1)
        return None if date is None else pd.Timestamp(parse_date(str(date)))

    return look_up


def exclude_files(files: Sequence[str], query: Query) -> list[str]:
    """Without those that the query excludes by name, which may be too damaged to open."""
    paths = {href: Path(strip_token(href)) for href in files}
    return [href for href, path in paths.items() if not query.excludes(path.name, f"{path.parent.name}/{path.name}")]


def make_undated_error(name: str) -> SourceError:
    return SourceError(
        f"When was {name} taken? Its metadata, its name and its folder's name give no single date. Put one in its "
        "name, year first, or pass dates='2021-06-15' (--dates) for all files or "
        f"dates={{{name!r}: '2021-06-15', ...}}."
    )
