"""Which edge type holds the reverses of a seed link."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from gbpipes.core.errors import BadValueError, UnknownNameError, gb_warning
from gbpipes.core.types import TypeName, ends_of, etype_str_to_tuple, type_name
from gbpipes.graph.edges import reverse_type


def check_reverse_types(
    mapping: Mapping[Any, Any] | None, known: Collection[TypeName], seed_types: Collection[TypeName] | None = None
) -> None:
    """Refuse a type that does not exist, since the edges that it was meant to remove would stay.

    A key may be a type that only the seeds have, so keys are checked only if all ``seed_types`` are given.
    """
    for name, reverse in (mapping or {}).items():
        name, reverse = type_name(name), type_name(reverse)
        if reverse is not None and reverse not in known:
            raise _unknown(reverse, known)
        if reverse is not None and ends_of(name) != ends_of(reverse)[::-1]:
            raise BadValueError(f"{reverse!r} cannot be the reverse of {name!r}: their node types do not match.")
        if seed_types is not None and name not in known and name not in seed_types:
            raise _unknown(name, known)


def reverse_types(
    seed_types: Collection[Any], known: Collection[Any], include_reverse: bool, mapping: Mapping[Any, Any] | None
) -> dict[TypeName, TypeName]:
    """For each type of a batch's links, the one of the ``known`` edge types in which its reverses are excluded."""
    given = {type_name(name): type_name(reverse) for name, reverse in (mapping or {}).items()}
    for name in (name for name in seed_types if name not in given):
        for other in given:
            if other not in known and other not in seed_types and ends_of(other) == ends_of(name):
                raise _unknown(other, known)
        reverse = next((other for other in given if given[other] == name and other in known), None) or _twin(
            name, known
        )
        candidates = [other for other in known if ends_of(other) == ends_of(name)[::-1]]
        if reverse is None and name in candidates and not mapping and include_reverse:
            reverse = name  # which is where undirected=True puts them
        if include_reverse and reverse is not None:
            given[name] = reverse
        elif reverse is not None or (include_reverse and candidates):
            gb_warning(
                f"The reverses of {name!r} links stay in the batch if {reverse or ' or '.join(candidates)} holds them, "
                f"and a model can read its answer there. Pass include_reverse_edges=True and reverse_etypes_mapping="
                f"{ {name: reverse or candidates[0]} }, or map {name!r} to None if it has no reverse."
            )
    return {name: reverse for name, reverse in given.items() if reverse is not None}


def unreversed(edge_type: TypeName) -> TypeName:
    """``a:r:b`` for ``b:rev_r:a``."""
    if edge_type is None:
        return None
    destination, relation, source = etype_str_to_tuple(edge_type)
    return f"{source}:{relation.removeprefix('rev_')}:{destination}"


def _twin(name: str, known: Collection[TypeName]) -> TypeName:
    """The type that ``undirected=True`` pairs with this one, if there is one."""
    twins = [reverse_type(name), *[unreversed(name)] * etype_str_to_tuple(name)[1].startswith("rev_")]
    return next((twin for twin in twins if twin in known), None)


def _unknown(name: TypeName, known: Collection[TypeName]) -> UnknownNameError:
    return UnknownNameError(f"reverse_etypes_mapping names {name!r}, but the edge types are {list(known)}.")
