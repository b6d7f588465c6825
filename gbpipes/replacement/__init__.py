"""Running programs that import ``dgl.graphbolt``, unedited."""
