"""Coarse cubes of several sensors made comparable: nested in one archive's grid, and in one radiometry."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import dask.array as da
import numpy as np
import shapely
import xarray as xr
from affine import Affine
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox
from odc.geo.geom import multipoint
from rasterio.enums import Resampling

from cubesr.blocks.graph import Call, Graph
from cubesr.blocks.images import Markers, get_markers, read_image
from cubesr.blocks.windows import Read, plan_reads
from cubesr.core.bands import SCL, with_scl
from cubesr.core.cube import MISSING
from cubesr.core.grid import (
    Grid,
    Window,
    full_window,
    get_chunk_sizes,
    intersect_windows,
    iter_blocks,
    relative_window,
    shape_of,
)
from cubesr.core.provenance import ITEMS
from cubesr.errors import InputError
from cubesr.imaging import Image
from cubesr.io.readers.assets import resample_onto
from cubesr.io.readers.grids import enclose_grid

_KERNEL_PX = 4
# Two dates show the same ground if they are this near and their images agree this well. Dates of different years
# do not: on real pairs, their brightness differs by far more than the sensors do.
_PAIR_DAYS, _MIN_CORRELATION = 8, 0.85
_PAIRS_TRIED, _PAIRS_USED = 24, 8
# In the coarser cube's pixels: the side of the sample, and of the boxes that hide differences of blur and position.
_SAMPLE_PX, _BOX_PX = 96, 3
_MIN_BOXES = 16


def find_offset_nesting(coarse: Grid, fine: Grid) -> tuple[int, tuple[float, float]] | None:
    """The scale, and where the coarse corner lies in fine pixels, if the grids would nest after a shift.

    The CRS may differ, as a UTM zone's northern and southern forms do.
    """
    height, width = coarse.shape
    corners = np.array([(0, 0), (width, 0), (0, height), (width, height)])
    outline = multipoint([coarse.transform * tuple(corner) for corner in corners], coarse.geobox.crs)
    found = shapely.get_coordinates(fine.geobox.project(outline).geom)
    scale = round((found[1, 0] - found[0, 0]) / width)
    if scale < 2 or not np.abs(found - found[0] - scale * corners).max() < 0.02:
        return None
    column, row = found[0].round(2).tolist()
    return scale, (row, column)


def choose_nested_grid(coarse: Grid, fine: Grid) -> Grid:
    """The grid most like ``coarse`` whose pixels are whole pixels of ``fine``, on the ground that both cover."""
    coarse_m, fine_m = max(coarse.ground_m), max(fine.ground_m)
    if (scale := round(coarse_m / fine_m)) < 2:
        raise InputError(
            f"The archive's pixels of {fine_m:.3g} m are too coarse for a cube of {coarse_m:.3g} m. "
            "Open it with like= the finest cube, or leave that cube out."
        )
    left, top, _, _ = fine.geobox.project(coarse.geobox.extent).boundingbox
    corner = Affine.translation(round(left) % scale - scale, round(top) % scale - scale)
    lattice = Grid((fine.shape[0] + scale, fine.shape[1] + scale), fine.transform * corner, fine.crs).coarser(scale)
    left, top, right, bottom = map(round, lattice.geobox.project(coarse.geobox.extent).boundingbox)
    return lattice.part(find_overlap(np.s_[top:bottom, left:right], lattice.shape))


def find_overlap(window: Window, shape: tuple[int, int]) -> Window:
    """The part of one source's ``window`` that the other, of this ``shape``, covers."""
    if not all(shape_of(shared := intersect_windows(window, full_window(shape)))):
        raise InputError("The archive and a cube show different ground. Open the archive with like=cube.")
    return shared


def resample_cube(cube: xr.Dataset, bands: Sequence[str], grid: Grid) -> xr.Dataset:
    """``bands`` of a prepared cube on another grid, lazily. What its SCL hides becomes NaN, so no cloud spreads."""
    own, markers, dates = Grid.of(cube), get_markers(cube[with_scl(bands, cube)]), cube.sizes["time"]
    pixels = plan_reads(cube, list(markers), "time", _KERNEL_PX)
    graph, blocks = Graph(pixels, markers, grid.geobox, repeatable=True), {}
    for index, block in iter_blocks(grid.shape, pixels.block_px):
        wanted = grid.geobox[block]
        window = intersect_windows(enclose_grid(wanted, own.geobox, _KERNEL_PX), full_window(own.shape))
        window = window if all(shape_of(window)) else np.s_[0:1, 0:1]  # a corner of a rotated grid stays empty
        blocks[index] = pixels.task(window), own.geobox[window], wanted
    images = graph.add(
        "resample",
        {(step, *i): (_resample_date, *block, markers, step) for i, block in blocks.items() for step in range(dates)},
    )
    chunks = [[1] * dates, *get_chunk_sizes(grid.shape, pixels.block_px)]
    result = xr.Dataset({}, {name: cube[name].variable for name in ("time", ITEMS) if name in cube.coords}, cube.attrs)
    for number, band in enumerate(name for name in markers if name != SCL):
        calls: dict[tuple[int, ...], Call] = {i: (np.take, image, [number], 0) for i, image in images.items()}
        result[band] = ("time", "y", "x"), graph.array(band, calls, chunks, np.float32), {"nodata": np.nan}
    return grid.label(result)


