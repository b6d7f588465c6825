"""Paths, memory limits, and packages that do not fit together."""

import importlib
import sys
import types

import numpy as np
import proclimits
import pytest
import torch

import gbpipes as gb
from gbpipes.cli import main
from gbpipes.core import errors as _errors
from gbpipes.engine import ranks


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "edges.csv").write_text("0,1\n1,2\n")
    assert main(["convert", "~/edges.csv", "-o", "~/data"]) == 0
    assert main(["profile", "~/data", "--save-sizes", "~/sizes.json"]) == 0
    assert gb.FixedSizes.load("~/sizes.json") == gb.FixedSizes.load(tmp_path / "sizes.json")


@pytest.mark.parametrize("value", [None, "", 3, b"bytes"])
def test_what_is_no_path_is_refused(value):
    with pytest.raises(TypeError, match="folder must be a path"):
        _errors.as_path("folder", value)


def test_the_memory_limit_of_a_container_counts(monkeypatch):
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: types.SimpleNamespace(limit=2**29))
    _errors.check_fits_memory(2**29, "This", "")
    with pytest.raises(MemoryError, match="container or job is limited to 0.5 GiB"):
        gb.from_edges(([0], [1]), 2**28)
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: None)
    with pytest.raises(MemoryError, match="this machine has"):
        _errors.check_fits_memory(2**60, "This", "")


@pytest.mark.parametrize(("limit", "cores"), [(None, 16), (2.5, 3), (0.1, 1)])
def test_the_cpu_limit_of_a_container_counts(monkeypatch, limit, cores):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: limit)
    monkeypatch.setattr(ranks, "_allowed_cores", lambda _: 16)
    monkeypatch.setattr(ranks, "_quota", ranks._quota.__wrapped__)
    assert ranks.usable_cores() == cores


def failing(error):
    def call(*_):
        raise error

    return call


@pytest.mark.parametrize("error", [ModuleNotFoundError("torchdata.datapipes"), FileNotFoundError("libgraphbolt.so")])
@pytest.mark.parametrize(
    ("version", "platform", "remedy"),
    [((3, 11), "linux", "pip install dgl==1.1.3"), ((3, 12), "linux", "No DGL"), ((3, 11), "win32", "No DGL")],
)
def test_a_dgl_that_does_not_load_is_explained(monkeypatch, error, version, platform, remedy):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=f"{error}.*{remedy}.*binaries"):
        patch.setattr(importlib, "import_module", failing(error))
        patch.setattr(_errors, "sys", types.SimpleNamespace(version_info=version, platform=platform))
        _errors.import_extra("dgl", "dgl")


def test_a_pyg_for_an_older_torch_is_explained(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match='pip install "torch<2.16"'):
        patch.setattr(
            importlib, "import_module", failing(AttributeError("module 'torch.jit' has no attribute 'script'"))
        )
        _errors.import_extra("torch_geometric", "pyg")
    with monkeypatch.context() as patch, pytest.raises(AttributeError, match="another fault"):
        patch.setattr(importlib, "import_module", failing(AttributeError("another fault")))
        _errors.import_extra("torch_geometric", "pyg")


@pytest.mark.parametrize(("numpy", "fitting"), [("1.26.4", "pyarrow<26"), ("2.0.2", "pyarrow>=16")])
def test_a_pyarrow_for_another_numpy_is_explained(monkeypatch, numpy, fitting):
    readers = importlib.import_module("gbpipes.datasets.readers")
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=f'NumPy {numpy} .*pip install "{fitting}"'):
        patch.setattr(importlib, "import_module", failing(ImportError("pyarrow requires another NumPy")))
        patch.setattr(np, "__version__", numpy)
        importlib.reload(readers)
    assert sys.modules[readers.__name__] is readers


def test_a_torch_for_another_numpy_is_explained(monkeypatch):
    monkeypatch.setattr(torch, "from_numpy", failing(RuntimeError("Numpy is not available")))
    with pytest.raises(ImportError, match='torch .* does not work with NumPy .*pip install "numpy<2"'):
        _errors.check_torch_reads_numpy()
