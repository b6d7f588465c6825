"""Settling whether an attribute belongs to nodes, edges or graphs, and putting single graphs in columns."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes._errors import BadTypeError, BadValueError, UnknownNameError, check_choice, describe
from gbpipes._types import TypeName, of_type
from gbpipes.batch.graph_columns import (
    EDGE,
    GRAPH,
    GRAPHS,
    LEVELS,
    NODE,
    NODES,
    Axis,
    Columns,
    Field,
    Key,
    as_column,
    attribute_key,
    end_axes,
    local_edges,
    offsets_of,
)
from gbpipes.kernels.cpu.collate import graph_of_rows
from gbpipes.kernels.cpu.jit import Array

RESERVED_NAMES = frozenset(
    "edge_index batch ptr graph_ids nodes_mask edges_mask graphs_mask num_nodes num_edges num_graphs "  # noqa: SIM905
    "declare to to_pyg unbatch unpad unstack pin_memory is_pinned _layout _objects".split()
)


class UnbatchableError(BadValueError):
    """An attribute does not have one row for each node, edge or graph."""


class RawGraph(NamedTuple):
    """One graph, as another library holds it."""

    nodes: dict[TypeName, int]
    edges: dict[TypeName, torch.Tensor]
    values: dict[Key, Any]
    """Tensors with at least one dimension, and objects."""
    indexes: frozenset[Key] = frozenset()
    """The attributes whose values are nodes."""


class Survey(NamedTuple):
    """What holds over a whole set of graphs."""

    counts: dict[Axis, Array]
    fields: list[Field]
    objects: list[Key]

    @property
    def levels(self) -> dict[Any, str]:
        return {(field.owner, field.name): field.level for field in self.fields}


def settle_level(key: Key, fitting: Sequence[str], remedy: str) -> str:
    """The one level among those that an attribute's length fits. Customary names break a tie."""
    owner, name = key
    if len(fitting) == 1:
        return fitting[0]
    if owner is not None:  # it was put on that type's nodes or edges
        return fitting[0]
    usual = NODE if name in ("x", "pos", "z") else name.partition("_")[0]
    if usual in fitting and name != usual:
        return usual
    raise BadValueError(
        f"The attribute {name!r} is ambiguous: it has as many rows as there are "
        f"{' and as there are '.join(level + 's' for level in fitting)}. {remedy}"
    )


def check_levels(levels: Mapping[Any, str] | None) -> dict[Any, str]:
    """Declared levels, by name or by ``(type, name)``."""
    if not isinstance(levels, (Mapping, type(None))):
        raise BadTypeError(f"levels must be a dict such as {{'y': 'graph'}}, but is {describe(levels)}.")
    return {
        attribute_key(key): check_choice(f"levels[{key!r}]", level, LEVELS) for key, level in (levels or {}).items()
    }


def check_known(argument: str, given: Mapping[Any, Any], fields: Sequence[Field]) -> None:
    """Raise if a dict by name or by ``(type, name)`` has an entry for an attribute that does not exist."""
    known = {*(field.name for field in fields), *((field.owner, field.name) for field in fields)}
    for key in given.keys() - known:
        raise UnknownNameError(f"{argument} names {key!r}, but the tensors are {sorted({f.name for f in fields})}.")


def check_iterable(name: str, value: Any) -> Any:
    """Return ``value`` if a loop can go over it, as over a dataset that can only be indexed."""
    if isinstance(value, str) or not (isinstance(value, Iterable) or hasattr(value, "__getitem__")):
        raise BadTypeError(f"{name} must be a list or another iterable, but is {describe(value)}.")
    return value


def check_indexable(name: str, value: Any) -> Any:
    """Return ``value`` if it is a dataset with a length, whose graphs can be read by position."""
    is_sequence = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    if not is_sequence or isinstance(value, (str, Mapping, torch.utils.data.IterableDataset)):
        raise BadTypeError(
            f"{name} must have a length and be indexable, but is {describe(value)}. For a stream, give torch's "
            "DataLoader one of the collaters."
        )
    return value


def check_name(name: Any) -> str:
    """Return an attribute's name, unless batches need it for themselves."""
    if not isinstance(name, str):
        raise BadTypeError(f"An attribute's name must be a string, but is {describe(name)}.")
    if name in RESERVED_NAMES:
        raise UnbatchableError(f"Batches use the name {name!r} themselves. Rename that attribute, or exclude it.")
    return name


