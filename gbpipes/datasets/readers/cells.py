"""A chunk of one column's values, and parsing them as integers or floats."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import BadFileError

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "?", "-"})
"""What stands for no value in a column of numbers, in lower case. In a column of names these are names."""

_EXPONENT = r"([eE][-+]?\d+)?"
_NUMBER = rf"^[-+]?(\d+([.,]\d*)?|[.,]\d+){_EXPONENT}$"
_WITH_POINT = rf"^[-+]?((\d+|[1-9]\d{{0,2}}([,' ]\d{{3}})+)(\.\d*)?|\.\d+){_EXPONENT}$"
_WITH_COMMA = rf"^[-+]?((\d+|[1-9]\d{{0,2}}([.' ]\d{{3}})+)(,\d*)?|,\d+){_EXPONENT}$"
_ROUNDED = r"^\d[.,]\d{4,5}E\+(1[1-9]|[2-9]\d)$"  # how a spreadsheet shows, and then saves, a long number
_VALUE = re.compile(
    rf"{_NUMBER}|\d{{1,4}}[-/.]\d\d?[-/.]\d|\d\d?[- ][A-Za-z]{{3,9}}[- ]\d{{4}}"
    r"|\{(\}|['\"].*\})$|\[\s*-?\d.*\]$|-?\d[\d.]*[,; ]+-?\d[-\d.]*[,; ][-+\d.,;eE ]+$"
)
_IS_NUMBER = re.compile(_NUMBER).match
_TEXT_TYPES = (pa.string().id, pa.large_string().id)
_EXACT_BELOW = 2.0**53


def looks_like_number(text: str) -> bool:
    """Whether one cell is a number, with either decimal sign."""
    return _IS_NUMBER(text) is not None


def looks_like_value(text: str) -> bool:
    """Whether one cell is a number, a date, a vector or a dict, and so no column's name."""
    return _VALUE.match(text) is not None


def matches(strings: Any, pattern: str) -> Array:
    """Which strings contain ``pattern``."""
    return np.array(pc.match_substring_regex(strings, pattern).fill_null(False).to_numpy(zero_copy_only=False))


def offsets_of(strings: Any) -> Array:
    """Where each of an Arrow array's strings starts in its bytes, and where the last ends."""
    if not len(strings):
        return np.zeros(1, np.int32)
    dtype = np.dtype(np.int64 if pa.types.is_large_string(strings.type) else np.int32)
    return np.frombuffer(strings.buffers()[1], dtype, len(strings) + 1, strings.offset * dtype.itemsize)


def strings_of(offsets: Array, utf8: Array) -> Any:
    """An Arrow array that shares these int64 offsets and bytes, and has not read them."""
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(utf8)])


@dataclasses.dataclass
class Cells:
    """An Arrow array of values, and where they came from."""

    values: Any
    column: str
    """The column's name or position, for messages."""
    place: str
    """The start of a message, such as ``"edges.csv, line"``."""
    numbers: Sequence[int] | Array
    """The line or row of each value."""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_text(self) -> bool:
        """Whether the values are strings."""
        return self.values.type.id in _TEXT_TYPES

    def refuse(self, bad: Array, problem: str) -> None:
        """Raise an error about the first value for which ``bad`` is true, if there is one."""
        if bad.any():
            row = int(bad.argmax())
            value = self.values[row].as_py()
            shown = (
                "an empty cell"
                if value in (None, "")
                else repr(value[:60])
                if isinstance(value, str)
                else repr(value)[:60]
            )
            raise BadFileError(f"{self.place} {self.numbers[row]}, column {self.column}: {shown} {problem}")

    def empty(self) -> Array:
        """Which cells hold nothing at all."""
        empty = pc.is_null(self.values, nan_is_null=True).to_numpy(zero_copy_only=False)
        return empty | (np.diff(offsets_of(self.values)) == 0) if self.is_text else empty

    def missing(self) -> Array:
        """Which cells hold nothing, or a word for nothing."""
        if not self.is_text:
            return self.empty()
        words = pc.is_in(pc.utf8_lower(self.values), pa.array(sorted(MISSING), self.values.type))
        return self.empty() | words.to_numpy(zero_copy_only=False)


def stacked(columns: Sequence[Cells]) -> Cells:
    """Equally long columns as one, column after column, so that a wide table costs few calls."""
    first = columns[0]
    try:
        values = pa.concat_arrays([cells.values for cells in columns])
    except pa.ArrowInvalid:  # the types differ
        values = pa.concat_arrays([as_text(cells) for cells in columns])
    name = f"{first.column} or a later one" if len(columns) > 1 else first.column
    return Cells(values, name, first.place, np.tile(first.numbers[: len(first)], len(columns)))  # type: ignore[arg-type]


def folded(names: Any) -> Any:
    """Strings without the differences that come from typing: case, kinds of space, dashes and apostrophes."""
    if matches(names, r"[^ -~]|  ").any():
        names = pc.utf8_normalize(names, "NFKC")
        for pattern, plain in (r"\p{Cf}", ""), (r"[\s\pZ]+", " "), ("[‘’ʼ]", "'"), (r"\p{Pd}", "-"), ("ß", "ss"):
            names = pc.replace_substring_regex(names, pattern, plain)
    return pc.utf8_lower(pc.utf8_trim_whitespace(names))


def first_twins(names: Any, plain: Any) -> tuple[str, str] | None:
    """Two of the distinct ``names`` that have one ``plain`` form, if there are any."""
    if plain.equals(names):
        return None
    codes = pc.dictionary_encode(plain).indices.to_numpy()
    for later in np.flatnonzero(codes != np.arange(len(codes)))[:1]:
        return names[int(codes[later])].as_py(), names[int(later)].as_py()
    return None


