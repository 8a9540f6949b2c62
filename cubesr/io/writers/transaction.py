"""One write to one store, which can be killed at any point and run again.

Tasks write chunks only where no reader of a finished store looks: in a store that is marked unfinished, past the end
of a series, or in a draft inside the journal. When all are there, the steps that publish them go into the journal as
one file. That commits the write: whichever writer comes next carries out the steps that are left.
"""

import json
import pickle
import re
import uuid
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from cubesr.blocks.scheduler import check_workers_reach, uses_cluster
from cubesr.core.provenance import COMPLETE
from cubesr.errors import InputError, OutputExistsError
from cubesr.io.writers.layout import OVERVIEW_GROUP
from cubesr.io.writers.metadata import (
    ROOT_DOCUMENTS,
    Metadata,
    find_changes,
    is_document,
    read_documents,
    read_root_attrs,
)
from cubesr.io.writers.storage import JOURNAL, Files, Storage

Mode = Literal["create", "replace", "append"]
Step = tuple[Literal["write", "remove", "move"], Any]
_JOB, _DONE, _DRAFTS = (f"{JOURNAL}/{name}" for name in ("job", "done", "drafts"))
_ARRAY_FILE = re.compile(rf"((?:{OVERVIEW_GROUP.pattern}/)?[^/]+)/(\.zarray|\.zattrs|zarr\.json|c|(c[./])?[\d./]+)")
_GROUP_DOCUMENT = re.compile(r"(overviews/(\d+/)?)?(\.zgroup|\.zattrs|\.zmetadata|zarr\.json)")
# What file managers, GDAL and interrupted writes of zarr leave in a store.
_LITTER = re.compile(r"(.*/)?(\.DS_Store|Thumbs\.db|pam\.aux\.xml|([^/]*\.[0-9a-f]{32}|tmp\w{8})\.partial)")


@dataclass(frozen=True)
class State:
    """What a writer finds in a place."""

    names: list[str]  # of the files and folders at the top, without the journal
    attrs: dict[str, Any] | None  # of the root, if it is a Zarr group
    job: dict[str, Any]  # the journal's record of an unfinished write, if there is one

    @classmethod
    def read(cls, storage: Storage) -> Self:
        listed = storage.list_names()
        names = [name for name in listed if name != JOURNAL and not _LITTER.fullmatch(name)]
        job = storage.read([_JOB] if JOURNAL in listed else []).get(_JOB, b"{}")
        return cls(names, read_root_attrs(storage) if names else None, json.loads(job))

    @property
    def is_finished(self) -> bool:
        return self.attrs is not None and self.attrs.get(COMPLETE) is not False and self.job.get("mode") != "create"


def check_replaceable(storage: Storage, state: State) -> None:
    """Refuse a place that holds more than one Zarr group of arrays and its overviews."""
    keys = [key for key in storage.list_keys() if not key.startswith(f"{JOURNAL}/") and not _LITTER.fullmatch(key)]
    if state.attrs is not None or state.job:
        arrays = {key.rpartition("/")[0] for key in keys if is_document(key)}
        keys = [key for key in keys if not _GROUP_DOCUMENT.fullmatch(key)]
        keys = [key for key in keys if not ((match := _ARRAY_FILE.fullmatch(key)) and match[1] in arrays)]
    if keys:
        raise OutputExistsError(
            f"{storage} holds {keys[0]!r}, which is no part of an image's store, and is never replaced. "
            "Choose another place."
        )


def _split_files(files: Files) -> tuple[Files, Files, Files]:
    """The documents of the root, the other documents, and the chunks."""
    root = {key: files[key] for key in files if key in ROOT_DOCUMENTS}
    documents = {key: files[key] for key in files if is_document(key) and key not in root}
    return root, documents, {key: files[key] for key in files if not is_document(key)}


def _order_root(files: Files, *, complete: bool) -> Sequence[Files]:
    """The root's documents in two writes, so that Zarr 2's attributes never call the wrong arrays complete."""
    root = _split_files(files)[0]
    parts = [{key: root[key] for key in root if (key == ".zattrs") == is_attrs} for is_attrs in (False, True)]
    return parts if complete else parts[::-1]


def _plan_writes(*parts: Files) -> list[Step]:
    """One step for each set of files, in a form that JSON holds."""
    return [
        ("write", {key: None if content is None else b64encode(content).decode() for key, content in files.items()})
        for files in parts
    ]


