from gbpipes.interop.dgl import from_dglgraph
from gbpipes.interop.tensors import index_select, indptr_edge_ids, isin
from gbpipes.sampling.exclusion import add_reverse_edges_2

__all__ = ["add_reverse_edges_2", "from_dglgraph", "index_select", "indptr_edge_ids", "isin"]
