"""Statistics across rows, which padding would corrupt: means, pooling and batch normalisation."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    check_choice,
    check_fits_memory,
    check_flag,
    check_int,
    describe,
)
from gbpipes.core.types import is_compiling
from gbpipes.kernels.cpu import check_ids
from gbpipes.training.masks import divided, narrowed, real_or_zero, spread, warn_even_if_compiling, widened


def masked_mean(
    values: torch.Tensor, mask: torch.Tensor | None, dim: int | None = None, *, across_ranks: Any = False
) -> torch.Tensor:
    """The mean of the real entries: of all, or along ``dim``. It is 0 where there is none.

    Args:
        values: Padding rows may hold anything, NaN included. Integers and bools give float32.
        mask: Covers the leading dimensions of ``values``. ``None`` means that all are real.
        dim: The dimension to reduce.
        across_ranks: As for `masked_loss`.

    >>> masked_mean(torch.tensor([[1.0, 2.0], [3.0, 6.0], [9.0, 9.0]]), torch.tensor([True, True, False]), dim=0)
    tensor([2., 4.])
    """
    real = spread(mask, values, "values")
    if dim is not None and not (isinstance(dim, int) and -values.ndim <= dim < values.ndim):
        raise BadValueError(f"dim must be None or one of the {values.ndim} dimensions, but is {describe(dim)}.")
    total = widened(real_or_zero(values, mask, "values")).sum(dim)
    return narrowed(divided(total, real.sum(dim), across_ranks), values)


def masked_pool(
    x: torch.Tensor, batch: torch.Tensor, num_graphs: int, mask: torch.Tensor | None, reduce: str = "mean"
) -> torch.Tensor:
    """Reduce the real rows of each graph to one row. A graph with none, such as a padding graph, gets zeros.

    Args:
        x: A row for each node.
        batch: Each row's graph. That of a padding row is not read.
        num_graphs: The number of rows to return, which for a fixed shape includes the padding graphs.
        mask: ``True`` for real rows. ``None`` means that all are real.
        reduce: ``"mean"``, ``"sum"``, ``"max"`` or ``"min"``.

    >>> x, batch = torch.tensor([1.0, 3.0, 5.0, 9.0]), torch.tensor([0, 0, 1, 1])
    >>> masked_pool(x, batch, 3, torch.tensor([True, True, True, False]))
    tensor([2., 5., 0.])
    """
    check_choice("reduce", reduce, ("mean", "sum", "max", "min"))
    if not isinstance(batch, torch.Tensor) or batch.is_floating_point():
        raise BadTypeError(f"batch must be an integer tensor, but is {describe(batch)}.")
    rows = real_or_zero(x, mask, "x")
    if batch.shape != x.shape[:1]:
        raise BadValueError(f"batch must have an entry for each of {len(x)} rows, but has shape {tuple(batch.shape)}.")
    if not is_compiling():
        num_graphs = check_int("num_graphs", num_graphs, 1)
        check_fits_memory(8 * num_graphs, f"Pooling into {num_graphs:,} graphs", "Check num_graphs.")
        if batch.is_cpu:  # reading a GPU's tensor would stall it
            check_ids(real_or_zero(batch.long(), mask, "batch").contiguous(), num_graphs, "Graph")
    # Row 0 of the result collects the padding, and is dropped.
    owners = real_or_zero(batch.long() + 1, mask, "batch")
    shape = (num_graphs + 1, *x.shape[1:])
    by_row = (-1, *[1] * (x.ndim - 1))
    if reduce == "sum" and not x.is_floating_point():
        return rows.new_zeros(shape, dtype=torch.int64).index_add(0, owners, rows.long())[1:]
    counts = owners.new_zeros(shape[0]).index_add(0, owners, torch.ones_like(owners)).view(by_row)
    if reduce in ("max", "min"):
        # An initial value that ties with a result would take a share of its gradient.
        start = rows.new_full(shape, float("nan") if x.is_floating_point() else 0)
        found = start.scatter_reduce(0, owners.view(by_row).expand_as(rows), rows, f"a{reduce}", include_self=False)
        return torch.where(counts > 0, found, found.new_zeros(()))[1:]
    rows = widened(rows)
    total = rows.new_zeros(shape).index_add(0, owners, rows)
    return narrowed(total if reduce == "sum" else divided(total, counts), x)[1:]


def _warns_without_mask(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Tell ``norm(x)``, as ``Sequential`` and PyG's models call it, from a deliberate ``norm(x, None)``."""

    @functools.wraps(forward)
    def checked(norm: MaskedBatchNorm, *args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) + len(kwargs) == 1 and (norm.training or norm.running_mean is None):
            warn_even_if_compiling(
                "MaskedBatchNorm got no mask, so its statistics count any padding rows. Call it as norm(x, mask), or "
                "as norm(x, None) if all rows are real. Sequential and PyG's built-in models pass no mask."
            )
        return forward(norm, *args, **kwargs)

    return checked


class MaskedBatchNorm(torch.nn.BatchNorm1d):
    """``torch.nn.BatchNorm1d`` over the real rows of an (N, C) tensor, with the same arguments and state.

    Call it as ``norm(x, mask)``. Padding rows come out as 0. A batch with fewer than two real rows, which torch
    refuses, leaves the running statistics as they are. ``norm(x)`` warns if it takes statistics, since they would count
    any padding. Each rank has statistics of its own.

    >>> MaskedBatchNorm(1)(torch.tensor([[1.0], [3.0], [50.0]]), torch.tensor([True, True, False])).round().tolist()
    [[-1.0], [1.0], [0.0]]
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        **options: Any,
    ) -> None:
        num_features = check_int("num_features", num_features, 1)
        check_fits_memory(16 * num_features, f"Normalising {num_features:,} features", "Check num_features.")
        flags = check_flag("affine", affine), check_flag("track_running_stats", track_running_stats)
        super().__init__(num_features, eps, momentum, *flags, **options)

    @_warns_without_mask
    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """Normalise ``x``, whose real rows are marked by the (N,) ``mask``. ``None`` means that all are real."""
        rows = widened(real_or_zero(x, mask, "x"))
        if x.ndim != 2 or x.shape[1] != self.num_features or (mask is not None and mask.ndim != 1):
            raise BadValueError(
                f"x must have shape (N, {self.num_features}) and mask (N,), but they are {describe(x)} and "
                f"{describe(mask)}."
            )
        mean, variance = self.running_mean, self.running_var
        if self.training or mean is None or variance is None:
            count = spread(mask, x[:, 0], "x").sum()
            mean = divided(rows.sum(0), count)
            variance = divided(real_or_zero(rows - mean, mask, "x").square().sum(0), count)
            if self.training and self.track_running_stats:
                self._track(mean.detach(), variance.detach(), count)
        rows = (rows - mean) * torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            rows = rows * self.weight
        if self.bias is not None:
            rows = rows + self.bias
        return real_or_zero(narrowed(rows, x), mask, "x")

    def _track(self, mean: torch.Tensor, variance: torch.Tensor, count: torch.Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        counted = count > 1
        self.num_batches_tracked.add_(counted)
        rate = counted.to(mean.dtype)
        rate = divided(rate, self.num_batches_tracked) if self.momentum is None else rate * self.momentum
        unbiased = divided(variance * count, count - 1)
        self.running_mean.add_(rate * (mean - self.running_mean))
        self.running_var.add_(rate * (unbiased - self.running_var))
