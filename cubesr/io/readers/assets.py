"""The header and the stored pixels of one file. An engine fetches pixels; a warp, if any, is the same for all."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import rasterio
import zarr
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox
from odc.loader import RioDriver
from odc.stac import RasterLoadParams, RasterSource
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import CRSError, RasterioIOError
from rasterio.warp import reproject
from rasterio.windows import Window as FileWindow

from cubesr.core.bands import SCL
from cubesr.core.grid import Grid, Window, full_window, intersect_windows, relative_window, shape_of
from cubesr.errors import SourceError
from cubesr.io.readers.access import Settings, is_remote, open_raster, read_with_retries, to_path
from cubesr.io.readers.block_reader import BlockReader, Part, Raster
from cubesr.io.readers.datasets import read_eopf_grid, read_variable
from cubesr.io.readers.grids import enclose_grid, find_aligned_window, share_crs
from cubesr.io.readers.scene import DATASET_MASK, Asset, Header, Scene, find_named_mask
from cubesr.io.readers.search import PARALLEL_REQUESTS

_KERNEL = {"XSCALE": 1, "YSCALE": 1}  # or GDAL would widen it by the shape of each window
_KERNEL_PX = 4

logging.getLogger("stackstac.timer").disabled = True  # it logs signed addresses


def read_headers(hrefs: Sequence[str], settings: Settings) -> list[Header]:
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(lambda href: read_header(href, settings, to_path(href).name), hrefs))


def read_header(href: str, settings: Settings, what: str) -> Header:
    def read(address: str, _: object) -> Header:
        with open_raster(address) as file:
            if not file.count:
                raise SourceError(f"{what} holds several rasters. Open NetCDF and SAFE with open_sentinel2.")
            tags = {key.upper(): value for key, value in (file.tags() | file.tags(ns="IMAGERY")).items()}
            band_tags, has_crs = tuple(map(file.tags, file.indexes)), _is_on_earth(file.crs)
            crs = file.crs if has_crs else None if is_remote(href) else _find_crs_beside(address, tags)
            georeferenced = crs and not file.transform.is_identity
            if not georeferenced and is_remote(href):  # as a header is that was cut on its way, so it is read again
                raise OSError("the file is not georeferenced")
            names = zip(file.descriptions, band_tags, strict=True)
            descriptions = tuple(text or own.get("BANDNAME") or own.get("long_name", "") for text, own in names)
            return Header(
                href,
                Grid(file.shape, file.transform, crs).geobox if georeferenced else None,
                file.dtypes[0],
                descriptions,
                file.scales,
                file.offsets,
                file.nodata,
                tags,
                band_tags,
                tuple(colour.name for colour in file.colorinterp),
                _find_data_mask(file, descriptions),
                crs.to_string() if crs and not has_crs else None,
            )

    return read_with_retries(read, href, settings, what)


def _is_on_earth(crs: CRS | None) -> bool:
    return bool(crs and (crs.is_projected or crs.is_geographic))


def _find_crs_beside(path: str, tags: dict[str, str]) -> CRS | None:
    """In a .prj file, which GDAL does not look for beside a TIFF or a JPEG, or in a tag, as from Xee."""
    for suffix in ("prj", "PRJ"):
        with suppress(RasterioIOError), rasterio.open(f"vrt://{path}?a_srs={path.rpartition('.')[0]}.{suffix}") as file:
            return CRS.from_user_input(file.crs.to_string())  # by its EPSG code, if it has one
    with suppress(KeyError, CRSError):
        return CRS.from_user_input(tags["CRS"])
    return None


def _find_data_mask(file: Any, descriptions: Sequence[str]) -> int | None:
    """Near infrared is often tagged as alpha, and Sentinel Hub's second band is its data mask without a tag.

    So the pixels decide: a real mask is almost all transparent or opaque.
    """
    if file.mask_flag_enums[0] == [MaskFlags.per_dataset]:
        return DATASET_MASK
    if named := find_named_mask(descriptions):
        return named
    if ColorInterp.alpha not in file.colorinterp and (file.count != 2 or any(descriptions)):
        return None
    index: int = file.colorinterp.index(ColorInterp.alpha) + 1 if ColorInterp.alpha in file.colorinterp else 2
    sample = file.read(index, out_shape=(min(file.height, 256), min(file.width, 256)))
    visible = sample[sample > 0]
    opaque = visible.max(initial=0)
    return index if not opaque or (opaque in (1, 255, 65535) and np.mean(visible == opaque) > 0.8) else None


def address_raster(address: str, asset: Asset, *, band: int | str | None = None) -> str:
    """For GDAL: a file with the CRS that lies beside it, or one band of it."""
    options = "&".join(f"{key}={value}" for key, value in (("a_srs", asset.crs), ("bands", band)) if value)
    return f"vrt://{address}?{options}" if options else address


def read_grid(scene: Scene, role: str, settings: Settings, blocks: BlockReader) -> GeoBox:
    """An asset's grid by its file, which outranks its item."""
    asset, what = scene.assets[role], f"{role} of item {scene.id}"
    if scene.engine == "zarr":
        return read_with_retries(lambda url, _: read_eopf_grid(url, scene.crs), asset.reveal_href(), settings, what)
    if asset.geobox and (asset.tiles or asset.group is not None):
        return asset.geobox
    return blocks.read_layout(Raster.of(asset, what)).grid or read_header(asset.reveal_href(), settings, what).geobox


