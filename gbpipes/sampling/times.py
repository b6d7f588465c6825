"""Seeds' times, and the limits that they put on a graph's times.

Limits are strict, and in the graph's unit: int64 for times that are integers, and float64 for floats. So kernels
know nothing of dates, units or ``inclusive``.
"""

from __future__ import annotations

import datetime
import fractions
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.core.csc import Csc, version_of
from gbpipes.core.dates import TICKS, as_dates, in_unit, unit_of
from gbpipes.core.errors import BadTypeError, BadValueError, check_int, describe, gb_warning
from gbpipes.core.types import as_tensor

TIME_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.float64, torch.float32)
_LEAST, _MOST = -(2**63), 2**63 - 1
_MOST_FLOAT = math.nextafter(2.0**63, 0)
_RECENT = 3 * 10**8, 7 * 10**9  # in seconds, from about 1980 to 2190


class BadDtypeError(BadTypeError, RuntimeError):
    """GraphBolt raises ``AssertionError`` for the dtype of weights, and ``RuntimeError`` for that of times."""


class Times(NamedTuple):
    """A time for each of some seeds."""

    values: torch.Tensor
    """A contiguous int64 or float64 vector."""
    unit: str | None = None
    """If they were given as dates. Numbers are in the graph's unit."""


class Limits(NamedTuple):
    """For each of some seeds, the open interval in which a time is eligible."""

    before: torch.Tensor
    after: torch.Tensor | None = None


def checked_times(name: str, value: Any) -> Times:
    """A vector of numbers or dates."""
    if type(value) is torch.Tensor and value.dtype is torch.int64 and value.ndim == 1 and value.layout is torch.strided:
        return Times(value.contiguous())
    if type(value) is not torch.Tensor and (dates := as_dates(name, value)) is not None:
        return checked_times(name, dates.view(np.int64))._replace(unit=unit_of(dates))
    floats = isinstance(value, (list, tuple)) and any(type(time) is float for time in value)
    times = as_tensor(name, np.array(value) if floats else value)  # torch would round them to float32
    if times.dtype not in TIME_DTYPES or times.ndim == 0 or times.numel() != len(times):
        raise BadDtypeError(
            f"{name} must be a vector of integers, float32, float64 or dates, but is {describe(times)}. Convert it."
        )
    if times.is_floating_point() and (empty := times.isnan()).any():
        raise BadValueError(f"{name} holds NaN in row {int(empty.nonzero()[0, 0])}. Fill it in, or remove the row.")
    if times.dtype is torch.float32 and ((times.abs() > 2**24) & (times.abs() < 2**63)).any():
        gb_warning(
            f"{name} is float32, which rounds times this large by whole units, so later edges may be sampled. "
            "Pass integers, dates, or an array of float64."
        )
    times = times.detach().double() if times.is_floating_point() else times.long()
    return Times(times.reshape(-1).contiguous())


def joined_times(parts: Sequence[Times]) -> Times:
    """The times of several types of seed, end to end."""
    filled = [part for part in parts if len(part.values)] or parts[:1]
    if len(filled) < 2:
        return filled[0] if filled else Times(torch.empty(0, dtype=torch.int64))
    units = {part.unit for part in filled}
    if len({(part.unit is None, part.values.dtype) for part in filled}) > 1:
        raise BadDtypeError("The seeds' times must be all dates, all integers or all floats, but their types mix them.")
    if len(units) == 1:
        return Times(torch.cat([part.values for part in filled]), filled[0].unit)
    unit = max(map(str, units), key=TICKS.__getitem__)
    return Times(torch.cat([_in_finer_unit(part, unit) for part in filled]), unit)


