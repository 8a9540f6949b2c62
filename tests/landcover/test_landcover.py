import itertools
import json
import re
from contextlib import nullcontext
from dataclasses import replace
from html.parser import HTMLParser

import geopandas
import numpy as np
import pytest
import shapely
import torch
import xarray as xr
from affine import Affine
from helpers import BANDS, as_cube, no_computing, pixels, revisits, texture, write_raster
from scipy.stats import spearmanr
from sklearn import metrics

import cubesr
from cubesr import cli, demo, landcover
from cubesr.core.grid import Grid
from cubesr.errors import InputError, ModelError, OutputExistsError
from cubesr.landcover import CLASSES, UNLABELLED, fit, open_labels
from cubesr.landcover.comparison import Experiment, join_rows
from cubesr.landcover.labels import make_map
from cubesr.landcover.tiles import LabelledTile, TileSplit
from cubesr.models.checkpoint import make_checkpoint
from cubesr.sensors import BANDS_20M
from cubesr.training.footprint import locate_footprint, outline_windows, record_footprint
from cubesr.training.losses import BatchErrors, Sample, TextureLoss
from cubesr.training.task_loss import TaskLoss

LEFT, TOP = 400_000, 5_000_000
QUICK = {"epochs": 1, "epoch_steps": 4, "batch": 1, "patch_px": 64, "progress": False}


def sharp(values):
    """(band, y, x) at 2.5 m, at the corner of ``as_cube``'s grid."""
    grid = Grid.of(as_cube(revisits(1, 2, 2))).finer(4)
    image = xr.Dataset({band: (("y", "x"), layer) for band, layer in zip(BANDS, values, strict=False)})
    return Grid(values.shape[1:], grid.transform, grid.crs).label(image)


def box(top, bottom, left, right):
    return shapely.box(LEFT + 2.5 * left, TOP - 2.5 * bottom, LEFT + 2.5 * right, TOP - 2.5 * top)


def polygons(*pairs, column="class"):
    return geopandas.GeoDataFrame({column: [name for name, _ in pairs]}, geometry=[s for _, s in pairs], crs=32631)


def pond_in_a_wood(wood, pond):
    expected = np.full((24, 30), UNLABELLED)
    expected[3:19, 3:25] = wood
    expected[7:15, 7:15] = UNLABELLED
    expected[9:13, 9:13] = pond
    return expected


IMAGE = sharp(texture(24, 30))
POND, WOOD = box(8, 14, 8, 14), box(2, 20, 2, 26)


@pytest.mark.parametrize("form", ["frame", "degrees.geojson", "mercator.gpkg", "other order"])
def test_polygons_keep_only_pixels_whose_neighbours_agree(form, tmp_path):
    source = polygons(("Water ", POND), ("forest", WOOD), (None, box(0, 24, 0, 30)))
    if "." in form:
        source.to_crs(4326 if "degrees" in form else 3857).to_file(source := tmp_path / form)
    with no_computing():
        labels = open_labels(source.iloc[::-1] if form == "other order" else source, like=IMAGE)
    assert json.loads(labels.attrs["classes"]) == list(CLASSES)
    np.testing.assert_array_equal(labels, pond_in_a_wood(CLASSES.index("forest"), CLASSES.index("water")))
    assert labels.rio.transform() == IMAGE.rio.transform()


@pytest.mark.parametrize("form", ["file", "halves", "array", "south up"])
def test_rasters_give_what_polygons_give(form, tmp_path):
    values = np.zeros((1, 120, 150), "uint16")
    values[:, 10:100, 10:130], values[:, 40:70, 40:70] = 300, 20
    values[:, 10:30, 10:130] = 301
    source = write_raster(tmp_path / "whole.tif", values, 0.5)
    if form == "halves":
        write_raster(tmp_path / "parts/a.tif", values[:, :55], 0.5)
        source = write_raster(tmp_path / "parts/b.tif", values[:, 55:], 0.5, (LEFT, TOP - 27.5)).parent
    elif form != "file":
        source = xr.open_dataarray(source, engine="rasterio").isel(y=slice(None, None, 1 if form == "array" else -1))
    labels = open_labels(source, like=IMAGE, classes={0: None, 300: "wood", 301: "wood", 20: "pond"})
    np.testing.assert_array_equal(labels, pond_in_a_wood(0, 1))


