"""Jobs of several processes. Each checks many things, because starting one is costly: see ranks.py."""

import json
import os
import socket
import statistics
import subprocess
import sys

import pytest
import torch

import gbpipes as gb
from tests.collective.job import LOOPBACK, run_job
from tests.features import ranks
from tests.pipes.loading import ROOT


@pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")
@pytest.mark.parametrize(
    ("job", "world_size"), [(ranks.check_everything, 2), (ranks.check_everything, 3), (ranks.check_late_rank, 2)]
)
def test_reads_dealing_gradients_and_failures_across_ranks(job, world_size, tmp_path):
    run_job(job, world_size, tmp_path)


def test_bad_arguments_are_refused():
    with pytest.raises(RuntimeError, match="init_process_group"):
        gb.ShardedFeature.split(torch.zeros(3))
    for timeout in (0, 1e-9, 1e300, float("nan"), "5", None, True):
        with pytest.raises(ValueError, match="timeout"):
            gb.ShardedFeature(torch.zeros(3), timeout=timeout)


@pytest.mark.slow
def test_ranks_under_torchrun_train_on_cora_as_well_as_one_process(data_dir, tmp_path):
    def accuracy(world_size):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        launch = [f"--nproc-per-node={world_size}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        job = ["--module", ranks.__name__, data_dir / "cora" / "cora.npz", tmp_path / "scores.json"]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *launch, *job]
        subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=1800)
        return statistics.mean(json.loads((tmp_path / "scores.json").read_text()))

    scores = [accuracy(world_size) for world_size in (1, 2, 3)]
    print("mean test accuracy of 1, 2 and 3 ranks:", scores)
    assert scores[0] > 0.78 and min(scores[1:]) > scores[0] - 0.015
