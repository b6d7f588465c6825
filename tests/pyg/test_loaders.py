import copy
import itertools

import pytest
import torch

import gbpipes as gb
from gbpipes import pyg
from gbpipes.pyg import FixedSizeOptions, FixedSizeStrategy, OverSizeStrategy
from tests.pyg.fakes import assert_same_graph, check_padding, fake, geometric, molecule

PACK, TRIM = FixedSizeStrategy.StreamPack, OverSizeStrategy.TrimNodesAndEdges
strategies = pytest.mark.parametrize("strategy", FixedSizeStrategy)
stacked = pytest.mark.parametrize("k", [1, 3])
EDGE_TYPES = [("v0", "e0", "v1"), ("v0", "e0", "v0"), ("v1", "e0", "v0"), ("v0", "e1", "v1"), ("v1", "e0", "v1")]
ROOMY_EDGES = dict(zip(EDGE_TYPES, range(5000, 10000, 1000)))


def fixed(dataset, sizes, *strategies, **more):
    options = FixedSizeOptions(*sizes)
    return pyg.FixedSizeDataLoader(
        dataset, options.num_graphs, more.pop("shuffle", False), options, *strategies, **more
    )


def shapes_of(batch):
    return [tensor.shape for tensor in pyg.PyGArgsParser().yieldTensors(batch)]


def test_the_loaders_are_torchs():
    assert pyg.FixedSizeDataLoader.__bases__ == pyg.DataLoader.__bases__ == (torch.utils.data.DataLoader,)
    loader = pyg.FixedSizeDataLoader(fake("small"), 4)
    assert (len(loader), len(loader.dataset), loader.padded_batch_size) == (4, 10, 4)
    assert loader.dataset.num_features == 64


@pytest.mark.parametrize("kind", ["molecules", "node task"])
@strategies
@stacked
def test_untyped_shapes(kind, strategy, k):
    first = fake(kind)[0]
    nodes = 40 * first.num_nodes
    edges = 10 * nodes
    loader = fixed(fake(kind), (nodes, edges, 10), strategy, device_iterations=k)
    batches = list(itertools.islice(loader, 10))
    assert len(batches) == 10
    for batch in batches:
        assert (len(batch.batch), len(batch.ptr), batch.edge_index.shape) == (k * nodes, 11 * k, (2 * k, edges))
        assert len(batch.y) == k * (nodes if kind == "node task" else 10)
        for name in set(first.keys()) - {"y", "edge_index"}:
            assert len(batch[name]) == k * (edges if "edge" in name else 10 if name in ("idx", "name") else nodes)


def check_typed(batch, options, k):
    assert (batch.num_nodes, batch.num_edges) == (options.total_num_nodes, options.total_num_edges)
    assert (batch.node_types, batch.edge_types) == (["v0", "v1"], EDGE_TYPES)
    assert len(batch.graphs_mask) == 10 * k
    assert len(batch.y) == 10 * k if "y" not in batch["v0"] else len(batch["v0"].y) == k * options.num_nodes["v0"]
    for name, store in batch.node_items():
        assert len(store.x) == len(store.batch) == len(store.nodes_mask) == k * options.num_nodes[name]
        assert len(store.ptr) == 11 * k
    for name, store in batch.edge_items():
        assert store.edge_index.shape == (2 * k, options.num_edges[name])
        assert len(store.edges_mask) == k * options.num_edges[name]
    if k == 1:
        check_padding(batch)


@pytest.mark.parametrize(
    ("kind", "sizes", "totals"),
    [
        ("typed", ({"v0": 500, "v1": 1000}, ROOMY_EDGES), (1500, 35_000)),
        ("typed node task", (1000, ROOMY_EDGES), (2000, 35_000)),
        ("typed", ({"v0": 500, "v1": 1000}, 8000), (1500, 40_000)),
    ],
)
@strategies
@stacked
def test_typed_shapes(kind, sizes, totals, strategy, k):
    loader = fixed(fake(kind), (*sizes, 10), strategy, device_iterations=k)
    assert (loader.fixed_size_options.total_num_nodes, loader.fixed_size_options.total_num_edges) == totals
    for batch in loader:
        check_typed(batch, loader.fixed_size_options, k)
    assert (loader.stats.real_graphs, loader.stats.overflows) == (100, 0)


