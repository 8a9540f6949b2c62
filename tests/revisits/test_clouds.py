import dask.array as da
import numpy as np
import pytest
import rasterio
import torch
import xarray as xr
from helpers import BANDS, CLOUD, SNOW, TARGET, as_cube, clear_scl, no_computing, pixels
from scipy import ndimage

import cubesr
from cubesr.errors import InputError
from cubesr.imaging.morphology import dilate, opening

DAYS = [-15, -10, -5, 0, 5, 10, 15]
NOW = DAYS.index(0)
SIDE = 96
PATCH = np.s_[30:60, 34:62]
GROUND = {
    "harvest": (0.2, 0.16, 0.11, 0.3),
    "plough": (0.07, 0.055, 0.04, 0.13),
    "flood": (0.03, 0.045, 0.035, 0.02),
    "muddy flood": (0.09, 0.08, 0.05, 0.06),
    "burn": (0.04, 0.035, 0.03, 0.08),
    "white roof": (0.6, 0.6, 0.6, 0.6),
}


def fields(count=7, side=SIDE):
    """Crops and hedges with sharp edges, as (time, band, y, x)."""
    rng = np.random.default_rng(0)
    plots = rng.uniform(0.7, 1.3, (side // 8,) * 2).repeat(8, 0).repeat(8, 1) * rng.uniform(0.8, 1.2, (side, side))
    ground = np.reshape([0.045, 0.07, 0.035, 0.33], (4, 1, 1)) * ndimage.gaussian_filter(plots, 0.5)
    return (ground + rng.normal(0, 0.001, (count, *ground.shape))).astype("float32")


def disc(radius, softness, centre=(48, 48), side=SIDE):
    distance = np.hypot(*(np.indices((side, side)) - np.reshape(centre, (2, 1, 1))))
    return (0.5 - 0.5 * np.tanh((distance - radius) / softness)).astype("float32")


def spoil(image, kind, **place):
    """In place. Gives the pixels that must be masked."""
    cover = disc(**{"radius": 18, "softness": 4} | place, side=image.shape[-1])
    if kind == "shadow":
        image *= 1 - cover * np.reshape([0.6, 0.55, 0.5, 0.7], (4, 1, 1))
    else:
        image += {"cloud": 1, "haze": 0.1}[kind] * cover * (0.65 - image)
    return cover > (0.1 if kind == "cloud" else 0.6)


def paint(frames, colour, patch=PATCH):
    share = np.zeros(frames.shape[-2:], "float32")
    share[patch] = 1
    frames += ndimage.gaussian_filter(share, 0.5) * (np.reshape(colour, (4, 1, 1)) - frames)


def hidden(frames, days=DAYS, scl=None, **layers):
    cube = as_cube(frames, days, scl).assign({name: (("time", "y", "x"), layer) for name, layer in layers.items()})
    return cube.sr.cloud_mask().values


def shown(cube, **options):
    return cube.sr.select_revisits(3, **{"target": TARGET} | options).isel(revisit=0).compute()


@pytest.mark.parametrize("kind", ["cloud", "haze", "shadow"])
@pytest.mark.parametrize("step", [0, NOW, 6])
@pytest.mark.parametrize("with_scl", [False, True])
def test_what_the_scl_missed_is_found_on_its_own_date_only(kind, step, with_scl):
    frames = fields()
    spoilt = spoil(frames[step], kind)
    mask = hidden(frames, scl=clear_scl(frames) if with_scl else None)
    assert mask[step][spoilt].all()
    assert not mask[step][disc(38, 0.1) < 0.5].any()
    assert not np.delete(mask, step, 0).any()


def test_a_run_of_overcast_and_hazy_dates_is_seen_through():
    frames = fields()
    frames[[1, 2, 4]] = 0.5
    frames[3] += 0.06
    assert hidden(frames).mean((1, 2)).tolist() == [0, 1, 1, 1, 1, 0, 0]


def test_haze_that_lasts_for_weeks_is_not_taken_for_change():
    frames = fields()
    frames[1:6] += 0.07
    assert hidden(frames).mean((1, 2)).tolist() == [0, 1, 1, 1, 1, 1, 0]


def test_haze_over_open_water_is_found():
    frames = fields()
    paint(frames, GROUND["flood"], np.s_[:, :])
    haze = disc(25, 4)
    frames[NOW] += haze * np.reshape([0.13, 0.13, 0.12, 0.16], (4, 1, 1))
    assert hidden(frames)[NOW, haze > 0.5].all()


def test_pale_ground_is_not_hazy_for_following_a_shadow():
    frames = fields(3) + np.float32(0.12)
    frames[1] *= 1 - 0.5 * disc(30, 3)
    assert hidden(frames, [0, 5, 10]).any((1, 2)).tolist() == [False, True, False]


@pytest.mark.parametrize("change", GROUND)
@pytest.mark.parametrize("steps", [np.s_[NOW:], np.s_[:NOW], np.s_[6:]], ids=["begins", "ends", "latest"])
def test_change_on_the_ground_stays(change, steps):
    frames = fields()
    paint(frames[steps], GROUND[change])
    assert not hidden(frames).any()


@pytest.mark.parametrize("change", ["harvest", "flood", "muddy flood"])
def test_change_that_one_date_alone_shows_stays(change):
    frames = fields()
    paint(frames[NOW], GROUND[change])
    paint(frames[NOW], GROUND["white roof"], np.s_[70:80, 10:20])
    assert not hidden(frames).any()


def test_a_harvest_beside_a_cloud_stays():
    frames = fields()
    paint(frames[NOW:], GROUND["harvest"], np.s_[:, :40])
    spoil(frames[NOW], "cloud", centre=(48, 70))
    assert not hidden(frames)[NOW, :, :36].any()


def test_snow_among_trees_stays_and_cloud_that_the_scl_calls_snow_goes():
    frames, trees = fields(), np.random.default_rng(1).random((SIDE, SIDE)) < 0.2
    frames[2] += ndimage.gaussian_filter(1.0 * ~trees, 0.5) * (0.8 - frames[2])
    frames[4] = 0.7
    scl = clear_scl(frames)
    scl[[2, 4]] = SNOW
    for classes in (scl, None):
        assert hidden(frames, scl=classes).mean((1, 2)).tolist() == [0, 0, 0, 0, 1, 0, 0]


def test_swir_tells_even_snow_from_cloud():
    frames, swir = fields(), np.full((7, SIDE, SIDE), 0.18, "float32")
    frames[[2, 4]], swir[2], swir[4] = 0.8, 0.06, 0.55
    assert hidden(frames, B11=swir).mean((1, 2)).tolist() == [0, 0, 0, 0, 1, 0, 0]


def test_swir_tells_a_burn_on_the_latest_date_from_shadow():
    frames, swir = fields(), np.full((7, SIDE, SIDE), 0.1, "float32")
    swir[6][spoil(frames[6], "shadow")] = 0.25
    assert hidden(frames).any()
    assert not hidden(frames, swir22=swir).any()


@pytest.mark.parametrize("steps", [np.s_[:], np.s_[NOW:]], ids=["old", "new"])
def test_a_roof_that_the_scl_calls_cloud_stays_unless_a_cloud_is_over_it(steps):
    frames = fields()
    scl = clear_scl(frames)
    paint(frames[steps], (0.4,) * 4, np.s_[42:54, 40:56])
    scl[steps, 40:56, 38:58] = CLOUD
    scl[6][spoil(frames[6], "cloud", radius=24)] = CLOUD
    mask = hidden(frames, scl=scl)
    assert not mask[:6].any()
    assert mask[6, 40:56, 38:58].all()


def test_a_salt_flat_stays():
    frames = fields()
    frames += (disc(30, 4) * np.reshape([1, 0.97, 1.02, 1, 0.99, 1.03, 1], (7, 1, 1, 1)) * 0.5).astype("float32")
    assert not hidden(frames).any()


def test_one_image_tells_thick_cloud_from_a_roof():
    (image,) = frames = fields(1)
    cloud = spoil(image, "cloud", centre=(30, 30)) & (image[2] > 0.25)
    paint(image, GROUND["white roof"], np.s_[66:86, 60:90])
    mask = as_cube(frames).isel(time=0, drop=True).sr.cloud_mask()
    assert mask.dims == ("y", "x")
    assert mask.values[cloud].all()
    assert not mask[62:].any()


def test_an_aerial_image_in_display_values_has_no_clouds():
    cube = as_cube(fields(1) + np.float32(0.6))
    assert cube.sr.cloud_mask().all()
    assert not cube.assign_coords(x=cube.x / 2, y=cube.y / 2).sr.cloud_mask().any()


def test_the_mask_is_lazy_and_is_what_upscale_hides_whatever_the_form_of_the_cube():
    frames = fields(side=272)
    spoil(frames[NOW], "cloud", centre=(190, 190))  # where four tiles meet
    spoil(frames[NOW], "shadow", centre=(60, 180))
    cube = as_cube(frames, DAYS)
    upside_down = cube.rename(red="B04").to_dataarray("band").isel(y=slice(None, None, -1)).chunk(time=2, x=100)
    with no_computing():
        mask = upside_down.sr.cloud_mask()
    assert (mask.dims, mask.dtype, mask.rio.crs) == (("time", "y", "x"), bool, cube.rio.crs)
    assert np.array_equal(mask.y, upside_down.y)
    assert 0.02 < mask[NOW].mean() < 0.2
    assert np.array_equal(mask[NOW, ::-1], shown(cube).target_hidden)


def test_detection_reads_only_dates_near_the_target():
    frames, read = fields(60, 32), set()

    def note(block, block_id=None):
        read.add(block_id[0])
        return block

    cube = as_cube(frames, 5 * np.arange(-30, 30)).chunk(time=1)
    cube["blue"].data = da.map_blocks(note, cube.blue.data, meta=np.empty((0, 0, 0), "float32"))
    cube.sr.select_revisits(8, target=TARGET).compute()
    assert 8 <= len(read) <= 10


def test_without_an_scl_no_cloud_is_shown_lent_or_taken_for_the_default_date():
    frames = fields()
    truth = frames[NOW].copy()
    frames[NOW] = 0.42
    spoil(frames[NOW + 1], "cloud")
    cube = as_cube(frames, DAYS)
    best = cube.sr.select_revisits(6, target=TARGET).compute()
    assert np.abs(pixels(best) - truth[:, None]).max() < 0.02
    assert best.target_hidden.all()
    assert cube.sr.select_revisits().time.values == cube.time.values[NOW - 1]


@pytest.mark.parametrize("scrap", [np.s_[20:32, 20:36], np.s_[:4], np.s_[:, :40]])
def test_scraps_that_the_scl_missed_are_not_shown_and_set_no_brightness(scrap):
    frames = fields()
    scl = clear_scl(frames)
    frames[NOW], scl[NOW] = 0.45, CLOUD
    scl[NOW][scrap] = 5
    assert np.array_equal(pixels(shown(as_cube(frames, DAYS, scl))), frames[NOW - 1])


def test_a_donor_is_shown_as_it_is_beside_a_sliver_and_is_never_scaled_far():
    frames = fields(2)
    frames[0, 3] *= 2
    for visible, highest in [(np.s_[:6], 1), (np.s_[:60], 1.35)]:
        mask = np.zeros((2, SIDE, SIDE), bool)
        mask[0] = True
        mask[0][visible] = False
        gain = shown(as_cube(frames), mask=mask).nir[80:] / frames[1, 3, 80:]
        assert highest - 0.08 < gain.mean() <= highest


def test_matching_and_registration_keep_dark_water_positive():
    frames = fields(2)
    frames[0] *= 0.75
    frames[..., 40:50, 40:50], frames[..., 44, 44] = 0.001, 0.6
    frames[1] = ndimage.shift(frames[1], (0, 0.4, 0.4), order=1, mode="nearest")
    mask = np.zeros((2, SIDE, SIDE), bool)
    mask[0, 30:60, 30:60] = True
    assert pixels(shown(as_cube(frames), mask=mask)).min() > 0


@pytest.mark.parametrize("bands", [BANDS[::-1], ["red"], ["nir", "blue"]])
def test_a_model_of_any_bands_gets_the_same_clouds(bands):
    frames = fields()
    spoil(frames[NOW], "shadow")
    cube = as_cube(frames, DAYS)
    model = cubesr.models.wrap(torch.nn.Upsample(scale_factor=2), scale=2, bands=bands)
    fine = cube.sr.upscale(model, target=TARGET).compute()
    assert np.array_equal(fine.target_hidden[::2, ::2], shown(cube).target_hidden)
    assert abs(fine[bands[0]][::2, ::2].values - cube[bands[0]][0].values).max() < 0.03


def masks_of(cube):
    mask = xr.zeros_like(cube.red, bool)
    mask[NOW, *PATCH] = True
    return {
        "labelled": mask,
        "bare": mask.values,
        "integers": mask.astype("uint8") * 255,
        "lazy and turned": mask.transpose("x", "time", "y").isel(y=slice(None, None, -1)).chunk(time=1),
        "one day, at midnight": mask[[NOW]].assign_coords(time=[np.datetime64(TARGET, "ns")]),
        "one date selected": mask[NOW],
        "pixel corners": mask.assign_coords(x=mask.x - 5, y=mask.y + 5),
        "more ground": mask.reindex(x=mask.x.values[0] + 10 * np.arange(-3, 120), fill_value=False),
    }


@pytest.mark.parametrize("form", masks_of(as_cube(fields(), DAYS)))
def test_a_users_mask_adds_to_ours(form):
    frames = fields()
    cloud = spoil(frames[NOW], "cloud", centre=(90, 5), radius=10)
    cube = as_cube(frames, DAYS)
    masks = masks_of(cube)
    best = shown(cube, mask=masks[form])
    assert np.array_equal(best.target_hidden[:62], masks["labelled"][NOW, :62])
    assert best.target_hidden.values[cloud].all()
    assert best.red.notnull().all()


def test_a_mask_without_dates_holds_on_all_of_them():
    cube = as_cube(fields(), DAYS)
    water = masks_of(cube)["labelled"][NOW].drop_vars("time")
    assert np.array_equal(shown(cube, mask=water).red.isnull(), water)


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda mask: mask * 0.5, "true or false"),
        (lambda mask: mask[:, ::2, ::2], "same pixels"),
        (lambda mask: mask.assign_coords(x=mask.x + 30), "same pixels"),
        (lambda mask: mask.values[:3], "shape"),
        (lambda mask: mask.assign_coords(time=mask.time + np.timedelta64(400, "D")), "None of the mask's dates"),
        (lambda mask: mask.rio.write_crs(32632), "32632"),
        (lambda mask: mask.to_dataset(), "one boolean array"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(alter, message):
    cube = as_cube(fields(), DAYS)
    with pytest.raises(InputError, match=message):
        cube.sr.upscale("bicubic", mask=alter(masks_of(cube)["labelled"]))


@pytest.mark.parametrize("radius", [1, 2, 3, 12])
def test_morphology_equals_scipy(radius):
    mask = np.random.default_rng(radius).random((31, 18)) < 0.03 / radius
    side = 2 * radius + 1
    assert np.array_equal(dilate(mask, radius), ndimage.maximum_filter(mask, side))
    assert np.array_equal(opening(~mask, radius), ndimage.grey_opening(~mask, side))


@pytest.fixture(scope="module", params=["with SCL", "no SCL"])
def flanders(request, real_data):
    file = np.load(real_data / "sentinel2/flanders.npz")
    cube = as_cube((file["rgbn"] / 1e4).astype("float32"), scl=file["scl"] if request.param == "with SCL" else None)
    return cube.assign_coords(time=file["time"].astype("M8[ns]"))


def test_real_cloudy_days_show_the_ground(flanders):
    days = ["2017-11-05", "2017-12-12", "2018-04-01", "2018-05-21", "2018-07-03", "2018-09-18", "2018-09-23"]
    for day in days:
        best = shown(flanders, target=day)
        assert best.target_hidden.mean() > 0.9, day
        assert best.blue.median() < 0.09, day
        assert (best.blue > 0.2).mean() < 0.005, day


def test_a_real_cloud_s_coloured_fringe_is_not_shown(flanders):
    assert shown(flanders, target="2018-05-21").target_hidden.all()


def test_real_harvests_and_clear_days_stay(flanders):
    days = ["2017-09-26", "2018-02-25", "2018-05-04", "2018-05-26", "2018-07-08", "2018-09-26", "2018-10-08"]
    assert max(shown(flanders, target=day).target_hidden.mean() for day in days) < 0.01


def test_real_months_have_no_cloud_dips(flanders):
    months = flanders.sr.upscale("bicubic", target="2017-11/2018-10", every="MS", revisits=1).compute()
    ndvi = (months.nir - months.red) / (months.nir + months.red)
    assert months.sizes["time"] == 12
    assert months.blue.median(["y", "x"]).max() < 0.075  # the thinnest cloud of the series has 0.08
    assert ndvi.median(["y", "x"]).min() > 0.38  # ploughed fields in May
    assert abs(ndvi).max() <= 1
    assert months.target_hidden.mean() < 0.01


@pytest.mark.parametrize(
    ("site", "snowy", "cloudy"), [("03", [0, 1], [2]), ("14", [0, 1, 3], [7]), ("21", [2, 3], [7]), ("23", [3, 5], [])]
)
def test_real_snow_stays_and_cloud_beside_it_goes(real_data, site, snowy, cloudy):
    frames = []
    for path in sorted((real_data / f"sentinel2/austria/site{site}").glob("*.tif")):
        with rasterio.open(path) as file:
            frames.append(file.read(out_dtype="float32") / 1e4)
    shares = hidden(np.stack(frames), 10 * np.arange(8)).mean((1, 2))
    assert shares[snowy].max() < 0.02
    assert (shares[cloudy] > 0.04).all()
