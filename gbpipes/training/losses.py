"""Losses over the real rows of a padded batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from gbpipes.core.errors import BadTypeError, BadValueError, check_choice, describe
from gbpipes.core.types import of_type, to_typed
from gbpipes.training.masks import divided, narrowed, real_or_zero, spread, warn_even_if_compiling, widened

_Terms = Callable[[Any, dict[str, Any], torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor | None]]
"""Gives the loss of each entry, and what each counts for in the mean if that is not 1."""


def masked_loss(
    loss: Callable[..., torch.Tensor],
    output: Any,
    target: Any,
    mask: Any,
    *,
    reduction: str = "mean",
    across_ranks: Any = False,
    **options: Any,
) -> torch.Tensor:
    """``loss(output[mask], target[mask])``, with no shape that depends on the mask.

    Padding rows may hold anything, NaN included, and get a gradient of 0. With no real row the loss is 0.

    Args:
        loss: A function that treats each row alone and takes ``reduction="none"``, such as ``F.huber_loss``.
            The mean of a function of your own is over all the entries that it returns for real rows.
        output, target: Of one shape, unless ``target`` holds classes, with a row for each entry of ``mask``. If they
            are dicts by type, the loss is over the real rows of all the types of ``target`` together.
        mask: ``True`` for real rows, in the form of ``target``. ``None`` means that all are real, so the same
            code serves unpadded batches. That of a stack of packs has two dimensions, and the rows' own follow.
        reduction: ``"mean"``, or ``"sum"`` to divide by a count of your own, as over accumulated steps.
        across_ranks: ``True`` or a process group: divide by the real rows of all ranks, so that the gradients
            of ``DistributedDataParallel`` are those of one process on all their batches, and the mean of the
            ranks' results is its loss, unless the model has batch norm. Every rank must then make the call. Without
            a process group there is one rank.
        options: Passed to ``loss``.

    >>> output, target = torch.tensor([1.0, 4.0, 0.0]), torch.tensor([2.0, 1.0, float("nan")])
    >>> masked_loss(F.l1_loss, output, target, torch.tensor([True, True, False]))
    tensor(2.)
    """
    if isinstance(loss, torch.nn.Module) or not callable(loss):
        raise BadTypeError(f"loss must be a function such as F.mse_loss, but is {describe(loss)}.")
    if isinstance(loss, functools.partial) and not loss.args:  # its keywords may change what a mean divides by
        options = {**loss.keywords, **options}
        loss = loss.func
        if options.pop("reduction", "none") not in ("none", reduction):
            raise BadValueError(f"loss has a reduction of its own, but masked_loss has {reduction!r}. Give it there.")
    terms = _class_terms if loss is F.cross_entropy or loss is F.nll_loss else _plain_terms
    return _reduce(terms, loss, output, target, mask, reduction=reduction, across_ranks=across_ranks, **options)


def masked_cross_entropy(output: Any, target: Any, mask: Any = None, **options: Any) -> torch.Tensor:
    """`masked_loss` of ``F.cross_entropy``, with the options of both.

    Padded class labels are -100, so they need no mask. Unlike torch's, this is 0 and not NaN if all are.

    >>> masked_cross_entropy(torch.zeros(2, 3), torch.tensor([-100, -100]))
    tensor(0.)
    """
    return _reduce(_class_terms, F.cross_entropy, output, target, mask, **options)


def masked_binary_cross_entropy_with_logits(output: Any, target: Any, mask: Any, **options: Any) -> torch.Tensor:
    """`masked_loss` of ``F.binary_cross_entropy_with_logits``. The target may also be integer or bool."""
    return _reduce(_paired_terms, F.binary_cross_entropy_with_logits, output, target, mask, **options)


def masked_mse_loss(output: Any, target: Any, mask: Any, **options: Any) -> torch.Tensor:
    """`masked_loss` of ``F.mse_loss``."""
    return _reduce(_paired_terms, F.mse_loss, output, target, mask, **options)


def masked_l1_loss(output: Any, target: Any, mask: Any, **options: Any) -> torch.Tensor:
    """`masked_loss` of ``F.l1_loss``."""
    return _reduce(_paired_terms, F.l1_loss, output, target, mask, **options)


def _plain_terms(loss: Any, options: dict[str, Any], output: torch.Tensor, target: torch.Tensor) -> Any:
    if target.is_floating_point() or output.ndim == target.ndim:
        _check_shape(target, output.shape, output)
    else:  # perhaps class labels
        _check_shape(target, output.shape[:1] + output.shape[2:], output)
    weights = options.get("weight") if loss is F.mse_loss or loss is F.l1_loss else None  # their means are weighted
    return loss(output, target, reduction="none", **options), None if weights is None else widened(weights)


def _paired_terms(loss: Any, options: dict[str, Any], output: torch.Tensor, target: torch.Tensor) -> Any:
    _check_shape(target, output.shape, output)
    return _plain_terms(loss, options, output, target if target.is_floating_point() else target.to(output.dtype))


def _check_shape(target: torch.Tensor, shape: tuple[int, ...], output: torch.Tensor) -> None:
    """Refuse a target of another shape. Torch would broadcast (N, 1) against (N,), pairing real rows with padding."""
    if target.shape != shape:
        raise BadValueError(
            f"For an output of shape {tuple(output.shape)} the target must have shape {tuple(shape)}, but has "
            f"{tuple(target.shape)}. Reshape one of them."
        )


def _class_terms(loss: Any, options: dict[str, Any], output: torch.Tensor, target: torch.Tensor) -> Any:
    """Each class label's loss, and its weight in the mean: 0 if it is ignored, and else its class's weight."""
    if target.is_floating_point():
        return _plain_terms(loss, options, output, target)
    _check_shape(target, output.shape[:1] + output.shape[2:], output)
    if output.ndim < 2 or not output.is_floating_point():
        raise BadValueError(f"output must have a float score for each row and class, but is {describe(output)}.")
    target = target.long()
    counts = target != options.get("ignore_index", -100)
    losses = loss(output, target, reduction="none", **options)
    if options.get("weight") is None:
        return losses, counts
    return losses, widened(options["weight"])[target * counts] * counts


def _is_stack(mask: torch.Tensor, output: torch.Tensor, options: dict[str, Any]) -> bool:
    """Whether the rows lie along several dimensions, which must become one since torch's classes are in the second.

    A weight that has those dimensions too belongs to a loss by entry, for which their order does not matter.
    """
    own = output.ndim - mask.ndim
    return mask.ndim > 1 and own > 0 and all(getattr(option, "ndim", 0) <= own for option in options.values())


def _check_class_axis(output: torch.Tensor, target: torch.Tensor) -> None:
    """Check the class axis. Without a mask, only shapes tell a stack's (K, G, classes) from torch's (N, classes, d)."""
    if output.ndim > 2 and not target.is_floating_point() and target.shape == output.shape[:-1]:
        remedy = "For a stack of packs, pass its mask, such as graphs_mask."
        if target.shape != output.shape[:1] + output.shape[2:]:
            raise BadValueError(
                f"Without a mask the classes are in dimension 1 of the output, as in torch, but its shape is "
                f"{tuple(output.shape)} and the target's {tuple(target.shape)}. {remedy}"
            )
        warn_even_if_compiling(
            "The output's classes could be in dimension 1 or in the last, and are taken to be in dimension 1, as in "
            f"torch. {remedy} If they are in dimension 1, pass a mask with an entry for each row."
        )


def _reduce(
    terms: _Terms,
    loss: Any,
    output: Any,
    target: Any,
    mask: Any,
    *,
    reduction: str = "mean",
    across_ranks: Any = False,
    **options: Any,
) -> torch.Tensor:
    if check_choice("reduction", reduction, ("mean", "sum")) == "sum" and across_ranks is not False:
        raise BadValueError("across_ranks sets the divisor of a mean, so it does not go with reduction='sum'.")
    outputs, targets, masks = to_typed(output), to_typed(target), to_typed(mask)
    if not targets:
        raise BadValueError(f"target must be a tensor or a dict of them by type, but is {target!r}.")
    totals, counts = [], []
    for key, wanted in targets.items():
        if key not in outputs or (mask is not None and key not in masks):
            raise BadValueError(
                f"There is a target{of_type(key)}, but no such output or mask. Give all three as tensors, "
                "or all as dicts with the target's types."
            )
        real = masks.get(key)
        given = real_or_zero(outputs[key], real, "output"), real_or_zero(wanted, real, "target")
        if terms is _class_terms and real is None:
            _check_class_axis(*given)
        elif terms is not _paired_terms and real is not None and _is_stack(real, given[0], options):
            given = given[0].flatten(0, real.ndim - 1), given[1].flatten(0, real.ndim - 1)
            real = real.flatten()
        losses, weights = terms(loss, options, *given)
        totals.append(widened(real_or_zero(losses, real, "the loss")).sum())
        counts.append((spread(real, losses, "the loss") if weights is None else real_or_zero(weights, real, "")).sum())
    total = torch.stack(totals).sum()
    return narrowed(total if reduction == "sum" else divided(total, torch.stack(counts).sum(), across_ranks), losses)
