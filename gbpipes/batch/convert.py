"""The conversion between the public `MiniBatch` and the internal `Sample`, which loses nothing.

This is where untyped values become dicts, and where the names of a batch's fields become its `Dialect`. A `Sample`
remembers the batch that it came from, and `to_minibatch` writes into a copy of that only what the steps have changed.
So subclasses, a user's other attributes and untouched tensors come out as they went in.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import CSCFormatBase, SampledSubgraph, SampledSubgraphImpl
from gbpipes.core.links import pair_ends
from gbpipes.core.record import replace, replace_at, unchecked
from gbpipes.core.sample import (
    EDGE_FEATURES,
    FEATURES,
    INPUT_NODES,
    LAYERS,
    NO_SEEDS,
    NODE_FEATURES,
    SEEDS,
    Attribute,
    Dialect,
    Edges,
    Fill,
    Layer,
    Padding,
    Path,
    Sample,
    Seeds,
)
from gbpipes.core.types import Tensors, TypeName, from_typed, of_type, to_typed

_FINAL = Dialect()
_SEED_NODES = Dialect(("seed_nodes", *_FINAL.fields[1:]), last_copy=True, positions_as_ids=False)
_NODE_PAIRS = _SEED_NODES._replace(
    fields=("node_pairs", *_FINAL.fields[1:]),
    compacted_fields=("compacted_node_pairs", *_FINAL.compacted_fields[1:]),
    split_pairs=True,
    negatives_beside=True,
)
_NOTHING = Sample(NO_SEEDS, {}, _FINAL)

COLUMN_FILLS = {"labels": Fill.LABEL, "indexes": Fill.PADDING_ROW, "timestamp": Fill.ZERO}
"""The attributes that follow the seeds by their names."""
_OTHER_FIELDS = frozenset({LAYERS, "input_nodes", *FEATURES, "seeds_mask", "input_nodes_mask", *COLUMN_FILLS})
_BOOKKEEPING = frozenset({"_padded_fields", "_real_rows", "_pad_values", "_attribute_axes", "_per_seed"})
_LAYER_IDS = "original_edge_ids", "original_row_node_ids", "original_column_node_ids"
_LAYER_FLAGS = "_ids_are_positions", "_out_edges", "_by_walks"
_EDGE_DATA = "edge_attributes", "edge_ages"
_LAYER_FIELDS = frozenset({"sampled_csc", *_LAYER_IDS, "edges_mask", "rows_mask", "columns_mask"})


def sample_of_columns(columns: dict[str, Tensors]) -> Sample:
    """The `Sample` of an item set's columns: ``seeds`` or ``seed_nodes``, and any of `COLUMN_FILLS`."""
    dialect, attributes = _FINAL if "seeds" in columns else _SEED_NODES, {}
    for name, values in columns.items():
        if name in COLUMN_FILLS:
            attributes[name,] = Attribute(values, SEEDS, COLUMN_FILLS[name])
    return Sample(Seeds(columns[dialect.fields[0]]), attributes, dialect)


def dialect_of(batch: MiniBatch) -> Dialect:
    """The dialect that the names of a batch's fields choose."""
    if batch.node_pairs is not None:
        return _NODE_PAIRS
    if batch.seed_nodes is None:
        return _FINAL
    return _SEED_NODES if vars(batch).get("seeds") is None else _SEED_NODES._replace(fields=_FINAL.fields)


def to_sample(batch: MiniBatch) -> Sample:
    """The internal form of ``batch``, which shares its tensors."""
    held, dialect = vars(batch), dialect_of(batch)
    layers = None if batch.sampled_subgraphs is None else tuple(map(to_layer, batch.sampled_subgraphs))
    attributes: dict[Path, Attribute] = {}
    masks = _read_masks(batch)
    sample = Sample(
        _read_seeds(held, dialect.fields, dialect),
        attributes,
        dialect,
        _read_seeds(held, dialect.compacted_fields, dialect),
        layers,
        None if batch.input_nodes is None else to_typed(batch.input_nodes),
        held.get("_per_seed", False),
        _read_features(batch, attributes),
        masks,
    )
    _read_attributes(batch, sample, attributes)
    if "_real_rows" in held or masks.keys() - {SEEDS}:
        padding = Padding(held.get("_padded_fields", ()), held.get("_real_rows"), dict(held.get("_pad_values", ())))
        sample = sample._replace(padding=padding)
    return sample._replace(origin=(batch, sample))


