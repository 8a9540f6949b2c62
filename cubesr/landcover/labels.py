"""Labels and land-cover maps: reading them onto an image's grid, and the accuracy of one against the other.

Both are uint8 (y, x), numbered from 0, with names in the attribute ``classes``.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import rasterio
import shapely
import xarray as xr
from numpy.typing import NDArray
from odc.geo import CRS, Geometry
from odc.geo.xr import xr_reproject
from rasterio.features import rasterize
from rasterio.vrt import WarpedVRT
from scipy import ndimage

from cubesr.core.area import project_to_pixels, read_features
from cubesr.core.axes import get_directions, orient
from cubesr.core.cube import normalise_cube
from cubesr.core.grid import Grid, split_axis
from cubesr.errors import InputError
from cubesr.io.readers.files import find_files
from cubesr.metrics.inputs import check_same_grid

CLASSES = ("buildings", "sealed", "water", "forest", "grassland", "cropland", "bare soil")
UNLABELLED = 255
BLOCK_PX = 2048
_VECTOR_FILES = (".geojson", ".json", ".gpkg", ".shp", ".fgb", ".kml", ".gml", ".zip")
Classes = Sequence[str] | Mapping[Any, str | None]
Lookup = dict[Any, int]  # from a source's values to class numbers


def make_map(numbers: da.Array, classes: Sequence[str], grid: Grid) -> xr.DataArray:
    attrs = {"long_name": "land cover", "classes": json.dumps(list(classes)), "nodata": UNLABELLED}
    return grid.label(xr.Dataset({"landcover": (("time", "y", "x")[-numbers.ndim :], numbers, attrs)}))["landcover"]


def get_classes(labels: xr.DataArray) -> list[str]:
    if not isinstance(labels, xr.DataArray) or "classes" not in labels.attrs:
        raise InputError("The labels name no classes. Make them with cubesr.landcover.open_labels(..., like=image).")
    return json.loads(labels.attrs["classes"])


def get_pixels(labels: xr.DataArray, grid: Grid) -> da.Array:
    """A map's pixels, which must lie on ``grid``."""
    dataset = normalise_cube(labels.rename("landcover"))
    check_same_grid(grid, Grid.of(dataset), "map of labels", "Use cubesr.landcover.open_labels(labels, like=image).")
    return da.asarray(dataset["landcover"].fillna(UNLABELLED).transpose("y", "x").data).astype(np.uint8)


def score(predicted: xr.DataArray, labels: xr.DataArray) -> xr.Dataset:
    """Compare a map from ``segment`` with labels, over the pixels that have a class in both. Lazy.

    Parameters
    ----------
    predicted, labels : xarray.DataArray
        From ``segment`` and ``open_labels``, on one grid.

    Returns
    -------
    xarray.Dataset
        ``accuracy``; ``miou``, the mean over the classes that the labels hold; ``miou_micro``; along ``class``,
        ``class_accuracy`` and ``class_iou``; and ``confusion``, in pixels along ``class`` and ``predicted``.

    Raises
    ------
    InputError
        If the two differ in grid or classes.

    Examples
    --------
    >>> import cubesr
    >>> from cubesr import demo, landcover
    >>> photo, drawn = demo.make_archive("town")
    >>> image = cubesr.open_archive(photo, like=demo.make_cube()).isel(time=0)
    >>> labels = landcover.open_labels(drawn, like=image, classes=landcover.CLASSES)
    >>> float(landcover.score(labels, labels).miou)
    1.0
    """
    classes = get_classes(labels)
    if get_classes(predicted) != classes:
        raise InputError(f"The map has the classes {get_classes(predicted)}, and the labels {classes}. Use the same.")
    grid, count = Grid.of(normalise_cube(predicted)), len(classes)
    ours = get_pixels(predicted, grid)
    counts = da.map_blocks(
        lambda truth, found: count_confusion(truth, found, count)[None, None],
        get_pixels(labels, grid).rechunk(ours.chunks),
        ours,
        new_axis=[2, 3],
        chunks=(1, 1, count, count),
        meta=np.empty((0,) * 4, np.int64),
    )
    return score_confusion(counts.sum((0, 1)), classes)


def count_confusion(truth: NDArray[np.uint8], predicted: NDArray[np.uint8], count: int) -> NDArray[np.int64]:
    both = (truth != UNLABELLED) & (predicted != UNLABELLED)
    return np.bincount(truth[both].astype(np.intp) * count + predicted[both], minlength=count**2).reshape(count, count)


def score_confusion(counts: NDArray[np.int64] | da.Array, classes: list[str]) -> xr.Dataset:
    matrix = xr.DataArray(counts, {"class": classes, "predicted": classes})
    correct = xr.DataArray(np.diagonal(counts), {"class": classes})
    labelled, mapped = matrix.sum("predicted"), matrix.sum("class").rename(predicted="class")
    labelled, total = labelled.where(labelled > 0), labelled.sum().where(labelled.sum() > 0)
    iou = correct / (labelled + mapped - correct)
    return xr.Dataset(
        {
            "accuracy": correct.sum() / total,
            "miou": iou.mean(),
            "miou_micro": correct.sum() / (2 * total - correct.sum()),
            "class_accuracy": correct / labelled,
            "class_iou": iou,
            "confusion": matrix,
        }
    )


