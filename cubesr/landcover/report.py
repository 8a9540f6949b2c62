"""What ``compare`` gives: scores, the paper's tables, and a page that holds them with its pictures."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.colors import ListedColormap, to_hex
from numpy.typing import NDArray

from cubesr.imaging import Image
from cubesr.imaging.stretch import fit_stretch, to_rgba
from cubesr.landcover.labels import UNLABELLED
from cubesr.models import Checkpoint
from cubesr.plot.figure import NO_DATA_CSS, to_data_uri
from cubesr.sensors import RGB

REFERENCE, MAJORITY, BICUBIC = "sharp image", "majority class", "bicubic"
# Each image score, and whether more is better.
IMAGE_SCORES = {
    "psnr": True,
    "ssim": True,
    "sam": False,
    "lpips": False,
    "hallucination": False,
    "omission": False,
    "improvement": True,
}
# Each column's variable, heading and format.
_COLUMNS = {
    "Land cover": [
        ("accuracy", "Accuracy", ".3f"),
        ("miou", "mIoU", ".3f"),
        ("miou_micro", "Micro IoU", ".3f"),
        ("gap_closed", "Gap closed", ".0%"),
    ],
    "Image scores": [
        (name, f"{name} {'↑' if higher else '↓'}", ".2f" if name in ("psnr", "sam") else ".3f")
        for name, higher in IMAGE_SCORES.items()
    ],
    "Cost": [("parameters", "Parameters", ",.0f"), ("patch_ms", "ms for 64 px", ".1f")],
}
# A class whose name holds one of these words is drawn in its colour.
_USUAL_COLOURS = {
    "build": "#d62728",
    "sealed": "#555555",
    "road": "#555555",
    "water": "#1f77b4",
    "forest": "#17692b",
    "grass": "#98df8a",
    "vegetation": "#2ca02c",
    "crop": "#f2d34f",
    "bare": "#c49c94",
    "unpaved": "#c49c94",
}


class Crop(NamedTuple):
    """One window of the test tiles. The dicts are by model, the reference first."""

    labels: NDArray[np.uint8]
    images: dict[str, Image]
    maps: dict[str, NDArray[np.uint8]]


@dataclass(frozen=True, repr=False)
class Report:
    """The result of ``compare``.

    Attributes
    ----------
    scores : xarray.Dataset
        Every number, along ``model`` and ``run``.
    segmenters : list of cubesr.models.Checkpoint
        Those that were trained on the reference, for ``segment``.
    """

    scores: xr.Dataset
    crops: list[Crop]
    segmenters: list[Checkpoint]

    def ranking(self) -> pd.Series:
        """How well each image score orders the models as mIoU does: Spearman's coefficient, 1 for the same order."""
        names = [name for name in IMAGE_SCORES if name in self.scores]
        means = self.scores[["miou", *names]].mean("run").to_pandas().dropna(subset="psnr")
        signs = [1 if IMAGE_SCORES[name] else -1 for name in names]
        return means.corr("spearman", min_periods=3)["miou"][names] * signs

    def tables(self) -> dict[str, pd.DataFrame]:
        """The paper's Tables 1 to 4, as text: the mean and the standard deviation over the runs."""
        by_title = {
            title: {
                heading: _format_cells(self.scores[name], form)
                for name, heading, form in columns
                if name in self.scores
            }
            for title, columns in _COLUMNS.items()
        }
        classes = self.scores["class_accuracy"]
        by_title["Accuracy by class"] = {
            str(name): _format_cells(classes.sel({"class": name}), ".3f") for name in classes["class"].values
        }
        order = ("Land cover", "Accuracy by class", "Image scores", "Cost")
        tables = {title: pd.DataFrame(by_title[title], self.scores["model"].values) for title in order}
        return {title: table[(table != "").any(axis=1)] for title, table in tables.items()}

    def __repr__(self) -> str:
        tables = {**self.tables(), "Rank correlation with mIoU": self.ranking().round(2).to_frame("").T}
        return "\n\n".join(f"{title}\n{table.to_string()}" for title, table in tables.items())

    def _repr_html_(self) -> str:
        return self.tables()["Land cover"].to_html()

    def html(self) -> str:
        """A page that needs no other file."""
        classes, miou = self.scores["class"].values.tolist(), self.scores["miou"]
        colours, counts = _pick_colours(classes), self.scores["confusion"].sum("run")
        gaps = (miou.sel(model=REFERENCE) - miou.sel(model=BICUBIC)).dropna("run").values
        template = (files("cubesr.landcover") / "report.html").read_text("utf-8")
        return jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
            facts=self.scores.attrs,
            tables=self.tables(),
            gap=gaps.mean(),
            unclear=gaps.mean() <= (2 * gaps.std(ddof=1) if len(gaps) > 1 else 0),
            ranking=self.ranking().dropna(),
            legend=dict(zip(classes, colours, strict=True)),
            crops=[_render_crop(crop, colours, self.scores.attrs["bands"].split()) for crop in self.crops],
            confusions={str(row["model"].item()): row.to_pandas() for row in counts / counts.sum("predicted").clip(1)},
            no_data=NO_DATA_CSS,
        )


def _format_cells(values: xr.DataArray, form: str) -> list[str]:
    runs = pd.DataFrame(values.transpose("model", "run").values)
    return [
        "" if np.isnan(mean) else f"{mean:{form}}" + (f" ± {spread:{form}}" if spread > 1e-9 else "")
        for mean, spread in zip(runs.mean(axis=1), runs.std(axis=1), strict=True)
    ]


def _pick_colours(classes: list[str]) -> list[str]:
    usual = [next((colour for word, colour in _USUAL_COLOURS.items() if word in name.lower()), "") for name in classes]
    if all(usual) and len(set(usual)) == len(usual):
        return usual
    palette = colormaps["tab10"] if len(classes) <= 10 else colormaps["turbo"].resampled(len(classes))
    return [to_hex(palette(number)) for number in range(len(classes))]


def _render_crop(crop: Crop, colours: list[str], bands: list[str]) -> Mapping[str, Any]:
    def render_map(numbers: NDArray[np.uint8]) -> str:
        return to_data_uri(ListedColormap(colours)(np.ma.masked_equal(numbers, UNLABELLED), bytes=True))

    shown = [bands.index(band) if band in bands else -1 for band in RGB]
    truth, stretch = crop.images[REFERENCE], fit_stretch(crop.images[REFERENCE][shown])
    errors = {name: np.abs(image - truth).mean(0) for name, image in crop.images.items()}
    worst = float(np.nanpercentile(errors[BICUBIC], 99)) or 1
    columns = {
        name: {
            "image": to_data_uri(to_rgba(image[shown], stretch)),
            "map": render_map(crop.maps[name]),
            "last": render_map(crop.labels)
            if name == REFERENCE
            else to_data_uri(colormaps["magma"](errors[name] / worst, bytes=True)),
        }
        for name, image in crop.images.items()
    }
    return {"columns": columns, "worst": worst}
