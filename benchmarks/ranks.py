"""Running a benchmark as every rank of a job on this machine. It needs Linux.

The ranks talk over the loopback interface, whose counter gives the traffic: keep other loopback traffic low meanwhile.
"""

import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist


class Cost(NamedTuple):
    """Of one batch of one rank."""

    bytes: float
    milliseconds: float


def run_job(work, world_size, *arguments):
    """Call ``work(*arguments)`` in a new process for each rank, and return what rank 0 returns."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gbpipes"])
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        own = [(rank, world_size, store, results, work, arguments) for rank in range(world_size)]
        processes = [context.Process(target=_as_rank, args=given, daemon=True) for given in own]
        for process in processes:
            process.start()
        while running := [process.sentinel for process in processes if process.is_alive()]:
            multiprocessing.connection.wait(running)
            if any(process.exitcode for process in processes):
                break
    if any(process.exitcode for process in processes):
        sys.exit("A rank has failed.")
    return results.get()


def _as_rank(rank, world_size, store, results, work, arguments):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(world_size)}
    torch.set_num_threads(1)  # as torchrun does
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)
    result = work(*arguments)
    if rank == 0:
        results.put(result)
    dist.barrier()
    dist.destroy_process_group()


def mean_over_ranks(*values):
    """The mean of each of these numbers."""
    totals = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(totals)
    return (totals / dist.get_world_size()).tolist()


def cost_of_epoch(loader):
    """Run an epoch on all ranks, and divide its traffic and time among the batches."""
    before, start = _loopback_bytes(), time.perf_counter()
    steps = sum(1 for _ in loader)
    traffic, seconds = _loopback_bytes() - before, time.perf_counter() - start
    return Cost(traffic / steps / dist.get_world_size(), 1000 * seconds / steps)


def _loopback_bytes():
    dist.barrier()
    count = int(re.findall(r"^\s*lo:\s*(\d+)", Path("/proc/net/dev").read_text(), re.MULTILINE)[0])
    dist.barrier()
    return count