def open_labels(
    source: Any, *, like: xr.Dataset | xr.DataArray, classes: Classes | None = None, column: str | None = None
) -> xr.DataArray:
    """Land-cover labels on an image's grid. Lazy.

    A pixel takes the class at its centre, and keeps it only if its eight neighbours share it (Sen4X, section 3.3).

    Parameters
    ----------
    source : str, os.PathLike, list, dict, geopandas.GeoDataFrame or xarray.DataArray
        Polygons, as a vector file, GeoJSON or a GeoDataFrame; or rasters of one band, as a file, a pattern, a folder,
        a list or a DataArray. Any CRS and resolution. Where polygons overlap, the smaller one counts.
    like : xarray.Dataset or xarray.DataArray
        The image whose grid they are put on.
    classes : sequence of str or dict, optional
        The names of the values 0, 1, 2 and so on; or a dict from value to name, in which values may share a name, and
        None leaves one out. Polygons that name their classes need none.
    column : str, optional
        The polygons' property that holds the class. By default ``class``, or their only one.

    Returns
    -------
    xarray.DataArray
        uint8 (y, x) class numbers from 0, and 255 for no label. The attribute ``classes`` names them.

    Raises
    ------
    InputError
        If the labels lie outside the image, or hold a value that ``classes`` does not name.

    Examples
    --------
    >>> import cubesr
    >>> from cubesr import demo, landcover
    >>> photo, drawn = demo.make_archive("town")
    >>> image = cubesr.open_archive(photo, like=demo.make_cube()).isel(time=0)
    >>> labels = landcover.open_labels(drawn, like=image, classes=landcover.CLASSES)
    >>> labels.shape
    (256, 256)
    """
    grid = Grid.of(normalise_cube(like))
    if isinstance(source, xr.DataArray):
        names, table = _number_classes(
            get_classes(source) if classes is None and "classes" in source.attrs else classes
        )
        numbers = _reproject_array(source, grid).map_blocks(_reclassify, table, meta=np.empty((0, 0), np.uint8))
    elif not _is_vector_file(source) and (files := find_files(source)):
        names, table = _number_classes(classes)
        numbers = _draw_blocks(
            _warp_files, [(path, table) for path in files], [_read_footprint(path, grid) for path in files], grid
        )
    else:
        shapes, values = _read_polygons(source, column, grid)
        names, table = _number_classes(_infer_classes(values) if classes is None else classes)
        order = np.argsort(-shapely.area(shapes), kind="stable")
        numbers = _draw_blocks(
            _rasterize, [(shapes[n], _look_up(values[n], table)) for n in order], shapes[order], grid
        )
    eroded = numbers.map_overlap(_erode, depth=1, boundary=UNLABELLED, meta=np.empty((0, 0), np.uint8))
    return orient(make_map(eroded, names, grid), get_directions(like))


def _is_vector_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(_VECTOR_FILES)


def _normalise_value(value: Any) -> Any:
    """One spelling for ``"Bare_Soil "`` and ``"bare soil"``, and for ``"3"`` and ``3.0``."""
    if isinstance(value, Real):
        return value
    text = " ".join(str(value).lower().replace("_", " ").split())
    return int(text) if text.isdecimal() else text


def _infer_classes(values: Sequence[Any]) -> Sequence[str] | None:
    found = set(map(_normalise_value, values))
    if not all(isinstance(value, str) for value in found):
        return None
    return CLASSES if found <= set(CLASSES) else sorted(found)


def _number_classes(classes: Classes | None) -> tuple[list[str], Lookup]:
    if classes is None or isinstance(classes, str):
        raise InputError(
            "The labels are numbers, so say what they stand for: classes={1: 'buildings', 2: 'water'}, or a list of "
            "names from 0 on. cubesr.landcover.CLASSES lists the paper's seven."
        )
    named = list(classes.items() if isinstance(classes, Mapping) else zip(classes, classes, strict=True))
    if not isinstance(classes, Mapping) and all(isinstance(_normalise_value(name), str) for name in classes):
        named += enumerate(classes)  # a list of numbers lists the values themselves
    names = list(dict.fromkeys(name for _, name in named if name is not None))
    if not 2 <= len(names) < UNLABELLED:
        raise InputError(f"There are {len(names)} classes, and 2 to {UNLABELLED - 1} are needed. Check column=.")
    table = {_normalise_value(value): UNLABELLED if name is None else names.index(name) for value, name in named}
    return list(map(str, names)), {UNLABELLED: UNLABELLED} | table


