"""Reading raster files, wherever they are: signing, retries, and errors that hold no secret."""

import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

import rasterio
from odc.geo.geobox import GeoBox
from odc.loader import RioDriver

from cubesr.core.secrets import redact, redact_logs
from cubesr.errors import CubesrError, ReadError

Result = TypeVar("Result")
# Seconds before each further attempt at a remote file. Within one attempt GDAL retries a request twice.
RETRY_DELAYS = (0.2, 0.5, 1, 2, 5, 10, 30)
_CLOUD_DEFAULTS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_HTTP_MAX_RETRY": "2",
    "GDAL_HTTP_RETRY_DELAY": "0.2",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_LOW_SPEED_TIME": "120",
}
# GDAL remembers a failure as it does a success. With this setting it forgets after one more use.
_FORGET = {"CPL_VSIL_CURL_NON_CACHED": "/vsi"}
# These end a read after three attempts: enough for GDAL to forget, and for a new signature.
_FOR_GOOD = re.compile(r"HTTP response code: 40[0134]|AWS_SECRET_ACCESS_KEY|Access Denied|key does not exist")
_COPERNICUS_S3 = {"AWS_S3_ENDPOINT": "eodata.dataspace.copernicus.eu", "AWS_VIRTUAL_HOSTING": "FALSE"}
_PLANETARY_COMPUTER = re.compile(r"(sentinel2l2a\w*|naipeuwest)\.blob\.core\.windows\.net")
_IN_ZIP = re.compile(r"/vsizip/\{(?!/vsi)(.+)\}/")  # of a local one
_ANY_GRID = GeoBox.from_bbox((0, 0, 1, 1), resolution=1)  # odc asks for one, and does not use it

redact_logs()


def signed(href: str) -> str:
    """Planetary Computer's tokens last 45 minutes, so its files are signed anew for each read."""
    if not _PLANETARY_COMPUTER.fullmatch(urlsplit(href).hostname or ""):
        return href
    import planetary_computer

    return str(planetary_computer.sign_url(href.partition("?")[0]))


def is_remote(href: str) -> bool:
    return "://" in href or (href.startswith("/vsi") and not _IN_ZIP.match(href))


def fingerprint(href: str) -> object:
    """What tells this file from another, and from an earlier state of itself, but not from a new signature."""
    path = zipped[1] if (zipped := _IN_ZIP.match(href)) else href
    if is_remote(href) or not os.path.isfile(path):  # noqa: PTH113
        return redact(href)
    status = os.stat(path)  # noqa: PTH116
    return href, status.st_size, status.st_mtime_ns


def configured_settings() -> dict[str, Any]:
    """What the user set with ``configure_rio`` or ``rasterio.Env``, to be taken along to the workers.

    Where that is nothing, odc gives defaults of its own, which would retry each request for minutes.
    """
    captured = RioDriver().capture_env()
    return {} if set(captured) <= set(_CLOUD_DEFAULTS) and captured.get("GDAL_HTTP_MAX_RETRY") == "10" else captured


def gdal_settings(href: str, configured: Mapping[str, Any]) -> dict[str, Any]:
    """Our defaults for a file, under whatever the user set in the environment or with ``configure_rio``."""
    if not is_remote(href):  # a local file may keep its grid or its mask in files beside it
        return dict(configured) | {"GDAL_DISABLE_READDIR_ON_OPEN": "TRUE"}
    defaults = _CLOUD_DEFAULTS | (_COPERNICUS_S3 if href.startswith("s3://eodata/") else {})
    return {key: value for key, value in defaults.items() if key not in os.environ} | dict(configured)


def with_raster(use: Callable[[Any], Result], href: str, configured: Mapping[str, Any], what: str) -> Result:
    """``attempt`` to call ``use`` with the file as rasterio opens it."""

    def read(address: str, _: object) -> Result:
        with rasterio.open(address) as file:
            return use(file)

    return attempt(read, href, configured, what)


def attempt(read: Callable[[str, Any], Result], href: str, configured: Mapping[str, Any], what: str) -> Result:
    """Call ``read`` with the signed address and odc's context, until it works or cannot."""
    driver, settings = RioDriver(), gdal_settings(href, configured)
    for number, delay in enumerate((*RETRY_DELAYS * is_remote(href), None)):
        try:
            with driver.restore_env(settings, driver.new_load(_ANY_GRID)) as context:
                return read(signed(href), context)
        except CubesrError:
            raise
        except Exception as error:  # GDAL, HTTP and token errors share no base class
            problem = redact(str(error.__cause__ or error))
        if delay is None or (number >= 2 and _FOR_GOOD.search(problem)):
            break
        time.sleep(delay)
        settings |= _FORGET
    # Raised out here so that the first error, whose text may hold a token, is not attached.
    keys = " Copernicus needs S3 keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY." * href.startswith("s3://eodata/")
    raise ReadError(
        f"Could not read {what} from {redact(href)} ({problem}). "
        f"Check access to it and try again, or leave it out.{keys}"
    )
