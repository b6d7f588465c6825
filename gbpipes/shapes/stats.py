"""What padding and packing count."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass
class PaddingStats:
    """Counts over the batches whose turn has come, in all passes of this process.

    A sampled batch's nodes are those of its outermost layer. Only batches of small graphs count graphs.
    """

    batches: int = 0
    """Delivered. Each pack of a stack is one."""
    overflows: int = 0
    """Batches, or in packing single graphs, that exceeded the fixed sizes."""
    real_nodes: int = 0
    node_slots: int = 0
    real_edges: int = 0
    edge_slots: int = 0
    trimmed_nodes: int = 0
    trimmed_edges: int = 0
    skipped_batches: int = 0
    skipped_seeds: int = 0
    real_graphs: int = 0
    graph_slots: int = 0
    skipped_graphs: int = 0

    @property
    def waste(self) -> float:
        """The share of node and edge slots that held padding."""
        slots = self.node_slots + self.edge_slots
        return 1 - (self.real_nodes + self.real_edges) / slots if slots else 0.0

    def _add(self, **counts: int) -> None:
        for name, count in counts.items():
            setattr(self, name, getattr(self, name) + count)
