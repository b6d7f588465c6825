"""The entrance of every subgraph sampler: from a batch's seeds, in either dialect, to the nodes to start from."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from gbpipes.batch.links import Links, links_of
from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.errors import BadValueError, describe
from gbpipes.core.types import (
    ID_DTYPES,
    Tensors,
    TypeName,
    as_ids,
    as_tensor,
    column_types,
    ends_of,
    from_typed,
    of_type,
    to_typed,
)
from gbpipes.graph.fused import FusedCSCSamplingGraph
from gbpipes.kernels.cpu.relabel import compact_arrays
from gbpipes.kernels.vectors import converted
from gbpipes.sampling.compaction import relabel, relabel_per_seed
from gbpipes.sampling.hop import BadDtypeError, node_ids


class Seeds(NamedTuple):
    """Where sampling starts."""

    nodes: Tensors
    """By node type: the columns of the last layer."""
    fields: dict[str, Any]
    """The batch's ``compacted_`` fields."""
    owners: Tensors | None = None
    """For each node, the number of its seed or pair among all the batch's. Only with times or ``disjoint``."""
    times: torch.Tensor | None = None
    """By owner."""


class _Piece(NamedTuple):
    """Some of the seeds' IDs, all of one node type."""

    key: TypeName
    field: str
    node_type: TypeName
    ids: torch.Tensor
    first_row: int = 0
    """Among the links of this key, negatives included."""
    per_row: int = 1


def find_seeds(batch: MiniBatch, graph: FusedCSCSamplingGraph | None = None, disjoint: bool = False) -> Seeds:
    """List the seed nodes, checked against ``graph`` if there is one.

    Node seeds are used as given. The ends of links are merged in order of first appearance: not at all if the
    batch has a ``timestamp``, and only within a link if ``disjoint``.
    """
    if batch.input_nodes_mask is not None or "_real_rows" in vars(batch):
        raise BadValueError("A padded batch cannot be sampled again. Put pad_to_fixed_size after the sampler.")
    timestamp, old_links = vars(batch).get("timestamp"), batch.node_pairs is not None
    plain = not (old_links or disjoint) and timestamp is None
    if plain and graph is not None and (usual := _untyped_seeds(batch.seeds, graph)) is not None:
        return usual
    pieces, rows = _old_pieces(batch) if old_links else _pieces(batch.seeds)
    ids = [as_ids("Seeds", p.ids) if graph is None else node_ids(graph, p.node_type, p.ids) for p in pieces]
    owners = _owners(pieces, rows) if disjoint or timestamp is not None else None
    times = None if timestamp is None else _times(timestamp, rows)
    if all(piece.field == "nodes" for piece in pieces):
        keys = [piece.node_type for piece in pieces]
        return Seeds(dict(zip(keys, ids)), {}, None if owners is None else dict(zip(keys, owners)), times)

    nodes, node_owners = {}, {}
    places: dict[int, torch.Tensor] = {}
    for node_type in dict.fromkeys(piece.node_type for piece in pieces):
        members = [i for i, piece in enumerate(pieces) if piece.node_type == node_type]
        dtype = ids[members[0]].dtype if all(ids[i].dtype == ids[members[0]].dtype for i in members) else torch.int64
        flat = [converted(ids[i] if ids[i].ndim == 1 else ids[i].view(-1), dtype) for i in members]
        if owners is None:
            bound = None if graph is None else graph._schema.nodes[node_type].size
            nodes[node_type], found = relabel(flat[0][:0], flat, True, bound)
        else:
            own = [owners[i] for i in members]
            nodes[node_type], node_owners[node_type], found = relabel_per_seed(
                flat[0][:0], own[0][:0], flat, own, disjoint
            )
        places.update(zip(members, found))
    compacted = [_like(places[i], piece.ids) for i, piece in enumerate(pieces)]
    return Seeds(nodes, _fields(pieces, compacted), None if owners is None else node_owners, times)


def _untyped_seeds(seeds: Any, graph: FusedCSCSamplingGraph) -> Seeds | None:
    """`find_seeds` for one tensor of nodes, or of links on the CPU, with as few calls as can be."""
    if type(seeds) is not torch.Tensor:
        return None
    if seeds.ndim == 1:
        return Seeds({None: node_ids(graph, None, seeds)}, {})
    if not seeds.is_cpu or seeds.shape[1:] != (2,):
        return None
    ends = node_ids(graph, None, seeds).numpy().reshape(-1)
    nodes, places = compact_arrays(ends[:0], ends, graph._schema.num_nodes)
    compacted = _like(torch.from_numpy(places.reshape(-1, 2)), seeds)
    return Seeds({None: torch.from_numpy(nodes)}, {"compacted_seeds": compacted})


