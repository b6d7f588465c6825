"""The stages from ``copy_to`` to the padder, run under fixed bounds: nothing in here waits for the card."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.keys import BatchContext
from gbpipes.core.types import ORIGINAL_EDGE_ID, TypeName, to_typed
from gbpipes.features.memory import BasicFeatureStore, TorchBasedFeature
from gbpipes.kernels import gpu_kernels, streams
from gbpipes.kernels.bounds import NO_FAULT, PAD_ID, Bounds, current_bounds
from gbpipes.padding.bounded import Place, pad_bounded
from gbpipes.padding.rows import pad_value
from gbpipes.padding.sizes import FixedSizes
from gbpipes.pipes.exclusion import exclusion_options
from gbpipes.pipes.fetcher import FeatureFetcher
from gbpipes.pipes.negative import UniformNegativeSampler
from gbpipes.pipes.neighbor import LayerNeighborSampler, NeighborSampler
from gbpipes.pipes.padder import FixedSizePadder

Wanted = tuple[int | None, TypeName]
"""The IDs that features are read at: a layer's edges, or for ``None`` the input nodes, of one type."""


class Sampled(NamedTuple):
    """What the card computes for one batch, before features."""

    batch: MiniBatch
    report: torch.Tensor
    """The fault word, and then a count for each of ``places``."""
    places: list[Place]
    limits: list[int]
    feature_ids: dict[Wanted, torch.Tensor]
    """Vacant in the padding."""

    def fits(self, report: list[int]) -> bool:
        """Whether the batch is right, given the report's values."""
        return report[0] == NO_FAULT and all(count <= limit for count, limit in zip(report[1:], self.limits))


class _DeviceTicket(BatchContext):
    """A ticket whose keys are tensors on the card."""

    key_of: Callable[[str], torch.Tensor]

    def next_key(self, kind: str) -> Any:
        return self.key_of(kind)


