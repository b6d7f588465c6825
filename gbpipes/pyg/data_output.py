"""From a sampled `Subgraph` to PyG's ``Data`` or ``HeteroData``, with the rows of each attribute."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from gbpipes.kernels import cpu, streams
from gbpipes.padding.rows import label_padding
from gbpipes.pyg.graph_input import Key, is_store_pair, node_types_of, sparse_entries, with_index
from gbpipes.pyg.hop_padding import Masks
from gbpipes.pyg.neighbor_sampler import Subgraph
from gbpipes.steps.move import MoveToDevice

Fields = dict[Key, dict[str, Any]]
"""By type, what a batch's store gets. ``None`` removes an attribute of the graph."""

_LINK_FIELDS = "edge_label_index", "edge_label", "edge_label_time"


class _Table(NamedTuple):
    """An attribute with a row for each node or edge, along ``dim``."""

    name: str
    values: Any
    dim: int = 0
    layout: Any = None
    """If it is sparse, its layout. ``values`` is then in COO form, the only one that torch can index."""

    def rows(self, ids: torch.Tensor, copies: dict[torch.device, torch.Tensor]) -> Any:
        """The rows at ``ids``. As in PyG, those of a NumPy array of numbers are a tensor.

        ``copies`` keeps ``ids`` on each device that they have been moved to.
        """
        _, values, dim, layout = self
        if isinstance(values, torch.Tensor):
            if layout is None and not values.shape[dim]:  # so any IDs are padding
                return values.new_zeros((*values.shape[:dim], len(ids), *values.shape[dim + 1 :]))
            if dim == 0 and values.is_cpu and layout is None and type(values) is torch.Tensor:
                return cpu.take_rows(values, ids, self.name)
            if ids.is_cpu:  # on a GPU, torch meets a bad index with an error that no later call survives
                cpu.check_ids(ids, values.shape[dim], self.name)
            rows = values.index_select(dim, _copy_on(values.device, ids, copies))
            return rows if layout is None else rows.coalesce().to_sparse(layout=layout)
        if isinstance(values, np.ndarray):
            taken = np.asarray(values).take(ids.numpy(), dim)
            return torch.from_numpy(taken) if taken.dtype.kind in "biufc" else taken
        if isinstance(values, (list, tuple)):
            return [values[i] if values else None for i in ids.tolist()]
        return values[ids]


