"""Opening files wherever they are: GDAL settings, signing, connection limits, retries, and errors without secrets."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context, ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import rasterio
from odc.geo.geobox import GeoBox
from odc.loader import RioDriver

from cubesr.core.secrets import Sealed, hide_tokens, redact, redact_logs, seal
from cubesr.errors import CubesrError, ReadError

Result = TypeVar("Result")
Settings = Sealed | None  # the user's GDAL options, which may hold keys

# Seconds before each further attempt at a remote file. Within one attempt GDAL retries a request twice.
RETRY_DELAYS = (0.2, 0.5, 1, 2, 5, 10, 30, 60, 120)
_RETRIES_IF_REFUSED = 2  # enough for GDAL to forget the failure, and for a new signature
_RETRIES_IF_FAULTY = 7  # the longest delays are for a rate limit only
_RETRIES_IN_BACKGROUND = 4
_MISSING = re.compile(r"HTTP response code: 404|key does not exist|NoSuchKey|NotFoundError")
_REFUSED = re.compile(
    r"response code: 40[013]|AWS_SECRET_ACCESS_KEY|valid AWS credentials|Access ?Denied|Access Key Id", re.IGNORECASE
)
_CORRUPT = re.compile(r"not recognized as|(ZIP|LZW|ZSTD)Decode")
_CUT_SHORT = re.compile(r"TIFF(Read|Fill|Fetch)|opj_|Stream too short")  # a cut connection gives these errors too
_RATE_LIMITED = re.compile(r"code: ?429")

_CLOUD_DEFAULTS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_HTTP_MAX_RETRY": "2",
    "GDAL_HTTP_RETRY_DELAY": "0.2",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_LOW_SPEED_TIME": "120",
}
# GDAL caches a failure as it does a success. With this option it forgets after one more use.
_UNCACHED = {"CPL_VSIL_CURL_NON_CACHED": "/vsi"}
_ANONYMOUS = {"AWS_NO_SIGN_REQUEST": "YES"}
_BUCKET_DEFAULTS = {
    "s3://eodata/": {"AWS_S3_ENDPOINT": "eodata.dataspace.copernicus.eu", "AWS_VIRTUAL_HOSTING": "FALSE"},
    "s3://deafrica-": _ANONYMOUS | {"AWS_REGION": "af-south-1", "AWS_S3_ENDPOINT": "s3.af-south-1.amazonaws.com"},
    "s3://e84-earth-search-sentinel-data/": _ANONYMOUS | {"AWS_REGION": "us-west-2"},
    "s3://sentinel-cogs/": _ANONYMOUS | {"AWS_REGION": "us-west-2"},
    "s3://usgs-landsat/": {"AWS_REGION": "us-west-2"},
    "s3://maxar-opendata/": _ANONYMOUS | {"AWS_REGION": "us-west-2"},
}
_SECRET_OPTION = re.compile(r"(AWS|AZURE|GDAL|GS)_\w*(KEY|TOKEN|BEARER|PWD|HEADERS|COOKIE)", re.IGNORECASE)
_PLANETARY_COMPUTER = re.compile(r"(sentinel2l2a\w*|naipeuwest|landsateuwest)\.blob\.core\.windows\.net")
_COPERNICUS = re.compile(r"s3://eodata/|https://[\w.]+\.dataspace\.copernicus\.eu/")
_CONNECTIONS = 32  # of one process, at other providers
_COPERNICUS_CONNECTIONS, _COPERNICUS_REQUESTS_A_MINUTE = 4, 2000  # of one account
_ONE_CONNECTION = {"GDAL_HTTP_MULTIRANGE": "SERIAL", "GDAL_NUM_THREADS": "1"}
# Room for the start of each tile of 100 files, or each read would walk to its tile again. GDAL takes it only once.
_JPEG_2000_DEFAULTS = {"CPL_VSIL_CURL_CACHE_SIZE": str(256 * 2**20)}
_OPENING_REQUESTS = 4
_IN_LOCAL_BUNDLE = re.compile(r"/vsi(?:zip|tar)/\{(?!/vsi)(.+)\}/")
_ANY_GRID = GeoBox.from_bbox((0, 0, 1, 1), resolution=1)  # odc asks for one, and does not use it

_read_anonymously: dict[str | None, bool] = {}  # by bucket: what worked last
_copernicus_slots = threading.BoundedSemaphore(_COPERNICUS_CONNECTIONS)
_signing = threading.Lock()
_in_background = ContextVar("in_background", default=False)
_served_worker: ContextVar[Any] = ContextVar("served_worker", default=None)
redact_logs()


class LostFileError(ReadError):
    """The file is missing or corrupt, as opposed to out of reach."""


class GivenUpError(Exception):
    """A download in the background stopped retrying. It is no ``ReadError``, so that nothing is concluded from it."""


class OutageError(GivenUpError):
    """It did so because the server is down or overloaded."""


def is_remote(href: str) -> bool:
    return "://" in href or (href.startswith("/vsi") and not _IN_LOCAL_BUNDLE.match(href))


def strip_token(href: str) -> str:
    """A local path keeps its question marks."""
    return redact(href) if is_remote(href) else href


def to_path(href: str) -> Path:
    """Without a token, and with a zip or tar as a folder."""
    return Path(_IN_LOCAL_BUNDLE.sub(r"\1/", strip_token(href)))


def fingerprint_file(href: str) -> object:
    """What tells this file from another, and from an earlier state of itself, but not from a new signature."""
    if is_remote(href) or not (path := Path(_locate_on_disk(href))).exists():
        return strip_token(href)
    states = [entry.stat() for entry in (path.iterdir() if path.is_dir() else [path])]
    return href, sum(state.st_size for state in states), max((state.st_mtime_ns for state in states), default=0)


def _locate_on_disk(href: str) -> str:
    return bundle[1] if (bundle := _IN_LOCAL_BUNDLE.match(href)) else href


def sign_href(href: str) -> str:
    """Planetary Computer's tokens last 45 minutes, so its files are signed anew for each read."""
    if not _PLANETARY_COMPUTER.fullmatch(urlsplit(href).hostname or ""):
        return href
    import planetary_computer

    with _signing:  # or each thread would ask for a token of its own
        return str(planetary_computer.sign_url(href.partition("?")[0]))


