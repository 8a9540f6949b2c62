"""What the reader needs to know of one image, whatever its sensor, provider and format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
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
from cubesr.io.readers.access import strip_token
from cubesr.sensors import SENTINEL2, Sensor

SATURATION = "saturation"  # the role of a second mask, whose ``to_classes`` is nonzero where a pixel is defective
_PIXEL_RANGE = (0.4, 1.5)  # times the sensor's. Exports in degrees or Web Mercator miss it by this much.


@dataclass(frozen=True)
class Asset:
    """One band of one file. Its values are ``stored * scale + offset``."""

    href: str  # a token in it is moved to ``signed_href``
    geobox: GeoBox | None = None  # if it is known without opening the file
    index: int = 0  # from 1, in a file of several bands or dates; 0 in a file of one
    scale: float | None = None  # None where only the pixels can tell
    offset: float | None = None  # likewise
    nodata: float | None = None  # the declared value
    alpha: int | None = None  # the index of the file's transparency band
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
    """The longer side of a pixel on the ground."""
    return max(Grid.from_geobox(grid).ground_m)


def describe_wrong_pixel(pixel_m: float | None, sensor: Sensor) -> str | None:
    """What is wrong with a scene whose finest pixels have this size, if anything."""
    if pixel_m is None or _PIXEL_RANGE[0] < pixel_m / sensor.pixel_m < _PIXEL_RANGE[1]:
        return None
    return (
        f"has pixels of {pixel_m:.3g} m, and {sensor.name}'s four bands have {sensor.pixel_m:g} m. "
        "Export it at that size, or open other imagery with open_archive."
    )


def with_packing(asset: Asset, name: str, dtype: str, factor: float, offset: float, scale: float | None) -> Asset:
    """A band of reflectance, with the user's ``scale``, else the ``factor`` and ``offset`` that its file declares."""
    if scale is not None:
        return replace(asset, scale=scale, offset=offset or asset.offset)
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