class DataOutput:
    """Makes batches out of the attributes that the data has when this is built.

    Args:
        data: A ``Data``, a ``HeteroData`` or a pair of stores.
        seed_type: The node or edge type of the inputs.
        links: Whether the inputs are links.
        permutation: The sampler's ``edge_permutation``.
        custom_cls: The class of the batches of a pair of stores.
    """

    def __init__(self, data: Any, seed_type: Key, links: bool, permutation: Any, custom_cls: Any) -> None:
        self._seed_type, self._links = seed_type, links
        self._permutations = permutation if isinstance(permutation, Mapping) else {None: permutation}
        self._node_tables: dict[Key, list[_Table]] = {}
        self._edge_tables: dict[Key, list[_Table]] = {}
        self._forms: dict[Key, dict[str, Any]] = {}
        self._values: dict[Key, _Table] = {}
        self._counted: set[Key] = set()
        self._features: Any = data[0] if is_store_pair(data) else None
        if self._features is not None:
            self._attrs = self._features.get_all_tensor_attrs()
            self._template = (custom_cls or (Data if seed_type is None else HeteroData))()
            return
        self._template = data = copy.copy(data)
        typed = isinstance(data, HeteroData)
        for key, store in data.node_items() if typed else [(None, data.stores[0])]:
            self._node_tables[key] = self._tables(key, store, True)
            self._counted |= {key} if "num_nodes" in store else set()
        for key, store in data.edge_items() if typed else [(None, data.stores[0])]:
            self._edge_tables[key] = self._tables(key, store, False)
            self._forms[key] = {name: store[name] for name in ("edge_index", "adj_t") if name in store}
            if "adj_t" in store and (values := _values_of(store["adj_t"])) is not None:
                self._values[key] = _Table("adj_t", values)

    @property
    def may_read_ahead(self) -> bool:
        """Whether other threads may gather rows early: not from a user's store, or a tensor that is being trained."""
        return self._features is None and not any(getattr(own, "requires_grad", False) for own in self._attributes())

    @property
    def gpu(self) -> torch.device | None:
        """A GPU on which batches have tensors, because the data has."""
        return next((own.device for own in self._attributes() if streams.is_on_gpu(own)), None)

    def fields(self, subgraph: Subgraph, masks: Masks | None = None) -> Fields:
        """Gather the attributes of a batch. With ``masks``, which say what is padding, fill those rows."""
        fields: Fields = {}
        for key, ids in subgraph.node.items():
            own = fields[key] = _gathered(self._node_tables.get(key, ()), ids)
            if key in self._counted or self._features is not None:
                own["num_nodes"] = ids.shape[0]
            own.setdefault("n_id", ids)
        tables = self._node_tables if self._features is None else self._fetch(subgraph, fields)
        for key, mask in masks.nodes.items() if masks else ():
            _fill(fields[key], tables.get(key, ()), mask)
            fields[key]["nodes_mask"] = mask
        for key in subgraph.edge_index:
            fields.setdefault(key, {}).update(self._edge_fields(subgraph, key, masks and masks.edges[key]))
        for name in ("batch", "num_sampled_nodes", "num_sampled_edges"):
            values = getattr(subgraph, name) or {}
            for key in subgraph.edge_index if name == "num_sampled_edges" else subgraph.node:
                fields[key][name] = values.get(key)
        self._add_seeds(fields, subgraph.metadata, masks and masks.seeds)
        return fields

    def with_unchanged(self, fields: Fields) -> Fields:
        """``fields``, and the attributes that a batch takes from the data as they are."""
        data = self._template
        typed = [*data.node_items(), *data.edge_items()] if isinstance(data, HeteroData) else []
        return fields | {key: {**store, **fields.get(key, {})} for key, store in [(None, data.stores[0]), *typed]}

    def assemble(self, fields: Fields) -> Any:
        """The batch: a shallow copy of the data, with ``fields`` in place of its attributes."""
        batch = copy.copy(self._template)
        for key, own in fields.items():
            # Assigning through the store would search, for each name, a cache that a new copy does not have.
            attributes = (batch.stores[0] if key is None else batch[key])._mapping
            for name, value in own.items():
                if value is not None:
                    attributes[name] = value
                else:
                    attributes.pop(name, None)
        return batch

    def _attributes(self) -> Iterator[Any]:
        for table in itertools.chain(*self._node_tables.values(), *self._edge_tables.values(), self._values.values()):
            yield table.values
        for forms in self._forms.values():
            yield from forms.values()

    def _tables(self, key: Key, store: Any, of_nodes: bool) -> list[_Table]:
        tables = []
        for name, values in store.items():
            if name in ("num_nodes", "edge_index", "adj_t"):
                continue
            if self._links and key == self._seed_type and name in _LINK_FIELDS[:2]:
                continue
            by_node = (of_nodes or key is None) and store.is_node_attr(name)
            by_edge = (not of_nodes or key is None) and store.is_edge_attr(name)
            if by_node and by_edge:  # a list, and as many nodes as edges
                by_node, by_edge = "edge" not in name, "edge" in name
            if not (by_node if of_nodes else by_edge):
                continue
            if not isinstance(values, (torch.Tensor, np.ndarray)):
                tables.append(_Table(name, values))
                continue
            dim = (self._template.__cat_dim__(name, values, store) or 0) % values.ndim
            if isinstance(values, torch.Tensor) and values.layout != torch.strided:
                tables.append(_Table(name, values.to_sparse_coo(), dim, values.layout))
            else:
                tables.append(_Table(name, values, dim))
        return tables

    def _fetch(self, subgraph: Subgraph, fields: Fields) -> dict[Key, list[_Table]]:
        """Add the node features of the store, in one request."""
        nodes, tables = subgraph.node, {}  # type: ignore[var-annotated]
        attrs = [with_index(copy.copy(a), nodes[a.group_name]) for a in self._attrs if a.group_name in nodes]
        for attr, rows in zip(attrs, self._features.multi_get_tensor(attrs)):
            fields[attr.group_name][attr.attr_name] = rows
            tables.setdefault(attr.group_name, []).append(_Table(attr.attr_name, None))
        return tables

    def _edge_fields(self, subgraph: Subgraph, key: Key, mask: torch.Tensor | None) -> dict[str, Any]:
        ends, ids, tables = subgraph.edge_index[key], subgraph.edge[key], self._edge_tables.get(key, ())
        forms = self._forms.get(key, {"edge_index": ends})
        if ids is not None and (permutation := self._permutations.get(key)) is not None:
            ids = permutation[ids.long()]
        if "adj_t" in forms:  # a sparse matrix has its entries in order, and the edges' attributes follow them
            by_source = getattr(forms["adj_t"], "layout", None) == torch.sparse_csc
            order = torch.from_numpy(np.lexsort(ends.numpy()[::-1] if by_source else ends.numpy()))
            ends, ids, mask = (None if own is None else own[..., order] for own in (ends, ids, mask))  # type: ignore[assignment]
        own = _gathered(tables, ids)
        if "edge_index" in forms:
            like = forms["edge_index"]
            own["edge_index"] = ends if getattr(like, "is_cpu", True) else _moved(ends, like.device)
        if "adj_t" in forms:
            values = self._values[key].rows(ids, {}) if ids is not None and key in self._values else None
            size = [subgraph.node[name].shape[0] for name in node_types_of(key)[::-1]]
            own["adj_t"] = _adjacency(forms["adj_t"], ends, values, size)
        own.setdefault("e_id", ids)
        if subgraph.orig_edge_index and key in subgraph.orig_edge_index:
            own["_orig_edge_index"] = subgraph.orig_edge_index[key]
        if mask is not None:
            _fill(own, tables, mask)
            own["edges_mask"] = mask
        return own

    def _add_seeds(self, fields: Fields, metadata: Any, mask: torch.Tensor | None) -> None:
        own = fields.setdefault(self._seed_type, {})
        own["input_id"] = metadata[0]
        if mask is not None:
            own["seeds_mask"] = mask
        if not self._links:
            own["seed_time"], own["batch_size"] = metadata[1], metadata[0].shape[0]
        elif len(metadata) == 4:
            own.update(zip(_LINK_FIELDS, metadata[1:]))
        else:
            own.update(dict.fromkeys(_LINK_FIELDS[:2]))
            source, destination = (fields[name] for name in node_types_of(self._seed_type))
            source["src_index"], destination["dst_pos_index"], destination["dst_neg_index"] = metadata[1:4]
            source["seed_time"] = destination["seed_time"] = metadata[4]


