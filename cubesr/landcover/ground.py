"""The labelled tiles of a comparison: the reference in the cube's radiometry, and what each model makes of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from scipy import ndimage

from cubesr.blocks.images import Image, Markers
from cubesr.core.area import Area
from cubesr.core.dates import Date
from cubesr.core.grid import Grid, nesting
from cubesr.core.nodata import valid_pixels
from cubesr.core.values import BRIGHTEST_GROUND
from cubesr.errors import InputError
from cubesr.inference.upscale import upscale
from cubesr.landcover.classes import UNLABELLED, classes_of, numbers_on
from cubesr.landcover.fit import Tile
from cubesr.landcover.places import Places
from cubesr.landcover.segment import one_image, read_tiles
from cubesr.metrics.reference import match_reference
from cubesr.models.registry import Model
from cubesr.revisits.select import select_revisits
from cubesr.sensors import BANDS
from cubesr.training.split import Place

Contender = Model | xr.Dataset  # a model, or an image that something else upscaled
_NEAR = np.timedelta64(90, "D")


@dataclass(frozen=True)
class Ground:
    cube: xr.Dataset
    target: Date
    scale: int
    bands: list[str]
    classes: list[str]
    places: Places
    tiles: dict[Place, Tile]  # the reference and the labels, each only where the cube and the reference have data
    coarse: dict[Place, Image]

    @classmethod
    def of(
        cls,
        cube: xr.Dataset,
        reference: xr.Dataset | xr.DataArray,
        labels: xr.DataArray,
        *,
        target: Date | None,
        validation: Area,
        test: Area,
        align: bool,
        harmonise: bool,
    ) -> "Ground":
        sharp, markers = one_image(reference, "reference")
        if not (bands := [band for band in BANDS if band in markers]):
            raise InputError(f"The reference has {list(markers)}, and none of {list(BANDS)}. Open it with bands=.")
        grid, scale = Grid.of(sharp), scale_between(cube, sharp)
        numbers = numbers_on(labels, grid)
        places = Places.of(numbers, grid, validation=validation, test=test, with_test=True)
        shown = select_revisits(cube, 1, target=target or _day_of(sharp, cube))
        wanted = list(places.parts)
        coarse = places.cut(da.stack([shown[band].data[0] for band in bands]), wanted, scale)
        images, known = read_tiles(sharp, _only(markers, bands), places, wanted), places.cut(numbers, wanted)
        tiles = {at: _brought(Tile(images.pop(at), known[at]), coarse[at], bands, align, harmonise) for at in wanted}
        if not any((tiles[at].labels != UNLABELLED).any() for at in places.tiles("test")):
            raise InputError("The reference or the cube has no data under the test labels. Check their extents.")
        day = str(shown["time"].values.astype("M8[D]"))
        return cls(cube, day, scale, bands, classes_of(labels), places, tiles, coarse)

    def seen_by(self, contender: Contender, wanted: Sequence[Place]) -> dict[Place, Image]:
        """Upscaled tiles, with data only where the reference has."""
        if not isinstance(contender, xr.Dataset):
            contender = upscale(self.cube, contender, target=self.target, area=self.places.area(wanted))
        image, markers = one_image(contender)
        tiles = read_tiles(image, _only(markers, self.bands), self.places, wanted)
        if any((~valid_pixels(tile) & (self.tiles[at].labels != UNLABELLED)).any() for at, tile in tiles.items()):
            raise InputError("An upscaled image has no data under some labels. Fill it, or leave those labels out.")
        return {at: np.where(valid_pixels(self.tiles[at].image), tile, np.nan) for at, tile in tiles.items()}

    def lazy(self, tiles: Mapping[Place, Image], scale: int = 1) -> xr.Dataset:
        """Tiles as one image, which is NaN between them."""
        array, grid = self.places.pasted(tiles, scale)
        return grid.label(xr.Dataset({band: (("y", "x"), array[n]) for n, band in enumerate(self.bands)}))


def scale_between(cube: xr.Dataset, image: xr.Dataset) -> int:
    coarse, fine = Grid.of(cube), Grid.of(image)
    scale, corner = nesting(coarse, fine)
    if corner != (0, 0) or fine.shape != coarse.finer(scale).shape or scale not in (2, 4, 8):
        raise InputError(
            f"An image of {fine.shape} px does not cover the cube's {coarse.shape} px exactly, at 2, 4 or 8 times its "
            "resolution. Open it with cubesr.open_archive(..., like=cube)."
        )
    return scale


def _only(markers: Markers, bands: Sequence[str]) -> Markers:
    if missing := [band for band in bands if band not in markers]:
        raise InputError(f"An upscaled image lacks {missing}, which the reference has. Leave them out of that.")
    return {band: markers[band] for band in bands}


def _day_of(reference: xr.Dataset, cube: xr.Dataset) -> Any:
    if "time" not in reference.coords:
        return None
    taken, times = reference["time"].values[0], cube["time"].values
    if np.abs(times - taken).min() > _NEAR:
        raise InputError(
            f"The reference is of {taken.astype('M8[D]')}, and the cube has no date within {_NEAR} of it. Open the "
            "cube for that time, or choose one of its days with target= (--target)."
        )
    return np.clip(taken, times.min(), times.max())


def _brought(tile: Tile, coarse: Image, bands: list[str], align: bool, harmonise: bool) -> Tile:
    """The labels were drawn on the reference, so they move with it. A tile with no sure match stays where it is."""
    (image, labels), scale = tile, tile.labels.shape[0] // coarse.shape[1]
    if not harmonise and (image > BRIGHTEST_GROUND).sum() > np.isfinite(image).sum() / 2:
        raise InputError("The reference is not in reflectance. Leave harmonise on, to bring it to the cube's values.")
    image, shift = match_reference(tile.image, coarse, bands, align=align, harmonise=harmonise)
    if shift is not None:
        labels = ndimage.shift(labels, [-round(distance) for distance in shift], order=0, cval=UNLABELLED)
    elif align:
        image, _ = match_reference(tile.image, coarse, bands, align=False, harmonise=harmonise)
    known = valid_pixels(image) & valid_pixels(coarse).repeat(scale, 0).repeat(scale, 1)
    return Tile(np.where(known, image, np.nan), np.where(known, labels, UNLABELLED))
