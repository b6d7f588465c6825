"""What preprocessing writes, when it runs, and what it leaves if it is stopped."""

import errno
import itertools
import json
import os
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import gbpipes as gb
from gbpipes.datasets import ondisk_convert, ondisk_preprocess, ondisk_sources
from tests.datasets import ondisk_samples as samples
from tests.datasets.ondisk_samples import array, snapshot, summary, write


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    samples.untyped(tmp_path / "set")
    return tmp_path / "set"


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args[0]) or function(*args))
    return calls


@pytest.fixture
def rebuilds(monkeypatch):
    """Preprocesses, and says whether that did any work."""
    runs = record_calls(monkeypatch, ondisk_preprocess, "convert")

    def preprocess(*args, **options):
        before = len(runs)
        gb.preprocess_ondisk_dataset(*args, **options)
        return len(runs) > before

    return preprocess


def num_edges(folder, **options):
    return gb.OnDiskDataset(folder, **options).load().graph.num_edges


def test_the_new_yaml_is_the_old_one_pointed_into_preprocessed(folder):
    expected, sources = samples.untyped(folder), snapshot(folder)
    path = gb.preprocess_ondisk_dataset(str(folder))
    assert path == str(folder / "preprocessed" / "metadata.yaml")
    del expected["graph"]
    columns = [c for task in expected["tasks"] for key in task if key.endswith("_set") for c in task[key][0]["data"]]
    for entry in expected["feature_data"] + columns:
        entry.update(format="numpy", path="preprocessed/" + entry["path"].replace(".pt", ".npy"))
        assert np.load(folder / entry["path"], mmap_mode="r").offset == 4096
    expected["graph_topology"] = {"type": "FusedCSCSamplingGraph", "path": "preprocessed/fused_csc_sampling_graph.pt"}
    assert yaml.safe_load(Path(path).read_text()) == {**expected, "include_original_edge_id": False}
    assert sources.items() < snapshot(folder).items()


def test_the_graph_is_a_saved_folder_that_torch_load_finds_until_it_moves(folder):
    gb.preprocess_ondisk_dataset(folder)
    stem = "preprocessed/fused_csc_sampling_graph"
    assert gb.load_graph(folder / stem, verify=True).num_edges == 4
    assert torch.load(folder / f"{stem}.pt", weights_only=False).num_edges == 4
    copy = shutil.copytree(folder, folder.with_name("copy"))
    samples.edge_file(folder, "edges/all.csv", [(0, 1)])
    assert (num_edges(folder), num_edges(copy)) == (1, 4)
    with pytest.raises(ValueError, match="moved or changed"):
        torch.load(copy / f"{stem}.pt", weights_only=False)


def test_awkward_paths_stay_inside_and_apart(folder, tmp_path, monkeypatch):  # T26
    monkeypatch.setattr(ondisk_convert, "_CHUNK_BYTES", 8)
    paths = ["opt.pt", "opt.npy", str(tmp_path / "far.npy"), "../up/far.npy", "fused_csc_sampling_graph.pt"]
    data = samples.untyped(folder)
    values = [np.asfortranarray(np.arange(6).reshape(3, 2) + i) for i in range(len(paths))]
    values[-1] = torch.ones(3, 2).bfloat16()
    data["feature_data"] = [array(folder, path, v, domain="node", name=path) for path, v in zip(paths, values)]
    data["feature_data"].append(array(folder, "set/test-labels.npy", [1], domain="graph", name="also a column"))
    write(folder, data)
    outside = snapshot(tmp_path)
    dataset = gb.OnDiskDataset(folder).load()
    assert [dataset.feature.read("node", None, path).tolist() for path in paths] == [v.tolist() for v in values]
    assert dataset.yaml_data["feature_data"][0]["path"] == "preprocessed/opt.npy"
    assert (dataset.feature.size("graph", None, "also a column"), dataset.tasks[0].test_set[:][1].shape) == ((1,), (1,))
    assert {name: f for name, f in snapshot(tmp_path).items() if not name.startswith("set/preprocessed/")} == outside


def test_it_runs_again_exactly_when_something_that_matters_has_changed(folder, rebuilds, monkeypatch):  # T26
    assert [rebuilds(folder), rebuilds(folder), rebuilds(folder, force_preprocess=True)] == [True, False, True]
    (folder / "notes.txt").write_text("no part of the dataset")
    os.utime(folder / "edges/all.csv", (1, 1))
    folder = folder.rename(folder.with_name("moved"))
    monkeypatch.chdir(folder.parent)
    assert not rebuilds(folder) and not rebuilds("./moved/")
    for option in ({"include_original_edge_id": True}, {"auto_cast_to_optimal_dtype": False}):
        assert not rebuilds(folder, force_preprocess=False, **option)
        assert [rebuilds(folder, **option), rebuilds(folder, **option), rebuilds(folder)] == [True, False, True]
    samples.edge_file(folder, "edges/all.csv", samples.EDGES[::-1])
    os.utime(folder / "edges/all.csv", (1, 1))
    assert [rebuilds(folder, force_preprocess=False), rebuilds(folder), rebuilds(folder)] == [False, True, False]
    (folder / "metadata.yaml").write_text((folder / "metadata.yaml").read_text().replace("three", "other"))
    assert gb.OnDiskDataset(folder).load().dataset_name == "other"


