"""From a run of items to a `MiniBatch`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from gbpipes._errors import gb_warning, import_extra
from gbpipes._types import restore
from gbpipes.batch.links import pair_ends
from gbpipes.batch.minibatch import FIELDS, MiniBatch

_UNDERSTOOD = FIELDS | {"timestamp"}


def minibatcher_default(batch: Any, names: Sequence[str | None] | None) -> Any:
    """Make a `MiniBatch` with an attribute for each of ``names``.

    ``batch`` is a column, a tuple of columns, or a dict of those by type. A name that no stage knows is set
    with a warning, and an unnamed column is left out with one. Without names, ``batch`` comes back as it is.
    """
    if names is None:
        gb_warning("The ItemSet has no names, so its batches stay raw. Pass names, such as names='seeds'.")
        return batch
    groups = batch if isinstance(batch, dict) else {None: batch}
    fields = {}
    for i, name in enumerate(names):
        if name is None:
            gb_warning(f"Column {i} of the ItemSet has no name, so it is left out of the MiniBatch.")
            continue
        if name not in _UNDERSTOOD:
            gb_warning(f"Unknown item name {name!r}: no stage reads it, but it is set on the MiniBatch.")
        values = {key: columns[i] if len(names) > 1 else columns for key, columns in groups.items()}
        if name == "node_pairs":
            values = {key: tuple(end.contiguous() for end in pair_ends(name, v)) for key, v in values.items()}
        fields[name] = restore(values)
    return MiniBatch._of(**fields)


def collate(items: Any) -> Any:
    """One column's batch: numbers and tensors become a tensor, DGL graphs one graph, and the rest stays a list."""
    if not isinstance(items, list) or not items:
        return items
    first = items[0]
    if isinstance(first, (list, tuple)) and first and isinstance(first[0], (int, float, np.number, torch.Tensor)):
        return torch.stack([collate(list(item)) for item in items])
    if isinstance(first, (int, float)):
        return torch.tensor(items)
    if isinstance(first, (torch.Tensor, np.ndarray, np.number, np.bool_)):
        return default_collate(items)
    if any(base.__module__.startswith("dgl.") and "Graph" in base.__name__ for base in type(first).__mro__):
        return import_extra("dgl", "dgl").batch(items)
    return items
