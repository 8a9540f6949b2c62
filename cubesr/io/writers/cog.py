"""``to_cog``: Cloud Optimized GeoTIFFs, one a date, with their quality layers and a STAC record."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize

from cubesr.core.axes import NORTH_UP, orient
from cubesr.core.bands import find_bands
from cubesr.core.cube import LAYERS, UNCERTAINTY, scale_cube, standardise_axes
from cubesr.core.nodata import get_marker
from cubesr.core.variables import list_images
from cubesr.errors import InputError, OutputExistsError
from cubesr.imaging.stretch import fit_stretch
from cubesr.io.writers.geotiff import BLOCK_PX, Encoding, Raster, read_values, write_cog
from cubesr.io.writers.inputs import Inputs
from cubesr.io.writers.stac import (
    COLLECTION_FILE,
    DATE_TAGS,
    ITEM_SUFFIX,
    list_series_files,
    write_collection,
    write_item,
)
from cubesr.io.writers.staging import Staging, check_overwrite, local
from cubesr.io.writers.zarr import to_zarr
from cubesr.sensors import RGB

_QUALITY_SUFFIX = ".quality.tif"
_SAMPLE_PX = 256


def to_cog(
    image: xr.Dataset | xr.DataArray,
    path: str | os.PathLike[str],
    *,
    true_colour: bool = False,
    pack: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> None:
    """Compute an image into a COG, or a series into a folder with one COG a date.

    Beside ``NAME.tif`` go its quality layers, in ``NAME.quality.tif``, and a STAC item, ``NAME.stac.json``. A folder
    also gets ``collection.json``. Nothing is replaced until all new files have been read back and synced. The image
    need not fit in memory, and an interrupted call goes on where it stopped.

    Parameters
    ----------
    image : xarray.Dataset or xarray.DataArray
        Any result of cubesr, or other data with ``y``, ``x`` and a CRS. Floats are written as float32, and
        integers keep their type.
    path : str or path
        A local ``.tif`` file, or a folder for a series.
    true_colour : bool
        Write red, green and blue as 8-bit colour with a mask, in one stretch for the whole image or series.
    pack : bool
        Store float bands as uint16 in steps of 0.0001, from -0.2 to 6.35, with the scale and offset in the file.
    overwrite : bool
        Replace an earlier COG and the files beside it, or an earlier series. Other files in a folder stay.
    progress : bool
        Show a progress bar.

    Raises
    ------
    InputError
        If the image does not fit the path or the options, has no valid pixel, or comes from an unfinished store.
    OutputExistsError
        If something would be replaced without ``overwrite``, or another call is writing to ``path``.
    OSError
        If a file could not be written whole.

    Examples
    --------
    >>> from cubesr import demo
    >>> fine = demo.make_cube().sr.upscale("bicubic")
    >>> fine.sr.to_cog("town.tif", true_colour=True, progress=False)
    >>> sorted(os.listdir())
    ['town.quality.tif', 'town.stac.json', 'town.tif']
    """
    if "://" in os.fspath(path):
        raise InputError("COGs are written to a local path. Upload them afterwards, or write a Zarr store to the URL.")
    if true_colour and pack:
        raise InputError("true_colour=True writes 8 bits, and pack=True 16. Choose one.")
    inputs = Inputs(image)
    inputs.check_finished()
    dataset = orient(scale_cube(image), NORTH_UP)
    bands, layers = _choose_variables(dataset, true_colour)
    place = local(path)
    is_series = "time" in dataset.dims and place.suffix.lower() not in (".tif", ".tiff")
    is_folder = is_series or os.fspath(path).endswith(("/", os.sep))
    dataset = _drop_extra_dims(dataset[bands + layers], is_folder)
    main = place / COLLECTION_FILE if is_folder else place
    names = [f"{day}.tif" for day in _name_dates(dataset)] if is_folder else [place.name]
    check_overwrite(main.parent, overwrite, taken=main.parent.is_file(), replaceable=False)

    encoding = None if true_colour else _find_integer_encoding(standardise_axes(image), dataset[bands])
    token, staging = tokenize(dataset, inputs.token, true_colour, pack), Staging(main)
    with staging.claim() as recovered:
        if recovered == token:
            return
        if recovered:
            inputs.check_unchanged(place)
        _list_replaced(main, names, overwrite)
        stored = _compute(dataset, staging.work / "pixels.zarr", pack and not encoding, progress)
        dates = [stored.isel(time=step) for step in range(len(names))] if "time" in stored.dims else [stored]
        encoding = encoding or _choose_encoding([date[bands] for date in dates], true_colour, pack)
        collection = place.name if is_folder else ""
        has_data = [
            _write_date(date[bands], date[layers], encoding, dataset.attrs, staging.new / name, collection)
            for name, date in zip(names, dates, strict=True)
        ]
        if not any(has_data):
            raise InputError(f"Every pixel of {bands} is no-data, so nothing was written. Check the area and dates.")
        if is_folder:
            write_collection(staging.new, collection)
        staging.commit(token, _list_replaced(main, names, overwrite))  # hours may have passed


def list_cogs(path: str | os.PathLike[str]) -> list[Path]:
    """The COGs, without their quality layers, that ``to_cog`` wrote to ``path``."""
    if (place := local(path)).is_file():
        return [place]
    names = sorted(list_series_files(place / COLLECTION_FILE) or [])
    return [place / name for name in names if name.endswith(".tif") and not name.endswith(_QUALITY_SUFFIX)]


def _choose_variables(dataset: xr.Dataset, true_colour: bool) -> tuple[list[str], list[str]]:
    """The bands, and the quality layers. Layers stand in for bands if they are all there is."""
    names = list_images(dataset)
    bands, layers = [name for name in names if name not in LAYERS], [name for name in names if name in LAYERS]
    if true_colour:
        found = find_bands(bands, RGB)
        if missing := [role for role in RGB if role not in found]:
            raise InputError(f"true_colour=True needs red, green and blue, and {names} lack {missing}.")
        bands = [found[role] for role in RGB]
    return (bands, layers) if bands else (layers, [])


def _drop_extra_dims(dataset: xr.Dataset, is_folder: bool) -> xr.Dataset:
    extra = {dim: size for dim, size in dataset.sizes.items() if dim not in ("y", "x", *["time"] * is_folder)}
    if extra.get("time", 1) != 1:
        raise InputError(
            f"A COG holds one date, and this has {extra['time']}. Give a folder, such as 'series/', to get one a "
            "date, or pick one with `isel`."
        )
    if any(size != 1 for size in extra.values()):
        raise InputError(f"A COG holds one image, and this has the dimensions {extra}. Pick one with `isel`.")
    return dataset.squeeze(list(extra)).transpose(..., "y", "x")


def _name_dates(dataset: xr.Dataset) -> list[str]:
    """Each date's day, with its time if a day has several."""
    times = np.atleast_1d(dataset["time"].values if "time" in dataset.coords else [])
    if times.size and times.dtype.kind == "M" and not np.isnat(times).any():
        for unit in ("D", "s"):
            names = [text.replace(":", "") for text in np.datetime_as_string(times, unit)]  # type: ignore[call-overload]
            if len(set(names)) == len(names):
                return names
    raise InputError(f"The COGs of a folder are named by their dates, which must differ, and the image has {times}.")


