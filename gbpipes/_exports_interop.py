from gbpipes import base, impl, internal
from gbpipes.interop.dgl import from_dglgraph
from gbpipes.interop.pyg import from_pyg
from gbpipes.interop.tensors import index_select, indptr_edge_ids, isin
from gbpipes.sampling.exclusion import add_reverse_edges_2

__all__ = [
    "add_reverse_edges_2",
    "base",
    "from_dglgraph",
    "from_pyg",
    "impl",
    "index_select",
    "indptr_edge_ids",
    "internal",
    "isin",
]
