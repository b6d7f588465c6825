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
    """For a new public function, add valid arguments to the tables in ``arguments``."""
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    monkeypatch.chdir(tmp_path)
    assert arguments.findings(name, CALLABLES[name]) == {}