class Transaction:
    """A write to a folder or an object store, with a journal in the store."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._job: dict[str, Any] = {}
        self._published: Files = {}  # the metadata that readers see meanwhile

    @property
    def prefix(self) -> str:
        """The folder that the chunks go to."""
        return f"{_DRAFTS}/{self._job['id']}" if self._job["mode"] == "replace" else ""

    @contextmanager
    def claim(self, *, lazy: bool) -> Iterator[None]:
        """Be the store's only writer. ``lazy`` says that Dask's workers will write."""
        if lazy:
            check_workers_reach(self.storage.store)
        try:
            self.storage.claim()
            yield
        finally:
            with suppress(OSError):  # the next writer deletes the claim
                self.storage.release()

    def recover(self) -> str | None:
        """``finish_committed``, under a claim that is made only if there is such a write."""
        if "steps" not in State.read(self.storage).job:
            return None
        with self.claim(lazy=False):
            return self.finish_committed()

    def finish_committed(self) -> str | None:
        """Publish a write that was committed when its writer stopped, if there is one, and give its token."""
        self._job = State.read(self.storage).job
        if "steps" not in self._job:
            return None
        self._publish()
        return self._job["token"]

    def begin(self, state: State, job: dict[str, Any], old: Metadata, new: Metadata) -> None:
        """Start ``job``, or go on with it if it is the unfinished one."""
        self._job = state.job
        if not job.items() <= state.job.items():
            self._job = job | {"id": uuid.uuid4().hex[:12]}
            self._save_job()
            self.storage.remove([_DONE, _DRAFTS])
        self._published = old.files
        if job["mode"] == "create":
            self._published = new.consolidate(complete=False)
            for files in (*_order_root(self._published, complete=False), *_split_files(self._published)[1:]):
                self.storage.write(files)

    def open_in_task(self) -> Storage:
        """The storage as a task reads and writes it."""
        return self.storage

    def write_cell(self, cell: str, files: Files) -> Any:
        """Write the chunks of a cell, then the entry that says so. This runs in a task, or behind one."""
        stored = {key: content for key, content in files.items() if content is not None}
        write = self.storage.write_directly if self.prefix else self.storage.write
        # Chunks without data are not stored, so only those of an append that was given up need deleting.
        write(files if self._job["mode"] == "append" else stored)
        self.storage.write_directly({f"{_DONE}/{cell}.{self._job['id']}.{len(stored)}": b"1"})

    def list_done(self) -> dict[str, int]:
        """The cells that are written, and how many chunks each has stored."""
        entries = (name.split(".") for name in self.storage.list_names(_DONE))
        return {entry[0]: int(entry[2]) for entry in entries if entry[1:2] == [self._job["id"]]}

    def collect(self, results: Mapping[str, Any]) -> None:
        """Take what ``write_cell`` returned for each cell, and check that all were written here."""
        if missing := results.keys() - self.list_done():
            raise InputError(f"{len(missing)} blocks did not reach {self.storage}. Do all workers see the same place?")

    def commit(self, new: Metadata, rewritten: Sequence[str]) -> None:
        """Publish the new metadata. ``rewritten`` are the small arrays of a series whose encoding changes."""
        changes = find_changes(self._published, new.consolidate(complete=True))
        root, (_, documents, chunks) = _order_root(changes, complete=True), _split_files(changes)
        if self._job["mode"] == "append":
            # Consolidated metadata lengthens all arrays at once, so it goes before their own documents.
            steps = self._plan_withdrawal(rewritten) + _plan_writes(chunks, *root, documents)
        else:
            steps = self._plan_swap(new) if self._job["mode"] == "replace" else []
            steps += _plan_writes({**documents, **chunks}, *root)
        self._job |= {"steps": steps}
        self._save_job()
        self._publish()

    def _plan_swap(self, new: Metadata) -> list[Step]:
        """Mark the old store unfinished, delete its arrays, and move the draft's in."""
        check_replaceable(self.storage, state := State.read(self.storage))  # hours may have passed
        old = Metadata(read_documents(self.storage)).consolidate(complete=False) if state.is_finished else {}
        placeholder = new.consolidate(complete=False)
        other_format = dict.fromkeys(name for name in state.names if name in ROOT_DOCUMENTS and name not in placeholder)
        return [
            *_plan_writes(*_order_root(old, complete=False)),
            ("remove", [name for name in state.names if name not in ROOT_DOCUMENTS]),
            *_plan_writes(*_order_root(placeholder, complete=False), *_order_root(other_format, complete=True)),
            ("move", self.prefix),
        ]

    def _plan_withdrawal(self, paths: Sequence[str]) -> list[Step]:
        """Hide arrays from readers while their chunks and documents disagree."""
        if not paths:
            return []
        hidden = tuple(f"{path}/" for path in paths)
        rest = {key: content for key, content in self._published.items() if not key.startswith(hidden)}
        return _plan_writes(*_order_root(Metadata(rest).consolidate(complete=False), complete=False))

    def _publish(self) -> None:
        """Carry out the steps of a committed write. Each but a removal can be repeated after the later ones."""
        steps = self._job["steps"]
        for number, (action, what) in enumerate(steps):
            if action == "write":
                self.storage.write({key: None if text is None else b64decode(text) for key, text in what.items()})
            elif action == "move":
                self.storage.move_to_root(what)
            else:
                self.storage.vacate(what)
                self._job["steps"] = steps[number + 1 :]
                self._save_job()
        self._clear_journal()

    def abandon(self) -> None:
        """Delete all that this write has stored."""
        if self._job["mode"] == "create":
            self.storage.remove({key.partition("/")[0] for key in self._published} - {*ROOT_DOCUMENTS})
            self.storage.write(_split_files(dict.fromkeys(self._published))[0])
        self._clear_journal()

    def _save_job(self) -> None:
        self.storage.write({_JOB: json.dumps(self._job).encode()})

    def _clear_journal(self) -> None:
        self.storage.remove([_DONE, _DRAFTS])
        self.storage.write({_JOB: None})


