"""What a user can train on, read a window at a time: an archive alone, real pairs, or masked pairs across years."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cubesr.blocks.images import compute_date_ranges, mask_nodata
from cubesr.core.cube import normalise_cube, prepare_series, suggest_band_names
from cubesr.core.grid import Grid, Window, find_nesting, find_shared_pixels, scale_window, shape_of, shift_window
from cubesr.core.nodata import valid_pixels
from cubesr.core.radiometry import guess_white
from cubesr.core.scaling import mask_markers
from cubesr.core.times import merge_same_day
from cubesr.errors import InputError
from cubesr.gapfill.stable import StabilityTest, stable_mask, stretch_to_unit
from cubesr.imaging import Image
from cubesr.imaging.filters import SUBPIXEL_REACH_PX
from cubesr.imaging.inpaint import coarsen_mask, inpaint
from cubesr.imaging.psf import degrade
from cubesr.imaging.register import Shift, estimate_shift, translate_valid
from cubesr.imaging.tone import match_histograms, match_tone
from cubesr.revisits.plan import plan_selection
from cubesr.revisits.select import cloud_mask
from cubesr.sensors import BANDS_20M, RGB, RGBN, SENTINEL2
from cubesr.training.interpolation import find_source_pixel
from cubesr.training.samples import SCALE
from cubesr.training.settings import Settings

NO_DATA = "no data"
_MIN_STABLE_SHARE = 0.1
_CLIP_SHARES = (0.02, 0.98)
_HISTOGRAM = np.linspace(-1, 7, 80_001) - 0.5e-4  # one bin for each stored value
_MATCHERS = {"sensor": match_tone, "histogram": match_histograms, "none": lambda fine, _: fine}


class DatePair(NamedTuple):
    """The archive's dates that a sample takes its input and its truth from."""

    input: int
    truth: int


class TrainingTile(NamedTuple):
    known: NDArray[Any]  # the share of each coarse pixel that has truth
    arrays: dict[str, NDArray[Any]]
    needed: float  # the share of a patch that must have truth
    shift_px: Shift | None = None
    registered: Image | None = None  # the fine image after co-registration, in its own radiometry


# Gives the tile in a part of the window that was read, or why there is none.
TileCutter = Callable[[Window], TrainingTile | str]


class TrainingBlock(NamedTuple):
    cut: TileCutter
    contrast: float = 0  # the fine image's coefficient of variation, times its pixels with data
    source_m: float | None = None  # the size of the coarser pixels that it was interpolated from


def _normalise_archive(archive: xr.Dataset | xr.DataArray) -> tuple[xr.Dataset, list[str]]:
    """The archive with one step a day and its markers masked, and the bands of it that can be trained on."""
    dataset = normalise_cube(archive)
    bands: list[str] = [band for band in RGBN if band in dataset]
    dataset = dataset if "time" in dataset.dims else dataset.expand_dims("time")
    return merge_same_day(mask_markers(dataset, bands)), bands


