"""Padding gives one shape, follows the documented layout, and loses nothing."""

import dataclasses
import pickle

import pytest
import torch

import gbpipes as gb
from gbpipes.core.record import replace
from tests.padding.pipelines import KINDS, World, check_layout, pipeline, signature, typed
from tests.support import assert_same, random_graph

pytestmark = pytest.mark.filterwarnings("ignore:To choose fixed sizes")


def check_epoch(padded, plain):
    padded, plain = list(padded), list(plain)
    assert len(padded) == len(plain) > 0
    for batch, expected in zip(padded, plain):
        check_layout(batch, expected)
        assert signature(batch) == signature(padded[0])
    return padded


@pytest.mark.parametrize(("typing", "task", "dialect"), KINDS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_every_kind_of_batch_with_features_fetched_before_or_after(typing, task, dialect, shuffle):
    world, build = pipeline(typing, task, dialect, shuffle=shuffle)
    stage = world.fetched(build()).pad_to_fixed_size(on_overflow="error")
    before = check_epoch(stage, world.fetched(build()))
    assert_same(list(world.fetched(build().pad_to_fixed_size(stage.sizes))), before)
    assert_same(pickle.loads(pickle.dumps(before[-1])).unpad(), before[-1].unpad())


@pytest.mark.parametrize("typing", ["untyped", "typed"])
@pytest.mark.parametrize("task", ["nodes", "negatives before"])
@pytest.mark.parametrize(
    "options",
    [
        {"replace": True},
        {"deduplicate": False},
        {"disjoint": True},
        {"fanouts": [-1, -1]},
        {"fanouts": [0, 2, 0]},
        {"fanouts": []},
        {"batch_size": 1, "count": 3},
        {"batch_size": 64},
    ],
    ids=str,
)
def test_the_worst_case_always_fits(typing, task, options):
    world, build = pipeline(typing, task, shuffle=True, seed=3, **options)
    check_epoch(world.fetched(build()).pad_to_fixed_size("worst_case", on_overflow="error"), world.fetched(build()))


@pytest.mark.parametrize("deduplicate", [False, True])
def test_the_worst_case_is_tight_and_allows_for_repeated_seeds(deduplicate):
    star = gb.from_edges(([0, 1, 2, 3], [0, 0, 0, 0]))
    source = gb.ItemSampler(gb.ItemSet(torch.zeros(16, dtype=torch.int64), names="seeds"), 16)
    pipe = source.sample_neighbor(star, [-1], deduplicate=deduplicate)
    (batch,) = pipe.pad_to_fixed_size("worst_case", on_overflow="error")
    assert batch.sampled_subgraphs[0].edges_mask.all() and (~batch.input_nodes_mask).sum() <= 8


def test_large_batches_are_extended_in_place_without_touching_their_source():
    graph, x = random_graph(40_000, 400_000), torch.rand(40_000, 8) + 1
    store = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(x)})
    pipe = gb.ItemSampler(gb.ItemSet(5000, names="seeds"), 2000, seed=0).sample_neighbor(graph, [5, 5])
    held = list(pipe.fetch_feature(store, ["x"]))
    copies = pickle.loads(pickle.dumps(held))
    sizes = pipe.pad_to_fixed_size().sizes
    first = list(gb.pipe(held).pad_to_fixed_size(sizes))
    second = list(gb.pipe(held).pad_to_fixed_size(sizes, pad_values={"x": 7}))
    check_epoch(first, copies)
    assert_same([batch.unpad() for batch in second], copies)
    assert_same(held, copies)


@pytest.mark.parametrize("workers", [1, 3])
def test_threads_change_nothing(workers):
    world, build = pipeline("typed", "negatives before", shuffle=True)
    stages = [build().pad_to_fixed_size() for _ in range(2)]
    assert_same(list(gb.DataLoader(world.fetched(stages[0]), workers)), list(world.fetched(stages[1])))
    assert stages[0].sizes == stages[1].sizes and stages[0].stats == stages[1].stats


@pytest.mark.parametrize("typing", ["untyped", "typed"])
@pytest.mark.parametrize("task", ["nodes", "links"])
@pytest.mark.parametrize("old", [False, True])
def test_batches_that_were_never_sampled(typing, task, old):
    source = gb.ItemSampler(World(typing == "typed").items(task, old), 10)
    check_epoch(source.pad_to_fixed_size(), source)


def test_hyperlinks():
    world = World(typed=True)
    triples = torch.cat([world.edges["u:b:i"][:23], world.edges["i:r:u"][:23, :1]], 1)
    items = gb.HeteroItemSet({"u:i:i": gb.ItemSet(triples, names="seeds")})
    pipes = [gb.ItemSampler(items, 10, seed=0).sample_neighbor(world.graph, [2]) for _ in range(2)]
    check_epoch(pipes[0].pad_to_fixed_size(), pipes[1])


