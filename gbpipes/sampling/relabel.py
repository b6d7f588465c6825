"""Relabelling: from graph IDs to compacted IDs, which are positions in a layer's rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gbpipes.kernels import backend
from gbpipes.kernels.vectors import converted, count_up, ids_and_owners, join, split, with_owners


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
        joined = sources[0] if len(sources) == 1 else join(sources)
        rows, places = backend(columns).compact(columns, joined, bound, last_copy)
    else:
        rows = join([columns, *sources])
        places = count_up(columns.shape[0], rows.shape[0], rows)
    return rows, [places] if len(sources) == 1 else split(places, [ids.shape[0] for ids in sources])


def relabel_per_seed(
    columns: torch.Tensor,
    column_owners: torch.Tensor,
    sources: Sequence[torch.Tensor],
    owners: Sequence[torch.Tensor],
    deduplicate: bool,
) -> tuple[torch.Tensor, torch.Tensor, Sequence[torch.Tensor]]:
    """`relabel`, where nodes with different int64 owners are different rows. Also returns the rows' owners."""
    if not deduplicate:
        rows, places = relabel(columns, sources, False)
        return rows, join([column_owners, *owners]), places
    known, *new = map(with_owners, [columns, *sources], [column_owners, *owners])
    both, places = relabel(known, new, True)
    return *ids_and_owners(both, columns.dtype), [converted(place, columns.dtype) for place in places]
