"""Sampling, input forms and torch's loader arguments in NeighborLoader, LinkNeighborLoader and NeighborSampler."""

import collections
import copy
import itertools
import json
import pickle
import threading

import numpy as np
import pytest
import torch

pytest.importorskip("torch_geometric")

import torch_geometric as geometric
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NodeSamplerInput
from torch_geometric.testing import MyFeatureStore, MyGraphStore

import gbpipes as gb
from gbpipes.pyg import LinkNeighborLoader, NeighborLoader, NeighborSampler
from gbpipes.sampling import layers
from tests.pyg.graphs import FOLLOWS, RATED, RATES, plain, random_graph, random_typed_graph, reference, stores_of

pytestmark = [pytest.mark.filterwarnings("error::gbpipes.GBWarning"), pytest.mark.filterwarnings("ignore:Sparse")]


def epoch(loader):
    return [plain(batch) for batch in loader]


def check(batch, data, expected, disjoint=False, links=None):
    rows, edges, node_counts, edge_counts = expected
    (own_nodes, own_edges), (nodes, all_edges) = stores_of(batch), stores_of(data)
    for name, store in own_nodes.items():
        assert store.n_id.dtype == torch.int64 and store.n_id.tolist() == [node for _, node in rows[name]]
        assert store.num_sampled_nodes == node_counts[name] and torch.equal(store.x, nodes[name].x[store.n_id])
        assert ("batch" in store) == disjoint
        assert not disjoint or store.batch.tolist() == [owner % (links or 99) for owner, _ in rows[name]]
    for key in all_edges:
        store = own_edges[key]
        assert store.edge_index.dtype == store.e_id.dtype == torch.int64 and store.num_sampled_edges == edge_counts[key]
        assert list(zip(*store.edge_index.tolist(), store.e_id.tolist())) == edges[key]
        assert "edge_attr" not in store or torch.equal(store.edge_attr, all_edges[key].edge_attr[store.e_id])


@pytest.mark.parametrize("seed_type", [None, "user", "item", "lone"])
@pytest.mark.parametrize(("disjoint", "time_attr"), [(False, None), (True, None), (True, "time"), (True, "edge_time")])
def test_all_neighbours_of_nodes(seed_type, disjoint, time_attr):
    data = random_graph() if seed_type is None else random_typed_graph()
    before, seeds = plain(data), torch.tensor([2, 0, 2, 1, 0])
    times = torch.tensor([9, 20, 5, 13, 80])
    options = {"time_attr": time_attr, "input_time": times} if time_attr else {"disjoint": disjoint}
    loader = NeighborLoader(data, [-1] * 3, (seed_type, seeds) if seed_type else seeds, batch_size=3, **options)
    assert len(loader) == 2 and str(loader) == "NeighborLoader()"
    for batch, index in zip(loader, ([0, 1, 2], [3, 4]), strict=True):
        expected = reference(data, {seed_type: seeds[index].tolist()}, 3, disjoint, time_attr, times[index].tolist())
        check(batch, data, expected, disjoint)
        store = stores_of(batch)[0][seed_type]
        assert type(batch) is type(data) and store.input_id.tolist() == index and store.batch_size == len(index)
        assert store.seed_time.tolist() == times[index].tolist() if time_attr else "seed_time" not in store
        assert plain(loader(index)) == plain(batch)
    assert plain(data) == before


