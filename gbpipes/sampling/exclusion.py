"""Removing given edges from sampled layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gbpipes._errors import BadTypeError, BadValueError, UnknownNameError, check_flag, describe
from gbpipes._types import (
    ID_DTYPES,
    Tensors,
    TypeName,
    as_id_vector,
    by_type,
    ends_of,
    etype_str_to_tuple,
    of_type,
    restore,
    type_name,
)
from gbpipes.batch.links import typed_pairs
from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.batch.subgraph import CSCFormatBase, SampledSubgraph, as_requested
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.kernels import backend
from gbpipes.kernels.cpu.pairs import drop_links
from gbpipes.kernels.vectors import converted
from gbpipes.sampling.reverse import reversed_pairs

Pairs = dict[TypeName, tuple[torch.Tensor, torch.Tensor]]

_PADDED = "Edges cannot be excluded once they are padded. Put pad_to_fixed_size after the exclusion."


def add_reverse_edges(edges: Any, reverse_etypes_mapping: Mapping[str, str] | None = None) -> Any:
    """``edges`` followed by their reverses, spelled as they were: (N, 2) or ``(sources, destinations)``.

    For a dict by type, each ``type: reverse`` of the mapping adds that type's flipped pairs under ``reverse``.

    >>> add_reverse_edges(torch.tensor([[0, 1], [2, 3]])).tolist()
    [[0, 1], [2, 3], [1, 0], [3, 2]]
    """
    both = _with_reverses(typed_pairs("edges", edges), _checked(reverse_etypes_mapping))
    as_tuples = any(isinstance(pairs, (tuple, list)) for pairs in by_type(edges).values())
    return restore({key: ends if as_tuples else torch.stack(ends, 1) for key, ends in both.items()})


add_reverse_edges_2 = add_reverse_edges


def _checked(mapping: Any) -> Mapping[Any, Any] | None:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise BadTypeError(f"reverse_etypes_mapping must be a dict by edge type, but is {describe(mapping)}.")
    return mapping


def _with_reverses(pairs: Pairs, mapping: Mapping[Any, Any] | None) -> Pairs:
    if None in pairs:
        if mapping:
            raise BadValueError("reverse_etypes_mapping is for typed edges, but these have no types. Leave it out.")
        mapping = {None: None}
    elif mapping is None:
        raise BadTypeError(
            "Typed edges need reverse_etypes_mapping, a dict from each edge type to its reverse, such as "
            "{'a:to:b': 'b:rev_to:a'}, but it is None."
        )
    both = dict(pairs)
    for name, reverse in mapping.items():
        name, reverse = type_name(name), type_name(reverse)
        if name in pairs:
            flipped, held = pairs[name][::-1], both.get(reverse)
            both[reverse] = (
                flipped if held is None else (torch.cat([held[0], flipped[0]]), torch.cat([held[1], flipped[1]]))
            )
    return both


def seed_edges(batch: MiniBatch, include_reverse: bool, mapping: Mapping[Any, Any] | None) -> Pairs:
    """The pairs that must not be among the batch's edges."""
    if "_real_rows" in vars(batch):
        raise BadValueError(_PADDED)
    if batch.node_pairs is None and batch.seeds is None:
        raise BadValueError("Excluding seed edges needs links as seeds, but the batch has no seeds.")
    include_reverse = check_flag("include_reverse_edges", include_reverse)
    if _checked(mapping) and not include_reverse:
        raise BadValueError("reverse_etypes_mapping has no effect unless include_reverse_edges=True. Pass that too.")
    pairs = typed_pairs("seeds", batch.seeds if batch.node_pairs is None else batch.node_pairs)
    if batch.node_pairs is None and batch.seeds_mask is not None:  # negatives drawn after sampling stay
        positive = {key: labels == 1 for key, labels in by_type(batch.labels).items()}
        pairs = {key: (ends[0].long().where(positive[key], -1), ends[1]) for key, ends in pairs.items()}
    return _with_reverses(pairs, mapping) if include_reverse and pairs else pairs


