"""Small graphs from PyG's ``Data`` and ``HeteroData``, and batches of them back."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from gbpipes.core.errors import BadTypeError, BadValueError, describe, import_extra
from gbpipes.core.types import TypeName, as_ids, as_tensor, ends_of, etype_str_to_tuple, of_type, to_typed, type_name
from gbpipes.kernels.cpu.collate import split_edges
from gbpipes.packing.graph_batch import GraphBatch, id_array
from gbpipes.packing.graph_columns import EDGE, GRAPH, GRAPHS, NODE, Axis, Columns, Key
from gbpipes.packing.graph_levels import (
    RawGraph,
    UnbatchableError,
    check_iterable,
    check_known,
    check_levels,
    gather,
    infer_layout,
)

_STRUCTURE = ("edge_index", "num_nodes")
_PLAIN, _INDEX, _NEW_AXIS = range(3)
_JOINED_BY_NAME = re.compile("index|batch|adj|^face$")  # the attributes for which PyG's own classes have rules


@functools.cache
def pyg_data() -> Any:
    """The module ``torch_geometric.data``."""
    return import_extra("torch_geometric.data", "pyg")


def store_key(store: Any) -> Any:
    """The node type or edge type of one of a PyG graph's ``stores``, or ``None`` for the graph's own."""
    return store._key


def check_keys(name: str, keys: Iterable[str] | None) -> tuple[str, ...]:
    """Attribute names, which must not be one bare string."""
    if isinstance(keys, str):
        raise BadTypeError(f"{name} must be a list of names, such as [{keys!r}].")
    return () if keys is None else tuple(check_iterable(name, keys))


def columns_from_pyg(graphs: Iterable[Any], levels: Mapping[Any, str] | None, exclude: Iterable[str] | None) -> Columns:
    """See `GraphSet.from_pyg`."""
    if isinstance(graphs, pyg_data().Batch):
        graphs = graphs.to_data_list()
    if isinstance(graphs, pyg_data().data.BaseData) or not (isinstance(graphs, Iterable) or hasattr(graphs, "__len__")):
        raise BadTypeError(f"Expected a dataset or a list of PyG graphs, but got {describe(graphs)}.")
    declared = check_levels(levels)
    raw = list(raw_graphs(graphs, check_keys("exclude_keys", exclude)))
    found = infer_layout(raw, declared)
    check_known("levels", declared, found.fields)
    return gather(raw, found)


def structure_of(data: Any) -> tuple[dict[TypeName, int], dict[TypeName, torch.Tensor]]:
    """A graph's node counts and edges, by type."""
    if not isinstance(data, (pyg_data().Data, pyg_data().HeteroData)):
        raise BadTypeError(f"Expected a PyG Data or HeteroData, but got {describe(data)}.")
    is_typed = isinstance(data, pyg_data().HeteroData)
    nodes = {name: int(store.num_nodes or 0) for name, store in (data.node_items() if is_typed else [(None, data)])}
    edges = {}
    for key, store in data.edge_items() if is_typed else [(None, data)]:
        if "edge_index" in store:
            ends = as_ids("edge_index", store["edge_index"])
            if ends.numel() and (ends.ndim != 2 or ends.shape[0] != 2):
                raise BadValueError(f"edge_index must have shape (2, E), but has shape {tuple(ends.shape)}.")
            edges[type_name(key)] = ends.as_subclass(torch.Tensor) if ends.numel() else ends.new_empty(2, 0)
    return nodes, edges


def raw_graphs(graphs: Iterable[Any], exclude: Collection[str]) -> Iterator[RawGraph]:
    """The graphs without the attributes in ``exclude``. They keep their edges whatever it says.

    Every graph is asked how PyG would join it, since an answer can be a coincidence: an offset by the number of
    edges is 0 for a lone atom, and is the number of nodes for a ring.
    """
    kinds: dict[Key, set[int]] = {}  # the ways of joining that suit all graphs so far
    ordinary: set[Key] = set()  # tensors that are concatenated whatever they hold
    first: Any = None
    for data in graphs:
        nodes, edges = structure_of(data)
        if first is None:
            first, has_own_rules = type(data), _has_own_rules(type(data))
        if type(data) is not first:
            raise BadTypeError(f"All graphs must be of one class, but there are {first.__name__} and {describe(data)}.")
        values, indexes = {}, []
        for store in data.stores:
            owner = type_name(store_key(store))
            if has_own_rules and owner in edges:
                _check_edge_rules(data, store, owner, edges[owner], nodes)
            for name, value in store.items():
                if name in exclude or name in _STRUCTURE:
                    continue
                key = owner, name
                if isinstance(value, (int, float)):
                    value = torch.tensor(value, device="cpu")
                if not _is_rows_or_object(value):
                    raise _not_rows(key, value)
                if not isinstance(value, torch.Tensor):
                    values[key] = value
                    continue
                rows = value if type(value) is torch.Tensor else as_tensor(f"The attribute {name!r}", value)
                if key not in ordinary:
                    own = _kinds(data, store, name, value, nodes.get(None))
                    kinds[key] = kinds.get(key, own) & own
                    if not kinds[key]:
                        raise _not_rows(key, value)
                    if own == {_INDEX}:
                        indexes.append(key)
                    if not has_own_rules and not _JOINED_BY_NAME.search(name):
                        ordinary.add(key)
                    rows = rows[None] if _NEW_AXIS in own else rows
                values[key] = rows if rows.ndim else rows[None]
        yield RawGraph(nodes, edges, values, frozenset(indexes))


