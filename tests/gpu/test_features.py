"""Pinning, updating and reading tables that a GPU uses."""

import gc
import sys
import types

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes import kernels
from tests.gpu.support import assert_same_as_cpu
from tests.support import random_graph

IDS = torch.tensor([7, 0, 7, 19])


def table():
    return torch.arange(60.0).view(20, 3)


def source(count=4):
    return gb.ItemSampler(gb.ItemSet(torch.arange(count), names="seeds"), 2, seed=0)


@pytest.mark.parametrize("make", [table, lambda: table().share_memory_(), lambda: torch.from_numpy(table().numpy())])
def test_a_table_is_pinned_where_it_is(cuda, make):
    given = make()
    feature = gb.TorchBasedFeature(given).pin_memory_().pin_memory_()
    assert feature.is_pinned() and feature.read().data_ptr() == given.data_ptr()
    assert_same_as_cpu(feature.read(IDS.cuda()), table()[IDS])
    assert gb.TorchBasedFeature(given).pin_memory_().read().data_ptr() == given.data_ptr()


def test_a_graph_is_pinned_where_it_is_and_to_makes_a_copy(cuda):
    graph = random_graph(20, 60)
    address, copy = graph.indices.data_ptr(), graph.to("pinned")
    assert copy.is_pinned() and not graph.is_pinned()
    assert graph.pin_memory_().is_pinned() and graph.indices.is_pinned() and graph.indices.data_ptr() == address


def test_memory_is_unpinned_once_nothing_holds_it_and_the_gpu_is_idle(simulator):
    feature = gb.TorchBasedFeature(table()).pin_memory_()
    row, address = feature.read()[1].detach(), feature.read().data_ptr()
    del feature
    gc.collect()
    assert simulator.runtime.calls == [("register", address)]
    del row
    assert simulator.runtime.calls[1:] == [("synchronize", None), ("unregister", address)]


def test_what_cannot_be_pinned_in_place_is_copied(cuda, tmp_path):
    np.save(tmp_path / "x.npy", table().numpy())
    array, larger = table().numpy(), torch.cat([table(), table()])
    first_half = gb.TorchBasedFeature(array[:10]).pin_memory_()
    for given in (np.load(tmp_path / "x.npy", mmap_mode="r"), larger[:20], array):
        feature = gb.TorchBasedFeature(given)
        address = feature._tensor.data_ptr()
        assert feature.pin_memory_().is_pinned() and feature.read().data_ptr() != address
        assert_same_as_cpu(feature.read(IDS.cuda()), table()[IDS])
    assert first_half.is_pinned() and not larger.is_pinned()


def test_a_refusal_to_pin_in_place_leaves_no_error_behind(simulator):
    simulator.runtime.refuses = True
    feature = gb.TorchBasedFeature(table()).pin_memory_()
    assert feature.is_pinned() and not simulator.runtime.calls
    assert_same_as_cpu(feature.read(IDS.cuda()), table()[IDS])


@pytest.mark.parametrize("pin", [lambda graph: graph.pin_memory_(), lambda graph: graph.to("pinned")])
def test_a_pinned_graph_is_sampled_by_a_column_of_a_table(cuda, pin):
    graph = random_graph(20, 60)
    graph.edge_attributes = {"w": torch.stack([torch.ones(60), torch.arange(60.0) % 2], 1)[:, 1]}
    expected = graph.sample_neighbors(IDS, torch.tensor([-1]), probs_name="w")
    assert_same_as_cpu(pin(graph).sample_neighbors(IDS.cuda(), torch.tensor([-1]), probs_name="w"), expected)


@pytest.mark.parametrize("place", ["cuda", "pinned"])
def test_an_update_waits_for_the_batches_under_way(cuda, place):
    store, key = gb.BasicFeatureStore({("node", None, "x"): torch.zeros(20, 3)}).to(place), ("node", None, "x")
    pipe = source(8).copy_to("cuda").sample_neighbor(random_graph(20, 60).to("cuda"), [2])
    seen = []
    for turn, batch in enumerate(gb.DataLoader(pipe.fetch_feature(store, ["x"]).pad_to_fixed_size("worst_case")), 1):
        store.update(*key, torch.full((20, 3), float(turn)), torch.arange(20))
        if place == "pinned":
            store.read(*key).add_(0)  # the simulated GPU does not see a CPU kernel's write
        seen.append(set(batch.node_features["x"].cpu()[batch.input_nodes_mask.cpu()].view(-1).tolist()))
    assert all(len(values) == 1 for values in seen) and seen[0] == {0} and seen[-1] != {0}


@pytest.fixture(params=["missing", "old"])
def without_triton(request, monkeypatch):
    def forget():
        kernels.gpu_kernels.cache_clear()
        kernels._look_for_triton.cache_clear()

    forget()
    with monkeypatch.context() as patch:
        old = types.SimpleNamespace(__version__="3.5.1")
        patch.setitem(sys.modules, "triton", None if request.param == "missing" else old)
        yield
    forget()


def test_without_triton_only_sampling_is_refused(cuda, without_triton):
    graph, store = random_graph(20, 60), gb.BasicFeatureStore({("node", None, "x"): table()})

    def batches(device, place):
        fetched = source().sample_neighbor(graph, [2]).copy_to(device).fetch_feature(store.to(place), ["x"])
        return list(fetched.pad_to_fixed_size("worst_case"))

    with pytest.warns(gb.GBWarning, match="Triton.*torch's slower operations") as warned:
        for place in ("cuda", "pinned", "cpu"):
            plain = gb.TorchBasedFeature(table()).to(place)
            for feature in (plain, gb.GPUCachedFeature(plain, 2)):
                assert_same_as_cpu(feature.read(IDS.int().cuda()), table()[IDS])
                assert feature.read(IDS).equal(table()[IDS])
                for bad in (-1, 20):
                    with pytest.raises(IndexError, match=f"Feature row {bad} is out of range"):
                        feature.read(torch.tensor([0, bad]).cuda())
            assert_same_as_cpu(batches("cuda", place), batches("cpu", "cpu"))
        assert_same_as_cpu(gb.aggregate(graph.to("cuda"), table().cuda(), "sum"), gb.aggregate(graph, table(), "sum"))
        assert gb.edge_softmax(graph.to("cuda"), torch.zeros(60).cuda()).is_cuda
    assert len(warned) == 1
    with pytest.raises(ImportError, match="Sampling on a GPU needs Triton"):
        list(source().copy_to("cuda").sample_neighbor(graph.to("cuda"), [2]))
