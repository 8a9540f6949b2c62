"""Following an error's advice works: the code that a message shows is run as it stands."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import BANDS, TARGET, as_cube, pixels, revisits

from cubesr.core.cube import normalise_cube
from cubesr.errors import InputError

CLEAN = as_cube((revisits(2, 16, 16) * np.reshape([0.2, 0.3, 0.2, 1], (4, 1, 1))).round(4))
NO_CRS = CLEAN.drop_vars("spatial_ref").drop_encoding()
STORED = (CLEAN * 1e4).round()
CLEAR = xr.zeros_like(CLEAN.red, bool)

# Each faulty cube, and the start of the call that mends it.
FAULTS = {
    "no CRS": (NO_CRS, "cube.rio.write_crs"),
    "bad CRS": (NO_CRS.assign_attrs(crs="UTM"), "cube.rio.write_crs"),
    "two CRSs": (NO_CRS.assign_attrs(crs="EPSG:32631").assign(red=NO_CRS.red.assign_attrs(crs=4326)), "cube.rio"),
    "metres as degrees": (CLEAN.rio.write_crs(4326), "cube.rio.write_crs"),
    "axes": (CLEAN.rename(y="row", x="column"), "cube.rename"),
    "scenes": (CLEAN.drop_vars("time").rename(time="scene").assign_coords(scene=[0, 1]), "cube.rename"),
    "no dates": (CLEAN.drop_vars("time"), "cube.assign_coords"),
    "day first": (CLEAN.assign_coords(time=["15/06/2023", "20/06/2023"]), "cube.assign_coords"),
    "unknown name": (CLEAN.rename(nir="infra"), "cube.rename"),
    "collision": (CLEAN.rename(red="B4").assign(B04=CLEAN.blue), "cube.rename"),
    "numbered": (CLEAN.to_dataarray("band").assign_coords(band=[1, 2, 3, 4]), "cube.assign_coords"),
    "repeated names": (CLEAN.to_dataarray("band").assign_coords(band=["a"] * 4), "cube.assign_coords"),
    "integers": ((STORED + 1000).astype("uint16"), "cube.sr.to_reflectance(scale"),
    "unscaled floats": ((STORED + 1000).chunk(), "cube.sr.to_reflectance(scale"),
    "offset twice": (CLEAN - 0.1, "cube.sr.to_reflectance(offset"),
    "wrong add_offset": (
        STORED.assign({band: STORED[band].assign_attrs(scale_factor=1e-4, add_offset=-0.1) for band in BANDS}),
        "cube.sr.to_reflectance(scale",
    ),
    "scaled twice": (CLEAN / 1e4, "cube * 10000"),
    "boolean SCL": (CLEAN.assign(scl=~CLEAR), "cube.assign"),
    "lazy boolean SCL": (CLEAN.assign(scl=CLEAR).chunk(), "cube.drop_vars"),
    "probability as SCL": (CLEAN.assign(scl=CLEAR + 0.25), "cube.drop_vars"),
}
BLANKS = {"326xx": "32631", "format=...": "format='%d/%m/%Y'", "[...]": str(BANDS)}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_advice_mends_the_cube(fault):
    cube, start = FAULTS[fault]
    dates = ["15/06/2023", "20/06/2023"] if fault == "day first" else CLEAN.time.values
    for _ in range(2 if fault == "scenes" else 1):  # its labels are then no dates, which the next error says
        with pytest.raises(InputError) as caught:
            cube.sr.upscale("bicubic", target=TARGET).compute()
        advice = next(code for code in re.findall("`(.+?)`", str(caught.value)) if code.startswith(start))
        for blank, value in BLANKS.items():
            advice = advice.replace(blank, value)
        cube = eval(advice, {"cube": cube, "dates": dates, "cloudy": CLEAR, "pandas": pd, "xarray": xr})
        start = "cube.assign_coords"
    fine = normalise_cube(cube.sr.upscale("bicubic", target=TARGET))
    np.testing.assert_allclose(pixels(fine), pixels(CLEAN.sr.upscale("bicubic", target=TARGET)), atol=1e-6)
