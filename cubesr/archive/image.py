"""What cubesr needs of one high-resolution image, and how it learns that from a raster file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import rasterio
from odc.geo.geobox import GeoBox
from rasterio.enums import ColorInterp

from cubesr.cube.secrets import redact
from cubesr.cube.sensor import BANDS
from cubesr.errors import SourceError
from cubesr.stac.files import attempt

BandOrder = Sequence[str | None]  # a file's bands from first to last; None for one that is not wanted
_NAMES = {name: band for band in BANDS for name in (band, band[0])} | dict.fromkeys(
    ("nir08", "nir1", "nearir", "nearinfrared", "infrared"), "nir"
)
_DAY = re.compile(r"(?<!\d)((?:19|20)\d\d)([-_.]?)(0[1-9]|1[0-2])\2([0-3]\d)(?:\d{6,7})?(?!\d)")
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


def band_named(name: str | None) -> str | None:
    return _NAMES.get(re.sub(r"[^a-z0-9]|^band", "", (name or "").lower()))


def inspect_file(href: str, order: BandOrder | None, configured: Mapping[str, Any]) -> Image:
    name = Path(redact(href)).name

    def read(address: str, _: object) -> Image:
        with rasterio.open(address) as file:
            if not file.crs or file.transform.is_identity:
                raise SourceError(
                    f"{name} is not georeferenced. Orthorectify it, or keep its world and .prj files by it."
                )
            alpha = _true_alpha(file)
            bands = _bands_of(file, name, alpha) if order is None else order
            if len(bands) > file.count:
                raise SourceError(f"bands={list(bands)} names {len(bands)} bands, and {name} has {file.count}.")
            layers = {
                band: Layer(href, index + 1, file.scales[index], file.offsets[index], alpha)
                for index, band in enumerate(bands)
                if band
            }
            # TIFFTAG_DATETIME is left alone: it tells when the file was made.
            taken = file.tags(ns="IMAGERY").get("ACQUISITIONDATETIME") or file.tags().get("ACQUISITION_DATE")
            time = _date_in(taken or "") or _date_in(name) or _date_in(Path(redact(href)).parent.name)
            return Image(name, time, layers, GeoBox(file.shape, file.transform, file.crs.to_wkt()))

    return attempt(read, href, configured, name)


def _true_alpha(file: Any) -> int | None:
    """Near infrared is often tagged as alpha. Real alpha is almost all clear or opaque."""
    if ColorInterp.alpha not in file.colorinterp:
        return None
    index: int = file.colorinterp.index(ColorInterp.alpha) + 1
    sample = file.read(index, out_shape=(min(file.height, 256), min(file.width, 256)))
    seen = sample[sample > 0]
    return index if not seen.size or (seen.max() >= 255 and np.mean(seen == seen.max()) > 0.8) else None


def _bands_of(file: Any, name: str, alpha: int | None) -> BandOrder:
    described = [band_named(text) for text in file.descriptions]
    if set(described) >= set(BANDS[:3]):
        return described
    coloured = [band_named(colour.name) for colour in file.colorinterp]
    count, tagged = file.count - (alpha == file.count), set(coloured) >= set(BANDS[:3])
    if count in (3, 4) and (tagged or file.dtypes[0] == "uint8"):
        return [band or "nir" for band in coloured[:count]] if tagged else BANDS[:count]
    raise SourceError(
        f"Which of the {file.count} {file.dtypes[0]} band(s) of {name} are red, green, blue and nir? The file does "
        "not say. Name them in its order, as in bands=['blue', 'green', 'red', 'nir'], with None for any other."
    )


def _date_in(text: str) -> pd.Timestamp | None:
    """The first day in ``text``; else 1 July of its only year."""
    for year, _, month, day in _DAY.findall(text):
        if pd.notna(date := pd.to_datetime(f"{year}-{month}-{day}", format="%Y-%m-%d", errors="coerce")):
            return date
    years = set(_YEAR.findall(text))
    return mid_year(int(years.pop())) if len(years) == 1 else None


def mid_year(year: int) -> pd.Timestamp:
    return pd.Timestamp(year, 7, 1)
