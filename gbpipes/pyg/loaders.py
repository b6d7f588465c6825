"""Torch loaders of PyG graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler

from gbpipes.core.errors import BadValueError, check_flag, check_int
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.graph_columns import Axis, Field
from gbpipes.packing.graph_levels import UnbatchableError, check_indexable, check_known, gather
from gbpipes.packing.graph_set import (
    GraphSet,
    checked_positions,
    graph_axes,
    graph_sizes,
    select_graphs,
    stored_columns,
    without_subset,
)
from gbpipes.packing.options import FixedSizeOptions, FixedSizeStrategy, OverSizeStrategy, check_options
from gbpipes.packing.overflow import StatsDelta, policy_of
from gbpipes.packing.pyg_graphs import pyg_data, raw_graphs
from gbpipes.packing.sizing import worst_case_options
from gbpipes.padding.stats import PaddingStats, add_counts
from gbpipes.pyg.collaters import Chosen, Collater, FixedSizeCollater, combine
from gbpipes.pyg.stream_packing import TypedStreamPackingSampler
from gbpipes.pyg.torch_parts import SampledSteps, Step, Steps, init_as_copy, init_with_steps, open_pass

_Steps = Steps  # the name in released pickles


class _Graphs(torch.utils.data.Dataset[Any]):
    """A wrapper of the dataset that reads a whole batch at once, from a `GraphSet` if the graphs never change."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset = without_subset(dataset)
        self._set = dataset if isinstance(dataset, GraphSet) else None
        self._model: Any = None
        self._fields: Sequence[Field] = ()

    def _read(self, collater: Collater) -> tuple[Sequence[Axis], Array]:
        """Show the collater every graph, keep them if they are constant, and return their sizes."""
        if self._set is not None:
            self._fields = stored_columns(self._set).layout
            return graph_axes(self._set), graph_sizes(self._set)
        raw: Any = raw_graphs(map(self._dataset.__getitem__, range(len(self))), collater.exclude_keys)
        raw = list(raw) if _is_constant(self._dataset) else raw
        found = collater._infer_layout(raw)
        self._fields = found.fields
        # Where graphs differ in a dtype, PyG promotes it in each batch alone. Only fixed sizes need one for all.
        has_one_dtype = isinstance(collater, FixedSizeCollater) or all(len(t) == 1 for t in found.row_types.values())
        if _is_constant(self._dataset) and has_one_dtype:
            self._set, self._model = GraphSet(gather(raw, found)), self._dataset[0]
        return [*found.counts], np.stack([*found.counts.values()], 1)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __getitems__(self, indices: Any) -> Any:
        if isinstance(indices, Step):
            return Step(map(self.__getitems__, indices))
        if self._set is None:
            return [self._dataset[index] for index in indices]
        return Chosen(select_graphs(self._set, checked_positions(np.asarray(indices), len(self._set))), self._model)


def _is_constant(dataset: Any) -> bool:
    """Whether the graphs are in memory, and the same whenever they are read."""
    in_memory = pyg_data().InMemoryDataset
    while type(dataset) is torch.utils.data.Subset:
        dataset = dataset.dataset
    if isinstance(dataset, in_memory):
        is_plain = type(dataset).get is in_memory.get and type(dataset).__getitem__ is in_memory.__getitem__
        return is_plain and dataset.transform is None
    return type(dataset) in (list, tuple)


class _StepCollater:
    def __init__(self, collater: Collater) -> None:
        self._collater = collater

    def __call__(self, step: Any) -> Any:
        return combine([*map(self._collater, step if isinstance(step, Step) else [step])])


