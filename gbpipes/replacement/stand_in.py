"""The modules that stand in for DGL where it does not load: what GraphBolt's programs use of it, and no more."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

from gbpipes.batch.light_block import EID, NID
from gbpipes.core.errors import dgl_remedy
from gbpipes.core.keys import seed
from gbpipes.interop.graphbolt_utils import check_sha1, download, extract_archive
from gbpipes.replacement.paths import module_of


def needs_dgl(name: str, failure: str) -> str:
    """The message for a name that has no stand-in. ``failure`` says why DGL does not load."""
    return f"{name} needs DGL, which does not load here ({failure}), and gbpipes has no stand-in for it. {dgl_remedy()}"


def stand_ins(failure: str) -> dict[str, ModuleType]:
    """The modules by name, each an attribute of its parent."""
    nn = importlib.import_module("gbpipes.nn")
    layers = {name: getattr(nn, name) for name in nn.__all__}
    convs = {name: layer for name, layer in layers.items() if not name.startswith("Hetero")}
    files = {"check_sha1": check_sha1, "download": download, "extract_archive": extract_archive}
    contents: dict[str, dict[str, Any]] = {
        "dgl": {"NID": NID, "EID": EID, "seed": seed},
        "dgl.random": {"seed": seed},
        "dgl.data": {},
        "dgl.data.utils": files,
        "dgl.nn": layers,
        "dgl.nn.pytorch": layers,
        "dgl.nn.pytorch.conv": convs,
        "dgl.nn.pytorch.hetero": {name: layers[name] for name in layers if name not in convs},
    }
    modules = {name: module_of(name, members, is_package=True) for name, members in contents.items()}
    for name, module in modules.items():
        vars(module)["__getattr__"] = functools.partial(_refuse, name, failure)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules


def _refuse(module: str, failure: str, name: str) -> Any:
    raise AttributeError(needs_dgl(f"{module}.{name}", failure))
