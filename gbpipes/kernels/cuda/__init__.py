"""GPU kernels in Triton, with the signatures and results of those in `gbpipes.kernels.cpu`.

Tables and graphs may be on the GPU or in pinned host memory. `gbpipes.kernels.bounds` says how the same
functions run without reporting to the host.
"""

from gbpipes.kernels.cuda import messages, padding
from gbpipes.kernels.cuda.gather import check_ids, take_rows
from gbpipes.kernels.cuda.pairs import delete_rows, find_edges
from gbpipes.kernels.cuda.pick import edges_within, pick_edges
from gbpipes.kernels.cuda.random import random_integers
from gbpipes.kernels.cuda.ranges import column_ranges, type_ranges
from gbpipes.kernels.cuda.relabel import compact, compact_per_seed, repeat_by_column

__all__ = [
    "check_ids",
    "column_ranges",
    "compact",
    "compact_per_seed",
    "delete_rows",
    "edges_within",
    "find_edges",
    "messages",
    "padding",
    "pick_edges",
    "random_integers",
    "repeat_by_column",
    "take_rows",
    "type_ranges",
]
