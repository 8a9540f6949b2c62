"""Static 8-bit quantisation of convolutions, which doubles their speed on an x86 CPU.

A network declares an ``Encoding`` for each tensor that passes between its convolutions. In floating point they do
nothing. After ``use_int8`` those tensors are bytes. Their ranges are fixed by ``calibrate`` and saved with the weights,
so a pixel's value does not depend on what else is in its tile.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Without VNNI, the CPU adds two products of 8-bit values in 16 bits, which weights of 7 bits cannot overflow.
MAX_WEIGHT = 63
_SIGNED_ZERO = 128


class Encoding(nn.Module):
    """How each channel of (batch, channel, y, x) is held in a byte. The channels may come several times over."""

    step: Tensor  # the value of one count; zero unless the present weights are calibrated

    def __init__(self, channels: int, *, signed: bool = True) -> None:
        super().__init__()
        self.zero, self.active = _SIGNED_ZERO * signed, False
        self.register_buffer("step", torch.zeros(channels))

    def forward(self, values: Tensor) -> Tensor:
        if not self.active:
            if values.requires_grad:  # the weights may be about to change
                self.step.zero_()
            return values
        gain = (1 / self.step).repeat(values.shape[1] // len(self.step))[:, None, None]
        return torch.addcmul(torch.full_like(gain, self.zero + 0.5), values, gain).clamp_(0, 255).int().byte()  # faster

    def decode(self, values: Tensor) -> Tensor:
        return values.float().sub_(self.zero).mul_(self.step[:, None, None]) if self.active else values

    def add(self, first: Tensor, second: Tensor) -> Tensor:
        """The sum of two tensors in this encoding."""
        if not self.active:
            return self(first + second)  # type: ignore[no-any-return]
        return first.short().add_(second).sub_(self.zero).clamp_(0, 255).byte()


def _join_steps(encodings: Sequence[Encoding]) -> Tensor:
    return torch.cat([encoding.step for encoding in encodings])


def _round_kernels(weight: Tensor) -> Tensor:
    """Round so that each kernel's sum is kept too, since neighbouring pixels are alike (Guo et al. 2022)."""
    taps = weight.flatten(2)
    remainders = taps - taps.floor()
    rounded_up = remainders.argsort(-1, descending=True).argsort(-1) < remainders.sum(-1, keepdim=True).round()
    return (taps.floor() + rounded_up).clamp(-MAX_WEIGHT, MAX_WEIGHT).to(torch.int8).reshape(weight.shape).contiguous()