@pytest.mark.parametrize(("kind", "k"), [("typed", 1), ("typed node task", 3)])
@strategies
def test_tight_typed_sizes_raise_on_the_first_batch_or_are_trimmed(kind, k, strategy):
    sizes = {"v0": 100, "v1": 200}, dict(zip(EDGE_TYPES, (2000, 300, 1000, 100, 3000))), 10
    loader = fixed(fake(kind)[:30], sizes, strategy, device_iterations=k)
    with pytest.raises(RuntimeError, match="edges of type 'v0:e1:v1'"):
        next(iter(loader))
    loader = fixed(fake(kind)[:30], sizes, strategy, TRIM, device_iterations=k)
    for batch in loader:
        check_typed(batch, loader.fixed_size_options, k)
    assert loader.stats.real_graphs == 30
    assert loader.stats.real_edges + loader.stats.trimmed_edges == sum(one.num_edges for one in fake(kind)[:30])


def test_stream_packing_keeps_each_type_within_its_limit():
    loader = fixed(fake("typed"), ({"v0": 130, "v1": 5000}, 9000, 10), PACK)
    assert max(int(batch.graphs_mask.sum()) for batch in loader) <= 3 and loader.stats.real_graphs == 100


@pytest.mark.parametrize("graphs", [2, 10])
@pytest.mark.parametrize("edges", [500, None])
@strategies
def test_shapes_hold_to_the_end_of_the_epoch(graphs, edges, strategy):
    loader = fixed(fake("molecular"), (30 * graphs, edges, graphs), strategy, TRIM)
    batches = list(loader)
    assert all(shapes_of(batch) == shapes_of(batches[0]) for batch in batches)
    assert len(batches) == len(loader) == (123 if graphs == 2 else 27 if (strategy, edges) == (PACK, 500) else 14)
    assert (loader.stats.trimmed_edges > 0) == ((graphs, edges) == (10, 500) and strategy != PACK)
    assert loader.stats.trimmed_nodes == 0


@pytest.mark.parametrize("kind", ["molecular", "typed"])
@pytest.mark.parametrize("transform", [None, copy.copy], ids=["copied once", "read for each batch"])
def test_the_ordinary_loader_equals_pygs_and_splits_back(kind, transform):
    dataset = fake(kind)[:25]
    dataset.transform = transform
    batches = list(pyg.DataLoader(dataset, 10))
    for batch, expected in zip(batches, geometric.loader.DataLoader(dataset, 10), strict=True):
        assert_same_graph(batch, expected)
        assert (batch.num_graphs, batch.num_nodes, batch.num_edges) == (
            len(expected),
            expected.num_nodes,
            expected.num_edges,
        )
    for one, original in zip([one for batch in batches for one in batch.to_data_list()], dataset, strict=True):
        assert_same_graph(one, original)


@pytest.mark.parametrize("loader", [pyg.DataLoader, pyg.FixedSizeDataLoader])
def test_a_random_transform_runs_in_every_epoch(loader):
    dataset = fake("small")[:1]
    dataset.transform = lambda one: one.update({"x": torch.rand_like(one.x)})
    batches = loader(dataset)
    assert not torch.equal(next(iter(batches)).x, next(iter(batches)).x)


