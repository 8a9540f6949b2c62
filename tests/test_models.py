import json

import numpy as np
import pytest
import torch
from helpers import BANDS, TARGET, as_cube, pixels, revisits
from safetensors.torch import save_file
from torch.nn import functional as F

from cubesr import models
from cubesr.errors import ModelError, OutputExistsError
from cubesr.nn.swin import SwinLayer
from cubesr.nn.upsample import shuffle, subpixels

TINY_PAPER = {"view_width": 12, "width": 12, "blocks": 1, "depth": 2, "head_width": 8}


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_paper_size_matches_table_4():
    with torch.device("meta"):
        network = models.build("sen4x", size="paper")
    assert count(network) == pytest.approx(30_517_135, rel=0.001)
    assert count(network.fusion) == 30_517_135 - 24_525_082  # Sen4x less Swin2SR


def test_paper_size_runs():
    with torch.no_grad():
        output = models.build("sen4x", size="paper")(torch.rand(1, 8, 4, 8, 16))
    assert output.shape == (1, 4, 32, 64)
    assert output.isfinite().all()


@pytest.mark.parametrize("options", [{"size": "compact"}, {"size": "paper", **TINY_PAPER}])
@pytest.mark.parametrize("views", [2, 3, 7, 16])
def test_every_revisit_and_parameter_has_a_say(options, views):
    torch.manual_seed(0)
    network, frames = models.build("sen4x", **options), torch.rand(2, views, 4, 16, 16, requires_grad=True)
    network(frames).square().mean().backward()
    assert frames.grad.flatten(2).any(2).all()
    assert all(parameter.grad.any() for parameter in network.parameters())


@pytest.mark.parametrize("shifted", [False, True])
def test_swin_layer_equals_attention_written_pixel_by_pixel(shifted):
    torch.manual_seed(0)
    layer, image = SwinLayer(8, 2, 4, 2, 16, shifted).requires_grad_(False), torch.randn(8, 12, 8)
    attention, cells = layer.attention, torch.cartesian_prod(torch.arange(8), torch.arange(12))
    tokens, windows = image.flatten(0, 1), (cells + 2 * shifted) // 4
    mixed = torch.empty_like(tokens)
    for index, cell in enumerate(cells):
        near = (windows == windows[index]).all(1)
        query, key = attention.query(tokens[index]).view(2, 4), attention.key(tokens[near]).view(-1, 2, 4)
        offsets = (cell - cells[near]) * 8 / 3
        bias = 16 * attention.position(offsets.sign() * torch.log2(1 + offsets.abs()) / 3).sigmoid()
        weights = (10 * F.cosine_similarity(query, key, dim=-1) + bias).softmax(0)
        mixed[index] = (weights[..., None] * attention.value(tokens[near]).view(-1, 2, 4)).sum(0).flatten()
    expected = tokens + layer.attention_norm(attention.project(mixed))
    expected += layer.mlp_norm(layer.mlp(expected))
    assert torch.allclose(layer(image[None]).flatten(0, 2), expected, atol=5e-4)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("scale", [2, 3, 4])
def test_interpolation_by_convolution_equals_torch(mode, scale):
    image = torch.rand(2, 3, 5, 7)
    expected = F.interpolate(image, scale_factor=scale, mode=mode)
    assert torch.allclose(shuffle(subpixels(image, scale, mode), scale), expected, atol=1e-5)


def test_checkpoint_round_trip_through_upscale(tmp_path):
    network = models.build("sen4x", size="paper", scale=2, bands=2, **TINY_PAPER).eval()
    path = models.save(network, tmp_path / "mine.safetensors", bands=("nir", "red"), reflectance_scale=2, halo=24)
    frames = revisits(1, 8, 8)
    fine = as_cube(frames).sr.upscale(path, target=TARGET, precision="float32")
    padded = torch.from_numpy(np.pad(frames[:, [3, 0]], ((0, 0), (0, 0), (24, 24), (24, 24)), "symmetric"))
    with torch.no_grad():
        expected = network(2 * padded[None])[0, :, 48:-48, 48:-48] / 2
    assert np.allclose([fine.nir, fine.red], expected, atol=1e-5)
    assert fine.attrs["model"] == "mine.safetensors"
    with pytest.raises(OutputExistsError):
        models.save(network, path, bands=("nir", "red"))


def test_weights_that_change_under_a_graph_are_refused(tmp_path):
    path = models.save(models.build(), tmp_path / "mine.safetensors")
    fine = as_cube(revisits(1, 4, 4)).sr.upscale(path)
    models.save(models.build(), path, overwrite=True)
    with pytest.raises(ModelError, match="differ"):
        pixels(fine)


def test_foreign_and_future_files_are_refused(tmp_path):
    torch.save({}, tmp_path / "pickle.pt")
    save_file({}, tmp_path / "bare.safetensors")
    save_file({}, tmp_path / "future.safetensors", {"cubesr": json.dumps({"format_version": 99})})
    for name, message in [
        ("pickle.pt", "not a cubesr"),
        ("bare.safetensors", "not a cubesr"),
        ("future.safetensors", "Upgrade"),
    ]:
        with pytest.raises(ModelError, match=message):
            models.find(tmp_path / name)


@pytest.mark.parametrize("options", [{"name": "edsr"}, {"size": "huge"}])
def test_unknown_architecture_or_size(options):
    with pytest.raises(ModelError, match=r"Unknown.*Use"):
        models.build(**options)


def test_shipped_checkpoint_describes_itself():
    spec = models.find("sen4x").spec
    assert (spec.bands, spec.scale, spec.reflectance_scale, spec.format_version) == (BANDS, 4, 1, 1)
    assert models.load(models.find("sen4x")).config == models.build("sen4x", size="compact").config
