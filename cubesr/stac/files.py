"""Reading one file of one scene onto a grid."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox
from odc.loader import RioDriver
from odc.stac import RasterLoadParams, RasterSource

from cubesr.cube.conventions import SCL
from cubesr.errors import ReadError
from cubesr.stac.scene import Scene
from cubesr.stac.secrets import redact, redact_logs

_CLOUD_DEFAULTS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_HTTP_MAX_RETRY": "5",
    "GDAL_HTTP_RETRY_DELAY": "0.5",
}
_COPERNICUS_S3 = {"AWS_S3_ENDPOINT": "eodata.dataspace.copernicus.eu", "AWS_VIRTUAL_HOSTING": "FALSE"}

redact_logs()


def signed(href: str) -> str:
    """Planetary Computer's tokens last 45 minutes, so its files are signed anew for each read."""
    host = urlsplit(href).hostname or ""
    if not (host.startswith("sentinel2l2a") and host.endswith(".blob.core.windows.net")):
        return href
    import planetary_computer

    return str(planetary_computer.sign_url(href.partition("?")[0]))


def gdal_settings(href: str, configured: Mapping[str, Any]) -> dict[str, Any]:
    """Our defaults for a file, under whatever the user set in the environment or with ``configure_rio``."""
    defaults = _CLOUD_DEFAULTS | (_COPERNICUS_S3 if href.startswith("s3://eodata/") else {})
    return {key: value for key, value in defaults.items() if key not in os.environ} | dict(configured)


def read_file(
    scene: Scene, name: str, grid: GeoBox, configured: Mapping[str, Any], *, resampling: str = "cubic"
) -> NDArray[Any]:
    """The stored values of an asset, with 0 for no data. On its own grid they are not resampled."""
    href, driver = scene.assets[name].href, RioDriver()
    values = np.zeros(grid.shape.yx, np.uint8 if name == SCL else np.float32)
    how = RasterLoadParams(
        values.dtype.name, 0, src_nodata_fallback=0, resampling="nearest" if name == SCL else resampling
    )
    try:
        with driver.restore_env(gdal_settings(href, configured), driver.new_load(grid)) as context:
            driver.open(RasterSource(signed(href)), context).read(how, grid, dst=values)
    except Exception as error:  # GDAL, HTTP and token errors share no base class
        problem = redact(str(error.__cause__ or error))
    else:
        return values
    # Raised out here so that the first error, whose text may hold a token, is not attached.
    keys = " Copernicus needs S3 keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY." * href.startswith("s3://eodata/")
    raise ReadError(
        f"Could not read {name} of item {scene.id} from {redact(href)} ({problem}). "
        f"Check access to it and try again, or leave the item out.{keys}"
    )
