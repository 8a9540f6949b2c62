"""Store format 2: what is in a store, as docs/formats.md describes it."""

from typing import Any

import numpy as np
import xarray as xr

from cubesr.core.cube import QUALITY
from cubesr.core.grid import Grid
from cubesr.core.values import masked
from cubesr.core.variables import MARKER_ATTRS
from cubesr.errors import InputError

FORMAT_VERSION = 2
CHUNK_PX = 1024
COMPLETE, JOB = "cubesr_complete", "cubesr_job"
# Reflectance from -0.2 to 6.35. The highest number stands for no data.
PACKING = {"scale_factor": 1e-4, "add_offset": -0.2, "dtype": "uint16", "_FillValue": 65535}
_MOST_SATURATED = 0.01
_SMALLEST_OVERVIEW_PX = 256
_CONVENTIONS = {
    "proj": "f17cb550-5864-4468-aeb7-f3180cfb622f",
    "spatial": "689b58e2-cf7b-45e0-9fff-9cfc0883d6b4",
    "multiscales": "d35379db-88df-4056-af3a-620245f8e347",
}


def images_of(dataset: xr.Dataset) -> list[str]:
    """The variables that lie on the grid."""
    return [str(name) for name, variable in dataset.variables.items() if {"y", "x"} <= set(variable.dims)]


def bands_of(dataset: xr.Dataset) -> list[str]:
    return [name for name in images_of(dataset) if dataset[name].dtype.kind == "f" and name not in QUALITY]


def prepared(dataset: xr.Dataset, *, pack: bool) -> xr.Dataset:
    """The dataset with the store's encoding, and with its CRS where each reader looks."""
    grid, dataset = Grid.of(dataset), masked(dataset, [name for name in bands_of(dataset) if name in dataset.data_vars])
    dataset = grid.label(dataset.drop_encoding()).drop_encoding().transpose(..., "y", "x")
    kept = {
        key: value
        for key, value in dataset.attrs.items()
        if key not in (COMPLETE, JOB, "multiscales", "proj:code", "proj:wkt2")
    }
    dataset.attrs = kept | _geozarr(grid) | {"cubesr_format": FORMAT_VERSION}
    packed = bands_of(dataset) if pack else []
    for name in images_of(dataset):
        variable = dataset.variables[name]
        # In the attributes, since xarray applies an encoded grid_mapping only with decode_coords="all".
        spent = (*MARKER_ATTRS, "scale_factor", "add_offset") if name in packed else ()
        variable.attrs = {key: value for key, value in variable.attrs.items() if key not in spent} | _geozarr(grid)
        variable.attrs |= {"grid_mapping": "spatial_ref", "_CRS": {"wkt": grid.crs.to_wkt()}}
        chunks = [
            min(CHUNK_PX, size) if dim in ("y", "x") else 1 if dim == "time" else size
            for dim, size in variable.sizes.items()
        ]
        variable.encoding = {"chunks": tuple(chunks)} | (PACKING if name in packed else {})
    for key, variable in dataset.variables.items():
        if variable.dtype.kind == "M" and key not in dataset.indexes:  # these may be written before they are known
            variable.data = variable.data.astype("M8[ns]")
            variable.encoding |= {"units": "nanoseconds since 1970-01-01", "dtype": "int64"}
    return dataset


def packed(values: np.ndarray, name: str) -> np.ndarray:
    """A glint may saturate, as it does in the sensor. More than that is not reflectance."""
    scaled = values * np.float32(10_000) + np.float32(2000)
    highest: Any = PACKING["_FillValue"]
    clipped = scaled.round().clip(0, highest - 1)
    if np.count_nonzero(np.abs(clipped - scaled) > 1) > _MOST_SATURATED * values.size:
        raise InputError(
            f"{name!r} runs from {np.nanmin(values):g} to {np.nanmax(values):g}, and pack=True holds reflectance "
            "from -0.2 to 6.35. Write it to another store without packing."
        )
    return np.fmin(clipped, highest).astype(np.uint16)


def _conventions(*names: str) -> dict[str, Any]:
    return {
        "zarr_conventions": [
            {
                "uuid": _CONVENTIONS[name],
                "name": name,
                "schema_url": f"https://raw.githubusercontent.com/zarr-conventions/{name}/refs/tags/v0.1/schema.json",
                "spec_url": f"https://github.com/zarr-conventions/{name}/blob/v0.1/README.md",
            }
            for name in names
        ]
    }


def _placement(grid: Grid) -> dict[str, Any]:
    return {"spatial:shape": list(grid.shape), "spatial:transform": [float(value) for value in grid.transform[:6]]}


def _geozarr(grid: Grid) -> dict[str, Any]:
    authority = grid.crs.to_authority(confidence_threshold=100)
    crs = {"proj:code": ":".join(authority)} if authority else {"proj:wkt2": grid.crs.to_wkt(version="WKT2_2019")}
    xs, ys = zip(grid.transform * (0, 0), grid.transform * grid.shape[::-1], strict=True)
    extent = {"spatial:dimensions": ["y", "x"], "spatial:bbox": [min(xs), min(ys), max(xs), max(ys)]}
    return _conventions("proj", "spatial") | crs | extent | _placement(grid) | {"spatial:registration": "pixel"}


def overview_groups(grid: Grid) -> dict[str, Grid]:
    """Each is half the one before, down to one that fits a screen tile."""
    groups: dict[str, Grid] = {}
    while max(grid.shape) > _SMALLEST_OVERVIEW_PX:
        grid = groups[f"overviews/{2 ** (len(groups) + 1)}"] = grid.coarser(2)
    return groups


def multiscales(grid: Grid) -> dict[str, Any]:
    """The root's attributes for its overviews."""
    layout = [{"asset": "."} | _placement(grid)]
    for group, level in overview_groups(grid).items():
        halving = {"derived_from": layout[-1]["asset"], "transform": {"scale": [2.0, 2.0], "translation": [0.0, 0.0]}}
        layout.append({"asset": group} | halving | _placement(level))
    return _conventions(*_CONVENTIONS) | {"multiscales": {"layout": layout, "resampling_method": "average"}}


def halved(level: xr.Dataset, grid: Grid) -> xr.Dataset:
    """The means of 2 x 2 pixels of the bands, on ``grid``."""
    bands = level[bands_of(level)].chunk(y=2 * CHUNK_PX, x=2 * CHUNK_PX)
    coarse = xr.Dataset(coords=bands.drop_dims(["y", "x"]).coords)
    for name, band in bands.items():
        chunks = (*band.data.chunks[:-2], *(tuple(-(-size // 2) for size in axis) for axis in band.data.chunks[-2:]))
        coarse[name] = band.dims, band.data.map_blocks(_mean_of_four, chunks=chunks, dtype=np.float32), band.attrs
    return grid.label(coarse)


def _mean_of_four(values: np.ndarray) -> np.ndarray:
    padding = [(0, 0)] * (values.ndim - 2) + [(0, size % 2) for size in values.shape[-2:]]
    values = np.pad(values.astype(np.float32, copy=False), padding, constant_values=np.nan)
    corners = [values[..., row::2, column::2] for row in (0, 1) for column in (0, 1)]
    count = sum(np.isfinite(corner).astype(np.float32) for corner in corners)
    with np.errstate(invalid="ignore"):
        return np.asarray(sum(np.where(np.isfinite(corner), corner, 0) for corner in corners) / count)
