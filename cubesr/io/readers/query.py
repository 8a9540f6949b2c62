"""Which items and scenes are wanted."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pystac
import shapely

from cubesr.core.area import SWAPPED, Bbox, swapped
from cubesr.core.dates import Period, parse_period
from cubesr.errors import SourceError

LEVEL_2A = ("sentinel-2-c1-l2a", "sentinel-2-l2a", "s2_l2a_c1", "s2_l2a", "sentinel-s2-l2a-cogs")


@dataclass(frozen=True)
class Query:
    bbox: Bbox | None
    start: datetime | None
    end: datetime | None
    collection: str | None
    max_cloud_cover: float | None = None
    usual: tuple[str, ...] = LEVEL_2A  # collections to search at an API when none is named

    @classmethod
    def of(cls, bbox: Bbox | None, period: Period | None, collection: str | None, **rest: Any) -> "Query":
        start, end = (None, None) if period is None else (t and t.tz_localize("UTC") for t in parse_period(period))
        return cls(bbox, start, end, collection, **rest)

    def covers(self, time: datetime) -> bool:
        return (self.start is None or time >= self.start) and (self.end is None or time <= self.end)

    def admits(self, item: pystac.Item) -> bool:
        """Checked here for every source, since servers differ in which filters they apply."""
        return (self.collection is None or item.collection_id == self.collection) and self.wants(
            time_of(item), item.properties.get("eo:cloud_cover"), footprint_of(item)
        )

    def wants(self, time: datetime, cloud_cover: float | None, footprint: shapely.Geometry) -> bool:
        return (
            self.covers(time)
            and (self.max_cloud_cover is None or (cloud_cover or 0) <= self.max_cloud_cover)
            and (self.bbox is None or footprint.intersects(shapely.box(*self.bbox)))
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
