"""Detecting and undoing a warp by nearest neighbour from a known grid.

Such a warp moves each pixel by up to half a pixel. The displacement is a sawtooth, and where it jumps the image has a
seam: a repeated row or column, a missing one, or a step along it. An interpolating kernel leaves no seams.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from cubesr.imaging import Image
from cubesr.imaging.warp import Positions, find_nearest_pixels, round_positions

Plane = NDArray[np.float32]
_MOST_SEAM_PAIRS = 1000  # along each axis
# A pair's mean agreement with each kind of seam, in Sentinel-2, and its variance. Without a seam, the mean is 0.
_AT_GAP, _AT_STEP, _AT_REPEAT, _AGREEMENT_VARIANCE = 0.2, 0.45, 0.8, 0.8
# Log odds of nearest neighbour from a pair that should repeat one pixel, if it does and if it does not.
_REPEATED, _NOT_REPEATED = 2, -2.5
# Power of the gradient near Nyquist over that at a third of a cycle a pixel. It is 0.15 to 0.5 in Level-2A, and up
# to 0.75 over water. Interpolating halfway between pixels takes it to 0.05, and block means of finer pixels have 0.9.
_SMOOTHED_RATIO, _SHARPER_RATIO = 0.125, 0.8
_BIHARMONIC = np.array([[0, 0, 1, 0, 0], [0, 2, -8, 2, 0], [1, -8, 20, -8, 1], [0, 2, -8, 2, 0], [0, 0, 1, 0, 0]])
_FILL_STEPS, _FILL_RATE = 16, 0.035


class Seams:
    """The pairs of neighbouring pixels that a seam divides, if they were taken from the cells at ``positions``."""

    def __init__(self, positions: Positions, jacobian: NDArray[np.float64]) -> None:
        displacement = (round_positions(positions) - positions).astype(np.float32)
        along_axes = (_find_pairs(displacement, jacobian, axis) for axis in (0, 1))
        self._taps, self._jumps, self._repeats, self._means = (
            np.concatenate(parts, -1) for parts in zip(*along_axes, strict=True)
        )

    def weigh_evidence(self, plane: Plane) -> float:
        """The log odds that ``plane``, with NaN for no-data, has these seams. 0 if nothing tells.

        A seam adds the jump times the gradient to the third difference across it.
        """
        line, before, after = plane.take(self._taps)
        steps, sideways = np.diff(line, 3, 0), (after - before) / 4
        expected = self._jumps[0] * (line[3:] - line[:-3]) / 3 + self._jumps[1] * (sideways[1:4] + sideways[2:5])
        agreements = 2 * steps * expected / (steps**2 + expected**2 + 1e-12)
        # The pairs before and after cancel what texture alone gives.
        agreement = agreements[1] - (agreements[0] + agreements[2]) / 2
        telling, differs = np.abs(agreement) > 0, np.diff(line[1:5], 1, 0) != 0
        odds = np.sum(self._means * (agreement - self._means / 2), where=telling) / _AGREEMENT_VARIANCE
        isolated = telling & self._repeats & differs[0] & differs[2]
        return float(odds + np.where(differs[1, isolated], _NOT_REPEATED, _REPEATED).sum())


def _find_pairs(
    displacement: NDArray[np.float32], jacobian: NDArray[np.float64], axis: int
) -> tuple[NDArray[Any], ...]:
    """The pairs along ``axis`` between which the displacement jumps.

    For each: the flat indices of 3 lines of 6 pixels around it; the displacement's third difference, along and across
    them; whether it repeats a pixel; and its mean agreement.
    """
    (_, height, width), flat = displacement.shape, displacement.reshape(2, -1)
    along, across = (1, width) if axis else (width, 1)
    pixels = np.flatnonzero(np.maximum(*np.abs(flat[:, along:] - flat[:, :-along])) > 0.45)
    rows, columns = np.divmod(pixels, width)
    pixels = pixels[(rows >= 2) & (rows < height - 3) & (columns >= 2) & (columns < width - 3)]
    pixels = pixels[np.linspace(0, len(pixels) - 1, min(len(pixels), _MOST_SEAM_PAIRS)).astype(int)]
    line = pixels + along * np.arange(-2, 4)[:, None]
    before, first, second, after = flat[:, line[1:5]].swapaxes(0, 1)
    jumps = (np.linalg.inv(jacobian) @ (after - 3 * second + 3 * first - before))[[axis, 1 - axis]]
    repeats = np.abs(second - first + jacobian[:, [axis]]).max(0) < 0.5
    is_gap = ~repeats & (abs(jacobian[axis, axis]) > 0.9)
    means = np.select([np.abs(jumps[1]) > np.abs(jumps[0]), is_gap], [_AT_STEP, _AT_GAP], _AT_REPEAT)
    return np.stack([line, line - across, line + across]), jumps.astype(np.float32), repeats, means


def is_smoothed(plane: Plane, axis: int) -> bool:
    """Whether most lines along ``axis`` lack Sentinel-2's finest detail, as after interpolation."""
    top, middle = _measure_fine_power(plane, axis)
    return bool(2 * np.count_nonzero(top < _SMOOTHED_RATIO * middle) > np.count_nonzero(middle))


