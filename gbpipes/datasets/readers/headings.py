"""Guessing the roles of columns (source, target, ID, label, ...) from their names."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping

_FILLERS = {"id", "ids", "idx", "index", "node", "nodes", "vertex", "name", "key"}
_SOURCES = {"source", "sources", "src", "from", "origin"}
_TARGETS = {"target", "targets", "dst", "dest", "destination", "destinations", "to", "tgt", "trg"}
_PAIRS = [
    (_SOURCES, _TARGETS),
    ({"head"}, {"tail"}),
    ({"subject"}, {"object"}),
    ({"sender"}, {"receiver", "recipient"}),
    ({"citing"}, {"cited"}),
    ({"follower"}, {"followee", "followed", "following"}),
    ({"row"}, {"col", "column"}),
]
# These also name times, coordinates and features, so they count only in the first two columns or beside a filler.
_WEAK_PAIRS = [({"start"}, {"end"}), ({"u"}, {"v"}), ({"1"}, {"2"}), ({"a"}, {"b"})]

WEIGHT = {"weight", "weights", "edge weight"}
TIME = {"time", "timestamp", "timestamps", "time stamp", "ts", "date", "datetime", "date time", "unix time"}
LABEL = {"label", "labels", "class", "target", "category"}
RELATION = {"relation", "relationship", "predicate", "rel", "r", "p", "edge type", "relation type", "interaction"}
_ROW_NUMBER = {"", "unnamed 0", "index", "idx", "row", "row number", "no", "nr", "edge", "edge id", "index level 0"}
_THINGS = {"user", "item", "product", "movie", "paper", "author", "gene", "protein", "drug", "disease", "customer"}
_OTHER_WORDS = {"parent", "child", "person", "friend", "page", "entity", "account", "relation", "type", "rating"}
_OTHER_WORDS |= {"predicate"}
_ROLES = {word for pair in (*_PAIRS, *_WEAK_PAIRS) for side in pair for word in side}
_ROLES |= {"friend", "parent", "child", "neighbor", "neighbour", "other", "first", "second", "left", "right", "contact"}
_LISTS = {"features", "feat", "feats", "list", "vector", "embedding", "embeddings", "attributes", "values"}
_KNOWN = {
    word
    for group in (*itertools.chain(*_PAIRS), _FILLERS, WEIGHT, TIME, LABEL, _THINGS, _OTHER_WORDS, {"start", "end"})
    for word in group
}
_HUMP, _WORD = re.compile(r"(?<=[a-z])(?=[A-Z])"), re.compile(r"[^\W\d_]+|\d+")


@functools.lru_cache(1 << 16)
def words(name: str) -> list[str]:
    """A name's lower-case words. ``FromNodeId``, ``from_node_id`` and ``From node ID`` give the same ones."""
    return _WORD.findall((name if name.islower() else _HUMP.sub(" ", name)).casefold())


def is_one_of(name: str, phrases: set[str]) -> bool:
    """Whether a name is among ``phrases``, in any spelling and with or without a unit in brackets."""
    return _phrase(name) in phrases


@functools.lru_cache(1 << 16)
def _phrase(name: str) -> str:
    return " ".join(words(re.sub(r"\s[(\[].*[)\]]$", "", name) if name.endswith((")", "]")) else name))


def is_row_number(name: str) -> bool:
    """Whether a name is one that programs give to the numbers of rows."""
    return is_one_of(name, _ROW_NUMBER)


def is_node_id(name: str) -> bool:
    """Whether a name says no more than that its column identifies nodes."""
    return _FILLERS.issuperset(words(name) or [""]) and not is_row_number(name)


def is_some_id(name: str) -> bool:
    """Whether a name is such as ``user_id``."""
    return words(name)[-1:] == ["id"]


