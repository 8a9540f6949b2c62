"""Models that are neither shipped nor local checkpoints: torch modules and Hugging Face repositories."""

import hashlib
import os
import subprocess
import sys
import traceback

import numpy as np
import pytest
import torch
from helpers import TARGET, as_cube, pixels, revisits

from cubesr import models
from cubesr.errors import ModelError


class Nearest(torch.nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain, self.drop = gain, torch.nn.Dropout()

    def forward(self, image):
        return self.gain * self.drop(image).repeat_interleave(3, -1).repeat_interleave(3, -2)


def test_any_module_with_a_scale():
    frames, module = revisits(2, 100, 530), Nearest()
    frames[:, :, 4, 7] = np.nan
    fine = as_cube(frames).sr.upscale(module, scale=3, target=TARGET)
    assert np.allclose(pixels(fine), frames[0].repeat(3, 1).repeat(3, 2), atol=1e-6, equal_nan=True)
    assert fine.rio.resolution() == pytest.approx((10 / 3, -10 / 3))
    assert module.training


def test_modules_that_differ_only_in_a_setting_are_told_apart():
    cube = as_cube(revisits(1, 4, 4))
    one, two = (cube.sr.upscale(Nearest(gain), scale=3).red for gain in (1.0, 2.0))
    assert np.allclose(two / one, 2)


def test_a_notebook_s_module_is_known_again_by_its_code():
    def token(factor):
        source = f"class Mine(torch.nn.Module):\n    def forward(self, image):\n        return {factor} * image"
        exec(source, names := {"torch": torch, "__name__": "__main__"})
        return models.wrap(names["Mine"](), scale=1).token

    assert token(1) == token(1) != token(2)


def test_wrap_says_how_a_module_is_fed():
    class Last(Nearest):
        def forward(self, frames):
            assert frames.shape[1:] == (2, 2, 40, 40)
            return super().forward(frames[:, 1]) + 100

    frames = revisits(1, 9, 9).repeat(2, 0)
    frames[1, [3, 0]] += 0.1
    model = models.wrap(Last(), scale=3, bands=["nir", "red"], revisits=2, reflectance_scale=1e4, patch_px=40, halo=4)
    fine = as_cube(frames).sr.upscale(model, target=TARGET)
    assert np.allclose([fine.nir[::3, ::3], fine.red[::3, ::3]], frames[1, [3, 0]] + 0.01, atol=1e-6)


def test_a_wrong_scale_is_an_error():
    with pytest.raises(ModelError, match=r"\(1, 4, 384, 384\).*Check scale="):
        as_cube(revisits(1, 4, 4)).sr.upscale(Nearest(), scale=4).compute()


def test_sen2srlite_gives_what_its_own_tiler_gives(real_data):
    pytest.importorskip("sen2sr", reason="pip install --no-deps sen2sr einops")
    from contenders import sen2srlite, sen2srlite_module

    folder, frames = real_data / "peer-sen2srlite", revisits(1, 224, 224)
    # Its own tiles start 16 px further in, so a cube that does too is cut in the same places.
    cube = as_cube(frames[..., 16:, 16:])
    fine = pixels(cube.sr.upscale(sen2srlite_module(folder), scale=4))
    difference = np.abs(fine - sen2srlite(folder)(frames)[:, 64:, 64:])
    assert difference[:, 384:768, 384:768].max() < 1e-5
    assert difference.mean() < 5e-4


def test_a_hugging_face_repository(http_server, tmp_path):
    content = models.save(models.build("sen4x-lite", width=8), tmp_path / "mine.safetensors").read_bytes()
    digest = hashlib.sha256(content).hexdigest()

    def respond(method, path, body):
        if path in ("/lab/town/resolve/main/model.safetensors", "/lab/town/resolve/v2/other.safetensors"):
            return 200, content, {"X-Repo-Commit": "0" * 40, "ETag": digest}
        return 404, {}, {"X-Error-Code": "RepoNotFound"}

    settings = {"HF_ENDPOINT": http_server(respond), "HF_HOME": tmp_path, "HF_TOKEN": "hf_secret", "NO_PROXY": "*"}
    code = (
        "from cubesr.models import find\n"
        "print(find('hf://lab/town').sha256, find('hf://lab/town@v2/other.safetensors').sha256)\n"
        "find('hf://lab/none')"
    )
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    run = subprocess.run([sys.executable, "-c", code], env=others | settings, capture_output=True, text=True)
    assert run.stdout.split() == [digest] * 2
    assert "ModelError: 'hf://lab/none' could not be fetched" in run.stderr
    assert "hf_secret" not in run.stderr


@pytest.mark.parametrize("place", ["runs/hanoi", "old/mine.safetensors", "a/b/c", "./a", "~nobody-here/a"])
def test_a_mistyped_path_is_not_sent_to_the_hub(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args, **options: pytest.fail("sent"))
    with pytest.raises(ModelError, match=r"Unknown model.*hf://owner/name"):
        models.find(place)


@pytest.mark.parametrize(
    "address",
    [
        "https://127.0.0.1/m.safetensors?sig=SECRET",
        "https://127.0.0.1/m.safetensors?sig=SECRET" + "0" * 5000,
        "https://me:SECRET@127.0.0.1/m.safetensors",
        "hf://me:SECRET@lab/town",
        "hf://lab/town/m.safetensors?token=SECRET",
        "hf_SECRET" + "a" * 28,
    ],
    ids=range(6),
)
def test_errors_hold_no_token(address, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args, **options: pytest.fail("sent"))
    with pytest.raises(ModelError) as raised:
        as_cube(revisits(1, 2, 2)).sr.upscale(address)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_a_module_with_nan_weights_is_refused():
    module = torch.nn.ConvTranspose2d(4, 4, 2, 2)
    module.bias.data[1] = np.nan
    with pytest.raises(ModelError, match="NaN"):
        as_cube(revisits(1, 2, 2)).sr.upscale(module, scale=2)
