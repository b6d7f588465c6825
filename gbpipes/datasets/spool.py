"""An append-only array that can be kept in a temporary file, to bound memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gbpipes.kernels.cpu.jit import Array


class Spool:
    """Chunks of rows, read back in order, kept in the file ``path`` or else in memory. Each keeps its own dtype."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._held: list[Array] = []
        self._layouts: list[tuple[Any, tuple[int, ...]]] = []
        self.rows = 0
        if path is not None:
            path.write_bytes(b"")

    @property
    def dtypes(self) -> set[Any]:
        """The dtypes of the chunks."""
        return {dtype for dtype, _ in self._layouts}

    def append(self, chunk: Array) -> None:
        """Add a chunk."""
        if self._path is None:
            self._held.append(chunk)
        else:
            with open(self._path, "ab") as file:
                file.write(np.ascontiguousarray(chunk).data)
        self._layouts.append((chunk.dtype, chunk.shape))
        self.rows += len(chunk)

    def __iter__(self) -> Iterator[Array]:
        if self._path is None:
            yield from self._held
            return
        with open(self._path, "rb") as file:
            for dtype, shape in self._layouts:
                yield np.fromfile(file, dtype, math.prod(shape)).reshape(shape)

    def whole(self) -> Array:
        """All rows of a spool with one dtype, mapped if they are on disk."""
        if self._path is None:
            return np.concatenate(self._held)
        dtype, shape = self._layouts[0]
        return np.memmap(self._path, dtype, "r", shape=(self.rows, *shape[1:]))

    def discard(self) -> None:
        """Free the memory or the disk."""
        self._held = []
        if self._path is not None:
            self._path.unlink(missing_ok=True)
