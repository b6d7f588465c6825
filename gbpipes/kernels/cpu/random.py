"""The counter-based generator, and the draws that need nothing else."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.cpu.intrinsics import multiply_high
from gbpipes.kernels.cpu.jit import Array, helper, kernel, u32, u64


@helper
def random_word(key: Any, counter: Any) -> Any:
    """64 random bits: output number ``counter`` of SplitMix64 (Steele, Lea and Flood, 2014) from ``key``."""
    word = u64(key) + (u64(counter) + u64(1)) * u64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> u64(27))) * u64(0x94D049BB133111EB)
    return word ^ (word >> u64(31))


@helper
def random_below(key: Any, counter: Any, bound: Any) -> Any:
    """A uniform integer in ``range(bound)``."""
    return multiply_high(random_word(key, counter), u64(bound))


@helper
def random_below_32(key: Any, counter: Any, bound: Any) -> Any:
    """`random_below` for a bound under 2**32, in products of 32 bits, which vectorise."""
    word, narrow = random_word(key, counter), u64(u32(bound))
    return ((word >> u64(32)) * narrow + (u64(u32(word)) * narrow >> u64(32))) >> u64(32)


@helper
def random_unit(key: Any, counter: Any) -> Any:
    """A uniform float strictly between 0 and 1."""
    return ((random_word(key, counter) >> u64(12)) + 0.5) * 2.0**-52


@helper
def _scramble(word: Any) -> Any:
    """MurmurHash3's 32-bit finaliser. Numba widens after each operation, hence the casts."""
    word = u32(u32(word ^ (word >> u32(16))) * u32(0x85EBCA6B))
    word = u32(u32(word ^ (word >> u32(13))) * u32(0xC2B2AE35))
    return u32(word ^ (word >> u32(16)))


@helper
def random_rank(key: Any, node: Any) -> Any:
    """32 random bits for ``node``, in arithmetic narrow enough to vectorise. IDs below 2**32 never tie."""
    wide = u64(node)
    low = _scramble(u32(u32(wide) ^ u32(key)))
    high = u32(wide >> u64(32)) if node > 0 else u32(0)  # the test lets the compiler drop this for int32
    return _scramble(u32(low + u32(u64(key) >> u64(32)) + u32(high * u32(0x9E3779B9))))


@kernel
def _fill_integers(key: int, stream: int, bound: int, out: Array) -> None:
    state = random_word(key, stream)
    for i in range(len(out)):
        out[i] = random_below(state, i, bound)


def random_integers(key: int, stream: int, bound: int, count: int, device: torch.device) -> torch.Tensor:
    """``count`` uniform int64 draws from ``range(bound)``."""
    out = empty_array(count, np.int64)
    _fill_integers(key, stream, bound, out)
    return torch.from_numpy(out)


@kernel
def _fill_permutation(key: int, out: Array) -> None:
    for i in range(len(out)):
        other = u64(random_below(key, i, i + 1))
        out[i] = out[other]
        out[other] = i


def permutation(key: int, count: int) -> torch.Tensor:
    """``range(count)`` in uniformly random order, as int64."""
    out = empty_array(count, np.int64)
    _fill_permutation(key, out)
    return torch.from_numpy(out)