class ArchiveSource:
    """High-resolution images, to be seen through the simulator. Windows are in coarse pixels."""

    def __init__(self, archive: xr.Dataset | xr.DataArray, settings: Settings) -> None:
        (self.archive, self.bands), self.settings = _normalise_archive(archive), settings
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

    def list_date_pairs(self) -> list[DatePair]:
        return [DatePair(step, step) for step in range(self.dates)]

    def report(self) -> dict[str, Any]:
        return {}

    def check(self) -> None:
        if not set(RGB) <= set(self.bands):
            has, remedy = list(self.archive), suggest_band_names(self.archive)
            raise InputError(f"The archive has the bands {has}, and red, green and blue are needed. {remedy}")
        needed_m = SENTINEL2.pixel_m / SCALE
        if any(abs(side / needed_m - 1) > 0.2 for side in self.grid.ground_m):
            raise InputError(
                f"The archive's pixels are {abs(self.grid.transform.a):g} wide in {self.grid.crs}, and the simulator "
                f"needs {needed_m} m. Open it with cubesr.open_archive(..., resolution={needed_m})."
            )

    def inputs(self) -> list[xr.Dataset]:
        return [self.archive]

    def read_fine(self, step: int, window: Window) -> Image:
        ys, xs = scale_window(window, self.scale)
        part = self.archive[self.bands].isel(time=step, y=ys, x=xs).compute()
        return mask_nodata(part, self.bands).to_dataarray().transpose(..., "y", "x").values

    def find_known(self, fine: Image) -> NDArray[np.bool_]:
        """The coarse pixels that have data all over."""
        return coarsen_mask(valid_pixels(fine), self.scale)

    def read(self, step: DatePair, window: Window) -> TrainingBlock:
        fine = self.read_fine(step.truth, window)
        if not (values := fine[0][valid_pixels(fine)]).size:
            return TrainingBlock(lambda _: NO_DATA)
        contrast = float(values.size * values.std() / max(np.abs(values).mean(), 1e-9))
        if (source_px := find_source_pixel(fine)) is None:
            return TrainingBlock(self._make_cutter(step, window, fine), contrast)

        def cut(part: Window) -> str:
            return NO_DATA if np.isnan(fine[:, *scale_window(part, self.scale)]).all() else "interpolated"

        return TrainingBlock(cut, contrast, source_px * min(self.grid.ground_m))

    def _make_cutter(self, step: DatePair, window: Window, fine: Image) -> TileCutter:
        def cut(part: Window) -> TrainingTile | str:
            image = fine[:, *scale_window(part, self.scale)]
            if not (known := self.find_known(image)).any():
                return NO_DATA
            # The simulator cannot leave out pixels, as the loss does for real pairs.
            return TrainingTile(known, {"truth": _to_simulator_units(np.nan_to_num(image))}, needed=1)

        return cut


def _to_simulator_units(image: Image) -> NDArray[Any]:
    """Reflectance as it is. Anything else as display values, to which the simulator gives plausible reflectance."""
    peak = float(np.percentile(image[image > 0], 99.9)) if image.any() else 0
    if guess_white(peak) == 1 and len(image) == len(RGBN):
        return image
    display = image if guess_white(peak) == 255 else 255 * np.sqrt(image.clip(0) / max(peak, 1e-9))
    return display.clip(0, 255).round().astype(np.uint8)


