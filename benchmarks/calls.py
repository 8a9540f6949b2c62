"""Every public call and command, on a small and a large input: python benchmarks/calls.py [WORD ...] [--size small]

With words, only the rows whose names hold one of them run. A call is timed until its result is computed, drawn or
written, without imports or the making of its input. A command or a first call is a process of its own, and includes
its imports. Memory is the peak above what was in use before.
"""

import argparse
import ctypes
import gc
import inspect
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import dask
import psutil
import torch
from inputs import FEW_STEPS, TARGET, Inputs

import cubesr
from cubesr import demo, landcover, models

# The cube's rows and columns at 10 m, those that sharp images cover, and its dates.
SIZES = {"small": ((94, 158), (94, 158), 7), "large": ((1030, 1570), (350, 470), 11)}
LITE, QUIET = "sen4x-lite", {"progress": False}
TRAINING = {"model": LITE, "steps": 5, "batch": 2} | QUIET
SEGMENTING = [f"--{name.replace('_', '-')}={value}" for name, value in FEW_STEPS.items()]


def drained(result) -> None:
    """Compute every chunk, and keep none."""
    arrays = [variable.data for variable in result.variables.values() if variable.chunks]
    dask.compute(*(a.map_blocks(lambda block: block[(slice(1),) * block.ndim].copy(), meta=a._meta) for a in arrays))


def shown(picture) -> None:
    picture._repr_png_()


def python(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)


def command(*words: object) -> None:
    python("-m", "cubesr", *words)


def first(code: str, catalog: Path) -> None:
    python("-c", f"import cubesr; cube = cubesr.open_sentinel2({str(catalog)!r})[{{'y': slice(94)}}]; {code}")


def cut(cube, part):
    """As many rows and columns as ``part`` has."""
    return cube.isel({dim: slice(part.sizes[dim]) for dim in ("y", "x")})


# Each argument is the attribute of Inputs of that name.
ROWS: dict[str, Callable[..., object]] = {
    "open_sentinel2, STAC": lambda catalog: cubesr.open_sentinel2(catalog),
    "open_sentinel2, STAC, read": lambda catalog: drained(cubesr.open_sentinel2(catalog)),
    "open_sentinel2, files, read": lambda catalog: drained(
        cubesr.open_sentinel2(catalog.parent / "*/*.tif", has_offset=True)
    ),
    "open_sentinel2, other zone, read": lambda catalog: drained(
        cubesr.open_sentinel2(catalog, crs=32632, datetime=TARGET)
    ),
    "open_landsat, read": lambda landsat: drained(cubesr.open_landsat(landsat)),
    "open_archive, read": lambda photos, part: drained(cubesr.open_archive(photos, like=part)),
    "to_reflectance, stackstac": lambda stacked: drained(stacked.sr.to_reflectance().to_dataset(name="bands")),
    "to_reflectance, south-up": lambda south_up: drained(south_up.sr.to_reflectance()),
    "accessor's repr": lambda stacked: repr(stacked.sr),
    "list_models": lambda: cubesr.list_models(),
    "models.build": lambda: models.build("sen4x"),
    "models.find, load, save": lambda out: models.save(models.load(models.find("sen4x")), out / "own.safetensors"),
    "models.wrap": lambda: models.wrap(torch.nn.Upsample(scale_factor=4), scale=4),
    "demo.make_cube": lambda: demo.make_cube("all"),
    "demo.make_catalog": lambda out: demo.make_catalog(out),
    "demo.make_archive": lambda out: demo.make_archive(out),
    "demo.make_years": lambda out: demo.make_years(out),
    "demo.make_landsat": lambda out: demo.make_landsat(out),
    "demo.run": lambda out: demo.run(out),
    "dry_run": lambda cube: cube.sr.dry_run(),
    "cloud_mask": lambda cube: drained(cube.sr.cloud_mask().to_dataset()),
    "select_revisits": lambda cube: drained(cube.sr.select_revisits(5)),
    "upscale, sen4x": lambda part: drained(part.sr.upscale(target=TARGET)),
    "upscale, lite": lambda cube: drained(cube.sr.upscale(LITE, target=TARGET)),
    "upscale, lite, a month": lambda part: drained(part.sr.upscale(LITE, target=TARGET[:7])),
    "upscale, lite, in memory": lambda loaded, part: drained(cut(loaded, part).sr.upscale(LITE, target=TARGET)),
    "upscale, lite, stackstac": lambda stacked, part: drained(cut(stacked, part).sr.upscale(LITE).to_dataset(name="a")),
    "upscale, lite, south-up": lambda south_up, part: drained(cut(south_up, part).sr.upscale(LITE, target=TARGET)),
    "upscale, lite, ten bands": lambda ten_bands, part: drained(cut(ten_bands, part).sr.upscale(LITE, target=TARGET)),
    "stable_mask": lambda archive: archive.sr.stable_mask().compute(),
    "stable_mask, aligned, adaptive": lambda earlier: earlier.sr.stable_mask(
        window=9, stride=3, threshold="adaptive", align=True
    ).compute(),
    "fill_gaps, observed year": lambda part, archive: drained(part.sr.fill_gaps(archive, model=LITE, years=2023)),
    "fill_gaps, missing year": lambda part, earlier: drained(part.sr.fill_gaps(earlier, model=LITE, years=2023)),
    "evaluate": lambda result, truth: result.sr.evaluate(truth).compute(),
    "evaluate, cube": lambda result, part: result.sr.evaluate(cube=part).compute(),
    "evaluate, opensr": lambda result, truth, part: result.sr.evaluate(truth, cube=part, metrics="opensr").compute(),
    "evaluate, other sensor": lambda result, photo: result.sr.evaluate(photo, align=True, harmonise=True).compute(),
    "to_zarr": lambda result, out: result.sr.to_zarr(out, **QUIET),
    "to_zarr, packed, overviews": lambda truth, out: truth.sr.to_zarr(out, pack=True, overviews=True, **QUIET),
    "to_cog": lambda result, out: result.sr.to_cog(out / "fine.tif", **QUIET),
    "to_cog, true colour": lambda result, out: result.sr.to_cog(out / "fine.tif", true_colour=True, **QUIET),
    "reproject": lambda result: drained(result.sr.reproject(3857)),
    "clip": lambda result, plots: drained(result.sr.clip(plots)),
    "train, pairs": lambda part, archive, out: cubesr.train(part, archive, out=out, **TRAINING),
    "train, simulated": lambda photo, out: cubesr.train(archive=photo, out=out, **TRAINING),
    "plot.image, stackstac": lambda stacked: shown(stacked.sr.plot.image()),
    "plot.false_colour, south-up": lambda south_up: shown(south_up.sr.plot.false_colour()),
    "plot.swir": lambda ten_bands: shown(ten_bands.sr.plot.swir()),
    "plot.compare": lambda fine, cube: shown(fine.sr.plot.compare(cube)),
    "plot.slider": lambda result, loaded: result.sr.plot.slider(loaded),
    "plot.revisits": lambda cube: shown(cube.sr.plot.revisits()),
    "plot.stable": lambda archive: shown(archive.sr.stable_mask().sr.plot.stable(archive)),
    "plot.years": lambda series: shown(series.sr.plot.years()),
    "landcover.open_labels, raster": lambda label_file, photo: landcover.open_labels(
        label_file, like=photo, classes=landcover.CLASSES
    ).compute(),
    "landcover.open_labels, polygons": lambda plots, photo: landcover.open_labels(plots, like=photo).compute(),
    "landcover.train_segmenter": lambda photo, labels: landcover.train_segmenter(photo, labels, **FEW_STEPS, **QUIET),
    "landcover.segment": lambda photo, segmenter: landcover.segment(photo, segmenter).compute(),
    "landcover.score": lambda labels: landcover.score(labels, labels).compute(),
    "landcover.compare": lambda part, photo, labels, out: landcover.compare(
        part, photo, labels, [LITE], out=out / "report.html", seeds=1, **FEW_STEPS, **QUIET
    ),
    "first import": lambda: python("-c", "import cubesr"),
    "first open_sentinel2": lambda catalog: first("", catalog),
    "first picture": lambda catalog: first("cube.sr.plot.image()._repr_png_()", catalog),
    "first upscale": lambda catalog: first("cube.isel(x=slice(158)).sr.upscale().compute()", catalog),
    "cubesr --version": lambda: command("--version"),
    "cubesr demo": lambda out: command("demo", out),
    "cubesr upscale": lambda catalog, out: command("upscale", catalog, out, "--model", LITE, "--pack", "--quiet"),
    "cubesr fill-gaps": lambda photos, catalog, out: command(
        *["fill-gaps", photos, "--sentinel2", catalog, "--out", out, "--datetime", 2021],
        *["--years", 2023, 2023, "--model", LITE, "--resolution", 2, "--quiet"],
    ),
    "cubesr train": lambda photos, catalog, out: command(
        "train", photos, "--sentinel2", catalog, "--out", out, "--model", LITE, "--steps=5", "--batch=2", "--quiet"
    ),
    "cubesr compare": lambda photos, catalog, label_file, out: command(
        *["compare", photos, "--sentinel2", catalog, "--labels", label_file, "--out", out / "report.html"],
        *["--datetime", 2023, "--classes", *landcover.CLASSES, "--model", LITE, "--seeds=1", *SEGMENTING, "--quiet"],
    ),
}


