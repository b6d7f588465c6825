"""Reading the values of options, and naming options in messages."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from gbpipes.datasets.columns import NameOrPosition

_SWITCHES = ("relabel", "header", "undirected", "day_first", "weight", "time", "id", "label", "verify")
_OPTIONS = (
    *_SWITCHES,
    "source",
    "target",
    "attributes",
    "time_unit",
    "delimiter",
    "comment",
    "decimal",
    "encoding",
    "skip_rows",
    "num_nodes",
    "features",
    "fill",
    "relation",
    "layout",
    "no_label",
)
_FLAGS = {"no_label": "unlabelled"}
_QUOTED = r"""(?<![\w=])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""


def in_flags(message: str, typed: Iterable[str] = ()) -> str:
    """A message of the library, with ``relabel=True`` spelled ``--relabel`` and so on.

    Users' text stays as it is: whatever is in quotes, and the words that were ``typed`` on the command line.
    """

    def flag(match: re.Match[str]) -> str:
        if match["name"] is None:
            return match[0]
        name, value = _FLAGS.get(match["name"], match["name"].replace("_", "-")), match["value"] or ""
        if match["name"] in _SWITCHES and value in ("True", "False"):
            return f"--{name}" if value == "True" else f"--no-{name}"
        return f"--{name} {value}".rstrip()

    paths = [part for word in typed for part in (word, word.partition("=")[2]) if "=" in part]
    words = sorted({*paths, *(os.path.normpath(os.path.expanduser(path)) for path in paths)}, key=len, reverse=True)
    option = rf"(?<= )(?P<name>{'|'.join(_OPTIONS)})=(?P<value>True|False|'[^']*'|\d+)?(?=[\s.,;)]|$)"
    return re.sub("|".join([*map(re.escape, words), _QUOTED, option]), flag, message)


def advice_in_flags(note: str) -> str:
    """`in_flags` for a stored note, whose first sentence may name files that were not typed this time."""
    finding, stop, advice = note.partition(". ")
    return finding + in_flags(stop + advice)


def with_negative_values_joined(words: Sequence[str]) -> list[str]:
    """The words with ``--fanouts -1,-1`` as ``--fanouts=-1,-1``, since argparse would take the value for an option."""
    joined: list[str] = []
    for word in words:
        if joined and re.fullmatch(r"--[\w-]+", joined[-1]) and re.match(r"-[\d.]+[,e]", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def positive(text: str) -> int:
    """A whole number from 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def column(text: str) -> Any:
    """A column's name or position. A number can be either, unless it is written ``name:2020`` or ``position:3``."""
    if stated := re.fullmatch(r"name:(-?\d+)|position:(-?\d+)", text):
        return stated[1] or int(stated[2])
    return NameOrPosition(text) if re.fullmatch(r"-?\d+", text) else text


def columns(text: str) -> list[Any]:
    """Columns, with commas between."""
    return [column(part.strip()) for part in text.split(",")]


def fanouts(text: str) -> list[int]:
    """Parse fanouts, such as ``10,10``."""
    if not re.fullmatch(r"(-1|\d+)(,(-1|\d+))*", text):
        raise argparse.ArgumentTypeError(f"must be a count for each layer, such as 10,10, not {text!r}")
    return [int(part) for part in text.split(",")]


def shares(text: str) -> list[float]:
    """Parse the fractions of a split, such as ``0.8,0.1,0.1`` or ``80,10,10``."""
    try:
        parts = [float(part) for part in re.split("[,/]", text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be three shares, such as 0.8,0.1,0.1, not {text!r}") from None
    return [part / 100 for part in parts] if abs(sum(parts) - 100) < 1e-6 else parts


def add_batch_arguments(parser: argparse.ArgumentParser, batch_size: int) -> None:
    """The options of commands that sample."""
    parser.add_argument("--batch-size", type=positive, default=batch_size, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--fanouts", type=fanouts, default=[10, 10], metavar="A,B", help="neighbours for each layer (default: 10,10)"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
