"""The two things that a user can train on, each read a window at a time: real pairs, or an archive alone."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.blocks.windows import slice_cube
from cubesr.core.bands import with_scl
from cubesr.core.cube import as_cube, as_dataset, naming_remedy
from cubesr.core.grid import Grid, Window, nesting, scale_window, shape_of, shared_pixels, shift_window
from cubesr.core.nodata import valid_pixels
from cubesr.core.times import merge_same_day
from cubesr.core.values import masked, white_for
from cubesr.errors import InputError
from cubesr.imaging.inpaint import inpaint
from cubesr.revisits.plan import plan_selection
from cubesr.sensors import BANDS, PIXEL_M
from cubesr.training import harmonise
from cubesr.training.harmonise import Image, wholly_known
from cubesr.training.samples import SCALE
from cubesr.training.settings import Settings

_CLIP_SHARES = (0.02, 0.98)
_HISTOGRAM = np.linspace(-1, 7, 80_001) - 0.5e-4  # one bin for each stored value
_MATCHERS = {"sensor": harmonise.match_sensor, "histogram": harmonise.match_histogram, "none": lambda sharp, _: sharp}


class Step(NamedTuple):
    """The archive's dates that a sample takes its input and its truth from."""

    coarse: int
    sharp: int


class Tile(NamedTuple):
    known: NDArray[Any]  # the share of each coarse pixel that has truth
    arrays: dict[str, NDArray[Any]]
    needed: float  # the share of a patch that must have truth
    shift_px: tuple[float, float] | None = None
    placed: Image | None = None  # the sharp image after alignment, in its own radiometry


# Gives the tile in a part of the window that was read, or why there is none.
Cutter = Callable[[Window], Tile | str]


class Archive:
    """Sharp images, to be seen through the simulator. Windows are in coarse pixels."""

    def __init__(self, archive: xr.Dataset | xr.DataArray, settings: Settings) -> None:
        self.archive, self.settings = as_dataset(archive), settings
        if "time" not in self.archive.dims:
            self.archive = self.archive.expand_dims("time")
        self.bands: Sequence[str] = [band for band in BANDS if band in self.archive]
        self.archive = merge_same_day(masked(self.archive, self.bands))
        self.grid, self.dates = Grid.of(self.archive), self.archive.sizes["time"]
        self.scale = SCALE
        self.shape = self.grid.shape[0] // SCALE, self.grid.shape[1] // SCALE

    @cached_property
    def held_out(self) -> list[int]:
        """The dates that are only tested on."""
        if (year := self.settings.hold_out_year) is None:
            return []
        years = self.archive["time"].dt.year.values.tolist() if self.archive["time"].dtype.kind == "M" else []
        if year not in years or set(years) == {year}:
            raise InputError(f"hold_out_year={year} must be one of several years, and the archive is of {years}.")
        return [step for step, taken in enumerate(years) if taken == year]

    def steps(self) -> list[Step]:
        return [Step(step, step) for step in range(self.dates)]

    def report(self) -> dict[str, Any]:
        return {}

    def check(self) -> None:
        if list(self.bands[:3]) != list(BANDS[:3]):
            has, remedy = list(self.archive), naming_remedy(self.archive)
            raise InputError(f"The archive has the bands {has}, and red, green and blue are needed. {remedy}")
        if any(abs(side * SCALE / PIXEL_M - 1) > 0.2 for side in self.grid.ground_m):
            raise InputError(
                f"The archive's pixels are {abs(self.grid.transform.a):g} wide in {self.grid.crs}, and the simulator "
                f"needs {PIXEL_M / SCALE} m. Open it with cubesr.open_archive(..., resolution={PIXEL_M / SCALE})."
            )

    def inputs(self) -> list[xr.Dataset]:
        return [self.archive]

    def sharp(self, step: int, window: Window) -> Image:
        ys, xs = scale_window(window, self.scale)
        part = self.archive[list(self.bands)].isel(time=step, y=ys, x=xs)
        return part.to_dataarray().transpose(..., "y", "x").values.astype(np.float32)

    def read(self, step: Step, window: Window) -> Cutter:
        sharp = self.sharp(step.sharp, window)

        def cut(part: Window) -> Tile | str:
            image = sharp[:, *scale_window(part, self.scale)]
            if not (known := wholly_known(image, self.scale)).any():
                return "no data"
            # The simulator cannot leave out pixels, as the loss does for real pairs.
            return Tile(known, {"truth": _for_simulator(np.nan_to_num(image))}, needed=1)

        return cut


def _for_simulator(image: Image) -> NDArray[Any]:
    """Reflectance as it is. Anything else as display values, to which the simulator gives plausible reflectance."""
    peak = float(np.percentile(image[image > 0], 99.9)) if image.any() else 0
    if white_for(peak) == 1 and len(image) == len(BANDS):
        return image
    display = image if white_for(peak) == 255 else 255 * np.sqrt(image.clip(0) / max(peak, 1e-9))
    return display.clip(0, 255).round().astype(np.uint8)