class PairSource(ArchiveSource):
    """High-resolution images beside the real revisits of their day."""

    def __init__(self, cube: xr.Dataset | xr.DataArray, archive: xr.Dataset | xr.DataArray, settings: Settings) -> None:
        super().__init__(archive, settings)
        self.revisits, self.detect_clouds = 8, True
        cube = normalise_cube(cube)
        remedy = suggest_band_names(cube if self.bands else self.archive)
        self.bands = [band for band in self.bands if band in cube]
        if not self.bands:
            raise InputError(f"The cube and the archive share none of the bands {list(RGBN)}. {remedy}")
        cube = prepare_series(cube.drop_vars(BANDS_20M, errors="ignore"), self.bands)
        coarse = Grid.of(cube)
        self.scale, _ = find_nesting(coarse, self.grid)
        inside, (ys, xs) = find_shared_pixels(coarse, self.grid)
        self.archive = self.archive.isel(y=ys, x=xs)
        self.grid = self.grid.part((ys, xs))
        self.cube, self.shape, self._origin = cube, shape_of(inside), (inside[0].start, inside[1].start)
        self._limits = cache(self._find_clip_limits)

    @cached_property
    def _near(self) -> list[NDArray[np.int_]]:
        """For each fine image, the cube's steps within reach. Training sees none of a year that is held out."""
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

    def read(self, step: DatePair, window: Window) -> TrainingBlock:
        if not len(self._near[step.input]):
            return TrainingBlock(lambda _: "no revisit near its date")
        return super().read(step, window)

    def _make_cutter(self, step: DatePair, window: Window, fine: Image) -> TileCutter:
        frames = self._read_frames(self._near[step.input], window, self.archive["time"].values[step.input])
        return lambda part: self._prepare_pair(frames[..., *part], fine[:, *scale_window(part, self.scale)])

    def _read_frames(self, near: NDArray[np.int_], window: Window, day: np.datetime64) -> Image:
        """The best revisits, (revisit, band, y, x). If there are too few, the first is repeated."""
        ys, xs = shift_window(window, *self._origin)
        cube = self.cube.isel(time=near, y=ys, x=xs)
        frames, chosen = self._select(cube, day, detect_clouds=self.detect_clouds)
        if self.settings.clip and chosen:
            # Clipping dims clouds, so they are found before it, and among all dates.
            hidden = cloud_mask(cube).isel(time=chosen).compute() if self.detect_clouds else None
            limits = np.array([self._limits(int(near[step])) for step in chosen], np.float32)
            cube = cube.isel(time=chosen).compute()
            low, high = (xr.DataArray(limit, dims=("time", "band")) for limit in np.moveaxis(limits, -1, 0))
            clipped = mask_nodata(cube, self.bands, scale=1).to_dataarray("band").clip(low, high)
            frames, _ = self._select(cube.assign(clipped.to_dataset("band")), day, mask=hidden, detect_clouds=False)
        return frames[[slot if slot < len(frames) else 0 for slot in range(self.revisits)]]

    def _select(self, cube: xr.Dataset, day: np.datetime64, **options: Any) -> tuple[Image, list[int]]:
        target = np.clip(day, cube["time"].values.min(), cube["time"].values.max())
        (stack,) = plan_selection(cube, self.bands, n=self.revisits, targets=[target], **options).compute_stacks()
        return stack.images, sorted({choice.step for choices in stack.choices.values() for choice in choices})

    def _find_clip_limits(self, step: int) -> list[NDArray[np.float64]]:
        """The 2nd and 98th percentile of each band of one date, over the whole area."""
        bands = mask_nodata(self.cube.isel(time=step), self.bands, scale=1).values()
        histograms = dask.compute(*(da.histogram(da.asarray(band.data), _HISTOGRAM)[0] for band in bands))
        return [
            _HISTOGRAM[np.searchsorted(h.cumsum(), np.multiply(_CLIP_SHARES, h.sum()))] + 0.5e-4 for h in histograms
        ]

    def coregister(self, fine: Image, coarse: Image) -> tuple[Image, Shift | None] | None:
        """``fine`` moved onto ``coarse``, and its shift in coarse pixels. None if they do not match."""
        if not self.settings.align:
            return fine, None
        shift = estimate_shift(coarse, degrade(fine, self.scale), self.bands)
        return shift and (translate_valid(fine, (self.scale * shift[0], self.scale * shift[1])), shift)

    def _prepare_pair(self, frames: Image, fine: Image) -> TrainingTile | str:
        seen = valid_pixels(frames[0])
        if not (self.find_known(fine) & seen).any():
            return "no clear revisit" if np.isfinite(fine).any() else NO_DATA
        if (registered := self.coregister(fine, frames[0])) is None:
            return "no match between the images"
        fine, shift = registered
        fine = np.where(seen.repeat(self.scale, 0).repeat(self.scale, 1), fine, np.nan)
        if (known := self.find_known(fine)).sum() < self.settings.patch_px**2 / 2:
            return NO_DATA
        truth = _MATCHERS[self.settings.matching](fine, frames[0])
        if self.settings.matching == "none" and guess_white(np.nanmedian(truth)) != 1:
            raise InputError("The archive is not in reflectance, so it cannot be used with matching='none'.")
        arrays = {"frames": np.stack([inpaint(frame, seen) for frame in frames]), "truth": truth}
        return TrainingTile(known, arrays, 0.5, shift, fine)


