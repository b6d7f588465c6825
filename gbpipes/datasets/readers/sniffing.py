"""Working out from a text file's first lines how it is laid out."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from gbpipes.datasets.notes import Notes, counted
from gbpipes.datasets.readers import headings, splitting
from gbpipes.datasets.readers.cells import MISSING, looks_like_number, looks_like_value
from gbpipes.datasets.readers.options import TextOptions
from gbpipes.datasets.readers.splitting import SURELY_COMMENT, WHITESPACE, Layout
from gbpipes.datasets.readers.streams import Block, text_blocks
from gbpipes.storage.folder import BadFileError

_T = TypeVar("_T")

_DELIMITERS = ("\t", ";", ",", "::", "|")  # the earlier wins a tie
_SAMPLE_LINES, _FEWEST_LINES, _SAMPLE_BYTES = 300, 40, 1 << 16
_FEWEST_LONG_LINES, _MOST_BYTES = 14, 1 << 18
_MOST_TITLE_LINES = 30
MOST_COLUMNS = 250_000
_TELLING = 64  # the columns at each end by which a wide row is judged
_YEAR = r"(19|20)\d\d"
_IN_QUOTES = re.compile(r'(?<![^,;|\t\n]) *"(?:[^"]|"")*" *(?![^,;|\t\n])')  # a field, whatever the delimiter


class Row(NamedTuple):
    """A line of the sample."""

    line: int
    text: str
    cells: list[str]


class Sniffed(NamedTuple):
    """A text file's layout, column names and first rows."""

    layout: Layout
    names: list[str] | None
    rows: list[Row]
    """The first rows of data."""
    maybe_header: bool
    """Whether nothing spoke for or against the first row's being a header."""
    is_even: bool
    """Whether the sample's rows all have the table's width, and are more than a few if lines were skipped."""


def first_lines(path: Path, options: TextOptions, notes: Notes) -> list[str]:
    """The sample from which the layout is guessed: the first few hundred lines, not counting comments."""
    lines: list[str] = []
    count = size = 0
    with contextlib.closing(text_blocks(path, options.encoding, notes)) as blocks:  # type: ignore[type-var]
        for match in itertools.chain.from_iterable(re.finditer(rb"(.*)\n", block.data) for block in blocks):
            lines.append(match[1].decode())
            if len(lines) > options.skip_rows and lines[-1].strip() and not re.match(SURELY_COMMENT, lines[-1]):
                count, size = count + 1, size + len(lines[-1])
                fewest = _FEWEST_LINES if size >= _SAMPLE_BYTES else _SAMPLE_LINES
                if count >= (_FEWEST_LONG_LINES if size >= _MOST_BYTES else fewest):
                    break
    return lines


