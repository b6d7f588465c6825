"""Seeded splits into training, validation and test sets."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, check_fits_memory, check_flag, check_int, describe
from gbpipes.core.keys import derive_key
from gbpipes.core.schema import EdgeType
from gbpipes.core.types import ORIGINAL_EDGE_ID, TypeName, as_id_vector, as_tensor, reverse_type, type_name
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of, from_parts
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.random import permutation
from gbpipes.storage.mapping import keep_mapped

DEFAULT_FRACTIONS = (0.8, 0.1, 0.1)


class Split(NamedTuple):
    """Three disjoint parts that together hold everything."""

    train: Any
    validation: Any
    test: Any


class EdgeSplit(NamedTuple):
    """What `split_edges` returns. The parts are (n, 2) tensors of sources and destinations, ready to be seeds."""

    graph: FusedCSCSamplingGraph
    """The graph without the validation and test pairs, in either direction."""
    train: torch.Tensor
    validation: torch.Tensor
    test: torch.Tensor
    edge_ids: Split
    """The original ID of an edge of each pair, with which to look up its rating or label. If the graph has no
    ``ORIGINAL_EDGE_ID``, it is the edge's position in the ``indices`` of the graph that was split."""


def split_nodes(
    nodes: Any,
    fractions: Sequence[float] = DEFAULT_FRACTIONS,
    *,
    labels: Any = None,
    stratify: bool = False,
    seed: int = 0,
) -> Split:
    """Split nodes at random into sorted tensors of IDs. The same seed always gives the same split.

    Args:
        nodes: A count, distinct IDs, or a dict of either by type, which gives dicts.
        fractions: The fractions for training, validation and testing, which add up to 1.
        labels: The labels of all nodes, by ID. Nodes whose label is a negative class or NaN are left out.
        stratify: Split each class in these fractions. The seed decides which way a fraction of a node is rounded.
        seed: The random seed. No global generator is used.

    >>> [len(part) for part in split_nodes(10, (0.6, 0.2, 0.2))]
    [6, 2, 2]
    """
    shares, seed, stratify = checked_fractions(fractions), check_int("seed", seed), check_flag("stratify", stratify)
    if not isinstance(nodes, Mapping):
        return _split_nodes(nodes, shares, labels, stratify, derive_key(seed, "nodes"))
    if labels is not None and not (isinstance(labels, Mapping) and labels.keys() >= nodes.keys()):
        raise BadValueError(f"labels must be a dict with the types {list(nodes)}, but is {describe(labels)}.")
    splits = {
        name: _split_nodes(ids, shares, labels and labels[name], stratify, derive_key(seed, "nodes", name))
        for name, ids in nodes.items()
    }
    return Split(*({name: split[i] for name, split in splits.items()} for i in range(3)))


def has_label(labels: torch.Tensor) -> torch.Tensor:
    """A boolean (N,) mask of the labelled rows: those that are neither a negative class nor all NaN."""
    known = ~labels.isnan() if labels.is_floating_point() else labels >= 0
    return known if known.ndim == 1 else known.flatten(1).any(1)


def checked_fractions(fractions: Any) -> list[float]:
    """The three fractions of a split, checked to be non-negative and to add up to 1."""
    try:
        shares = [float(share) for share in fractions]
    except (TypeError, ValueError):
        shares = []
    if len(shares) != 3 or min(shares) < 0 or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise BadValueError(f"A split must be three shares that add up to 1, such as (0.8, 0.1, 0.1), not {fractions}.")
    return shares