def _gathered(tables: Iterable[_Table], ids: torch.Tensor | None) -> dict[str, Any]:
    copies: dict[torch.device, torch.Tensor] = {}
    return {table.name: None if ids is None else table.rows(ids, copies) for table in tables}


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """``tensor.to(device)``, but for a GPU without waiting for the training that it has queued."""
    return tensor if tensor.device == device else MoveToDevice(device).move(tensor)


def _copy_on(device: torch.device, tensor: torch.Tensor, copies: dict[torch.device, torch.Tensor]) -> torch.Tensor:
    if device not in copies:
        copies[device] = _moved(tensor, device)
    return copies[device]


def _fill(own: dict[str, Any], tables: Any, mask: torch.Tensor) -> None:
    """Overwrite the padding rows of the dense tensors: those of ``y`` as labels, and those of IDs not at all."""
    padding = torch.from_numpy(np.flatnonzero(~mask.numpy()))
    copies: dict[torch.device, torch.Tensor] = {}
    for name, _, dim, layout in tables:
        rows = own[name]
        if isinstance(rows, torch.Tensor) and layout is None and name not in ("n_id", "e_id", "batch"):
            value = label_padding(rows.dtype) if name == "y" else 0
            rows.index_fill_(dim, _copy_on(rows.device, padding, copies), value)


def _values_of(matrix: Any) -> torch.Tensor | None:
    compressed = getattr(matrix, "layout", None) in (torch.sparse_csr, torch.sparse_csc)
    return matrix.values() if compressed else sparse_entries(matrix)[2]


def _adjacency(like: Any, ends: torch.Tensor, values: torch.Tensor | None, size: list[int]) -> Any:
    """The transposed adjacency matrix of sorted edges, in the form of ``like``."""
    if not isinstance(like, torch.Tensor):
        ends = _moved(ends, like.device())
        return type(like)(row=ends[1], col=ends[0], value=values, sparse_sizes=tuple(size), is_sorted=True)
    ends = _moved(ends, like.device)
    values = torch.ones(ends.shape[1], dtype=like.dtype, device=like.device) if values is None else values
    shape = (*size, *values.shape[1:])
    if like.layout == torch.sparse_coo:  # marked as coalesced, so that parallel edges stay apart
        return torch.sparse_coo_tensor(ends.flip(0), values, shape, is_coalesced=True, check_invariants=False)
    major = int(like.layout == torch.sparse_csr)
    offsets = torch.searchsorted(ends[major], torch.arange(size[1 - major] + 1, device=like.device))
    return torch.sparse_compressed_tensor(
        offsets, ends[1 - major], values, shape, layout=like.layout, check_invariants=False
    )
