"""The passes that one date's scores need, and their results as labelled arrays."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from cubesr.core.grid import Window, full_window
from cubesr.metrics.fidelity import fidelity
from cubesr.metrics.metrics import CONSISTENCY, CORRECTNESS, FIDELITY, METRICS
from cubesr.metrics.passes import Parts, Value, picked, then
from cubesr.metrics.scene import HIDDEN, Scene
from cubesr.metrics.units import Range

_BESIDE = {
    "pixels": "pixels compared with the reference",
    "coarse_pixels": "pixels of the cube compared with the image",
    "shift_y": "rows by which the reference showed the ground further on",
    "shift_x": "columns by which the reference showed the ground further on",
}


@dataclass(frozen=True)
class Job:
    metrics: list[str]
    data_range: float | None
    align: bool
    harmonise: bool

    def scores(self, image: Scene, reference: Scene | None, coarse: tuple[Scene, Window] | None) -> xr.Dataset:
        """``coarse`` comes with the image's pixels in it. Only the passes that need torch import it."""
        found: dict[str, Value] = {}
        picture = None
        if reference is not None and self._wants("reference"):
            ranged = self.data_range is not None or {"psnr", "ssim", "lpips"} & set(self.metrics)
            white = Range.of(self.data_range, image, image if self.harmonise else reference) if ranged else Range(1)
            if self.align or self.harmonise:
                from cubesr.metrics.reference import brought

                if coarse is not None:
                    image, reference = image.part(coarse[1]), reference.part(coarse[1])
                    coarse = coarse[0], full_window(image.shape)
                onto = image if coarse is None else coarse[0].unmasked(HIDDEN)
                reference, shift = brought(reference, onto, self.align, self.harmonise)
                found |= dict.fromkeys(["shift_y", "shift_x"] * self.align, shift)
            found |= dict.fromkeys([*FIDELITY, "pixels"], fidelity(image, reference, white, self.metrics))
            if "lpips" in self.metrics:
                from cubesr.metrics.perceptual import perceptual

                found["lpips"] = then(_checked, perceptual(image, reference, white.value), found["pixels"])
        if coarse is not None and self._wants("cube"):
            from cubesr.metrics.agreement import agreement
            from cubesr.metrics.opensr import consistency, correctness

            low, window = coarse
            agreed, picture = agreement(image.part(window), low)
            found |= dict.fromkeys(["inconsistency", "coarse_pixels"], agreed)
            if set(CONSISTENCY) & set(self.metrics):
                found |= dict.fromkeys(CONSISTENCY, then(_checked, consistency(image.part(window), low), agreed))
            if reference is not None and set(CORRECTNESS) & set(self.metrics):
                correct = correctness(image.part(window), reference.part(window), low)
                found |= dict.fromkeys(CORRECTNESS, then(_checked, correct, agreed, found["pixels"]))
        scores = self._labelled(found, len(image.bands))
        if "inconsistency" in self.metrics:
            scores["inconsistency_map"] = ("y", "x"), picture, scores["inconsistency"].attrs
        return scores

    def _wants(self, need: str) -> bool:
        return any(need in METRICS[name].needs for name in self.metrics)

    def _labelled(self, found: dict[str, Value], bands: int) -> xr.Dataset:
        scores = {}
        for name, meaning in ({name: METRICS[name].meaning for name in self.metrics} | _BESIDE).items():
            if name in found:
                dtype = np.int64 if name.endswith("pixels") else np.float64
                scores[name] = xr.Variable((), picked(found[name], name, None, dtype), {"long_name": meaning})
        for name in self.metrics:
            if METRICS[name].per_band:
                values = picked(found[name], f"band_{name}", bands, np.float64)
                scores[f"band_{name}"] = xr.Variable("band", values, scores[name].attrs)
        return xr.Dataset(scores)


def _checked(scores: Parts, *_: Parts) -> Parts:
    """Scores, once the passes that check their inputs' units have run."""
    return scores