@pytest.mark.parametrize("dialect", ["final", "old"])
def test_a_type_without_edges_and_seeds_without_neighbours(dialect):
    edges = {"a:r:a": ([0], [1]), "b:none:a": ([], []), "c:s:b": ([0], [0])}
    graph = gb.from_edges(edges, {"a": 9, "b": 2, "c": 2})
    items = gb.HeteroItemSet(
        {"a": gb.ItemSet(torch.arange(2, 9), names="seeds" if dialect == "final" else "seed_nodes")}
    )
    pipe = gb.ItemSampler(items, 4).sample_neighbor(graph, [2, 2])
    for batch in check_epoch(pipe.pad_to_fixed_size(), pipe):
        assert batch.input_nodes.keys() == {"a", "b", "c"}
        for layer in batch.sampled_subgraphs:
            assert layer.sampled_csc.keys() == edges.keys() and not any(map(torch.any, layer.edges_mask.values()))
            assert len(layer.to_pyg({key: ids[:, None] for key, ids in batch.input_nodes.items()}).edge_index) == 3


def test_a_sampler_that_leaves_out_empty_types():
    def without_empty_types(batch):
        def kept(values, size=len):
            return {key: value for key, value in values.items() if size(value)}

        batch.input_nodes = kept(batch.input_nodes)
        for layer in batch.sampled_subgraphs:
            layer.sampled_csc = kept(layer.sampled_csc, lambda csc: len(csc.indices))
            for name in "original_row_node_ids", "original_column_node_ids", "original_edge_ids":
                setattr(layer, name, kept(getattr(layer, name)))
        return batch

    graph = gb.from_edges({"b:r:a": ([0], [1]), "c:s:b": ([0], [0])}, {"a": 3, "b": 1, "c": 1})
    source = gb.ItemSampler(gb.HeteroItemSet({"a": gb.ItemSet(3, names="seeds")}), 1)
    pipe = source.sample_neighbor(graph, [2, 2]).transform(without_empty_types)
    padded = list(pipe.pad_to_fixed_size())
    assert_same([batch.unpad() for batch in padded], list(pipe))
    assert all(signature(batch) == signature(padded[1]) for batch in padded)
    assert [int(batch.to_flat().edges_mask["c", "s", "b"].sum()) for batch in padded] == [0, 1, 0]


def test_no_items_give_no_batches():
    source = gb.ItemSampler(gb.ItemSet(torch.arange(0), names="seeds"), 4)
    for sizes in "auto", "worst_case", gb.FixedSizes([9, 5], [8]):
        assert list(source.sample_neighbor(random_graph(), [2]).pad_to_fixed_size(sizes)) == []


@pytest.mark.parametrize(("typing", "task", "dialect"), KINDS)
def test_a_rank_without_items_gets_all_padding_of_the_same_shape(typing, task, dialect):
    world = World(typing == "typed")
    items = world.items(task, dialect == "old", count=6)

    def build(rank):
        source = gb.DistributedItemSampler(items, 3, seed=0, even_steps=True, rank=rank, world_size=5)
        return world.fetched(world.sampling(source, task))

    (full,), (empty,) = (check_epoch(build(rank).pad_to_fixed_size(), build(rank)) for rank in (0, 4))
    assert signature(empty) == signature(full) and not any(map(torch.any, typed(empty.seeds_mask).values()))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *((dtype, -100) for dtype in (torch.int8, torch.int32, torch.int64)),
        *((dtype, float("nan")) for dtype in (torch.float16, torch.bfloat16, torch.float64)),
        *((dtype, 0) for dtype in (torch.bool, torch.uint8)),
    ],
)
def test_label_values(dtype, fill):
    items = gb.ItemSet((torch.arange(2), torch.ones(2, 3, dtype=dtype)), names=("seeds", "labels"))
    (batch,) = gb.ItemSampler(items, 4).pad_to_fixed_size()
    assert_same(batch.labels, torch.tensor([[1] * 3] * 2 + [[fill] * 3] * 2, dtype=dtype))


def test_an_absent_type_keeps_its_own_dtype_and_width():
    labels = {"u": torch.ones(4, 3), "i": torch.ones(4, dtype=torch.int64)}
    items = gb.HeteroItemSet(
        {k: gb.ItemSet((torch.arange(4), y), names=("seeds", "labels")) for k, y in labels.items()}
    )
    pipes = [World(typed=True).sampled(items, "nodes", 4) for _ in range(2)]
    check_epoch(pipes[0].pad_to_fixed_size(), pipes[1])


def test_features_keep_their_gradient():
    table = torch.rand(200, 3, requires_grad=True)
    pipe = pipeline()[1]().transform(lambda batch: replace(batch, node_features={"x": table[batch.input_nodes]}))
    batch = next(iter(pipe.pad_to_fixed_size()))
    batch.node_features["x"].sum().backward()
    assert table.grad[:, 0].nonzero()[:, 0].tolist() == sorted(batch.unpad().input_nodes.tolist())


