"""gbpipes beside the real GraphBolt, on the same random graphs.

Set GBPIPES_GB21 and GBPIPES_GB23 to the Python executables of environments with DGL 2.1 and 2.3.
"""

import json
import os
import subprocess

import pytest

import gbpipes as gb
from tests.differential import scenarios


@pytest.fixture(scope="module", params=[("GBPIPES_GB21", "old"), ("GBPIPES_GB23", "final")], ids=["2.1", "2.3"])
def peer(request, tmp_path_factory):
    """A dialect, and the results of the GraphBolt that speaks it."""
    variable, dialect = request.param
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to a Python that has that GraphBolt")
    path = tmp_path_factory.mktemp("peer") / "results.json"
    subprocess.run([os.environ[variable], scenarios.__file__, dialect, path], check=True, timeout=600)
    return dialect, json.loads(path.read_text())


def differences(ours, theirs, path):
    if isinstance(theirs, dict) and "raised" in theirs:
        yield f"{path}: GraphBolt raised\n{theirs['raised']}"
    elif isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys() and "values" not in ours:
        for key in ours:
            yield from differences(ours[key], theirs[key], f"{path}, {key}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for i, pair in enumerate(zip(ours, theirs)):
            yield from differences(*pair, f"{path}[{i}]")
    elif ours != theirs:
        yield f"{path}:\n  gbpipes   {ours}\n  GraphBolt {theirs}"


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_results_equal_graphbolts(peer, name):
    if name.startswith("dgl_"):
        pytest.importorskip("dgl")
    dialect, results = peer
    found = [
        difference
        for number, theirs in enumerate(results[name])
        for difference in differences(scenarios.run(gb, dialect, name, number), theirs, f"round {number}")
    ]
    if found:
        pytest.fail(f"{len(found)} differences, first:\n" + "\n".join(found[:2]), pytrace=False)
