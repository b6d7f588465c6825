"""Pytree nodes that ``torch.export`` can trace, save and load, and a quick way to take trees apart."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from gbpipes.core.errors import BadValueError

_VERSION = 1

Outline = list[tuple[Any, Any, list[int]]]
"""A pytree without its leaves. For each node, children first, it has the function that builds the node, that
function's context, and the children: ``i`` for leaf ``i``, and ``~i`` for node ``i``. Equal outlines mean equal trees.
"""


def allow_in_torch_load(*allowed: Any) -> None:
    """Let plain ``torch.load`` use these classes and functions, which must only build data."""
    if hasattr(torch.serialization, "add_safe_globals"):  # earlier versions allow everything by default
        torch.serialization.add_safe_globals(list(allowed))


def register_node(
    cls: type,
    flatten: Callable[[Any], tuple[list[Any], Any]],
    rebuild: Callable[[Iterable[Any], Any], Any],
    keys: Callable[[Any], Iterable[Any]],
) -> None:
    """Make ``cls`` a pytree node. ``keys`` gives the children's keys from the structure that ``flatten`` returns.

    A structure is made of strings, numbers, tuples, and named tuples that the module of ``cls`` has imported.
    """
    ours = cls.__module__.startswith("gbpipes.")
    known = vars(sys.modules[cls.__module__]) if ours else {}
    tuples = {name: value for name, value in known.items() if isinstance(value, type) and hasattr(value, "_fields")}
    if ours:  # a saved program holds its example batch
        allow_in_torch_load(cls, *tuples.values())

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        children, structure = flatten(node)
        return list(zip(keys(structure), children)), structure

    def load(text: str) -> Any:
        stored = json.loads(text)
        if stored["version"] > _VERSION:
            raise BadValueError(
                f"This program's {cls.__name__} has format version {stored['version']}, but this gbpipes reads up to "
                f"{_VERSION}. Upgrade gbpipes, or export the program again."
            )
        return _decoded(stored["structure"], tuples)

    options: dict[str, Any] = {"flatten_with_keys_fn": flatten_with_keys} if hasattr(pytree, "GetAttrKey") else {}
    pytree.register_pytree_node(
        cls,
        flatten,
        rebuild,
        serialized_type_name=f"{'gbpipes' if ours else cls.__module__}.{cls.__qualname__}",
        to_dumpable_context=lambda structure: json.dumps({"version": _VERSION, "structure": _encoded(structure)}),
        from_dumpable_context=load,
        **options,  # torch 2.2 has no keys
    )


class _EndedKey(getattr(pytree, "GetAttrKey", object)):  # type: ignore[misc]
    """An attribute whose name starts another's. torch replaces paths as text, so this one's text must show its end."""

    def __str__(self) -> str:
        return f".{self.name} "


def attribute_keys(names: Sequence[str]) -> list[Any]:
    """The keys of children that are attributes."""
    starts = {name for name in names for other in names if other != name and other.startswith(name)}
    return [_EndedKey(name) if name in starts else pytree.GetAttrKey(name) for name in names]


def _encoded(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return {type(value).__name__: _encoded(tuple(value))}
    if isinstance(value, tuple):
        return [*map(_encoded, value)]
    return value.item() if hasattr(value, "item") else value


def _decoded(value: Any, classes: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        ((name, fields),) = value.items()
        return classes[name]._make(_decoded(fields, classes))
    if isinstance(value, list):
        return tuple(_decoded(item, classes) for item in value)
    return _NaN(value) if isinstance(value, float) and math.isnan(value) else value


class _NaN(float):
    """A loaded pad value, which must equal the NaN in the structure of a batch."""

    __hash__ = float.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, float) and math.isnan(other)


class _TupleKeyed:
    """Stands for a dict with tuples as keys while it is flattened, because torch would load those keys as lists."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        self.entries = entries


register_node(
    _TupleKeyed,
    lambda node: (list(node.entries.values()), tuple(node.entries)),
    lambda values, keys: dict(zip(keys, values)),
    lambda keys: map(pytree.MappingKey, keys),
)


def with_storable_keys(value: Any) -> Any:
    """An attribute as the child of a node: a dict, or each dict of a list, in a form whose keys survive saving."""
    if type(value) is dict:
        return _TupleKeyed(value) if tuple in map(type, value) else value
    if type(value) is list and value and type(value[0]) is dict:
        return [*map(with_storable_keys, value)]
    return value


def flatten(tree: Any, first: Sequence[torch.Tensor] = ()) -> tuple[list[Any], Outline]:
    """The leaves and the outline of a tree that is no leaf itself, several times as fast as torch's function.

    A tensor that the tree holds twice is one leaf, and ``None`` is none. The leaves begin with ``first``.
    """
    leaves: list[Any] = list(first)
    outline: Outline = []
    _take_apart(tree, leaves, {id(tensor): i for i, tensor in enumerate(first)}, outline)
    return leaves, outline


def unflatten(leaves: Sequence[Any], outline: Outline) -> Any:
    """The inverse of `flatten`."""
    values = [*leaves, *[None] * len(outline)]
    for i, (build, context, children) in enumerate(outline):
        if build is not None:
            values[~i] = build([*map(values.__getitem__, children)], context)
    return values[-len(outline)]


def _take_apart(value: Any, leaves: list[Any], places: dict[int, int], outline: Outline) -> int:
    """Add a node or a leaf, and return its number."""
    if value is None:
        outline.append((None, None, []))
        return -len(outline)
    kind, nodes = type(value), pytree.SUPPORTED_NODES
    node = None if kind is torch.Tensor else nodes.get(kind) or nodes.get(pytree._get_node_type(value))
    if node is not None:
        children, context = node.flatten_fn(value)
        outline.append((node.unflatten_fn, context, [_take_apart(own, leaves, places, outline) for own in children]))
        return -len(outline)
    new = len(leaves)
    place = places.setdefault(id(value), new) if isinstance(value, torch.Tensor) else new
    if place == new:
        leaves.append(value)
    return place
