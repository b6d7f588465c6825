"""This process's place among those of a job, and its share of the host's cores and memory."""

from __future__ import annotations

import functools
import math
import os
import platform
from typing import Any, NamedTuple

import torch.distributed as dist

from gbpipes.core.errors import BadValueError, check_int


class Place(NamedTuple):
    """This process's rank, and the seed that all ranks share."""

    rank: int
    world_size: int
    seed: int
    ranks_on_host: int | None = None


def join(seed: int, seed_was_given: bool, num_items: int, rank: int | None, world_size: int | None) -> Place:
    """The place that the caller states, or else that in the default process group, where this is a collective call."""
    if rank is not None or world_size is not None:
        rank, world_size = check_int("rank", rank, 0), check_int("world_size", world_size, 1)
        if rank >= world_size:
            raise BadValueError(f"rank must be below world_size, {world_size}, but is {rank}.")
        if world_size > 1 and not seed_was_given:
            raise BadValueError("With rank and world_size given, the ranks cannot agree on a seed. Pass seed= too.")
        return Place(rank, world_size, seed)
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "A distributed sampler needs a process group. Call torch.distributed.init_process_group() first, "
            "or pass rank, world_size and seed."
        )
    everyone: list[Any] = [(seed, num_items, platform.node())] * dist.get_world_size()
    if len(everyone) > 1:
        dist.all_gather_object(everyone, everyone[0])
    seeds, counts, hosts = zip(*everyone)
    if len(set(counts)) > 1:
        raise BadValueError(
            f"The ranks have {list(counts)} items. Give every rank the whole set: the sampler deals it out."
        )
    return Place(dist.get_rank(), len(everyone), seeds[0], hosts.count(platform.node()))


def usable_cores(ranks_on_host: int | None = None) -> int:
    """This process's share of the cores that it may run on. ``torchrun`` says how many ranks share them."""
    sharing, own = _ranks_sharing(ranks_on_host), _allowed_cores(0)
    # A rank that its launcher has bound to some of the job's cores has its share already.
    job = own if sharing == 1 else max(own, _allowed_cores(os.getppid()))
    return max(1, min(own, min(job, _quota() or job) // sharing))


def free_host_memory() -> int:
    """This process's share of the bytes that the machine, and its container or batch job, have left."""
    import proclimits
    import psutil

    free, budget = psutil.virtual_memory().available, proclimits.get_memory_budget()
    world_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else None
    return int(free if budget is None else min(free, budget.available)) // _ranks_sharing(world_size)


def _ranks_sharing(otherwise: int | None) -> int:
    stated = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(stated) if stated.isdecimal() else otherwise or 1, 1)


def _allowed_cores(process: int) -> int:
    try:
        return len(os.sched_getaffinity(process))
    except (AttributeError, OSError):
        return os.cpu_count() or 1


@functools.cache  # reading it takes 0.2 ms, and every pass asks
def _quota() -> int | None:
    """The cores' worth of time that a container or batch job may use, if that is limited."""
    import proclimits

    limit = proclimits.get_cpu_limit()
    return None if limit is None else math.ceil(limit)