def to_minibatch(sample: Sample) -> MiniBatch:
    """The inverse of `to_sample`."""
    batch, given = sample.origin or (None, _NOTHING)
    held: dict[str, Any] = {} if batch is None else dict(vars(batch))
    if sample.seeds is not given.seeds:
        _write_seeds(held, sample.dialect.fields, sample.seeds, given.seeds, sample.dialect)
    if sample.compacted is not given.compacted:
        _write_seeds(held, sample.dialect.compacted_fields, sample.compacted, given.compacted, sample.dialect)
    if sample.layers is not None and sample.layers is not given.layers:
        is_new = given.layers is None and sample.padding is None
        held[LAYERS] = [*map(to_subgraph, sample.layers)] if is_new else _to_subgraphs(sample, given)
    if sample.input_nodes is not None and sample.input_nodes is not given.input_nodes:
        held["input_nodes"] = sample.input_nodes.get(None, sample.input_nodes)
    if sample.per_seed:
        held["_per_seed"] = True
    elif given.per_seed:
        del held["_per_seed"]
    if sample.attributes or given.attributes or sample.feature_fields or given.feature_fields:
        held = _with_attributes(held, sample, given)
    if sample.masks is not given.masks:
        for name, axis in (("seeds_mask", SEEDS), ("input_nodes_mask", INPUT_NODES)):
            if axis in sample.masks and (axis == SEEDS or sample.input_nodes is not None):
                held[name] = sample.masks[axis].get(None, sample.masks[axis])
    if sample.padding is not None and sample.padding is not given.padding:
        held["_padded_fields"], held["_real_rows"], values = sample.padding
        if values:
            held["_pad_values"] = tuple(values.items())
    return unchecked(MiniBatch if batch is None else type(batch), **held)


def to_layer(subgraph: Any) -> Layer:
    """The internal form of a `SampledSubgraph`. Any other object, such as an unfinished result, is carried along."""
    given, edges, parts = getattr(subgraph, "sampled_csc", None), {}, []
    for key, csc in given.items() if isinstance(given, dict) else () if given is None else [(None, given)]:
        edges[key] = Edges(csc.indptr, csc.indices)
    for name in _LAYER_IDS:
        ids = getattr(subgraph, name, None)
        parts.append(ids if ids is None or isinstance(ids, dict) else {None: ids})
    held = getattr(subgraph, "__dict__", {})
    by_walks = "_by_walks" in held or (parts[0] is None and "visit_counts" in held)  # as older pickles tell it
    return Layer(
        edges, parts[0], parts[1], parts[2], "_ids_are_positions" in held, "_out_edges" in held, by_walks, subgraph
    )


def to_subgraph(layer: Layer) -> Any:
    """The inverse of `to_layer`."""
    held: dict[str, Any] = {"sampled_csc": to_csc_formats(layer.edges)}
    if layer.columns is not None:
        held["original_column_node_ids"] = layer.columns.get(None, layer.columns)
    if layer.rows is not None:
        held["original_row_node_ids"] = layer.rows.get(None, layer.rows)
    if layer.edge_ids is not None:
        held["original_edge_ids"] = layer.edge_ids.get(None, layer.edge_ids)
    if layer.origin is None:
        if layer.ids_are_positions or layer.outward or layer.by_walks:
            flags = layer.ids_are_positions, layer.outward, layer.by_walks
            held |= {name: True for name, flag in zip(_LAYER_FLAGS, flags) if flag}
        return unchecked(SampledSubgraphImpl, **held)
    if isinstance(getattr(type(layer.origin), "sampled_csc", None), property):  # GraphBolt's way to subclass it
        return type(layer.origin)(held["sampled_csc"], *map(held.get, reversed(_LAYER_IDS)))
    return replace(layer.origin, **held)


