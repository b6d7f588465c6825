"""GraphSAGE's layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from gbpipes.core.errors import BadValueError, UnknownNameError, check_flag, check_probability, describe
from gbpipes.kernels.messages import columns_of, reduce_rows
from gbpipes.nn.checks import check_size, optional_function, rows_and_columns, widths
from gbpipes.nn.linear import is_plain, linear, through
from gbpipes.training.adjacency import Adjacency, adjacency_of
from gbpipes.training.messages import at_edges_from, reduce_along

_AGGREGATORS = ("mean", "gcn", "pool", "lstm")


class SAGEConv(nn.Module):
    """GraphSAGE (Hamilton, Ying and Leskovec, 2017): a linear map of a node's features and its neighbours'.

    Args:
        in_feats: The width of the input, or a pair: that of the rows and that of the columns.
        out_feats: The width of the output.
        aggregator_type: How neighbours are combined. ``"mean"``; ``"gcn"``, a mean that includes the node itself;
            ``"pool"``, the maximum after a linear map and ReLU; or ``"lstm"``, which reads them in the edges' order
            and does not compile.
        feat_drop: The probability of dropout on the input.
        bias: Add a learned bias.
        norm, activation: Functions for the output. ``activation`` comes first.
    """

    def __init__(
        self,
        in_feats: Any,
        out_feats: int,
        aggregator_type: str,
        feat_drop: float = 0.0,
        bias: bool = True,
        norm: Any = None,
        activation: Any = None,
    ) -> None:
        super().__init__()
        if not isinstance(aggregator_type, str) or aggregator_type not in _AGGREGATORS:
            raise UnknownNameError(
                f"aggregator_type must be one of {_AGGREGATORS}, but is {describe(aggregator_type)}."
            )
        self._widths = rows, columns = widths(in_feats)
        if aggregator_type == "gcn" and rows != columns:
            raise BadValueError(f"The gcn aggregator needs rows and columns of one width, but in_feats is {in_feats}.")
        self._aggregator, out_feats = aggregator_type, check_size("out_feats", out_feats)
        self.norm, self.activation = optional_function("norm", norm), optional_function("activation", activation)
        self.feat_drop = nn.Dropout(check_probability("feat_drop", feat_drop))
        if aggregator_type == "pool":
            self.fc_pool = nn.Linear(rows, rows)
        if aggregator_type == "lstm":
            self.lstm = nn.LSTM(rows, rows, batch_first=True)
        self.fc_neigh = nn.Linear(rows, out_feats, bias=False)
        if aggregator_type == "gcn":
            self.bias = nn.Parameter(torch.zeros(out_feats)) if check_flag("bias", bias) else None
        else:
            self.fc_self = nn.Linear(columns, out_feats, bias=check_flag("bias", bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new weights: Glorot's uniform ones for ReLU, and torch's own for the LSTM."""
        if self._aggregator == "lstm":
            self.lstm.reset_parameters()
        for name in ("fc_pool", "fc_self", "fc_neigh"):
            if hasattr(self, name):
                nn.init.xavier_uniform_(getattr(self, name).weight, nn.init.calculate_gain("relu"))

    def forward(self, graph: Any, feat: Any, edge_weight: torch.Tensor | None = None) -> torch.Tensor:
        """(columns, out_feats). ``edge_weight`` multiplies each edge's message."""
        edges = adjacency_of(graph)
        x, own = rows_and_columns(edges, feat, self._widths, self.feat_drop)
        weights = None if edge_weight is None else edges.at_edges("edge_weight", edge_weight)
        if self._aggregator == "gcn":
            total = reduce_along(edges, x, "sum", weights, wide=True) + (x[: edges.num_columns] if own is None else own)
            means = (total / (edges.indptr.diff() + 1).view(-1, *[1] * (x.ndim - 1))).to(x.dtype)
            if is_plain(self.fc_neigh):
                out = linear(means, self.fc_neigh.weight, self.bias)
            else:
                out = self.fc_neigh(means) + (0 if self.bias is None else self.bias)
        else:
            both = self._side_by_side(edges, x, own, weights).to(x.dtype)
            if is_plain(self.fc_self) and is_plain(self.fc_neigh):
                out = linear(both, torch.cat([self.fc_self.weight, self.fc_neigh.weight], 1), self.fc_self.bias)
            else:
                out = self.fc_self(both[..., : self._widths[1]]) + self.fc_neigh(both[..., self._widths[1] :])
        out = out if self.activation is None else self.activation(out)
        return out if self.norm is None else self.norm(out)

    def _side_by_side(self, edges: Adjacency, x: torch.Tensor, own: Any, weights: Any) -> torch.Tensor:
        """Each column's own features and then its neighbours', so that one matrix product follows."""
        if self._aggregator == "mean" and own is None and weights is None and x.ndim == 2:
            return reduce_rows(edges.indptr, edges.indices, x[:, None], None, "mean", with_own=True).squeeze(1)
        if self._aggregator == "mean":
            neighbours = reduce_along(edges, x, "mean", weights)
        elif self._aggregator == "pool":
            neighbours = reduce_along(edges, through(self.fc_pool, x).relu_(), "max", weights)
        else:
            neighbours = self._last_states(edges, x, weights)
        return torch.cat([x[: edges.num_columns] if own is None else own, neighbours], -1)

    def _last_states(self, edges: Adjacency, x: torch.Tensor, weights: Any) -> torch.Tensor:
        """The LSTM's hidden state after each column's edges, or zeros where there are none."""
        if x.ndim != 2:
            raise BadValueError(f"The lstm aggregator takes (rows, features), but got {describe(x)}.")
        count, states = edges.indices.shape[0], x.new_zeros(edges.num_columns, x.shape[1])
        if count == 0:
            return states
        messages = at_edges_from(edges.indices, x)
        messages = messages if weights is None else messages * weights.view(count, -1).to(x.dtype)
        columns, longest_first = columns_of(edges.indptr, count), edges.indptr.diff().argsort(descending=True)
        steps = torch.arange(count, device=x.device) - edges.indptr[columns]
        by_step = (steps * edges.num_columns + longest_first.argsort()[columns]).argsort()
        _, ((last,), _) = self.lstm(PackedSequence(messages[by_step], steps.bincount().cpu()))
        return states.index_copy(0, longest_first[: last.shape[0]], last.to(x.dtype))
