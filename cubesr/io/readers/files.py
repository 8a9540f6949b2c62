"""Imagery that comes as files and not as STAC: finding the files and their dates."""

import glob
import os
import re
import tarfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from cubesr.core.secrets import redact
from cubesr.core.times import Date, parse_date
from cubesr.errors import InputError, SourceError
from cubesr.io.readers.access import is_remote, to_path
from cubesr.io.readers.search import PROVIDERS, ROOTS, Query
from cubesr.io.writers.storage import JOURNAL

MAX_FILES = 20_000
IMAGES = (".tif", ".tiff", ".jp2")
BUNDLES = (".zip", ".tar", ".tgz")
ZARR_DOCUMENTS = (".zgroup", "zarr.json")
# Read only where they are named or alone, since beside other rasters they are previews or copies.
_ON_REQUEST = (".vrt", ".img", ".jpg", ".jpeg", ".png")
_DAY = re.compile(
    r"(?<!\d)((?:19|20)\d\d)([-_.]?)(0[1-9]|1[0-2])\2([0-3]\d)(?:T([01]\d|2[0-3]):?([0-5]\d):?([0-5]\d)|\d{6,7})?(?!\d)"
)
_DAY_OF_YEAR = re.compile(r"(?:(?<=doy)|(?<!\d)(?=\d{7}T\d{6}))((?:19|20)\d\d[0-3]\d\d)")  # NASA's
_DAY_IN_FOLDERS = re.compile(r"/(?:year=)?((?:19|20)\d\d)[/-](?:month=)?([01]?\d)/(?:day=)?([0-3]?\d)(?:/[^/]+){0,2}$")
_YEAR = re.compile(r"(?<!\d)(19[3-9]\d|20\d\d)(?!\d)")
BandOrder = Sequence[str | None]  # a file's bands from first to last; None for one that is not wanted
Dates = Date | int | Sequence[Date] | Mapping[Any, Date | int | Sequence[Date]]


def find_files(source: Any, kinds: tuple[str, ...] = IMAGES) -> list[str] | None:
    """The files of a path, pattern, folder or list; None for a STAC source.

    SAFE folders and Zarr stores count as files if ``kinds`` has ``.safe`` and ``.zarr``.
    """
    places = source if isinstance(source, list | tuple) else [source]
    if not places or not all(isinstance(place, str | os.PathLike) for place in places):
        return None
    files: list[str] = []
    for place in map(os.fspath, places):
        path = Path(place).expanduser()
        if is_remote(place):
            if not redact(place).lower().rstrip("/").endswith((*IMAGES, *_ON_REQUEST, *{".zarr"} & set(kinds))):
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


def is_zarr(href: str) -> bool:
    if is_remote(href):
        return to_path(href).suffix.lower() == ".zarr"
    if href.lower().endswith(".zip"):
        return any(Path(name).name in ZARR_DOCUMENTS for name in list_members(href))
    return any(Path(href, name).is_file() for name in ZARR_DOCUMENTS)


