"""Files by key, in a folder or any Zarr store, which only the latest writer to claim the place can change."""

import asyncio
import os
import shutil
import sys
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.core.buffer import cpu
from zarr.core.sync import sync  # private, but the stores of fsspec and obstore work only in zarr's own event loop
from zarr.storage import FsspecStore, LocalStore, ObjectStore

from cubesr.core.secrets import redact
from cubesr.errors import InputError, OutputExistsError

Files = Mapping[str, bytes | None]  # None deletes the file
JOURNAL = ".cubesr-journal"
_CLAIMS = f"{JOURNAL}/claims"
_CONCURRENT_REQUESTS, _CONCURRENT_SYNCS = 32, 8
_AMPLE_BYTES = 2**26  # for a store's metadata


def _call_concurrently(call: Callable[[str], Awaitable[Any]], keys: Iterable[str]) -> dict[str, Any]:
    """The result of ``call`` for each key. No request is still running when an error reaches the caller."""
    waiting, results = iter(list(keys)), {}

    async def work() -> None:
        for key in waiting:
            results[key] = await call(key)

    async def work_all() -> list[BaseException | None]:
        return await asyncio.gather(*(work() for _ in range(_CONCURRENT_REQUESTS)), return_exceptions=True)

    for error in filter(None, sync(work_all())):
        raise error
    return results