class DataLoader(torch.utils.data.DataLoader):
    """Torch's loader with a `Collater`: the batches of PyG's ``DataLoader``, many times faster.

    A list of graphs, or an ``InMemoryDataset`` without a transform, is copied into columns now, so later changes
    to it are not seen. Any other dataset is read for each batch, as is one whose graphs differ in a dtype.

    Args:
        dataset: Of PyG graphs, or a `GraphSet`.
        batch_size, shuffle: As in torch.
        follow_batch, exclude_keys: As for `Collater`.
        device_iterations: Yield this many mini-batches in each step, as `CombinedBatchingCollater` joins them. They
            need equal edge counts, so ``drop_last`` then defaults to ``True``, and drops an incomplete step.
        kwargs: For torch's loader, except ``collate_fn``.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        follow_batch: Iterable[str] | None = None,
        exclude_keys: Iterable[str] | None = None,
        *,
        device_iterations: int = 1,
        **kwargs: Any,
    ) -> None:
        if init_as_copy(self, super().__init__, kwargs):
            return
        _refuse_collate_fn(kwargs)
        self.device_iterations = check_int("device_iterations", device_iterations, 1)
        if batch_size is not None or self.device_iterations > 1:  # None is for a dataset that yields lists
            batch_size = check_int("batch_size", batch_size, 1)
        shuffle = _check_shuffle(shuffle)
        if not isinstance(dataset, IterableDataset) and not kwargs.keys() & {"sampler", "batch_sampler"}:
            check_indexable("dataset", dataset)
        collater = Collater(follow_batch, exclude_keys)
        collater._stays_on_host = bool(kwargs.get("pin_memory"))
        self.follow_batch, self.exclude_keys = collater.follow_batch, collater.exclude_keys
        graphs = dataset if isinstance(dataset, (IterableDataset, _Graphs)) else _Graphs(dataset)
        if isinstance(graphs, _Graphs) and _is_constant(dataset) and len(graphs):
            with contextlib.suppress(UnbatchableError):  # the collater then leaves each batch to PyG
                graphs._read(collater)
        if self.device_iterations == 1:
            super().__init__(graphs, batch_size, shuffle, collate_fn=_StepCollater(collater), **kwargs)
            return
        drop_last = check_flag("drop_last", kwargs.pop("drop_last", True))
        batches, order = kwargs.pop("batch_sampler", None), None
        if batches is None:
            order = _order(check_indexable("dataset", dataset), shuffle, kwargs)
            steps: Steps = SampledSteps.of(order, batch_size, self.device_iterations, drop_last)
        elif shuffle or batch_size != 1:
            raise BadValueError("A batch_sampler chooses the batches, so leave batch_size and shuffle out.")
        else:
            steps = Steps(batches, self.device_iterations, drop_last)
        collate = _StepCollater(collater)
        init_with_steps(self, super().__init__, steps, order, dataset=graphs, collate_fn=collate, **kwargs)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return open_pass(self, super().__iter__)


class _Counted:
    """A batch with its padding statistics, which travel together so that worker processes count too."""

    def __init__(self, batch: Any, delta: StatsDelta) -> None:
        self.batch, self.delta = batch, delta

    def pin_memory(self) -> _Counted:
        return _Counted(self.batch.pin_memory(), self.delta)


class _FixedStepCollater:
    def __init__(self, collater: FixedSizeCollater, count: int, skips: bool) -> None:
        self._collater, self._count, self._skips = collater, count, skips

    def __call__(self, step: list[Any]) -> _Counted:
        collater, total = self._collater, StatsDelta()
        chosen = [part if isinstance(part, Chosen) else collater._in_columns(part) for part in step]
        nothing = chosen[0]._replace(graphs=chosen[0].graphs[:0])
        batches = []
        for part in chosen + [nothing] * (self._count - len(chosen)):
            if self._skips and not collater._fits(part.graphs):
                total.update(overflows=1, skipped_batches=1, skipped_graphs=len(part.graphs))
                part = nothing
            batch, delta = collater._padded(part)
            batches.append(batch)
            total.update(delta)
        return _Counted(combine(batches), total)


class FixedSizeDataLoader(torch.utils.data.DataLoader):
    """Torch's loader with a `FixedSizeCollater`: every batch has one shape, the last included.

    Every graph is looked at now, to settle sizes and levels. Datasets are copied or read as in `DataLoader`.

    Args:
        dataset: Of PyG graphs, or a `GraphSet`.
        batch_size: Graph slots, **one of which is for padding**. It must equal ``fixed_size_options.num_graphs``.
        shuffle: Use a new order, and so new packs, in each epoch.
        fixed_size_options: By default, ``FixedSizeOptions.from_dataset(dataset, batch_size)``.
        fixed_size_strategy: How batches are filled. With ``StreamPack`` the limits hold for every type, and a
            loader whose order changes between epochs has no ``len``.
        over_size_strategy: ``Skip`` leaves out a graph that fits no pack. With ``PadToMax`` it yields an all-padding
            batch in place of one that is too large.
        add_pad_masks: Add ``nodes_mask``, ``edges_mask`` and ``graphs_mask``.
        follow_batch, exclude_keys, levels: As for `FixedSizeCollater`.
        device_iterations: Yield this many mini-batches in each step, as `CombinedBatchingCollater` joins them.
            All-padding batches complete the last step, unless ``drop_last``.
        kwargs: For torch's loader, except ``collate_fn``. A ``batch_sampler`` overrides ``shuffle``.

    Attributes:
        padded_batch_size: ``batch_size``.
        fixed_size_options: The sizes in use, with every limit filled in.
        stats: A `PaddingStats`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 2,
        shuffle: bool = False,
        fixed_size_options: FixedSizeOptions | None = None,
        fixed_size_strategy: FixedSizeStrategy = FixedSizeStrategy.PadToMax,
        over_size_strategy: OverSizeStrategy = OverSizeStrategy.Error,
        add_pad_masks: bool = True,
        follow_batch: Iterable[str] | None = None,
        exclude_keys: Iterable[str] | None = None,
        *,
        device_iterations: int = 1,
        levels: Mapping[Any, str] | None = None,
        **kwargs: Any,
    ) -> None:
        if init_as_copy(self, super().__init__, kwargs):
            return
        _refuse_collate_fn(kwargs)
        self.padded_batch_size = check_int("batch_size, which counts a padding graph,", batch_size, 2)
        self.device_iterations = check_int("device_iterations", device_iterations, 1)
        batches, drop_last = kwargs.pop("batch_sampler", None), check_flag("drop_last", kwargs.pop("drop_last", False))
        if not isinstance(fixed_size_strategy, FixedSizeStrategy):
            raise NotImplementedError(f"fixed_size_strategy must be a FixedSizeStrategy, not {fixed_size_strategy!r}.")
        if not isinstance(over_size_strategy, OverSizeStrategy):
            raise NotImplementedError(f"over_size_strategy must be an OverSizeStrategy, not {over_size_strategy!r}.")
        packs, policy = fixed_size_strategy is FixedSizeStrategy.StreamPack, policy_of(over_size_strategy)
        if packs and batches is not None:
            raise BadValueError("StreamPack chooses the batches itself, so it takes no batch_sampler. Use PadToMax.")
        options = FixedSizeOptions(1, 1, batch_size) if fixed_size_options is None else fixed_size_options
        if check_options("fixed_size_options", options).num_graphs != batch_size:
            raise BadValueError(
                f"batch_size must equal fixed_size_options.num_graphs, which is {options.num_graphs}, but is "
                f"{batch_size}. Both count a padding graph."
            )
        trims = ("node" in policy.trims, "edge" in policy.trims)
        collater = FixedSizeCollater(options, add_pad_masks, *trims, follow_batch, exclude_keys, levels=levels)
        collater._stays_on_host = bool(kwargs.get("pin_memory"))
        graphs = _Graphs(check_indexable("dataset", dataset))
        if levels and isinstance(without_subset(dataset), GraphSet):
            raise BadValueError("A GraphSet's levels were settled when it was built. Declare them there.")
        axes, sizes = graphs._read(collater)
        check_known("levels", collater._levels, graphs._fields)
        check_known("pad_values", options.pad_values, graphs._fields)
        if fixed_size_options is None:
            # A row for each slot, or the reserve would refuse a batch of graphs that have no edges.
            collater.fixed_size_options = worst_case_options(axes, np.maximum(sizes, 1), batch_size)
        padding = collater._settle(axes, sizes)
        padding.check_memory(self.device_iterations)
        self.fixed_size_options, self.stats = padding.options, PaddingStats()
        self.follow_batch, self.exclude_keys = collater.follow_batch, collater.exclude_keys

        skips = policy.name == "skip"
        order: Any = _order(dataset, _check_shuffle(shuffle), kwargs) if batches is None else None
        if packs:
            batches = TypedStreamPackingSampler(sizes, padding.limits, order, skips, bool(policy.trims))
            batches.stats = self.stats
        if batches is None:
            steps: Steps = SampledSteps.of(order, batch_size - 1, self.device_iterations, drop_last)
        else:
            steps = Steps(batches, self.device_iterations, drop_last)
        collate = _FixedStepCollater(collater, self.device_iterations, skips)
        init_with_steps(self, super().__init__, steps, order, dataset=graphs, collate_fn=collate, **kwargs)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return map(self._delivered, open_pass(self, super().__iter__))

    def _delivered(self, counted: _Counted) -> Any:
        add_counts(self.stats, counted.delta)
        return counted.batch


def _refuse_collate_fn(kwargs: dict[str, Any]) -> None:
    given = kwargs.pop("collate_fn", None)
    if given is not None and not isinstance(given, _StepCollater):  # Lightning passes a loader's own to its copy
        raise BadValueError("This loader collates for itself, so it takes no collate_fn. Use torch's DataLoader.")


def _check_shuffle(shuffle: Any) -> bool:
    return shuffle is not None and check_flag("shuffle", shuffle)  # None is torch's default


def _order(dataset: Any, shuffle: bool, kwargs: dict[str, Any]) -> Iterable[int]:
    """The sampler that torch's loader would use, which is taken out of ``kwargs``."""
    sampler = kwargs.pop("sampler", None)
    if sampler is not None and shuffle:
        raise BadValueError("A sampler sets the order, so shuffle must be False.")
    if sampler is not None:
        return sampler
    return RandomSampler(dataset, generator=kwargs.get("generator")) if shuffle else SequentialSampler(dataset)
