"""Linear maps of many rows."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from gbpipes.core.types import is_compiling
from gbpipes.kernels.cpu import buffers
from gbpipes.training.adjacency import Adjacency

_RECYCLED_FROM = 1 << 18  # entries of the result
_EDGE_COST = 10  # how many multiplications of a matrix product take as long as one along an edge


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """``functional.linear``. A large result on the CPU gets recycled memory, since fresh pages are slow to fill."""
    large = not is_compiling() and x.is_cpu and x.ndim == 2 and x.shape[0] * weight.shape[0] >= _RECYCLED_FROM
    if large and functional.linear(x[:0], weight, bias).dtype == x.dtype == weight.dtype:  # or autocast is on
        result: torch.Tensor = _Linear.apply(x, weight, bias)
        return result
    return functional.linear(x, weight, bias)


def cheaper_to_project_first(edges: Adjacency, num_rows: int, width: int, projected: int) -> bool:
    """Whether to map the rows from ``width`` to ``projected`` before summing them, or the columns afterwards."""
    saved = _EDGE_COST * edges.indices.shape[0] * (width - projected)
    return saved > (num_rows - edges.num_columns) * width * projected


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(grad, weight, None) if wanted[0] else None,
            grad.T @ x if wanted[1] else None,
            grad.sum(0) if wanted[2] else None,
        )


def _product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    out = None if torch.is_grad_enabled() else buffers.empty((left.shape[0], right.shape[1]), left.dtype)
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)
