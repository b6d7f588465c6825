"""Cutting lines of text into cells, a block at a time, in Arrow's compiled loops.

A clean block goes through Arrow's CSV parser. One with quotes, comments, blank rows or uneven rows goes through
Arrow's string functions, which are slower, but can say which line is at fault.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gbpipes.datasets.notes import counted
from gbpipes.datasets.readers.cells import matches, offsets_of
from gbpipes.datasets.readers.streams import Block
from gbpipes.storage.folder import BadFileError

WHITESPACE = " "
"""As a delimiter: any run of spaces and tabs."""

_MARKED = r"^\s*(#|%|//|```)"
_SPREADSHEET_ERROR = r"^\s*#(N/A|[A-Z/0]+[!?])"
SURELY_COMMENT = r"^\s*((#+|%+|//+)(\s|$)|##|%%|```)"
_RULE = r"^[-=+|:\s]*(---|===)[-=+|:\s]*$"
_REMARK_AFTER_NUMBERS = r"^([-+.,;|:\deE\s]*\d)\s+#(\s.*)?$"
_SIGNS_OF_OTHER_LINES = (b"#", b"%", b"//", b"`", b"---", b"===")

_QUOTED = r'"(?:[^"]|"")*"'
_BREAK, _CUT = "\x1e", "\x1f"  # a line break within quotes; a delimiter outside them
_MOST_BYTES_IN_QUOTES = 16 << 20


@dataclasses.dataclass
class Layout:
    """How a text file is laid out."""

    path: Path
    delimiter: str
    width: int = 0
    first_line: int = 1
    """No row of data is above this line."""
    empty_columns: tuple[int, ...] = ()
    """Those without name or values, such as a delimiter at the end of each line makes."""
    header_line: str | None = None
    """The header's text, which is skipped wherever joining files has repeated it."""
    comment: str | None = None
    """What starts a comment, if that is known. An empty string means that there are none."""
    marked_rows: str = "ask"
    """Whether a line that starts like a comment but has a row's fields is ``"data"`` or a ``"comment"``."""
    quote: str = '"'


def lines_of(data: bytes) -> Any:
    """A block's lines, without their ends."""
    whole = pa.array([data], pa.large_binary()).cast(pa.large_string())
    return pc.split_pattern(whole, "\n").values[:-1].cast(pa.string())


def is_blank(lines: Any, delimiter: str) -> Any:
    """Which lines hold nothing but delimiters, spaces and empty quotes, or are a rule of dashes."""
    return matches(lines, rf'^(?:[\s\pZ]|""|{_escaped(delimiter)})*$|{_RULE}')


def is_marked(lines: Any) -> Any:
    """Which lines start as a comment does, and as a name such as a hashtag does too."""
    return matches(lines, _MARKED) & ~matches(lines, _SPREADSHEET_ERROR)


def without_remarks(lines: Any) -> Any:
    """The lines without a ``# remark`` after a row of numbers."""
    return pc.replace_substring_regex(lines, _REMARK_AFTER_NUMBERS, r"\1") if matches(lines, r"\s#").any() else lines


def split(lines: Any, delimiter: str) -> Any:
    """A list of raw cells for each line. Double quotes protect a delimiter of one character."""
    if delimiter == WHITESPACE:
        lines = pc.utf8_trim_whitespace(lines)
        if not matches(lines, r'["{]').any():
            return pc.ascii_split_whitespace(lines)
        field, end = rf"{_QUOTED}|\{{.*\}}|\S+", r"\s+"  # NetworkX writes a dict after each edge
    elif (
        len(delimiter) > 1 or not matches(lines, rf'(^|{_escaped(delimiter)})\s*"([^"]|"")*{_escaped(delimiter)}').any()
    ):
        return pc.split_pattern(lines, delimiter)
    else:
        end = _escaped(delimiter)
        field = rf"{_padding(delimiter)}{_QUOTED}{_padding(delimiter)}|[^{end}]*"
    ended = pc.binary_join_element_wise(lines, delimiter, "")
    marked = pc.replace_substring_regex(ended, f"({field}){end}", rf"\1{_CUT}")
    return pc.split_pattern(pc.utf8_slice_codeunits(marked, 0, -1), _CUT)


