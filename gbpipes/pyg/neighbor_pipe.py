"""The pipe inside a PyG neighbour loader: a source of indices, and a stage that turns them into batches."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from gbpipes.batch.convert import sample_of_columns
from gbpipes.batch.itemset import ItemSet
from gbpipes.core.errors import BadValueError, check_choice
from gbpipes.core.keys import BatchContext
from gbpipes.core.sample import Sample
from gbpipes.core.types import as_id_vector
from gbpipes.engine.step import BatchStream, Placement, Read, RunOptions, Step
from gbpipes.kernels import cpu, streams
from gbpipes.kernels.cpu.buffers import pinned_for
from gbpipes.padding.sizes import FixedSizes
from gbpipes.padding.stats import PaddingStats, ShapeCounter, add_counts
from gbpipes.pipes.base import Stage
from gbpipes.pipes.chain import open_stream, steps_of
from gbpipes.pipes.item_sampler import ItemSampler
from gbpipes.pipes.source import CALIBRATION_BATCHES, Source, check_replayed
from gbpipes.pyg.data_output import DataOutput, Fields
from gbpipes.pyg.graph_input import BadArgumentError, Key
from gbpipes.pyg.hop_padding import fitted, likely_sizes, pad, segments_of, slots_of
from gbpipes.pyg.neighbor_sampler import Inputs, Sampling, Subgraph
from gbpipes.sampling.hop import Fanouts
from gbpipes.steps.base import SampleStep
from gbpipes.steps.move import MoveToDevice


def checked_index(index: Any, count: int) -> torch.Tensor:
    """Indices of a loader's ``count`` inputs, as a new int64 vector. Negative ones count from the end."""
    index = as_id_vector("A batch's indices", list(index) if isinstance(index, range) else index).cpu().long()
    index = index.where((index >= 0) | (index < -count), index + count)
    cpu.check_ids(index, count, "Input")
    return index


class BatchSamplerSource(Source):
    """Reads batches of indices from a torch batch sampler, which a resumed pass runs again from its start."""

    def __init__(self, batch_sampler: Any, count: int, seed: int) -> None:
        super().__init__(seed)
        self._batches, self._count = batch_sampler, count
        self.index_sampler: Any = getattr(batch_sampler, "sampler", None)
        self.rank = getattr(self.index_sampler, "rank", 0)
        self.world_size = getattr(self.index_sampler, "num_replicas", 1)

    def __len__(self) -> int:
        return len(self._batches)

    def _steps(self, options: RunOptions) -> list[Step]:
        order, size = self.index_sampler, getattr(self._batches, "batch_size", None)
        if options.calibrating and isinstance(order, DistributedSampler) and size:  # the same for all ranks and epochs
            items = ItemSampler(ItemSet(self._count, "seeds"), size, shuffle=order.shuffle, seed=self.seed)
            return steps_of(items, options)
        return [Read(type(self).__name__, self._emit, Sample)]

    def _emit(self, options: RunOptions) -> BatchStream:
        return self._read(-1 if options.calibrating else self._take_epoch(), options.cursor or 0, options.calibrating)

    def _read(self, epoch: int, start: int, calibrating: bool) -> BatchStream:
        found = 0
        for found, index in enumerate(itertools.islice(self._batches, CALIBRATION_BATCHES if calibrating else None), 1):
            if found > start:
                place = self.seed, epoch, found - 1, None, self.rank, self.world_size
                sample = sample_of_columns({"seeds": {None: checked_index(index, self._count)}})
                yield BatchContext(*place, cursor=found, calibrating=calibrating), sample
        check_replayed(found, start)

    def _describe(self) -> dict[str, Any]:
        size = getattr(self._batches, "batch_size", None)
        return {"stage": type(self).__name__, "batch_size": size, "world_size": self.world_size}

    def _save(self) -> dict[str, Any]:
        epoch = getattr(self.index_sampler, "epoch", None)
        return super()._save() | ({"sampler_epoch": epoch} if type(epoch) is int else {})

    def _restore(self, saved: dict[str, Any]) -> None:
        super()._restore(saved)
        if "sampler_epoch" in saved and hasattr(self.index_sampler, "set_epoch"):
            self.index_sampler.set_epoch(saved["sampler_epoch"])


