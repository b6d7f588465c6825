"""Cutting times into a training, a validation and a test period."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.core.dates import TICKS, as_dates, in_unit, unit_of
from gbpipes.core.errors import BadTypeError, BadValueError, describe, gb_warning
from gbpipes.core.types import TypeName, as_tensor, of_type
from gbpipes.graph.fused import FusedCSCSamplingGraph, csc_of
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu.jit import Array

NEVER = 2**63 - 1
"""The time of a row that has none. No seed is later, so temporal samplers never take it."""

PARTS = ("training", "validation", "test")


class NodeTimes(NamedTuple):
    """The times of the nodes to split."""

    values: dict[TypeName, Array]
    unit: str | None
    are_dates: bool
    """Whether the caller gave dates. They get dates back, since a count could be taken for one of another unit."""

    def as_given(self, values: Array) -> Any:
        """Some of the values as a tensor, or as ``datetime64``."""
        return values.view(f"datetime64[{self.unit}]") if self.are_dates else torch.from_numpy(values)

    def cutoffs_as_given(self, cutoffs: tuple[Any, Any]) -> tuple[Any, Any]:
        """The result of `cut` as numbers, or as ``datetime64``."""
        return tuple(self.as_given(np.array(cutoffs, np.int64))) if self.are_dates else cutoffs


def node_times(time: Any, graph: FusedCSCSamplingGraph | None, ids: dict[TypeName, torch.Tensor]) -> NodeTimes:
    """The times of ``ids``, from the arguments ``time`` and ``graph`` of `split_nodes`."""
    dates: dict[TypeName, Array] = {}
    tables: dict[TypeName, Any] = {}
    if isinstance(time, str):
        if graph is None:
            raise BadValueError(f"time is {time!r}, but there is no graph to find it in. Pass graph=, or the times.")
        csc = csc_of(graph)
        whole, info = csc.attribute("node", time), csc.info("node", time)
        for name in ids:
            first, size = csc.schema.node_range(name)
            if list(csc.schema.nodes).index(name) in info.absent:
                raise BadValueError(f"The nodes{of_type(name)} do not have the attribute {time!r}. Leave them out.")
            tables[name] = whole[first : first + size]
        unit = info.unit
    else:
        if None not in ids and not (isinstance(time, Mapping) and time.keys() >= ids.keys()):
            raise BadValueError(f"time must be a dict with the types {list(ids)}, but is {describe(time)}.")
        tables = {name: time if name is None else time[name] for name in ids}
        dates = {name: found for name, own in tables.items() if (found := as_dates("time", own)) is not None}
        unit = max(map(unit_of, dates.values()), key=TICKS.__getitem__, default=None)
        if dates and len(dates) < len(tables):
            raise BadValueError(f"time has dates for {list(dates)}, but numbers for other types. Make them all dates.")
        tables |= {name: in_unit("time", own, str(unit)) for name, own in dates.items()}
    values = {}
    for name, table in tables.items():
        table = np.asarray(table) if isinstance(table, (list, tuple)) or hasattr(table, "to_numpy") else table
        every = torch.from_numpy(as_times("time", as_tensor("time", table)))  # torch would round a list to float32
        values[name] = cpu.take_rows(every, ids[name], f"Node{of_type(name)} in time").numpy()
    return NodeTimes(values, unit, bool(dates))


def as_times(name: str, values: torch.Tensor) -> Array:
    """A vector of times as int64 or float64."""
    if values.ndim != 1 or values.is_complex() or values.dtype == torch.bool:
        raise BadValueError(f"{name} must have one number or date in each row, but is {describe(values)}.")
    return values.detach().to("cpu", torch.float64 if values.is_floating_point() else torch.int64).numpy()


def are_known(times: Array, what: str) -> Array:
    """Which times are neither NaN nor `NEVER`. The others get a warning, and ``what`` is their noun in the plural."""
    known = _known(times)
    if not known.all():
        gb_warning(f"{len(known) - known.sum():,} of {len(known):,} {what} have no time, so they are in no part.")
    return known


def cut(times: Array, shares: list[float], at: Any, unit: str | None) -> tuple[Any, Any]:
    """The times at which validation and test start: those in ``at``, or those that come closest to ``shares``."""
    cutoffs = _by_shares(times, shares) if at is None else _given(at, times, unit)
    wanted = [share > 0 for share in shares] if at is None else [True, cutoffs[0] < cutoffs[1], True]
    sizes = np.bincount(parts_at(times, cutoffs), minlength=3)
    if len(times) and (
        empty := [part for part, size, is_wanted in zip(PARTS, sizes, wanted) if is_wanted and not size]
    ):
        why = "equal times stay together" if at is None else f"at means {cutoffs[0]} and {cutoffs[1]}"
        gb_warning(
            f"The split has no {' and no '.join(empty)} part: the {len(times):,} times run from {times.min()} to "
            f"{times.max()}, and {why}. Choose other times with at=."
        )
    return cutoffs


def parts_at(times: Array, cutoffs: tuple[Any, Any]) -> Array:
    """Each time's part: 0 for training, 1 for validation or 2 for testing; or -1 if it is not known."""
    return np.where(_known(times), (times >= cutoffs[0]).astype(np.int8) + (times >= cutoffs[1]), -1)