@pytest.mark.parametrize("fetch_first", [False, True])
def test_pad_values(fetch_first):
    world, build = pipeline("typed")
    values = {"x": 5, ("i", "x"): -1, (("u", "f", "u"), "w"): 0.5, "labels": 9}
    stage = (world.fetched(build()) if fetch_first else build()).pad_to_fixed_size(pad_values=values)
    *_, batch = stage if fetch_first else world.fetched(stage)
    last = {key: rows[-1].unique().tolist() for key, rows in (batch.node_features | batch.edge_features[0]).items()}
    assert last == {("u", "x"): [5], ("i", "x"): [-1], ("u:f:u", "w"): [0.5], ("u:b:i", "w"): [0], ("i:r:u", "w"): [0]}
    assert batch.labels["u"][-1] == 9
    assert_same(batch.unpad(), list(world.fetched(build()))[-1])


def test_bad_pad_values():
    world, build = pipeline()
    with pytest.raises(ValueError, match=r"0\.5 does not fit 'labels'"):
        list(build().pad_to_fixed_size(pad_values={"labels": 0.5}))
    with pytest.raises(TypeError, match="dict of numbers"):
        build().pad_to_fixed_size(pad_values=3)
    with pytest.warns(gb.GBWarning, match=r"names \['y'\]") as caught:
        list(world.fetched(build().pad_to_fixed_size(pad_values={"x": 1, "y": 1})))
    assert len(caught) == 1


def add_extras(batch):
    def like(ids):
        return {key: part + 1 for key, part in ids.items()} if isinstance(ids, dict) else ids + 1

    batch.per_seed, batch.nested = like(batch.seeds), {"per_node": [like(batch.input_nodes)], "note": "constant"}
    batch.class_weights = torch.ones(10)  # as long as a full batch
    for layer in batch.sampled_subgraphs:
        layer.weight, layer.degree = like(layer.original_edge_ids), like(layer.original_column_node_ids)
    if isinstance(batch.input_nodes, dict):
        batch.of_one_type = {"u": batch.input_nodes["u"] + 1}
    return batch


@pytest.mark.parametrize("typing", ["untyped", "typed"])
def test_attributes_of_the_users_own_follow_their_axes(typing):
    _, build = pipeline(typing)
    stage = build().transform(add_extras).pad_to_fixed_size(pad_values={"weight": -1})
    for batch in check_epoch(stage, build().transform(add_extras)):
        layer = batch.sampled_subgraphs[1]
        for values, ids, masks, fill in [
            (batch.per_seed, batch.seeds, batch.seeds_mask, 0),
            (batch.nested["per_node"][0], batch.input_nodes, batch.input_nodes_mask, 0),
            (layer.weight, layer.original_edge_ids, layer.edges_mask, -1),
            (layer.degree, layer.original_column_node_ids, layer.columns_mask, 0),
        ]:
            assert_same(typed(values), {key: (typed(ids)[key] + 1).where(m, fill) for key, m in typed(masks).items()})
        assert len(batch.class_weights) == 10 and (typing == "untyped" or batch.of_one_type.keys() == {"u"})
    unlisted = dataclasses.replace(stage.sizes, extras={})
    with pytest.raises(ValueError, match=r"extras=\{'nested.per_node.0': 'nodes:0'\}"):
        next(iter(build().transform(add_extras).pad_to_fixed_size(unlisted)))


@pytest.mark.parametrize("sizes", ["auto", gb.FixedSizes([600, 61], [200], seeds=30)])
def test_temporal_links_with_a_time_for_each_positive(sizes):
    world = World(typed=False)
    world.graph.add_edge_attribute("time", torch.arange(500))
    items = gb.ItemSet((world.edges[None][:23], torch.arange(300, 323)), names=("seeds", "timestamp"))

    def build():
        pipe = gb.ItemSampler(items, 10, seed=0).sample_uniform_negative(world.graph, 2)
        return pipe.temporal_sample_neighbor(world.graph, [3], edge_timestamp_attr_name="time")

    check_epoch(build().pad_to_fixed_size(sizes), build())


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda b: replace(b, odd=torch.ones(int(b.input_nodes.sum()))), ValueError, "odd changes shape"),
        (lambda b: replace(b, labels=["a"] * len(b.seeds)), TypeError, "labels is a list"),
        (lambda b: replace(b, labels=b.labels[:2]), ValueError, "labels has 2 rows"),
        (lambda b: replace(b, node_features={"x": b.input_nodes.to_sparse()}), TypeError, "dense tensors"),
        (lambda b: replace(b, input_nodes=b.seeds), ValueError, "must agree"),
    ],
)
def test_batches_that_cannot_be_padded(change, error, words):
    with pytest.raises(error, match=words):
        list(pipeline()[1]().transform(change).pad_to_fixed_size())


def test_stages_that_must_come_before_padding():
    world, build = pipeline(task="links")
    for add in (
        lambda pipe: pipe.pad_to_fixed_size(pipe.sizes, on_overflow="skip"),
        lambda pipe: pipe.sample_neighbor(world.graph, [2]),
        lambda pipe: pipe.sample_uniform_negative(world.graph, 1),
        lambda pipe: pipe.exclude_seed_edges(),
    ):
        with pytest.raises(ValueError, match="padded"):
            list(add(build().pad_to_fixed_size()))
    with pytest.raises(ValueError, match="not padded"):
        next(iter(build())).unpad()
