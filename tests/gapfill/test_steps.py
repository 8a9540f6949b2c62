"""The steps of gap filling that have a plain oracle."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from cubesr.gapfill.match import FineImage
from cubesr.gapfill.resample import change_scale
from cubesr.imaging.tone import apply_tone_curves


def draw(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("scale", "new_scale"), [(3, 4), (4, 3), (4, 2), (4, 4), (4, 6), (10, 4), (4, 16), (16, 4)])
def test_a_change_of_scale_is_torch_s(scale, new_scale):
    image, shape = draw(2, 5 * scale, 7 * scale), (5 * new_scale, 7 * new_scale)
    options = {"mode": "bicubic", "antialias": scale > new_scale} if scale % new_scale else {"mode": "area"}
    expected, onto = F.interpolate(image[None], shape, **options)[0], torch.ones(2, *shape)
    change_scale(image, scale, new_scale, onto=onto)
    inner = np.s_[:, 2:-2, 2:-2] if options.get("antialias") else ...  # torch does not repeat the edge then
    assert torch.allclose(change_scale(image, scale, new_scale)[inner], expected[inner], atol=1e-5)
    assert torch.allclose(onto[inner], 1 + expected[inner], atol=1e-5)


def test_sharpening_comes_before_the_change_of_scale():
    image, taps = draw(1, 24, 24), torch.tensor([-0.1, 1.2, -0.1])
    sharper = F.conv2d(F.pad(image, (1, 1, 1, 1), "replicate"), taps.outer(taps)[None, None])
    error = change_scale(image, 4, 8, sharpening=0.1) - change_scale(sharper, 4, 8)
    assert error[:, 4:-4, 4:-4].abs().max() < 1e-5


@pytest.mark.parametrize(
    ("curve", "expected"), [((0, 4, -4), [0, 0.75, 1, 1]), ((1, -4, 4), [0, 0, 0, 1]), ((1, 2, 0), [1, 1.5, 2, 3])]
)
def test_a_tone_curve_stays_level_past_its_vertex(curve, expected):
    values, curves = torch.tensor([[[0, 0.25], [0.5, 1]]]), torch.tensor(curve).float().view(3, 1, 1, 1)
    assert apply_tone_curves(values, curves).flatten().tolist() == expected


def test_inpainting_keeps_every_pixel_with_data():
    image = (1 + draw(3, 24, 32)).numpy()
    image[:, 5:14, 8:] = np.nan
    found = FineImage.of(image.copy(), 4)
    assert np.array_equal(np.where(found.has_data, found.image, np.nan), image, equal_nan=True)
    assert 1 <= found.image.min() <= found.image.max() <= 2
    assert np.array_equal(found.known, np.isfinite(image[0]).reshape(6, 4, 8, 4).all((1, 3)))
