"""Reading and writing the array files that features and item sets come in."""

from __future__ import annotations

import contextlib
import os
import pickle
import struct
from typing import Any, BinaryIO, Literal

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, as_path, describe
from gbpipes.core.types import as_tensor
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.mapping import keep_mapped
from gbpipes.storage.pickled_array import read_pickled_array

_ALIGNMENT = 4096


def map_npy(path: str | os.PathLike[str], mode: Literal["r", "r+", "c"] = "r") -> Array:
    """Map a ``.npy`` file of numbers. Only ``"r+"`` needs permission to write."""
    path = as_path("A .npy file", path)
    array: Array | None = None
    try:
        if os.path.getsize(path) == _ALIGNMENT:  # NumPy 1 cannot map an aligned file that has no data
            with open(path, "rb") as file:
                array = np.lib.format.read_array(file)
        if array is None or array.size:
            array = np.lib.format.open_memmap(os.fspath(path), mode)
    except (ValueError, EOFError) as error:
        raise BadValueError(
            f"{path} is not a whole .npy file of numbers ({error}). Write it again with numpy.save, "
            "or correct its format."
        ) from error
    if array.dtype.kind not in "biufc":
        raise BadValueError(f"{path} must hold numbers, but has dtype {array.dtype}.")
    return array


def read_tensor(path: str | os.PathLike[str], file_format: str, in_memory: bool = True) -> torch.Tensor:
    """The contiguous tensor in a ``"numpy"`` or ``"torch"`` file.

    Unless ``in_memory``, a NumPy file is mapped, and writes to the tensor do not reach it. A NumPy file cannot run
    code. A crafted torch file can before torch 2.10, in spite of ``weights_only`` (CVE-2025-32434, CVE-2026-24747).
    """
    path = as_path("An array's file", path)
    if file_format == "numpy":
        mapped = map_npy(path, "r" if in_memory else "c")
        return as_tensor(str(path), np.load(path) if in_memory else keep_mapped(mapped)).contiguous()
    if (array := read_pickled_array(path)) is not None:
        return as_tensor(str(path), array)
    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise BadValueError(
            f"{path} is not a whole torch file that holds only a tensor or an array of numbers. Write it again with "
            "torch.save(tensor, path), or correct its format."
        ) from error
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise BadValueError(f"{path} must hold one dense tensor, but holds {describe(tensor)}.")
    return tensor.detach().contiguous()


def write_header(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Begin a ``.npy`` file in C order, so that its data starts on a page boundary."""
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": tuple(map(int, shape))}
    text, magic = ascii(fields).encode(), np.lib.format.magic(1, 0)
    length = len(text) + 1 + -(len(magic) + 2 + len(text) + 1) % _ALIGNMENT
    file.write(magic + struct.pack("<H", length) + text.ljust(length - 1) + b"\n")


def write_rows(file: BinaryIO, array: Array) -> None:
    """Append an array's bytes in C order."""
    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def numpy_save_aligned(file: Any, arr: Any, allow_pickle: bool = True) -> None:
    """`numpy.save`, with the data in C order and starting 4096 bytes in, so that rows straddle fewer pages."""
    if not isinstance(file, (str, bytes, os.PathLike)) and not hasattr(file, "write"):
        raise BadTypeError(f"file must be a path or an open binary file, but is {describe(file)}.")
    if not hasattr(file, "write"):
        file = as_path("file", os.fsdecode(file).removesuffix(".npy") + ".npy")
    array = np.asanyarray(arr)
    if array.dtype.hasobject:  # pickled, so there are no rows to align
        np.save(file, array, allow_pickle=allow_pickle)
        return
    with contextlib.ExitStack() as stack:
        if not hasattr(file, "write"):
            file = stack.enter_context(open(file, "wb"))
        write_header(file, array.shape, array.dtype)
        write_rows(file, array)
