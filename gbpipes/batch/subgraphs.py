"""The subgraphs of a batch that was sampled with ``disjoint=True``, as small graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from gbpipes.batch.minibatch import FIELDS, MiniBatch
from gbpipes.batch.union import edges_of, union_of
from gbpipes.core.errors import BadValueError
from gbpipes.core.record import unchecked
from gbpipes.core.types import Tensors, TypeName, column_types, ends_of, to_typed
from gbpipes.packing.graph_batch import GraphBatch, spelled
from gbpipes.packing.graph_columns import EDGE, GRAPH, NODE, Field
from gbpipes.packing.graph_levels import check_name
from gbpipes.padding.rows import count_real


def to_graph_batch(batch: MiniBatch) -> GraphBatch:
    """One graph for each seed or link: its nodes in order of first appearance, and the union of the layers' edges.

    Beside the features, each under its name, the result has these attributes. An edge feature whose name a node
    feature has too gains the prefix ``edge_``.

    | Attribute | Holds |
    |---|---|
    | ``node_ids``, ``edge_ids`` | IDs in the whole graph |
    | ``is_seed`` | (N,) true for the seed; for links (N, 2), with a column for each end |
    | ``seed_rows`` | If untyped, (G,) or (G, 2) rows of the seeds, which stay right through padding and packing |
    | ``seed_type`` | If typed, a list with the type of each seed |
    | ``y`` | The labels. Other item columns with a row for each seed keep their names |
    """
    batch = batch if batch.input_nodes_mask is None else batch.unpad()
    owners = to_typed(vars(batch).get("owners"))
    if not owners:
        raise BadValueError("This batch has no subgraph for each seed. Sample it with disjoint=True.")
    seeds = to_typed(batch.seeds)
    count = sum(len(ids) for ids in seeds.values())
    device = next(iter(owners.values())).device
    slots = torch.arange(count + 1, device=device)
    numbers, orders, rows = {}, {}, {}
    for name, owned in owners.items():
        numbers[name], orders[name] = torch.sort(owned, stable=True)
        rows[name] = torch.empty_like(owned).scatter_(0, orders[name], torch.arange(len(owned), device=device))

    values: dict[Field, torch.Tensor] = {}

    def add(field: Field, tensor: torch.Tensor) -> None:
        taken = {(other.owner, other.name) for other in values}
        if (field.owner, field.name) in taken and field.level == EDGE:
            field = field._replace(name=f"edge_{field.name}")
        if (field.owner, check_name(field.name)) in taken:
            raise BadValueError(f"A batch of subgraphs would have two attributes {field.name!r}. Rename the feature.")
        values[field] = tensor

    for name, ids in to_typed(batch.input_nodes).items():
        add(Field("node_ids", name, NODE), ids[orders[name]].long())
    for key, feature in (batch.node_features or {}).items():
        owner, name = key if isinstance(key, tuple) else (None, key)
        add(Field(name, owner, NODE), feature[orders[owner]])
    edges = {}
    for name in to_typed(batch.sampled_subgraphs[0].sampled_csc) if batch.sampled_subgraphs else ():
        edges[name], attributes = _edges(batch, name, rows)
        for key, tensor in attributes.items():
            add(Field(key, name, EDGE), tensor)
    for field, tensor in (*_seed_marks(batch, owners, rows), *_seed_columns(batch, seeds)):
        add(field, tensor)

    parts: dict[str, Tensors] = {"batch": numbers, "edge_index": edges} if edges else {"batch": numbers}
    parts["ptr"] = {name: torch.searchsorted(owned, slots) for name, owned in numbers.items()}
    for field, tensor in values.items():
        parts.setdefault(field.name, {})[field.owner] = tensor
    result = unchecked(
        GraphBatch, _layout=tuple(values), graph_ids=slots[:-1], **{k: spelled(v) for k, v in parts.items()}
    )
    if None not in owners:
        result._objects = {(None, "seed_type"): [key for key, ids in seeds.items() for _ in range(len(ids))]}
    return result


def _edges(batch: MiniBatch, name: TypeName, rows: Tensors) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The distinct edges of one type by destination, and so graph by graph, with their IDs and features."""
    layers = batch.sampled_subgraphs
    source, destination = ends_of(name)
    union = union_of([edges_of(layer, name) for layer in layers], to_typed(layers[0].original_row_node_ids)[source])
    count = count_real(union.mask)
    ends, positions = union.edge_index[:, :count], union.positions[:count]
    ends = torch.stack([rows[source][ends[0]], rows[destination][ends[1]]])
    attributes = {}
    if all(layer.original_edge_ids is not None for layer in layers):
        attributes["edge_ids"] = torch.cat([to_typed(layer.original_edge_ids)[name] for layer in layers]).long()
    pairs = ends[1] * len(rows[source]) + ends[0]
    ids = attributes["edge_ids"][positions] if attributes else pairs  # parallel edges differ only in these
    order = torch.argsort(ids, stable=True)
    order = order[torch.argsort(pairs[order], stable=True)]
    is_new = torch.ones_like(order, dtype=torch.bool)
    is_new[1:] = (pairs[order].diff() != 0) | (ids[order].diff() != 0)
    order = order[is_new]
    for key in batch.edge_features[0] if batch.edge_features else ():
        owner, feature = key if isinstance(key, tuple) else (None, key)
        if owner == name:
            attributes[feature] = torch.cat([features[key] for features in batch.edge_features])
    return ends[:, order], {key: tensor[positions[order]] for key, tensor in attributes.items()}


def _seed_marks(batch: MiniBatch, owners: Tensors, rows: Tensors) -> Iterator[tuple[Field, torch.Tensor]]:
    seeds = to_typed(batch.seeds)
    shape = next(iter(seeds.values())).shape[1:]
    marks = {name: owned.new_zeros((len(owned), shape.numel()), dtype=torch.bool) for name, owned in owners.items()}
    first = 0
    for key, ids in seeds.items():
        numbers = torch.arange(len(ids), device=next(iter(owners.values())).device)
        places = to_typed(batch.compacted_seeds)[key].long() if shape else numbers[:, None]
        for end, name in enumerate(column_types(key, shape[0]) if shape else [key]):
            if not torch.equal(owners[name][places[:, end]], numbers + first):
                raise BadValueError(
                    "The ends of some links are in different subgraphs, as are those of the old dialect's negatives. "
                    "Name the pairs 'seeds', and draw negatives before sampling."
                )
            marks[name][rows[name][places[:, end]], end] = True
        first += len(ids)
        if key is None:
            yield Field("seed_rows", None, GRAPH, is_index=True), rows[None][places].view(ids.shape)
    for name, mark in marks.items():
        yield Field("is_seed", name, NODE), mark if shape else mark[:, 0]


def _seed_columns(batch: MiniBatch, seeds: dict[TypeName, Any]) -> Iterator[tuple[Field, torch.Tensor]]:
    for name, value in vars(batch).items():
        if value is None or name == "owners" or (name in FIELDS and name != "labels"):
            continue
        parts: list[Any] = [to_typed(value).get(key) for key in seeds]
        if all(torch.is_tensor(part) and part.shape[:1] == ids.shape[:1] for part, ids in zip(parts, seeds.values())):
            yield Field("y" if name == "labels" else name, None, GRAPH), torch.cat(parts)
        elif name == "labels":
            raise BadValueError("Each subgraph needs a label, so labels must have a row for each seed of each type.")