def banned_edges(graph: FusedCSCSamplingGraph, pairs: Pairs) -> torch.Tensor:
    """``pairs`` as `Filters.banned`. Pairs of a type that the graph lacks are no edges of it."""
    schema, rows = graph._schema, []
    for name, (sources, destinations) in pairs.items():
        if name in schema.edges:
            edge_type = schema.edges[name]
            fused = sources.long() + schema.nodes[edge_type.source].first
            targets = destinations.long() + schema.nodes[edge_type.destination].first
            rows.append(torch.stack([torch.full_like(fused, edge_type.id), fused, targets], 1))
    return torch.cat(rows) if rows else torch.empty((0, 3), dtype=torch.int64)


def check_reverse_types(mapping: Mapping[Any, Any] | None, known: Any) -> None:
    """Refuse a reverse type that does not exist, since the edges that it was meant to remove would stay."""
    for name, reverse in (mapping or {}).items():
        name, reverse = type_name(name), type_name(reverse)
        if reverse not in known:
            raise UnknownNameError(f"reverse_etypes_mapping names {reverse!r}, but the edge types are {list(known)}.")
        if ends_of(name) != ends_of(reverse)[::-1]:
            raise BadValueError(f"{reverse!r} cannot be the reverse of {name!r}: their node types do not match.")


def exclude_edges(layer: SampledSubgraph, edges: Any) -> SampledSubgraph:
    """`SampledSubgraph.exclude_edges`."""
    return _without(layer, _as_int64(typed_pairs("edges", edges)))[0]


def exclude_seed_edges(
    minibatch: MiniBatch,
    include_reverse_edges: bool = False,
    reverse_etypes_mapping: Mapping[str, str] | None = None,
    async_op: bool = False,
) -> MiniBatch:
    """Remove the seed links from every layer of a batch, in place, so that a model cannot read its answer there.

    Parallel edges go too, and so do their features. Nothing is sampled in their place: for that, use the
    sampler's ``exclude_seed_edges`` option. Negatives are removed as well if they are rows of ``seeds`` that were
    drawn before sampling.

    Args:
        minibatch: A sampled link batch.
        include_reverse_edges: Also remove each link's reverse.
        reverse_etypes_mapping: On a typed graph, the reverse of each edge type.
        async_op: Leave objects in ``sampled_subgraphs`` whose ``wait()`` gives the layer.
    """
    batch = check_minibatch(minibatch, "exclude_seed_edges")
    if batch.sampled_subgraphs is None:
        raise BadValueError("exclude_seed_edges needs sampled layers. Put it after the subgraph sampler.")
    pairs = _as_int64(seed_edges(batch, include_reverse_edges, reverse_etypes_mapping))
    layers, features = [], list(batch.edge_features or ())
    for i, layer in enumerate(batch.sampled_subgraphs):
        if "visit_counts" in vars(layer):
            raise BadValueError(
                "These neighbours were found by walks that may have crossed the seed links. "
                "Pass exclude_seed_edges=True to the sampler instead."
            )
        names = by_type(layer.sampled_csc)
        check_reverse_types(reverse_etypes_mapping, [*map(_unreversed, names)] if layer._out_edges else names)
        kept, removed = _without(layer, reversed_pairs(pairs) if layer._out_edges else pairs)
        layers.append(as_requested(kept, async_op))
        if features:
            features[i] = {
                key: _delete(value, removed.get(key[0] if isinstance(key, tuple) else None), layer, key)
                for key, value in features[i].items()
            }
    batch.sampled_subgraphs = layers
    if features:
        batch.edge_features = features
    return batch


