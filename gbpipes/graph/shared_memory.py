"""Graphs in named POSIX shared memory.

A segment holds a fixed prefix (`_PREFIX`), the tensors, and last a JSON description of where they are. The
prefix is written last, so a segment that has one is whole.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import importlib
import json
import mmap
import os
import struct
import weakref
from typing import Any

import numpy as np
import torch

from gbpipes.core.csc import Parts
from gbpipes.core.errors import BadValueError, TooLargeError, UnknownNameError, describe
from gbpipes.core.types import map_tensors
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of, from_parts

_MAGIC = b"gbpipes\0"
_PREFIX = struct.Struct("<8sQ16sQQ")  # magic, version, the creator's token, the description's start and end
_ALIGNMENT = 64
_LONGEST_NAME = 31  # bytes, on macOS


def copy_to_shared_memory(graph: FusedCSCSamplingGraph, shared_memory_name: str) -> FusedCSCSamplingGraph:
    """Copy ``graph`` into a new segment, which loses its name when the returned graph is collected.

    A segment that had the name loses it now, and stays as it is for those who have it mapped.
    """
    name = _system_name(shared_memory_name)
    placed: list[tuple[torch.Tensor, list[Any]]] = []
    end = _ALIGNMENT

    def place(tensor: torch.Tensor) -> list[Any]:
        nonlocal end
        placed.append((tensor, [end, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]))
        end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return placed[-1][1]

    parts = csc_of(graph).current_parts()._asdict()
    if parts["attribute_info"] is None:
        del parts["attribute_info"]
    version = 2 if "attribute_info" in parts else 1
    description = json.dumps(map_tensors(place, parts)).encode()
    token = os.urandom(16)
    memory = _create(name, end + len(description))
    try:
        for tensor, location in placed:
            _view(memory, *location).copy_(tensor.detach())
        memory[end : end + len(description)] = description
        memory[: _PREFIX.size] = _PREFIX.pack(_MAGIC, version, token, end, end + len(description))
        shared = _graph_in(memory, shared_memory_name)
    except BaseException:
        _system().shm_unlink(name)
        raise
    weakref.finalize(shared, _release, name, token, os.getpid())
    return shared


def load_from_shared_memory(shared_memory_name: str) -> FusedCSCSamplingGraph:
    """Map, without copying, the graph that ``graph.copy_to_shared_memory`` put under this name in any process.

    Writes to its tensors are seen by all. It stays valid after its creator has gone.
    """
    for name in (_system_name(shared_memory_name), _unhashed(shared_memory_name)):  # a writer on Linux may use either
        try:
            return _graph_in(_attach(name), shared_memory_name)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENAMETOOLONG):
                raise
    raise UnknownNameError(
        f"No graph is shared under the name {shared_memory_name!r}. A name lasts only while its creator keeps "
        "the graph that copy_to_shared_memory returned."
    )


def _system() -> Any:
    # multiprocessing.shared_memory would remove a name when any process that merely attached to it exits.
    if os.name != "posix":
        raise NotImplementedError("Named shared memory needs Linux or macOS. Use graph.save and load_graph instead.")
    return importlib.import_module("_posixshmem")


def _system_name(name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name.encode()) <= 200 or "/" in name.lstrip("/") or "\0" in name:
        raise BadValueError(f"A shared memory name must be a short string without '/', but is {describe(name)}.")
    whole = _unhashed(name)
    if len(whole.encode()) <= _LONGEST_NAME:
        return whole
    return ("/gb-" + hashlib.sha256(whole.encode()).hexdigest())[:_LONGEST_NAME]


def _unhashed(name: str) -> str:
    return "/gb." + name.lstrip("/")


def _create(name: str, size: int) -> mmap.mmap:
    with contextlib.suppress(FileNotFoundError):
        _system().shm_unlink(name)
    descriptor = _system().shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    try:
        os.ftruncate(descriptor, size)
        if hasattr(os, "posix_fallocate"):  # or else running out of room is a bus error in the middle of the copy
            os.posix_fallocate(descriptor, 0, size)
        return mmap.mmap(descriptor, size)
    except OSError as error:
        _system().shm_unlink(name)
        raise TooLargeError(
            f"The graph needs {size:,} bytes of shared memory, which the system refused ({error.strerror}). Enlarge "
            "/dev/shm (in Docker, with --shm-size), or share it through graph.save and load_graph."
        ) from error
    finally:
        os.close(descriptor)


def _attach(name: str) -> mmap.mmap:
    descriptor = _system().shm_open(name, os.O_RDWR, 0o600)
    try:
        size = os.fstat(descriptor).st_size
        return mmap.mmap(descriptor, size) if size >= _PREFIX.size else mmap.mmap(-1, _PREFIX.size)
    finally:
        os.close(descriptor)


def _release(name: str, token: bytes, creator: int) -> None:
    """Remove the name, unless this is a forked child or a later graph has taken it."""
    with contextlib.suppress(FileNotFoundError):
        if os.getpid() == creator and _PREFIX.unpack_from(_attach(name))[2] == token:
            _system().shm_unlink(name)


def _view(memory: mmap.mmap, start: int, dtype_name: str, shape: list[int]) -> torch.Tensor:
    dtype = getattr(torch, dtype_name)
    size = torch.Size(shape).numel() * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.frombuffer(memory, np.uint8, size, start)).view(dtype).view(shape)


def _graph_in(memory: mmap.mmap, name: str) -> FusedCSCSamplingGraph:
    magic, version, _, start, end = _PREFIX.unpack_from(memory)
    if magic != _MAGIC:
        raise UnknownNameError(
            f"The shared memory named {name!r} holds no whole graph. Wait until copy_to_shared_memory has returned."
        )
    if version not in (1, 2):
        raise BadValueError(f"The graph {name!r} was shared in format {version}. Use one version of gbpipes for both.")

    def restored(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: restored(value) for key, value in part.items()}
        return _view(memory, *part) if isinstance(part, list) else part

    described = json.loads(memory[start:end])
    info = described.pop("attribute_info", None)
    return from_parts(Parts(**restored(described), attribute_info=info))
