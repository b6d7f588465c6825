import contextlib
import importlib
import os
import sys

import pytest

import gbpipes


def dgl_modules():
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "dgl"}


@pytest.fixture
def restored(monkeypatch):
    """Undoes `replace_graphbolt`. DGL is loaded first, since it can be loaded only once."""
    with contextlib.suppress(ImportError):
        importlib.import_module("dgl.nn")
    before = dgl_modules()
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    yield
    for name in dgl_modules():
        del sys.modules[name]
    sys.modules.update(before)
    if "dgl" in before:
        vars(before["dgl"]).pop("graphbolt", None)


@pytest.fixture
def without_dgl(restored):
    sys.modules["dgl"] = None
    gbpipes.replace_graphbolt()
