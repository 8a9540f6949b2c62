"""Synthetic input in the shapes and forms that users bring, for calls.py. Each is made when it is first wanted."""

import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pystac
import rasterio
import shapely
import xarray as xr
from affine import Affine
from scenes import passes

import cubesr
from cubesr.demo.catalog import Pass, make_geobox, write_catalog, write_landsat_product
from cubesr.demo.town import SEED, TARGET, draw_town, label_town

BANDS = ["red", "green", "blue", "nir"]
FEW_STEPS = {"epochs": 1, "epoch_steps": 3, "batch": 2, "patch_px": 64}


@dataclass
class Inputs:
    folder: Path
    shape: tuple[int, int]  # of the cube, at 10 m
    surveyed: tuple[int, int]  # the part of it that sharp images cover
    dates: int

    @property
    def out(self) -> Path:
        """A new empty folder."""
        return Path(tempfile.mkdtemp(dir=self.folder))

    @cached_property
    def catalog(self) -> Path:
        def cut(scene: Pass) -> Pass:
            height, width = self.shape
            image, scl = scene.reflectance[:, :height, :width], scene.scl[: height // 2, : width // 2]
            return replace(scene, id=f"S2_{scene.time:%Y%m%d}", reflectance=image, scl=scl, baseline="05.09")

        scenes = map(cut, passes(max(self.shape), self.dates, days_apart=3))
        return write_catalog(self.folder / "sentinel2", scenes, description="synthetic")

    @cached_property
    def cube(self) -> xr.Dataset:
        return cubesr.open_sentinel2(self.catalog)

    @cached_property
    def landsat(self) -> Path:
        """The cube's numbers as Landsat 8 products of 30 m."""
        grid = make_geobox(self.shape, 30, Pass.corner, Pass.crs)
        for day in self.loaded.indexes["time"]:
            image, clear = self.loaded[BANDS].sel(time=day).to_dataarray().values, np.full(self.shape, 64)
            name = f"LC08_L2SP_200022_{day:%Y%m%d}_20240101_02_T1"
            write_landsat_product(self.folder / "landsat", name, image, clear, grid)
        return self.folder / "landsat"

    @cached_property
    def loaded(self) -> xr.Dataset:
        return self.cube.compute()

    @cached_property
    def ten_bands(self) -> xr.Dataset:
        """In memory, with 20 m bands that are mixtures of red and nir, in blocks of 2 x 2 pixels."""
        cube = self.loaded
        red, nir = (cube[b].coarsen(y=2, x=2).mean().values.repeat(2, 1).repeat(2, 2) for b in ("red", "nir"))
        shares = {"rededge1": 0.2, "rededge2": 0.7, "rededge3": 0.9, "nir08": 1, "swir16": 0.4, "swir22": 0.1}
        return cube.assign({band: cube.red.copy(data=red + share * (nir - red)) for band, share in shares.items()})

    @cached_property
    def stacked(self) -> xr.DataArray:
        """From stackstac as it comes: float64 stored numbers, with coordinates at the corners."""
        import stackstac

        items = list(pystac.Catalog.from_file(self.catalog).get_items())
        for item in items:
            item.make_asset_hrefs_absolute()
        return stackstac.stack(items, epsg=32631, resolution=10, chunksize=700)

    @cached_property
    def south_up(self) -> xr.Dataset:
        """From a Zarr store of packed integers, in chunks of several dates, with x before y and the dates reversed."""
        cube = self.loaded.drop_encoding().isel(y=slice(None, None, -1), time=slice(None, None, -1))
        cube = cube.rename(red="B04", green="B03", blue="B02", nir="B08").transpose("time", "x", "y")
        packing = {"dtype": "uint16", "scale_factor": 1e-4, "_FillValue": 0}
        encoding = dict.fromkeys(["B02", "B03", "B04", "B08"], packing)
        cube = cube.drop_vars("stac_items").chunk(time=4, x=333, y=450)
        cube.to_zarr(self.folder / "own.zarr", encoding=encoding, zarr_format=2)
        return xr.open_zarr(self.folder / "own.zarr", mask_and_scale=False)

    @cached_property
    def fine(self) -> xr.Dataset:
        """A lazy result."""
        return self.cube.sr.upscale("sen4x-lite", target=TARGET)

    @cached_property
    def part(self) -> xr.Dataset:
        return self.cube.isel(y=slice(self.surveyed[0]), x=slice(self.surveyed[1]))

    @cached_property
    def result(self) -> xr.Dataset:
        """Of the surveyed part, in memory."""
        return self.part.sr.upscale("sen4x-lite", target=TARGET).compute()

    def _town(self, layers: np.ndarray, pixel_m: float) -> np.ndarray:
        """The town's 2.5 m layers, repeated over the surveyed part."""
        rows, columns = (
            ((np.arange(int(10 * size / pixel_m)) + 0.5) * pixel_m / 2.5).astype(int) % 512 for size in self.surveyed
        )
        return layers[:, rows][..., columns]

    def _write(self, name: str, values: np.ndarray, pixel_m: float, first_column: int = 0) -> Path:
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        transform = Affine(pixel_m, 0, Pass.corner[0] + pixel_m * first_column, 0, -pixel_m, Pass.corner[1])
        options = {"crs": Pass.crs, "transform": transform, "compress": "deflate", "photometric": "minisblack"}
        with rasterio.open(path, "w", "GTiff", *values.shape[::-1], dtype="uint8", tiled=True, **options) as file:
            file.write(values.astype(np.uint8))
        return path

    @cached_property
    def photos(self) -> Path:
        """8-bit images at 1.7 m, of 2019, 2021 and the target's year, each in two files."""
        town = self._town(255 * (draw_town(np.random.default_rng(SEED)) / 0.45).clip(0.01, 1) ** 0.6, 1.7)
        for year in (2019, 2021, 2023):
            image = (town + np.random.default_rng(year).integers(-3, 4, town.shape, np.int8)).clip(1, 255)
            split = image.shape[2] * 2 // 5
            self._write(f"photos/west_{year}0617.tif", image[..., :split], 1.7)
            self._write(f"photos/east_{year}0617.tif", image[..., split:], 1.7, split)
        return self.folder / "photos"

    @cached_property
    def archive(self) -> xr.Dataset:
        return cubesr.open_archive(self.photos, like=self.part)

    @cached_property
    def earlier(self) -> xr.Dataset:
        return self.archive.isel(time=slice(2))

    @cached_property
    def photo(self) -> xr.Dataset:
        return self.archive.isel(time=-1)

    @cached_property
    def truth(self) -> xr.DataArray:
        """Reflectance as float64, in chunks that divide nothing."""
        town = self._town(draw_town(np.random.default_rng(SEED)), 2.5).astype(np.float64)
        return self.result[BANDS].to_dataarray("band").copy(data=town).chunk(band=1, y=700, x=900)

    @cached_property
    def series(self) -> xr.Dataset:
        """Two lazy years of the whole cube, of which the archive covers a part."""
        year = self.cube.assign_coords(time=self.cube["time"] - np.timedelta64(365, "D"))
        archive = cubesr.open_archive(self.photos, like=self.cube, datetime="2019/2021")
        return xr.concat([year, self.cube], "time").sr.fill_gaps(archive, model="sen4x-lite", years=[2022, 2023])

    @cached_property
    def label_file(self) -> Path:
        return self._write("labels.tif", self._town(label_town(np.random.default_rng(SEED))[None], 1.7), 1.7)

    @cached_property
    def plots(self) -> dict:
        """GeoJSON of round plots, 130 m apart."""
        west, south, east, north = self.part.rio.bounds()
        centres = shapely.points(np.mgrid[west:east:130, south:north:130].reshape(2, -1).T)
        features = [
            {"type": "Feature", "geometry": plot.__geo_interface__, "properties": {"class": "abc"[number % 3]}}
            for number, plot in enumerate(shapely.buffer(centres, 50))
        ]
        return {"type": "FeatureCollection", "features": features, "crs": {"properties": {"name": Pass.crs}}}

    @cached_property
    def labels(self) -> xr.DataArray:
        return cubesr.landcover.open_labels(self.label_file, like=self.photo, classes=cubesr.landcover.CLASSES)

    @cached_property
    def segmenter(self) -> object:
        return cubesr.landcover.train_segmenter(self.photo, self.labels, progress=False, **FEW_STEPS)
