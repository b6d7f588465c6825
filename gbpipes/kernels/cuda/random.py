"""The counter-based generator, bit for bit that of the CPU.

A key is a number, or a (1,) int64 tensor on the GPU so that a CUDA graph can be replayed with another.
"""

from __future__ import annotations

import torch
import triton.language as tl

from gbpipes.kernels.cuda.jit import Pointer, Tile, entries, helper, kernel, launch


@helper
def random_word(key: Tile, counter: Tile) -> Tile:
    """64 random bits: output number ``counter`` of SplitMix64 from ``key``."""
    word = key.to(tl.uint64) + (counter.to(tl.int64).to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB
    return word ^ (word >> 31)


@helper
def below(word: Tile, bound: Tile) -> Tile:
    """Random bits as a uniform int64 in ``range(bound)``."""
    left, right = tl.broadcast(word, bound.to(tl.uint64))
    return tl.umulhi(left, right).to(tl.int64)


@helper
def _scramble(word: Tile) -> Tile:
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@helper
def random_rank(key: Tile, node: Tile) -> Tile:
    """32 random bits for ``node``, under a uint64 ``key``."""
    low = _scramble(node.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32)
    if node.dtype == tl.int64:
        low += (tl.maximum(node, 0) >> 32).to(tl.uint32) * 0x9E3779B9
    return _scramble(low)


def key_on(device: torch.device, key: int | torch.Tensor) -> torch.Tensor:
    """``key`` as kernels read it."""
    return key if isinstance(key, torch.Tensor) else torch.full((1,), key, dtype=torch.int64, device=device)


@kernel
def _fill_integers(
    size: tl.int64, key: Pointer, stream: tl.int64, bound: tl.int64, out: Pointer, BLOCK: tl.constexpr
) -> None:
    i = entries(BLOCK)
    tl.store(out + i, below(random_word(random_word(tl.load(key), stream), i), bound), i < size)


def random_integers(key: int | torch.Tensor, stream: int, bound: int, count: int, device: torch.device) -> torch.Tensor:
    """``count`` uniform int64 draws from ``range(bound)``."""
    out = torch.empty(count, dtype=torch.int64, device=device)
    launch(_fill_integers, out.device, count, key_on(out.device, key), stream, bound, out)
    return out


@kernel
def _fill_by_node(
    size: tl.int64, key: Pointer, stream: tl.int64, nodes: Pointer, counters: Pointer, out: Pointer, BLOCK: tl.constexpr
) -> None:
    i = entries(BLOCK)
    state, node = random_word(tl.load(key), stream), tl.load(nodes + i, i < size, 0)
    if counters is None:
        bits = random_rank(state, node).to(tl.int64)
    else:
        bits = (random_word(random_word(state, node), tl.load(counters + i, i < size, 0)) >> 12).to(tl.int64)
    tl.store(out + i, bits, i < size)


def node_variates(key: int, stream: int, nodes: torch.Tensor, counters: torch.Tensor | None = None) -> torch.Tensor:
    """Uniform float64 strictly between 0 and 1: LABOR's variate of each node, or its further one of this number."""
    bits = torch.empty_like(nodes, dtype=torch.int64)
    launch(_fill_by_node, nodes.device, len(nodes), key_on(nodes.device, key), stream, nodes, counters, bits)
    return (bits.double() + 0.5) * 2.0 ** (-32 if counters is None else -52)
