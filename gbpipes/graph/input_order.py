"""A graph's edges as a list again, in the order in which they were given."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.core.csc import Csc
from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.types import ORIGINAL_EDGE_ID, type_name
from gbpipes.sampling.reverse import edge_ranges, listed_edges, on_host


class InputEdges(NamedTuple):
    """What ``graph.edges`` returns: a row for each edge of one type."""

    sources: torch.Tensor
    destinations: torch.Tensor
    attributes: dict[str, torch.Tensor]


def input_edges(csc: Csc, edge_type: Any) -> InputEdges:
    """``graph.edges``. The type may be left out if there is only one."""
    if not isinstance(edge_type, (str, tuple, type(None))):
        raise BadTypeError(f"edge_type must be a string or a tuple of three, but is {describe(edge_type)}.")
    names = list(csc.schema.edges)
    if edge_type is None and len(names) != 1:
        raise BadValueError(f"The graph has the edge types {names}. Name one, as in graph.edges(type).")
    relation = csc.schema.edge_type(names[0] if edge_type is None else type_name(edge_type))
    if csc.parts.edge_order_lost and not csc.has_edge_ids:
        raise BadValueError(
            "The graph does not record the order of its input. Build it with include_original_edge_id=True."
        )
    host = on_host(csc)
    columns, positions, sources = listed_edges(host, relation.name, edge_ranges(host, relation.name))
    if csc.has_edge_ids:
        order = np.argsort(csc.attribute("edge", ORIGINAL_EDGE_ID).cpu().numpy()[positions], kind="stable")
        columns, positions, sources = columns[order], positions[order], sources[order]
    attributes = {
        name: csc.attribute("edge", name).cpu().index_select(0, torch.from_numpy(positions))
        for name in csc.parts.edge_attributes or ()
        if relation.id not in csc.info("edge", name).absent
    }
    return InputEdges(torch.from_numpy(sources), torch.from_numpy(columns.astype(sources.dtype)), attributes)
