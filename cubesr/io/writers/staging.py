"""Replacing a set of local files, so that a kill at any point loses nothing and never mixes old files with new.

The new files are built in a scratch folder. Once they are synced, a record commits them: whichever writer comes next
finishes moving them into place.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cubesr.errors import InputError, OutputExistsError
from cubesr.io.writers.storage import sync_folder


def check_overwrite(name: object, overwrite: bool, *, taken: bool, replaceable: bool) -> None:
    if taken and not replaceable:
        raise OutputExistsError(f"{name} holds something else. Choose another place.")
    if taken and not overwrite:
        raise OutputExistsError(f"{name} exists. Choose another place, or pass overwrite=True.")


def local(destination: str | os.PathLike[str]) -> Path:
    return Path(destination).expanduser().resolve()


class Staging:
    """The scratch folder beside ``main``, which is the file that the others of the set go with."""

    def __init__(self, main: Path) -> None:
        self._main = main
        self._scratch = main.with_name(f"{main.name}.cubesr-partial")
        self._record = self._scratch / "committed.json"
        self.work = self._scratch / "work"  # stays after an interruption, for the next call to go on
        self.new = self.work / "new"  # the files that ``commit`` publishes

    @contextmanager
    def claim(self) -> Iterator[str | None]:
        """Be the only writer. If one was stopped after its commit, finish its work first, and give its token.

        The operating system holds the lock, so a writer that is killed blocks nobody.
        """
        self._scratch.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._scratch / "lock").acquire(blocking=False)
        except Timeout:
            message = f"Another job is writing {self._main}. Wait for it, or choose another place."
            raise OutputExistsError(message) from None
        with lock:
            recovered = self._publish() if self._record.exists() else None
            shutil.rmtree(self.new, ignore_errors=True)
            self.new.mkdir(parents=True)
            try:
                yield recovered
            except InputError:  # the same call would fail again
                self._discard_work()
                raise
            finally:
                self._remove_if_idle()

    def commit(self, token: str, replaced: Iterable[Path]) -> None:
        """Sync the new files, and put them in the place of the ``replaced`` ones."""
        files, draft = sorted(self.new.iterdir()), self.work / self._record.name
        names = {"old": sorted({path.name for path in replaced}), "new": [path.name for path in files]}
        draft.write_text(json.dumps({"token": token} | names))
        for path in (*files, draft):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for folder in (self.new, self.work):
            sync_folder(folder)
        draft.replace(self._record)
        sync_folder(self._scratch)
        self._publish()

    def _publish(self) -> str | None:
        """Move the committed files into place, and give their token if all are there. It can be repeated."""
        record, main = json.loads(self._record.read_bytes()), self._main
        waiting = [name for name in record["new"] if (self.new / name).exists()]
        arrived = set(record["new"]) - set(waiting)
        for name in set(record["old"]) - arrived - {main.name}:
            main.with_name(name).unlink(missing_ok=True)
        sync_folder(main.parent)
        # An old main file goes before any new file comes. A first one comes last, as the sign that all are there.
        for name in sorted(waiting, key=lambda name: name == main.name, reverse=main.exists()):
            (self.new / name).replace(main.with_name(name))
        sync_folder(main.parent)
        self._discard_work()
        self._record.unlink()
        return record["token"] if all(main.with_name(name).exists() for name in record["new"]) else None

    def _discard_work(self) -> None:
        """By way of another name, since a half-deleted store would be taken for finished work."""
        trash = self._scratch / "trash"
        shutil.rmtree(trash, ignore_errors=True)
        if self.work.exists():
            shutil.rmtree(self.work.rename(trash), ignore_errors=True)

    def _remove_if_idle(self) -> None:
        if not (self._record.exists() or any(path != self.new for path in self.work.glob("*"))):
            shutil.rmtree(self._scratch, ignore_errors=True)
