"""``reproject`` and ``clip`` for results. rioxarray cannot warp a boolean layer."""

from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from odc.geo import CRS
from odc.geo.crs import CRSError
from odc.geo.xr import xr_reproject
from rasterio.enums import Resampling

from cubesr.core.area import Area, clip_to_window, project_to_pixels, rasterise_outside
from cubesr.core.axes import Cube
from cubesr.core.cube import match_type, scale_cube
from cubesr.core.grid import Grid
from cubesr.core.nodata import get_marker
from cubesr.core.variables import list_images
from cubesr.errors import InputError
from cubesr.io.writers.layout import is_categorical


def reproject(image: Cube, crs: Any, *, resolution: float | None = None, resampling: str = "nearest") -> Cube:
    """Warp a result, with its quality layers, to another CRS. Lazy.

    Parameters
    ----------
    image : xarray.Dataset or xarray.DataArray
        Any result of cubesr, or other data with ``y``, ``x`` and a CRS.
    crs : int, str or CRS
        Such as 3857 or ``"EPSG:4326"``.
    resolution : float, optional
        The size of a pixel, in the units of ``crs``. By default, about the same ground as before.
    resampling : str
        For the bands: one of rasterio's methods, such as ``"bilinear"``. Layers and classes take the nearest pixel.

    Returns
    -------
    xarray.Dataset or xarray.DataArray
        The same variables and types. Beyond the image the bands are NaN, ``clear_revisits`` is 0 and
        ``target_hidden`` is true.

    Raises
    ------
    InputError
        If ``crs`` or ``resampling`` is unknown, or the image has no CRS.

    Examples
    --------
    >>> from cubesr import demo
    >>> web = demo.make_cube().sr.upscale("bicubic").sr.reproject(3857)
    >>> web.rio.crs.to_epsg(), web.target_hidden.dtype
    (3857, dtype('bool'))
    """
    if resampling not in Resampling.__members__:
        raise InputError(f"resampling={resampling!r} is unknown. Use one of {list(Resampling.__members__)}.")
    dataset = scale_cube(image).transpose(..., "y", "x")
    try:
        geobox = Grid.of(dataset).geobox.to_crs(CRS(crs), resolution=resolution or "fit")  # type: ignore[arg-type]
    except CRSError:
        raise InputError(f"crs={crs!r} is unknown. Give an EPSG code, such as 3857.") from None
    result = dataset.drop_dims(["y", "x"])
    for name in list_images(dataset):
        layer, method = dataset[name], "nearest" if is_categorical(dataset[name]) else resampling
        if name == "target_hidden" and layer.dtype == bool:  # a warp can only fill a mask with false
            warped = ~xr_reproject(~layer, geobox, resampling=method, dst_nodata=0)
        else:
            warped = xr_reproject(layer, geobox, resampling=method, dst_nodata=_fill_value(dataset, name))
        result[name] = layer.dims, warped.data, layer.attrs
    return match_type(Grid.from_geobox(geobox).label(result), image)


def clip(image: Cube, area: Area) -> Cube:
    """Keep the pixels of a result that an area touches, cropped to its bounds. Lazy.

    Parameters
    ----------
    image : xarray.Dataset or xarray.DataArray
        Any result of cubesr, or other data with ``y``, ``x`` and a CRS.
    area : path, dict, shapely geometry, GeoDataFrame or (west, south, east, north)
        As for ``upscale``: in longitude and latitude, unless it names its CRS.

    Returns
    -------
    xarray.Dataset or xarray.DataArray
        The same variables and types. Outside the area the bands are NaN, ``clear_revisits`` is 0 and
        ``target_hidden`` is true, as with ``upscale(area=...)``.

    Raises
    ------
    InputError
        If the area is no polygon, or misses the image.

    Examples
    --------
    >>> from cubesr import demo
    >>> fine = demo.make_cube().sr.upscale("bicubic")
    >>> west, south, east, north = fine.rio.transform_bounds(4326)
    >>> fine.sr.clip((west, south, (west + east) / 2, north)).sizes["x"] < fine.sizes["x"]
    True
    """
    dataset = scale_cube(image)
    grid = Grid.of(dataset)
    polygon = project_to_pixels(area, grid)
    left, top, right, bottom = np.round(polygon.bounds, 6)
    ys, xs = slice(int(top), int(np.ceil(bottom))), slice(int(left), int(np.ceil(right)))
    dataset = dataset.isel(y=ys, x=xs)

    def find_inside(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        window = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
        return ~rasterise_outside(clip_to_window(polygon, window, 1), window)

    for name in list_images(dataset):
        layer = dataset[name].variable
        rows, columns = (
            da.arange(span.start, span.stop, chunks=(layer.chunksizes.get(dim, -1),))
            for dim, span in (("y", ys), ("x", xs))
        )
        mask = da.blockwise(find_inside, "yx", rows, "y", columns, "x", meta=np.empty((0, 0), bool))
        inside = xr.Variable(("y", "x"), mask if layer.chunks else mask.compute())
        dataset[name] = layer.copy(data=layer.where(inside, layer.dtype.type(_fill_value(dataset, name))).data)
    return match_type(grid.part((ys, xs)).label(dataset), image)


def _fill_value(dataset: xr.Dataset, name: str) -> float:
    if dataset[name].dtype.kind == "f":
        return np.nan
    return float(np.nan_to_num(get_marker(dataset, name) or name == "target_hidden"))