class _SessionStorage(Storage):
    """An Icechunk session, which nobody else writes to."""

    def _check_claim(self) -> None:
        pass

    def write(self, files: Files) -> None:
        for part in _split_files(files):  # Icechunk takes no chunk before its array
            self._put(part)


class IcechunkTransaction(Transaction):
    """A write to an Icechunk session. Its commit is atomic and refuses a rival's, so it needs no journal."""

    prefix = ""

    def __init__(self, session: Any) -> None:
        super().__init__(_SessionStorage(session.store))
        self.session: Any = session
        self._is_forked = False  # workers write to copies of a fork, which are merged
        self._fork = b""

    def __getstate__(self) -> dict[str, Any]:
        return {"_fork": self._fork}  # a writable session cannot be pickled

    @contextmanager
    def claim(self, *, lazy: bool) -> Iterator[None]:
        if self.session.has_uncommitted_changes:
            raise InputError("The Icechunk session has uncommitted changes. Commit or discard them first.")
        self._is_forked = lazy and uses_cluster()
        try:
            yield
        except BaseException:
            self.abandon()
            raise

    def begin(self, state: State, job: dict[str, Any], old: Metadata, new: Metadata) -> None:
        self._job = job
        if self._is_forked:
            self.storage = _SessionStorage(self.session.fork().store)
        if job["mode"] == "replace":
            self.storage.remove(name for name in state.names if name not in ROOT_DOCUMENTS)
        self._published = new.files
        self.storage.write(find_changes(old.files, self._published))
        self._update_fork([])

    def _update_fork(self, changed: Iterable[Any]) -> None:
        """Merge the forks that tasks wrote to, and keep the result for the next tasks to start from."""
        if self._is_forked:
            fork = self.storage.store.session  # type: ignore[attr-defined]
            fork.merge(*changed)
            self._fork = pickle.dumps(fork)

    def open_in_task(self) -> Storage:
        return _SessionStorage(pickle.loads(self._fork).store) if self._fork else self.storage

    def write_cell(self, cell: str, files: Files) -> Any:
        (storage := self.open_in_task()).write(files)
        return storage.store.session if self._fork else None  # type: ignore[attr-defined]

    def list_done(self) -> dict[str, int]:
        return {}

    def collect(self, results: Mapping[str, Any]) -> None:
        self._update_fork(results.values())

    def commit(self, new: Metadata, rewritten: Sequence[str]) -> None:
        from icechunk import ConflictError

        new.open_group().update_attributes({COMPLETE: True})
        self.storage.write(find_changes(self._published, new.files))
        if self._is_forked:
            self.session.merge(self.storage.store.session)  # type: ignore[attr-defined]
        try:
            self.session.commit(f"{self._job['mode'].capitalize()} with cubesr.to_zarr")
        except ConflictError:
            raise OutputExistsError("Another writer committed first. Run this again in a new session.") from None

    def abandon(self) -> None:
        self.session.discard_changes()
