from gbpipes.datasets.graph_folder import load_graph

__all__ = ["load_graph"]
