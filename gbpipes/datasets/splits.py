"""Splits into training, validation and test sets, at random or by time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    check_fits_memory,
    check_flag,
    check_int,
    describe,
    gb_warning,
)
from gbpipes.core.keys import derive_key
from gbpipes.core.types import TypeName, as_id_vector, as_tensor, type_name
from gbpipes.datasets.edge_splits import Links
from gbpipes.datasets.time_splits import are_known, cut, node_times, parts_at
from gbpipes.graph.fused import FusedCSCSamplingGraph, check_graph, csc_of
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


class TimeSplit(Split):
    """What `split_nodes` returns for a split by time. It unpacks into the three parts."""

    times: Split
    """The time of each node of each part."""
    cutoffs: tuple[Any, Any]
    """The times at which validation and test start."""


class _EdgeSplit(NamedTuple):
    graph: FusedCSCSamplingGraph
    """The graph for training and validation: without the validation and test links, and their reverses."""
    train: torch.Tensor
    validation: torch.Tensor
    test: torch.Tensor
    edge_ids: Split
    """The original ID of an edge of each link, with which to look up its rating or label. If the graph has no
    ``ORIGINAL_EDGE_ID``, it is the edge's position in the ``indices`` of the graph that was split."""


class EdgeSplit(_EdgeSplit):
    """What `split_edges` returns. The parts are (n, 2) tensors of sources and destinations, ready to be seeds.

    It unpacks into ``graph, train, validation, test, edge_ids``.
    """

    test_graph: FusedCSCSamplingGraph
    """The graph for testing: ``graph``, or with ``test_sees_validation`` one that has the validation links too."""
    new_ends: Split
    """For each part, an (n, 2) mask of the ends that have no link of this type in the graph for that part."""
    times: Split | None = None
    """In a split by time, the time of each link of each part."""
    cutoffs: tuple[Any, Any] | None = None
    """In a split by time, the times at which validation and test start."""

    @property
    def num_new(self) -> Split:
        """For each part, the number of links with a new end, about which a model has seen no link."""
        return Split(*(int(mask.any(1).sum()) for mask in self.new_ends))


