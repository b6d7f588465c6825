"""A sampled batch as one graph, for models of the form ``model(x, edge_index)``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch, count_seeds
from gbpipes.batch.union import Union, edges_of, union_of
from gbpipes.core.axes import name_of
from gbpipes.core.errors import BadValueError
from gbpipes.core.lightning import visible_to_lightning
from gbpipes.core.record import Record, unchecked
from gbpipes.core.sample import LAYERS
from gbpipes.core.types import (
    Tensors,
    TypeName,
    column_types,
    ends_of,
    etype_str_to_tuple,
    from_typed,
    of_type,
    to_typed,
)
from gbpipes.padding.rows import count_real, pad_value


@visible_to_lightning
class FlatBatch(Record):
    """The union of a batch's layers, from `MiniBatch.to_flat`. Its nodes are the batch's ``input_nodes``.

    An edge that several layers sampled appears once, and parallel edges stay apart. Edges are ordered by
    destination. The flat form of a padded batch has a fixed shape too: as many nodes as layer 0 has rows, and as
    many edges as all layers together. Real entries come first, and padding edges join only padding nodes.

    Where nodes are not merged (temporal samplers and ``deduplicate=False``), such an edge starts at the copy of its
    source that the innermost of those layers made, and the other copies send no message.

    On a typed graph each attribute is a dict by type, and as in PyG an edge type is a tuple.

    Attributes:
        edge_index: (2, E) int64 sources and destinations, as rows of ``x``.
        node_ids, edge_ids: The nodes' graph IDs, and the edges' IDs. ``edge_ids`` is ``None`` if the layers have none.
        node_features, edge_features: Keyed as in the batch.
        compacted_seeds: The rows of the seeds, int64: (N,) for nodes and (N, 2) for links. Masked seeds point at a
            padding row.
        labels, seeds_mask, batch_size: The batch's.
        node_attributes, node_ages, edge_attributes, edge_ages: What the sampler was asked to read from the graph.
        nodes_mask, edges_mask: ``True`` where the entry is real, or ``None`` if the batch is not padded.
    """

    edge_index: Any = None
    node_ids: Any = None
    edge_ids: Any = None
    node_features: Any = None
    edge_features: Any = None
    compacted_seeds: Any = None
    labels: Any = None
    seeds_mask: Any = None
    nodes_mask: Any = None
    edges_mask: Any = None
    node_attributes: Any = None
    node_ages: Any = None
    edge_attributes: Any = None
    edge_ages: Any = None

    def __getattr__(self, name: str) -> Any:
        if name == "batch_size":
            return count_seeds(self.seeds_mask, self.compacted_seeds, self.labels)
        return object.__getattribute__(self, name)  # raises

    @property
    def x(self) -> Any:
        """The node feature, if there is just one (for each type that has any)."""
        return _only("node", self.node_features)

    @property
    def edge_attr(self) -> Any:
        """The edge feature, if there is just one (for each type that has any)."""
        return _only("edge", self.edge_features)


def _only(domain: str, features: Any) -> Any:
    found = {(key[0] if isinstance(key, tuple) else None): value for key, value in (features or {}).items()}
    if not found or len(found) < len(features):
        raise BadValueError(
            f"This needs exactly one {domain} feature of a type, but the batch has {list(features or ())}. "
            f"Fetch one, or choose from {domain}_features."
        )
    return _by_triple(found) if domain == "edge" else from_typed(found)


def _by_triple(values: dict[TypeName, Any]) -> Any:
    return values[None] if None in values else {etype_str_to_tuple(str(key)): item for key, item in values.items()}


def to_flat(batch: MiniBatch, arrange: Callable[[Union], Union] | None = None) -> FlatBatch:
    """`MiniBatch.to_flat`. ``arrange`` may reorder or drop the edges of each type."""
    layers = batch.sampled_subgraphs or ()
    if batch.input_nodes is None or any(layer.original_row_node_ids is None for layer in layers):
        raise BadValueError("Only a sampled, compacted batch has a flat form. Put sample_neighbor in the pipe.")
    nodes, node_masks = to_typed(batch.input_nodes), to_typed(batch.input_nodes_mask)
    edge_index, edge_ids, edge_masks, features = {}, {}, {}, {}
    attributes: dict[str, Tensors] = {}
    ages: Tensors = {}
    for key in {key: None for layer in layers for key in to_typed(layer.sampled_csc)}:
        source, destination = ends_of(key)
        having = [i for i, layer in enumerate(layers) if key in to_typed(layer.sampled_csc)]
        parts = [edges_of(layers[i], key) for i in having]
        rows = to_typed(layers[having[0]].original_row_node_ids)  # unlike input_nodes, these are on the edges' device
        union = union_of(parts, rows.get(source, parts[0].indices[:0]))
        union = union if arrange is None else arrange(union)
        if node_masks:
            padding = [_padding_rows(node_masks[end], union.mask.shape[0]) for end in (source, destination)]
            edge_index[key] = torch.where(union.mask, union.edge_index, torch.stack(padding))
            edge_masks[key] = union.mask
            union = union._replace(positions=torch.where(union.mask, union.positions, 0))
        else:
            count = count_real(union.mask)
            edge_index[key] = union.edge_index[:, :count].contiguous()
            union = union._replace(positions=union.positions[:count])
        known = [part.ids for part in parts if part.ids is not None]
        if len(known) == len(parts):
            edge_ids[key] = torch.cat(known)[union.positions]
        features.update(_edge_features(batch, key, having, union))
        for name in getattr(layers[having[0]], "edge_attributes", None) or ():
            if merged := _layer_data(batch, key, having, union, "edge_attributes", name):
                attributes.setdefault(name, {}).update(merged)
        ages |= _layer_data(batch, key, having, union, "edge_ages")
    if not layers and None in nodes:
        edge_index[None] = nodes[None].new_empty((2, 0), dtype=torch.int64)
    carried = {name: vars(batch).get(name) for name in ("node_attributes", "node_ages")}
    carried["edge_attributes"] = {name: _by_triple(own) for name, own in attributes.items()} or None
    carried["edge_ages"] = _by_triple(ages) if ages else None
    return unchecked(
        FlatBatch,
        **{name: value for name, value in carried.items() if value is not None},
        edge_index=_by_triple(edge_index),
        node_ids=batch.input_nodes,
        edge_ids=_by_triple(edge_ids) if edge_ids else None,
        node_features=batch.node_features,
        edge_features=features or None,
        compacted_seeds=_seed_rows(batch, nodes),
        labels=batch.labels,
        seeds_mask=batch.seeds_mask,
        nodes_mask=batch.input_nodes_mask,
        edges_mask=_by_triple(edge_masks) if edge_masks else None,
    )


def _padding_rows(mask: torch.Tensor, count: int) -> torch.Tensor:
    """``count`` rows, spread evenly over the padding ones."""
    real = mask.sum()
    return real + torch.arange(count, device=mask.device) % (mask.shape[0] - real)


def _edge_features(batch: MiniBatch, key: TypeName, having: list[int], union: Union) -> dict[Any, torch.Tensor]:
    by_layer = [batch.edge_features[i] for i in having] if batch.edge_features else []
    merged = {}
    for name in {name: None for layer in by_layer for name in layer}:
        if (name[0] if isinstance(name, tuple) else None) != key:
            continue
        if not all(name in layer for layer in by_layer):
            raise BadValueError(f"The edge feature {name!r} must be in every layer that has edges{of_type(key)}.")
        merged[name] = _merged(batch, [layer[name] for layer in by_layer], union, name)
    return merged


def _layer_data(batch: MiniBatch, key: TypeName, having: list[int], union: Union, field: str, *name: str) -> Tensors:
    """The layers' ``field``, or its entry ``name``, at the merged edges of one type. Nothing unless all have it."""
    held = [getattr(batch.sampled_subgraphs[i], field, None) for i in having]
    found = [to_typed((own or {}).get(*name) if name else own).get(key) for own in held]
    parts = [own for own in found if own is not None]
    if len(parts) < len(found):
        return {}
    return {key: _merged(batch, parts, union, name_of((LAYERS, having[0], field, *name)))}


