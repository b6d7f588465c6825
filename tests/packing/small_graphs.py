"""Random small graphs as plain dicts, and slow, obvious checks of the batches made from them."""

import numpy as np
import torch

import gbpipes as gb
from gbpipes.core.types import ends_of, from_typed, to_typed
from tests.support import assert_same

UNTYPED = [None], [None]
TYPED = ["a", "b"], ["a:r:b", "b:s:b", "b:t:a"]


def random_graphs(count, seed=0, types=UNTYPED, most_nodes=9, most_edges=14):
    """Some have no edges, and some no nodes of a type."""
    rng, graphs = np.random.default_rng(seed), []
    for number in range(count):
        nodes = {name: int(rng.integers(most_nodes + 1)) for name in types[0]}
        edges = {}
        for name in types[1]:
            sizes = [nodes[end] for end in ends_of(name)]
            length = rng.integers(most_edges + 1) if min(sizes) else 0
            edges[name] = torch.tensor(np.array([rng.integers(max(size, 1), size=length) for size in sizes]))
        graphs.append(
            {
                "x": {
                    name: torch.tensor(rng.normal(size=(n, 3)) + 5, dtype=torch.float32) for name, n in nodes.items()
                },
                "edge_index": edges,
                "edge_attr": {name: torch.tensor(rng.integers(1, 5, ends.shape[1])) for name, ends in edges.items()},
                "y": {None: torch.tensor([number % 3])},
            }
        )
    return graphs


def as_set(graphs, **more):
    def joined(name, axis=0):
        return from_typed({key: torch.cat([graph[name][key] for graph in graphs], axis) for key in graphs[0][name]})

    def counts(name):
        return from_typed({key: [len(graph[name][key]) for graph in graphs] for key in graphs[0][name]})

    return gb.GraphSet.from_arrays(
        counts("x"),
        counts("edge_attr"),
        joined("edge_index", 1),
        node_attributes={"x": joined("x")},
        edge_attributes={"edge_attr": joined("edge_attr")},
        graph_attributes={"y": joined("y"), **more},
    )


def sized(nodes, edges=None):
    """A set of which only the sizes matter."""
    edges = np.zeros(len(nodes), int) if edges is None else np.array(edges)
    return gb.GraphSet.from_arrays(nodes, edges, np.zeros((2, edges.sum()), int))


def real_ids(batch):
    return [number for number in batch.graph_ids.flatten().tolist() if number >= 0]


def shapes_of(batch):
    leaves, structure = torch.utils._pytree.tree_flatten(batch)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def check_valid(batch):
    """Every index is in range, every edge stays in its graph, and the masks are the prefixes of real graphs."""
    count, real = batch.num_graphs, len(real_ids(batch))
    numbers, graphs_mask = to_typed(batch.batch), torch.arange(count) < real
    assert torch.equal(batch.graph_ids >= 0, graphs_mask)
    is_padded = batch.graphs_mask is not None
    assert torch.equal(batch.graphs_mask, graphs_mask) if is_padded else real == count
    for name, ptr in to_typed(batch.ptr).items():
        assert ptr[0] == 0 and torch.equal(numbers[name], torch.arange(count).repeat_interleave(ptr.diff()))
        if is_padded:
            assert torch.equal(to_typed(batch.nodes_mask)[name], numbers[name] < real)
            assert numbers[name][-1] == count - 1 and ptr[-2] < len(numbers[name])
    for name, ends in to_typed(batch.edge_index).items():
        assert (ends >= 0).all()
        owners = [numbers[end][nodes] for end, nodes in zip(ends_of(name), ends)]
        assert torch.equal(*owners)
        if is_padded:
            assert torch.equal(to_typed(batch.edges_mask)[name], owners[0] < real)


def check_holds(batch, graphs):
    """The batch is valid, and each of its real graphs is the one that ``graph_ids`` names."""
    check_valid(batch)
    numbers, ptrs = to_typed(batch.batch), to_typed(batch.ptr)
    for slot, number in enumerate(real_ids(batch)):
        found = {"x": {name: x[numbers[name] == slot] for name, x in to_typed(batch.x).items()}}
        found.update(edge_index={}, edge_attr={}, y={None: batch.y[slot : slot + 1]})
        for name, ends in to_typed(batch.edge_index).items():
            own = numbers[ends_of(name)[0]][ends[0]] == slot
            found["edge_index"][name] = ends[:, own] - torch.tensor([[ptrs[end][slot]] for end in ends_of(name)])
            found["edge_attr"][name] = to_typed(batch.edge_attr)[name][own]
        assert_same(found, graphs[number])
