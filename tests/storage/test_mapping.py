"""Mapped files: under a cap on private memory, wrapped, and sent to other processes."""

import contextlib
import copy
import copyreg
import io
import os
import pickle
import re
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.storage import mapping as _mapping
from tests.support import assert_same, random_graph, small_graph

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps private memory")


def private_bytes():
    return 1024 * int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def capped(headroom=1 << 30):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (private_bytes() + headroom, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def test_a_pipe_runs_from_files_several_times_larger_than_the_cap(tmp_path):
    graph = random_graph(2**20, 5000)
    graph.add_node_attribute("large", torch.zeros(1, 1).expand(2**20, 16))
    graph.save(tmp_path / "graph")
    features = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2**20, 16384))  # 64 GiB of holes
    seeds = graph.csc_indptr.diff().nonzero()[:24, 0]
    features[seeds, 0] = seeds
    del features

    def batches(graph):
        store = gb.BasicFeatureStore({("node", None, "x"): gb.DiskBasedFeature(tmp_path / "x.npy")})
        return list(
            gb.ItemSampler(gb.ItemSet(seeds, "seeds"), 8, seed=0)
            .sample_neighbor(graph, [2])
            .fetch_feature(store, ["x"])
        )

    expected = batches(graph)
    with capped():
        before, mapped = private_bytes(), gb.load_graph(tmp_path / "graph")
        assert private_bytes() - before < 8 << 20
        found = batches(mapped)
    assert_same(found, expected)
    assert found[0].node_features["x"][:8, 0].tolist() == seeds[:8].tolist()


@pytest.fixture
def read_only(tmp_path):
    small_graph().save(tmp_path)
    with capped():
        return gb.load_graph(tmp_path).indices


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.__setitem__(0, 1),
        lambda t: t.__iadd__(1),
        lambda t: t[2:].view(2, 2).T.zero_(),
        lambda t: t.data.fill_(1),
        lambda t: t.split(3)[0].copy_(torch.ones(3)),
        lambda t: torch.add(t, 1, out=t),
        lambda t: torch.nn.functional.relu(t, True),
        lambda t: t.numpy().fill(0),
        lambda t: np.asarray(t).sort(),
    ],
)
def test_a_write_is_an_error_and_not_a_crash(read_only, write):
    with pytest.raises(ValueError, match="read-only"):
        write(read_only)


@pytest.mark.parametrize("make", [torch.clone, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t)), lambda t: t + 0])
def test_a_copy_is_a_plain_tensor(read_only, make):
    result = make(read_only)
    assert type(result) is torch.Tensor and result.add_(1).tolist() == [4, 2, 5, 1, 5, 3]


