"""The ways to pick a node's neighbours. The hop loop in `gbpipes.sampling.layers` takes one as a value."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from typing import ClassVar, NamedTuple

from gbpipes.core.csc import Csc
from gbpipes.core.keys import BatchContext, derive_key
from gbpipes.core.options import only
from gbpipes.core.schema import EdgeType
from gbpipes.core.types import Tensors, TypeName
from gbpipes.kernels.rules import ALL_EDGES, DrawOptions
from gbpipes.sampling.hop import Eligibility, Fanouts, Hop, sample_hop
from gbpipes.sampling.share import AllShares


class EdgeBound(NamedTuple):
    """The most edges of one type that a hop can give."""

    per_column: int
    total: int | None = None
    """The most edges into any set of distinct nodes, if there is a limit."""


class Method:
    """A way to pick the neighbours of a frontier, which is the set of nodes that a hop expands.

    A subclass is a frozen dataclass of its options. It defines `pick`, and the rest where the defaults do not hold.
    """

    key_kind: ClassVar[str | None] = None
    """The string that is hashed into its random keys, with the batch's position. ``None`` if it draws nothing."""
    by_walks: ClassVar[bool] = False
    """Whether its edges stand for paths through the graph, and are not the graph's own."""
    reads_owners: ClassVar[bool] = False
    """Whether `pick` needs an `Eligibility`, for its owners, even where the options set no condition."""

    def draw(self, context: BatchContext) -> DrawOptions:
        """The random keys for one batch."""
        return ALL_EDGES if self.key_kind is None else DrawOptions(0, False, context.next_key(self.key_kind), 0)

    def pick(
        self, csc: Csc, frontier: Tensors, fanouts: Fanouts, draw: DrawOptions, hop: int, eligible: Eligibility | None
    ) -> Hop:
        """The edges into ``frontier``, which has graph IDs for every node type. The seeds' ``hop`` is 0."""
        raise NotImplementedError

    def expands(self, csc: Csc) -> Collection[TypeName]:
        """The node types for which it looks for neighbours."""
        return csc.schema.nodes

    def edge_bounds(self, csc: Csc, fanouts: Fanouts) -> dict[EdgeType, EdgeBound] | None:
        """What ``sizes="worst_case"`` needs to know of a hop, or ``None`` if the method cannot say."""
        return None

    @property
    def runs_under_bounds(self) -> bool:
        """Whether a GPU can run it without reporting sizes to the host."""
        return False


@dataclasses.dataclass(frozen=True)
class InEdges(Method):
    """Takes the graph's own in-edges. Without a subclass's `draw`, the fanout must be -1."""

    replace: bool = False

    def pick(
        self, csc: Csc, frontier: Tensors, fanouts: Fanouts, draw: DrawOptions, hop: int, eligible: Eligibility | None
    ) -> Hop:
        draw = DrawOptions(0, draw.replace, draw.key, hop, *draw[4:])
        if isinstance(csc, AllShares):
            return csc.pick(frontier, fanouts, draw, eligible)
        return sample_hop(csc, frontier, fanouts, draw, eligible)

    def edge_bounds(self, csc: Csc, fanouts: Fanouts) -> dict[EdgeType, EdgeBound]:
        degrees, counts, bounds = csc.max_degrees(), csc.edge_counts(), {}
        for name, edge_type in csc.schema.edges.items():
            degree = min(degrees[edge_type.destination], counts[name])
            fanout = fanouts[edge_type.id if len(fanouts) > 1 else 0]
            if self.replace and fanout > 0 and degree > 0:
                bounds[edge_type] = EdgeBound(fanout)
            else:
                bounds[edge_type] = EdgeBound(degree if fanout < 0 else min(fanout, degree), counts[name])
        return bounds


@dataclasses.dataclass(frozen=True)
class Uniform(InEdges):
    """Draws each node's in-edges independently (GraphSAGE), or with ``latest`` takes the most recent ones."""

    key_kind = "neighbor"
    latest: bool = False

    def draw(self, context: BatchContext) -> DrawOptions:
        return DrawOptions(0, self.replace, context.next_key("neighbor"), 0, latest=self.latest)

    @property
    def runs_under_bounds(self) -> bool:
        return only(self, "replace")


@dataclasses.dataclass(frozen=True)
class Labor(InEdges):
    """Draws in-edges by one random number for each source, which all nodes share (Balin and Çatalyürek, 2023)."""

    key_kind = "labor"
    layer_dependency: bool = False
    batch_dependency: int = 1
    split_parallel: bool = False
    """Give parallel edges random numbers of their own."""

    def draw(self, context: BatchContext) -> DrawOptions:
        keyed = functools.partial(
            DrawOptions, 0, self.replace, stream=0, labor=True, split_parallel=self.split_parallel
        )
        period = self.batch_dependency
        if period == 1 or (context.calibrating and period):
            return keyed(context.next_key("labor"))
        key = functools.partial(derive_key, context.seed, context.rank, "labor", context.next_ordinal("labor"))
        if period == 0:
            return keyed(key())
        # A source of unknown length gives each epoch a stretch of its own.
        turn, step = divmod(context.epoch * (context.length or period << 40) + context.position, period)
        return keyed(key(turn), second_key=key(turn + 1), second_share=step / period)

    def pick(
        self, csc: Csc, frontier: Tensors, fanouts: Fanouts, draw: DrawOptions, hop: int, eligible: Eligibility | None
    ) -> Hop:
        return super().pick(csc, frontier, fanouts, draw, 0 if self.layer_dependency else hop, eligible)

    @property
    def runs_under_bounds(self) -> bool:
        return only(self, "layer_dependency")