def _has_own_rules(graph_class: Any) -> bool:
    """Whether a class overrides ``__inc__`` or ``__cat_dim__``."""
    base = pyg_data().HeteroData if issubclass(graph_class, pyg_data().HeteroData) else pyg_data().Data
    return graph_class.__inc__ is not base.__inc__ or graph_class.__cat_dim__ is not base.__cat_dim__


def _is_step(step: Any, expected: Any) -> bool:
    """Whether what ``__inc__`` returned, a number or a tensor, is as expected throughout."""
    if isinstance(step, int) and isinstance(expected, int):
        return step == expected
    return bool((torch.as_tensor(step).cpu() == torch.as_tensor(expected, device="cpu")).all())


def _check_edge_rules(data: Any, store: Any, name: TypeName, ends: torch.Tensor, nodes: dict[TypeName, int]) -> None:
    """Raise unless PyG would put this graph's edges after the last one's, and offset each end by its nodes."""
    counts = [nodes.get(end) for end in ends_of(name)]
    if None in counts:
        return
    step = counts[0] if counts[0] == counts[1] else [[count] for count in counts]
    is_offset = _is_step(data.__inc__("edge_index", ends, store), step)
    if not is_offset or data.__cat_dim__("edge_index", ends, store) not in (-1, 1):
        raise UnbatchableError(
            f"{type(data).__name__} renumbers or joins edge_index{of_type(name)} in its own way. Use a plain "
            "HeteroData, with a node type for each end, or gbpipes.pyg.DataLoader, which does not pad."
        )


def _kinds(data: Any, store: Any, name: str, value: torch.Tensor, num_nodes: int | None) -> set[int]:
    """The ways of joining rows that agree with what PyG does to this tensor. ``num_nodes`` is ``None`` if typed."""
    axis, step = data.__cat_dim__(name, value, store), data.__inc__(name, value, store)
    step = 0 if step is None else step  # as for a graph whose nodes PyG cannot count
    if axis is None:
        return {_NEW_AXIS} if _is_step(step, 0) else set()
    if axis % max(value.ndim, 1):
        return set()
    steps = {_PLAIN: 0} if num_nodes is None else {_PLAIN: 0, _INDEX: num_nodes}
    return {kind for kind, expected in steps.items() if _is_step(step, expected)}


def _is_rows_or_object(value: Any) -> bool:
    """False where PyG joins what a value holds, as for a dict, a list of tensors, a sparse matrix or a frame."""
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not value.is_nested
    if isinstance(value, (list, tuple)):
        return not (value and isinstance(value[0], torch.Tensor))
    return not (isinstance(value, Mapping) or hasattr(value, "sparse_sizes") or hasattr(value, "feat_dict"))


def _not_rows(key: Key, value: Any) -> UnbatchableError:
    owner, name = key
    return UnbatchableError(
        f"The attribute {name!r}{of_type(owner)} is {describe(value)}, which PyG does not join as a row for each "
        f"node, edge or graph. Leave it out with exclude_keys=[{name!r}], or store it as such rows."
    )


