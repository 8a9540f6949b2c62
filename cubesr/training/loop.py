"""The optimiser and the training loop. Killed and started again, the loop gives the weights of an unbroken run."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import asdict, dataclass
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cubesr.errors import InputError, ModelError
from cubesr.nn.hardware import allow_stream_mismatch, choose_dtype, choose_inference_dtype, find_best_device
from cubesr.nn.network import Network
from cubesr.nn.quantise import calibrate, forget_calibration, list_encodings, use_int8
from cubesr.training.losses import BatchErrors, Loss, Sample

Record = dict[str, Any]
Tensors = dict[str, Tensor]
# Small, so that the error head does not affect gradient clipping.
_CALIBRATION_WEIGHT = 0.01
_EPOCHS_TO_HALVE, _EPOCHS_TO_STOP, _LOWEST_RATE = 3, 10, 1e-6
_MUON_WEIGHT_DECAY = 0.05
_CALIBRATION_BATCHES, _MAX_INT8_LOSS_DB = 12, 0.05
# Compact networks run as CUDA graphs, since launching their kernels takes longest. Larger ones keep a GPU busy as it
# is, and need the memory that recordings would hold.
_MAX_RECORDED_PARAMETERS = 5_000_000


@dataclass(frozen=True)
class Schedule:
    steps: int
    learning_rate: float = 1.5e-3
    optimiser: Literal["muon", "adam"] = "muon"
    keep_best: bool = False  # end on the weights that validated best, not on the last
    save_every: int = 500
    plateau: bool = False  # each save ends an epoch, and the validation loss sets the rate and the end

    def get_learning_rate(self, step: int, log: Sequence[Record] = ()) -> float:
        """A linear warm-up; then a cosine for Adam, or a plateau and a straight line to zero for Muon."""
        if self.plateau:
            halvings = sum(flat > 0 and flat % _EPOCHS_TO_HALVE == 0 for flat in self.count_flat_epochs(log))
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
        return self.plateau and self.count_flat_epochs(log)[-1] >= _EPOCHS_TO_STOP


def _as_matrix(tensor: Tensor) -> Tensor:
    """A view of a linear weight or a channels-last convolution kernel, one row an output."""
    return tensor.movedim(1, -1).reshape(len(tensor), -1)


class _WithoutBfloat16(TorchFunctionMode):
    """Muon always works in bfloat16. Where that is emulated, it takes longer than the backward pass."""

    def __torch_function__(self, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if function is Tensor.bfloat16 else function(*args, **kwargs or {})


class Optimiser:
    """Steps a channels-last network. Muon takes matrices only, so it is given views of the kernels.

    With ``scale_loss``, the loss is scaled up so that float16 gradients do not vanish. A step that
    overflows is skipped, and halves the scale.
    """

    def __init__(self, network: nn.Module, *, muon: bool, scale_loss: bool) -> None:
        self.network = network
        named = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.weights = {name: p for name, p in named.items() if muon and p.ndim in (2, 4) and min(p.shape[:2]) >= 8}
        self.matrices = {name: _as_matrix(weight.detach()) for name, weight in self.weights.items()}
        others = [p for name, p in named.items() if name not in self.weights]
        self.parts: dict[str, torch.optim.Optimizer] = {
            "adam": torch.optim.Adam(others, betas=(0.9, 0.99 if muon else 0.999), fused=others[0].is_cuda or None)
        }
        if self.matrices:
            self.parts["muon"] = torch.optim.Muon(
                list(self.matrices.values()), weight_decay=_MUON_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"
            )
        self.loss_scale = 2.0**14 if scale_loss else 1.0

    def step(self, loss: Tensor, learning_rate: float) -> None:
        self.network.zero_grad()
        with allow_stream_mismatch(loss.device):
            (loss * self.loss_scale).backward()  # type: ignore[no-untyped-call]
        gradients = [p.grad for p in self.network.parameters() if p.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients)) / self.loss_scale
        if not norm < torch.inf:
            if self.loss_scale == 1:
                raise ModelError("Training diverged: the gradients are not finite. Start afresh with a lower rate.")
            self.loss_scale /= 2
            return
        # One division undoes the loss scale and clips the norm at 1.
        nn.utils.clip_grads_with_norm_(self.network.parameters(), 1, torch.tensor(self.loss_scale * max(norm, 1)))
        for name, weight in self.weights.items():
            self.matrices[name].grad = None if weight.grad is None else _as_matrix(weight.grad)
        with nullcontext() if choose_dtype(loss.device) == torch.bfloat16 else _WithoutBfloat16():
            for part in self.parts.values():
                part.param_groups[0]["lr"] = learning_rate
                part.step()

    def state(self) -> dict[str, Tensor]:
        return {"magnify": torch.tensor(self.loss_scale)} | {
            f"{name}.{index}.{key}": value
            for name, part in self.parts.items()
            for index, entries in part.state_dict()["state"].items()
            for key, value in entries.items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        self.loss_scale = float(state.pop("magnify"))
        saved = {name: part.state_dict() for name, part in self.parts.items()}
        for label, value in state.items():
            name, index, key = label.split(".")
            saved[name]["state"].setdefault(int(index), {})[key] = value
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])


class _AutocastPass(nn.Module):
    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype = network, dtype

    def forward(self, frames: Tensor) -> Tensor:
        cached = not frames.is_cuda  # a graph must cast the weights anew each time
        with torch.autocast(frames.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=cached):
            return self.network(frames, with_error=self.network.error is not None)


def make_training_pass(network: Network, dtype: torch.dtype, *, record: bool = True) -> Callable[[Tensor], Tensor]:
    """The network under autocast, with its error head. On CUDA, each shape of input is recorded once and replayed.

    The graphs share their memory, so one output must be done with, gradients and all, before the next call.
    """
    graphs: dict[torch.Size, Any] = {}
    plain, pool = _AutocastPass(network, dtype), None
    record = record and sum(parameter.numel() for parameter in network.parameters()) <= _MAX_RECORDED_PARAMETERS

    def run(frames: Tensor) -> Tensor:
        nonlocal pool
        if not (record and frames.is_cuda):
            return plain(frames)
        if frames.shape not in graphs:
            pool = pool or torch.cuda.graph_pool_handle()
            with allow_stream_mismatch(frames.device):
                graphs[frames.shape] = torch.cuda.make_graphed_callables(
                    _AutocastPass(network, dtype),
                    (frames.clone(),),
                    num_warmup_iters=2,
                    allow_unused_input=True,
                    pool=pool,
                )
        return graphs[frames.shape](frames)

    return run


@contextmanager
def seed_weights(seed: int) -> Iterator[None]:
    """Networks built inside start from weights that ``seed`` decides. The user's random state stays as it was."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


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
    device = device or find_best_device()
    dtype = choose_dtype(device)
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

    forward, losses, started = make_training_pass(network, dtype), [], time.monotonic()
    for step in range(log[-1]["step"], schedule.steps):
        if schedule.is_over(log):
            break
        sample, rate = batches(step).to(device), schedule.get_learning_rate(step, log)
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
    allow_int8(network, validation)


def allow_int8(network: Network, validation: Callable[[], Iterable[Sample]]) -> None:
    """Calibrate a network for 8 bits, if it has such layers and loses next to nothing by them."""
    if not list_encodings(network):
        return
    exact = []
    calibrate(network, lambda: exact.append(measure_gain_db(network, islice(validation(), _CALIBRATION_BATCHES))))
    if choose_inference_dtype(torch.device("cpu")) == torch.int8:
        quick = deepcopy(network).cpu()
        use_int8(quick)
        if exact[0] - measure_gain_db(quick, islice(validation(), _CALIBRATION_BATCHES)) > _MAX_INT8_LOSS_DB:
            forget_calibration(network)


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
