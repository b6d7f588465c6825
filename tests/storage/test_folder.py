"""Saved graphs and datasets."""

import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.datasets.files import parts_of
from tests.support import assert_same, plain, random_graph, random_typed_graph, small_graph, small_typed_graph

SAMPLES = Path(__file__).parents[1] / "datasets" / "samples"


def with_odd_attributes():
    graph = small_graph()
    graph.node_attributes = {"../a b": torch.rand(5, 2, 3).bfloat16(), "../A b": torch.rand(5) > 0.5}
    graph.edge_attributes = {"é": torch.arange(12.0)[::2], "none": torch.zeros(6, 0), "t": torch.rand(2, 6).T}
    return graph


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(
    "make", [random_graph, random_typed_graph, small_typed_graph, with_odd_attributes, lambda: random_graph(3, 0)]
)
def test_a_graph_comes_back_as_it_was(tmp_path, make, mmap):
    graph = make()
    graph.save(tmp_path / "new" / "graph")
    assert_same(parts_of(gb.load_graph(tmp_path / "new" / "graph", mmap=mmap, verify=True)), parts_of(graph))


def test_the_files_are_plain_arrays_that_a_graph_never_changes(tmp_path):
    small_graph().save(tmp_path)
    gb.load_graph(tmp_path).indices.zero_()
    manifest = json.loads((tmp_path / "gbpipes.json").read_text())
    path = tmp_path / manifest["folder"] / manifest["arrays"]["indices"]["file"]
    assert np.load(path, allow_pickle=False).tolist() == [3, 1, 4, 0, 4, 2]


def test_saving_again_spares_open_graphs_and_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    small_graph().save(tmp_path)
    old = gb.load_graph(tmp_path)
    old.save(tmp_path)
    random_graph().save(tmp_path)
    assert_same(parts_of(old), parts_of(small_graph()))
    assert sorted(os.listdir(tmp_path)) == ["gbpipes-arrays-3", "gbpipes.json", "notes.txt"]


def test_readers_and_writers_at_once_see_whole_graphs(tmp_path):
    graphs = [random_graph(10, count) for count in (20, 30)]
    graphs[0].save(tmp_path)
    writers = [threading.Thread(target=lambda g=g: [g.save(tmp_path) for _ in range(10)]) for g in graphs]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert gb.load_graph(tmp_path, verify=True).num_edges in (20, 30)
    assert len(os.listdir(tmp_path)) == 2


def test_a_read_only_folder_opens_and_is_not_written_to(tmp_path):
    random_graph().save(tmp_path)
    paths = [tmp_path, *tmp_path.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = [path.stat().st_mtime_ns for path in paths]
    assert gb.load_graph(tmp_path, verify=True).num_edges == 1500
    assert [path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.rglob("*"))] == before
    for path in paths:
        path.chmod(0o755)


def test_any_file_that_is_cut_missing_or_altered_is_named(tmp_path):
    folder = shutil.copytree(SAMPLES / "dataset-1", tmp_path / "data")
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        altered = whole.replace(b"cat", b"cow") if path.suffix == ".json" else whole[:-1] + bytes([whole[-1] ^ 1])
        for contents, verify in (whole[:-1], False), (b"", False), (b"x" + whole[1:], False), (altered, True):
            path.write_bytes(contents)
            with pytest.raises(ValueError, match=f"{path.name} is damaged"):
                gb.load_dataset(folder, verify=verify)
        path.unlink()
        with pytest.raises((ValueError, FileNotFoundError), match=path.name):
            gb.load_graph(folder)
        path.write_bytes(whole)


def test_a_newer_format_is_refused(tmp_path):
    small_graph().save(tmp_path)
    manifest = tmp_path / "gbpipes.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 3}))
    with pytest.raises(ValueError, match="gbpipes.json has version 3.*Upgrade"):
        gb.load_graph(tmp_path)


def test_altered_ids_cannot_crash_a_sampler(tmp_path):
    small_graph().save(tmp_path)
    path = next(tmp_path.glob("*/*-indices.npy"))
    path.write_bytes(path.read_bytes()[:-8] + (2**40).to_bytes(8, "little"))
    with pytest.raises((ValueError, IndexError)):
        list(gb.ItemSampler(gb.ItemSet(5, names="seeds"), 5).sample_neighbor(gb.load_graph(tmp_path), [-1]))


def test_a_graph_does_not_replace_a_dataset_or_a_file(tmp_path):
    folder = shutil.copytree(SAMPLES / "dataset-1", tmp_path / "data")
    for path, message in (folder, "holds a dataset"), (folder / "gbpipes.json", "is a file"):
        with pytest.raises(OSError, match=message):
            small_graph().save(path)
    gb.load_dataset(folder, verify=True)


def test_version_1_of_a_graph_still_opens():
    expected = small_typed_graph(edge_attributes={"weight": torch.arange(6.0)})
    assert_same(parts_of(gb.load_graph(SAMPLES / "graph-1", verify=True)), parts_of(expected))


@pytest.mark.parametrize("saved_again", [False, True])
def test_version_1_of_a_dataset_still_opens(tmp_path, saved_again):
    dataset = gb.load_dataset(SAMPLES / "dataset-1", verify=True)
    if saved_again:
        dataset.save(tmp_path)
        dataset = gb.load_dataset(tmp_path, mmap=False)
    assert (dataset.dataset_name, dataset.node_names) == ("pets", ["ann", "bo", "cy"])
    assert plain([dataset.graph.csc_indptr, dataset.graph.indices]) == [[0, 0, 1, 2], [0, 1]]
    features = {key[2]: plain(dataset.feature.read(*key)) for key in dataset.feature.keys()}  # noqa: SIM118
    assert features == {"feat": [[1], [2], [3]], "label": [0, 1, 0], "words": [[0, 1], [1, 1], [0, 0]]}
    (task,) = dataset.tasks
    assert task.metadata == {"name": "node_classification", "num_classes": 2, "classes": ["cat", "dog"]}
    items = [plain(items[0]) for items in (task.train_set, task.validation_set, task.test_set)]
    assert sorted(items) == [[0, 0], [1, 1], [2, 0]] and task.train_set.names == ("seeds", "labels")


def test_metadata_is_saved_as_json_or_refused(tmp_path):
    def save(**metadata):
        gb.ArrayDataset(small_graph(), tasks=[gb.OnDiskTask(metadata, None, None, None)]).save(tmp_path)

    save(num_classes=torch.tensor([0, 2]).max() + 1)
    with pytest.raises(TypeError, match="Metadata is saved as JSON, but holds a set"):
        save(classes={"cat"})
    assert gb.load_dataset(tmp_path).tasks[0].metadata == {"num_classes": 3}


def test_names_must_be_those_of_the_graph():
    with pytest.raises(ValueError, match="3 names for the 5 nodes"):
        gb.ArrayDataset(small_graph(), node_names=gb.load_dataset(SAMPLES / "dataset-1").node_names)
    for build in (gb.NodeNames, lambda names: gb.ArrayDataset(small_graph(), node_names=names)):
        with pytest.raises(TypeError, match="read_edges"):
            build(list("abcde"))
