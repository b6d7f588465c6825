"""Links, which are (source, destination) pairs of nodes, with negatives as separate (N, R) tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.types import TypeName, as_tensor, of_type, type_name

Ends = tuple[torch.Tensor, torch.Tensor]
"""(N,) sources and (N,) destinations."""


class Links(NamedTuple):
    """N links of one type, each with R negatives that replace one end or both. A side that stays is ``None``."""

    sources: torch.Tensor
    destinations: torch.Tensor
    negative_sources: torch.Tensor | None = None
    negative_destinations: torch.Tensor | None = None

    def negatives(self) -> Ends | None:
        """Both ends of the negatives, each (N, R)."""
        sources, destinations = self.negative_sources, self.negative_destinations
        if sources is None:
            return None if destinations is None else (self.sources[:, None].expand_as(destinations), destinations)
        return sources, self.destinations[:, None].expand_as(sources) if destinations is None else destinations

    def all_pairs(self) -> Ends:
        """Both ends of the N positives and then of the N * R negatives, row by row."""
        negatives = self.negatives()
        if negatives is None:
            return self.sources, self.destinations
        return torch.cat([self.sources, negatives[0].flatten()]), torch.cat([self.destinations, negatives[1].flatten()])

    def indexes(self) -> torch.Tensor:
        """For each of `all_pairs`, the number of the positive that it belongs to."""
        positives = torch.arange(self.sources.shape[0], device=self.sources.device)
        return torch.cat([positives, positives.repeat_interleave(self.ratio)])

    @property
    def ratio(self) -> int:
        """R, the number of negatives for each link."""
        side = self.negative_destinations if self.negative_sources is None else self.negative_sources
        return 0 if side is None else side.shape[1]


def checked_links(name: str, key: TypeName, pairs: Any, negative_sources: Any, negative_destinations: Any) -> Links:
    """The `Links` of type ``key``, from what `pair_ends` takes and negatives of shape (N, R) or (N * R,)."""
    sources, destinations = pair_ends(f"{name}{of_type(key)}", pairs)
    left, right = (_negative_side(side, sources.shape[0]) for side in (negative_sources, negative_destinations))
    if left is not None and right is not None and left.shape != right.shape:
        raise BadValueError(
            f"negative_srcs and negative_dsts{of_type(key)} must have one shape, but have "
            f"{tuple(left.shape)} and {tuple(right.shape)}."
        )
    return Links(sources, destinations, left, right)


def pair_ends(name: str, pairs: Any) -> Ends:
    """The sources and destinations of links given as an (N, 2) tensor or as ``(sources, destinations)``."""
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


def typed_pairs(name: str, edges: Any) -> dict[TypeName, Ends]:
    """`pair_ends` for each edge type."""
    given = edges if isinstance(edges, dict) else {None: edges}
    return {type_name(key): pair_ends(f"{name}{of_type(key)}", pairs) for key, pairs in given.items()}


def _negative_side(ids: torch.Tensor | None, count: int) -> torch.Tensor | None:
    if ids is None or (ids.ndim == 2 and ids.shape[0] == count):
        return ids
    if ids.ndim != 1 or ids.shape[0] % max(count, 1):
        raise BadValueError(f"The negatives of {count} pairs must have shape ({count}, R), not {tuple(ids.shape)}.")
    return ids.reshape(count, ids.shape[0] // max(count, 1))
