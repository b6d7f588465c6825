"""What batches, layers and CSC pairs share: copying, moving, printing and being a pytree."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import torch

from gbpipes.core.errors import check_device, check_flag
from gbpipes.core.trees import attribute_keys, register_node, with_storable_keys
from gbpipes.core.types import map_leaves

R = TypeVar("R", bound="Record")

REMOVE: Any = object()


class Record:
    """A bag of attributes, mostly tensors. Every subclass is a pytree of the attributes that are set.

    Attributes whose names are in ``_static`` are part of the tree's structure, not leaves.
    """

    _static: ClassVar[tuple[str, ...]] = ()
    _carried: ClassVar[tuple[str, ...]] = ()
    """Names in ``__slots__``, which are no part of the tree, that a copy keeps."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)

        def rebuild(values: Iterable[Any], structure: Any) -> Record:
            names, static = structure
            return unchecked(cls, **dict(zip(names, values)), **dict(static))

        register_node(cls, _flatten, rebuild, lambda structure: attribute_keys(structure[0]))

    def _printed(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None and not name.startswith("_")]

    def __repr__(self) -> str:
        head = f"{type(self).__name__}("
        lines = [
            f"{name}={getattr(self, name)!r}".replace("\n", "\n" + " " * (len(name) + 1)) for name in self._printed()
        ]
        return head + ",\n".join(lines).replace("\n", "\n" + " " * len(head)) + ")"

    def to(self: R, device: torch.device | str | int, non_blocking: bool = False) -> R:
        """Move every attribute to ``device``, in place, and return this record."""
        return become(self, map_record(self, mover(device, non_blocking)))

    def pin_memory(self: R) -> R:
        """Copy every tensor to page-locked memory, in place, and return this record."""
        return become(self, map_record(self, lambda leaf: leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf))

    def is_pinned(self) -> bool:
        """Whether every tensor is in page-locked memory."""
        return all(leaf.is_pinned() or not leaf.numel() for leaf in tensors_in(self))


def unchecked(cls: type[R], /, **attributes: Any) -> R:
    """A record with these attributes, built without its constructor's checks."""
    record = cls.__new__(cls)
    record.__dict__ = attributes
    return record


def replace(record: R, /, **changes: Any) -> R:
    """A shallow copy with some attributes replaced."""
    copy = record.__class__.__new__(record.__class__)
    copy.__dict__ = record.__dict__ | changes
    for name in record._carried:
        setattr(copy, name, getattr(record, name))
    return copy


def become(record: R, other: R) -> R:
    """Give ``record`` the attributes of ``other``, and return it."""
    record.__dict__.update(other.__dict__)
    return record


def map_record(record: R, function: Callable[[Any], Any], names: Iterable[str] | None = None) -> R:
    """A copy with ``function`` applied to each leaf of the named attributes, inside nested records too."""
    done: dict[int, Any] = {}  # one layer's rows are the next one's columns: convert them once

    def convert(leaf: Any) -> Any:
        if id(leaf) not in done:
            done[id(leaf)] = rebuild(leaf, None) if isinstance(leaf, Record) else function(leaf)
        return done[id(leaf)]

    def rebuild(own: Any, chosen: Iterable[str] | None) -> Any:
        values, static = own.__dict__, own._static
        present = [name for name in (values if chosen is None else chosen) if name in values and name not in static]
        return replace(own, **{name: map_leaves(convert, values[name]) for name in present})

    return rebuild(record, names)


def replace_at(root: Any, changes: Mapping[tuple[Any, ...], Any]) -> Any:
    """A copy of nested records, dicts and lists, with the values at these paths replaced or, by `REMOVE`, gone."""
    is_sequence = isinstance(root, (list, tuple))
    held: Any = dict(enumerate(root) if is_sequence else vars(root) if isinstance(root, Record) else root)
    below: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for path, value in changes.items():
        if len(path) > 1:
            below.setdefault(path[0], {})[path[1:]] = value
        elif value is REMOVE:
            held.pop(path[0], None)
        else:
            held[path[0]] = value
    for step, inner in below.items():
        held[step] = replace_at(held.get(step, {}), inner)
    if is_sequence:
        return type(root)(*held.values()) if hasattr(root, "_fields") else type(root)(held.values())
    return unchecked(type(root), **held) if isinstance(root, Record) else held


def mover(device: torch.device | str | int, non_blocking: bool = False) -> Callable[[Any], Any]:
    """A function that moves whatever has a ``to`` method."""
    device, non_blocking = check_device(device), check_flag("non_blocking", non_blocking)

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return move


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The distinct tensors in nested records, dicts, lists and tuples."""
    found, pending = {}, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            found[id(item)] = item
        elif isinstance(item, (Record, dict)):
            pending += (item if isinstance(item, dict) else vars(item)).values()
        elif isinstance(item, (list, tuple)):
            pending += item
    return list(found.values())


def storable(record: Record) -> dict[str, Any]:
    """A record's attributes for pickle, with copies of GPU tensors that are part of a larger buffer.

    The tensors of a replayed batch share one, and ``torch.save`` refuses memory that is seen as several dtypes.
    """
    state = vars(record)
    for name, value in vars(record).items():
        if any(map(_is_part, value.values() if type(value) is dict else value if type(value) is tuple else [value])):
            state = state | {name: map_leaves(lambda leaf: leaf.clone() if _is_part(leaf) else leaf, value)}
    return state


def _is_part(value: Any) -> bool:
    if type(value) is not torch.Tensor or not value.is_cuda or value.layout != torch.strided or value.requires_grad:
        return False
    return value.untyped_storage().nbytes() > value.nbytes


def _flatten(record: Record) -> tuple[list[Any], Any]:
    values, fixed = {name: value for name, value in record.__dict__.items() if value is not None}, record._static
    names = tuple(name for name in sorted(values) if name not in fixed)
    static = tuple((name, values[name]) for name in fixed if name in values)
    return [with_storable_keys(values[name]) for name in names], (names, static)