def to_csc_formats(edges: Mapping[TypeName, Edges]) -> Any:
    """A `CSCFormatBase`, or a dict of them by edge type."""
    formats = {}
    for key, (indptr, indices) in edges.items():
        csc = formats[key] = object.__new__(CSCFormatBase)  # without its check, which would read the tensors
        csc.indptr, csc.indices = indptr, indices
    return formats.get(None, formats)


def _read_seeds(held: dict[str, Any], names: tuple[str, ...], dialect: Dialect) -> Seeds:
    if held.get(names[0]) is None:
        return NO_SEEDS
    ids = dict(to_typed(held[names[0]]))
    for key, given in ids.items():
        is_pair = isinstance(given, (tuple, list)) and len(given) == 2 and _has_rows(given[0])
        if is_pair or dialect.split_pairs:
            ids[key] = torch.stack(pair_ends(f"{names[0]}{of_type(key)}", given), 1)
    return Seeds(ids, to_typed(held.get(names[1])), to_typed(held.get(names[2])))


def _write_seeds(held: dict[str, Any], names: tuple[str, ...], seeds: Seeds, given: Seeds, dialect: Dialect) -> None:
    if seeds.ids is not given.ids:
        ids: Mapping[TypeName, Any] = seeds.ids
        if dialect.split_pairs and not any(map(torch.is_tensor, to_typed(held.get(names[0])).values())):
            ids = {key: tuple(end.contiguous() for end in pairs.unbind(1)) for key, pairs in ids.items()}
        held[names[0]] = ids.get(None, ids) if seeds is not NO_SEEDS else None
    for part in (1, 2):
        if (seeds[part] or given[part]) and seeds[part] is not given[part]:
            held[names[part]] = from_typed(seeds[part]) if seeds[part] else None


def _read_masks(batch: MiniBatch) -> dict[str, Tensors]:
    masks = {SEEDS: batch.seeds_mask, INPUT_NODES: batch.input_nodes_mask}
    for i, layer in enumerate(batch.sampled_subgraphs or ()):
        if getattr(layer, "edges_mask", None) is not None:
            masks |= {f"nodes:{i}": layer.rows_mask, f"edges:{i}": layer.edges_mask}
            masks[f"nodes:{i + 1}"] = layer.columns_mask
    return {axis: to_typed(mask) for axis, mask in masks.items() if mask is not None}


def _to_subgraphs(sample: Sample, given: Sample) -> list[Any]:
    subgraphs, masks, before = [], sample.masks, given.layers or ()
    for i, layer in enumerate(sample.layers or ()):
        if i < len(before) and layer is before[i]:
            subgraphs.append(layer.origin)
            continue
        subgraphs.append(subgraph := to_subgraph(layer))
        if sample.padding is not None:
            for name, axis in (
                ("edges_mask", f"edges:{i}"),
                ("rows_mask", f"nodes:{i}"),
                ("columns_mask", f"nodes:{i + 1}"),
            ):
                setattr(subgraph, name, masks[axis].get(None, masks[axis]))
    return subgraphs


def _read_features(batch: MiniBatch, attributes: dict[Path, Attribute]) -> tuple[str, ...]:
    """Add the features to ``attributes``, and return the fields that hold them.

    A value that a user has put in place of a dict, such as a bare tensor, gets the name ``None``.
    """
    groups: list[tuple[Path, str, Any]] = [((NODE_FEATURES,), INPUT_NODES, batch.node_features)]
    if isinstance(batch.edge_features, (list, tuple)):
        groups += [((EDGE_FEATURES, i), f"edges:{i}", features) for i, features in enumerate(batch.edge_features)]
    elif batch.edge_features is not None:
        attributes[EDGE_FEATURES, None, None] = Attribute({None: batch.edge_features}, "edges:0")
    for path, axis, features in groups:
        named = features if isinstance(features, Mapping) else {} if features is None else {None: features}
        for key, value in named.items():
            kind, name = key if isinstance(key, tuple) and len(key) == 2 and key[0] is not None else (None, key)
            attributes[(*path, kind, name)] = Attribute({kind: value}, axis)
    return tuple(name for name in FEATURES if getattr(batch, name) is not None)


