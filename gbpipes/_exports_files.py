from gbpipes.datasets.array_dataset import ArrayDataset, load_dataset
from gbpipes.datasets.convert import convert_files
from gbpipes.datasets.edge_list import EdgeList, read_edges
from gbpipes.datasets.graph_folder import load_graph
from gbpipes.datasets.names import NodeNames
from gbpipes.datasets.node_table import NodeTable, read_nodes
from gbpipes.datasets.splits import split_edges, split_nodes
from gbpipes.features.sparse import SparseFeature
from gbpipes.interop.ogb import from_ogb
from gbpipes.interop.scipy import from_scipy

__all__ = [
    "ArrayDataset",
    "EdgeList",
    "NodeNames",
    "NodeTable",
    "SparseFeature",
    "convert_files",
    "from_ogb",
    "from_scipy",
    "load_dataset",
    "load_graph",
    "read_edges",
    "read_nodes",
    "split_edges",
    "split_nodes",
]