def capture_settings() -> Settings:
    """What the user set with ``configure_rio`` or ``rasterio.Env``, to be taken along to the workers.

    Where that is nothing, odc gives defaults of its own, which would retry each request for minutes.
    """
    options = RioDriver().capture_env()
    return (
        None if set(options) <= set(_CLOUD_DEFAULTS) and options.get("GDAL_HTTP_MAX_RETRY") == "10" else seal(options)
    )


def build_gdal_options(href: str, settings: Settings) -> dict[str, Any]:
    """Our defaults for a file, under whatever the user set in the environment or in ``settings``."""
    configured: dict[str, Any] = (settings and settings.reveal()) or {}
    if not is_remote(href):  # a local file may keep its grid or its mask in files beside it
        return configured | {"GDAL_DISABLE_READDIR_ON_OPEN": "TRUE", "CPL_VSIL_GZIP_WRITE_PROPERTIES": "NO"}
    bucket = next((options for prefix, options in _BUCKET_DEFAULTS.items() if href.startswith(prefix)), {})
    defaults = _CLOUD_DEFAULTS | bucket | (_ONE_CONNECTION if _COPERNICUS.match(href) else {})
    defaults |= _JPEG_2000_DEFAULTS if strip_token(href).lower().endswith(".jp2") else {}
    return {key: value for key, value in defaults.items() if key not in os.environ} | configured


@contextmanager
def open_raster(address: str, overview: int | None = None, *, alone: bool = False) -> Iterator[Any]:
    """A file, or its overview of this number. With ``alone``, the caller has no use for its further overviews.

    rasterio walks a TIFF's directories with the GIL held, so a request for one would stop every thread. When GDAL
    opens a level, even the full one, it walks them beforehand.
    """
    with ExitStack() as files:
        level = None
        if overview is not None or is_remote(address):
            level = files.enter_context(rasterio.open(address, overview_level=-1 if overview is None else overview))
        yield level if level and (alone or overview is not None) else files.enter_context(rasterio.open(address))


