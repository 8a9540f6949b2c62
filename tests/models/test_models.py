import json
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
import torch
from helpers import BANDS, TARGET, as_cube, pixels, revisits
from safetensors.torch import save_file
from scipy import ndimage
from torch.nn import functional as F

from cubesr import models
from cubesr.errors import ModelError, OutputExistsError
from cubesr.imaging.filters import interpolate_subpixels, upsample
from cubesr.imaging.psf import degrade_plane
from cubesr.models.architectures import ARCHITECTURES
from cubesr.models.checkpoint import SHIPPED
from cubesr.nn.hardware import RowWinograd
from cubesr.nn.quantise import is_calibrated
from cubesr.nn.swin import SwinLayer

TINY_PAPER = {"view_width": 12, "width": 12, "blocks": 1, "depth": 2, "head_width": 8}


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "table_4"),
    [
        ("swin2sr", 24_525_082),
        ("highresnet", 12_991_084),
        ("esrgan", 16_715_268),
        ("sen4x", 30_517_135),
        ("sen4x-late", 30_517_135),
    ],
)
def test_paper_size_matches_table_4_and_runs(name, table_4):
    network = models.build(name, size="paper")
    assert count(network) == pytest.approx(table_4, rel=0.002)
    with torch.no_grad():
        output = network(torch.rand(1, 2, 4, 8, 16))
    assert output.shape == (1, 4, 32, 64)
    assert output.isfinite().all()


@pytest.mark.parametrize(
    ("name", "options"),
    [("sen4x", {"size": "paper", **TINY_PAPER}), *((name, {}) for name in ARCHITECTURES if name != "bicubic")],
)
@pytest.mark.parametrize("views", [2, 7, 16])
def test_every_revisit_and_parameter_has_a_say(name, options, views):
    torch.manual_seed(0)
    network, frames = models.build(name, **options), torch.rand(2, views, 4, 8, 8, requires_grad=True)
    for parameter in network.parameters():
        parameter.data += 0 if parameter.any() else 0.01 * torch.randn_like(parameter)  # some layers start from zero
    network(frames, with_error=network.error is not None).square().mean().backward()
    used = 1 if network.revisits == 1 else {"esrgan": 8}.get(name, views)
    assert frames.grad.flatten(2).any(2).tolist() == [[view < used for view in range(views)]] * 2
    assert all(parameter.grad.any() for parameter in network.parameters())


def test_swin2sr_equals_the_one_in_transformers():
    from transformers import Swin2SRConfig, Swin2SRForImageSuperResolution

    torch.manual_seed(0)
    shape = {"embed_dim": 24, "depths": [4, 4], "num_heads": [6, 6], "window_size": 8, "mlp_ratio": 2.0}
    theirs = Swin2SRForImageSuperResolution(Swin2SRConfig(num_channels=4, upscale=4, **shape)).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    names = {
        "swin2sr.first_convolution": "shallow",
        "swin2sr.embeddings.patch_embeddings.projection": "embed",
        "swin2sr.embeddings.patch_embeddings.layernorm": "embed_norm",
        "swin2sr.encoder.stages": "blocks",
        "swin2sr.layernorm": "blocks_norm",
        "swin2sr.conv_after_body": "after_blocks",
        "attention.self.continuous_position_bias_mlp": "attention.position",
        "attention.self.": "attention.",
        "attention.output.dense": "attention.project",
        "layernorm_before": "attention_norm",
        "layernorm_after": "mlp_norm",
        "intermediate.dense": "mlp.0",
        "output.dense": "mlp.2",
        ".conv.": ".convs.0.",
        "patch_embed.projection": "embed",
        "upsample.conv_before_upsample": "head.0",
        "upsample.upsample.convolution_0": "head.2",
        "upsample.upsample.convolution_1": "head.4",
        "upsample.final_convolution": "head.6",
    }
    ours = models.build("swin2sr", size="paper", view_width=24, width=24, blocks=2, depth=4).eval()
    ours.load_state_dict(
        {reduce(lambda key, pair: key.replace(*pair), names.items(), k): v for k, v in theirs.state_dict().items()}
    )
    image = torch.rand(2, 4, 24, 40)
    with torch.no_grad():
        expected = theirs(image).reconstruction
        residual = ours(image[:, None]) - F.interpolate(image, scale_factor=4, mode="bicubic")
    assert (residual - expected).abs().max() < 1e-3 * expected.std()


@pytest.mark.parametrize("shape", [(1, 1), (6, 5), (7, 9), (11, 700)])
def test_winograd_equals_the_plain_convolution(shape):
    conv, images = torch.nn.Conv2d(3, 5, 3, padding=1), torch.randn(2, 3, *shape)
    with torch.no_grad():
        assert torch.allclose(RowWinograd(conv)(images), conv(images), atol=1e-5)


def test_a_wide_network_gives_the_same_through_upscale():
    torch.manual_seed(0)
    network, frames = models.build("sen4x", size="paper", blocks=1, depth=1).eval(), revisits(1, 8, 8)
    network.head[-2].bias.data += 0.3  # so that random weights give nothing negative, which upscale would lift
    padded = torch.from_numpy(np.pad(frames, ((0, 0), (0, 0), (8, 8), (8, 8)), "symmetric"))
    with torch.no_grad():
        expected = network(padded[None])[0, :, 32:-32, 32:-32]
    assert np.allclose(pixels(as_cube(frames).sr.upscale(network, precision="float32")), expected, atol=1e-4)


