"""What the back ends share: the description of a draw, and the errors that kernels report."""

from __future__ import annotations

import contextvars
from typing import NamedTuple

import torch

from gbpipes.core.errors import BadGraphError, BadIdError

STREAMS_PER_HOP = 1 << 24
"""Plain sampling draws from the stream ``hop * STREAMS_PER_HOP + edge type``."""
COPY_SHIFT = 36
"""With ``split_parallel``, a source's k-th further edge into a column draws as node ``source + (k << COPY_SHIFT)``."""
OWNER_SHIFT = 36
"""A node and its owner, the seed in whose subgraph it is, share the int64 ``node + (owner << OWNER_SHIFT)``."""
UVA_THREADS = 10240
"""GraphBolt's default for ``max_uva_threads``."""

uva_threads: contextvars.ContextVar[int | None] = contextvars.ContextVar("uva_threads", default=UVA_THREADS)
"""The most GPU threads that gather rows from pinned memory. They wait for the bus, and more would keep training out."""


class DrawOptions(NamedTuple):
    """How to choose among the eligible edges of each column."""

    fanout: int
    replace: bool
    key: int
    stream: int
    """Mixed into the key by the kernel, so that one key serves every hop and edge type."""
    labor: bool = False
    """LABOR: key the random numbers by source node, so that columns share them, and not by column."""
    second_key: int = 0
    second_share: float = 0.0
    """LABOR's drift from ``key`` (0) to ``second_key`` (1)."""
    latest: bool = False
    """Take the most recent edges, and the later of two with the same time."""
    split_parallel: bool = False
    """In LABOR, give a source's second, third and later edges into a column random numbers of their own."""
    numbers: torch.Tensor | None = None
    """(columns,) int64: the columns' places in a larger frontier, which key their draws. Only on the CPU."""

    @property
    def has_own_variates(self) -> bool:
        """Whether this is LABOR with an option under which an edge's rank is more than its source's hash."""
        return self.labor and bool((self.replace and self.fanout > 0) or self.second_share or self.split_parallel)


ALL_EDGES = DrawOptions(-1, False, 0, 0)
"""The draw that takes every edge."""


class Filters(NamedTuple):
    """What makes an edge eligible. IDs are int64. On the CPU, a graph's attributes may be strided."""

    weights: torch.Tensor | None = None
    """(edges,) sampling weights. An edge of weight 0 is not eligible."""
    edge_times: torch.Tensor | None = None
    node_times: torch.Tensor | None = None
    """(nodes,) times by fused ID."""
    before: torch.Tensor | None = None
    """(columns,) an edge's time must be strictly less than its column's entry. Int64, or float64 for float times."""
    after: torch.Tensor | None = None
    """(columns,) an edge's time must be strictly greater than its column's entry."""
    banned: torch.Tensor | None = None
    """(P, 3) edges that are never sampled: the edge type's ID, and the fused IDs of source and destination."""
    columns: torch.Tensor | None = None
    """Each column's fused ID. Needed with ``banned``."""
    type_per_edge: torch.Tensor | None = None
    """Needed with ``banned`` and the next two, on a graph that has it. Any integer dtype."""
    without_edge_times: tuple[int, ...] = ()
    without_node_times: tuple[int, ...] = ()
    """The IDs of the edge types that have no times of their own, and of those whose sources have none."""


def bad_id(what: str, value: int, count: int) -> BadIdError:
    """The error for an ID outside ``range(count)``."""
    valid = f"valid IDs are 0 to {count - 1}" if count else "there are none"
    return BadIdError(f"{what} {value} is out of range: {valid}. IDs count from 0 within each type.")


def bad_offsets(node: int) -> BadGraphError:
    """The error for a column whose offsets leave the edge array."""
    return BadGraphError(
        f"The offsets of column {node} decrease or run past the edges. The arrays changed after they were "
        "validated, or their file is damaged: build or load the graph again."
    )


def bad_source(position: int, source: int, first: int, count: int) -> BadGraphError:
    """The error for an edge whose source is not a node of the right type."""
    return BadGraphError(
        f"Edge {position} has source {source}, outside the range {first} to {first + count - 1} of its source "
        "nodes. Check that indices holds fused IDs which agree with type_per_edge, and has not changed since "
        "the graph was built."
    )


def bad_edge_type(position: int, edge_type: int) -> BadGraphError:
    """The error for an edge in a column that its type does not lead to."""
    return BadGraphError(
        f"Edge {position} has type ID {edge_type}, which is out of order or does not lead to the type of its "
        "destination node. Check type_per_edge against edge_type_to_id and node_type_offset."
    )


def bad_weight(position: int, weight: float) -> BadGraphError:
    """The error for a weight that is no probability."""
    return BadGraphError(
        f"Edge {position} has sampling weight {weight}. Weights must be finite and not negative; "
        "use 0 for an edge that must not be sampled."
    )
