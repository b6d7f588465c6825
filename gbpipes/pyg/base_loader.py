"""What `NeighborLoader` and `LinkNeighborLoader` share: torch's loader arguments, on the threads of a pipe."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from gbpipes.batch.itemset import ItemSet
from gbpipes.core.errors import BadValueError, check_device, check_flag, check_int, describe, gb_warning
from gbpipes.core.keys import fresh_key, seed_or_fresh
from gbpipes.engine.ranks import usable_cores
from gbpipes.engine.step import Step
from gbpipes.kernels import streams
from gbpipes.padding.sizes import FixedSizes
from gbpipes.padding.stats import PaddingStats
from gbpipes.pipes.distributed import DistributedItemSampler
from gbpipes.pipes.item_sampler import ItemSampler
from gbpipes.pipes.loader import DataLoader
from gbpipes.pipes.source import Source
from gbpipes.pipes.state import as_json, fingerprint
from gbpipes.pyg.data_output import DataOutput, Fields
from gbpipes.pyg.graph_input import BadArgumentError
from gbpipes.pyg.neighbor_pipe import (
    BatchSamplerSource,
    GatherFields,
    HopPadding,
    OnCaller,
    SampleByUser,
    SampleSubgraph,
    SubgraphStage,
    checked_index,
)
from gbpipes.pyg.neighbor_sampler import Inputs, NeighborSampler, Subgraph
from gbpipes.steps.move import MoveToDevice

Sample = Callable[[torch.Tensor, int], Subgraph]
"""Samples for some indices of a loader's inputs, with a random key."""

_SAMPLER_OPTIONS = "replace", "subgraph_type", "disjoint", "temporal_strategy", "time_attr", "weight_attr"


class _SetsEpoch:
    """Lets a torch sampler stand for the loader's own order. Trainers tell by its class how items are dealt."""

    pipe: DataLoader

    def set_epoch(self, epoch: int) -> None:
        """Make the loader's next pass this epoch."""
        self.pipe.sampler.set_epoch(epoch)


class _InOrder(_SetsEpoch, SequentialSampler):
    pass


class _Shuffled(_SetsEpoch, RandomSampler):
    pass


class _DealtOut(_SetsEpoch, DistributedSampler[int]):
    pass