class Pairs(Archive):
    """Sharp images beside the real revisits of their day."""

    def __init__(self, cube: xr.Dataset | xr.DataArray, archive: xr.Dataset | xr.DataArray, settings: Settings) -> None:
        super().__init__(archive, settings)
        self.revisits = 8
        cube = as_dataset(cube)
        remedy = naming_remedy(cube if self.bands else self.archive)
        self.bands = [band for band in self.bands if band in cube]
        if not self.bands:
            raise InputError(f"The cube and the archive share none of the bands {list(BANDS)}. {remedy}")
        cube = as_cube(cube, self.bands)
        coarse = Grid.of(cube)
        self.scale, _ = nesting(coarse, self.grid)
        inside, (ys, xs) = shared_pixels(coarse, self.grid)
        self.archive = self.archive.isel(y=ys, x=xs)
        self.cube, self.shape, self._origin = cube, shape_of(inside), (inside[0].start, inside[1].start)
        self._limits = cache(self._scene_limits)

    @cached_property
    def _near(self) -> list[NDArray[np.int_]]:
        """For each sharp image, the cube's steps within reach. Training sees none of a year that is held out."""
        days = np.abs(self.cube["time"].values - self.archive["time"].values[:, None]) / np.timedelta64(1, "D")
        allowed = self.cube["time"].dt.year.values != self.settings.hold_out_year
        near = enumerate(days < self.settings.max_days + 1)
        return [np.flatnonzero(row & (allowed | (step in self.held_out))) for step, row in near]

    def check(self) -> None:
        if self.archive["time"].dtype.kind != "M":
            raise InputError("The archive has no dates. Set them: `archive.expand_dims(time=[numpy.datetime64(day)])`.")
        if not any(map(len, self._near)):
            first, last = np.datetime_as_string(np.sort(self.cube["time"].values)[[0, -1]], "D")
            taken = np.datetime_as_string(self.archive["time"].values, "D").tolist()
            raise InputError(
                f"The archive is of {taken[:8]}, and the cube, {first} to {last}, has no date within "
                f"{self.settings.max_days} days of it. Load other dates, or pass cube=None to simulate the revisits."
            )

    def inputs(self) -> list[xr.Dataset]:
        return [self.cube, self.archive]

    def read(self, step: Step, window: Window) -> Cutter:
        if not len(near := self._near[step.coarse]):
            return lambda _: "no revisit near its date"
        sharp = self.sharp(step.sharp, window)
        if np.isnan(sharp).all():
            return lambda _: "no data"
        frames = self._frames(near, window, self.archive["time"].values[step.coarse])
        return lambda part: self._pair(frames[..., *part], sharp[:, *scale_window(part, self.scale)])

    def _frames(self, near: NDArray[np.int_], window: Window, day: np.datetime64) -> Image:
        """The best revisits. A plain slice of a STAC cube reads only the dates that it chooses."""
        names = with_scl(self.bands, self.cube)
        cube = slice_cube(self.cube, names, near.tolist(), shift_window(window, *self._origin))
        frames, chosen = self._select(cube, day)
        if self.settings.clip and chosen:
            limits = np.array([self._limits(int(near[step])) for step in chosen], np.float32)
            cube = cube.isel(time=chosen).compute()
            for band, (low, high) in zip(self.bands, limits.transpose(1, 2, 0), strict=True):
                values = cube[band].where(cube[band] != 0)
                cube[band] = values.clip(xr.DataArray(low, dims="time"), xr.DataArray(high, dims="time"))
            frames, _ = self._select(cube, day)
        return frames[[slot if slot < len(frames) else 0 for slot in range(self.revisits)]]

    def _select(self, cube: xr.Dataset, day: np.datetime64) -> tuple[Image, list[int]]:
        times = cube["time"].values
        plan = plan_selection(cube, self.bands, n=self.revisits, targets=[np.clip(day, times.min(), times.max())])
        (stack,) = plan.compute_stacks()
        return stack.images, sorted({choice.step for choices in stack.choices.values() for choice in choices})

    def _scene_limits(self, step: int) -> list[NDArray[np.float64]]:
        """The 2nd and 98th percentile of each band of one date, over the whole area."""
        bands = (da.asarray(self.cube[band].isel(time=step).data) for band in self.bands)
        histograms = dask.compute(*(da.histogram(da.where(b == 0, np.nan, b), _HISTOGRAM)[0] for b in bands))
        return [
            _HISTOGRAM[np.searchsorted(h.cumsum(), np.multiply(_CLIP_SHARES, h.sum()))] + 0.5e-4 for h in histograms
        ]

    def placed(self, sharp: Image, coarse: Image) -> tuple[Image, tuple[float, float] | None] | None:
        """``sharp`` where ``coarse`` shows its ground, and how far off it lay. None if they do not match."""
        return harmonise.align(sharp, coarse) if self.settings.align else (sharp, None)

    def _pair(self, frames: Image, sharp: Image) -> Tile | str:
        seen = valid_pixels(frames[0])
        if not (wholly_known(sharp, self.scale) & seen).any():
            return "no clear revisit" if np.isfinite(sharp).any() else "no data"
        if (placed := self.placed(sharp, frames[0])) is None:
            return "no match between the images"
        sharp, shift = placed
        sharp = np.where(seen.repeat(self.scale, 0).repeat(self.scale, 1), sharp, np.nan)
        if (known := wholly_known(sharp, self.scale)).sum() < self.settings.patch_px**2 / 2:
            return "no data"
        truth = _MATCHERS[self.settings.matching](sharp, frames[0])
        if self.settings.matching == "none" and white_for(np.nanmedian(truth)) != 1:
            raise InputError("The archive is not in reflectance, so it cannot be used with matching='none'.")
        arrays = {"frames": np.stack([inpaint(frame, seen) for frame in frames]), "truth": truth}
        return Tile(known, arrays, 0.5, shift, sharp)
