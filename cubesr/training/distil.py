"""Knowledge distillation: a slow network teaches a fast one.

Most of the truth's finest detail cannot be told from the input, so its gradients are mostly noise. A teacher's
estimate of that detail has the same mean and little noise, and a student learns from it in far fewer steps.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.errors import ModelError
from cubesr.imaging.filters import resize
from cubesr.nn.compact import Compact
from cubesr.nn.network import Network
from cubesr.nn.sen4x import Sen4x
from cubesr.training.losses import Sample
from cubesr.training.prune import set_kernels, sum_normal_equations
from cubesr.training.simulator.sensor import PSF_SIGMA_PX, Acquisition


@dataclass(frozen=True)
class Teacher:
    network: Network  # trained for optics no sharper than PSF_SIGMA_PX
    truth_share: float = 0.15  # of the detail finer than the sensor's pixels

    @torch.no_grad()
    def relabel(self, scene: Sample, optics: Acquisition) -> Tensor:
        """The truth down to the sensor's pixel size, and mostly the teacher's estimate below it.

        Unlike its student, the teacher is told the optics: its input is softened to those that it knows.
        """
        excess = (torch.tensor(PSF_SIGMA_PX)[:, None] ** 2 - optics.sigmas_px**2).clamp(min=0) * (optics.warp is None)
        frames, side = scene.frames, scene.frames.shape[-1]
        frames = F.pad(frames, (0, -side % self.network.size_multiple) * 2, mode="reflect")
        for axis, variance in zip((-2, -1), excess.T[..., None, None], strict=True):
            frames = frames + variance / 2 * (frames.roll(1, axis) + frames.roll(-1, axis) - 2 * frames)
        height, width = scene.truth.shape[-2:]
        estimate = self.network(frames[None])[0, :, :height, :width]
        missed = scene.truth - estimate
        coarse = F.interpolate(missed[None], side, mode="bicubic", antialias=True)[0]
        return estimate + resize(coarse, (height, width)).lerp(missed, self.truth_share)


@torch.no_grad()
def copy_teacher(student: Any, teacher: Any, frames: Tensor) -> None:
    """Start a student from a teacher of the same widths, less its attention and layer norms.

    Layer by layer, each convolution is fitted by least squares to the teacher's output on ``frames``, from what the
    student's earlier layers give. So it makes up for part of what is left out (He et al. 2017).
    """
    if not (isinstance(student, Compact) and isinstance(teacher, Sen4x)) or not (
        student.fusion and teacher.fusion and student.error and teacher.error
    ):
        raise ModelError("The teacher must be a 'sen4x-teacher', and the student a 'sen4x'.")
    fusion, (first, _, second, _) = student.fusion, teacher.fusion.update
    copies = [(fusion.embed, teacher.shallow), (fusion.first, first), (fusion.second, second)]
    for own, model in [*copies, (fusion.merge, teacher.fusion.merge[0]), (student.error, teacher.error)]:
        own.load_state_dict(model.state_dict())
    models: dict[nn.Module, nn.Module] = {student.embed: teacher.embed_norm, student.head: teacher.head}
    blocks: list[tuple[Any, Any]] = list(zip(student.blocks, teacher.blocks, strict=True))
    for own, model in blocks:
        own.widen.weight.copy_(model.layers[0].mlp[0].weight[..., None, None])
        own.widen.bias.copy_(model.layers[0].mlp[0].bias)
        models |= {own.narrow: model.layers, **dict(zip(own.convs, [*model.convs[:-1], model], strict=True))}
    last = blocks[-1][0].convs[-1]
    models[last] = teacher.blocks_norm  # the teacher's last block dwarfs its skip connection, and is normalised

    wanted: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, _: object, output: Tensor) -> None:
        tokens = isinstance(layer, nn.LayerNorm) or any(layer is model.layers for _, model in blocks)
        wanted[layer] = (output.permute(0, 3, 1, 2) if tokens else output).clone()

    def fit(conv: Any, inputs: tuple[Tensor, ...]) -> None:
        output = wanted[models[conv]]
        output = 1.5 * output if conv is last else output - sum(inputs[1:])
        set_kernels(conv, torch.linalg.solve(*sum_normal_equations(inputs[0], output, conv.kernel_size[0], 1e-3)))

    with ExitStack() as hooks:
        for own, model in models.items():
            hooks.enter_context(model.register_forward_hook(record))
            hooks.enter_context(own.register_forward_pre_hook(fit))
        teacher.predict(frames)
        student.predict(frames)
    for own, _ in blocks:
        _equalise(own.convs)
        _equalise([own.widen, own.narrow])


def _equalise(chain: Sequence[Any]) -> None:
    """Give convolutions with ReLUs between them weights of one size, so that one learning rate suits all."""
    spreads = torch.stack([conv.weight.std() for conv in chain])
    factors = spreads.log().mean().exp() / spreads
    for conv, factor, so_far in zip(chain, factors, factors.cumprod(0), strict=True):
        conv.weight.mul_(factor)
        conv.bias.mul_(so_far)
