"""PyG's loaders with data on the GPU, and with batches delivered to it."""

import copy
import warnings

import pytest
import torch

pytest.importorskip("torch_geometric")

import gbpipes as gb
from gbpipes import pyg
from gbpipes.kernels import streams
from gbpipes.kernels.cpu import buffers
from tests.pyg.graphs import RATES, plain, random_graph, random_typed_graph

CASES = {
    "nodes": lambda data, **more: pyg.NeighborLoader(data, [2, 2], data.y > 0, **more),
    "padded": lambda data, **more: pyg.NeighborLoader(data, [2, 2], sizes="auto", **more),
    "timed": lambda data, **more: pyg.NeighborLoader(data, [2], None, data.time, time_attr="edge_time", **more),
    "weighted": lambda data, **more: pyg.NeighborLoader(data, [2], weight_attr="edge_time", **more),
    "links": lambda data, **more: pyg.LinkNeighborLoader(
        data, [2], data.edge_index[:, :30], data.y, neg_sampling="binary", strict_negatives=True, **more
    ),
    "typed": lambda data, **more: pyg.LinkNeighborLoader(data, [2], RATES, neg_sampling="triplet", **more),
}


def data_for(case):
    data = random_typed_graph() if case == "typed" else random_graph()
    data.scale = torch.ones(2, 2)  # of the whole graph
    return data


def batches(case, data, **more):
    return list(CASES[case](data, **{"batch_size": 16, "seed": 0, "num_workers": 2, **more}))


def names_on_gpu(batch):
    """Each tensor's name, and whether it is on the GPU."""
    return {(name, own.is_cuda) for store in batch.stores for name, own in store.items() if torch.is_tensor(own)}


@pytest.mark.parametrize("case", CASES)
def test_data_on_the_gpu_gives_the_cpus_batches_with_its_attributes_there(cuda, case):
    data = data_for(case)
    actual = batches(case, copy.copy(data).to("cuda"))
    assert [*map(plain, actual)] == [*map(plain, batches(case, data))]
    assert {(name, True) for name, _ in names_on_gpu(data)} | {("n_id", False)} <= names_on_gpu(actual[0])


@pytest.mark.parametrize(("case", "place"), [("padded", "cpu"), ("links", "cpu"), ("typed", "cpu"), ("typed", "cuda")])
def test_batches_are_delivered_whole(cuda, case, place):
    data = data_for(case).to(place)
    before = names_on_gpu(data)
    actual = batches(case, data, device="cuda")
    assert [*map(plain, actual)] == [*map(plain, batches(case, data_for(case)))]
    assert all(is_cuda for batch in actual for _, is_cuda in names_on_gpu(batch))
    assert names_on_gpu(data) == before


@pytest.mark.parametrize(("place", "device", "workers"), [("cpu", "cuda", 2), ("cuda", None, 2), ("cuda", "cuda", 0)])
def test_the_host_runs_three_steps_ahead_and_reads_nothing_back(simulator, place, device, workers):
    loader = CASES["padded"](data_for("padded").to(place), batch_size=4, num_workers=workers, device=device)
    training, ticks, lags = simulator.default, [], []
    simulator.set_sync_debug_mode("error")
    for batch in loader:
        batch.x.sum()
        ticks.append(training.clock[training])
        lags.append(sum(tick > simulator.host.clock.get(training, 0) for tick in ticks))
    assert lags[2:] == [3] * 6


@pytest.mark.parametrize("sizes", [None, "auto"])
@pytest.mark.parametrize("how", [{"device": "cuda"}, {"pin_memory": True}], ids=["device", "pin_memory"])
def test_features_are_gathered_straight_into_pinned_memory(simulator, monkeypatch, how, sizes):
    from tests.gpu.simulator import Disguise  # which imports Triton

    data, copied = random_graph(), []
    data.x = torch.rand(30, buffers.SMALLEST // 4)
    stage, pin = streams.staged, Disguise._pin_memory

    def pinning(disguise, own):
        copied.append(0 if disguise._is_pinned(own) else own.nbytes)
        return pin(disguise, own)

    monkeypatch.setattr(streams, "staged", lambda own: copied.append(own.nbytes) or stage(own))
    monkeypatch.setattr(Disguise, "_pin_memory", pinning)
    actual, expected = (batches("nodes", data, sizes=sizes, **more) for more in (how, {}))
    assert 0 < max(copied) < buffers.SMALLEST
    for ours, theirs in zip(actual, expected, strict=True):
        assert all(own.is_cuda if "device" in how else own.is_pinned() for own in (ours.x, ours.edge_index))
        assert ours.x.cpu().equal(theirs.x)


def test_padded_batches_feed_a_captured_step(cuda):
    def step(x, edge_index):
        calls.append(None)
        return torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]])

    calls, captured, options = [], gb.capture(step), {"batch_size": 4, "seed": 0}
    actual = [captured(b.x, b.edge_index).cpu() for b in CASES["padded"](random_graph(), device="cuda", **options)]
    assert len(calls) == 4
    torch.testing.assert_close(actual, [step(b.x, b.edge_index) for b in CASES["padded"](random_graph(), **options)])


def test_hooks_and_direct_calls_get_batches_on_the_gpu(cuda):
    class Own(pyg.NeighborLoader):
        def filter_fn(self, out):
            batch = super().filter_fn(out)
            batch.extra = torch.ones(1)
            return batch

    seen = []
    loader = Own(random_graph(), [2], batch_size=16, device="cuda", transform=lambda b: seen.append(b.x.is_cuda) or b)
    assert [batch.extra.is_cuda for batch in loader] == [True, True]
    assert loader([0, 1]).n_id.is_cuda and seen == [True] * 3


def test_a_table_that_is_trained_gets_its_gradient(cuda):
    data = random_graph()
    data.x.requires_grad_()
    batch = next(iter(pyg.NeighborLoader(data, [2], device="cuda")))
    batch.x.sum().backward()
    assert data.x.grad.cpu().equal(torch.zeros(30, 3).index_fill(0, batch.n_id.cpu(), 1))


def test_a_bad_node_never_reaches_the_gpu(cuda):
    def spoil(out):
        out.node[-1] = 30
        return out

    with pytest.raises(IndexError, match="30 is out of range"):
        batches("nodes", random_graph().to("cuda"), transform_sampler_output=spoil)


def test_a_rank_opens_no_other_gpu(simulator):
    simulator.card = torch.device("cuda", 3)
    assert [batch.x.device.index for batch in batches("nodes", random_graph(), device="cuda:3")] == [3, 3]
    assert simulator.opened == {3}


@pytest.mark.parametrize("loader", [pyg.DataLoader, pyg.FixedSizeDataLoader])
def test_small_graphs_on_the_gpu(cuda, loader):
    graphs = [random_graph(seed, 3 + seed, 9) for seed in range(4)]
    moved = [copy.copy(graph).to("cuda", "x", "edge_index") for graph in graphs]
    actual = list(loader(moved, 3))
    assert [*map(plain, actual)] == [*map(plain, loader(graphs, 3))]
    assert {("x", True), ("edge_index", True), ("batch", True), ("y", False)} <= names_on_gpu(actual[0])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no accelerator is found")
        assert not next(iter(loader(moved, 3, pin_memory=True))).x.is_cuda
