"""The training loop. Killed and started again, it gives the weights of an unbroken run."""

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

from cubesr.errors import InputError
from cubesr.nn.hardware import best_device, fast_dtype
from cubesr.nn.upsample import shuffle, subpixels
from cubesr.training.ground import Collection
from cubesr.training.optimiser import Optimiser
from cubesr.training.samples import SCALE, SCENE_PX, Batches, Sample

log = logging.getLogger(__name__)
# Output pixels at the edge of a crop, which lack context and are not scored.
_BORDER = 2 * SCALE


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int = 8
    crop_px: int = 32
    learning_rate: float = 1.5e-3
    weight_decay: float = 0.05
    pool: int = 600  # scenes in memory
    reuse: float = 10.0  # times that each simulated pixel is learnt from
    seed: int = 0

    def rate_at(self, step: int) -> float:
        """A short warm-up, a plateau, then a straight line to zero."""
        done = (step + 0.5) / self.steps
        return self.learning_rate * min(done / 0.01, 1, (1 - done) / 0.7)


def _tamed(image: Tensor) -> Tensor:
    """Reflectance up to 1, and far less beyond, or the peak of a glint would outweigh all around it."""
    return image.clamp(max=1) + 0.2 * image.clamp(min=1).log()


def _errors(output: Tensor, sample: Sample) -> tuple[Tensor, Tensor]:
    """The errors of the output and of bicubic interpolation."""
    bicubic = shuffle(subpixels(sample.frames[:, 0], SCALE, "bicubic"), SCALE)
    inner = (..., slice(_BORDER, -_BORDER), slice(_BORDER, -_BORDER))
    truth = _tamed(sample.truth[inner])
    return _tamed(output[inner]) - truth, _tamed(bicubic[inner]) - truth


def _rms(error: Tensor) -> Tensor:
    return (error.square().mean((1, 2, 3)) + 1e-10).sqrt()


def relative_loss(output: Tensor, sample: Sample) -> Tensor:
    """Errors as shares of bicubic's, so that a forest counts as much as a town.

    The last term is the error of means over 40 m, which is what users measure.
    """
    error, baseline = _errors(output, sample)
    absolute = error.abs().mean((1, 2, 3)) / (baseline.abs().mean((1, 2, 3)) + 1e-3)
    squared = 0.7 * _rms(error) + 0.2 * _rms(F.avg_pool2d(error, 4 * SCALE))
    return (0.3 * absolute + squared / (_rms(baseline) + 1e-3)).mean()


@torch.no_grad()
def gain_db(network: nn.Module, sample: Sample) -> float:
    """Mean PSNR over bicubic."""
    error, baseline = _errors(torch.cat([network(frames) for frames in sample.frames.split(8)]), sample)
    return float(20 * (_rms(baseline) / _rms(error)).log10().mean())


def fit(
    network: nn.Module,
    collections: Sequence[Collection],
    schedule: Schedule,
    *,
    out: Path,
    validation: Sequence[Collection] = (),
    save_every: int = 500,
) -> None:
    """Train ``network`` in place, going on from the state in ``out`` if there is one.

    Every ``save_every`` steps the state is saved and a line is added to ``out/log.jsonl``. Validation
    is for watching only: the result is the last step's weights.
    """
    device = best_device()
    mixed = fast_dtype(device) == torch.bfloat16  # float16 would need loss scaling
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = Optimiser(network, weight_decay=schedule.weight_decay)
    out.mkdir(parents=True, exist_ok=True)
    state = out / "state.safetensors"
    first = _restore(state, network, optimiser, schedule) if state.exists() else 0
    batches = Batches(
        collections,
        seed=schedule.seed,
        batch=schedule.batch,
        crop_px=schedule.crop_px,
        pool=schedule.pool,
        reuse=schedule.reuse,
    )
    held_out = [
        Sample(*(part.to(device) for part in Batches([c], seed=0, batch=24, crop_px=SCENE_PX, pool=999, reuse=1)[0]))
        for c in validation
    ]

    losses, started = [], time.monotonic()
    for step in range(first, schedule.steps):
        sample = Sample(*(part.to(device) for part in batches[step]))
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            output = network(sample.frames)
        loss = relative_loss(output, sample)
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step(schedule.rate_at(step))
        losses.append(loss.item())
        if (step + 1) % save_every == 0 or step + 1 == schedule.steps:
            _save(state, network, optimiser, schedule, step + 1)
            record = {
                "step": step + 1,
                "loss": round(sum(losses) / len(losses), 4),
                "validation_db": [round(gain_db(network, scenes), 3) for scenes in held_out],
                "seconds": round(time.monotonic() - started),
            }
            with (out / "log.jsonl").open("a") as lines:
                print(json.dumps(record), file=lines)
            log.info("%s", record)
            losses, started = [], time.monotonic()


def _save(path: Path, network: nn.Module, optimiser: Optimiser, schedule: Schedule, step: int) -> None:
    tensors = {f"network/{name}": value.contiguous() for name, value in network.state_dict().items()}
    tensors |= {f"optimiser/{name}": value for name, value in optimiser.state().items()}
    partial = path.with_suffix(".partial")
    save_file(tensors, partial, {"step": str(step), "schedule": json.dumps(asdict(schedule))})
    partial.replace(path)


def _restore(path: Path, network: nn.Module, optimiser: Optimiser, schedule: Schedule) -> int:
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    if json.loads(metadata["schedule"]) != asdict(schedule):
        raise InputError(
            f"{path} belongs to a run with the schedule {metadata['schedule']}, not {asdict(schedule)}. "
            "Use the same schedule to go on with it, or another folder to start afresh."
        )
    parts: dict[str, dict[str, Tensor]] = {"network": {}, "optimiser": {}}
    for label, value in load_file(path).items():
        part, name = label.split("/")
        parts[part][name] = value
    network.load_state_dict(parts["network"])
    optimiser.restore(parts["optimiser"])
    return int(metadata["step"])
