"""The start of every subgraph sampler: from a batch's seeds to the nodes that the first hop expands."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadValueError
from gbpipes.core.sample import INDEXES, NO_SEEDS, TIMESTAMP, Sample, Seeds
from gbpipes.core.types import (
    ID_DTYPES,
    Tensors,
    TypeName,
    as_id_vector,
    as_ids,
    as_tensor,
    column_types,
    ends_of,
    of_type,
    type_name,
)
from gbpipes.kernels.cpu.relabel import compact_arrays
from gbpipes.kernels.vectors import converted
from gbpipes.sampling.hop import node_ids
from gbpipes.sampling.relabel import relabel, relabel_per_seed
from gbpipes.sampling.times import Times, checked_times, joined_times


class SeedNodes(NamedTuple):
    """The nodes from which sampling starts."""

    nodes: Tensors
    """Graph IDs by node type: the columns of the last layer."""
    compacted: Seeds = NO_SEEDS
    """The links in compacted IDs, which are positions in ``nodes``."""
    owners: Tensors | None = None
    """For each node, the number of its seed or link among all the batch's. Only with times or ``disjoint``."""
    times: Times | None = None
    """The time of each seed or link, indexed by ``owners``."""


class _Piece(NamedTuple):
    """Some of the seeds' IDs, all of one node type."""

    key: TypeName
    part: int
    """Which field of `Seeds` holds them."""
    node_type: TypeName
    ids: torch.Tensor
    first_row: int = 0
    """The number of its first link among those of this key, negatives included."""
    per_row: int = 1


def seed_nodes(
    sample: Sample, csc: Csc | None = None, disjoint: bool = False, expanded: bool = False, shared: bool = False
) -> SeedNodes:
    """The seed nodes, range-checked if there is a graph. With ``expanded``, the first hop may do that check.

    Node seeds are used as given. The ends of links are merged in order of first appearance: not at all if the
    batch has a ``timestamp``, and only within a link if ``disjoint``. If ``shared``, an end that a negative has in
    common with its positive is the positive's node.
    """
    if sample.padding is not None:
        raise BadValueError("A padded batch cannot be sampled again. Put pad_to_fixed_size after the sampler.")
    timestamp = sample.attributes.get(TIMESTAMP)
    owned = disjoint or timestamp is not None
    if not owned and csc is not None and (usual := _untyped_seeds(sample, csc, expanded)) is not None:
        return usual
    pieces, rows, are_nodes = _pieces(sample)
    ids = [as_ids("Seeds", p.ids) if csc is None else node_ids(csc, p.node_type, p.ids) for p in pieces]
    owners = _owners(pieces, rows) if owned else None
    times = None if timestamp is None else _times(timestamp.values, rows)
    if are_nodes:
        return SeedNodes(dict(zip(rows, ids)), NO_SEEDS, None if owners is None else dict(zip(rows, owners)), times)

    if shared and owners is not None:
        owners = _shared_owners(sample, pieces, owners, times)
    nodes, node_owners = {}, {}
    places: dict[int, torch.Tensor] = {}
    for node_type in dict.fromkeys(piece.node_type for piece in pieces):
        members = [i for i, piece in enumerate(pieces) if piece.node_type == node_type]
        dtype = ids[members[0]].dtype if all(ids[i].dtype == ids[members[0]].dtype for i in members) else torch.int64
        flat = [converted(ids[i] if ids[i].ndim == 1 else ids[i].view(-1), dtype) for i in members]
        if owners is None:
            bound = None if csc is None else csc.schema.nodes[node_type].size
            nodes[node_type], found = relabel(flat[0][:0], flat, True, bound)
        else:
            own = [owners[i] for i in members]
            nodes[node_type], node_owners[node_type], found = relabel_per_seed(
                flat[0][:0], own[0][:0], flat, own, disjoint or shared
            )
        places.update(zip(members, found))
    compacted = _assembled(pieces, [_like(places[i], piece.ids) for i, piece in enumerate(pieces)])
    return SeedNodes(nodes, compacted, None if owners is None else node_owners, times)


def ignored_negatives(sample: Sample) -> str | None:
    """A warning about negatives that `seed_nodes` passes over, as GraphBolt does, if there are any."""
    for name, side in zip(sample.dialect.fields[1:], sample.seeds[1:]):
        having = [key for key, ids in side.items() if ids is not None]
        if having and not sample.dialect.negatives_beside:
            return (
                "negative_srcs and negative_dsts go with node_pairs, so beside seeds they get no neighbours. Name the "
                "pairs 'node_pairs', or list the negatives as rows of seeds, with labels."
            )
        if having and sample.seeds.ids.keys() - having:
            return f"Only some types have {name}, so none of them is used. Give all types some."
    return None


def _untyped_seeds(sample: Sample, csc: Csc, expanded: bool) -> SeedNodes | None:
    """`seed_nodes` for one tensor of nodes, or of links on the CPU, with as few calls as can be."""
    seeds = sample.seeds.ids.get(None)
    if type(seeds) is not torch.Tensor or sample.dialect.split_pairs:
        return None
    if seeds.ndim == 1:
        indices = csc.indices
        usable = expanded and seeds.dtype == indices.dtype and seeds.is_cpu and indices.is_cpu and not csc.schema.typed
        usable = usable and seeds.layout is torch.strided and seeds.is_contiguous()
        return SeedNodes(sample.seeds.ids if usable else {None: node_ids(csc, None, seeds)})
    if not seeds.is_cpu or seeds.shape[1:] != (2,):
        return None
    ends = node_ids(csc, None, seeds).numpy().reshape(-1)
    nodes, places = compact_arrays(ends[:0], ends, csc.schema.num_nodes)
    compacted = _like(torch.from_numpy(places.reshape(-1, 2)), seeds)
    return SeedNodes({None: torch.from_numpy(nodes)}, Seeds({None: compacted}))


