"""Local files that replace others are written aside, so that a failed job destroys nothing and can go on."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cubesr.errors import InputError, OutputExistsError


def check_overwrite(name: object, overwrite: bool, *, taken: bool, replaceable: bool) -> None:
    if taken and not replaceable:
        raise OutputExistsError(f"{name} holds something else. Choose another place.")
    if taken and not overwrite:
        raise OutputExistsError(f"{name} exists. Choose another place, or pass overwrite=True.")


def local(destination: str | os.PathLike[str]) -> Path:
    return Path(destination).expanduser().resolve()


@contextmanager
def claim_scratch(path: Path) -> Iterator[Path]:
    """A folder beside ``path`` for one writer at a time. After an interruption it stays, for the next call to go on.

    The operating system holds the lock, so a writer that is killed blocks nobody.
    """
    scratch = path.with_name(f"{path.name}.cubesr-partial")
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(scratch / "lock").acquire(blocking=False)
    except Timeout:
        raise OutputExistsError(f"Another job is writing {path}. Wait for it, or choose another place.") from None
    with lock:
        try:
            yield scratch
        except InputError:  # the same call would fail again
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        shutil.rmtree(scratch, ignore_errors=True)


def move_files(source: Path, main: Path, *, replaced: Iterable[Path]) -> None:
    """Sync the files of ``source``, and move them beside ``main``, that one last. Remove the rest of ``replaced``."""
    names = sorted((path.name for path in source.iterdir()), key=lambda name: name == main.name)
    for name in names:
        with (source / name).open("r+b") as file:
            os.fsync(file.fileno())
    for name in names:
        (source / name).replace(main.with_name(name))
    for path in set(replaced) - set(map(main.with_name, names)):
        path.unlink()
