"""The stage that removes seed links from sampled layers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from gbpipes.batch.itemset import HeteroItemSet
from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.core.errors import check_flag
from gbpipes.core.keys import BatchContext
from gbpipes.core.types import TypeName
from gbpipes.engine.run import Runs, Step
from gbpipes.pipes.base import Pipe, Stage
from gbpipes.pipes.transform import Mapper, MiniBatchTransformer
from gbpipes.sampling.exclusion import drop_seed_links, edge_types_of, exclude_seed_edges
from gbpipes.sampling.reverse_types import check_reverse_types


class SeedEdgeExcluder(Stage):
    """Applies `exclude_seed_edges` to each batch. Functional form: ``exclude_seed_edges``.

    ``asynchronous`` tuned GraphBolt's internals, and has no effect.
    """

    _options = ("include_reverse_edges", "reverse_etypes_mapping")

    def __init__(
        self,
        datapipe: Iterable[Any],
        include_reverse_edges: bool = False,
        reverse_etypes_mapping: Mapping[str, str] | None = None,
        asynchronous: bool = False,
    ) -> None:
        super().__init__(datapipe)
        self.include_reverse_edges = check_flag("include_reverse_edges", include_reverse_edges)
        self.reverse_etypes_mapping = reverse_etypes_mapping
        self._seed_types = seed_types_of(self.datapipe)

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        copy = check_minibatch(batch, "exclude_seed_edges")._with()
        exclude_seed_edges(copy, self.include_reverse_edges, self.reverse_etypes_mapping)
        if copy.sampled_subgraphs:
            check_reverse_types(self.reverse_etypes_mapping, edge_types_of(copy), self._seed_types)
        return copy


def seed_types_of(pipe: Pipe) -> list[TypeName] | None:
    """Every type that the seeds of ``pipe`` can have, if that is known."""
    *_, source = parts = [*pipe._upstream()]
    items = vars(source).get("_item_set")
    return [*items._itemsets] if isinstance(items, HeteroItemSet) and not any(p._is_users for p in parts) else None


def exclusion_options(stage: Any) -> dict[str, Any] | None:
    """The keywords with which ``stage`` calls `exclude_seed_edges`, if that is all it does."""
    if type(stage) is SeedEdgeExcluder:
        return {name: getattr(stage, name) for name in ("include_reverse_edges", "reverse_etypes_mapping")}
    if type(stage) not in (Mapper, MiniBatchTransformer):
        return None
    function = stage.fn if isinstance(stage.fn, functools.partial) else functools.partial(stage.fn)
    return function.keywords if function.func is exclude_seed_edges and not function.args else None


class SampleAndExclude:
    """A sampler and the exclusion after it as one step, which can edit layers that nobody else has seen."""

    _runs = Runs.ANYWHERE
    _is_users = False

    def __init__(self, sampler: Step, excluder: Step, include_reverse: bool) -> None:
        self._sampler, self._excluder, self._include_reverse = sampler, excluder, include_reverse

    @classmethod
    def of(cls, sampler: Step, following: Step) -> SampleAndExclude | None:
        """The joint step, if ``following`` is an exclusion with no option but ``include_reverse_edges``."""
        options = exclusion_options(following)
        if options is None:
            return None
        others: dict[str, Any] = {"reverse_etypes_mapping": None, **options}
        reverse = others.pop("include_reverse_edges", False)
        plain = isinstance(reverse, bool) and others.pop("reverse_etypes_mapping") is None and not others
        return cls(sampler, following, reverse) if plain else None

    def _apply(self, batch: Any, context: BatchContext) -> MiniBatch:
        batch = self._sampler._apply(batch, context)
        return batch if drop_seed_links(batch, self._include_reverse) else self._excluder._apply(batch, context)