@dataclasses.dataclass(frozen=True)
class SampleSubgraph(SampleStep):
    """From a `Sample` whose seeds are indices of the loader's inputs to a `Subgraph`."""

    sample: Callable[[torch.Tensor, int], Subgraph]
    """Takes the indices and a random key."""
    gives = Subgraph

    def __call__(self, value: Sample, context: BatchContext) -> Subgraph:
        return self.sample(value.seeds.ids[None], context.next_key("neighbor"))

    @property
    def fanouts_together(self) -> tuple[Fanouts, ...]:
        if not (isinstance(self.sample, AroundNodes) and self.sample.sampling.is_plain):
            return ()
        options = self.sample.sampling.options
        return options.fanouts if options.fits_one_call else ()

    def together(self, values: list[Sample], contexts: list[BatchContext]) -> Iterable[Subgraph]:
        assert isinstance(self.sample, AroundNodes)
        batches = [self.sample.inputs.at(value.seeds.ids[None]) for value in values]
        return self.sample.sampling.from_nodes_together(batches, [context.next_key("neighbor") for context in contexts])


@dataclasses.dataclass(frozen=True)
class AroundNodes:
    """Samples around some of a loader's input nodes."""

    sampling: Sampling
    inputs: Inputs

    def __call__(self, index: torch.Tensor, key: int) -> Subgraph:
        return self.sampling.from_nodes(self.inputs.at(index), key)


@dataclasses.dataclass(frozen=True)
class SampleByUser(SampleStep):
    """`SampleSubgraph` by a user's sampler or ``collate_fn``, on the consumer's thread."""

    collate_fn: Callable[[list[int]], Any]
    gives = Subgraph
    runs_user_code = True
    placement = Placement.ON_CALLER

    def __call__(self, value: Sample, context: BatchContext) -> Subgraph:
        return Subgraph.of(self.collate_fn(value.seeds.ids[None].tolist()))


@dataclasses.dataclass(frozen=True)
class OnCaller(Step):
    """Applies a function on the consumer's thread, where PyG runs a user's transforms."""

    function: Callable[[Any], Any]
    runs_user_code = True
    placement = Placement.ON_CALLER

    def __call__(self, value: Any, context: BatchContext) -> Any:
        return self.function(value)


@dataclasses.dataclass
class HopPadding:
    """A loader's fixed sizes, and what it counts of them."""

    sizes: FixedSizes | None
    """``None`` until they are calibrated."""
    may_grow: bool
    seed_type: Key
    links: bool
    amount: float
    """The number of negatives for each link."""
    stats: PaddingStats = dataclasses.field(default_factory=PaddingStats)
    shapes: ShapeCounter = dataclasses.field(default_factory=lambda: ShapeCounter("Pass larger sizes."))

    @classmethod
    def checked(cls, sizes: Any, on_overflow: Any, *layout: Any) -> HopPadding | None:
        """The padding for a loader's arguments, if they ask for any."""
        may_grow = check_choice("on_overflow", on_overflow, ("grow", "error")) == "grow"
        if sizes is None and not may_grow:
            raise BadValueError("on_overflow has no effect without fixed sizes. Pass sizes='auto' too.")
        if sizes is None or isinstance(sizes, FixedSizes):
            return None if sizes is None else cls(sizes, may_grow, *layout)
        if not (isinstance(sizes, str) and sizes == "auto"):
            raise BadArgumentError(f"sizes must be None, 'auto' or another loader's sizes, but is {sizes!r}.")
        return cls(None, may_grow, *layout)

    def __call__(self, subgraph: Subgraph, context: BatchContext | None) -> Any:
        """The padded subgraph and its masks. It is counted once ``context`` says that it was delivered."""
        if self.sizes is None:
            raise BadValueError("The loader has no batch from which to choose fixed sizes. Pass a FixedSizes.")
        real = segments_of(subgraph, self.seed_type)
        usual = slots_of(self.sizes, real, self.seed_type, self.links)
        slots = fitted(usual, real, self.seed_type, self.links, self.may_grow)
        if context is not None:
            totals = [sum(map(sum, lengths.values())) for lengths in (*real[:2], *slots[:2])]
            counts = dict(zip(("real_nodes", "real_edges", "node_slots", "edge_slots"), totals))
            counts |= {"batches": 1, "overflows": int(slots is not usual)}
            context.on_delivery.append(functools.partial(add_counts, self.stats, counts))
            if slots is not usual:
                context.on_delivery.append(functools.partial(self.shapes.add_grown, repr(slots)))
        return pad(subgraph, real, slots, self.seed_type, self.amount)


