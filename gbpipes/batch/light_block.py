"""A layer with the interface of a DGL block, for where DGL is not installed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import torch

from gbpipes.batch.subgraph import SampledSubgraph, SampledSubgraphImpl, edge_index_of, node_counts
from gbpipes.core.errors import BadIdError, BadTypeError, BadValueError, UnknownNameError, check_choice, describe
from gbpipes.core.record import map_record, mover, unchecked
from gbpipes.core.types import as_ids, etype_str_to_tuple, id_dtype, map_leaves, to_typed

NID = EID = "_ID"
"""The keys of node and edge IDs in a block's data: the values of ``dgl.NID`` and ``dgl.EID``."""

Relation = tuple[str, str, str]
_NODE, _RELATION = "_N", ("_N", "_E", "_N")  # DGL's names for the types of an untyped graph


class Block:
    """What `MiniBatch.blocks` gives where DGL does not load: a bipartite graph that `gbpipes.nn` takes.

    It has the types, counts, degrees, edges and data of a DGL block, under the same names. It does no message passing.
    An edge type may be given as a relation's name, as ``"source:relation:destination"`` or as a triple.

    Attributes:
        layer: The `SampledSubgraph` that the block shows.
    """

    is_block = True
    is_unibipartite = True
    is_homogeneous = False

    def __init__(self, layer: SampledSubgraph) -> None:
        self.layer = layer
        rows, columns = node_counts(layer)
        self._sources = _Frames("source node type", {_NODE if k is None else k: n for k, n in rows.items()})
        self._destinations = _Frames(
            "destination node type", {_NODE if k is None else k: n for k, n in columns.items()}
        )
        cscs = to_typed(layer.sampled_csc)
        self._keys = {_RELATION if name is None else etype_str_to_tuple(name): name for name in cscs}
        self._edges = _Frames("edge type", {etype: cscs[name].indices.shape[0] for etype, name in self._keys.items()})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This block has no {name!r}: that needs DGL, which does not load here. Without DGL a block has types, "
            "counts, degrees, edges and data. Pass messages with gbpipes.nn or gbpipes.aggregate, or with PyG's "
            "layers and block.layer.to_pyg(x)."
        )

    def __repr__(self) -> str:
        sizes = [frames.sizes for frames in (self._sources, self._destinations, self._edges)]
        shown = [sum(part.values()) for part in sizes] if all(len(part) == 1 for part in sizes) else sizes
        return "Block(num_src_nodes={}, num_dst_nodes={}, num_edges={})".format(*shown)

    def __getitem__(self, etype: Any) -> Block:
        """The block of one relation, whose layer is untyped. It shares this block's data."""
        source, _, destination = relation = self.to_canonical_etype(etype)
        layer, name = self.layer, self._keys[relation]
        if name is not None:
            csc = layer.sampled_csc[name]
            layer = unchecked(
                SampledSubgraphImpl,
                sampled_csc=csc,
                original_row_node_ids=layer.original_row_node_ids.get(source, csc.indices[:0]),
                original_column_node_ids=layer.original_column_node_ids.get(destination, csc.indices[:0]),
                original_edge_ids=to_typed(layer.original_edge_ids).get(name),
                edges_mask=to_typed(layer.edges_mask).get(name),
                rows_mask=to_typed(layer.rows_mask).get(source),
                columns_mask=to_typed(layer.columns_mask).get(destination),
            )
        frames = self._sources.only(source), self._destinations.only(destination), self._edges.only(relation)
        return self._with(layer, {relation: None}, *frames)

    def _with(self, layer: Any, keys: Any, sources: _Frames, destinations: _Frames, edges: _Frames) -> Block:
        block = Block.__new__(Block)
        block.layer, block._keys = layer, keys
        block._sources, block._destinations, block._edges = sources, destinations, edges
        return block

    # Types

    @property
    def srctypes(self) -> list[str]:
        """The node types of the rows, sorted."""
        return list(self._sources.sizes)

    @property
    def dsttypes(self) -> list[str]:
        """The node types of the columns, sorted."""
        return list(self._destinations.sizes)

    @property
    def ntypes(self) -> list[str]:
        """`srctypes` and then `dsttypes`."""
        return self.srctypes + self.dsttypes

    @property
    def canonical_etypes(self) -> list[Relation]:
        """The edge types as triples, sorted."""
        return list(self._edges.sizes)

    @property
    def etypes(self) -> list[str]:
        """The relation's name in each of `canonical_etypes`."""
        return [name for _, name, _ in self._edges.sizes]

    def to_canonical_etype(self, etype: Any) -> Relation:
        """An edge type as a triple. ``None`` stands for the only one."""
        return self._edges.known(etype)

    # Counts

    def num_src_nodes(self, ntype: str | None = None) -> int:
        """The number of rows, of one type or of all."""
        return self._sources.count(ntype)

    def num_dst_nodes(self, ntype: str | None = None) -> int:
        """The number of columns, of one type or of all."""
        return self._destinations.count(ntype)

    def num_nodes(self, ntype: str | None = None) -> int:
        """The number of rows and columns together. With a type, as in DGL, its rows if it has any."""
        if ntype is None:
            return self.num_src_nodes() + self.num_dst_nodes()
        return (self._sources if ntype in self._sources.sizes else self._destinations).count(ntype)

    def num_edges(self, etype: Any = None) -> int:
        """The number of edges, of one type or of all."""
        return self._edges.count(etype)

    number_of_src_nodes = num_src_nodes
    number_of_dst_nodes = num_dst_nodes
    number_of_nodes = num_nodes
    number_of_edges = num_edges

    def in_degrees(self, v: Any = None, etype: Any = None) -> Any:
        """The number of edges of each column, or of the columns ``v``."""
        return _degrees_at("v", v, self._csc(etype).indptr.diff().to(self.idtype))

    def out_degrees(self, u: Any = None, etype: Any = None) -> Any:
        """The number of edges of each row, or of the rows ``u``."""
        sources = self._csc(etype).indices.long()
        degrees = sources.new_zeros(self.num_src_nodes(self.to_canonical_etype(etype)[0]))
        return _degrees_at("u", u, degrees.index_add_(0, sources, torch.ones_like(sources)).to(self.idtype))

    # Nodes, edges and their data

    @property
    def srcdata(self) -> MutableMapping[str, Any]:
        """Tensors at the rows, by name. With several node types each value is a dict by type."""
        return self._sources

    @property
    def dstdata(self) -> MutableMapping[str, Any]:
        """Tensors at the columns, as `srcdata`."""
        return self._destinations

    @property
    def edata(self) -> MutableMapping[str, Any]:
        """Tensors at the edges, by name. With several edge types each value is a dict by triple."""
        return self._edges

    @property
    def srcnodes(self) -> _View:
        """``srcnodes(ntype)`` numbers the rows of a type, and ``srcnodes[ntype].data`` has their tensors."""
        return _View(functools.partial(self._nodes, self._sources), self._sources.only)

    @property
    def dstnodes(self) -> _View:
        """As `srcnodes`, for the columns."""
        return _View(functools.partial(self._nodes, self._destinations), self._destinations.only)

    @property
    def edges(self) -> _View:
        """``edges(form, order, etype)`` is `all_edges`, and ``edges[etype].data`` has a type's tensors."""
        return _View(self.all_edges, self._edges.only)

    def all_edges(self, form: str = "uv", order: str | None = "eid", etype: Any = None) -> Any:
        """``(rows, columns)`` of the edges, their numbers (``form="eid"``) or all three (``"all"``).

        They are in CSC order, or with ``order="srcdst"`` sorted by row and then by column.
        """
        check_choice("form", form, ("uv", "eid", "all"))
        ends = edge_index_of(self._csc(etype)).to(self.idtype)
        numbers = torch.arange(ends.shape[1], dtype=ends.dtype, device=ends.device)
        if order is not None and check_choice("order", order, ("eid", "srcdst")) == "srcdst":
            numbers = ends[0].argsort(stable=True).to(ends.dtype)
            ends = ends[:, numbers]
        return numbers if form == "eid" else (ends[0], ends[1], numbers)[: 2 if form == "uv" else 3]

    def _csc(self, etype: Any) -> Any:
        return to_typed(self.layer.sampled_csc)[self._keys[self.to_canonical_etype(etype)]]

    def _nodes(self, frames: _Frames, ntype: str | None = None) -> torch.Tensor:
        return torch.arange(frames.count(frames.known(ntype)), dtype=self.idtype, device=self.device)

    # Copies

    @property
    def idtype(self) -> torch.dtype:
        """The dtype of the degrees and of the numbers of nodes and edges."""
        return id_dtype(max(size for part in (self._sources, self._edges) for size in (0, *part.sizes.values())))

    @property
    def device(self) -> torch.device:
        """Where the edges are."""
        return next((csc.indptr.device for csc in to_typed(self.layer.sampled_csc).values()), torch.device("cpu"))

    def to(self, device: torch.device | str | int | None, non_blocking: bool = False) -> Block:
        """The block and its data on ``device``: a copy, unless it is there already."""
        if device is None:
            return self
        move = mover(device, non_blocking)
        if torch.device(device) == self.device:
            return self
        frames = (part.copy(move) for part in (self._sources, self._destinations, self._edges))
        return self._with(map_record(self.layer, move), self._keys, *frames)

    def cpu(self) -> Block:
        """``to("cpu")``."""
        return self.to("cpu")

    def local_var(self) -> Block:
        """A block with the same tensors, whose data can be set without changing this one."""
        return self._with(self.layer, self._keys, self._sources.copy(), self._destinations.copy(), self._edges.copy())

    @contextlib.contextmanager
    def local_scope(self) -> Iterator[None]:
        """A context that undoes whatever is set in, or deleted from, the block's data inside it."""
        before = self._sources, self._destinations, self._edges
        self._sources, self._destinations, self._edges = (frames.copy() for frames in before)
        try:
            yield
        finally:
            self._sources, self._destinations, self._edges = before


