"""Cutting lines of text into cells, a block at a time.

A clean block goes through Arrow's CSV parser. Any other is cut line by line, by Arrow's string functions and, where
quotes enclose a delimiter, by the ``csv`` module. That is slower, but can say which line is at fault.
"""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import itertools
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
from gbpipes.datasets.readers.streams import LONGEST_LINE, Block
from gbpipes.storage.folder import BadFileError

WHITESPACE = " "
"""As a delimiter: any run of spaces and tabs."""

_MARKED = r"^\s*(#|%|//|```)"
_SPREADSHEET_ERROR = r"^\s*#(N/A|[A-Z/0]+[!?])"
SURELY_COMMENT = r"^\s*((#+|%+|//+)(\s|$)|##|%%|```)"
_RULE = r"^[-=+|:\s]*(---|===)[-=+|:\s]*$"
_REMARK_AFTER_NUMBERS = r"^([-+.,;|:\deE\s]*\d)\s+#(\s.*)?$"
_SIGNS_OF_OTHER_LINES = (b"#", b"%", b"//", b"`", b"---", b"===")

_GROUP = r"\{.*\}|\[[-+.,;\deE\s]*\]"  # a dict or a vector, which Python prints without quotes
_BREAK, _CUT = "\x1e", "\x1f"  # stand in for a line break within quotes, and for a delimiter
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


def split(lines: Any, delimiter: str, quote: str = '"') -> Any:
    """A list of cells for each line, without their quotes and padding. Quotes and brackets protect a delimiter."""
    if delimiter == WHITESPACE:
        lines = pc.utf8_trim_whitespace(pc.replace_substring(lines, "\t", " "))
    lines, masked = _with_groups_masked(lines, delimiter)
    has_quotes = pc.any(pc.match_substring(lines, quote)).as_py()
    if has_quotes and len(delimiter) == 1:
        end = _escaped(delimiter)
        protecting = matches(lines, rf"(^|{end})\s*{quote}([^{quote}]|{quote}{quote})*{end}")
        if protecting.any():
            parsed = _parsed(_for_csv(lines.filter(pa.array(protecting))), delimiter, quote)
            lines, masked = pc.replace_with_mask(lines, pa.array(protecting), pa.array(parsed, lines.type)), True
    rows = pc.ascii_split_whitespace(lines) if delimiter == WHITESPACE else pc.split_pattern(lines, delimiter)
    cells = pc.utf8_trim_whitespace(rows.values)
    if has_quotes:
        inner = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), 2 * quote, quote)
        is_quoted = pc.match_substring_regex(cells, f"^{quote}.*{quote}$")
        cells = pc.if_else(is_quoted, pc.utf8_trim_whitespace(pc.replace_substring(inner, _BREAK, "\n")), cells)
    if masked:
        cells = pc.utf8_trim_whitespace(pc.replace_substring(cells, _CUT, delimiter))
    return pa.ListArray.from_arrays(rows.offsets, cells)


def _with_groups_masked(lines: Any, delimiter: str) -> tuple[Any, bool]:
    """The lines with `_CUT` for each delimiter in a `_GROUP` that is a whole cell, and whether there was any."""
    end = f"(?:{_escaped(delimiter)})"
    pattern = rf'^(?P<head>(?:[^"]|"[^"]*")*?{end}\s*)(?P<group>{_GROUP})(?P<tail>\s*(?:{end}.*)?)$'
    if not any(pc.any(pc.match_substring(lines, bracket)).as_py() for bracket in "{["):
        return lines, False
    parts = pc.extract_regex(lines, pattern)
    if parts.null_count == len(parts):
        return lines, False
    head, group, tail = parts.flatten()
    tail = _with_groups_masked(tail, delimiter)[0] if pc.max(pc.count_substring(tail, "[")).as_py() < 50 else tail
    return pc.coalesce(
        pc.binary_join_element_wise(head, pc.replace_substring(group, delimiter, _CUT), tail, ""), lines
    ), True


def _for_csv(lines: Any) -> list[str]:
    """The lines as a list, with room for their fields in the ``csv`` module, whose limit is global and low."""
    if len(lines) and _lengths(lines).max() > csv.field_size_limit():
        csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_LINE))
    return lines.to_pylist()  # type: ignore[no-any-return]


