"""Sentinel-2 scenes from ESA's SAFE products, zipped or not."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import shapely

from cubesr.core.bands import SCL, band_named
from cubesr.core.radiometry import baseline_of, radiometry_of
from cubesr.errors import SourceError
from cubesr.io.readers.assets import header_grid
from cubesr.io.readers.scene import Asset, Scene, level_1c, scene_of

_METADATA = "MTD_MSIL2A.xml"
_IMAGE = re.compile(r"GRANULE/([^/]+)/IMG_DATA/R\d0m/[^./][^/]*_(B0[2348]_10m|SCL_20m)\.jp2$")
_BAND_IDS = {"blue": "1", "green": "2", "red": "3", "nir": "7"}


def is_product(href: str) -> bool:
    path = Path(href)
    return path.is_dir() or path.suffix.lower() == ".zip" or path.name.startswith("MTD_MSI")


def scenes_of_product(href: str, configured: Mapping[str, Any]) -> list[Scene]:
    """One a granule. A zip that holds no product gives none."""
    path = Path(href).parent if href.endswith(".xml") else Path(href)
    try:
        files, documents = _contents(path)
        names = [PurePosixPath(name).name for name in files]
        if "MTD_MSIL1C.xml" in names or "_MSIL1C_" in path.name:
            raise level_1c(path.name)
        if not documents and (path.is_dir() or any("GRANULE/" in name for name in files)):
            raise SourceError(f"{path.name} lacks {_METADATA}, which gives its scale and offset. Download it whole.")
        return [
            scene
            for name, document in documents.items()
            for root in [name.removesuffix(_METADATA)]
            for scene in _scenes(path, document, {k: v for k, v in files.items() if k.startswith(root)}, configured)
        ]
    except SourceError:
        raise
    except (zipfile.BadZipFile, ElementTree.ParseError, KeyError, ValueError) as error:
        raise SourceError(
            f"The product {path.name} is damaged ({type(error).__name__}: {error}). Download it again."
        ) from None


def _contents(path: Path) -> tuple[dict[str, str], dict[str, bytes]]:
    """GDAL's address of each file, and the metadata documents, by their names in the product."""
    if path.is_dir():
        found = [*path.glob("MTD_*.xml"), *path.glob("GRANULE/*/IMG_DATA/*/*.jp2")]
        files = {file.relative_to(path).as_posix(): str(file) for file in found}
        return files, {name: (path / name).read_bytes() for name in files if name == _METADATA}
    with zipfile.ZipFile(path) as archive:
        files = {name: f"/vsizip/{{{path}}}/{name}" for name in archive.namelist()}
        return files, {name: archive.read(name) for name in files if PurePosixPath(name).name == _METADATA}


def _scenes(path: Path, document: bytes, files: Mapping[str, str], configured: Mapping[str, Any]) -> list[Scene]:
    root = ElementTree.fromstring(document)
    fields = {node.tag.rpartition("}")[2].removeprefix("L2A_"): (node.text or "").strip() for node in root.iter()}
    offsets = {node.get("band_id"): float(node.text or "") for node in root.iterfind(".//{*}BOA_ADD_OFFSET")}
    white, properties = float(fields["BOA_QUANTIFICATION_VALUE"]), {"processing:version": fields["PROCESSING_BASELINE"]}
    unlisted = 0.0 if radiometry_of(properties, {}).offset == 0 else None
    name = (fields.get("PRODUCT_URI") or fields.get("PRODUCT_URI_2A") or path.name).removesuffix(".SAFE")

    granules: dict[str, dict[str, Asset]] = {}
    for inner, href in sorted(files.items()):
        if (match := _IMAGE.search(inner)) and (band := band_named(match[2])):
            offset = offsets[_BAND_IDS[band]] / white if offsets and band != SCL else unlisted
            assets = granules.setdefault(match[1], {})
            alike = assets.get("blue") if band != SCL else None
            grid = alike.geobox if alike else header_grid(href, configured, f"{band} of {name}")
            assets[band] = Asset(href, 1 / white, offset, grid)
    return [
        scene_of(
            name if len(granules) < 2 else f"{name}/{granule}",
            pd.to_datetime(fields["PRODUCT_START_TIME"], utc=True).tz_localize(None),
            assets,
            footprint=_footprint(fields.get("EXT_POS_LIST", "")),
            baseline=baseline_of(properties),
            generated=fields.get("GENERATION_TIME", ""),
            cloud_cover=float(fields.get("Cloud_Coverage_Assessment") or 0),
        )
        for granule, assets in (granules or {"": {}}).items()
    ]


def _footprint(positions: str) -> shapely.Geometry | None:
    """Of the data, which tells the two halves of a pass from twins. ESA writes latitude first."""
    points = np.array(positions.split(), float).reshape(-1, 2)[:, ::-1]
    return shapely.make_valid(shapely.Polygon(points)) if len(points) > 3 and np.ptp(points[:, 0]) < 180 else None