def drop_seed_links(batch: MiniBatch, include_reverse: bool) -> bool:
    """`exclude_seed_edges` in the layers' own memory, at the cost of the seeds' columns alone.

    The layers must be untyped, have one row for each node, and be seen by nobody yet. Returns ``False``, with
    nothing done, unless the batch is of plain links on the CPU.
    """
    fields, layers = vars(batch), batch.sampled_subgraphs
    if any(fields.get(name) is not None for name in ("timestamp", "seeds_mask", "edge_features")):
        return False
    ids = layers[0].original_edge_ids if layers else None
    if not batch.input_nodes.is_cpu or (ids is not None and (ids.ndim != 1 or ids.dtype not in ID_DTYPES)):
        return False
    if batch.node_pairs is not None:
        links = np.stack([ends.numpy() for ends in batch.compacted_node_pairs], 1)
    elif isinstance(seeds := fields.get("seeds"), torch.Tensor) and seeds.shape[1:] == (2,):
        links = batch.compacted_seeds.numpy()
    else:
        return False
    links = links.astype(np.int64).reshape(-1)
    for layer in layers:
        edges = layer.sampled_csc
        edges.indices, layer.original_edge_ids = drop_links(
            links, include_reverse, edges.indptr, edges.indices, layer.original_edge_ids
        )
    return True


def _unreversed(edge_type: TypeName) -> TypeName:
    """The graph's ``a:r:b``, which a layer of out-edges calls ``b:rev_r:a``."""
    if edge_type is None:
        return None
    destination, relation, source = etype_str_to_tuple(edge_type)
    return f"{source}:{relation.removeprefix('rev_')}:{destination}"


def _as_int64(pairs: Pairs) -> Pairs:
    def widened(ids: torch.Tensor) -> torch.Tensor:
        return converted(as_id_vector("edges", ids), torch.int64)

    return {key: (widened(sources), widened(destinations)) for key, (sources, destinations) in pairs.items()}


def _without(layer: SampledSubgraph, pairs: Pairs) -> tuple[SampledSubgraph, Tensors]:
    """The layer without ``pairs``, and the positions that they had, by type."""
    if layer.edges_mask is not None:
        raise BadValueError(_PADDED)
    edges = dict(by_type(layer.sampled_csc))
    if pairs and (None in pairs) != (None in edges):
        typed, untyped = ("layer", "edges") if None in pairs else ("edges", "layer")
        raise BadValueError(
            f"The layer and the edges must both be typed or both untyped, but only the {typed} is, not the {untyped}."
        )
    rows, columns = by_type(layer.original_row_node_ids), by_type(layer.original_column_node_ids)
    ids, removed = dict(by_type(layer.original_edge_ids)), {}
    for name in edges.keys() & pairs.keys():
        source, destination = ends_of(name)
        indptr, indices = as_id_vector("indptr", edges[name].indptr), as_id_vector("indices", edges[name].indices)
        count, device = indptr.shape[0] - 1, indptr.device
        targets = columns.get(destination)
        targets = torch.arange(count, device=device) if targets is None else as_id_vector("The columns", targets)
        if targets.shape[0] != count:
            raise BadValueError(f"The layer has {len(targets)} column IDs for the {count} columns{of_type(name)}.")
        sources = None if rows.get(source) is None else as_id_vector("The rows", rows[source])
        listed = (ends if ends.device == device else ends.to(device) for ends in pairs[name])
        indptr, removed[name] = backend(indptr).find_edges(indptr, indices, sources, targets, *listed)
        if ids.get(name) is not None:
            ids[name] = _delete(ids[name], removed[name], layer, (name, "original_edge_ids"))
        edges[name] = CSCFormatBase._of(indptr=indptr, indices=backend(indices).delete_rows(indices, removed[name]))
    changes = {"sampled_csc": restore(edges), "original_edge_ids": restore(ids) if ids else layer.original_edge_ids}
    if isinstance(getattr(type(layer), "sampled_csc", None), property):  # a user's subclass, with its own constructor
        ends = layer.original_column_node_ids, layer.original_row_node_ids
        return type(layer)(changes["sampled_csc"], *ends, changes["original_edge_ids"]), removed  # type: ignore[call-arg]
    return layer._with(**changes), removed


def _delete(values: torch.Tensor, positions: torch.Tensor | None, layer: SampledSubgraph, key: Any) -> torch.Tensor:
    if positions is None:
        return values
    edge_type, name = key if isinstance(key, tuple) else (None, key)
    count = by_type(layer.sampled_csc)[edge_type].indices.shape[0]
    if values.shape[0] != count:
        raise BadValueError(f"{name} has {len(values)} rows for the layer's {count} edges{of_type(edge_type)}.")
    return backend(positions).delete_rows(values, positions)
