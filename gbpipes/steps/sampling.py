"""The steps that sample layers and walks, and that exclude edges from layers."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence

import torch

from gbpipes.collective.group import Group
from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadValueError
from gbpipes.core.keys import BatchContext, derive_key
from gbpipes.core.options import only
from gbpipes.core.record import tensors_in
from gbpipes.core.sample import NO_SEEDS, SEEDS, TIMESTAMP, Attribute, Fill, Sample
from gbpipes.core.types import as_tensor, of_type
from gbpipes.engine.step import Step
from gbpipes.kernels.cpu.paging import Pager
from gbpipes.sampling.exclusion import without_seed_edges, without_seed_edges_in_place
from gbpipes.sampling.hop import Eligibility, Fanouts, attribute_filters, node_ids
from gbpipes.sampling.layers import SamplingOptions, sample_in_one_call, sample_layers, with_attribute
from gbpipes.sampling.seed_edges import ExclusionOptions
from gbpipes.sampling.seeds import SeedNodes, ignored_negatives, seed_nodes
from gbpipes.sampling.share import AllShares, Share
from gbpipes.sampling.walks import WalkOptions, random_walks
from gbpipes.steps.base import SampleStep, Warnings
from gbpipes.storage.mapping import is_mapped


@dataclasses.dataclass(frozen=True)
class SampleLayers(SampleStep):
    """Fills a sample's layers and input nodes."""

    csc: Csc
    options: SamplingOptions
    warnings: Warnings
    needs_timestamp: bool = False
    ignore_timestamp: bool = False

    def __call__(self, value: Sample, context: BatchContext) -> Sample:
        seeds, draw, pager = self._seeds(value, context), self.options.method.draw(context), self._pager
        if pager is None or not pager.is_due():
            return sample_layers(value, seeds, self.csc, self.options, draw)
        with pager.watching():
            return sample_layers(value, seeds, self.csc, self.options, draw)

    def together(self, values: list[Sample], contexts: list[BatchContext]) -> Iterable[Sample]:
        try:
            seeds = [*map(self._seeds, values, contexts)]
        except Exception:
            return super().together(values, contexts)
        csc, options = self.csc, self.options
        draws = [*map(options.method.draw, contexts)]
        return sample_in_one_call(values, seeds, csc, options, draws) or (
            sample_layers(value, own, csc, options, draw) for value, own, draw in zip(values, seeds, draws)
        )

    @property
    def fanouts_together(self) -> tuple[Fanouts, ...]:
        csc = self.csc
        plain = csc.is_whole and csc.indices.is_cpu and not csc.schema.typed
        return self.options.fanouts if plain and self.options.fits_one_call and self._pager is None else ()

    def _seeds(self, value: Sample, context: BatchContext) -> SeedNodes:
        """The nodes from which to start, with warnings about what the batch has that is not heeded."""
        if TIMESTAMP in value.attributes:
            if not (self.needs_timestamp or self.ignore_timestamp):
                self.warnings.once(context, ignored_times(self.name))
        elif self.needs_timestamp:
            raise BadValueError("Temporal sampling needs each seed's time. Add an ItemSet column named 'timestamp'.")
        csc, options = self.csc, self.options
        seeds = seed_nodes(value, csc, options.disjoint, options.fits_one_call, options.share_sources)
        if (value.seeds.negative_sources or value.seeds.negative_destinations) and (said := ignored_negatives(value)):
            self.warnings.once(context, said)
        for name in seeds.nodes if csc.schema.typed and options.fanouts else ():
            if not csc.schema.edges_into[name] and name in options.method.expands(csc):
                self.warnings.once(
                    context,
                    f"The node type {name!r} has no {'out' if options.outward else 'in'}-edges, so its seeds get no "
                    "neighbours. Add reverse edge types, as from_edges(..., undirected=True) does.",
                )
        return seeds

    @functools.cached_property
    def _pager(self) -> Pager | None:
        """The graph's, if it is mapped from files."""
        mapped = os.name == "posix" and is_mapped(self.csc.indices)
        return self.csc.derived("pager", Pager) if mapped else None

    def __str__(self) -> str:
        fanouts = [fanout[0] if len(fanout) == 1 else list(fanout) for fanout in self.options.fanouts]
        return f"SampleLayers({type(self.options.method).__name__}, fanouts={fanouts})"

    def with_edge_ids(self) -> Step:
        return dataclasses.replace(self, options=dataclasses.replace(self.options, keep_edge_ids=True))

    def runs_under_bounds(self, device: torch.device) -> bool:
        return self.options.runs_under_bounds and not self.needs_timestamp

    def tensors_read(self) -> list[torch.Tensor]:
        return tensors_in(self.csc.parts)


