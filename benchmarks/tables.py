"""The Sen4X paper's Tables 1 to 4: python benchmarks/tables.py {train,compare} IMAGERY OUT [--peer FOLDER]

train: the paper's five networks at compact size, on the imagery of the shipped weights, at one budget.
compare: the land-cover test on a labelled place, for those and for the shipped models.
"""

import argparse
import math
import os
from itertools import product
from pathlib import Path

import cpu_torchvision  # noqa: F401
import torch

from cubesr import models
from cubesr.models.hub import locate
from cubesr.nn.hardware import find_best_device
from cubesr.training.loop import Schedule, fit
from cubesr.training.losses import AdversarialLoss, RelativeLoss
from cubesr.training.recipe import load_imagery, pack_imagery
from cubesr.training.samples import Batches, held_out

NETWORKS = ("swin2sr", "highresnet", "esrgan", "sen4x", "sen4x-late")


def train(args: argparse.Namespace) -> None:
    """Every network learns from the same batches, and the seed sets its first weights. ESRGAN has its own loss."""
    packed = args.imagery
    if packed.is_dir():
        pack_imagery(args.imagery, packed := args.out / "imagery.safetensors")
    pool = {"pool": 1280, "reuse": math.inf, "together": 16, "workers": args.workers, "device": find_best_device()}
    batches = Batches(load_imagery(packed, validation=False), seed=2, batch=32, **pool)
    scenes, steps = held_out(load_imagery(packed, validation=True), 1), args.steps or 1000
    for seed, name in product(args.seed, args.network):
        torch.manual_seed(seed)
        network, out = models.build(name), args.out / f"{name}-{seed}"
        network.start_as_bicubic()
        loss = AdversarialLoss(4, locate(args.vgg)) if name == "esrgan" else RelativeLoss()
        schedule = Schedule(steps, save_every=steps)
        fit(network, batches, loss, schedule, out=out, identity={}, validation=lambda: scenes, on_step=lambda *_: None)
        models.save(network, out / "model.safetensors", overwrite=True)
        print(out.name, (out / "log.jsonl").read_text().splitlines()[-1], flush=True)


def compare(args: argparse.Namespace) -> None:
    from contenders import sen2srlite_module
    from places import study

    from cubesr import landcover

    compared = {"SEN2SRLite": models.wrap(sen2srlite_module(args.peer), scale=4)} if args.peer else {}
    compared |= {model if model in models.registry.list_shipped() else Path(model).stem: model for model in args.model}
    runs = {f"equal budget: {name}": sorted(args.out.glob(f"{name}-[0-9]/model.safetensors")) for name in NETWORKS}
    report = landcover.compare(
        **study(args.imagery, args.place).comparison,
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
        epoch_steps=(args.steps or 1200) // 30,
    )
    print(args.place, report.scores.attrs, report, sep="\n")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("what", choices=["train", "compare"])
    add("imagery", type=Path)
    add("out", type=Path)
    add("--seed", type=int, nargs="+", default=[0, 1, 2])
    add("--steps", type=int, help="of each network (default: 1000) or segmenter (1200)")
    add("--network", nargs="+", default=NETWORKS)
    add("--workers", type=int, default=os.cpu_count() // 4, help="processes that simulate scenes")
    add("--vgg", default="hf://timm/vgg16.tv_in1k")
    add("--place", choices=["ohio", "dubai"], default="ohio")
    add("--peer", type=Path, help="the folder of SEN2SRLite's weights")
    add("--model", nargs="+", default=["sen4x-lite", "sen4x"])
    add("--control", nargs="*", default=["bicubic", "sen4x"])
    add("--encoder", default="swin")
    add("--weights", help="the encoder's, as a file")
    add("--lpips", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    {"train": train, "compare": compare}[args.what](args)


if __name__ == "__main__":
    main()
