"""Dates as integers: counts of a unit since 1970 in UTC."""

from __future__ import annotations

import datetime
from typing import Any

import numpy as np

from gbpipes.core.errors import BadTypeError, BadValueError, describe

TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
"""The units of time, coarsest first, with how many of each make a second."""

_DATE_TYPES = (datetime.date, np.datetime64)


def as_dates(name: str, value: Any) -> np.ndarray[Any, Any] | None:
    """``value`` as ``datetime64`` in one of `TICKS`, or ``None`` if it holds no dates.

    It may come from NumPy, pandas, Polars or Arrow, or be Python's dates. One without a zone is taken as UTC.
    """
    if isinstance(value, (list, tuple)):
        value = [date.as_py() for date in value] if value and hasattr(value[0], "as_py") else value  # Arrow's scalars
        if not (value and isinstance(value[0], _DATE_TYPES)):
            return None
        dates = np.array(value, None if isinstance(value[0], np.datetime64) else object)
    elif isinstance(value, _DATE_TYPES):
        dates = np.array(_one_date(name, value))
    elif hasattr(value, "to_numpy") or isinstance(value, np.ndarray):
        zoned = getattr(getattr(value, "dtype", None), "tz", None) is not None  # pandas would give objects
        dates = np.asarray(value, f"datetime64[{value.dtype.unit}]" if zoned else None)
    else:
        return None
    if dates.dtype == object and dates.size and isinstance(dates.flat[0], _DATE_TYPES):
        dates = np.array([_one_date(name, date) for date in dates.flat]).reshape(dates.shape)
    if dates.dtype.kind != "M":
        return None
    if (empty := np.isnat(dates)).any():
        raise BadValueError(f"{name} has no date (NaT) in row {int(empty.argmax())}. Fill it in, or remove the row.")
    unit = unit_of(dates)
    if unit in ("ps", "fs", "as"):
        raise BadTypeError(f"{name} has dtype {dates.dtype}, but the finest unit is ns. Convert it to datetime64[ns].")
    return dates.astype(f"datetime64[{unit if unit in TICKS else 's'}]", copy=False)


def unit_of(dates: np.ndarray[Any, Any]) -> str:
    """The unit of a ``datetime64`` or ``timedelta64`` array."""
    return np.datetime_data(dates.dtype)[0]


def in_unit(name: str, dates: np.ndarray[Any, Any], unit: str) -> np.ndarray[Any, Any]:
    """The result of `as_dates` as int64 counts of ``unit``, which is no coarser than its own."""
    ticks, factor = dates.view(np.int64), TICKS[unit] // TICKS[unit_of(dates)]
    if factor == 1:
        return ticks
    if (beyond := np.abs(ticks) >= 2**63 // factor).any():
        raise BadValueError(
            f"{name} holds {dates.flat[beyond.argmax()]}, which 64 bits cannot count in {unit}. "
            "Give all dates a coarser unit, such as datetime64[us]."
        )
    return ticks * factor


def _one_date(name: str, date: Any) -> np.datetime64:
    if hasattr(date, "to_datetime64"):  # pandas' dates have nanoseconds
        return date.to_datetime64()
    if date is not None and not isinstance(date, _DATE_TYPES):
        raise BadTypeError(f"{name} holds dates, and also {describe(date)}. Make them all dates.")
    if isinstance(date, datetime.datetime) and date.tzinfo is not None:
        date = date.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    return np.datetime64(date)
