"""Inferring whether an attribute belongs to nodes, edges or graphs, and putting single graphs in columns."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError, check_choice, describe, gb_warning
from gbpipes.core.types import TypeName, attribute_key, of_type
from gbpipes.kernels.cpu.collate import graph_of_rows
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.graph_columns import (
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
    end_axes,
    local_edges,
    offsets_of,
)

RESERVED_NAMES = frozenset(
    "edge_index batch ptr graph_ids nodes_mask edges_mask graphs_mask num_nodes num_edges num_graphs "  # noqa: SIM905
    "declare to to_pyg unbatch unpad unstack pin_memory is_pinned _layout _objects".split()
)
SPLIT_MASKS = ("train_mask", "val_mask", "test_mask")


class UnbatchableError(BadValueError):
    """An attribute does not have one row for each node, edge or graph."""


class RawGraph(NamedTuple):
    """One graph from PyG or DGL: its node counts and (2, E) edges by type, and its attributes."""

    nodes: dict[TypeName, int]
    edges: dict[TypeName, torch.Tensor]
    values: dict[Key, Any]
    """Tensors with at least one dimension, and objects."""
    indexes: frozenset[Key] = frozenset()
    """The attributes whose values are nodes."""


class RowType(NamedTuple):
    """The shape and dtype of an attribute's rows in one graph."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_real: bool
    """``False`` if the graph has no rows of it: ``torch.tensor([])`` has an arbitrary shape and dtype."""


class SetLayout(NamedTuple):
    """The layout of a set of graphs: each graph's row counts by axis, and the attributes that they have."""

    counts: dict[Axis, Array]
    fields: list[Field]
    objects: list[Key]
    row_types: dict[Key, list[RowType]]
    """The distinct row types of each attribute. They differ only in dtype."""


def settle_level(key: Key, fitting: Sequence[str], remedy: str) -> str:
    """The one level among those that an attribute's length fits. Customary names break a tie."""
    level = _evident_level(key, fitting)
    if level is None:
        raise BadValueError(
            f"The attribute {key[1]!r} is ambiguous: it has as many rows as there are "
            f"{' and as there are '.join(level + 's' for level in fitting)}. {remedy}"
        )
    return level


def _evident_level(key: Key, fitting: Sequence[str]) -> str | None:
    owner, name = key
    if len(fitting) == 1 or owner is not None:  # it was put on that type's nodes or edges
        return fitting[0]
    usual = NODE if name in ("x", "pos", "z") else name.partition("_")[0]
    return usual if usual in fitting and name != usual else None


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


def infer_layout(
    graphs: Iterable[RawGraph],
    levels: Mapping[Any, str],
    *,
    any_level: bool = False,
    earlier: SetLayout | None = None,
) -> SetLayout:
    """Infer the layout of some graphs in one pass, keeping none of them.

    Args:
        graphs: At least one.
        levels: Those that the user declared.
        any_level: Settle a tie arbitrarily.
        earlier: The layout of other graphs of the same dataset. Its types, levels and dtypes hold here too, and these
            graphs get those of its attributes for which they need no rows.
    """
    earlier = earlier or SetLayout({}, [], [], {})
    settled = {(field.owner, field.name): field for field in earlier.fields}
    sizes: dict[Axis, dict[int, int]] = collections.defaultdict(dict, {a: {} for a in earlier.counts if a != GRAPHS})
    lengths: dict[Key, dict[int, int]] = collections.defaultdict(dict, {key: {} for key in settled})
    row_types: dict[Key, dict[Any, None]] = collections.defaultdict(dict)
    indexes = {key for key, field in settled.items() if field.is_index}
    count = 0
    for count, graph in enumerate(graphs, 1):
        for name, nodes in graph.nodes.items():
            sizes[NODE, name][count - 1] = nodes
        for name, edges in graph.edges.items():
            sizes[EDGE, name][count - 1] = edges.shape[1]
        for key, value in graph.values.items():
            if isinstance(value, torch.Tensor):
                shape = tuple(value.shape)
                lengths[key][count - 1] = shape[0]
                row_types[key][shape[1:], value.dtype, shape[0] > 0] = None
            else:
                lengths[key][count - 1] = -1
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
    found = SetLayout(counts, [], [], {})
    for key, present in lengths.items():
        check_name(key[1])
        rows = dense(present)
        if (rows == -1).all():
            found.objects.append(key)
            continue
        declared = settled[key].level if key in settled else levels.get(key, levels.get(key[1]))
        fitting = [level for level in LEVELS[:2] if np.array_equal(counts.get((level, key[0]), ()), rows)]
        if rows[0] > 0 and (rows == rows[0]).all():
            fitting.append(GRAPH)
        if not present and declared not in fitting:  # only earlier graphs have it, as they may have labels
            continue
        if not fitting or declared not in (None, *fitting):
            raise _misfit(key, declared, rows, present, counts)
        level = declared or (fitting[0] if any_level else _level_by_rows(key, fitting, int(rows[0])))
        found.fields.append(Field(key[1], key[0], level, level == GRAPH and int(rows[0]) > 1, key in indexes))
        seen = [*earlier.row_types.get(key, ()), *map(RowType._make, row_types[key])]
        found.row_types[key] = _real_row_types(key, seen)
    return found


