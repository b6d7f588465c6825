"""Runs the other tests here on the simulated GPU, and compiles what they launched."""

import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

from gbpipes.kernels import gpu_kernels

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

pytestmark = pytest.mark.triton


def python(*arguments, **environment):
    pytest.importorskip("triton", minversion="3.6")
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("options", [[], pytest.param(["--all"], marks=pytest.mark.slow)], ids=["each", "all"])
def test_kernels_match_the_cpu_in_the_interpreter_and_compile_for_sm_90(tmp_path, options):
    launches = str(tmp_path / "launches.jsonl")
    tests = "-m", "pytest", "-q", "-p", "no:cacheprovider", str(HERE), "--ignore", __file__
    tests += ("-m", "triton") if options else ()  # the slow ones too
    assert " passed" in python(*tests, TRITON_INTERPRET="1", GBPIPES_LAUNCHES=launches)
    script = str(HERE / "compile_kernels.py")
    printed = python(script, launches, *options, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path / "cache"))
    sources = "".join(path.read_text() for path in (ROOT / "gbpipes" / "kernels" / "cuda").glob("*.py"))
    assert set(json.loads(printed.splitlines()[-1])) == set(re.findall(r"@kernel\ndef (\w+)", sources))


def test_an_old_triton_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__="2.2.0"))
    with pytest.raises(ImportError, match=r"3\.6 or later, but this is 2\.2\.0"):
        gpu_kernels.__wrapped__()
