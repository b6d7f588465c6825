"""The NumPy array in a file of ``torch.save``, read without running anything that the file names."""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from gbpipes.kernels.cpu.jit import Array

_NAMES = {"_reconstruct", "_frombuffer", "ndarray", "memmap", "dtype"}


def read_pickled_array(path: Path) -> Array | None:
    """The array of numbers that is all that the file holds, or else ``None``."""
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = [name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"]
            with archive.open(name) as file:
                call = _Unpickler(file).load()
        if hasattr(call, "state"):
            _, shape, kind, is_fortran, data = call.state
        else:  # pickle's protocol 5
            data, kind, shape, order = call.arguments
            is_fortran = order == "F"
        dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
        array = np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
    except MemoryError:
        raise
    except Exception:  # a damaged pickle can raise nearly anything
        return None
    return array.astype(dtype.newbyteorder("="), order="C") if dtype.kind in "biufc" else None


class _Call:
    """Takes the place of NumPy's functions and classes, and keeps what was meant for them."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each is made afresh, because a pickle can set attributes of whatever it is given.
        if module.partition(".")[0] == "numpy" and name in _NAMES:
            return type(name, (_Call,), {})
        if (module, name) in (("_codecs", "encode"), ("__builtin__", "bytes")):  # how protocol 2 spells bytes
            return lambda text="", _=None: text.encode("latin1")
        raise pickle.UnpicklingError(f"{module}.{name} is no part of an array")
