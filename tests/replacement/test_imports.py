import importlib
import os
import sys

import pytest
import torch

import gbpipes
import gbpipes.nn
from gbpipes.replacement.paths import submodules

SPELLINGS = """
import dgl.graphbolt as a
from dgl import graphbolt as b
import dgl
from dgl.graphbolt import DataLoader
from dgl.graphbolt.subgraph_sampler import SubgraphSampler
from dgl.graphbolt.impl.fused_csc_sampling_graph import fused_csc_sampling_graph
from dgl.graphbolt.impl.torch_based_feature_store import *
import dgl.graphbolt.internal as internal
import dgl.nn.pytorch as dglnn
from dgl.nn import HeteroEmbedding
from dgl.nn.pytorch.conv import SAGEConv
from dgl.data.utils import download, extract_archive

assert a is b is dgl.graphbolt is gb and a.__name__ == a.__spec__.name == "gbpipes"
assert (DataLoader, SubgraphSampler, TorchBasedFeature) == (gb.DataLoader, gb.SubgraphSampler, gb.TorchBasedFeature)
assert fused_csc_sampling_graph is gb.fused_csc_sampling_graph is gb.impl.fused_csc_sampling_graph
assert internal is gb.internal and dglnn.SAGEConv is SAGEConv is dgl.nn.SAGEConv
assert dgl.NID == dgl.EID == "_ID" and callable(dgl.seed) and dgl.data.utils.download is download
"""


def check_imports():
    """Returns the names that were imported."""

    def state():
        return sys.modules["dgl"], [*sys.path], [*sys.meta_path], os.environ["PYTHONPATH"]

    before = state()
    gbpipes.replace_graphbolt()
    assert state() == before
    exec(SPELLINGS, names := {"gb": gbpipes})
    for missing in ("datapipes", "pipes"):
        with pytest.raises(ImportError, match=f"no module dgl.graphbolt.{missing}"):
            importlib.import_module(f"dgl.graphbolt.{missing}")
    return names


def block():
    pipe = gbpipes.ItemSampler(gbpipes.ItemSet(2, names="seeds"), 2)
    return next(iter(pipe.sample_neighbor(gbpipes.from_edges(([0], [1])), [1]))).blocks[0]


def test_with_dgl_the_rest_stays_dgls(restored):
    dgl = pytest.importorskip("dgl")
    gbpipes.replace_graphbolt()
    names = check_imports()
    assert names["dgl"] is dgl and names["SAGEConv"].__module__.startswith("dgl.")
    assert isinstance(block(), dgl.DGLGraph)


def test_without_dgl_there_are_stand_ins(without_dgl):
    names = check_imports()
    assert (names["SAGEConv"], names["download"]) == (gbpipes.nn.SAGEConv, gbpipes.download)
    assert names["SAGEConv"](3, 4, "mean")(block(), torch.ones(2, 3)).shape == (2, 4)


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import dgl.sparse as dglsp", "dgl.sparse"),
        ("from dgl import function", "dgl.function"),
        ("from dgl.data import CoraGraphDataset", "dgl.data.CoraGraphDataset"),
        ("from dgl.data.utils import load_graphs", "dgl.data.utils.load_graphs"),
        ("from dgl.nn.pytorch import GINConv", "dgl.nn.pytorch.GINConv"),
        ("import dgl; dgl.graph", "dgl.graph"),
        ("import dgl.nn as dglnn; dglnn.GINConv", "dgl.nn.GINConv"),
    ],
)
def test_any_other_name_says_that_it_needs_dgl(without_dgl, code, name):
    with pytest.raises(AttributeError if ";" in code else ImportError, match=f"{name} needs DGL"):
        exec(code, {})


@pytest.mark.parametrize("loads", [True, False])
def test_a_dgl_that_imports_its_own_graphbolt(restored, tmp_path, loads):
    (tmp_path / "dgl").mkdir()
    (tmp_path / "dgl" / "__init__.py").write_text(f"from . import part, graphbolt\nassert {loads}, 'no binary'")
    (tmp_path / "dgl" / "part.py").touch()
    (tmp_path / "dgl" / "graphbolt.py").write_text("raise FileNotFoundError")
    sys.path.insert(0, str(tmp_path))
    for name in [name for name in sys.modules if name.partition(".")[0] == "dgl"]:
        del sys.modules[name]
    with pytest.raises(FileNotFoundError):
        importlib.import_module("dgl")
    gbpipes.replace_graphbolt()
    dgl = importlib.import_module("dgl")
    assert dgl.graphbolt is gbpipes and hasattr(dgl, "part") == loads
    if not loads:
        with pytest.raises(ImportError, match="AssertionError: no binary"):
            importlib.import_module("dgl.part")


def test_every_name_of_every_module_exists():
    for path, module in submodules().items():
        assert importlib.import_module(f"gbpipes.{path}") is module
        assert all(getattr(module, name) is not None for name in module.__all__)
