"""Store format 3: what is in a store, as docs/formats.md describes it."""

import re
from collections.abc import Iterable
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from cubesr.core.bands import SCL
from cubesr.core.cube import LAYERS, UNCERTAINTY
from cubesr.core.grid import Grid
from cubesr.core.nodata import MARKER_ATTRS
from cubesr.core.provenance import COMPLETE
from cubesr.core.scaling import mask_markers
from cubesr.core.variables import drop_attrs, list_images

FORMAT_VERSION = 3
CHUNK_PX = 1024
JOB = "cubesr_job"
OVERVIEW_GROUP = re.compile(r"overviews/\d+")
# Reflectance from -0.2 to 6.35. The highest number stands for no data.
_PACKING = {"scale_factor": 1e-4, "add_offset": -0.2, "dtype": "uint16", "_FillValue": 65535}
_DATES_PER_CHUNK = 1024  # of the small variables along time
_SMALLEST_OVERVIEW_PX = 256
_CONVENTIONS = {
    "proj": "f17cb550-5864-4468-aeb7-f3180cfb622f",
    "spatial": "689b58e2-cf7b-45e0-9fff-9cfc0883d6b4",
    "multiscales": "d35379db-88df-4056-af3a-620245f8e347",
}


def list_gridded(dataset: xr.Dataset) -> list[str]:
    """As ``list_images``, but with the coordinates that lie on the grid, which are stored in chunks too."""
    return [str(name) for name, variable in dataset.variables.items() if {"y", "x"} <= set(variable.dims)]


def is_categorical(layer: xr.DataArray) -> bool:
    """Whether a mean of its values would be meaningless, as of masks, classes and quality layers."""
    is_class_layer = layer.name in (*LAYERS, SCL) and layer.name != UNCERTAINTY
    return is_class_layer or layer.dtype.kind not in "fiu" or bool({"classes", "flag_values"} & set(layer.attrs))


def list_continuous_bands(dataset: xr.Dataset) -> list[str]:
    """The images that overviews average."""
    return [name for name in list_images(dataset) if not is_categorical(dataset[name])]


def list_float_bands(dataset: xr.Dataset) -> list[str]:
    """The images that are packed, and that have NaN for no data."""
    return [name for name in list_continuous_bands(dataset) if dataset[name].dtype.kind == "f"]


def encode_dataset(dataset: xr.Dataset, *, pack: bool) -> xr.Dataset:
    """The dataset with the store's encoding, and with its CRS where each reader looks."""
    grid, bands = Grid.of(dataset), list_float_bands(dataset)
    dataset = mask_markers(dataset, bands)
    dataset = grid.label(dataset.drop_encoding()).drop_encoding().transpose(..., "y", "x")
    kept = drop_attrs(dataset.attrs, (COMPLETE, JOB, "multiscales", "proj:code", "proj:wkt2"))
    dataset.attrs = kept | _describe_grid(grid) | {"cubesr_format": FORMAT_VERSION}
    images = list_gridded(dataset)
    for name, variable in dataset.variables.items():
        if name not in images:
            if variable.dtype.kind in "OT" and name not in dataset.indexes:  # text is typed by its values
                variable.data = variable.values.astype(object)
            variable.encoding = encode_small_variable(variable).encoding
            continue
        packed = pack and name in bands
        attrs = drop_attrs(variable.attrs, (*MARKER_ATTRS, "scale_factor", "add_offset") if packed else ())
        if isinstance(attrs.get("nodata"), float | np.floating) and np.isnan(attrs["nodata"]):
            attrs["nodata"] = "NaN"  # JSON has no such number
        # In the attributes, since xarray applies an encoded grid_mapping only with decode_coords="all".
        crs = {"grid_mapping": "spatial_ref", "_CRS": {"wkt": grid.crs.to_wkt()}}
        variable.attrs = attrs | _describe_grid(grid) | crs
        sides = {"time": 1, "y": CHUNK_PX, "x": CHUNK_PX}
        chunks = tuple(min(sides.get(str(dim), size), size) for dim, size in variable.sizes.items())
        variable.encoding = {"chunks": chunks} | (_PACKING if packed else {})
    return dataset


def encode_small_variable(variable: xr.Variable) -> xr.Variable:
    """With an encoding that holds any date, since dates are appended, and may be stored before they are known."""
    encoding: dict[str, Any] = {}
    if variable.dtype.kind == "M":
        # Readers that use cftime know no finer unit than microseconds.
        coarse = variable.chunks is None and not (variable.values - variable.values.astype("M8[us]")).any()
        encoding = {"units": f"{'micro' if coarse else 'nano'}seconds since 1970-01-01", "dtype": "int64"}
    if "time" in variable.dims:
        encoding["chunks"] = tuple(_DATES_PER_CHUNK if dim == "time" else size for dim, size in variable.sizes.items())
    return xr.Variable(variable.dims, variable.data, variable.attrs, encoding)


def _list_conventions(names: Iterable[str]) -> list[dict[str, str]]:
    return [
        {
            "uuid": _CONVENTIONS[name],
            "name": name,
            "schema_url": f"https://raw.githubusercontent.com/zarr-conventions/{name}/refs/tags/v0.1/schema.json",
            "spec_url": f"https://github.com/zarr-conventions/{name}/blob/v0.1/README.md",
        }
        for name in names
    ]


