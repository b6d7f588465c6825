"""Running a function as every rank of a job on this machine. All traffic stays on the loopback interface."""

import multiprocessing
import multiprocessing.connection
import os
import sys
import time

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def join_job(rank, world_size, folder, interface=LOOPBACK):
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=world_size)


def run_job(job, world_size, folder, *arguments, seconds=280):
    """Call ``job(rank, world_size, folder, *arguments)`` in a process for each rank, and require that all succeed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gbpipes", "pytest", "torch._dynamo"])
    own = [(rank, world_size, folder, *arguments) for rank in range(world_size)]
    processes = [context.Process(target=job, args=given, daemon=True) for given in own]
    for process in processes:
        process.start()
    try:
        deadline = time.monotonic() + seconds  # by default less than the timeouts that no check should reach
        while (running := [own.sentinel for own in processes if own.is_alive()]) and time.monotonic() < deadline:
            multiprocessing.connection.wait(running, 1)
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + 2)
        assert [process.exitcode for process in processes] == [0] * world_size
    finally:
        for process in processes:
            process.kill()


def gathered(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone
