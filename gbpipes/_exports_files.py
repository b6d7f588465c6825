from gbpipes.datasets.edge_list import EdgeList, read_edges
from gbpipes.datasets.graph_folder import load_graph
from gbpipes.datasets.names import NodeNames
from gbpipes.datasets.node_table import NodeTable, read_nodes
from gbpipes.datasets.splits import split_edges, split_nodes
from gbpipes.features.sparse import SparseFeature

__all__ = [
    "EdgeList",
    "NodeNames",
    "NodeTable",
    "SparseFeature",
    "load_graph",
    "read_edges",
    "read_nodes",
    "split_edges",
    "split_nodes",
]
