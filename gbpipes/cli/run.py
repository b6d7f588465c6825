"""``gbpipes run``: a GraphBolt script, unedited."""

from __future__ import annotations

import argparse
import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

import gbpipes

SUMMARY = "run a Python script that imports dgl.graphbolt, with gbpipes in its place"
EXAMPLES = """examples:
  gbpipes run node_classification.py --epochs 3"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument("arguments", metavar="ARGS", nargs="*", default=[], help="the script's own arguments")


def run(script: str, arguments: list[str]) -> int:
    """Run the script in this process as ``python`` would. Its exceptions, ``SystemExit`` too, are left to Python."""
    path = os.path.abspath(script)
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        print(f"gbpipes run: error: cannot open the script {path}: {error.strerror}", file=sys.stderr)
        return 2
    sys.argv = [script, *arguments]
    _set_path(os.path.dirname(os.path.realpath(path)))
    gbpipes.replace_graphbolt()
    # runpy would put the earlier __main__ back before the script's threads and exit handlers have run.
    # __mp_main__ is the script's name in spawned children, and so in the objects that they send back.
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins, __annotations__={})
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except BaseException as error:
        _report_from(error.__traceback__ and error.__traceback__.tb_next)
        raise
    return 0


def _set_path(folder: str) -> None:
    """Put the script's folder where Python put the command's, and keep gbpipes importable in spawned children."""
    if getattr(sys.flags, "safe_path", sys.flags.isolated):
        return
    replaced, sys.path[0] = sys.path[0], folder
    home = str(Path(gbpipes.__file__).parents[1])
    if os.path.abspath(replaced) == home and home not in sys.path:
        sys.path.append(home)


def _report_from(first: TracebackType | None) -> None:
    """Leave this command's frames out of the traceback that Python is about to print."""
    hook = sys.excepthook
    sys.excepthook = lambda kind, error, _: hook(kind, error.with_traceback(first), first)
