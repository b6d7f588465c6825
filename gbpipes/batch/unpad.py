"""The inverse of padding."""

from __future__ import annotations

from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import CSCFormatBase
from gbpipes.core.errors import BadValueError
from gbpipes.core.links import pair_ends
from gbpipes.core.record import REMOVE, Record, replace_at, unchecked
from gbpipes.core.sample import EDGE_FEATURES, LAYERS, NODE_FEATURES, Path
from gbpipes.core.types import TypeName, ends_of, from_typed, map_tensors, to_typed
from gbpipes.padding.pad import ABSENT

RealRows = dict[Path, dict[TypeName, int]]


def unpad(batch: MiniBatch) -> MiniBatch:
    """`MiniBatch.unpad`. The result's tensors are views. Attributes of your own set since padding stay as they are."""
    held = vars(batch)
    if "_real_rows" not in held:
        raise BadValueError("This batch is not padded, so there is nothing to undo.")
    real: RealRows = {}
    for (path, key), count in zip(held["_padded_fields"], held["_real_rows"].tolist()):
        real.setdefault(path, {}).update({} if count == ABSENT else {key: count})

    added = "_real_rows", "_padded_fields", "_pad_values", "input_nodes_mask"
    changes: dict[Path, Any] = {(name,): REMOVE for name in added}
    for path, counts in real.items():
        values = to_typed(_value_at(batch, path))
        if values:
            kept = {key: _real_part(batch, real, path, key, value) for key, value in values.items() if key in counts}
            changes[path] = from_typed(kept) if kept or path != ("seeds_mask",) else REMOVE
    for i in range(batch.num_layers()):
        changes |= {(LAYERS, i, f"{name}_mask"): REMOVE for name in ("edges", "rows", "columns")}
    features: list[tuple[Path, Path, Any]] = [((NODE_FEATURES,), ("input_nodes",), batch.node_features)]
    features += [
        ((EDGE_FEATURES, i), (LAYERS, i, "sampled_csc"), own) for i, own in enumerate(batch.edge_features or ())
    ]
    for path, ids, own in features:
        if isinstance(own, torch.Tensor):
            changes[path] = own[: real[ids][None]]
            continue
        for name, value in (own or {}).items():
            kind = name[0] if isinstance(name, tuple) and len(name) == 2 else None
            changes[(*path, name)] = value[: real[ids].get(kind, 0)]
    return replace_at(batch, changes)


def _real_part(batch: MiniBatch, real: RealRows, path: Path, key: TypeName, value: Any) -> Any:
    count = real[path][key]
    if path[-1] == "sampled_csc":
        columns = real[(*path[:-1], "original_column_node_ids")].get(ends_of(key)[1], 0)
        return unchecked(CSCFormatBase, indptr=value.indptr[: columns + 1], indices=value.indices[:count])
    if path == ("seeds_mask",) and batch.node_pairs is not None:  # the negatives' part follows the positives' slots
        slots = len(pair_ends("node_pairs", to_typed(batch.node_pairs)[key])[0])
        return torch.cat([value[:count], value[slots:][: count * (len(value) // max(slots, 1) - 1)]])
    return map_tensors(lambda tensor: tensor[:count], value)


def _value_at(root: Any, path: Path) -> Any:
    """The value at ``path``, or ``None`` if it is gone."""
    for step in path:
        if isinstance(root, (list, tuple)):
            root = root[step] if step < len(root) else None
        elif root is not None:
            root = (vars(root) if isinstance(root, Record) else root).get(step)
    return root
