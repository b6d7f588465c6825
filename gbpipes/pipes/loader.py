"""The loader."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from gbpipes.core.errors import BadTypeError, check_int, describe
from gbpipes.core.positions import flag_in_place_of
from gbpipes.engine.ranks import usable_cores
from gbpipes.engine.step import BatchStream, BatchTimes, Boundary, RunOptions, Step, Upstream
from gbpipes.kernels.rules import UVA_THREADS
from gbpipes.packing.graph_set import GraphSet
from gbpipes.pipes.base import Pipe, as_pipe
from gbpipes.pipes.chain import (
    all_pipes,
    placement_of,
    steps_of,
)


class DataLoader(Pipe):
    """Runs a pipe on a pool of threads, ahead of the consumer. Batches are the same, in the same order.

    At most ``num_workers + 2`` batches are under way. Without ``num_workers`` there are fewer if they would take more
    than both 1 GiB and an eighth of the free memory, and small ones are sampled up to 32 ahead. Leaving the loop ends
    the threads, and a stage's exception reaches the caller as itself, after the batches before it.
    `state_dict` and `load_state_dict` stop and resume it at any batch.

    Args:
        datapipe: The pipe, which is left as it is.
        num_workers: The number of threads. ``None`` uses the cores that the process may use, divided among
            the ranks on this host, unless batches are so cheap that the calling thread is faster alone, or the loop
            trains on those cores and fewer threads keep up with it. 0 uses no thread.
        max_uva_threads: The most GPU threads that read features from pinned memory, which leaves the rest of the GPU
            to training. It is rounded down to groups of 128, of which one always runs. ``None`` sets no limit.
        persistent_workers, overlap_feature_fetch, overlap_graph_fetch: These tuned GraphBolt's internals, and have no
            effect.
        num_gpu_cached_edges, gpu_cache_threshold: Likewise.
    """

    _changes_batches = False
    _max_uva_threads: int | None = UVA_THREADS  # for a loader that was pickled without it

    @flag_in_place_of(  # DGL 2.3. In 2.1 the third is max_uva_threads.
        "max_uva_threads",
        "overlap_feature_fetch",
        "overlap_graph_fetch",
        "num_gpu_cached_edges",
        "gpu_cache_threshold",
        "max_uva_threads",
    )
    def __init__(
        self,
        datapipe: Iterable[Any],
        num_workers: int | None = None,
        persistent_workers: bool = True,
        max_uva_threads: int | None = UVA_THREADS,
        *,
        overlap_feature_fetch: bool = True,
        overlap_graph_fetch: bool = False,
        num_gpu_cached_edges: int = 0,
        gpu_cache_threshold: int = 1,
    ) -> None:
        if isinstance(datapipe, (GraphSet, Dataset)) and not isinstance(datapipe, IterableDataset):
            raise BadTypeError(
                f"This DataLoader runs a pipe and makes no batches, but got {describe(datapipe)}. Give it "
                "ItemSampler(graph_set, batch_size), or pipe(dataset) if the items are batches already. For a PyG "
                "dataset there is also gbpipes.pyg.DataLoader."
            )
        self.datapipe = as_pipe(datapipe)
        self.num_workers = None if num_workers is None else check_int("num_workers", num_workers, 0)
        self._max_uva_threads = None if max_uva_threads is None else check_int("max_uva_threads", max_uva_threads, 0)
        self._times = BatchTimes()

    def __len__(self) -> int:
        return len(self.datapipe)  # type: ignore[arg-type]

    def _steps(self, options: RunOptions) -> list[Step]:
        workers, times = (self._cores(), self._times) if self.num_workers is None else (self.num_workers, None)
        settings: dict[str, Any] = {"workers": workers, "times": times, "max_uva_threads": self._max_uva_threads}

        def with_threads(upstream: Upstream, own: RunOptions) -> BatchStream:
            return upstream(dataclasses.replace(own, **settings))

        before = steps_of(self.datapipe, dataclasses.replace(options, **settings))
        name, chooses = f"DataLoader({workers} threads)", times is not None and workers > 0
        return [*before, Boundary(name, with_threads, placement_of(self), chooses_threads=chooses)]

    def _cores(self) -> int:
        if get_worker_info() is not None:  # torch's loader has spent the cores on processes
            return 0
        return usable_cores(max(vars(part).get("_ranks_on_host") or 1 for part in all_pipes(self)))