def sniff(path: Path, lines: list[str], options: TextOptions, wanted: Collection[str], notes: Notes) -> Sniffed:
    """Find the delimiter, the header and the first row. ``wanted`` has the names of columns that were asked for."""
    skipped, delimiter = options.skip_rows, options.delimiter
    hint = re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[skipped]) if len(lines) > skipped else None
    if hint is not None:  # for Excel
        skipped, delimiter = skipped + 1, delimiter or hint[1]
    comment = SURELY_COMMENT if options.comment is None else rf"\s*{re.escape(options.comment)}"
    is_comment = re.compile(comment if options.comment != "" else "(?!)").match
    if delimiter is None:
        texts = [text for text in lines[skipped:] if text.strip() and not is_comment(text)]
        for text in (text for text in texts if len(text) > MOST_COLUMNS):
            if (
                max(map(text.count, _DELIMITERS), default=0) > MOST_COLUMNS
                or len(text.split(None, MOST_COLUMNS)) > MOST_COLUMNS
            ):
                raise _too_wide(path)
        texts = _IN_QUOTES.sub(lambda field: field[0].replace("\n", " "), "\n".join(texts)).split("\n")
        delimiter = _delimiter(path, [*itertools.compress(texts, ~_marked(texts))] or texts)
    layout = Layout(path, delimiter, first_line=skipped + 1, comment=options.comment)

    rows = _rows(lines, layout)
    comments = [row for row in rows if is_comment(row.text)]
    rows = [row for row in rows if not is_comment(row.text)]
    if options.comment is None:
        marked = _marked([row.text for row in rows])
        plain = [*itertools.compress(rows, ~marked)]
        layout.marked_rows = _meaning_of_marks(plain)
        if layout.marked_rows != "data":
            comments, rows = sorted([*comments, *itertools.compress(rows, marked)]), plain
    if not rows:
        raise BadFileError(f"{path} is empty: it has no header and no rows.")
    layout.width = _usual([len(row.cells) for row in rows])[0]
    if layout.width > MOST_COLUMNS:
        raise _too_wide(path)

    commented = options.header and _header_above(comments, rows, layout, wanted, notes)
    start, header, maybe_header = _find_start(rows, layout, False if commented else options.header, wanted, notes)
    titles, data = [row for row in rows[:start] if row is not header], rows[start:]
    _account_for_titles(titles, header, layout, notes)
    if header is None and options.header is not False:
        header = commented or _commented_header([row for row in comments if row.line < data[0].line], layout, wanted)
    elif header is not None:
        layout.header_line = header.text
        data = [row for row in data if row.text != header.text]
    above = [row.line for row in (*titles, header) if row is not None]
    layout.first_line = max(above, default=skipped) + 1
    names = None if header is None else _names(header, data, layout, bool(options.header), notes)
    layout.empty_columns = tuple(
        column
        for column in range(layout.width)
        if not (names and names[column]) and not any(any(row.cells[column : column + 1]) for row in data)
    )
    fitting = [row._replace(cells=_padded(row.cells, layout.width)) for row in data]
    is_even = (not titles or len(data) > 2) and all(len(row.cells) == layout.width for row in data)
    return Sniffed(layout, names, fitting, maybe_header and header is None, is_even)


def _too_wide(path: Path) -> BadFileError:
    return BadFileError(
        f"{path} has a line of over {MOST_COLUMNS:,} fields, which is the limit for a table. Give each row a line "
        "of its own, or save a matrix as .npy."
    )


def counts_rows(cells: Sequence[str]) -> bool:
    """Whether a column goes 0, 1, 2, ... or 1, 2, 3, ..."""
    return any(list(cells) == [str(first + i) for i in range(len(cells))] for first in (0, 1))


def _split(texts: list[str], delimiter: str, quote: str = '"') -> list[list[str]]:
    lines = splitting.without_remarks(pa.array(texts, pa.string()))
    cells: list[list[str]] = splitting.split(lines, delimiter, quote).to_pylist()
    return cells


def _ends(cells: list[_T]) -> list[_T]:
    """The first and last cells of a wide row."""
    return cells if len(cells) <= 2 * _TELLING else cells[:_TELLING] + cells[-_TELLING:]


def _usual(widths: list[int]) -> tuple[int, int]:
    """The commonest width and its count. Titles come first, so a later width wins a tie."""
    return next(iter(collections.Counter(widths[::-1]).most_common(1)), (1, 0))


