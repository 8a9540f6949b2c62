"""One small scene of Sentinel-2 as files and products hold it."""

import numpy as np
import rasterio.shutil
from helpers import pixels, texture, write_raster
from pyproj import Transformer

KEYS = ["B04", "B03", "B02", "B08"]
STORED = np.round((texture(32, 48) - np.reshape([0.1, 0.1, 0.1, 0], (4, 1, 1))) * 1e4).clip(1).astype("uint16")
GROUND = STORED / np.float32(1e4)  # dark and leafy
PLANTS = np.full((1, 16, 24), 4, "uint8")


def same_ground(cube, ground=GROUND):
    return np.allclose(pixels(cube), ground[:, None], atol=1e-6, equal_nan=True)


def days(cube):
    return cube.time.values.astype("M8[D]").astype(str).tolist()


def safe(folder, day, baseline, values, *, part="1", level="2A", rows=(0, 32), coarse=None):
    """A product in ESA's layout, whose data lies in ``rows``. ``coarse`` has any 20 m bands, by name."""
    name, stem = f"S2B_MSIL{level}_{day}T103031_N{baseline}_R108_T31TCK_{day}T14000{part}.SAFE", f"T31TCK_{day}T103031"
    images, added = folder / name / f"GRANULE/L{level}_T31TCK_A0_{day}/IMG_DATA", 1000 * (baseline >= "0400")
    stored = np.zeros_like(values)
    stored[:, slice(*rows)] = values[:, slice(*rows)] + added
    layers = {f"R10m/{stem}_{key}_10m": band[None] for key, band in zip(KEYS, stored, strict=True)}
    layers |= {f"R20m/{stem}_{key}_20m": band[None] + added for key, band in (coarse or {}).items()}
    for key, layer in (layers | {f"R20m/{stem}_SCL_20m": PLANTS + 1, f"R20m/{stem}_B04_20m": PLANTS}).items():
        tiff = write_raster(images / f"{key}.tif", layer, 480 // layer.shape[2])
        rasterio.shutil.copy(tiff, tiff.with_suffix(".jp2"), driver="JP2OpenJPEG", reversible="yes", quality=100)
        tiff.unlink()
    corners = [(400_000 + x, 5_000_000 - 10 * rows[side]) for x, side in [(0, 0), (480, 0), (480, 1), (0, 1), (0, 0)]]
    outline = " ".join(f"{lat} {lon}" for lat, lon in Transformer.from_crs(32631, 4326).itransform(corners))
    offsets = "".join(f'<BOA_ADD_OFFSET band_id="{band}">-1000</BOA_ADD_OFFSET>' for band in range(13 * bool(added)))
    (folder / name / f"MTD_MSIL{level}.xml").write_text(
        f"""<?xml version="1.0" encoding="UTF-8"?><n1:Level-2A_User_Product xmlns:n1="urn:psd"><n1:General_Info>
        <Product_Info><PRODUCT_START_TIME>{day[:4]}-{day[4:6]}-{day[6:]}T10:30:31.024Z</PRODUCT_START_TIME>
        <PRODUCT_URI>{name}</PRODUCT_URI><PROCESSING_BASELINE>{baseline[:2]}.{baseline[2:]}</PROCESSING_BASELINE>
        </Product_Info><BOA_QUANTIFICATION_VALUE unit="none">10000</BOA_QUANTIFICATION_VALUE>
        <BOA_ADD_OFFSET_VALUES_LIST>{offsets}</BOA_ADD_OFFSET_VALUES_LIST></n1:General_Info>
        <n1:Geometric_Info><EXT_POS_LIST>{outline} </EXT_POS_LIST></n1:Geometric_Info></n1:Level-2A_User_Product>"""
    )
    return folder / name