def _list_replaced(main: Path, names: Sequence[str], overwrite: bool) -> list[Path]:
    """The files around ``main``, a COG or a collection, that a write would replace. Raise unless it may."""
    beside = [Path(name).stem + suffix for name in names for suffix in (_QUALITY_SUFFIX, ITEM_SUFFIX)]
    earlier = list_series_files(main) if main.name == COLLECTION_FILE else []
    check_overwrite(main, overwrite, taken=main.exists(), replaceable=main.is_file() and earlier is not None)
    paths = [path for name in (*names, *beside, *(earlier or [])) if (path := main.parent / name).exists()]
    for path in paths:
        check_overwrite(path, overwrite, taken=True, replaceable=path.is_file())
    # GDAL would apply the statistics, scale and grid that a GIS saved for the old file to the new one.
    return paths + [saved for path in paths if (saved := path.with_name(f"{path.name}.aux.xml")).is_file()]


def _compute(dataset: xr.Dataset, store: Path, pack: bool, progress: bool) -> xr.Dataset:
    """Through a Zarr store, which workers can write at once, and which keeps what an interrupted call computed."""
    try:
        to_zarr(dataset, store, pack=pack, progress=progress)
    except OutputExistsError:  # another image was interrupted here
        to_zarr(dataset, store, pack=pack, progress=progress, overwrite=True)
    return xr.open_zarr(store, chunks=None, decode_timedelta=False)