def file_of(tensor):
    """The file that the system says is behind a tensor."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *fields = line.split(maxsplit=5)
        first, end = (int(bound, 16) for bound in span.split("-"))
        if first <= tensor.data_ptr() < end:
            return Path(fields[4]) if len(fields) == 5 else None
    return None


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


@pytest.fixture
def npy(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(60_000).reshape(-1, 6))
    return tmp_path / "x.npy"


def graph_with(rows):
    return gb.from_edges(([0], [1]), len(rows), node_attributes={"x": rows})


HOLDERS = {
    "feature": (gb.TorchBasedFeature, lambda feature: feature._tensor),
    "cache": (lambda x: gb.cpu_cached_feature(gb.TorchBasedFeature(x), 99), lambda f: f._fallback_feature._tensor),
    "items": (gb.ItemSet, lambda items: items[:]),
    "typed items": (lambda x: gb.HeteroItemSet({"a": gb.ItemSet(x)}), lambda items: items[:]["a"]),
    "graph": (graph_with, lambda graph: graph.node_attribute("x")),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("mode", ["r", "c", "r+"])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[777:9000], np.s_[1::3], np.s_[:, 2:5], np.s_[:, 4]])
def test_an_array_stays_mapped_when_it_is_wrapped_and_sent(npy, holder, mode, part):
    wrap, tensor_of = HOLDERS[holder]
    held = wrap(np.asarray(np.load(npy, mmap_mode=mode))[part])
    for found in map(tensor_of, (sent(sent(held)), held)):
        assert file_of(found) == npy and np.array_equal(found, np.load(npy)[part])


def test_a_strided_feature_is_read_and_updated_like_a_copy(npy):
    feature, expected = gb.TorchBasedFeature(np.load(npy, mmap_mode="r+")[::2, 1:4]), np.load(npy)[::2, 1:4]
    feature.update(torch.zeros(1, 3).long(), torch.tensor([5]))
    assert np.array_equal(np.load(npy)[::2, 1:4], expected)
    expected[5] = 0
    assert np.array_equal(feature.read(torch.tensor([4999, 5, 1])), expected[[4999, 5, 1]])
    assert np.array_equal(feature.read().view(-1), expected.reshape(-1))


def test_a_graph_of_read_only_arrays_is_mapped_and_can_be_written(tmp_path):
    graph, paths = random_graph(20_000, 30_000), (tmp_path / "indptr.npy", tmp_path / "indices.npy")
    np.save(paths[0], graph.csc_indptr)
    np.save(paths[1], graph.indices)
    mapped = gb.fused_csc_sampling_graph(*(np.load(path, mmap_mode="r") for path in paths))
    assert (file_of(mapped.csc_indptr), file_of(mapped.indices)) == paths
    mapped.indices.zero_()
    assert np.array_equal(np.load(paths[1]), graph.indices)


@pytest.mark.parametrize("limit", [contextlib.nullcontext, capped])
def test_a_dataset_is_sent_as_its_files(tmp_path, limit):
    graph, x = random_graph(50, 400), torch.rand(50, 3).bfloat16()
    gb.ArrayDataset(graph, {("node", None, "x"): x, ("node", None, "s"): gb.SparseFeature(x.float())}).save(tmp_path)
    with limit():
        dataset = gb.load_dataset(tmp_path)
        arrived, _ = sent((dataset, dataset.graph.indices[:0]))
    for side in (dataset, arrived):
        assert torch.equal(side.graph.indices, graph.indices) and torch.equal(side.feature.read("node", None, "x"), x)
        tensors = side.graph.indices, side.feature.read("node", None, "x"), side.feature["node", None, "s"]._values
        assert all(tmp_path in file_of(tensor).parents for tensor in tensors)


@pytest.mark.parametrize("spelling", ["node{}", "{}000"])
def test_the_names_of_nodes_are_sent_as_their_files_and_stored_whole(tmp_path, spelling):
    (tmp_path / "e.csv").write_text("".join(f"{spelling.format(i)},{spelling.format(i + 1)}\n" for i in range(1, 3000)))
    edges = gb.read_edges(tmp_path / "e.csv", relabel=True)
    gb.ArrayDataset(edges.graph, node_names=edges.node_names).save(tmp_path / "saved")
    dataset = gb.load_dataset(tmp_path / "saved")
    assert len(ForkingPickler.dumps(dataset)) < 5000 and sent(dataset).node_names == edges.node_names
    stored = pickle.loads(pickle.dumps(dataset)).node_names
    assert type(stored) is type(edges.node_names) and stored == edges.node_names


def test_a_sparse_feature_keeps_its_entries_mapped(tmp_path):
    entries = {tmp_path / "i.npy": np.arange(20_000, dtype=np.int32) % 4, tmp_path / "v.npy": np.arange(20_000.0)}
    for path, values in entries.items():
        np.save(path, values)
    feature = sent(gb.SparseFeature((np.arange(0, 20_001, 4), *(np.load(path, mmap_mode="r") for path in entries))))
    assert [file_of(feature._indices), file_of(feature._values)] == list(entries)
    assert feature.read().view(-1).tolist() == list(range(20_000))


def check_in_child(_, graph, folder, total):
    assert folder in file_of(graph.indices).parents and graph.indices.sum() == total


def test_a_spawned_process_maps_the_graph(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    random_graph(50, 400).save(tmp_path)
    graph = gb.load_graph(tmp_path)
    torch.multiprocessing.spawn(check_in_child, (graph, tmp_path, int(graph.indices.sum())))
    assert not graph.indices.is_shared()


class FilesOf:
    def __init__(self, graph, feature):
        self.graph, self.feature = graph, feature

    def __call__(self, batch):
        return [str(file_of(self.graph.indices)), str(file_of(self.feature._tensor)), batch.node_features["x"]]


def test_a_spawned_worker_of_torchs_loader_maps_what_its_pipe_reads(npy, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    random_graph(50, 400).save(npy.parent)
    graph, feature = gb.load_graph(npy.parent), gb.TorchBasedFeature(np.load(npy, mmap_mode="r"))
    pipe = gb.ItemSampler(gb.ItemSet(8, "seeds"), 8, seed=0).sample_neighbor(graph, [-1])
    pipe = pipe.fetch_feature(gb.BasicFeatureStore({("node", None, "x"): feature}), ["x"]).map(FilesOf(graph, feature))
    (found,) = torch.utils.data.DataLoader(pipe, None, num_workers=1, multiprocessing_context="spawn")
    assert found[:2] == [str(file_of(graph.indices)), str(npy)] and torch.equal(found[2], next(iter(pipe))[2])
    assert torch.Tensor not in copyreg.dispatch_table  # or torch.export.save would refuse to run, from torch 2.16


@pytest.mark.parametrize("system_tells", [True, False])
@pytest.mark.parametrize("mode", ["r", "c"])
@pytest.mark.parametrize("row", [0, 5432, -1])
def test_what_was_changed_after_mapping_arrives_changed(npy, mode, row, system_tells, monkeypatch):
    if not system_tells:
        monkeypatch.setattr(_mapping, "_may_be_written", lambda *_: True)
    items = gb.ItemSet(np.load(npy, mmap_mode=mode))
    assert file_of(sent(items)[:]) == npy
    items[:].numpy()[row, row % 6] = -7
    assert sent(items)[row][row % 6] == -7 and np.load(npy).min() == 0


def test_a_map_that_writes_to_its_file_does_so_from_both_sides(npy):
    feature = gb.TorchBasedFeature(np.load(npy, mmap_mode="r+"))
    sent(feature).update(torch.full((1, 6), -1), torch.tensor([3]))
    assert feature.read()[3, 0] == np.load(npy)[3, 0] == -1


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("when", ["before wrapping", "after wrapping"])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_map_whose_file_has_gone_is_sent_whole(npy, holder, when, replaced):
    (wrap, tensor_of), expected, array = HOLDERS[holder], np.load(npy), np.load(npy, mmap_mode="r")
    held = wrap(array) if when == "after wrapping" else None
    npy.unlink()
    if replaced:
        np.save(npy, -expected)
    assert np.array_equal(tensor_of(sent(wrap(array) if held is None else held)), expected)


def test_a_file_that_changes_on_the_way_is_named(npy):
    message = ForkingPickler.dumps(gb.ItemSet(np.load(npy, mmap_mode="r")))
    os.utime(npy, (0, 0))
    with pytest.raises(OSError, match="x.npy was changed or removed"):
        pickle.loads(message)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_stored_pickle_holds_the_data(npy, holder):
    (wrap, tensor_of), expected = HOLDERS[holder], np.load(npy)
    held, saved = wrap(np.load(npy, mmap_mode="r")), io.BytesIO()
    pickled = pickle.dumps(held)
    torch.save(held, saved)
    npy.unlink()
    for loaded in (pickle.loads(pickled), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        assert np.array_equal(tensor_of(loaded), expected)


def test_other_tensors_still_travel_through_shared_memory(npy):
    items, plain = gb.ItemSet(np.load(npy, mmap_mode="r")), torch.zeros(3)
    sent((items, plain))[1].fill_(1)
    assert plain.tolist() == [1, 1, 1]
