"""The stored form of a `GraphSet`."""

from __future__ import annotations

import json

import numpy as np
import torch

from gbpipes._errors import BadTypeError
from gbpipes.batch.graph_columns import EDGE, GRAPHS, Columns, Field, end_axes
from gbpipes.datasets.folder import BadFileError, PathLike, read_folder, write_folder

KIND, VERSION = "graph set", 1


def save_columns(columns: Columns, folder: PathLike) -> None:
    """See `GraphSet.save`."""
    axes = [axis for axis in columns.offsets if axis != GRAPHS]
    with write_folder(folder, KIND, VERSION) as writer:
        writer.meta.update(num_graphs=len(columns), axes=axes, objects=[*columns.objects])
        writer.meta["attributes"] = [field._asdict() for field in columns.layout]
        for number, (level, name) in enumerate(axes):
            writer.add(f"offsets/{number}", columns.offsets[level, name])
            if level == EDGE:
                writer.add(f"edges/{number}", columns.edges[name].reshape(-1))
        for number, (field, column) in enumerate(columns.values.items()):
            writer.add(f"attributes/{number}/{field.name}", column)
        for number, ((_, name), objects) in enumerate(columns.objects.items()):
            try:
                text = json.dumps(objects)
            except (TypeError, ValueError) as error:
                raise BadTypeError(
                    f"{name!r} cannot be saved: it is neither a tensor nor JSON data ({error}). Convert or exclude it."
                ) from None
            writer.add(f"objects/{number}/{name}", np.frombuffer(text.encode(), np.uint8))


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
    offsets[GRAPHS] = np.arange(count + 1)
    values = {}
    for number, field in enumerate(Field(**entry) for entry in meta["attributes"]):
        values[field] = arrays[f"attributes/{number}/{field.name}"]
        if len(values[field]) != offsets[field.axis][-1]:
            raise ValueError(f"{field.name!r} does not have a row for each {field.level}")
    objects = {}
    for number, (owner, name) in enumerate(meta["objects"]):
        objects[owner, name] = json.loads(arrays[f"objects/{number}/{name}"].numpy().tobytes())
        if len(objects[owner, name]) != count:
            raise ValueError(f"{name!r} does not have an entry for each graph")
    return Columns(offsets, edges, values, objects, np.arange(count))
