"""Making ``import dgl.graphbolt`` give gbpipes."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from gbpipes.replacement.paths import submodules
from gbpipes.replacement.stand_in import needs_dgl, stand_ins

_FOR_CHILDREN = str(Path(__file__).with_name("children"))


def replace_graphbolt() -> None:
    """Make ``import dgl.graphbolt`` give gbpipes, in this process and in the Python processes that it starts.

    Call it before importing code that you cannot edit. Where DGL loads, the rest of ``dgl`` stays DGL's. Elsewhere
    ``dgl.nn`` has the layers of `gbpipes.nn`, ``dgl`` has ``NID``, ``EID`` and ``seed``, ``dgl.data.utils`` has
    ``download``, ``extract_archive`` and ``check_sha1``, and any other name says that it needs DGL.

    Child processes are reached through an entry in ``sys.path`` and ``PYTHONPATH``. Calling it again changes nothing.
    """
    gbpipes = sys.modules["gbpipes"]
    if getattr(sys.modules.get("dgl"), "__dict__", {}).get("graphbolt") is not gbpipes or not _finders():
        aliases = {"dgl.graphbolt": gbpipes, **{f"dgl.graphbolt.{name}": own for name, own in submodules().items()}}
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in _finders()]
        sys.path[:] = [entry for entry in sys.path if entry != _FOR_CHILDREN]
        _forget("dgl.graphbolt" if sys.modules.get("dgl") else "dgl", keep="dgl")
        sys.modules.update(aliases)  # first, because DGL 2 imports its GraphBolt, and fails if that does
        failure = None
        try:
            importlib.import_module("dgl")
        except Exception as error:  # its binaries fail to load with FileNotFoundError, OSError and more
            failure = f"{type(error).__name__}: {error}"
            _forget("dgl")
            sys.modules.update(aliases | stand_ins(failure))
        vars(sys.modules["dgl"])["graphbolt"] = gbpipes
        sys.meta_path.insert(0, _Refusals(failure))
    if _FOR_CHILDREN not in sys.path:
        sys.path.insert(1, _FOR_CHILDREN)  # the first entry is the script's folder
    inherited = os.environ.get("PYTHONPATH", "")
    if _FOR_CHILDREN not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_FOR_CHILDREN, inherited]))


def _forget(package: str, keep: str | None = None) -> None:
    for name in list(sys.modules):
        if f"{name}.".startswith(f"{package}.") and name != keep:
            del sys.modules[name]


def _finders() -> list[Any]:
    return [finder for finder in sys.meta_path if isinstance(finder, _Refusals)]


class _Refusals:
    """An import finder that explains each missing module. Those that exist are in ``sys.modules`` already."""

    def __init__(self, failure: str | None) -> None:
        self._failure = failure

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        # The errors name the package, because ``from package import x`` would hide one that named x.
        if name.startswith("dgl.graphbolt."):
            raise ModuleNotFoundError(
                f"gbpipes stands in for dgl.graphbolt, and has no module {name}. Import public names from "
                "dgl.graphbolt itself.",
                name="dgl.graphbolt",
            )
        if self._failure is not None and name.startswith("dgl."):
            raise ModuleNotFoundError(needs_dgl(name, self._failure), name="dgl")
