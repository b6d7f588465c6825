"""Whatever follows nodes, edges or seeds stays in step with them, and pads by what it is."""

import time

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.sampling.frequencies import source
from tests.sampling.plain_reference import lists, typed
from tests.support import random_graph, random_typed_graph, without_warnings

pytestmark = pytest.mark.filterwarnings("ignore:Unknown item name")
GRAPH = random_graph()


def store_of(x):
    return gb.BasicFeatureStore({("node", None, "x"): x})


def annotate(batch):
    """Copies of the IDs, as attributes of a user's own."""
    batch.of_nodes, batch.prior = batch.input_nodes, torch.ones(3, 2)
    batch.of_edges = [layer.original_edge_ids for layer in batch.sampled_subgraphs]
    for layer in batch.sampled_subgraphs:
        layer.of_edges, layer.of_rows = layer.original_edge_ids, layer.original_row_node_ids
    return batch


@pytest.mark.parametrize("is_typed", [False, True])
def test_exclusion_shortens_what_follows_the_edges_and_nothing_else(is_typed):
    graph = random_typed_graph() if is_typed else GRAPH
    layer = graph.in_subgraph({"u": torch.arange(9)} if is_typed else torch.arange(9))
    csc = typed(layer.sampled_csc)["u:f:u" if is_typed else None]
    links = gb.ItemSet(torch.stack([csc.indices, gb.expand_indptr(csc.indptr)], 1)[::3], "seeds")
    sampler = gb.ItemSampler(gb.HeteroItemSet({"u:f:u": links}) if is_typed else links, 99, seed=0)
    (whole,) = sampler.sample_neighbor(graph, [-1, -1]).transform(annotate)
    (batch,) = without_warnings(gb.pipe([whole]).exclude_seed_edges())
    for before, layer, own in zip(whole.sampled_subgraphs, batch.sampled_subgraphs, batch.of_edges, strict=True):
        assert lists(layer.of_edges) == lists(own) == lists(layer.original_edge_ids) != lists(before.of_edges)
        assert layer.of_rows is before.of_rows
    assert batch.of_nodes is whole.of_nodes and batch.prior is whole.prior


def test_a_layers_own_exclusion_shortens_its_visit_counts():
    (batch,) = source([0]).sample_random_walk_neighbor(GRAPH, [4], 50)
    (layer,) = batch.sampled_subgraphs
    kept = layer.exclude_edges(torch.tensor([[layer.original_row_node_ids[2], 0]]))
    assert kept.visit_counts.tolist() == layer.visit_counts[[0, 2, 3]].tolist()


def test_a_tie_between_edges_and_nodes_is_not_settled_silently():
    graph = gb.from_edges(([0, 1], [1, 0]))
    with pytest.warns(gb.GBWarning, match="as many rows as there are edges, and as there are nodes"):
        list(source([[0, 1]]).sample_neighbor(graph, [-1]).transform(annotate).exclude_seed_edges())


def test_what_is_older_than_the_layers_never_follows_them():
    graph = gb.from_edges(([0, 2, 3], [1, 1, 1]))
    given = gb.MiniBatch(seeds=torch.tensor([[0, 1]]))
    given.prior = torch.arange(3)  # as long as the edges
    (batch,) = gb.pipe([given]).sample_neighbor(graph, [-1]).transform(lambda batch: batch).exclude_seed_edges()
    assert batch.prior is given.prior and len(batch.edge_ids(0)) == 2


class InStages(gb.SubgraphSampler):
    def sampling_stages(self, datapipe):
        return datapipe.sample_per_layer(GRAPH.sample_neighbors, 3).compact_per_layer(True)


@pytest.mark.parametrize("again", [lambda pipe: pipe.sample_neighbor(GRAPH, [3]), InStages])
def test_sampling_again_drops_what_followed_the_first_nodes_and_edges(again):
    first = source([0, 1], weight=[2, 3]).sample_neighbor(GRAPH, [3, 3], disjoint=True)
    (batch,) = again(first.fetch_feature(store_of(torch.arange(200)), ["x"]).transform(annotate))
    assert batch.node_features is None and batch.edge_features is None
    assert vars(batch).keys().isdisjoint(["owners", "of_nodes", "of_edges"])
    assert batch.weight.tolist() == [2, 3] and batch.prior.shape == (3, 2)


@pytest.mark.parametrize("name", ["owners", "walks", "input_nodes_of_mine", "original_edge_ids"])
def test_a_column_of_ones_own_pads_with_zero_whatever_its_name(name):
    for sizes in ("auto", gb.FixedSizes([32, 8], [16])):
        (batch,) = source([0, 1], **{name: [5, 5]}).sample_neighbor(GRAPH, [2]).pad_to_fixed_size(sizes)
        assert getattr(batch, name).tolist() == [5, 5, *[0] * (len(batch.seeds) - 2)]


def test_a_column_that_a_sampler_replaces_is_warned_of():
    with pytest.warns(gb.GBWarning, match="own attribute 'owners'"):
        list(source([0], owners=[5]).sample_neighbor(GRAPH, [2], disjoint=True))


