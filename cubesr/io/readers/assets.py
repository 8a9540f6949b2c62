"""One band of one scene on any grid. An engine fetches the file's own pixels; a warp, if any, is the same for all."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox
from odc.loader import RioDriver
from odc.stac import RasterLoadParams, RasterSource
from rasterio.enums import Resampling
from rasterio.warp import reproject
from rasterio.windows import Window as FileWindow

from cubesr.core.bands import SCL
from cubesr.core.grid import Window, full_window, intersect_windows, relative_window, shape_of
from cubesr.core.radiometry import MARKERS_BELOW
from cubesr.errors import SourceError
from cubesr.io.readers.access import attempt, with_raster
from cubesr.io.readers.grids import window_of
from cubesr.io.readers.local import grid_of
from cubesr.io.readers.netcdf import read_netcdf
from cubesr.io.readers.scene import Scene

_KERNEL = {"XSCALE": 1, "YSCALE": 1}  # or GDAL would widen it by the shape of each window
_KERNEL_PX = 4
_SAMPLE_PX = 512

logging.getLogger("stackstac.timer").disabled = True  # it logs signed addresses


def header_grid(href: str, configured: Mapping[str, Any], what: str) -> GeoBox:
    return with_raster(lambda file: grid_of(file, what), href, configured, what)


def read_file(scene: Scene, name: str, grid: GeoBox, configured: Mapping[str, Any]) -> NDArray[Any]:
    """The stored values of an asset, with 0 for no data. On its own grid they are not resampled."""
    own = scene.assets[name].geobox
    if own is None or (scene.engine != "xarray" and not _window_on(own, grid)):  # a warp goes by the file, not the item
        own = _header_of(scene, name, configured)
    values = np.zeros(grid.shape.yx, np.uint8 if name == SCL else np.float32)
    aligned = _window_on(own, grid)
    wanted = aligned or window_of(grid, own, _KERNEL_PX)
    if not all(shape_of(inside := intersect_windows(wanted, full_window(own.shape.yx)))):
        return values
    stored = _fetch(scene, name, own, inside, configured)
    if aligned:
        if inside == wanted:
            return stored
        values[relative_window(inside, wanted)] = stored
        return values
    places = {"src_transform": own[inside].transform, "dst_transform": grid.transform, "src_nodata": 0, "dst_nodata": 0}
    resampling = Resampling.nearest if name == SCL else Resampling.cubic
    reproject(stored, values, src_crs=str(own.crs), dst_crs=str(grid.crs), resampling=resampling, **places, **_KERNEL)
    return values


def read_sample(scene: Scene, name: str, configured: Mapping[str, Any]) -> NDArray[Any]:
    """A small picture of the whole scene, from overviews where there are any."""
    own = scene.geobox or _header_of(scene, "red", configured)
    grid = own.zoom_to(min(_SAMPLE_PX, max(own.shape)))
    if scene.engine == "xarray":
        return read_file(scene, name, grid, configured)
    return _cleaned(_with_odc(scene, name, grid, configured, "nearest"), name)


def _header_of(scene: Scene, name: str, configured: Mapping[str, Any]) -> GeoBox:
    return header_grid(scene.assets[name].href, configured, f"{name} of item {scene.id}")


def _window_on(own: GeoBox, grid: GeoBox) -> Window | None:
    """``grid`` as pixels of ``own``, if it lies on them to within a hundredth of one."""
    relative = np.array((~own.transform * grid.transform)[:6])
    column, row = round(relative[2]), round(relative[5])
    off = np.abs(relative - [1, 0, column, 0, 1, row]) * np.tile([grid.width, grid.height, 1], 2)
    return (
        np.s_[row : row + grid.height, column : column + grid.width]
        if off.max() < 0.01 and own.crs == grid.crs
        else None
    )


def _fetch(scene: Scene, name: str, own: GeoBox, window: Window, configured: Mapping[str, Any]) -> NDArray[Any]:
    asset, what = scene.assets[name], f"{name} of item {scene.id}"
    if scene.engine == "xarray":
        values = attempt(lambda path, _: read_netcdf(path, name, asset.index, window), asset.href, {}, what)
    elif scene.engine == "stackstac":
        values = attempt(lambda url, _: _with_stackstac(url, asset.index, own[window]), asset.href, configured, what)
    else:
        values = _with_odc(scene, name, own[window], configured, "nearest" if name == SCL else "cubic")
    return _cleaned(values, name)


def _cleaned(values: NDArray[Any], name: str) -> NDArray[Any]:
    if values.dtype.kind != "u":
        values[~(values > MARKERS_BELOW)] = 0  # NaN too
    return values.astype(np.uint8 if name == SCL else np.float32, copy=False)


def _with_odc(scene: Scene, name: str, grid: GeoBox, configured: Mapping[str, Any], resampling: str) -> NDArray[Any]:
    asset, dtype = scene.assets[name], "uint8" if name == SCL else "float32"
    how = RasterLoadParams(dtype, 0, src_nodata_fallback=0, resampling=resampling)

    def read(address: str, context: Any) -> NDArray[Any]:
        values = np.zeros(grid.shape.yx, dtype)
        RioDriver().open(RasterSource(address, band=asset.index or 1), context).read(how, grid, dst=values)
        return values

    return attempt(read, asset.href, configured, f"{name} of item {scene.id}")


def _with_stackstac(address: str, index: int, grid: GeoBox) -> NDArray[Any]:
    """Through the reader that ``stackstac.stack`` gives each asset."""
    from stackstac.raster_spec import RasterSpec
    from stackstac.rio_env import LayeredEnv
    from stackstac.rio_reader import AutoParallelRioReader

    pixel = grid.transform
    if not (grid.axis_aligned and pixel.a > 0 > pixel.e):
        raise SourceError("stackstac reads only north-up files. Leave engine= out.")
    reader = AutoParallelRioReader(
        url=f"vrt://{address}?bands={index}" if index else address,  # it takes one band a file
        spec=RasterSpec(grid.crs.epsg or str(grid.crs), tuple(grid.boundingbox), (pixel.a, -pixel.e)),  # type: ignore[union-attr]
        resampling=Resampling.nearest,
        dtype=np.dtype(np.float32),
        fill_value=0,
        scale_offset=(1, 0),
        gdal_env=LayeredEnv({}),  # the settings in force
    )
    try:
        return reader.read(FileWindow(0, 0, grid.width, grid.height))  # type: ignore[no-any-return]
    finally:
        reader.close()
