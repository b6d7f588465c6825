import signal

import pytest

from tests.stress import arguments

CALLABLES = arguments.public_callables()
NEEDS = {"from_dglgraph": "dgl", "GraphSet.from_dgl": "dgl", "from_scipy": "scipy"}
NEEDS |= {name: "torch_geometric" for name in CALLABLES if "pyg" in name.partition(".")[0] or "aggregation" in name}
NEEDS["GraphSet.from_pyg"] = "torch_geometric"


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer to interrupt a hang")
@pytest.mark.parametrize("name", CALLABLES)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_nonsense_gets_an_error_that_names_it(name, tmp_path, monkeypatch):
    """For a new public function, add valid arguments to the tables in ``valid_arguments``."""
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    monkeypatch.chdir(tmp_path)
    assert arguments.findings(name, CALLABLES[name]) == {}


def test_every_public_signature_is_called_with_nonsense():
    """For a new public method, add an instance of its class to ``valid_arguments.INSTANCES``."""
    pytest.importorskip("torch_geometric")
    assert arguments.never_called(CALLABLES) == []
    fewer = {name: find for name, find in CALLABLES.items() if name not in ("from_tables", "gat.forward")}
    assert arguments.never_called(fewer) == ["from_tables", "nn.GATConv.forward"]