@pytest.mark.parametrize(
    ("kind", "sizes", "steps"), [("molecular", (30, 150), (41, 13)), ("typed", (300, 1500), (33, 11))]
)
def test_steps_of_padded_graphs_hold_the_ordinary_batches(kind, sizes, steps):
    dataset = [geometric.transforms.Pad(*sizes)(one) for one in fake(kind)]
    expected = list(geometric.loader.DataLoader(dataset, 3, drop_last=True))
    for k, count in zip((1, 3), steps):
        loader = pyg.DataLoader(dataset, 3, device_iterations=k, **({"drop_last": True} if k == 1 else {}))
        found = list(loader)
        assert len(loader) == len(found) == count
        for number, step in enumerate(found):
            assert (step.num_graphs, step.num_nodes, step.num_edges) == (
                3,
                expected[0].num_nodes,
                expected[0].num_edges,
            )
            for block, plain in enumerate(expected[k * number : k * number + k]):
                flat = (pyg.PyGArgsParser().yieldTensors(each) for each in (step, plain))
                assert all(torch.equal(whole.chunk(k)[block], part) for whole, part in zip(*flat, strict=True))


@pytest.mark.parametrize(("kind", "limit", "nodes"), [("molecular", 100, 101), ("typed", 1000, 2002)])
@pytest.mark.parametrize("skip", [False, True])
def test_a_packing_sampler_of_single_graphs(kind, limit, nodes, skip):
    dataset = fake(kind)[:10]
    sampler = pyg.StreamPackingSampler(dataset, 1, limit, allow_skip_data=skip)
    batches = list(
        pyg.FixedSizeDataLoader(dataset, fixed_size_options=FixedSizeOptions(limit + 1), batch_sampler=sampler)
    )
    assert [batch.num_nodes for batch in batches] == [nodes] * 10
    assert batches[0].num_edges < 2 * max(one.num_edges for one in dataset)


@pytest.mark.parametrize(
    ("spare_nodes", "spare_edges", "graphs", "count"),
    [(0, None, 11, 10), (1, 1, 101, 1), (1, 1, 100, 2), (0, 1, 101, 2), (1, 0, 101, 2)],
)
def test_one_node_one_edge_and_one_graph_are_kept_for_padding(spare_nodes, spare_edges, graphs, count):
    whole = geometric.data.Batch.from_data_list(list(fake("large")))
    edges = None if spare_edges is None else whole.num_edges + spare_edges
    assert len(list(fixed(fake("large"), (whole.num_nodes + spare_nodes, edges, graphs), PACK))) == count


@strategies
def test_default_sizes_come_from_the_dataset(strategy):
    loader = pyg.FixedSizeDataLoader(fake("large"), 11, fixed_size_strategy=strategy)
    assert loader.fixed_size_options == FixedSizeOptions.from_dataset(fake("large"), 11)
    assert len(list(loader)) == 10


def test_a_default_packing_sampler_agrees_with_the_default_sizes():
    sampler = pyg.StreamPackingSampler(fake("large"), 10)
    sizes = [batch.num_nodes for batch in pyg.FixedSizeDataLoader(fake("large"), 11, batch_sampler=sampler)]
    assert sizes == [sampler.max_num_nodes + 1] * 10 == [121] * 10


def test_any_object_can_be_the_batch_sampler():
    class Zeros:
        def __iter__(self):
            return iter([[0] * 4] * 5)

        def __len__(self):
            return 5

    loader = pyg.FixedSizeDataLoader(fake("large")[:20], 5, True, batch_sampler=Zeros())
    assert len(loader) == 5
    assert [batch.y.tolist() for batch in loader] == [[fake("large")[0].y.item()] * 4 + [0]] * 5


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"fixed_size_strategy": PACK, "batch_sampler": [[0]]}, ValueError),
        ({"fixed_size_options": FixedSizeOptions(99, 999, 3)}, AssertionError),
        ({"collate_fn": list}, AssertionError),
        ({"fixed_size_strategy": "pack"}, NotImplementedError),
        ({"batch_size": 1}, ValueError),
        ({"levels": {"Y": "graph"}}, KeyError),
    ],
)
def test_bad_arguments_are_refused_at_construction(arguments, error):
    with pytest.raises(error):
        pyg.FixedSizeDataLoader(fake("small"), **arguments)


