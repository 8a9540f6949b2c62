"""The scores by name: what each needs and means."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from cubesr.errors import InputError
from cubesr.metrics.scene import RGB


class Metric(NamedTuple):
    meaning: str
    needs: tuple[str, ...]
    per_band: bool = False


_REFERENCE, _CUBE, _BOTH = ("reference",), ("cube",), ("reference", "cube")
FIDELITY = {
    "psnr": Metric("peak signal-to-noise ratio, in dB", _REFERENCE, per_band=True),
    "ssim": Metric("structural similarity", _REFERENCE, per_band=True),
    "mse": Metric("mean squared error", _REFERENCE, per_band=True),
    "sam": Metric("mean spectral angle, in degrees", _REFERENCE),
}
CONSISTENCY = {
    "reflectance": Metric("mean absolute difference of the reduced image from the input", _CUBE, per_band=True),
    "spectral": Metric("mean spectral angle between the reduced image and the input, in degrees", _CUBE),
    "spatial": Metric("shift between the reduced image and the input, in coarse pixels", _CUBE),
}
CORRECTNESS = {
    "synthesis": Metric("mean absolute detail added to the input", _BOTH, per_band=True),
    "hallucination": Metric("share of detail that is in neither the input nor the reference", _BOTH),
    "omission": Metric("share of detail that stayed as in the input", _BOTH),
    "improvement": Metric("share of detail that came closer to the reference", _BOTH),
}
METRICS = {
    **FIDELITY,
    "lpips": Metric("learned perceptual distance, on VGG-16", _REFERENCE),
    "inconsistency": Metric("mean absolute difference from the input, as the sensor sees it", _CUBE, per_band=True),
    **CONSISTENCY,
    **CORRECTNESS,
}
_GROUPS = {"all": list(METRICS), "opensr": [*CONSISTENCY, *CORRECTNESS]}
_DEFAULT = [*FIDELITY, "inconsistency"]


def chosen(metrics: str | Iterable[str] | None, given: Collection[str], bands: Collection[str]) -> list[str]:
    """The names asked for. A group stands for those of its scores that the ``given`` inputs allow."""
    allowed = [name for name, metric in METRICS.items() if set(metric.needs) <= set(given)]
    if metrics is None:
        return [name for name in _DEFAULT if name in allowed]
    wanted: set[str] = set()
    for asked in metrics if isinstance(metrics, Iterable) and not isinstance(metrics, str) else [metrics]:
        if (name := str(asked).strip().lower()) not in (*METRICS, *_GROUPS):
            raise InputError(f"The metric {asked!r} is unknown. Choose from {[*METRICS, *_GROUPS]}.")
        members = _GROUPS.get(name, [name])
        if not (possible := set(members) & set(allowed)):
            lacking = " and ".join(f"{need}=" for need in METRICS[members[0]].needs if need not in given)
            raise InputError(f"{name!r} needs {lacking}: cube is the coarse input, reference a true sharp image.")
        wanted |= possible - {"lpips"} if name == "all" and not set(RGB) <= set(bands) else possible
    if not wanted:
        raise InputError(f"metrics={metrics!r} is empty. Leave it out, or choose from {[*METRICS, *_GROUPS]}.")
    return [name for name in METRICS if name in wanted]
