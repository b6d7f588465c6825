"""The index of a cache of rows: which key lives in which slot, and which one leaves next.

Entries are chained into a hash table, and linked into queues. Entry ``i < capacity`` owns row slot ``i``. Then
come the ghosts, a ring of the keys that S3-FIFO last dropped, and last the two entries that close the queues.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gbpipes.core.types import unwrapped
from gbpipes.kernels.cpu.intrinsics import copy_bytes, multiply_high, prefetch, prefetch_address
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u64

POLICIES = ("sieve", "s3-fifo", "lru", "clock")
MOST_ROWS = 2**30 - 2  # links are int32

_SIEVE, _S3_FIFO, _LRU = 0, 1, 2
_NONE = -1
_AHEAD = 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

# `written` is the number of the write that filled the slot, or _NONE if its row is out of date.
_ENTRY = np.dtype([("key", "i8"), ("written", "i8"), ("chain", "i4"), ("newer", "i4"), ("older", "i4"), ("uses", "i4")])
_STATE = np.dtype([(name, "i8") for name in ("policy", "capacity", "used", "small", "hand", "next_ghost", "writes")])


class Slots:
    """Assigns ``capacity`` slots to non-negative int64 keys. The caller holds a lock round every call."""

    def __init__(self, capacity: int, policy: str) -> None:
        ghosts = capacity if policy == "s3-fifo" else 0
        self._entries = np.zeros(capacity + ghosts + 2, _ENTRY)
        self._entries["key"] = _NONE
        for end in range(len(self._entries) - 2, len(self._entries)):
            self._entries["newer"][end] = self._entries["older"][end] = end
        self._buckets = np.full(2 * len(self._entries), _NONE, np.int32)
        self._state = np.zeros(1, _STATE)
        self._state[0] = (POLICIES.index(policy), capacity, 0, 0, len(self._entries) - 1, 0, 0)

    @property
    def writes(self) -> int:
        """The number of calls to `assign` so far."""
        return int(self._state["writes"][0])

    def look_up(self, keys: Array) -> Array:
        """The slot of each key, or -1. Each hit counts as a use."""
        slots = np.empty(len(keys), np.int32)
        _look_up(self._state, self._entries, self._buckets, keys, slots)
        return slots

    def drop_rewritten(self, slots: Array, writes: int) -> None:
        """Set to -1 the ``slots`` that were assigned again, or forgotten, since `writes` had this value."""
        _drop_rewritten(self._entries, slots, writes)

    def assign(self, keys: Array) -> Array:
        """Admit the keys in order. Returns the slots to fill, with -1 for keys that later ones pushed out."""
        slots = np.full(len(keys), _NONE, np.int32)
        if self._state["capacity"][0]:
            _assign(self._state, self._entries, self._buckets, keys, slots)
        return slots

    def forget(self, keys: Array) -> None:
        """Make these keys miss until they are assigned again."""
        _forget(self._entries, self._buckets, keys)

    def forget_range(self, first: int, end: int) -> None:
        """`forget` every key from ``first`` up to ``end``."""
        keys = self._entries["key"]
        self._entries["written"][(keys >= first) & (keys < end)] = _NONE


@helper
def _bucket(buckets: Array, key: int) -> Any:
    return u64(multiply_high(u64(key) * _GOLDEN, u64(len(buckets))))


@helper
def _find(entries: Array, buckets: Array, key: int) -> int:
    at = buckets[_bucket(buckets, key)]
    while at != _NONE and entries[u64(at)]["key"] != key:
        at = entries[u64(at)]["chain"]
    return at


@helper
def _find_ahead(entries: Array, buckets: Array, keys: Array, i: int) -> int:
    last = len(keys) - 1
    prefetch(buckets, _bucket(buckets, keys[u64(min(i + 2 * _AHEAD, last))]))
    prefetch(entries, buckets[_bucket(buckets, keys[u64(min(i + _AHEAD, last))])])
    return _find(entries, buckets, keys[i])


@helper
def _set_key(entries: Array, buckets: Array, at: int, key: int) -> None:
    entry = entries[at]
    if entry["key"] != _NONE:
        bucket = _bucket(buckets, entry["key"])
        before = buckets[bucket]
        if before == at:
            buckets[bucket] = entry["chain"]
        else:
            while entries[before]["chain"] != at:
                before = entries[before]["chain"]
            entries[before]["chain"] = entry["chain"]
    entry["key"] = key
    if key != _NONE:
        bucket = _bucket(buckets, key)
        entry["chain"] = buckets[bucket]
        buckets[bucket] = at


@helper
def _unlink(entries: Array, at: int) -> None:
    newer, older = u64(entries[u64(at)]["newer"]), u64(entries[u64(at)]["older"])
    entries[newer]["older"] = older
    entries[older]["newer"] = newer


@helper
def _push(entries: Array, queue: int, at: int) -> None:
    """A queue is a ring through its closing entry, whose ``newer`` is the oldest and ``older`` the newest."""
    newest = u64(entries[u64(queue)]["older"])
    entries[u64(at)]["newer"] = queue
    entries[u64(at)]["older"] = newest
    entries[newest]["newer"] = at
    entries[u64(queue)]["older"] = at


@helper
def _evict_by_hand(state: Any, entries: Array) -> int:
    """SIEVE: a hand sweeps from old to new, clearing marks, and survivors keep their places."""
    main, at = len(entries) - 1, state["hand"]
    while at == main or entries[at]["uses"]:
        entries[at]["uses"] = 0
        at = entries[at]["newer"]
    state["hand"] = entries[at]["newer"]
    _unlink(entries, at)
    return at


@helper
def _evict_oldest(state: Any, entries: Array, buckets: Array) -> int:
    """The oldest unused entry leaves, and used ones go round again. Only S3-FIFO has a small queue."""
    main, small, capacity = len(entries) - 1, len(entries) - 2, state["capacity"]
    while True:
        on_trial = state["small"] >= max(1, capacity // 10)
        at = entries[small if on_trial else main]["newer"]
        _unlink(entries, at)
        state["small"] -= on_trial
        if entries[at]["uses"] == 0:
            break
        entries[at]["uses"] = 0 if on_trial else entries[at]["uses"] - 1
        _push(entries, main, at)
    if on_trial:
        _set_key(entries, buckets, capacity + state["next_ghost"], entries[at]["key"])
        state["next_ghost"] = (state["next_ghost"] + 1) % capacity
    return at


@kernel
def _look_up(states: Array, entries: Array, buckets: Array, keys: Array, slots: Array) -> None:
    policy, capacity = states[0]["policy"], states[0]["capacity"]
    most_uses = 3 if policy == _S3_FIFO else 1
    for i in range(len(keys)):
        at = _find_ahead(entries, buckets, keys, i)
        if u64(at) >= u64(capacity) or entries[u64(at)]["written"] == _NONE:
            at = _NONE
        elif policy == _LRU:
            _unlink(entries, at)
            _push(entries, len(entries) - 1, at)
        else:
            entries[u64(at)]["uses"] = min(entries[u64(at)]["uses"] + 1, most_uses)
        slots[i] = at


@kernel
def _assign(states: Array, entries: Array, buckets: Array, keys: Array, slots: Array) -> None:
    state = states[0]
    state["writes"] += 1
    for i in range(len(keys)):
        at = _find_ahead(entries, buckets, keys, i)
        if u64(at) >= u64(state["capacity"]):
            on_trial = state["policy"] == _S3_FIFO and at == _NONE
            if at != _NONE:  # a ghost has come back, and goes straight to the main queue
                _set_key(entries, buckets, at, _NONE)
            if state["used"] < state["capacity"]:
                at = state["used"]
                state["used"] += 1
            elif state["policy"] == _SIEVE:
                at = _evict_by_hand(state, entries)
            else:
                at = _evict_oldest(state, entries, buckets)
            _set_key(entries, buckets, at, keys[i])
            _push(entries, len(entries) - 1 - on_trial, at)
            state["small"] += on_trial
        entries[at]["written"] = state["writes"]
        slots[i] = at
    for i in range(len(keys)):
        if entries[slots[i]]["key"] != keys[i]:
            slots[i] = _NONE


@kernel
def _drop_rewritten(entries: Array, slots: Array, writes: int) -> None:
    for i in range(len(slots)):
        if slots[i] != _NONE and u64(entries[u64(slots[i])]["written"]) > u64(writes):
            slots[i] = _NONE


@kernel
def _forget(entries: Array, buckets: Array, keys: Array) -> None:
    for i in range(len(keys)):
        at = _find_ahead(entries, buckets, keys, i)
        if at != _NONE:
            entries[at]["written"] = _NONE


@kernel
def _exchange(table: int, places: Array, rows: int, width: int, into_table: bool) -> None:
    last = len(places) - 1
    reach = min(width, 1024)
    ahead = max(2, min(32, 4096 // (reach + 64)))
    for i in range(len(places)):
        coming = table + max(places[u64(min(i + ahead, last))], 0) * width
        for line in range(coming & ~63, coming + reach, 64):
            prefetch_address(line)
        if places[i] != _NONE:
            there, here = table + places[i] * width, rows + i * width
            copy_bytes(there if into_table else here, here if into_table else there, width)


def exchange_rows(table: torch.Tensor, places: Array, rows: torch.Tensor, into_table: bool) -> None:
    """Copy between ``table[places[i]]`` and ``rows[i]``, skipping places of -1.

    Both are contiguous CPU tensors with rows of one dtype and shape, and the ``places`` are in range.
    """
    if rows.numel():
        rows = unwrapped("The rows", rows)
        _exchange(table.data_ptr(), places, rows.data_ptr(), rows.nbytes // len(rows), into_table)