@strategies
def test_device_iterations_stand_in_for_the_ipu_options(strategy):
    plain = list(fixed(fake("large"), (130, 1300, 10), strategy))
    steps = list(fixed(fake("large"), (130, 1300, 10), strategy, device_iterations=5))
    assert (len(plain), len(steps)) == (12, 3)
    assert torch.equal(torch.cat([step.x for step in steps])[: 12 * 130], torch.cat([batch.x for batch in plain]))
    assert shapes_of(steps[-1]) == shapes_of(steps[0]) and not steps[-1].graphs_mask[20:].any()
    assert len(list(fixed(fake("large"), (130, 1300, 10), strategy, device_iterations=5, drop_last=True))) == 2


@strategies
@pytest.mark.parametrize("workers", [0, 1])
def test_skipping_is_counted(strategy, workers):
    dataset = [molecule(atoms) for atoms in (3, 4, 29, 5, 6)]
    loader = fixed(dataset, (20, 40, 3), strategy, OverSizeStrategy.Skip, num_workers=workers)
    kept = [number for batch in loader for number in batch.idx[batch.graphs_mask].tolist()]
    assert kept == ([3, 4, 5, 6] if strategy == PACK else [3, 4, 6])
    assert loader.stats.skipped_graphs == 5 - len(kept)


def test_shuffled_stream_packing_is_new_in_each_epoch_and_has_no_length():
    loader = fixed([molecule(atoms) for atoms in range(3, 30)], (60, 120, 6), PACK, shuffle=True)
    first, second = (torch.cat([batch.idx[batch.graphs_mask] for batch in list(loader)]).tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(3, 30))
    with pytest.raises(NotImplementedError):
        len(loader)


def test_the_packing_sampler_reserves_a_node_for_each_free_slot():
    dataset = [molecule(atoms) for atoms in (3, 3, 10, 5)]
    batches = iter(pyg.StreamPackingSampler(dataset, 8, 12))
    assert next(batches) == [0, 1]
    with pytest.raises(RuntimeError, match="Graph 2 has 10 nodes, 18 edges"):
        next(batches)
    sampler = pyg.StreamPackingSampler(dataset, 8, 12, base_sampler=[3, 2, 1, 0], allow_skip_data=True)
    assert (len(sampler), list(sampler), sampler.stats.skipped_graphs) == (2, [[3], [1, 0]], 1)
    for arguments in ((None,), (0,), (4, 3), (4, 9, 3), (4, 9, 9, [])):
        with pytest.raises(ValueError, match="must be|empty"):
            pyg.StreamPackingSampler(dataset, *arguments)


def test_a_graph_set_is_a_dataset_too():
    from_set = pyg.FixedSizeDataLoader(gb.GraphSet.from_pyg(fake("typed")[:9]), 5)
    for batch, expected in zip(from_set, pyg.FixedSizeDataLoader(fake("typed")[:9], 5), strict=True):
        assert_same_graph(batch, expected)


def test_the_parts_of_a_random_split_are_sets_of_graphs():
    graphs = gb.GraphSet.from_arrays([2, 3, 4] * 4, x=torch.ones(36, 1), y=torch.arange(12))
    part = torch.utils.data.random_split(torch.utils.data.random_split(graphs, [9, 3])[0], [5, 4])[0]
    expected = [graph.y.item() for graph in part]
    for loader in gb.ItemSampler(part, 2), pyg.DataLoader(part, 2):
        assert torch.cat([batch.y for batch in loader]).tolist() == expected
    for loader in gb.PackedSampler(part, FixedSizeOptions.suggest(part)), pyg.FixedSizeDataLoader(part, 3):
        assert sorted(torch.cat([batch.y[batch.graphs_mask] for batch in loader]).tolist()) == sorted(expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda graphs, **more: pyg.DataLoader(graphs, 2, device_iterations=2, **more),
        lambda graphs, **more: pyg.FixedSizeDataLoader(graphs, 3, **more),
        lambda graphs, **more: pyg.FixedSizeDataLoader(
            graphs, 3, fixed_size_strategy=FixedSizeStrategy.StreamPack, **more
        ),
    ],
)
def test_a_distributed_samplers_epoch_is_set_through_the_loader(make):
    graphs = gb.GraphSet.from_arrays([2] * 16, x=torch.ones(32, 1), y=torch.arange(1, 17))
    sampler = torch.utils.data.DistributedSampler(graphs, 2, 0)
    loader = make(graphs, sampler=sampler)
    loader.sampler.set_epoch(3)
    assert sampler.epoch == 3 and [y - 1 for batch in loader for y in batch.y.tolist() if y] == list(sampler)


