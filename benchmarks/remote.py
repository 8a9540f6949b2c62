"""COGs to Zarr through a slow server on loopback: python benchmarks/remote.py WHAT FOLDER

FOLDER keeps the synthetic COGs between runs. They have blocks of 512 px, and half of their 24 dates some cloud,
part of which the SCL misses. With --sky clear, none has.

latency: the time with and without it, and the bytes. workers: the same on two processes of a LocalCluster.
peer: beside odc-stac with 16 threads and SEN2SRLite (--peer). dry-run: the estimate beside the job.
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np
import pandas as pd
import pystac
import shapely
import xarray as xr
from aiohttp import web
from dask.system import CPU_COUNT
from jobs import TARGET, peak_gb
from scenes import passes

import cubesr
from cubesr.demo.catalog import write_catalog

DATES, DISTINCT_DATES = 24, 6
OFFSET_PX = 200  # of the job in the files, so that its blocks are not theirs
Job = Callable[[list[pystac.Item], str], object]


def write_scenes(folder: Path, side: int, sky: str) -> list[pystac.Item]:
    """With all ten bands. The dates take turns with them."""
    if not (catalog := folder / f"remote-{side}-{sky}" / "catalog.json").exists():
        clear = (scene for scene in passes(side, DATES) if np.isin(scene.scl, (4, 5, 6)).all())
        scenes = islice(clear, DISTINCT_DATES) if sky == "clear" else passes(side, DISTINCT_DATES)
        scenes = (replace(each, reflectance_20m=each.reflectance[[0, 3, 3, 3, 1, 2], ::2, ::2]) for each in scenes)
        write_catalog(catalog.parent, scenes, description="synthetic")
    return [item.make_asset_hrefs_absolute() for item in pystac.read_file(catalog).get_items(recursive=True)]


def serve(listener: socket.socket, folder: Path) -> None:
    """Answer /JOB/LATENCY/DATE/PATH after LATENCY seconds, and /JOB with the ranges that the job was sent."""
    sent = defaultdict(list)

    async def send_file(request: web.Request) -> web.FileResponse:
        await asyncio.sleep(float(request.match_info["latency"]))
        file = folder / request.match_info["path"]
        span = range(file.stat().st_size * (request.method == "GET"))[request.http_range]
        sent[request.match_info["job"]].append((request.path, span.start, span.stop))
        return web.FileResponse(file)

    async def send_log(request: web.Request) -> web.Response:
        return web.json_response(sent.pop(request.match_info["job"], []))

    app = web.Application()
    app.add_routes([web.get("/{job}/{latency}/{date}/{path:.+}", send_file), web.get("/{job}", send_log)])
    web.run_app(app, sock=listener, print=None)


@contextmanager
def start_server(folder: Path) -> Iterator[str]:
    """In a process of its own, so that it does not share the job's GIL."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        process = multiprocessing.get_context("spawn").Process(target=serve, args=(listener, folder))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def measure(label: str, job: Job, *, scenes: list[pystac.Item], folder: Path, server: str, latency: float) -> float:
    """The seconds of a job whose addresses no cache has seen."""
    log, items = f"{server}/{uuid.uuid4().hex}", []
    for date in range(-DATES // 2, DATES // 2):
        item = scenes[(date + DISTINCT_DATES // 2) % DISTINCT_DATES].clone()
        item.id, item.datetime = f"pass{date}", pd.Timestamp(f"{TARGET}T10:00Z") + pd.Timedelta(days=5 * date)
        for asset in item.assets.values():
            asset.href = f"{log}/{latency}/{date}/{Path(asset.href).relative_to(folder)}"
        items.append(item)
    urlopen(log).close()  # the server is up
    with tempfile.TemporaryDirectory() as store:
        start = time.perf_counter()
        job(items, store)
        seconds = time.perf_counter() - start
    ranges, rows = json.load(urlopen(log)), {}
    # With each file as a row, the area of the ranges' union is the distinct bytes.
    boxes = [shapely.box(first, row := rows.setdefault(path, len(rows)), end, row + 1) for path, first, end in ranges]
    fetched, distinct = shapely.area(boxes).sum(), shapely.union_all([box for box in boxes if box.area]).area
    print(
        f"{label}: {seconds:.2f} s, {len(ranges)} requests, {fetched / 2**20:.1f} MiB, "
        f"{fetched / distinct:.3f} times the distinct bytes, a peak of {peak_gb() * 1e9 / 2**30:.2f} GiB",
        flush=True,
    )
    return seconds


def upscale(items: list[pystac.Item], store: str, *, side: int, bands: Any, dry_run: bool, **options: Any) -> None:
    window = slice(OFFSET_PX, OFFSET_PX + side)
    cube = cubesr.open_sentinel2(items, **{"bands": bands} if bands else {}).isel(y=window, x=window)
    if dry_run:
        print(cube.sr.dry_run(**options))
    cube.sr.upscale(**options).sr.to_zarr(store, pack=True, progress=False)


def upscale_with_peer(items: list[pystac.Item], store: str, *, side: int, weights: Path) -> None:
    """The least that a user would write: the target date alone, clouds and all, packed as 16 bits.

    It reads whole blocks of the COGs, and gives SEN2SRLite the 128 px that it needs, with no waste at sides of 96 n.
    Sixteen threads read and write, and one for each core runs the network, since more would only slow each other.
    """
    import dask.array as da
    import odc.stac
    import torch
    from contenders import sen2srlite_module

    model, bands = sen2srlite_module(weights), ["B04", "B03", "B02", "B08"]
    for layer in filter(lambda layer: hasattr(layer, "update_params"), model.modules()):
        layer.update_params()
        layer.update_params = int  # or each call would merge its weights again, and threads would corrupt them
    cores = threading.Semaphore(CPU_COUNT)
    odc.stac.configure_rio(cloud_defaults=True)
    day = [item for item in items if str(item.datetime).startswith(TARGET)]
    cube = odc.stac.load(day, bands, dtype="uint16", nodata=0, chunks={"x": 512, "y": 512})
    stored = cube.to_dataarray().data[:, 0, OFFSET_PX : OFFSET_PX + side, OFFSET_PX : OFFSET_PX + side]

    @torch.inference_mode()
    def run(block: np.ndarray) -> np.ndarray:
        torch.set_num_threads(1)
        tiles = torch.from_numpy((block - np.float32(1000)) / 10_000).unfold(1, 128, 96).unfold(2, 128, 96)
        with cores:
            rows = [[model(tile[None])[0, :, 64:-64, 64:-64] for tile in row] for row in tiles.permute(1, 2, 0, 3, 4)]
        return (np.block([[tile.numpy() for tile in row] for row in rows]) * 10_000 + 1000).clip(1).astype("uint16")

    image = stored.rechunk((4, 192, 192))
    chunks = (4,), *(tuple(4 * size for size in axis) for axis in image.chunks[1:])
    fine = da.map_overlap(
        run, image, depth=(0, 16, 16), boundary="reflect", trim=False, chunks=chunks, meta=np.empty((0, 0, 0), "uint16")
    )
    xr.Dataset({"fine": (("band", "y", "x"), fine)}).to_zarr(store, zarr_format=2, compute=False).compute(
        num_workers=16
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["latency", "workers", "peer", "dry-run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--side", type=int, help="in coarse pixels; for the peer, a multiple of 192")
    parser.add_argument("--latency", type=float, default=0.1, help="in seconds")
    parser.add_argument("--sky", choices=["cloudy", "clear"], default="cloudy")
    parser.add_argument("--model", default="sen4x-lite")
    parser.add_argument("--bands", choices=["all"])
    parser.add_argument("--options", type=json.loads, default={}, help="of upscale, as JSON")
    parser.add_argument("--peer", type=Path, help="the folder of SEN2SRLite's weights")
    args = parser.parse_args(argv)
    side, folder = args.side or {"peer": 1536}.get(args.what, 2048), args.folder.resolve()
    scenes = write_scenes(folder, max(side, 2048) + 2 * OFFSET_PX, args.sky)
    options = {"model": args.model, "target": TARGET, "bands": args.bands, "dry_run": False} | args.options
    job = partial(upscale, side=side, **options)

    with start_server(folder) as server, ExitStack() as stack:
        run = partial(measure, scenes=scenes, folder=folder, server=server, latency=args.latency)
        if args.what == "dry-run":
            run("the dry run and the job", partial(job, dry_run=True))
            return
        if args.what == "workers":
            import distributed

            stack.enter_context(distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None))
        run("warming up", partial(job, side=64), latency=0)
        if args.what == "peer":
            peer = partial(upscale_with_peer, weights=args.peer)
            run("warming up the peer", partial(peer, side=192), latency=0)
            print(f"{run('the peer', partial(peer, side=side)) / run('cubesr', job):.2f}x as fast")
        else:
            direct, delayed = run("no latency", job, latency=0), run(f"{args.latency} s of latency", job)
            print(f"{delayed / direct:.2f}x the time, or {(delayed - direct) / args.latency:.0f} round trips more")


if __name__ == "__main__":
    main()