@pytest.mark.parametrize("time_attr", ["time", "edge_time"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_the_last_neighbours(time_attr, dtype):
    data, times = random_graph(edges=200), torch.arange(30) * (6 if time_attr == "edge_time" else 1)
    data[time_attr] = data[time_attr].to(dtype)
    options = {"time_attr": time_attr, "temporal_strategy": "last", "input_time": times.to(dtype)}
    (batch,) = NeighborLoader(data, [2, 2], batch_size=30, **options)
    check(batch, data, reference(data, {None: range(30)}, 2, True, time_attr, times.tolist(), last=2), True)


def test_seeds_have_their_own_times_by_default():
    data = random_graph()
    (batch,) = NeighborLoader(data, [-1, -1], batch_size=30, time_attr="time")
    check(batch, data, reference(data, {None: range(30)}, 2, True, "time", data.time.tolist()), True)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("order", ["none", "destination", "time"])
@pytest.mark.parametrize("time_attr", [None, "time", "edge_time"])
def test_any_order_of_edges_whatever_is_sorted_says(is_sorted, order, time_attr):
    data = random_graph()
    keys = {"none": [np.arange(90)], "destination": [data.edge_index[1]]}
    keys["time"] = [data.time[data.edge_index[0]] if time_attr == "time" else data.edge_time, data.edge_index[1]]
    data = data.edge_subgraph(torch.from_numpy(np.lexsort([np.asarray(key) for key in keys[order]])))
    times, timed = torch.full((30,), 25), time_attr is not None
    loader = NeighborLoader(data, [-1, -1], None, times if timed else None, time_attr=time_attr, is_sorted=is_sorted)
    check(loader(range(8)), data, reference(data, {None: range(8)}, 2, timed, time_attr, [25] * 8), timed)
    shared = loader.node_sampler.graph.relations[None].indices.data_ptr() == data.edge_index.data_ptr()
    assert shared == (is_sorted and (order == "time" or (order == "destination" and not timed)))


def test_one_call_for_all_hops_changes_no_bit(monkeypatch):
    def run():
        return epoch(NeighborLoader(random_graph(edges=300), [3, 2, 4], torch.arange(40) % 30, batch_size=20, seed=0))

    fast = run()
    monkeypatch.setattr(layers, "sample_hops", lambda *_: None)
    assert run() == fast


@pytest.mark.parametrize(("replace", "weighted"), [*itertools.product([False, True], repeat=2)])
def test_the_distribution_of_picks(replace, weighted):
    weights = torch.tensor([1.0, 2, 0, 5]) if weighted else torch.ones(4)
    data = Data(edge_index=torch.tensor([[1, 2, 3, 3], [0] * 4]), num_nodes=4, edge_weight=weights)
    options = {"replace": replace, "weight_attr": "edge_weight" if weighted else None, "seed": 0}
    (batch,) = NeighborLoader(data, [2], torch.zeros(4000, dtype=torch.int64), batch_size=4000, **options)
    p, found = (weights / weights.sum()).tolist(), collections.Counter(map(tuple, batch.e_id.view(-1, 2).tolist()))
    expected = collections.Counter()
    for a, b in itertools.product(range(4), repeat=2):
        expected[min(a, b), max(a, b)] += p[a] * p[b] if replace else (a != b) * p[a] * p[b] / (1 - p[a])
    assert all(abs(found[pair] - 4000 * share) <= 4.5 * (4000 * share) ** 0.5 for pair, share in expected.items())


def test_edges_of_weight_0_fill_up_a_fanout_as_in_pyg():
    data = Data(edge_index=torch.tensor([[1, 2, 3], [0] * 3]), num_nodes=4, w=torch.tensor([0, 3e-9, 0]))
    found = {n: NeighborLoader(data, [n], weight_attr="w")([0]).e_id.tolist() for n in (1, 2, 5, -1)}
    assert found[1] == [1] and found[2] in ([0, 1], [1, 2]) and found[5] == found[-1] == [0, 1, 2]


@pytest.mark.parametrize("typed", [False, True])
def test_induced_and_bidirectional_subgraphs(typed):
    data, inputs = (random_typed_graph(), "user") if typed else (random_graph(), None)
    if typed:
        del data["tag", "on", "item"], data["tag", "unused", "user"]  # PyG warns of types with no reverse

    def first(**options):
        return next(iter(NeighborLoader(data, [2, 1], inputs, batch_size=3, seed=0, **options)))

    sampled, induced, both = first(), first(subgraph_type="induced"), first(subgraph_type="bidirectional")
    assert plain(first(directed=False)) == plain(induced)
    nodes = {name: store.n_id for name, store in stores_of(sampled)[0].items()}
    for key, store in stores_of(data)[1].items():
        ends, own = [nodes[end] for end in (key[::2] if typed else (None, None))], stores_of(induced)[1][key]
        inside = torch.isin(store.edge_index[0], ends[0]) & torch.isin(store.edge_index[1], ends[1])
        assert sorted(own.e_id.tolist()) == inside.nonzero()[:, 0].tolist() and "num_sampled_edges" not in own
        assert all(torch.equal(ends[i][own.edge_index[i]], store.edge_index[i, own.e_id]) for i in (0, 1))
        forward, backward = (
            stores_of(sampled)[1][k].edge_index for k in (key, {RATES: RATED, RATED: RATES}.get(key, key))
        )
        expected = {*map(tuple, torch.cat([forward, backward.flip(0)], 1).T.tolist())}
        assert sorted(map(tuple, stores_of(both)[1][key].edge_index.T.tolist())) == sorted(expected)


def test_attributes_of_every_form():
    data = random_graph()
    data.array, data.words, data.edge_words = np.arange(30) * 2, [f"n{i}" for i in range(30)], list(range(90))
    data.sparse, data.table, data.n_id = data.x.to_sparse_csr(), torch.ones(7), torch.arange(30) + 100
    data.learnt, data.face = torch.nn.Parameter(torch.rand(30, 2)), torch.zeros(3, 5)
    data.edge_index = geometric.EdgeIndex(data.edge_index.int(), sparse_size=(30, 30))
    loader = NeighborLoader(data, [2, 2], data.y == 1, batch_size=4)
    batch = next(iter(loader))
    ids = batch.n_id - 100
    assert batch.input_id.tolist() == ids[:4].tolist() == [1, 4, 7, 10] and batch.table is data.table
    assert torch.equal(batch.array, 2 * ids) and batch.words == [f"n{i}" for i in ids]
    assert batch.edge_words == batch.e_id.tolist() and torch.equal(batch.sparse.to_dense(), data.x[ids])
    batch.learnt.sum().backward()
    assert data.learnt.grad.sum() == 2 * len(ids)
    del loader.data.x  # as PyG's examples do before inference
    loader.data.num_nodes = 30
    assert all("x" not in batch and batch.num_nodes == len(batch.n_id) for batch in loader)


def test_a_trained_attribute_is_not_read_ahead():
    data = random_graph()
    data.x = torch.nn.Parameter(torch.zeros(30, 1))
    for step, batch in enumerate(NeighborLoader(data, [2], batch_size=5, num_workers=2)):
        assert (batch.x == step).all()
        data.x.data += 1


def test_tensor_frames():
    frames = pytest.importorskip("torch_frame")

    def frame(values):
        return frames.TensorFrame({frames.numerical: values}, {frames.numerical: list("abc"[: values.shape[1]])})

    data = random_graph()
    data.tf, data.edge_tf, data.global_tf = frame(data.x), frame(data.edge_attr), frame(torch.ones(1, 1))
    for batch in NeighborLoader(data, [2], batch_size=10):
        assert batch.tf == frame(batch.x) and batch.edge_tf == frame(batch.edge_attr) and len(batch.global_tf) == 1


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_a_sparse_adjacency_matrix(layout):
    dense = torch.rand(30, 30) * (torch.rand(30, 30) < 0.1)
    adj_t = dense.to_sparse(layout=layout)
    data = Data(x=torch.rand(30, 2), adj_t=adj_t, edge_attr=adj_t.values())
    for batch in NeighborLoader(data, [-1, -1], batch_size=10):
        expected, expanded = dense[batch.n_id][:, batch.n_id], sum(batch.num_sampled_nodes[:2])
        expected[expanded:] = 0
        assert batch.adj_t.layout == layout and "edge_index" not in batch
        assert torch.equal(batch.adj_t.values(), expected.to_sparse(layout=layout).values())
        assert torch.equal(batch.adj_t.to_dense(), expected) and torch.equal(batch.edge_attr, batch.adj_t.values())


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_a_pair_of_stores(layout):
    data, features, graph = random_typed_graph(), MyFeatureStore(), MyGraphStore()
    for name, store in data.node_items():
        for attr, value in store.items():
            features.put_tensor(value, group_name=name, attr_name=attr, index=None)
    for key, store in data.edge_items():
        ends = list(store.edge_index[:, store.edge_index[int(layout == "csc")].argsort(stable=True)])
        store.edge_index, size = torch.stack(ends), store.size()
        del store.edge_attr
        if (end := {"csr": 0, "csc": 1}.get(layout)) is not None:
            ends[end] = torch.searchsorted(ends[end], torch.arange(size[end] + 1))
        graph.put_edge_index(tuple(ends), edge_type=key, layout=layout, size=size)
    (batch,) = NeighborLoader((features, graph), [-1, -1], "user", batch_size=14, time_attr="time")
    check(batch, data, reference(data, {"user": range(14)}, 2, True, "time", data["user"].time.tolist()), True)
    assert len(LinkNeighborLoader((features, graph), [2], RATES, batch_size=10)) == 3


def test_graphs_without_edges():
    links = torch.tensor([[0, 5], [5, 7]])
    (batch,) = LinkNeighborLoader(Data(num_nodes=9), [], links, batch_size=2)
    assert batch.n_id.tolist() == [0, 5, 7] and batch.edge_label_index.tolist() == [[0, 1], [1, 2]]
    (batch,) = LinkNeighborLoader(HeteroData(a={"num_nodes": 9}), [2], (("a", "a"), links), batch_size=2)
    assert batch["a"].num_nodes == 3 and batch["a", "to", "a"].input_id.tolist() == [0, 1]
    assert list(NeighborLoader(random_graph(), [2], torch.zeros(30, dtype=torch.bool), shuffle=True)) == []


def links_of(batch, key):
    """In graph IDs, the positive links and the negative ones."""
    nodes, edges = stores_of(batch)
    source, destination = (nodes[end] for end in (key[::2] if key else (None, None)))
    if "src_index" in source:
        sources, negatives = source.n_id[source.src_index], destination.n_id[destination.dst_neg_index]
        negatives = negatives.view(len(sources), -1)
        positives = torch.stack([sources, destination.n_id[destination.dst_pos_index]])
        return positives, torch.stack([sources.repeat_interleave(negatives.shape[1]), negatives.flatten()])
    index, count = edges[key].edge_label_index, len(edges[key].input_id)
    pairs = torch.stack([source.n_id[index[0]], destination.n_id[index[1]]])
    return pairs[:, :count], pairs[:, count:]


@pytest.mark.parametrize("key", [None, RATES, FOLLOWS], ids=str)
@pytest.mark.parametrize(
    ("mode", "amount"), [(None, 0), ("binary", 0.5), ("binary", 2), ("triplet", 1), ("triplet", 3)]
)
@pytest.mark.parametrize("timed", [False, True])
def test_links_and_negatives(key, mode, amount, timed):
    data = random_typed_graph() if key else random_graph()
    index, (source, destination) = stores_of(data)[1][key].edge_index, key[::2] if key else (None, None)
    times = torch.arange(index.shape[1]) % 11 + 2
    options = {"time_attr": "time", "edge_label_time": times} if timed else {}
    negatives = mode and {"mode": mode, "amount": amount}
    loader = LinkNeighborLoader(data, [-1, -1], key, neg_sampling=negatives, batch_size=7, shuffle=True, **options)
    for batch in itertools.islice(loader, 2):
        nodes, store = stores_of(batch)[0], stores_of(batch)[1][key]
        positives, drawn = links_of(batch, key)
        assert torch.equal(positives, index[:, store.input_id]) and drawn.shape[1] == np.ceil(7 * amount)
        seeds = {name: nodes[name].n_id[: nodes[name].num_sampled_nodes[0]].tolist() for name in (source, destination)}
        sources = 7 + drawn.shape[1] * (mode == "binary")
        own = [*(i % 7 for i in range(sources)), *(i % 7 for i in range(7 + drawn.shape[1]))]
        seed_times = times[store.input_id][own].tolist()
        check(batch, data, reference(data, seeds, 2, timed, options.get("time_attr"), seed_times), timed, 7)
        assert timed or all(ids == sorted(set(ids)) for ids in seeds.values())
        if mode == "binary":
            assert store.edge_label.dtype == torch.float32
            assert store.edge_label.tolist() == [1] * 7 + [0] * drawn.shape[1]
        if mode == "binary" and timed:
            assert store.edge_label_time.tolist() == seed_times[:sources]
            assert (stores_of(data)[0][source].time[drawn[0]] <= store.edge_label_time[7:]).all()
        if mode == "triplet":
            assert nodes[destination].dst_neg_index.shape == ((7,) if amount == 1 else (7, amount))
            assert "edge_label_index" not in store


def test_labels_and_weights_of_negatives():
    data, links = random_graph(), torch.tensor([[0, 1, 2], [3, 4, 5]])
    data.edge_label = torch.ones(90)
    assert "edge_label" not in LinkNeighborLoader(data, [1], links)([0])
    for given, expected in (([0, 2, 1], [1, 3, 2]), ([1, 1, 1], [1, 1, 1])):
        batch = LinkNeighborLoader(data, [1], links, torch.tensor(given), neg_sampling_ratio=1)([0, 1, 2])
        assert batch.edge_label.tolist() == [*expected, 0, 0, 0] and batch.edge_label.dtype == torch.int64
    weights = torch.zeros(30).index_put((torch.tensor([4, 9]),), torch.tensor([1.0, 3]))
    negatives = {"mode": "binary", "amount": 2000, "src_weight": torch.eye(30)[7], "dst_weight": weights}
    sources, destinations = links_of(LinkNeighborLoader(data, [], links, neg_sampling=negatives)([0]), None)[1]
    assert set(sources.tolist()) == {7} and set(destinations.tolist()) == {4, 9}
    assert abs((destinations == 9).float().mean() - 0.75) < 0.04
    early = {"time_attr": "time", "edge_label_time": torch.tensor([-1] * 3), "neg_sampling": "binary"}
    assert (links_of(LinkNeighborLoader(data, [1], links, **early)([0, 1]), None)[1] == data.time.argmin()).all()


@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_strict_negatives(mode):
    dense = torch.ones(40, 40, dtype=torch.bool).fill_diagonal_(False)
    free = {(i, (i + 2) % 40) for i in range(40)}
    links = torch.stack([torch.arange(40), (torch.arange(40) + 1) % 40])
    dense[links[0], links[1]] = dense[links[0], (links[1] + 1) % 40] = False
    data, options = Data(edge_index=dense.nonzero().T, num_nodes=40), {"neg_sampling": mode, "strict_negatives": True}
    (batch,) = LinkNeighborLoader(data, [1], links, batch_size=40, **options)
    assert {*map(tuple, links_of(batch, None)[1].T.tolist())} <= free
    with pytest.raises(ValueError, match=r"The link \(0, 1\) has no strict negative"):
        next(iter(LinkNeighborLoader(Data(edge_index=torch.tensor([[0, 1], [1, 0]]), num_nodes=2), [1], **options)))


@pytest.mark.parametrize("key", [None, RATES, FOLLOWS], ids=str)
@pytest.mark.parametrize("timed", [False, True])
def test_excluding_seed_edges_is_sampling_a_graph_without_them(key, timed):
    data = random_typed_graph() if key else random_graph(edges=150)
    index, reverse = stores_of(data)[1][key].edge_index, RATED if key == RATES else key
    options, fanouts = {}, [-1, -1]
    if timed:
        options = {"time_attr": "edge_time", "temporal_strategy": "last", "edge_label_time": torch.full((6,), 99)}
        fanouts = {own: [2, 2] if own in (RATES, RATED) else [-1, -1] for own in data.edge_types} if key else [2, 2]
    links = (key, index[:, :6]) if key else index[:, :6]
    loader = LinkNeighborLoader(data, fanouts, links, exclude_seed_edges=True, **options)
    for chosen in ([i] for i in range(6)) if timed else [list(range(6))]:
        without = copy.copy(data)
        for own, pairs in ((key, index[:, chosen]), (reverse, index[:, chosen].flip(0))):
            store = stores_of(without)[1][own]
            kept = ~(store.edge_index[:, :, None] == pairs[:, None]).all(0).any(1)
            for name in {"edge_attr", "edge_time"} & set(store.keys()):
                store[name] = store[name][kept]
            store.edge_index = store.edge_index[:, kept]
        found, expected = plain(loader(chosen)), plain(LinkNeighborLoader(without, fanouts, links, **options)(chosen))
        for store in (*found.values(), *expected.values()):
            store.pop("e_id", None)
        assert found == expected


def test_a_reverse_type_of_another_name():
    data = random_typed_graph()
    data["item", "rated_by", "user"].edge_index = data[RATED].edge_index
    del data[RATED]
    with pytest.warns(gb.GBWarning, match="rev_edge_types"):
        LinkNeighborLoader(data, [-1], RATES, exclude_seed_edges=True)
    loader = LinkNeighborLoader(data, [-1], RATES, exclude_seed_edges=True, rev_edge_types=("item", "rated_by", "user"))
    assert loader(range(30))["rated_by"].e_id.tolist() == []


def shuffled(kind=NeighborLoader, **options):
    extra = {"neg_sampling": "binary"} if kind is LinkNeighborLoader else {}
    return kind(random_graph(), [2, 2], **{"batch_size": 8, "shuffle": True, "seed": 0, **extra, **options})


@pytest.mark.parametrize("kind", [NeighborLoader, LinkNeighborLoader])
@pytest.mark.parametrize("options", [{}, {"sizes": "auto"}, {"shuffle": False, "sampler": range(29, -1, -1)}], ids=str)
def test_batches_depend_on_seed_epoch_and_position_alone(kind, options):
    loader, random = shuffled(kind, num_workers=0, **options), torch.get_rng_state()
    whole = epoch(loader), epoch(loader)
    assert whole[0] != whole[1] and torch.equal(torch.get_rng_state(), random)
    loader = shuffled(kind, num_workers=3, persistent_workers=True, prefetch_factor=3, **options)
    assert [plain(batch) for batch in itertools.islice(loader, 2)] == whole[0][:2]
    resumed = pickle.loads(pickle.dumps(shuffled(kind, seed=1, **options)))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert (epoch(resumed), epoch(resumed)) == (whole[0][2:], whole[1])
    with pytest.raises(ValueError, match="replace"):
        shuffled(kind, replace=True, **options).load_state_dict(loader.state_dict())


def test_torchs_loader_arguments():
    def ids(**options):
        return [batch.input_id.tolist() for batch in NeighborLoader(random_graph(), [1], torch.arange(7), **options)]

    assert ids(batch_size=3, drop_last=True, pin_memory=True, timeout=0) == [[0, 1, 2], [3, 4, 5]]
    assert ids(batch_size=2, sampler=[5, 5, 1]) == [[5, 5], [1]] and ids(batch_sampler=[[6], [0, 2]]) == [[6], [0, 2]]
    orders = [ids(batch_size=7, shuffle=True, generator=torch.Generator().manual_seed(n)) for n in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2] and sorted(orders[0][0]) == list(range(7))
    loader, later = shuffled(), shuffled()
    with loader.enable_cpu_affinity([0]), loader.enable_multithreading(2):
        whole = epoch(loader), epoch(loader)
    later.sampler.set_epoch(1)
    assert epoch(later) == whole[1] and isinstance(loader, geometric.loader.NeighborLoader)


@pytest.mark.parametrize("sizes", [None, "auto"])
def test_ranks_share_the_batches_of_one_process(sizes):
    for kind, size in ((NeighborLoader, 7), (LinkNeighborLoader, 20)):
        whole = epoch(shuffled(kind, batch_size=size, sizes=sizes))
        shares = [list(shuffled(kind, batch_size=size, sizes=sizes, rank=rank, world_size=2)) for rank in (0, 1)]
        *dealt, empty = itertools.chain(*zip(*shares, strict=True))
        assert [*map(plain, dealt)] == whole and not (empty.seeds_mask.any() if sizes else empty.num_nodes)
    assert [len(shuffled(batch_size=7, drop_last=True, rank=rank, world_size=3)) for rank in range(3)] == [1] * 3


def test_a_distributed_sampler():
    def loader(count, world_size=2):
        sampler = torch.utils.data.DistributedSampler(range(count), world_size, 1)
        return NeighborLoader(random_graph(), [2], sampler=sampler, batch_size=5, seed=0)

    first, resumed = loader(30), loader(30)
    first.sampler.set_epoch(3)
    whole = list(first)
    assert torch.cat([batch.input_id for batch in whole]).tolist() == list(first.sampler)
    first = loader(30)
    first.sampler.set_epoch(3)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert epoch(resumed) == [*map(plain, whole[1:])]
    with pytest.warns(gb.GBWarning, match="repeating 2 of the inputs"):
        loader(30, 4)


def test_transforms_and_overridden_hooks_run_on_the_caller():
    threads = set()

    def without_edges(out):
        threads.add(threading.current_thread())
        out.row, out.col, out.edge = out.row[:0], out.col[:0], out.edge[:0]
        return out

    class Tagging(NeighborLoader):
        def filter_fn(self, out):
            return super().filter_fn(out), "tag"

    options = {"transform_sampler_output": without_edges, "transform": lambda batch: batch.num_edges, "num_workers": 2}
    assert list(shuffled(**options)) == [0] * 4 and list(shuffled(Tagging, **options)) == [(0, "tag")] * 4
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("typed", [False, True])
def test_the_sampler_in_pygs_own_loaders(typed):
    data, nodes, links = (random_typed_graph(), "item", RATES) if typed else (random_graph(), None, None)
    sampler = NeighborSampler(data, [-1, -1])
    expected = epoch(NeighborLoader(data, [-1, -1], nodes, batch_size=4))
    assert epoch(geometric.loader.NodeLoader(data, sampler, nodes, batch_size=4)) == expected
    theirs = geometric.loader.LinkLoader(data, sampler, links, batch_size=9)
    assert epoch(theirs) == epoch(LinkNeighborLoader(data, [-1, -1], links, batch_size=9))

    class Foreign(geometric.sampler.BaseSampler):
        def sample_from_nodes(self, index):
            return sampler.sample_from_nodes(index)

        sample_from_edges = None

    assert epoch(NeighborLoader(data, None, nodes, batch_size=4, neighbor_sampler=Foreign())) == expected


def test_sampling_backward():
    data, inputs = random_graph(), NodeSamplerInput(None, torch.tensor([3, 4]))
    out = NeighborSampler(data, [-1, -1], sample_direction="backward").sample_from_nodes(inputs)
    data.edge_index = data.edge_index.flip(0)
    assert (
        list(zip(out.col.tolist(), out.row.tolist(), out.edge.tolist())) == reference(data, {None: [3, 4]}, 2)[1][None]
    )


@pytest.mark.parametrize(
    ("kind", "typed", "options", "error", "message"),
    [
        (NeighborLoader, False, {"input_time": torch.zeros(30)}, ValueError, "'time_attr' is not set"),
        (NeighborLoader, False, {"time_attr": "edge_time"}, RuntimeError, "Pass input_time"),
        (NeighborLoader, False, {"time_attr": "when"}, KeyError, "'when'"),
        (NeighborLoader, False, {"weight_attr": "w"}, KeyError, "'w'"),
        (NeighborLoader, False, {"weight_attr": "time"}, RuntimeError, "30 rows, but needs one for each of 90 edges"),
        (NeighborLoader, False, {"temporal_strategy": "first"}, RuntimeError, "'uniform' or 'last'"),
        (NeighborLoader, False, {"subgraph_type": "whole"}, ValueError, "subgraph_type"),
        (NeighborLoader, False, {"input_nodes": torch.tensor([30])}, IndexError, "node 30 is out of range"),
        (NeighborLoader, False, {"input_nodes": torch.tensor([True])}, IndexError, "each of the 30 nodes"),
        (NeighborLoader, False, {"shuffle": True, "sampler": [0]}, ValueError, "mutually exclusive"),
        (NeighborLoader, False, {"sampler": [0], "rank": 0, "world_size": 1}, ValueError, "leave out"),
        (NeighborLoader, False, {"on_overflow": "error"}, ValueError, "no effect"),
        (NeighborLoader, True, {}, AssertionError, "one of the node types"),
        (NeighborLoader, True, {"input_nodes": "user", "num_neighbors": {RATES: [1]}}, ValueError, "Missing number"),
        (LinkNeighborLoader, True, {}, AssertionError, "one of the edge types"),
        (LinkNeighborLoader, False, {"time_attr": "time"}, ValueError, "'edge_label_time' is not set"),
        (LinkNeighborLoader, False, {"edge_label": torch.ones(3)}, IndexError, "each of 90 links"),
        (LinkNeighborLoader, False, {"edge_label": torch.ones(90), "neg_sampling": "triplet"}, ValueError, "undefined"),
        (LinkNeighborLoader, False, {"strict_negatives": True}, ValueError, "Pass neg_sampling"),
    ],
)
def test_bad_input(kind, typed, options, error, message):
    with pytest.raises(error, match=message):
        kind(random_typed_graph() if typed else random_graph(), **{"num_neighbors": [1], **options})


@pytest.mark.parametrize("edges", [[[0, 3], [0, 1]], [[0, 1], [0, 3]], [[0, 1], [-1, 0]], [[0, 1], [9, 0]]])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_edges_out_of_range(edges, is_sorted):
    with pytest.raises(RuntimeError, match="range"):
        list(NeighborLoader(Data(edge_index=torch.tensor(edges), num_nodes=3), [2], is_sorted=is_sorted))


@pytest.mark.parametrize("make", [NeighborLoader, LinkNeighborLoader])
def test_batches_are_delivered_on_any_device(make):
    data = random_graph()
    data.scale = torch.ones(2, 2)
    on_cpu = [[*map(plain, make(data, [2], batch_size=16, seed=0, **more))] for more in ({}, {"device": "cpu"})]
    assert on_cpu[0] == on_cpu[1]
    batch = next(iter(make(data, [2], device="meta")))
    assert all(value.is_meta for _, value in batch if torch.is_tensor(value)) and data.scale.is_cpu
    with pytest.raises(ValueError, match="device must be a torch device"):
        make(data, [2], device="gpu")