def read_file(
    scene: Scene,
    role: str,
    grid: GeoBox,
    settings: Settings,
    blocks: BlockReader | None = None,
    *,
    sample: bool = False,
) -> NDArray[Any]:
    """An asset's stored values on ``grid``, with its no-data value, or else 0, where the file has no data.

    ``grid`` is a part of the file's own, or with ``sample`` any grid, which is filled from the nearest pixels.
    ``blocks`` reads what lies on the file's pixels, and may leave small unsigned integers so. All else is float32.
    """
    whole, what = scene.assets[role], f"{role} of item {scene.id}"
    # A marker past float32's range is masked as a fill value in any case.
    fill = 0.0 if whole.nodata is None or abs(whole.nodata) > 3e38 else whole.nodata

    def read_with_engine(address: str, context: Any, asset: Asset, part: GeoBox, fill: float) -> NDArray[np.float32]:
        if asset.group is None and scene.engine != "zarr":
            if scene.engine == "stackstac" and not sample:
                return _read_with_stackstac(address, asset, part, fill)
            return _read_with_odc(address, context, asset, part, fill, "nearest" if sample or role == SCL else "cubic")

        def read_array(window: Window) -> NDArray[np.float32]:
            if asset.group is not None:
                return read_variable(address, asset, window, fill)
            return np.asarray(zarr.open_array(address, mode="r")[window], np.float32)

        own = asset.geobox or read_eopf_grid(address, scene.crs)
        return resample_onto(part, own, read_array, np.float32(fill), Resampling.nearest)

    def read_band(asset: Asset, part: GeoBox, fill: float) -> NDArray[np.float32]:
        if blocks and is_read_in_blocks(scene, asset):
            values = _read_blocks(blocks, Raster.of(asset, what), asset.index or 1, part, fill)
            if values is not None:
                return values
        read = partial(read_with_engine, asset=asset, part=part, fill=fill)
        return read_with_retries(read, asset.reveal_href(), settings, what)

    def read_masked(asset: Asset, part: GeoBox) -> NDArray[np.float32]:
        values = read_band(asset, part, fill)
        if asset.alpha is not None:
            values[~(read_band(replace(asset, index=asset.alpha), part, 0) > 0)] = fill
        return values

    if not whole.tiles:
        return read_masked(whole, grid)
    joined = np.full(grid.shape.yx, fill, np.float32)
    for tile in reversed(whole.tiles):
        assert tile.geobox is not None
        extent = find_aligned_window(tile.geobox, grid) or enclose_grid(tile.geobox, grid)
        if all(shape_of(window := intersect_windows(extent, full_window(joined.shape)))):
            values = read_masked(tile, grid[window])
            np.copyto(joined[window], values, where=(values != fill) & ~np.isnan(values))
    return joined


def is_read_in_blocks(scene: Scene, asset: Asset) -> bool:
    return scene.engine == "odc" and asset.group is None