def _find_integer_encoding(given: xr.Dataset, bands: xr.Dataset) -> Encoding | None:
    """How to store ``bands`` as the integers that they were ``given`` as, before their scale was applied."""
    if any(name not in given or given[name].dtype.kind not in "biu" for name in bands):
        return None
    attrs = [given[name].attrs for name in bands]
    scaled = [band.dtype.kind == "f" for band in bands.values()]
    if any(is_scaled and own.get("scale_factor", 1) == 1 for is_scaled, own in zip(scaled, attrs, strict=True)):
        return None  # by a rule that a GeoTIFF cannot state, such as an offset for each date
    dtype, marker = np.result_type(*(given[name].dtype for name in bands)), get_marker(given, str(next(iter(bands))))
    nodata = int(marker) if marker is not None and np.isfinite(marker) else 0 if any(scaled) else None
    applied = [own if is_scaled else {} for is_scaled, own in zip(scaled, attrs, strict=True)]
    return Encoding.from_attrs("uint8" if dtype.kind == "b" else dtype.name, nodata, applied)


def _choose_encoding(dates: Sequence[xr.Dataset], true_colour: bool, pack: bool) -> Encoding:
    """For bands that were not given as integers. Packing is that of the store that they were computed into."""
    stored = [band.encoding for band in dates[0].values()]
    if true_colour:
        return Encoding("uint8", None, stretch=fit_stretch(*map(_sample_values, dates)))
    if pack and (packed := next((band for band in stored if "scale_factor" in band), None)):
        return Encoding.from_attrs(np.dtype(packed["dtype"]).name, int(packed["_FillValue"]), stored)
    return Encoding("float32", np.nan)


def _sample_values(image: xr.Dataset) -> np.ndarray:
    return read_values(image, *(slice(None, None, -(-image.sizes[dim] // _SAMPLE_PX)) for dim in ("y", "x")))


def _write_date(
    bands: xr.Dataset, layers: xr.Dataset, encoding: Encoding, attrs: dict[str, Any], path: Path, collection: str
) -> bool:
    """Write one date's COG and the files beside it. Give whether any pixel is valid."""
    tags = {key: value for key, value in attrs.items() if key not in ("time", *DATE_TAGS)}
    tags |= summarise_dates(layers or bands)
    if encoding.stretch is not None:
        tags["stretch"] = json.dumps(encoding.stretch._asdict())
    files = {path.name: Raster(bands, encoding)}
    has_data = write_cog(files[path.name], tags, path)
    if layers:
        encoding = Encoding("float32", np.nan) if UNCERTAINTY in layers else Encoding("int16", -32768)
        files[name := path.stem + _QUALITY_SUFFIX] = Raster(layers, encoding)
        write_cog(files[name], tags, path.with_name(name))
    if "time" in tags:
        write_item(path.with_name(path.stem + ITEM_SUFFIX), files, tags, collection)
    return has_data


def summarise_dates(image: xr.Dataset) -> dict[str, str]:
    """The tags of one date: its target, the days of its pixels, and the share of them from outside the target."""
    if "time" not in image.coords or (time := image["time"].values).dtype.kind != "M" or np.isnat(time):
        return {}
    tags = {"time": str(time)}
    if "days_from_target" in image and "target_hidden" in image:
        days, hidden = (image[name].chunk(BLOCK_PX).data for name in ("days_from_target", "target_hidden"))
        seen = da.isfinite(days)
        found, valid, filled = dask.compute(da.unique(days), seen.sum(), (seen & (hidden == 1)).sum())
        shown = time.astype("M8[D]") + np.unique(found[np.isfinite(found)].round()).astype("m8[D]")
        tags |= {"dates": ",".join(np.datetime_as_string(shown)), "filled_share": f"{filled / max(valid, 1):.4g}"}
    return tags
