"""The stage that gives every batch one shape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gbpipes.batch.convert import to_sample
from gbpipes.batch.minibatch import check_minibatch
from gbpipes.core.errors import BadTypeError, BadValueError, check_choice, describe, gb_warning
from gbpipes.core.keys import BatchContext
from gbpipes.core.schema import Schema
from gbpipes.engine.step import BatchTimes, RunOptions, Step
from gbpipes.packing.graph_batch import GraphBatch, columns_of
from gbpipes.packing.options import FixedSizeOptions, OverSizeStrategy, saved_limits, with_saved_limits
from gbpipes.packing.overflow import policy_of
from gbpipes.padding.calibrate import SizeEstimator
from gbpipes.padding.capacity import check_sizes_fit_memory, id_bytes
from gbpipes.padding.rows import PadValues
from gbpipes.padding.sizes import FixedSizes
from gbpipes.padding.stats import PaddingStats, ShapeCounter
from gbpipes.pipes.base import Pipe, Stage
from gbpipes.pipes.chain import (
    open_stream,
    runs_user_code,
    sources_of,
    upstream_pipes,
)
from gbpipes.pipes.copy_to import CopyTo
from gbpipes.pipes.fetcher import FeatureFetcher
from gbpipes.pipes.graph_sources import (
    options_for_sample,
    options_for_set,
    padding_for_stream,
    sampler_of_graphs,
    warn_of_too_few_slots,
)
from gbpipes.pipes.subgraph_sampler import SubgraphSampler
from gbpipes.steps.base import Call
from gbpipes.steps.pad import PadSample
from gbpipes.steps.sampling import SampleLayers
from gbpipes.steps.small_graphs import GraphLimits, PadGraphs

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
        self._shapes: ShapeCounter | None = None
        self._sizes: Any = None
        self._graphs: GraphLimits | None = None
        self._method = check_choice("sizes", sizes, ("auto", "worst_case")) if isinstance(sizes, str) else "given"
        if self._method == "given":
            self.sizes = sizes
        if self._graphs is not None and self.on_overflow in ("grow", "skip"):
            warn_of_too_few_slots(self.datapipe, self._graphs.options)
        if self._method == "worst_case" and sampler_of_graphs(self.datapipe) is None:
            self._hop_bounds()  # refuses a pipe that has none now

    @property
    def sizes(self) -> Any:
        """The sizes in use, calibrated now if need be. ``None`` if there is no batch to calibrate on."""
        self._prepare(RunOptions())
        return self._sizes if self._graphs is None else self._graphs.options

    @sizes.setter
    def sizes(self, sizes: Any) -> None:
        if isinstance(sizes, FixedSizeOptions):
            self._sizes, self._graphs = sizes, GraphLimits(sizes, self.pad_values)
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
        alone = all(source.world_size == 1 for source in sources_of(self))
        if self.on_overflow == "skip" and alone:
            raise TypeError("The number of batches is not known, because on_overflow='skip' may drop some.")
        return super().__len__()

    def _step(self, options: RunOptions) -> Step:
        self._prepare(options)
        remedy = "limit the fanouts" if self._graphs is None else "use a PackedSampler"
        shapes = self._shapes = self._shapes or ShapeCounter(f"Pass larger sizes or 'worst_case', or {remedy}.")
        if self._graphs is not None:
            return PadGraphs(self._graphs, self._policy, self.stats, shapes)
        if self._sizes is None:
            return Call(type(self).__name__, _refuse_without_sizes, runs_user_code=False)
        policy = policy_of(self.on_overflow, POLICIES).name
        return PadSample("pad_to_fixed_size", self._sizes, policy, self.pad_values, self.stats, shapes, self._warnings)

    def _prepare(self, options: RunOptions) -> None:
        """Settle the sizes, and for small graphs any limit that they leave open."""
        if self._sizes is None and (sampler := sampler_of_graphs(self.datapipe)) is not None:
            self.sizes = options_for_set(sampler, self._method == "worst_case")
        elif self._sizes is None:
            self._calibrate(options)
        limits = self._graphs
        if limits is not None and limits.padding is None and limits.options.num_edges is None:
            limits.padding = padding_for_stream(self.datapipe, limits.options)
            limits.options = limits.options if limits.padding is None else limits.padding.options

    def _calibrate(self, options: RunOptions) -> None:
        upstream: Pipe = self.datapipe
        while type(upstream) in (FeatureFetcher, CopyTo):  # these change no count
            upstream = upstream.datapipe
        users = [type(part).__name__ for part in upstream_pipes(upstream) if runs_user_code(part)]
        if users:
            gb_warning(
                f"To choose fixed sizes, your own code in {', '.join(users)} runs on a few dozen extra batches now. "
                "If it has side effects, pass saved sizes instead."
            )
        estimator, graphs = SizeEstimator(), []
        calibrating = RunOptions(options.workers, options.times and BatchTimes(), calibrating=True)
        for context, batch in open_stream(upstream, calibrating):
            if isinstance(batch, GraphBatch):
                columns, items = columns_of(batch), sum((context.items or {}).values())
                full = len(columns) * context.batch_size // items if items and context.batch_size else len(columns)
                graphs.append(([*columns.offsets], columns.sizes(), full))
            else:
                estimator.add(to_sample(check_minibatch(batch, "pad_to_fixed_size")), context.items, context.batch_size)
        if graphs:
            self.sizes = options_for_sample(graphs)
        elif estimator.lengths and self._method == "worst_case":
            self.sizes = estimator.worst_case_sizes(*self._hop_bounds())
        elif estimator.lengths:
            self.sizes = estimator.likely_sizes()

    def _hop_bounds(self) -> tuple[Schema, list[Any], bool]:
        """The arguments of `SizeEstimator.worst_case_sizes`, from the nearest sampler."""
        sampler = next((part for part in upstream_pipes(self) if isinstance(part, SubgraphSampler)), None)
        step = None if sampler is None else sampler._step(RunOptions())
        if isinstance(step, SampleLayers) and not step.options.induced:
            csc, own = step.csc, step.options
            bounds = [own.method.edge_bounds(csc, fanouts) for fanouts in own.fanouts]
            if None not in bounds:
                return csc.schema, bounds, own.deduplicate and not own.disjoint
        raise BadValueError(
            "sizes='worst_case' needs a built-in neighbour sampler before it, without induced=True or walks, or an "
            "ItemSampler over a GraphSet. Use sizes='auto'."
        )


def _refuse_without_sizes(batch: Any, context: BatchContext) -> Any:
    raise BadValueError("Calibration saw no batch, so there are no fixed sizes. Pass a FixedSizes.")
