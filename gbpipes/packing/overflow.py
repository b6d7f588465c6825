"""What happens to small graphs that exceed their fixed sizes, and the count of it."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from gbpipes.core.errors import SizeOverflowError, check_choice
from gbpipes.packing.collate import Selection, select_all
from gbpipes.packing.graph_columns import EDGE, GRAPH, NODE, Columns
from gbpipes.packing.graph_padding import Padding
from gbpipes.packing.options import OverSizeStrategy
from gbpipes.packing.trim_graphs import trim

StatsDelta: TypeAlias = collections.Counter[str]
"""What one batch adds to `PaddingStats` when it is delivered."""


class Policy(NamedTuple):
    """An ``on_overflow`` argument."""

    name: str
    trims: tuple[str, ...] = ()
    """What trimming may remove: ``"node"``, ``"edge"`` or both."""

    def __str__(self) -> str:
        return " ".join([self.name, *self.trims])


_POLICIES = {
    OverSizeStrategy.Error: Policy("error"),
    OverSizeStrategy.Skip: Policy("skip"),
    OverSizeStrategy.TrimNodes: Policy("trim", (NODE,)),
    OverSizeStrategy.TrimEdges: Policy("trim", (EDGE,)),
    OverSizeStrategy.TrimNodesAndEdges: Policy("trim", (NODE, EDGE)),
}


def policy_of(on_overflow: str | OverSizeStrategy, choices: tuple[str, ...] = ("error", "trim", "skip")) -> Policy:
    """Check ``on_overflow``."""
    if isinstance(on_overflow, OverSizeStrategy):
        return _POLICIES[on_overflow]
    name = check_choice("on_overflow", on_overflow, choices)
    return Policy(name, (NODE, EDGE) if name == "trim" else ())


def fit(
    graphs: Selection, padding: Padding, policy: Policy, what: str, delta: StatsDelta
) -> tuple[Selection | None, Padding]:
    """The graphs of one batch and the padding that holds them, after ``policy`` has dealt with any overflow.

    ``None`` means that the graphs are skipped. ``what`` names them in an error, and ``delta`` counts what happened.
    """
    if padding.holds(graphs.totals):
        return graphs, padding
    delta["overflows"] += 1
    if policy.name == "grow":
        return graphs, padding.grown_to_fit(graphs.totals)
    if policy.name == "skip":
        delta["skipped_graphs"] += len(graphs)
        return None, padding
    columns = graphs.copied()
    room = dict(zip(padding.limits, padding.room.tolist()))
    trimmed = trim(columns, {axis: most for axis, most in room.items() if axis[0] in policy.trims})
    if any(trimmed.rows[axis] > most for axis, most in room.items()):
        raise too_large(what, columns.rows.values(), padding, policy)
    count_trimmed(columns, trimmed, delta)
    return select_all(trimmed), padding


def too_large(what: str, totals: Iterable[int], padding: Padding, policy: Policy) -> SizeOverflowError:
    """The error for graphs that the policy does not make fit."""
    remedy = "Raise the sizes" + ("." if policy.trims else ", or choose to trim or skip what exceeds them.")
    return SizeOverflowError(f"{padding.excess(what, totals)} {remedy}")


def count_batch(totals: Iterable[int], padding: Padding, delta: StatsDelta) -> None:
    """Count a padded batch that has these real rows."""
    delta["batches"] += 1
    for ((level, _), limit), total in zip(padding.limits.items(), totals):
        delta[f"real_{level}s"] += total
        delta[f"{level}_slots"] += limit


def count_trimmed(before: Columns, after: Columns, delta: StatsDelta) -> None:
    """Count the rows that trimming removed."""
    for axis, rows in before.rows.items():
        if axis[0] != GRAPH:
            delta[f"trimmed_{axis[0]}s"] += rows - after.rows[axis]