def _parsed(lines: list[str], delimiter: str, quote: str) -> list[str]:
    """The lines as the ``csv`` module cuts them: every cell in quotes, with `_CUT` for the delimiters within it."""

    def reader(some: list[str], strict: bool) -> Any:
        return csv.reader(some, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict)

    def rewritten(cells: list[str]) -> str:
        inner = "\0".join(cells).replace(quote, 2 * quote).replace(delimiter, _CUT)
        return quote + inner.replace("\0", quote + delimiter + quote) + quote

    if delimiter != "\t":  # the module skips spaces before a quote, but not tabs
        padded = re.compile(rf"(^|{re.escape(delimiter)})\s+(?={quote})")
        lines = [padded.sub(r"\1", line) if "\t" in line else line for line in lines]
    with contextlib.suppress(csv.Error):
        if len(rows := list(reader(lines, True))) == len(lines):
            return list(map(rewritten, rows))
    for i, line in enumerate(lines):  # some have stray quotes, or padding after one
        with contextlib.suppress(csv.Error):
            lines[i] = rewritten(next(reader([line], delimiter == WHITESPACE or line.count(quote) % 2 == 1)))
    return lines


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
    """The block's whole rows, and the rest of it if it ends within quotes."""
    if _has_plain_quotes(block.data, layout.delimiter):
        return block, None
    lines, end = lines_of(block.data), _escaped(layout.delimiter)
    opening = matches(lines, rf'(^|{end})\s*"([^"]|"")*$') & ~_is_comment(lines, layout)
    if not opening.any():
        return block, None
    pad = " *" if layout.delimiter == "\t" else r"[ \t]*"  # which the csv module allows only before a quote
    texts, bare = lines.to_pylist(), _for_csv(pc.replace_substring_regex(lines, rf"{pad}({end}|$){pad}", r"\1"))
    done, count = 0, len(texts)
    for first in np.flatnonzero(opening).tolist():
        if first < done:
            continue
        following = itertools.chain(map(bare.__getitem__, range(first, count)), ['"'])
        reader = csv.reader(following, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
        try:
            next(reader)
        except csv.Error:
            if reader.line_num > 1:
                raise _open_quote(layout, block.first_line + first) from None
        done = first + reader.line_num
        if done > count:
            rest = Block(block.first_line + first, count - first, _joined(texts[first:]))
            return Block(block.first_line, first, _joined(texts[:first])), rest
        texts[first:done] = [_BREAK.join(texts[first:done]), *[""] * (done - first - 1)]
    return block._replace(data=_joined(texts)), None


def _has_plain_quotes(data: bytes, delimiter: str) -> bool:
    """Whether every pair of quotes encloses a whole cell on one line, so that all CSV parsers agree."""
    text = np.frombuffer(data, np.uint8)
    quotes, borders = np.flatnonzero(text == ord('"')), np.zeros(256, bool)
    borders[list(f'"\n{delimiter}'.encode())] = True
    if (np.searchsorted(quotes, np.flatnonzero(text == 10)) % 2).any():
        return False
    return bool(borders[text[quotes[::2] - 1]].all() and borders[text[quotes[1::2] + 1]].all())


def _joined(lines: list[str]) -> bytes:
    return "\n".join([*lines, ""]).encode()


def _open_quote(layout: Layout, line: int) -> BadFileError:
    return BadFileError(f'{layout.path}, line {line} opens a quote (") that is not closed. Close or remove it.')


def parse(block: Block, layout: Layout, columns: Sequence[int]) -> tuple[list[Any], Any]:
    """The tidied cells of ``columns`` in a block from `whole_records`, and the line number of each row."""
    signs = (*_SIGNS_OF_OTHER_LINES, *(s.encode() for s in (layout.comment, layout.header_line) if s))
    if not any(sign[:1] in block.data and sign in block.data for sign in signs) and (
        cells := _parse_clean(block.data, block.num_lines, layout, columns)
    ):
        return cells, range(block.first_line, block.first_line + block.num_lines)
    lines, numbers = data_lines(block, layout)
    if len(lines) and (layout.comment is not None or not is_marked(lines).any()):
        whole = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer().to_pybytes()
        if cells := _parse_clean(whole + b"\n", len(lines), layout, columns):
            return cells, numbers
    return _parse_any(lines, numbers, layout, columns)


def data_lines(block: Block, layout: Layout) -> tuple[Any, Any]:
    """A block's lines without comments, blank lines and repeated headers, and their line numbers."""
    lines = lines_of(block.data)
    skipped = is_blank(lines, layout.delimiter) | _is_comment(lines, layout)
    if layout.header_line is not None:
        skipped |= pc.equal(lines, layout.header_line).to_numpy(zero_copy_only=False)
    lines = lines.filter(pa.array(~skipped))
    return lines if layout.comment == "" else without_remarks(lines), block.first_line + np.flatnonzero(~skipped)


def _parse_clean(data: bytes, num_lines: int, layout: Layout, columns: Sequence[int]) -> list[Any] | None:
    delimiter, quoted = layout.delimiter, b'"' in data
    if not columns or layout.quote != '"' or (b"[" in data and _may_split_groups(data, delimiter)) or b"{" in data:
        return None
    if layout.width > 100 * num_lines + 100:  # the parser's cost for each column would be most of the work
        return None
    if quoted and not (
        len(delimiter.encode()) == 1 and _BREAK.encode() not in data and _has_plain_quotes(data, delimiter)
    ):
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
            pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=quoted and '"'),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted, check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_rows != num_lines:
        return None
    cells = {int(name): values.chunk(0) for name, values in zip(wanted, table.columns)}
    if quoted or not data.isascii() or any(space != delimiter and space.encode() in data for space in " \t\v\f"):
        cells = {column: pc.utf8_trim_whitespace(values) for column, values in cells.items()}
    filled = cells if delimiter == WHITESPACE else columns[:1]
    if not all(_lengths(cells[c]).all() for c in filled) or any(_lengths(cells[c]).any() for c in layout.empty_columns):
        return None
    return [cells[column] for column in columns]


