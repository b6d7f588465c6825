"""Removing given edges from sampled layers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gbpipes.batch.links import typed_pairs
from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.batch.subgraph import CSCFormatBase, SampledSubgraph, as_requested, edge_index_of
from gbpipes.core.errors import BadTypeError, BadValueError, check_flag, describe, gb_warning
from gbpipes.core.types import (
    ID_DTYPES,
    Tensors,
    TypeName,
    as_id_vector,
    ends_of,
    from_typed,
    of_type,
    to_typed,
    type_name,
)
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.kernels import backend
from gbpipes.kernels.cpu.pairs import drop_links
from gbpipes.kernels.vectors import converted, ids_and_owners, with_owners
from gbpipes.padding.fields import replaced
from gbpipes.padding.following import followers
from gbpipes.sampling.reverse import reversed_pairs
from gbpipes.sampling.reverse_types import check_reverse_types, reverse_types, unreversed

Pairs = dict[TypeName, tuple[torch.Tensor, torch.Tensor]]

_PADDED = "Edges cannot be excluded once they are padded. Put pad_to_fixed_size after the exclusion."


def add_reverse_edges(edges: Any, reverse_etypes_mapping: Mapping[str, str] | None = None) -> Any:
    """``edges`` followed by their reverses, spelled as they were: (N, 2) or ``(sources, destinations)``.

    For a dict by type, each ``type: reverse`` of the mapping adds that type's flipped pairs under ``reverse``.

    >>> add_reverse_edges(torch.tensor([[0, 1], [2, 3]])).tolist()
    [[0, 1], [2, 3], [1, 0], [3, 2]]
    """
    both = _with_reverses(typed_pairs("edges", edges), _checked(reverse_etypes_mapping))
    as_tuples = any(isinstance(pairs, (tuple, list)) for pairs in to_typed(edges).values())
    return from_typed({key: ends if as_tuples else torch.stack(ends, 1) for key, ends in both.items()})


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
        if name in pairs and (reverse is not None or name is None):
            flipped, held = pairs[name][::-1], both.get(reverse)
            both[reverse] = (
                flipped if held is None else (torch.cat([held[0], flipped[0]]), torch.cat([held[1], flipped[1]]))
            )
    return both


def seed_edges(
    batch: MiniBatch, include_reverse: bool, mapping: Mapping[Any, Any] | None, known: Any, per_seed: bool
) -> Pairs:
    """The pairs that must not be among the batch's edges, whose types are ``known``.

    With ``per_seed``, both ends carry the number of the link whose subgraph must lack the pair (`with_owners`).
    """
    if "_real_rows" in vars(batch):
        raise BadValueError(_PADDED)
    if batch.node_pairs is None and batch.seeds is None:
        raise BadValueError("Excluding seed edges needs links as seeds, but the batch has no seeds.")
    include_reverse = check_flag("include_reverse_edges", include_reverse)
    if _checked(mapping) and not include_reverse:
        raise BadValueError("reverse_etypes_mapping has no effect unless include_reverse_edges=True. Pass that too.")
    pairs = typed_pairs("seeds", batch.seeds if batch.node_pairs is None else batch.node_pairs)
    if batch.node_pairs is None and batch.seeds_mask is not None:  # negatives drawn after sampling stay
        for key, rows in to_typed(batch.indexes).items():
            positive = rows == torch.arange(len(rows), device=rows.device)
            pairs[key] = pairs[key][0].long().where(positive, -1), pairs[key][1]
    if per_seed:
        rows = to_typed(batch.indexes) if batch.node_pairs is not None else {}  # old negatives go by their positive
        pairs = {key: (s[rows[key]], d[rows[key]]) if key in rows else (s, d) for key, (s, d) in pairs.items()}
        numbers = _link_numbers(pairs)
        pairs = {key: (with_owners(s, numbers[key]), with_owners(d, numbers[key])) for key, (s, d) in pairs.items()}
    if None not in pairs and None not in known:
        return _with_reverses(pairs, reverse_types(pairs, known, include_reverse, mapping))
    return _with_reverses(pairs, mapping or {}) if include_reverse and pairs else pairs


def _link_numbers(pairs: Pairs) -> Tensors:
    """Each link's number among those of all types."""
    firsts = itertools.accumulate((len(sources) for sources, _ in pairs.values()), initial=0)
    return {key: torch.arange(len(s), device=s.device) + first for (key, (s, _)), first in zip(pairs.items(), firsts)}


