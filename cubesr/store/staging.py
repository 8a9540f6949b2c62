"""Local outputs are written aside and moved into place, so a failed job destroys nothing."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cubesr.errors import OutputExistsError

ZARR_MARKS = (".zgroup", "zarr.json")


def check_overwrite(name: object, overwrite: bool, *, taken: bool, replaceable: bool) -> None:
    if taken and not replaceable:
        raise OutputExistsError(f"{name} holds something else than this kind of output. Choose another place.")
    if taken and not overwrite:
        raise OutputExistsError(f"{name} exists. Choose another place, or pass overwrite=True (--overwrite).")


def _check_free(path: Path, overwrite: bool, store: bool) -> None:
    taken = any(path.iterdir()) if store and path.is_dir() else path.exists()
    replaceable = any((path / mark).exists() for mark in ZARR_MARKS) if store else path.is_file()
    check_overwrite(path, overwrite, taken=taken, replaceable=replaceable)


@contextmanager
def staged(destination: str | os.PathLike[str], *, overwrite: bool, store: bool) -> Iterator[Path]:
    """A path to write to, in a scratch folder beside ``destination``, which it replaces on success."""
    path = Path(destination).expanduser().resolve()
    _check_free(path, overwrite, store)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f"{path.name}.", path.parent, ignore_cleanup_errors=True) as scratch:
        new = Path(scratch) / "new"
        yield new
        _check_free(path, overwrite, store)  # hours may have passed
        if path.is_dir():
            path.rename(Path(scratch) / "old")
        new.replace(path)
