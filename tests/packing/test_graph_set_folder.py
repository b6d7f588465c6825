import json
import pickle
import tracemalloc
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.packing import graph_set_folder
from tests.packing.small_graphs import TYPED, UNTYPED, as_set, check_holds, random_graphs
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


@pytest.mark.parametrize(
    ("objects", "version"),
    [
        ([{"a": [1, None]}, {"dict": "b"}], 1),
        ([{1: "a", "1": "b"}, {None: {2.5: [], True: {}}}], 2),
        ([("C", "O"), {"tuple": {(1, 2): ("N",)}}], 2),
    ],
)
def test_objects_come_back_as_they_were(tmp_path, objects, version):
    gb.GraphSet.from_arrays([1, 1], graph_attributes={"about": objects, "more": [{"k": 1}, {}]}).save(tmp_path)
    batch = gb.GraphSet.load(tmp_path).batch()
    assert (batch.about, batch.more) == (objects, [{"k": 1}, {}])
    assert json.loads((tmp_path / "gbpipes.json").read_text())["version"] == version


@pytest.mark.parametrize("types", [UNTYPED, TYPED])
def test_a_subset_is_saved_in_blocks(tmp_path, monkeypatch, types):
    monkeypatch.setattr(graph_set_folder, "_BLOCK_BYTES", 64)
    graphs, chosen = random_graphs(30, types=types), [*range(29, 0, -2), 3, 4, 5]
    as_set(graphs)[chosen].save(tmp_path)
    check_holds(gb.GraphSet.load(tmp_path, verify=True).batch(), [graphs[i] for i in chosen])


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_mapped_set_stays_mapped_when_it_is_wrapped_saved_or_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(graph_set_folder, "_BLOCK_BYTES", 1 << 16)
    np.save(tmp_path / "x.npy", np.arange(2_000_000, dtype=np.float32).reshape(-1, 200))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    counts, edges = np.full(100, 100), (np.full(100, 2000), np.ones((2, 200_000), np.int32))
    whole = gb.GraphSet.from_arrays(counts, *edges, x=x)
    assert peak_bytes(lambda: gb.GraphSet.from_arrays(counts, x=x)) < x.nbytes / 8
    whole[:].save(tmp_path / "all")
    subset = gb.GraphSet.load(tmp_path / "all")[90:0:-1]
    assert peak_bytes(lambda: subset.save(tmp_path / "part")) < x.nbytes / 8
    message = ForkingPickler.dumps(subset)
    assert len(message) < 20_000 and b"rebuild_storage" not in bytes(message)
    for copy in (pickle.loads(message), pickle.loads(pickle.dumps(subset)), gb.GraphSet.load(tmp_path / "part")):
        assert_same(copy.batch([0, 7]), subset.batch([0, 7]))
