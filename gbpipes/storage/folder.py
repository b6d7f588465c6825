"""Versioned folders of plain arrays, written atomically.

A folder holds a manifest, and the ``.npy`` files that it lists in a numbered subfolder. A writer fills a new
subfolder and then replaces the manifest, which is one atomic rename on every file system. So a reader sees the
old contents or the new ones, whenever the writer stops, and other files in the folder are never touched.
"""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, as_path, check_fits_memory, check_flag, describe
from gbpipes.core.types import as_tensor
from gbpipes.storage.drafts import drafts_of, locked, new_draft
from gbpipes.storage.mapping import map_tensor

PathLike: TypeAlias = str | os.PathLike[str]

MANIFEST = "gbpipes.json"
_OURS = "gbpipes"  # what the lock file and the drafts inside a folder are named after
_GENERATION = re.compile(r"gbpipes-arrays-(\d+)")
_CHUNK_BYTES = 16 << 20
_HEADER_BYTES = 256  # fixed, so that the length can be filled in last
_INTEGERS = {1: torch.uint8, 2: torch.int16}  # for the bits of dtypes that NumPy lacks


class BadFileError(ValueError):
    """A file is damaged, ambiguous or not what it should be."""


class Stored(NamedTuple):
    """The contents of a folder."""

    kind: str
    meta: dict[str, Any]
    arrays: dict[str, torch.Tensor]
    files: dict[str, Path]