def _level_by_rows(key: Key, fitting: list[str], first_rows: int) -> str:
    """The level of an attribute that nobody declared."""
    remedy = f"Declare it, as in levels={{{key[1]!r}: {fitting[-1]!r}}}."
    if fitting[1:] == [GRAPH] and first_rows > 1 and _evident_level(key, fitting) is None:
        if key[1] not in SPLIT_MASKS:
            gb_warning(
                f"The attribute {key[1]!r} is taken to have a row for each {fitting[0]}, but every graph has "
                f"{first_rows} {fitting[0]}s, so it may as well belong to the whole graph. Declare it, with "
                f"levels={{{key[1]!r}: {fitting[0]!r}}} or levels={{{key[1]!r}: 'graph'}}."
            )
        return fitting[0]
    return settle_level(key, fitting, remedy)


def _real_row_types(key: Key, seen: list[RowType]) -> list[RowType]:
    """The row types of the graphs that have rows, or if none has, the one with the most dimensions."""
    real = [row_type for row_type in dict.fromkeys(seen) if row_type.is_real]
    shapes = {row_type.shape for row_type in real}
    if len(shapes) > 1:
        raise UnbatchableError(
            f"The rows of {key[1]!r}{of_type(key[0])} must have one shape in all graphs, but have "
            f"{sorted(shapes)[:4]}. Reshape that attribute, or exclude it."
        )
    return real or [max(seen, key=lambda row_type: len(row_type.shape))]


def gather(graphs: Sequence[RawGraph], found: SetLayout) -> Columns:
    """Copy graphs into columns, given their `infer_layout`."""
    offsets = {axis: offsets_of(counts) for axis, counts in found.counts.items()}
    edges = {}
    for name in [name for level, name in offsets if level == EDGE]:
        parts = [graph.edges[name] for graph in graphs if name in graph.edges]
        ends = torch.cat(parts, 1).cpu().numpy() if parts else np.empty((2, 0), np.int64)
        edges[name] = local_edges(name, ends, offsets)
    values = {}
    for field in found.fields:
        key = field.owner, field.name
        parts = [graph.values[key] for graph in graphs if key in graph.values]
        values[field] = _column(field, [part for part in parts if part.shape[0]], found.row_types[key])
        if field.is_index:
            _check_index(field, values[field], offsets)
    objects = {key: [graph.values[key] for graph in graphs] for key in found.objects}
    return Columns(offsets, edges, values, objects, np.arange(len(graphs), dtype=np.int64))


def _column(field: Field, parts: list[torch.Tensor], row_types: list[RowType]) -> torch.Tensor:
    """The parts end to end, in the dtype to which torch promotes all of ``row_types``."""
    dtype = functools.reduce(torch.promote_types, [row_type.dtype for row_type in row_types])
    if not parts:
        return torch.empty((0, *row_types[0].shape), dtype=dtype, device="cpu")
    if len(row_types) > 1:
        integers = [part for part in parts if not (part.is_floating_point() or part.is_complex())]
        if integers:
            check_not_rounded(f"{field.name!r}{of_type(field.owner)}", torch.cat(integers), dtype)
        parts = [part.to(dtype) for part in parts]
    return as_column(torch.stack(parts) if field.is_block else torch.cat(parts))


def check_not_rounded(what: str, integers: torch.Tensor, dtype: torch.dtype) -> None:
    """Raise unless the integers of an attribute keep their values in the ``dtype`` that its other values need."""
    rounded = integers[integers.to(dtype).to(integers.dtype) != integers] if dtype.is_floating_point else integers[:0]
    if len(rounded):
        raise UnbatchableError(
            f"The attribute {what} mixes integers with {dtype} values, so {rounded[0].item()} would be rounded. Give "
            "it one dtype in all graphs, such as torch.float64, or exclude it."
        )


def _check_index(field: Field, column: torch.Tensor, offsets: dict[Axis, Array]) -> None:
    graphs = graph_of_rows(offsets[field.axis])
    limits = torch.from_numpy(np.diff(offsets[NODES])[graphs]).view(-1, *[1] * (column.ndim - 1))
    outside = ((column < 0) | (column >= limits)).nonzero()
    if len(outside) or (len(column) and column.dtype not in (torch.int32, torch.int64)):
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