class SubgraphLoader(TorchLoader[Any]):
    """A torch loader by its attributes, whose passes a pipe runs.

    A subclass sets PyG's attributes, calls this constructor, and defines `_sample` and `_foreign_sample`.
    """

    _links: ClassVar[bool]
    _inputs: tuple[list[Any], Inputs] | None = None
    data: Any
    input_data: Any
    neighbor_sampler: Any
    transform: Callable[[Any], Any] | None
    transform_sampler_output: Callable[[Any], Any] | None

    def __init__(
        self,
        count: int,
        amount: float,
        *,
        seed: int | None,
        sizes: Any,
        on_overflow: str,
        device: torch.device | str | int | None,
        distributed: bool,
        rank: int | None,
        world_size: int | None,
        custom_cls: Any = None,
        **options: Any,
    ) -> None:
        for name in ("transform", "transform_sampler_output"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise BadArgumentError(f"{name} must be callable, but is {describe(getattr(self, name))}.")
        for name in ("dataset", "collate_fn"):  # Lightning passes them when it rebuilds a loader
            options.pop(name, None)
        if options.get("batch_size", 1) is None and options.get("batch_sampler") is None:
            raise BadArgumentError("batch_size must be a positive integer, but is None.")
        self.custom_cls, self.on_overflow = custom_cls, on_overflow
        self.device, self._throttle = device, streams.Throttle()
        self._destination()
        self.distributed, self.rank, self.world_size = check_flag("distributed", distributed), rank, world_size
        self._padding = HopPadding.checked(sizes, on_overflow, self.input_data.input_type, self._links, amount)
        threads = options.pop("num_workers", None)
        if seed is None and options.get("generator") is not None:
            seed = int(torch.randint(2**62, (), generator=options["generator"], device=options["generator"].device))
        items, dealt = range(count), distributed or rank is not None or world_size is not None

        source: Source
        if options.get("sampler") is None and options.get("batch_sampler") is None:
            shuffle = check_flag("shuffle", options.pop("shuffle", None) or False)
            size, drop_last = options.get("batch_size", 1), options.get("drop_last", False)
            if isinstance(size, bool) or not isinstance(size, int) or size < 1:
                raise BadArgumentError(f"batch_size should be a positive integer value, but is {describe(size)}.")
            order: dict[str, Any] = {"drop_last": drop_last, "shuffle": shuffle, "seed": seed}
            if dealt:
                order |= {"drop_uneven_inputs": drop_last, "even_steps": not drop_last}
                source = DistributedItemSampler(
                    ItemSet(count, "seeds"), size, rank=rank, world_size=world_size, **order
                )
                options["sampler"] = _DealtOut(items, source.world_size, source.rank, shuffle)  # type: ignore[arg-type]
            else:
                source = ItemSampler(ItemSet(count, "seeds"), size, **order)
                options["sampler"] = _Shuffled(items) if shuffle and count else _InOrder(items)
            self._init_torch(items, threads, options)
        elif dealt and not isinstance(getattr(options.get("batch_sampler"), "sampler", None), _DealtOut):
            raise BadValueError(
                "A sampler or batch_sampler decides each rank's items, so leave out distributed and rank."
            )
        else:
            self._init_torch(items, threads, options)
            source = BatchSamplerSource(self.batch_sampler, count, seed_or_fresh(seed))
            _warn_of_repeats(source.index_sampler)
        size = getattr(self.batch_sampler, "batch_size", None)
        self._stage = SubgraphStage(
            source, self._sampling, self._finishing, self._description, self._padding, count, size
        )
        self._source, self._pipe = source, DataLoader(self._stage, threads)
        self._threads, self._sampler_epoch = self.num_workers, self._epoch_of_sampler()
        self.seed = source.seed
        if isinstance(self.sampler, _SetsEpoch) and not isinstance(source, BatchSamplerSource):
            self.sampler.pipe = self._pipe
        self.__dict__["sizes"] = sizes  # Lightning rebuilds a loader from its __dict__, which the property hides

    def _init_torch(self, items: range, threads: int | None, options: dict[str, Any]) -> None:
        """Have torch check and keep its arguments. It would warn of more workers than cores, which threads may be."""
        threads = usable_cores() if threads is None else check_int("num_workers", threads, 0)
        TorchLoader.__init__(self, items, collate_fn=self.collate_fn, num_workers=min(threads, 1), **options)  # type: ignore[arg-type]
        self.num_workers = threads

    @property
    def sizes(self) -> FixedSizes | None:
        """The fixed sizes, calibrated now if need be, or ``None`` without any."""
        return self._stage.sizes()

    @property
    def stats(self) -> PaddingStats | None:
        """What padding has counted, or ``None`` without fixed sizes."""
        return None if self._padding is None else self._padding.stats

    def __len__(self) -> int:
        return len(self._pipe)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.num_workers != self._threads:
            self._threads = self._pipe.num_workers = check_int("num_workers", self.num_workers, 0)
        if (epoch := self._epoch_of_sampler()) != self._sampler_epoch:  # the user has called its set_epoch
            self._sampler_epoch = epoch
            self._pipe.sampler.set_epoch(epoch)
        return iter(self._pipe)

    def __call__(self, index: Any) -> Any:
        """The batch for these indices of the inputs. Its random key is drawn now, and no epoch is used up."""
        return self.filter_fn(self.collate_fn(index))

    def collate_fn(self, index: Any) -> Any:  # type: ignore[override]
        """The sampler's output for these indices of the inputs."""
        index, sample = checked_index(index, len(self.dataset)), self._sample()  # type: ignore[arg-type]
        return self._foreign_sample(index) if sample is None else sample(index, fresh_key()).output()

    def filter_fn(self, out: Any) -> Any:
        """The batch for a sampler's output: both transforms, and between them the attributes' rows."""
        self._stage.sizes()
        gather = self._gather()
        out = out if self.transform_sampler_output is None else self.transform_sampler_output(out)
        return self._finish(gather)(gather(Subgraph.of(out), None))

    def state_dict(self) -> dict[str, Any]:
        """Where the loader has got to, as a small dict of JSON data. See `gbpipes.DataLoader.state_dict`."""
        return self._pipe.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on where the state was saved, with the seed and fixed sizes of that run."""
        self._pipe.load_state_dict(state_dict)
        self.seed, self._sampler_epoch = self._source.seed, self._epoch_of_sampler()

    def enable_cpu_affinity(self, loader_cores: Any = None) -> contextlib.AbstractContextManager[None]:
        """Has no effect, since there are no worker processes to bind."""
        return contextlib.nullcontext()

    def enable_multithreading(self, worker_threads: Any = None) -> contextlib.AbstractContextManager[None]:
        """Has no effect, since there are no worker processes."""
        return contextlib.nullcontext()

    def enable_memory_log(self) -> contextlib.AbstractContextManager[None]:
        """Has no effect, since there are no worker processes."""
        return contextlib.nullcontext()

    def _sample(self) -> Sample | None:
        """A function that samples with the options as they are now, or ``None`` if the sampler is not ours."""
        raise NotImplementedError

    def _foreign_sample(self, index: torch.Tensor) -> Any:
        """The output of a sampler that is not ours."""
        raise NotImplementedError

    def _checked(self, check: Callable[[], Inputs]) -> Inputs:
        """``check()``, kept until the inputs or the sampler are replaced, since it reads every input."""
        subjects = [self.neighbor_sampler, *vars(self.input_data).values()]
        held = self._inputs
        if held is None or any(map(operator.is_not, held[0], subjects)):
            held = self._inputs = subjects, check()
        return held[1]

    def _own_sampler(self, method: str) -> bool:
        kind = type(self.neighbor_sampler)
        return getattr(kind, method, None) is getattr(NeighborSampler, method)

    def _overrides(self, method: str) -> bool:
        """Whether a subclass or an assignment has replaced one of PyG's hooks."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(SubgraphLoader, method)

    def _epoch_of_sampler(self) -> int | None:
        epoch = getattr(getattr(self._source, "index_sampler", None), "epoch", None)
        return epoch if type(epoch) is int else None

    def _sampling(self) -> list[Step]:
        name, sample = type(self).__name__, None if self._overrides("collate_fn") else self._sample()
        steps: list[Step] = [SampleByUser(name, self.collate_fn) if sample is None else SampleSubgraph(name, sample)]
        if (transform := self.transform_sampler_output) is not None and not self._overrides("filter_fn"):
            steps.append(OnCaller(lambda subgraph: Subgraph.of(transform(subgraph.output()))))
        return steps

    def _finishing(self) -> list[Step]:
        if self._overrides("filter_fn"):
            own: list[Step] = [OnCaller(lambda subgraph: self.filter_fn(subgraph.output()))]
            device = self._destination()
            return own if device is None else [*own, OnCaller(MoveToDevice(device).move)]
        gather = self._gather()
        return [gather, OnCaller(self._finish(gather))]

    def _destination(self) -> torch.device | None:
        """The device to move batches to. Plain ``"cuda"`` is the calling thread's GPU."""
        device = None if self.device is None else check_device(self.device)
        return streams.resolve(device) if device is not None and streams.is_gpu(device) else device

    def _gather(self) -> GatherFields:
        permutation = self.neighbor_sampler.edge_permutation
        output = DataOutput(self.data, self.input_data.input_type, self._links, permutation, self.custom_cls)
        pins = self.pin_memory and streams.is_available()
        pin_for = streams.resolve(torch.device("cuda")) if pins else None
        return GatherFields(output, self._padding, self._destination(), pin_for)

    def _finish(self, gather: GatherFields) -> Callable[[Fields], Any]:
        transform, gpu = self.transform, gather.gpu

        def finish(fields: Fields) -> Any:
            if gpu is not None:
                self._throttle.wait(gpu)
            batch = gather.output.assemble(fields)
            return batch if transform is None else transform(batch)

        return finish

    def _description(self) -> dict[str, Any]:
        sampler, inputs = self.neighbor_sampler, self.input_data
        columns = [getattr(inputs, name, None) for name in ("node", "row", "col", "label", "time")]

        def rows(places: torch.Tensor) -> list[Any]:
            return [column[places] for column in columns if isinstance(column, torch.Tensor)]

        told = {name: getattr(sampler, name, None) for name in (*_SAMPLER_OPTIONS, "num_neighbors", "num_nodes")}
        if isinstance(sampler, NeighborSampler):
            told["num_edges"] = [len(relation.indices) for relation in sampler.graph.relations.values()]
        told |= {"input_type": inputs.input_type, "inputs": fingerprint(len(self.dataset), rows)}  # type: ignore[arg-type]
        return {"stage": "LinkNeighborLoader" if self._links else "NeighborLoader", **as_json(told)}


def _warn_of_repeats(sampler: Any) -> None:
    repeats = sampler.total_size - len(sampler.dataset) if isinstance(sampler, DistributedSampler) else 0  # type: ignore[arg-type]
    if repeats > 0:
        gb_warning(
            f"A DistributedSampler makes the ranks' shares equal by repeating {repeats} of the inputs an epoch, so "
            "two ranks get the same one. Pass distributed=True instead of a sampler, which repeats none."
        )
