"""The steps that add negative links to a sample."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from gbpipes.core.errors import BadValueError
from gbpipes.core.keys import BatchContext
from gbpipes.core.links import Ends, typed_pairs
from gbpipes.core.record import tensors_in
from gbpipes.core.sample import INDEXES, LABELS, NO_SEEDS, SEEDS, TIMESTAMP, Attribute, Fill, Sample, Seeds
from gbpipes.core.types import Tensors, TypeName, as_tensor
from gbpipes.sampling.negative_links import NegativeDrawer, Negatives, seeds_mask
from gbpipes.sampling.negatives import labels_and_indexes, stack_negatives
from gbpipes.steps.base import SampleStep, Warnings


class StackedLinks(NamedTuple):
    """N positives and then their N * R negatives, as rows of one tensor."""

    seeds: torch.Tensor
    labels: torch.Tensor
    indexes: torch.Tensor


@dataclasses.dataclass
class MaskedCount:
    """How many negatives of one stage were masked for want of a candidate."""

    total: int = 0

    def add(self, count: int) -> None:
        """Count those of a delivered batch."""
        self.total += count


@dataclasses.dataclass(frozen=True)
class AddNegatives(SampleStep):
    """The base of steps that add negatives. It checks the sample, and keeps or replaces the links' own labels."""

    keep_labels: bool | None
    warnings: Warnings

    def __call__(self, value: Sample, context: BatchContext) -> Sample:
        if value.padding is not None:
            raise BadValueError("A padded batch cannot get negatives. Put pad_to_fixed_size after this stage.")
        if value.seeds is NO_SEEDS:
            raise BadValueError("Negatives need links, but the batch has no seeds. Name an (N, 2) column 'seeds'.")
        beside, given = value.dialect.negatives_beside, value.attributes.get(LABELS)
        informative = not beside and given is not None and not all(map(_all_ones, given.values.values()))
        if (beside and any(value.seeds[1:])) or (informative and INDEXES in value.attributes):
            raise BadValueError(
                "The batch already has negatives, which this stage would relabel or replace. Draw them once: to "
                "replace sources and destinations, pass corrupt='either'."
            )
        result = self._add(value, context)
        if self.keep_labels and given is not None and not beside:
            made = result.attributes[LABELS]
            kept = {key: _then_zeros(own, len(made.values[key])) for key, own in given.values.items()}
            return result._replace(attributes={**result.attributes, LABELS: made._replace(values=kept)})
        if informative and self.keep_labels is None:
            self.warnings.once(
                context,
                "The links' own labels are replaced by 1, and so a given negative becomes a positive. Pass "
                "keep_labels=True to keep them, or keep_labels=False if that is what you want.",
            )
        return result

    def _add(self, sample: Sample, context: BatchContext) -> Sample:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class DrawNegatives(AddNegatives):
    """Draws negatives from the graph's nodes, or, in a sample that has layers, from its seed nodes."""

    drawer: NegativeDrawer
    masked: MaskedCount

    def _add(self, sample: Sample, context: BatchContext) -> Sample:
        key = context.next_key("negative")
        if sample.layers is not None:
            return self._borrow(sample, key, context)
        if not sample.dialect.negatives_beside and (stacked := self.drawer.stack_untyped(sample.seeds.ids, key)):
            return _with_stacked(sample, {None: StackedLinks(*stacked)})
        pairs, times = typed_pairs("seeds", sample.seeds.ids), sample.attributes.get(TIMESTAMP, Attribute({})).values
        drawn, masks = {}, {}
        for name, ends in pairs.items():
            drawn[name], found = self.drawer.draw(name, ends, key, times.get(name))
            if found is not None:
                masks[name] = seeds_mask(ends, found)
                self._count(int((~found).sum()), context)
        sample = _with_negatives(sample, drawn)
        return sample._replace(masks={SEEDS: masks}) if masks else sample

    def _count(self, masked: int, context: BatchContext) -> None:
        if masked and not context.calibrating:
            context.on_delivery.append(functools.partial(self.masked.add, masked))

    def _borrow(self, sample: Sample, key: int, context: BatchContext) -> Sample:
        remedy = "Put sample_uniform_negative before the subgraph sampler."
        options = self.drawer.options
        if options.historical or options.fixed_seed is not None:
            raise BadValueError(f"Fixed and historical negatives cannot be limited to the batch's nodes. {remedy}")
        if TIMESTAMP in sample.attributes or options.node_times is not None or options.edge_times is not None:
            raise BadValueError(f"Temporal negatives cannot borrow rows, which could leak the future. {remedy}")
        if sample.per_seed:
            raise BadValueError(f"Negatives cannot borrow rows from the disjoint subgraphs of other links. {remedy}")
        if INDEXES in sample.attributes or sample.masks or any(sample.seeds[1:]):
            raise BadValueError("The batch already has negatives. Draw them once: before the sampler, or after it.")
        pairs, rows = typed_pairs("seeds", sample.seeds.ids), typed_pairs("The compacted seeds", sample.compacted.ids)
        if pairs.keys() != rows.keys():
            raise BadValueError(f"Negatives cannot borrow rows in a batch whose seeds are not compacted. {remedy}")
        drawn, drawn_rows, masks, masked = self.drawer.borrow(pairs, rows, key)
        self._count(masked, context)
        if sample.dialect.negatives_beside:  # a side that is never replaced is left out, as the samplers leave it
            sides = [side if any(ids is not None for ids in side.values()) else {} for side in _sides(drawn_rows)]
            compacted = Seeds(sample.compacted.ids, *sides)
        else:
            compacted = Seeds(_stacked(sample.compacted.ids, drawn_rows))
        return _with_negatives(sample, drawn)._replace(compacted=compacted, masks={SEEDS: masks})

    def runs_under_bounds(self, device: torch.device) -> bool:
        return self.drawer.is_plain

    def tensors_read(self) -> list[torch.Tensor]:
        return tensors_in(self.drawer.csc.parts)


