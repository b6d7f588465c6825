import errno
import gc
import os
import pickle
import subprocess
import sys
import uuid

import pytest
import torch

import gbpipes as gb
from gbpipes.graph.fused import csc_of
from gbpipes.graph.shared_memory import _system_name
from tests.support import assert_same, small_graph, small_typed_graph

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX shared memory")


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex[:16]}"


def with_attributes():
    nodes = {"flag": torch.tensor([True, False, True, True, False]), "none": torch.zeros(5, 0)}
    edges = {"w": torch.arange(6).bfloat16(), "strided": torch.arange(12.0).view(2, 6).T}
    return small_typed_graph(node_attributes=nodes, edge_attributes=edges)


@pytest.mark.parametrize("make", [small_graph, with_attributes, lambda: gb.from_edges(([], []), 0)])
def test_all_eight_parts_are_shared(make, name):
    graph = make()
    shared = graph.copy_to_shared_memory(name)
    for copy in (shared, gb.load_from_shared_memory(name), pickle.loads(pickle.dumps(shared))):
        assert_same(csc_of(copy).parts._asdict(), csc_of(graph).parts._asdict())


def test_a_shared_graph_samples_like_its_original(name):
    graphs = small_graph(), small_graph().copy_to_shared_memory(name)
    assert_same(*(graph.sample_neighbors(torch.tensor([2, 0]), torch.tensor([-1])) for graph in graphs))


def test_writes_are_seen_by_another_process_whose_exit_leaves_the_name(name):
    graph = with_attributes()
    shared = graph.copy_to_shared_memory(name)
    shared.indices[0] = 0
    script = f"import gbpipes as gb; g = gb.load_from_shared_memory({name!r}); g.indices[3] = g.indices[0] + 1"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""
    assert shared.indices.tolist() == gb.load_from_shared_memory(name).indices.tolist() == [0, 3, 2, 1, 1, 1]
    assert graph.indices.tolist() == [1, 3, 2, 0, 1, 1]


def test_the_name_goes_with_its_creator_and_the_memory_with_its_last_user(name):
    shared = small_graph().copy_to_shared_memory(name)
    indices = gb.load_from_shared_memory(name).indices
    del shared
    gc.collect()
    with pytest.raises(RuntimeError, match=f"No graph is shared under the name '{name}'"):
        gb.load_from_shared_memory(name)
    assert torch.equal(indices, small_graph().indices)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_take_the_name_away(name):
    shared = small_graph().copy_to_shared_memory(name)
    if (child := os.fork()) == 0:
        del shared
        os._exit(0)
    os.waitpid(child, 0)
    assert gb.load_from_shared_memory(name).num_edges == 6


def test_a_name_can_be_taken_over_without_harm_to_either_graph(name):
    first = small_graph().copy_to_shared_memory(name)
    second = small_typed_graph().copy_to_shared_memory(name)
    assert torch.equal(first.indices, small_graph().indices)
    del first
    gc.collect()
    assert gb.load_from_shared_memory(name).num_nodes == second.num_nodes


def test_running_out_of_room_is_an_error_that_leaves_nothing(name, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(MemoryError, match="shm-size"):
        small_graph().copy_to_shared_memory(name)
    with pytest.raises(RuntimeError, match="No graph"):
        gb.load_from_shared_memory(name)


@pytest.mark.parametrize("bad", ["", "a/b", None, "x" * 300])
def test_bad_names_are_refused(bad):
    with pytest.raises(ValueError, match="shared memory name"):
        small_graph().copy_to_shared_memory(bad)


def test_long_names_fit_the_limit_of_macos_and_stay_apart(name):
    names = [name.ljust(27, "x"), name.ljust(28, "x"), name + "é" * 5, name.ljust(200, "x"), name.ljust(199, "x") + "y"]
    kept = [gb.from_edges(([], []), count).copy_to_shared_memory(each) for count, each in enumerate(names)]
    assert [gb.load_from_shared_memory(each).num_nodes for each in names] == [graph.num_nodes for graph in kept]
    assert all(len(_system_name(each).encode()) <= 31 for each in names) and _system_name(names[0]) == f"/gb.{names[0]}"
