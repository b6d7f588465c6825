"""Regrouping a stream of small graphs into packs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import datetime
import functools
import itertools
from collections.abc import Generator, Iterable
from typing import Any

import torch
import torch.distributed as dist

from gbpipes.core.errors import BadValueError, check_flag, check_int, gb_warning
from gbpipes.core.keys import BatchContext
from gbpipes.engine.run import close
from gbpipes.engine.step import BatchStream, Placement, RunOptions, Step, Upstream
from gbpipes.kernels.cpu.packing import fill_in_order
from gbpipes.packing.collate import Selection, join
from gbpipes.packing.graph_batch import GraphBatch, on_device, stack
from gbpipes.packing.graph_columns import Columns, check_alike
from gbpipes.packing.graph_padding import Padding, padding_for
from gbpipes.packing.options import FixedSizeOptions, OverSizeStrategy, check_options, saved_limits, with_saved_limits
from gbpipes.packing.overflow import StatsDelta, count_batch, fit, policy_of
from gbpipes.padding.stats import PaddingStats, add_counts
from gbpipes.pipes.base import Pipe, as_pipe
from gbpipes.pipes.chain import (
    all_pipes,
    placement_of,
    sources_of,
    steps_of,
)
from gbpipes.pipes.graph_sources import padding_for_stream, sample_of_graphs
from gbpipes.steps.small_graphs import PackGraphs, graphs_in

_RANK_TIMEOUT = datetime.timedelta(minutes=5)


@dataclasses.dataclass
class _Reader:
    """The packer's position in the upstream batches."""

    cursor: Any
    """The cursor from which the upstream pipe resumes at the batch that is being read."""
    used: int
    """The number of that batch's graphs that are in closed packs, or were skipped."""
    context: BatchContext | None = None
    graphs: Selection | None = None
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    delta: StatsDelta = dataclasses.field(default_factory=StatsDelta)
    """The statistics gathered since the last yield."""


