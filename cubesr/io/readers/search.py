"""Finding STAC items: at a provider, in any STAC API, in a static catalog, in a file or in a list."""

import glob
import json
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import pandas as pd
import pystac
import shapely
from pystac_client import Client, ConformanceClasses
from pystac_client.exceptions import APIError
from pystac_client.stac_api_io import StacApiIO
from urllib3 import Retry

from cubesr.core.area import SWAPPED, Bbox, split_antimeridian, swap_axes
from cubesr.core.secrets import hide_tokens, redact
from cubesr.core.times import Period, parse_period
from cubesr.errors import InputError, SourceError
from cubesr.io.readers.scene import Scene

Source = str | os.PathLike[str] | pystac.Catalog | pystac.Item | dict[str, Any] | Iterable[Any]

PROVIDERS = {
    "earth-search": "https://earth-search.aws.element84.com/v1",
    "planetary-computer": "https://planetarycomputer.microsoft.com/api/stac/v1",
    "copernicus": "https://stac.dataspace.copernicus.eu/v1",
}
ROOTS = ("catalog.json", "collection.json")  # what a folder stands for
MAX_ITEMS = 20_000
PARALLEL_REQUESTS = 8
_PAGE_SIZE = 100
_PAGE_TOO_LARGE = (413, 500, 502)  # Earth Search caps a response at 6 MB
_RETRY_DELAYS = (0.5, 1, 2, 4, 8, 16, 32, 64, 128)
# Retries by HTTP status. Earth Search throttles with 403, and Copernicus's 429 lasts for minutes.
_RETRIES = {403: 6, 429: 9, 500: 2, 502: 2, 503: 6, 504: 6}