@dataclasses.dataclass(frozen=True)
class SampleShardedLayers(SampleLayers):
    """`SampleLayers` on a graph that is split over ranks."""

    csc: Share

    def __call__(self, value: Sample, context: BatchContext) -> Sample:
        options = self.options
        with self.csc.group.turn():
            graph = AllShares(self.csc, options, len(options.fanouts) + options.induced)
            step = SampleLayers(self.name, graph, options, self.warnings, self.needs_timestamp, self.ignore_timestamp)
            return step(value, context)

    @property
    def groups(self) -> Sequence[Group]:
        return (self.csc.group,)


@dataclasses.dataclass(frozen=True)
class SampleWalks(SampleStep):
    """Adds the attribute ``walks``: (seeds, num_walks, 1 + length) graph IDs for each type of node seed."""

    csc: Csc
    options: WalkOptions
    weights: str | None
    warnings: Warnings
    ignore_timestamp: bool = False

    def __call__(self, value: Sample, context: BatchContext) -> Sample:
        if SEEDS in value.masks:
            raise BadValueError("Walks start from unpadded node seeds. Put pad_to_fixed_size after this stage.")
        seeds = {name: as_tensor("seeds", ids) for name, ids in value.seeds.ids.items()}
        if value.seeds is NO_SEEDS or any(ids.ndim != 1 for ids in seeds.values()):
            raise BadValueError("Walks start from nodes, so the batch needs seeds of shape (N,).")
        if TIMESTAMP in value.attributes and not self.ignore_timestamp:
            self.warnings.once(context, ignored_times(self.name))
        key, filters, walks = context.next_key("walk"), attribute_filters(self.csc, self.weights), {}
        eligible, paths = None if filters is None else Eligibility(filters), self.options.metapaths
        for name, ids in seeds.items():
            starts = node_ids(self.csc, name, ids)
            if name not in paths:
                raise BadValueError(
                    f"No metapath starts from the seeds{of_type(name)}, only from {list(paths)}. Add one."
                )
            steps = random_walks(self.csc, name, starts, self.options, derive_key(key, str(name)), eligible)
            walks[name] = torch.cat([starts[:, None, None].expand(-1, self.options.num_walks, 1), steps], 2)
        return with_attribute(value, "walks", Attribute(walks, SEEDS, Fill.MINUS_ONE))

    def tensors_read(self) -> list[torch.Tensor]:
        return tensors_in(self.csc.parts)


@dataclasses.dataclass(frozen=True)
class ExcludeSeedEdges(SampleStep):
    """Removes the seed links from every layer."""

    options: ExclusionOptions
    in_place: bool = False
    """Edit the layers' own memory. Only `fuse_exclusion` knows when that is safe."""

    def __call__(self, value: Sample, context: BatchContext) -> Sample:
        result = without_seed_edges_in_place(value, self.options.include_reverse) if self.in_place else None
        return without_seed_edges(value, self.options) if result is None else result

    def __str__(self) -> str:
        return "ExcludeSeedEdges(in place)" if self.in_place else "ExcludeSeedEdges"

    def runs_under_bounds(self, device: torch.device) -> bool:
        return only(self.options, "include_reverse", "reverse_types", "seed_types")


def ignored_times(stage: str) -> str:
    """The warning for a sampler that is given the seeds' times and does not heed them."""
    return (
        f"The batch has a timestamp, but {stage} also samples edges from after it. Use a temporal sampler, such as "
        "temporal_sample_neighbor, or if the times are not meant for it, ignore_timestamp=True."
    )
