"""``to_cog``: one date as a Cloud Optimized GeoTIFF."""

import os
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
import xarray as xr
from dask.base import tokenize
from rasterio.windows import Window

from cubesr.core.axes import NORTH_UP, orient
from cubesr.core.cube import LAYERS, as_stored
from cubesr.core.grid import Grid, blocks
from cubesr.core.values import masked
from cubesr.core.variables import images_of
from cubesr.errors import InputError
from cubesr.io.writers.layout import CHUNK_PX
from cubesr.io.writers.staging import check_overwrite, local, staged
from cubesr.io.writers.zarr import to_zarr


def to_cog(
    image: xr.Dataset | xr.DataArray, path: str | os.PathLike[str], *, overwrite: bool = False, progress: bool = True
) -> None:
    """Compute the bands of one date into a float32 COG, with NaN for no data and the attributes as tags.

    The quality layers are left out unless they are all there is, as in ``fine[["target_hidden"]]``. The
    image passes through the disk beside ``path``, so it need not fit in memory, and an interrupted call
    goes on where it stopped.
    """
    if "://" in os.fspath(path):
        raise InputError("to_cog writes local files. Give a path and upload the file, or use to_zarr for a URL.")
    dataset = orient(as_stored(image), NORTH_UP)
    names = [name for name in images_of(dataset) if name not in LAYERS] or images_of(dataset)
    dataset = masked(dataset[names], names)
    extra = {dim: size for dim, size in dataset.sizes.items() if dim not in ("y", "x")}
    if any(size != 1 for size in extra.values()):
        raise InputError(
            f"A COG holds one image, and this also has the dimensions {extra}. "
            "Pick one, as in `fine.isel(time=0)`, or use to_zarr."
        )
    path = local(path)
    check_overwrite(path, overwrite, taken=path.exists(), replaceable=path.is_file())
    with staged(path) as cog:
        dataset = dataset.squeeze(list(extra))
        computed, tiled = cog.with_name(f"{tokenize(dataset)}.zarr"), cog.with_name("tiled.tif")
        to_zarr(dataset, computed, progress=progress)
        with xr.open_zarr(computed, chunks=None) as stored:
            _write_tiled(stored[names].drop_attrs(deep=False).assign_attrs(dataset.attrs), tiled)
        rasterio.shutil.copy(
            tiled,
            cog,
            driver="COG",
            compress="deflate",
            level=1,
            predictor="yes",
            overview_resampling="nearest" if any("classes" in band.attrs for band in dataset.values()) else "average",
            bigtiff="if_safer",
            num_threads="all_cpus",
        )
        check_overwrite(path, overwrite, taken=path.exists(), replaceable=path.is_file())  # hours may have passed


def _write_tiled(dataset: xr.Dataset, path: Path) -> None:
    grid = Grid.of(dataset)
    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        height=grid.shape[0],
        width=grid.shape[1],
        count=len(dataset.data_vars),
        dtype="float32",
        nodata=np.nan,
        crs=grid.crs,
        transform=grid.transform,
        tiled=True,
    ) as file:
        file.descriptions = tuple(map(str, dataset.data_vars))
        file.update_tags(**dataset.attrs, **{"time": str(dataset["time"].values)} if "time" in dataset.coords else {})
        for _, (ys, xs) in blocks(grid.shape, CHUNK_PX):
            bands = [band[ys, xs].values for band in dataset.data_vars.values()]
            file.write(np.stack(bands, dtype=np.float32), window=Window.from_slices(ys, xs))
