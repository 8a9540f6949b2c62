"""Keeping the tokens in URLs out of messages, logs and stores."""

import logging
import re

_USER = re.compile(r"(?<=://)[^/\s@]+@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
# These log the address of what they read or fail to read.
_TALKATIVE = (
    "odc.loader._rio",
    "rasterio._env",
    "rasterio._err",
    "rasterio._base",
    "rasterio._io",
    "pystac_client.stac_api_io",
    "urllib3.connectionpool",
)


def redact(text: str) -> str:
    """``text`` without the passwords and query strings of its URLs."""
    return _QUERY.sub("", _USER.sub("", text))


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


def redact_logs() -> None:
    for name in _TALKATIVE:
        logging.getLogger(name).addFilter(_redact_record)
