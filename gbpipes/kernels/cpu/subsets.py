"""Choosing k of n things, inside kernels. Every function writes its choices to ``out`` in ascending order."""

from __future__ import annotations

from typing import Any

from gbpipes.kernels.cpu.intrinsics import (
    choose,
    count_bits,
    lowest_bit,
    mask_smallest_32,
    mask_up_to_64,
    multiply_high,
)
from gbpipes.kernels.cpu.jit import Array, helper, i64, u32, u64
from gbpipes.kernels.cpu.random import random_below, random_word

BITMAP_WORDS = 64
SLACK = 64
"""Entries that arrays of ranks need past their end, since vectors are read whole."""

_TOP_RANK = 2**32 - 1
_VACANT = 2**63 - 1


@helper
def floyd_with_bitmap(key: Any, n: Any, k: Any, bitmap: Array, out: Array) -> None:
    """A uniform subset by Floyd's algorithm, for n up to 4,096. ``bitmap`` is zero before and after.

    One word marks the bitmap's words that are in use, so reading it out takes k steps and no branch.
    """
    used = u64(0)
    for step in range(k):
        top = n - k + step
        drawn = u64(random_below(key, step, top + 1))
        taken = (bitmap[drawn >> u64(6)] >> (drawn & u64(63))) & u64(1)
        chosen = u64(choose(taken != 0, top, i64(drawn)))
        bitmap[chosen >> u64(6)] |= u64(1) << (chosen & u64(63))
        used |= u64(1) << (chosen >> u64(6))
    for step in range(k):
        word = lowest_bit(used)
        bits = bitmap[word]
        out[step] = (word << u64(6)) + lowest_bit(bits)
        bits &= bits - u64(1)
        bitmap[word] = bits
        used ^= u64(bits == 0) << word


@helper
def _insert_in_order(table: Array, slot: Any, value: Any) -> None:
    while value != _VACANT:
        held = table[u64(slot)]
        table[u64(slot)] = min(held, value)
        value = max(held, value)
        slot += 1


@helper
def _read_table(table: Array, k: Any, out: Array) -> None:
    slot = 0
    for step in range(k):
        while table[u64(slot)] == _VACANT:
            slot += 1
        out[step] = table[u64(slot)]
        slot += 1


@helper
def floyd_with_table(key: Any, n: Any, k: Any, table: Array, out: Array) -> None:
    """The same subset as `floyd_with_bitmap`, for any n, in expected time O(k). ``table`` has 3k + 1 entries.

    The table is hashed by value in proportion and kept in order, so it is both the set and the sort.
    """
    for slot in range(3 * k + 1):
        table[slot] = _VACANT
    scale = 2 * k / n
    for step in range(k):
        top = n - k + step
        drawn = random_below(key, step, top + 1)
        slot = i64(drawn * scale)
        while table[u64(slot)] < drawn:
            slot += 1
        chosen = top if table[u64(slot)] == drawn else drawn
        _insert_in_order(table, i64(chosen * scale), chosen)
    _read_table(table, k, out)


@helper
def sorted_fractions(key: Any, k: Any, table: Array, out: Array) -> None:
    """k independent uniform fractions of 2**62. ``table`` has 3k + 1 entries."""
    for slot in range(3 * k + 1):
        table[slot] = _VACANT
    for step in range(k):
        fraction = random_word(key, step) >> u64(2)
        _insert_in_order(table, multiply_high(fraction << u64(2), u64(2 * k)), i64(fraction))
    _read_table(table, k, out)


@helper
def uniform_choice(key: Any, n: Any, k: Any, replace: bool, bitmap: Array, table: Array, out: Array) -> None:
    """k uniform draws from ``range(n)``; without replacement k must be less than n."""
    if replace:
        sorted_fractions(key, k, table, out)
        for step in range(k):
            out[step] = multiply_high(u64(out[step]) << u64(2), u64(n))
    elif n <= 64 * BITMAP_WORDS:
        floyd_with_bitmap(key, n, k, bitmap, out)
    else:
        floyd_with_table(key, n, k, table, out)


@helper
def _count_up_to(ranks: Array, n: Any, limit: Any) -> Any:
    count = 0
    for start in range(0, n, 64):
        count += count_bits(_block_up_to(ranks, start, n, limit))
    return count


@helper
def _block_up_to(ranks: Array, start: Any, n: Any, limit: Any) -> Any:
    return mask_up_to_64(ranks, start, u32(limit)) & (~u64(0) >> u64(max(start + 64 - n, 0)))


@helper
def places_up_to(ranks: Array, n: Any, limit: Any, out: Array) -> Any:
    """List the places of those of n uint32 ``ranks`` that are at most ``limit``, and return their number."""
    found = 0
    for start in range(0, n, 64):
        bits = _block_up_to(ranks, start, n, limit)
        while bits:
            out[u64(found)] = u64(start) + lowest_bit(bits)
            found += 1
            bits &= bits - u64(1)
    return found


@helper
def keep_smallest(ranks: Array, n: Any, k: Any, out: Array) -> None:
    """Keep in ``out[:k]`` those of ``out[:n]`` with the k smallest uint32 ``ranks``. Ties go to the earlier."""
    if n <= 32:
        bits = mask_smallest_32(ranks, n, k) & ((u64(1) << u64(n)) - u64(1))
        while count_bits(bits) > k:  # the k-th rank is tied
            worst = lowest_bit(bits)
            for i in range(n):
                worst = u64(i) if (bits >> u64(i)) & u64(1) and ranks[i] >= ranks[worst] else worst
            bits ^= u64(1) << worst
        for i in range(k):
            out[i] = out[lowest_bit(bits)]
            bits &= bits - u64(1)
        return
    low, high, below = 0, _TOP_RANK, 0  # bisect to the k-th rank; ``below`` counts the ranks under ``low``
    while low < high:
        middle = (low + high) >> 1
        count = _count_up_to(ranks, n, middle)
        if count < k:
            low, below = middle + 1, count
        else:
            high = middle
    kept, ties = 0, k - below
    for i in range(n):
        tied = (ranks[i] == low) & (ties > 0)
        out[u64(kept)] = out[i]
        kept += (ranks[i] < low) | tied
        ties -= tied


@helper
def candidates_wanted(k: Any) -> Any:
    """How many ranks to expect under a threshold, so that at least k are there about 99 times in 100."""
    return k + 2.5 * k**0.5 + 2.0


@helper
def smallest_uniform(ranks: Array, n: Any, k: Any, wanted: Any, out: Array) -> None:
    """The places of the k smallest of n uniformly distributed ``ranks``, which are overwritten."""
    share = wanted / n
    while True:
        found = places_up_to(ranks, n, i64(min(share, 1.0) * _TOP_RANK), out)
        if found >= k:
            break
        share *= 2
    for i in range(found):
        ranks[i] = ranks[u64(out[i])]
    keep_smallest(ranks, found, k, out)