def _read_attributes(batch: MiniBatch, sample: Sample, attributes: dict[Path, Attribute]) -> None:
    """Add labels, times and the tensors in every attribute that is not one of the batch's or a layer's fields."""
    held = vars(batch)
    found: list[tuple[Path, Any]] = []
    modelled = _OTHER_FIELDS.union(_BOOKKEEPING, sample.dialect.fields, sample.dialect.compacted_fields)
    for name, value in held.items():
        if name in COLUMN_FILLS and value is not None:
            attributes[name,] = Attribute(to_typed(value), SEEDS, COLUMN_FILLS[name])
        elif name not in modelled:
            found.append(((name,), value))
    for i, layer in enumerate(batch.sampled_subgraphs or ()):
        if isinstance(layer, SampledSubgraph):
            found += [((LAYERS, i, name), value) for name, value in vars(layer).items() if name not in _LAYER_FIELDS]
    if not found:
        return
    types: list[Any] = [sample.seeds.ids, sample.input_nodes or {}]
    types += [part or {} for layer in sample.layers or () for part in (layer.edges, layer.rows, layer.columns)]
    known = {name: (axis, Fill(fill)) for name, axis, fill in held.get("_attribute_axes", ())}
    for root, value in found:
        for path, values in _tensors_in(root, value, types):
            on_edges = path[0] == LAYERS and path[2] in _EDGE_DATA
            attributes[path] = Attribute(values, *((f"edges:{path[1]}",) if on_edges else known.get(path[0], ())))


def _tensors_in(path: Path, value: Any, types: list[Mapping[TypeName, Any]]) -> Iterator[tuple[Path, Tensors]]:
    """The tensors with rows in nested dicts, lists and tuples. A dict keyed by one axis's types is one attribute."""
    if _has_rows(value):
        yield path, {None: value}
    elif isinstance(value, dict):
        if value and all(map(_has_rows, value.values())) and any(value.keys() <= own.keys() for own in types):
            yield path, value
        else:
            for key, item in value.items():
                yield from _tensors_in((*path, key), item, types)
    elif isinstance(value, (list, tuple)):
        for i, item in enumerate(value):
            yield from _tensors_in((*path, i), item, types)


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _with_attributes(held: dict[str, Any], sample: Sample, given: Sample) -> dict[str, Any]:
    """``held`` with the attributes that changed, without those that were dropped, and with a note of known axes."""
    held.pop("_attribute_axes", None)
    replaced = sample.feature_fields is not given.feature_fields  # by a fetch or a sampler; other steps edit features
    for name in given.feature_fields if replaced else ():
        if name not in sample.feature_fields:
            held.pop(name, None)
    for path in given.attributes.keys() - sample.attributes.keys():
        if path[0] != LAYERS and path[0] not in FEATURES:
            held.pop(path[0], None)
    if replaced and NODE_FEATURES in sample.feature_fields:
        held[NODE_FEATURES] = {}
    if replaced and EDGE_FEATURES in sample.feature_fields:
        held[EDGE_FEATURES] = [{} for _ in sample.layers or held.get(EDGE_FEATURES) or ()]
    nested, axes = {}, {}
    for path, (values, axis, fill) in sample.attributes.items():
        name, before = path[0], given.attributes.get(path)
        if name in FEATURES:
            key = path[-1] if path[-2] is None else path[-2:]
            if replaced:
                (held[name] if name == NODE_FEATURES else held[name][path[1]])[key] = values[path[-2]]
            elif before is None or before.values is not values:
                nested[path[:-2] if key is None else (*path[:-2], key)] = values[path[-2]]
            continue
        if axis is not None and name != LAYERS and name not in COLUMN_FILLS:
            axes[name] = name, axis, fill.value
        if before is not None and before.values is values:
            continue
        if len(path) == 1:
            held[name] = values.get(None, values)
        else:
            nested[path] = from_typed(values)
    if axes:
        held["_attribute_axes"] = tuple(sorted(axes.values()))
    return replace_at(held, nested) if nested else held
