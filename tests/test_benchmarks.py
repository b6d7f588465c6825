"""The benchmarks keep working. Their figures are not looked at here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[1]
COMMANDS = {
    "run.py": ["--cache", "inputs", "--case", "fetch, padded", "--case", "typed", "--case", "relational"],
    "passes.py": ["--cache", "inputs", "--case", "temporal"],
    "limits.py": ["--cache", "inputs"],
    "training.py": ["--cache", "inputs", "--case", "small", "--case", "typed"],
    "accuracy.py": [],
    "features.py": [],
    "files.py": [],
    "hot_nodes.py": [],
    "packing.py": [],
    "paging.py": [],
    "pyg_loaders.py": ["--cache", "inputs", "--case", "relational"],
    "scaling.py": [],
    "tables.py": [],
    "threads.py": ["--cache", "inputs", "--case", "link"],
}


@pytest.mark.skipif(sys.platform != "linux", reason="benchmarks read memory from /proc")
@pytest.mark.parametrize("script", COMMANDS)
def test_a_benchmark_runs_on_a_tiny_input(script, tmp_path, monkeypatch, request):
    arguments = COMMANDS[script]
    if script in ("packing.py", "pyg_loaders.py"):
        pytest.importorskip("torch_geometric")
    if script == "threads.py" and sys.version_info >= (3, 12):
        pytest.skip("a thread cannot see who holds the GIL")
    if script == "accuracy.py":
        arguments = ["--data", request.getfixturevalue("data_dir")]
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=os.pathsep)
    command = [sys.executable, PROJECT / "benchmarks" / script, *arguments, "--tiny"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) >= 3
