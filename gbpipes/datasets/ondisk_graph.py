"""The ``.pt`` files that hold a dataset's graph, read without DGL and without running anything that they name.

Such a file is a zip archive of a pickle and raw arrays. Each global that the pickle may name is replaced by
something of ours that only builds data.
"""

from __future__ import annotations

import collections
import functools
import io
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from gbpipes.core.csc import Parts, stored_parts
from gbpipes.core.errors import describe
from gbpipes.core.trees import allow_in_torch_load
from gbpipes.graph.folder import load_graph
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.storage.folder import MANIFEST, BadFileError

_GRAPHBOLT_VERSION = 6199
_BLOCK = 1 << 20
_STORAGES = {
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
# Names as stored files spell them, whatever the code comes to be called.
_CLASSES = {
    ("dgl.graphbolt.impl.fused_csc_sampling_graph", "FusedCSCSamplingGraph"),
    ("torch", "ScriptObject"),
    ("gbpipes.graph.fused", "FusedCSCSamplingGraph"),
}
_LINK = ("gbpipes.datasets.ondisk_graph", "_follow_link")


def write_graph_file(graph: FusedCSCSamplingGraph, path: Path, final_path: Path) -> None:
    """Save the graph as a folder, and beside it a tiny file that ``torch.load`` opens once it is at ``final_path``."""
    graph.save(path.with_suffix(""))
    torch.save(_Link(str(final_path.with_suffix("")), _checksum(path.with_suffix(""))), path)


class _Link(collections.namedtuple("_Link", "folder checksum")):
    def __reduce__(self) -> tuple[Any, ...]:
        return _follow_link, tuple(self)


def _follow_link(folder: str, checksum: int) -> FusedCSCSamplingGraph:
    """``torch.load`` calls this for every preprocessed dataset: never change its name, module or arguments."""
    if not Path(folder, MANIFEST).is_file() or _checksum(Path(folder)) != checksum:
        raise BadFileError(
            f"This file stands for the graph that was in {folder}, which has moved or changed. "
            f"Open the folder {Path(folder).name} beside the file with gbpipes.load_graph."
        )
    return load_graph(folder)


allow_in_torch_load(_follow_link)


def _checksum(folder: Path) -> int:
    return zlib.crc32((folder / MANIFEST).read_bytes())


def read_graph_file(path: Path) -> tuple[FusedCSCSamplingGraph, bool]:
    """The graph in a ``graph.save`` folder or a ``.pt`` file, and whether GraphBolt wrote it."""
    if path.is_dir():
        return load_graph(path), False
    parts, from_graphbolt = read_parts(path, "cpu")
    if parts is None:
        return load_graph(path.with_suffix("")), False
    try:
        return FusedCSCSamplingGraph(*parts), from_graphbolt
    except (ValueError, TypeError) as error:
        raise BadFileError(f"The graph in {path} is not valid. {error}") from error


def read_parts(path: Path, device: str) -> tuple[Parts | None, bool]:
    """The unchecked graph arrays in a ``.pt`` file, and whether GraphBolt wrote it.

    They are ``None`` if the file only points to a folder. On the device ``"meta"``, long arrays are not read.
    """
    with open(path, "rb") as file:
        try:
            root = _Unpickler(file, device).load()
            if root is None:
                return None, False
            if not isinstance(root, _StandIn):
                raise ValueError(f"it holds {describe(root)}")
            if "_c_csc_graph" in root.state:
                return _graphbolt_parts(root.state["_c_csc_graph"].state[0]), True
            return stored_parts(root.state), False
        except MemoryError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise BadFileError(
                f"{path} is not a whole graph file of GraphBolt's or gbpipes': {error}. Copy it again, or "
                "preprocess the dataset with force_preprocess=True."
            ) from error


def _graphbolt_parts(payload: dict[str, Any]) -> Parts:
    def ids(name: str) -> dict[str, int] | None:
        return {key: int(value) for key, value in payload[name].items()} if name in payload else None

    tensors = payload["independent_tensors"]
    _check_version(int(tensors["version_number"]), _GRAPHBOLT_VERSION)
    return Parts(
        tensors["indptr"],
        tensors["indices"],
        tensors.get("node_type_offset"),
        tensors.get("type_per_edge"),
        ids("node_type_to_id"),
        ids("edge_type_to_id"),
        payload.get("node_attributes"),
        payload.get("edge_attributes"),
    )


def _check_version(found: int, known: int) -> None:
    if found != known:
        raise ValueError(f"its format has version {found}, and this gbpipes reads version {known}")


class _StandIn:
    """Takes the place of any allowed class, and keeps the state meant for it."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _tensor(storage: torch.Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> torch.Tensor:
    return storage.as_strided(shape, strides, offset)  # which checks that the view is within the storage


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BufferedReader, device: str) -> None:
        self._archive, self._device = zipfile.ZipFile(file), device
        self._members = {info.filename.partition("/")[2]: info for info in self._archive.infolist()}
        self._storages: dict[str, torch.Tensor] = {}
        if "byteorder" in self._members and self._archive.read(self._members["byteorder"]) != b"little":
            raise ValueError("it was written on a big-endian machine")
        super().__init__(io.BytesIO(self._archive.read(self._members["data.pkl"])))

    def find_class(self, module: str, name: str) -> Any:
        # Classes and functions are made afresh, because a pickle can set attributes of whatever it is given.
        if (module, name) in _CLASSES:
            return type(name, (_StandIn,), {})
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return functools.partial(_tensor)
        if (module, name) == _LINK:
            return lambda *_: None
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of a graph and was not run")

    def persistent_load(self, reference: Any) -> torch.Tensor:
        _, dtype, key, _, count = reference
        if key not in self._storages:
            self._storages[key] = self._read(self._members[f"data/{key}"], dtype, count)
        return self._storages[key]

    def _read(self, member: zipfile.ZipInfo, dtype: torch.dtype, count: int) -> torch.Tensor:
        if member.file_size != count * dtype.itemsize:
            raise ValueError(f"{member.filename} has {member.file_size} bytes for {count} values of {dtype}")
        values = torch.empty(count, dtype=dtype, device=self._device if count > 1 else "cpu")
        if count and values.is_cpu:
            memory = values.view(torch.uint8).numpy().data
            with self._archive.open(member) as source:  # which checks the CRC once all is read
                read = sum(source.readinto(memory[at : at + _BLOCK]) for at in range(0, len(memory), _BLOCK))  # type: ignore[attr-defined]
            if read != member.file_size:
                raise ValueError(f"{member.filename} is cut short")
        return values
