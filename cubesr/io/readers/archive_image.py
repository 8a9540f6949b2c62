"""What cubesr needs of one high-resolution image, and how it learns that from a raster file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from odc.geo.geobox import GeoBox
from rasterio.enums import ColorInterp

from cubesr.core.bands import band_named
from cubesr.errors import SourceError
from cubesr.io.readers.access import with_raster
from cubesr.io.readers.local import BandOrder, date_tag, day_in, grid_of, path_of
from cubesr.sensors import BANDS

_YEAR = re.compile(r"(?<!\d)(19[3-9]\d|20\d\d)(?!\d)")


class Layer(NamedTuple):
    """One band of a file."""

    href: str
    index: int  # type: ignore[assignment]  # from 1
    scale: float = 1.0
    offset: float = 0.0
    alpha: int | None = None  # the file's band of true transparency


@dataclass(frozen=True)
class Image:
    id: str
    time: pd.Timestamp | None
    layers: Mapping[str, Layer] = field(repr=False)
    grid: GeoBox


def inspect_file(href: str, order: BandOrder | None, configured: Mapping[str, Any]) -> Image:
    name = path_of(href).name

    def inspect(file: Any) -> Image:
        grid, alpha = grid_of(file, name), _true_alpha(file)
        bands = _bands_of(file, name, alpha) if order is None else order
        if len(bands) > file.count:
            raise SourceError(f"bands={list(bands)} names {len(bands)} bands, and {name} has {file.count}.")
        layers = {
            band: Layer(href, index + 1, file.scales[index], file.offsets[index], alpha)
            for index, band in enumerate(bands)
            if band
        }
        time = _date_in(date_tag(file)) or _date_in(name) or _date_in(path_of(href).parent.name)
        return Image(name, time, layers, grid)

    return with_raster(inspect, href, configured, name)


def _true_alpha(file: Any) -> int | None:
    """Near infrared is often tagged as alpha. Real alpha is almost all clear or opaque."""
    if ColorInterp.alpha not in file.colorinterp:
        return None
    index: int = file.colorinterp.index(ColorInterp.alpha) + 1
    sample = file.read(index, out_shape=(min(file.height, 256), min(file.width, 256)))
    seen = sample[sample > 0]
    return index if not seen.size or (seen.max() >= 255 and np.mean(seen == seen.max()) > 0.8) else None


def _bands_of(file: Any, name: str, alpha: int | None) -> BandOrder:
    described = [band_named(text, sentinel2=False) for text in file.descriptions]
    if set(described) >= set(BANDS[:3]):
        return described
    coloured = [band_named(colour.name, sentinel2=False) for colour in file.colorinterp]
    count, tagged = file.count - (alpha == file.count), set(coloured) >= set(BANDS[:3])
    if count in (3, 4) and (tagged or file.dtypes[0] == "uint8"):
        return [band or "nir" for band in coloured[:count]] if tagged else BANDS[:count]
    raise SourceError(
        f"Which of the {file.count} {file.dtypes[0]} band(s) of {name} are red, green, blue and nir? The file does "
        "not say. Name them in its order, as in bands=['blue', 'green', 'red', 'nir'], with None for any other."
    )


def _date_in(text: str) -> pd.Timestamp | None:
    """The first day in ``text``; else 1 July of its only year."""
    if day := day_in(text):
        return day
    years = set(_YEAR.findall(text))
    return mid_year(int(years.pop())) if len(years) == 1 else None


def mid_year(year: int) -> pd.Timestamp:
    return pd.Timestamp(year, 7, 1)
