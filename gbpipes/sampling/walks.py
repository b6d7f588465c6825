"""Random walks, as hops of fanout 1 that are never compacted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gbpipes.core.errors import BadTypeError, BadValueError, check_fits_memory, describe
from gbpipes.core.keys import derive_key
from gbpipes.core.schema import EdgeType
from gbpipes.core.types import TypeName, type_name
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.kernels import backend
from gbpipes.kernels.rules import DrawOptions, Filters
from gbpipes.sampling.hop import Eligibility, sample_hop, with_every_type

Path = list[EdgeType]
"""The type of each step, in a graph that is read from destination to source."""


def parse_metapaths(graph: FusedCSCSamplingGraph, metapath: Any, outward: bool, closed: bool) -> dict[TypeName, Path]:
    """By the node type that they start from, the steps of one metapath or of a list of several.

    If ``outward`` they are steps in the reversed graph. A ``closed`` one must end on the type that it starts from.
    """
    schema = graph._schema
    if metapath is None and len(schema.edges) != 1:
        raise BadValueError(f"On a typed graph a walk needs a metapath: a list out of {list(schema.edges)}.")
    metapath = list(schema.edges) if metapath is None else metapath
    if isinstance(metapath, (str, Mapping)) or not isinstance(metapath, Sequence) or not metapath:
        raise BadTypeError(f"metapath must be a list of edge types, or a list of such, but is {describe(metapath)}.")
    paths: dict[TypeName, Path] = {}
    for names in metapath if all(isinstance(item, list) and item for item in metapath) else [metapath]:
        if not all(name is None or isinstance(name, (str, tuple)) for name in names):
            raise BadTypeError(f"A metapath must list edge types, but is {names}.")
        steps = [schema.edge_type(type_name(name)) for name in names]
        path = [e._replace(source=e.destination, destination=e.source) if outward else e for e in steps]
        for step, following in zip(path, path[1:] + path[:closed]):
            if step.source != following.destination:
                raise BadValueError(
                    f"In the metapath {names}, {step.name!r} arrives at {step.source!r}, but {following.name!r} "
                    f"leaves from {following.destination!r}. A metapath that repeats must end where it starts."
                )
        if paths.setdefault(path[0].destination, path) is not path:
            raise BadValueError(f"Two metapaths start from {path[0].destination!r}. Give one for each node type.")
    return paths


def random_walks(
    graph: FusedCSCSamplingGraph,
    starts: torch.Tensor,
    path: Path,
    shape: tuple[int, int],
    stride: int,
    stop_prob: float,
    key: int,
    filters: Filters | None,
) -> torch.Tensor:
    """(starts, walks, length): where each walk is after every ``stride`` steps, or -1 once it has ended.

    ``shape`` is (walks, length). Steps cycle through ``path``, and a walk stops with ``stop_prob`` after each stride.
    """
    count, (num_walks, length) = starts.shape[0], shape
    cells = max(count, 1) * num_walks * (length + 8)
    check_fits_memory(8 * cells, f"{count * num_walks:,} walks of length {length:,}", "Take fewer or shorter walks.")
    visits = starts.new_full((length, count * num_walks), -1)
    nodes, walkers = starts.repeat_interleave(num_walks), torch.arange(count * num_walks, device=starts.device)
    eligible, names = None if filters is None else Eligibility(filters), list(graph._schema.edges)
    stop_key = derive_key(key, "stop")
    for step in range(length * stride):
        if step and stop_prob and step % stride == 0:
            coins = backend(nodes).random_integers(stop_key, step, 2**53, nodes.shape[0], nodes.device)
            going = (coins >= int(stop_prob * 2**53)).nonzero()[:, 0]
            nodes, walkers = nodes[going], walkers[going]
        if not nodes.shape[0]:
            break
        relation = path[step % len(path)]
        frontier = with_every_type(graph, {relation.destination: nodes}, nodes.dtype)
        fanouts = tuple(int(i == relation.id) for i in range(len(names)))
        draw = DrawOptions(0, filters is not None, key, step)  # one weighted draw is cheaper with replacement
        picked = sample_hop(graph, frontier, fanouts, draw, eligible)[names[relation.id]]
        nodes = picked.sources
        if nodes.shape[0] < walkers.shape[0]:
            walkers = walkers[picked.indptr.diff() > 0]
        if (step + 1) % stride == 0:
            visits[step // stride].index_copy_(0, walkers, nodes)
    return visits.t().contiguous().view(count, num_walks, length)
