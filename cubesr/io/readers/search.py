"""Finding items: at a provider, in any STAC API, in a static catalog, in a file or in a list."""

import glob
import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pystac
from pystac_client import Client, ConformanceClasses
from pystac_client.stac_api_io import StacApiIO
from urllib3 import Retry

from cubesr.core.secrets import redact
from cubesr.errors import SourceError
from cubesr.io.readers.query import LEVEL_2A, Query, footprint_of

Source = str | os.PathLike[str] | pystac.Catalog | pystac.Item | dict[str, Any] | Iterable[Any]

PROVIDERS = {
    "earth-search": "https://earth-search.aws.element84.com/v1",
    "planetary-computer": "https://planetarycomputer.microsoft.com/api/stac/v1",
    "copernicus": "https://stac.dataspace.copernicus.eu/v1",
}
ROOTS = ("catalog.json", "collection.json")  # what a folder stands for
MAX_ITEMS = 20_000
_PAGE = 100  # Earth Search fails on much larger pages


def describe(source: Source) -> str:
    """A name for the source that holds no secret and no local folder."""
    if isinstance(source, pystac.Catalog):
        return source.id
    if isinstance(source, str | os.PathLike):
        return redact(source) if isinstance(source, str) and "://" in source else Path(source).name
    listed = isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike)
    return "files" if listed else "STAC items"


def find_items(source: Source, query: Query) -> list[pystac.Item]:
    items, elsewhere = list[pystac.Item](), list[pystac.Item]()
    try:
        for item in _items(source, query):
            if query.admits(item):
                items.append(item)
            elif len(elsewhere) < MAX_ITEMS:
                elsewhere.append(item)
            if len(items) > MAX_ITEMS:
                raise SourceError(f"More than {MAX_ITEMS} items match. Narrow bbox or datetime.")
        if not items and elsewhere:
            query.check_order(map(footprint_of, elsewhere))
    except SourceError:
        raise
    except Exception as error:  # HTTP, JSON, STAC and geometry errors share no base class
        problem = redact(f"{type(error).__name__}: {error}")
    else:
        return items
    # Raised out here so that the first error, whose text may hold a token, is not attached.
    raise SourceError(
        f"Could not read STAC from {describe(source)!r} ({problem}). Check the address and what it holds."
    )


def _items(source: Source, query: Query) -> Iterable[pystac.Item]:
    if isinstance(source, str | os.PathLike):
        source = _open(os.fspath(source))
    if isinstance(source, Client) and source.conforms_to(ConformanceClasses.ITEM_SEARCH):
        return _search(source, query)
    if isinstance(source, pystac.Catalog):
        return source.get_items(recursive=True)
    if isinstance(source, dict):
        return map(_as_item, source.get("features", [source]))
    if isinstance(source, pystac.Item):
        source = [source]
    elif hasattr(source, "item_collection"):  # a pystac-client search
        source = source.item_collection()  # type: ignore[union-attr]
    if not isinstance(source, Iterable):
        raise SourceError(
            f"A {type(source).__name__} is no STAC source. Give a provider's name, a URL, a file or items."
        )
    return chain.from_iterable(
        _items(part, query) if isinstance(part, str | os.PathLike) else [_as_item(part)] for part in source
    )


def _as_item(document: Any, href: str | None = None) -> pystac.Item:
    """Not migrated: every spelling is read as it comes, and migration warns of fields that are not used."""
    return document if isinstance(document, pystac.Item) else pystac.Item.from_dict(document, href, migrate=False)


def _open(location: str) -> pystac.Catalog | Iterable[pystac.Item]:
    location = PROVIDERS.get(location, location).removeprefix("file://")
    if "://" not in location:
        path = Path(location).expanduser().resolve()
        places = [path / name for name in ROOTS] if path.is_dir() else [path]
        found = [place for place in places if place.is_file()][:1] or sorted(map(Path, glob.glob(str(places[0]))))  # noqa: PTH207
        if not found:
            raise SourceError(
                f"The source {location!r} is no provider, URL or STAC file. The providers are {list(PROVIDERS)}."
            )
        seen: set[Path] = set()
        return chain.from_iterable(_walk(file, seen) for file in found)
    retry = Retry(total=4, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504), allowed_methods=None)
    io = StacApiIO(timeout=120, max_retries=retry)
    document = io.read_json(location)
    if (features := _features(document)) is not None:
        return [_as_item(feature, location) for feature in features]
    if "conformsTo" in document:
        return Client.open(location, stac_io=io)
    return pystac.read_file(location)  # type: ignore[return-value]


def _features(document: Any) -> list[Any] | None:
    """None for a catalog or a collection."""
    if isinstance(document, list):
        return document
    return document.get("features", [document]) if document.get("type") in ("Feature", "FeatureCollection") else None


def _walk(path: Path, seen: set[Path]) -> Iterator[pystac.Item]:
    """The items under a local file. pystac takes paths for URLs, and would cut them at a ``#`` or ``?``."""

    def absolute(href: str) -> str:
        href = href.removeprefix("file://")
        return href if "://" in href or href.startswith("/") else os.path.normpath(path.parent / href)

    if path in seen:
        return
    seen.add(path)
    document = json.loads(path.read_bytes())
    if (features := _features(document)) is not None:
        for item in map(_as_item, features):
            for asset in item.assets.values():
                asset.href = absolute(asset.href)
            yield item
        return
    if document.get("type", "Catalog") not in ("Catalog", "Collection"):
        raise SourceError(f"{path.name} has the type {document['type']!r}, not Feature, Catalog or Collection.")
    for href in (absolute(link["href"]) for link in document["links"] if link["rel"] in ("item", "child")):
        found = _open(href) if "://" in href else _walk(Path(href), seen)
        yield from found.get_items(recursive=True) if isinstance(found, pystac.Catalog) else found


def _search(client: Client, query: Query) -> Iterable[pystac.Item]:
    if query.bbox is None:
        raise SourceError("Searching a STAC API needs an area. Pass bbox=(west, south, east, north), in degrees.")
    search = client.search(
        collections=[query.collection] if query.collection else _usual_collections(client, query.usual),
        bbox=query.bbox,
        datetime=(query.start, query.end) if query.start or query.end else None,
        limit=_PAGE,
    )
    return map(_as_item, search.items_as_dicts())


def _usual_collections(client: Client, usual: tuple[str, ...]) -> list[str]:
    provider = {url: name for name, url in PROVIDERS.items()}.get(client.self_href.rstrip("/"))
    if provider is not None and usual:  # Earth Search's Collection 1 has gaps, which its older collection fills
        return list(LEVEL_2A[:2]) if provider == "earth-search" else ["sentinel-2-l2a"]
    offered = [collection.id for collection in client.get_collections()]
    if known := [name for name in offered if name in usual or len(offered) == 1]:
        return known
    wanted = "Sentinel-2 Level-2A" if usual else "the images"
    raise SourceError(f"Which collection holds {wanted}? Pass collection= one of {offered[:30]}.")
