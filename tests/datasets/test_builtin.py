"""Downloads, from a server of our own on the loopback interface."""

import hashlib
import http.server
import io
import shutil
import threading
import zipfile

import pytest

import gbpipes as gb
from tests.datasets import ondisk_samples as samples


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        tag = f'"{hashlib.md5(server.archive).hexdigest()}"'
        resumed = server.ranges and self.headers["If-Range"] == tag
        start = int(self.headers["Range"][6:-1]) if resumed else 0
        server.requests.append((self.path, start))
        if self.path != "/cora-seeds.zip" or start >= len(server.archive):
            return self.send_error(416 if start else 404)
        self.send_response(206 if resumed else 200)
        self.send_header("ETag", tag)
        self.send_header("Content-Length", len(server.archive) - start)
        if resumed:
            self.send_header("Content-Range", f"bytes {start}-{len(server.archive) - 1}/{len(server.archive)}")
        self.end_headers()
        return self.wfile.write(server.archive[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


def zipped(folder, extra=None):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, f"cora-seeds/{path.relative_to(folder)}")
        if extra is not None:
            archive.writestr(extra, "x")
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """``cuts`` has the number of bytes after which each coming reply breaks off."""
    samples.untyped(tmp_path / "source")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.archive, server.ranges, server.cuts, server.requests = zipped(tmp_path / "source"), True, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(gb.BuiltinDataset, "_base_url", server.url)
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def root(tmp_path):
    return tmp_path / "deep" / "root"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def opens(root, **options):
    return gb.BuiltinDataset("cora", root, **options).load().graph.num_edges == 4 and names_in(root) == ["cora-seeds"]


def test_a_dataset_is_downloaded_once_with_progress(server, root, capsys, monkeypatch):
    samples.show_progress_at_once(monkeypatch)
    assert opens(root) and opens(root)
    assert server.requests == [("/cora-seeds.zip", 0)]
    shown = capsys.readouterr().err
    assert "Downloading cora-seeds.zip: 100%" in shown and "Unpacking cora-seeds.zip: 100%" in shown


def test_whichever_folder_exists_is_used_and_seeds_comes_first(server, root):  # C17
    samples.untyped(root / "mine", "seed_nodes")
    assert gb.BuiltinDataset("mine", root).load().all_nodes_set.names == ("seed_nodes",)
    samples.untyped(root / "mine-seeds")
    for name in ("mine", "mine-seeds"):
        assert gb.BuiltinDataset(name, root).load().all_nodes_set.names == ("seeds",)
    samples.edge_file(root / "mine-seeds", "edges/all.csv", [])
    assert gb.BuiltinDataset("mine", root).load().graph.num_edges == 4
    with pytest.raises(RuntimeError, match="'other' is none of cora, "):
        gb.BuiltinDataset("other", root)
    assert server.requests == []


@pytest.mark.parametrize(("ranges", "starts"), [(True, [0, 500, 500, 1200]), (False, [0, 0, 0, 0])])
def test_a_broken_connection_is_taken_up_again(server, root, ranges, starts):
    server.ranges, server.cuts = ranges, [500, 0, 700]
    assert opens(root)
    assert [start for _, start in server.requests] == starts


@pytest.mark.parametrize(("change", "start"), [(None, 500), ("new version", 0), ("too long", 0)])
def test_a_later_call_resumes_unless_the_file_is_another(server, root, tmp_path, change, start):
    server.cuts = [500, 0, 0, 0]
    with pytest.raises(ConnectionError, match="Try again"):
        gb.BuiltinDataset("cora", root)
    assert not (root / "cora-seeds").exists()
    if change == "new version":
        (tmp_path / "source" / "a.txt").write_text("first in the archive")
        server.archive = zipped(tmp_path / "source")
    if change == "too long":
        (root / "cora-seeds.zip.part").write_bytes(bytes(10**5))
    assert opens(root)
    assert server.requests[-1][1] == start


def test_a_mirror_and_a_missing_file(server, root):
    with pytest.raises(RuntimeError, match="mirror/cora-seeds.zip could not be fetched.*404"):
        gb.BuiltinDataset("cora", root, base_url=server.url + "mirror")
    assert (len(server.requests), names_in(root)) == (1, [])


def test_a_checksum_is_enforced(server, root):  # T27
    with pytest.raises(ValueError, match="has the SHA-256 .*Delete it"):
        gb.BuiltinDataset("cora", root, sha256="0" * 64)
    (root / "cora-seeds.zip").unlink()
    assert opens(root, sha256=hashlib.sha256(server.archive).hexdigest().upper())


def test_an_archive_that_is_there_is_unpacked_and_kept(server, root):
    root.mkdir(parents=True)
    (root / "cora-seeds.zip").write_bytes(server.archive)
    gb.BuiltinDataset("cora", root)
    assert (names_in(root), server.requests) == (["cora-seeds", "cora-seeds.zip"], [])


@pytest.mark.parametrize("member", ["../escaped", "cora-seeds/../../escaped", "..\\escaped", "absolute", "link"])
def test_an_archive_cannot_write_outside_its_folder(server, root, tmp_path, member):
    info = zipfile.ZipInfo(str(tmp_path / "escaped") if member == "absolute" else member)
    info.external_attr = (0o120777 if member == "link" else 0o100644) << 16
    server.archive = zipped(tmp_path / "source", info)
    with pytest.raises(ValueError, match="is a link or leaves its folder"):
        gb.BuiltinDataset("cora", root)
    assert (list(tmp_path.rglob("escaped")), names_in(root)) == ([], ["cora-seeds.zip"])


@pytest.mark.parametrize("spoil", [lambda data: b"<html>Sign in</html>", lambda data: data.replace(b"2,1\n", b"2,2\n")])
def test_a_damaged_archive_leaves_no_dataset(server, root, spoil):
    server.archive = spoil(server.archive)
    with pytest.raises(ValueError, match="not a whole zip archive"):
        gb.BuiltinDataset("cora", root)
    assert names_in(root) == ["cora-seeds.zip"]


def test_an_archive_too_large_for_the_disk_is_not_unpacked(root, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="has room for 100"):
        gb.BuiltinDataset("cora", root)


@pytest.mark.parametrize(
    "options",
    [
        *({"name": name} for name in (None, "", 3)),
        *({"root": root} for root in (None, "", 3)),
        *({"base_url": url} for url in ("", 3, "mirror", "http://")),
        *({"sha256": digest} for digest in ("", True, "0" * 32, "g" * 64, bytes(32))),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_before_any_download(server, root, options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} must be"):
        gb.BuiltinDataset(**{"name": "cora", "root": root, **options})
    assert server.requests == [] and not root.exists()


def test_a_mirror_may_be_a_folder_but_root_may_not_be_a_file(server, root, tmp_path):
    (tmp_path / "cora-seeds.zip").write_bytes(server.archive)
    assert opens(root, base_url=tmp_path.as_uri())
    with pytest.raises(NotADirectoryError, match="root must be a folder"):
        gb.BuiltinDataset("cora", tmp_path / "cora-seeds.zip")
    assert server.requests == []
