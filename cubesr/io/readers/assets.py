"""The header and the stored pixels of one file. An engine fetches pixels; a warp, if any, is the same for all."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import zarr
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox
from odc.loader import RioDriver
from odc.stac import RasterLoadParams, RasterSource
from rasterio.enums import ColorInterp, Resampling
from rasterio.warp import reproject
from rasterio.windows import Window as FileWindow

from cubesr.core.bands import SCL
from cubesr.core.grid import Grid, Window, full_window, intersect_windows, relative_window, shape_of
from cubesr.errors import SourceError
from cubesr.io.readers.access import Settings, is_remote, read_with_retries, strip_token
from cubesr.io.readers.grids import enclose_grid, find_aligned_window
from cubesr.io.readers.netcdf import read_eopf_grid, read_netcdf
from cubesr.io.readers.scene import Asset, Scene

_KERNEL = {"XSCALE": 1, "YSCALE": 1}  # or GDAL would widen it by the shape of each window
_KERNEL_PX = 4
_DATE_TAGS = ("ACQUISITIONDATETIME", "ACQUISITION_DATE", "PRODUCT_START_TIME", "SENSING_TIME", "TIME")

logging.getLogger("stackstac.timer").disabled = True  # it logs signed addresses


@dataclass(frozen=True)
class Header:
    """What a raster file says of itself. The tuples have one entry a band."""

    href: str = field(repr=False)
    declared_grid: GeoBox | None
    dtype: str
    descriptions: tuple[str, ...]
    colours: tuple[str, ...]
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    band_tags: tuple[dict[str, str], ...]
    nodata: float | None
    alpha: int | None  # the index of its transparency band, from 1
    acquired: str  # TIFFTAG_DATETIME is not used: it tells when the file was made

    @property
    def path(self) -> Path:
        return Path(strip_token(self.href))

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


def read_header(href: str, settings: Settings, what: str) -> Header:
    def read(address: str, _: object) -> Header:
        with rasterio.open(address) as file:
            if not file.count:
                raise SourceError(f"{what} holds several rasters. Open NetCDF and SAFE with open_sentinel2.")
            tags = {key.upper(): value for key, value in (file.tags() | file.tags(ns="IMAGERY")).items()}
            georeferenced = file.crs and not file.transform.is_identity
            if not georeferenced and is_remote(href):  # as a header is that was cut on its way, so it is read again
                raise OSError("the file is not georeferenced")
            return Header(
                href,
                Grid(file.shape, file.transform, file.crs).geobox if georeferenced else None,
                file.dtypes[0],
                tuple(text or "" for text in file.descriptions),
                tuple(colour.name for colour in file.colorinterp),
                file.scales,
                file.offsets,
                tuple(map(file.tags, file.indexes)),
                file.nodata,
                _find_true_alpha(file),
                next((tags[key] for key in _DATE_TAGS if key in tags), ""),
            )

    return read_with_retries(read, href, settings, what)


def _find_true_alpha(file: Any) -> int | None:
    """Near infrared is often tagged as alpha. Real alpha is almost all transparent or opaque."""
    if ColorInterp.alpha not in file.colorinterp:
        return None
    index: int = file.colorinterp.index(ColorInterp.alpha) + 1
    sample = file.read(index, out_shape=(min(file.height, 256), min(file.width, 256)))
    visible = sample[sample > 0]
    return index if not visible.size or (visible.max() >= 255 and np.mean(visible == visible.max()) > 0.8) else None


def read_grid(scene: Scene, role: str, settings: Settings) -> GeoBox:
    """An asset's grid by its file, which outranks its item."""
    asset, what = scene.assets[role], f"{role} of item {scene.id}"
    if scene.engine == "zarr":
        return read_with_retries(lambda url, _: read_eopf_grid(url, scene.crs), asset.reveal_href(), settings, what)
    if scene.engine == "xarray" and asset.geobox:
        return asset.geobox
    return read_header(asset.reveal_href(), settings, what).geobox


def read_file(
    scene: Scene, role: str, grid: GeoBox, settings: Settings, *, sample: bool = False
) -> NDArray[np.float32]:
    """An asset's stored values on ``grid``, with its no-data value, or else 0, where the file has no data.

    ``grid`` is a part of the file's own, or with ``sample`` any grid, which is filled from the nearest pixels.
    """
    asset = scene.assets[role]
    # A marker past float32's range is masked as a fill value in any case.
    fill = 0.0 if asset.nodata is None or abs(asset.nodata) > 3e38 else asset.nodata

    def read(address: str, context: Any) -> NDArray[np.float32]:
        if scene.engine in ("odc", "stackstac") and sample:
            return _read_with_odc(address, context, asset, grid, fill, "nearest")
        if scene.engine == "odc":
            return _read_with_odc(address, context, asset, grid, fill, "nearest" if role == SCL else "cubic")
        if scene.engine == "stackstac":
            return _read_with_stackstac(address, asset, grid, fill)

        def read_array(window: Window) -> NDArray[np.float32]:
            if scene.engine == "xarray":
                return read_netcdf(address, role, asset.index, window, fill)
            return np.asarray(zarr.open_array(address, mode="r")[window], np.float32)

        own = asset.geobox or read_eopf_grid(address, scene.crs)
        return resample_onto(grid, own, read_array, np.float32(fill), Resampling.nearest)

    return read_with_retries(read, asset.reveal_href(), settings, f"{role} of item {scene.id}")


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
    RioDriver().open(RasterSource(address, band=asset.index or 1), context).read(how, grid, dst=values)
    return values


def _read_with_stackstac(address: str, asset: Asset, grid: GeoBox, fill: float) -> NDArray[np.float32]:
    """Through the reader that ``stackstac.stack`` gives each asset."""
    from stackstac.raster_spec import RasterSpec
    from stackstac.rio_env import LayeredEnv
    from stackstac.rio_reader import AutoParallelRioReader

    pixel = grid.transform
    if not (grid.axis_aligned and pixel.a > 0 > pixel.e):
        raise SourceError("stackstac reads only north-up files. Leave engine= out.")
    reader = AutoParallelRioReader(
        url=f"vrt://{address}?bands={asset.index}" if asset.index else address,  # it takes one band a file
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
