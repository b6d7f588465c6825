"""Reading a column of times, written as numbers or as dates."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.core.errors import check_choice
from gbpipes.datasets.readers.cells import Cells, NumberReader, as_text, integers, matches
from gbpipes.kernels.cpu.jit import Array

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE = (
    r"^(?:[a-z]{3,9}, )?(?P<first>\d{1,4}|[a-z]{3,9})(?:[-/ ]|\. ?)(?P<second>\d\d?|[a-z]{3,9})(?:[-/ ]|[.,] ?)"
    r"(?P<third>\d{1,4})"
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second_of_minute>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class TimeReader:
    """Numbers stay as they are, and dates become seconds since 1970, in UTC unless they name their offset.

    The result is int64, or float64 if some have a fraction. With a ``unit``, seconds are rounded to int64 of those.
    """

    def __init__(self, numbers: NumberReader, day_first: bool | None, unit: str | None) -> None:
        self._numbers, self._day_first = numbers, day_first
        self._unit = None if unit is None else check_choice("time_unit", unit, ("s", "ms", "us"))
        self._dates: bool | None = None

    @property
    def unit(self) -> str | None:
        """The unit of the times read so far, if it is known."""
        return self._unit or ("s" if self._dates else None)

    def __call__(self, cells: Cells) -> Array:
        times = self._read(cells)
        if self._unit is None:
            return times
        cells.refuse(np.abs(times) >= 2**62 // _TICKS[self._unit], f"is too many seconds to count in {self._unit}.")
        return np.round(times * _TICKS[self._unit]).astype(np.int64)

    def _read(self, cells: Cells) -> Array:
        values = cells.values
        cells.refuse(cells.empty(), "is no time. Fill it in, or pass time=False.")
        if pa.types.is_date(values.type):
            values = values.cast(pa.timestamp("ms"))
        if pa.types.is_timestamp(values.type):
            self._dates = True
            return _from_ticks(values)
        if self._dates is None and len(cells):
            self._dates = bool(matches(pc.utf8_lower(as_text(cells)[:1]), _DATE)[0])
        if self._dates:
            return self._read_dates(cells)
        whole, exact = integers(cells, zero_padded=True)
        if exact.all():
            return whole
        cells.refuse(
            matches(as_text(cells), r"[:/]|\d-\d|[a-zA-Z]{2}"),
            "is not a time like the column's others: a number, or a date such as 2024-01-31 13:45. "
            "Mend it, or pass time=False.",
        )
        numbers = self._numbers(cells)
        cells.refuse(~np.isfinite(numbers), "is no time. Fill it in, or pass time=False.")
        return numbers.astype(np.int64) if ((numbers == np.floor(numbers)) & (abs(numbers) < 2**53)).all() else numbers

    def _read_dates(self, cells: Cells) -> Array:
        for zone in (None, "UTC"):
            try:
                return _from_ticks(cells.values.cast(pa.timestamp("us", zone)))
            except pa.ArrowInvalid:
                continue
        found = pc.extract_regex(pc.utf8_lower(cells.values), _DATE)
        advice = "Write dates such as 2024-01-31 13:45, or pass time=False."
        cells.refuse(found.is_null().to_numpy(zero_copy_only=False), f"is not a date. {advice}")

        def number(name: str) -> Array:
            text = found.field(name)
            digits = pc.if_else(pc.utf8_is_digit(text), text, "0").cast(pa.int64()).to_numpy()
            month = pc.index_in(pc.utf8_slice_codeunits(text, 0, 3), pa.array(_MONTHS)).fill_null(-1).to_numpy()
            return digits + month + 1

        first, second, third = number("first"), number("second"), number("third")
        year_first = matches(found.field("first"), r"^\d{4}$")
        cells.refuse(~year_first & ~matches(found.field("third"), r"^\d{4}$"), f"has no full year. {advice}")
        day_first = matches(found.field("second"), "[a-z]")
        either = ~year_first & ~day_first & ~matches(found.field("first"), "[a-z]")
        if either.any():
            day_first |= either & self._order(cells, either, first, second)
        year = np.where(year_first, first, third)
        month = np.where(year_first | day_first, second, first)
        day = np.where(year_first, third, np.where(day_first, first, second))

        hour, minute, seconds = number("hour"), number("minute"), number("second_of_minute")
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        days = months.astype("datetime64[D]") + (day - 1)
        halves = matches(found.field("half"), "m")
        real = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
        real &= (hour <= np.where(halves, 12, 23)) & (minute < 60) & (seconds <= 60)
        cells.refuse(~real, "is not in the calendar. Mend it, or pass day_first= if day and month are swapped.")
        hour = np.where(halves, hour % 12 + 12 * matches(found.field("half"), "p"), hour)
        offset = (number("zone_hours") * 60 + number("zone_minutes")) * (1 - 2 * matches(found.field("sign"), "-"))
        whole = ((days.astype(np.int64) * 24 + hour) * 60 + minute - offset) * 60 + seconds
        fraction = pc.binary_join_element_wise("0.", found.field("fraction"), "0", "").cast(pa.float64()).to_numpy()
        return whole + fraction if fraction.any() else whole

    def _order(self, cells: Cells, either: Array, first: Array, second: Array) -> bool:
        """Whether the day comes first, which one day after the 12th settles."""
        if self._day_first is None:
            telling = either & ((first > 12) | (second > 12))
            if telling.any():
                self._day_first = bool(first[telling.argmax()] > 12)
            elif matches(cells.values, r"^\d+\.")[either].all():  # nobody who writes points puts the month first
                self._day_first = True
            else:
                cells.refuse(
                    either & (first != second),
                    "could have its day or its month first. Pass day_first=True or day_first=False.",
                )
        return bool(self._day_first)


def _from_ticks(timestamps: Any) -> Array:
    seconds, ticks = np.divmod(timestamps.cast(pa.int64()).to_numpy(), _TICKS[timestamps.type.unit])
    return seconds + ticks / _TICKS[timestamps.type.unit] if ticks.any() else seconds