class ArrayWriter:
    """One array of a folder, written a block of rows at a time."""

    def __init__(self, file: BinaryIO, dtype: torch.dtype, row_shape: tuple[int, ...]) -> None:
        self._file, self.dtype, self.row_shape = file, dtype, row_shape
        self.rows = self.checksum = 0
        file.write(bytes(_HEADER_BYTES))

    def append(self, rows: Any) -> None:
        """Add rows, which are converted to the array's dtype."""
        rows = as_tensor("The rows", rows).detach()
        assert rows.shape[1:] == self.row_shape, (rows.shape, self.row_shape)
        step = max(1, _CHUNK_BYTES // max(1, math.prod(self.row_shape) * self.dtype.itemsize))
        for start in range(0, len(rows) if rows.numel() else 0, step):
            block = rows[start : start + step].to("cpu", self.dtype).resolve_conj().resolve_neg().reshape(-1)
            if block.stride(0) != 1:
                block = block.clone(memory_format=torch.contiguous_format)
            data = block.view(torch.uint8).numpy().data
            self.checksum = zlib.crc32(data, self.checksum)
            self._file.write(data)
        self.rows += len(rows)


class FolderWriter:
    """What `write_folder` yields. ``meta`` takes JSON data, and ``scratch`` is a folder for temporary files."""

    def __init__(self, draft: Path, version: int) -> None:
        self.version = version
        """Contents that need a later version raise it."""
        self.meta: dict[str, Any] = {}
        self.scratch, self._arrays = draft / "scratch", draft / "arrays"
        self.scratch.mkdir()
        self._arrays.mkdir()
        self._entries: dict[str, dict[str, Any]] = {}

    def add(self, name: str, values: Any) -> None:
        """Store a tensor or array of at least one dimension, under any name."""
        tensor = as_tensor(name, values)
        if tensor.layout != torch.strided or tensor.ndim == 0:
            raise BadTypeError(f"Only dense arrays can be saved, but {name!r} is {describe(tensor)}.")
        with self.stream(name, tensor.dtype, tuple(tensor.shape[1:])) as array:
            array.append(tensor)

    @contextlib.contextmanager
    def stream(self, name: str, dtype: torch.dtype, row_shape: tuple[int, ...] = ()) -> Iterator[ArrayWriter]:
        """Store an array that is too large to hold at once."""
        assert name not in self._entries, name
        file_name = f"{len(self._entries)}-{re.sub(r'[^A-Za-z0-9_]+', '-', name)[:80]}.npy"
        entry = self._entries[name] = {"file": file_name, "dtype": str(dtype).removeprefix("torch.")}
        # Plain writes, because a full disk kills a process that writes through a map.
        with open(self._arrays / file_name, "wb") as file:
            array = ArrayWriter(file, dtype, row_shape)
            yield array
            shape = (array.rows, *row_shape)
            entry.update(shape=list(shape), crc32=array.checksum)
            file.seek(0)
            file.write(_header(dtype, shape))
            _sync(file)

    def _commit(self, folder: Path, kind: str) -> None:
        shutil.rmtree(self.scratch)
        contents = json.loads(json.dumps({"meta": self.meta, "arrays": self._entries}, default=_as_json))
        generation = _rename_to_next_generation(self._arrays, folder)
        try:
            manifest = {"kind": kind, "version": self.version, "folder": generation.name, **contents}
            with open(generation / MANIFEST, "wb") as file:
                file.write(json.dumps({**manifest, "crc32": _digest(manifest)}, indent=1).encode())
                _sync(file)
            sync_folder(generation)
            sync_folder(folder)
            os.replace(generation / MANIFEST, folder / MANIFEST)
        except BaseException:
            if _current(folder).get("folder") != generation.name:
                shutil.rmtree(generation, ignore_errors=True)
            raise
        sync_folder(folder)


@contextlib.contextmanager
def write_folder(path: PathLike, kind: str, version: int) -> Iterator[FolderWriter]:
    """Replace what is stored at ``path`` if the block ends without an error, and else leave it as it was.

    Contents of another ``kind`` are never replaced. What a killed writer left behind is removed first.
    """
    folder = as_path("The folder", path)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but a {kind} is saved as a folder. Choose another name.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with locked(folder / _OURS):
            old = _current(folder)
            if old.get("kind", kind) != kind:
                raise FileExistsError(f"{folder} holds a {old['kind']}, which a {kind} would destroy. Choose another.")
            with new_draft(folder / _OURS) as draft:
                if old or not (folder / MANIFEST).exists():  # a damaged manifest's arrays stay until there are new ones
                    _remove_unused_generations(folder, draft, replaced=None)
                writer = FolderWriter(draft, version)
                yield writer
                writer._commit(folder, kind)
                _remove_unused_generations(folder, draft, replaced=old.get("folder"))
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def read_folder(path: PathLike, newest: Mapping[str, int], *, mmap: bool = True, verify: bool = False) -> Stored:
    """Open a folder, writing nothing. ``newest`` has the kinds to accept, each with the last version known.

    Headers and lengths are always checked, and checksums if ``verify``.
    """
    folder, mmap, verify = as_path("The folder", path), check_flag("mmap", mmap), check_flag("verify", verify)
    while True:
        manifest = _manifest(folder)
        try:
            kind, version = manifest["kind"], manifest["version"]
            if kind not in newest:
                raise BadFileError(f"{folder} holds a {kind}, not a {' or a '.join(newest)}.")
            if version > newest[kind]:
                raise BadFileError(
                    f"{folder / MANIFEST} has version {version} of the {kind} format, but this gbpipes reads up to "
                    f"version {newest[kind]}. Upgrade gbpipes."
                )
            if verify and manifest["crc32"] != _digest({k: v for k, v in manifest.items() if k != "crc32"}):
                raise _damaged(folder / MANIFEST, "its checksum shows that it was altered")
            generation = folder / Path(manifest["folder"]).name
            files = {name: generation / Path(entry["file"]).name for name, entry in manifest["arrays"].items()}
            arrays = {name: _read(files[name], entry, mmap, verify) for name, entry in manifest["arrays"].items()}
            return Stored(kind, manifest["meta"], arrays, files)
        except FileNotFoundError as error:
            if _current(folder).get("folder") == manifest["folder"]:  # or else a writer has just replaced it
                raise _damaged(error.filename, "it is missing") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise _damaged(folder / MANIFEST, f"an entry is missing or malformed ({error})") from None


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not folder.exists():
        raise FileNotFoundError(f"There is no folder {folder}.")
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} was not saved by gbpipes, or saving never finished: there is no {path}. "
            "To make such a folder from your files, run `gbpipes convert`."
        )
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise _damaged(path, f"it is not a whole JSON object ({error})") from None


