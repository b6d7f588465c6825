"""Reading each table once, and then joining them into a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from gbpipes.core.csc import with_info
from gbpipes.core.dates import TICKS
from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError
from gbpipes.core.types import TypeName, reverse_type
from gbpipes.datasets.array_dataset import ArrayDataset
from gbpipes.datasets.names import CategoryNames, NodeNames, names_from_parts
from gbpipes.datasets.notes import Notes, counted, listed
from gbpipes.datasets.readers.options import take_text_options
from gbpipes.datasets.relational.column import Column
from gbpipes.datasets.relational.features import Converted, convert
from gbpipes.datasets.relational.keys import EMPTY, NO_ROW, find_rows, key_at, primary_key
from gbpipes.datasets.relational.roles import Roles
from gbpipes.datasets.relational.sources import Source, is_file, open_table
from gbpipes.datasets.relational.times import NOT_A_TIME, Times
from gbpipes.datasets.time_splits import NEVER
from gbpipes.graph.edges import from_edges
from gbpipes.graph.fused import csc_of
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.jit import Array

TIMESTAMP = "timestamp"
_LIKELY_SECONDS = 10**8, 10**11  # from 1973 to 5138; less may be years or steps, and more may be milliseconds


@dataclasses.dataclass
class _Table:
    """What is kept of a table that has been read."""

    count: int
    key: list[Any] = dataclasses.field(default_factory=list)
    times: Times | None = None
    links: dict[tuple[str, ...], list[Column]] = dataclasses.field(default_factory=dict)
    columns: dict[str, Converted] = dataclasses.field(default_factory=dict)


def build_dataset(
    roles: dict[str, Roles], unit: str, missing_times: str, name: str | None, text_options: Mapping[str, Any]
) -> ArrayDataset:
    """What `from_tables` does, once its arguments have been checked."""
    notes = Notes()
    take_text_options(text_options, ())
    if text_options and not any(is_file(own.table) for own in roles.values()):
        raise BadTypeError(f"{listed(list(text_options))} is for text files, but no table is a file. Leave it out.")
    sources = {table: _open(table, own, text_options, notes) for table, own in roles.items()}
    tables = {table: _read(table, sources.pop(table), own, unit, missing_times, notes) for table, own in roles.items()}

    edges: dict[TypeName, tuple[Array, Array]] = {}
    for table, own in roles.items():
        for columns, target in own.links.items():
            edge_type = f"{table}:{'+'.join(columns)}:{target}"
            ends = _join(tables[table].links.pop(columns), target, tables[target].key, notes)
            pa.default_memory_pool().release_unused()
            if taken := {edge_type, reverse_type(edge_type)} & edges.keys():
                raise BadValueError(
                    f"Two links would give the edge type {min(taken, key=str)!r}. Rename one of their columns."
                )
            edges |= {edge_type: ends, reverse_type(edge_type): ends[::-1]}
    times = _timestamps(tables, unit, missing_times, notes)
    graph = from_edges(
        edges,
        {table: own.count for table, own in tables.items()},
        node_attributes={TIMESTAMP: times} if times else None,
        sort_by=TIMESTAMP if times else None,
    )
    if any(table.times is not None and table.times.rounded for table in tables.values()):
        csc = csc_of(graph)
        csc.assign(with_info(csc.parts, "node", TIMESTAMP, csc.info("node", TIMESTAMP)._replace(rounded=True)))

    features: dict[Any, Any] = {}
    categories: dict[str, dict[str, NodeNames]] = {}
    text: dict[str, dict[str, NodeNames]] = {}
    for table, read in tables.items():
        for column, converted in read.columns.items():
            if converted.feature is not None:
                features["node", table, column] = converted.feature
            if converted.categories is not None:
                categories.setdefault(table, {})[column] = CategoryNames(converted.categories)
            if converted.text is not None:
                text.setdefault(table, {})[column] = NodeNames(converted.text)
    names = {table: NodeNames(names_from_parts(own.key)) if own.key else None for table, own in tables.items()}
    dataset = ArrayDataset(graph, features, name=name, node_names=names, categories=categories, text=text)
    dataset.notes = notes.finish()
    buffers.release_idle()
    return dataset


def _open(table: str, roles: Roles, text_options: Mapping[str, Any], notes: Notes) -> Source:
    source = open_table(table, roles.table, text_options, roles.named, notes)
    for column, option in roles.named.items():
        if column not in source.names:
            raise UnknownNameError(
                f"{option} names the column {column!r} of {table!r}, whose columns are {listed(source.names, 30)}."
            )
    return source


def _read(name: str, source: Source, roles: Roles, unit: str, missing_times: str, notes: Notes) -> _Table:
    structure = list(roles.structure)
    others = [column for column in source.names if column not in structure and roles.kinds.get(column) != "skip"]
    count, columns = source.read([*structure, *others])
    if count >= 2**31:
        raise BadValueError(f"The table {name!r} has {count:,} rows, but from_tables takes fewer than 2**31.")

    def next_column(column: str) -> Column:
        return next(columns).split(roles.separators[column]) if column in roles.separators else next(columns)

    table, held = _Table(count), {column: next_column(column) for column in structure}
    table.links = {link: [held[column] for column in link] for link in roles.links}
    if roles.key:
        table.key = primary_key(name, [held[column] for column in roles.key])
    if roles.time is not None:
        table.times = _read_times(held[roles.time], unit, missing_times, notes)
    held.clear()
    for column in others:
        table.columns[column] = convert(next_column(column), roles.kinds.get(column), unit, notes)
        pa.default_memory_pool().release_unused()
    return table


def _read_times(column: Column, unit: str, missing_times: str, notes: Notes) -> Times:
    if pa.types.is_time(column.type):
        raise BadTypeError(f"The column {column.name!r} has times of day, without dates. Add the dates to it.")
    times = Times(column, unit)
    empty = times.values == NOT_A_TIME
    if empty.any():
        finding = (
            f"The column {column.name!r} has no time in {counted(int(empty.sum()), 'row')} "
            f"(the first: {column.place(int(empty.argmax()))})."
        )
        if missing_times == "error":
            raise BadValueError(f"{finding} Fill them in, or pass missing_times='future' or 'past'.")
        if missing_times == "warn":
            notes.doubt(
                f"{finding} Temporal samplers never take those rows. Pass missing_times='future' to accept that, or "
                "'past' to count them as older than all others."
            )
        else:
            notes.fact(f"{finding} They count as in the {missing_times}.")
    if times.rounded:
        are_steps = times.are_numbers and not _are_since_1970(times, unit)
        (notes.doubt if are_steps else notes.fact)(
            f"The times in {column.name!r} were rounded down to whole {unit}. A finer time_unit keeps their order."
        )
    return times


def _are_since_1970(times: Times, unit: str) -> bool:
    if not times.are_numbers:
        return True
    return _LIKELY_SECONDS[0] <= int(times.values.max(initial=0)) // TICKS[unit] < _LIKELY_SECONDS[1]


def _timestamps(tables: dict[str, _Table], unit: str, missing_times: str, notes: Notes) -> dict[str, Array]:
    """Each table's times, with gaps filled. They are dates, so that the graph knows their unit, if all seem to be."""
    timed = {name: table.times for name, table in tables.items() if table.times is not None}
    known = {name: times for name, times in timed.items() if (times.values != NOT_A_TIME).any()}
    other = [name for name, times in known.items() if not _are_since_1970(times, unit)]
    if 0 < len(other) < len(known):
        notes.doubt(
            f"The times of {listed(other)} are numbers that do not look like seconds since 1970, but they are compared "
            f"with those of {listed([name for name in known if name not in other])}. Convert them to dates."
        )
    gap = NEVER
    if missing_times == "past":
        gap = min((int(t.values[t.values != NOT_A_TIME].min()) for t in known.values()), default=0) - 1
    for times in timed.values():
        times.values[times.values == NOT_A_TIME] = gap
    return {name: times.values.view(np.int64 if other else f"datetime64[{unit}]") for name, times in timed.items()}


def _join(columns: list[Column], target: str, key: list[Any], notes: Notes) -> tuple[Array, Array]:
    """The rows that have a match in ``target``, and their matches. Each entry of a list is a key of its own."""
    link, owners = " and ".join(repr(column.name) for column in columns), np.arange(len(columns[0]), dtype=np.int32)
    if len(columns) == 1 and columns[0].is_list:
        entries, lengths = columns[0].flattened()
        columns, owners = [entries], np.repeat(owners, lengths)
    rows = find_rows(key, columns)
    if (unknown := np.flatnonzero(rows == NO_ROW)).size:
        parts = [column.to_arrow() for column in columns]
        notes.doubt(
            f"{link}: {len(unknown):,} of {counted(int((rows != EMPTY).sum()), 'key')} match no row of {target!r}, and "
            f"give no edge: {listed([key_at(parts, row) for row in unknown[:6]])}. The keys of {target!r} are such as "
            f"{listed([key_at(key, row) for row in range(min(3, len(key[0])))]) or 'none'}."
        )
    found = rows >= 0
    return (owners, rows) if found.all() else (owners[found], rows[found])
