"""The stored form of a `GraphSet`."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError
from gbpipes.kernels.cpu.collate import copy_runs, locate
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.graph_columns import EDGE, GRAPHS, Columns, Field, end_axes, offsets_of
from gbpipes.storage.folder import BadFileError, PathLike, read_folder, write_folder
from gbpipes.storage.mapping import view_of_array

KIND, VERSION = "graph set", 2
_BLOCK_BYTES = 8 << 20


def save_columns(columns: Columns, chosen: Array | None, folder: PathLike) -> None:
    """See `GraphSet.save`. ``chosen`` are the graphs of a subset, which is copied a block at a time."""
    axes = [axis for axis in columns.offsets if axis != GRAPHS]
    runs = None if chosen is None else locate(columns.table, columns.totals, chosen)
    starts = {} if runs is None else dict(zip(columns.offsets, runs.starts))
    offsets = columns.offsets if runs is None else dict(zip(columns.offsets, map(offsets_of, runs.counts)))
    objects = [
        column if chosen is None else [column[i] for i in chosen.tolist()] for column in columns.objects.values()
    ]
    is_tagged = any(map(_needs_tags, objects))
    with write_folder(folder, KIND, VERSION if is_tagged else 1) as writer:

        def add(name: str, axis: Any, *parts: torch.Tensor) -> None:
            with writer.stream(name, parts[0].dtype, tuple(parts[0].shape[1:])) as array:
                for part in parts:
                    for block in [part] if runs is None else _blocks(part.detach(), starts[axis], offsets[axis]):
                        array.append(block)

        writer.meta.update(num_graphs=len(offsets[GRAPHS]) - 1, axes=axes, objects=[*columns.objects])
        writer.meta["attributes"] = [field._asdict() for field in columns.layout]
        if is_tagged:
            writer.meta["tagged"] = True
        for number, (level, name) in enumerate(axes):
            writer.add(f"offsets/{number}", offsets[level, name])
            if level == EDGE:
                add(f"edges/{number}", (level, name), *view_of_array(columns.edges[name]))
        for number, (field, column) in enumerate(columns.values.items()):
            add(f"attributes/{number}/{field.name}", field.axis, column)
        for number, ((_, name), entries) in enumerate(zip(columns.objects, objects)):
            try:
                text = json.dumps(_tagged(entries) if is_tagged else entries)
            except (TypeError, ValueError, RecursionError) as error:
                raise BadTypeError(
                    f"{name!r} cannot be saved: it is neither a tensor nor JSON data ({error}). Convert or exclude it."
                ) from None
            writer.add(f"objects/{number}/{name}", np.frombuffer(text.encode(), np.uint8))


def _blocks(column: torch.Tensor, starts: Array, offsets: Array) -> Iterator[torch.Tensor]:
    """The rows of some graphs, a few graphs at a time. They begin at ``starts``, and will have ``offsets``."""
    row_bytes = column.shape[1:].numel() * column.dtype.itemsize
    firsts = np.flatnonzero(np.diff(offsets[:-1] * row_bytes // _BLOCK_BYTES, prepend=-1)).tolist()
    for first, end in itertools.pairwise([*firsts, len(starts)]):
        ptr = offsets[first : end + 1] - offsets[first]
        yield copy_runs(column, starts[first:end], ptr, int(ptr[-1]), np.zeros(1, np.uint8))


def _needs_tags(value: Any) -> bool:
    """Whether JSON would change ``value``: it turns tuples into lists, and keys into strings."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, tuple) or (isinstance(item, dict) and not all(isinstance(key, str) for key in item)):
            return True
        if isinstance(item, (list, dict)) and id(item) not in seen:
            seen.add(id(item))
            pending += item.values() if isinstance(item, dict) else item
    return False


def _tagged(value: Any) -> Any:
    """``value`` with each tuple as ``{"tuple": items}`` and each dict as ``{"dict": pairs}``."""
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [*map(_tagged, value)]}
    return [*map(_tagged, value)] if isinstance(value, list) else value


def _untagged(tagged: dict[str, Any]) -> Any:
    return tuple(tagged["tuple"]) if "tuple" in tagged else dict(tagged["dict"])


def load_columns(folder: PathLike, mmap: bool, verify: bool) -> Columns:
    """See `GraphSet.load`. Offsets are read and checked now, and edges when a batch is made of them."""
    stored = read_folder(folder, {KIND: VERSION}, mmap=mmap, verify=verify)
    try:
        return _columns(stored.meta, stored.arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise BadFileError(f"The graph set in {folder} is damaged: {error}. Copy or save the folder again.") from None


def _columns(meta: dict, arrays: dict[str, torch.Tensor]) -> Columns:
    count = meta["num_graphs"]
    offsets, edges = {}, {}
    for number, (level, name) in enumerate(meta["axes"]):
        bounds = offsets[level, name] = np.array(arrays[f"offsets/{number}"].numpy(), np.int64)
        if bounds.shape != (count + 1,) or bounds[0] or (bounds[1:] < bounds[:-1]).any():
            raise ValueError(f"the {level} offsets do not rise from 0 over {count} graphs")
        if level == EDGE:
            edges[name] = arrays[f"edges/{number}"].numpy().reshape(2, bounds[-1])
            if edges[name].dtype != np.int32 or not all(axis in offsets for axis in end_axes(name)):
                raise ValueError("its edges are not int32, or lead to a type that is missing")
    offsets[GRAPHS] = np.arange(count + 1, dtype=np.int64)
    values = {}
    for number, field in enumerate(Field(**entry) for entry in meta["attributes"]):
        values[field] = arrays[f"attributes/{number}/{field.name}"]
        if len(values[field]) != offsets[field.axis][-1]:
            raise ValueError(f"{field.name!r} does not have a row for each {field.level}")
    objects = {}
    for number, (owner, name) in enumerate(meta["objects"]):
        text = arrays[f"objects/{number}/{name}"].numpy().tobytes()
        objects[owner, name] = json.loads(text, object_hook=_untagged if meta.get("tagged") else None)
        if len(objects[owner, name]) != count:
            raise ValueError(f"{name!r} does not have an entry for each graph")
    return Columns(offsets, edges, values, objects, np.arange(count, dtype=np.int64))