def split_nodes(
    nodes: Any,
    fractions: Sequence[float] = DEFAULT_FRACTIONS,
    *,
    labels: Any = None,
    stratify: bool = False,
    seed: int = 0,
    time: Any = None,
    at: Sequence[Any] | None = None,
    graph: FusedCSCSamplingGraph | None = None,
) -> Split:
    """Split nodes into sorted tensors of IDs, at random or by time. The same seed always gives the same split.

    In a split by time, nodes with equal times stay together, and all types are cut at the same two times. The
    result then also has each part's ``times``, and those two ``cutoffs``.

    Args:
        nodes: A count, distinct IDs, or a dict of either by type, which gives dicts.
        fractions: The fractions for training, validation and testing, which add up to 1.
        labels: The labels of all nodes, by ID. Nodes whose label is a negative class or NaN are left out.
        stratify: Split each class in these fractions. The seed decides which way a fraction of a node is rounded.
        seed: The random seed. No global generator is used.
        time: Split by these times: numbers or dates for all nodes, by ID (a dict by type, if ``nodes`` is), or the
            name of a node attribute of ``graph``.
        at: In place of ``fractions``, the times at which validation and test start: numbers, dates or ISO 8601 text.
        graph: The graph that has the attribute ``time``.

    >>> [len(part) for part in split_nodes(10, (0.6, 0.2, 0.2))]
    [6, 2, 2]
    >>> split = split_nodes(4, time=[2003, 2001, 2002, 2001], at=(2002, 2003))
    >>> split.train.tolist(), split.times.test.tolist()
    ([1, 3], [2003])
    """
    shares, seed, stratify = _shares(fractions, time, at), check_int("seed", seed), check_flag("stratify", stratify)
    typed = isinstance(nodes, Mapping)
    if typed and labels is not None and not (isinstance(labels, Mapping) and labels.keys() >= nodes.keys()):
        raise BadValueError(f"labels must be a dict with the types {list(nodes)}, but is {describe(labels)}.")
    if graph is not None and not isinstance(time, str):
        raise BadValueError(f"graph is for a time that names one of its node attributes, but time is {describe(time)}.")
    if time is not None and stratify:
        raise BadValueError("A split by time cannot be stratified. Leave out stratify, or time.")
    if time is not None and seed:
        gb_warning(f"seed is {seed}, but a split of nodes by time is the same for every seed.")
    chosen: dict[Any, tuple[torch.Tensor, torch.Tensor | None]] = {
        name: _labelled(ids, labels[name] if typed and labels is not None else labels)
        for name, ids in (nodes if typed else {None: nodes}).items()
    }

    def joined(parts: dict[TypeName, Sequence[Any]]) -> Sequence[Any]:
        return [{name: own[i] for name, own in parts.items()} for i in range(3)] if typed else parts[None]

    ids: dict[TypeName, Sequence[Any]] = {}
    if time is None:
        for name, (own, classes) in chosen.items():
            key = derive_key(seed, "nodes", name) if typed else derive_key(seed, "nodes")
            parts = _deal(_classes(classes) if stratify else np.zeros(len(own), np.int64), shares, key)
            ids[name] = [own[torch.from_numpy(parts == part)] for part in range(3)]
        buffers.release_idle()
        return Split(*joined(ids))

    given = node_times(time, graph, {name: own for name, (own, _) in chosen.items()})
    every = np.concatenate([np.zeros(0, np.int64), *given.values.values()])
    cutoffs = cut(every[are_known(every, "nodes")], shares, at, given.unit)
    times: dict[TypeName, Sequence[Any]] = {}
    for name, values in given.values.items():
        parts = parts_at(values, cutoffs)
        ids[name] = [chosen[name][0][torch.from_numpy(parts == part)] for part in range(3)]
        times[name] = [given.as_given(values[parts == part]) for part in range(3)]
    split = TimeSplit(*joined(ids))
    split.times, split.cutoffs = Split(*joined(times)), given.cutoffs_as_given(cutoffs)
    buffers.release_idle()
    return split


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


def _shares(fractions: Any, time: Any, at: Any) -> list[float]:
    if at is not None and time is None:
        raise BadValueError("at is for a split by time. Name the times with time=.")
    if at is not None and fractions is not DEFAULT_FRACTIONS:
        raise BadValueError(f"Got both the fractions {fractions} and the times at={at}. Leave out one.")
    return checked_fractions(fractions)


