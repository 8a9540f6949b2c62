"""Rebuild shipped weights: python -m cubesr.training.recipe IMAGERY OUT [--model sen4x-lite]

Run it again with the same arguments to go on after an interruption.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cubesr import models
from cubesr.models.architectures import assemble
from cubesr.nn.hardware import best_device
from cubesr.sensors import SENTINEL2
from cubesr.training import imagery
from cubesr.training.loop import Record, Schedule, fit
from cubesr.training.losses import RelativeLoss, TextureLoss
from cubesr.training.samples import Batches, held_out


class Round(NamedTuple):
    """One rise and fall of the learning rate, with a fresh optimiser and fresh scenes."""

    steps: int
    learning_rate: float
    reuse: float = 0
    batch: int = 8
    texture: float = 0  # the weight of that loss

    def batches(self) -> dict[str, Any]:
        """Options of ``Batches``. Large ones are made for a GPU, with the CPU's other cores simulating."""
        large = {"together": 16, "pool": 1280, "workers": (os.cpu_count() or 1) * 3 // 4, "device": best_device()}
        return {"batch": self.batch, "reuse": self.reuse} | (large if self.batch > 16 else {})


# The texture loss leaves a faint grid on even fields, which a short round without it removes.
ROUNDS = {
    "sen4x": [
        Round(45_000, 1.5e-3, 10),
        Round(18_000, 8e-4, 10),
        Round(11_000, 1.5e-3, 36, 128, 0.07),
        Round(900, 1e-4, 10),
    ],
    "sen4x-lite": [
        Round(30_000, 2e-3, 16),
        Round(28_000, 1.2e-3, 16),
        Round(8_000, 2e-3, 27, 128, 0.07),
        Round(1_800, 1e-4, 16),
    ],
    "borrow": [Round(24_000, 1.5e-3)],
}


def train(
    source: Path,
    out: Path,
    *,
    model: str = "sen4x",
    size: str = "compact",
    steps: int | None = None,
    start: str | None = None,
    first: int = 3,
    **batches: Any,
) -> Path:
    """Train on a folder of imagery, or on a file packed from one, and return the checkpoint's path.

    With ``steps`` there is one round of that length. With ``start``, a checkpoint, the rounds from ``first`` on are
    run, from those weights. ``batches`` are options of ``Batches``.
    """
    out.mkdir(parents=True, exist_ok=True)
    packed, gap_filling = source, model == "borrow"
    if source.is_dir():
        packed = out / "imagery.safetensors"
        imagery.pack(source, packed, gap_filling=gap_filling)
    torch.manual_seed(0)
    collections, unseen = (imagery.load(packed, validation=part, gap_filling=gap_filling) for part in (False, True))
    if gap_filling:
        from cubesr.training.simulator import year_pairs  # the others train without the geospatial libraries

        network, scenes = assemble(model, {}), year_pairs.simulate_validation(unseen)
    else:
        network, scenes = models.build(model, size=size), held_out(unseen)
    network.start_as_bicubic()
    rounds = list(enumerate(ROUNDS[model]))
    if start is not None:
        network, rounds = models.load(models.find(start)), rounds[min(first, len(rounds)) - 1 :]
    if steps is not None:
        rounds = [(number, this._replace(steps=steps)) for number, this in rounds[:1]]
    for number, this in rounds:
        fit(
            network,
            year_pairs.YearPairBatches(collections, **batches)
            if gap_filling
            else Batches(collections, seed=number, **this.batches() | batches),
            TextureLoss(this.texture) if this.texture else RelativeLoss(),
            Schedule(this.steps, this.learning_rate),
            out=out / f"round-{number + 1}" if number else out,
            identity={"batch": this.batch, "start": start} | batches,
            validation=lambda: scenes,
            on_step=_print_new_line,
        )
    spec = {"license": "Apache-2.0", "pixel_m": None if gap_filling else SENTINEL2.pixel_m}
    return models.save(network, out / f"{model}.safetensors", overwrite=True, **spec)


def _print_new_line(step: int, line: Record) -> None:
    if step == line["step"]:
        print(json.dumps(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery", type=Path, help="a folder of imagery, or the imagery.safetensors of another run")
    parser.add_argument("out", type=Path, help="folder for the state, the log and the checkpoint")
    parser.add_argument("--model", choices=list(ROUNDS), default="sen4x")
    parser.add_argument("--size", choices=["compact", "paper"], default="compact")
    parser.add_argument("--steps", type=int, help="train for one round of this length")
    parser.add_argument("--batch", type=int, help="in place of each round's own")
    parser.add_argument("--start", metavar="MODEL", help="leave out the first rounds, and start from these weights")
    parser.add_argument("--first", type=int, choices=[1, 2, 3, 4], help="the round that --start begins (default: 3)")
    args = parser.parse_args()
    given = {
        name: value for name in ("model", "size", "steps", "start", "first", "batch") if (value := getattr(args, name))
    }
    print(train(args.imagery, args.out, **given))


if __name__ == "__main__":
    main()
