"""Graph layers on `gbpipes.aggregate`, with the arguments and ``state_dict`` of their namesakes in ``dgl.nn``.

A layer is called as ``conv(layer, x)``, where ``layer`` is one of a batch's ``sampled_subgraphs`` or ``blocks``, or a
whole untyped graph. ``x`` is at its rows, or is a pair of tensors at its rows and at its columns.
"""

from gbpipes.nn.gat import GATConv
from gbpipes.nn.gcn import GraphConv
from gbpipes.nn.hetero import HeteroEmbedding, HeteroGraphConv, HeteroLinear
from gbpipes.nn.sage import SAGEConv

__all__ = ["GATConv", "GraphConv", "HeteroEmbedding", "HeteroGraphConv", "HeteroLinear", "SAGEConv"]