def tidy(cells: Any, quote: str) -> Any:
    """Cells without their padding and quotes."""
    cells = pc.utf8_trim_whitespace(cells)
    if not pc.any(pc.starts_with(cells, quote)).as_py():
        return cells
    inner = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), 2 * quote, quote)
    inner = pc.utf8_trim_whitespace(pc.replace_substring(inner, _BREAK, "\n"))
    return pc.if_else(pc.match_substring_regex(cells, f"^{quote}.*{quote}$"), inner, cells)


def whole_records(blocks: Iterable[Block], layout: Layout, partial: bool = False) -> Iterator[Block]:
    """The blocks from the layout's first line, with each quoted line break folded into its row's first line.

    Blank lines make up the difference, so that line numbers hold. ``partial`` allows an end within quotes.
    """
    rest: Block | None = None
    for block in blocks:
        skip = layout.first_line - block.first_line
        if skip >= block.num_lines:
            continue
        if skip > 0:
            block = Block(layout.first_line, block.num_lines - skip, block.data.split(b"\n", skip)[-1])
        if rest is not None:
            if len(rest.data) > _MOST_BYTES_IN_QUOTES:
                break
            block, rest = Block(rest.first_line, rest.num_lines + block.num_lines, rest.data + block.data), None
        if b'"' in block.data and len(layout.delimiter) == 1 and layout.delimiter != WHITESPACE:
            block, rest = _fold(block, layout)
        if block.num_lines:
            yield block
    if rest is not None and not partial:
        raise _open_quote(layout, rest.first_line)


def _fold(block: Block, layout: Layout) -> tuple[Block, Block | None]:
    end, pad = _escaped(layout.delimiter), _padding(layout.delimiter)
    field = rf'{pad}(?:{_QUOTED}(?:[^"{end}][^{end}]*)?|[^"{end} \t][^{end}]*)?'
    whole = f"{field}(?:{end}{field})*"
    lines = lines_of(block.data)
    opening = ~matches(lines, f"^{whole}$") & ~_is_comment(lines, layout)
    if not opening.any():
        return block, None
    inside = re.compile(r'(?:[^"]|"")*')
    closes = re.compile(f'"{pad}(?:{end}|$)')
    is_whole = re.compile(whole).fullmatch
    texts: list[str] = lines.to_pylist()
    done, count = 0, len(texts)
    for first in np.flatnonzero(opening).tolist():
        if first < done:
            continue
        for last in range(first + 1, count):
            quote_at = inside.match(texts[last]).end()  # type: ignore[union-attr]
            if quote_at < len(texts[last]):
                closing = closes.match(texts[last], quote_at)
                if closing is None:
                    raise _open_quote(layout, block.first_line + first)
                if is_whole(texts[last], closing.end()):
                    break
        else:
            rest = Block(block.first_line + first, count - first, _joined(texts[first:]))
            return Block(block.first_line, first, _joined(texts[:first])), rest
        done = last + 1
        texts[first:done] = [_BREAK.join(texts[first:done]), *[""] * (last - first)]
    return block._replace(data=_joined(texts)), None


def _joined(lines: list[str]) -> bytes:
    return "\n".join([*lines, ""]).encode()


def _open_quote(layout: Layout, line: int) -> BadFileError:
    return BadFileError(f'{layout.path}, line {line} opens a quote (") that is not closed. Close or remove it.')


def parse(block: Block, layout: Layout, columns: Sequence[int]) -> tuple[list[Any], Any]:
    """The tidied cells of ``columns`` in a block from `whole_records`, and the line number of each row."""
    return _parse_clean(block, layout, columns) or _parse_any(block, layout, columns)