def to_pyg_batch(batch: GraphBatch, model: Any = None, omit: Collection[str] = (), follow: Collection[str] = ()) -> Any:
    """See `GraphBatch.to_pyg`. The result is like the graph ``model``, lacks the attributes in ``omit``, and has
    PyG's ``follow_batch`` vectors for those in ``follow``.
    """
    if batch.graph_ids.ndim > 1:
        raise BadValueError("A PyG Batch is one graph, but this is a stack of packs. Convert each of batch.unstack().")
    is_typed = isinstance(batch.ptr, dict)
    base: Any = (pyg_data().HeteroData if is_typed else pyg_data().Data) if model is None else type(model)
    result = copy.copy(_empty_batch(base))
    node_ptrs, edges = to_typed(batch.ptr), to_typed(batch.edge_index)
    bounds: dict[Axis, torch.Tensor | None] = {(NODE, name): ptr for name, ptr in node_ptrs.items()}
    bounds.update({(EDGE, name): _edge_ptr(name, ends, node_ptrs) for name, ends in edges.items()})
    bounds[GRAPHS] = steps = torch.arange(batch.num_graphs + 1, device=batch.graph_ids.device)
    zeros = torch.zeros_like(steps[1:])
    slices: dict[Any, Any] = {}
    shifts: dict[Any, Any] = {}
    stores = _stores_like(model, follow)

    def put(owner: TypeName, name: str, value: Any, ptr: Any = None, shift: Any = zeros) -> None:
        if name not in omit:
            key = etype_str_to_tuple(owner) if owner is not None and owner in edges else owner
            stores.setdefault(key, {})[name] = value
            if ptr is not None:
                (slices if key is None else slices.setdefault(key, {}))[name] = ptr
                (shifts if key is None else shifts.setdefault(key, {}))[name] = shift
                if name in follow:
                    put(owner, f"{name}_batch", torch.repeat_interleave(ptr.diff()))
                    put(owner, f"{name}_ptr", ptr.clone())

    for field, tensor in batch._tensors():
        ptr = bounds[field.axis]
        if field.is_block:
            tensor, ptr = tensor.flatten(0, 1), steps * tensor.shape[1]
        put(field.owner, field.name, tensor, ptr, node_ptrs[None][:-1] if field.is_index else zeros)
    for name, ends in edges.items():
        firsts = [node_ptrs[end][:-1] for end in ends_of(name)]
        put(name, "edge_index", ends, bounds[EDGE, name], torch.stack(firsts, 1)[..., None] if is_typed else firsts[0])
    for (owner, name), objects in batch._objects.items():
        put(owner, name, objects, steps, None)
    for level in (NODE, EDGE, GRAPH):
        for owner, mask in to_typed(getattr(batch, f"{level}s_mask")).items():
            put(owner, f"{level}s_mask", mask, bounds[level, owner])
    put(None, "graph_ids", batch.graph_ids, steps)
    counted = []
    for owner, numbers in to_typed(batch.batch).items():
        put(owner, "batch", numbers)
        put(owner, "ptr", node_ptrs[owner])
        if "num_nodes" not in omit and _states_its_nodes(batch, model, owner):
            put(owner, "num_nodes", len(numbers))
            counted.append(owner)
    for key, values in stores.items():
        for name, value in values.items():
            if value is not None:
                (result if key is None else result[key])[name] = value
    for owner in counted:
        (result.stores[0] if owner is None else result[owner])._num_nodes = node_ptrs[owner].diff().tolist()
    result._num_graphs = batch.num_graphs
    if all(ptr is not None for ptr in bounds.values()):  # what to_data_list needs
        result._slice_dict, result._inc_dict = slices, shifts
    return result


def _stores_like(model: Any, follow: Collection[str]) -> dict[Any, dict[str, Any]]:
    """A ``None`` for each attribute of each type, in the graph's order, which PyG's batches keep."""
    if model is None:
        return {}
    typed = [*model.node_items(), *model.edge_items()] if isinstance(model, pyg_data().HeteroData) else []
    return {
        key: {name + end: None for name in store for end in (("", "_batch", "_ptr") if name in follow else ("",))}
        for key, store in [(None, model.stores[0]), *typed]
    }


def _states_its_nodes(batch: GraphBatch, model: Any, owner: TypeName) -> bool:
    """Whether the graphs have ``num_nodes``: if the model does, or else if PyG could not count them."""
    for store in () if model is None else model.node_stores:
        if store_key(store) == owner and len(store):
            return "num_nodes" in store
    return not any(field[:3] in (("x", owner, NODE), ("pos", owner, NODE)) for field in batch._layout)


@functools.cache
def _empty_batch(base: Any) -> Any:
    """PyG inspects signatures whenever it builds a batch, which takes longer than filling one."""
    return pyg_data().Batch(_base_cls=base)


def _edge_ptr(name: TypeName, ends: torch.Tensor, node_ptrs: dict[TypeName, torch.Tensor]) -> torch.Tensor | None:
    """Each graph's first edge, or ``None`` if a stage has mixed the graphs' edges."""
    found = split_edges(id_array("edge_index", ends), *(id_array("ptr", node_ptrs[end]) for end in ends_of(name)))
    return None if found is None else torch.from_numpy(found[0]).to(ends.device)
