"""Train Sen4x as the shipped weights were: python -m cubesr.training.recipe IMAGERY OUT

Run it again with the same arguments to go on after an interruption.
"""

import argparse
import logging
from pathlib import Path

import torch
from torch import nn

from cubesr import models
from cubesr.training import imagery
from cubesr.training.loop import Schedule, fit

SHIPPED_SCHEDULE = Schedule(steps=45_000)


def train(source: Path, out: Path, *, size: str = "compact", schedule: Schedule = SHIPPED_SCHEDULE) -> Path:
    """Train on a folder of imagery, or on a file packed from one, and return the checkpoint's path."""
    out.mkdir(parents=True, exist_ok=True)
    packed = source
    if source.is_dir():
        packed = out / "imagery.safetensors"
        imagery.pack(source, packed)
    torch.manual_seed(schedule.seed)
    network = models.build("sen4x", size=size)
    for parameter in [layer for layer in network.head if isinstance(layer, nn.Conv2d)][-1].parameters():
        nn.init.zeros_(parameter)  # start as bicubic
    fit(
        network,
        imagery.load(packed, validation=False),
        schedule,
        out=out,
        validation=imagery.load(packed, validation=True),
    )
    return models.save(network, out / "sen4x.safetensors", license="Apache-2.0", overwrite=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery", type=Path, help="a folder of imagery, or the imagery.safetensors of another run")
    parser.add_argument("out", type=Path, help="folder for the state, the log and the checkpoint")
    parser.add_argument("--size", choices=["compact", "paper"], default="compact")
    parser.add_argument("--steps", type=int, default=SHIPPED_SCHEDULE.steps)
    parser.add_argument("--batch", type=int, default=SHIPPED_SCHEDULE.batch)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    print(train(args.imagery, args.out, size=args.size, schedule=Schedule(steps=args.steps, batch=args.batch)))


if __name__ == "__main__":
    main()