@dataclasses.dataclass
class BoundedStages:
    """A run of built-in stages that can do without the host. Fetching comes last, which changes no result."""

    device: torch.device
    stages: Sequence[Any]
    sampler: NeighborSampler
    padder: FixedSizePadder
    fetcher: FeatureFetcher | None

    @classmethod
    def find(cls, device: torch.device, following: Sequence[Any]) -> BoundedStages | None:
        """The run that ``following`` starts with: negatives, a sampler, exclusion, and the padder, with one fetch."""
        rest, fetcher = list(following), None
        if rest and type(rest[0]) is UniformNegativeSampler and rest[0]._plain:
            rest.pop(0)
        if not rest or not _is_bounded(sampler := rest.pop(0)):
            return None
        while rest and (_excludes(rest[0]) or (fetcher is None and _tables(rest[0], device) is not None)):
            stage = rest.pop(0)
            fetcher = fetcher if _excludes(stage) else stage
        if not rest or type(padder := rest.pop(0)) is not FixedSizePadder or not isinstance(padder._sizes, FixedSizes):
            return None
        if rest and fetcher is None and _tables(rest[0], device) is not None:
            fetcher = rest.pop(0)
        return cls(device, following[: len(following) - len(rest)], sampler, padder, fetcher)

    def graph_tensors(self) -> list[torch.Tensor]:
        """What sampling reads."""
        parts = self.sampler.graph._parts
        attributes = [
            (parts.edge_attributes or {}).get(name)
            for name in (ORIGINAL_EDGE_ID, self.sampler.prob_name)
            if name is not None
        ]
        return [t for t in (parts.csc_indptr, parts.indices, parts.type_per_edge, *attributes) if t is not None]

    def tables(self) -> dict[Any, torch.Tensor] | None:
        """What fetching reads, or ``None`` if the store has changed so that a kernel cannot."""
        return {} if self.fetcher is None else _tables(self.fetcher, self.device)

    def settings(self) -> list[Any]:
        """The options that a recording has built in."""
        return [[stage._describe() for stage in self.stages], self.padder._sizes, dict(self.padder.pad_values)]

    def sample(self, batch: MiniBatch, context: BatchContext, key_of: Callable[[str], torch.Tensor]) -> Sampled | None:
        """Sample and pad a batch that is on the card. Returns ``None`` if only the stages themselves can."""
        own = _DeviceTicket(context.seed, context.epoch, context.position, on_delivery=context.on_delivery)
        own.key_of = key_of
        sizes, fault = self.padder._sizes, torch.full((1,), NO_FAULT, dtype=torch.int64, device=self.device)
        edges = max(sum(to_typed(size).values()) for size in sizes.edges)
        edges *= 2 if any(map(_excludes, self.stages)) else 1  # the sizes count only the edges that stay
        token = current_bounds.set(Bounds(edges, max(to_typed(sizes.nodes[0]).values()), fault))
        try:
            for stage in self.stages:
                if stage is not self.fetcher and stage is not self.padder:
                    batch = stage._apply(batch, own)
        finally:
            current_bounds.reset(token)
        padded = pad_bounded(batch, sizes, self.padder.pad_values)
        if padded is None:
            return None
        ids = self._feature_ids(padded.batch, fault)
        return Sampled(padded.batch, torch.cat([fault, *padded.counts.values()]), [*padded.counts], padded.limits, ids)

    def _feature_ids(self, batch: MiniBatch, fault: torch.Tensor) -> dict[Wanted, torch.Tensor]:
        found = {}
        for domain, kind in dict.fromkeys(key[:2] for key in (self.fetcher._wanted if self.fetcher else ())):
            holders: list[Any] = [(None, batch.input_nodes, batch.input_nodes_mask)]
            if domain == "edge":
                holders = [(i, s.original_edge_ids, s.edges_mask) for i, s in enumerate(batch.sampled_subgraphs)]
            for layer, ids, masks in holders:
                if kind in to_typed(ids):
                    found[layer, kind] = to_typed(ids)[kind].masked_fill(~to_typed(masks)[kind], PAD_ID)
                    if domain == "edge":  # these are the user's numbers, which must not pass for vacant
                        fault.masked_fill_((to_typed(ids)[kind] < 0).any(), 0)
        return found

    def fetch(self, batch: MiniBatch, sampled: Sampled, tables: dict[Any, torch.Tensor]) -> MiniBatch:
        """``batch`` with its features, in new memory. An ID that a table lacks goes into the report."""
        if self.fetcher is None:
            return batch
        features: dict[int | None, dict[Any, Any]] = {layer: {} for layer in (None, *range(batch.num_layers()))}
        token = current_bounds.set(Bounds(0, 0, sampled.report))
        try:
            for (domain, kind, name), table in tables.items():
                key = name if kind is None else (kind, name)
                value = pad_value(self.padder.pad_values, key, table.dtype)
                filler = None
                if value or isinstance(value, float):
                    filler = torch.full(table.shape[1:], value, dtype=table.dtype, device=self.device)
                for layer in [None] if domain == "node" else range(batch.num_layers()):
                    if (layer, kind) in sampled.feature_ids:
                        features[layer][key] = gpu_kernels().take_rows(
                            table, sampled.feature_ids[layer, kind], "", filler
                        )
        finally:
            current_bounds.reset(token)
        return batch._with(node_features=features.pop(None), edge_features=[*features.values()])

    def count(self, sampled: Sampled, report: list[int], context: BatchContext) -> None:
        """Do to the ticket what the padder does for a batch that fits."""
        counts = {"batches": 1, "real_nodes": 0, "node_slots": 0, "real_edges": 0, "edge_slots": 0}
        for (axis, _), count, limit in zip(sampled.places, report[1:], sampled.limits):
            if axis == "nodes:0":
                counts["real_nodes"] += count
                counts["node_slots"] += limit + 1
            elif axis.startswith("edges"):
                counts["real_edges"] += count
                counts["edge_slots"] += limit
        context.pad_values = self.padder.pad_values
        self.padder._check_labels(sampled.batch, context)
        context.on_delivery.append(functools.partial(self.padder.stats._add, **counts))


def _is_bounded(sampler: Any) -> bool:
    if type(sampler) not in (NeighborSampler, LayerNeighborSampler) or not sampler.fanouts or sampler.direction != "in":
        return False
    if sampler._labor and (sampler.replace or sampler.batch_dependency != 1):
        return False
    return sampler.deduplicate and not (sampler.disjoint or sampler.induced or sampler.excludes_seed_edges)


def _excludes(stage: Any) -> bool:
    return exclusion_options(stage) is not None


def _tables(stage: Any, device: torch.device) -> dict[Any, torch.Tensor] | None:
    """A fetcher's tables by key, if all are plain tensors that kernels on ``device`` can read."""
    if type(stage) is not FeatureFetcher or stage._is_users or not isinstance(stage.feature_store, BasicFeatureStore):
        return None
    tables = {}
    for key in stage._wanted:
        feature = stage.feature_store._features.get(key)
        if type(feature) is not TorchBasedFeature:
            return None
        tables[key] = table = feature._tensor
        if not (streams.is_readable(table, device) and gpu_kernels().gather.is_plain(table)):
            return None
    return tables
