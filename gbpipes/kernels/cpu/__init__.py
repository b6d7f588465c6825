"""CPU kernels: serial Numba loops that release the GIL, each beside a launcher that checks and allocates.

The names here are the interface that `backend` returns.
"""

from gbpipes.kernels.cpu.gather import check_ids, take_rows
from gbpipes.kernels.cpu.pairs import delete_rows, find_edges
from gbpipes.kernels.cpu.pick import edges_within, pick_edges
from gbpipes.kernels.cpu.random import random_integers
from gbpipes.kernels.cpu.ranges import column_ranges, type_ranges
from gbpipes.kernels.cpu.relabel import compact, compact_per_seed, repeat_by_column

__all__ = [
    "check_ids",
    "column_ranges",
    "compact",
    "compact_per_seed",
    "delete_rows",
    "edges_within",
    "find_edges",
    "pick_edges",
    "random_integers",
    "repeat_by_column",
    "take_rows",
    "type_ranges",
]