def _resample_date(
    read: Read, own: GeoBox, wanted: GeoBox, markers: Markers, step: int, resampling: Resampling = Resampling.cubic
) -> Image:
    bands = read_image(read, markers, step)
    return np.stack([resample_onto(wanted, own, band.__getitem__, np.float32(np.nan), resampling) for band in bands])


def plan_gains(cube: xr.Dataset, reference: xr.Dataset, bands: Sequence[str]) -> da.Array | None:
    """The factor for each band that gives ``cube`` the tone of a finer one. None if they share no days or ground."""
    apart = np.abs(cube["time"].values[:, None] - reference["time"].values) / np.timedelta64(1, "D")
    nearest = np.argsort(apart.min(1).round(), kind="stable")[:_PAIRS_TRIED].tolist()
    pairs = [(step, int(apart[step].argmin())) for step in nearest if apart[step].min().round() <= _PAIR_DAYS]
    coarse, fine = Grid.of(cube).geobox, Grid.of(reference).geobox
    shared = intersect_windows(enclose_grid(fine, coarse, 0), full_window(coarse.shape.yx))
    if not pairs or not all(shape_of(shared)):
        return None
    y, x = ((span.start + span.stop - _SAMPLE_PX) // 2 for span in shared)
    sample = intersect_windows(np.s_[y : y + _SAMPLE_PX, x : x + _SAMPLE_PX], shared)
    under = intersect_windows(enclose_grid(coarse[sample], fine), full_window(fine.shape.yx))

    def plan_sample(images: xr.Dataset, window: Window) -> tuple[Graph, Any, Markers]:
        markers = get_markers(images[with_scl(bands, images)])
        pixels = plan_reads(images, list(markers), "time", 0)
        return Graph(pixels, markers, window, pairs), pixels.task(window), markers

    (graph, *own), (other_graph, *other) = plan_sample(cube, sample), plan_sample(reference, under)
    graph.join(other_graph)
    call = _fit_gains, *own, coarse[sample], *other, fine[under], pairs, len(bands)
    return graph.array("gains", {(0,): call}, [[len(bands)]], np.float32)


def _fit_gains(
    read: Read,
    markers: Markers,
    grid: GeoBox,
    read_reference: Read,
    reference_markers: Markers,
    reference_grid: GeoBox,
    pairs: Sequence[tuple[int, int]],
    bands: int,
) -> NDArray[np.float32]:
    """The gain nearest to 1 within the quartiles of the first usable pairs' ratios.

    Dates scatter by more than the sensors differ, so only what most pairs agree on is corrected.
    """
    ratios = (
        _compare_images(
            read_image(read, markers, step),
            _resample_date(read_reference, reference_grid, grid, reference_markers, other, Resampling.average),
        )
        for step, other in pairs
    )
    found = list(islice((ratio for ratio in ratios if ratio is not None), _PAIRS_USED))
    return np.asarray(np.clip(1, *np.percentile(found or np.ones((1, bands)), [25, 75], axis=0)), np.float32)


def _compare_images(image: Image, reference: Image) -> NDArray[np.floating] | None:
    """How much brighter ``reference`` is in each band. None if cloud, haze or change sets the two apart."""
    both = xr.DataArray([image, reference], dims=("sensor", "band", "y", "x"))
    boxes = both.coarsen(y=_BOX_PX, x=_BOX_PX, boundary="trim").reduce(np.mean).values
    boxes = boxes[..., np.isfinite(boxes).all((0, 1))]
    if boxes.shape[-1] < _MIN_BOXES or (means := boxes.mean(-1)).min() <= 0 or boxes.std(-1).min() == 0:
        return None
    correlation = np.mean([np.corrcoef(pair)[0, 1] for pair in boxes.swapaxes(0, 1)])
    return means[1] / means[0] if correlation >= _MIN_CORRELATION else None


def harmonise_layers(
    layers: Sequence[da.Array], gains: da.Array | None, number: int, covered: Window, shown: Window, chunk_px: int
) -> list[da.Array]:
    """One cube's bands and source of a year, in the common tone, extent and chunks, and a layer of its ``number``."""
    *bands, source = layers
    if gains is not None:
        bands = [band * gains[index] for index, band in enumerate(bands)]
    spans = zip(relative_window(covered, shown), shape_of(shown), strict=True)
    padding = [(0, 0), *((span.start, size - span.stop) for span, size in spans)]
    if np.any(padding):
        bands = [da.pad(band, padding, constant_values=np.nan) for band in bands]
        source = da.pad(source, padding, constant_values=MISSING)
    *bands, source = (layer.rechunk((1, chunk_px, chunk_px)) for layer in (*bands, source))
    return [*bands, source, (source != MISSING) * np.uint8(number)]


def fill_missing(best: Sequence[da.Array], fallback: Sequence[da.Array]) -> list[da.Array]:
    """Two results of ``harmonise_layers`` as one."""
    found = best[-1] != MISSING
    return [da.where(found, own, other) for own, other in zip(best, fallback, strict=True)]