def test_a_large_file_is_read_again_only_after_its_time_has_changed(folder, rebuilds, monkeypatch):  # T26
    large = folder / "data/x.npy"
    np.save(large, np.zeros((3, 50_000)))
    rebuilds(folder)
    hashed, files = record_calls(monkeypatch, ondisk_sources, "file_digest"), snapshot(folder / "preprocessed")
    assert not rebuilds(folder) and hashed.count(large) == 0
    os.utime(large, (1, 1))
    assert not rebuilds(folder) and not rebuilds(folder) and hashed.count(large) == 1
    assert snapshot(folder / "preprocessed") == files
    np.save(large, np.ones((3, 50_000)))
    assert rebuilds(folder)


def test_missing_sources_cost_nothing(folder):
    gb.preprocess_ondisk_dataset(folder)
    (folder / "edges/all.csv").unlink()
    with pytest.raises(FileNotFoundError, match="edges/all.csv.*force_preprocess=False"):
        gb.OnDiskDataset(folder)
    (folder / "metadata.yaml").unlink()
    with pytest.raises(RuntimeError, match="metadata.yaml"):
        gb.OnDiskDataset(folder, force_preprocess=True)
    assert num_edges(folder) == 4


def test_a_source_inside_preprocessed_is_not_deleted(folder):
    gb.preprocess_ondisk_dataset(folder)
    data = samples.untyped(folder)
    data["feature_data"][0]["path"] = "preprocessed/data/x.npy"
    write(folder, data)
    with pytest.raises(ValueError, match="which preprocessing replaces"):
        gb.OnDiskDataset(folder)


def test_a_full_disk_leaves_the_old_result(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    gb.preprocess_ondisk_dataset(folder)
    files = snapshot(folder)
    monkeypatch.setattr(ondisk_convert, "write_rows", full)
    with pytest.raises(OSError, match="No space left on device. Nothing was changed") as caught:
        gb.preprocess_ondisk_dataset(folder, force_preprocess=True)
    assert (caught.value.errno, snapshot(folder)) == (errno.ENOSPC, files)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_run_killed_at_any_step_leaves_the_old_or_the_new_and_the_next_is_clean(tmp_path):
    old = tmp_path / "old"
    data = samples.untyped(old)
    data["graph"]["edges"] = [samples.edge_file(old, "e.npy", samples.EDGES)]
    write(old, data)
    before = summary(gb.OnDiskDataset(old).load())
    samples.edge_file(old, "e.npy", [(0, 1)])
    np.save(old / "data/x.npy", np.ones((3, 1)))
    after = summary(gb.OnDiskDataset(shutil.copytree(old, tmp_path / "new")).load())

    def die_at(step):
        steps = itertools.count()
        events = "os.mkdir", "os.rename", "os.rmdir"  # replacing counts as renaming
        sys.addaudithook(lambda event, _: event in events and next(steps) == step and os._exit(9))

    outcomes = []
    for step in itertools.count():
        folder = shutil.copytree(old, tmp_path / str(step))
        if (child := os.fork()) == 0:
            try:
                die_at(step)
                gb.preprocess_ondisk_dataset(folder)
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1] != 0
        outcomes.append([before, after].index(summary(gb.OnDiskDataset(folder, force_preprocess=False).load())))
        assert summary(gb.OnDiskDataset(folder).load()) == after
        assert snapshot(folder).keys() == snapshot(tmp_path / "new").keys()
        if not killed:
            break
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 5 and outcomes.count(1) > 1


def test_of_several_at_once_only_one_does_the_work(folder, monkeypatch):
    runs = record_calls(monkeypatch, ondisk_preprocess, "convert")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(num_edges, [folder] * 4)) == [4] * 4
    assert len(runs) == 1


def test_opening_what_is_up_to_date_writes_nothing(folder):
    gb.preprocess_ondisk_dataset(folder)
    os.utime(folder, (1, 1))
    assert num_edges(folder) == 4 and folder.stat().st_mtime == 1