class Storage:
    """A Zarr store. Every change first checks that this writer's claim still exists."""

    def __init__(self, store: Store) -> None:
        self.store = store
        # A folder of this writer's own, which the next writer deletes. Never the root: ``release`` deletes it too.
        self._claim = f"{_CLAIMS}/none"

    def __str__(self) -> str:
        return redact(str(getattr(self.store, "root", None) or getattr(self.store, "path", "The store")))

    def read(self, keys: Iterable[str]) -> dict[str, bytes]:
        """The contents of those files that exist."""
        found = _call_concurrently(lambda key: self.store.get(key, cpu.buffer_prototype), keys)
        return {key: content.to_bytes() for key, content in found.items() if content is not None}

    def list_names(self, folder: str = "") -> list[str]:
        """The files and folders directly in a folder."""
        return self._collect(lambda: self.store.list_dir(folder))

    def list_keys(self, folder: str = "") -> list[str]:
        """The files at any depth of a folder."""
        return self._collect(lambda: self.store.list_prefix(folder and f"{folder}/"))

    def _collect(self, listing: Callable[[], AsyncIterator[str]]) -> list[str]:
        async def collect() -> list[str]:
            return [key async for key in listing() if key and not key.endswith("/")]

        if isinstance(self.store, FsspecStore):
            self.store.fs.invalidate_cache()  # other processes write too
        return sorted(sync(collect()))

    def describe_files(self, folder: str) -> Any:
        """Sizes, times and checksums that change whenever a file in the folder does, where the store has them."""

        async def describe() -> Any:
            if isinstance(self.store, FsspecStore):
                self.store.fs.invalidate_cache()
                return await self.store.fs._find(f"{self.store.path}/{folder}", detail=True)
            if isinstance(self.store, ObjectStore):
                return await self.store.store.list(folder).collect_async()
            return None

        with suppress(Exception):  # public buckets and web servers refuse listings, each client with its own error
            return repr(sync(describe()))

    def claim(self) -> None:
        """Become the only writer. The claims are numbered and the highest wins, so a dead writer blocks nobody."""
        number = 1 + max((int(name.partition("-")[0]) for name in self._list_claims()), default=0)
        name = f"{number:09}-{uuid.uuid4().hex}"
        self._claim = f"{_CLAIMS}/{name}"
        self._create_claim()
        rivals = self._list_claims() - {name}
        if any(rival > name for rival in rivals):
            raise self._taken_over()
        if rivals:  # their claims go first, so that they cannot add a file after their folders were listed
            self.write({f"{_CLAIMS}/{rival}/claim": None for rival in rivals})
            self.remove(f"{_CLAIMS}/{rival}" for rival in rivals)

    def release(self) -> None:
        """Give up the claim, which stops any task of this writer that is still running."""
        self._put({f"{self._claim}/claim": None})
        sync(self.store.delete_dir(self._claim))

    def _list_claims(self) -> set[str]:
        return {key.split("/")[2] for key in self.list_keys(_CLAIMS) if key.endswith("/claim")}

    def _create_claim(self) -> None:
        self._put({f"{self._claim}/claim": b"1"})

    def _check_claim(self) -> None:
        if not self.read([f"{self._claim}/claim"]):
            raise self._taken_over()

    def _taken_over(self) -> OutputExistsError:
        return OutputExistsError(f"{self} was taken over by another writer. Let that finish, then run this again.")

    def _put(self, files: Files) -> None:
        def put(key: str) -> Awaitable[None]:
            content = files[key]
            return self.store.delete(key) if content is None else self.store.set(key, cpu.Buffer.from_bytes(content))

        _call_concurrently(put, files)

    def _copy(self, destinations: Mapping[str, str]) -> None:
        """Within the server, where the store can."""
        store = self.store

        async def copy(key: str) -> None:
            if isinstance(store, FsspecStore):
                await store.fs._cp_file(f"{store.path}/{key}", f"{store.path}/{destinations[key]}")
            elif isinstance(store, ObjectStore):
                await store.store.copy_async(key, destinations[key])
            elif (content := await store.get(key, cpu.buffer_prototype)) is None:
                raise FileNotFoundError(key)
            else:
                await store.set(destinations[key], content)

        self._check_claim()
        try:
            _call_concurrently(copy, destinations)
        except FileNotFoundError:
            self._check_claim()
            raise

    def write(self, files: Files) -> None:
        """Write or delete files, each of them whole or not at all, in no given order.

        They pass through the claim's folder, so one that is still on its way at a takeover never arrives.
        """
        scratch = f"{self._claim}/{uuid.uuid4().hex}"
        sources = {f"{scratch}/{number}": key for number, key in enumerate(files) if files[key] is not None}
        if sources:
            try:
                self._put({source: files[key] for source, key in sources.items()})
                self._copy(sources)
            finally:
                sync(self.store.delete_dir(scratch))
        if len(sources) < len(files):
            self.write_directly({key: None for key in files if files[key] is None})

    def write_directly(self, files: Files) -> None:
        """As ``write`` with fewer requests, for keys that no other job uses."""
        self._check_claim()
        self._put(files)

    def remove(self, folders: Iterable[str]) -> None:
        """Delete folders with all their files."""
        self._check_claim()
        _call_concurrently(self.store.delete_dir, folders)

    def vacate(self, folders: Iterable[str]) -> None:
        """As ``remove``, when others are waiting for the names. The space may be freed only by the next ``remove``."""
        self.remove(folders)

    def move_to_root(self, folder: str) -> None:
        """Make the contents of a folder those of the root, which has none of their names. It can be repeated."""
        self._copy({key: key.removeprefix(f"{folder}/") for key in self.list_keys(folder)})


