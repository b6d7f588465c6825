"""The inverse of padding."""

from __future__ import annotations

from typing import Any

import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.batch.subgraph import CSCFormatBase
from gbpipes.core.errors import BadValueError
from gbpipes.core.types import TypeName, ends_of, from_typed, map_tensors, to_typed
from gbpipes.padding.fields import REMOVE, Path, features_of, length_of, replaced, value_at
from gbpipes.padding.pad import ABSENT


def unpad(batch: MiniBatch) -> MiniBatch:
    """`MiniBatch.unpad`. The result's tensors are views. Attributes of your own set since padding stay as they are."""
    held = vars(batch)
    if "_real_rows" not in held:
        raise BadValueError("This batch is not padded, so there is nothing to undo.")
    real: dict[Path, dict[TypeName, int]] = {}
    for (path, key), count in zip(held["_padded_fields"], held["_real_rows"].tolist()):
        real.setdefault(path, {}).update({} if count == ABSENT else {key: count})

    added = "_real_rows", "_padded_fields", "_pad_values", "input_nodes_mask"
    changes: dict[Path, Any] = {(name,): REMOVE for name in added}
    for path, counts in real.items():
        values = to_typed(value_at(batch, path))
        if values:
            kept = {key: _real_part(batch, real, path, key, value) for key, value in values.items() if key in counts}
            changes[path] = from_typed(kept) if kept or path != ("seeds_mask",) else REMOVE
    for i in range(batch.num_layers()):
        changes |= {("sampled_subgraphs", i, f"{name}_mask"): REMOVE for name in ("edges", "rows", "columns")}
    for feature in features_of(batch):
        ids = ("sampled_subgraphs", feature.path[1], "sampled_csc") if len(feature.path) == 3 else ("input_nodes",)
        ((key, value),) = feature.values.items()
        changes[feature.path] = value[: real[ids].get(key, 0)]
    return replaced(batch, changes)


def _real_part(batch: MiniBatch, real: dict[Path, dict[TypeName, int]], path: Path, key: TypeName, value: Any) -> Any:
    count = real[path][key]
    if path[-1] == "sampled_csc":
        columns = real[(*path[:-1], "original_column_node_ids")].get(ends_of(key)[1], 0)
        return CSCFormatBase._of(indptr=value.indptr[: columns + 1], indices=value.indices[:count])
    if path == ("seeds_mask",) and batch.node_pairs is not None:
        slots = length_of(to_typed(batch.node_pairs)[key])
        return torch.cat([value[:count], value[slots:][: count * (len(value) // max(slots, 1) - 1)]])
    return map_tensors(lambda tensor: tensor[:count], value)