def _delimiter(path: Path, texts: list[str]) -> str:
    """The delimiter that cuts most lines into one number of fields, with ties going to the likelier cells."""
    ranks, widths = {}, {}
    for delimiter in (*(d for d in _DELIMITERS if any(d in text for text in texts)), WHITESPACE):
        if delimiter == WHITESPACE:  # names and titles have spaces far more often than they have delimiters
            first_tab = next((i for i, text in enumerate(texts) if "\t" in text), 0)
            kept = [i for i, text in enumerate(texts) if not _has_punctuation(text)]
            rows = _split([texts[i] for i in kept], delimiter)
            rows = [row for i, row in zip(kept, rows) if i >= first_tab or all(map(looks_like_number, row))]
        else:
            rows = _split(texts, delimiter)
        widths[delimiter], count = _usual([len(row) for row in rows if len(row) > 1])
        rows = [_ends(row) for row in rows if len(row) == widths[delimiter]][-10:]
        numbers = [sum(map(looks_like_number, row)) for row in rows]
        decimal = delimiter == "," and not any(re.search(r"(?<!\d),|,(?!\d+(\W|$))|,\d+,", text) for text in texts)
        dangling = all(any(re.search(r"^[,;|]|[,;|]$|\t", cell) for cell in row) for row in rows)
        only_numbers = all(number == sum(map(bool, row)) for number, row in list(zip(numbers, rows))[-3:])
        if count:
            ranks[delimiter] = (count, not dangling, only_numbers, delimiter != WHITESPACE, not decimal, sum(numbers))
    best = max(ranks, key=ranks.__getitem__, default=",")
    if best in ranks and 2 * ranks[best][0] < len(texts) - _MOST_TITLE_LINES and _usual_width_is_one(texts, best):
        return next((d for d in _DELIMITERS if d not in ranks), best)  # one column, with delimiters in some values
    if best == "," and WHITESPACE in ranks and ranks[best][:3] == ranks[WHITESPACE][:3] and widths[WHITESPACE] > 2:
        raise BadFileError(
            f"{path}: the fields of lines such as {texts[-1][:60]!r} could be separated by commas, or by spaces "
            "with decimal commas. Pass delimiter=',' or delimiter=' '."
        )
    return best


def _usual_width_is_one(texts: list[str], delimiter: str) -> bool:
    return _usual([len(row) for row in _split(texts, delimiter)])[0] == 1


def _has_punctuation(text: str) -> bool:
    """Whether a line has delimiters other than spaces, apart from decimal commas and what quotes enclose."""
    enclosed = r'"[^"]*"|\{[^{]*(\{.*)?\}|\[[-+.,\deE ]*\]|[-+]?\d+,\d+([eE][-+]?\d+)?|#\s.*'
    cut = text if len(text) <= 1 << 12 or re.search(r'["\[]', text[: 1 << 12]) else text[: 1 << 12].rsplit(" ", 1)[0]
    return re.search(r"[,;|]|::", re.sub(rf"(?<!\S)({enclosed})(?!\S)", "", cut[: 1 << 16])) is not None


