"""Sentinel-2 scenes from ESA's SAFE products, zipped or not."""

import re
import zipfile
import zlib
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import shapely

from cubesr.core.bands import SCL
from cubesr.core.radiometry import infer_radiometry, parse_baseline
from cubesr.errors import SourceError
from cubesr.io.readers.access import Settings, fingerprint_file
from cubesr.io.readers.assets import read_header
from cubesr.io.readers.files import list_members, parse_day
from cubesr.io.readers.scene import Asset, Header, Scene, make_level_1c_error
from cubesr.sensors import SENTINEL2

_METADATA = "MTD_MSIL2A.xml"
_MAX_METADATA_BYTES = 2_000_000  # a real one has about 60,000
_MAX_PRODUCTS = 100  # in one zip
_IMAGE = re.compile(r"GRANULE/([^/]+)/IMG_DATA/R\d0m/[^./][^/]*_(\w{3}_\d0m)\.(?:jp2|tiff?)$")
_FILE_ROLES = {f"{band.name}_{band.pixel_m:g}m": band.role for band in SENTINEL2.bands} | {"SCL_20m": SCL}
_BAND_IDS = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")


def is_product(href: str) -> bool:
    path = Path(href)
    if path.suffix.lower() == ".zip":
        return any(re.search("(^|/)(GRANULE/|MTD_MSI)", name) for name in list_members(href))
    return (path / "GRANULE").is_dir() or path.name.startswith("MTD_MSI")


def with_product_tags(header: Header) -> Header:
    """One of ESA's JPEG 2000 files, with what its product's metadata says, if that lies in a folder above it."""
    path = header.path
    for folder in path.parents[:5] if path.suffix == ".jp2" else ():
        if (document := folder / _METADATA).is_file():
            tags = _read_product_tags(document, fingerprint_file(str(document)))
            own, start = parse_day(path.name), parse_day(tags.get("PRODUCT_START_TIME", ""))
            if start and (own is None or own.date() == start.date()):
                return replace(header, tags={**header.tags, **tags})
    return header


@lru_cache(64)
def _read_product_tags(document: Path, _state: object) -> dict[str, str]:
    with document.open(encoding="utf-8", errors="replace") as file:
        text = file.read(_MAX_METADATA_BYTES)
    return dict(re.findall(r"<(PRODUCT_START_TIME|PROCESSING_BASELINE|BOA_ADD_OFFSET)\b[^<>]*>([^<]+)", text))


def parse_product(href: str, roles: Container[str], settings: Settings) -> list[Scene]:
    """One scene a granule, with the bands of ``roles`` and the SCL."""

    def is_wanted(name: str) -> bool:
        role = _FILE_ROLES.get(match[2], "") if (match := _IMAGE.search(name)) else None
        return role is None or role == SCL or role in roles

    path = Path(href).parent if href.endswith(".xml") else Path(href)
    try:
        if path.is_dir():
            found = [*path.glob("MTD_*.xml"), *path.glob("GRANULE/*/IMG_DATA/*/*")]
            names = filter(is_wanted, (file.relative_to(path).as_posix() for file in found))
            hrefs = {name: str(path / name) for name in names}
            return _parse_contents(path, hrefs, lambda name: (path / name).open("rb"), settings)
        with zipfile.ZipFile(path) as archive:
            # GDAL reads no other methods, and zipfile does not bound their memory.
            if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in archive.filelist):
                raise SourceError(f"{path.name} is compressed with another method than deflate. Unzip it.")
            hrefs = {name: f"/vsizip/{{{path}}}/{name}" for name in filter(is_wanted, archive.namelist())}
            return _parse_contents(path, hrefs, archive.open, settings)
    except SourceError:
        raise
    except (zipfile.BadZipFile, zlib.error, ElementTree.ParseError, KeyError, ValueError) as error:
        raise SourceError(
            f"The product {path.name} is damaged ({type(error).__name__}: {error}). Download it again, or leave it "
            "out with exclude=."
        ) from None


