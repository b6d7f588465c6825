"""Columns of dates and times as int64 counts of one unit since 1970."""

from __future__ import annotations

import contextlib
import re

import numpy as np
import pyarrow as pa

from gbpipes.core.dates import TICKS
from gbpipes.core.errors import BadTypeError
from gbpipes.datasets.readers.cells import Cells, NumberReader, looks_like_number
from gbpipes.datasets.readers.times import TimeReader
from gbpipes.datasets.relational.column import Column, read_filled
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import BadFileError

NOT_A_TIME = np.iinfo(np.int64).min
"""What an empty cell becomes. NumPy reads it as ``NaT``."""


class Times:
    """Reads one column. Dates without a zone are in UTC, numbers count seconds, and both are rounded down."""

    def __init__(self, column: Column, unit: str) -> None:
        self._unit = unit
        self._text = TimeReader(column.numbers or NumberReader(None, False), column.day_first, None)
        self.are_numbers = False
        """Whether the column holds plain numbers, which need not be times since 1970 at all."""
        self.rounded = False
        """Whether some value is finer than the unit."""
        kind = (column := column.decoded()).type
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        if not (is_number or column.is_text or pa.types.is_temporal(kind)) or pa.types.is_interval(kind):
            raise BadTypeError(f"The column {column.name!r} must hold dates or numbers, but has the type {kind}.")
        self.values = column.to_numpy(lambda cells: read_filled(cells, self._read, NOT_A_TIME, np.int64), np.int64)

    def _read(self, cells: Cells) -> Array:
        values = cells.values
        if cells.is_text and not looks_like_number(values[0].as_py()):
            for zone in (None, "UTC"):
                with contextlib.suppress(pa.ArrowInvalid):
                    values = values.cast(pa.timestamp("ns", zone))
                    break
        elif pa.types.is_date(values.type):
            values = values.cast(pa.timestamp("ms"))
        if pa.types.is_temporal(values.type):
            ticks = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32()).to_numpy()
            return self._in_unit(cells, ticks.astype(np.int64, copy=False), TICKS[values.type.unit])
        self.are_numbers |= not cells.is_text or looks_like_number(values[0].as_py())
        try:
            seconds = self._text(cells)
        except BadFileError as error:  # whose remedy is an option of read_edges
            raise BadFileError(re.sub(r",? or pass time=False", "", str(error))) from None
        if seconds.dtype.kind == "i":
            return self._in_unit(cells, seconds, 1)
        self._check_range(cells, seconds, TICKS[self._unit])
        whole = np.floor(seconds)
        micro = np.round((seconds - whole) * 10**6).astype(np.int64)  # float64 holds no more of a date
        return whole.astype(np.int64) * TICKS[self._unit] + self._in_unit(cells, micro, 10**6)

    def _in_unit(self, cells: Cells, ticks: Array, per_second: int) -> Array:
        if per_second > TICKS[self._unit]:
            divisor = per_second // TICKS[self._unit]
            counts = ticks // divisor
            self.rounded = self.rounded or bool((counts * divisor != ticks).any())
            return counts
        self._check_range(cells, ticks, TICKS[self._unit] // per_second)
        return ticks * (TICKS[self._unit] // per_second)

    def _check_range(self, cells: Cells, values: Array, factor: int) -> None:
        limit = (2**63 - 1) // factor - 1
        cells.refuse(
            (values > limit) | (values < -limit),
            f"is too far from 1970 to count in {self._unit!r}. Mend it, or choose a coarser time_unit.",
        )