def _rows(lines: list[str], layout: Layout) -> list[Row]:
    whole = Block(1, len(lines), "".join(line + "\n" for line in lines).encode())
    numbered = []
    for block in splitting.whole_records(
        [whole], layout, partial=len(lines) >= _FEWEST_LINES or len(whole.data) >= _MOST_BYTES
    ):
        texts = splitting.lines_of(block.data)
        blank = splitting.is_blank(texts, layout.delimiter)
        numbered += [(block.first_line + i, text) for i, text in enumerate(texts.to_pylist()) if not blank[i]]
    texts = [text for _, text in numbered]
    cells = _split(texts, layout.delimiter)
    words = [cell for row in cells[len(cells) // 2 :] for cell in _ends(row) if cell and not looks_like_number(cell)]
    if words and all(re.fullmatch("'.*'", cell) for cell in words):
        layout.quote = "'"
        cells = _split(texts, layout.delimiter, layout.quote)
    return [Row(line, text, row) for (line, text), row in zip(numbered, cells)]


def _marked(texts: list[str]) -> Any:
    return splitting.is_marked(pa.array(texts, pa.string()))


def _meaning_of_marks(plain: list[Row]) -> str:
    """Whether lines such as ``#a b`` are ``"data"`` or a ``"comment"``, to judge by the others; or else ``"ask"``."""
    if not plain or any(re.match(r"(#|%|//)\w", cell) for row in plain for cell in row.cells[1:2]):
        return "data"
    return "comment" if all(looks_like_number(row.cells[0]) for row in plain[len(plain) // 2 :]) else "ask"


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _padded(cells: list[str], width: int) -> list[str]:
    return (cells + [""] * width)[:width]


def _names_columns(cells: list[str], wanted: Collection[str]) -> bool:
    """Whether these cells are beyond doubt the names of columns."""
    if wanted:
        return {name.casefold() for name in wanted} <= {cell.casefold() for cell in cells}
    if any(map(headings.is_typed_id, _ends(cells))):
        return True
    if any(looks_like_number(cell) and not re.fullmatch(_YEAR, cell) for cell in cells):
        return False
    return headings.named_ends(dict(enumerate(_ends(cells)))) is not None


def _find_start(
    rows: list[Row], layout: Layout, header: bool | None, wanted: Collection[str], notes: Notes
) -> tuple[int, Row | None, bool]:
    """The index of the first row of data, the header, and whether that row might be a header after all."""
    usual = _usual([_filled(row) for row in rows if len(row.cells) == layout.width])[0]
    like_rows = [
        i for i, row in enumerate(rows) if _filled(row) >= min(2, usual) or any(map(looks_like_value, row.cells))
    ]
    like_rows = [i for i in like_rows if len(rows[i].cells) >= usual]
    like_rows = [i for i in like_rows if not any(rows[i].cells[layout.width :])] or [0]
    if header is not False:
        for i, row in enumerate(rows[:_MOST_TITLE_LINES]):
            # In a graph of words, "from,to" can be an edge: a header has few rows right above it.
            run = sum(j in like_rows and rows[j].line == row.line - (i - j) for j in range(i))
            narrow = len(row.cells) <= layout.width or layout.delimiter != WHITESPACE
            if run <= 2 and narrow and (_names_columns(row.cells, wanted) or _ends_in_a_list(row, layout)):
                return i + 1, row, False

    # A header shows as words above a column of numbers or dates.
    late = [_padded(rows[i].cells, layout.width) for i in like_rows[len(like_rows) // 2 :]]
    columns = [*enumerate(zip(*late))]
    valued = {c for c, cells in _ends(columns) if 2 * sum(map(looks_like_value, cells)) > len(cells)}
    start = like_rows[0]
    if valued:
        wordy = itertools.takewhile(lambda i: _heads(rows[i], valued, rows[i + 1 :]), like_rows[:_MOST_TITLE_LINES])
        above = list(wordy)
        if above and header is not False:
            return above[-1] + 1, rows[above[-1]], False
    if header is not False and start > 0 and _is_short_header(rows[start - 1], rows[start:], valued, layout, header):
        return start, rows[start - 1], False
    if header is not None:
        return (start + 1, rows[start], False) if header else (start, None, False)

    first, rest = rows[start], [row for row in rows[start + 1 :] if row.cells != rows[start].cells]
    if _numbers_its_columns(first.cells) or _has_numbers_for_names(first, rest, valued):
        return start + 1, first, False
    cells = [cell for cell in first.cells if cell]
    if any(map(looks_like_value, cells)) or _recurs(first, rest):
        return start, None, False
    shapes = {re.sub(r"\d+", "0", cell) for row in rest for cell in _ends(row.cells) if re.search(r"\d", cell)}
    like_data = any(re.sub(r"\d+", "0", cell) in shapes for cell in cells)
    is_triple = len(cells) > 2 and cells[1].casefold() in ("rel", "relation", "predicate")
    if is_triple or (not like_data and (headings.is_header(cells) or not first.cells[0])):
        return start + 1, first, False
    if not like_data and _stands_apart(rest):
        notes.doubt(f"{layout.path}, line {first.line} was taken for the header. If it is a row, pass header=False.")
        return start + 1, first, False
    return start, None, not like_data


def _ends_in_a_list(row: Row, layout: Layout) -> bool:
    """Whether a row is a header whose last name, such as ``features``, stands for all the remaining columns."""
    cells = row.cells
    is_short = 2 < len(cells) < layout.width and headings.names_a_list(cells[-1])
    return is_short and not any(map(looks_like_value, cells)) and headings.is_header(cells)


def _is_short_header(row: Row, data: list[Row], valued: set[int], layout: Layout, header: bool | None) -> bool:
    """Whether a line above the table names its columns, although it has fewer fields."""
    if not 1 < len(row.cells) < layout.width or any(map(looks_like_value, row.cells)):
        return False
    one_short = len(row.cells) == layout.width - 1
    if one_short and _heads(row, valued, []) and counts_rows([other.cells[0] for other in data]):
        return True  # R gives no name to its column of row names
    if header:
        return headings.is_header(row.cells) or (
            layout.delimiter != WHITESPACE and any(map(looks_like_value, data[0].cells))
        )
    return headings.is_header(row.cells) and (not one_short or headings.names_a_list(row.cells[-1]))


def _has_numbers_for_names(row: Row, rest: list[Row], valued: set[int]) -> bool:
    """Whether a row is a header such as ``id,size,2020``: it starts with a column's name, unlike the other rows."""
    first = row.cells[0]
    is_name = (headings.is_node_id(first) or headings.is_some_id(first)) and not re.search(r"\d", first)
    if not is_name or not any(map(looks_like_number, row.cells)) or not rest:
        return False
    unlike = 0 in valued or headings.words(first) in (["id"], ["name"], ["node"]) or len(headings.words(first)) > 1
    return unlike and not any(first in other.cells[:2] for other in rest)


def _stands_apart(rest: list[Row]) -> bool:
    """Whether all other rows have digits in every cell, or a name that recurs, where the first has neither."""
    if len(rest) >= 3 and all(re.search(r"\d", cell) for row in rest for cell in row.cells if cell):
        return True
    uses = collections.Counter(cell for row in rest for cell in set(row.cells[:2]))
    return len(rest) >= 8 and all(any(uses[cell] > 1 for cell in row.cells[:2]) for row in rest)


def _heads(row: Row, valued: set[int], rest: list[Row]) -> bool:
    """Whether a row has words wherever later rows have numbers, and is not a row with its numbers missing."""
    cells = [cell for column, cell in enumerate(row.cells) if column in valued and cell]
    if not cells or any(looks_like_value(cell) or cell.casefold() in MISSING for cell in cells):
        return False
    return not _recurs(row, [other for other in rest[len(rest) // 2 :] if other.cells != row.cells])


def _recurs(row: Row, rest: list[Row]) -> bool:
    """Whether a name in the first columns of a row is in those of a later one."""
    return bool({cell for cell in row.cells[:3] if cell} & {cell for other in rest for cell in other.cells[:3]})


def _numbers_its_columns(cells: list[str]) -> bool:
    """Whether this is pandas' header for columns without names: ``,0,1`` or ``id,0,1,label``."""
    numbers = [cell for cell in cells if looks_like_value(cell)]
    others = [cell for cell in cells if not looks_like_value(cell)]
    named = cells[0] in others and all(not cell or headings.is_familiar(cell) for cell in others)
    return named and not re.search(r"\d", cells[0]) and len(numbers) > 1 and counts_rows(numbers)


def _account_for_titles(titles: list[Row], header: Row | None, layout: Layout, notes: Notes) -> None:
    if not titles:
        return
    for row in titles:
        if header is None and (len(titles) > _MOST_TITLE_LINES or all(map(looks_like_value, filter(None, row.cells)))):
            raise BadFileError(
                f"{splitting.uneven_row(layout, row.line, row.text, _filled(row))} "
                f"If the table starts below it, pass skip_rows={titles[-1].line}."
            )
    text = f"Skipped {counted(len(titles), 'line')} above the table in {layout.path}, from {titles[0].text[:60]!r}."
    if header is None:
        text += " If the last is the header, pass header=True; skip_rows= confirms that it is not."
    like_a_row = any(_filled(row) == layout.width for row in titles)
    (notes.doubt if header is None or like_a_row else notes.fact)(text)


def _comment_cells(row: Row, layout: Layout) -> Iterator[tuple[list[str], bool]]:
    """Each way of cutting a comment into a name for every column, and whether only spaces part those names."""
    text = re.sub(r"(?i)^\s*(#+|%+|//)\s*((columns|fields|format|header)\s*:\s+)?", "", row.text)
    for delimiter in dict.fromkeys((layout.delimiter, "\t", ",", WHITESPACE)):
        cells = _split([text], delimiter)[0]
        if len(cells) == layout.width or (1 < len(cells) < layout.width and headings.names_a_list(cells[-1])):
            yield cells, delimiter == WHITESPACE


def _commented_header(comments: list[Row], layout: Layout, wanted: Collection[str]) -> Row | None:
    """A header within a comment, as SNAP and ``numpy.savetxt`` write it."""
    found = [
        (Row(row.line, row.text, cells), spaced)
        for row in reversed(comments[-_MOST_TITLE_LINES:])
        for cells, spaced in _comment_cells(row, layout)
    ]
    for row, _ in found:
        if _names_columns(row.cells, wanted):
            return row
    return next((row for row, spaced in found if not wanted and _reads_as_names(row.cells, spaced)), None)


def _reads_as_names(cells: list[str], spaced: bool) -> bool:
    """Whether the words of a comment are the names of columns, and not prose."""
    cells = _ends(cells)
    if not all(re.fullmatch(r"[^\W\d][\w.]*( \w+)?", cell) for cell in cells):
        return False
    if headings.is_one_of(cells[0], headings.WEIGHT | headings.TIME | headings.LABEL):
        return False
    known = [headings.is_familiar(cell) or headings.is_some_id(cell) for cell in cells]
    if len(cells) > 1 and headings.name_two_kinds(*cells[:2]) and all(re.search(r"(?i)_|id$", c) for c in cells[:2]):
        return True
    if not spaced:
        return any(known)
    like_names = [is_known or bool(re.search(r"^.$|[\d_]", cell)) for is_known, cell in zip(known, cells)]
    return any(known) and (2 * sum(like_names) > len(cells) or (len(cells) > 2 and cells[0].casefold() == "id"))


def _header_above(
    comments: list[Row], rows: list[Row], layout: Layout, wanted: Collection[str], notes: Notes
) -> Row | None:
    """For ``header=True``: the comment that is the header, if the first row is not."""
    first, above = rows[0], [row for row in comments if row.line < rows[0].line]
    names = [cell for cell in first.cells if cell]
    is_data = any(map(looks_like_value, names)) or _recurs(first, rows[1:])
    if not above or _names_columns(first.cells, wanted) or (not is_data and headings.is_header(names)):
        return None
    if _numbers_its_columns(first.cells) or _has_numbers_for_names(first, rows[1:], {0}):
        return None
    if known := _commented_header(above, layout, wanted):
        return known
    last = next((row for row in reversed(above) if re.search(r"\w", row.text)), above[-1])
    cells, spaced = next(_comment_cells(last, layout), ([], True))
    fits = cells and not any(map(looks_like_value, cells)) and (not spaced or layout.delimiter in (WHITESPACE, "\t"))
    if fits and (is_data or not re.match(SURELY_COMMENT, last.text)):
        return Row(last.line, last.text, cells)
    if all(map(looks_like_value, names)) or (fits and not spaced):
        notes.doubt(
            f"{layout.path}, line {first.line} ({first.text[:60]!r}) was taken for the header, rather than a comment "
            "above it. If it is a row, pass header=False."
        )
    return None


def _names(header: Row, data: list[Row], layout: Layout, stated: bool, notes: Notes) -> list[str]:
    """A name for each column. A header above no rows, or one that is too long, sets the width."""
    cells = [re.sub(r"^(#+|%+)\s*(?=[^\W\d])", "", header.cells[0]), *header.cells[1:]]
    if not data or any(cells[layout.width :]):
        layout.width = len(cells)
    elif len(cells) < layout.width and any(any(row.cells[len(cells) :]) for row in data):
        one_short = len(cells) == layout.width - 1
        if headings.names_a_list(cells[-1]):
            return cells[:-1] + [f"{cells[-1]}[{i}]" for i in range(layout.width - len(cells) + 1)]
        if one_short and counts_rows([row.cells[0] for row in data]):
            return ["", *cells]
        if one_short and not stated:
            row = next(row for row in data if len(row.cells) == layout.width)
            raise splitting.uneven_row(dataclasses.replace(layout, width=len(cells)), row.line, row.text, layout.width)
        (notes.fact if stated else notes.doubt)(
            f"The header of {layout.path} has {len(cells)} names for {layout.width} columns, and was taken to name the "
            f"first ones. Pass header=True to confirm, or else skip_rows={header.line} and the columns' positions."
        )
        return cells + [f"column_{i}" for i in range(len(cells), layout.width)]
    return _padded(cells, layout.width)
