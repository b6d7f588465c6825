"""The stage that gives every batch one shape."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.core.errors import BadTypeError, BadValueError, SizeOverflowError, check_choice, describe, gb_warning
from gbpipes.core.keys import BatchContext
from gbpipes.core.types import of_type, to_typed
from gbpipes.engine.run import DROP, BatchTimes, RunOptions
from gbpipes.packing.collate import Selection
from gbpipes.packing.graph_batch import GraphBatch, columns_of
from gbpipes.packing.options import FixedSizeOptions, OverSizeStrategy, saved_limits, with_saved_limits
from gbpipes.packing.overflow import StatsDelta, policy_of
from gbpipes.padding.calibrate import SizeEstimator
from gbpipes.padding.fields import measure
from gbpipes.padding.pad import check_sizes_fit_memory, grow_to_fit, id_bytes, overflows, pad
from gbpipes.padding.rows import PadValues
from gbpipes.padding.sizes import Axes, FixedSizes
from gbpipes.padding.stats import PaddingStats, ShapeCounter
from gbpipes.padding.trim import emptied, trim
from gbpipes.pipes import neighbor
from gbpipes.pipes.base import Pipe, Stage, is_built_in
from gbpipes.pipes.copy_to import CopyTo
from gbpipes.pipes.fetcher import FeatureFetcher
from gbpipes.pipes.graph_padder import GraphPadder, options_for_sample, options_for_set
from gbpipes.pipes.graph_sources import sampler_of_graphs, without_copying
from gbpipes.pipes.subgraph_sampler import SubgraphSampler

POLICIES = ("grow", "error", "trim", "skip")


class FixedSizePadder(Stage):
    """Pads every tensor of every batch to one shape, and adds masks. Functional form: ``pad_to_fixed_size``.

    Real entries come first, and padding edges join only padding nodes, so real rows of a model's output do not
    change. Padded IDs repeat a real one. Labels pad with -100 if they are signed integers and NaN if floats, and
    all else with 0. It may come before or after `FeatureFetcher`. It pads `GraphBatch`es too, with padding graphs.

    Args:
        datapipe: The upstream pipe.
        sizes: ``"auto"`` runs the stages before on a sample of batches, once, and takes mean + 6 standard
            deviations. That depends only on the data and the seed. ``"worst_case"`` cannot overflow, but wastes
            far more. Or a `FixedSizes`, or for small graphs `FixedSizeOptions`.
        on_overflow: For a batch that is too large. ``"grow"`` pads that one batch to larger sizes; ``"error"``
            raises; ``"trim"`` drops its outermost edges and never a seed; ``"skip"`` leaves it out, or across
            ranks yields all padding in its place.
        pad_values: Other values to pad with: by feature name, by ``(type, name)``, for ``"labels"``, or by the
            name of an attribute of your own.

    Attributes:
        stats: A `PaddingStats`.
    """

    _options = ("on_overflow", "pad_values")

    def __init__(
        self,
        datapipe: Iterable[Any],
        sizes: Any = "auto",
        *,
        on_overflow: str | OverSizeStrategy = "grow",
        pad_values: Mapping[Any, float] | None = None,
    ) -> None:
        super().__init__(datapipe)
        self._policy = policy_of(on_overflow, POLICIES)
        self.on_overflow = self._policy.name
        self.pad_values = PadValues(pad_values)
        self.stats = PaddingStats()
        self._shapes = ShapeCounter("Pass larger sizes or 'worst_case', or limit the fanouts.")
        self._unseen: list[str] = []
        self._sizes: Any = None
        self._graphs: GraphPadder | None = None
        self._method = check_choice("sizes", sizes, ("auto", "worst_case")) if isinstance(sizes, str) else "given"
        if self._method == "given":
            self.sizes = sizes
        if self._graphs is not None:
            self._graphs.check_slots(self.datapipe)
        needs_fanouts = self._method == "worst_case" and sampler_of_graphs(self.datapipe) is None
        self._sampler = self._bounded_sampler() if needs_fanouts else None

    @property
    def sizes(self) -> Any:
        """The sizes in use, calibrated now if need be. ``None`` if there is no batch to calibrate on."""
        self._prepare(RunOptions())
        return self._sizes if self._graphs is None else self._graphs.options

    @sizes.setter
    def sizes(self, sizes: Any) -> None:
        if isinstance(sizes, FixedSizeOptions):
            self._sizes, self._graphs = sizes, GraphPadder(sizes, self._policy, self.pad_values)
            return
        if not isinstance(sizes, FixedSizes):
            raise BadTypeError(
                f"sizes must be 'auto', 'worst_case' or a FixedSizes, or for small graphs FixedSizeOptions, but is "
                f"{describe(sizes)}."
            )
        if len(self._policy.trims) == 1:
            raise BadValueError("A sampled batch loses nodes and edges together. Pass on_overflow='trim'.")
        check_sizes_fit_memory(id_bytes(sizes.axes()))
        self._sizes, self._graphs = sizes, None
        for part in self._upstream():
            if isinstance(part, FeatureFetcher):
                part._slots = sizes.axes()

    def _describe(self) -> dict[str, Any]:
        return {**super()._describe(), "trims": [*self._policy.trims]}

    def _save(self) -> dict[str, Any]:
        sizes = self.sizes
        if isinstance(sizes, FixedSizeOptions):
            return {"sizes": saved_limits(sizes)}
        return {"sizes": None if sizes is None else sizes.to_dict()}

    def _restore(self, saved: dict[str, Any]) -> None:
        data = saved.get("sizes")
        if isinstance(data, Mapping) and "num_graphs" in data:
            self.sizes = with_saved_limits(FixedSizeOptions(1) if self._graphs is None else self._graphs.options, data)
        elif data is not None:
            self.sizes = FixedSizes.from_dict(data)

    def __len__(self) -> int:
        alone = all(getattr(part, "world_size", 1) == 1 for part in self._upstream() if part._is_source)
        if self.on_overflow == "skip" and alone:
            raise TypeError("The number of batches is not known, because on_overflow='skip' may drop some.")
        return super().__len__()

    def _plan(self) -> tuple[Pipe, list[Stage]]:
        source, stages = (without_copying(self.datapipe) if is_built_in(self) else self.datapipe)._plan()
        return source, [*stages, self]

    def _bounded_sampler(self) -> neighbor.NeighborSampler:
        sampler = next((part for part in self._upstream() if isinstance(part, SubgraphSampler)), None)
        if not isinstance(sampler, neighbor.NeighborSampler) or not sampler._bounded_by_fanouts:
            raise BadValueError(
                "sizes='worst_case' needs a built-in neighbour sampler before it, without induced=True or walks, or an "
                "ItemSampler over a GraphSet. Use sizes='auto'."
            )
        return sampler

    def _prepare(self, run: RunOptions) -> None:
        if self._sizes is None and (sampler := sampler_of_graphs(self.datapipe)) is not None:
            self.sizes = options_for_set(sampler, self._method == "worst_case")
        elif self._sizes is None:
            self._calibrate(run)
        if self._graphs is not None:
            self._graphs.prepare(self.datapipe)
        unseen = [*itertools.takewhile(lambda part: not part._is_users, self.datapipe._upstream())]
        makers = {"features": FeatureFetcher, "layers": neighbor.NeighborSampler}
        self._unseen = [name for name, maker in makers.items() if any(isinstance(part, maker) for part in unseen)]

    def _calibrate(self, run: RunOptions) -> None:
        upstream: Pipe = self.datapipe
        while type(upstream) in (FeatureFetcher, CopyTo):  # these change no count
            upstream = upstream.datapipe
        users = [type(part).__name__ for part in upstream._upstream() if part._is_users]
        if users:
            gb_warning(
                f"To choose fixed sizes, your own code in {', '.join(users)} runs on a few dozen extra batches now. "
                "If it has side effects, pass saved sizes instead."
            )
        survey, graphs = SizeEstimator(), []
        for context, batch in upstream._flow(RunOptions(run.workers, run.pace and BatchTimes(), calibrating=True)):
            if isinstance(batch, GraphBatch):
                columns, items = columns_of(batch), sum((context.items or {}).values())
                full = len(columns) * context.batch_size // items if items and context.batch_size else len(columns)
                graphs.append(([*columns.offsets], columns.sizes(), full))
            else:
                survey.add(check_minibatch(batch, "pad_to_fixed_size"), context.items, context.batch_size)
        if graphs:
            self.sizes = options_for_sample(graphs)
        elif survey.samples and self._sampler is not None:
            sampler = self._sampler
            merges = sampler.deduplicate and not sampler.disjoint
            self.sizes = survey.worst_case_sizes(sampler.graph, sampler.fanouts, sampler.replace, merges)
        elif survey.samples:
            self.sizes = survey.likely_sizes()

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        if self._graphs is not None:
            delta = StatsDelta()
            batch = self._graphs.pad(batch, context, delta)
            if not context.calibrating:
                context.on_delivery.append(functools.partial(self.stats._add, **delta))
            return batch
        if isinstance(batch, (GraphBatch, Selection)):
            raise BadTypeError("A FixedSizes is for sampled batches. For small graphs pass 'auto' or FixedSizeOptions.")
        check_minibatch(batch, "pad_to_fixed_size")
        if self._sizes is None:
            raise BadValueError("Calibration saw no batch, so there are no fixed sizes. Pass a FixedSizes.")
        used, sizes = measure(batch), self._sizes
        counts: dict[str, int] = {}
        if excess := overflows(batch, used, sizes):
            counts["overflows"] = 1
            if self.on_overflow == "grow":
                sizes = grow_to_fit(batch, used, sizes)
                if not context.calibrating:
                    context.on_delivery.append(functools.partial(self._shapes.add_grown, repr(sizes.axes())))
            elif self.on_overflow == "skip":
                counts |= {"skipped_batches": 1, "skipped_seeds": sum(used["seeds"].values())}
                batch = emptied(batch, used, sizes) if context.world_size > 1 else DROP
            else:
                batch = self._trimmed(batch, used, excess, context, counts)
        if batch is not DROP:
            used = measure(batch) if excess else used
            (nodes, edges), (node_slots, edge_slots) = _totals(used), _totals(sizes.axes())
            counts.update(batches=1, real_nodes=nodes, real_edges=edges, node_slots=node_slots, edge_slots=edge_slots)
            batch = pad(batch, used, sizes, self.pad_values, self._unseen)
            self._check_labels(batch, context)
        context.pad_values = self.pad_values
        if not context.calibrating:
            context.on_delivery.append(functools.partial(self.stats._add, **counts))
            if self.pad_values.unused and batch is not DROP:
                context.on_delivery.append(self.pad_values.warn_of_unused)
        return batch

    def _check_labels(self, batch: MiniBatch, context: BatchContext) -> None:
        for key, labels in to_typed(batch.labels).items():
            if not labels.dtype.is_signed and self.pad_values.keys().isdisjoint(("labels", (key, "labels"))):
                self._warn_once(
                    context,
                    f"Labels of dtype {labels.dtype} have no spare value, so they are padded with 0, which a loss "
                    "without seeds_mask counts as real. Convert them with .long() or .float(), or pass "
                    "pad_values={'labels': 0} and always use the mask.",
                )

    def _trimmed(
        self, batch: MiniBatch, used: Axes, excess: list[Any], context: BatchContext, counts: Any
    ) -> MiniBatch:
        seed_axes = "seeds", f"nodes:{batch.num_layers()}"
        fatal = [entry for entry in excess if self.on_overflow == "error" or entry[0] in seed_axes]
        if fatal:
            axis, key, count, most = fatal[0]
            raise SizeOverflowError(
                f"Batch {context.position} of epoch {context.epoch} has {count} along {axis}{of_type(key)}, but the "
                f"fixed sizes hold {most}{', and seeds are never trimmed' if self.on_overflow == 'trim' else ''}. "
                "Raise the sizes, or pass on_overflow='grow'."
            )
        batch = trim(batch, used, self._sizes)
        before, after = _totals(used), _totals(measure(batch))
        counts.update(trimmed_nodes=before[0] - after[0], trimmed_edges=before[1] - after[1])
        return batch


def _totals(axes: Axes) -> tuple[int, int]:
    """The outermost layer's nodes, and all layers' edges."""
    edges = sum(sum(counts.values()) for axis, counts in axes.items() if axis.startswith("edges"))
    return sum(axes.get("nodes:0", {}).values()), edges
