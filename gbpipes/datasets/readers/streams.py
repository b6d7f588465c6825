"""From a file, however it is compressed and encoded, to blocks of whole lines in UTF-8."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from gbpipes.core.errors import BadValueError
from gbpipes.datasets.notes import Notes, listed
from gbpipes.storage.folder import BadFileError

Advance: TypeAlias = Callable[[float], object]
"""A progress callback, which takes the fraction of a file that has been read so far."""

BLOCK_BYTES = 4 << 20
_LONGEST_LINE = 256 << 20

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": lambda raw: gzip.GzipFile(fileobj=raw),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"\x28\xb5\x2f\xfd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
    rb"\x04\x22\x4d\x18": lambda raw: pa.CompressedInputStream(raw, "lz4"),
}
_WIDE_ENCODINGS = {
    rb"\xff\xfe\x00\x00|\x00\x00\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"([^\x00]\x00){3}": "utf-16-le",
    rb"(\x00[^\x00]){3}": "utf-16-be",
}
_NOT_TEXT = (b"\x00", b"\x1e", b"\x1f")  # the last two stand in for line breaks and delimiters while splitting


class Block(NamedTuple):
    """Lines that each end with a line feed."""

    first_line: int
    num_lines: int
    data: bytes


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[tuple[Any, Callable[[], float]]]:
    """The file's contents as a stream, and a function for the share of it read. The name's suffix is ignored."""
    with open(path, "rb") as raw, contextlib.ExitStack() as stack:
        head, size = raw.read(16), max(1, path.stat().st_size)
        raw.seek(0)
        try:
            stream: Any = raw
            if head.startswith(b"PK\x03\x04"):
                stream = stack.enter_context(_only_member(path, zipfile.ZipFile(raw)))
            for magic, decompressor in _DECOMPRESSORS.items():
                if re.match(magic, head):
                    stream = stack.enter_context(decompressor(raw))
            yield stream, lambda: raw.tell() / size
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if getattr(error, "errno", None) is not None:
                raise
            raise BadFileError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from None


def _only_member(path: Path, archive: zipfile.ZipFile) -> Any:
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise BadFileError(f"{path} is a spreadsheet or another office document. Save the table as CSV.")
    if len(names) != 1:
        raise BadFileError(f"{path} holds {len(names)} files ({listed(names)}). Unpack it, and name the one to read.")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise BadFileError(f"{path} cannot be unpacked here ({error}). Unpack it first.") from None


def text_blocks(path: Path, encoding: str | None, notes: Notes, advance: Advance | None = None) -> Iterator[Block]:
    """The file's lines, with one kind of line end, no byte-order marks, and accents in their composed form."""
    with unpacked(path) as (stream, share):
        data = stream.read(max(BLOCK_BYTES, 16))
        decoder = _Decoder(path, encoding, data, notes)
        line, rest = 1, b""
        while True:
            text = rest + decoder.transcode(data, line)
            # A carriage return at the very end may be half of a line end.
            cut = text.rfind(b"\n") + 1 or text.rstrip(b"\r").rfind(b"\r") + 1
            text, rest = (text[:cut], text[cut:]) if data else (text.rstrip(b"\x1a") + b"\n" * bool(text), b"")
            if len(rest) > _LONGEST_LINE:
                raise BadFileError(f"{path}, line {line} is over {_LONGEST_LINE:,} bytes long, so this is no table.")
            if b"\r" in text:
                text = text.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if text:
                text = decoder.clean(text, line)
                count = int(np.count_nonzero(np.frombuffer(text, np.uint8) == 10))
                yield Block(line, count, text)
                line += count
            if not data:
                return
            if advance is not None:
                advance(share())
            data = stream.read(BLOCK_BYTES)


class _Decoder:
    """Text without a mark or a stated encoding is UTF-8, unless its first other character shows Windows-1252."""

    def __init__(self, path: Path, encoding: str | None, head: bytes, notes: Notes) -> None:
        self._path, self._notes = path, notes
        self._encoding = encoding or next((e for mark, e in _WIDE_ENCODINGS.items() if re.match(mark, head)), None)
        try:
            self._incremental = self._encoding and codecs.getincrementaldecoder(self._encoding)()
        except LookupError:
            raise BadValueError(f"encoding must be a name such as 'utf-8' or 'cp1251', but is {encoding!r}.") from None
        self._guess: str | None = None

    def transcode(self, data: bytes, line: int) -> bytes:
        if not self._incremental:
            return data
        try:
            return self._incremental.decode(data, final=not data).encode()
        except UnicodeError as error:
            line += data.count(b"\n", 0, getattr(error, "start", 0))
            raise self._undecodable(line, self._encoding) from None

    def clean(self, data: bytes, line: int) -> bytes:
        for byte in _NOT_TEXT:
            if byte in data:
                line += data.count(b"\n", 0, data.index(byte))
                raise BadFileError(
                    f"{self._path}, line {line} holds the control byte {byte[0]:#04x}, so the file is damaged or is "
                    "not text. gbpipes reads delimited text, Parquet, .npy, .npz and Matrix Market files."
                )
        if data.isascii():
            return data
        if self._guess is None:
            first = re.search(rb"[\x80-\xff]+", data)
            assert first is not None
            self._guess = "Windows-1252" if "\ufffd" in first[0].decode(errors="replace") else "UTF-8"
            if self._incremental or first[0].startswith("\ufffd".encode()):
                self._guess = "UTF-8"
            if self._guess != "UTF-8":
                self._notes.doubt(
                    f"{self._path} is not UTF-8, so it was read as Windows-1252. If names look wrong, pass encoding=."
                )
        try:
            text = data.decode(self._guess)
        except UnicodeDecodeError as error:
            raise self._undecodable(line + data.count(b"\n", 0, error.start), self._guess) from None
        return unicodedata.normalize("NFC", text.replace("\ufeff", "")).encode()

    def _undecodable(self, line: int, encoding: str | None) -> BadFileError:
        return BadFileError(
            f"{self._path}, line {line} is not valid {encoding}. Save the file as UTF-8, or pass encoding=."
        )
