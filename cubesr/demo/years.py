"""Five years of the made-up town, of which an aerial survey has two and a half."""

from pathlib import Path

import numpy as np

from cubesr.demo.archive import write_photo
from cubesr.demo.catalog import write_catalog
from cubesr.demo.town import SYNTHETIC, draw_year, observe_around

# Days from 15 June, and the share of the town under cloud.
_PASSES = {-10: 0.0, -5: 0.3, 0: 0.0, 10: 0.0}
# Each survey's tone, and how many columns it covers from the west.
_SURVEYS = {2019: (0.5, None), 2021: (0.7, 256), 2023: (0.6, None)}


def make_years(folder: str | Path) -> tuple[Path, Path]:
    """Write the town from 2019 to 2023, and return the paths of a ``catalog.json`` and of a folder of sharp images.

    The catalog has four passes each June. The sharp images, in 8 bits at 2.5 m, are of 2019, of the western half in
    2021, and of 2023. A depot in the north-west is built in 2020, and a works in the north-east is gone in 2022.
    """
    sharp, passes = Path(folder) / "sharp", []
    for year in range(2019, 2024):
        day, ground = f"{year}-06-15", draw_year(year)
        passes += list(observe_around(day, ground, _PASSES, np.random.default_rng(year)))
        if year in _SURVEYS:
            gamma, columns = _SURVEYS[year]
            write_photo(sharp, day, ground[..., :columns], gamma)
    return write_catalog(Path(folder) / "catalog", passes, description=SYNTHETIC), sharp
