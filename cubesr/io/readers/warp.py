"""One raster file on a cell of another grid."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import rasterio
from affine import Affine
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox
from rasterio.enums import MaskFlags, Resampling
from rasterio.warp import reproject
from rasterio.windows import Window as FileWindow
from scipy import sparse

from cubesr.core.grid import Grid, Window, full_window, intersect_windows, relative_window, shape_of
from cubesr.io.readers.archive_image import Layer
from cubesr.io.readers.grids import window_of

# Source pixels along an output pixel that are kept for the warp. Finer ones are averaged first.
_OVERSAMPLING = 3


def warp_file(
    address: str, _: object, *, layers: Sequence[Layer], cell: GeoBox, nodata: float | None
) -> NDArray[np.float32]:
    """The bands, with zero for no data, and then the mask of data, each averaged over the pixels of ``cell``."""

    def locate(file: Any) -> tuple[Window, float]:
        window = window_of(cell, Grid(file.shape, file.transform, file.crs).geobox, margin=0)
        return window, min(inside / size for inside, size in zip(shape_of(window), cell.shape.yx, strict=True))

    with ExitStack() as opened:
        file = opened.enter_context(rasterio.open(address))
        wanted, fineness = locate(file)
        if level := sum(factor * _OVERSAMPLING <= fineness for factor in file.overviews(layers[0].index)):
            file = opened.enter_context(rasterio.open(address, overview_level=level - 1))
            wanted, fineness = locate(file)
        step = max(int(fineness / _OVERSAMPLING), 1)
        ys, xs = (slice((s.start // step - 2) * step, (s.stop // step + 3) * step) for s in wanted)
        inside = intersect_windows((ys, xs), full_window(file.shape))
        output = np.zeros((len(layers) + 1, *cell.shape.yx), np.float32)
        if not all(shape_of(inside)):
            return output
        stored, valid = _read(file, layers, inside, nodata)
        transform, crs = file.transform * Affine.translation(xs.start, ys.start) * Affine.scale(step), file.crs

    source = np.zeros((len(output), *shape_of((ys, xs))), stored.dtype)
    np.copyto(source[:-1, *relative_window(inside, (ys, xs))], stored, where=valid.all() or valid)
    source[-1, *relative_window(inside, (ys, xs))] = valid
    if step > 1:
        rows = source.reshape(len(source), -1, step, source.shape[2]).sum(2, dtype=np.float32)
        source = np.sum([rows[..., column::step] for column in range(step)], 0) / np.float32(step**2)
    source, to_source = source.astype(np.float32, copy=False), ~transform * cell.transform
    if fineness <= 0.9 or cell.crs != crs.to_wkt() or to_source.b or to_source.d:
        places = {"src_transform": transform, "src_crs": crs, "dst_transform": cell.transform, "dst_crs": str(cell.crs)}
        reproject(source, output, resampling=Resampling.average if fineness > 0.9 else Resampling.bilinear, **places)
        return output
    # The same means, one axis at a time, in a fifth of the time.
    along_y = _shares(to_source.f, to_source.e, cell.height, source.shape[1])
    along_x = _shares(to_source.c, to_source.a, cell.width, source.shape[2])
    for plane, values in zip(output, source, strict=True):
        plane[:] = (along_x @ (along_y @ values).T).T
    return output


def _shares(start: float, step: float, count: int, size: int) -> sparse.csr_array:
    """(count, size): how much each source pixel fills of each output pixel, which is ``step`` of them long."""
    edges = (start + step * np.arange(count + 1)).round(6)[:, None]
    low, high = np.minimum(edges[:-1], edges[1:]), np.maximum(edges[:-1], edges[1:])
    sources = np.floor(low).astype(int) + np.arange(int(abs(step)) + 2)
    shares = (np.minimum(high, sources + 1) - np.maximum(low, sources)) / (high - low)
    rows, _ = used = np.nonzero(shares > 0)
    return sparse.csr_array((shares[used], (rows, sources[used])), (count, size))


def _read(
    file: Any, layers: Sequence[Layer], inside: Window, nodata: float | None
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A pixel is empty if all its bands hold the marker or zero: in one band alone, that is a shadow."""
    window, first = FileWindow.from_slices(*inside), layers[0]
    stored = file.read([layer.index for layer in layers], window=window)
    valid = stored.any(0) & np.isfinite(stored).all(0)
    if (marker := file.nodata if nodata is None else nodata) is not None:
        marked = stored == marker
        valid &= ~(marked.all(0) if stored.dtype == np.uint8 else marked.any(0))
    if first.alpha is not None:
        valid &= file.read(first.alpha, window=window) > 0
    elif file.mask_flag_enums[first.index - 1] == [MaskFlags.per_dataset]:
        valid &= file.read_masks(first.index, window=window) > 0
    return stored, valid
