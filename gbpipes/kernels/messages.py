"""Differentiable message passing along a CSC: our kernels as operators, and torch's operations where there are none.

Shapes and dtypes are those of `gbpipes.kernels.cpu.messages`. Nothing here reads a tensor's values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gbpipes.kernels import gpu_kernels, has_kernels
from gbpipes.kernels.cpu import messages as cpu
from gbpipes.kernels.cpu.messages import result_shape, sum_dtype

Tensor = torch.Tensor

_library = torch.library.Library("gbpipes", "FRAGMENT")


def reduce_rows(
    indptr: Tensor, indices: Tensor, x: Tensor, weights: Tensor | None, reduce: str, with_own: bool = False
) -> Tensor:
    """Each column's sum, mean, max or min of its edges' weighted rows.

    With ``with_own``, which is for sums and means, the row of ``x`` with the column's number comes before it.
    """
    if not has_kernels(x):
        return portable_reduce(indptr, indices, x, weights, reduce, with_own)
    return apply_or(_Reduce, portable_reduce, indptr, indices, x, weights, reduce, with_own)


def softmax_by_column(indptr: Tensor, scores: Tensor) -> Tensor:
    """The softmax of (edges, heads) float32 or float64 ``scores`` over each column's edges."""
    if not has_kernels(scores):
        return portable_softmax(indptr, scores)
    return apply_or(_Softmax, portable_softmax, indptr, scores)


def columns_of(indptr: Tensor, num_edges: int) -> Tensor:
    """(edges,) int64: the column of each edge."""
    if not has_kernels(indptr):
        return torch.repeat_interleave(indptr.diff().long(), output_size=num_edges)
    columns: Tensor = _edge_columns(indptr, num_edges)
    return columns


