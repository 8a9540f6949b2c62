"""The methods under comparison. Each maps (revisit, band, y, x) to the first revisit's ground at 4x."""

import copy
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import rioxarray  # noqa: F401
import torch
import xarray as xr
from safetensors.torch import load_file

import cubesr
from cubesr.models.foreign import copy_to_device
from cubesr.nn.hardware import find_best_device
from cubesr.sensors import TEN_BANDS
from cubesr.training.tiles import list_patch_starts

Method = Callable[[np.ndarray], np.ndarray]
TARGET = "2023-06-15"


def bicubic(frames: np.ndarray) -> np.ndarray:
    return torch.nn.functional.interpolate(torch.from_numpy(frames[:1]), scale_factor=4, mode="bicubic")[0].numpy()


def ours(model: object, **options: object) -> Method:
    """All that the accessor does: selection, registration and the network."""

    def run(frames: np.ndarray) -> np.ndarray:
        count, bands, height, width = frames.shape
        names = list(TEN_BANDS[:bands])
        times = np.datetime64(TARGET, "ns") + np.timedelta64(5, "D") * np.arange(count)
        y, x = 5_000_000 - 5.0 - 10 * np.arange(height), 400_000 + 5.0 + 10 * np.arange(width)  # Sentinel-2's grid
        coords = {"time": times, "band": names, "y": y, "x": x}
        cube = xr.DataArray(frames, coords).to_dataset("band").rio.write_crs(32631)
        fine = cubesr.upscale(cube, model, target=TARGET, revisits=count, **options).compute()
        return np.stack([fine[band].values for band in (*names, "uncertainty") if band in fine])

    return run


def _load_stage(folder: Path, prefix: str, bands: int, outputs: int, scale: int) -> tuple[torch.nn.Module, ...]:
    """One of SEN2SRLite's networks, and the constraint that follows it."""
    from sen2sr.models import tricks
    from sen2sr.models.opensr_baseline import cnn

    body = cnn.CNNSR(bands, outputs, 24, scale, True, False, 6).requires_grad_(False)
    body.load_state_dict(load_file(folder / f"{prefix}model.safetensor"))
    low_pass = load_file(folder / f"{prefix}hard_constraint.safetensor")["weights"]
    chosen = {"bands": list(range(outputs))} if outputs < bands else {}
    return body.eval(), tricks.HardConstraint(low_pass, device="cpu", **chosen)


def sen2srlite_module(folder: Path) -> torch.nn.Module:
    """ESA's SEN2SRLite. ``folder`` holds its published model.safetensor and hard_constraint.safetensor."""
    from sen2sr.nonreference import srmodel

    return srmodel(*_load_stage(folder, "", 4, 4, 4), "cpu")


def sen2srlite(folder: Path, *, ten_bands: bool = False) -> Method:
    """SEN2SRLite on the best device, with its own tiler. Square images only.

    Its ten-band model is in ``folder``/ten-bands. That takes and gives bands in order of wavelength.
    """
    from sen2sr import predict_large, referencex2, referencex4

    model = sen2srlite_module(folder)
    if ten_bands:
        to_10m, to_fine = (_load_stage(folder / "ten-bands", prefix, 10, 6, 1) for prefix in ("f2_", ""))
        model = referencex4.srmodel(model, referencex2.srmodel(*to_10m), *to_fine)
    model = copy_to_device(model, device := find_best_device())

    @torch.no_grad()
    def run(frames: np.ndarray) -> np.ndarray:
        side = frames.shape[-1]
        tiled = 32 + 96 * max(2, -(-(side - 32) // 96))  # the sides that its tiler stitches rightly
        image = np.pad(frames[0], [(0, 0), (0, tiled - side), (0, tiled - side)], "symmetric")
        return predict_large(X=torch.from_numpy(image).to(device), model=model, overlap=32).numpy()[
            :, : 4 * side, : 4 * side
        ]

    return run


def paper_s_way(network: torch.nn.Module, device: torch.device) -> Method:
    """Eager float32, on 64 px patches at a stride of 48, with the overlaps averaged."""
    network = copy.deepcopy(network).to(device)

    @torch.no_grad()
    def run(frames: np.ndarray) -> np.ndarray:
        total, count = torch.zeros(2, 4, 4 * frames.shape[-2], 4 * frames.shape[-1])
        for y, x in product(*(list_patch_starts(side, 64, 48) for side in frames.shape[-2:])):
            fine = np.s_[:, 4 * y : 4 * y + 256, 4 * x : 4 * x + 256]
            total[fine] += network(torch.from_numpy(frames[None, ..., y : y + 64, x : x + 64]).to(device))[0].cpu()
            count[fine] += 1
        return (total / count).numpy()

    return run


def by_hand(catalog: str, peer: Path, store: str) -> None:
    """What a user would write: the target date alone, clouds and all, with stackstac and ``map_overlap``.

    It reads whole COG blocks, and gives SEN2SRLite the 128 px that it needs, with no waste at sides of 96 n.
    """
    import dask.array as da
    import pystac
    import stackstac

    items = [item for item in pystac.read_file(catalog).get_items(recursive=True) if str(item.datetime)[:10] == TARGET]
    items[0].make_asset_hrefs_absolute()
    document = items[0].to_dict(transform_hrefs=False)
    document["properties"]["proj:epsg"] = 32631
    options = {"rescale": False, "dtype": "uint16", "fill_value": np.uint16(0), "snap_bounds": False}
    stack = stackstac.stack([document], ["B04", "B03", "B02", "B08"], chunksize=1024, xy_coords="center", **options)
    image = ((stack[0].astype("float32") - 1000) / 10_000).data.rechunk((4, 672, 672))
    model = sen2srlite_module(peer)

    @torch.no_grad()
    def upscale(block: np.ndarray) -> np.ndarray:
        tiles = torch.from_numpy(block).unfold(1, 128, 96).unfold(2, 128, 96).permute(1, 2, 0, 3, 4)
        rows = [torch.cat([model(tile[None])[0, :, 64:-64, 64:-64] for tile in row], 2) for row in tiles]
        return torch.cat(rows, 1).numpy()

    chunks = (4,), *(tuple(4 * size for size in axis) for axis in image.chunks[1:])
    fine = da.map_overlap(
        upscale, image, depth=(0, 16, 16), boundary="reflect", trim=False, chunks=chunks, meta=image._meta
    )
    xr.DataArray(fine, dims=("band", "y", "x")).to_dataset(name="fine").to_zarr(store, zarr_format=2)