def read_with_retries(
    read: Callable[[str, Any], Result], href: str, settings: Settings, what: str, requests: int = _OPENING_REQUESTS
) -> Result:
    """Call ``read`` with the signed address and odc's context until it works, or raise a ``ReadError``.

    ``requests`` is how many one call makes, for a provider that limits their rate.
    """
    driver, options, problems = RioDriver(), build_gdal_options(href, settings), list[str]()
    # A public bucket needs no keys, and refuses those of another service. So both ways are tried.
    bucket = urlsplit(href).netloc if href.startswith("s3://") and not _COPERNICUS.match(href) else None
    anonymous = _read_anonymously.get(bucket, False)
    for retries, delay in enumerate((*RETRY_DELAYS, None)):
        with ExitStack() as scope:
            try:
                address = sign_href(href)
                scope.enter_context(hide_tokens(address, _list_secrets(options)))
                environment = driver.restore_env(
                    options | (_ANONYMOUS if anonymous else {}), driver.new_load(_ANY_GRID)
                )
                with _limit_connections(href, requests), environment as context:
                    result = read(address, context)
                _read_anonymously[bucket] = anonymous
                return result
            except CubesrError:
                raise
            except Exception as error:  # GDAL's, zarr's and the token service's errors share no base class
                problems.append(redact(f"{type(error).__name__}: {_find_cause(error)}"))
        if delay is None or not is_remote(href) or retries >= _count_retries(problems):
            break
        if _in_background.get() and retries >= _RETRIES_IN_BACKGROUND:
            raise GivenUpError if _is_lost(href, problems[-1]) else OutageError
        time.sleep(delay)
        options |= _UNCACHED
        if bucket and sum(map(_is_refusal, problems)) == _RETRIES_IF_REFUSED:
            anonymous = not anonymous
    # Raised out here so that the first error, whose text may hold a token, is not attached.
    raise (LostFileError if all(_is_lost(href, problem) for problem in problems) else ReadError)(
        f"Could not read {what} from {strip_token(href)} ({problems[0]}). {_advise(href, settings)}"
    )


def _find_cause(error: BaseException) -> BaseException:
    return _find_cause(error.__cause__) if error.__cause__ else error


def _is_lost(href: str, problem: str) -> bool:
    if is_remote(href):
        return bool(_MISSING.search(problem) or _CORRUPT.search(problem))
    return bool(_CORRUPT.search(problem) or _CUT_SHORT.search(problem)) or not Path(_locate_on_disk(href)).exists()


def _is_refusal(problem: str) -> bool:
    return bool(_REFUSED.search(problem))


def _count_retries(problems: list[str]) -> int:
    if _MISSING.search(problems[-1]) or _is_refusal(problems[-1]):
        return _RETRIES_IF_REFUSED
    return len(RETRY_DELAYS) if any(map(_RATE_LIMITED.search, problems)) else _RETRIES_IF_FAULTY


def _advise(href: str, settings: Settings) -> str:
    advice = "Check access to it and try again, or leave it out with exclude=."
    if href.startswith("s3://eodata/"):
        advice += " Copernicus needs S3 keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    if href.startswith("s3://usgs-landsat/"):
        advice += (
            " USGS's bucket charges the reader: set AWS keys and AWS_REQUEST_PAYER=requester, or use "
            "'planetary-computer', which is free."
        )
    if settings and settings.reveal() is None:
        advice += " A pickled cube keeps no GDAL settings or keys: open it again."
    return advice


def _list_secrets(options: dict[str, Any]) -> Iterator[str]:
    for name, value in (os.environ | options | (options.get("_aws") or {})).items():
        if _SECRET_OPTION.match(name):
            yield from str(value).split()


def count_connections(href: str) -> int:
    """How many downloads a process may run at once from the provider of a file."""
    return _COPERNICUS_CONNECTIONS if _COPERNICUS.match(href) else _CONNECTIONS


def run_in_background(job: Callable[[], Result]) -> Callable[[], Result]:
    """A job for another thread, which retries briefly and shares the limits of this thread's cluster."""
    context = Context()
    context.run(_in_background.set, True)
    context.run(_served_worker.set, _find_worker())
    return partial(context.run, job)


def _find_worker() -> Any:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # not in a task
            return distributed.get_worker()
    return _served_worker.get()


@contextmanager
def _limit_connections(href: str, requests: int) -> Iterator[None]:
    """Copernicus counts the connections and requests of an account, so a cluster's workers share one semaphore.

    A read keeps its slot for as long as its requests may take at the allowed rate.
    """
    if not _COPERNICUS.match(href):
        yield
        return
    slots: Any = _copernicus_slots
    if worker := _find_worker():
        semaphore = sys.modules["distributed"].Semaphore
        slots = semaphore(_COPERNICUS_CONNECTIONS, "cubesr-copernicus", worker.scheduler, worker.loop)
    with slots:
        free_at = time.monotonic() + requests * 60 * _COPERNICUS_CONNECTIONS / _COPERNICUS_REQUESTS_A_MINUTE
        try:
            yield
        finally:
            time.sleep(max(free_at - time.monotonic(), 0))
