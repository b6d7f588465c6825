"""Choosing edges from each column's range. A column's edges always come out in stored order."""

from __future__ import annotations

import torch

from gbpipes.kernels.bounds import first_true
from gbpipes.kernels.cuda.choose import Picked, choose
from gbpipes.kernels.cuda.listed import pick_listed
from gbpipes.kernels.cuda.pairs import count_before, keep_rows
from gbpipes.kernels.cuda.relabel import columns_of
from gbpipes.kernels.rules import DrawOptions, Filters, bad_source


def pick_edges(
    ranges: torch.Tensor,
    indices: torch.Tensor,
    draw: DrawOptions,
    filters: Filters | None,
    first: int,
    count: int,
    dtype: torch.dtype,
) -> Picked:
    """Sample each column. Returns offsets and edge positions, both of ``dtype``, and the edges' sources.

    Sources must be among the ``count`` fused IDs from ``first``, and come back as graph IDs.
    """
    draw, filters = draw._replace(replace=draw.replace and draw.fanout > 0), filters or Filters()
    filtered = filters.before is not None or filters.banned is not None
    if filtered or draw.has_own_variates:
        return pick_listed(ranges, indices, draw, filters, (first, count), dtype)
    return choose(ranges.contiguous(), indices, draw, filters.weights, (first, count), dtype)


def edges_within(picked: Picked, ranges: torch.Tensor, first: int, count: int) -> Picked:
    """The part of a `pick_edges` result, with fused sources, that lies in the narrower ``ranges``."""
    indptr, positions, sources = picked
    starts, ends = ranges[:, columns_of(indptr, len(positions))]
    kept = (positions >= starts) & (positions < ends)
    if (bad := first_true(kept & ((sources < first) | (sources > first + count - 1)))) is not None:
        raise bad_source(int(positions[bad]), int(sources[bad]), first, count)
    return count_before(kept)[indptr].to(indptr.dtype), keep_rows(positions, kept), keep_rows(sources - first, kept)