def _labelled(nodes: Any, labels: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The sorted IDs of those ``nodes`` that have a label, and their labels. Without labels, all of them."""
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
    if labels is None:
        return ids, None
    table = as_tensor("labels", keep_mapped(labels)).cpu()
    if table.ndim == 0:
        raise BadValueError(f"labels must have a row for each node, but is {describe(labels)}.")
    own = cpu.take_rows(table, ids, "Node")
    return ids[has_label(own)], own[has_label(own)]


def _classes(labels: torch.Tensor | None) -> Array:
    if labels is None or labels.is_floating_point() or labels.numel() != len(labels):
        raise BadValueError(f"stratify needs labels with one class for each node, but they are {describe(labels)}.")
    return labels.reshape(-1).numpy()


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
    time: str | None = None,
    at: Sequence[Any] | None = None,
    directed: bool = False,
    test_sees_validation: bool = False,
) -> EdgeSplit:
    """Hold out links for link prediction, at random or by time, and remove every edge that would give them away.

    At random, what is split are distinct pairs: repeated edges, and an edge and its reverse, count once and stay
    together. By time, each edge is a link, and those with equal times stay together. The parts are then in time
    order, and the new graph has no edge of any type from the start of validation on.

    The new graph keeps its nodes, attributes and original edge IDs. It still has the training links, so train on
    them with ``exclude_seed_edges`` or a temporal sampler.

    Args:
        graph: A graph on the CPU, which is left as it is.
        fractions: The fractions for training, validation and testing, which add up to 1.
        edge_type: The type to split, in a graph with several.
        reverse_types: The types that hold its reverses. By default its ``rev_`` twin, or else every type that runs
            the other way. Between nodes of one type, a type holds its own reverses unless ``directed``.
        seed: The random seed. No global generator is used. By time, it only decides which way round a link is given
            that the graph holds both ways.
        time: Split by this edge attribute or, for types that lack it, by this node attribute of an edge's later end.
        at: In place of ``fractions``, the times at which validation and test start: numbers, dates or ISO 8601 text.
        directed: Between nodes of one type, a → b and b → a are different links.
        test_sees_validation: Give the result's ``test_graph`` the validation links too.

    >>> import gbpipes as gb
    >>> split = split_edges(gb.from_edges(([0, 1, 2, 3], [1, 2, 3, 0]), undirected=True), (0.5, 0.25, 0.25))
    >>> split.graph.num_edges, len(split.train), len(split.test)
    (4, 2, 1)
    >>> graph = gb.from_edges(([0, 1, 2], [1, 0, 0]), edge_attributes={"year": [2001, 2002, 2003]})
    >>> split = split_edges(graph, time="year", at=(2002, 2003))
    >>> split.test.tolist(), split.times.test.tolist(), split.num_new.test
    ([[2, 0]], [2003], 1)
    """
    shares, csc = _shares(fractions, time, at), csc_of(check_graph(graph))
    if not graph.indices.is_cpu:
        raise BadValueError(
            f"split_edges needs a graph on the CPU, not on {graph.indices.device}. Use graph.to('cpu')."
        )
    if not isinstance(edge_type, str | tuple | None):
        raise BadTypeError(f"edge_type must be such as 'user:rates:item', but is {describe(edge_type)}.")
    if not isinstance(time, str | None):
        raise BadTypeError(f"time must be the name of an edge or node attribute, but is {describe(time)}.")
    if edge_type is None and len(csc.schema.edges) > 1:
        raise BadValueError(f"The graph has the edge types {list(csc.schema.edges)}. Choose one with edge_type=.")
    relation = csc.schema.edge_type(next(iter(csc.schema.edges), None) if edge_type is None else type_name(edge_type))
    if graph.total_num_nodes >= 2**32:
        raise BadValueError(f"split_edges handles up to 2**32 nodes, but the graph has {graph.total_num_nodes:,}.")
    links = Links(csc, relation, reverse_types, check_flag("directed", directed))
    key = derive_key(check_int("seed", seed), "edges")
    first_hidden = (1, 2) if check_flag("test_sees_validation", test_sees_validation) else (1,)  # part, in each graph

    if time is None:
        edges = links.shuffled(key)
        pairs, firsts = np.unique(links.pairs_at(edges), return_index=True)
        edges, parts = edges[firsts], _deal(np.zeros(len(pairs), np.int8), shares, derive_key(key))
        graphs = [links.graph_with(links.others_than(pairs[parts >= part])) for part in first_hidden]
    else:
        times, timed, unit = links.times(time)
        edges = links.events(times, key)
        cutoffs = cut(times[edges][are_known(times[edges], "links")], shares, at, unit)
        parts = parts_at(times[edges], cutoffs)
        graphs = [links.graph_with(~timed | (times < cutoffs[part - 1])) for part in first_hidden]

    chosen = [edges[parts == part] for part in range(3)]
    edge_ids = Split(*(cpu.take_rows(links.ids, torch.from_numpy(own)) for own in chosen))
    split = EdgeSplit(graphs[0], links.seeds(chosen[0]), links.seeds(chosen[1]), links.seeds(chosen[2]), edge_ids)
    split.test_graph = graphs[-1]
    split.new_ends = Split(
        torch.zeros(split.train.shape, dtype=torch.bool, device="cpu"),
        links.new_ends(chosen[1], chosen[:1]),
        links.new_ends(chosen[2], chosen[: first_hidden[-1]]),
    )
    if time is not None:
        split.times, split.cutoffs = Split(*(torch.from_numpy(times[own]) for own in chosen)), cutoffs
    buffers.release_idle()
    return split
