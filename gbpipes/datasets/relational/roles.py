"""What the arguments of `from_tables` say about each table's columns."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError, check_choice, describe
from gbpipes.core.types import CANONICAL_ETYPE_DELIMITER
from gbpipes.datasets.notes import listed

KINDS = ("number", "flag", "date", "category", "text", "skip")


@dataclasses.dataclass
class Roles:
    """A table as it was given, and the roles of its columns."""

    table: Any
    key: tuple[str, ...] = ()
    time: str | None = None
    links: dict[tuple[str, ...], str] = dataclasses.field(default_factory=dict)
    """By the columns of a foreign key, the table that it points to."""
    separators: dict[str, str] = dataclasses.field(default_factory=dict)
    kinds: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def structure(self) -> dict[str, str]:
        """The columns that make the graph and are not features, each with the argument that names it."""
        times = {} if self.time is None else {self.time: "times"}
        return times | dict.fromkeys(self.key, "keys") | {column: "links" for link in self.links for column in link}

    @property
    def named(self) -> dict[str, str]:
        """Every column that the arguments name, with the argument."""
        return dict.fromkeys(self.kinds, "kinds") | dict.fromkeys(self.separators, "lists") | self.structure


def table_roles(tables: Any, keys: Any, links: Any, times: Any, lists: Any, kinds: Any) -> dict[str, Roles]:
    """Check the arguments against each other, and sort them by table. They add to those of a RelBench database."""
    tables = getattr(tables, "table_dict", tables)
    if not isinstance(tables, Mapping) or not tables:
        raise BadTypeError(
            f"tables must be a dict of tables by name, or a RelBench Database, but is {describe(tables)}"
            f"{' without any' if isinstance(tables, Mapping) else ''}."
        )
    roles = {_checked_word("A table's name", name): _own_roles(table) for name, table in tables.items()}
    for name, key in _entries("keys", keys, "{'person': 'id'}"):
        _table("keys", roles, name).key = _columns(f"keys[{name!r}]", key)
    for name, time in _entries("times", times, "{'visit': 'at'}"):
        if not isinstance(time, str):
            raise BadTypeError(f"times[{name!r}] must be the name of a column, but is {describe(time)}.")
        _table("times", roles, name).time = time
    for link, target in _entries("links", links, "{'visit.who': 'person'}"):
        owners, columns = zip(*(_split("links", roles, part) for part in _columns("A key of links", link)))
        if len(set(owners)) > 1:
            raise BadValueError(f"The columns of the link {link!r} must be in one table, but are in {listed(owners)}.")
        roles[owners[0]].links[columns] = target
    if isinstance(lists, (str, list, tuple)):
        lists = dict.fromkeys(_columns("lists", lists) if lists else (), "|")
    for column, separator in _entries("lists", lists, "{'film.genres': '|'}"):
        if not isinstance(separator, str) or not separator:
            raise BadValueError(f"lists[{column!r}] must be a separator such as '|', but is {describe(separator)}.")
        name, own = _split("lists", roles, column)
        roles[name].separators[own] = separator
    for column, kind in _entries("kinds", kinds, "{'film.title': 'text'}"):
        name, own = _split("kinds", roles, column)
        roles[name].kinds[own] = check_choice(f"kinds[{column!r}]", kind, KINDS)
    for name in roles:
        _check_table(name, roles)
    return roles


def _own_roles(table: Any) -> Roles:
    """A RelBench table knows its key, links and time."""
    if not hasattr(table, "fkey_col_to_pkey_table"):
        return Roles(table)
    links: dict[tuple[str, ...], str] = {(column,): to for column, to in table.fkey_col_to_pkey_table.items()}
    return Roles(table.df, () if table.pkey_col is None else (table.pkey_col,), table.time_col, links)


def _check_table(name: str, roles: dict[str, Roles]) -> None:
    own = roles[name]
    for columns, target in own.links.items():
        link, key = " and ".join(repr(f"{name}.{column}") for column in columns), _table("links", roles, target).key
        if not key:
            raise BadValueError(f"{link} points to {target!r}, which has no key. Name its column in keys=.")
        if len(key) != len(columns):
            raise BadValueError(
                f"{link} cannot point to {target!r}, whose key is {listed(key)}. Give a column for each of those, in "
                "their order: links={('visit.site', 'visit.room'): 'room'}."
            )
        for column in columns:
            _checked_word("The column of a link", column)
    for column in (*own.separators, *own.kinds):
        is_list_of_links = (column,) in own.links and column not in (*own.key, own.time, *own.kinds)
        if (column in own.structure and not is_list_of_links) or (column in own.separators and column in own.kinds):
            raise BadValueError(
                f"'{name}.{column}' is in both {own.structure.get(column, 'lists')} and "
                f"{'kinds' if column in own.kinds else 'lists'}. Leave it out of one, or give the table a copy of it."
            )


def _entries(option: str, value: Any, example: str) -> Any:
    if value is not None and not isinstance(value, Mapping):
        raise BadTypeError(f"{option} must be a dict such as {example}, but is {describe(value)}.")
    return (value or {}).items()


def _checked_word(what: str, name: Any) -> str:
    if not isinstance(name, str) or not name or CANONICAL_ETYPE_DELIMITER in name:
        raise BadValueError(f"{what} becomes part of an edge type, so it must be text without ':', not {name!r}.")
    return name


def _table(option: str, roles: dict[str, Roles], name: Any) -> Roles:
    if not isinstance(name, str) or name not in roles:
        raise UnknownNameError(f"{option} names the table {name!r}, but the tables are {list(roles)}.")
    return roles[name]


def _columns(what: str, value: Any) -> tuple[str, ...]:
    columns = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    if not columns or not all(isinstance(column, str) for column in columns) or len(set(columns)) < len(columns):
        raise BadTypeError(f"{what} must be a column's name, or several different ones, but is {value!r}.")
    return columns


def _split(option: str, roles: dict[str, Roles], column: Any) -> tuple[str, str]:
    """``"table.column"`` in two. Either may have dots of its own."""
    owners = [name for name in roles if isinstance(column, str) and column.startswith(f"{name}.")]
    if not owners:
        raise UnknownNameError(f"{option} has {column!r}, but needs 'table.column' for a table among {list(roles)}.")
    name = max(owners, key=len)
    return name, column[len(name) + 1 :]
