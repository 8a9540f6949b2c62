"""Sub-pixel shifts by masked cross-correlation of fine detail, for batches of (image, band, y, x) on any device."""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from cubesr.imaging.batches import take, upload, upload_masks
from cubesr.imaging.morphology import Mask, erode
from cubesr.imaging.resample import Shift, lanczos
from cubesr.sensors import RGB

# Level-2A revisits agree within about 1.2 pixels, and cloudy ones can be worse.
MAX_SHIFT_PX = 3
_MIN_PIXELS = 100
_MIN_CORRELATION = 0.15
# Frequencies near Nyquist, in cycles a pixel, are aliased and do not move with the ground.
_LOW_PASS = 0.31
_SINC_LOBES = 6
_LAGS = np.arange(-MAX_SHIFT_PX - _SINC_LOBES, MAX_SHIFT_PX + _SINC_LOBES + 1)
# The peak is sought among these shifts, and then at these distances from the best.
_ROUGH, _FINE = 0.25 * np.arange(-4 * MAX_SHIFT_PX - 2, 4 * MAX_SHIFT_PX + 3), 0.01 * np.arange(-16, 17)


def find_shifts(
    images: Tensor, clear: Sequence[Mask], pairs: Sequence[tuple[int, int]], bands: Sequence[str]
) -> list[Shift | None]:
    """For each pair of a reference and a moving image, the latter's shift; None without a sure match."""
    items = sorted({item for pair in pairs for item in pair})
    usable = [erode(clear[item], 2)[1:-1, 1:-1] for item in items]
    counts = np.array([max(np.count_nonzero(mask), 1) for mask in usable])
    if not items or counts.max() < _MIN_PIXELS:
        return [None] * len(pairs)
    references, moving = ([items.index(item) for item in side] for side in zip(*pairs, strict=True))
    detail = _extract_detail(take(images, items), usable, counts, bands)
    low_pass, along_y, along_x = _plan_spectra(*detail.shape[2:], images.device)
    spectra = torch.fft.rfft2(detail)
    norms = torch.linalg.vector_norm(torch.view_as_real(spectra).mul_(low_pass).flatten(1), dim=1)
    cross = take(spectra, moving) * take(spectra, references if len(set(references)) > 1 else references[:1]).conj()
    cross = cross[:, 0] if cross.shape[1] == 1 else cross[:, 0].add_(cross[:, 1])
    heights, *peaks = _find_peaks((along_y @ cross @ along_x).real)
    heights /= 2 * take(norms, references) * take(norms, moving)
    shifts: list[Shift | None] = []
    for one, other, (height, *peak) in zip(references, moving, torch.stack([heights, *peaks], 1).tolist(), strict=True):
        shared = counts[other] if counts[one] == usable[one].size else np.count_nonzero(usable[one] & usable[other])
        y, x = round(peak[0], 2), round(peak[1], 2)
        # Unrelated images correlate by about 1 / sqrt(pixels).
        needed = max(_MIN_CORRELATION * shared, 6 * np.sqrt(shared)) / np.sqrt(counts[one] * counts[other])
        is_sure = shared >= _MIN_PIXELS and height > needed and max(abs(y), abs(x)) <= MAX_SHIFT_PX + 0.5
        shifts.append((y, x) if is_sure else None)
    return shifts


def _extract_detail(images: Tensor, usable: Sequence[Mask], counts: np.ndarray, bands: Sequence[str]) -> Tensor:
    """The Laplacian, limited so that no cloud or glint outvotes the ground, and padded for the FFT.

    The visible bands and the others are summed apart, since vegetation's edges would cancel in one sum.
    """
    groups = [[n for n, band in enumerate(bands) if (band in RGB) == visible] for visible in (True, False)]
    groups, (count, _, height, width) = [group for group in groups if group], images.shape
    shape = (fft.next_fast_len(max(size, len(_LAGS)), real=True) for size in (height, width))
    padded = images.new_zeros(count, len(groups), *shape)
    detail = padded[..., : height - 2, : width - 2]
    for laplacian, (first, *others) in zip(detail.unbind(1), groups, strict=True):
        plane = sum((images[:, band] for band in others), images[:, first])
        torch.add(plane[:, :-2, 1:-1], plane[:, 2:, 1:-1], out=laplacian)
        laplacian.add_(plane[:, 1:-1, :-2] + plane[:, 1:-1, 2:]).sub_(plane[:, 1:-1, 1:-1], alpha=4)
    if counts.min() < usable[0].size:
        detail.mul_(upload_masks(usable, images.device))
    mean = padded.abs().sum((2, 3), keepdim=True) / upload(counts.astype(np.float32), images.device).view(-1, 1, 1, 1)
    return padded.mul_(2 / (3 * mean + 1e-5)).sigmoid_().sub_(0.5)  # half of tanh, in a third of its time


@lru_cache(maxsize=32)
def _plan_spectra(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The low-pass filter, and the matrices of an inverse FFT that gives only ``_LAGS``."""
    rows, columns = fft.fftfreq(height), fft.rfftfreq(width)
    low_pass = np.exp(-0.5 * (rows[:, None] ** 2 + columns**2) / _LOW_PASS**2)[..., None].repeat(2, -1)
    along_y = np.exp(2j * np.pi * np.outer(_LAGS, rows))
    along_x = np.exp(2j * np.pi * np.outer(columns, _LAGS)) * (1 + (columns[:, None] % 0.5 > 0))
    return (
        upload(low_pass.astype("f4"), device),
        upload(along_y.astype("c8"), device),
        upload(along_x.astype("c8"), device),
    )


@cache
def _tabulate_shifts(device: torch.device) -> tuple[Tensor, Tensor]:
    """The (rough, fine) shifts, and the weights that interpolate ``_LAGS`` at each."""
    shifts = _ROUGH[:, None] + _FINE
    return upload(shifts.astype("f4"), device), upload(lanczos(shifts[..., None] - _LAGS, _SINC_LOBES), device)


def _find_peaks(correlations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The height, row and column of the highest point of each (lag, lag) surface."""
    shifts, weights = _tabulate_shifts(correlations.device)
    rough = weights[:, len(_FINE) // 2]
    at = (rough @ correlations @ rough.T).flatten(1).argmax(1)
    y, x = at // len(_ROUGH), at % len(_ROUGH)
    heights, at = (weights[y] @ correlations @ weights[x].mT).flatten(1).max(1)
    return heights, shifts[y, at // len(_FINE)], shifts[x, at % len(_FINE)]
