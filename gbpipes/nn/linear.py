"""Linear maps of many rows."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from gbpipes.core.types import is_compiling
from gbpipes.kernels.cpu import heap, matmul
from gbpipes.kernels.messages import apply_or
from gbpipes.training.adjacency import Adjacency

_MANY_ROWS = 1024
_EDGE_COST = 10  # how many multiplications of a matrix product take as long as one along an edge


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """``functional.linear``, by the faster of torch's matrix product and ours."""
    if is_compiling() or not x.is_cpu or x.ndim != 2 or x.shape[0] < _MANY_ROWS:
        return functional.linear(x, weight, bias)
    probe = functional.linear(x[:0], weight, bias)  # checks the shapes, and has autocast's dtype
    heap.reuse_blocks_of(x.shape[0] * weight.shape[0] * probe.element_size())
    plain = type(probe) is torch.Tensor and probe.dtype == x.dtype == torch.float32
    broadcasts = bias is not None and bias.shape != weight.shape[:1]
    if broadcasts or not (plain and matmul.faster_than_torch() and _fits(weight.T)):
        return functional.linear(x, weight, bias)
    return apply_or(_Linear, functional.linear, x, weight, bias)


def is_plain(part: torch.nn.Module) -> bool:
    """Whether a linear part's parameters say all that it does. After pruning, quantising or adapting they do not."""
    return type(part) is torch.nn.Linear and isinstance(part.weight, torch.nn.Parameter)


def through(part: Any, x: torch.Tensor) -> torch.Tensor:
    """``part(x)``, by `linear` if it `is_plain`."""
    return linear(x, part.weight, part.bias) if is_plain(part) else part(x)


def cheaper_to_project_first(edges: Adjacency, num_rows: int, width: int, projected: int) -> bool:
    """Whether to map the rows from ``width`` to ``projected`` before summing them, or the columns afterwards."""
    saved = _EDGE_COST * edges.indices.shape[0] * (width - projected)
    return saved > (num_rows - edges.num_columns) * width * projected


def _fits(right: torch.Tensor) -> bool:
    """Whether our product takes this factor. It is meant for one that stays in a core's cache."""
    return right.shape[1] % matmul.TILE_WIDTH == 0 and 0 < right.numel() <= 1 << 18


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return matmul.product(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        ours, for_x, for_weight, for_bias = not torch.is_grad_enabled(), None, None, None  # unless create_graph=True
        if wanted[0]:
            for_x = matmul.product(grad, weight, None) if ours and _fits(weight) else grad @ weight
        if wanted[1] or wanted[2]:
            for_weight, for_bias = matmul.transposed_product(x, grad) if ours else (grad.T @ x, grad.sum(0))
        return for_x, for_weight, for_bias if wanted[2] else None