def _pieces(sample: Sample) -> tuple[list[_Piece], dict[TypeName, int], bool]:
    """The seeds' IDs in the order in which they become nodes, the rows by type, and whether the seeds are nodes."""
    if sample.seeds is NO_SEEDS:
        raise BadValueError(
            "The batch has no seeds to sample from. Name an ItemSet column 'seeds' (or 'seed_nodes' or 'node_pairs')."
        )
    pieces, rows, ranks = [], {}, set()
    for key, given in sample.seeds.ids.items():
        ids = as_tensor("seeds", given)
        if ids.ndim == 1:
            pieces.append(_Piece(key, 0, key, ids))
        elif ids.ndim != 2 or ids.shape[1] == 0:
            raise BadValueError(f"seeds{of_type(key)} must have shape (N,) or (N, M), but have {tuple(ids.shape)}.")
        elif key is None and not sample.dialect.split_pairs:
            pieces.append(_Piece(None, 0, None, ids, per_row=ids.shape[1]))
        else:
            names = column_types(type_name(key), ids.shape[1])
            pieces += [_Piece(key, 0, name, ids[:, i]) for i, name in enumerate(names)]
        rows[key] = ids.shape[0] * (1 + sample.ratio(key))
        ranks.add(ids.ndim)
    if len(ranks) > 1:
        raise BadValueError(
            f"The seeds of a batch must be all nodes or all links, but its types {list(rows)} mix them."
        )
    links = {key: sample.seeds.links(key) for key in rows} if sample.dialect.negatives_beside else {}
    for end in (0, 1):
        sides: dict[TypeName, Any] = {key: own[2 + end] for key, own in links.items()}
        if all(side is not None for side in sides.values()):
            pieces += [_Piece(key, 1 + end, ends_of(key)[end], side, len(side)) for key, side in sides.items()]
    return pieces, rows, 2 not in ranks


def _owners(pieces: list[_Piece], rows: dict[TypeName, int]) -> list[torch.Tensor]:
    firsts = dict(zip(rows, itertools.accumulate(rows.values(), initial=0)))
    return [
        torch.arange(piece.ids.numel(), device=piece.ids.device) // piece.per_row
        + (firsts[piece.key] + piece.first_row)
        for piece in pieces
    ]


def _shared_owners(
    sample: Sample, pieces: list[_Piece], owners: list[torch.Tensor], times: Times | None
) -> list[torch.Tensor]:
    """``owners``, where an end that has its positive's ID and time has its positive's owner too."""
    indexes, shared = sample.attributes[INDEXES].values if INDEXES in sample.attributes else {}, []
    links = {
        key: [(p.ids, own) for p, own in zip(pieces, owners) if (p.key, p.part) == (key, 0)] for key in sample.seeds.ids
    }
    for piece, flat in zip(pieces, owners):
        ids, own = piece.ids, flat.view(piece.ids.shape)
        if piece.part:
            their_ids, theirs = (values[:, None] for values in links[piece.key][piece.part - 1])
        elif piece.key in indexes:
            firsts = _first_rows(as_id_vector("indexes", indexes[piece.key]), len(ids))
            their_ids, theirs = ids[firsts], own[firsts]
        else:
            their_ids, theirs = ids, own
        same = ids == their_ids
        if times is not None:
            by_owner = times.values.to(own.device)
            same &= by_owner[own] == by_owner[theirs]
        shared.append(theirs.where(same, own).reshape(-1))
    return shared


def _first_rows(indexes: torch.Tensor, count: int) -> torch.Tensor:
    """For each link, the first row with its entry of ``indexes``. A dataset's own entries need not be rows."""
    if len(indexes) != count:
        raise BadValueError(f"There are {count} links but {len(indexes)} indexes. Give one for each.")
    groups, rows = indexes.unique(return_inverse=True)[1], torch.arange(count, device=indexes.device)
    return rows.scatter_reduce(0, groups, rows, "amin", include_self=False)[groups]


def _times(given: Tensors, rows: dict[TypeName, int]) -> Times:
    """A time for every row. Rows past the given times are negatives, equally many for each positive."""
    parts = []
    for key, count in rows.items():
        if key not in given:
            raise BadValueError(f"timestamp must have the types of the seeds, {list(rows)}, but has {list(given)}.")
        times, unit = checked_times(f"timestamp{of_type(key)}", given[key])
        if count != len(times) and (count < len(times) or not len(times) or count % len(times)):
            raise BadValueError(
                f"There are {count} seeds{of_type(key)} but {len(times)} timestamps. Give one for each."
            )
        if count > len(times):
            times = torch.cat([times, times.repeat_interleave(count // len(times) - 1)])
        parts.append(Times(times, unit))
    return joined_times(parts)


def _like(places: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    places = converted(places, ids.dtype if ids.dtype in ID_DTYPES else torch.int64)
    return places if places.ndim == ids.ndim else places.view(ids.shape)


def _assembled(pieces: list[_Piece], compacted: list[torch.Tensor]) -> Seeds:
    """The pieces' compacted IDs, in the shapes of the seeds."""
    parts: list[dict[TypeName, list[torch.Tensor]]] = [{}, {}, {}]
    for piece, places in zip(pieces, compacted):
        parts[piece.part].setdefault(piece.key, []).append(places)
    return Seeds(
        *({key: own[0] if own[0].ndim == 2 else torch.stack(own, 1) for key, own in part.items()} for part in parts)
    )
