"""Before and after under a line that can be dragged: HTML that needs nothing from outside."""

import os
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cubesr.core.grid import Grid
from cubesr.io.writers.staging import check_overwrite
from cubesr.plot.figure import NO_DATA_CSS, to_data_uri
from cubesr.plot.view import describe_size

_SIDE_PX = 800
# There are no ids, style sheets or script elements, so any number can share a page. Where handlers do not run, the
# range input stays hidden, and the left pane is dragged by the grip that CSS gives it.
_TEMPLATE = """\
<figure style="margin:8px 0;width:{width:.0f}px;max-width:100%;font:13px/1.4 system-ui,sans-serif">
<div style="font-weight:600;text-align:center">{title}</div>
<div style="display:flex;justify-content:space-between;gap:16px"><span>{left}</span><span>{right}</span></div>
<div style="position:relative;overflow:hidden;aspect-ratio:{aspect:.6f};{stripes}">
{after}
<div data-pane style="position:absolute;left:0;top:0;height:100%;width:50%;min-width:2px;max-width:100%;\
overflow:hidden;resize:horizontal">
<div style="position:absolute;height:100%;aspect-ratio:{aspect:.6f};pointer-events:none;{stripes}">{before}</div>
<div style="position:absolute;right:0;height:100%;width:2px;background:#fff;pointer-events:none"></div>
<div data-plain style="position:absolute;right:0;bottom:0;width:18px;height:18px;background:#fff;\
pointer-events:none"></div>
</div>
<div data-knob style="display:none;position:absolute;left:50%;top:50%;width:34px;margin:-17px -18px;\
border-radius:50%;background:#fff;color:#222;font:18px/34px sans-serif;text-align:center;box-shadow:0 0 4px #000">\
&#8596;</div>
<input type="range" min="0" max="100" step="0.1" value="50" autocomplete="off" aria-label="{left} | {right}" \
style="display:none;position:absolute;left:-8px;top:0;width:calc(100% + 16px);height:100%;margin:0;opacity:0;\
cursor:ew-resize" \
oninput="{pane}.style.width={knob}.style.left=this.value+'%'" \
onkeydown="event.stopPropagation();this.step=2" onpointerdown="this.step=0.1" \
onfocus="{knob}.style.outline='3px solid #1a73e8'" onblur="{knob}.style.outline=''">
</div>
<figcaption style="opacity:.75;white-space:pre-line">{note}<span data-plain>. \
Drag the white corner at the foot of the line</span></figcaption>
</figure>"""
_PANE, _KNOB = (f"this.closest('figure').querySelector('[data-{name}]')" for name in ("pane", "knob"))
_START = (
    f"{_PANE}.style.resize='none';"
    "this.closest('figure').querySelectorAll('input,[data-knob]').forEach(e=>e.style.display='block');"
    "this.closest('figure').querySelectorAll('[data-plain]').forEach(e=>e.style.display='none')"
)


class Panel(NamedTuple):
    """One of two images that are compared."""

    rgba: NDArray[np.uint8]
    grid: Grid
    label: str


@dataclass(frozen=True)
class Slider:
    """A notebook shows it. ``html`` is a fragment for a page of your own."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        return self.html

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write it as a web page.

        Parameters
        ----------
        path : str or os.PathLike
            An HTML file.
        overwrite : bool
            Replace a file that exists.

        Returns
        -------
        pathlib.Path

        Raises
        ------
        OutputExistsError
            If the file exists.
        """
        file = Path(path).expanduser()
        check_overwrite(file, overwrite, taken=file.exists(), replaceable=not file.is_dir())
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>Before and after</title>'
        )
        file.write_text(f'<!doctype html>\n<html lang="en">{head}\n{self.html}\n</html>\n', "utf-8")
        return file


def _render_image(panel: Panel, grid: Grid) -> str:
    """An ``img`` element, positioned in per cent of the slider's grid."""
    to_slider = ~grid.transform * panel.grid.transform
    left, top = 100 * np.divide(to_slider * (0, 0), grid.shape[::-1])
    right, bottom = 100 * np.divide(to_slider * panel.grid.shape[::-1], grid.shape[::-1])
    rendering = "pixelated" if max(panel.grid.shape) <= _SIDE_PX else "auto"
    return (
        f'<img alt="{escape(panel.label)}" onload="{escape(_START)}" style="position:absolute;left:{left:.4f}%;'
        f"top:{top:.4f}%;width:{right - left:.4f}%;height:{bottom - top:.4f}%;max-width:none;margin:0;"
        f'image-rendering:{rendering}" src="{to_data_uri(panel.rgba)}">'
    )


def render_slider(left: Panel, right: Panel, grid: Grid, title: str | None, note: str) -> Slider:
    height, width = np.multiply(grid.shape, grid.ground_m)
    texts = {"title": title or "", "left": left.label, "right": right.label, "note": note or describe_size(grid)}
    return Slider(
        _TEMPLATE.format(
            **{name: escape(str(text)) for name, text in texts.items()},
            width=_SIDE_PX * min(width / height, 1),
            aspect=width / height,
            stripes=NO_DATA_CSS,
            before=_render_image(left, grid),
            after=_render_image(right, grid),
            pane=_PANE,
            knob=_KNOB,
        )
    )
