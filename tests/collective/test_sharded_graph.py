"""Jobs of several processes that share a graph. The checks are in ranks.py."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
import warnings

import pytest

import gbpipes as gb
from tests.collective import ranks
from tests.collective.job import run_job
from tests.pipes.loading import ROOT
from tests.support import random_graph

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")


@pytest.mark.parametrize(
    ("job", "world_size"),
    [
        (ranks.check_alone, 1),
        (ranks.check_everything, 3),
        pytest.param(ranks.check_everything, 2, marks=pytest.mark.slow),
    ],
)
def test_batches_loops_inference_and_failures_across_ranks(job, world_size, tmp_path):
    run_job(job, world_size, tmp_path)


@pytest.mark.parametrize(
    ("world_size", "numbers"), [(2, range(150)), pytest.param(4, range(150, 1000), marks=pytest.mark.slow)], ids=str
)
def test_generated_pipelines_give_the_whole_graphs_batches(world_size, numbers, tmp_path):
    run_job(ranks.check_pipelines, world_size, tmp_path, numbers, seconds=1200)


def test_a_sharded_graph_needs_a_job_and_split():
    with pytest.raises(RuntimeError, match="ShardedGraph needs a process group"):
        gb.ShardedGraph.split(random_graph())
    with pytest.raises(TypeError, match="ShardedGraph.split"):
        gb.ShardedGraph(random_graph())


def run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True)


@pytest.fixture
def machines():
    """Network namespaces for a switch and three machines, whose links carry 20 Mbit/s. They reach nothing else."""
    if not (shutil.which("ip") and shutil.which("tc")):
        pytest.skip("needs ip and tc, from iproute2")
    switch, *names = (f"gbpipes-{os.getpid()}-{name}" for name in ("switch", 0, 1, 2))
    with contextlib.ExitStack() as stack:
        try:
            for name in (switch, *names):
                run(f"ip netns add {name}")
                stack.callback(run, f"ip netns delete {name}")
            run(f"ip -n {switch} link add switch up type bridge")
            for i, name in enumerate(names):
                run(f"ip -n {switch} link add port{i} type veth peer name wire netns {name}")
                run(f"ip -n {switch} link set port{i} master switch up")
                run(f"ip -n {name} address add 192.0.2.{i + 1}/24 dev wire")
                run(f"ip -n {name} link set wire up")
                run(f"ip -n {name} link set lo up")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        for name in names:
            for limit in ("netem delay 5ms rate 20mbit", "tbf rate 20mbit burst 16kb latency 500ms"):
                try:
                    run(f"tc -n {name} qdisc add dev wire root {limit}")
                    break
                except subprocess.CalledProcessError as error:
                    warnings.warn(f"The links lack {limit!r}: {error.stderr.strip()}", stacklevel=1)
        yield switch, names


@pytest.mark.slow
def test_ranks_behind_slow_links_get_the_same_batches_and_notice_a_pulled_cable(machines, tmp_path):
    switch, names = machines
    job = [sys.executable, "-m", ranks.__name__]
    processes = [
        subprocess.Popen(["ip", "netns", "exec", name, *job, str(rank), str(len(names)), tmp_path, "wire"], cwd=ROOT)
        for rank, name in enumerate(names)
    ]
    try:
        while not (tmp_path / "unplug").exists() and all(process.poll() is None for process in processes):
            time.sleep(0.05)
        run(f"ip -n {switch} link set port{len(names) - 1} nomaster")
        assert [process.wait(120) for process in processes] == [0] * len(names)
    finally:
        for process in processes:
            process.kill()
