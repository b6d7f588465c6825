"""Numba's cache of compiled kernels, made safe against a full disk, damaged files and other processes."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(caching.FunctionCache):
    """A kernel's cache. What cannot be read is compiled again, and what cannot be written stays in memory."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


class _CheckedFiles(caching.IndexDataCacheFile):
    """An index and a file for each signature. Each file starts with a checksum, and counts as absent if that fails.

    Two processes can choose one file name for different signatures, so a file also holds the key that it is for.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        entry = super().load(key)
        return entry[1] if entry is not None and entry[0] == key else None

    def _load_index(self) -> dict[Any, str]:
        return self._load_data(self._index_name) or {}

    def _save_index(self, overloads: dict[Any, str]) -> None:
        self._save_data(self._index_name, overloads)

    def _load_data(self, name: str) -> Any:
        with contextlib.suppress(OSError):
            stored = Path(self._data_path(name)).read_bytes()
            checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if checksum == self._checksum(name, content):
                return pickle.loads(content)
        return None

    def _save_data(self, name: str, data: Any) -> None:
        content = serialize.dumps(data)
        with self._open_for_write(self._data_path(name)) as file:  # a draft that is renamed when it is whole
            file.write(self._checksum(name, content) + content)

    def _checksum(self, name: str, content: bytes) -> bytes:
        """It also fails for a file of another name, another Numba or an older source file."""
        return hashlib.sha256(repr((name, numba.__version__, self._source_stamp)).encode() + content).digest()
