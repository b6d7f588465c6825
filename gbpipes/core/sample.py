"""`Sample`, the record that the steps of a pipe pass to each other in place of the public `MiniBatch`.

Every value by type is a dict, and an untyped graph has the one type ``None``. `gbpipes.batch.convert` turns a
`MiniBatch` into a `Sample` and back. Nothing here is changed in place: a step returns a new record.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

from gbpipes.core.links import Links, checked_links
from gbpipes.core.types import Tensors, TypeName

Axis: TypeAlias = str
"""What a tensor has a row for: ``"seeds"``, ``"nodes:i"`` (the rows of layer i, which are the columns of layer
i - 1) or ``"edges:i"``. `FixedSizes` stores these names."""
Counts: TypeAlias = dict[TypeName, int]
Axes: TypeAlias = dict[Axis, Counts]
"""A length for each axis and type."""
Path: TypeAlias = tuple[Any, ...]
"""Where a tensor goes in the `MiniBatch`: ``("labels",)``, ``(LAYERS, 0, "weight")``, ``(NODE_FEATURES, type, name)``
or ``(EDGE_FEATURES, layer, type, name)``."""

SEEDS, INPUT_NODES = "seeds", "nodes:0"
LAYERS, NODE_FEATURES, EDGE_FEATURES = "sampled_subgraphs", "node_features", "edge_features"
FEATURES = NODE_FEATURES, EDGE_FEATURES
LABELS, INDEXES, TIMESTAMP = ("labels",), ("indexes",), ("timestamp",)


class Fill(enum.Enum):
    """What pads an attribute, unless the user's ``pad_values`` name it."""

    ZERO = "zero"
    MINUS_ONE = "minus one"
    LABEL = "label"
    """-100 for classes, and NaN for floats."""
    PADDING_ROW = "padding row"
    """The first padding row of the attribute's own axis."""
    NO_OWNER = "no owner"
    """The number of seeds and links of all types, which is no seed's number."""


class Attribute(NamedTuple):
    """Data that follows seeds, nodes or edges: labels, times, features, walks or a user's tensors."""

    values: Tensors
    axis: Axis | None = None
    """What dimension 0 follows. ``None`` for a user's tensor, until its length or the fixed sizes tell."""
    fill: Fill = Fill.ZERO


class Seeds(NamedTuple):
    """The nodes or links that a batch was sampled for, by node or edge type."""

    ids: Tensors
    """(N,) nodes, (N, 2) links or (N, M) hyperlinks: graph IDs, or in `Sample.compacted` compacted IDs."""
    negative_sources: Mapping[TypeName, Any] = {}
    negative_destinations: Mapping[TypeName, Any] = {}
    """(N, R) or ``None``, where negatives are held beside their positives and not as further rows of ``ids``."""

    def links(self, key: TypeName) -> Links:
        """The links of one type, with the negatives that are held beside them."""
        sides = self.negative_sources.get(key), self.negative_destinations.get(key)
        return checked_links("seeds", key, self.ids[key], *sides)


NO_SEEDS = Seeds({})


class Dialect(NamedTuple):
    """The names and rules in which GraphBolt's two APIs differ. The defaults are those of the final one."""

    fields: tuple[str, ...] = "seeds", "negative_srcs", "negative_dsts"
    """The `MiniBatch` attribute for each part of `Seeds`."""
    compacted_fields: tuple[str, ...] = "compacted_seeds", "compacted_negative_srcs", "compacted_negative_dsts"
    split_pairs: bool = False
    """Links are ``(sources, destinations)``, and all sources become nodes before the destinations."""
    negatives_beside: bool = False
    """Negatives are (N, R) tensors beside the links. They are not excluded, and take no seed slots."""
    last_copy: bool = False
    """An edge from a repeated seed points at its last copy, not its first."""
    positions_as_ids: bool = True
    """On a graph without edge IDs, layers get the edges' positions instead of nothing."""


class Edges(NamedTuple):
    """Edges of one type in CSC form: column ``c`` has the sources ``indices[indptr[c]:indptr[c + 1]]``."""

    indptr: torch.Tensor
    indices: torch.Tensor


class Layer(NamedTuple):
    """The edges of one hop, from its rows (source nodes) to its columns (destination nodes)."""

    edges: dict[TypeName, Edges]
    """``indices`` are compacted IDs, which are positions in ``rows``, or graph IDs if there are no rows yet."""
    edge_ids: Tensors | None = None
    rows: Tensors | None = None
    """The source nodes' graph IDs, starting with the columns."""
    columns: Tensors | None = None
    """The destination nodes' graph IDs."""
    ids_are_positions: bool = False
    """``edge_ids`` are positions in the graph, and not rows of the user's edge features."""
    outward: bool = False
    """The graph's edges run from the columns to the rows, and have the reversed type's name here."""
    by_walks: bool = False
    """The edges are not the graph's, but stand for paths through it."""
    origin: Any = None
    """The `SampledSubgraph` that this was made from, if any."""


class Padding(NamedTuple):
    """What `MiniBatch.unpad` and a later fetch need to know of a padded batch."""

    fields: tuple[tuple[Path, TypeName], ...]
    """The padded tensors. They are the same in every batch of a pipe."""
    real_rows: Any
    """An int64 vector with the real length of each of ``fields``, or -1 for a type that the batch did not have."""
    values: Mapping[Any, float]
    """The user's ``pad_values``."""


class Sample(NamedTuple):
    """A batch of seeds, with what the steps so far have added to it."""

    seeds: Seeds
    attributes: Mapping[Path, Attribute]
    """A step that changes an axis updates or drops all that follow it."""
    dialect: Dialect
    compacted: Seeds = NO_SEEDS
    """Link seeds in compacted IDs, as columns of the last layer. Node seeds are its first columns, and need none."""
    layers: tuple[Layer, ...] | None = None
    """Outermost first."""
    input_nodes: Tensors | None = None
    """The rows of layer 0, in graph IDs."""
    per_seed: bool = False
    """Each seed or link has a subgraph that shares no row with another's."""
    feature_fields: tuple[str, ...] = ()
    """Which of `FEATURES` the batch has, even if no feature is in them."""
    masks: Mapping[Axis, Tensors] = {}
    """``True`` for real entries. The seeds have one after padding, and after negatives were drawn from the batch."""
    padding: Padding | None = None
    origin: Any = None
    """The `MiniBatch` that this was made from, if any, and the `Sample` that it first became."""

    @property
    def has_node_seeds(self) -> bool:
        """Whether the seeds are nodes, and not links."""
        for ids in self.seeds.ids.values():
            if ids.ndim != 1:
                return False
        return not self.dialect.split_pairs

    def ratio(self, key: TypeName) -> int:
        """How many negatives are held beside each link of this type."""
        return self.seeds.links(key).ratio if self.dialect.negatives_beside else 0
