"""The fixed sizes of sampled batches."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from gbpipes.core.errors import BadTypeError, BadValueError, as_path, check_int, describe
from gbpipes.core.sample import Axes
from gbpipes.core.types import ends_of, from_typed, of_type, to_typed, type_name

FORMAT_VERSION = 1
GROWTH = Fraction(5, 4)


@dataclasses.dataclass(frozen=True)
class FixedSizes:
    """The padded lengths (*slots*) of a `MiniBatch`. Each size is an int, or on a typed graph a dict by type.

    Attributes:
        nodes: One entry more than there are layers: the rows of each layer, outermost first, and then the last
            layer's columns. Each includes at least one padding node.
        edges: The edges of each layer. These may all be real.
        seeds: The most seeds, and which types they have. A link batch gets this many rows of ``seeds`` (or of
            ``node_pairs``). A node batch gets as many as the last layer has columns, and may leave this out.
        extras: For attributes of your own, the axis that dimension 0 follows: ``"seeds"``, ``"nodes:i"``,
            ``"edges:i"``, a multiple such as ``"seeds*1/2"``, or ``"constant"``. A nested one is named by its
            path, like ``"sampled_subgraphs.0.weight"``. Calibration fills this in. One that is not listed must follow
            the seeds, or on a layer that layer's edges.
        blanks: For a typed field, the dtype and row shape of each type, for batches that lack it. Without
            an entry they are copied from another type.

    >>> FixedSizes(nodes=[400, 100, 17], edges=[600, 160]).to_dict()["edges"]
    [600, 160]
    """

    nodes: Sequence[Any]
    edges: Sequence[Any]
    seeds: Any = None
    extras: Mapping[str, str] = dataclasses.field(default_factory=dict)
    blanks: Mapping[str, Mapping[str, Sequence[Any]]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, least in (("nodes", 1), ("edges", 0)):
            entries = getattr(self, name)
            if not isinstance(entries, (list, tuple)):
                raise BadTypeError(f"{name} must be a list with a size for each layer, but is {describe(entries)}.")
            object.__setattr__(self, name, [_checked(f"{name}[{i}]", size, least) for i, size in enumerate(entries)])
        if self.seeds is not None:
            object.__setattr__(self, "seeds", _checked("seeds", self.seeds, 0))
        if len(self.nodes) != len(self.edges) + 1 and (self.nodes or self.edges):
            raise BadValueError(
                f"For {len(self.edges)} layers, nodes needs {len(self.edges) + 1} entries (the last is for the last "
                f"layer's columns), but has {len(self.nodes)}."
            )
        for i, (rows, columns) in enumerate(zip(map(to_typed, self.nodes), map(to_typed, self.nodes[1:]))):
            if rows.keys() != columns.keys() or any(rows[key] < columns[key] for key in rows):
                raise BadValueError(
                    f"A layer's rows include its columns, so nodes[{i}] = {from_typed(rows)} must have the types of "
                    f"nodes[{i + 1}] = {from_typed(columns)} and be at least as large. The outermost layer comes first."
                )
        for i, edges in enumerate(self.edges):
            for key in to_typed(edges):
                if not to_typed(self.nodes[i]).keys() >= set(ends_of(key)):
                    raise BadValueError(
                        f"edges[{i}] has a size{of_type(key)}, but nodes[{i}] = {self.nodes[i]} has none for its ends. "
                        "Give ints for both, or dicts with every type."
                    )
        self._check_extras()

    def _check_extras(self) -> None:
        if not isinstance(self.extras, Mapping) or not isinstance(self.blanks, Mapping):
            raise BadTypeError(f"extras and blanks must be dicts, but are {self.extras!r} and {self.blanks!r}.")
        axes = [*{"constant": 0, "seeds": 0, **self.axes()}]
        for name, axis in self.extras.items():
            if axis not in axes and not re.fullmatch(r"seeds\*\d+(/[1-9]\d*)?", str(axis)):
                raise BadValueError(f"The axis of {name!r} must be one of {axes}, or like 'seeds*2', but is {axis!r}.")
        for name, by_key in self.blanks.items():
            for blank in by_key.values() if isinstance(by_key, Mapping) else [None]:
                dtype = getattr(torch, str(blank[0]), None) if blank and isinstance(blank, (list, tuple)) else None
                if not isinstance(dtype, torch.dtype):
                    raise BadTypeError(f"blanks[{name!r}] must be like {{'user': ['float32', 4]}}, but is {by_key!r}.")

    def axes(self) -> Axes:
        """The sizes by axis and type."""
        axes = {
            f"{name}:{i}": to_typed(size) for name in ("nodes", "edges") for i, size in enumerate(getattr(self, name))
        }
        return axes if self.seeds is None else {"seeds": to_typed(self.seeds), **axes}

    def to_dict(self) -> dict[str, Any]:
        """The record as JSON data, with its format's version."""
        return {"format": "gbpipes.FixedSizes", "version": FORMAT_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> FixedSizes:
        """The inverse of `to_dict`."""
        if not isinstance(data, Mapping) or data.get("format") != "gbpipes.FixedSizes":
            raise BadValueError("These are not saved FixedSizes: there is no entry format = 'gbpipes.FixedSizes'.")
        if data.get("version") != FORMAT_VERSION:
            raise BadValueError(
                f"These sizes are in format version {data.get('version')}, but this gbpipes reads {FORMAT_VERSION}. "
                "Upgrade gbpipes."
            )
        fields = {name: value for name, value in data.items() if name not in ("format", "version")}
        try:
            return cls(**fields)
        except TypeError as error:
            raise BadValueError(f"These saved sizes are damaged: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the record as JSON. An older file is replaced only by a complete one."""
        path = as_path("path", path)
        partial = Path(f"{path}.{os.getpid()}.partial")
        try:
            partial.write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")
            partial.replace(path)
        except OSError as error:
            raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> FixedSizes:
        """Read what `save` wrote."""
        path = as_path("path", path)
        try:
            return cls.from_dict(json.loads(path.read_bytes()))
        except (ValueError, RecursionError) as error:
            raise BadValueError(f"Cannot read fixed sizes from {path}: {error}") from error


def grown(sizes: FixedSizes, steps: int) -> FixedSizes:
    """All sizes times 1.25 ** ``steps``, rounded up."""
    return resized(sizes, lambda size: math.ceil(size * GROWTH**steps))


def resized(sizes: FixedSizes, function: Callable[[int], int]) -> FixedSizes:
    """``sizes`` with ``function`` applied to each."""

    def apply(size: Any) -> Any:
        return from_typed({key: function(count) for key, count in to_typed(size).items()})

    seeds = None if sizes.seeds is None else apply(sizes.seeds)
    return dataclasses.replace(sizes, nodes=[*map(apply, sizes.nodes)], edges=[*map(apply, sizes.edges)], seeds=seeds)


def split_axis(axis: str) -> tuple[str, Fraction | int]:
    """An axis such as ``"seeds*1/2"`` as its base and its multiple."""
    base, star, multiple = axis.partition("*")
    return base, Fraction(multiple) if star else 1


def _checked(name: str, size: Any, least: int) -> Any:
    if isinstance(size, Mapping):
        return {type_name(key): check_int(f"{name}{of_type(key)}", count, least) for key, count in size.items()}
    return check_int(name, size, least)
