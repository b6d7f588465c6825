"""Reading the values of options, and naming options in messages."""

from __future__ import annotations

import argparse
import re
from typing import Any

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
)


def in_flags(message: str) -> str:
    """A message of the library, with ``relabel=True`` spelled ``--relabel`` and so on."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2] or ""
        if match[1] in _SWITCHES and value in ("True", "False"):
            return f"--{name}" if value == "True" else f"--no-{name}"
        return f"--{name} {value}".rstrip()

    return re.sub(rf"(?<= )({'|'.join(_OPTIONS)})=(True|False|'[^']*'|\d+)?(?=[\s.,;)]|$)", flag, message)


def positive(text: str) -> int:
    """A whole number from 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def column(text: str) -> Any:
    """A column's position, or else its name."""
    return int(text) if re.fullmatch(r"-?\d+", text) else text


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