@dataclasses.dataclass(frozen=True)
class CallNegatives(AddNegatives):
    """Asks a user's subclass of `NegativeSampler` for the negatives."""

    function: Callable[[TypeName, Ends, bool], Negatives | StackedLinks]
    """Takes a type, its links, and whether negatives are held beside them."""
    runs_user_code = True

    def _add(self, sample: Sample, context: BatchContext) -> Sample:
        if sample.layers is not None:
            raise BadValueError(
                f"The negatives of {self.name} need neighbourhoods. Put it before the subgraph sampler."
            )
        pairs, beside = typed_pairs("seeds", sample.seeds.ids), sample.dialect.negatives_beside
        results: dict[TypeName, Any] = {name: self.function(name, ends, beside) for name, ends in pairs.items()}
        return _with_negatives(sample, results) if beside else _with_stacked(sample, results)


def _with_negatives(sample: Sample, drawn: dict[TypeName, Negatives]) -> Sample:
    if sample.dialect.negatives_beside:
        return sample._replace(seeds=Seeds(sample.seeds.ids, *_sides(drawn)))
    stacked = {}
    for name, seeds in _stacked(sample.seeds.ids, drawn).items():
        count, ratio = next(ids for ids in drawn[name] if ids is not None).shape
        stacked[name] = StackedLinks(seeds, *labels_and_indexes(count, ratio, seeds.device))
    return _with_stacked(sample, stacked)


def _with_stacked(sample: Sample, stacked: Mapping[TypeName, StackedLinks]) -> Sample:
    seeds, labels, indexes = {}, {}, {}
    for name, own in stacked.items():
        seeds[name], labels[name], indexes[name] = own
    attributes = dict(sample.attributes)
    attributes[LABELS], attributes[INDEXES] = (
        Attribute(labels, SEEDS, Fill.LABEL),
        Attribute(indexes, SEEDS, Fill.PADDING_ROW),
    )
    return sample._replace(seeds=Seeds(seeds, *sample.seeds[1:]), attributes=attributes)


def _sides(drawn: dict[TypeName, Negatives]) -> list[dict[TypeName, Any]]:
    """The negatives' sources and destinations by type. As in GraphBolt, a typed side that stays is a dict of None."""
    return [{name: own[end] for name, own in drawn.items() if name or own[end] is not None} for end in (0, 1)]


def _stacked(links: Tensors, drawn: dict[TypeName, Negatives]) -> Tensors:
    return {
        name: stack_negatives(as_tensor("seeds", pairs), own.destinations, own.sources)
        for pairs, (name, own) in zip(links.values(), drawn.items())
    }


def _then_zeros(labels: Any, rows: int) -> torch.Tensor:
    labels = as_tensor("labels", labels)
    return torch.cat([labels, labels.new_zeros(rows - len(labels), *labels.shape[1:])])


def _all_ones(labels: Any) -> bool:
    """Whether replacing these labels loses nothing. Those on a GPU are not read, which would stall it."""
    return isinstance(labels, torch.Tensor) and labels.is_cpu and bool((labels == 1).all())