class Clock(NamedTuple):
    """How the time attributes that a stage reads count."""

    unit: str | None = None
    """If they came as dates."""
    floats: bool = False
    recent: bool = False
    """Whether they are dates of our era, beside which a number in another unit stands out."""
    rounded: bool = False
    """Whether they were rounded down. Seeds' times then are too, since the rest of their tick may hold later rows."""

    def limits(self, times: Times, window: Any = None, inclusive: bool = False) -> Limits:
        """The limits of seeds at ``times``. ``window`` is from `width`, or a tensor with a width for each seed."""
        whole, rest = self._ticks(times)
        if self.floats:
            exact = whole.double() if rest is None else whole + rest
            above = torch.full_like(exact, inclusive, dtype=torch.bool)
            if rest is None and not whole.is_floating_point():  # above 2**53, an integer lies between two floats
                rounded = exact.clamp(max=_MOST_FLOAT).long()
                above = rounded <= whole if inclusive else rounded < whole
            before = exact.nextafter(torch.full_like(exact, math.inf)).where(above, exact)
            return Limits(before, None if window is None else exact - window)
        before = whole
        if inclusive or rest is not None:
            before = whole + (whole < _MOST if inclusive or rest is None else rest > 0)
        if window is None:
            return Limits(before)
        width, fraction = _split_floats(window) if isinstance(window, torch.Tensor) else _split_width(window)
        after = whole - width
        after.masked_fill_(after > whole, _LEAST)
        if fraction is not None:
            after -= ((after > _LEAST) & (fraction > (0 if rest is None else rest))).long()
        return Limits(before, after)

    def numbers(self, times: Times, inclusive: bool) -> torch.Tensor:
        """``times`` as numbers in the graph's unit. Dates between two ticks get the tick that admits the same times."""
        if times.unit is None:
            return times.values
        whole, rest = self._ticks(times)
        if rest is None or (inclusive and not self.floats):
            return whole
        return whole + (rest if self.floats else rest > 0)

    def width(self, window: Any) -> int | float:
        """The argument ``window``, a number or a duration, in the graph's unit."""
        if hasattr(window, "to_timedelta64"):  # pandas' durations have nanoseconds
            window = window.to_timedelta64()
        if isinstance(window, (datetime.timedelta, np.timedelta64)):
            span, tick = np.timedelta64(window), np.timedelta64(1, self._known_unit("window is a duration"))
            if np.isnat(span) or unit_of(np.asarray(span)) in ("Y", "M"):
                raise BadValueError(f"window must have a fixed length, but is {span!r}. Give it in days.")
            window = float(span / tick) if span % tick else int(span // tick)
        if not isinstance(window, numbers.Real) or isinstance(window, numbers.Integral):
            return check_int("window", window, 0)
        if not 0 <= float(window) < 2**63:
            raise BadValueError(f"window must be at least 0 and below 2**63, but is {window}.")
        return float(window)

    def _ticks(self, times: Times) -> tuple[torch.Tensor, torch.Tensor | None]:
        whole, rest = self._split(times)
        return whole, None if self.rounded else rest

    def _split(self, times: Times) -> tuple[torch.Tensor, torch.Tensor | None]:
        """``times`` in the graph's unit, as whole ticks and what remains of the next. Floats stay, if it has floats."""
        if times.unit is None:
            if self.recent and len(times.values):
                self._check_scale(float(times.values.max()))
            return (times.values, None) if self.floats else _split_floats(times.values)
        unit = self._known_unit("The seeds' times are dates")
        factor = TICKS[times.unit] // TICKS[unit]
        if factor <= 1:
            return _in_finer_unit(times, unit), None
        return times.values // factor, (times.values % factor).double() / factor

    def _known_unit(self, what: str) -> Any:
        if self.unit is None:
            raise BadDtypeError(
                f"{what}, but the graph's times are plain numbers, whose unit is not known. Pass numbers in that unit, "
                "or give the graph dates, such as times.astype('datetime64[s]')."
            )
        return self.unit

    def _check_scale(self, latest: float) -> None:
        if 0 < latest < math.inf and any(
            abs(power - round(power)) < 1e-9 for power in (math.log2(latest), math.log10(latest))
        ):
            return  # it stands for the end of time
        for unit, ticks in TICKS.items():
            if unit != self.unit and _RECENT[0] * ticks < latest < _RECENT[1] * ticks:
                raise BadValueError(
                    f"The time {latest:.0f} looks like a count of {unit}, but the graph counts in {self.unit}. Pass "
                    f"dates, such as times.astype('datetime64[{unit}]'), or numbers in the graph's unit."
                )


def clock_of(csc: Csc, node_times: str | None, edge_times: str | None) -> Clock:
    """The clock of these attributes, which must agree."""
    if node_times is None and edge_times is not None:
        return _clock(csc, "edge", edge_times)
    clocks = {
        _clock(csc, kind, name) for kind, name in (("node", node_times), ("edge", edge_times)) if name is not None
    }
    if len({clock[:2] for clock in clocks}) > 1:
        told = sorted(f"{'floats' if floats else 'integers'} in {unit or 'no unit'}" for unit, floats, *_ in clocks)
        raise BadDtypeError(
            f"The node times {node_times!r} and the edge times {edge_times!r} must count alike, but are "
            f"{' and '.join(told)}. Give both as dates of one unit, as integers or as floats."
        )
    return max(clocks, default=Clock())._replace(rounded=any(clock.rounded for clock in clocks))


def warn_of_empty_times(csc: Csc, node_times: str | None, edge_times: str | None) -> None:
    """Say how many times are NaN, which no limit admits."""
    for kind, name in (("node", node_times), ("edge", edge_times)):
        values = None if name is None else csc.attribute(kind, name)
        if values is not None and values.is_floating_point() and (count := int(values.isnan().sum())):
            gb_warning(f"{count:,} {kind}s have NaN as their {name!r}, and are never sampled. Fill those times in.")


def _clock(csc: Csc, kind: str, name: str) -> Clock:
    values, (_, unit, rounded) = csc.attribute(kind, name), csc.info(kind, name)
    if unit is None or not len(values):
        return Clock(unit, values.is_floating_point(), rounded=rounded)
    latest = csc.derived(("latest", kind, name, version_of(values)), lambda: float(values.max()))
    return Clock(unit, values.is_floating_point(), latest > _RECENT[0] * TICKS[unit], rounded)


def _in_finer_unit(times: Times, unit: str) -> torch.Tensor:
    dates = times.values.cpu().numpy().view(f"datetime64[{times.unit}]")
    return torch.from_numpy(in_unit("timestamp", dates, unit)).to(times.values.device)


def _split_floats(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    if not values.is_floating_point():
        return values, None
    values = values.clamp(_LEAST, _MOST_FLOAT)
    return values.floor().long(), values - values.floor()


def _split_width(width: float) -> tuple[int, float | None]:
    if isinstance(width, int):
        return width, None
    return int(width), float(fractions.Fraction(repr(width)) % 1)  # 1.3 % 1 is not the float nearest 0.3
