"""What the reader needs to know of one image, whatever its sensor, provider and format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox

from cubesr.core.area import LON_LAT, reproject_outline
from cubesr.core.bands import SCL
from cubesr.core.grid import Grid
from cubesr.core.scl import decode_scl
from cubesr.core.secrets import Sealed, seal
from cubesr.errors import ReadError, SourceError
from cubesr.io.readers.access import strip_token, to_path
from cubesr.sensors import SENTINEL2, Sensor

SATURATION = "saturation"  # the role of a second mask, whose ``to_classes`` is nonzero where a pixel is defective
DATASET_MASK = -1  # in place of a band's index: the mask that GDAL keeps for all bands of a file
# TIFFTAG_DATETIME is not among them: it tells when the file was made.
_DATE_TAGS = ("ACQUISITIONDATETIME", "ACQUISITION_DATE", "PRODUCT_START_TIME", "SENSING_TIME", "TIME")
_PIXEL_RANGE = (0.4, 1.5)  # times the sensor's. Exports in degrees or Web Mercator miss it by this much.


class NotSentinel2Error(SourceError):
    """The imagery can be read, but has other bands, pixels or dimensions than were asked for."""


@dataclass(frozen=True)
class Asset:
    """One band of one file. Its values are ``stored * scale + offset``."""

    href: str  # a token in it is moved to ``signed_href``
    geobox: GeoBox | None = None  # if it is known without opening the file
    index: int = 0  # from 1, in a file of several bands; 0 in a file of one
    scale: float | None = None  # None where only the pixels can tell
    offset: float | None = None  # likewise
    nodata: float | None = None  # the declared value
    alpha: int | None = None  # the index of the file's transparency band, or DATASET_MASK
    crs: str | None = None  # of a file that does not hold its own
    group: str | None = None  # in a NetCDF file or a Zarr store, whose bands are its variables
    step: int = 0  # along their time axis
    tiles: tuple["Asset", ...] = ()  # the files that it is joined from, if there are several
    to_classes: Callable[[NDArray[Any]], NDArray[np.uint8]] = decode_scl  # of a mask: its values as SCL classes
    signed_href: Sealed | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (public := strip_token(self.href)) != self.href:
            object.__setattr__(self, "signed_href", seal(self.href))
            object.__setattr__(self, "href", public)

    def reveal_href(self) -> str:
        """The address with its token."""
        if href := self.signed_href.reveal() if self.signed_href else self.href:
            return href
        raise ReadError(
            f"The token for {self.href} did not reach this process, since a pickled cube keeps none. Open the cube "
            "again, and compute it with the default Dask client."
        )


@dataclass(frozen=True)
class Header:
    """What a raster file, or a group of a NetCDF file or Zarr store, says of itself."""

    href: str = field(repr=False)
    declared_grid: GeoBox | None
    dtype: str
    descriptions: tuple[str, ...]  # one a band, as in the other tuples but ``times``
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    nodata: float | None
    tags: Mapping[str, str]  # with keys in upper case
    band_tags: tuple[Mapping[str, str], ...]
    colours: tuple[str, ...] = ()
    alpha: int | None = None  # these three as in an asset
    crs: str | None = None
    group: str | None = None
    times: tuple[pd.Timestamp | None, ...] = (None,)

    @property
    def path(self) -> Path:
        return to_path(self.href)

    @property
    def count(self) -> int:
        return len(self.descriptions)

    @property
    def geobox(self) -> GeoBox:
        if self.declared_grid is None:
            raise SourceError(
                f"{self.path.name} is not georeferenced. Orthorectify it, or keep its world and .prj files by it."
            )
        return self.declared_grid

    @property
    def acquired(self) -> str:
        if (milliseconds := self.tags.get("SYSTEM-TIME_START", "")).isdigit():  # Earth Engine's, as geedim keeps it
            return pd.Timestamp(int(milliseconds), unit="ms").isoformat()
        return next((self.tags[key] for key in _DATE_TAGS if key in self.tags), "")

    def make_asset(self, index: int) -> Asset:
        """A band, counted from 0, without its scale and offset."""
        place = {"alpha": self.alpha, "crs": self.crs, "group": self.group}
        return Asset(self.href, self.geobox, index + (self.count > 1), nodata=self.nodata, **place)  # type: ignore[arg-type]

    def get_packing(self, index: int) -> tuple[float, float]:
        """The scale and offset of a band of Sentinel-2, whose offset may be declared in stored units."""
        scale, offset = self.scales[index], self.offsets[index]
        offset = offset or float({**self.tags, **self.band_tags[index]}.get("BOA_ADD_OFFSET", 0))
        if abs(offset) <= 1:
            return scale, offset
        scale = SENTINEL2.scale if scale == 1 else scale
        return scale, offset * scale


@dataclass(frozen=True, eq=False)
class Scene:
    id: str
    time: pd.Timestamp  # in UTC, without a zone
    assets: Mapping[str, Asset]  # by role. The first gives the scene's grid, and the mask is under SCL.
    declared_crs: str | None = None
    declared_footprint: shapely.Geometry | None = None
    declared_pixel_m: float | None = None
    tile: str | None = None  # shared by the processings of one pass over one tile
    baseline: float | None = None
    generated: str = ""  # when it was processed
    cloud_cover: float | None = None
    engine: str = "odc"  # what reads its pixels
    twins: tuple["Scene", ...] = ()  # other processings of it, to fall back on
    sensor: Sensor = SENTINEL2
    is_item: bool = False  # of STAC, so that no header was read, and one may say otherwise
    is_overridden: bool = False  # the user has given its offset

    @property
    def geobox(self) -> GeoBox | None:
        return next((asset.geobox for asset in self.assets.values()), None)

    @property
    def crs(self) -> str | None:
        return self.declared_crs or (str(self.geobox.crs) if self.geobox else None)

    @property
    def footprint(self) -> shapely.Geometry:
        """In longitude and latitude. A scene that tells none may be anywhere."""
        if self.declared_footprint is not None:
            return self.declared_footprint
        return _outline_grid(self.geobox) if self.geobox else shapely.box(-180, -90, 180, 90)

    @property
    def bands(self) -> dict[str, Asset]:
        """The assets other than the masks."""
        return {role: asset for role, asset in self.assets.items() if role not in (SCL, SATURATION)}

    @property
    def is_doubtful(self) -> bool:
        """Whether its metadata leaves the offset open."""
        return any(asset.offset is None for asset in self.bands.values())


@lru_cache(256)
def _outline_grid(grid: GeoBox) -> shapely.Geometry:
    return reproject_outline(grid.extent, LON_LAT).geom


@lru_cache(256)
def measure_pixel_m(grid: GeoBox) -> float:
    """The longer side of a pixel on the ground, or Sentinel-2's if it is what exporters make of that."""
    own = Grid.from_geobox(grid)
    return SENTINEL2.pixel_m if own.resembles(SENTINEL2.pixel_m) else max(own.ground_m)


