"""Datasets that the real GraphBolt wrote. Set GBPIPES_GB21 and GBPIPES_GB23 to Pythons that have DGL 2.1 and 2.3."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import gbpipes as gb
from tests.datasets import ondisk_samples as samples
from tests.datasets.ondisk_samples import snapshot, summary

both_kinds = pytest.mark.parametrize("make", [samples.untyped, samples.typed])


class Peer:
    def __init__(self, process, seeds):
        self.process, self.seeds = process, seeds

    def open(self, path, **options):
        print(json.dumps({"path": str(path), **options}), file=self.process.stdin, flush=True)
        return json.loads(next(line for line in self.process.stdout if line.startswith("answer "))[7:])


@pytest.fixture(scope="module", params=[("GBPIPES_GB21", "seed_nodes"), ("GBPIPES_GB23", "seeds")], ids=lambda p: p[0])
def peer(request):
    variable, seeds = request.param
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to a Python that has this GraphBolt")
    command = [os.environ[variable], "-m", "tests.differential.dataset_peer"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as process:
        yield Peer(process, seeds)


def ours(path, **options):
    return summary(gb.OnDiskDataset(path, **options).load())


@both_kinds
@pytest.mark.parametrize("edge_ids", [False, True])
@pytest.mark.parametrize("auto_cast", [False, True])
def test_we_read_what_it_wrote_and_write_the_same(peer, make, edge_ids, auto_cast, tmp_path):
    folder, options = tmp_path / "set", {"include_original_edge_id": edge_ids, "auto_cast_to_optimal_dtype": auto_cast}
    make(folder, peer.seeds, edge_features=edge_ids)
    theirs, files = peer.open(folder, **options), snapshot(folder)
    assert ours(folder, **options) == theirs
    assert snapshot(folder) == files
    assert peer.open(folder, **options) == theirs
    assert snapshot(folder) == files, "GraphBolt saw a change, and preprocessed again"

    moved = shutil.copytree(folder, tmp_path / "elsewhere")
    assert gb.preprocess_ondisk_dataset(moved, **options) == str(moved / "preprocessed" / "metadata.yaml")
    shutil.copytree(folder / "preprocessed", tmp_path / "bare" / "preprocessed")
    assert ours(tmp_path / "bare", **options) == theirs

    assert ours(folder, force_preprocess=True, **options) == theirs
    assert files.items() < snapshot(folder).items()
    assert peer.open(folder, force_preprocess=False, **options) == theirs


@both_kinds
@pytest.mark.filterwarnings("ignore:This dataset has edge features")
@pytest.mark.parametrize(("data", "warning"), [("edge_attributes", "wrong edges"), ("edge_features", "be matched")])
def test_its_edge_data_are_set_right_and_its_files_stay(peer, make, data, warning, tmp_path):  # T2, T9
    for name in ("theirs", "ours"):
        make(tmp_path / name, peer.seeds, **{data: True})
    theirs, files = peer.open(tmp_path / "theirs"), snapshot(tmp_path / "theirs")
    assert ours(tmp_path / "theirs") == ours(tmp_path / "ours") != theirs
    assert snapshot(tmp_path / "theirs") == files
    (tmp_path / "theirs" / "metadata.yaml").unlink()
    with pytest.warns(gb.GBWarning, match=warning):
        assert ours(tmp_path / "theirs") == theirs


def test_changed_sources_are_noticed_and_its_files_stay(peer, tmp_path):
    samples.untyped(tmp_path, peer.seeds)
    peer.open(tmp_path)
    samples.edge_file(tmp_path, "edges/all.csv", samples.EDGES[:2])
    files = snapshot(tmp_path)
    assert gb.OnDiskDataset(tmp_path).load().graph.num_edges == 2
    assert files.items() < snapshot(tmp_path).items()


def test_it_can_still_open_a_dataset_that_we_preprocessed(peer, tmp_path):
    samples.typed(tmp_path, peer.seeds)
    first = ours(tmp_path)
    assert peer.open(tmp_path) == first == ours(tmp_path)
