"""gbpipes.pyg's neighbour loaders beside PyG's. Set GBPIPES_PYG to the Python of an environment with pyg-lib."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from gbpipes import pyg


@pytest.mark.skipif(not os.environ.get("GBPIPES_PYG"), reason="set GBPIPES_PYG to a Python that has PyG and pyg-lib")
def test_whole_batches_are_pygs(tmp_path):
    from tests.differential import pyg_scenarios

    command = [os.environ["GBPIPES_PYG"], "-m", pyg_scenarios.__name__, tmp_path / "batches.json"]
    subprocess.run(command, check=True, timeout=600, cwd=Path(__file__).parents[2])
    for seed, theirs in enumerate(json.loads((tmp_path / "batches.json").read_text())):
        ours = pyg_scenarios.scenarios(pyg, seed)
        assert [name for name in theirs if ours[name] != theirs[name]] == []
