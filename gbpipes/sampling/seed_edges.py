"""The edges that would leak a link batch's labels: its seed links, and their reverses."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadTypeError, BadValueError, UnknownNameError, check_flag, describe, gb_warning
from gbpipes.core.links import Ends, typed_pairs
from gbpipes.core.sample import INDEXES, NO_SEEDS, SEEDS, Sample
from gbpipes.core.types import Tensors, TypeName, ends_of, reverse_type, type_name, unreverse_type
from gbpipes.kernels.vectors import ids_and_owners, with_owners

Pairs = dict[TypeName, Ends]
"""Sources and destinations in graph IDs, by edge type."""

PADDED = "Edges cannot be excluded once they are padded. Put pad_to_fixed_size after the exclusion."


@dataclasses.dataclass(frozen=True)
class ExclusionOptions:
    """Which reverses of the seed links are excluded with them."""

    include_reverse: bool = False
    reverse_types: Mapping[TypeName, TypeName] | None = None
    """The user's ``reverse_etypes_mapping``. A type that maps to ``None`` has no reverse."""
    seed_types: Collection[TypeName] | None = None
    """Every type that the seeds can have, if that is known."""

    @classmethod
    def checked(cls, include_reverse: Any, mapping: Any, seed_types: Any = None) -> ExclusionOptions:
        """The options for a user's ``include_reverse_edges`` and ``reverse_etypes_mapping``."""
        include_reverse, mapping = check_flag("include_reverse_edges", include_reverse), checked_mapping(mapping)
        if mapping and not include_reverse:
            raise BadValueError(
                "reverse_etypes_mapping has no effect unless include_reverse_edges=True. Pass that too."
            )
        return cls(include_reverse, mapping or None, seed_types)

    def check_types(self, edge_types: Collection[TypeName]) -> None:
        """Refuse a type that does not exist, since the edges that it was meant to remove would stay."""
        for name, reverse in (self.reverse_types or {}).items():
            if reverse is not None and reverse not in edge_types:
                raise _unknown(reverse, edge_types)
            if reverse is not None and ends_of(name) != ends_of(reverse)[::-1]:
                raise BadValueError(f"{reverse!r} cannot be the reverse of {name!r}: their node types do not match.")
            if self.seed_types is not None and name not in edge_types and name not in self.seed_types:
                raise _unknown(name, edge_types)

    def reverses_of(self, link_types: Collection[Any], edge_types: Collection[Any]) -> dict[TypeName, TypeName]:
        """For each type of a batch's links, the edge type in which its reverses are excluded, or ``None``."""
        found = dict(self.reverse_types or {})
        for name in (name for name in link_types if name not in found):
            for other in found:  # a key may be a type that only seeds have, but this one is most likely misspelt
                if other not in edge_types and other not in link_types and ends_of(other) == ends_of(name):
                    raise _unknown(other, edge_types)
            partners = [*(other for other in found if found[other] == name), reverse_type(name), unreverse_type(name)]
            reverse = next((other for other in partners if other in edge_types), None)
            candidates = [other for other in edge_types if ends_of(other) == ends_of(name)[::-1]]
            if reverse is None and name in candidates and self.include_reverse and not self.reverse_types:
                reverse = name  # which is where undirected=True puts them
            if self.include_reverse and reverse is not None:
                found[name] = reverse
            elif reverse is not None or (self.include_reverse and candidates):
                gb_warning(
                    f"The reverses of {name!r} links stay in the batch if {reverse or ' or '.join(candidates)} holds "
                    "them, and a model can read its answer there. Pass include_reverse_edges=True and "
                    f"reverse_etypes_mapping={ {name: reverse or candidates[0]} }, or map {name!r} to None if it has "
                    "no reverse."
                )
        return found


