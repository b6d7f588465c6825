"""Version 1 of each stored format still opens. Never write these samples again: add one for a new version.

Folders of arrays, fixed sizes and a loader's state have theirs beside their other tests.
"""

import hashlib
import json
import os
import shutil
import struct
import uuid
from pathlib import Path

import pytest
import torch

import gbpipes as gb
from tests.datasets import ondisk_samples as samples
from tests.support import plain

SAMPLES = Path(__file__).parent / "samples"
COLUMNS = [[0, 1, 3, 4], [1, 2, 0, 0], {gb.ORIGINAL_EDGE_ID: [2, 0, 3, 1]}]


def columns_of(graph):
    return plain([graph.csc_indptr, graph.indices, graph.edge_attributes])


@pytest.mark.parametrize("force", [None, False])
def test_a_preprocessed_dataset_opens_without_being_rebuilt(tmp_path, force):
    folder = shutil.copytree(SAMPLES / "ondisk-1", tmp_path / "data")
    files = samples.snapshot(folder)
    dataset = gb.OnDiskDataset(folder, include_original_edge_id=True, force_preprocess=force).load()
    assert samples.snapshot(folder) == files
    assert (dataset.dataset_name, columns_of(dataset.graph)) == ("three", COLUMNS)
    feature, (task,) = dataset.feature["node", None, "x"], dataset.tasks
    assert (feature.read().tolist(), feature.metadata()) == ([[0.5], [1.5], [2.5]], {"unit": "m"})
    assert (task.metadata, task.train_set.names, task.train_set[:].tolist()) == (
        {"name": "classify"},
        ("seeds",),
        [2, 0],
    )


def test_the_function_that_a_stored_link_names_keeps_its_name(monkeypatch):
    monkeypatch.chdir(SAMPLES / "ondisk-1")  # the sample's link is relative
    path = Path("preprocessed/fused_csc_sampling_graph.pt")
    assert b"gbpipes.datasets.ondisk_graph\n_follow_link\n" in path.read_bytes()
    assert columns_of(torch.load(path, weights_only=False)) == COLUMNS


def test_a_pickled_graph(tmp_path):
    topology = {"type": "FusedCSCSamplingGraph", "path": str(SAMPLES / "graph-1.pt")}
    samples.write(tmp_path, {"graph_topology": topology}, "preprocessed/metadata.yaml")
    for graph in (torch.load(SAMPLES / "graph-1.pt", weights_only=False), gb.OnDiskDataset(tmp_path).load().graph):
        assert (graph.num_nodes, graph.num_edges) == ({"a": 2, "b": 1}, {"a:r:b": 2})
        assert columns_of(graph) == [[0, 0, 0, 2], [1, 0], {gb.ORIGINAL_EDGE_ID: [0, 1], "w": [0.5, 1.5]}]
    with pytest.raises(ValueError, match="format 3. Upgrade"):
        graph.__setstate__({"version": 3})


def test_remembered_checksums_are_believed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(SAMPLES / "ondisk-1", tmp_path / "data").resolve()
    (folder / "edges.csv").write_text("0,1\n" * (1 << 19))  # large, and so not read if it is remembered
    facts = [1 << 21, (folder / "edges.csv").stat().st_mtime_ns, "581ee5f52becc43a259831df8fe39331"]
    memo = tmp_path / "cache/gbpipes/checksums-1" / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.json"
    memo.parent.mkdir(parents=True)
    memo.write_text(json.dumps({"version": 1, "options": {}, "files": {"edges.csv": facts}}))
    assert columns_of(gb.OnDiskDataset(folder, include_original_edge_id=True).load().graph) == COLUMNS


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs shared memory as files")
def test_a_graph_in_shared_memory():
    description = (
        b'{"csc_indptr": [64, "int32", [4]], "indices": [128, "int32", [4]], "node_type_offset": null, '
        b'"type_per_edge": null, "node_type_to_id": null, "edge_type_to_id": null, "node_attributes": null, '
        b'"edge_attributes": {"_ORIGINAL_EDGE_ID": [192, "int64", [4]]}, "edge_order_lost": false}'
    )
    arrays = struct.pack("<4i48x4i48x4q32x", 0, 1, 3, 4, 1, 2, 0, 0, 2, 0, 3, 1)
    name = f"test-{uuid.uuid4().hex}"
    path = Path("/dev/shm", f"gb.{name}")

    def load(version):
        path.write_bytes(
            b"gbpipes\0" + struct.pack("<Q16xQQ16x", version, 256, 256 + len(description)) + arrays + description
        )
        return gb.load_from_shared_memory(name)

    try:
        assert columns_of(load(1)) == COLUMNS
        with pytest.raises(ValueError, match="format 3"):
            load(3)
    finally:
        path.unlink(missing_ok=True)


def test_limits_for_small_graphs():
    stored = """{"version": 1, "num_nodes": {"a": 5}, "num_edges": {"a:r:a": 6}, "num_graphs": 3,
        "node_pad_value": 1.5, "pad_graph_defaults": {"name": ""}, "pad_values": [[["a", "x"], 2]]}"""
    assert gb.FixedSizeOptions.from_dict(json.loads(stored)) == gb.FixedSizeOptions(
        {"a": 5}, {("a", "r", "a"): 6}, 3, 1.5, pad_graph_defaults={"name": ""}, pad_values={("a", "x"): 2}
    )