def _pieces(seeds: Any) -> tuple[list[_Piece], dict[TypeName, int]]:
    """The pieces of ``seeds`` in the order in which they are scanned, and the number of rows by key."""
    if seeds is None:
        raise BadValueError(
            "The batch has no seeds to sample from. Name an ItemSet column 'seeds' (or 'seed_nodes' or 'node_pairs')."
        )
    pieces, rows = [], {}
    for key, given in to_typed(seeds).items():
        ids = as_tensor("seeds", given)
        if ids.ndim == 1:
            pieces.append(_Piece(key, "nodes", key, ids))
        elif ids.ndim != 2 or ids.shape[1] == 0:
            raise BadValueError(f"seeds{of_type(key)} must have shape (N,) or (N, M), but have {tuple(ids.shape)}.")
        elif key is None:
            pieces.append(_Piece(None, "seeds", None, ids, per_row=ids.shape[1]))
        else:
            pieces += [_Piece(key, "seeds", name, ids[:, i]) for i, name in enumerate(column_types(key, ids.shape[1]))]
        rows[key] = ids.shape[0]
    if len({piece.field for piece in pieces}) > 1:
        raise BadValueError(
            f"The seeds of a batch must be all nodes or all links, but its types {list(rows)} mix them."
        )
    return pieces, rows


def _old_pieces(batch: MiniBatch) -> tuple[list[_Piece], dict[TypeName, int]]:
    links = links_of(batch)
    pieces = [
        _Piece(key, "node_pairs", node_type, ids)
        for key, link in links.items()
        for node_type, ids in zip(ends_of(key), link[:2])
    ]
    for end, field in enumerate(("negative_srcs", "negative_dsts")):
        sides = {key: link[2 + end] for key, link in links.items()}
        if all(side is not None for side in sides.values()):
            pieces += [
                _Piece(key, field, ends_of(key)[end], side, len(side))
                for key, side in sides.items()
                if side is not None
            ]
    return pieces, {key: _num_links(link) for key, link in links.items()}


def _num_links(links: Links) -> int:
    return links.sources.shape[0] * (1 + links.ratio)


def _owners(pieces: list[_Piece], rows: dict[TypeName, int]) -> list[torch.Tensor]:
    firsts, total = {}, 0
    for key, count in rows.items():
        firsts[key], total = total, total + count
    return [
        torch.arange(piece.ids.numel(), device=piece.ids.device) // piece.per_row
        + (firsts[piece.key] + piece.first_row)
        for piece in pieces
    ]


def _times(timestamp: Any, rows: dict[TypeName, int]) -> torch.Tensor:
    """A time for every row. Rows past the given times are negatives, equally many for each positive."""
    given, parts = to_typed(timestamp), []
    for key, count in rows.items():
        if key not in given:
            raise BadValueError(f"timestamp must have the types of the seeds, {list(rows)}, but has {list(given)}.")
        times = checked_times(f"timestamp{of_type(key)}", given[key])
        if count != len(times) and (count < len(times) or not len(times) or count % len(times)):
            raise BadValueError(
                f"There are {count} seeds{of_type(key)} but {len(times)} timestamps. Give one for each."
            )
        parts += [times, times.repeat_interleave(count // max(len(times), 1) - 1)] if count > len(times) else [times]
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.int64)


def checked_times(name: str, value: Any) -> torch.Tensor:
    """``value`` as a contiguous int64 vector."""
    times = as_tensor(name, value)
    if times.dtype != torch.int64 or times.ndim == 0 or times.numel() != len(times):
        raise BadDtypeError(f"{name} must be an int64 vector, but is {describe(times)}. Convert with .long().")
    return times.reshape(-1).contiguous()


def _like(places: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    places = converted(places, ids.dtype if ids.dtype in ID_DTYPES else torch.int64)
    return places if places.ndim == ids.ndim else places.view(ids.shape)


def _fields(pieces: list[_Piece], compacted: list[torch.Tensor]) -> dict[str, Any]:
    grouped: dict[str, dict[TypeName, list[torch.Tensor]]] = {}
    for piece, places in zip(pieces, compacted):
        grouped.setdefault(piece.field, {}).setdefault(piece.key, []).append(places)

    def assemble(field: str, key: TypeName, parts: list[torch.Tensor]) -> Any:
        if field == "node_pairs":
            return tuple(parts)
        return torch.stack(parts, 1) if field == "seeds" and key is not None else parts[0]

    return {
        f"compacted_{field}": from_typed({key: assemble(field, key, parts) for key, parts in by_key.items()})
        for field, by_key in grouped.items()
    }
