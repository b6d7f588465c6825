"""Single hops in graph IDs, for the graph's own sampling methods."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch

from gbpipes.batch.convert import to_subgraph
from gbpipes.batch.subgraph import SampledSubgraphImpl
from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadValueError, check_flag, describe
from gbpipes.core.keys import derive_key, fresh_key
from gbpipes.core.sample import Edges, Layer
from gbpipes.core.types import Tensors, TypeName, as_id_vector, as_ids, of_type, to_typed
from gbpipes.kernels import backend
from gbpipes.kernels.rules import DrawOptions, Filters
from gbpipes.sampling.hop import (
    Eligibility,
    edge_ids_at,
    node_ids,
    parse_fanouts,
    sample_hop,
    with_every_type,
)
from gbpipes.sampling.times import Clock, Times, checked_times

_PLAIN_NUMBERS = Clock()


def sample_once(
    csc: Csc,
    seeds: Any,
    fanouts: Any,
    draw: DrawOptions,
    filters: Filters | None = None,
    times: Any = None,
    windows: Any = None,
    clock: Clock = _PLAIN_NUMBERS,
    inclusive: bool = False,
) -> SampledSubgraphImpl:
    """One hop from ``seeds``, which have ``times`` and ``windows`` of the same form if the filters need them."""
    if seeds is None:
        raise BadValueError("There are no seeds to sample from. Pass a tensor of node IDs, or a dict of them by type.")
    given = {key: as_id_vector(f"Seeds{of_type(key)}", ids) for key, ids in to_typed(seeds).items()}
    limits: list[Tensors | None] = [None, None]
    if times is not None:
        limits = _limits(given, times, windows, clock, inclusive)
    if csc.schema.typed and None in given:
        given, *limits = _unfuse(csc, given[None], limits)
    frontier = {key: node_ids(csc, key, ids) for key, ids in given.items()}
    dtype = torch.float64 if clock.floats else torch.int64
    before, after = (None if values is None else with_every_type(csc, values, dtype) for values in limits)
    eligible = None if filters is None else Eligibility(filters, before, after)
    frontier = with_every_type(csc, frontier, csc.indices.dtype)
    picked = sample_hop(csc, frontier, parse_fanouts(csc, fanouts), draw, eligible).edges
    edges = {name: Edges(own.indptr, own.sources) for name, own in picked.items()}
    ids = edge_ids_at(csc, {name: own.positions for name, own in picked.items()})
    return to_subgraph(Layer(edges, ids, ids_are_positions=csc.ids_are_positions))


def plain_draw(replace: bool) -> DrawOptions:
    """The options of a draw that is independent for each seed, under a fresh key."""
    return DrawOptions(0, check_flag("replace", replace), fresh_key(), 0)


def labor_draw(replace: bool, random_seed: Any, second_share: Any) -> DrawOptions:
    """The options of a LABOR draw, keyed by one or two random seeds, or else by a fresh key."""
    seeds = [fresh_key()] if random_seed is None else as_ids("random_seed", random_seed).view(-1).tolist()
    if len(seeds) not in (1, 2):
        raise BadValueError(f"random_seed must hold one or two integers, but holds {len(seeds)}.")
    if isinstance(second_share, torch.Tensor) and second_share.numel() == 1:
        second_share = second_share.item()
    if not isinstance(second_share, Real) or not 0 <= float(second_share) <= 1:
        raise BadValueError(f"seed2_contribution must be from 0 to 1, but is {describe(second_share)}.")
    share = float(second_share) if seeds[0] != seeds[-1] else 0.0
    return DrawOptions(0, check_flag("replace", replace), derive_key(seeds[0]), 0, True, derive_key(seeds[-1]), share)


def _limits(seeds: Tensors, times: Any, windows: Any, clock: Clock, inclusive: bool) -> list[Tensors | None]:
    """By type, what each seed's times must be before, and what they must be after."""
    widths = {} if windows is None else {key: own.values for key, own in _aligned("window", windows, seeds).items()}
    if any((width < 0).any() for width in widths.values()):
        raise BadValueError("A time window must not be negative.")
    before, after = {}, {}
    for key, own in _aligned("time", times, seeds).items():
        limits = clock.limits(own._replace(values=own.values.to(seeds[key].device)), widths.get(key), inclusive)
        before[key] = limits.before
        if limits.after is not None:
            after[key] = limits.after
    return [before, None if windows is None else after]


def _aligned(name: str, value: Any, seeds: Tensors) -> dict[TypeName, Times]:
    values = {key: checked_times(f"The seeds' {name}s", part) for key, part in to_typed(value).items()}
    for key, ids in seeds.items():
        count = len(values[key].values) if key in values else 0
        if key not in values or count != len(ids):
            raise BadValueError(f"Each of the {len(ids)} seeds{of_type(key)} needs a {name}, but {count} have one.")
    return {key: values[key] for key in seeds}


def _unfuse(csc: Csc, fused: torch.Tensor, limits: list[Tensors | None]) -> list[Any]:
    """Split fused IDs into graph IDs by type, and split their ``limits`` likewise."""
    backend(fused).check_ids(fused, csc.schema.num_nodes, "Node")
    ranges = csc.schema.nodes
    masks: dict[TypeName, torch.Tensor] = {
        key: (fused >= first) & (fused < first + size) for key, (first, size) in ranges.items()
    }
    nodes = {key: fused[mask] - ranges[key].first for key, mask in masks.items()}
    return [
        nodes,
        *(None if values is None else {key: values[None][mask] for key, mask in masks.items()} for values in limits),
    ]
