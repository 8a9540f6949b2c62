"""The training loop. Killed and started again, it gives the weights of an unbroken run."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from cubesr.errors import InputError
from cubesr.nn.hardware import best_device, fast_dtype
from cubesr.nn.network import Network
from cubesr.training.losses import BatchErrors, Loss, Sample
from cubesr.training.optimiser import Optimiser, training_pass

Record = dict[str, Any]
Tensors = dict[str, Tensor]
# Small, so that the error head does not affect gradient clipping.
_CALIBRATION_WEIGHT = 0.01
_FLAT_TO_HALVE, _FLAT_TO_STOP, _LOWEST_RATE = 3, 10, 1e-6


@dataclass(frozen=True)
class Schedule:
    steps: int
    learning_rate: float = 1.5e-3
    optimiser: Literal["muon", "adam"] = "muon"
    keep_best: bool = False  # end on the weights that validated best, not on the last
    save_every: int = 500
    plateau: bool = False  # each save ends an epoch, and the validation loss sets the rate and the end

    def rate_at(self, step: int, log: Sequence[Record] = ()) -> float:
        """A linear warm-up; then a cosine for Adam, or a plateau and a straight line to zero for Muon."""
        if self.plateau:
            halvings = sum(flat > 0 and flat % _FLAT_TO_HALVE == 0 for flat in self.count_flat_epochs(log))
            return max(self.learning_rate / 2**halvings, min(self.learning_rate, _LOWEST_RATE))
        done = (step + 0.5) / self.steps
        if self.optimiser == "adam":
            return self.learning_rate * min(done / 0.05, (1 + math.cos(math.pi * max(done - 0.05, 0) / 0.95)) / 2)
        return self.learning_rate * min(done / 0.01, 1, (1 - done) / 0.7)

    def count_flat_epochs(self, log: Sequence[Record]) -> list[int]:
        """For each line of the log, how many lines ago validation was at its best."""
        errors = [line["validation_loss"] if self.plateau else -line["validation_db"] for line in log]
        return [number - errors.index(best) for number, best in enumerate(accumulate(errors, min))]

    def is_over(self, log: Sequence[Record]) -> bool:
        return self.plateau and self.count_flat_epochs(log)[-1] >= _FLAT_TO_STOP


@torch.no_grad()
def _run_batches(network: nn.Module, batches: Iterable[Sample]) -> Iterator[BatchErrors]:
    device = next(network.parameters()).device
    for sample in (sample.to(device) for sample in batches):
        yield BatchErrors(network(sample.frames), sample)


def measure_gain_db(network: nn.Module, batches: Iterable[Sample]) -> float:
    """Mean PSNR over bicubic."""
    return float(torch.cat([compared.gain_db() for compared in _run_batches(network, batches)]).mean())


def fit(
    network: Network,
    batches: Callable[[int], Sample],
    loss: Loss,
    schedule: Schedule,
    *,
    out: Path,
    identity: Record,
    validation: Callable[[], Iterable[Sample]],
    on_step: Callable[[int, Record], object],
    device: torch.device | None = None,
) -> None:
    """Train ``network`` in place, going on from the state in ``out`` if there is one.

    ``batches`` is a pure function of the step, and ``identity`` is what else makes the run what it is.
    Each time that the state is saved, ``out/log.jsonl`` gains a line. ``on_step`` gets the number of
    steps done and the latest line.
    """
    device = device or best_device()
    dtype = fast_dtype(device)
    trained = nn.ModuleDict({"network": network, "loss": loss}).train()
    trained.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = Optimiser(trained, muon=schedule.optimiser == "muon", scale_loss=dtype == torch.float16)
    out.mkdir(parents=True, exist_ok=True)
    path, identity = out / "state.safetensors", identity | asdict(schedule) | asdict(network.config)
    log: list[Record] = []
    best: Tensors = {}

    def checkpoint(record: Record) -> None:
        log.append(record | {"validation_db": round(measure_gain_db(network, validation()), 3)})
        if schedule.plateau:
            with torch.no_grad():
                values = [float(loss(compared, 0)) for compared in _run_batches(network, validation())]
            log[-1]["validation_loss"] = round(sum(values) / len(values), 6)
        if schedule.keep_best and schedule.count_flat_epochs(log)[-1] == 0:
            best.update({name: value.clone() for name, value in network.state_dict().items()})
        parts = {"trained": trained.state_dict(), "optimiser": optimiser.state(), "best": best}
        _save_state(path, parts, identity, log)
        (out / "log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in log))

    if path.exists():
        parts, log = _load_state(path, identity)
        trained.load_state_dict(parts["trained"])
        optimiser.restore(parts.get("optimiser", {}))
        best = parts.get("best", {})
    else:
        checkpoint({"step": 0})

    forward, losses, started = training_pass(network, dtype), [], time.monotonic()
    for step in range(log[-1]["step"], schedule.steps):
        if schedule.is_over(log):
            break
        sample, rate = batches(step).to(device), schedule.rate_at(step, log)
        output = forward(sample.frames)
        compared = BatchErrors(output[:, : network.config.bands], sample)
        value = loss(compared, step / schedule.steps)
        losses.append(value.item())
        if network.error is not None:
            value = value + _CALIBRATION_WEIGHT * compared.miscalibration(output[:, -1])
        optimiser.step(value, rate)
        del output, compared, value  # a pass cannot be recorded while the last one's graph is alive
        if (step + 1) % schedule.save_every == 0 or step + 1 == schedule.steps:
            mean, seconds = round(sum(losses) / len(losses), 6), round(time.monotonic() - started, 1)
            checkpoint({"step": step + 1, "loss": mean, "learning_rate": rate, "seconds": seconds})
            losses, started = [], time.monotonic()
        on_step(step + 1, log[-1])
    if best:
        network.load_state_dict(best)


def _save_state(path: Path, parts: dict[str, Tensors], identity: Record, log: list[Record]) -> None:
    """Replace the file in one step, so that a kill leaves the old state or the new one."""
    tensors = {f"{part}/{name}": value.contiguous() for part, named in parts.items() for name, value in named.items()}
    partial = path.with_suffix(".partial")
    save_file(tensors, partial, {"identity": json.dumps(identity), "progress": json.dumps({"log": log})})
    partial.replace(path)


def _load_state(path: Path, identity: Record) -> tuple[dict[str, Tensors], list[Record]]:
    """The parts and the log that were saved, if they belong to the same run."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    check_same_run(path, json.loads(metadata.get("identity", "{}")), identity)
    parts: dict[str, Tensors] = {}
    for label, value in load_file(path).items():
        part, name = label.split("/")
        parts.setdefault(part, {})[name] = value.clone()
    return parts, json.loads(metadata["progress"])["log"]


def check_same_run(path: Path, found: Record, wanted: Record) -> None:
    wanted = json.loads(json.dumps(wanted))
    if differing := [
        f"{key}={found.get(key)}, not {value}" for key, value in wanted.items() if found.get(key) != value
    ]:
        raise InputError(
            f"{path} belongs to a run with {'; '.join(differing)}. "
            "Use the same settings to go on with it, or another folder to start afresh."
        )
