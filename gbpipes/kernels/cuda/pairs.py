"""Sets of (source, destination) pairs, and removing the edges that they list."""

from __future__ import annotations

import torch
import triton.language as tl

from gbpipes.kernels.bounds import PAD_ID, current_bounds, first_true, read_sizes
from gbpipes.kernels.cuda.gather import take_rows
from gbpipes.kernels.cuda.jit import Pointer, entries, kernel, launch
from gbpipes.kernels.cuda.relabel import columns_of
from gbpipes.kernels.rules import bad_offsets


@kernel
def _search_pairs(
    size: tl.int64,
    sources: Pointer,
    destinations: Pointer,
    listed: tl.int64,
    listed_sources: Pointer,
    listed_destinations: Pointer,
    out: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    i = entries(BLOCK)
    source = tl.load(sources + i, i < size, 0).to(tl.int64)
    destination = tl.load(destinations + i, i < size, 0).to(tl.int64)
    low = tl.zeros_like(i)
    high = tl.where(i < size, low + listed, low)
    found = low != 0
    while tl.max(high - low) > 0:
        searching, middle = low < high, (low + high) >> 1
        other_source = tl.load(listed_sources + middle, searching, 0)
        other = tl.load(listed_destinations + middle, searching, 0)
        found = found | (searching & (other == destination) & (other_source == source))
        passed = searching & ((other < destination) | ((other == destination) & (other_source < source)))
        low = tl.where(passed, middle + 1, low)
        high = tl.where(passed, high, middle)
    tl.store(out + i, found, i < size)


def has_pairs(
    sources: torch.Tensor, destinations: torch.Tensor, listed_sources: torch.Tensor, listed_destinations: torch.Tensor
) -> torch.Tensor:
    """For each pair, whether it is among the listed int64 ones."""
    by_source, order = listed_sources.sort()
    by_destination, order = listed_destinations[order].sort(stable=True)
    found = torch.empty(len(sources), dtype=torch.uint8, device=sources.device)
    listed = len(order), by_source[order], by_destination
    launch(_search_pairs, found.device, len(found), sources.contiguous(), destinations.contiguous(), *listed, found)
    return found.view(torch.bool)


def count_before(chosen: torch.Tensor) -> torch.Tensor:
    """For each entry and for the end, how many earlier entries are ``chosen``."""
    return torch.nn.functional.pad(chosen.cumsum(0), (1, 0))


def positions_of(before: torch.Tensor, count: int) -> torch.Tensor:
    """Where the first ``count`` chosen entries are, given their `count_before`. The last entry makes up a lack."""
    return columns_of(before, count)  # each entry is a column of one edge or none


def keep_rows(values: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """``values[kept]``. Under fixed bounds the values are IDs, and a `PAD_ID` follows for each one dropped."""
    if current_bounds.get() is None:
        return values[kept]
    places = (kept.cumsum(0) - 1).masked_fill_(~kept, len(kept))
    return values.new_full((len(kept) + 1,), PAD_ID).scatter_(0, places, values)[:-1]


def find_edges(
    indptr: torch.Tensor,
    indices: torch.Tensor,
    rows: torch.Tensor | None,
    columns: torch.Tensor,
    sources: torch.Tensor,
    destinations: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Find a layer's edges that run from a listed int64 source to its destination, in graph IDs.

    Without ``rows``, ``indices`` are graph IDs. Returns the offsets that the layer has without those edges,
    and their ascending positions. Under fixed bounds a mask stands for the positions.
    """
    exact = current_bounds.get() is None
    if exact:
        bad = first_true((indptr[:-1] < 0) | (indptr[1:] < indptr[:-1]) | (indptr[1:] > len(indices)))
        if bad is not None:
            raise bad_offsets(bad)
    if len(columns):
        nodes = indices if rows is None else take_rows(rows, indices)
        found = has_pairs(nodes, columns[columns_of(indptr, len(indices))], sources, destinations)
    else:
        found = torch.zeros_like(indices, dtype=torch.bool)
    before = count_before(found)
    if exact:
        found = positions_of(before, *read_sizes(before[-1:]))
    return (indptr - before[indptr]).to(indptr.dtype), found


def delete_rows(values: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """``values`` without the rows at ``positions``, which `find_edges` found in as many edges."""
    if positions.dtype == torch.bool:
        return keep_rows(values, ~positions)
    if not len(positions):
        return values
    kept = torch.ones(len(values), dtype=torch.bool, device=values.device)
    before = count_before(kept.index_fill_(0, positions.to(values.device), False))
    return values[positions_of(before, len(values) - len(positions))]