def timed_links(batch_size, ratio):
    star = gb.from_edges(([1, 2, 3], [0, 0, 0]), 9, edge_attributes={"t": torch.tensor([1, 2, 3])})
    pipe = source([[1, 0], [2, 0], [3, 0]], batch_size=batch_size, timestamp=[1, 2, 3], weight=[4, 5, 6])
    pipe = pipe.sample_uniform_negative(star, ratio) if ratio else pipe
    return pipe.temporal_sample_neighbor(star, [1], edge_timestamp_attr_name="t")


@pytest.mark.parametrize("training", [(3, 1), (6, 0), (2, 2)])
@pytest.mark.parametrize("evaluation", [(1, 5), (2, 2), (3, 0)])
def test_columns_of_the_positives_can_be_looked_up_whatever_the_ratio_that_the_sizes_came_from(training, evaluation):
    padder = timed_links(*training).pad_to_fixed_size("worst_case")
    shape = next(iter(padder)).timestamp.shape
    for batch, plain in zip(timed_links(*evaluation).pad_to_fixed_size(padder.sizes), timed_links(*evaluation)):
        assert batch.timestamp.shape == batch.weight.shape == shape
        rows, real = (slice(None) if own.indexes is None else own.indexes for own in (batch, plain))
        assert torch.equal(batch.timestamp[rows][batch.seeds_mask], plain.timestamp[real])
        assert torch.equal(batch.weight[rows][batch.seeds_mask], plain.weight[real])
        assert torch.equal(batch.unpad().weight, plain.weight)


def test_absent_types_get_the_batchs_own_ratio_of_negatives():
    graph = random_typed_graph()
    items = gb.HeteroItemSet({key: gb.ItemSet(torch.tensor([[0, 1]] * 4), "node_pairs") for key in ("u:b:i", "u:f:u")})

    def pipe(ratio):
        return gb.ItemSampler(items, 4, seed=0).sample_uniform_negative(graph, ratio).sample_neighbor(graph, [0])

    for batch in pipe(2).pad_to_fixed_size(pipe(3).pad_to_fixed_size("worst_case").sizes):
        assert {ids.shape for ids in batch.negative_dsts.values()} == {(4, 2)}


@pytest.mark.parametrize("through", ["list", "map"])
def test_a_padded_batch_shares_no_memory_with_one_that_was_kept(through):
    graph, kept = random_graph(50_000, 600_000), []
    pipe = source(torch.arange(4096)).sample_neighbor(graph, [10, 10])
    pipe = pipe.fetch_feature(store_of(torch.rand(50_000, 16)), ["x"])
    sizes = pipe.pad_to_fixed_size().sizes
    pipe = pipe.map(lambda batch: kept.append(batch) or batch)
    (batch,) = (gb.pipe(list(pipe)) if through == "list" else pipe).pad_to_fixed_size(sizes)
    ours, theirs = ([leaf.numpy() for leaf in torch.utils._pytree.tree_leaves(own)] for own in (batch, kept))
    assert not any(np.may_share_memory(left, right) for left in ours for right in theirs)


def test_pad_values_hold_for_batches_that_were_kept_and_fetched_later():
    with pytest.warns(gb.GBWarning, match="no padding used"):
        kept = list(source(range(8)).sample_neighbor(GRAPH, [2]).pad_to_fixed_size(pad_values={"x": -7}))
    (batch,) = gb.pipe(kept).fetch_feature(store_of(torch.ones(200)), ["x"])
    assert set(batch.node_features["x"][~batch.input_nodes_mask].tolist()) == {-7}


@pytest.mark.parametrize(
    "between", [lambda p: p.buffer(1), lambda p: p.prefetch(1), gb.DataLoader, lambda p: p.batch(1).unbatch()]
)
def test_an_edge_fetch_gets_edge_ids_across_any_stage(between):
    graph = gb.fused_csc_sampling_graph(torch.tensor([0, 2, 3]), torch.tensor([1, 0, 0]))
    store = gb.BasicFeatureStore({("edge", None, "e"): torch.tensor([10, 11, 12])})
    (batch,) = between(source([0], name="seed_nodes").sample_neighbor(graph, [-1])).fetch_feature(store, None, ["e"])
    assert batch.edge_features[0]["e"].tolist() == [10, 11]


def test_a_trained_feature_is_read_after_the_last_step():
    weight = torch.nn.Embedding(200, 8).weight
    pipe = source(torch.arange(100), batch_size=10).sample_neighbor(GRAPH, [5]).fetch_feature(store_of(weight), ["x"])
    optimizer = torch.optim.SGD([weight], 10.0)
    for batch in gb.DataLoader(pipe.pad_to_fixed_size(), num_workers=2):
        time.sleep(0.005)  # time enough for threads to run ahead
        real = batch.unpad()
        assert torch.equal(real.node_features["x"], weight[real.input_nodes])
        optimizer.zero_grad()
        batch.node_features["x"].pow(2).mean().backward()
        optimizer.step()
    with pytest.warns(gb.GBWarning, match="requires gradients"):
        list(pipe.buffer(2))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool])
def test_labels_with_no_spare_value_are_not_padded_silently(dtype):
    pipe = source([0, 1], labels=torch.ones(2, dtype=dtype)).sample_neighbor(GRAPH, [2])
    with pytest.warns(gb.GBWarning, match=f"{dtype} have no spare value"):
        list(pipe.pad_to_fixed_size())
    assert len(without_warnings(pipe.pad_to_fixed_size(pad_values={"labels": 0}))) == 1