class Conv(nn.Conv2d):
    """A convolution that keeps the image's size, then an optional skip connection, and a ReLU if it writes unsigned.

    ``reads`` and ``writes`` are the encodings of its channels, in order. With ``writes`` a number of channels, the
    output is in floating point. ``skip`` is in the encoding that is written, and may be overwritten. ``leak`` adds
    a leaky ReLU with a slope of 1 / ``leak``, a power of two, which a bit shift can do.
    """

    def __init__(
        self, reads: Sequence[Encoding], writes: Sequence[Encoding] | int, size: int = 3, *, leak: int = 0
    ) -> None:
        encoded = () if isinstance(writes, int) else tuple(writes)
        outputs = writes if isinstance(writes, int) else len(_join_steps(encoded))
        super().__init__(len(_join_steps(reads)), outputs, size, padding=size // 2)
        self.reads, self.writes = tuple(reads), encoded  # in tuples, so that they are saved once, by their owner
        self.relu, self.leak = bool(encoded) and not encoded[0].zero, leak
        self._packed: tuple[Tensor, Tensor, Tensor, Tensor] | None = None

    def forward(self, image: Tensor, skip: Tensor | None = None) -> Tensor:  # type: ignore[override]
        if self._packed is not None:
            output = self._forward_int8(image, skip, *self._packed)
            if self.leak:
                leaked = (
                    (output + self.leak // 2)
                    .bitwise_right_shift_(self.leak.bit_length() - 1)
                    .add_(_SIGNED_ZERO - _SIGNED_ZERO // self.leak)
                )
                torch.maximum(output, leaked, out=output)
            return output
        output = super().forward(image)
        output = output if skip is None else output.add_(skip)
        output = F.relu_(output) if self.relu else output
        output = F.leaky_relu_(output, 1 / self.leak) if self.leak else output
        return self.writes[0](output) if self.writes else output

    @property
    def input_steps(self) -> Tensor:
        return _join_steps(self.reads)

    def measure_steps(self) -> Tensor:
        """For each output, the value of one count of weight times one count of input."""
        return (self.weight.detach() * self.input_steps[:, None, None]).abs().amax((1, 2, 3)).clamp(
            min=1e-12
        ) / MAX_WEIGHT

    def pack(self) -> None:
        """Fold the steps of both encodings into the weights, so that oneDNN sees steps of 1."""
        assert self.bias is not None
        weight, step = self.weight.detach() * self.input_steps[:, None, None], self.measure_steps()
        unit = _join_steps(self.writes) if self.writes else 1
        counts = _round_kernels(weight / step[:, None, None, None])
        packed = torch.ops.onednn.qconv_prepack(counts, step / unit, 1.0, self.reads[0].zero, *self._geometry, None)
        self._packed = packed, step / unit, torch.zeros_like(step, dtype=torch.long), self.bias.detach() / unit

    @property
    def _geometry(self) -> tuple[object, ...]:
        return self.stride, self.padding, self.dilation, self.groups

    def _forward_int8(
        self, image: Tensor, skip: Tensor | None, packed: Tensor, step: Tensor, zeros: Tensor, bias: Tensor
    ) -> Tensor:
        zero, dtype = (self.writes[0].zero, None) if self.writes else (0, torch.float32)
        inputs, options = (image, 1.0, self.reads[0].zero, packed, step, zeros), (*self._geometry, 1.0, zero, dtype)
        activation: tuple[str, list[float], str] = ("relu" if self.relu else "none", [], "")
        convolve = torch.ops.onednn.qconv2d_pointwise
        if skip is None:
            return convolve(*inputs, bias, *options, *activation)  # type: ignore[no-any-return]
        skip = skip.contiguous(memory_format=torch.channels_last)
        return convolve.binary(*inputs, skip, bias, *options, 1.0, zero, "sum", 1.0, *activation)  # type: ignore[no-any-return]


def list_encodings(network: nn.Module) -> list[Encoding]:
    return [module for module in network.modules() if isinstance(module, Encoding)]


def is_calibrated(network: nn.Module) -> bool:
    return bool(encodings := list_encodings(network)) and all(encoding.step.all() for encoding in encodings)


def forget_calibration(network: nn.Module) -> None:
    for encoding in list_encodings(network):
        encoding.step.zero_()


@torch.no_grad()
def calibrate(network: nn.Module, run: Callable[[], object]) -> None:
    """Give each channel the range of what passes while ``run`` uses the network. Clipping would cut off glints."""

    def widen(encoding: Encoding, _: object, values: Tensor) -> None:
        peaks = values.abs().amax((0, 2, 3)).view(-1, len(encoding.step)).amax(0).float()
        peaks.clamp_(min=1e-3 * float(peaks.max()) + 1e-6)
        encoding.step.clamp_(min=peaks / (255 - encoding.zero))

    forget_calibration(network)
    with ExitStack() as hooks:
        for encoding in list_encodings(network):
            hooks.enter_context(encoding.register_forward_hook(widen))
        run()


def use_int8(network: nn.Module) -> None:
    """Switch a calibrated float32 network on the CPU to 8 bits, in place and for inference only."""
    for module in network.modules():
        if isinstance(module, Encoding):
            module.active = True
        elif isinstance(module, Conv):
            module.pack()
