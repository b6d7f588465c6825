from pathlib import Path

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.shapes.small_graphs import TYPED, UNTYPED, as_set, check_holds, random_graphs
from tests.support import assert_same, plain

SAMPLE = Path(__file__).parent / "graph_set_v1"


@pytest.mark.parametrize("types", [UNTYPED, TYPED])
@pytest.mark.parametrize("mmap", [True, False])
def test_a_saved_set_loads_as_it_was(tmp_path, types, mmap):
    graphs = random_graphs(12, types=types)
    whole = as_set(graphs, name=[f"é{i}" for i in range(12)])
    for number, (graph_set, expected) in enumerate([(whole, graphs), (whole[::-3], graphs[::-3]), (whole[:0], [])]):
        graph_set.save(tmp_path / str(number))
        loaded = gb.GraphSet.load(tmp_path / str(number), mmap=mmap, verify=True)
        check_holds(loaded.batch(), expected)
        assert (loaded.levels, loaded.batch().name) == (graph_set.levels, graph_set.batch().name)


def test_a_mapped_set_can_be_saved_over_itself(tmp_path):
    graphs = random_graphs(12)
    as_set(graphs).save(tmp_path)
    mapped = gb.GraphSet.load(tmp_path)
    mapped[:4].save(tmp_path)
    check_holds(mapped.batch(), graphs)
    check_holds(gb.GraphSet.load(tmp_path).batch(), graphs[:4])


def test_a_folder_of_version_1_still_loads():
    batch = gb.GraphSet.load(SAMPLE, verify=True).batch([1, 0])
    assert plain([batch.x, batch.edge_index, batch.edge_attr, batch.y]) == [
        [3, 4, 5, 1, 2],
        [[0, 1, 3], [1, 2, 4]],
        [7, 8, 6],
        [1.5, 0.5],
    ]
    assert batch.name == ["second", "first"]


def test_a_failed_save_keeps_the_old_set(tmp_path):
    old = as_set(random_graphs(3))
    old.save(tmp_path)
    with pytest.raises(TypeError, match="'source' cannot be saved"):
        gb.GraphSet.from_arrays([1, 1], source=[object(), object()]).save(tmp_path)
    assert_same(gb.GraphSet.load(tmp_path, verify=True).batch(), old.batch())


@pytest.mark.parametrize(("array", "message"), [("edges", "outside that graph"), ("offsets-0", "damaged")])
def test_altered_arrays_raise_and_do_not_crash(tmp_path, array, message):
    gb.GraphSet.from_arrays([2, 3], [1, 2], [[0, 0, 1], [1, 1, 2]], x=torch.ones(5)).save(tmp_path)
    (path,) = tmp_path.glob(f"*/*{array}*.npy")
    stored = np.load(path, "r+")
    stored[1] = 10**9
    stored.flush()
    with pytest.raises(ValueError, match=message):
        gb.GraphSet.load(tmp_path).batch()
