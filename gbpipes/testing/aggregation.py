"""Fixing the number of rows that PyG's layers aggregate into."""

from __future__ import annotations

from typing import Any

import torch

from gbpipes.core.errors import BadValueError, check_int, describe, import_extra


def set_aggregation_dim_size(model: torch.nn.Module, dim_size: int) -> None:
    """Make every PyG message-passing layer of ``model`` aggregate into ``dim_size`` rows, from now on.

    It should be the number of rows of ``x``. The setting holds in copies of the model and under ``torch.compile``.
    Bipartite layers need none: `SampledSubgraph.to_pyg` gives them their size.
    """
    dim_size = check_int("dim_size", dim_size, 1)
    kind = import_extra("torch_geometric.nn", "pyg").MessagePassing
    layers = [part for part in model.modules() if isinstance(part, kind)] if isinstance(model, torch.nn.Module) else []
    if not layers:
        raise BadValueError(f"model must be a module with PyG message-passing layers, but is {describe(model)}.")
    for layer in layers:
        layer.aggregate = _SizedAggregate(layer, dim_size)  # PyG skips its own hooks when compiled


class _SizedAggregate:
    def __init__(self, layer: Any, dim_size: int) -> None:
        self.layer, self.dim_size = layer, dim_size

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "dim_size" in kwargs:
            kwargs["dim_size"] = self.dim_size
        return type(self.layer).aggregate(self.layer, *args, **kwargs)