def test_a_rebuild_that_windows_refuses_is_explained(folder, monkeypatch):
    def in_use(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    gb.preprocess_ondisk_dataset(folder)
    files = snapshot(folder)
    monkeypatch.setattr(ondisk_preprocess, "convert", lambda *_: monkeypatch.setattr(os, "rename", in_use) or {})
    with pytest.raises(PermissionError, match="while its files are open.*force_preprocess=False"):
        gb.preprocess_ondisk_dataset(folder, force_preprocess=True)
    assert snapshot(folder) == files


@pytest.fixture
def on_disk(folder):
    """A dataset whose one feature stays on disk, preprocessed long ago."""
    data = samples.untyped(folder)
    data["feature_data"] = [array(folder, "x.npy", np.zeros(3, "f4"), domain="node", name="x", in_memory=False)]
    write(folder, data)
    gb.preprocess_ondisk_dataset(folder)
    for path in folder.rglob("*"):
        os.utime(path, (1, 1))
    return data


def x_of(folder, **options):
    return gb.OnDiskDataset(folder, **options).load().feature["node", None, "x"]


def cause_rebuild(folder, data, cause):
    """Returns the options for the next open."""
    if cause == "edges":
        samples.edge_file(folder, "edges/all.csv", [(0, 1)])
    elif cause == "feature":
        np.save(folder / "x.npy", np.zeros((3, 1), "f4"))
    elif cause == "renamed":
        write(folder, {**data, "feature_data": [{**data["feature_data"][0], "name": "y"}]})
    elif cause == "copied":
        for path in folder.rglob("*"):
            os.utime(path, (2, 2) if path.suffix == ".npy" else (3, 3))
    options = {"force": {"force_preprocess": True}, "edges": {}, "feature": {}, "renamed": {}}
    return options.get(cause, {"include_original_edge_id": True})


CAUSES = ["option", "force", "edges", "feature", "renamed", "copied"]


@pytest.mark.parametrize("cause", CAUSES)
def test_a_rebuild_warns_of_updates_and_keeps_their_file(folder, on_disk, cause):
    x_of(folder).update(torch.ones(1, 1), torch.tensor([0]))
    options = cause_rebuild(folder, on_disk, cause)
    with warnings.catch_warnings(), pytest.raises(gb.GBWarning):
        warnings.simplefilter("error", gb.GBWarning)
        gb.OnDiskDataset(folder, **options)
    assert x_of(folder, force_preprocess=False).read().tolist() == [[1], [0], [0]]
    with pytest.warns(gb.GBWarning, match="updates made to preprocessed.x.npy.*moved to .*preprocessed.updated"):
        gb.OnDiskDataset(folder, **options)
    assert np.load(folder / "preprocessed/x.npy").tolist() == [[0], [0], [0]]
    assert np.load(folder / "preprocessed.updated/x.npy").tolist() == [[1], [0], [0]]


@pytest.mark.filterwarnings("error::gbpipes.GBWarning")
@pytest.mark.parametrize("cause", CAUSES)
def test_a_rebuild_without_updates_is_silent(folder, on_disk, cause):
    gb.OnDiskDataset(folder, **cause_rebuild(folder, on_disk, cause))
    np.save(folder / "x.npy", np.ones(3, "f4"))
    gb.OnDiskDataset(folder)
    assert not (folder / "preprocessed.updated").exists()


def test_updates_in_graphbolts_folder_are_warned_of_and_stay(folder, on_disk):
    (folder / "preprocessed/gbpipes_sources.json").unlink()
    x_of(folder, force_preprocess=False).update(torch.ones(1, 1), torch.tensor([0]))
    with pytest.warns(gb.GBWarning, match="stay where they are"):
        assert x_of(folder, force_preprocess=True).read().tolist() == [[0], [0], [0]]
    assert np.load(folder / "preprocessed/x.npy").tolist() == [[1], [0], [0]]


def test_preprocessed_may_be_a_link_to_another_disk(folder, tmp_path):
    (tmp_path / "big").mkdir()
    (folder / "preprocessed").symlink_to(tmp_path / "big")
    assert num_edges(folder) == num_edges(folder, force_preprocess=True) == 4
    assert (folder / "preprocessed").is_symlink() and (tmp_path / "big/metadata.yaml").exists()


def test_a_newer_format_is_refused(folder):
    gb.preprocess_ondisk_dataset(folder)
    (folder / "preprocessed/gbpipes_sources.json").write_text(json.dumps({"version": 2}))
    for force in (None, False):
        with pytest.raises(ValueError, match="version 2.*Upgrade"):
            gb.OnDiskDataset(folder, force_preprocess=force)
    assert num_edges(folder, force_preprocess=True) == 4


def test_long_work_shows_progress(folder, capsys, monkeypatch):
    samples.show_progress_at_once(monkeypatch)
    gb.preprocess_ondisk_dataset(folder)
    assert "Preprocessing set: 100%" in capsys.readouterr().err
