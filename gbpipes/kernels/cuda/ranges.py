"""Finding each column's candidate edges: a (2, columns) int64 tensor of start and end positions."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton.language as tl

from gbpipes.kernels.bounds import current_bounds, fault_word, first_fault
from gbpipes.kernels.cuda.jit import Pointer, entries, kernel, launch, note_fault
from gbpipes.kernels.rules import bad_edge_type, bad_id, bad_offsets


@kernel
def _read_offsets(
    size: tl.int64,
    indptr: Pointer,
    nodes: Pointer,
    first: tl.int64,
    count: tl.int64,
    num_edges: tl.int64,
    ranges: Pointer,
    fault: Pointer,
    VACANCIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = entries(BLOCK)
    node = tl.load(nodes + i, i < size, 0).to(tl.int64)
    known = (i < size) & (node >= 0) & (node < count)
    start = tl.load(indptr + first + node, known, 0).to(tl.int64)
    end = tl.load(indptr + first + node + 1, known, 0).to(tl.int64)
    good = known & (start >= 0) & (start <= end) & (end <= num_edges)
    bad = (i < size) & ~good
    if VACANCIES:
        bad = bad & (node >= 0)
    note_fault(fault, i, bad)
    tl.store(ranges + i, tl.where(good, start, 0), i < size)
    tl.store(ranges + size + i, tl.where(good, end, 0), i < size)


def column_ranges(indptr: torch.Tensor, nodes: torch.Tensor, first: int, count: int, num_edges: int) -> torch.Tensor:
    """All edges into ``nodes``, which are graph IDs of the type that has ``count`` fused IDs from ``first``."""
    device, vacancies = nodes.device, current_bounds.get() is not None
    ranges, fault = torch.empty((2, len(nodes)), dtype=torch.int64, device=device), fault_word(device)
    launch(
        _read_offsets, device, len(nodes), indptr, nodes, first, count, num_edges, ranges, fault, VACANCIES=vacancies
    )
    if (bad := first_fault(fault)) is not None:
        node = int(nodes[bad])
        raise bad_offsets(first + node) if 0 <= node < count else bad_id("Node", node, count)
    return ranges


@kernel
def _pass_type(
    size: tl.int64,
    starts: Pointer,
    ends: Pointer,
    types: Pointer,
    wanted: tl.int64,
    out: Pointer,
    fault: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    """Move each start past the edges of one type. With ``fault``, no edge may be left after them."""
    i = entries(BLOCK)
    low, end = tl.load(starts + i, i < size, 0), tl.load(ends + i, i < size, 0)
    high = tl.where((low < end) & (tl.load(types + low, low < end, 0).to(tl.int64) == wanted), end, low)
    while tl.max(high - low) > 0:
        middle = (low + high) >> 1
        passed = (low < high) & (tl.load(types + middle, low < high, 0).to(tl.int64) <= wanted)
        low = tl.where(passed, middle + 1, low)
        high = tl.where(passed, high, middle)
    tl.store(out + i, low, i < size)
    if fault is not None:
        note_fault(fault, low, low < end)


def type_ranges(ranges: torch.Tensor, type_per_edge: torch.Tensor, edge_types: Sequence[int]) -> list[torch.Tensor]:
    """The part of ``ranges`` that each of the ascending ``edge_types`` has. No other type may occur."""
    device, columns, steps = ranges.device, ranges.shape[1], [*edge_types] or [-1]
    cuts, fault = torch.empty((len(steps) + 1, columns), dtype=torch.int64, device=device), fault_word(device)
    cuts[0].copy_(ranges[0])
    for t, wanted in enumerate(steps):
        check = fault if t == len(steps) - 1 else None
        launch(_pass_type, device, columns, cuts[t], ranges[1], type_per_edge, wanted, cuts[t + 1], check)
    if (bad := first_fault(fault)) is not None:
        raise bad_edge_type(bad, int(type_per_edge[bad]))
    return [cuts[t : t + 2] for t in range(len(edge_types))]