def _merged(batch: MiniBatch, by_layer: list[torch.Tensor], union: Union, pad_key: Any) -> torch.Tensor:
    rows = torch.cat(by_layer)[union.positions]
    if batch.input_nodes_mask is None:
        return rows
    fill = pad_value(dict(getattr(batch, "_pad_values", ())), pad_key, rows.dtype)
    return rows.masked_fill(~union.mask.view(-1, *[1] * (rows.ndim - 1)), fill)


def _seed_rows(batch: MiniBatch, nodes: Tensors) -> Any:
    links, masks, found = to_typed(batch.compacted_seeds), to_typed(batch.seeds_mask), {}
    for key, seeds in (links or to_typed(batch.seeds)).items():
        ends = column_types(key, seeds.shape[1]) if links else [key]
        device = nodes[ends[0]].device if not links else seeds.device
        rows = seeds.long() if links else torch.arange(seeds.shape[0], device=device)[:, None]
        if batch.input_nodes_mask is not None:  # the last layer's padding columns are real nodes here
            spare = [nodes[end].shape[0] - 1 for end in ends]
            rows = torch.stack([rows[:, i].to(masks[key].device).where(masks[key], n) for i, n in enumerate(spare)], 1)
        found[key] = rows if links else rows[:, 0]
    return from_typed(found) if found else None