class GraphPacker(Pipe):
    """Regroups graphs into padded packs of one shape, in order: a pack closes when the next graph does not fit.

    Functional form: ``pack``. For a whole `GraphSet`, `PackedSampler` wastes less.

    Args:
        datapipe: Yields `GraphBatch`es of any size, or `MiniBatch`es sampled with ``disjoint=True``.
        options: The sizes of a pack, which hold for every type.
        packs_per_step: Yield this many packs at once, on a new leading axis. All-padding packs fill the last step.
        on_overflow: For a graph too large for an empty pack: ``"error"``, ``"trim"`` or ``"skip"``.
        even_steps: After a `DistributedItemSampler`, yield all-padding packs until every rank has run out.
            Building the stage and taking a step are then collective calls, and a rank that waits for five
            minutes raises.

    Attributes:
        stats: A `PaddingStats`.

    >>> from gbpipes import GraphSet, ItemSampler
    >>> pipe = ItemSampler(GraphSet.from_arrays(num_nodes=[4, 5, 1, 2]), 3).pack(FixedSizeOptions(7, num_graphs=3))
    >>> [pack.graph_ids.tolist() for pack in pipe]
    [[0, -1, -1], [1, 2, -1], [3, -1, -1]]
    """

    _options = ("packs_per_step", "even_steps")

    def __init__(
        self,
        datapipe: Iterable[Any],
        options: FixedSizeOptions,
        *,
        packs_per_step: int | None = None,
        on_overflow: str | OverSizeStrategy = "error",
        even_steps: bool = False,
    ) -> None:
        self.datapipe = as_pipe(datapipe)
        self._sizes, self.stats = copy.deepcopy(check_options("options", options)), PaddingStats()
        self.packs_per_step = None if packs_per_step is None else check_int("packs_per_step", packs_per_step, 1)
        self.even_steps = check_flag("even_steps", even_steps)
        self._policy = policy_of(on_overflow)
        self._given_limits = repr((options.num_nodes, options.num_edges, options.num_graphs))
        self._padding: Padding | None = None
        self._group = self._join_ranks()

    @property
    def sizes(self) -> FixedSizeOptions:
        """``options``, with every limit filled in once a pass has begun."""
        return copy.deepcopy(self._sizes)

    def __len__(self) -> int:
        raise TypeError("The number of packs is not known before they are filled. A PackedSampler has a length.")

    def _join_ranks(self) -> Any:
        is_dealt = any(getattr(part, "world_size", 1) > 1 for part in all_pipes(self.datapipe))
        if not self.even_steps:
            if is_dealt:
                gb_warning("The ranks may get different numbers of packs. To train, pass even_steps=True to pack.")
            return None
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("even_steps needs a process group. Call torch.distributed.init_process_group() first.")
        if placement_of(self.datapipe) is Placement.ON_CALLER:
            raise BadValueError(
                "An earlier stage needs all ranks to read a batch together, but each reads as many as its packs "
                "take. Read sharded features after packing, in a map that calls feature.read(pack.node_ids)."
            )
        return dist.new_group(backend="gloo", timeout=_RANK_TIMEOUT)

    @property
    def _needs_caller(self) -> bool:
        return self.even_steps

    def _describe(self) -> dict[str, Any]:
        return {**super()._describe(), "limits": self._given_limits, "on_overflow": str(self._policy)}

    def _save(self) -> dict[str, Any]:
        self._derive_edge_limit()
        return {"sizes": saved_limits(self._sizes)}

    def _restore(self, saved: dict[str, Any]) -> None:
        self._sizes, self._padding = with_saved_limits(self._sizes, saved["sizes"]), None

    def _steps(self, options: RunOptions) -> list[Step]:
        self._derive_edge_limit()
        before = steps_of(self.datapipe, dataclasses.replace(options, buffered=False))
        return [*before, PackGraphs("PackGraphs", self._open, placement_of(self))]

    def _open(self, upstream: Upstream, options: RunOptions) -> BatchStream:
        position, cursor, used = options.cursor or (0, None, 0)
        stream = upstream(dataclasses.replace(options, cursor=cursor))
        source, epochs = next(iter(sources_of(self.datapipe).items()))
        epoch = -1 if options.calibrating else epochs.upcoming - 1
        blank = BatchContext(
            source.seed, epoch, 0, None, source.rank, source.world_size, calibrating=options.calibrating
        )
        return self._stacks(stream, _Reader(cursor, used), blank, position)

    def _derive_edge_limit(self) -> None:
        if self._padding is None and self._sizes.num_edges is None:
            self._use(padding_for_stream(self.datapipe, self._sizes))

    def _use(self, padding: Padding | None) -> None:
        if padding is not None:
            padding.check_memory(self.packs_per_step or 1)
            self._padding, self._sizes = padding, padding.options

    def _settle(self, columns: Columns) -> Padding:
        padding = self._padding or padding_for(self._sizes, columns)
        if self._padding is None:
            self._use(padding)
        return padding

    def _stacks(self, stream: BatchStream, reader: _Reader, blank: BatchContext, start: int) -> BatchStream:
        count = self.packs_per_step or 1
        with contextlib.closing(self._packs(stream, reader)) as packs:
            try:
                for position in itertools.count(start):
                    step = list(itertools.islice(packs, count))
                    if not (bool(step) if blank.calibrating else self._any_rank_has(bool(step))):
                        break
                    step += [self._empty_pack(reader) for _ in range(count - len(step))]
                    last = reader.context or blank
                    context = BatchContext(last.seed, last.epoch, position, None, last.rank, last.world_size)
                    context.cursor = [position + 1, reader.cursor, reader.used]
                    context.calibrating, context.draws = blank.calibrating, dict(last.draws)
                    if not blank.calibrating:
                        context.on_delivery.append(functools.partial(add_counts, self.stats, reader.delta))
                    reader.delta = StatsDelta()
                    yield context, on_device(step[0] if self.packs_per_step is None else stack(step), reader.device)
            finally:
                close(stream)
        if not blank.calibrating:
            add_counts(self.stats, reader.delta)  # graphs that were skipped after the last pack

    def _packs(self, stream: BatchStream, reader: _Reader) -> Generator[GraphBatch, None, None]:
        """Whenever this yields, ``reader`` is at the first graph that is in no pack."""
        pieces: list[Selection] = []
        room = None
        for reader.context, batch in stream:
            graphs, reader.device = graphs_in(batch)
            if reader.graphs is not None and reader.graphs.columns is not graphs.columns:
                check_alike(reader.graphs.columns, graphs.columns)
            reader.graphs, sizes, padding = graphs, graphs.sizes(), self._settle(graphs.columns)
            room = padding.room if room is None else room
            while reader.used < len(graphs):
                stop = fill_in_order(sizes, reader.used, room)
                if stop > reader.used:
                    pieces.append(graphs[reader.used : stop])
                    reader.used = stop
                    continue
                is_too_large = (sizes[stop] > padding.room).any()
                if pieces and not (is_too_large and self._policy.name == "skip"):
                    yield self._pack(pieces, padding, reader.delta)
                    pieces, room = [], padding.room
                if is_too_large:
                    what = f"Graph {graphs.graph_ids[stop]}"
                    fitted, _ = fit(graphs[stop : stop + 1], padding, self._policy, what, reader.delta)
                    if fitted is not None:
                        pieces, room = [fitted], room - fitted.sizes()[0]
                    reader.used += 1
            reader.cursor, reader.used = reader.context.cursor, 0
        if pieces:
            yield self._pack(pieces, padding, reader.delta)

    def _pack(self, pieces: list[Selection], padding: Padding, delta: StatsDelta) -> GraphBatch:
        graphs = join(pieces)
        count_batch(graphs.totals, padding, delta)
        return graphs.collate(padding)

    def _empty_pack(self, reader: _Reader) -> GraphBatch:
        if reader.graphs is None:  # this rank has read nothing, so it has yet to see the attributes
            reader.graphs, reader.device = next(sample_of_graphs(self.datapipe), (None, reader.device))
        if reader.graphs is None:
            raise BadValueError("This rank has no graphs from which to learn a pack's attributes. Give it some.")
        return self._pack([reader.graphs[:0]], self._settle(reader.graphs.columns), reader.delta)

    def _any_rank_has(self, has_pack: bool) -> bool:
        if self._group is None:
            return has_pack
        flag = torch.tensor([int(has_pack)], device="cpu")
        dist.all_reduce(flag, dist.ReduceOp.MAX, self._group)
        return bool(flag)