@dataclasses.dataclass(frozen=True)
class GatherFields(Step):
    """From a `Subgraph` to the `Fields` of its batch, padded if there are fixed sizes."""

    output: DataOutput
    padding: HopPadding | None
    device: torch.device | None
    """Where to move the whole batch."""
    pin_for: torch.device | None
    """The GPU for which to pin what stays on the host."""

    def __call__(self, value: Subgraph, context: Any) -> Fields:
        padded = self.padding(value, context) if self.padding else (value,)
        reader = self.device if self.device is not None and streams.is_gpu(self.device) else self.pin_for
        with contextlib.nullcontext() if reader is None else pinned_for(reader):
            fields = self.output.fields(*padded)
        if self.device is not None:
            fields = MoveToDevice(self.device).move(self.output.with_unchanged(fields))
        for own in fields.values() if self.pin_for is not None else ():
            for name, rows in own.items():
                if isinstance(rows, torch.Tensor) and rows.is_cpu and rows.layout == torch.strided:
                    own[name] = rows.pin_memory()  # which returns a pinned tensor as it is
        return fields

    @property
    def gpu(self) -> torch.device | None:
        """A GPU on which the batches take memory."""
        return self.device if self.device is not None and streams.is_gpu(self.device) else self.output.gpu

    @property
    def placement(self) -> Placement:
        return Placement.ANYWHERE if self.output.may_read_ahead else Placement.ON_CALLER


class SubgraphStage(Stage):
    """Runs the steps that a loader asks for, and keeps its fixed sizes.

    Args:
        datapipe: Yields indices of the loader's inputs as seeds.
        sampling, finishing: Give the steps, for one pass, up to a `Subgraph` and from there on.
        description: Gives what a state must agree with.
        count, batch_size: The number of inputs, and of those in a full batch if that is known.
    """

    def __init__(
        self,
        datapipe: Source,
        sampling: Callable[[], Sequence[Step]],
        finishing: Callable[[], Sequence[Step]],
        description: Callable[[], dict[str, Any]],
        padding: HopPadding | None,
        count: int,
        batch_size: int | None,
    ) -> None:
        super().__init__(datapipe)
        self._sampling, self._finishing, self._description = sampling, finishing, description
        self._source, self._padding, self._count, self._batch_size = datapipe, padding, count, batch_size

    def sizes(self, options: RunOptions | None = None) -> FixedSizes | None:
        """The fixed sizes, if there are any, calibrated now if need be."""
        padding = self._padding
        if padding is not None and padding.sizes is None:
            # In a small graph, a short last batch leaves more nodes to later hops than a full one does.
            pipes, short = [self], self._count % (self._batch_size or 1)
            if short and self._count > short:
                items = ItemSampler(ItemSet(self._count, "seeds"), short, shuffle=True, seed=self._source.seed)
                pipes.append(SubgraphStage(items, self._sampling, self._finishing, self._description, None, 0, None))
            calibrating = RunOptions(options.workers if options else 0, calibrating=True)
            seen = [segments_of(own, padding.seed_type) for pipe in pipes for _, own in open_stream(pipe, calibrating)]
            if seen:
                most = max(self._batch_size or 1, *(batch.inputs for batch in seen))
                padding.sizes = likely_sizes(seen, most, padding.seed_type, padding.links)
        return None if padding is None else padding.sizes

    def _steps(self, options: RunOptions) -> list[Step]:
        steps = [*steps_of(self.datapipe, options), *self._sampling()]
        if options.calibrating:
            return steps
        self.sizes(options)
        return [*steps, *self._finishing()]

    def _describe(self) -> dict[str, Any]:
        return {**self._description(), "padded": self._padding is not None}

    def _save(self) -> dict[str, Any]:
        sizes = self.sizes()
        return {"sizes": sizes and sizes.to_dict()}

    def _restore(self, saved: dict[str, Any]) -> None:
        if self._padding is not None and saved.get("sizes") is not None:
            self._padding.sizes = FixedSizes.from_dict(saved["sizes"])
