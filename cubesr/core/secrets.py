"""Keeping tokens and keys out of messages, logs, stores and pickles."""

import base64
import hashlib
import hmac
import json
import logging
import multiprocessing
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from urllib.parse import unquote
from weakref import WeakSet

from cryptography.fernet import Fernet

_SECRET_PARTS = re.compile(
    r"(?<=://)[^/\s?]+@"  # user and password
    r"|\?[^\s\"]*[^\s\"',:)]"  # query string
    r"| Headers: \{.*?\}"  # as pystac-client logs them
)
_SHORTEST_TOKEN = 6  # shorter values, such as "r" in "sp=r", also occur in ordinary text
# These loggers print the address of what they read or fail to read.
_LOGGERS = (
    "fsspec.http",
    "odc.loader._rio",
    "rasterio._env",
    "rasterio._err",
    "rasterio._base",
    "rasterio._io",
    "pystac_client.stac_api_io",
    "urllib3.connectionpool",
    "urllib3.poolmanager",
    "urllib3.util.retry",
)
_KEY_WAIT_S = 10  # for a key that is on its way to a worker

_tokens_in_use: ContextVar[tuple[str, ...]] = ContextVar("tokens_in_use", default=())
_delivered_keys: dict[bytes, Future[bytes]] = defaultdict(Future)
_informed_clients: WeakSet[Any] = WeakSet()


def redact(text: str) -> str:
    """``text`` without the passwords and query strings of its URLs, and without the tokens that are in use."""
    text = _SECRET_PARTS.sub("", text)
    for token in _tokens_in_use.get():
        text = text.replace(token, "***")
    return text


@contextmanager
def hide_tokens(url: str, others: Iterable[str] = ()) -> Iterator[None]:
    """Make ``redact`` find the tokens of ``url``, and ``others``, outside a URL too.

    Servers echo tokens, and GDAL names a file by what follows the last slash, which may be in the query.
    """
    query = url.partition("?")[2] if "://" in url else ""
    values = [pair.partition("=")[2] or pair for pair in query.split("&")]
    tokens = {query.rpartition("/")[2], *values, *map(unquote, values), *others}
    long_enough = [token for token in tokens if len(token) >= _SHORTEST_TOKEN]
    previous = _tokens_in_use.set(tuple(sorted(long_enough, key=len, reverse=True)))
    try:
        yield
    finally:
        _tokens_in_use.reset(previous)


def redact_logs() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


@dataclass(frozen=True)
class Sealed:
    """A JSON value that only this process, its child processes and the workers of its Dask client can read.

    A task graph is pickled both to reach workers and to be saved. So it holds secrets encrypted, and the key,
    which ends with the process, travels separately.
    """

    key_id: bytes = field(repr=False)
    ciphertext: bytes = field(repr=False)

    def reveal(self) -> Any:
        """The value, or None in a process that does not have the key."""
        key = _find_key(self.key_id)
        return key and json.loads(Fernet(key).decrypt(self.ciphertext))

    def __dask_tokenize__(self) -> str:
        """A new signature changes no pixel, and each encryption differs, so neither may rename a task."""
        return "sealed"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.key_id == _identify_key(_derive_key()):
            _send_key_to_workers()
        return Sealed, (self.key_id, self.ciphertext)


def seal(value: Any) -> Sealed:
    key = _derive_key()
    return Sealed(_identify_key(key), Fernet(key).encrypt(json.dumps(value, default=str).encode()))


def _derive_key() -> bytes:
    """From multiprocessing's random key, which child processes inherit."""
    return base64.urlsafe_b64encode(hmac.digest(multiprocessing.current_process().authkey, b"cubesr", "sha256"))


def _identify_key(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()[:8]


def _find_key(key_id: bytes) -> bytes | None:
    if key_id == _identify_key(key := _derive_key()):
        return key
    _await_key(key_id)
    return delivery.result() if (delivery := _delivered_keys[key_id]).done() else None


@cache
def _await_key(key_id: bytes) -> None:
    with suppress(TimeoutError):
        _delivered_keys[key_id].result(_KEY_WAIT_S if "distributed" in sys.modules else 0)


def _receive_key(key: bytes) -> None:
    if not (delivery := _delivered_keys[_identify_key(key)]).done():
        delivery.set_result(key)


def _send_key_to_workers() -> None:
    """To the present and future workers of the current client, if there is one."""
    if (distributed := sys.modules.get("distributed")) is None:
        return
    try:
        client = distributed.Client.current()
    except ValueError:
        return
    if client not in _informed_clients and not client.asynchronous:
        _informed_clients.add(client)
        # Not awaited: the client pickles a graph under a lock that its event loop may be waiting for.
        setup = partial(_receive_key, _derive_key())
        threading.Thread(target=client.register_worker_callbacks, args=[setup], daemon=True).start()
