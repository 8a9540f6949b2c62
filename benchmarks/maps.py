"""Tune an upscaler for Dubai's maps, and score it: python benchmarks/maps.py IMAGERY OUT [--loss task relative]

The upscaler and the segmenter of its task loss learn from the training scenes. The maps of the test scenes are made by
other segmenters, and then by that one. Run it again to go on after an interruption.
"""

import argparse
from pathlib import Path

from places import study

import cubesr
from cubesr import landcover

SEGMENTER = {"batch": 4, "epoch_steps": 80, "progress": False}
# The revisits are simulated from the reference, so the two match as they are.
TUNING = {"batch": 4, "learning_rate": 1e-3, "matching": "none", "align": False, "progress": False}
COMPARING = {"epochs": 15, "controls": [], "align": False, "harmonise": False, "overwrite": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagery", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="sen4x")
    parser.add_argument("--loss", nargs="+", default=["task"], choices=["task", "relative", "adversarial"])
    parser.add_argument("--steps", type=int, default=100, help="of the tuning")
    parser.add_argument("--seeds", type=int, default=1, help="segmenters that score")
    args = parser.parse_args()
    dubai, archive = study(args.imagery, "dubai")
    cube, reference, labels = dubai["cube"], dubai["reference"], dubai["labels"]

    if not (teacher := args.out / "segmenter.safetensors").exists():
        north = {"y": slice(dubai["test"].boundingbox.top)}
        options = {"validation": dubai["validation"], "seed": 100, "epochs": 10} | SEGMENTER
        landcover.train_segmenter(reference.sel(north), labels.sel(north), out=teacher, **options)
    models = {"untuned": args.model}
    for loss in args.loss:
        options = {"model": args.model, "steps": args.steps, "segmenter": teacher if loss == "task" else None} | TUNING
        models[loss] = cubesr.train(cube, archive, out=args.out / loss, loss=loss, **options)
    report = landcover.compare(
        **dubai, models=models, out=args.out / "report.html", seeds=args.seeds, **COMPARING | SEGMENTER
    )
    print(report)

    south = {"y": slice(dubai["test"].boundingbox.top, None)}
    images = {"sharp image": reference.sel(south)}
    for name, model in ({"bicubic": "bicubic"} | models).items():
        fine = cube.sr.upscale(model, target=dubai["target"], area=dubai["test"]).sel(south)
        images[name] = fine[list(reference)].where(reference.red.sel(south).notnull())
    print("\nmIoU under the segmenter of the task loss")
    for name, image in images.items():
        print(f"{name}: {float(landcover.score(landcover.segment(image, teacher), labels.sel(south)).miou):.3f}")


if __name__ == "__main__":
    main()
