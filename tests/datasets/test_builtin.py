"""Downloads, from a server of our own on the loopback interface."""

import hashlib
import http.server
import io
import shutil
import threading
import time
import urllib.request
import zipfile

import pytest

import gbpipes as gb
from gbpipes.datasets import builtin
from tests.datasets import ondisk_samples as samples


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        tag = f'"{hashlib.md5(server.archive).hexdigest()}"'
        resumed = server.ranges and self.headers["If-Range"] == tag
        start = int(self.headers["Range"][6:-1]) if resumed else 0
        server.requests.append((self.path, start))
        if server.refusals:
            return self.refuse(*server.refusals.pop(0))
        size = len(server.archive)
        if self.path != "/cora-seeds.zip":
            return self.send_error(404)
        if start >= size:
            return self.refuse(416, {"Content-Range": f"bytes */{size}"} if server.states_size else {})
        body = server.archive[start:][: server.most if resumed else None]
        self.send_response(206 if resumed else 200)
        self.send_header("ETag", tag)
        self.send_header("Content-Length", len(body))
        if resumed:
            total = size if server.states_size else "*"
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{total}")
        self.end_headers()
        return self.wfile.write(body[: server.cuts.pop(0) if server.cuts else None])

    def refuse(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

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
    """``cuts`` has the number of bytes after which each coming reply breaks off, and ``most`` limits a 206.

    ``refusals`` has the status and headers of the coming replies, and ``waits`` the seconds that the client slept.
    """
    samples.untyped(tmp_path / "source")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.archive, server.ranges, server.cuts, server.requests = zipped(tmp_path / "source"), True, [], []
        server.most, server.states_size, server.refusals, server.waits = None, True, [], []
        monkeypatch.setattr(time, "sleep", server.waits.append)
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


@pytest.mark.parametrize("status", [408, 429, 500, 503])
def test_a_busy_server_is_asked_again_after_longer_and_longer_waits(server, root, status):
    server.refusals = [(status, {})] * 6
    with pytest.raises(ConnectionError, match=f"{status}.*save it as .*cora-seeds.zip.$"):
        gb.BuiltinDataset("cora", root)
    assert server.waits == [2, 4, 8, 16]
    server.refusals = [(status, {})] * 5
    assert opens(root)


def test_a_server_may_say_how_long_to_wait(server, root):
    server.refusals = [(429, {"Retry-After": "7"}), (503, {"Retry-After": "soon"}), (503, {"Retry-After": "86400"})]
    with pytest.raises(ConnectionError, match="503"):
        gb.BuiltinDataset("cora", root)
    assert (server.waits, len(server.requests)) == ([7, 2], 3)


@pytest.mark.parametrize("states_size", [True, False])
def test_short_parts_are_followed_to_the_end(server, root, states_size):
    server.cuts, server.most, server.states_size = [500], 100, states_size
    assert opens(root) and not server.waits
    starts = [0, *range(500, len(server.archive), 100), *[len(server.archive)] * (not states_size)]
    assert [start for _, start in server.requests] == starts


@pytest.mark.parametrize("states_size", [True, False])
def test_a_finished_part_is_not_fetched_again(server, root, states_size):
    server.cuts, server.states_size = [500, 0, 0, 0], states_size
    with pytest.raises(ConnectionError):
        gb.BuiltinDataset("cora", root)
    (root / "cora-seeds.zip.part").write_bytes(server.archive)
    assert opens(root) and server.requests[4:] == [("/cora-seeds.zip", len(server.archive))]


@pytest.mark.parametrize(
    ("name", "large"),
    [("ogbn-mag", False), ("igb-hom-small", False), ("igb-hom", True), ("ogbn-papers100M-seeds", True)],
)
def test_large_datasets_are_asked_of_the_host_that_dgl_uses_for_them(server, root, monkeypatch, name, large):
    def record(request, **_):
        raise LookupError(request.full_url)

    def asked(**options):
        with pytest.raises(LookupError) as caught:
            gb.BuiltinDataset(name, root, **options)
        return caught.value.args[0].split("/")[2]

    monkeypatch.setattr(urllib.request, "urlopen", record)
    assert asked() == f"127.0.0.1:{server.server_port}"
    monkeypatch.setattr(gb.BuiltinDataset, "_base_url", builtin._URL)
    assert asked() == ("dgl-data.s3-accelerate.amazonaws.com" if large else "data.dgl.ai")
    assert asked(base_url=server.url) == f"127.0.0.1:{server.server_port}"


def test_a_mirror_and_a_missing_file(server, root):
    with pytest.raises(RuntimeError, match="mirror/cora-seeds.zip could not be fetched.*404"):
        gb.BuiltinDataset("cora", root, base_url=server.url + "mirror")
    assert (len(server.requests), names_in(root)) == (1, [])


def test_a_checksum_is_enforced(server, root):  # T27
    with pytest.raises(ValueError, match="has the SHA-256 .*was deleted"):
        gb.BuiltinDataset("cora", root, sha256="0" * 64)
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
    assert (list(tmp_path.rglob("escaped")), names_in(root)) == ([], [])


@pytest.mark.parametrize("spoil", [lambda data: b"<html>Sign in</html>", lambda data: data.replace(b"2,1\n", b"2,2\n")])
def test_a_damaged_archive_leaves_no_dataset(server, root, spoil):
    whole, server.archive = server.archive, spoil(server.archive)
    with pytest.raises(ValueError, match="not a whole zip archive"):
        gb.BuiltinDataset("cora", root)
    assert names_in(root) == []
    (root / "cora-seeds.zip").write_bytes(server.archive)
    with pytest.raises(ValueError, match="not a whole zip archive.*Delete it"):
        gb.BuiltinDataset("cora", root)
    (root / "cora-seeds.zip").unlink()  # the user's own was kept
    server.archive = whole
    assert opens(root)


def test_an_archive_too_large_for_the_disk_is_not_unpacked_nor_fetched_again(server, root, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="has room for 100"):
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        gb.BuiltinDataset("cora", root)
    assert opens(root) and len(server.requests) == 1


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
