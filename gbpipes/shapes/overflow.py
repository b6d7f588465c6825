"""What happens to small graphs that exceed their fixed sizes, and the count of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from gbpipes._errors import SizeOverflowError, check_choice
from gbpipes.batch.graph_columns import EDGE, GRAPH, NODE, Columns
from gbpipes.shapes.graph_padding import Padding
from gbpipes.shapes.options import OverSizeStrategy
from gbpipes.shapes.trim_graphs import trim


@dataclasses.dataclass
class GraphStats:
    """Totals over the batches of small graphs that a stage has delivered, in this process.

    Attributes:
        batches: Padded batches or packs.
        graphs, nodes, edges: The real ones in them.
        graph_slots, node_slots, edge_slots: The same, with padding.
        overflows: Batches, or in packing single graphs, that exceeded the fixed sizes.
        skipped_graphs, trimmed_nodes, trimmed_edges: What was left out on request.
    """

    batches: int = 0
    graphs: int = 0
    nodes: int = 0
    edges: int = 0
    graph_slots: int = 0
    node_slots: int = 0
    edge_slots: int = 0
    overflows: int = 0
    skipped_graphs: int = 0
    trimmed_nodes: int = 0
    trimmed_edges: int = 0

    @property
    def node_waste(self) -> float:
        """The share of node slots that held padding."""
        return 1 - self.nodes / self.node_slots if self.node_slots else 0.0

    @property
    def edge_waste(self) -> float:
        """The share of edge slots that held padding."""
        return 1 - self.edges / self.edge_slots if self.edge_slots else 0.0

    def _add(self, other: GraphStats) -> None:
        for name, count in vars(other).items():
            vars(self)[name] += count

    def _count_batch(self, totals: Iterable[int], padding: Padding) -> None:
        self.batches += 1
        counts = vars(self)
        for ((level, _), limit), total in zip(padding.limits.items(), totals):
            counts[f"{level}s"] += int(total)
            counts[f"{level}_slots"] += limit

    def _count_trimmed(self, before: Columns, after: Columns) -> None:
        for axis, rows in before.rows.items():
            if axis[0] != GRAPH:
                vars(self)[f"trimmed_{axis[0]}s"] += rows - after.rows[axis]


class Policy(NamedTuple):
    """An ``on_overflow`` argument."""

    name: str
    trims: tuple[str, ...] = ()
    """The levels at which rows may be removed."""


_POLICIES = {
    OverSizeStrategy.Error: Policy("error"),
    OverSizeStrategy.Skip: Policy("skip"),
    OverSizeStrategy.TrimNodes: Policy("trim", (NODE,)),
    OverSizeStrategy.TrimEdges: Policy("trim", (EDGE,)),
    OverSizeStrategy.TrimNodesAndEdges: Policy("trim", (NODE, EDGE)),
}


def policy_of(on_overflow: str | OverSizeStrategy, choices: tuple[str, ...] = ("error", "trim", "skip")) -> Policy:
    """Check ``on_overflow``."""
    if isinstance(on_overflow, OverSizeStrategy):
        return _POLICIES[on_overflow]
    name = check_choice("on_overflow", on_overflow, choices)
    return Policy(name, (NODE, EDGE) if name == "trim" else ())


def make_fit(columns: Columns, padding: Padding, policy: Policy, what: str, stats: GraphStats) -> Columns | None:
    """Apply the policy to graphs that are too large together, and count it. ``None`` means that they are skipped."""
    stats.overflows += 1
    if policy.name == "skip":
        stats.skipped_graphs += len(columns)
        return None
    room = dict(zip(padding.limits, padding.room.tolist()))
    trimmed = trim(columns, {axis: most for axis, most in room.items() if axis[0] in policy.trims})
    if any(trimmed.rows[axis] > most for axis, most in room.items()):
        raise too_large(what, columns.rows.values(), padding, policy)
    stats._count_trimmed(columns, trimmed)
    return trimmed


def too_large(what: str, totals: Iterable[int], padding: Padding, policy: Policy) -> SizeOverflowError:
    """The error for graphs that the policy does not make fit."""
    remedy = "Raise the sizes" + ("." if policy.trims else ", or choose to trim or skip what exceeds them.")
    return SizeOverflowError(f"{padding.excess(what, totals)} {remedy}")
