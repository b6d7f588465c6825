"""`MiniBatch`, the public form of a sampled batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gbpipes.core.errors import BadIdError, BadTypeError, check_int
from gbpipes.core.lightning import visible_to_lightning
from gbpipes.core.links import Links, checked_links
from gbpipes.core.record import Record, become, map_record, mover, storable
from gbpipes.core.types import TypeName, from_typed, to_typed
from gbpipes.packing.graph_batch import GraphBatch

_SHARED = ("labels", "sampled_subgraphs", "input_nodes", "node_features", "edge_features")
_FINAL = ("seeds", "indexes", "compacted_seeds")
_COMPACTED_OLD = ("compacted_node_pairs", "compacted_negative_srcs", "compacted_negative_dsts")
_OLD = ("seed_nodes", "node_pairs", "negative_srcs", "negative_dsts", *_COMPACTED_OLD)
_MASKS = ("seeds_mask", "input_nodes_mask")
FIELDS = frozenset(_SHARED + _FINAL + _OLD + _MASKS)


@visible_to_lightning
@dataclasses.dataclass(init=False, repr=False)
class MiniBatch(Record):
    """A batch of seeds, and what the stages have added to it. Build it with keywords.

    Unset fields are ``None``, and any other attribute may be set too. On a typed graph each field is a dict
    by node or edge type. A *graph* ID is a node's number within its type. A *compacted* ID is its row in the batch,
    and so in the model's output.

    Attributes:
        seeds: (N,) nodes, (N, 2) links or (N, M) hyperlinks, in graph IDs.
        labels: A row for each seed.
        indexes: (N,) for each link, the row of the positive that it belongs to.
        compacted_seeds: ``seeds`` of links in compacted IDs.
        sampled_subgraphs: A `SampledSubgraph` for each layer, outermost first.
        input_nodes: The graph IDs of all sampled nodes, which are the rows of layer 0. PyG calls them ``n_id``.
        node_features: Tensors at ``input_nodes``, by name or ``(type, name)``.
        edge_features: For each layer, tensors at its edges, keyed likewise.
        seeds_mask, input_nodes_mask: ``True`` where the entry is real, after padding. Negatives drawn after
            sampling set ``seeds_mask`` too.
        batch_size: The number of real seeds, over all types.
        seed_nodes, node_pairs, negative_srcs, negative_dsts: The old dialect's seeds: (N,) nodes, or
            ``(sources, destinations)`` with (N, R) negatives. ``seeds``, ``indexes`` and ``compacted_seeds``
            are then derived from these and from their ``compacted_`` forms.
    """

    _static = ("_padded_fields", "_pad_values", "_attribute_axes", "_per_seed")  # what `to_sample` reads back

    labels: Any = None
    seeds: Any = None
    indexes: Any = None
    sampled_subgraphs: Any = None
    input_nodes: Any = None
    node_features: Any = None
    edge_features: Any = None
    compacted_seeds: Any = None
    seed_nodes: Any = None
    node_pairs: Any = None
    negative_srcs: Any = None
    negative_dsts: Any = None
    compacted_node_pairs: Any = None
    compacted_negative_srcs: Any = None
    compacted_negative_dsts: Any = None
    seeds_mask: Any = None
    input_nodes_mask: Any = None

    def __init__(self, **fields: Any) -> None:
        if not FIELDS.issuperset(fields):
            raise BadTypeError(
                f"MiniBatch has no field {min(fields.keys() - FIELDS)!r}. Its fields are {sorted(FIELDS)}; "
                "set any other attribute after building it."
            )
        self.__dict__.update({name: value for name, value in fields.items() if value is not None})

    def __getattr__(self, name: str) -> Any:
        if name == "batch_size":
            return count_seeds(self.seeds_mask, self.seeds, self.labels, *vars(self).values())
        if name not in _FINAL:
            raise AttributeError(f"This MiniBatch has no attribute {name!r}.")
        if name == "seeds" and self.node_pairs is None:
            return self.seed_nodes
        if name == "indexes":
            return self._of_links(Links.indexes, "") if self._has_negatives("") else None
        return self._of_links(lambda links: torch.stack(links.all_pairs(), 1), name.removesuffix("seeds"))

    def __getstate__(self) -> dict[str, Any]:
        return storable(self)

    def _printed(self) -> list[str]:
        listed = [*(_FINAL if self.node_pairs is None and self.seed_nodes is None else _OLD), *_SHARED]
        return listed + [name for name in super()._printed() if name not in listed]

    def node_ids(self) -> Any:
        """``input_nodes``."""
        return self.input_nodes

    def num_layers(self) -> int:
        """The number of sampled layers."""
        return len(self.sampled_subgraphs or ())

    def edge_ids(self, layer_id: int) -> Any:
        """The ``original_edge_ids`` of one layer."""
        if not -self.num_layers() <= check_int("layer_id", layer_id) < self.num_layers():
            raise BadIdError(f"layer_id is {layer_id}, but the batch has {self.num_layers()} layers.")
        return self.sampled_subgraphs[layer_id].original_edge_ids

    def set_node_features(self, node_features: Any) -> None:
        """Set ``node_features``."""
        self.node_features = node_features

    def set_edge_features(self, edge_features: Any) -> None:
        """Set ``edge_features``."""
        self.edge_features = edge_features

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> MiniBatch:
        """Move the batch in place, and return it. In the old dialect, what a model does not read stays behind."""
        return become(self, map_record(self, mover(device, non_blocking), movable_fields(self)))

    def unpad(self) -> MiniBatch:
        """The batch exactly as it was before `FixedSizePadder`, with the features fetched since."""
        from gbpipes.batch.unpad import unpad

        return unpad(self)

    @property
    def blocks(self) -> Any:
        """A block for each layer: DGL's where DGL loads, and elsewhere a light one that `gbpipes.nn` takes.

        Block 0 has ``srcdata[dgl.NID]``, and each has ``edata[dgl.EID]`` if its layer has edge IDs. A layer gives the
        same block again until it is changed or moved.
        """
        return self._blocks(reuse=True)

    def compute_blocks(self) -> Any:
        """`blocks`, built afresh."""
        return self._blocks(reuse=False)

    def _blocks(self, reuse: bool) -> Any:
        if not self.sampled_subgraphs:
            return None
        from gbpipes.batch.blocks import to_blocks

        return to_blocks(self, reuse)

    def to_pyg_data(self, *, merge_parallel_edges: bool | None = None) -> Any:
        """The union of the layers as a PyG ``Data``, or ``HeteroData`` if typed.

        ``edge_index`` has the edges of `to_flat`, sorted by source and then destination. Features keep their names, and
        a type's only feature is also ``x`` or ``edge_attr``. There are also ``n_id`` and ``e_id`` (int64), ``y`` and
        ``batch_size``; for links ``edge_label_index`` and ``edge_label``; and after padding ``nodes_mask``,
        ``edges_mask`` and ``seeds_mask``.

        Args:
            merge_parallel_edges: Keep only the first edge between two nodes, as GraphBolt does. The default does so
                too, and warns if that drops an edge.
        """
        from gbpipes.batch.pyg_data import to_pyg_data

        return to_pyg_data(self, merge_parallel_edges)

    def to_flat(self) -> Any:
        """The union of the layers as one `FlatBatch`, for models of the form ``model(x, edge_index)``."""
        from gbpipes.batch.flat import to_flat

        return to_flat(self)

    def to_graph_batch(self) -> Any:
        """The subgraphs of a batch sampled with ``disjoint=True``, as a `GraphBatch`."""
        from gbpipes.batch.subgraphs import to_graph_batch

        return to_graph_batch(self)

    # The old dialect's views of a link batch, in compacted IDs.

    @property
    def positive_node_pairs(self) -> Any:
        """``(sources, destinations)`` of the positives."""
        return self.compacted_node_pairs

    @property
    def negative_node_pairs(self) -> Any:
        """``(sources, destinations)`` of the negatives, each (N, R)."""
        if not self._has_negatives():
            return None
        return self._of_links(lambda links: tuple(end.contiguous() for end in links.negatives() or ()))

    @property
    def node_pairs_with_labels(self) -> Any:
        """``(pairs, labels)``: the given labels, or else ones for the positives and zeros for the negatives."""
        if self.compacted_node_pairs is None:
            return None
        if self.labels is not None:
            return self.compacted_node_pairs, self.labels
        if not self._has_negatives():
            return None
        typed = isinstance(self.compacted_node_pairs, dict)

        def labels(links: Links) -> torch.Tensor:
            count = links.sources.shape[0]
            positive = torch.arange(count * (1 + links.ratio), device=links.sources.device) < count
            return positive.to(links.sources.dtype if typed else torch.float32)

        return self._of_links(Links.all_pairs), self._of_links(labels)

    @property
    def positive_node_pairs_mask(self) -> Any:
        """(N,) ``True`` for the real ones of `positive_node_pairs`."""
        return self._of_mask(lambda mask, links: mask[: links.sources.shape[0]])

    @property
    def negative_node_pairs_mask(self) -> Any:
        """(N, R) ``True`` for the real ones of `negative_node_pairs`."""
        if not self._has_negatives():
            return None
        return self._of_mask(
            lambda mask, links: mask[links.sources.shape[0] :].view(links.sources.shape[0], links.ratio)
        )

    @property
    def node_pairs_with_labels_mask(self) -> Any:
        """``True`` for the real ones of `node_pairs_with_labels`."""
        return self.seeds_mask if self.labels is None else self.positive_node_pairs_mask

    def _links(self, prefix: str) -> dict[TypeName, Links]:
        """The old dialect's links by type: in graph IDs, or with the prefix ``"compacted_"`` in compacted ones."""
        sources, destinations = (to_typed(getattr(self, f"{prefix}negative_{side}")) for side in ("srcs", "dsts"))
        return {
            key: checked_links("node_pairs", key, pairs, sources.get(key), destinations.get(key))
            for key, pairs in to_typed(getattr(self, f"{prefix}node_pairs")).items()
        }

    def _has_negatives(self, prefix: str = "compacted_") -> bool:
        return any(links.ratio for links in self._links(prefix).values())

    def _of_links(self, view: Callable[[Links], Any], prefix: str = "compacted_") -> Any:
        if getattr(self, f"{prefix}node_pairs") is None:
            return None
        return from_typed({key: view(links) for key, links in self._links(prefix).items()})

    def _of_mask(self, view: Callable[[torch.Tensor, Links], torch.Tensor]) -> Any:
        if self.seeds_mask is None or self.compacted_node_pairs is None:
            return None
        masks = to_typed(self.seeds_mask)
        return from_typed({key: view(masks[key], links) for key, links in self._links("compacted_").items()})


