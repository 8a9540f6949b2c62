"""A loss for maps: a frozen segmenter is to read the upscaled image as it reads the sharp one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from cubesr.core.radiometry import BRIGHTEST_GROUND
from cubesr.errors import ModelError
from cubesr.models import Checkpoint
from cubesr.training.losses import BatchErrors, TextureLoss

# Matching the amount of texture is what carries over to other segmenters than the one in the loss.
_TEXTURE_WEIGHT = 4.0


class TaskLoss(TextureLoss):
    """Adds the Kullback-Leibler divergence between the segmenter's class probabilities for truth and output."""

    def __init__(self, segmenter: Checkpoint, bands: Sequence[str]) -> None:
        super().__init__(_TEXTURE_WEIGHT)
        spec = segmenter.spec
        if not spec.classes:
            raise ModelError(f"{segmenter.name} is no land-cover network. Use one of a report's segmenters.")
        if not set(spec.bands) <= set(bands) or spec.config["level"] > BRIGHTEST_GROUND:
            raise ModelError(
                f"The segmenter learnt {spec.bands} at values around {spec.config['level']:.3g}, and training gives "
                f"{list(bands)} in reflectance. Use one of the segmenters of cubesr.landcover.compare's report."
            )
        self._bands = [bands.index(band) for band in spec.bands]
        # In a list, so that it stays out of the saved state.
        self._segmenter = [segmenter.load().requires_grad_(False)]

    def forward(self, errors: BatchErrors, done: float) -> Tensor:
        known = errors.known.all(1)
        # Where there is no truth, both images show the output.
        truth = torch.where(errors.known, errors.truth, errors.output.detach())
        wanted, found = self._classify(truth), self._classify(truth + errors.error)
        divergence = F.kl_div(found, wanted, reduction="none", log_target=True).sum(1)
        return super().forward(errors, done) + (divergence * known).sum() / known.sum().clamp(min=1)

    def _classify(self, image: Tensor) -> Tensor:
        """Log-probabilities, as (batch, class, y, x)."""
        segmenter = self._segmenter[0].to(image.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        side = image.shape[-1]
        padded = F.pad(image[:, self._bands], (0, -side % segmenter.size_multiple) * 2, "reflect")
        logits: Tensor = segmenter(padded[:, None])
        return logits[..., :side, :side].log_softmax(1)
