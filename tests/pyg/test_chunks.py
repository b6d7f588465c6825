"""A `NeighborLoader` that samples small batches in chunks gives those that it samples one by one."""

import itertools
import random

import pytest
import torch

pytest.importorskip("torch_geometric")

from gbpipes.kernels.cpu import hops
from gbpipes.pyg import NeighborLoader
from gbpipes.sampling import layers
from tests.pipes.loading import our_threads
from tests.pyg.graphs import plain, random_graph


@pytest.fixture
def calls(monkeypatch):
    """The number of batches in each call of the kernel for all hops."""
    found = []
    monkeypatch.setattr(layers, "sample_hops", lambda *given: found.append(len(given[2])) or hops.sample_hops(*given))
    return found


def sorted_graph(seed=0):
    data = random_graph(seed, 200, 2000)
    data.edge_index = data.edge_index[:, data.edge_index[1].argsort(stable=True)]
    return data


@pytest.mark.parametrize("number", range(30))
def test_chunks_change_no_bit(calls, number):
    one_of = random.Random(number).choice
    data, is_sorted = one_of([(random_graph(number, 200, 2000), False), (sorted_graph(number), True)])
    options = {
        "num_neighbors": one_of([[1], [3, 10], [4, 2, 3]]),
        "input_nodes": torch.randint(200, (one_of([204, 231]),)),
        "batch_size": one_of([3, 4]),
        "shuffle": one_of([False, True]),
        **one_of([{}, {}, {"sizes": "auto"}, {"subgraph_type": "induced"}, {"subgraph_type": "bidirectional"}]),
        **one_of([{}, {"rank": 1, "world_size": 1 + one_of([1, 2])}, {"transform_sampler_output": lambda out: out}]),
    }
    chunked, single = (NeighborLoader(data, seed=1, is_sorted=is_sorted, num_workers=n, **options) for n in (None, 0))
    wanted = [*map(plain, single), *map(plain, single)]
    assert set(calls) == {1}
    assert [*map(plain, chunked), *map(plain, chunked)] == wanted
    assert max(calls) == 16


@pytest.mark.parametrize(
    "options, wanted",
    [({}, [16, 16, 8]), ({"num_workers": 2}, [1] * 40), ({"disjoint": True}, []), ({"replace": True}, [])],
)
def test_a_chunk_of_plain_batches_is_one_kernel_call(calls, options, wanted):
    assert len(list(NeighborLoader(sorted_graph(), [3, 3], batch_size=5, **options))) == 40
    assert calls == wanted


def test_a_bad_source_is_reported_after_the_batches_before_it():
    data, delivered = sorted_graph(), []
    data.edge_index[0, data.edge_index[1] == 85] = 777
    with pytest.raises(ValueError, match="777"):
        delivered.extend(NeighborLoader(data, [3], batch_size=4, is_sorted=True))
    assert len(delivered) == 21 and not our_threads()


def test_it_resumes_within_a_chunk():
    first, second, whole = (NeighborLoader(sorted_graph(), [3], batch_size=4, shuffle=True, seed=1) for _ in range(3))
    batches = iter(first)
    assert len(list(itertools.islice(batches, 21))) == 21
    second.load_state_dict(first.state_dict())
    assert [*map(plain, second)] == [*map(plain, batches)] == [*map(plain, whole)][21:]
