"""What the layers check of their arguments and inputs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch

from gbpipes.core.errors import BadGraphError, BadTypeError, BadValueError, check_fits_memory, check_int, describe
from gbpipes.core.types import is_compiling
from gbpipes.kernels import streams
from gbpipes.training.adjacency import Adjacency


def check_size(name: str, value: Any, minimum: int = 0) -> int:
    """``value`` as the size of one dimension of a parameter."""
    size = check_int(name, value, minimum)
    check_fits_memory(size, f"A parameter with {name}={size}", f"Check {name}.")
    return size


def check_number(name: str, value: Any) -> float:
    """``value`` as a finite float."""
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise BadValueError(f"{name} must be a number that is finite, but is {describe(value)}.")
    return float(value)


def widths(in_feats: Any) -> tuple[int, int]:
    """The widths of rows and of columns, from one number or a pair."""
    rows, columns = in_feats if is_pair(in_feats) else (in_feats, in_feats)
    return check_size("in_feats", rows), check_size("in_feats", columns)


def is_pair(value: Any) -> bool:
    """Whether ``value`` has one entry for the rows and one for the columns."""
    return isinstance(value, (tuple, list)) and len(value) == 2


def optional_function(name: str, value: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """``value``, if it is ``None`` or can be called."""
    if value is not None and not callable(value):
        raise BadTypeError(f"{name} must be a function, such as torch.relu, or None, but is {describe(value)}.")
    return value  # type: ignore[no-any-return]


def of_width(x: torch.Tensor, width: int) -> torch.Tensor:
    """``x``, if its last dimension is ``width`` and is not its first."""
    if x.ndim < 2 or x.shape[-1] != width:
        raise BadValueError(f"This layer takes {width} features for each node, but got {describe(x)}.")
    return x


def rows_and_columns(edges: Adjacency, feat: Any, in_feats: tuple[int, int], dropout: Any) -> tuple[Any, Any]:
    """The features of the rows and of the columns after ``dropout``. The second is ``None`` if it is the first rows."""
    if not is_pair(feat):
        rows = of_width(of_width(edges.at_rows("feat", feat), in_feats[0]), in_feats[1])
        if not edges.columns_come_first or rows.shape[0] < edges.num_columns:
            raise BadValueError(
                "feat must be a pair, the features of the rows and of the columns, because this layer's columns are "
                "not known to be its first rows."
            )
        return dropout(rows), None
    rows, columns = edges.at_rows("feat[0]", feat[0]), feat[1]
    if not isinstance(columns, torch.Tensor) or columns.shape[:1] != (edges.num_columns,):
        raise BadValueError(
            f"feat[1] must have an entry for each of {edges.num_columns} columns, but is {describe(columns)}."
        )
    return dropout(of_width(rows, in_feats[0])), dropout(of_width(columns, in_feats[1]))


def check_in_degrees(edges: Adjacency) -> None:
    """Refuse a real column without edges. A compiled or captured step cannot look, so there it gets no messages."""
    if is_compiling() or edges.indptr.is_meta or (edges.indptr.is_cuda and streams.is_capturing()):
        return
    empty = edges.indptr.diff() == 0
    if (empty if edges.columns_mask is None else empty & edges.columns_mask.to(empty.device)).any():
        raise BadGraphError(
            "There are 0-in-degree nodes in this layer, whose output would not depend on their features. Add "
            "self-loops to the graph, or pass allow_zero_in_degree=True. A DGL block does not say which of its nodes "
            "are padding, so after padding pass batch.sampled_subgraphs in place of batch.blocks."
        )
