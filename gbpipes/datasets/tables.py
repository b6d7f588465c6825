"""Building a typed graph with features from database tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gbpipes.core.dates import TICKS
from gbpipes.core.errors import check_choice
from gbpipes.datasets.array_dataset import ArrayDataset, checked_name


def from_tables(
    tables: Any,
    *,
    keys: Mapping[str, str | Sequence[str]] | None = None,
    links: Mapping[str | tuple[str, ...], str] | None = None,
    times: Mapping[str, str] | None = None,
    time_unit: str = "s",
    missing_times: str = "warn",
    lists: Mapping[str, str] | Sequence[str] | None = None,
    kinds: Mapping[str, str] | None = None,
    name: str | None = None,
    **text_options: Any,
) -> ArrayDataset:
    """Build a dataset from related tables: a node for each row, and an edge for each foreign key.

    Row i of a table is node i of that type. The link ``"visit.who": "person"`` gives the edge types
    ``visit:who:person`` and ``person:rev_who:visit``, with each node's in-edges in time order. An empty foreign key
    gives no edge, and those that match no row are counted in a warning. A repeated primary key is an error.

    Every other column is a node feature under its own name. Numbers and flags keep their dtype, dates count
    ``time_unit`` since 1970, categories are int64 codes, and lists are sparse. The result has the keys in
    ``node_names[table]``, the names of codes in ``categories[table][column]``, and free text in
    ``text[table][column]``.

    Args:
        tables: A dict by name of pandas, Polars or Arrow tables, dicts of columns, or paths of CSV or Parquet
            files. A file may be a dict with its ``"path"``, its own text options, and ``"names"`` for its columns.
            Or a RelBench ``Database``, which has its own keys, links and times.
        keys: By table, the column or columns of its primary key. Only a table that links point to needs one.
        links: For each foreign key ``"table.column"``, or tuple of those, the table that it points to.
        times: By table, the column that becomes the int64 node attribute ``"timestamp"``. Dates without a zone
            are in UTC, and numbers count seconds.
        time_unit: ``"s"``, ``"ms"``, ``"us"`` or ``"ns"``. Times are rounded down to it.
        missing_times: A row without a time counts as ``"future"``, so that temporal samplers never take it, or as
            ``"past"``, just before all other rows, or is an ``"error"``. ``"warn"`` is ``"future"`` with a warning.
        lists: Columns of text such as ``a|b``, as ``"table.column"``; or a dict with the separator of each.
        kinds: For a ``"table.column"`` that should not be guessed: ``"number"``, ``"flag"``, ``"date"``,
            ``"category"``, ``"text"``, or ``"skip"`` to leave it out.
        name: The ``dataset_name``.
        **text_options: As in `read_edges`, for every text file.

    >>> people = {"id": ["ann", "bob"], "age": [31, 45]}
    >>> visits = {"who": ["bob", "ann", "bob"], "at": ["2024-03-01", "2024-01-01", "2024-02-01"]}
    >>> dataset = from_tables(
    ...     {"person": people, "visit": visits},
    ...     keys={"person": "id"}, links={"visit.who": "person"}, times={"visit": "at"},
    ... )
    >>> dataset.graph.num_edges
    {'person:rev_who:visit': 3, 'visit:who:person': 3}
    >>> dataset.feature.read("node", "person", "age", dataset.node_names["person"].ids(["bob"]))
    tensor([45])
    """
    from gbpipes.datasets.relational.build import build_dataset
    from gbpipes.datasets.relational.roles import table_roles

    check_choice("time_unit", time_unit, tuple(TICKS))
    check_choice("missing_times", missing_times, ("warn", "future", "past", "error"))
    roles = table_roles(tables, keys, links, times, lists, kinds)
    return build_dataset(roles, time_unit, missing_times, checked_name(name), text_options)
