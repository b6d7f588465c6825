"""Removing edges from sampled layers, together with whatever follows those edges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from gbpipes.core.axes import name_of, unplaced
from gbpipes.core.errors import BadValueError, gb_warning
from gbpipes.core.sample import SEEDS, TIMESTAMP, Attribute, Edges, Layer, Path, Sample
from gbpipes.core.types import ID_DTYPES, Tensors, as_id_vector, ends_of, of_type, unreverse_type
from gbpipes.kernels import backend
from gbpipes.kernels.cpu.pairs import drop_links
from gbpipes.kernels.vectors import converted, with_owners
from gbpipes.sampling.reverse import reversed_pairs
from gbpipes.sampling.seed_edges import PADDED, ExclusionOptions, Pairs, link_numbers, seed_edges


def without_seed_edges(sample: Sample, options: ExclusionOptions) -> Sample:
    """``sample`` without its seed links in any layer."""
    layers = sample.layers
    if layers is None:
        raise BadValueError("exclude_seed_edges needs sampled layers. Put it after the subgraph sampler.")
    if any(layer.by_walks for layer in layers):
        raise BadValueError(
            "These neighbours were found by walks that may have crossed the seed links. "
            "Pass exclude_seed_edges=True to the sampler instead."
        )
    edge_types = {unreverse_type(name) if layer.outward else name: None for layer in layers for name in layer.edges}
    pairs = seed_edges(sample, options, edge_types, sample.per_seed)
    if layers:
        options.check_types(edge_types)
    by_layer = [reversed_pairs(pairs) if layer.outward else pairs for layer in layers]
    return without_edges(sample, by_layer, _row_owners(sample) if sample.per_seed else None)


def without_seed_edges_in_place(sample: Sample, include_reverse: bool) -> Sample | None:
    """`without_seed_edges` in the layers' own memory. It searches only the columns of seed nodes.

    The layers must be fresh from an untyped sampler that merges nodes. Returns ``None``, with nothing done, unless
    the seeds are links on the CPU whose ends were merged too.
    """
    links, layers = sample.compacted.ids.get(None), sample.layers
    if links is None or links.shape[1] != 2 or not links.is_cpu or not layers or not _ends_are_merged(sample):
        return None
    ids = None if layers[0].edge_ids is None else layers[0].edge_ids[None]
    if ids is not None and (ids.ndim != 1 or ids.dtype not in ID_DTYPES):
        return None
    ends, kept = links.numpy().ravel(), []
    for layer in layers:
        (indptr, indices), ids = layer.edges[None], None if layer.edge_ids is None else layer.edge_ids[None]
        indices, ids = drop_links(ends, include_reverse, indptr, indices, ids)
        kept.append(Layer({None: Edges(indptr, indices)}, None if ids is None else {None: ids}, *layer[2:]))
    return sample._replace(layers=tuple(kept))


def _ends_are_merged(sample: Sample) -> bool:
    """Whether each seed node has one column and no link is masked. With times, a node has a column for each link."""
    return TIMESTAMP not in sample.attributes and not sample.masks


def without_edges(sample: Sample, pairs: Sequence[Pairs], owners: Tensors | None = None) -> Sample:
    """``sample`` without the edges that ``pairs`` lists for each layer. With ``owners``, see `seed_edges`."""
    if sample.padding is not None:
        raise BadValueError(PADDED)
    layers, removed = [], {}
    for i, (layer, own) in enumerate(zip(sample.layers or (), pairs)):
        kept, removed[f"edges:{i}"] = _layer_without(layer, own, owners)
        layers.append(kept)
    attributes = dict(sample.attributes)
    for path, attribute in (attributes | _placed_on_edges(sample, removed)).items():
        if attribute.axis in removed:
            edges = (sample.layers or ())[int(attribute.axis.removeprefix("edges:"))].edges
            values = _without_rows(path[-1], attribute.values, edges, removed[attribute.axis])
            attributes[path] = attributes[path]._replace(values=values)
    return sample._replace(layers=tuple(layers), attributes=attributes)


def _placed_on_edges(sample: Sample, removed: Mapping[str, Tensors]) -> dict[Path, Attribute]:
    """The attributes of unknown axis that follow some layer's edges, to judge by their lengths."""
    placed = {}
    for path, attribute, axes in unplaced(sample):
        along = next((axis for axis in axes if axis in removed), None)
        if along is None or axes[0] == SEEDS or not any(len(removed[along].get(key, ())) for key in attribute.values):
            continue
        if any(axis.startswith("nodes") for axis in axes):
            gb_warning(
                f"The attribute {name_of(path)} has as many rows as there are edges, and as there are nodes. It is "
                f"taken to follow {axes[0]}. If it does not, set it after the edges are excluded."
            )
        placed[path] = attribute._replace(axis=axes[0])
    return placed


