"""Message passing on a layer's own CSC, with no tensor that has a row for each edge."""

from __future__ import annotations

import math
from typing import Any

import torch

from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError, check_choice, describe
from gbpipes.core.types import TypeName, ends_of, etype_str_to_tuple
from gbpipes.kernels.messages import reduce_rows, softmax_by_column, sum_dtype
from gbpipes.training.adjacency import Adjacency, adjacencies_of, adjacency_of


def aggregate(layer: Any, x: Any, reduce: str = "mean", *, edge_weight: Any = None) -> Any:
    """For each column of a layer, the reduction of its neighbours' rows of ``x``.

    A column with no edges gets 0, and parallel edges count separately. The result is differentiable in ``x`` and the
    weights, compiles, and on the CPU has the same bits at any number of threads. Floats of 16 bits are summed in 32.

    Args:
        layer: One of a batch's ``sampled_subgraphs`` or ``blocks``, a `CSCFormatBase`, or a whole untyped graph.
        x: (rows, ...) floats. For a typed layer, a dict by node type.
        reduce: ``"mean"``, ``"sum"``, ``"max"`` or ``"min"``. A mean divides by the number of edges, whatever their
            weights. Of edges that tie, the first gets the gradient.
        edge_weight: Multiplies each edge's row: (edges,), or (edges, heads) for an ``x`` of (rows, heads, width) or
            (rows, 1, width). For a typed layer, a dict by edge type.

    Returns:
        (columns, ...), or for a dict ``x`` a dict of those by edge type.

    >>> import gbpipes as gb
    >>> csc = gb.CSCFormatBase(torch.tensor([0, 2, 2, 3]), torch.tensor([0, 1, 1]))
    >>> aggregate(csc, torch.tensor([[1.0], [5.0]])).tolist()
    [[3.0], [0.0], [5.0]]
    """
    check_choice("reduce", reduce, ("mean", "sum", "max", "min"))
    if not isinstance(x, dict):
        return aggregate_along(adjacency_of(layer), x, reduce, edge_weight)
    found, results = adjacencies_of(layer), {}
    weights = {} if edge_weight is None else _by_edge_type("edge_weight", edge_weight, found)
    for name, edges in found.items():
        source, _ = ends_of(name)
        if source not in x:
            wanted = "be a tensor" if name is None else f"have the node type {source!r}, for {name!r}"
            raise UnknownNameError(f"x must {wanted}, but is a dict of {list(x)}.")
        results[name] = aggregate_along(edges, x[source], reduce, weights.get(name))
    return results


def edge_softmax(layer: Any, scores: Any) -> Any:
    """The softmax of ``scores`` over the edges of each column: attention weights for `aggregate`.

    Args:
        layer: As for `aggregate`.
        scores: (edges, ...) floats. For a typed layer, a dict by edge type, and each type is normalised alone.

    >>> import gbpipes as gb
    >>> csc = gb.CSCFormatBase(torch.tensor([0, 2, 2, 3]), torch.tensor([0, 1, 1]))
    >>> edge_softmax(csc, torch.tensor([2.0, 2.0, -7.0])).tolist()
    [0.5, 0.5, 1.0]
    """
    if not isinstance(scores, dict):
        return _softmax(adjacency_of(layer), scores)
    found = adjacencies_of(layer)
    return {name: _softmax(found[name], part) for name, part in _by_edge_type("scores", scores, found).items()}


def aggregate_along(edges: Adjacency, x: Any, reduce: str, edge_weight: Any = None) -> torch.Tensor:
    """`aggregate` for one edge type."""
    weights = None if edge_weight is None else edges.at_edges("edge_weight", edge_weight)
    return reduce_along(edges, edges.at_rows("x", x), reduce, weights)


def reduce_along(
    edges: Adjacency, x: torch.Tensor, reduce: str, weights: torch.Tensor | None, wide: bool = False
) -> torch.Tensor:
    """`aggregate_along`, for a checked ``x`` and for weights in the CSC's order.

    With ``wide``, sums of 16-bit floats stay in 32, where they do not overflow before the caller divides them.
    """
    rows, count = x.shape[0], edges.indices.shape[0]
    heads = () if weights is None else _heads(x, weights)
    rest, dtype = x.shape[1 + len(heads) :], x.dtype
    shared = math.prod(x.shape[1 : 1 + len(heads)]) == 1
    if weights is not None:
        dtype = torch.promote_types(dtype, weights.dtype)
        x = x.double() if dtype == torch.float64 else x
        weights = weights.reshape(weights.shape[: 1 + len(heads)]).expand(count, *heads)
        weights = weights.reshape(count, math.prod(heads)).to(sum_dtype(x))
    x = x if shared else x.expand(rows, *heads, *rest)
    flat = x.reshape(rows, 1 if shared else math.prod(heads), math.prod(rest))
    out = reduce_rows(edges.indptr, edges.indices, flat, weights, reduce)
    return out.view(edges.num_columns, *heads, *rest).to(out.dtype if wide else dtype)


def at_edges_from(rows: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """``x[rows]``, as a sum over one edge each, whose gradient is faster than torch's for narrow rows."""
    one_edge_each = torch.arange(rows.shape[0] + 1, dtype=rows.dtype, device=rows.device)
    return reduce_along(Adjacency(one_edge_each, rows), x, "sum", None)


def softmax_along(edges: Adjacency, scores: torch.Tensor) -> torch.Tensor:
    """`edge_softmax`, for float ``scores`` in the CSC's order."""
    flat = scores.reshape(scores.shape[0], math.prod(scores.shape[1:])).to(sum_dtype(scores))
    return softmax_by_column(edges.indptr, flat).view(scores.shape).to(scores.dtype)


def _softmax(edges: Adjacency, scores: Any) -> torch.Tensor:
    ordered = edges.at_edges("scores", scores)
    if not ordered.is_floating_point():
        raise BadTypeError(f"scores must hold floats, but is {describe(scores)}.")
    return edges.in_callers_order(softmax_along(edges, ordered))


def _heads(x: torch.Tensor, weights: torch.Tensor) -> tuple[int, ...]:
    """The dimensions after the first along which the weights vary, matched with those of ``x`` from the left."""
    given = list(weights.shape[1:])
    while given and given[-1] == 1:
        given.pop()
    if len(given) >= x.ndim or any(
        1 not in (ours, theirs) and ours != theirs for ours, theirs in zip(given, x.shape[1:])
    ):
        raise BadValueError(
            "edge_weight must be (edges,), or (edges, heads) for an x of (rows, heads, width), but it is "
            f"{describe(weights)} and x is {describe(x)}."
        )
    return tuple(theirs if ours == 1 else ours for ours, theirs in zip(given, x.shape[1:]))


def _by_edge_type(name: str, given: Any, found: dict[TypeName, Adjacency]) -> dict[TypeName, Any]:
    if not isinstance(given, dict):
        raise BadTypeError(f"{name} must be a dict by edge type, since x is a dict, but is {describe(given)}.")
    values: dict[TypeName, Any] = {":".join(etype_str_to_tuple(key)): value for key, value in given.items()}
    for key in values:
        if key not in found:
            raise UnknownNameError(f"{name} has the edge type {key!r}, but the layer has {list(found)}.")
    return values
