"""LPIPS and opensr-test's scores against the packages that define them."""

import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from helpers import BANDS, as_cube, no_computing, texture
from safetensors.torch import load_file
from scipy import ndimage
from skimage.registration import phase_cross_correlation

from cubesr.blocks import passes
from cubesr.core.grid import Grid
from cubesr.errors import InputError, ModelError
from cubesr.metrics import lpips, opensr
from cubesr.metrics.scores import evaluate

THEIR_NAMES = {"hallucination": "ha_metric", "omission": "om_metric", "improvement": "im_metric"}
SEVEN = ["reflectance", "spectral", "spatial", "synthesis", *THEIR_NAMES]


def triple(height, width, scale=4, shift=(1.3, -0.6)):
    """A coarse image, a flawed sharp one and the truth."""
    truth = texture(scale * height, scale * width) + 2 * ndimage.gaussian_filter(
        texture(scale * height, scale * width, 2) - 0.1, (0, 2, 2)
    )
    coarse = ndimage.gaussian_filter(truth, (0, 1.5, 1.5)).reshape(4, height, scale, width, scale).mean((2, 4))
    ours = ndimage.shift(ndimage.gaussian_filter(truth, (0, 0.7, 0.7)), (0, *shift), mode="reflect")
    return coarse, 0.8 * ours + 0.3 * texture(*truth.shape[1:], 1), truth


def labelled(coarse, *sharp):
    cube = as_cube(coarse[None]).isel(time=0)
    grid = Grid.of(cube).finer(sharp[0].shape[1] // coarse.shape[1])
    layers = ({band: (("y", "x"), each[n]) for n, band in enumerate(BANDS)} for each in sharp)
    return cube, *(grid.label(xr.Dataset(each)) for each in layers)


def seven_of(coarse, ours, truth):
    cube, image, reference = labelled(coarse, ours, truth)
    scores = evaluate(image, reference, cube=cube, metrics="opensr").compute()
    return {name: scores[name].item() for name in SEVEN}


def oracle(*images):
    found = pytest.importorskip("opensr_test").Metrics().compute(*map(torch.from_numpy, images))
    return {name: found[THEIR_NAMES.get(name, name)] for name in SEVEN}


@pytest.mark.parametrize(("scale", "block_px", "levels"), [(4, 1024, None), (4, 64, None), (2, 50, 255), (8, 96, None)])
def test_opensr_scores_equal_the_packages(scale, block_px, levels, monkeypatch):
    monkeypatch.setattr(passes, "BLOCK_PX", block_px)
    images = triple(176 // scale, 208 // scale, scale)
    images = [np.round(each * levels) / levels for each in images] if levels else images
    assert seven_of(*images) == pytest.approx(oracle(*images), rel=3e-3)


@pytest.mark.parametrize("shape", [(40, 4200), (4201, 41), (63, 64)])
def test_the_shift_of_a_blurred_image_is_scikit_images(shape, monkeypatch):
    monkeypatch.setattr(opensr, "_STRIP_PIXELS", 50_000)
    truth = texture(*shape)[0]
    blurred = ndimage.shift(ndimage.gaussian_filter(truth, 1), (1.3, -0.6), mode="reflect")
    found = opensr.correlate_phase(*(da.from_array(each, 1000) for each in (truth, blurred))).compute()
    assert found == pytest.approx(phase_cross_correlation(truth, blurred, upsample_factor=50)[0], abs=1e-5)


def test_past_one_fourier_tile_the_shift_is_found_from_several(monkeypatch):
    monkeypatch.setattr(passes, "BLOCK_PX", 128)
    monkeypatch.setattr(opensr, "_MAX_FFT_PX", 128)
    images = triple(80, 150)
    found, expected = seven_of(*images), oracle(*images)
    assert found.pop("spatial") == pytest.approx(expected.pop("spatial"), abs=0.03)
    assert found == pytest.approx(expected, rel=0.01)


@pytest.mark.filterwarnings("ignore:Estimated translation")
def test_a_shift_past_five_pixels_is_not_applied():
    images = triple(40, 40, shift=(0, 24))
    assert seven_of(*images) == pytest.approx(oracle(*images), rel=3e-3, nan_ok=True)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_opensr_scores_leave_out_no_data():
    coarse, ours, truth = triple(60, 100, shift=(0, 0))
    expected = seven_of(coarse[..., :64], ours[..., :256], truth[..., :256])
    coarse[..., 60:], ours[:, 100:104, 50:54], truth[:, 20:24, 30:34] = np.nan, np.nan, np.nan
    found = seven_of(coarse, ours, truth)
    assert found.pop("spatial") == pytest.approx(expected.pop("spatial"), abs=0.05)
    assert found == pytest.approx(expected, rel=0.02)
    assert np.isnan(list(seven_of(coarse, ours * np.nan, truth).values())).all()


def test_opensr_scores_are_lazy_and_chunks_change_nothing(monkeypatch):
    monkeypatch.setattr(passes, "BLOCK_PX", 64)
    cube, image, reference = labelled(*triple(36, 28))
    with no_computing():
        lazy = evaluate(image.chunk(70), reference.chunk(x=50), cube=cube.chunk(20), metrics="opensr")
    xr.testing.assert_identical(lazy.compute(), evaluate(image, reference, cube=cube, metrics="opensr").compute())
    assert set(SEVEN) & set(evaluate(image, cube=cube, metrics="opensr")) == {"reflectance", "spectral", "spatial"}


@pytest.fixture(scope="module")
def their_lpips(vgg16):
    package = pytest.importorskip("lpips")
    weights = load_file(vgg16)
    torchvision = pytest.importorskip("torchvision")
    vgg = torch.nn.Module()
    vgg.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    assert not vgg.load_state_dict(weights, strict=False).missing_keys
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torchvision.models, "vgg16", lambda pretrained: vgg)
        network = package.LPIPS(net="vgg", verbose=False)
    return lambda *images: network(*(torch.from_numpy(each[None, :3]) for each in images), normalize=True).item()


def test_lpips_in_blocks_equals_the_packages(their_lpips, hub_offline, monkeypatch):
    monkeypatch.setattr(lpips, "BLOCK_PX", 128)
    coarse, ours, truth = triple(9, 67)
    _, image, reference = labelled(coarse, ours, truth)
    scores = evaluate(image[BANDS[::-1]], reference, metrics="lpips", data_range=0.8)
    assert float(scores.lpips) == pytest.approx(their_lpips(ours / 0.8, truth / 0.8), rel=1e-4)


def test_lpips_leaves_out_no_data(their_lpips, hub_offline):
    coarse, ours, truth = triple(12, 32)
    expected = their_lpips(ours, truth)
    truth[..., 80:], ours[..., 80:] = np.nan, 1
    _, image, reference = labelled(coarse, ours, truth)
    assert float(evaluate(image, reference, metrics="lpips").lpips) == pytest.approx(expected, rel=0.1)


def test_lpips_says_what_it_lacks(monkeypatch):
    _, image, reference = labelled(*triple(8, 8))
    assert "lpips" not in evaluate(image[["red", "nir"]], reference, metrics="all")
    with pytest.raises(InputError, match="needs the bands"):
        evaluate(image[["red", "nir"]], reference, metrics="lpips")
    monkeypatch.setattr(lpips, "find_spec", lambda _: None)
    with pytest.raises(ModelError, match=r"cubesr\[lpips\]"):
        evaluate(image, reference, metrics="lpips")