def _known(times: Array) -> Array:
    return ~np.isnan(times) if times.dtype.kind == "f" else times != NEVER


def _by_shares(times: Array, shares: list[float]) -> tuple[Any, Any]:
    if not len(times):
        return 0, 0
    ordered = np.sort(times)
    starts = np.append(np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1])), len(times))
    first, second = (int(np.abs(starts - round(share * len(times))).argmin()) for share in (shares[0], sum(shares[:2])))
    train, validation, test = (int(share > 0) for share in shares)
    if len(starts) > train + validation + test:  # there are enough distinct times for no wanted part to be empty
        first = min(max(first, train), len(starts) - 1 - validation - test)
        second = min(max(second, first + validation), len(starts) - 1 - test) if validation else first
    after = np.nextafter(ordered[-1], np.inf) if times.dtype.kind == "f" else ordered[-1] + 1
    cutoffs = [(ordered[starts[i]] if starts[i] < len(times) else after).item() for i in (first, second)]
    return cutoffs[0], cutoffs[1]


def _given(at: Any, times: Array, unit: str | None) -> tuple[Any, Any]:
    if isinstance(at, (str, bytes, dict)) or getattr(at, "ndim", 1) != 1 or not hasattr(at, "__len__") or len(at) != 2:
        raise BadValueError(
            f"at must be two times, at which validation and test start, but is {describe(at)}. For no validation "
            "part, give one time twice."
        )
    first, second = (_one_time(time, unit) for time in at)
    if first > second:
        raise BadValueError(f"at must have the start of validation before that of test, but is {at}.")
    if times.dtype.kind == "f":
        return float(first), float(second)
    low, high = (int(-(-min(max(time, -NEVER), NEVER) // 1)) for time in (first, second))  # rounded up
    return low, high


def _one_time(time: Any, unit: str | None) -> Any:
    """A number, a date or a date in ISO 8601, as a number in ``unit``."""
    if isinstance(time, str):
        try:
            time = datetime.datetime.fromisoformat(time.replace("Z", "+00:00"))
        except ValueError:
            raise BadValueError(f"at has {time!r}, which is not a date such as '2024-01-31 13:45'.") from None
    date = as_dates("at", time)
    if date is None:
        number = time.item() if getattr(time, "ndim", None) == 0 else time
        if isinstance(number, bool) or not isinstance(number, (int, float)) or number != number:
            raise BadTypeError(f"at must hold numbers or dates, but has {describe(time)}.")
        return number
    if unit is None:
        raise BadTypeError(f"at has the date {time}, but the times are plain numbers. Give at as such numbers.")
    if TICKS[unit_of(date)] <= TICKS[unit]:
        return int(in_unit("at", date.reshape(1), unit)[0])
    return -(-int(date.view(np.int64)) // (TICKS[unit_of(date)] // TICKS[unit]))  # rounded up
