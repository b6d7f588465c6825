"""A fixed set of IDs that tells each member's place among them, in 2 bits for each possible ID."""

from __future__ import annotations

import numpy as np

from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.cpu.intrinsics import count_bits
from gbpipes.kernels.cpu.jit import Array, i64, kernel, u64


@kernel
def _mark(members: Array, table: Array) -> None:
    for place in range(len(members) - 1, -1, -1):
        word = u64(members[place]) >> u64(6)
        table[word, 0] |= u64(1) << (u64(members[place]) & u64(63))
        table[word, 1] = place


@kernel
def _find(table: Array, ids: Array, places: Array) -> None:
    for i in range(len(ids)):
        word, bit = u64(ids[i]) >> u64(6), u64(1) << (u64(ids[i]) & u64(63))
        place = i64(table[word, 1]) + i64(count_bits(table[word, 0] & (bit - u64(1))))
        places[i] = place if table[word, 0] & bit else -1


class Members:
    """Distinct, ascending IDs from ``range(count)``: for every 64, a bitmap and the place of its first member."""

    def __init__(self, members: Array, count: int) -> None:
        self._table = np.zeros((count // 64 + 1, 2), np.uint64)
        _mark(members, self._table)

    def places(self, ids: Array) -> Array:
        """The place among the members of each of ``ids``, which are in range, or -1."""
        places = empty_array(len(ids), np.int64)
        _find(self._table, ids, places)
        return places