def apply_or(function: Any, portable: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Apply an autograd function, or under a ``torch.func`` transform, which refuses it, ``portable``."""
    try:
        result: Tensor = function.apply(*arguments)
        return result
    except RuntimeError as error:  # torch has no public way to ask, and ``setup_context`` would slow every call
        if "setup_context" not in str(error):
            raise
    return portable(*arguments)


# With torch's operations


def portable_reduce(
    indptr: Tensor, indices: Tensor, x: Tensor, weights: Tensor | None, reduce: str, with_own: bool = False
) -> Tensor:
    """`reduce_rows` on any device. It makes a row for each edge."""
    shape, count, dtype = result_shape(indptr, x, weights), indices.shape[0], sum_dtype(x)
    columns, messages = columns_of(indptr, count), x.to(dtype).index_select(0, indices.long())
    messages = messages if weights is None else messages * weights[:, :, None]
    if reduce in ("max", "min"):
        spread, values = columns[:, None, None].expand(messages.shape), messages.detach()
        best = values.new_zeros(shape).scatter_reduce(0, spread, values, "a" + reduce, include_self=False)
        edges = torch.arange(count, device=x.device)[:, None, None]
        edges = torch.where((values == best[columns]) | values.isnan(), edges, count)
        winners = edges.new_full(shape, count).scatter_reduce(0, spread, edges, "amin")
        return torch.cat([messages, messages.new_zeros((1, *shape[1:]))]).gather(0, winners)
    out = messages.new_zeros(shape).index_add(0, columns, messages)
    out = out / indptr.diff().clamp(min=1)[:, None, None] if reduce == "mean" else out
    return torch.cat([x[: shape[0]].to(dtype).expand(shape), out], 2) if with_own else out


def portable_softmax(indptr: Tensor, scores: Tensor) -> Tensor:
    """`softmax_by_column` on any device."""
    columns, zeros = columns_of(indptr, scores.shape[0]), scores.new_zeros((indptr.shape[0] - 1, scores.shape[1]))
    most = zeros.scatter_reduce(0, columns[:, None].expand(scores.shape), scores.detach(), "amax", include_self=False)
    powers = (scores - most[columns]).exp()
    return powers / zeros.index_add(0, columns, powers).index_select(0, columns)


# With our kernels


def _operator(function: Callable[..., Any], schema: str, shaped: Callable[..., Any]) -> Any:
    """A CPU ``function`` and its namesake for GPUs as an operator, which ``torch.compile`` calls whole.

    ``shaped`` gives results without values.
    """
    name = _library.define(function.__name__ + schema)
    _library.impl(name, function, "CPU")
    _library.impl(name, lambda *given: getattr(gpu_kernels().messages, name)(*given), "CUDA")
    _library.impl(name, shaped, "Meta")
    return getattr(torch.ops.gbpipes, name).default


def _shaped_sum(indptr: Tensor, indices: Tensor, x: Tensor, weights: Any, mean: bool, with_own: bool) -> Tensor:
    return x.new_empty(result_shape(indptr, x, weights, with_own), dtype=sum_dtype(x))


def _shaped_extremes(indptr: Tensor, indices: Tensor, x: Tensor, weights: Any, largest: bool) -> tuple[Tensor, Tensor]:
    shape = result_shape(indptr, x, weights)
    return x.new_empty(shape, dtype=sum_dtype(x)), indptr.new_empty(shape)


_ROWS = "Tensor indptr, Tensor indices, Tensor x"
_sum_rows = _operator(cpu.sum_rows, f"({_ROWS}, Tensor? weights, bool mean, bool with_own) -> Tensor", _shaped_sum)
_extreme_rows = _operator(
    cpu.extreme_rows, f"({_ROWS}, Tensor? weights, bool largest) -> (Tensor, Tensor)", _shaped_extremes
)
_row_gradient = _operator(
    cpu.row_gradient,
    f"({_ROWS}, Tensor? weights, bool mean, Tensor? winners, Tensor grad) -> Tensor",
    lambda indptr, indices, x, weights, mean, winners, grad: grad.new_empty(x.shape),
)
_weight_gradient = _operator(
    cpu.weight_gradient,
    f"({_ROWS}, bool mean, Tensor? winners, Tensor grad) -> Tensor",
    lambda indptr, indices, x, mean, winners, grad: grad.new_empty((indices.shape[0], grad.shape[1])),
)
_edge_columns = _operator(
    cpu.edge_columns,
    "(Tensor indptr, SymInt num_edges) -> Tensor",
    lambda indptr, num_edges: indptr.new_empty((num_edges,), dtype=torch.int64),
)
_softmax = _operator(
    cpu.softmax, "(Tensor indptr, Tensor scores) -> Tensor", lambda indptr, scores: scores.new_empty(scores.shape)
)
_softmax_gradient = _operator(
    cpu.softmax_gradient,
    "(Tensor indptr, Tensor shares, Tensor grad) -> Tensor",
    lambda indptr, shares, grad: shares.new_empty(shares.shape),
)


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indptr: Tensor, indices: Tensor, x: Tensor, weights: Any, reduce: str, with_own: bool) -> Any:
        if reduce in ("max", "min"):
            out, winners = _extreme_rows(indptr, indices, x, weights, reduce == "max")
        else:
            out, winners = _sum_rows(indptr, indices, x, weights, reduce == "mean", with_own), None
        ctx.save_for_backward(indptr, indices, x, weights, winners)
        ctx.reduce, ctx.with_own = reduce, with_own
        ctx.wanted = x.requires_grad, weights is not None and weights.requires_grad  # needs_input_grad, traceably
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        indptr, indices, x, weights, winners = ctx.saved_tensors
        for_x, for_weights, mean = None, None, ctx.reduce == "mean"
        if torch.is_grad_enabled():  # create_graph=True, and the kernels' gradients have no gradients of their own
            x, weights = (
                x.view_as(x),
                None if weights is None else weights.view_as(weights),
            )  # one may feed the other
            out = portable_reduce(indptr, indices, x, weights, ctx.reduce, ctx.with_own)
            for_x, for_weights = (
                torch.autograd.grad(out, given, grad, create_graph=True)[0] if wanted and given is not None else None
                for given, wanted in zip((x, weights), ctx.wanted)
            )
            return None, None, for_x, for_weights, None, None
        if ctx.wanted[0]:
            for_x = _row_gradient(indptr, indices, x, weights, mean, winners, grad).to(x.dtype)
        if ctx.wanted[1]:
            for_weights = _weight_gradient(indptr, indices, x, mean, winners, grad)
        return None, None, for_x, for_weights, None, None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indptr: Tensor, scores: Tensor) -> Any:
        shares = _softmax(indptr, scores)
        ctx.save_for_backward(indptr, shares)
        return shares

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        indptr, shares = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, _softmax_gradient(indptr, shares, grad)
        columns, zeros = columns_of(indptr, shares.shape[0]), shares.new_zeros((indptr.shape[0] - 1, shares.shape[1]))
        return None, shares * (grad - zeros.index_add(0, columns, shares * grad).index_select(0, columns))
