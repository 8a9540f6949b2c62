"""Finding items: at a provider, in any STAC API, in a static catalog, in a file or in a list."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import pystac
import shapely
from pystac_client import Client, ConformanceClasses
from pystac_client.stac_api_io import StacApiIO
from urllib3 import Retry

from cubesr.cube.area import SWAPPED, Bbox, swapped
from cubesr.cube.dates import Period, parse_period
from cubesr.cube.secrets import redact
from cubesr.errors import SourceError

Source = str | os.PathLike[str] | pystac.Catalog | pystac.Item | dict[str, Any] | Iterable[pystac.Item | dict[str, Any]]

PROVIDERS = {
    "earth-search": "https://earth-search.aws.element84.com/v1",
    "planetary-computer": "https://planetarycomputer.microsoft.com/api/stac/v1",
    "copernicus": "https://stac.dataspace.copernicus.eu/v1",
}
_LEVEL_2A = ("sentinel-2-c1-l2a", "sentinel-2-l2a", "s2_l2a_c1", "s2_l2a", "sentinel-s2-l2a-cogs")
MAX_ITEMS = 20_000
_PAGE = 100  # Earth Search fails on much larger pages


@dataclass(frozen=True)
class Query:
    bbox: Bbox | None
    start: datetime | None
    end: datetime | None
    collection: str | None
    max_cloud_cover: float | None = None
    usual: tuple[str, ...] = _LEVEL_2A  # collections to search at an API when none is named

    @classmethod
    def of(cls, bbox: Bbox | None, period: Period | None, collection: str | None, **rest: Any) -> "Query":
        start, end = (None, None) if period is None else (t and t.tz_localize("UTC") for t in parse_period(period))
        return cls(bbox, start, end, collection, **rest)

    def covers(self, time: datetime) -> bool:
        return (self.start is None or time >= self.start) and (self.end is None or time <= self.end)

    def admits(self, item: pystac.Item) -> bool:
        """Checked here for every source, since servers differ in which filters they apply."""
        return (
            (self.collection is None or item.collection_id == self.collection)
            and self.covers(time_of(item))
            and (self.max_cloud_cover is None or (item.properties.get("eo:cloud_cover") or 0) <= self.max_cloud_cover)
            and (self.bbox is None or footprint_of(item).intersects(shapely.box(*self.bbox)))
        )

    def check_order(self, footprints: Iterable[shapely.Geometry]) -> None:
        """For a search that found nothing: whether it would with its axes the other way round."""
        if self.bbox is not None:
            box, ground = shapely.box(*self.bbox), list(footprints)
            if swapped(box).intersects(ground).any() and not box.intersects(ground).any():
                raise SourceError(f"Nothing lies in the area {self.bbox}. {SWAPPED}")


def time_of(item: pystac.Item) -> datetime:
    time = item.datetime or item.common_metadata.start_datetime
    assert time is not None  # pystac refuses an item with neither
    return pystac.utils.str_to_datetime(pystac.utils.datetime_to_str(time))  # UTC where no zone is given


def footprint_of(item: pystac.Item) -> shapely.Geometry:
    """In longitude and latitude. An item that gives none may be anywhere."""
    if item.geometry is None:
        return shapely.box(-180, -90, 180, 90)
    return shapely.make_valid(shapely.geometry.shape(item.geometry))


def describe(source: Source) -> str:
    """A name for the source that holds no secret and no local folder."""
    if isinstance(source, pystac.Catalog):
        return source.id
    if isinstance(source, str | os.PathLike):
        return redact(source) if isinstance(source, str) and "://" in source else Path(source).name
    return "STAC items"


def find_items(source: Source, query: Query) -> list[pystac.Item]:
    items, elsewhere = [], []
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
        source = source.item_collection()
    if not isinstance(source, Iterable):
        raise SourceError(
            f"A {type(source).__name__} is no STAC source. Give a provider's name, a URL, a file or items."
        )
    return map(_as_item, source)


def _as_item(document: Any, href: str | None = None) -> pystac.Item:
    """Not migrated: every spelling is read as it comes, and migration warns of fields that are not used."""
    return document if isinstance(document, pystac.Item) else pystac.Item.from_dict(document, href, migrate=False)


def _open(location: str) -> pystac.Catalog | list[pystac.Item]:
    location = PROVIDERS.get(location, location).removeprefix("file://")
    if "://" not in location:
        path = Path(location).expanduser().resolve()
        path = path / "catalog.json" if path.is_dir() else path
        if not path.is_file():
            raise SourceError(
                f"The source {location!r} is no provider, URL or STAC file. The providers are {list(PROVIDERS)}."
            )
        location = str(path)
    retry = Retry(total=4, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504), allowed_methods=None)
    io = StacApiIO(timeout=120, max_retries=retry) if "://" in location else pystac.StacIO.default()
    document = io.read_json(location)
    if isinstance(document, list) or document.get("type") in ("Feature", "FeatureCollection"):
        features = document if isinstance(document, list) else document.get("features", [document])
        return [_as_item(feature, location) for feature in features]
    if "conformsTo" in document and isinstance(io, StacApiIO):
        return Client.open(location, stac_io=io)
    return pystac.read_file(location)  # type: ignore[return-value]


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
        return list(_LEVEL_2A[:2]) if provider == "earth-search" else ["sentinel-2-l2a"]
    offered = [collection.id for collection in client.get_collections()]
    if known := [name for name in offered if name in usual or len(offered) == 1]:
        return known
    wanted = "Sentinel-2 Level-2A" if usual else "the images"
    raise SourceError(f"Which collection holds {wanted}? Pass collection= one of {offered[:30]}.")
