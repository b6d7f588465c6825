"""Relabelling: from graph IDs to compacted IDs, which are positions in a layer's rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gbpipes.kernels import backend
from gbpipes.kernels.vectors import count_up, join, split


def relabel(
    columns: torch.Tensor,
    sources: Sequence[torch.Tensor],
    deduplicate: bool,
    bound: int | None = None,
    last_copy: bool = False,
) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
    """One node type's rows (``columns`` and then new nodes, in graph IDs), and ``sources`` in compacted IDs.

    ``bound`` is the number of nodes of the type, if known. `Dialect` explains ``last_copy``.
    """
    if not sources:
        return columns, []
    if deduplicate:
        rows, places = backend(columns).compact(columns, _joined(sources), bound, last_copy)
    else:
        rows = join([columns, *sources])
        places = count_up(columns.shape[0], rows.shape[0], rows)
    return rows, _split_like(places, sources)


def relabel_per_seed(
    columns: torch.Tensor,
    column_owners: torch.Tensor,
    sources: Sequence[torch.Tensor],
    owners: Sequence[torch.Tensor],
    deduplicate: bool,
) -> tuple[torch.Tensor, torch.Tensor, Sequence[torch.Tensor]]:
    """`relabel`, where nodes with different int64 owners are different rows. Also returns the rows' owners."""
    if not (deduplicate and sources):
        rows, places = relabel(columns, sources, False)
        return rows, join([column_owners, *owners]), places
    rows, row_owners, found = backend(columns).compact_per_seed(
        columns, column_owners, _joined(sources), _joined(owners)
    )
    return rows, row_owners, _split_like(found, sources)


def _joined(vectors: Sequence[torch.Tensor]) -> torch.Tensor:
    """`join`, without a copy where only one of them has entries."""
    filled = [vector for vector in vectors if vector.shape[0]] or vectors[:1]
    return filled[0] if len(filled) == 1 else join(filled)


def _split_like(vector: torch.Tensor, parts: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return [vector] if len(parts) == 1 else split(vector, [part.shape[0] for part in parts])