def downsample_archive(archive: xr.Dataset | xr.DataArray, scale: int, stretch: bool) -> tuple[xr.Dataset, xr.Dataset]:
    """A coarse cube made from an archive, and the archive in its units.

    Each date is stretched from its minimum to its maximum if asked, or if the values are not reflectance.
    Pixels of 10 m are blurred as Sentinel-2's are, and others are plain means.
    """
    fine, bands = _normalise_archive(archive)
    if not bands:
        raise InputError(f"The archive has none of the bands {list(RGBN)}. {suggest_band_names(fine)}")
    height, width = (size - size % scale for size in Grid.of(fine).shape)
    fine = fine[bands].isel(y=slice(height), x=slice(width)).transpose("time", "y", "x")
    fine = mask_nodata(fine.chunk(time=1, y=128 * scale, x=128 * scale), bands)
    low, high = (xr.DataArray(limit, dims="time") for limit in compute_date_ranges(fine).compute().T)
    if stretch or guess_white(float(high.max())) != 1:
        fine = (fine - low) / (high - low).where(high > low, 1)
    grid = Grid.of(fine).coarser(scale)

    def coarsen(band: da.Array) -> Any:
        if not grid.is_sentinel2:
            return da.coarsen(np.mean, band, {1: scale, 2: scale})
        depth = {0: 0, 1: SUBPIXEL_REACH_PX * scale, 2: SUBPIXEL_REACH_PX * scale}
        wide = da.overlap.overlap(band, depth, "reflect")
        chunks = [wide.chunks[0], *([size // scale for size in axis] for axis in wide.chunks[1:])]
        seen = wide.map_blocks(degrade, scale, chunks=tuple(map(tuple, chunks)), meta=np.empty((0, 0, 0), np.float32))
        return da.overlap.trim_internal(seen, {0: 0, 1: SUBPIXEL_REACH_PX, 2: SUBPIXEL_REACH_PX}, "reflect")

    cube = xr.Dataset({name: (band.dims, coarsen(band.data)) for name, band in fine.items()}, {"time": fine["time"]})
    return grid.label(cube), fine


class MaskedPairSource(PairSource):
    """Also each date's revisits beside every other date's fine image, where the two fine images agree."""

    def __init__(self, cube: xr.Dataset | xr.DataArray, archive: xr.Dataset | xr.DataArray, settings: Settings) -> None:
        super().__init__(cube, archive, settings)
        self.shares: dict[tuple[int, int], float] = {}

    def check(self) -> None:
        super().check()
        if self.dates - len(self.held_out) < 2:
            raise InputError(
                "masked_pairs=True needs high-resolution images of two dates or more, beside any year held out."
            )

    def list_date_pairs(self) -> list[DatePair]:
        used = [step for step in range(self.dates) if step not in self.held_out]
        dates = self.archive[self.bands].isel(time=used).assign_coords(time=used)
        self._stretches = dict(zip(used, compute_date_ranges(dates).compute(), strict=True))
        pairs = stable_mask(dates, align=self.settings.align)["stable_share"].compute()
        self.shares = {(int(pair["first"]), int(pair["second"])): float(pair) for pair in pairs}
        stable = [pair for pair, share in self.shares.items() if share > _MIN_STABLE_SHARE]
        return [*super().list_date_pairs(), *(DatePair(*way) for pair in stable for way in (pair, pair[::-1]))]

    def report(self) -> dict[str, Any]:
        days = np.datetime_as_string(self.archive["time"].values, "D")
        return {"stable_shares": {f"{days[a]}/{days[b]}": round(share, 4) for (a, b), share in self.shares.items()}}

    def _make_cutter(self, step: DatePair, window: Window, fine: Image) -> TileCutter:
        cut = super()._make_cutter(step, window, fine)
        if step.input == step.truth:
            return cut
        own = self.read_fine(step.input, window)
        return lambda part: self._mask_unstable(cut(part), own[:, *scale_window(part, self.scale)], step)

    def _mask_unstable(self, tile: TrainingTile | str, own: Image, step: DatePair) -> TrainingTile | str:
        if isinstance(tile, str) or tile.registered is None:
            return tile
        if (registered := self.coregister(own, tile.arrays["frames"][0])) is None:
            return "no match between the images"
        first, second = (
            stretch_to_unit(image, self._stretches[date])
            for image, date in [(registered[0], step.input), (tile.registered, step.truth)]
        )
        stable, _ = StabilityTest(self.bands).find_stable(first, second)
        share: NDArray[Any] = stable.reshape(len(tile.known), self.scale, -1, self.scale).mean((1, 3))
        frames, truth = tile.arrays["frames"], tile.arrays["truth"]
        if self.settings.blank_unstable:
            arrays = {"frames": frames * (share >= 0.5), "truth": truth * stable}
        else:
            arrays = {"frames": frames, "truth": np.where(stable, truth, np.nan)}
        return tile._replace(known=share * tile.known, arrays=arrays, needed=_MIN_STABLE_SHARE)
