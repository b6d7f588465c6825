"""Keeping a batch's attributes in step with its nodes and edges when a stage changes those."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from gbpipes.batch.minibatch import FIELDS, MiniBatch
from gbpipes.core.errors import gb_warning
from gbpipes.core.types import to_typed
from gbpipes.padding.fields import Field, extras_of, length_of, possible_axes, role_of, seeds_of
from gbpipes.padding.sizes import Axes


def with_attribute(batch: MiniBatch, role: str, value: Any) -> MiniBatch:
    """``batch`` with the ``owners`` or ``walks`` that a stage has made."""
    roles = dict(batch._roles)
    if roles.get(role) != role and vars(batch).get(role) is not None:
        gb_warning(f"The batch's own attribute {role!r} is replaced by the sampler's. Give it another name.")
    return batch._with(**{role: value}, _roles=tuple((roles | {role: role}).items()))


def ready_for_layers(batch: MiniBatch) -> MiniBatch:
    """``batch`` without whatever follows its present nodes and edges, which a sampler is about to replace."""
    if batch.input_nodes is not None or batch.sampled_subgraphs is not None:
        batch = _without_stale(batch)
    names = vars(batch).keys() - FIELDS - {"timestamp", *batch._static}
    if not names:
        return batch
    return batch._with(_roles=tuple((dict.fromkeys(sorted(names), "given") | dict(batch._roles)).items()))


def _without_stale(batch: MiniBatch) -> MiniBatch:
    stale = {"node_features", "edge_features", "_per_seed", "_roles"}
    stale |= {extra.path[0] for extra, possible in followers(batch) if possible[0] != "seeds"}
    held = {name: value for name, value in vars(batch).items() if name not in stale - {"sampled_subgraphs"}}
    roles = tuple(entry for entry in batch._roles if entry[0] in held)
    return batch._of(**held, **({"_roles": roles} if roles else {}))


def followers(batch: MiniBatch) -> Iterator[tuple[Field, list[str]]]:
    """Each attribute that has a row for each seed, node or edge, with the axes that it may follow, likeliest first."""
    used = _lengths(batch)
    for extra in extras_of(batch, used):
        role = role_of(batch, extra)
        if role == "owners":
            yield extra, ["nodes:0"]
        elif role is None and all(value.layout == torch.strided for value in extra.values.values()):
            axes = possible_axes(batch, extra, used)
            if axes:
                yield extra, axes


def _lengths(batch: MiniBatch) -> Axes:
    """`measure`, for layers in any state."""
    nodes = [batch.input_nodes, *(layer.original_column_node_ids for layer in batch.sampled_subgraphs or ())]
    used = {"seeds": {key: length_of(ids) for key, ids in seeds_of(batch).items()}}
    used |= {f"nodes:{i}": {key: len(ids) for key, ids in to_typed(own).items()} for i, own in enumerate(nodes)}
    for i, layer in enumerate(batch.sampled_subgraphs or ()):
        used[f"edges:{i}"] = {key: len(csc.indices) for key, csc in to_typed(layer.sampled_csc).items()}
    return used
