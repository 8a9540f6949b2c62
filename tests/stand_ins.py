"""The synthetic town, in the place of the providers and the files that the manual's examples name."""

import shutil
from pathlib import Path

from odc.geo import BoundingBox

import cubesr
from cubesr import demo, landcover, models
from cubesr.core.area import read_bounding_box
from cubesr.io.readers.search import PROVIDERS
from cubesr.models import hub

_NORTH_WEST = BoundingBox(499_980, 6_099_380, 500_620, 6_100_020, "EPSG:32631")
_TINY_SEGMENTER = {"epochs": 1, "epoch_steps": 2, "batch": 2, "patch_px": 64}


def stand_in(monkeypatch, catalog, photos):
    """Fill the working folder with a user's files, and replace providers, downloads and the length of training."""
    shutil.copytree(photos, "orthophotos")
    Path("runs/hanoi").mkdir(parents=True)
    weights = models.save(models.build("sen4x-lite"), "runs/hanoi/model.safetensors")
    monkeypatch.setattr(hub, "download", lambda address: weights)

    def offline(name, local):
        original = getattr(cubesr, name)

        def opened(source, **options):
            if isinstance(source, str) and source in PROVIDERS:
                if "bbox" in options:
                    read_bounding_box(options["bbox"])  # it must be a good one, though the town is elsewhere
                    options["bbox"] = _NORTH_WEST
                source = local
            return original(source, **options)

        monkeypatch.setattr(cubesr, name, opened)

    def shortened(owner, name, **tiny):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **options: original(*args, **options | tiny))

    def copied_years(folder):
        shutil.copytree(photos.parent, folder, dirs_exist_ok=True)
        return tuple(Path(folder) / path.relative_to(photos.parent) for path in (catalog, photos))

    monkeypatch.setattr(demo, "make_years", copied_years)  # the same files, sooner
    offline("open_sentinel2", catalog)
    offline("open_archive", photos)
    shortened(cubesr, "train", steps=1, batch=2)
    shortened(landcover, "train_segmenter", **_TINY_SEGMENTER)
    shortened(landcover, "compare", seeds=1, **_TINY_SEGMENTER)
