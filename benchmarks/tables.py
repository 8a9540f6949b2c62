"""The Sen4X paper's Tables 1 to 4: python benchmarks/tables.py {train,compare} IMAGERY OUT [--peer FOLDER]

train: the paper's five networks at compact size, on the imagery of the shipped weights, at one budget.
compare: the land-cover test on a labelled place, for those and for the shipped models.
"""

import argparse
import math
import os
from pathlib import Path

import cpu_torchvision  # noqa: F401
import torch

from cubesr import models
from cubesr.models.hub import locate
from cubesr.nn.hardware import best_device
from cubesr.training import imagery
from cubesr.training.adversarial import AdversarialLoss
from cubesr.training.loop import Schedule, fit
from cubesr.training.losses import RelativeLoss
from cubesr.training.samples import Batches, held_out

NETWORKS = ("swin2sr", "highresnet", "esrgan", "sen4x", "sen4x-late")


def train(args: argparse.Namespace) -> None:
    """For each seed, every network learns from the same batches. ESRGAN has its own loss."""
    packed = args.imagery
    if packed.is_dir():
        imagery.pack(args.imagery, packed := args.out / "imagery.safetensors")
    collections, scenes = imagery.load(packed, validation=False), held_out(imagery.load(packed, validation=True), 1)
    for seed in args.seed:
        pool = {"pool": 1600, "reuse": math.inf, "together": 8, "workers": args.workers, "device": best_device()}
        batches = Batches(collections, seed=seed, batch=32, **pool)
        for name in NETWORKS:
            torch.manual_seed(seed)
            network = models.build(name)
            network.start_as_bicubic()
            loss = AdversarialLoss(4, locate(args.vgg)) if name == "esrgan" else RelativeLoss()
            out, schedule = args.out / f"{name}-{seed}", Schedule(args.steps, save_every=args.steps // 2)
            fit(
                network,
                batches,
                loss,
                schedule,
                out=out,
                identity={},
                validation=lambda: scenes,
                on_step=lambda *_: None,
            )
            models.save(network, out / "model.safetensors", overwrite=True)
            print(out.name, (out / "log.jsonl").read_text().splitlines()[-1], flush=True)


def compare(args: argparse.Namespace) -> None:
    from contenders import sen2srlite_module
    from places import study

    from cubesr import landcover

    compared = {"SEN2SRLite": models.wrap(sen2srlite_module(args.peer), scale=4)} if args.peer else {}
    compared |= {model if model in models.registry.shipped() else Path(model).stem: model for model in args.model}
    runs = {f"equal budget: {name}": sorted(args.out.glob(f"{name}-[0-9]/model.safetensors")) for name in NETWORKS}
    report = landcover.compare(
        **study(args.imagery, args.place),
        models=compared | {name: found for name, found in runs.items() if found},
        out=args.out / f"{args.place}-{Path(args.encoder).name}.html",
        controls=args.control,
        seeds=len(args.seed),
        align=False,
        harmonise=False,
        lpips=args.lpips,
        overwrite=True,
        progress=False,
        encoder=args.encoder,
        weights=args.weights,
        batch=16,
        epoch_steps=args.steps // 30,
    )
    print(args.place, report.scores.attrs, report, sep="\n")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("what", choices=["train", "compare"])
    add("imagery", type=Path)
    add("out", type=Path)
    add("--seed", type=int, nargs="+", default=[0, 1, 2])
    add("--steps", type=int, default=2100, help="of each network or segmenter")
    add("--workers", type=int, default=os.cpu_count() // 4, help="processes that simulate scenes")
    add("--vgg", default="hf://timm/vgg16.tv_in1k")
    add("--place", choices=["ohio", "dubai"], default="ohio")
    add("--peer", type=Path, help="the folder of SEN2SRLite's weights")
    add("--model", nargs="+", default=["sen4x-lite", "sen4x"])
    add("--control", nargs="*", default=["bicubic", "sen4x"])
    add("--encoder", default="timm/resnet18.a1_in1k")
    add("--weights", help="the encoder's, as a file")
    add("--lpips", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    {"train": train, "compare": compare}[args.what](args)


if __name__ == "__main__":
    main()
