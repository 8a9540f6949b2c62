"""What an unfinished write has done so far. It lives in the store, and is deleted when the write ends."""

import json
from typing import Any

from zarr.abc.store import Store
from zarr.core.buffer import cpu, default_buffer_prototype
from zarr.core.sync import collect_aiterator, sync

FOLDER = ".cubesr-journal"
_JOB = f"{FOLDER}/job"


class Journal:
    """Each entry is one small object, written after the work that it stands for, so a kill cannot make it lie."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def job(self) -> dict[str, Any] | None:
        """The description of the write that is under way."""
        content = sync(self.store.get(_JOB, default_buffer_prototype()))
        return None if content is None else json.loads(content.to_bytes())

    def begin(self, job: dict[str, Any]) -> None:
        self.end()
        sync(self.store.set(_JOB, cpu.Buffer.from_bytes(json.dumps(job).encode())))

    def done(self) -> set[str]:
        return set(collect_aiterator(self.store.list_dir(f"{FOLDER}/done")))

    def record(self, entry: str) -> None:
        sync(self.store.set(f"{FOLDER}/done/{entry}", cpu.Buffer.from_bytes(b"1")))

    def end(self) -> None:
        """The job goes first: entries that outlive it are ignored."""
        if sync(self.store.exists(_JOB)):
            sync(self.store.delete(_JOB))
        sync(self.store.delete_dir(FOLDER))

    def others(self) -> list[str]:
        """All else at the top of the store."""
        return [name for name in collect_aiterator(self.store.list_dir("")) if name != FOLDER]