def _look_up(value: Any, table: Lookup) -> int:
    if _normalise_value(value) not in table:
        raise InputError(
            f"The labels hold {value!r}, which is not among the classes {list(table)[1:]}. Add it to classes, "
            f"as {{{value!r}: None}} to leave it out."
        )
    return table[_normalise_value(value)]


def _reclassify(values: NDArray[np.floating], table: Lookup) -> NDArray[np.uint8]:
    numbers, known = np.full(values.shape, UNLABELLED, np.uint8), np.isfinite(values)
    found, where = np.unique(values[known], return_inverse=True)
    numbers[known] = np.array([_look_up(int(v) if v.is_integer() else v, table) for v in found.tolist()])[where]
    return numbers


def _reproject_array(source: xr.DataArray, grid: Grid) -> da.Array:
    image = normalise_cube(source.squeeze(drop=True).rename("labels"))["labels"]
    if image.ndim != 2:
        raise InputError(f"The labels have the dimensions {image.dims}. Choose one layer with `isel`.")
    values = image.chunk(BLOCK_PX).astype(np.float32).where(image != image.rio.nodata).transpose("y", "x")
    values = values.drop_attrs(deep=False)
    return xr_reproject(values, grid.geobox, resampling="nearest", dst_nodata=np.nan, chunks=(BLOCK_PX,) * 2).data


def _read_footprint(path: str, grid: Grid) -> shapely.Geometry:
    with rasterio.open(path) as file:
        if file.count != 1 or file.crs is None:
            raise InputError(f"{path} has {file.count} band(s) and the CRS {file.crs}. Labels need one band and a CRS.")
        return _project([shapely.box(*file.bounds)], file.crs.to_wkt(), grid)[0]


def _project(shapes: Sequence[shapely.Geometry], crs: Any, grid: Grid) -> NDArray[np.object_]:
    to_grid = CRS(crs).transformer_to_crs(CRS(grid.crs.to_wkt()))
    return np.asarray(shapely.transform(shapes, to_grid, interleaved=False))


def _read_polygons(source: Any, column: str | None, grid: Grid) -> tuple[NDArray[np.object_], list[Any]]:
    """The polygons that have a class, in the grid's CRS."""
    shapes, properties, crs = read_features(source)
    found = list(dict.fromkeys(name for fields in properties for name in fields))
    likely = [name for name in found if name.lower() == (column or "class").lower()] or ([] if column else found)
    if len(likely) != 1:
        raise InputError(f"The polygons have the properties {found}. Name the one with the class: column= (--column).")
    values = [fields.get(likely[0]) for fields in properties]
    kept = [
        n for n, value in enumerate(values) if shapes[n].area and not pd.isna(value) and _normalise_value(value) != ""
    ]
    bounds = Geometry(shapely.MultiPolygon([shapes[n].envelope for n in kept]).envelope, crs)
    project_to_pixels(bounds, grid)  # raises if they lie outside the image
    return _project([shapes[n] for n in kept], crs, grid), [values[n] for n in kept]


def _draw_blocks(draw: Callable[..., Any], pieces: Sequence[Any], outlines: Any, grid: Grid) -> da.Array:
    """Each block is drawn from the pieces that touch it, in their order."""
    tree = shapely.STRtree(outlines)

    def block(part: Grid) -> da.Array:
        if not (near := [pieces[n] for n in sorted(tree.query(part.geobox.extent.geom))]):
            return da.full(part.shape, UNLABELLED, dtype=np.uint8, chunks=-1)
        return da.from_delayed(dask.delayed(draw)(dask.delayed(near, traverse=False), part), part.shape, np.uint8)

    if not len(tree.query(grid.geobox.extent.geom)):
        raise InputError("The labels lie outside the image. Check their CRS, and the image's area.")
    rows, columns = (split_axis(size, BLOCK_PX) for size in grid.shape)
    return da.block([[block(grid.part((ys, xs))) for xs in columns] for ys in rows])


def _rasterize(shapes: Sequence[tuple[shapely.Geometry, int]], grid: Grid) -> NDArray[np.uint8]:
    return rasterize(shapes, grid.shape, fill=UNLABELLED, transform=grid.transform, dtype="uint8")


def _warp_files(files: Sequence[tuple[str, Lookup]], grid: Grid) -> NDArray[np.uint8]:
    numbers = np.full(grid.shape, UNLABELLED, np.uint8)
    target = {"crs": grid.crs, "transform": grid.transform, "height": grid.shape[0], "width": grid.shape[1]}
    for path, table in files:
        with rasterio.open(path) as file, WarpedVRT(file, **target, dtype="float32", nodata=np.nan) as warped:
            numbers = np.where(numbers == UNLABELLED, _reclassify(warped.read(1), table), numbers)
    return numbers


def _erode(numbers: NDArray[np.uint8]) -> NDArray[np.uint8]:
    if (numbers == UNLABELLED).all():
        return numbers
    return np.where(ndimage.minimum_filter(numbers, 3) == ndimage.maximum_filter(numbers, 3), numbers, UNLABELLED)