def _describe_placement(grid: Grid) -> dict[str, Any]:
    return {"spatial:shape": list(grid.shape), "spatial:transform": [float(value) for value in grid.transform[:6]]}


def describe_crs(grid: Grid) -> dict[str, str]:
    """As both GeoZarr and STAC state it."""
    authority = grid.crs.to_authority(confidence_threshold=100)
    return {"proj:code": ":".join(authority)} if authority else {"proj:wkt2": grid.crs.to_wkt(version="WKT2_2019")}


def _describe_grid(grid: Grid) -> dict[str, Any]:
    """The attributes of GeoZarr's ``proj`` and ``spatial`` conventions."""
    xs, ys = zip(grid.transform * (0, 0), grid.transform * grid.shape[::-1], strict=True)
    extent = {"spatial:dimensions": ["y", "x"], "spatial:bbox": [min(xs), min(ys), max(xs), max(ys)]}
    conventions = {"zarr_conventions": _list_conventions(["proj", "spatial"])}
    return conventions | describe_crs(grid) | extent | _describe_placement(grid) | {"spatial:registration": "pixel"}


def plan_groups(dataset: xr.Dataset, *, pack: bool, overviews: bool) -> dict[str, xr.Dataset]:
    """The groups of a new store, by path. The overviews halve until one fits a screen tile, and have no values yet."""
    grid, root = Grid.of(dataset), dataset.copy()
    groups, levels = {"": root}, [{"asset": "/"} | _describe_placement(grid)]  # GDAL cannot resolve "."
    for name in list_gridded(root):
        if (variable := root.variables[name]).chunks is None:
            variable.data = da.from_array(variable.data, variable.encoding["chunks"], name=False)
    while overviews and max(grid.shape) > _SMALLEST_OVERVIEW_PX:
        grid, factor = grid.coarser(2), 2 ** len(groups)
        groups[f"overviews/{factor}"] = _make_overview(dataset, grid, factor, pack)
        halving = {"derived_from": levels[-1]["asset"], "transform": {"scale": [2.0, 2.0], "translation": [0.0, 0.0]}}
        levels.append({"asset": f"overviews/{factor}"} | halving | _describe_placement(grid))
    if len(groups) > 1:
        multiscales = {"layout": levels, "resampling_method": "average"}
        root.attrs |= {"zarr_conventions": _list_conventions(_CONVENTIONS), "multiscales": multiscales}
    return groups


def _make_overview(dataset: xr.Dataset, grid: Grid, factor: int, pack: bool) -> xr.Dataset:
    """Its axes have names of their own, since a DataTree needs each name to mean one coordinate."""
    overview = xr.Dataset(coords=dataset.drop_dims(["y", "x"]).coords)
    for name in list_continuous_bands(dataset):
        band = dataset.variables[name]
        dtype = np.float32 if band.dtype.kind == "f" else band.dtype
        overview[name] = band.dims, da.zeros(band.shape[:-2] + grid.shape, dtype=dtype, chunks=-1), band.attrs
    overview, axes = encode_dataset(grid.label(overview), pack=pack), {dim: f"{dim}_{factor}" for dim in ("y", "x")}
    for attrs in (overview.attrs, *(overview.variables[name].attrs for name in list_gridded(overview))):
        attrs["spatial:dimensions"] = list(axes.values())
    return overview.rename(axes)


def rename_overview_axes(overview: xr.Dataset) -> xr.Dataset:
    return overview.rename({dim: str(dim)[0] for dim in overview.dims if re.fullmatch(r"[yx]_\d+", str(dim))})


def open_overviews(store: Any) -> list[xr.Dataset]:
    """The overviews of a store of any format, from fine to coarse, on the axes ``y`` and ``x``."""
    levels = xr.open_zarr(store).attrs.get("multiscales", {"layout": []})["layout"][1:]
    return [rename_overview_axes(xr.open_zarr(store, group=level["asset"])) for level in levels]


def halve_image(image: xr.Variable) -> xr.Variable:
    """The means of 2 x 2 pixels of a lazy image, whose chunks start at even pixels. NaN is left out."""
    image = image.transpose(..., "y", "x")
    *others, rows, columns = image.data.chunks
    chunks = (*others, *(tuple(-(-size // 2) for size in axis) for axis in (rows, columns)))
    return xr.Variable(image.dims, image.data.map_blocks(_average_2x2, chunks=chunks, dtype=np.float32))


@np.errstate(invalid="ignore")
def _average_2x2(values: np.ndarray) -> np.ndarray:
    if any(odd := [size % 2 for size in values.shape[-2:]]):
        values = np.pad(values, [(0, 0)] * (values.ndim - 2) + [(0, n) for n in odd], constant_values=np.nan)
    corners = [values[..., row::2, column::2] for row in (0, 1) for column in (0, 1)]
    means = (corners[0] + corners[1] + corners[2] + corners[3]) / 4
    if (partial := ~np.isfinite(means)).any():
        parts = np.array([corner[partial] for corner in corners])
        means[partial] = np.where(valid := np.isfinite(parts), parts, 0).sum(0) / valid.sum(0, np.float32)
    return means