def _split_nodes(nodes: Any, shares: list[float], labels: Any, stratify: bool, key: int) -> Split:
    if isinstance(nodes, (int, np.integer)):
        count = check_int("The number of nodes", nodes, 0)
        check_fits_memory(32 * count, f"Splitting {count:,} nodes", "Pass the IDs of the labelled nodes instead.")
        ids = torch.arange(count, device="cpu")
    else:
        given = as_id_vector("nodes", nodes).cpu()
        ids = given.unique()
        if len(ids) != len(given):
            raise BadValueError("nodes has an ID more than once, which could land in two parts. Pass nodes.unique().")
        if len(ids) and ids[0] < 0:
            raise BadValueError(f"nodes must be IDs from 0, but has {int(ids[0])}. Leave it out.")
    classes = np.zeros(len(ids), np.int64)
    if labels is not None:
        table = as_tensor("labels", keep_mapped(labels)).cpu()
        if table.ndim == 0:
            raise BadValueError(f"labels must have a row for each node, but is {describe(labels)}.")
        own = cpu.take_rows(table, ids, "Node")
        ids, own = ids[has_label(own)], own[has_label(own)]
        classes = classes[: len(ids)]
    if stratify:
        if labels is None or own.is_floating_point() or own.numel() != len(own):
            raise BadValueError(f"stratify needs labels with one class for each node, but they are {describe(labels)}.")
        classes = own.reshape(-1).numpy()
    parts = _deal(classes, shares, key)
    buffers.release_idle()
    return Split(*(ids[torch.from_numpy(parts == part)] for part in range(3)))


def _deal(classes: Array, shares: list[float], key: int) -> Array:
    """Each item's split: 0 for training, 1 for validation or 2 for testing.

    The totals are exact. Each class gets its fractions on average, and to within an item or two.
    """
    order, sizes = permutation(key, len(classes)).numpy(), np.array([len(classes)], np.int64)
    if len(classes) and classes.min() != classes.max():
        order = order[np.argsort(classes[order], kind="stable")]
        sizes = np.unique(classes[order], return_counts=True)[1].astype(np.int64)
    first_cut, second_cut = (min(round(share * len(order)), len(order)) for share in (shares[0], sum(shares[:2])))
    train = _apportion(first_cut, sizes, derive_key(key, "train"))
    validation = _apportion(second_cut - first_cut, sizes - train, derive_key(key, "validation"))
    counts = np.stack([train, validation, sizes - train - validation], 1)
    parts = np.empty(len(order), np.int8)
    parts[order] = np.repeat(np.tile(np.arange(3, dtype=np.int8), len(sizes)), counts.reshape(-1))
    return parts


def _apportion(total: int, sizes: Array, key: int) -> Array:
    """Whole numbers that add up to ``total``, each a size's proportion of it rounded up or down without bias.

    This is systematic sampling: the sizes are laid end to end in random order, under evenly spaced marks that
    start at a random place.
    """
    whole, order = max(int(sizes.sum()), 1), permutation(key, len(sizes)).numpy()
    marks = (np.cumsum(sizes[order]) * total + derive_key(key) % whole) // whole
    counts = np.empty_like(sizes)
    counts[order] = np.diff(marks, prepend=0)
    return counts