def survey(graphs: Iterable[RawGraph], levels: Mapping[Any, str], *, any_level: bool = False) -> Survey:
    """Look at every graph once, keeping none. ``any_level`` settles a tie arbitrarily."""
    sizes: dict[Axis, dict[int, int]] = collections.defaultdict(dict)
    lengths: dict[Key, dict[int, int]] = collections.defaultdict(dict)
    indexes: set[Key] = set()
    count = 0
    for count, graph in enumerate(graphs, 1):
        for name, nodes in graph.nodes.items():
            sizes[NODE, name][count - 1] = nodes
        for name, edges in graph.edges.items():
            sizes[EDGE, name][count - 1] = edges.shape[1]
        for key, value in graph.values.items():
            lengths[key][count - 1] = value.shape[0] if isinstance(value, torch.Tensor) else -1
        indexes |= graph.indexes
    if not count:
        raise BadValueError("There are no graphs, so nothing tells their types and attributes. Give at least one.")

    def dense(found: dict[int, int]) -> Array:
        vector = np.zeros(count, np.int64)
        vector[[*found]] = [*found.values()]
        return vector

    ends = [end for level, name in sizes if level == EDGE for end in end_axes(name)]
    axes = sorted(dict.fromkeys([*sizes, *ends]), key=lambda axis: axis[0] == EDGE)
    counts = {**{axis: dense(sizes[axis]) for axis in axes}, GRAPHS: np.ones(count, np.int64)}
    found = Survey(counts, [], [])
    for key, present in lengths.items():
        check_name(key[1])
        rows = dense(present)
        if (rows == -1).all():
            found.objects.append(key)
            continue
        declared = levels.get(key, levels.get(key[1]))
        fitting = [level for level in LEVELS[:2] if np.array_equal(counts.get((level, key[0]), ()), rows)]
        is_constant = rows[0] > 0 and (rows == rows[0]).all()
        if is_constant and (rows[0] == 1 or declared == GRAPH or not fitting):
            fitting.append(GRAPH)
        if not fitting or declared not in (None, *fitting):
            raise _misfit(key, declared, rows, present, counts)
        remedy = f"Declare it, as in levels={{{key[1]!r}: {fitting[-1]!r}}}."
        level = declared or settle_level(key, fitting[:1] if any_level else fitting, remedy)
        found.fields.append(Field(key[1], key[0], level, level == GRAPH and int(rows[0]) > 1, key in indexes))
    return found


def gather(graphs: Sequence[RawGraph], found: Survey) -> Columns:
    """Copy the graphs that were surveyed into columns."""
    offsets = {axis: offsets_of(counts) for axis, counts in found.counts.items()}
    edges = {}
    for name in [name for level, name in offsets if level == EDGE]:
        ends = torch.cat([graph.edges[name] for graph in graphs if name in graph.edges], 1)
        edges[name] = local_edges(name, ends.cpu().numpy(), offsets)
    values = {}
    for field in found.fields:
        key = field.owner, field.name
        parts = [graph.values[key] for graph in graphs if key in graph.values]
        parts = [part for part in parts if part.shape[0]] or parts[:1]  # an empty one may have any width or dtype
        shapes = {part.shape[1:] for part in parts}
        if len(shapes) > 1:
            raise UnbatchableError(
                f"The rows of {field.name!r}{of_type(field.owner)} must have one shape in all graphs, but have "
                f"{sorted(map(tuple, shapes))[:4]}. Reshape that attribute, or exclude it."
            )
        values[field] = as_column(torch.stack(parts) if field.is_block else torch.cat(parts))
        if field.is_index:
            _check_index(field, values[field], offsets)
    objects = {key: [graph.values[key] for graph in graphs] for key in found.objects}
    return Columns(offsets, edges, values, objects, np.arange(len(graphs)))


def _check_index(field: Field, column: torch.Tensor, offsets: dict[Axis, Array]) -> None:
    graphs = graph_of_rows(offsets[field.axis])
    limits = torch.from_numpy(np.diff(offsets[NODES])[graphs]).view(-1, *[1] * (column.ndim - 1))
    outside = ((column < 0) | (column >= limits)).nonzero()
    if len(outside) or column.dtype not in (torch.int32, torch.int64):
        culprit = f"graph {graphs[outside[0, 0]]} has no such node" if len(outside) else f"its dtype is {column.dtype}"
        raise UnbatchableError(
            f"PyG renumbers {field.name!r} as if it held nodes, but {culprit}. Give that attribute a name without "
            "'index', or exclude it."
        )


def _misfit(
    key: Key, declared: str | None, rows: Array, present: dict[int, int], counts: dict[Axis, Array]
) -> Exception:
    what = f"{key[1]!r}{of_type(key[0])}"
    if len(present) < len(rows):
        absent = next(graph for graph in range(len(rows)) if graph not in present)
        return UnbatchableError(f"Graph {absent} lacks the attribute {what}. Give it to every graph, or exclude it.")
    expected = {level: counts[level, key[0]] for level in LEVELS[:2] if (level, key[0]) in counts}
    expected[GRAPH] = np.full_like(rows, rows[0])
    nearest = declared if declared in expected else max(expected, key=lambda level: (expected[level] == rows).sum())
    graph = int((expected[nearest] != rows).argmax())
    own = ", ".join(f"{expected[level][graph]} {level}s" for level in expected if level != GRAPH)
    return UnbatchableError(
        f"The attribute {what} must have a row for each {declared or 'node, edge or graph'}, but graph {graph} "
        f"({own or 'as a whole'}) has {f'{rows[graph]} rows' if rows[graph] >= 0 else 'no tensor'} of it. "
        "Mend that attribute, or exclude it."
    )
