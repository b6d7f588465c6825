"""Graph files, and folders that GraphBolt preprocessed.

GraphBolt 2.1.0 and 2.3.0 wrote the files in graphbolt_graphs, from ``untyped()`` and ``typed(edge_attributes=True)``
of ondisk_samples.
"""

import json
import os
import random
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import gbpipes as gb
from gbpipes.graph.fused import csc_of
from tests.datasets import ondisk_samples as samples
from tests.datasets.ondisk_samples import snapshot, summary
from tests.support import assert_same, plain, small_typed_graph

UNTYPED, TYPED = (Path(__file__).parent / "graphbolt_graphs" / name for name in ("untyped-2.1.pt", "typed-2.3.pt"))


def graph_at(path, folder):
    topology = {"type": "FusedCSCSamplingGraph", "path": str(path)}
    samples.write(folder, {"graph_topology": topology}, "preprocessed/metadata.yaml")
    return gb.OnDiskDataset(folder).load().graph


def as_if_by_graphbolt(folder, graph_file):
    """Give a dataset the ``preprocessed`` that GraphBolt would have, and return what it should hold."""
    expected = summary(gb.OnDiskDataset(folder).load())
    shutil.rmtree(folder / "preprocessed/fused_csc_sampling_graph")
    (folder / "preprocessed/gbpipes_sources.json").unlink()
    shutil.copy(graph_file, folder / "preprocessed/fused_csc_sampling_graph.pt")
    digests = {f"../where/it/was/{name}": facts[0] for name, facts in snapshot(folder).items()}
    (folder / "preprocessed/dataset_hash_value.txt").write_text(json.dumps(digests))
    return expected


def test_graphbolts_files_are_read_without_dgl(tmp_path):
    untyped, typed = graph_at(UNTYPED, tmp_path), graph_at(TYPED, tmp_path)
    assert plain(list(csc_of(untyped).parts[:8])) == [
        [0, 1, 3, 4],
        [1, 2, 0, 0],
        *[None] * 4,
        {"born": [5, 6, 7]},
        None,
    ]
    assert (typed.num_nodes, typed.indices.tolist()) == ({"item": 3, "user": 2}, [3, 4, 4, 0, 2, 3])
    assert typed.num_edges == {name: len(pairs) for name, pairs in samples.TYPED_EDGES.items()}


def test_our_graph_is_read_from_torch_save_or_from_its_folder(tmp_path):
    both = torch.arange(12.0).view(6, 2)
    graph = small_typed_graph(edge_attributes={"a": both[:, 0], "b": both[:, 1].bool(), "c": both[:, :0]})
    torch.save(graph, tmp_path / "graph.pt")
    graph.save(tmp_path / "folder")
    for name in ("graph.pt", "folder"):
        assert_same(csc_of(graph_at(name, tmp_path)).parts._asdict(), csc_of(graph).parts._asdict())


def test_nothing_that_a_file_names_is_run(tmp_path):  # T27
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Trap(), tmp_path / "graph.pt")
    with pytest.raises(ValueError, match=r"graph.pt .* names \w+.mkdir, which .* was not run"):
        graph_at("graph.pt", tmp_path)
    assert not (tmp_path / "ran").exists()


def rewritten(path, change):
    with zipfile.ZipFile(UNTYPED) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)))
    return path


def test_damaged_and_newer_files_are_named(tmp_path):
    path = tmp_path / "graph.pt"
    assert graph_at(rewritten(path, bytes), tmp_path).num_edges == 4
    indices, version = torch.tensor([1, 2, 0, 0]).int().numpy().tobytes(), (6199).to_bytes(8, "little")
    for old, new, message in [
        (version, (6200).to_bytes(8, "little"), "version 6200"),
        (indices, indices[:8], "8 bytes for 4 values"),
        (indices, b"\x09" + indices[1:], "indices holds 9"),
    ]:
        with pytest.raises(ValueError, match=f"graph.pt.*{message}"):
            graph_at(rewritten(path, lambda data, old=old, new=new: new if data == old else data), tmp_path)
    for size in (0, 100, UNTYPED.stat().st_size - 30):
        path.write_bytes(UNTYPED.read_bytes()[:size])
        with pytest.raises(ValueError, match="graph.pt is not a whole graph file"):
            graph_at(path, tmp_path)
    torch.save(torch.zeros(2), path)
    with pytest.raises(ValueError, match="it holds a Tensor"):
        graph_at(path, tmp_path)


def test_a_flipped_bit_gives_an_error_that_names_the_file_or_changes_nothing(tmp_path):
    rng, whole, refused = random.Random(0), csc_of(graph_at(TYPED, tmp_path)).parts._asdict(), 0
    for _ in range(200):
        data = bytearray(TYPED.read_bytes())
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        (tmp_path / "graph.pt").write_bytes(data)
        try:
            graph = graph_at("graph.pt", tmp_path)
        except ValueError as error:
            refused += "graph.pt" in str(error)
        else:
            assert_same(csc_of(graph).parts._asdict(), whole)
    assert refused > 50


def test_graphbolts_folder_is_used_as_it_is_and_never_changed(tmp_path):
    samples.untyped(tmp_path)
    expected, files = as_if_by_graphbolt(tmp_path, UNTYPED), snapshot(tmp_path)
    assert summary(gb.OnDiskDataset(tmp_path).load()) == expected
    assert snapshot(tmp_path) == files

    for options in ({"include_original_edge_id": True}, {"auto_cast_to_optimal_dtype": False}):
        assert gb.preprocess_ondisk_dataset(tmp_path, **options) == str(tmp_path / "preprocessed/gbpipes/metadata.yaml")
        assert files.items() < snapshot(tmp_path).items()
        shutil.rmtree(tmp_path / "preprocessed/gbpipes")
    samples.edge_file(tmp_path, "edges/all.csv", [(0, 1)])
    counts = [gb.OnDiskDataset(tmp_path, force_preprocess=f).load().graph.num_edges for f in (False, None, False)]
    assert counts == [4, 1, 1]


def test_graphbolts_misplaced_edge_attributes_are_set_right_or_warned_of(tmp_path):  # T2
    samples.typed(tmp_path, edge_attributes=True)
    expected, files = as_if_by_graphbolt(tmp_path, TYPED), snapshot(tmp_path)
    assert summary(gb.OnDiskDataset(tmp_path).load()) == expected
    assert snapshot(tmp_path) == files
    shutil.rmtree(tmp_path / "edges")
    with pytest.warns(gb.GBWarning, match=r"\['e'\] are on the wrong edges"):
        gb.OnDiskDataset(tmp_path, force_preprocess=False).load()


@pytest.mark.filterwarnings("ignore:This dataset has edge features")
def test_the_edge_ids_that_graphbolt_dropped_are_restored_or_warned_of(tmp_path):  # T9
    samples.untyped(tmp_path, edge_features=True)
    as_if_by_graphbolt(tmp_path, UNTYPED)
    assert plain(gb.OnDiskDataset(tmp_path).load().graph.edge_attributes) == {gb.ORIGINAL_EDGE_ID: [2, 0, 3, 1]}
    (tmp_path / "metadata.yaml").unlink()
    with pytest.warns(gb.GBWarning, match="no original edge IDs"):
        dataset = gb.OnDiskDataset(tmp_path).load()
    pipe = gb.ItemSampler(dataset.all_nodes_set, 3).sample_neighbor(dataset.graph, [-1])
    with pytest.raises(ValueError, match="which edge is which"):
        list(pipe.fetch_feature(dataset.feature, edge_feature_keys=["e"]))
