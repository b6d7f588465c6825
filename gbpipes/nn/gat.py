"""The graph attention layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from gbpipes.core.errors import BadValueError, check_flag, check_probability, describe
from gbpipes.kernels.messages import columns_of
from gbpipes.nn.checks import (
    check_in_degrees,
    check_number,
    check_size,
    is_pair,
    optional_function,
    rows_and_columns,
    widths,
)
from gbpipes.nn.linear import cheaper_to_project_first, is_plain, linear
from gbpipes.training.adjacency import Adjacency, adjacency_of
from gbpipes.training.messages import at_edges_from, reduce_along, softmax_along


class GATConv(nn.Module):
    """Graph attention (Veličković and others, 2018): each head takes a learned, weighted mean of the neighbours.

    Args:
        in_feats: The width of the input, or a pair: that of the rows and that of the columns.
        out_feats: The width of each head's output.
        num_heads: The number of heads.
        feat_drop, attn_drop: The probabilities of dropout on the input and on the attention weights.
        negative_slope: That of the leaky ReLU on the scores.
        residual: Add the column's own features, through a linear map unless their width is the output's.
        activation: A function for the output.
        allow_zero_in_degree: As for `GraphConv`.
        bias: Add a learned bias.
    """

    def __init__(
        self,
        in_feats: Any,
        out_feats: int,
        num_heads: int,
        feat_drop: float = 0.0,
        attn_drop: float = 0.0,
        negative_slope: float = 0.2,
        residual: bool = False,
        activation: Any = None,
        allow_zero_in_degree: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self._widths = rows, columns = widths(in_feats)
        self._heads = heads, width = check_size("num_heads", num_heads, 1), check_size("out_feats", out_feats, 1)
        self._shares_fc = not is_pair(in_feats)
        if self._shares_fc:
            self.fc = nn.Linear(rows, heads * width, bias=False)
        else:
            self.fc_src, self.fc_dst = (nn.Linear(size, heads * width, bias=False) for size in (rows, columns))
        self.attn_l, self.attn_r = (nn.Parameter(torch.empty(1, heads, width)) for _ in range(2))
        self.feat_drop = nn.Dropout(check_probability("feat_drop", feat_drop))
        self.attn_drop = nn.Dropout(check_probability("attn_drop", attn_drop))
        self.leaky_relu = nn.LeakyReLU(check_number("negative_slope", negative_slope))
        self.res_fc: nn.Module | None = None
        if check_flag("residual", residual):
            self.res_fc = nn.Identity() if columns == heads * width else nn.Linear(columns, heads * width, bool(bias))
        own_bias = check_flag("bias", bias) and not isinstance(self.res_fc, nn.Linear)
        self.bias = nn.Parameter(torch.empty(heads * width)) if own_bias else None
        self.activation = optional_function("activation", activation)
        self.set_allow_zero_in_degree(allow_zero_in_degree)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw Glorot's normal weights for ReLU, and zero the bias."""
        maps = [self.fc] if self._shares_fc else [self.fc_src, self.fc_dst]
        residual = [self.res_fc] if isinstance(self.res_fc, nn.Linear) else []
        for weight in (*(fc.weight for fc in maps), self.attn_l, self.attn_r, *(fc.weight for fc in residual)):
            nn.init.xavier_normal_(weight, nn.init.calculate_gain("relu"))
        for bias in (self.bias, *(fc.bias for fc in residual)):
            if bias is not None:
                nn.init.zeros_(bias)

    def set_allow_zero_in_degree(self, set_value: bool) -> None:
        """Change ``allow_zero_in_degree``."""
        self._allow_zero_in_degree = check_flag("allow_zero_in_degree", set_value)

    def forward(self, graph: Any, feat: Any, edge_weight: Any = None, get_attention: bool = False) -> Any:
        """(columns, ..., heads, out_feats), and with ``get_attention`` also the (edges, ..., heads, 1) weights.

        ``edge_weight``, of (edges,), multiplies the attention weights after their softmax.
        """
        edges, get_attention = adjacency_of(graph), check_flag("get_attention", get_attention)
        x, own = rows_and_columns(edges, feat, self._widths, self.feat_drop)
        own = x[: edges.num_columns] if own is None else own
        if not self._allow_zero_in_degree:
            check_in_degrees(edges)
        source, destination = (self.fc, self.fc) if self._shares_fc else (self.fc_src, self.fc_dst)
        projected = None
        if is_plain(source) and is_plain(destination):  # a score is linear in the features, so none is projected
            left = self._scores(x, source.weight, self.attn_l)
            right = self._scores(own, destination.weight, self.attn_r)
        else:
            projected = source(x).unflatten(-1, self._heads)
            at_columns = destination(own).unflatten(-1, self._heads) if is_pair(feat) or not self._shares_fc else None
            left = (projected * self.attn_l).sum(-1)
            right = ((projected[: edges.num_columns] if at_columns is None else at_columns) * self.attn_r).sum(-1)
        columns = columns_of(edges.indptr, edges.indices.shape[0])
        scores = at_edges_from(edges.indices, left) + at_edges_from(columns, right)
        attention = self.attn_drop(softmax_along(edges, self.leaky_relu(scores)))
        if edge_weight is not None:
            factors = edges.at_edges("edge_weight", edge_weight)
            if factors.numel() != factors.shape[0]:
                raise BadValueError(f"edge_weight must have one number for each edge, but is {describe(factors)}.")
            attention = attention * factors.view(-1, *[1] * (attention.ndim - 1)).to(attention.dtype)
        if projected is None:
            out = self._attend(edges, x, source.weight, attention)
        else:
            out = reduce_along(edges, projected, "sum", attention)
        out = out if self.res_fc is None else out + self.res_fc(own).unflatten(-1, self._heads)
        out = out if self.bias is None else out + self.bias.view(self._heads).to(out.dtype)
        out = out if self.activation is None else self.activation(out)
        return (out, edges.in_callers_order(attention.unsqueeze(-1))) if get_attention else out

    def _scores(self, x: torch.Tensor, weight: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
        """(nodes, ..., heads): the dot product of each head's projection with its ``vector``."""
        return linear(x, (weight.unflatten(0, self._heads) * vector[0, :, :, None]).sum(1))

    def _attend(self, edges: Adjacency, x: torch.Tensor, weight: torch.Tensor, attention: torch.Tensor) -> torch.Tensor:
        if cheaper_to_project_first(edges, x.shape[0], x.shape[-1], self._heads[1]):
            return reduce_along(edges, linear(x, weight).unflatten(-1, self._heads), "sum", attention)
        means = reduce_along(edges, x.unsqueeze(-2), "sum", attention)
        return torch.einsum("...hi,hoi->...ho", means, weight.unflatten(0, self._heads)).contiguous()
