import functools
import gzip
import hashlib
import http.server
import shutil
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import gbpipes as gb

SHA1 = hashlib.sha1(b"rows").hexdigest()


@pytest.fixture
def url(tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "data.bin").write_bytes(b"rows")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/data.bin"
        server.shutdown()


def test_download(url):
    assert gb.download(url) == "data.bin" and gb.check_sha1("data.bin", SHA1)
    assert gb.download(url, "new/x", log=False, verify_ssl=False, retries=0) == str(Path("new/x"))
    assert gb.download(url, "new") == str(Path("new/data.bin"))
    Path("new/x").write_bytes(b"mine")
    assert Path(gb.download(url, "new/x", overwrite=False)).read_bytes() == b"mine"
    assert Path(gb.download(url, "new/x", overwrite=False, sha1_hash=SHA1)).read_bytes() == b"rows"
    with pytest.raises(ValueError, match="does not have the SHA-1 00"):
        gb.download(url, "new/y", sha1_hash="00")
    with pytest.raises(ConnectionError, match="404"):
        gb.download(url + "x", "new/y")
    assert sorted(path.name for path in Path("new").iterdir()) == ["data.bin", "x"]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "gz"])
def test_extract_archive(tmp_path, kind):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a").write_bytes(b"rows")
    (archive := tmp_path / "a.gz").write_bytes(gzip.compress(b"rows"))
    if kind != "gz":
        archive = shutil.make_archive(str(tmp_path / "a"), kind, tmp_path / "in")
    gb.extract_archive(archive, tmp_path / "out")
    for overwrite, expected in [(False, b"mine"), (True, b"rows")]:
        (tmp_path / "out" / "a").write_bytes(b"mine")
        gb.extract_archive(archive, tmp_path / "out", overwrite)
        assert (tmp_path / "out" / "a").read_bytes() == expected


def test_an_archive_stays_in_its_folder(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../escaped"))
    with pytest.raises(ValueError, match="stay in their folder"):
        gb.extract_archive(tmp_path / "a.tar", tmp_path / "out")
    assert not (tmp_path / "escaped").exists()


def test_read_edges(tmp_path):
    np.save(tmp_path / "e.npy", np.array([[0, 1, 2], [3, 4, 5]]))
    np.save(tmp_path / "rows.npy", np.zeros((3, 2), int))
    (tmp_path / "e.csv").write_text("0,3\n1,4\n2,5\n")
    for form, name in [("numpy", "e.npy"), ("csv", "e.csv")]:
        assert [ends.tolist() for ends in gb.internal.read_edges(tmp_path, form, name)] == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ValueError, match=r"shape \(3, 2\)"):
        gb.internal.read_edges(tmp_path, "numpy", "rows.npy")


def test_small_helpers():
    nested = {"a": [1, (2, 3)], "b": "xy"}
    assert gb.recursive_apply(nested, lambda leaf, times: leaf * times, 2) == {"a": [2, (4, 6)], "b": "xyxy"}
    assert gb.recursive_apply_reduce_all(nested, bool) and not gb.recursive_apply_reduce_all(nested, isinstance, int)
    assert [gb.is_listlike(value) for value in ([], (), "a", torch.ones(1))] == [True, True, False, False]
    assert gb.is_wsl("5.15.1-microsoft-standard-WSL2") and not gb.is_wsl("6.1.0-amd64")
    assert gb.built_with_cuda() == (torch.version.cuda is not None)
    assert gb.gb_warning_format("careful", gb.GBWarning, "a.py", 1) == "GraphBolt Warning: careful\n"
    assert gb.gb_warning_format("careful", UserWarning, "a.py", 1) == "a.py:1: UserWarning: careful\n"
    holder = type("Holder", (), {"a": 1, "b": property(lambda self: 2), "c": lambda self: 3})()
    assert (gb.get_attributes(holder), gb.get_nonproperty_attributes(holder)) == (["a", "b"], ["a"])
    assert {"H", "shape"} <= set(gb.get_attributes(torch.zeros(2)))
