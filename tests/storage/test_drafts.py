"""Several writers at once, with and without locks that work, and what Windows forbids."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import pytest

import gbpipes as gb
from gbpipes.datasets import ondisk_preprocess
from gbpipes.storage import drafts, folder
from gbpipes.storage.folder import read_folder, write_folder
from tests.datasets import ondisk_samples as samples


@pytest.fixture(params=["ignored", "refused"])
def no_locks(request, monkeypatch):
    """As on a network file system."""

    def flock(*_):
        if request.param == "refused":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)


def test_writers_take_turns_and_leave_no_file(tmp_path):
    counter = tmp_path / "count"
    counter.write_text("0")

    def add_one(_):
        with drafts.locked(counter):
            counter.write_text(str(int(counter.read_text()) + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(200)))
    assert (counter.read_text(), os.listdir(tmp_path)) == ("200", ["count"])


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be deleted there")
def test_a_writer_that_is_leaving_does_not_undo_the_lock_of_the_next(tmp_path, monkeypatch):
    place, unlink = tmp_path / "x", Path.unlink
    second, third = (filelock.FileLock(drafts.lock_file(place), timeout=0) for _ in range(2))

    def unlink_and_let_in(path):
        monkeypatch.setattr(Path, "unlink", unlink)
        unlink(path)
        second.acquire()

    with drafts.locked(place):
        monkeypatch.setattr(Path, "unlink", unlink_and_let_in)
    with pytest.raises(filelock.Timeout):
        third.acquire()
    second.release()


def test_only_abandoned_drafts_are_removed(tmp_path):
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    host, place = drafts._host(), tmp_path / "x"
    with drafts.new_draft(place) as own:
        live = [f".x.draft-{host}-{os.getppid()}-a", f".x.draft-other-{ended.pid}-a", ".x.draft-other-1-busy"]
        dead = [f".x.draft-{host}-{ended.pid}-a", f".x.draft-{host}-{os.getpid()}-a", ".x.draft-other-1-b", ".x.draft"]
        for name in live + dead:
            (tmp_path / name).mkdir()
        (tmp_path / live[2] / "growing").touch()
        for name in (live[2], dead[2]):
            os.utime(tmp_path / name, (1, 1))
        drafts.remove_abandoned_drafts(place)
        assert sorted(os.listdir(tmp_path)) == sorted([own.name, *live])


@pytest.mark.parametrize("force", [None, True])
def test_a_second_preprocessing_in_the_middle_of_the_first_harms_neither(tmp_path, monkeypatch, no_locks, force):
    samples.untyped(tmp_path / "set")
    expected = samples.summary(gb.OnDiskDataset(shutil.copytree(tmp_path / "set", tmp_path / "alone")).load())
    convert, seen = ondisk_preprocess.convert, []

    def open_it():
        seen.append(samples.summary(gb.OnDiskDataset(tmp_path / "set", force_preprocess=force).load()))

    def interrupted(*args):
        monkeypatch.setattr(ondisk_preprocess, "convert", convert)
        data = convert(*args)
        (other := threading.Thread(target=open_it)).start()
        other.join()
        return data

    monkeypatch.setattr(ondisk_preprocess, "convert", interrupted)
    open_it()
    assert seen == [expected, expected]
    assert samples.snapshot(tmp_path / "set").keys() == samples.snapshot(tmp_path / "alone").keys()


def test_a_second_save_in_the_middle_of_the_first_harms_neither(tmp_path, no_locks):
    def save(value, meanwhile):
        with write_folder(tmp_path, "graph", 1) as writer:
            writer.add("a", np.array([value]))
            meanwhile()
        assert read_folder(tmp_path, {"graph": 1}, verify=True).arrays["a"].tolist() == [value]

    with ThreadPoolExecutor(1) as pool:
        save(1, lambda: pool.submit(save, 2, lambda: None).result())
    assert sorted(os.listdir(tmp_path)) == ["gbpipes-arrays-2", "gbpipes.json"]


def test_a_save_that_is_about_to_finish_keeps_its_arrays(tmp_path, monkeypatch, no_locks):
    def overtaken(path):
        monkeypatch.setattr(folder, "sync_folder", sync)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(gb.from_edges(([0], [1])).save, tmp_path).result()

    sync = folder.sync_folder
    monkeypatch.setattr(folder, "sync_folder", overtaken)
    gb.from_edges(([0, 1], [1, 0])).save(tmp_path)
    assert gb.load_graph(tmp_path, verify=True).num_edges == 2 and len(os.listdir(tmp_path)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_mapped_file_is_deleted_or_moved(tmp_path, monkeypatch):
    """Windows allows neither."""
    offences = []

    def watch(function):
        def watched(path, *args, **options):
            maps = Path("/proc/self/maps").read_text()
            if os.path.isabs(path) and (f"{path}\n" in maps or f"{path}/" in maps):
                offences.append(path)
            return function(path, *args, **options)

        return watched

    for module, name in (os, "unlink"), (os, "rename"), (os, "replace"), (shutil, "rmtree"), (Path, "unlink"):
        monkeypatch.setattr(module, name, watch(getattr(module, name)))
    files = {"e.csv": "a,b\nb,c\n", "x.csv": "id,x\na,0.5\nb,1.5\nc,2.5\n", "y.csv": "id,y\nc,3.5\nb,4.5\na,5.5\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    nodes = [tmp_path / "x.csv", tmp_path / "y.csv"]
    dataset = gb.convert_files(tmp_path / "e.csv", tmp_path / "out", nodes=nodes, header=False, progress=False)
    assert dataset.feature.read("node", None, "y").tolist() == [[5.5], [4.5], [3.5]]
    samples.untyped(tmp_path / "set")
    for _ in range(2):
        gb.preprocess_ondisk_dataset(tmp_path / "set", force_preprocess=True)
    assert offences == []
