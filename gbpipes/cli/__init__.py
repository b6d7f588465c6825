"""The ``gbpipes`` command."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import gbpipes
from gbpipes.cli import convert, demo, info, profile, run, warmup
from gbpipes.cli.arguments import in_flags, with_negative_values_joined
from gbpipes.cli.output import as_json, for_terminal, printable
from gbpipes.core.errors import BadTypeError, GBWarning

_COMMANDS = {"demo": demo, "convert": convert, "info": info, "profile": profile, "warmup": warmup}
_MISTAKES = (OSError, ValueError, MemoryError, ImportError, BadTypeError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The result is 0 for success, 1 for bad input, 2 for bad usage and 130 if interrupted."""
    words = list(sys.argv[1:] if argv is None else argv)
    if len(words) > 1 and words[0] == "run" and not words[1].startswith("-"):  # argparse would read the script's flags
        return run.run(words[1], words[2:])
    parser = _parser()
    try:
        args = parser.parse_args(with_negative_values_joined(words))
    except SystemExit as stop:
        return int(stop.code or 0)
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    if args.command == "run":
        return run.run(args.script, args.arguments)
    for stream in (sys.stdout, sys.stderr):  # a name in a report must not end the run
        with contextlib.suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    command: Any = _COMMANDS[args.command]

    def show_warning(message: Any, *_: Any) -> None:
        print(f"warning: {printable(in_flags(str(message), words))}", file=sys.stderr)

    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
            warnings.simplefilter("always", GBWarning)
            warnings.showwarning = show_warning  # type: ignore[assignment]
            report = command.run(args)
        print(as_json(report) if args.json else command.describe(for_terminal(report)), flush=True)
    except KeyboardInterrupt:
        print(f"\ngbpipes {args.command}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # such as from `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except _MISTAKES as error:
        if args.traceback:
            raise
        print(f"gbpipes {args.command}: error: {printable(_explained(error, words))}", file=sys.stderr)
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gbpipes", description=gbpipes.__doc__)
    parser.add_argument("--version", action="version", version=f"gbpipes {gbpipes.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in {**_COMMANDS, "run": run}.items():
        summary = command.SUMMARY
        own = commands.add_parser(
            name,
            help=summary,
            description=summary[0].upper() + summary[1:] + ".",
            epilog=command.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(own)
        if command is run:  # which makes no report
            continue
        own.add_argument("--json", action="store_true", help="print the report as JSON")
        own.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser


def _explained(error: BaseException, words: Sequence[str]) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return in_flags(str(error), words) or "out of memory"