def test_bicubic_is_torch_s():
    frames = revisits(3, 9, 11)
    expected = F.interpolate(torch.from_numpy(frames[:1]), scale_factor=4, mode="bicubic")[0]
    fine = pixels(as_cube(frames).sr.upscale("bicubic", target=TARGET))
    assert np.allclose(fine[:, 4:-4, 4:-4], expected[:, 4:-4, 4:-4], atol=1e-6)


def test_back_projection_sees_what_a_gaussian_filter_sees():
    fine = torch.rand(1, 2, 60, 60)
    seen = torch.stack([degrade_plane(fine[0, 0], 3, 0.5), degrade_plane(fine[0, 1], 3, 0.6)])
    for band, sigma in enumerate((0.5, 0.6)):
        expected = ndimage.gaussian_filter(fine[0, band].numpy(), 3 * sigma)[1::3, 1::3]
        assert np.allclose(seen[band, 2:-2, 2:-2], expected[2:-2, 2:-2], atol=1e-4)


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
    assert torch.allclose(F.pixel_shuffle(interpolate_subpixels(image, scale, mode), scale), expected, atol=1e-5)
    assert torch.allclose(upsample(image, scale, mode), expected, atol=1e-5)


@torch.no_grad()
def test_back_projection_on_the_coarse_grid_equals_that_on_the_fine_one():
    torch.manual_seed(0)
    sigmas, frames = (0.5, 0.6, 0.4, 0.5), 0.2 + 0.02 * torch.rand(1, 1, 4, 24, 24)
    network, plain = (models.build("espcn", scale=3, psf_sigma=psf) for psf in (sigmas, ()))
    for parameter in network.head.parameters():
        parameter.data *= 0.1
    plain.load_state_dict(network.state_dict())
    before = plain(frames)[0].numpy()
    seen = np.stack([ndimage.gaussian_filter(b, 3 * s)[1::3, 1::3] for b, s in zip(before, sigmas, strict=True)])
    correction = F.interpolate(frames[:, 0] - torch.from_numpy(seen), scale_factor=3, mode="bicubic")[0].numpy()
    error = (network(frames)[0].numpy() - before - correction)[:, 15:-15, 15:-15]
    assert np.abs(error).max() < 0.005 * correction.std()


def test_checkpoint_round_trip_through_upscale(tmp_path):
    network = models.build("sen4x", size="paper", scale=2, bands=2, **TINY_PAPER).eval()
    network.head[-2].bias.data += 1  # so that random weights give nothing negative, which upscale would lift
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


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_runs_from_a_file_as_from_memory(name, tmp_path):
    network, cube = models.build(name), as_cube(revisits(3, 5, 6))
    path = models.save(network, tmp_path / "model.safetensors")
    expected = pixels(cube.sr.upscale(network))
    assert np.isfinite(expected).all()
    for place in (path, tmp_path):
        assert np.array_equal(pixels(cube.sr.upscale(place)), expected)


def test_a_result_keeps_the_weights_that_it_was_made_with(tmp_path):
    path, cube = models.save(models.build(), tmp_path / "mine.safetensors"), as_cube(revisits(1, 4, 4))
    fine, expected = cube.sr.upscale(path), pixels(cube.sr.upscale(path, target=TARGET))
    models.save(models.build(), path, overwrite=True)
    assert np.array_equal(pixels(fine), expected)
    assert not np.array_equal(pixels(cube.sr.upscale(path)), expected)


def test_a_worker_with_other_shipped_weights_refuses():
    with pytest.raises(ModelError, match="same cubesr version"):
        models.load(replace(models.find("sen4x"), sha256="0"))


@pytest.mark.parametrize("name", ["sen4x-late", "swin2sr", "highresnet", "esrgan"])
def test_a_name_without_weights_says_how_to_train_it(name):
    with pytest.raises(ModelError, match=f"cubesr.train.*model='{name}'"):
        models.find(name)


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


@pytest.mark.parametrize("options", [{"name": "srcnn"}, {"size": "huge"}, {"name": "sen4x-lite", "size": "paper"}])
def test_unknown_architecture_or_size(options):
    with pytest.raises(ModelError, match=r"Unknown.*Use"):
        models.build(**options)


@pytest.mark.parametrize("name", ["sen4x", "sen4x-lite"])
def test_shipped_checkpoint_describes_itself(name):
    spec = models.find(name).spec
    assert (spec.bands, spec.scale, spec.reflectance_scale, spec.revisits) == (BANDS, 4, 1, 8)
    network = models.load(models.find(name))
    assert (
        replace(network.config, psf_sigma=(), hidden_widths=(), head_rank=0) == models.build(name, psf_sigma=()).config
    )
    assert is_calibrated(network)
    assert (SHIPPED / f"{name}.safetensors").stat().st_size < 4 * 2**20
