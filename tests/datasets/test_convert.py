"""Conversion gives what reading gives, and leaves the old dataset whole when it fails."""

import errno
import itertools
import os
import signal
import sys

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.datasets import array_dataset, external_sort
from gbpipes.datasets.readers import joining, numbering, streams
from tests.datasets.files import parts_of, write
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::gbpipes.GBWarning")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 500)
    monkeypatch.setattr(numbering, "_FEWEST_PENDING", 50)
    monkeypatch.setattr(external_sort, "BUCKET_EDGES", 23)
    monkeypatch.setattr(joining, "_BLOCK_BYTES", 40)


def random_file(folder, name, rng, spelling, count):
    """Edges with a hub that is larger than a bucket."""
    ends = np.where(rng.random((count, 2)) < 0.3, 7, rng.integers(40, size=(count, 2)))
    rows = "".join(f"{spelling.format(s)},{spelling.format(d)},{i / 4},{i}\n" for i, (s, d) in enumerate(ends))
    return write(folder, "src,dst,weight,time\n" + rows, name)


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize(("spelling", "relabel"), [("{}", None), ("{}0", True), ("né{}", None)])
def test_the_graph_is_that_of_read_edges(tmp_path, small_chunks, undirected, typed, spelling, relabel):
    rng = np.random.default_rng(0)
    files = [random_file(tmp_path, f"{count}.csv", rng, spelling, count) for count in (200, 0, 90)]
    paths = dict(zip(("u:likes:i", "i:none:i", "u:follows:u"), files)) if typed else files
    expected = gb.read_edges(paths, undirected=undirected, relabel=relabel)
    dataset = gb.convert_files(paths, tmp_path / "out", undirected=undirected, relabel=relabel)
    assert_same(parts_of(dataset.graph), parts_of(expected.graph))
    assert dataset.node_names == expected.node_names


def test_a_dataset_feeds_a_pipe(tmp_path, small_chunks, monkeypatch):
    monkeypatch.setattr(array_dataset, "_ON_DISK_FROM", 300)
    rng = np.random.default_rng(0)
    table = "id,a,b,label\n" + "".join(f"n{i},{i},{-i},{'' if i == 7 else i % 3}\n" for i in rng.permutation(41))
    edges, nodes = random_file(tmp_path, "e.csv", rng, "n{}", 300), write(tmp_path, table, "n.csv")
    dataset = gb.convert_files(edges, tmp_path / "out", nodes=nodes, split=(0.5, 0.25, 0.25))
    task = dataset.tasks[0]
    assert isinstance(dataset.feature["node", None, "feat"], gb.DiskBasedFeature)
    assert [len(task.train_set), len(task.validation_set), len(task.test_set)] == [20, 10, 10]
    assert dataset.graph.num_nodes == 41 and "Kept 1 node that no edge has." in dataset.notes
    for batch in (
        gb.ItemSampler(task.train_set, 8).sample_neighbor(dataset.graph, [3]).fetch_feature(dataset.feature, ["feat"])
    ):
        numbers = torch.tensor([int(name[1:]) for name in dataset.node_names[batch.input_nodes]])
        assert torch.equal(batch.node_features["feat"], torch.stack([numbers, -numbers], 1).float())
        assert torch.equal(batch.labels, numbers[: len(batch.seeds)] % 3)


def test_a_table_about_other_nodes_is_refused(tmp_path):
    edges, nodes = write(tmp_path, "src,dst\nann,bo\n"), write(tmp_path, "id,x\nA,1\nB,2\n", "n.csv")
    with pytest.raises(ValueError, match="No row of.*n.csv"):
        gb.convert_files(edges, tmp_path / "out", nodes=nodes)
    assert not (tmp_path / "out").exists()


def on_file_call(number, action):
    """A profile function that acts just before the numbered call that could change a file."""
    calls = itertools.count()

    def watch(frame, event, function):
        changing = event == "c_call" and function.__name__ in ("mkdir", "write", "fsync", "replace", "unlink", "rmdir")
        if changing and next(calls) == number:
            action()

    return watch


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def convert_until_the_disk_fills(number, convert):
    reached = []
    sys.setprofile(on_file_call(number, lambda: reached.append(True) or fill_disk()))
    try:
        convert()
    except OSError as error:
        assert error.errno == errno.ENOSPC
    finally:
        sys.setprofile(None)
    return bool(reached)


def convert_until_killed(number, convert):
    child = os.fork()
    if child == 0:
        try:
            sys.setprofile(on_file_call(number, lambda: os.kill(os.getpid(), signal.SIGKILL)))
            convert()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("interrupted", [convert_until_the_disk_fills, convert_until_killed])
def test_stopping_at_any_point_leaves_a_whole_dataset_and_a_clean_next_run(tmp_path, interrupted):
    old, new, out = tmp_path / "old.npy", tmp_path / "new.npy", tmp_path / "out"
    np.save(old, [[0, 1, 2], [1, 2, 0]])
    np.save(new, [[0, 1, 2, 3], [1, 2, 3, 0]])
    gb.convert_files(old, out, progress=False)
    seen = []
    for number in itertools.count():
        if not interrupted(number, lambda: gb.convert_files(new, out, progress=False)):
            break
        seen.append(gb.load_dataset(out, verify=True).graph.num_edges)
        assert gb.convert_files(old, out, progress=False).graph.num_edges == 3
        assert len(os.listdir(out)) == 2 and len(list(out.glob("*/*"))) == 3
    del seen[:2]  # making a folder that exists does not fail, for the writer or for its lock
    assert seen == sorted(seen) and seen.count(3) > 20 and seen[-1] == 4


def test_a_write_that_the_system_refuses_leaves_nothing_behind(tmp_path):
    resource = pytest.importorskip("resource")
    out = tmp_path / "out"
    gb.convert_files(write(tmp_path, "0,1\n"), out)
    before, large, limits = (
        sorted(out.rglob("*")),
        write(tmp_path, "0,1\n" * 600_000),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            gb.convert_files(large, out, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(out.rglob("*")) == before and gb.load_graph(out, verify=True).num_edges == 1


def test_a_split_without_labels_is_announced(tmp_path):
    edges, nodes = write(tmp_path, "src,dst\n0,1\n"), write(tmp_path, "id,x,y\n0,1,0\n1,2,1\n", "nodes.csv")
    with pytest.warns(gb.GBWarning, match="Nothing was split"):
        gb.convert_files(edges, tmp_path / "out", nodes=nodes, split=(0.5, 0, 0.5))
    dataset = gb.convert_files(edges, tmp_path / "out", nodes={"path": nodes, "label": "y"}, split=(0.5, 0, 0.5))
    assert len(dataset.tasks[0].test_set) == 1 and not any("Nothing was split" in note for note in dataset.notes)


def test_a_name_for_features_needs_features(tmp_path):
    edges, nodes = write(tmp_path, "src,dst\n0,1\n"), write(tmp_path, "id,label\n0,a\n1,b\n", "n.csv")
    with pytest.raises(ValueError, match="name is 'topic', but .* gives no features"):
        gb.convert_files(edges, tmp_path / "out", nodes={"path": nodes, "name": "topic"})
