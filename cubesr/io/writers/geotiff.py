"""One Cloud Optimized GeoTIFF: how values are stored, how it is written, and the check that it is whole."""

import errno
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import rasterio
import rasterio.shutil
import xarray as xr
import xxhash
from numpy.typing import NDArray
from rasterio._err import CPLE_BaseError  # what GDAL raises through rasterio.shutil; it has no public name
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioError
from rasterio.windows import Window

from cubesr.core.bands import find_bands
from cubesr.core.grid import Grid, iter_blocks
from cubesr.core.nodata import get_marker
from cubesr.imaging.stretch import Stretch, to_rgba
from cubesr.io.writers.layout import is_categorical
from cubesr.sensors import RGB, SENTINEL2

BLOCK_PX = 1024
_COG_OPTIONS = {"compress": "deflate", "level": 1, "predictor": "yes", "bigtiff": "if_safer", "num_threads": "all_cpus"}


@dataclass(frozen=True)
class Encoding:
    """How a file stores values. A value is its stored number times its band's scale, plus its band's offset."""

    dtype: str
    nodata: float | None
    scales: tuple[float, ...] = (1.0,)  # one for each band, or one for all
    offsets: tuple[float, ...] = (0.0,)
    stretch: Stretch | None = None  # for 8-bit colour, in which a mask stands for no-data

    @classmethod
    def from_attrs(cls, dtype: str, nodata: float | None, bands: Collection[Mapping[Any, Any]]) -> Self:
        """``bands`` may each hold CF's ``scale_factor`` and ``add_offset``."""
        scales = tuple(float(band.get("scale_factor", 1)) for band in bands)
        return cls(dtype, nodata, scales, tuple(float(band.get("add_offset", 0)) for band in bands))

    def encode(self, values: NDArray[np.floating]) -> NDArray[Any]:
        """The stored numbers of (band, y, x), which has NaN for no-data."""
        if self.stretch is not None:
            *colours, alpha = np.moveaxis(to_rgba(values, self.stretch), -1, 0)
            return np.maximum(colours, 1) * (alpha > 0)  # black is left to no-data, for readers that ignore masks
        if np.dtype(self.dtype).kind == "f":
            return values.astype(self.dtype, copy=False)
        limits = np.iinfo(self.dtype)
        scales, offsets = np.array([self.scales, self.offsets], values.dtype)[..., None, None]
        numbers = np.rint((values - offsets) / scales).clip(limits.min, limits.max)
        np.copyto(numbers, self.nodata or 0, where=np.isnan(numbers))
        return numbers.astype(self.dtype)


@dataclass(frozen=True)
class Raster:
    """The content of one file."""

    image: xr.Dataset  # one (y, x) variable a band
    encoding: Encoding

    @property
    def scalings(self) -> list[list[float]]:
        """The scale and offset of each band."""
        return np.broadcast_to(
            np.transpose([self.encoding.scales, self.encoding.offsets]), (len(self.image), 2)
        ).tolist()

    @property
    def roles(self) -> dict[str, str]:
        """Of the spectral bands, by name."""
        return {name: role for role, name in find_bands(map(str, self.image), SENTINEL2.all_roles).items()}


def read_values(image: xr.Dataset, ys: slice, xs: slice) -> NDArray[np.floating]:
    """(band, y, x) as floats that hold every value exactly, with NaN for no-data."""
    bands = [band.variable[ys, xs].values for band in image.values()]
    values = np.stack(bands, dtype=np.result_type(np.float32, *bands))
    for name, band in zip(image, values, strict=True):
        if (marker := get_marker(image, str(name))) is not None:
            band[band == marker] = np.nan
    return values


def write_cog(raster: Raster, tags: Mapping[str, Any], path: Path) -> bool:
    """Write a COG and read it back. Give whether any pixel is valid."""
    tiled = path.with_name(f"{path.name}-tiled")
    try:
        checksum, has_data = _write_tiled(raster, tags, tiled)
        resampling = "nearest" if any(map(is_categorical, raster.image.values())) else "average"
        with rasterio.Env(COG_TMP_COMPRESSION="NONE"):  # of the overviews on their way
            rasterio.shutil.copy(tiled, path, driver="COG", overview_resampling=resampling, **_COG_OPTIONS)
        # GDAL does not report every write that fails.
        if _read_checksum(path) != checksum:
            raise RasterioError("it reads back with other pixels")
    except (RasterioError, CPLE_BaseError) as error:
        path.unlink(missing_ok=True)
        raise OSError(
            errno.EIO,
            f"A COG could not be written whole in {path.parent} ({error}), and nothing was replaced. The disk may be "
            "full: free some space, then run it again.",
        ) from error
    finally:
        tiled.unlink(missing_ok=True)
    return has_data


def _write_tiled(raster: Raster, tags: Mapping[str, Any], path: Path) -> tuple[str, bool]:
    """A plain GeoTIFF, which GDAL can write a block at a time. Give its checksum, and whether any pixel is valid."""
    image, encoding, grid = raster.image, raster.encoding, Grid.of(raster.image)
    count, checksum, has_data = len(image), xxhash.xxh3_64(), False
    profile = {"dtype": encoding.dtype, "nodata": encoding.nodata, "crs": grid.crs, "transform": grid.transform}
    # GDAL would take the fourth of four bytes for alpha, unless the photometric interpretation is given.
    photometric = "minisblack" if encoding.stretch is None else "rgb"
    layout = {"tiled": True, "interleave": "band", "photometric": photometric}
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True),
        rasterio.open(path, "w", "GTiff", *grid.shape[::-1], count, **profile, **layout) as file,
    ):
        file.descriptions = tuple(map(str, image))
        file.scales, file.offsets = zip(*raster.scalings, strict=True)
        if set(RGB) <= set(raster.roles.values()):
            roles = (raster.roles.get(name) for name in file.descriptions)
            file.colorinterp = [ColorInterp[role if role in RGB else "undefined"] for role in roles]
        file.update_tags(**tags)
        for index, band in enumerate(image.values(), 1):
            if "classes" in band.attrs:
                file.update_tags(index, classes=band.attrs["classes"])
        for _, window in iter_blocks(grid.shape, BLOCK_PX):
            values = read_values(image, *window)
            has_data = has_data or bool(np.isfinite(values).any())
            numbers = np.ascontiguousarray(encoding.encode(values))
            file.write(numbers, window=Window.from_slices(*window))
            checksum.update(numbers.data)
            if encoding.stretch is not None:
                file.write_mask(numbers[0] > 0, window=Window.from_slices(*window))
                checksum.update(numbers[0] > 0)
    return checksum.hexdigest(), has_data


def _read_checksum(path: Path) -> str:
    checksum = xxhash.xxh3_64()
    with rasterio.open(path, driver="GTiff", num_threads="all_cpus") as file:
        levels, has_mask = len(file.overviews(1)), MaskFlags.per_dataset in file.mask_flag_enums[0]
        for _, window in iter_blocks(file.shape, BLOCK_PX):
            checksum.update(file.read(window=Window.from_slices(*window)))
            if has_mask:
                checksum.update(file.read_masks(1, window=Window.from_slices(*window)) > 0)
    for level in range(levels):  # they have no checksum, but must decompress
        with rasterio.open(path, driver="GTiff", overview_level=level, num_threads="all_cpus") as file:
            for _, window in iter_blocks(file.shape, BLOCK_PX):
                file.read(window=Window.from_slices(*window))
    return checksum.hexdigest()
