"""What the masked operations share: selecting real rows, and dividing by their number.

Rows are selected with ``where``, never by indexing, whose shape would depend on the data, nor by multiplying,
since 0 × NaN is NaN. It is done to an operation's inputs, so that its gradients are finite too.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from gbpipes.core.errors import BadTypeError, BadValueError, describe, gb_warning


def warn_even_if_compiling(message: str) -> None:
    """`gb_warning` for code that ``torch.compile`` may trace: it warns while tracing, and does not break the graph."""
    gb_warning(message)


# What torch.compiler.assume_constant_result sets. Calling that would import the compiler.
warn_even_if_compiling._dynamo_marked_constant = True  # type: ignore[attr-defined]


def spread(mask: Any, values: torch.Tensor, name: str) -> torch.Tensor:
    """``mask``, which covers the leading dimensions of ``values``, as a view of the same shape."""
    if not isinstance(values, torch.Tensor):
        raise BadTypeError(f"{name} must be a tensor, but is {describe(values)}.")
    if mask is None:
        return torch.ones((), dtype=torch.bool, device=values.device).expand(values.shape)
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool:
        raise BadTypeError(f"mask must be a bool tensor, such as batch.seeds_mask, but is {describe(mask)}.")
    if mask.shape != values.shape[: mask.ndim]:
        raise BadValueError(
            f"mask must have an entry for each row of {name}, but their shapes are {tuple(mask.shape)} and "
            f"{tuple(values.shape)}. Use the mask of these rows: seeds_mask for seeds and labels, or a layer's "
            "columns_mask for its output."
        )
    return mask.reshape(*mask.shape, *[1] * (values.ndim - mask.ndim)).expand(values.shape)


def real_or_zero(values: torch.Tensor, mask: Any, name: str) -> torch.Tensor:
    """``values``, with zeros in the padding rows."""
    return torch.where(spread(mask, values, name), values, values.new_zeros(()))


def widened(values: torch.Tensor) -> torch.Tensor:
    """``values`` in a float dtype whose sums do not overflow."""
    return values if values.dtype == torch.float64 else values.float()


def narrowed(result: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """``result`` in the dtype of the ``values`` that it came from, if those are floats."""
    return result.to(values.dtype) if values.is_floating_point() else result


def divided(total: torch.Tensor, count: torch.Tensor, across_ranks: Any = False) -> torch.Tensor:
    """``total / count``, or 0 for a count of 0. Across ranks the count is the mean of theirs."""
    if not isinstance(across_ranks, bool) and not (dist.is_available() and isinstance(across_ranks, dist.ProcessGroup)):
        raise BadTypeError(f"across_ranks must be True, False or a process group, but is {describe(across_ranks)}.")
    if across_ranks is not False and dist.is_available() and dist.is_initialized():
        group = None if across_ranks is True else across_ranks
        count = count.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(count, group=group)
        total = total * dist.get_world_size(group)  # DistributedDataParallel divides gradients by this
    return total / torch.where(count == 0, torch.ones_like(count), count)
