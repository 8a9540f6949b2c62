"""Damaged checkpoints are refused, with or without a checksum."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from cubesr import models
from cubesr.errors import ModelError
from cubesr.models.checkpoint import make_checkpoint

WITHOUT_CHECKSUM = sorted(Path(__file__).parents[1].glob("formats/checkpoint-*"))


@pytest.fixture
def saved(tmp_path):
    return models.save(models.build("sen4x-lite"), tmp_path / "model.safetensors")


def rewrite(path, tensors=None, config=(), **fields):
    """Save it again with changes, and with no checksum."""
    with safe_open(path, "numpy") as file:
        spec = json.loads(file.metadata()["cubesr"]) | fields
    spec["config"].update(config)
    save_file(tensors or load_file(path), path, {"cubesr": json.dumps(spec)})
    return path


def test_one_flipped_bit_is_noticed(saved):
    content = bytearray(saved.read_bytes())
    content[-1000] ^= 1
    saved.write_bytes(content)
    with pytest.raises(ModelError, match=r"damaged.*checksum"):
        models.find(saved)


@pytest.mark.parametrize("source", WITHOUT_CHECKSUM, ids=lambda path: path.stem)
@pytest.mark.parametrize(("start", "stop"), [(0.5, 1), (0, 0.5), (0.6, 0.75)])
def test_a_zeroed_part_is_noticed_without_a_checksum(source, start, stop, tmp_path):
    content = np.fromfile(source, "uint8")
    content[int(start * len(content)) : int(stop * len(content))] = 0
    content.tofile(tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"is zeroed|not a cubesr checkpoint"):
        models.find(tmp_path)


def test_a_head_that_starts_at_zero_is_no_damage(tmp_path):
    network = models.build("sen4x-lite")
    network.start_as_bicubic()
    path = rewrite(models.save(network, tmp_path / "model.safetensors"))
    assert not models.load(models.find(path)).head.weight.any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_must_be_finite(saved, value):
    before, network = saved.read_bytes(), models.build("sen4x-lite")
    network.head.bias.data[0] = value
    with pytest.raises(ModelError, match="NaN or infinity"):
        models.save(network, saved, overwrite=True)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]
    with pytest.raises(ModelError, match="NaN or infinity"):
        models.find(rewrite(saved, {name: tensor.numpy() for name, tensor in network.state_dict().items()}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"license": "x" * 2**20}, "header of over"),
        ({"config": {"width": 10**6}}, "tensors are not those"),
        ({"config": {"width": -1}}, "cannot be built"),
        ({"config": {"blocks": 10**8}}, "more layers"),
        ({"config": {"extra_projections": 10**8}}, "0 to 64"),
        ({"halo": 10**6}, "0 to 512"),
        ({"size_multiple": 0}, "1 to 256"),
        ({"scale": 2}, "do not fit"),
        ({"reflectance_scale": float("nan")}, "do not fit"),
        ({"bands": 4}, "not a cubesr checkpoint"),
    ],
)
def test_a_header_that_asks_for_too_much_or_the_wrong_thing(saved, changes, message):
    with pytest.raises(ModelError, match=message):
        models.load(models.find(rewrite(saved, **changes)))


def test_the_same_weights_give_the_same_bytes():
    network = models.build("espcn")
    assert len({make_checkpoint(network).content for _ in range(10)}) == 1