def plain_integers(cells: Cells) -> Array | None:
    """The values, if all are integers written in the usual way. This is the quick case of `integers`."""
    values = cells.values
    if values.null_count or not len(values) or not (cells.is_text or pa.types.is_integer(values.type)):
        return None
    if cells.is_text:  # Arrow would also accept 007 and 0x1F, which are names
        offsets = offsets_of(values)
        lengths = np.diff(offsets)
        if not lengths.all():
            return None
        firsts = np.frombuffer(values.buffers()[2], np.uint8).take(offsets[:-1])
        if firsts.min() < ord("0") or ((firsts == ord("0")) & (lengths > 1)).any():
            return None
    try:
        return values.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return None


def integers(cells: Cells, zero_padded: bool = False) -> tuple[Array, Array]:
    """The int64 values, and which cells are exactly such a number, as 7, 7.0 and 7e0 are. 007 is if asked."""
    plain = plain_integers(cells)
    if plain is not None:
        return plain, np.ones(len(plain), bool)
    if pa.types.is_floating(cells.values.type):
        floats = cells.values.to_numpy(zero_copy_only=False)
        exact = (np.abs(floats) <= 2.0 ** (np.finfo(floats.dtype).nmant + 1)) & (floats == np.floor(floats))
        return np.where(exact, floats, 0).astype(np.int64), exact
    text = as_text(cells)
    cells.refuse(
        matches(text, _ROUNDED),
        "is a long number that a spreadsheet has rounded. Export the column again, formatted as text.",
    )
    digits = r"\d+" if zero_padded else r"(0|[1-9]\d*)"
    exact = matches(text, rf"^[-+]?{digits}(\.0*|,0|,00|,0000+)?$")  # 1,000 could be a thousand
    if not matches(text, r"\.").all():  # and so could 1.000, among numbers without a point
        exact &= ~matches(text, r"^[1-9]\d{0,2}\.000$")
    whole = pc.replace_substring_regex(pc.if_else(exact, text, "0"), r"^\+|[.,]0*$", "")
    size = pc.utf8_ltrim(whole, "-0")
    length = np.diff(offsets_of(size))
    exact &= (length < 19) | ((length == 19) & pc.less(size, str(2**63)).to_numpy(zero_copy_only=False))
    values = pc.if_else(exact, whole, "0").cast(pa.int64()).to_numpy()

    scientific = matches(text, rf"^[-+]?{digits}([.,]\d*)?[eE][-+]?\d{{1,2}}$")
    if scientific.any():
        floats = pc.replace_substring(pc.if_else(scientific, text, "0"), ",", ".").cast(pa.float64()).to_numpy()
        scientific &= (np.abs(floats) < _EXACT_BELOW) & (floats == np.floor(floats))
        values = np.where(scientific, np.where(scientific, floats, 0).astype(np.int64), values)
    return values, exact | scientific


def as_text(cells: Cells) -> Any:
    """The values as strings, with nulls empty."""
    try:
        return cells.values.cast(pa.string()).fill_null("")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        cells.refuse(np.ones(len(cells), bool), f"has the type {cells.values.type}, not a number or text.")
        return pa.array([], pa.string())


def are_numbers(cells: Cells) -> Array:
    """Which cells are numbers, with either decimal sign and any grouping of digits."""
    return matches(pc.utf8_normalize(as_text(cells), "NFKC"), f"{_WITH_POINT}|{_WITH_COMMA}")


class NumberReader:
    """Reads one column as float64, with NaN for what is missing. It keeps to the first decimal sign that it sees."""

    def __init__(self, decimal: str | None, comma_is_likely: bool) -> None:
        self._decimal, self._comma_is_likely = decimal, comma_is_likely

    def __call__(self, cells: Cells) -> Array:
        kind = cells.values.type
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            return cells.values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        text = as_text(cells)
        if self._decimal != ",":
            try:
                values = text.cast(pa.float64()).to_numpy()
            except pa.ArrowInvalid:
                pass
            else:
                if self._decimal is None and pc.any(pc.match_substring(text, ".")).as_py():
                    self._decimal = "."
                return values
        return self._read_with_care(cells, text)

    def _read_with_care(self, cells: Cells, text: Any) -> Array:
        missing = cells.missing()
        text = pc.utf8_normalize(pc.if_else(missing, "0", text), "NFKC")  # wide digits, and spaces that do not break
        for pattern, replacement in ((r"(?i)^true$", "1"), (r"(?i)^false$", "0"), ("^\u2212", "-")):
            text = pc.replace_substring_regex(text, pattern, replacement)
        point, comma = matches(text, _WITH_POINT), matches(text, _WITH_COMMA)
        cells.refuse(~point & ~comma, "is not a number. Mend it, or leave the column out.")
        if self._decimal is None and (point != comma).any():
            self._decimal = "." if point[(point != comma).argmax()] else ","
        elif self._decimal is None and matches(text, ",").any():
            if not self._comma_is_likely:
                cells.refuse(
                    matches(text, ","), "could have a decimal comma or a thousands comma. Pass decimal=',' or '.'."
                )
            self._decimal = ","
        decimal = self._decimal or "."
        cells.refuse(
            ~(point if decimal == "." else comma),
            f"does not have {decimal!r} for its decimal sign, as this column does. Use one sign throughout.",
        )
        text = pc.replace_substring_regex(text, "[,' ]" if decimal == "." else "[.' ]", "")
        return np.where(missing, np.nan, pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy())


def as_float32(cells: Cells, values: Array) -> Array:
    """``values`` as float32. One that overflows is an error that names its place in ``cells``."""
    cells.refuse(np.abs(values) > np.finfo(np.float32).max, "is infinite, or too large for float32.")
    return values.astype(np.float32)