def _parse_contents(
    path: Path, hrefs: Mapping[str, str], open_file: Callable[[str], IO[bytes]], settings: Settings
) -> list[Scene]:
    """``hrefs`` has GDAL's address of each file, by its name in the folder or zip."""
    if "_MSIL1C_" in path.name or any(name.endswith("MTD_MSIL1C.xml") for name in hrefs):
        raise make_level_1c_error(path.name)
    documents = [name for name in hrefs if PurePosixPath(name).name == _METADATA]
    if not documents:
        raise SourceError(f"{path.name} lacks {_METADATA}, which gives its scale and offset. Download it whole.")
    if len(documents) > _MAX_PRODUCTS:
        raise SourceError(f"{path.name} holds {len(documents)} products, and the limit is {_MAX_PRODUCTS}. Unzip it.")
    scenes = []
    for document in documents:
        with open_file(document) as file:
            xml = file.read(_MAX_METADATA_BYTES + 1)
        if len(xml) > _MAX_METADATA_BYTES or b"<!DOCTYPE" in xml:  # whose entities could expand without bound
            raise ValueError(f"{_METADATA} has a DOCTYPE or more than {_MAX_METADATA_BYTES:,} bytes")
        images = {name: href for name, href in hrefs.items() if name.startswith(document.removesuffix(_METADATA))}
        scenes += _parse_granules(path, ElementTree.fromstring(xml.decode("utf-8-sig")), images, settings)
    return scenes


def _parse_granules(path: Path, root: ElementTree.Element, hrefs: Mapping[str, str], settings: Settings) -> list[Scene]:
    fields = {node.tag.rpartition("}")[2].removeprefix("L2A_"): (node.text or "").strip() for node in root.iter()}
    offsets = {node.get("band_id"): float(node.text or "") for node in root.iterfind(".//{*}BOA_ADD_OFFSET")}
    white, properties = float(fields["BOA_QUANTIFICATION_VALUE"]), {"processing:version": fields["PROCESSING_BASELINE"]}
    unlisted_offset = 0.0 if infer_radiometry(properties, {}).offset == 0 else None
    name = (fields.get("PRODUCT_URI") or fields.get("PRODUCT_URI_2A") or path.name).removesuffix(".SAFE")

    granules: dict[str, dict[str, Asset]] = {}
    grids = {}  # the files of one resolution share theirs
    for inner, href in sorted(hrefs.items()):
        if match := _IMAGE.search(inner):
            granule, role, (band, _, resolution) = match[1], _FILE_ROLES[match[2]], match[2].partition("_")
            if (granule, resolution) not in grids:
                grids[granule, resolution] = read_header(href, settings, f"{role} of {name}").geobox
            offset = offsets[str(_BAND_IDS.index(band))] / white if offsets and role != SCL else unlisted_offset
            granules.setdefault(granule, {})[role] = Asset(
                href, grids[granule, resolution], scale=1 / white, offset=offset
            )
    return [
        Scene(
            name if len(granules) < 2 else f"{name}/{granule}",
            pd.to_datetime(fields["PRODUCT_START_TIME"], utc=True).tz_localize(None),
            assets,
            declared_footprint=_parse_footprint(fields.get("EXT_POS_LIST", "")),
            baseline=parse_baseline(properties),
            generated=fields.get("GENERATION_TIME", ""),
            cloud_cover=float(fields.get("Cloud_Coverage_Assessment") or 0),
        )
        for granule, assets in (granules or {"": {}}).items()
    ]


def _parse_footprint(positions: str) -> shapely.Geometry | None:
    """Of the data, which tells the two halves of a pass from twins.

    ESA writes a closed ring of latitude and longitude, and in some products a height after each pair.
    """
    numbers = np.array(positions.split(), float)
    with_heights = len(numbers) % 3 == 0 and np.array_equal(numbers[:2], numbers[-3:-1])
    points = numbers.reshape(-1, 3 if with_heights else 2)[:, [1, 0]]
    if len(points) < 4 or np.ptp(points[:, 0]) >= 180:
        return None
    return polygon if (polygon := shapely.Polygon(points)).is_valid else polygon.convex_hull