def locate_parts(blocks: BlockReader, asset: Asset, grid: GeoBox, what: str) -> list[Part]:
    """What a read of one file for ``grid`` takes from it."""
    own = blocks.read_layout(raster := Raster.of(asset, what)).grid
    is_warped = not (share_crs(own, grid) and own.axis_aligned)
    window = find_aligned_window(grid, own) or enclose_grid(grid, own, _KERNEL_PX * is_warped)
    return [Part(raster, band or 1, window) for band in (asset.index, asset.alpha) if band is not None]


def _read_blocks(blocks: BlockReader, raster: Raster, band: int, grid: GeoBox, fill: float) -> NDArray[Any] | None:
    """None if the file's pixels are not those of ``grid``, whatever its item says."""
    layout = blocks.read_layout(raster)
    if not (layout.grid and find_aligned_window(grid, layout.grid)):
        return None

    def read(window: Window) -> NDArray[Any]:
        stored, marker = blocks.read(Part(raster, band, window)), layout.nodata[band - 1] if band > 0 else None
        if stored.dtype in (np.uint8, np.uint16) and not (fill or marker):
            return stored
        with np.errstate(over="ignore"):
            values = stored.astype(np.float32, copy=False)
            if marker not in (None, fill):
                values[np.isnan(values) if math.isnan(marker) else values == np.float32(marker)] = fill
        return values

    return resample_onto(grid, layout.grid, read, np.float32(fill), Resampling.nearest)


def resample_onto(
    grid: GeoBox, own: GeoBox, read: Callable[[Window], NDArray[Any]], fill: Any, resampling: Resampling
) -> NDArray[Any]:
    """An image on ``grid``, where ``read`` gives any window of it on its ``own``. ``fill`` is its typed no-data."""
    aligned = find_aligned_window(grid, own)
    wanted = aligned or enclose_grid(grid, own, _KERNEL_PX)
    if (inside := intersect_windows(wanted, full_window(own.shape.yx))) == aligned:
        return read(inside)
    values = np.full(grid.shape.yx, fill)
    if math.prod(shape_of(inside)) == 0:
        return values
    if aligned:
        values[relative_window(inside, wanted)] = read(inside)
    else:
        source = {"src_transform": own[inside].transform, "src_crs": str(own.crs), "src_nodata": fill}
        target = {"dst_transform": grid.transform, "dst_crs": str(grid.crs), "dst_nodata": fill}
        reproject(read(inside), values, resampling=resampling, **source, **target, **_KERNEL)
    return values


def _read_with_odc(
    address: str, context: Any, asset: Asset, grid: GeoBox, fill: float, resampling: str
) -> NDArray[np.float32]:
    values = np.full(grid.shape.yx, fill, np.float32)
    how = RasterLoadParams("float32", fill, src_nodata_fallback=fill, resampling=resampling)
    address = address_raster(address, asset, band="mask" if asset.index == DATASET_MASK else None)
    RioDriver().open(RasterSource(address, band=max(asset.index, 1)), context).read(how, grid, dst=values)
    return values


def _read_with_stackstac(address: str, asset: Asset, grid: GeoBox, fill: float) -> NDArray[np.float32]:
    """Through the reader that ``stackstac.stack`` gives each asset, which takes one band a file."""
    from stackstac.raster_spec import RasterSpec
    from stackstac.rio_env import LayeredEnv
    from stackstac.rio_reader import AutoParallelRioReader

    pixel = grid.transform
    if not (grid.axis_aligned and pixel.a > 0 > pixel.e):
        raise SourceError("stackstac reads only north-up files. Leave engine= out.")
    address = re.sub(r"^(/vsi\w+/)\{(.+)\}/", r"\1\2/", address)  # it uses the address as a format string
    reader = AutoParallelRioReader(
        url=address_raster(address, asset, band="mask" if asset.index == DATASET_MASK else asset.index),
        spec=RasterSpec(grid.crs.epsg or str(grid.crs), tuple(grid.boundingbox), (pixel.a, -pixel.e)),  # type: ignore[union-attr]
        resampling=Resampling.nearest,
        dtype=np.dtype(np.float32),
        fill_value=fill,
        scale_offset=(1, 0),
        gdal_env=LayeredEnv({}),  # the settings in force
    )
    try:
        return reader.read(FileWindow(0, 0, grid.width, grid.height))
    finally:
        reader.close()