@dataclass
class Query:
    """The scenes that are wanted. Every source is filtered here, since servers differ in the filters they apply."""

    bbox: Bbox | None
    period: Period | None
    collection: str | None
    exclude: str | Iterable[str] = ()
    max_cloud_cover: float | None = None
    # The collections to search when none is named: by provider, and under None at any other API.
    usual_collections: Mapping[str | None, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.start, self.end = (None, None) if self.period is None else parse_period(self.period)
        listed = isinstance(self.exclude, Iterable) and not isinstance(self.exclude, str)
        self._patterns = list(self.exclude) if listed else [self.exclude]
        if not all(isinstance(pattern, str) for pattern in self._patterns):
            raise InputError(f"exclude={self.exclude!r} must list item ids or file names, as in ['S2B_31UFS_2022*'].")
        self._matched: set[object] = set()
        self.area = self.bbox and split_antimeridian(shapely.box(*self.bbox))

    def excludes(self, *names: str) -> bool:
        matched = {pattern for pattern in self._patterns for name in names if matches_pattern(name, str(pattern))}
        self._matched |= matched
        return bool(matched)

    def admits(self, scene: Scene) -> bool:
        return (
            not self.excludes(scene.id)
            and (self.start is None or scene.time >= self.start)
            and (self.end is None or scene.time <= self.end)
            and (self.max_cloud_cover is None or (scene.cloud_cover or 0) <= self.max_cloud_cover)
            and (self.area is None or split_antimeridian(scene.footprint).intersects(self.area))
        )

    def select_scenes(self, scenes: Sequence[Scene], source: Source) -> list[Scene]:
        """The admitted scenes, or an error that says why there are none."""
        if admitted := list(filter(self.admits, scenes)):
            if self.max_cloud_cover is not None and all(scene.cloud_cover is None for scene in scenes):
                raise InputError("max_cloud_cover= cannot be applied: no scene tells its cloud cover. Leave it out.")
            if unused := [pattern for pattern in self._patterns if pattern not in self._matched]:
                warnings.warn(f"exclude={unused} matches no item or file.", stacklevel=3)
            return admitted
        if self.bbox is not None:
            box, footprints = shapely.box(*self.bbox), [scene.footprint for scene in scenes]
            if swap_axes(box).intersects(footprints).any() and not box.intersects(footprints).any():
                raise SourceError(f"Nothing lies in the area {self.bbox}. {SWAPPED}")
        asked: dict[str, object] = {"bbox": self.bbox, "datetime": self.period, "collection": self.collection}
        asked |= {"max_cloud_cover": self.max_cloud_cover, "exclude": self._patterns or None}
        filters = ", ".join(f"{key}={value!r}" for key, value in asked.items() if value is not None)
        raise SourceError(
            f"No items or files were found in {describe_source(source)!r} for {filters or 'any area or date'}. "
            "Widen the search, and check that bbox is (west, south, east, north), longitude first."
        )


def matches_pattern(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def describe_source(source: Source) -> str:
    """A name for the source that holds no secret and no local folder."""
    if isinstance(source, pystac.Catalog):
        return source.id
    if isinstance(source, str | os.PathLike):
        return redact(source) if isinstance(source, str) and "://" in source else Path(source).name
    listed = isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike)
    return "files" if listed else "STAC items"


def find_item_scenes(source: Source, query: Query, parse: Callable[[pystac.Item, Scene], Scene]) -> list[Scene]:
    """The admitted items of a STAC source, whose outlines ``parse`` completes with their assets."""
    items, rejected = list[tuple[pystac.Item, Scene]](), list[Scene]()
    problem = None
    with hide_tokens(source if isinstance(source, str) else ""):
        try:
            for item in _list_items(source, query):
                if query.collection not in (None, item.collection_id):
                    continue
                if query.admits(scene := _outline_item(item)):
                    items.append((item, scene))
                elif len(rejected) < MAX_ITEMS:
                    rejected.append(scene)
                if len(items) > MAX_ITEMS:
                    raise SourceError(f"More than {MAX_ITEMS} items match. Narrow bbox or datetime.")
        except SourceError:
            raise
        except Exception as error:  # HTTP, JSON, STAC and geometry errors share no base class
            problem = redact(f"{type(error).__name__}: {error}")
    if problem:  # raised out here so that the first error, whose text may hold a token, is not attached
        raise SourceError(
            f"Could not read STAC from {describe_source(source)!r} ({problem}). Check the address and what it holds."
        )
    return query.select_scenes([parse(*pair) for pair in items] + rejected, source)


def _outline_item(item: pystac.Item) -> Scene:
    """An item's id, time, footprint and cloud cover, as a scene without assets."""
    moment = pd.Timestamp(item.datetime or item.common_metadata.start_datetime)
    moment = moment.tz_convert(None) if moment.tz else moment
    footprint = item.geometry and shapely.make_valid(shapely.geometry.shape(item.geometry))
    return Scene(item.id, moment, {}, declared_footprint=footprint, cloud_cover=item.properties.get("eo:cloud_cover"))


def _list_items(source: Source, query: Query) -> Iterable[pystac.Item]:
    if isinstance(source, str | os.PathLike):
        return _open_location(os.fspath(source), query)
    if isinstance(source, Client) and source.conforms_to(ConformanceClasses.ITEM_SEARCH):
        return _search_api(source, query)
    if isinstance(source, pystac.Catalog):
        return source.get_items(recursive=True)
    if isinstance(source, dict):
        return map(_to_item, source.get("features", [source]))
    if isinstance(source, pystac.Item):
        return [source]
    if hasattr(source, "item_collection"):  # a pystac-client search
        return source.item_collection()
    if not isinstance(source, Iterable):
        raise SourceError(
            f"A {type(source).__name__} is no STAC source. Give a provider's name, a URL, a file or items."
        )
    return chain.from_iterable(_list_items(part, query) for part in source)


def _to_item(document: dict[str, Any]) -> pystac.Item:
    """Not migrated: every spelling is read as it comes, and migration warns of fields that are not used."""
    return pystac.Item.from_dict(document, migrate=False)


class _RetryingStacIO(StacApiIO):
    def __init__(self) -> None:
        # urllib3 retries cut connections, and waits as long as a Retry-After header asks.
        super().__init__(
            timeout=120, max_retries=Retry(4, backoff_factor=0.3, allowed_methods=None, raise_on_status=False)
        )

    def request(self, *args: Any, **kwargs: Any) -> str:
        for retries, delay in enumerate(_RETRY_DELAYS):
            try:
                return super().request(*args, **kwargs)
            except APIError as error:
                if retries >= _RETRIES.get(getattr(error, "status_code", 0), 0):
                    raise
            time.sleep(delay)
        return super().request(*args, **kwargs)


def _open_location(location: str, query: Query) -> Iterable[pystac.Item]:
    location, io = PROVIDERS.get(location, location).removeprefix("file://"), _RetryingStacIO()
    if "://" in location:
        if "conformsTo" in (document := io.read_json(location)):
            return _list_items(Client.open(location, stac_io=io), query)
        return _walk_catalog({location: document}, query, io)
    path = Path(location).expanduser().resolve()
    places = [path / name for name in ROOTS] if path.is_dir() else [path]
    files = [str(place) for place in places if place.is_file()][:1] or sorted(glob.glob(str(places[0])))  # noqa: PTH207
    if not files:
        raise SourceError(
            f"The source {location!r} is no provider, URL or STAC file. The providers are {list(PROVIDERS)}."
        )
    return _walk_catalog({file: _read_document(file, io) for file in files}, query, io)


def _read_document(href: str, io: StacApiIO) -> Any:
    """pystac takes paths for URLs, and would cut them at a ``#`` or ``?``."""
    return io.read_json(href) if "://" in href else json.loads(Path(href).read_bytes())


def _resolve_href(href: str, base: str) -> str:
    href = href.removeprefix("file://")
    if "://" in base:
        return urljoin(base, href)
    return href if "://" in href else os.path.normpath(Path(base).parent / href)


def _walk_catalog(roots: Mapping[str, Any], query: Query, io: StacApiIO) -> Iterator[pystac.Item]:
    """The items under documents, which are given by their addresses. Each level's links are fetched together."""
    seen, level = set(roots), iter(roots.items())
    pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
    try:
        while True:
            links: list[str] = []
            for base, document in level:
                kind = "FeatureCollection" if isinstance(document, list) else document.get("type", "Catalog")
                if kind in ("Feature", "FeatureCollection"):
                    yield from _list_features(document, base)
                elif kind not in ("Catalog", "Collection"):
                    name = Path(redact(base)).name
                    raise SourceError(f"{name} has the type {kind!r}, not Feature, Catalog or Collection.")
                elif base in roots or "://" not in base or _may_hold_items(document, query):
                    children = (link["href"] for link in document["links"] if link["rel"] in ("item", "child"))
                    links += (_resolve_href(href, base) for href in children)
            if not (links := [href for href in dict.fromkeys(links) if href not in seen]):
                return
            seen.update(links)
            documents = pool.map(
                lambda href, context: context.run(_read_document, href, io), links, [copy_context() for _ in links]
            )
            level = zip(links, documents, strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def _list_features(document: Any, base: str) -> Iterator[pystac.Item]:
    for item in map(_to_item, document if isinstance(document, list) else document.get("features", [document])):
        for asset in item.assets.values():
            if not asset.href.startswith("/"):  # an absolute path is a local copy, wherever the item came from
                asset.href = _resolve_href(asset.href, base)
        yield item


def _may_hold_items(catalog: Mapping[str, Any], query: Query) -> bool:
    """False if a collection's extent lies outside the area or the period."""
    extent = catalog.get("extent", {})
    boxes = [(*box[:2], *box[len(box) // 2 :][:2]) for box in extent.get("spatial", {}).get("bbox", [])]
    periods = [
        pd.to_datetime(ends, utc=True, format="ISO8601").tz_localize(None)
        for ends in extent.get("temporal", {}).get("interval", [])
    ]
    if query.bbox and boxes and not any(box[0] > box[2] or shapely.box(*box).intersects(query.area) for box in boxes):
        return False
    # An open end is NaT, with which every comparison is false.
    return not periods or not all(
        start > (query.end or pd.NaT) or end < (query.start or pd.NaT) for start, end in periods
    )


def _search_api(client: Client, query: Query) -> Iterator[pystac.Item]:
    """A page that is too large halves the page size. The search then starts anew, as pages may go by number."""
    if query.bbox is None:
        raise SourceError("Searching a STAC API needs an area. Pass bbox=(west, south, east, north), in degrees.")
    collections = [query.collection] if query.collection else _choose_collections(client, query.usual_collections)
    period = (query.start, query.end) if query.start or query.end else None
    west, south, east, north = query.bbox
    bbox = west, south, east - 360 * (east > 180), north  # STAC puts west beyond east across the antimeridian
    page_size, seen = _PAGE_SIZE, set()
    while True:
        search = client.search(collections=collections, bbox=bbox, datetime=period, limit=page_size)
        try:
            for feature in search.items_as_dicts():
                if (key := (feature.get("collection"), feature["id"])) not in seen:
                    seen.add(key)
                    yield _to_item(feature)
            return
        except APIError as error:
            if page_size == 1 or getattr(error, "status_code", None) not in _PAGE_TOO_LARGE:
                raise
            page_size //= 2


def _choose_collections(client: Client, usual: Mapping[str | None, Sequence[str]]) -> list[str]:
    provider = {url: name for name, url in PROVIDERS.items()}.get(client.self_href.rstrip("/"))
    if provider and provider in usual:
        return list(usual[provider])
    offered = [collection.id for collection in client.get_collections()]
    if known := [name for name in offered if name in usual.get(None, ()) or len(offered) == 1]:
        return known
    raise SourceError(f"Which collection holds the images? Pass collection= one of {offered[:30]}.")
