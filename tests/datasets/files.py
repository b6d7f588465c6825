"""Writing small files, and reading graphs back as lists."""

import gbpipes as gb


def write(folder, contents, name="edges.csv"):
    path = folder / name
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def rows_of(edges, *attributes):
    """An untyped graph's edges in the order of their IDs, by name, with these attributes."""
    graph, names = edges.graph, edges.node_names
    ends = graph.indices, gb.expand_indptr(graph.csc_indptr)
    columns = [ids.tolist() if names is None else names[ids] for ids in ends]
    columns += [graph.edge_attributes[name].tolist() for name in attributes]
    order = graph.edge_attributes[gb.ORIGINAL_EDGE_ID].argsort(stable=True).tolist()
    return [tuple(column[i] for column in columns) for i in order]


def parts_of(graph):
    """Everything in a graph, for `assert_same`."""
    arrays = graph.csc_indptr, graph.indices, graph.node_type_offset, graph.type_per_edge
    return [*arrays, graph.node_type_to_id, graph.edge_type_to_id, graph.node_attributes, graph.edge_attributes]