def is_sharper(plane: Plane) -> bool:
    """Whether both axes have more of the finest detail than Sentinel-2's optics pass."""
    powers = (_measure_fine_power(plane, axis) for axis in (0, 1))
    return all(top.sum() > _SHARPER_RATIO * middle.sum() for top, middle in powers)


def _measure_fine_power(plane: Plane, axis: int) -> tuple[Plane, Plane]:
    """Of each line's gradient: near Nyquist, and at a third of a cycle a pixel."""
    power, cycles = _compute_gradient_spectra(plane, axis)
    return power[:, cycles > 0.45].mean(1), power[:, (cycles > 0.3) & (cycles < 0.38)].mean(1)


def measure_detail_above(plane: Plane, axis: int, limit: float) -> float:
    """The share of the gradient's power along ``axis`` that lies above ``limit`` cycles a pixel."""
    power, cycles = _compute_gradient_spectra(plane, axis)
    return float(power[:, cycles > limit].sum() / (power.sum() + 1e-20))


def _compute_gradient_spectra(plane: Plane, axis: int) -> tuple[Plane, NDArray[np.float64]]:
    lines = np.nan_to_num(np.diff(np.moveaxis(plane, axis, -1)))
    return np.abs(fft.rfft(lines * np.hanning(lines.shape[1]))) ** 2, fft.rfftfreq(lines.shape[1])


class Unwarp:
    """Puts the pixels of a warp back into the source cells that they were taken from.

    ``forward`` has the positions of its pixels in the source, and ``backward`` those of the source's pixels in it.
    """

    def __init__(self, forward: Positions, backward: Positions) -> None:
        self._shape, shape = backward.shape[1:], forward.shape[1:]
        cells = find_nearest_pixels(forward, self._shape).ravel()
        # Of several pixels in a cell, the nearest to its centre is the least likely to be from the next one.
        self._pixels = find_nearest_pixels(backward, shape).ravel()
        strays = np.flatnonzero(cells[self._pixels[cells]] != cells)
        self._pixels[cells[strays]] = strays
        inside = ((backward > 0) & (backward < np.reshape(shape, (2, 1, 1)) - 1)).all(0).ravel()
        known = cells[self._pixels] == np.arange(inside.size)
        self._covered, self._lost = known | inside, np.flatnonzero(inside & ~known)
        rows, columns = np.nonzero(_BIHARMONIC)
        self._around = self._lost + ((rows - 2) * self._shape[1] + columns - 2)[:, None]

    def take(self, layer: NDArray[Any]) -> NDArray[Any]:
        """Of a (y, x) mask or classes. Cells that the warp skipped take the nearest pixel, and those beyond it 0."""
        return np.where(self._covered, layer.take(self._pixels), layer.dtype.type(0)).reshape(self._shape)

    def restore(self, image: Image) -> Image:
        """Of (band, y, x). Cells that the warp skipped are interpolated, by least curvature."""
        source = image.reshape(len(image), -1).take(self._pixels, 1)
        stencil = (_FILL_RATE * _BIHARMONIC[_BIHARMONIC != 0]).astype(np.float32)
        for _ in range(_FILL_STEPS):
            source[:, self._lost] -= stencil @ source.take(self._around, 1, mode="clip")
        return source.reshape(-1, *self._shape)