del MiniBatch.seeds, MiniBatch.indexes, MiniBatch.compacted_seeds  # unset, they are derived by __getattr__


def count_seeds(mask: Any, *columns: Any) -> int:
    """The number of real entries in ``mask``, or without one the rows of the first column that holds tensors."""
    if mask is not None:
        return sum(int(part.sum()) for part in to_typed(mask).values())
    for column in columns:
        if parts := [part for part in to_typed(column).values() if isinstance(part, torch.Tensor) and part.ndim]:
            return sum(part.shape[0] for part in parts)
    return 1


def movable_fields(batch: MiniBatch, extra: Iterable[str] = ()) -> list[str] | None:
    """The attributes that move to a device, or ``None`` for all. Old programs index CPU tensors with the rest."""
    if batch.compacted_node_pairs is not None:
        seeds: tuple[str, ...] = _COMPACTED_OLD
    elif batch.seed_nodes is not None and batch.sampled_subgraphs is not None:
        seeds = ("seed_nodes",) if batch.labels is None else ()
    else:
        return None
    return [*seeds, *(name for name in _SHARED if name != "input_nodes"), *_MASKS, "_real_rows", *extra]


def check_minibatch(batch: Any, stage: str) -> MiniBatch:
    """Return ``batch`` if it is what ``stage`` works on."""
    if isinstance(batch, GraphBatch):
        raise BadTypeError(
            f"{stage} needs MiniBatches, but got a GraphBatch. Small graphs are not sampled, and a FixedSizes is for "
            "sampled batches: pad them with sizes='auto' or FixedSizeOptions."
        )
    if not isinstance(batch, MiniBatch):
        raise BadTypeError(
            f"{stage} needs MiniBatches, but got a {type(batch).__name__}. Give the ItemSet names, such as "
            "names='seeds', or build a MiniBatch in an earlier stage."
        )
    return batch
