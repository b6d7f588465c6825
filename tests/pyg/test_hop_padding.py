"""Batches of one shape from the neighbour loaders."""

import pytest
import torch

pytest.importorskip("torch_geometric")

from torch_geometric.nn import GraphSAGE

import gbpipes as gb
from gbpipes.pyg import LinkNeighborLoader, NeighborLoader
from tests.pyg.graphs import RATES, check_padded, random_graph, random_typed_graph

TIMED = {"time_attr": "time", "edge_label_time": torch.arange(30)}
CASES = {
    "nodes": (NeighborLoader, False, {}),
    "no hops": (NeighborLoader, False, {"num_neighbors": []}),
    "induced": (NeighborLoader, False, {"subgraph_type": "induced"}),
    "typed, timed": (
        NeighborLoader,
        True,
        {"input_nodes": "user", "time_attr": "time", "input_time": torch.arange(14)},
    ),
    "binary": (LinkNeighborLoader, False, {"neg_sampling_ratio": 0.5}),
    "typed binary": (LinkNeighborLoader, True, {"edge_label_index": RATES, "neg_sampling": "binary", **TIMED}),
    "triplet": (
        LinkNeighborLoader,
        True,
        {"edge_label_index": RATES, "neg_sampling": {"mode": "triplet", "amount": 2}},
    ),
}


def build(name, **extra):
    kind, typed, options = CASES[name]
    options = {"num_neighbors": [2, 2], "batch_size": 4, "shuffle": True, "seed": 0, **options, **extra}
    return kind(random_typed_graph() if typed else random_graph(), **options)


def shape_of(batch):
    return [{k: v.shape if torch.is_tensor(v) else v for k, v in store.items()} for store in batch.stores]


@pytest.mark.parametrize("name", CASES)
def test_every_batch_has_one_shape_and_loses_nothing(name):
    loader = build(name, sizes="auto")
    batches = list(loader)
    assert all(shape_of(batch) == shape_of(batches[0]) for batch in [*batches, loader([0])])
    assert (loader.stats.batches, loader.stats.overflows) == (len(batches), 0)
    for padded, batch in zip(batches, build(name), strict=True):
        check_padded(padded, batch)
    assert shape_of(next(iter(build(name, sizes=gb.FixedSizes.from_dict(loader.sizes.to_dict()))))) == shape_of(padded)


def test_a_short_batch_fits_although_its_later_hops_are_larger():
    loader = NeighborLoader(random_graph(nodes=100, edges=900), [10, 5], batch_size=32, sizes="auto", seed=0)
    assert len({(batch.x.shape, batch.edge_index.shape) for batch in loader}) == 1


def test_a_trimmed_model_gives_the_same_loss():
    model = GraphSAGE(3, 8, 2, 3)

    def loss(batch):
        counts = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes}
        out = model(batch.x, batch.edge_index, **counts, num_sampled_edges_per_hop=batch.num_sampled_edges)
        return torch.nn.functional.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size])

    for padded, batch in zip(build("nodes", sizes="auto"), build("nodes"), strict=True):
        torch.testing.assert_close(loss(padded), loss(batch))


@pytest.mark.parametrize("name", ["nodes", "binary"])
@pytest.mark.filterwarnings("ignore:on_overflow")
def test_a_batch_that_is_too_large(name):
    sizes = gb.FixedSizes([7, 6, 3], [0, 2], 3)
    loader = build(name, sizes=sizes)
    for padded, batch in zip(loader, build(name), strict=True):
        check_padded(padded, batch)
    assert loader.stats.overflows == len(loader)
    with pytest.raises(RuntimeError, match="on_overflow='grow'"):
        list(build(name, sizes=sizes, on_overflow="error"))
    with pytest.raises(ValueError, match="must have 2 layers"):
        list(build(name, sizes=gb.FixedSizes([9, 5], [8], 4)))