def _row_owners(sample: Sample) -> Tensors:
    """For each input node, the number of the link in whose subgraph it is, or -1 if it is cut off from all.

    A row that a positive shares with its negatives is the positive's, which comes first.
    """
    links = {key: sample.compacted.links(key).all_pairs() for key in sample.compacted.ids}
    owners = {key: torch.full_like(ids, -1, dtype=torch.int64) for key, ids in (sample.input_nodes or {}).items()}
    for key, numbers in link_numbers(links).items():
        for node_type, rows in zip(ends_of(key), links[key]):
            owners[node_type].scatter_reduce_(0, rows.long(), numbers, "amin", include_self=False)
    for layer in reversed(sample.layers or ()):
        for key, (indptr, indices) in layer.edges.items():
            source, destination = ends_of(key)
            if len(indices):
                columns = torch.repeat_interleave(indptr.diff().long(), output_size=len(indices))
                owners[source].scatter_reduce_(0, indices.long(), owners[destination][columns], "amax")
    return owners


def _layer_without(layer: Layer, pairs: Pairs, owners: Tensors | None) -> tuple[Layer, Tensors]:
    """The layer without ``pairs``, and the positions that they had, by edge type."""
    if pairs and (None in pairs) != (None in layer.edges):
        typed, untyped = ("layer", "edges") if None in pairs else ("edges", "layer")
        raise BadValueError(
            f"The layer and the edges must both be typed or both untyped, but only the {typed} is, not the {untyped}."
        )
    rows, columns = layer.rows or {}, layer.columns or {}
    if owners is not None:
        rows, columns = (
            {key: with_owners(ids, owners[key][: len(ids)]) for key, ids in own.items()} for own in (rows, columns)
        )
    edges, removed = dict(layer.edges), {}
    for name in edges.keys() & pairs.keys():
        source, destination = ends_of(name)
        indptr, indices = as_id_vector("indptr", edges[name].indptr), as_id_vector("indices", edges[name].indices)
        count, device = indptr.shape[0] - 1, indptr.device
        targets = columns.get(destination)
        targets = torch.arange(count, device=device) if targets is None else as_id_vector("The columns", targets)
        if targets.shape[0] != count:
            raise BadValueError(f"The layer has {len(targets)} column IDs for the {count} columns{of_type(name)}.")
        sources = None if rows.get(source) is None else as_id_vector("The rows", rows[source])
        listed = [converted(as_id_vector("edges", ends), torch.int64).to(device) for ends in pairs[name]]
        indptr, removed[name] = backend(indptr).find_edges(indptr, indices, sources, targets, *listed)
        edges[name] = Edges(indptr, backend(indices).delete_rows(indices, removed[name]))
    ids = layer.edge_ids and _without_rows("original_edge_ids", layer.edge_ids, layer.edges, removed)
    return layer._replace(edges=edges, edge_ids=ids), removed


def _without_rows(name: str, values: Tensors, edges: Mapping[str | None, Edges], removed: Tensors) -> Tensors:
    """``values``, which have a row for each of ``edges``, without the rows at the ``removed`` positions."""
    kept = dict(values)
    for key in values.keys() & removed.keys():
        count = edges[key].indices.shape[0]
        if values[key] is not None and values[key].shape[0] != count:
            raise BadValueError(f"{name} has {len(values[key])} rows for the layer's {count} edges{of_type(key)}.")
        if values[key] is not None:
            kept[key] = backend(removed[key]).delete_rows(values[key], removed[key])
    return kept