def _may_split_groups(data: bytes, delimiter: str) -> bool:
    """Whether a bracket outside quotes is still open at a delimiter."""
    end = re.escape(delimiter.encode()[:1])
    return re.search(rb'\[(?<!"\[)[^][\n%b]*%b' % (end, end), data) is not None


def _parse_any(lines: Any, numbers: Any, layout: Layout, columns: Sequence[int]) -> tuple[list[Any], Any]:
    rows = split(lines, layout.delimiter, layout.quote)
    cells, offsets = rows.values, rows.offsets.to_numpy()
    starts, widths = offsets[:-1], np.diff(offsets)

    expected = np.ones(layout.width + 1, bool)  # whether a column may hold a value; the last stands for any further
    expected[[*layout.empty_columns, -1]] = False
    fits = widths > np.flatnonzero(expected).max()
    if layout.empty_columns or (widths > layout.width).any():
        column_of = np.arange(len(cells)) - np.repeat(starts, widths)
        spare = np.flatnonzero(~expected[np.minimum(column_of, layout.width)])
        stray = spare[_lengths(cells)[spare] > 0]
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
    taken, count = cells.take(np.add.outer(np.array(columns, np.int64), starts[kept]).ravel()), int(kept.sum())
    return [taken.slice(i * count, count) for i in range(len(columns))], numbers[kept]


def uneven_row(layout: Layout, line: int, text: str, width: int) -> BadFileError:
    """The error for a line that does not fit the table."""
    delimiter = "spaces" if layout.delimiter == WHITESPACE else repr(layout.delimiter)
    problem = f"has {counted(width, 'field')}, but the table has {layout.width}"
    if width == layout.width:
        problem = "has a value in a column that is empty in the first rows"
    return BadFileError(
        f"{layout.path}, line {line}: {text[:60]!r} {problem} (split at {delimiter}). "
        "Mend or remove the line, quote values that contain the delimiter, or pass delimiter=. "
        "If the lines are an adjacency list, pass layout='lists'."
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