def test_a_list_of_numbers_lists_the_values_themselves():
    labels = open_labels(polygons((1, POND), (2, WOOD)), like=IMAGE, classes=[1, 2, 3])
    np.testing.assert_array_equal(labels, pond_in_a_wood(1, 0))


def test_labels_have_no_seam_between_blocks(monkeypatch):
    monkeypatch.setattr("cubesr.landcover.labels.BLOCK_PX", 7)
    labels = open_labels(polygons(("pond", POND), ("wood", WOOD), column="kind"), like=IMAGE)
    assert labels.data.npartitions == 20
    np.testing.assert_array_equal(labels, pond_in_a_wood(1, 0))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (polygons((1, POND), (2, WOOD)), {}, "say what they stand for"),
        (polygons((1, POND), (7, WOOD)), {"classes": CLASSES}, "hold 7"),
        (polygons(("water", POND)), {"column": "cover"}, "Name the one"),
        (polygons(("water", shapely.affinity.translate(POND, 9000))), {}, "outside"),
        (polygons(("pond", POND)), {}, "1 classes"),
    ],
)
def test_unclear_labels_are_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        open_labels(source, like=IMAGE, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scores_equal_scikit_learn_s():
    rng, grid, classes = np.random.default_rng(0), Grid.of(IMAGE), list("abcde")
    truth = rng.choice([0, 1, 2, 3, UNLABELLED], grid.shape, p=[0.5, 0.2, 0.1, 0.05, 0.15]).astype("uint8")
    guess = np.where(rng.random(grid.shape) < 0.6, truth, rng.integers(5, size=grid.shape)).astype("uint8")
    with no_computing():
        scores = landcover.score(make_map(guess, classes, grid).chunk(7), make_map(truth, classes, grid).chunk(11))
    pair = [each[(truth != UNLABELLED) & (guess != UNLABELLED)] for each in (truth, guess)]
    np.testing.assert_array_equal(scores.confusion, metrics.confusion_matrix(*pair))
    assert float(scores.accuracy) == pytest.approx(metrics.accuracy_score(*pair))
    assert float(scores.miou) == pytest.approx(metrics.jaccard_score(*pair, labels=range(4), average="macro"))
    assert float(scores.miou_micro) == pytest.approx(metrics.jaccard_score(*pair, average="micro"))
    np.testing.assert_allclose(scores.class_accuracy, [*metrics.recall_score(*pair, average=None)[:4], np.nan])
    with pytest.raises(InputError, match="another grid"):
        landcover.score(make_map(guess, classes, grid), make_map(truth, classes, grid.part(np.s_[1:25, 0:30])))


def test_a_tile_that_a_test_area_touches_is_never_learnt_from():
    labels = open_labels(polygons(("water", box(0, 512, 0, 512))), like=sharp(np.zeros((1, 512, 640), "f4")))
    area = polygons(("", box(100, 256, 0, 130)))
    split = TileSplit.of(labels.data, Grid.of(labels.to_dataset()), validation=None, test=area, with_test=True)
    assert split.tiles("test") == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert (len(split.tiles("validation")), len(split.tiles("train"))) == (2, 10)


def test_scattered_tiles_are_packed_and_keep_their_neighbours():
    split = TileSplit(Grid((6420, 6400), Grid.of(IMAGE).transform, IMAGE.rio.crs), 64, {})
    tiles = {(3, 50): texture(64, 64), (3, 51): texture(64, 64, 1), (100, 7): texture(20, 64, 2)}
    image = split.pack(tiles, BANDS).to_dataarray().data
    assert image.shape[1:] == (148, 256)
    np.testing.assert_array_equal(image[:, :64, 128:], np.concatenate([tiles[3, 50], tiles[3, 51]], 2))
    for at, tile in split.unpack(image[0], list(tiles)).items():
        np.testing.assert_array_equal(tile, tiles[at][0])


@pytest.fixture(scope="module")
def survey(town, tmp_path_factory):
    """The demo's cube, its 8-bit sharp image and labels, and the paths of those two."""
    cube, paths = cubesr.open_sentinel2(town), demo.make_archive(tmp_path_factory.mktemp("survey"))
    reference = cubesr.open_archive(paths[0], like=cube).isel(time=0).compute()
    return cube.compute(), reference, open_labels(paths[1], like=reference, classes=CLASSES).compute(), paths


@pytest.fixture(scope="module")
def centre(survey):
    """The cube, the image and the labels of 192 px of the town, in nine tiles."""
    cube, reference, labels, _ = survey
    fine = {"y": slice(256, 448), "x": slice(256, 448)}
    return cube.isel(y=slice(64, 112), x=slice(64, 112)), reference.isel(fine), labels.isel(fine)


@pytest.fixture(scope="module")
def segmenter(survey, tmp_path_factory):
    path = tmp_path_factory.mktemp("segmenter") / "new" / "town.safetensors"
    _, reference, labels, _ = survey
    west = {"x": slice(256)}
    landcover.train_segmenter(
        reference.isel(west),
        labels.isel(west),
        out=path,
        epochs=3,
        epoch_steps=25,
        batch=1,
        learning_rate=5e-3,
        progress=False,
    )
    return path


def test_a_segmenter_maps_ground_that_it_never_saw(survey, segmenter):
    _, reference, labels, _ = survey
    east = {"x": slice(256, None)}
    with no_computing():
        scores = landcover.score(landcover.segment(reference.isel(east), segmenter), labels.isel(east))
    scores = scores.compute()
    assert scores.accuracy > scores.confusion.sum("predicted").max() / scores.confusion.sum() + 0.1


def test_maps_ignore_chunks_and_keep_holes_dates_and_the_grid(survey, segmenter):
    image = survey[1].isel(y=slice(5, 225), x=slice(50)).copy(deep=True)
    image["red"][20:30, 20:30] = np.nan
    whole = landcover.segment(image, segmenter).compute()
    series = xr.concat([image.assign_coords(time=image.time + np.timedelta64(n, "D")) for n in (0, 1)], "time")
    chunked = landcover.segment(series[BANDS[::-1]].chunk(y=37, x=23), segmenter)
    np.testing.assert_array_equal(chunked, [whole] * 2)
    np.testing.assert_array_equal(chunked.time, series.time)
    np.testing.assert_array_equal(landcover.segment(image.isel(y=slice(None, None, -1)), segmenter), whole[::-1])
    np.testing.assert_array_equal(whole == UNLABELLED, image.red.isnull())
    assert whole.rio.transform() == image.rio.transform(recalc=True)


def test_a_stored_map_has_no_class_between_two_others(tmp_path):
    numbers = np.tile(np.array([0, 6, UNLABELLED], "uint8"), (1100, 3))
    classes = make_map(numbers, CLASSES, Grid.of(sharp(numbers[None])))
    classes.sr.to_cog(tmp_path / "map.tif", progress=False)
    coarse = xr.open_dataarray(tmp_path / "map.tif", engine="rasterio", open_kwargs={"overview_level": 0})
    assert set(coarse.fillna(0).values.ravel()) <= {0, 6}
    with pytest.raises(InputError, match="overviews"):
        classes.sr.to_zarr(tmp_path / "map.zarr", overviews=True, progress=False)


def test_a_segmenter_refuses_what_it_was_not_made_for(survey, segmenter):
    cube, reference, labels, _ = survey
    with pytest.raises(InputError, match="same unit"):
        landcover.segment(reference / 500, segmenter).compute()
    with pytest.raises(InputError, match=r"lacks \['nir'\]"):
        landcover.segment(reference.drop_vars("nir"), segmenter)
    with pytest.raises(ModelError, match="does not upscale"):
        cube.sr.upscale(segmenter)
    with pytest.raises(ModelError, match="no land-cover network"):
        landcover.segment(reference, "sen4x")
    with pytest.raises(OutputExistsError):
        landcover.train_segmenter(reference, labels, out=segmenter)


def test_unlabelled_pixels_teach_nothing():
    logits, labels = torch.randn(1, 3, 4, 4, requires_grad=True), torch.full((1, 4, 4), UNLABELLED)
    labels[0, 0] = 2
    (loss := fit.masked_cross_entropy(logits, labels)).backward()
    assert float(loss.detach()) == pytest.approx(float(-logits.detach().log_softmax(1)[0, 2, 0].mean()))
    assert not logits.grad[..., 1:, :].any()


def test_augmented_patches_keep_their_labels_on_their_pixels():
    labels = np.random.default_rng(0).integers(2, size=(96, 96), dtype="uint8")
    image = labels[None].astype("float32")
    image[:, 40:50, 40:50] = np.nan
    for patch in fit._Patches([LabelledTile(image, labels)], 64).draw(12, np.random.default_rng(0)):
        labelled = patch.labels != UNLABELLED
        assert (~labelled).sum() == 100
        np.testing.assert_array_equal(patch.image[0][labelled] > 0, patch.labels[labelled])


def test_labels_count_only_where_the_cube_and_the_reference_have_data(centre):
    cube, reference, labels = centre
    holed = cube.where(cube.x > cube.x[7]), reference.where(reference.y < reference.y[9])
    found = Experiment(*holed, labels, align=False).tiles[0, 0].labels
    expected = labels.values[:64, :64].copy()
    expected[:10] = expected[:, :32] = UNLABELLED
    np.testing.assert_array_equal(found, expected)


def test_a_period_is_upscaled_as_a_period(centre):
    experiment = Experiment(*centre, target="2023-06", align=False)
    assert experiment.target == "2023-06-01/2023-06-30"


def test_labels_whose_pixels_drift_from_the_image_s_are_refused():
    grid = Grid((2, 20_000), Grid.of(IMAGE).transform, IMAGE.rio.crs)
    drifting = Grid(grid.shape, grid.transform * Affine.scale(1.00005, 1), grid.crs)  # a pixel off at the far end
    with pytest.raises(InputError, match="another grid"):
        landcover.score(*(make_map(np.zeros(grid.shape, "uint8"), CLASSES, each) for each in (grid, drifting)))


def test_training_stops_early_and_keeps_its_best_weights(monkeypatch):
    tiles = [LabelledTile(texture(64, 64), (texture(64, 64)[0] > 0.15).astype("uint8"))]

    def trained(*mious):
        given = iter(mious)
        monkeypatch.setattr(fit, "score_confusion", lambda *_: {"miou": next(given)})
        settings = fit.SegmenterSettings(epochs=9, epoch_steps=1, patience=2, batch=1, patch_px=64)
        network, history = fit.fit_segmenter(tiles, tiles, "ab", settings, seed=0, progress=False)
        assert history == list(mious)
        return network.head.weight

    assert torch.equal(second := trained(0.1, 0.5, 0.4, 0.3), trained(0.2, 0.9, 0.1, 0.1))
    assert not torch.equal(second, trained(0.5, 0.4, 0.3))


def test_a_reference_that_lies_off_is_moved_with_its_labels(survey, monkeypatch):
    cube, reference, labels, _ = survey
    monkeypatch.setattr("cubesr.landcover.tiles._SIDES_PX", (128,))
    labels = labels.where((abs(labels.x - labels.x[384]) < 300) & (labels.y < labels.y[263]), UNLABELLED)  # four tiles
    moved = reference.roll(x=5, y=-3), labels.roll(x=5, y=-3)
    true, found = (Experiment(cube, *pair).tiles[2, 2] for pair in [(reference, labels), moved])
    inner = np.s_[..., 8:-8, 8:-8]
    np.testing.assert_array_equal(found.labels[inner], true.labels[inner])
    town = demo.town.draw_town(np.random.default_rng(demo.town.SEED))[:, 256:384, 256:384]
    assert np.nanmean(np.abs(found.image - town)[inner]) < 0.01


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_one_call_compares_models_and_writes_a_report(centre, tmp_path):
    cube, reference, labels = centre
    name, bicubic = "<script>ours</script>", cube.sr.upscale("bicubic", target=demo.TARGET)
    models = {name: ["sen4x-lite", "sen4x-lite"], "the same again": bicubic, "dim": bicubic[BANDS] * 0.5}
    report = landcover.compare(cube, reference, labels, models, out=tmp_path / "r.html", seeds=2, **QUICK)
    scores = report.scores
    assert list(scores.model) == ["sharp image", "majority class", "bicubic", *models, "bicubic, own segmenter"]
    assert scores.miou.count("run").values.tolist() == [2, 1, 2, 4, 2, 2, 2]
    counted = scores.confusion.isel(run=0).sum(["class", "predicted"])
    assert (counted == scores.test_pixels).all()
    means = scores.mean("run")
    grass = scores.confusion.sel({"class": "grassland"})[0, 0].sum() / scores.test_pixels
    assert float(means.accuracy.sel(model="majority class")) == pytest.approx(float(grass))
    assert means.miou.sel(model="the same again") == means.miou.sel(model="bicubic")
    assert means.psnr.sel(model=name) > means.psnr.sel(model="bicubic") + 1
    ranked = means.sel(model=["bicubic", *models])
    assert report.ranking()["sam"] == pytest.approx(spearmanr(-ranked.sam, ranked.miou)[0])
    runs = scores.miou.sel(model=name).values
    assert report.tables()["Land cover"].loc[name, "mIoU"] == f"{runs.mean():.3f} ± {runs.std(ddof=1):.3f}"

    page = Page((tmp_path / "r.html").read_text("utf-8"))
    assert "script" not in page.tags
    assert name in page.text
    assert len(page.links) == 3 * 5 * len(report.crops) > 0
    assert all(link.startswith("data:image/png") for link in page.links)


def test_a_killed_comparison_goes_on_and_takes_no_work_of_other_inputs(centre, tmp_path, monkeypatch):
    cube, reference, labels = centre
    options = QUICK | {"epochs": 2, "epoch_steps": 1, "seeds": 2, "controls": [], "align": False, "models": []}
    steps, step = [], fit.Optimiser.step

    def run(name, cube=cube, labels=labels, killed_after=None, **changes):
        def counted(*args):
            if len(steps) == killed_after:
                raise KeyboardInterrupt
            steps.append(step(*args))

        steps.clear()
        monkeypatch.setattr(fit.Optimiser, "step", counted)
        with pytest.raises(KeyboardInterrupt) if killed_after is not None else nullcontext():
            return landcover.compare(cube, reference, labels, out=tmp_path / name, **options | changes)

    rising = itertools.count()  # so that the last epoch's weights are kept
    monkeypatch.setattr(fit, "score_confusion", lambda *_: {"miou": next(rising)})
    whole = run("whole.html")
    run("r.html", killed_after=3)
    assert not (tmp_path / "r.html").exists()
    # With any of that work taken over, each of these would end without a step.
    relabelled = labels.where(labels.x > labels.x[1], UNLABELLED)
    for other in [{"cube": cube.assign(red=1.1 * cube.red)}, {"labels": relabelled}, {"learning_rate": 0.01}]:
        run("r.html", killed_after=0, seeds=1, **other)
    resumed = run("r.html", cube=cube.assign(dict.fromkeys(BANDS_20M, cube.red)))
    assert len(steps) == 1
    assert resumed.segmenters == whole.segmenters
    xr.testing.assert_identical(*(report.scores.drop_vars("patch_ms") for report in (resumed, whole)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.html", "whole.html"]


def test_no_model_is_scored_on_ground_that_it_learnt_from(centre, monkeypatch):
    def split(rows, **options):
        def stop(experiment, *_):
            raise KeyboardInterrupt(experiment.split)

        monkeypatch.setattr(Experiment, "add_run", stop)
        network = cubesr.models.build("sen4x-lite")
        network.footprint = record_footprint([np.s_[0:rows, 0:192]], grid)
        with pytest.raises(KeyboardInterrupt) as stopped:
            landcover.compare(*centre, {"mine": network}, align=False, **options)
        return stopped.value.args[0]

    grid = Grid.of(centre[1])
    south = outline_windows([np.s_[100:192, 0:64]], grid)
    assert split(128).tiles("test") == [(2, 0)]
    beside = split(100, test=south)
    assert (beside.tiles("test"), beside.tiles("unused")) == ([(2, 0)], [(1, 0)])
    for rows, test in [(104, south), (129, None)]:
        with pytest.raises(InputError, match=r"\['mine'\] learnt from the ground"):
            split(rows, test=test)


def test_tuning_for_maps_brings_a_segmenter_s_answers_nearer(survey, centre, segmenter, tmp_path):
    cube, reference, _ = centre
    with pytest.raises(ModelError, match="in reflectance"):
        cubesr.train(cube, reference, out=tmp_path, segmenter=segmenter)
    network = cubesr.models.find(segmenter).load()
    network.config = replace(network.config, gain=tuple(500 * gain for gain in network.config.gain), level=0.2)
    teacher, truth = make_checkpoint(network), torch.from_numpy(pixels(reference)[None, :, :80, :80] / 500)
    truth[..., :20] = torch.nan
    blurred = torch.nn.functional.avg_pool2d(truth.nan_to_num(0.2), 7, 1, 3).requires_grad_()
    loss, sample = TaskLoss(teacher, BANDS), Sample(torch.zeros(1, 1, 4, 20, 20), truth)

    def divergence(output):
        errors = BatchErrors(output, sample)
        return loss(errors, 0) - TextureLoss(loss.weight)(errors, 0)

    (before := divergence(blurred)).backward()
    assert divergence(truth.nan_to_num()) == 0
    assert divergence(blurred - 0.002 * blurred.grad.sign()) < 0.9 * before
    assert not blurred.grad[..., :20].any()
    assert not loss.state_dict()
    quick = {"model": "sen4x-lite", "steps": 1, "batch": 1, "patch_px": 16, "progress": False}
    tuned = cubesr.models.find(cubesr.train(cube, reference, out=tmp_path, segmenter=teacher, **quick))
    assert tuned.spec.footprint[0] == teacher.spec.footprint[0]
    assert locate_footprint(teacher.spec.footprint, Grid.of(survey[1])).bounds == (0.5, 0.5, 255.5, 511.5)


def test_the_gap_is_measured_from_bicubic_under_the_same_segmenter():
    mious = {"sharp image": [0.8, 0.6], "bicubic": [0.5, 0.3], "ours": [0.65, 0.45, 0.8, 0.6]}
    scores = join_rows({name: xr.Dataset({"miou": ("run", values)}) for name, values in mious.items()})
    np.testing.assert_allclose(scores.gap_closed.sel(model="ours"), [0.5, 0.5, 1, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": ["sen4x", "sen4x"]}, "Two models"),
        ({"models": [cubesr.models.wrap(torch.nn.Upsample(None, 2), scale=2)]}, "enlarges 2 times"),
        ({"controls": ["edsr"]}, "not among the models"),
        ({"harmonise": False}, "not in reflectance"),
        ({"epoch": 3}, "no setting"),
        ({"models": "holes"}, "no data under some labels"),
        ({"encoder": "unet"}, "is unknown"),
        ({"test": (2, 54, 4, 56)}, "leaves none"),
    ],
)
def test_compare_refuses_before_it_trains(centre, options, message, monkeypatch):
    monkeypatch.setattr(fit, "Optimiser", None)
    if options.get("models") == "holes":
        options = {"models": [(centre[1] / 500).where(centre[1].red < 100)]}
    with pytest.raises(cubesr.errors.CubesrError, match=message):
        landcover.compare(*centre, **options)


def test_one_command_does_the_same(town, survey, tmp_path, capsys):
    image, labels = survey[3]
    classes = [f"{number}={name}" for number, name in enumerate(["built", "built", "wet", "green", "green", "", ""])]
    quick = ["--seeds=1", "--epochs=1", "--epoch-steps=2", "--batch=1", "--controls", "--model", "sen4x-lite"]
    split = [image, "--sentinel2", town, "--labels", labels, "--out", tmp_path / "r.html"]
    command = ["compare", *map(str, split), "--classes", *classes, *quick]
    assert cli.main(command) == 0
    assert re.search(r"built +wet +green\nsharp image", capsys.readouterr().out)
    assert "sen4x-lite" in Page((tmp_path / "r.html").read_text("utf-8")).text
    assert cli.main(command) == 1
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_segments_as_the_cpu_does(survey, segmenter):
    on_gpu, on_cpu = (landcover.segment(survey[1], segmenter, device=device) for device in ("cuda", "cpu"))
    assert (on_gpu == on_cpu).mean() > 0.98