def _parse_clean(block: Block, layout: Layout, columns: Sequence[int]) -> tuple[list[Any], Any] | None:
    data, delimiter = block.data, layout.delimiter
    signs = (b'"', b"{", *_SIGNS_OF_OTHER_LINES, *(s.encode() for s in (layout.comment, layout.header_line) if s))
    if not columns or any(sign[:1] in data and sign in data for sign in signs):
        return None
    if delimiter == WHITESPACE and b"\t" in data:
        data = data.replace(b"\t", b" ")
    elif len(delimiter.encode()) > 1:
        data, delimiter = data.replace(delimiter.encode(), _CUT.encode()), _CUT
    names = [str(column) for column in range(layout.width)]
    wanted = names if delimiter == WHITESPACE else [names[column] for column in {*columns, *layout.empty_columns}]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted, check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_rows != block.num_lines:
        return None
    cells = {int(name): table[name].chunk(0) for name in wanted}
    padded = not data.isascii() or any(space != delimiter and space.encode() in data for space in " \t\v\f")
    if padded or layout.quote != '"':
        cells = {column: tidy(values, layout.quote) for column, values in cells.items()}
    filled = cells if delimiter == WHITESPACE else columns[:1]
    if not all(_lengths(cells[c]).all() for c in filled) or any(_lengths(cells[c]).any() for c in layout.empty_columns):
        return None
    return [cells[column] for column in columns], range(block.first_line, block.first_line + block.num_lines)


def _parse_any(block: Block, layout: Layout, columns: Sequence[int]) -> tuple[list[Any], Any]:
    lines = lines_of(block.data)
    skipped = is_blank(lines, layout.delimiter) | _is_comment(lines, layout)
    if layout.header_line is not None:
        skipped |= pc.equal(lines, layout.header_line).to_numpy(zero_copy_only=False)
    numbers = block.first_line + np.flatnonzero(~skipped)
    lines = lines.filter(pa.array(~skipped))
    if layout.comment != "":
        lines = without_remarks(lines)
    rows = split(lines, layout.delimiter)
    cells, offsets = rows.values, rows.offsets.to_numpy()
    starts, widths = offsets[:-1], np.diff(offsets)

    expected = np.ones(layout.width + 1, bool)  # whether a column may hold a value; the last stands for any further
    expected[[*layout.empty_columns, -1]] = False
    fits = widths > np.flatnonzero(expected).max()
    if layout.empty_columns or (widths > layout.width).any():
        column_of = np.arange(len(cells)) - np.repeat(starts, widths)
        spare = np.flatnonzero(~expected[np.minimum(column_of, layout.width)])
        stray = spare[_lengths(tidy(cells.take(spare), layout.quote)) > 0]
        fits[np.searchsorted(starts, stray, side="right") - 1] = False

    kept = np.ones(len(lines), bool)
    if layout.comment is None:
        marked = is_marked(lines)
        if layout.marked_rows == "ask" and (marked & fits).any():
            row = int((marked & fits).argmax())
            text = lines[row].as_py().strip()
            raise BadFileError(
                f"{layout.path}, line {numbers[row]}: {text[:60]!r} could be a comment or a row. "
                f"Pass comment={text[0]!r} to skip such lines, or comment='' to read them."
            )
        kept = ~marked | (fits & (layout.marked_rows == "data"))
    if (kept & ~fits).any():
        row = int((kept & ~fits).argmax())
        raise uneven_row(layout, numbers[row], lines[row].as_py(), int(widths[row]))
    return [tidy(cells.take(starts[kept] + column), layout.quote) for column in columns], numbers[kept]


def uneven_row(layout: Layout, line: int, text: str, width: int) -> BadFileError:
    """The error for a line that does not fit the table."""
    delimiter = "spaces" if layout.delimiter == WHITESPACE else repr(layout.delimiter)
    problem = f"has {counted(width, 'field')}, but the table has {layout.width}"
    if width == layout.width:
        problem = "has a value in a column that is empty in the first rows"
    return BadFileError(
        f"{layout.path}, line {line}: {text[:60]!r} {problem} (split at {delimiter}). "
        "Mend or remove the line, quote values that contain the delimiter, or pass delimiter=."
    )


def _is_comment(lines: Any, layout: Layout) -> Any:
    if layout.comment == "":
        return np.zeros(len(lines), bool)
    return matches(lines, SURELY_COMMENT if layout.comment is None else rf"^\s*{_escaped(layout.comment)}")


def _lengths(cells: Any) -> Any:
    return np.diff(offsets_of(cells))


def _escaped(text: str) -> str:
    """A pattern for ``text`` that both Python and Arrow understand, also within brackets."""
    return "".join(f"\\x{ord(character):02x}" if character.isascii() else character for character in text)


def _padding(delimiter: str) -> str:
    return " *" if delimiter == "\t" else r"[ \t]*"
