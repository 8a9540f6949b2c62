"""All of a store but the chunks of its images. It is small, so it is built and changed in memory."""

import json
import warnings
from typing import Any, Self

import dask.array as da
import xarray as xr
import zarr
from zarr.codecs import BloscCodec
from zarr.core.buffer import cpu
from zarr.storage import MemoryStore

from cubesr.core.provenance import COMPLETE
from cubesr.io.writers.layout import OVERVIEW_GROUP, list_gridded, rename_overview_axes
from cubesr.io.writers.storage import JOURNAL, Files, Storage

ROOT_DOCUMENTS = (".zattrs", ".zgroup", ".zmetadata", "zarr.json")
_NODE_DOCUMENTS = (".zarray", ".zattrs", ".zgroup", "zarr.json")


def is_document(key: str) -> bool:
    """Whether a key is one of Zarr's JSON documents, rather than a chunk."""
    return key.rpartition("/")[2] in (*ROOT_DOCUMENTS, *_NODE_DOCUMENTS)


def join_path(*parts: str) -> str:
    return "/".join(filter(None, parts))


def read_root_attrs(storage: Storage) -> dict[str, Any] | None:
    """The attributes of the root, or None if it is no Zarr group."""
    documents = storage.read([".zattrs", ".zgroup", "zarr.json"])
    if _is_group(documents, ""):
        return _parse(documents, "zarr.json").get("attributes") or _parse(documents, ".zattrs")
    return None


def _parse(documents: dict[str, bytes], key: str) -> dict[str, Any]:
    return json.loads(documents.get(key) or "{}")


def _is_group(documents: dict[str, bytes], path: str) -> bool:
    node_type = _parse(documents, join_path(path, "zarr.json")).get("node_type")
    return node_type == "group" or join_path(path, ".zgroup") in documents


def read_documents(storage: Storage) -> dict[str, bytes]:
    """The documents of every group and array. Consolidated metadata is left out, as it may be stale."""
    documents: dict[str, bytes] = {}
    paths = [""]
    while paths:
        documents |= storage.read(join_path(path, name) for path in paths for name in _NODE_DOCUMENTS)
        children = (join_path(p, name) for p in paths if _is_group(documents, p) for name in storage.list_names(p))
        paths = [path for path in children if path != JOURNAL and not is_document(path)]
    return documents


class Metadata:
    """The documents of a store, and the chunks of its coordinates and other small variables."""

    def __init__(self, files: Files) -> None:
        self._buffers: dict[str, Any] = {}
        self._store = MemoryStore(self._buffers)
        self.update(files)

    @classmethod
    def read(cls, storage: Storage) -> Self:
        metadata = cls(read_documents(storage))
        for group in metadata.groups:
            images = list_gridded(metadata.open_dataset(group, decode_cf=False, create_default_indexes=False))
            names = metadata.open_group(group).array_keys() if images else []  # on other axes, any may be large
            small = [join_path(group, name) for name in names if name not in images]
            metadata.update(storage.read(key for path in small for key in storage.list_keys(path)))
        return metadata

    @property
    def files(self) -> dict[str, bytes]:
        return {key: content.to_bytes() for key, content in sorted(self._buffers.items())}

    @property
    def groups(self) -> list[str]:
        """The root, then its overviews from fine to coarse."""
        matches = (OVERVIEW_GROUP.fullmatch(key.rpartition("/")[0]) for key in self._buffers)
        return ["", *sorted({match[0] for match in matches if match}, key=lambda path: (len(path), path))]

    def update(self, files: Files) -> None:
        for key, content in files.items():
            if content is None:
                self._buffers.pop(key, None)
            else:
                self._buffers[key] = cpu.Buffer.from_bytes(content)

    def open_group(self, path: str = "") -> zarr.Group:
        return zarr.open_group(self._store, path=path, mode="r+", use_consolidated=False)

    def open_dataset(self, group: str = "", **options: Any) -> xr.Dataset:
        """A group with its axes named ``y`` and ``x``. Its images have no pixels."""
        dataset = xr.open_zarr(self._store, group=group or None, consolidated=False, chunks=None, **options)
        return rename_overview_axes(dataset)

    def add_group(self, dataset: xr.Dataset, group: str, zarr_format: int) -> None:
        """Write a dataset, but for the values of its Dask arrays."""
        template = dataset.copy()
        for variable in template.variables.values():
            if variable.chunks is not None:
                variable.data = da.zeros(variable.shape, dtype=variable.dtype, chunks=-1)
                if zarr_format == 3 and variable.dtype.kind == "f":  # as in format 2; it is faster, and no larger
                    variable.encoding["compressors"] = BloscCodec(cname="lz4", shuffle="shuffle")
                if zarr_format == 3 and "_FillValue" in variable.encoding:
                    variable.encoding["fill_value"] = variable.encoding["_FillValue"]
        options: dict[str, Any] = {"mode": "a", "consolidated": False, "zarr_format": zarr_format, "compute": False}
        template.to_zarr(self._store, group=group or None, **options)

    def set_values(self, variables: dict[str, xr.Variable]) -> None:
        """Fill the small variables that were lazy, in each group that has them."""
        for group in self.groups if variables else []:
            present = {name: variable for name, variable in variables.items() if name in self.open_group(group)}
            xr.Dataset(present).to_zarr(self._store, group=group or None, mode="r+", consolidated=False)

    def consolidate(self, *, complete: bool) -> dict[str, bytes]:
        """The files to publish, with consolidated metadata, and marked as complete or not."""
        marked = Metadata(self.files)
        root = marked.open_group()
        # An overview, or an array that is taken out of its dataset, is seen without the root's attributes.
        nodes: list[Any] = [root] if complete else [*map(marked.open_group, marked.groups), *root.array_values()]
        for node in nodes:
            node.update_attributes({COMPLETE: complete})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            zarr.consolidate_metadata(marked._store)
        return marked.files


def find_changes(old: Files, new: Files) -> dict[str, bytes | None]:
    """What to write, and what to delete, to turn the old files into the new."""
    return {key: new.get(key) for key in sorted({*old, *new}) if old.get(key) != new.get(key)}