def is_typed_id(name: str) -> bool:
    """Whether a name is such as ``personId:ID`` or ``:START_ID(Actor)``, which no node would have."""
    return re.fullmatch(r"\w*:(START_|END_)?ID([({].*[)}])?", name) is not None


def name_two_kinds(first: str, second: str) -> bool:
    """Whether the names of two ends are of different kinds of thing, as ``userId`` and ``from_user``, ``to_book`` are.

    Each must have a word of its own that is no role such as ``source``, and one must be marked as a node or an end.
    """
    kinds, marked = [], False
    for name in first, second:
        parts = [
            part for word in words(name) for part in re.split(r"(?<=.)(id)$", re.sub("^uid$", "userid", word)) if part
        ]
        kinds.append({word for word in parts if word not in _FILLERS | _ROLES and not word.isdigit()})
        marked |= bool(set(parts) & (_FILLERS | _SOURCES | _TARGETS | _THINGS))  # a bare noun has no shape to go by
    return marked and all(kinds) and kinds[0].isdisjoint(kinds[1])


def names_a_list(name: str) -> bool:
    """Whether a name is such as ``features``, which may stand for all the columns from its own to the last."""
    return bool(set(words(name)) & _LISTS)


def is_familiar(name: str) -> bool:
    """Whether a cell reads like the name of a column. So do some names of nodes, such as ``user1``."""
    rest = [word for word in words(name) if word not in ("1", "2", "a", "b")]
    return bool(rest) and all(word in _KNOWN for word in rest)


def is_header(cells: list[str]) -> bool:
    """Whether a row of words reads like a header."""
    telling = any(is_some_id(c) or words(c) in (["node"], ["label"]) for c in cells)
    return (
        telling or " ".join(cells) in ("u v", "h r t", "s p o") or is_node_id(cells[0]) or all(map(is_familiar, cells))
    )


def named_ends(names: Mapping[int, str]) -> tuple[int, int] | None:
    """The source and target columns, if two names leave no doubt."""
    names = {column: name for column, name in names.items() if name and not _ROLES.isdisjoint(words(name))}
    for pair in _PAIRS:
        found = _find_pair(names, *pair)
        if found is not None:
            return found
    with_fillers = {column: name for column, name in names.items() if len(set(words(name)) - _FILLERS) == 1}
    with_fillers = {column: name for column, name in with_fillers.items() if set(words(name)) & _FILLERS}
    return next(filter(None, (_find_pair(with_fillers, *pair) for pair in _WEAK_PAIRS[:2])), None)


def likely_ends(names: Mapping[int, str]) -> tuple[int, int]:
    """The source and target among two or more columns: by their names, or else the first two."""
    found = named_ends(names)
    if found is not None:
        return found
    identifying = {column: name for column, name in names.items() if name and set(words(name)) & _FILLERS}
    first, second = list(names)[:2]
    for pair, candidates in itertools.product(_WEAK_PAIRS, (identifying, {c: names[c] for c in (first, second)})):
        found = _find_pair(candidates, *pair)
        if found is not None:
            return found
    backwards = set(words(names[first])) & _TARGETS or set(words(names[second])) & _SOURCES
    return (second, first) if backwards else (first, second)


def _find_pair(names: Mapping[int, str], sources: set[str], targets: set[str]) -> tuple[int, int] | None:
    """Two columns whose names differ only in a word of each set. The plainest such names win."""

    def rests(role: set[str]) -> list[tuple[list[str], bool, int]]:
        split = {column: words(name) for column, name in names.items()}
        return sorted(
            ([word for word in parts if word not in role | _FILLERS], "name" in parts, column)
            for column, parts in split.items()
            if role & set(parts)
        )

    candidates: dict[tuple[str, ...], list[int]] = {}
    for rest, _, target in rests(targets):
        candidates.setdefault(tuple(rest), []).append(target)
    for rest, _, source in rests(sources):
        for target in candidates.get(tuple(rest), ()):
            if source != target and not TIME & set(rest):
                return source, target
    return None
