"""Mapped files under a cap on private memory."""

import contextlib
import copy
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gbpipes as gb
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