def _current(folder: Path) -> dict[str, Any]:
    """The manifest, or nothing if there is no sound one."""
    with contextlib.suppress(FileNotFoundError, BadFileError):
        return _manifest(folder)
    return {}


def _read(path: Path, entry: dict[str, Any], mmap: bool, verify: bool) -> torch.Tensor:
    shape, dtype = tuple(entry["shape"]), getattr(torch, entry["dtype"])
    size = math.prod(shape) * dtype.itemsize
    with open(path, "rb") as file:
        actual = os.fstat(file.fileno()).st_size
        if actual != _HEADER_BYTES + size:
            raise _damaged(path, f"it has {actual:,} bytes instead of {_HEADER_BYTES + size:,}")
        if file.read(_HEADER_BYTES) != _header(dtype, shape):
            raise _damaged(path, f"its header is not that of the {entry['dtype']} array of shape {shape} listed")
        if verify:
            checksum = 0
            while block := file.read(_CHUNK_BYTES):
                checksum = zlib.crc32(block, checksum)
            if checksum != entry["crc32"]:
                raise _damaged(path, "its checksum shows that it was altered")
        if mmap or size == 0:
            return map_tensor(path, _HEADER_BYTES, shape, dtype)
        check_fits_memory(size, str(path), "Load it with mmap=True.")
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        file.seek(_HEADER_BYTES)
        file.readinto(data.numpy().data)
        return data.view(dtype).view(shape)


def _damaged(path: Any, cause: str) -> BadFileError:
    return BadFileError(f"{path} is damaged: {cause}. Copy or save the folder again.")


def _header(dtype: torch.dtype, shape: tuple[int, ...]) -> bytes:
    """A header of NumPy's format 1.0."""
    try:
        stored = np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        stored = None
    if stored is None or stored.kind not in "biufc" or stored.isbuiltin != 1:
        stored = np.dtype(str(_INTEGERS.get(dtype.itemsize, torch.int32)).removeprefix("torch."))
    text = f"{{'descr': '{stored.str}', 'fortran_order': False, 'shape': {shape}}}".ljust(_HEADER_BYTES - 11) + "\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


def _as_json(value: Any) -> Any:
    """A tensor or NumPy value as JSON data, such as the ``labels.max() + 1`` in a task's metadata."""
    if isinstance(value, (np.generic, np.ndarray, torch.Tensor)) and value.ndim == 0:
        return value.item()
    raise BadTypeError(
        f"Metadata is saved as JSON, but holds {describe(value)}. Use numbers, strings, lists and dicts."
    )


def _digest(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def _generations(folder: Path) -> dict[str, int]:
    return {match[0]: int(match[1]) for match in map(_GENERATION.fullmatch, os.listdir(folder)) if match}


def _rename_to_next_generation(arrays: Path, folder: Path) -> Path:
    while True:
        generation = folder / f"gbpipes-arrays-{1 + max(_generations(folder).values(), default=0)}"
        try:
            return arrays.rename(generation)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):  # or else another writer took that number
                raise


def _remove_unused_generations(folder: Path, draft: Path, replaced: str | None) -> None:
    """Remove the numbered subfolders that the manifest does not name.

    While another writer has a draft, any but the one that we ``replaced`` may be about to become current, and stays.
    """
    names = set(_generations(folder))
    if drafts_of(folder / _OURS) != [draft]:
        names &= {replaced}
    for name in names - {_current(folder).get("folder")}:
        shutil.rmtree(folder / name, ignore_errors=True)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Put a folder's entries, or a file's bytes, on the disk."""
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):  # others mean that this cannot sync a folder
            raise
    finally:
        os.close(descriptor)
