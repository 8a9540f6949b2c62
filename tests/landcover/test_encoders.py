import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cubesr import models
from cubesr.errors import ModelError
from cubesr.inference.runner import Runner
from cubesr.landcover.fit import SegmenterSettings
from cubesr.models.checkpoint import make_checkpoint
from cubesr.nn.segmenter import SWINS, SwinEncoder


def network(bands=4, **settings):
    return SegmenterSettings(**settings).build_network(["a", "b"], np.full(bands, 0.2), np.full(bands, 0.1)).eval()


@torch.no_grad()
def test_satlas_weights_give_the_features_of_satlas_s_own_model(tmp_path):
    satlas = pytest.importorskip("satlaspretrain_models")
    torch.manual_seed(0)
    theirs = satlas.Model(3, backbone=satlas.Backbone.SWINT, fpn=True).eval()
    for parameter in theirs.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    # The names in the published files, from which their package strips these prefixes.
    parts = {"backbone": theirs.backbone, "intermediates.0": theirs.fpn, "intermediates.1": theirs.upsample}
    weights = {f"{prefix}.{k}": v for prefix, part in parts.items() for k, v in part.state_dict().items()}
    torch.save(weights, file := tmp_path / "satlas.pth")

    ours, image = network(encoder="swin-t", weights=file), torch.rand(1, 3, 256, 256)
    features = ours.pyramid(ours.encoder(torch.cat([image, 0 * image[:, :1]], 1)))
    wanted = theirs.fpn(theirs.backbone(image))[0]
    assert (features - wanted).abs().max() < 2e-3 * wanted.std()
    first = ours.encoder.reductions[0].weight
    torch.testing.assert_close(first[:, 3], first[:, :3].mean(1))
    with pytest.raises(ModelError, match="swin-b"):
        network(encoder="swin", weights=file)


def test_the_base_encoder_has_swin_v2_s_size():
    vision = pytest.importorskip("torchvision")
    with torch.device("meta"):
        ours, theirs = SwinEncoder(3, SWINS["swin-b"]), vision.models.swin_v2_b().features
    unused_key_biases = sum(layer.attn.qkv.in_features for stage in theirs[1::2] for layer in stage)
    assert sum(map(torch.numel, ours.parameters())) == sum(map(torch.numel, theirs.parameters())) - unused_key_biases


def test_a_file_of_weights_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"weight": Trap()}, tmp_path / "trap.pth")
    with pytest.raises(ModelError, match="SATLAS"):
        network(encoder="swin-t", weights=tmp_path / "trap.pth")
    assert not (tmp_path / "ran").exists()


@torch.no_grad()
def test_a_timm_encoder_starts_pretrained_and_survives_a_checkpoint(resnet18, hub_offline):
    pytest.importorskip("timm")
    published = load_file(resnet18)
    ours = network(encoder="timm/resnet18.a1_in1k")
    first = published["conv1.weight"]
    torch.testing.assert_close(ours.encoder.model.conv1.weight, torch.cat([first, first.mean(1, keepdim=True)], 1))
    assert torch.equal(ours.encoder.model.layer4[1].conv2.weight, published["layer4.1.conv2.weight"])
    frames = torch.rand(1, 1, 4, 64, 96)
    loaded = Runner(make_checkpoint(ours), torch.device("cpu"), "float32").network
    torch.testing.assert_close(loaded(frames), ours(frames), atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_timm_encoders_take_a_file_and_other_layouts(tmp_path):
    timm = pytest.importorskip("timm")
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, tmp_path / "own.safetensors")
    ours = network(3, encoder="timm/test_resnet", weights=tmp_path / "own.safetensors")
    assert torch.equal(ours.encoder.model.conv1[0].weight, weights["conv1.0.weight"])
    config = vars(ours.config) | {"encoder": "timm/swin_tiny_patch4_window7_224"}
    with torch.device("meta"):
        assert models.architectures.build_network("segmenter", config)(torch.rand(1, 1, 3, 64, 96)).shape == (
            1,
            2,
            64,
            96,
        )
    with pytest.raises(ModelError, match="list_models"):
        network(encoder="timm/nothing")