class _Frames(MutableMapping[str, Any]):
    """Named tensors for each type of rows, columns or edges. With several types, each value is a dict by type."""

    def __init__(self, kind: str, sizes: dict[Any, int], frames: dict[Any, dict[str, Any]] | None = None) -> None:
        self.kind = kind
        self.sizes = {key: sizes[key] for key in sorted(sizes)}
        self.frames = {key: {} for key in self.sizes} if frames is None else frames

    def known(self, key: Any) -> Any:
        """The type that ``key`` names. ``None`` stands for the only one."""
        if isinstance(key, str):
            found = [own for own in self.sizes if isinstance(own, tuple) and key in (own[1], ":".join(own))]
            if len(found) > 1:
                raise UnknownNameError(f"The edge type {key!r} is ambiguous. Give one of {found}.")
            key = found[0] if found else key
        if key is None and len(self.sizes) == 1:
            return next(iter(self.sizes))
        if not isinstance(key, (str, tuple)) or key not in self.sizes:
            raise UnknownNameError(f"The {self.kind} must be one of this block's, {list(self.sizes)}, but is {key!r}.")
        return key

    def count(self, key: Any) -> int:
        return sum(self.sizes.values()) if key is None else self.sizes[self.known(key)]

    def only(self, key: Any) -> _Frames:
        key = self.known(key)
        return _Frames(self.kind, {key: self.sizes[key]}, {key: self.frames[key]})

    def copy(self, convert: Callable[[Any], Any] = lambda tensor: tensor) -> _Frames:
        return _Frames(self.kind, self.sizes, map_leaves(convert, self.frames))

    def __getitem__(self, name: str) -> Any:
        if len(self.frames) == 1:
            return next(iter(self.frames.values()))[name]
        return {key: frame[name] for key, frame in self.frames.items() if name in frame}

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(value, dict) and len(self.frames) != 1:
            raise BadTypeError(f"{name!r} must be a dict by {self.kind}, {list(self.sizes)}, but is {describe(value)}.")
        for given, tensor in to_typed(value).items():
            key = self.known(given)
            if not isinstance(tensor, torch.Tensor) or tensor.shape[:1] != (self.sizes[key],):
                raise BadValueError(
                    f"{name!r} must be a tensor of {self.sizes[key]} rows for the {self.kind} {key!r}, but is "
                    f"{describe(tensor)}."
                )
            self.frames[key][name] = tensor

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        for frame in self.frames.values():
            frame.pop(name, None)

    def __contains__(self, name: object) -> bool:
        return any(name in frame for frame in self.frames.values())

    def __iter__(self) -> Iterator[str]:
        return iter({name: None for frame in self.frames.values() for name in frame})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


class _Space(NamedTuple):
    data: MutableMapping[str, Any]


class _View:
    """DGL's ``edges`` and ``srcnodes``: called, they list; indexed by a type, they have its ``data``."""

    def __init__(self, listed: Callable[..., Any], data_of: Callable[[Any], _Frames]) -> None:
        self._listed, self._data_of = listed, data_of

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._listed(*arguments, **options)

    def __getitem__(self, key: Any) -> _Space:
        return _Space(self._data_of(key))


def _degrees_at(name: str, nodes: Any, degrees: torch.Tensor) -> Any:
    if nodes is None:
        return degrees
    ids = as_ids(name, torch.as_tensor(nodes))
    if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < len(degrees):
        raise BadIdError(f"{name} must be from 0 to {len(degrees) - 1}, but is {nodes}.")
    return degrees[ids] if ids.ndim else int(degrees[ids])
