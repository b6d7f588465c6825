"""What padding and packing count."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

from gbpipes.core.errors import gb_warning

_MOST_COMPILATIONS = 8  # torch.compile's default limit for one function


@dataclasses.dataclass
class PaddingStats:
    """Counts over the batches delivered or skipped so far, in all passes of this process.

    A sampled batch's nodes are those of its outermost layer. Only batches of small graphs count graphs.
    """

    batches: int = 0
    """Batches delivered. Each pack of a stack is one."""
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


def add_counts(stats: PaddingStats, counts: Mapping[str, int]) -> None:
    """Add to the fields of ``stats`` that ``counts`` names."""
    for name, count in counts.items():
        setattr(stats, name, getattr(stats, name) + count)


class ShapeCounter:
    """The distinct sizes that one stage has padded to. ``torch.compile`` compiles once for each."""

    def __init__(self, remedy: str) -> None:
        self._seen: set[Hashable] = set()
        self._remedy = remedy

    def add_grown(self, sizes: Hashable) -> None:
        """Note the sizes of a batch that overflowed, as it is delivered. Warns if they use up the last compilation."""
        if sizes not in self._seen:
            self._seen.add(sizes)
            if len(self._seen) + 1 == _MOST_COMPILATIONS:  # the usual sizes count too
                gb_warning(
                    f"on_overflow='grow' has given batches {_MOST_COMPILATIONS} shapes. torch.compile compiles for "
                    "no more: with another it runs uncompiled, or fails under fullgraph=True. "
                    f"{self._remedy} Or raise torch._dynamo.config.cache_size_limit."
                )