def measure_memory() -> int:
    """Of this process and its children."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children()):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def timed(row: Callable[..., object], inputs: Inputs) -> tuple[float, float, float]:
    """Wall and CPU seconds and MB, those of child processes included."""
    arguments, done = [getattr(inputs, name) for name in inspect.signature(row).parameters], threading.Event()
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    memory = [measure_memory()]

    def watch() -> None:
        while not done.wait(0.05):
            memory.append(measure_memory())

    threading.Thread(target=watch, daemon=True).start()
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    row(*arguments)
    done.set()
    return time.perf_counter() - wall, sum(os.times()[:4]) - cpu, (max(memory) - memory[0]) / 1e6


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--size", choices=SIZES, help="(default: both)")
    args = parser.parse_args(argv)
    if not (names := [name for name in ROWS if any(word in name for word in args.words or [""])]):
        parser.error(f"No row holds {args.words}. The rows are {list(ROWS)}.")
    sizes = [args.size] if args.size else list(SIZES)
    for name in cubesr.__all__:  # imports
        getattr(cubesr, name)
    for size in sizes:
        shape, surveyed, dates = SIZES[size]
        print(f"{size}: {dates} dates of {shape} px at 10 m, with sharp images of {surveyed} of them")
    print(f"\n| {'Seconds':<32} |" + "".join(f" {size}, wall | {size}, CPU | {size}, MB |" for size in sizes))
    print(f"|{'-' * 34}|" + f"{'-' * 12}:|{'-' * 11}:|{'-' * 10}:|" * len(sizes))
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        inputs = [Inputs(Path(folder), *SIZES[size]) for folder, size in zip((small, large), sizes, strict=False)]
        for name in names:
            cells = (" {:>11.2f} | {:>10.2f} | {:>9.0f} |".format(*timed(ROWS[name], each)) for each in inputs)
            print(f"| {name:<32} |{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