def _match_files(path: Path, kinds: tuple[str, ...]) -> Iterator[Path]:
    def is_wanted(entry: Path, suffixes: tuple[str, ...]) -> bool:
        if entry.is_dir():
            is_product = ".safe" in suffixes and (entry / "GRANULE").is_dir()
            return is_product or (".zarr" in suffixes and is_zarr(str(entry)) and not _is_side_file(entry))
        return entry.suffix.lower() in suffixes and not entry.name.startswith(".") and not _is_side_file(entry)

    def search_folder(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
        for entry in folder.iterdir():
            if is_wanted(entry, suffixes):
                yield entry
            elif entry.is_dir() and not entry.is_symlink() and not is_zarr(str(entry)):
                yield from search_folder(entry, suffixes)

    if path.suffix == ".dim":  # SNAP keeps a product's bands in a folder beside it
        path = path.with_suffix(".data")
    if path.is_file() or (path.is_dir() and is_wanted(path, kinds)):
        yield path
    elif path.is_dir():
        yield from list(islice(search_folder(path, kinds), MAX_FILES + 1)) or search_folder(path, _ON_REQUEST)
    else:
        matched = [Path(name) for name in glob.iglob(str(path), recursive=True)]  # noqa: PTH207
        named = [entry for entry in matched if is_wanted(entry, kinds + _ON_REQUEST)]
        yield from named or (file for folder in matched if folder.is_dir() for file in _match_files(folder, kinds))


def list_members(bundle: str) -> list[str]:
    """The names of the files in a zip or a tar."""
    try:
        if bundle.lower().endswith(".zip"):
            with zipfile.ZipFile(bundle) as zipped:
                return zipped.namelist()
        with tarfile.open(bundle) as tarred:
            return [name.removeprefix("./") for name in tarred.getnames()]
    except (zipfile.BadZipFile, tarfile.TarError, EOFError) as error:
        raise SourceError(
            f"{Path(bundle).name} is damaged ({str(error).splitlines()[0]}). Download it again, or leave it out with "
            "exclude=."
        ) from None


def unpack_bundles(files: Sequence[str]) -> list[str]:
    """With GDAL's addresses of the rasters in each zip or tar in its place."""
    rasters = []
    for href in files:
        if is_remote(href) or not href.lower().endswith((*BUNDLES, ".tar.gz")):
            rasters.append(href)
            continue
        names = [name for name in sorted(list_members(href)) if not Path(name).name.startswith(".")]
        wanted = [name for name in names if name.lower().endswith(IMAGES) and not _is_side_file(Path(name))]
        for name in wanted or [name for name in names if name.lower().endswith(_ON_REQUEST)]:
            rasters.append(f"/vsi{'zip' if href.lower().endswith('.zip') else 'tar'}/{{{href}}}/{name}")
        if len(rasters) > MAX_FILES:
            raise SourceError(f"With those in {Path(href).name}, more than {MAX_FILES} files match. Unpack fewer.")
    return rasters


def _is_side_file(path: Path) -> bool:
    """The quality layers beside a COG of ours, or a file or store that is still being written."""
    if path.is_dir():
        return (path / JOURNAL).exists()
    return path.name.endswith(".quality.tif") or any(folder.suffix == ".cubesr-partial" for folder in path.parents)


def parse_day(text: str) -> pd.Timestamp | None:
    """The first date in ``text`` that is written year first, with its time of day if it has one."""
    for year, _, month, day, *clock in _DAY.findall(text):
        moment = f"{year}-{month}-{day} {':'.join(part or '00' for part in clock)}"
        if pd.notna(date := pd.to_datetime(moment, format="%Y-%m-%d %H:%M:%S", errors="coerce")):
            return date
    if match := _DAY_OF_YEAR.search(text):
        return date if pd.notna(date := pd.to_datetime(match[1], format="%Y%j", errors="coerce")) else None
    return None


def parse_day_or_year(text: str) -> pd.Timestamp | None:
    """The first date in ``text``; else 1 July of its only year. A later number, such as EPSG's 2056, is none."""
    years = {year for year in map(int, _YEAR.findall(text)) if year <= pd.Timestamp.now().year}
    return parse_day(text) or (pd.Timestamp(years.pop(), 7, 1) if len(years) == 1 else None)


def parse_folder_day(path: Path, *, years: bool = False) -> pd.Timestamp | None:
    """The date in the name of one of the two folders above a file, or in folders such as ``2023/6/15``."""
    found = [parse_day(folder.name) for folder in path.parents[:2]]
    if match := _DAY_IN_FOLDERS.search(path.parent.as_posix()):
        found.append(parse_day("{}-{:0>2}-{:0>2}".format(*match.groups())))
    if years:
        above = path.parent.parent.name  # further up, a year among other words is more likely a project's
        found += [parse_day_or_year(path.parent.name), parse_day_or_year(above) if above.isdigit() else None]
    return next(filter(None, found), None)


def make_date_lookup(dates: Dates | None, *, years: bool = False) -> Callable[..., pd.Timestamp | None]:
    """A function for the date that the user gave a file, by its name or its path's end. ``years`` allows a year."""
    by_tail = {_split_key(key): date for key, date in (dates if isinstance(dates, Mapping) else {"": dates}).items()}

    def look_up(href: str, step: int = 0, steps: int = 1) -> pd.Timestamp | None:
        path = to_path(href)
        if (date := next((by_tail[tail] for tail in _list_tails(path) if tail in by_tail), None)) is None:
            return None
        listed: list[Any] = list(date) if pd.api.types.is_list_like(date) else [date]  # type: ignore[arg-type]
        if len(listed) != steps:
            raise InputError(
                f"dates= gives {len(listed)} date(s) for {path.name}, which holds {steps} image(s). Give one for each, "
                "or leave it out."
            )
        if years and re.fullmatch(r"\d{4}", text := str(listed[step]).strip()):
            return pd.Timestamp(int(text), 7, 1)
        return pd.Timestamp(parse_date(str(listed[step])))

    return look_up


def _split_key(key: Any) -> tuple[str, ...]:
    path = Path(key).expanduser()
    return Path(os.path.abspath(path)).parts if ".." in path.parts else path.parts  # noqa: PTH100


def _list_tails(path: Path) -> list[tuple[str, ...]]:
    """The ends of a path, from all of it to none."""
    return [path.parts[start:] for start in range(len(path.parts) + 1)]


def warn_of_unused_dates(dates: Dates | None, files: Sequence[str]) -> None:
    if not isinstance(dates, Mapping):
        return
    tails = {tail for href in files for tail in _list_tails(to_path(href))}
    if unused := [key for key in dates if _split_key(key) not in tails]:
        warnings.warn(f"dates= names {unused}, and no file has such a name.", stacklevel=3)


def exclude_files(files: Sequence[str], query: Query) -> list[str]:
    """Without those that the query excludes by name, which may be too damaged to open."""
    paths = {href: to_path(href) for href in files}
    return [href for href, path in paths.items() if not query.excludes(path.name, f"{path.parent.name}/{path.name}")]


def make_undated_error(name: str) -> SourceError:
    return SourceError(
        f"When was {name} taken? Its metadata, its name and its folder's name give no single date. Put one in its "
        "name, year first, or pass dates='2021-06-15' (--dates) for all files or "
        f"dates={{{name!r}: '2021-06-15', ...}}."
    )
