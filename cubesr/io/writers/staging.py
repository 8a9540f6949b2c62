"""A local output that replaces another is written aside, so a failed job destroys nothing and can go on."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cubesr.errors import OutputExistsError


def check_overwrite(name: object, overwrite: bool, *, taken: bool, replaceable: bool) -> None:
    if taken and not replaceable:
        raise OutputExistsError(f"{name} holds something else than this kind of output. Choose another place.")
    if taken and not overwrite:
        raise OutputExistsError(f"{name} exists. Choose another place, or pass overwrite=True (--overwrite).")


def local(destination: str | os.PathLike[str]) -> Path:
    return Path(destination).expanduser().resolve()


def scratch_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.cubesr-partial")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A path to write to, in a scratch folder that stays until what is written there has replaced ``path``."""
    scratch = scratch_of(path)
    scratch.mkdir(parents=True, exist_ok=True)
    yield scratch / "new"
    if path.is_dir():
        shutil.rmtree(scratch / "old", ignore_errors=True)
        path.rename(scratch / "old")
    (scratch / "new").replace(path)
    shutil.rmtree(scratch)