def split_edges(
    graph: FusedCSCSamplingGraph,
    fractions: Sequence[float] = DEFAULT_FRACTIONS,
    *,
    edge_type: Any = None,
    reverse_types: Sequence[Any] | None = None,
    seed: int = 0,
) -> EdgeSplit:
    """Hold out pairs of nodes for link prediction, and remove every edge that would give them away.

    What is split are distinct pairs: repeated edges, and an edge and its reverse, count once and stay together.
    The new graph keeps its attributes and original edge IDs. It still has the training pairs, so use
    ``exclude_seed_edges`` when training on them.

    Args:
        graph: A graph on the CPU, which is left as it is.
        fractions: The fractions for training, validation and testing, which add up to 1.
        edge_type: The type to split, in a graph with several.
        reverse_types: The types that hold its reverses. By default its ``rev_`` twin, or else every type that runs
            the other way. Between nodes of one type, a type always holds its own reverses.
        seed: The random seed. No global generator is used.

    >>> import gbpipes as gb
    >>> split = split_edges(gb.from_edges(([0, 1, 2, 3], [1, 2, 3, 0]), undirected=True), (0.5, 0.25, 0.25))
    >>> split.graph.num_edges, len(split.train), len(split.test)
    (4, 2, 1)
    """
    shares, schema = checked_fractions(fractions), csc_of(graph).schema
    if not graph.indices.is_cpu:
        raise BadValueError(
            f"split_edges needs a graph on the CPU, not on {graph.indices.device}. Use graph.to('cpu')."
        )
    if not isinstance(edge_type, str | tuple | None):
        raise BadTypeError(f"edge_type must be such as 'user:rates:item', but is {describe(edge_type)}.")
    if edge_type is None and len(schema.edges) > 1:
        raise BadValueError(f"The graph has the edge types {list(schema.edges)}. Choose one with edge_type=.")
    relation = schema.edge_type(next(iter(schema.edges), None) if edge_type is None else type_name(edge_type))
    count = graph.total_num_nodes
    if count >= 2**32:
        raise BadValueError(f"split_edges handles up to 2**32 nodes, but the graph has {count:,}.")
    indptr = graph.csc_indptr.numpy()
    sources, targets = graph.indices.numpy(), np.repeat(np.arange(count), np.diff(indptr))

    def edges_of(kind: EdgeType) -> Array:
        types = graph.type_per_edge
        return np.arange(len(sources)) if types is None else np.flatnonzero(types.numpy() == kind.id)

    def pairs_at(edges: Array) -> Array:
        """One integer for each unordered pair of nodes, which are numbered over all types."""
        ends = sources[edges].astype(np.uint64), targets[edges].astype(np.uint64)
        return np.minimum(*ends) * np.uint64(count) + np.maximum(*ends)

    key = derive_key(check_int("seed", seed), "edges")
    edges = edges_of(relation)
    edges = edges[permutation(key, len(edges)).numpy()]  # so that a pair is as likely to be given in either direction
    pairs, firsts = np.unique(pairs_at(edges), return_index=True)
    parts = _deal(np.zeros(len(pairs), np.int8), shares, derive_key(key))
    kept = np.ones(len(sources), bool)
    for kind in {relation, *_reverses(relation, graph, reverse_types)}:
        candidates = edges_of(kind)
        kept[candidates[np.isin(pairs_at(candidates), pairs[parts > 0])]] = False

    attributes = {
        ORIGINAL_EDGE_ID: torch.arange(len(sources), dtype=graph.csc_indptr.dtype),
        **(graph.edge_attributes or {}),
    }
    original_ids, rows = attributes[ORIGINAL_EDGE_ID], torch.from_numpy(np.flatnonzero(kept))
    if csc_of(graph).ids_are_positions:
        del attributes[ORIGINAL_EDGE_ID]  # positions, which would fetch the features of other edges
    remaining = csc_of(graph).parts._replace(
        csc_indptr=torch.from_numpy(np.concatenate([[0], np.cumsum(kept)])[indptr].astype(indptr.dtype)),
        indices=cpu.take_rows(graph.indices, rows),
        type_per_edge=None if graph.type_per_edge is None else cpu.take_rows(graph.type_per_edge, rows),
        edge_attributes={name: cpu.take_rows(values, rows) for name, values in attributes.items()},
    )
    chosen = [edges[firsts[parts == part]] for part in range(3)]
    offsets = [schema.nodes[relation.source].first, schema.nodes[relation.destination].first]
    seeds = [
        torch.from_numpy((np.stack([sources[at], targets[at]], 1) - offsets).astype(sources.dtype)) for at in chosen
    ]
    edge_ids = Split(*(cpu.take_rows(original_ids, torch.from_numpy(at)) for at in chosen))
    buffers.release_idle()
    return EdgeSplit(from_parts(remaining), seeds[0], seeds[1], seeds[2], edge_ids)


def _reverses(relation: EdgeType, graph: FusedCSCSamplingGraph, stated: Any) -> list[EdgeType]:
    schema = csc_of(graph).schema
    opposite = [kind for kind in schema.edges_from[relation.destination] if kind.destination == relation.source]
    if stated is not None:
        one = isinstance(stated, str) or (isinstance(stated, tuple) and ":" not in str(stated[:1]))
        if not one and not (isinstance(stated, (list, tuple)) and all(isinstance(s, (str, tuple)) for s in stated)):
            raise BadTypeError(f"reverse_types must be a list of edge types, but is {describe(stated)}.")
        kinds = [schema.edge_type(type_name(name)) for name in ([stated] if one else stated)]
        for kind in kinds:
            if kind not in opposite:
                raise BadValueError(f"{kind.name!r} cannot hold reverses of {relation.name!r}: check its node types.")
        return kinds
    return [kind for kind in opposite if _are_twins(relation.name, kind.name)] or opposite


def _are_twins(name: TypeName, other: TypeName) -> bool:
    return name is not None and other is not None and (reverse_type(name) == other or reverse_type(other) == name)