def checked_mapping(mapping: Any) -> dict[TypeName, TypeName]:
    """A ``reverse_etypes_mapping`` with its types as strings."""
    if mapping is not None and not isinstance(mapping, Mapping):
        raise BadTypeError(f"reverse_etypes_mapping must be a dict by edge type, but is {describe(mapping)}.")
    return {type_name(name): type_name(reverse) for name, reverse in (mapping or {}).items()}


def with_reverses(pairs: Pairs, reverse_types: Mapping[TypeName, TypeName]) -> Pairs:
    """``pairs``, and each type's flipped pairs under its reverse type. Untyped pairs are their own reverse type."""
    if None in pairs and reverse_types:
        raise BadValueError("reverse_etypes_mapping is for typed edges, but these have no types. Leave it out.")
    both = dict(pairs)
    for name, reverse in [(None, None)] if None in pairs else reverse_types.items():
        if name in pairs and (reverse is not None or name is None):
            (sources, destinations), held = pairs[name], both.get(reverse)
            if held is not None:
                destinations, sources = torch.cat([held[0], destinations]), torch.cat([held[1], sources])
            both[reverse] = destinations, sources
    return both


def seed_edges(sample: Sample, options: ExclusionOptions, edge_types: Collection[TypeName], per_seed: bool) -> Pairs:
    """The pairs that must not be among a sample's edges.

    With ``per_seed``, both ends also carry the number of the link whose subgraph must lack the pair (`with_owners`).
    """
    if sample.padding is not None:
        raise BadValueError(PADDED)
    if sample.seeds is NO_SEEDS:
        raise BadValueError("Excluding seed edges needs links as seeds, but the batch has no seeds.")
    pairs = typed_pairs("seeds", sample.seeds.ids)
    borrowed = SEEDS in sample.masks and sample.layers is not None and not per_seed
    if borrowed and INDEXES in sample.attributes:  # negatives that were drawn after sampling stay
        for key, rows in sample.attributes[INDEXES].values.items():
            positive = rows == torch.arange(len(rows), device=rows.device)
            pairs[key] = pairs[key][0].long().where(positive, -1), pairs[key][1]
    if per_seed:
        if sample.dialect.negatives_beside:  # a negative's subgraph lacks its positive
            indexes = [sample.seeds.links(key).indexes() for key in sample.seeds.ids]
            pairs = {key: (ends[0][rows], ends[1][rows]) for (key, ends), rows in zip(pairs.items(), indexes)}
        numbers = link_numbers(pairs)
        pairs = {key: (with_owners(s, numbers[key]), with_owners(d, numbers[key])) for key, (s, d) in pairs.items()}
    if None not in pairs and None not in edge_types:
        return with_reverses(pairs, options.reverses_of(pairs, edge_types))
    return with_reverses(pairs, options.reverse_types or {}) if options.include_reverse else pairs


def link_numbers(pairs: Pairs) -> Tensors:
    """Each link's number among those of all types."""
    firsts = itertools.accumulate((len(sources) for sources, _ in pairs.values()), initial=0)
    return {key: torch.arange(len(s), device=s.device) + first for (key, (s, _)), first in zip(pairs.items(), firsts)}


def banned_edges(csc: Csc, pairs: Pairs) -> torch.Tensor:
    """``pairs`` as `Filters.banned`, where only destinations carry owners. A type that the graph lacks has no edges."""
    schema, rows = csc.schema, []
    for name, (sources, destinations) in pairs.items():
        if name in schema.edges:
            edge_type = schema.edges[name]
            fused = ids_and_owners(sources.long(), torch.int64)[0] + schema.nodes[edge_type.source].first
            targets = destinations.long() + schema.nodes[edge_type.destination].first
            rows.append(torch.stack([torch.full_like(fused, edge_type.id), fused, targets], 1))
    return torch.cat(rows) if rows else torch.empty((0, 3), dtype=torch.int64)


def _unknown(name: TypeName, edge_types: Collection[TypeName]) -> UnknownNameError:
    return UnknownNameError(f"reverse_etypes_mapping names {name!r}, but the edge types are {list(edge_types)}.")
