"""The stage that removes seed links from sampled layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gbpipes._errors import check_flag
from gbpipes.batch.minibatch import MiniBatch, check_minibatch
from gbpipes.kernels.keys import Ticket
from gbpipes.pipes.base import Stage
from gbpipes.sampling.exclusion import exclude_seed_edges


class SeedEdgeExcluder(Stage):
    """Applies `exclude_seed_edges` to each batch. Functional form: ``exclude_seed_edges``.

    ``asynchronous`` tuned GraphBolt's internals, and has no effect.
    """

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

    def _apply(self, batch: Any, ticket: Ticket) -> MiniBatch:
        copy = check_minibatch(batch, "exclude_seed_edges")._with()
        return exclude_seed_edges(copy, self.include_reverse_edges, self.reverse_etypes_mapping)