class Folder(Storage):
    """A local folder. Changes are synced to the disk, and are renames into or out of the claim's folder."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).expanduser().resolve()
        self._is_new = not self.root.exists()
        super().__init__(LocalStore(self.root))

    def read(self, keys: Iterable[str]) -> dict[str, bytes]:
        found = {}
        for key in keys:
            with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
                found[key] = (self.root / key).read_bytes()
        return found

    def list_keys(self, folder: str = "") -> list[str]:
        keys = []
        for parent, folders, files in os.walk(self.root / folder):
            prefix = Path(parent).relative_to(self.root).as_posix()
            links = [name for name in folders if Path(parent, name).is_symlink()]
            keys += [f"{prefix}/{name}".removeprefix("./") for name in (*files, *links)]
        return sorted(keys)

    def describe_files(self, folder: str) -> Any:
        return [(key, describe_file(self.root / key)) for key in self.list_keys(folder)]

    def release(self) -> None:
        shutil.rmtree(self.root / self._claim, ignore_errors=True)
        with suppress(OSError):  # only empty folders go
            for folder in (_CLAIMS, JOURNAL, *[""] * self._is_new):
                (self.root / folder).rmdir()

    def _list_claims(self) -> set[str]:
        return {name for name in self.list_names(_CLAIMS) if name[0].isdigit()}

    def _create_claim(self) -> None:
        (self.root / self._claim).mkdir(parents=True)
        sync_folder(self.root.parent)

    def _check_claim(self) -> None:
        if not (self.root / self._claim).is_dir():
            raise self._taken_over()

    def _new_scratch_path(self) -> Path:
        return self.root / self._claim / uuid.uuid4().hex

    def write(self, files: Files) -> None:
        written = {key: self._new_scratch_path() for key, content in files.items() if content is not None}
        try:
            _sync_together(_write_file, written.values(), map(files.get, written))
            for key, path in written.items():
                (self.root / key).parent.mkdir(parents=True, exist_ok=True)
                path.replace(self.root / key)
            self._sync_parents(written)
        except FileNotFoundError:
            self._check_claim()
            raise
        for trash in self._move_to_trash(files.keys() - written):
            trash.unlink(missing_ok=True)

    def write_directly(self, files: Files) -> None:
        self.write(files)

    def remove(self, folders: Iterable[str]) -> None:
        self._move_to_trash(folders)
        for trash in (self.root / self._claim).glob("*.trash"):
            shutil.rmtree(trash, ignore_errors=True) if trash.is_dir() else trash.unlink(missing_ok=True)

    def vacate(self, folders: Iterable[str]) -> None:
        """Deleting a large store takes minutes, so that waits, unless the new metadata may need the room."""
        is_nearly_full = shutil.disk_usage(self.root).free < _AMPLE_BYTES
        self.remove(folders) if is_nearly_full else self._move_to_trash(folders)

    def _move_to_trash(self, keys: Iterable[str]) -> list[Path]:
        moved = {}
        for key in keys:
            try:
                moved[key] = (self.root / key).rename(self._new_scratch_path().with_suffix(".trash"))
            except FileNotFoundError:
                self._check_claim()
        self._sync_parents(moved)
        return list(moved.values())

    def move_to_root(self, folder: str) -> None:
        for name in self.list_names(folder):
            self._check_claim()
            with suppress(FileNotFoundError):  # a writer that took over has moved it
                (self.root / folder / name).rename(self.root / name)
        sync_folder(self.root)

    def _sync_parents(self, keys: Iterable[str]) -> None:
        _sync_together(sync_folder, {self.root / parent for key in keys for parent in Path(key).parents})


def _sync_together(call: Callable[..., None], *arguments: Iterable[Any]) -> None:
    """A file system commits the syncs that wait at one time together, which is several times as fast."""
    with ThreadPoolExecutor(_CONCURRENT_SYNCS) as pool:
        list(pool.map(call, *arguments))


def _write_file(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        if sys.platform == "linux":  # the next file then reuses these pages, and a large store pushes nothing out
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync_folder(path: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def describe_file(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """The size and the time of last change of a local file, if it is one."""
    with suppress(OSError):
        status = Path(path).stat()
        return status.st_size, status.st_mtime_ns
    return None


def get_package(value: object) -> str:
    """Tells the objects of optional packages without importing them."""
    return str(type(value).__module__).partition(".")[0]


def open_storage(place: Any, storage_options: dict[str, Any] | None = None) -> Storage:
    """The storage behind a path, an fsspec URL, a Zarr store or an obstore store."""
    if isinstance(place, str) and "://" in place:
        try:
            filesystem, path = fsspec.url_to_fs(place, **storage_options or {})
        except ImportError as error:
            raise InputError(f"A package is missing for {place.partition(':')[0]}:// addresses: {error}") from None
        place = path if isinstance(filesystem, LocalFileSystem) else FsspecStore.from_url(place, storage_options)
    elif get_package(place) == "obstore":
        place = ObjectStore(place)
    if isinstance(place, ObjectStore) and type(place.store).__name__ == "LocalStore" and place.store.prefix:
        place = Path(place.store.prefix)
    elif type(place) is LocalStore:
        place = place.root
    if isinstance(place, Store):
        return Storage(place)
    if isinstance(place, str | os.PathLike):
        return Folder(place)
    raise InputError(f"A {type(place).__name__} is no store. Give a path, a URL, a Zarr store or an Icechunk session.")
