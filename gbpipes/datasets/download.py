"""Fetching a zip archive over HTTP, and unpacking it safely."""

from __future__ import annotations

import hashlib
import http.client
import re
import shutil
import ssl
import stat
import urllib.error
import urllib.request
import zipfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from urllib3 import HTTPResponse, Retry
from urllib3.exceptions import InvalidHeader, MaxRetryError

from gbpipes.core.progress import Progress
from gbpipes.datasets.ondisk_sources import file_digest
from gbpipes.storage.folder import BadFileError

_BLOCK = 1 << 20
_TIMEOUT = 60  # seconds of silence
_LONGEST_WAIT = 600  # seconds that a server may ask for
_BUSY = (408, 429, *range(500, 600))
# Tries in a row that bring no new byte. They are 0, 2, 4, 8 and 16 seconds apart, unless the server says otherwise.
_RETRY = Retry(total=5, other=2, backoff_factor=1)


class DownloadError(ConnectionError, RuntimeError):
    """A file could not be fetched."""


class Options(NamedTuple):
    """How to fetch a file."""

    retries: int | None = None
    verify_ssl: bool = True
    show_progress: bool = True


def download(url: str, path: Path, by_hand: Path, options: Options = Options()) -> None:  # noqa: B008
    """Fetch ``url`` to ``path``, going on from where this or an earlier call was cut off.

    An error advises saving the file as ``by_hand``.
    """
    partial, tag = path.with_suffix(".part"), path.with_suffix(".tag")
    patience = _RETRY if options.retries is None else _RETRY.new(total=options.retries)
    furthest, retry = _size(partial), patience
    while True:
        try:
            _fetch_rest(url, partial, tag, options)
            break
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            if _size(partial) > furthest:
                furthest, retry = _size(partial), patience
            elif (later := _wait(retry, error)) is not None:
                retry = later
            else:
                raise DownloadError(
                    f"{url} could not be fetched ({error}). Try again, which goes on from where this stopped, "
                    f"or fetch it by other means and save it as {by_hand}."
                ) from error
    partial.replace(path)
    tag.unlink(missing_ok=True)


def _wait(retry: Retry, error: Exception) -> Retry | None:
    """Wait until the next try is due, and return the tries that are left, or ``None`` to give up."""
    reply = None
    if isinstance(error, urllib.error.HTTPError):
        if error.code not in _BUSY:
            return None
        reply = HTTPResponse(status=error.code, headers=dict(error.headers))
        try:
            if (retry.get_retry_after(reply) or 0) > _LONGEST_WAIT:
                return None
        except InvalidHeader:
            del reply.headers["Retry-After"]
    try:
        retry = retry.increment("GET", response=reply, error=error if reply is None else None)
    except MaxRetryError:
        return None
    retry.sleep(reply)
    return retry


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch_rest(url: str, partial: Path, tag: Path, options: Options) -> None:
    """Make one request, and raise unless ``partial`` is then whole.

    ``tag`` holds the ETag or date of the version in ``partial``. If that has changed, the server sends the whole file.
    """
    have = _size(partial) if _size(tag) else 0
    headers = {"Range": f"bytes={have}-", "If-Range": tag.read_text()} if have else {}
    context = None
    if not options.verify_ssl:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT, context=context)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code != 416:
            raise
        stated = error.headers.get("Content-Range")
        if have and (stated == f"bytes */{have}" if stated else zipfile.is_zipfile(partial)):
            return
        partial.unlink(missing_ok=True)
        raise ConnectionError("the file is shorter than the part that was fetched before") from error
    with reply:
        is_part, length = reply.status == 206, reply.headers.get("Content-Length", "")
        if is_part:
            part = re.fullmatch(rf"bytes {have}-\d+/(\d+|\*)", reply.headers.get("Content-Range", "").strip())
            if part is None:
                partial.unlink(missing_ok=True)
                raise ConnectionError("the server sent another part than the one asked for")
            length = part[1]
        if not (is_part and have):
            have, version = 0, reply.headers.get("ETag", "W/")
            partial.write_bytes(b"")
            tag.write_text(reply.headers.get("Last-Modified", "") if version.startswith("W/") else version)
        total = int(length) if length.strip().isdecimal() else None
        label = f"Downloading {url.rpartition('/')[2]}"
        with open(partial, "ab") as file, Progress(label, total or 0, "B", options.show_progress) as bar:
            bar.add(have)
            while block := reply.read(_BLOCK):
                file.write(block)
                bar.add(len(block))
    # A part may hold less than was asked for. If its total is unknown, only a 416 shows the end.
    if is_part if total is None else _size(partial) != total:
        raise ConnectionError(f"the reply ended after {_size(partial):,} bytes" + (f" of {total:,}" if total else ""))


def check_sha256(path: Path, expected: str) -> None:
    """Raise unless the file has this SHA-256."""
    with Progress(f"Checking {path.name}", _size(path), "B", True) as bar:
        found = file_digest(path, hashlib.sha256(), bar)
    if found != expected.lower():
        raise BadFileError(f"{path} has the SHA-256 {found}, not {expected}.")


def unpack(path: Path, folder: Path) -> None:
    """Unpack a zip archive of plain files into the empty ``folder``, checking each against its CRC."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            for member in members:
                name = PureWindowsPath(member.filename)  # which knows both kinds of slash, and drives
                if name.anchor or ".." in name.parts or stat.S_ISLNK(member.external_attr >> 16):
                    raise BadFileError(f"{path} holds {member.filename!r}, which is a link or leaves its folder.")
            total, free = sum(member.file_size for member in members), shutil.disk_usage(folder).free
            if total > free:
                raise OSError(f"{path} unpacks to {total:,} bytes, but its disk has room for {free:,}.")
            with Progress(f"Unpacking {path.name.removesuffix('.fetched')}", total, "B", True) as bar:
                for member in members:
                    target = folder.joinpath(*PureWindowsPath(member.filename).parts)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as packed, open(target, "wb") as file:
                        while block := packed.read(_BLOCK):
                            file.write(block)
                            bar.add(len(block))
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise BadFileError(f"{path} is not a whole zip archive ({error}).") from error
