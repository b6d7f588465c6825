"""Assigning IDs to the nodes of one type while their names are read in chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.core.types import TypeName, of_type
from gbpipes.datasets.notes import Notes
from gbpipes.datasets.readers.cells import are_numbers, as_text, first_twins, folded, integers, matches
from gbpipes.datasets.readers.edge_files import End
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import BadFileError

Sink = Callable[[Array], object]

_FEWEST_PENDING = 1 << 21
_MOSTLY = 0.8  # with this share of integers, other text is more likely a fault than a name
_FEWEST_FROM_ONE = 10  # among fewer nodes, 0 may well be without edges by chance
_SPARSE_FROM, _SPARSE_RATIO = 100_000, 10
_MOST_MARKS = (1 << 28) - 57  # a prime, so that IDs with a common factor spread over it


class FoundNames(Exception):
    """IDs that were read as integers so far are names, so reading must start again."""


class Numbering:
    """The mapping from one type's node names to IDs.

    Integers stay as they are unless ``relabel`` is true. Anything else is a name, and numbered in sorted order. That
    order is known only at the end, so a name first gets a *code*: its index in order of appearance.
    """

    def __init__(self, node_type: TypeName, relabel: bool | None, notes: Notes) -> None:
        self._type, self._relabel, self._notes = node_type, relabel, notes
        self._as_names = False
        self.restart()

    def restart(self) -> None:
        """Forget everything but whether the IDs are names."""
        self.count = 0
        """One more than the largest ID."""
        self.smallest = 2**63
        """The smallest ID, if integers are kept."""
        self.names: Any = None
        """An Arrow array, once finished, if the nodes were renumbered."""
        self._seen = 0
        self._recode: Array | None = None
        self._pending: list[tuple[Any, Sink]] = []
        self._num_pending = 0

    @property
    def renumbers(self) -> bool:
        """Whether the IDs differ from what the files hold."""
        return self._as_names or bool(self._relabel)

    def add(self, ends: Sequence[End], sinks: Sequence[Sink]) -> None:
        """Encode columns of nodes. Each column's codes go to its callback in ``sinks``, now or later but in order."""
        for end in ends:
            if end.plain is None:
                end.cells.refuse(end.cells.empty(), "names no node. Fill it in, or remove the row.")
        numbers = None if self._as_names else self._integers(ends)
        self._seen += sum(len(end.cells) for end in ends)
        for i, (end, sink) in enumerate(zip(ends, sinks)):
            if numbers is None:
                text = as_text(end.cells)
                end.cells.refuse(matches(text, "\n"), "runs over several lines. Look for a stray quote.")
                self._defer(text.cast(pa.large_string()), sink)
            elif self._relabel:
                self._defer(pa.array(numbers[i]), sink)
            else:
                self.smallest = min(self.smallest, int(numbers[i].min()))
                if self.smallest < 0:
                    end.cells.refuse(numbers[i] < 0, "is negative. Pass relabel=True to number the nodes from 0.")
                self.count = max(self.count, int(numbers[i].max()) + 1)
                sink(numbers[i].astype(np.int32) if self.count <= 2**31 else numbers[i])

    def _integers(self, ends: Sequence[End]) -> list[Array] | None:
        if all(end.plain is not None for end in ends):
            return [end.plain for end in ends]  # type: ignore[misc]
        read = [integers(end.cells, zero_padded=self._relabel is False) for end in ends]
        if all(exact.all() for _, exact in read):
            return [values for values, _ in read]
        if not self._relabel:
            self._check_names(ends, [exact for _, exact in read])
        self._as_names = True
        if self._seen:
            raise FoundNames
        return None

    def _check_names(self, ends: Sequence[End], exact: list[Array]) -> None:
        """Refuse what would turn integer IDs into names by mistake."""
        digits = [matches(as_text(end.cells), r"^\d+$") for end in ends]  # padded with zeros, or too long
        whole = self._seen + sum(int(mask.sum()) for mask in exact)
        mostly = whole >= _MOSTLY * (self._seen + sum(map(len, exact)))
        only_numbers = all(are_numbers(end.cells).all() for end in ends)
        for end, is_exact, is_digits in zip(ends, exact, digits):
            if self._relabel is False:
                end.cells.refuse(~is_exact, "is not an integer, which relabel=False requires.")
            if mostly or only_numbers:
                end.cells.refuse(
                    ~is_exact & ~is_digits,
                    "is not an integer ID like the others. Mend it, check the columns, or pass relabel=True to "
                    "read all IDs as names.",
                )
        if whole or only_numbers:
            end, is_exact = next(pair for pair in zip(ends, exact) if not pair[1].all())
            row = int(is_exact.argmin())
            doubtful = not only_numbers and 2 * whole > self._seen + sum(map(len, exact))
            (self._notes.doubt if doubtful else self._notes.fact)(
                f"Nodes{of_type(self._type)} are numbered by their names, because of such as "
                f"{end.cells.values[row].as_py()!r} ({end.cells.place} {end.cells.numbers[row]})."
            )

    def _defer(self, values: Any, sink: Sink) -> None:
        # Each flush hashes the known names again, so it waits for as many new values. That keeps the total linear.
        self._pending.append((values, sink))
        self._num_pending += len(values)
        if self._num_pending >= max(self.count, _FEWEST_PENDING):
            self.flush()

    def flush(self) -> None:
        """Send the codes that are waiting, which brings ``count`` up to date."""
        if not self._pending:
            return
        known = [] if self.names is None else [self.names]
        encoded = pc.dictionary_encode(pa.concat_arrays([*known, *(values for values, _ in self._pending)]))
        codes, start = encoded.indices.to_numpy(), self.count
        for values, sink in self._pending:
            sink(codes[start : start + len(values)].copy())
            start += len(values)
        self.names, self.count = encoded.dictionary, len(encoded.dictionary)
        self._pending, self._num_pending = [], 0

    def finish(self) -> None:
        """Send the last codes, and put the names in order."""
        self.flush()
        if self.renumbers and self.names is None:
            self.names = pa.array([], pa.int64())
        if self.names is not None:
            order = pc.sort_indices(self.names).to_numpy()
            self.names, self._recode = self.names.take(order), np.empty(len(order), np.int32)
            self._recode[order] = np.arange(len(order), dtype=np.int32)

    def check_spellings(self) -> None:
        """Warn of names that differ only as they were typed, unless ``relabel=True`` vouches for them."""
        if self._as_names and not self._relabel and (twins := first_twins(self.names, folded(self.names))):
            self._notes.doubt(
                f"The names {twins[0]!r} and {twins[1]!r} differ only in case, spacing or punctuation, and were read "
                f"as two nodes{of_type(self._type)}. Spell them alike, or pass relabel=True to keep them apart."
            )

    def starts_at_one(self, codes: Iterable[Array], stated: bool) -> bool:
        """Whether node 0 exists only because IDs count from 1: as is ``stated``, or as 1 to N all occurring shows."""
        if self._relabel is not None or self.renumbers or not 0 < self.smallest < self.count:
            return False
        if stated or self.smallest > 1 or not _FEWEST_FROM_ONE < self.count <= self._seen + 1:
            return stated
        marks = np.zeros(self.count, bool)
        for chunk in codes:
            marks[chunk] = True
        return bool(marks[1:].all())

    def ids(self, codes: Array) -> Array:
        """The IDs for codes that a sink was given."""
        return codes if self._recode is None else self._recode.take(codes)

    def check_dense(self, codes: Iterable[Array]) -> None:
        """Refuse IDs that would leave most of the graph empty, unless ``relabel=False`` asked for just that."""
        if self._relabel is not None or self.renumbers or self.count <= _SPARSE_FROM:
            return
        enough, used = self.count // _SPARSE_RATIO, self._seen
        if used >= enough:
            marks = np.zeros(min(self.count, _MOST_MARKS), bool)
            since = 0
            for chunk in codes:
                marks[chunk % len(marks)] = True
                since += len(chunk)
                if 4 * since >= len(marks):  # count seldom enough to stay linear
                    since = 0
                    if np.count_nonzero(marks) >= min(enough, len(marks) // 2):
                        return
            used = int(np.count_nonzero(marks))
            if used >= min(enough, len(marks) // 2):
                return
        raise BadFileError(
            f"Node IDs{of_type(self._type)} go up to {self.count - 1:,}, but at most {used:,} of them occur, so the "
            "graph would be mostly empty. Pass relabel=True to number the nodes from 0, or relabel=False to keep "
            "the gaps."
        )
