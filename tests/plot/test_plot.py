"""What pictures show, and where."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import BANDS, TARGET, as_cube, clear_scl, cover, revisits, texture
from matplotlib import pyplot
from matplotlib.image import imread
from rasterio.warp import transform

import cubesr
from cubesr.core.grid import Grid
from cubesr.errors import InputError, OutputExistsError
from cubesr.imaging.stretch import Stretch, to_rgba
from cubesr.plot.figure import to_data_uri
from cubesr.plot.plots import Plots

LINEAR = (0, 0.5, 1)


def shown(picture, panel=0):
    return np.asarray(picture.axes[panel].images[0].get_array())


def titles(picture):
    return [axes.get_title() for axes in picture.axes]


def legend(picture):
    return [text.get_text() for text in picture.legends[0].texts]


def decoded(uri):
    return np.rint(255 * imread(io.BytesIO(base64.b64decode(uri.partition(",")[2]))))


def repeated(cube):
    """The same picture on a grid four times finer."""
    bands = {band: (cube[band].dims, cube[band].values.repeat(4, -1).repeat(4, -2)) for band in BANDS}
    return Grid.of(cube).finer(4).label(xr.Dataset(bands, {"time": cube["time"]}))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def cube():
    return as_cube(revisits(3, 24, 32))


def test_colours_are_the_bands_and_no_data_is_transparent(cube):
    cube["green"][1, 2, 3] = np.nan
    for band in BANDS:
        cube[band][1, 5, 6] = 0
    known = np.ones((24, 32), bool)
    known[2, 3] = known[5, 6] = False
    for method, bands in [(Plots(cube), BANDS[:3]), (Plots(cube).false_colour, ["nir", "red", "green"])]:
        rgba = shown(method(time="2023-06-21", stretch=LINEAR))
        expected = np.dstack([cube[band][1] for band in bands]) * 510
        np.testing.assert_allclose(rgba[known, :3], expected[known], atol=0.51)
        np.testing.assert_array_equal(rgba[..., 3], 255 * known)


@pytest.mark.parametrize(
    "form",
    [
        lambda cube: cube.to_dataarray("band").transpose("x", "time", "band", "y"),
        lambda cube: cube.chunk(x=10),
        lambda cube: cube.isel(time=1),
        lambda cube: cube.isel(time=1, drop=True),
        lambda cube: cube.drop_vars("time"),
        lambda cube: cube.isel(time=[2, 0, 1]),
    ],
)
def test_forms_of_a_cube_give_one_picture(cube, form):
    np.testing.assert_array_equal(shown(Plots(form(cube))()), shown(Plots(cube)()))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_eight_bit_images_keep_their_look(dtype):
    frames = np.random.default_rng(0).integers(1, 255, (1, 4, 24, 32)).astype(dtype)
    frames[..., :4] = 255
    archive = as_cube(frames)
    for band in BANDS:
        archive[band].attrs["nodata"] = 255
    rgba = shown(Plots(archive)())
    np.testing.assert_allclose(rgba[:, 4:, :3], frames[0, :3, :, 4:].transpose(1, 2, 0), atol=3)
    assert not rgba[:, :4, 3].any()


def test_data_uri_holds_the_pixels():
    rgba = to_rgba(np.where(np.eye(8), np.nan, texture(8, 8)[:3]), Stretch(0, 0.3))
    np.testing.assert_array_equal(decoded(to_data_uri(rgba)), rgba)


def test_the_default_date_is_clear():
    frames = revisits(5, 16, 16)
    cover(frames, scl := clear_scl(frames), np.s_[1:4, :8])
    assert titles(Plots(as_cube(frames, scl=scl))()) == ["2023-06-15, 10 m"]


def test_the_default_date_is_clear_without_an_scl():
    frames = revisits(5, 48, 48)
    frames[2, :, 10:40, 10:40] = 0.7
    assert titles(Plots(as_cube(frames))())[0][:10] in ("2023-06-20", "2023-06-30")


def test_a_moment_shows_its_own_day_though_another_is_nearer():
    cube = as_cube(revisits(2, 8, 8), days=[0, 1])
    assert titles(Plots(cube)(time="2023-06-15T23:30")) == ["2023-06-15, 10 m"]


def test_a_single_coarse_date_picks_the_date_of_a_fine_series(cube):
    assert titles(Plots(repeated(cube)).compare(cube.isel(time=0))) == ["2023-06-15, 10 m", "2023-06-15, 2.5 m"]


def test_a_large_image_is_averaged():
    stripes = np.broadcast_to(np.tile(np.float32([0.1, 0.3]), 1000), (1, 4, 2, 2000))
    rgba = shown(Plots(as_cube(stripes))(stretch=LINEAR))
    assert rgba.shape == (1, 1000, 4)
    assert (rgba[..., :3] == 102).all()


def test_centre_is_in_degrees_or_in_the_crs(cube):
    (lon,), (lat,) = transform(32631, 4326, [400_105], [4_999_905])
    for centre in [(lon, lat), (400_105, 4_999_905)]:
        axes = Plots(cube)(centre=centre, width_m=50).axes[0]
        assert (axes.get_xlim(), axes.get_ylim()) == ((400_080, 400_130), (4_999_880, 4_999_930))
    with pytest.raises(InputError, match="Longitude comes first"):
        Plots(cube)(centre=(lat, lon))


def test_degrees_are_not_squashed(cube):
    lonlat = cube.assign_coords(x=5 + np.arange(32) / 1e4, y=60 - np.arange(24) / 1e4).rio.write_crs(4326)
    assert Plots(lonlat)().axes[0].get_aspect() == pytest.approx(2, rel=0.01)


def test_before_and_after_line_up_on_the_screen(cube):
    fine = repeated(cube).isel(time=2, y=slice(3, 70), x=slice(5, 99))
    picture = Plots(fine).compare(cube)
    assert titles(picture) == titles(Plots(cube).compare(fine)) == ["2023-06-25, 10 m", "2023-06-25, 2.5 m"]
    screen = imread(io.BytesIO(picture._repr_png_()))[::-1]
    centres = np.stack(np.meshgrid(fine["x"][1:-1], fine["y"][1:-1]), -1).reshape(-1, 2)
    left, right = (screen[*axes.transData.transform(centres).astype(int).T[::-1]] for axes in picture.axes)
    np.testing.assert_array_equal(left, right)
    np.testing.assert_array_equal(np.rint(255 * right), shown(picture, 1)[1:-1, 1:-1].reshape(-1, 4))


def test_one_stretch_shows_a_difference_in_brightness_unless_units_differ(cube):
    darker = Plots(repeated(cube) / 2).compare(cube)
    assert shown(darker, 1)[..., :3].mean() < 0.7 * shown(darker, 0)[..., :3].mean()
    eight_bit = Plots(repeated(cube) * 800).compare(cube)
    assert "own stretch" in eight_bit.get_suptitle()
    assert all(shown(eight_bit, panel)[..., :3].std() > 10 for panel in (0, 1))


def test_slider_places_each_image_by_its_grid(cube):
    fine = repeated(cube).isel(time=0, y=slice(1, 41), x=slice(2, 82))
    after, before = (attributes for tag, attributes in Page(Plots(fine).slider(cube).html).tags if tag == "img")
    assert "left:0.0000%;top:0.0000%;width:100.0000%;height:100.0000%" in after["style"]
    assert "left:-2.5000%;top:-2.5000%;width:105.0000%;height:110.0000%" in before["style"]
    np.testing.assert_array_equal(decoded(before["src"]).repeat(4, 0).repeat(4, 1)[1:41, 2:82], decoded(after["src"]))


def test_labels_stay_text_and_the_slider_stands_alone(cube, tmp_path):
    text = '"><script>x</script> {left} $\\nope$ é'
    options = {"labels": (text, text), "title": text}
    slider = Plots(cube).slider(cube, **options)
    page = Page(slider.save(tmp_path / "page.html").read_text("utf-8"))
    assert page.text.count(text) == 3
    assert not {tag for tag, _ in page.tags} & {"script", "link", "style"}
    assert all("id" not in a and a.get("src", "data:").startswith("data:") for _, a in page.tags)
    assert [a["type"] for tag, a in page.tags if tag == "input"] == ["range"]
    assert Plots(cube).compare(cube, **options)._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(OutputExistsError):
        slider.save(tmp_path / "page.html")


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_pyplot_holds_a_picture_only_when_asked(cube):
    pyplot.switch_backend("agg")
    pyplot.close("all")
    picture = Plots(cube)()
    assert not pyplot.get_fignums()
    picture.show()
    assert pyplot.gcf() is picture
    axes = pyplot.subplots()[1]
    assert Plots(cube)(ax=axes) is axes
    assert axes.images[0].get_extent() == [400_000, 400_320, 4_999_760, 5_000_000]
    pyplot.close("all")


def test_timeline_has_the_clouds_and_the_choices_of_its_tile():
    frames = revisits(6, 32, 330)
    cover(frames, scl := clear_scl(frames), np.s_[1, :, 192:])
    cover(frames, scl, np.s_[2, :8, 192:])
    cube = as_cube(frames, scl=scl)
    dates = cube.sr.select_revisits(3, target=TARGET)["tile_date"].values[:, 0]
    assert (dates[:, 0] != dates[:, 1]).any()
    for tile, x, clear in [(0, 400_500, [1] * 6), (1, 403_000, [1, 0, 0.75, 1, 1, 1])]:
        picture = Plots(cube).revisits(3, target=TARGET, centre=(x, 4_999_900))
        assert titles(picture)[1:] == [f"{rank}: {str(day)[:10]}" for rank, day in enumerate(dates[:, tile], 1)]
        heights = [[bar.get_height() for bar in bars] for bars in picture.axes[0].containers]
        assert (heights[0], heights[2]) == (clear, [1 - share for share in clear])


def test_timeline_shows_clouds_without_an_scl():
    frames = revisits(5, 48, 48)
    frames[2] = 0.7
    clear = Plots(as_cube(frames)).revisits(target=TARGET).axes[0].containers[0]
    assert [bar.get_height() for bar in clear] == [1, 1, 0, 1, 1]


def test_stable_masks_tell_no_data_from_change():
    frames = revisits(2, 32, 64)
    frames[1, ..., 20:44], frames[1, ..., 60:] = texture(32, 24, seed=5), np.nan
    cover(frames, scl := clear_scl(frames), np.s_[0, :, 56:60])
    archive = as_cube(frames, scl=scl)
    mask = archive.sr.stable_mask()
    picture = Plots(mask)()
    stable = shown(picture)[0, 0]
    np.testing.assert_array_equal((shown(picture) == stable).all(-1), mask[0])
    np.testing.assert_array_equal(shown(Plots(mask.isel(pair=0))()), shown(picture))
    beside = shown(Plots(mask).stable(archive), 2)
    np.testing.assert_array_equal(beside[:, :56], shown(picture)[:, :56])
    assert not beside[:, 56:, 3].any()
    with pytest.raises(InputError, match="made from"):
        Plots(mask).stable(archive.isel(time=[0]))


def test_years_show_their_source(cube):
    cube = cube.assign_coords(time=pd.to_datetime(["2019-06-15", "2020-06-15", "2021-06-15"]))
    series = cubesr.fill_gaps(cube, repeated(cube).isel(time=[0]), model=None).compute()
    picture = Plots(series).years()
    assert titles(picture)[:3] == ["2019-06-15", "2020-06-15", "2021-06-15"]
    patches = dict(zip(legend(picture), picture.legends[0].get_patches(), strict=True))
    for label, value, year in [("observed", 1, 0), ("borrowed from 2019", 2019, 2)]:
        colour = np.rint(255 * np.array(patches[label].get_facecolor()))
        np.testing.assert_array_equal((shown(picture, 3 + year) == colour).all(-1), series["source"][year] == value)


def test_a_long_series_shows_a_date_a_year():
    cube = as_cube(revisits(12, 8, 8), days=200 + 90 * np.arange(12))
    assert [title[:4] for title in titles(Plots(cube).years())] == ["2024", "2025", "2026"]
    assert titles(Plots(cube).years(times=["2024-01-02", 2026, "2025-03"])) == [
        "2024-01-01",
        "2026-06-19",
        "2025-03-26",
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cube: Plots(cube[["red"]])(), "three of"),
        (lambda cube: Plots(cube)(stretch=(1, 0)), "black and of white"),
        (lambda cube: Plots(cube)(width_m=-1), "metres"),
        (lambda cube: Plots(cube)(centre="Hanoi"), "longitude"),
        (lambda cube: Plots(cube.drop_vars("time"))(time=TARGET), "no dates"),
        (lambda cube: Plots(cube).compare(cube.rio.write_crs(32632)), "rio.reproject"),
        (lambda cube: Plots(cube).compare(cube.assign_coords(x=cube["x"] + 1e4)), "share no ground"),
        (lambda cube: Plots(cube).stable(), "stable_mask"),
        (lambda cube: Plots(cube.sr.upscale("bicubic")).revisits(), "on the cube"),
    ],
)
def test_refusals(cube, call, message):
    with pytest.raises(InputError, match=message):
        call(cube)


def test_a_period_is_compared_with_the_day_that_it_shows():
    cube = as_cube(0.4 * revisits(2, 16, 16), days=[-15, 5])
    fine = cube.sr.upscale("bicubic", target="2023-06")
    assert titles(Plots(fine).compare(cube)) == ["2023-06-20, 10 m", "bicubic, 2023-06-20, 2.5 m"]
