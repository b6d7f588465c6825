"""``benchmarks/check_gpu.sh``: its stages, limits, logs and exit status."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"
STAGES = ["smoke", "inputs", "benchmark", "cpu", "tests"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script needs GNU timeout")


def check(*arguments, python=sys.executable, **environment):
    environment = {**os.environ, "PYTHON": str(python), **environment}
    command = ["bash", BENCHMARKS / "check_gpu.sh", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def verdicts(folder):
    return dict(line.split(",")[0].split()[:2] for line in (folder / "summary.log").read_text().splitlines())


def python_that(tmp_path, cases):
    """Stands in for Python on a machine with a GPU. ``cases`` are those of a shell's ``case`` on its arguments."""
    path = tmp_path / "python"
    path.write_text(f'#!/bin/sh\necho "ran $*"\ncase "$*" in\n{cases}\nesac\n')
    path.chmod(0o755)
    return path


def test_a_stage_that_hangs_leaves_its_log_and_the_others_run(tmp_path):
    hang = f"{sys.executable} -S -c 'import time; print(\"so far\"); time.sleep(600)'"
    done = check(tmp_path / "logs", python=python_that(tmp_path, f"*smoke*) exec {hang};;"), LIMIT="3")
    assert done.returncode == 1
    assert verdicts(tmp_path / "logs") == dict.fromkeys(STAGES, "passed") | {"smoke": "TIMED"}
    log = (tmp_path / "logs" / "smoke.log").read_text()
    assert "so far" in log and "most recent call first" in log


@pytest.mark.parametrize("status", [0, 1])
def test_the_exit_status_is_that_of_the_stages_chosen(tmp_path, status):
    python = python_that(tmp_path, f"*gpu.py?--cache*) exit {status};;")
    done = check(tmp_path, "--cache", "a b", python=python, STAGES="benchmark tests")
    assert done.returncode == status and "ran benchmarks/gpu.py --cache a b" in done.stdout
    assert verdicts(tmp_path) == {"benchmark": "FAILED" if status else "passed", "tests": "passed"}


def test_the_sanitizer_runs_the_kernels_tests_without_torchs_allocator(tmp_path):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text('#!/bin/sh\necho "uncached=$PYTORCH_NO_CUDA_MEMORY_CACHING $*"\nexit 1\n')
    tool.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    assert check(tmp_path, python=python_that(tmp_path, ""), STAGES="tests", SANITIZE="1", PATH=path).returncode == 1
    assert verdicts(tmp_path) == {"tests": "passed", "sanitizer": "FAILED"}
    log = (tmp_path / "sanitizer.log").read_text()
    assert "uncached=1" in log and "tests/gpu/test_kernels.py" in log


def test_an_unknown_stage_is_refused(tmp_path):
    done = check(tmp_path, STAGES="smok")
    assert done.returncode == 2 and "no stage 'smok'" in done.stderr


def test_without_a_gpu_it_says_so_and_fails_unless_tiny(tmp_path):
    done = check("--tiny", CUDA_VISIBLE_DEVICES="", TMPDIR=str(tmp_path))
    assert done.returncode == 0 and "There is no CUDA GPU" in done.stdout
    assert check(tmp_path, python=python_that(tmp_path, "*is_available*) exit 3;;")).returncode == 1


@pytest.mark.parametrize("met", [True, False])
def test_the_benchmark_fails_if_a_target_is_missed(monkeypatch, capsys, met):
    monkeypatch.syspath_prepend(BENCHMARKS)
    gpu = importlib.import_module("gpu")
    monkeypatch.setattr(gpu, "Workload", lambda *_: None)
    monkeypatch.setattr(gpu, "time_loading", lambda _, case: (case, met or case != "fetch"))
    monkeypatch.setattr(gpu, "time_training", lambda _, seeds: (seeds, True))
    assert gpu.benchmark({}, gpu.Size()) == (not met)
    assert ("| fetch | NO |" in capsys.readouterr().out) == (not met)


@pytest.mark.slow
@pytest.mark.triton
def test_every_stage_passes_on_the_simulated_gpu(tmp_path):
    pytest.importorskip("triton", minversion="3.6")
    options = {"SIMULATE": "1", "LIMIT": "900", "PYTEST_ADDOPTS": "-k take_rows"}
    done = check(tmp_path, "--tiny", "--cache", tmp_path / "inputs", **options)
    assert done.returncode == 0, "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert verdicts(tmp_path) == dict.fromkeys(STAGES, "passed")