def test_an_iterator_as_the_order_is_not_used_up_by_counting():
    graphs = fake("molecules")[:5]
    assert list(pyg.StreamPackingSampler(graphs, 2, base_sampler=iter(range(5)))) == [[0, 1], [2, 3], [4]]
    loader = fixed(graphs, (99, 199, 3), PACK, sampler=iter(range(5)))
    assert sum(int(batch.graphs_mask.sum()) for batch in list(loader)) == 5


@pytest.mark.parametrize("clash", [{"shuffle": True}, {"batch_size": 2}])
def test_a_batch_sampler_goes_with_no_other_choice_of_batches(clash):
    with pytest.raises(ValueError, match="batch_sampler"):
        pyg.DataLoader(fake("small"), batch_sampler=[[0], [0]], device_iterations=2, **clash)


def test_a_misspelt_attribute_is_refused():
    graphs, options = fake("molecules")[:2], FixedSizeOptions(99, 199, 3, pad_values={"why": -1})
    for dataset in (graphs, gb.GraphSet.from_pyg(graphs)):
        with pytest.raises(KeyError, match="pad_values names 'why'"):
            pyg.FixedSizeDataLoader(dataset, 3, fixed_size_options=options)
    with pytest.raises(KeyError, match="pad_values names 'why'"):
        pyg.FixedSizeCollater(options)(graphs)
    with pytest.raises(KeyError, match="levels names 'why'"):
        pyg.FixedSizeCollater(FixedSizeOptions(99, 199, 3), levels={"why": "graph"})(graphs)


class Shuffling:
    def __init__(self, count):
        self.count, self.generator = count, torch.Generator().manual_seed(0)

    def __iter__(self):
        return iter(torch.randperm(self.count, generator=self.generator).tolist())


def test_stream_packing_has_a_true_length_or_none():
    dataset, samplers = [molecule(atoms) for atoms in [2, 3, 5, 7, 8, 9] * 4], torch.utils.data
    for sampler in (
        samplers.DistributedSampler(dataset, 2, 0),
        samplers.SubsetRandomSampler(range(24)),
        samplers.WeightedRandomSampler([1] * 24, 24),
        Shuffling(24),
    ):
        with pytest.raises(TypeError, match="changes in each epoch"):
            len(fixed(dataset, (16, 40, 4), PACK, sampler=sampler))
    loader = fixed(dataset, (16, 40, 4), PACK, sampler=samplers.DistributedSampler(dataset, 2, 0, shuffle=False))
    assert len(loader) == sum(1 for _ in loader)
    order, lengths = [*range(24)], set()
    loader = fixed(dataset, (16, 40, 4), PACK, sampler=order)
    for shuffled in itertools.islice(map(list, itertools.repeat(Shuffling(24))), 8):
        order[:] = shuffled
        assert len(loader) == sum(1 for _ in loader)
        lengths.add(len(loader))
    assert len(lengths) > 1


def test_an_attribute_that_the_first_graph_lacks_is_not_dropped_silently():
    graphs = [geometric.data.Data(x=torch.ones(2, 1)), geometric.data.Data(x=torch.ones(2, 1), y=torch.tensor([1]))]
    with pytest.warns(gb.GBWarning, match=r"\['y'\] are left out"):
        assert "y" not in next(iter(pyg.DataLoader(graphs, 2)))
