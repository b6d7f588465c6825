"""PyG's fake datasets, with the seeds and sizes of PopTorch Geometric's tests."""

import functools
import random

import pytest
import torch

from tests.support import assert_same

geometric = pytest.importorskip("torch_geometric")

_TYPED = {"num_node_types": 2, "num_edge_types": 5, "avg_num_nodes": 50}
_KINDS = {
    "small": (42, {"num_graphs": 10, "avg_num_nodes": 30, "avg_degree": 5}),
    "large": (42, {"num_graphs": 100, "avg_num_nodes": 10}),
    "node task": (42, {"num_graphs": 300, "avg_num_nodes": 10, "task": "node"}),
    "molecular": (42, {"num_graphs": 123, "avg_num_nodes": 20, "avg_degree": 3, "num_channels": 20}),
    "typed": (1410, {"num_graphs": 100, **_TYPED}),
    "typed node task": (1410, {"num_graphs": 100, "task": "node", **_TYPED}),
}


@functools.cache
def fake(kind):
    if kind == "molecules":
        return [molecule(3 + number % 9) for number in range(300)]
    seed, options = _KINDS[kind]
    random.seed(seed)
    torch.manual_seed(seed)
    return (geometric.datasets.FakeHeteroDataset if "typed" in kind else geometric.datasets.FakeDataset)(**options)


def molecule(atoms=29):
    """Shaped like an item of QM9."""
    path = torch.stack([torch.arange(atoms - 1), torch.arange(1, atoms)])
    return geometric.data.Data(
        x=torch.rand(atoms, 11),
        edge_index=torch.cat([path, path.flip(0)], 1),
        edge_attr=torch.rand(2 * atoms - 2, 4),
        y=torch.rand(1, 19),
        pos=torch.rand(atoms, 3),
        z=torch.randint(1, 9, (atoms,)),
        idx=torch.tensor([atoms]),
        name=f"chain of {atoms}",
    )


def assert_same_graph(actual, expected):
    assert type(actual) is type(expected)
    assert_same(actual.to_dict(), expected.to_dict())


def check_padding(batch):
    """Edges stay within their graphs, and the masks mark the real graphs' rows."""
    real = int(batch.graphs_mask.sum())
    for store in batch.node_stores:
        assert torch.equal(store.batch, torch.arange(batch.num_graphs).repeat_interleave(store.ptr.diff()))
        assert torch.equal(store.nodes_mask, store.batch < real)
    for store in batch.edge_stores:
        ends = [batch] * 2 if store._key is None else [batch[name] for name in store._key[::2]]
        sources, targets = (end.batch[nodes] for end, nodes in zip(ends, store.edge_index))
        assert store.edge_index.min() >= 0 and torch.equal(sources, targets)
        assert torch.equal(store.edges_mask, sources < real)