def _row_owners(batch: MiniBatch) -> Tensors:
    """For each of ``input_nodes``, the number of the link in whose subgraph it is, or -1 if it is cut off."""
    nodes, links = to_typed(batch.input_nodes), typed_pairs("compacted_seeds", batch.compacted_seeds)
    owners = {key: torch.full(ids.shape, -1, dtype=torch.int64, device=ids.device) for key, ids in nodes.items()}
    for key, numbers in _link_numbers(links).items():
        for node_type, rows in zip(ends_of(key), links[key]):
            owners[node_type].scatter_reduce_(0, rows.long(), numbers, "amax")
    for layer in reversed(batch.sampled_subgraphs):
        for key, csc in to_typed(layer.sampled_csc).items():
            (source, destination), (rows, columns) = ends_of(key), edge_index_of(csc)
            if len(rows):
                owners[source].scatter_reduce_(0, rows, owners[destination][columns], "amax")
    return owners


def banned_edges(graph: FusedCSCSamplingGraph, pairs: Pairs) -> torch.Tensor:
    """``pairs`` as `Filters.banned`, where only destinations carry owners. A type that the graph lacks has no edges."""
    schema, rows = graph._schema, []
    for name, (sources, destinations) in pairs.items():
        if name in schema.edges:
            edge_type = schema.edges[name]
            fused = ids_and_owners(sources.long(), torch.int64)[0] + schema.nodes[edge_type.source].first
            targets = destinations.long() + schema.nodes[edge_type.destination].first
            rows.append(torch.stack([torch.full_like(fused, edge_type.id), fused, targets], 1))
    return torch.cat(rows) if rows else torch.empty((0, 3), dtype=torch.int64)


def exclude_edges(layer: SampledSubgraph, edges: Any) -> SampledSubgraph:
    """`SampledSubgraph.exclude_edges`."""
    kept, removed = _without(layer, _as_int64(typed_pairs("edges", edges)))
    before, after = (MiniBatch._of(sampled_subgraphs=[own]) for own in (layer, kept))
    return _with_edge_attributes(before, after, [removed]).sampled_subgraphs[0]


def exclude_seed_edges(
    minibatch: MiniBatch,
    include_reverse_edges: bool = False,
    reverse_etypes_mapping: Mapping[str, str] | None = None,
    async_op: bool = False,
) -> MiniBatch:
    """Remove the seed links from every layer of a batch, in place, so that a model cannot read its answer there.

    Parallel edges go too, and so do their features and their rows in attributes of your own. Nothing is sampled in
    their place: for that, use the sampler's ``exclude_seed_edges`` option. Negatives are removed as well if they are
    rows of ``seeds`` that were drawn before sampling. In a disjoint or temporal batch, each link leaves its own
    subgraph only.

    Args:
        minibatch: A sampled link batch.
        include_reverse_edges: Also remove each link's reverse.
        reverse_etypes_mapping: On a typed graph, the reverse of each edge type, or ``None`` if it has none. By
            default it is where ``from_edges(..., undirected=True)`` puts the reverses.
        async_op: Leave objects in ``sampled_subgraphs`` whose ``wait()`` gives the layer.
    """
    batch = check_minibatch(minibatch, "exclude_seed_edges")
    if batch.sampled_subgraphs is None:
        raise BadValueError("exclude_seed_edges needs sampled layers. Put it after the subgraph sampler.")
    if any("visit_counts" in vars(layer) and layer.original_edge_ids is None for layer in batch.sampled_subgraphs):
        raise BadValueError(
            "These neighbours were found by walks that may have crossed the seed links. "
            "Pass exclude_seed_edges=True to the sampler instead."
        )
    known = edge_types_of(batch)
    pairs = _as_int64(seed_edges(batch, include_reverse_edges, reverse_etypes_mapping, known, batch._per_seed))
    if batch.sampled_subgraphs:
        check_reverse_types(reverse_etypes_mapping, known)
    owners = _row_owners(batch) if batch._per_seed else None
    layers, removals, features = [], [], list(batch.edge_features or ())
    for i, layer in enumerate(batch.sampled_subgraphs):
        kept, removed = _without(layer, reversed_pairs(pairs) if layer._out_edges else pairs, owners)
        layers.append(kept)
        removals.append(removed)
        if features:
            features[i] = {
                key: _delete(value, removed.get(key[0] if isinstance(key, tuple) else None), layer, key)
                for key, value in features[i].items()
            }
    result = _with_edge_attributes(batch, batch._with(sampled_subgraphs=layers), removals)
    result.sampled_subgraphs = [as_requested(layer, async_op) for layer in result.sampled_subgraphs]
    if features:
        result.edge_features = features
    return batch._become(result)


