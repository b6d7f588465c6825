"""Describes results by their public attributes, as JSON data, and digests those descriptions."""

import enum
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

import gbpipes as gb

FOLDER = Path(__file__).with_name("pinned")

# These are read by name, whether they are fields or properties. Whatever else is public in vars() is read too.
NAMES = {
    gb.MiniBatch: """compacted_negative_dsts compacted_negative_srcs compacted_node_pairs compacted_seeds edge_features
        indexes input_nodes input_nodes_mask labels negative_dsts negative_node_pairs negative_node_pairs_mask
        negative_srcs node_features node_pairs node_pairs_with_labels node_pairs_with_labels_mask positive_node_pairs
        positive_node_pairs_mask sampled_subgraphs seed_nodes seeds seeds_mask""",
    gb.SampledSubgraph: """columns_mask edges_mask original_column_node_ids original_edge_ids original_row_node_ids
        rows_mask sampled_csc""",
    gb.CSCFormatBase: "indices indptr",
    gb.FlatBatch: """compacted_seeds edge_features edge_ids edge_index edges_mask labels node_features node_ids
        nodes_mask seeds_mask""",
    gb.GraphBatch: "batch edge_index edges_mask graph_ids graphs_mask nodes_mask num_edges num_graphs num_nodes ptr",
    gb.FixedSizes: "blanks edges extras nodes seeds",
    gb.FixedSizeOptions: """edge_pad_value graph_pad_value node_pad_value num_edges num_graphs num_nodes
        pad_graph_defaults pad_values""",
    gb.PaddingStats: """batches edge_slots graph_slots node_slots overflows real_edges real_graphs real_nodes
        skipped_batches skipped_graphs skipped_seeds trimmed_edges trimmed_nodes""",
}


def attributes(value):
    """The public attributes, sorted by name. One of `NAMES` that is None is left out."""
    known = next(names.split() for kind, names in NAMES.items() if isinstance(value, kind))
    found = {name: part for name, part in getattr(value, "__dict__", {}).items() if name[0] != "_"}
    found = {name: part for name, part in found.items() if name not in known}
    found |= {name: part for name in known if (part := getattr(value, name)) is not None}
    return {"class": type(value).__name__, **dict(sorted(found.items()))}


def describe(value):
    """Values, dtypes, shapes, kinds of container and the order of keys."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return f"{value.dtype} {tuple(value.shape)} {value.tolist()}"
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, (bool, int, float, str, torch.dtype)):
        return repr(value)
    if isinstance(value, tuple(NAMES)):
        return {name: describe(part) for name, part in attributes(value).items()}
    if isinstance(value, Mapping):
        return {"dict": [[repr(key), describe(part)] for key, part in value.items()]}
    if isinstance(value, (tuple, list)):
        return {"tuple" if isinstance(value, tuple) else "list": [describe(part) for part in value]}
    raise TypeError(f"No description of a {type(value).__name__}.")


def digest(description):
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:10]


def stored(name):
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