def describe_wrong_pixel(pixel_m: float | None, sensor: Sensor) -> str | None:
    """What is wrong with a scene whose finest pixels have this size, if anything."""
    if pixel_m is None or _PIXEL_RANGE[0] < pixel_m / sensor.pixel_m < _PIXEL_RANGE[1]:
        return None
    return (
        f"has pixels of {pixel_m:.3g} m, and {sensor.name}'s four bands have {sensor.pixel_m:g} m. "
        "Export it at that size, or open other imagery with open_archive or xarray."
    )


def find_named_mask(names: Sequence[str]) -> int | None:
    """The index, from 1, of Sentinel Hub's mask of data."""
    return next((index for index, name in enumerate(names, 1) if name.lower() == "datamask"), None)


def with_packing(asset: Asset, name: str, dtype: str, factor: float, offset: float, scale: float | None) -> Asset:
    """A band of reflectance, with the user's ``scale``, else the ``factor`` and ``offset`` that its file declares."""
    if scale is not None:
        return replace(asset, scale=scale, offset=offset or asset.offset)
    if dtype.startswith("float") and factor == SENTINEL2.scale:  # metadata outlives arithmetic, so the pixels tell
        return replace(asset, scale=None, offset=offset)
    if factor < 1 or (factor == 1 and offset):
        return replace(asset, scale=factor, offset=offset)
    if dtype.endswith("int8") or factor != 1:
        raise SourceError(
            f"{name} holds {dtype} values with a scale of {factor:g}, which are no reflectance. Open pictures with "
            "open_archive, or pass scale= (--reflectance-scale) the factor that gives reflectance."
        )
    return asset


def make_level_1c_error(name: str) -> SourceError:
    return SourceError(
        f"{name} is Level-1C, at the top of the atmosphere, and the models need Level-2A. "
        "Download its Level-2A product, or leave it out with exclude=."
    )
