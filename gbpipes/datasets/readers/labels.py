"""Turning a column of labels into class indices or real numbers, and finding the cells that mean "no label"."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.datasets.notes import Notes
from gbpipes.datasets.readers.cells import (
    MISSING,
    Cells,
    NumberReader,
    as_float32,
    as_text,
    first_twins,
    folded,
    integers,
    matches,
)
from gbpipes.datasets.readers.vectors import holds_vectors
from gbpipes.kernels.cpu.jit import Array

NO_LABEL = -1
_NUMBER = r"^[-+]?[\d.,]*\d([eE][-+]?\d+)?$"
_WORDS = (
    r"(?i)^[<\[(_]*(unknown|unk|unlabell?ed|unclassified|unassigned|unannotated|undefined|unspecified|missing|nil|tbd"
    r"|(no|not)[ _-]?(label|labell?ed|class|data|available|applicable|known)|n\.a\.?|\?+|--+|\.)[>\])_]*$"
)
_NUMBERS = (-100, -99, -999, -9999, -99999)
"""What programs write for no label. -100 is the ``ignore_index`` of torch's losses."""
_LARGE_NUMBERS = (99, 255, 999, 9999, 65535, 99999)


def encode_labels(
    cells: Cells, read: NumberReader | None, no_label: list[Any] | None, path: Path, notes: Notes
) -> tuple[Array, list[Any] | None]:
    """int64 class indices with -1 for none, and each class's value; or float32 numbers with NaN for none, and None."""

    def doubt(value: Any, outcome: str) -> None:
        if no_label is None:
            notes.doubt(
                f"{path} has the label {value!r}, which {outcome}. List the values that mean no label in no_label=, "
                "or give it an empty list if there are none."
            )

    values, exact = integers(cells)
    if no_label is not None:
        words = pa.array([str(value) for value in no_label], pa.string())
        numbers = [float(value) for value in words.to_pylist() if re.fullmatch(r"[-+]?\d+(\.\d*)?", value)]
        absent = pc.is_in(as_text(cells), words).to_numpy(zero_copy_only=False) | (exact & np.isin(values, numbers))
    else:
        absent = matches(cells.values, _WORDS) if cells.is_text else np.zeros(len(cells), bool)
        if absent.any() and not (absent | cells.missing() | matches(cells.values, _NUMBER)).all():
            absent[:] = False  # among other words, these are classes
        elif absent.any() and (absent & ~cells.missing()).any():
            doubt(cells.values[int((absent & ~cells.missing()).argmax())].as_py(), "was read as no label")
    if absent.any():
        cells = Cells(pc.if_else(absent, None, cells.values), cells.column, cells.place, cells.numbers)
    missing = cells.missing()

    if (exact | missing).all():
        found = np.unique(values[~missing])
        negative = found[found < NO_LABEL].tolist()
        if len(negative) == 1 and negative[0] in _NUMBERS and no_label is None and found[-1] < -negative[0]:
            doubt(negative[0], "was read as no label")
            missing, found = missing | (values == negative[0]), found[1:]
        elif len(negative) == 1 and len(found) > 1 and -negative[0] > found[-1]:
            doubt(negative[0], "counts as a class")
        elif len(found) > 1 and found[-1] in _LARGE_NUMBERS and found[-1] > 2 * found[-2]:
            doubt(int(found[-1]), "counts as a class")
        is_sign = found.tolist() == [-1, 1] and NO_LABEL not in (no_label or ())
        if found.min(initial=0) >= NO_LABEL and found.max(initial=0) < max(len(cells), 1 << 16) and not is_sign:
            return np.where(missing, NO_LABEL, values), list(range(found.max(initial=-1) + 1))
        return np.where(missing, NO_LABEL, np.searchsorted(found, values)), found.tolist()

    text = as_text(cells)
    if (matches(text, _NUMBER) & ~matches(text, r"^0\d")).sum() >= 0.8 * (~missing).sum():
        reals = as_float32(cells, (read or NumberReader(None, False))(cells))
        lowest = np.unique(reals[~np.isnan(reals)])[:2]
        if len(lowest) == 2 and lowest[0] in _NUMBERS and lowest[1] > lowest[0] / 2:
            doubt(int(lowest[0]), "counts as a value")
        return reals, None

    classes = pc.unique(text.filter(pa.array(~cells.empty()))).sort()
    names = classes.to_pylist()
    for name, is_word in zip(names, matches(classes, f"{_WORDS}|^-(1|100|999+)$")):
        if (name == "NA" and all(len(other) == 2 for other in names)) or (name == "-" and "+" in names):
            notes.fact(f"{path} has the label {name!r}, which counts as a class.")  # as among continents and signs
        elif is_word or name.casefold() in MISSING:
            doubt(name, "counts as a class")
    if twins := first_twins(classes, pc.utf8_rtrim(folded(classes), ".")):
        notes.doubt(
            f"{path} has the labels {twins[0]!r} and {twins[1]!r}, which count as two classes. If they are one, "
            "spell them alike."
        )
    if holds_vectors(cells):
        notes.doubt(
            f"The labels in {path} are vectors, and each distinct one counts as a class. To read them as numbers, "
            "name their column with features= and pass label=False."
        )
    return pc.index_in(text, classes).fill_null(NO_LABEL).to_numpy().astype(np.int64), names
