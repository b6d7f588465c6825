"""The graph convolution of Kipf and Welling."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from gbpipes.core.errors import BadValueError, check_choice, check_flag, describe
from gbpipes.core.types import is_compiling
from gbpipes.kernels.messages import sum_dtype
from gbpipes.nn.checks import check_in_degrees, check_size, is_pair, of_width, optional_function
from gbpipes.nn.linear import cheaper_to_project_first, linear
from gbpipes.training.adjacency import Adjacency, adjacency_of, whole_out_degrees
from gbpipes.training.messages import reduce_along


class GraphConv(nn.Module):
    """A graph convolution (Kipf and Welling, 2017): a linear map of the normalised sum of a node's neighbours.

    Args:
        in_feats, out_feats: The widths of the input and the output.
        norm: What divides a message: its column's degree (``"right"``), its row's (``"left"``), the square root of
            their product (``"both"``), or ``"none"``. Degrees count the edges of the given layer, and under
            `layerwise_inference` those of the whole graph.
        weight: Learn the linear map. Without it there is none, unless `forward` is given one.
        bias: Add a learned bias.
        activation: A function for the output.
        allow_zero_in_degree: Accept columns without edges, which get only the bias. Otherwise they raise an error,
            except in a compiled or captured step.
    """

    def __init__(
        self,
        in_feats: int,
        out_feats: int,
        norm: str = "both",
        weight: bool = True,
        bias: bool = True,
        activation: Any = None,
        allow_zero_in_degree: bool = False,
    ) -> None:
        super().__init__()
        self._widths = check_size("in_feats", in_feats), check_size("out_feats", out_feats)
        self._norm = check_choice("norm", norm, ("both", "right", "left", "none"))
        self._activation = optional_function("activation", activation)
        self.set_allow_zero_in_degree(allow_zero_in_degree)
        self.weight = nn.Parameter(torch.empty(self._widths)) if check_flag("weight", weight) else None
        self.bias = nn.Parameter(torch.empty(self._widths[1])) if check_flag("bias", bias) else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw Glorot's uniform weights, and zero the bias."""
        if self.weight is not None:
            nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def set_allow_zero_in_degree(self, set_value: bool) -> None:
        """Change ``allow_zero_in_degree``."""
        self._allow_zero_in_degree = check_flag("allow_zero_in_degree", set_value)

    def extra_repr(self) -> str:
        return f"{self._widths[0]}, {self._widths[1]}, norm={self._norm!r}"

    def forward(self, graph: Any, feat: Any, weight: Any = None, edge_weight: Any = None) -> torch.Tensor:
        """(columns, ..., out_feats). ``weight`` is (in_feats, out_feats), and ``edge_weight`` multiplies messages."""
        edges = adjacency_of(graph)
        x = edges.at_rows("feat", feat[0] if is_pair(feat) else feat)
        if not self._allow_zero_in_degree:
            check_in_degrees(edges)
        if weight is not None and (self.weight is not None or not isinstance(weight, torch.Tensor) or weight.ndim != 2):
            raise BadValueError(f"weight is a matrix for a layer made with weight=False, but got {describe(weight)}.")
        weight = self.weight if weight is None else weight
        factors = None if edge_weight is None else edges.at_edges("edge_weight", edge_weight)
        x = x if weight is None else of_width(x, weight.shape[0])
        if weight is not None and not cheaper_to_project_first(edges, x.shape[0], *weight.shape):
            out = linear(self._normalised_sum(edges, x, factors), weight.T, self.bias)
        else:
            out = self._normalised_sum(edges, x if weight is None else linear(x, weight.T), factors)
            out = out if self.bias is None else out + self.bias.to(out.dtype)
        return out if self._activation is None else self._activation(out)

    def _normalised_sum(self, edges: Adjacency, x: torch.Tensor, factors: Any) -> torch.Tensor:
        if self._norm in ("left", "both"):
            shares = _out_degrees(edges, x).pow(-1.0 if self._norm == "left" else -0.5)
            factors = shares if factors is None else factors * shares.view(-1, *[1] * (factors.ndim - 1))
        out = reduce_along(edges, x, "mean" if self._norm == "right" else "sum", factors, wide=True)
        if self._norm == "both":
            out = out * edges.indptr.diff().clamp(min=1).to(out.dtype).rsqrt().view(-1, *[1] * (out.ndim - 1))
        return out.to(x.dtype)


def _out_degrees(edges: Adjacency, x: torch.Tensor) -> torch.Tensor:
    """(edges,) floats: the number of edges from each edge's row."""
    whole = None if is_compiling() else whole_out_degrees.get()
    if whole is not None and (degrees := whole(edges.indices)) is not None:
        return degrees.to(sum_dtype(x))
    ones = x.new_ones(edges.indices.shape, dtype=sum_dtype(x))
    rows = edges.indices.long().clamp(0, x.shape[0])  # one that is out of range is reported when its row is read
    return ones.new_zeros(x.shape[0] + 1).index_add_(0, rows, ones).index_select(0, rows)
