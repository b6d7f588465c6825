"""The two spellings of a batch's seeds, and the conversion between them.

GraphBolt's final dialect stacks pairs and their negatives in ``seeds``. Its old dialect has ``seed_nodes``,
or ``node_pairs`` with ``negative_srcs`` and ``negative_dsts``. The names that a batch holds choose its dialect.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.types import TypeName, as_tensor, of_type, to_typed, type_name


class Links(NamedTuple):
    """N pairs of one type in the old dialect, each with R negatives that replace one end or both."""

    sources: torch.Tensor
    destinations: torch.Tensor
    negative_sources: torch.Tensor | None = None
    negative_destinations: torch.Tensor | None = None

    def negatives(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Both ends of the negatives, each (N, R)."""
        sources, destinations = self.negative_sources, self.negative_destinations
        if sources is None:
            return None if destinations is None else (self.sources[:, None].expand_as(destinations), destinations)
        return sources, self.destinations[:, None].expand_as(sources) if destinations is None else destinations

    def all_pairs(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Both ends of the positives and then of the negatives, row by row."""
        negatives = self.negatives()
        if negatives is None:
            return self.sources, self.destinations
        return torch.cat([self.sources, negatives[0].flatten()]), torch.cat([self.destinations, negatives[1].flatten()])

    @property
    def ratio(self) -> int:
        """R."""
        negatives = self.negatives()
        return 0 if negatives is None else negatives[0].shape[1]


def is_old(batch: Any) -> bool:
    """Whether the batch is spelled in the old dialect."""
    return batch.node_pairs is not None or batch.seed_nodes is not None


def links_of(batch: Any, prefix: str = "") -> dict[TypeName, Links]:
    """An old-dialect batch's pairs by type; with the prefix ``"compacted_"``, as positions in its output rows."""
    sides = [to_typed(getattr(batch, f"{prefix}negative_{side}")) for side in ("srcs", "dsts")]
    links = {}
    for key, pairs in to_typed(getattr(batch, f"{prefix}node_pairs")).items():
        sources, destinations = pair_ends(f"node_pairs{of_type(key)}", pairs)
        negatives = [_negative_side(side.get(key), sources.shape[0]) for side in sides]
        if negatives[0] is not None and negatives[1] is not None and negatives[0].shape != negatives[1].shape:
            raise BadValueError(
                f"negative_srcs and negative_dsts{of_type(key)} must have one shape, but have "
                f"{tuple(negatives[0].shape)} and {tuple(negatives[1].shape)}."
            )
        links[key] = Links(sources, destinations, negatives[0], negatives[1])
    return links


def pair_ends(name: str, pairs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The sources and destinations of pairs in either spelling."""
    if isinstance(pairs, (tuple, list)) and len(pairs) == 2:
        sources, destinations = as_tensor(name, pairs[0]), as_tensor(name, pairs[1])
        if sources.ndim != 1 or sources.shape != destinations.shape:
            raise BadValueError(
                f"The sources and destinations of {name} must be vectors of one length, but have shapes "
                f"{tuple(sources.shape)} and {tuple(destinations.shape)}."
            )
        return sources, destinations
    if not hasattr(pairs, "shape"):
        raise BadTypeError(f"{name} must be an (N, 2) tensor or (sources, destinations), but is {describe(pairs)}.")
    pairs = as_tensor(name, pairs)
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise BadValueError(f"{name} must have shape (N, 2), but has shape {tuple(pairs.shape)}.")
    sources, destinations = pairs.unbind(1)
    return sources, destinations


def typed_pairs(name: str, edges: Any) -> dict[TypeName, tuple[torch.Tensor, torch.Tensor]]:
    """`pair_ends` for each type."""
    given = edges if isinstance(edges, dict) else {None: edges}
    return {type_name(key): pair_ends(f"{name}{of_type(key)}", pairs) for key, pairs in given.items()}


def _negative_side(ids: torch.Tensor | None, count: int) -> torch.Tensor | None:
    if ids is None or (ids.ndim == 2 and ids.shape[0] == count):
        return ids
    if ids.ndim != 1 or ids.shape[0] % max(count, 1):
        raise BadValueError(f"The negatives of {count} pairs must have shape ({count}, R), not {tuple(ids.shape)}.")
    return ids.reshape(count, ids.shape[0] // max(count, 1))