def edge_types_of(batch: MiniBatch) -> dict[TypeName, None]:
    """The edge types of a batch's layers, by the graph's names, as an ordered set."""
    return {
        unreversed(name) if layer._out_edges else name: None
        for layer in batch.sampled_subgraphs
        for name in to_typed(layer.sampled_csc)
    }


def _with_edge_attributes(before: MiniBatch, after: MiniBatch, removals: list[Tensors]) -> MiniBatch:
    """``after``, where the attributes that followed the edges of ``before`` have lost the removed ones' rows."""
    changes = {}
    for extra, axes in followers(before):
        along_edges = [int(axis.removeprefix("edges:")) for axis in axes if axis.startswith("edges")]
        if not along_edges or axes[0] == "seeds":
            continue
        removed = {key: found for key, found in removals[along_edges[0]].items() if key in extra.values and len(found)}
        if removed and any(axis.startswith("nodes") for axis in axes):
            gb_warning(
                f"The attribute {extra.name} has as many rows as there are edges, and as there are nodes. It is taken "
                f"to follow {axes[0]}. If it does not, set it after the edges are excluded."
            )
        if removed and axes[0].startswith("edges"):
            kept = {key: backend(found).delete_rows(extra.values[key], found) for key, found in removed.items()}
            changes[extra.path] = from_typed(extra.values | kept)
    return replaced(after, changes) if changes else after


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


def _as_int64(pairs: Pairs) -> Pairs:
    def widened(ids: torch.Tensor) -> torch.Tensor:
        return converted(as_id_vector("edges", ids), torch.int64)

    return {key: (widened(sources), widened(destinations)) for key, (sources, destinations) in pairs.items()}


def _without(layer: SampledSubgraph, pairs: Pairs, owners: Tensors | None = None) -> tuple[SampledSubgraph, Tensors]:
    """The layer without ``pairs``, and the positions that they had, by type. With ``owners``, pairs carry theirs."""
    if layer.edges_mask is not None:
        raise BadValueError(_PADDED)
    edges = dict(to_typed(layer.sampled_csc))
    if pairs and (None in pairs) != (None in edges):
        typed, untyped = ("layer", "edges") if None in pairs else ("edges", "layer")
        raise BadValueError(
            f"The layer and the edges must both be typed or both untyped, but only the {typed} is, not the {untyped}."
        )
    rows, columns = to_typed(layer.original_row_node_ids), to_typed(layer.original_column_node_ids)
    if owners is not None:
        rows, columns = (
            {key: with_owners(ids, owners[key][: len(ids)]) for key, ids in own.items()} for own in (rows, columns)
        )
    ids, removed = dict(to_typed(layer.original_edge_ids)), {}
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
    changes = {
        "sampled_csc": from_typed(edges),
        "original_edge_ids": from_typed(ids) if ids else layer.original_edge_ids,
    }
    if isinstance(getattr(type(layer), "sampled_csc", None), property):  # a user's subclass, with its own constructor
        ends = layer.original_column_node_ids, layer.original_row_node_ids
        return type(layer)(changes["sampled_csc"], *ends, changes["original_edge_ids"]), removed  # type: ignore[call-arg]
    return layer._with(**changes), removed


def _delete(values: torch.Tensor, positions: torch.Tensor | None, layer: SampledSubgraph, key: Any) -> torch.Tensor:
    if positions is None:
        return values
    edge_type, name = key if isinstance(key, tuple) else (None, key)
    count = to_typed(layer.sampled_csc)[edge_type].indices.shape[0]
    if values.shape[0] != count:
        raise BadValueError(f"{name} has {len(values)} rows for the layer's {count} edges{of_type(edge_type)}.")
    return backend(positions).delete_rows(values, positions)
