"""The stage that removes seed links from sampled layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gbpipes.core.errors import check_flag
from gbpipes.engine.step import RunOptions, Step
from gbpipes.pipes.base import Pipe, Stage
from gbpipes.pipes.chain import seed_types_of
from gbpipes.sampling.seed_edges import ExclusionOptions
from gbpipes.steps.sampling import ExcludeSeedEdges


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

    def _step(self, options: RunOptions) -> Step:
        return exclusion_step(self.datapipe, self.include_reverse_edges, self.reverse_etypes_mapping)


def exclusion_step(upstream: Pipe, include_reverse_edges: Any = False, reverse_etypes_mapping: Any = None) -> Step:
    """The step for these arguments of `exclude_seed_edges`."""
    options = ExclusionOptions.checked(include_reverse_edges, reverse_etypes_mapping, seed_types_of(upstream))
    return ExcludeSeedEdges("exclude_seed_edges", options)
