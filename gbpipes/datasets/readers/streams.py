"""From a file, however it is compressed and encoded, to blocks of whole lines in UTF-8."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import itertools
import lzma
import math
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
LONGEST_LINE = 32 << 20

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": lambda raw: gzip.GzipFile(fileobj=raw),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"\x28\xb5\x2f\xfd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
    rb"\x04\x22\x4d\x18": lambda raw: pa.CompressedInputStream(raw, "lz4"),
}
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_SEPARATOR = r"[\n\r\t ,;|:]"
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


def text_blocks(
    path: Path, encoding: str | None, notes: Notes, advance: Advance | None = None, scale: int = 1
) -> Iterator[Block]:
    """The file's lines, with one kind of line end, no byte-order marks, and accents in their composed form.

    A block has about ``scale * BLOCK_BYTES`` bytes.
    """
    line, rest = 1, b""
    for data in itertools.chain(_utf8_chunks(path, encoding, notes, advance, scale), [None]):
        text = rest + (data or b"")
        # A carriage return at the very end may be half of a line end.
        cut = text.rfind(b"\n") + 1 or text.rstrip(b"\r").rfind(b"\r") + 1
        text, rest = (text.rstrip(b"\x1a") + b"\n" * bool(text), b"") if data is None else (text[:cut], text[cut:])
        if b"\r" in text:
            text = text.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if text:
            count = _count_lines(text)
            yield Block(line, count, _cleaned(path, text, line))
            line += count
        if len(rest) > LONGEST_LINE:
            raise BadFileError(f"{path}, line {line} is over {LONGEST_LINE:,} bytes long, so this is no table.")


def whole_text(path: Path, encoding: str | None, notes: Notes) -> str:
    """The text of a file whose lines may have any length, such as JSON. It is cleaned as in `text_blocks`."""
    return _cleaned(path, b"".join(_utf8_chunks(path, encoding, notes, None, 1)), 1).decode()


def _utf8_chunks(
    path: Path, encoding: str | None, notes: Notes, advance: Advance | None, scale: int
) -> Iterator[bytes]:
    """The file as UTF-8. Unless it is given, the encoding is that of the first text that is not plain ASCII."""
    try:
        decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    except LookupError:
        raise BadValueError(f"encoding must be a name such as 'utf-8' or 'cp1251', but is {encoding!r}.") from None
    with unpacked(path) as (stream, share):
        done = 0
        while True:
            data = stream.read(scale * BLOCK_BYTES)
            if decoder is None and not (data.isascii() and (done or b"\0" not in data)):
                data += stream.read(1 << 12)
                encoding = _encoding_of(data)
                decoder = codecs.getincrementaldecoder(encoding)()
                if encoding == "cp1252":
                    notes.doubt(
                        f"{path} is not UTF-8, so it was read as Windows-1252. If names look wrong, pass encoding=."
                    )
            try:
                yield data if decoder is None else decoder.decode(data, final=not data).encode()
            except UnicodeError as error:
                with unpacked(path) as (again, _):
                    blocks = (again.read(min(BLOCK_BYTES, done - at)) for at in range(0, done, BLOCK_BYTES))
                    line = 1 + sum(map(_count_lines, blocks)) + _count_lines(data[: getattr(error, "start", 0)])
                name = str(encoding).upper().replace("_", "-")
                raise BadFileError(
                    f"{path}, line {line} is not valid {name}. Save the file as UTF-8, or pass encoding=."
                ) from None
            if not data:
                return
            done += len(data)
            if advance is not None:
                advance(share())


def _encoding_of(data: bytes) -> str:
    """The encoding of text, judged by a sample that is cut between two characters."""
    from charset_normalizer import from_bytes

    wide = re.match(rb"(?s)(.{4}){0,256}(?<![\xd8-\xdb])(?<![\xd8-\xdb].)", data) if b"\0" in data[:1024] else None
    sample = wide or re.search(rb"[^\x80-\xff]{0,4}[\x80-\xff]+[^\x80-\xff]?|$", data)
    found = from_bytes(sample[0], cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)  # type: ignore[index]

    def rank(match: Any) -> tuple[bool, ...]:  # the library's own order suits prose, and misreads short lists of names
        text = str(match)
        separators = len(re.findall(_SEPARATOR, text))  # a stray zero byte can make UTF-8 valid as UTF-16, without any
        is_wide = bool(wide) and "\0" not in text and 4 * separators > len(re.findall(_SEPARATOR.encode(), match.raw))
        return match.bom and "\0" not in text, is_wide, match.encoding == "utf_8", match.encoding == "cp1252"

    return max(found, key=rank).encoding if found else "utf_8"


def _count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10))


def _cleaned(path: Path, data: bytes, line: int) -> bytes:
    for byte in (byte for byte in _NOT_TEXT if byte in data):
        raise BadFileError(
            f"{path}, line {line + _count_lines(data[: data.index(byte)])} holds the control byte {byte[0]:#04x}, so "
            "the file is damaged or is not text. gbpipes reads delimited text, Parquet, .npy, .npz and Matrix Market."
        )
    return data if data.isascii() else unicodedata.normalize("NFC", data.decode().replace("\ufeff", "")).encode()
